//! Keeps one client's calls in the order in which it sent them.
//!
//! Each request is handled in a task of its own, and tasks start in any order. So a call gets its number as it is read.

use parking_lot::Mutex;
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
