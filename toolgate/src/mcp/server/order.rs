//! Keeps one client's calls in the order in which it sent them.
//!
//! Each request is handled in a task of its own, and tasks start in any order. So a call gets its number as it is read.

use std::borrow::Cow;
use std::sync::Arc;

use parking_lot::Mutex;
use rmcp::RoleServer;
use rmcp::model::{ClientRequest, GetExtensions as _, JsonRpcMessage};
use rmcp::service::{RxJsonRpcMessage, TxJsonRpcMessage};
use rmcp::transport::Transport;
use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard, oneshot};

use crate::record::CallId;

#[derive(Default)]
pub(super) struct CallOrder {
    /// Reads share it, and an effect has it alone. It is fair, so whoever asks first gets it first.
    running: RwLock<()>,
    /// It is closed once the latest call has its place.
    last_arrival: Mutex<Option<oneshot::Receiver<()>>>,
    /// The latest effect that failed, was refused or began to wait.
    unfinished_effect: Mutex<Option<CallId>>,
}

/// A call that has been read, and has no place yet.
pub(super) struct Arrival {
    previous: Option<oneshot::Receiver<()>>,
    _lets_next_in: oneshot::Sender<()>,
    /// The latest unfinished effect that the client can have heard of when it sent this call.
    pub(super) known_unfinished: Option<CallId>,
}

/// A call's place in the order. It is held from before the call is judged until it has run.
pub(super) enum Place<'a> {
    Read { _shared: RwLockReadGuard<'a, ()> },
    Effect { _alone: RwLockWriteGuard<'a, ()> },
}

impl CallOrder {
    pub(super) fn arrive(&self) -> Arrival {
        let (lets_next_in, placed) = oneshot::channel();
        Arrival {
            previous: self.last_arrival.lock().replace(placed),
            _lets_next_in: lets_next_in,
            known_unfinished: *self.unfinished_effect.lock(),
        }
    }

    pub(super) async fn take_place(&self, mut arrival: Arrival, is_effect: bool) -> Place<'_> {
        if let Some(previous) = arrival.previous.take() {
            // Nothing is ever sent. The previous call drops its end.
            let _ = previous.await;
        }
        if is_effect {
            Place::Effect {
                _alone: self.running.write().await,
            }
        } else {
            Place::Read {
                _shared: self.running.read().await,
            }
        }
    }

    /// Notes that a call did not succeed, or not yet. That matters to later calls if it is an effect.
    pub(super) fn note_unfinished(&self, call: CallId, place: &Place<'_>) {
        if matches!(place, Place::Effect { .. }) {
            *self.unfinished_effect.lock() = Some(call);
        }
    }

    /// The effect that a call may build on, since the client sent the call before it could know how that went.
    pub(super) fn unfinished_since(&self, known: Option<CallId>) -> Option<CallId> {
        self.unfinished_effect
            .lock()
            .filter(|latest| Some(*latest) != known)
    }
}

/// An [`Arrival`] on its way to the handler, among a request's extensions, which must be `Clone`.
#[derive(Clone)]
pub(super) struct ArrivalSlot(Arc<Mutex<Option<Arrival>>>);

impl ArrivalSlot {
    pub(super) fn take(&self) -> Option<Arrival> {
        self.0.lock().take()
    }
}

/// A transport that gives each call its [`Arrival`] as it is read.
pub(super) struct InOrder<T> {
    pub(super) transport: T,
    pub(super) order: Arc<CallOrder>,
}

impl<T: Transport<RoleServer>> Transport<RoleServer> for InOrder<T> {
    type Error = T::Error;

    fn name() -> Cow<'static, str> {
        T::name()
    }

    fn send(
        &mut self,
        item: TxJsonRpcMessage<RoleServer>,
    ) -> impl Future<Output = Result<(), T::Error>> + Send + 'static {
        self.transport.send(item)
    }

    async fn receive(&mut self) -> Option<RxJsonRpcMessage<RoleServer>> {
        let mut message = self.transport.receive().await?;
        if let JsonRpcMessage::Request(sent) = &mut message
            && matches!(sent.request, ClientRequest::CallToolRequest(_))
        {
            sent.request
                .extensions_mut()
                .insert(ArrivalSlot(Arc::new(Mutex::new(Some(self.order.arrive())))));
        }
        Some(message)
    }

    fn close(&mut self) -> impl Future<Output = Result<(), T::Error>> + Send {
        self.transport.close()
    }
}
