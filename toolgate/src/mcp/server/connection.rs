//! One client: takes its messages in the order in which they came, and starts a task for each request.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::Server;
use super::listener::Holder;
use super::order::CallOrder;
use super::request::{Request, Round};
use crate::ConfigError;
use crate::guard::served::ServedSession;
use crate::mcp::protocol::{self, List, Message, Object, PROGRESS_TOKEN, Reply, Unwritten};
use crate::record::Json;

/// A message on its way to a client.
pub(super) struct Outgoing {
    pub(super) message: Unwritten,
    /// It is a request's response, so a stream that is only for that request ends with it.
    pub(super) is_last: bool,
}

impl Outgoing {
    pub(super) fn interim(text: String) -> Self {
        Self {
            message: text.into(),
            is_last: false,
        }
    }

    pub(super) fn response(message: impl Into<Unwritten>) -> Self {
        Self {
            message: message.into(),
            is_last: true,
        }
    }
}

impl From<Outgoing> for Unwritten {
    fn from(outgoing: Outgoing) -> Self {
        outgoing.message
    }
}

/// Where the messages about a request go.
pub(super) type Outlet = mpsc::Sender<Outgoing>;

pub(super) struct Connection {
    pub(super) server: Arc<Server>,
    pub(super) session: ServedSession,
    pub(super) order: CallOrder,
    /// The `elicitation` capability from its `initialize`.
    pub(super) elicitation: OnceLock<Json>,
    /// It is one request over HTTP, which the client sends again if its stream breaks.
    pub(super) is_one_request: bool,
    /// The client sends no more, so no effect of it starts and no call of it waits for a person.
    pub(super) left: CancellationToken,
    /// It reads no more either. This cancels all its requests.
    pub(super) closed: CancellationToken,
    /// The requests under way, by their ids, each with a number that tells it from a later one with the same id.
    cancellable: Mutex<HashMap<String, (u64, CancellationToken)>>,
    /// The questions that it has been asked, by their ids.
    questions: Mutex<HashMap<u64, oneshot::Sender<Reply>>>,
    next_number: AtomicU64,
}

/// Lets a client cancel a request, until this is dropped.
pub(super) struct Cancellable {
    connection: Arc<Connection>,
    id: String,
    number: u64,
}

impl Drop for Cancellable {
    fn drop(&mut self) {
        let mut cancellable = self.connection.cancellable.lock();
        if cancellable
            .get(&self.id)
            .is_some_and(|(number, _)| *number == self.number)
        {
            cancellable.remove(&self.id);
        }
    }
}

/// Withdraws a question that has no answer when this is dropped, so that the client stops asking its user.
struct OpenQuestion<'a> {
    connection: &'a Connection,
    outlet: &'a Outlet,
    id: u64,
}

impl Drop for OpenQuestion<'_> {
    fn drop(&mut self) {
        if self.connection.questions.lock().remove(&self.id).is_some() {
            let params = Object::default().with("requestId", &serde_json::Value::from(self.id));
            let text = protocol::notification("notifications/cancelled", params);
            let _ = self.outlet.try_send(Outgoing::interim(text));
        }
    }
}

impl Connection {
    /// `holder` is of the token that it came with over HTTP.
    pub(super) fn new(server: &Arc<Server>, holder: Option<&Holder>) -> Result<Self, ConfigError> {
        let session = server.session_of(holder)?;
        let closed = server.closing.child_token();
        Ok(Self {
            server: server.clone(),
            session,
            order: CallOrder::default(),
            elicitation: OnceLock::new(),
            is_one_request: false,
            left: closed.child_token(),
            closed,
            cancellable: Mutex::default(),
            questions: Mutex::default(),
            next_number: AtomicU64::new(1),
        })
    }

    /// Takes a message. For a request, it returns what cancels it. `slot` is held until the request is answered.
    pub(super) fn accept(
        self: &Arc<Self>,
        message: Message,
        outlet: &Outlet,
        slot: Option<OwnedSemaphorePermit>,
    ) -> Option<CancellationToken> {
        match message {
            Message::Request { id, method, params } => {
                return Some(self.start(id, method, params, outlet, slot));
            }
            Message::Notification { method, params } if method == "notifications/cancelled" => {
                let id = params.get("requestId")?;
                self.cancellable.lock().get(id.get())?.1.cancel();
            }
            Message::Notification { .. } => {}
            Message::Response { id, reply } => {
                let waiter = self.questions.lock().remove(&id.decode().ok()?)?;
                let _ = waiter.send(reply);
            }
        }
        None
    }

    fn start(
        self: &Arc<Self>,
        id: Json,
        method: String,
        params: Object,
        outlet: &Outlet,
        slot: Option<OwnedSemaphorePermit>,
    ) -> CancellationToken {
        let meta = params.object("_meta");
        let cancelled = self.closed.child_token();
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        self.cancellable
            .lock()
            .insert(id.get().to_owned(), (number, cancelled.clone()));
        let round = Round {
            _cancellable: Cancellable {
                connection: self.clone(),
                id: id.get().to_owned(),
                number,
            },
            id,
            outlet: outlet.clone(),
            progress_token: meta.get(PROGRESS_TOKEN).cloned(),
            cancelled: cancelled.clone(),
        };
        let Err(round) = self
            .server
            .continuations
            .resume(self.session.identity(), &params, round)
        else {
            return cancelled;
        };
        if method == "initialize"
            && let Some(elicitation) = params.object("capabilities").get("elicitation")
        {
            let _ = self.elicitation.set(elicitation.clone());
        }
        let is_gated = ["tools/call", "resources/read", "prompts/get"].contains(&method.as_str());
        let arrival = is_gated.then(|| self.order.arrive());
        let request = Arc::new(Request::new(self.clone(), method, params, meta, round));
        self.server.requests.spawn(async move {
            request.answer(arrival).await;
            drop(slot);
        });
        cancelled
    }

    /// Puts a request to the client. `None` if it cannot be sent, or if `given_up` returns first.
    pub(super) async fn ask(
        &self,
        outlet: &Outlet,
        method: &str,
        params: Object,
        given_up: impl Future<Output = ()>,
    ) -> Option<Reply> {
        let id = self.next_number.fetch_add(1, Ordering::Relaxed);
        let (waiter, answer) = oneshot::channel();
        self.questions.lock().insert(id, waiter);
        let _withdraws = OpenQuestion {
            connection: self,
            outlet,
            id,
        };
        let asked = async {
            let text = protocol::request(id, method, params);
            outlet.send(Outgoing::interim(text)).await.ok()?;
            answer.await.ok()
        };
        tokio::select! {
            reply = asked => reply,
            () = given_up => None,
        }
    }

    /// Tells the client of each change to these lists, until it leaves. `params` goes into each notification.
    pub(super) fn announce_changes(
        &self,
        lists: Vec<List>,
        params: Object,
        outlet: Outlet,
    ) -> impl Future<Output = ()> + use<> {
        let mut changes = self.server.changes.0.subscribe();
        let left = self.left.clone();
        let closed = outlet.clone();
        let announce = async move {
            loop {
                let changed = match changes.recv().await {
                    Ok(list) => vec![list],
                    Err(tokio::sync::broadcast::error::RecvError::Lagged(_)) => List::ALL.into(),
                    Err(_) => return,
                };
                for list in changed.into_iter().filter(|list| lists.contains(list)) {
                    let text = protocol::notification(&list.changed(), params.clone());
                    let _ = outlet.send(Outgoing::interim(text)).await;
                }
            }
        };
        async move {
            tokio::select! {
                () = announce => {}
                () = left.cancelled() => {}
                () = closed.closed() => {}
            }
        }
    }
}
