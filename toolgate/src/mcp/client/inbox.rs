//! Hands what a server sends to the requests that wait for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::{broadcast, mpsc, oneshot};

use crate::guard::served::SessionIdentity;
use crate::mcp::protocol::{
    self, ELICIT, List, Malformed, Message, Object, PROGRESS_TOKEN, Reply, answered_with, code,
    ids_in,
};
use crate::record::Json;

/// Ids start here so that, in a message that is not JSON, one is not mistaken for an id in the server's data.
const FIRST_ID: u64 = 1_000_000_001;
/// How many of a server's notifications wait for one request. Later ones are dropped.
const MAX_QUEUED: usize = 1024;

/// Why a request has no answer, as the end of a sentence about its server.
#[derive(Debug)]
pub(crate) enum Failed {
    /// The server cannot have acted.
    NotSent(String),
    /// The same, by an HTTP status. There may be a JSON-RPC error in its body.
    Refused {
        problem: String,
        error: Option<Json>,
    },
    /// The server has forgotten the session, and has not acted.
    SessionExpired,
    /// It may have acted.
    Lost(String),
}

impl std::fmt::Display for Failed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::NotSent(problem) | Self::Refused { problem, .. } | Self::Lost(problem) => {
                f.write_str(problem)
            }
            Self::SessionExpired => f.write_str("has forgotten its session"),
        }
    }
}

/// Tells clients that a list may have changed.
#[derive(Clone)]
pub(crate) struct Changes(pub(crate) broadcast::Sender<List>);

impl Default for Changes {
    fn default() -> Self {
        Self(broadcast::Sender::new(16))
    }
}

impl Changes {
    pub(crate) fn announce(&self, list: List) {
        // There may be no client.
        let _ = self.0.send(list);
    }
}

/// What a link learns from any of its connections.
pub(super) struct News {
    /// The tools must be listed again before the next call.
    pub(super) is_stale: AtomicBool,
    pub(super) changes: Changes,
}

/// What a server sends about a request before its answer.
pub(super) enum Interim {
    Progress(Object),
    Question { id: Json, params: Json },
}

struct Waiter {
    answer: oneshot::Sender<Result<Reply, Failed>>,
    interim: mpsc::Sender<Interim>,
    progress_token: Option<Json>,
    /// The session that it is made for, and whether its client can be asked.
    session: Option<(SessionIdentity, bool)>,
}

/// A request's end of the inbox.
pub(super) struct Expected {
    pub(super) id: u64,
    pub(super) progress_token: Option<Json>,
    pub(super) answer: oneshot::Receiver<Result<Reply, Failed>>,
    pub(super) interim: mpsc::Receiver<Interim>,
}

struct Waiters {
    by_id: BTreeMap<u64, Waiter>,
    next_id: u64,
    is_closed: bool,
}

pub(super) struct Inbox {
    server: String,
    waiters: Mutex<Waiters>,
    pub(super) news: Arc<News>,
}

impl Inbox {
    pub(super) fn new(server: &str, news: Arc<News>) -> Arc<Self> {
        let waiters = Waiters {
            by_id: BTreeMap::new(),
            next_id: FIRST_ID,
            is_closed: false,
        };
        Arc::new(Self {
            server: server.to_owned(),
            waiters: waiters.into(),
            news,
        })
    }

    /// Gives a request its id. It keeps its progress token, unless another request has the same.
    pub(super) fn expect(
        &self,
        mut progress_token: Option<Json>,
        session: Option<(SessionIdentity, bool)>,
    ) -> Result<Expected, Failed> {
        let mut waiters = self.waiters.lock();
        if waiters.is_closed {
            return Err(Failed::NotSent("has ended".into()));
        }
        let id = waiters.next_id;
        waiters.next_id += 1;
        if progress_token.is_some()
            && waiters
                .by_id
                .values()
                .any(|other| other.progress_token == progress_token)
        {
            progress_token = Some(format!("toolgate-{id}").as_str().into());
        }
        let (send_answer, answer) = oneshot::channel();
        let (send_interim, interim) = mpsc::channel(MAX_QUEUED);
        let waiter = Waiter {
            answer: send_answer,
            interim: send_interim,
            progress_token: progress_token.clone(),
            session,
        };
        waiters.by_id.insert(id, waiter);
        Ok(Expected {
            id,
            progress_token,
            answer,
            interim,
        })
    }

    /// Returns whether the request was still waiting.
    pub(super) fn forget(&self, id: u64) -> bool {
        self.waiters.lock().by_id.remove(&id).is_some()
    }

    pub(super) fn is_waiting(&self, id: u64) -> bool {
        self.waiters.lock().by_id.contains_key(&id)
    }

    pub(super) fn settle(&self, id: u64, answer: Result<Reply, Failed>) {
        if let Some(waiter) = self.waiters.lock().by_id.remove(&id) {
            let _ = waiter.answer.send(answer);
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.waiters.lock().is_closed
    }

    /// Takes no more requests. Those that wait get their own answers.
    pub(super) fn retire(&self) {
        self.waiters.lock().is_closed = true;
    }

    /// Fails every request that waits, and takes no more.
    pub(super) fn close(&self) {
        let mut waiters = self.waiters.lock();
        waiters.is_closed = true;
        for waiter in std::mem::take(&mut waiters.by_id).into_values() {
            let _ = waiter
                .answer
                .send(Err(Failed::Lost("ended before it had answered".into())));
        }
    }

    /// Takes one message, and returns any that the server is owed for it. `about` is the request in whose HTTP response
    /// it came.
    pub(super) fn receive(&self, bytes: &[u8], about: Option<u64>) -> Option<String> {
        match Message::parse(bytes) {
            Ok(Message::Response { id, reply }) => self.take_response(&id, reply, about),
            Ok(Message::Notification { method, params }) => self.take_notification(&method, params),
            Ok(Message::Request { id, method, params }) => {
                let reply = self.take_request(&id, &method, params, about)?;
                return Some(protocol::response(&id, &reply));
            }
            Err(Malformed {
                has_method: true,
                id,
                code,
                problem,
            }) => {
                tracing::warn!(
                    "the MCP server `{}` sent a request that is not valid: {problem}",
                    self.server
                );
                return Some(protocol::response(
                    &id?,
                    &Err(protocol::error(code, problem)),
                ));
            }
            Err(Malformed { problem, id, .. }) => {
                let problem = format!("gave an answer that is not valid: {problem}");
                match id.as_ref().and_then(number_of) {
                    Some(id) => self.settle(id, Err(Failed::Lost(problem))),
                    None => self.take_broken(bytes, problem, about),
                }
            }
        }
        None
    }

    fn take_response(&self, id: &Json, reply: Reply, about: Option<u64>) {
        match (number_of(id), reply) {
            (Some(id), reply) => self.settle(id, Ok(reply)),
            // A server that could not read a request answers with no id. It is not known to mean this one.
            (None, Err(error)) if id.get() == "null" => {
                if let Some(id) = about.or_else(|| self.only_waiter()) {
                    self.settle(id, Err(Failed::Lost(answered_with(&error))));
                }
            }
            (None, _) => tracing::debug!(
                "the MCP server `{}` answered a request that nobody waits for",
                self.server
            ),
        }
    }

    /// Fails the request that some bytes were meant to answer. Servers also print logs where messages belong.
    pub(super) fn take_broken(&self, bytes: &[u8], problem: String, about: Option<u64>) {
        let has = |key: &str| memchr::memmem::find(bytes, key.as_bytes()).is_some();
        let has_outcome = has("\"result\"") || has("\"error\"");
        let looks_like_an_answer = has("\"jsonrpc\"") && has_outcome
            || bytes.trim_ascii_start().starts_with(b"{\"result\"");
        let ours: Vec<_> = ids_in(bytes)
            .filter_map(|id| number_of(&id))
            .filter(|id| *id >= FIRST_ID)
            .collect();
        let named = ours.iter().copied().find(|id| self.is_waiting(*id));
        // One that names a request which has timed out must not cost the next one.
        let unnamed = || about.or_else(|| self.only_waiter().filter(|_| ours.is_empty()));
        // An answer may be cut off before its result. A log that echoes the request has its method.
        let may_be_an_answer =
            bytes.trim_ascii_start().starts_with(b"{") && (has_outcome || !has("\"method\""));
        let meant = if looks_like_an_answer {
            named.or_else(unnamed)
        } else {
            named.filter(|_| may_be_an_answer)
        };
        match meant {
            Some(id) => self.settle(id, Err(Failed::Lost(problem))),
            None => tracing::info!(
                "the MCP server `{}` wrote something that is no message",
                self.server
            ),
        }
    }

    fn only_waiter(&self) -> Option<u64> {
        let waiters = self.waiters.lock();
        let first = waiters.by_id.keys().next().copied();
        first.filter(|_| waiters.by_id.len() == 1)
    }

    fn take_notification(&self, method: &str, params: Object) {
        if method == "notifications/progress" {
            let token = params.get(PROGRESS_TOKEN).map(Json::to_text);
            let waiters = self.waiters.lock();
            let has_token =
                |waiter: &&Waiter| waiter.progress_token.as_ref().map(Json::to_text) == token;
            if let Some(waiter) = waiters
                .by_id
                .values()
                .find(has_token)
                .filter(|_| token.is_some())
            {
                let _ = waiter.interim.try_send(Interim::Progress(params.clone()));
            }
        } else if let Some(list) = List::ALL.into_iter().find(|list| list.changed() == method) {
            if list == List::Tools {
                self.news.is_stale.store(true, Ordering::SeqCst);
            }
            self.news.changes.announce(list);
        }
    }

    /// `None` if a request has taken it on.
    fn take_request(
        &self,
        id: &Json,
        method: &str,
        params: Object,
        about: Option<u64>,
    ) -> Option<Reply> {
        match method {
            "ping" => Some(Ok(Object::default().into())),
            ELICIT => {
                let question = Interim::Question {
                    id: id.clone(),
                    params: params.into(),
                };
                let is_taken = self
                    .asker(about)
                    .is_some_and(|asker| asker.try_send(question).is_ok());
                let problem = "no client that can ask its user is known to wait for this server";
                (!is_taken).then(|| Err(protocol::error(code::INVALID_REQUEST, problem)))
            }
            _ => Some(Err(protocol::error(
                code::NO_SUCH_METHOD,
                format_args!("toolgate does not pass on {method:.100}"),
            ))),
        }
    }

    /// A question on a shared stream does not say which request it belongs to. It goes with the latest, unless
    /// requests of several sessions wait.
    fn asker(&self, about: Option<u64>) -> Option<mpsc::Sender<Interim>> {
        let waiters = self.waiters.lock();
        let candidates = waiters
            .by_id
            .iter()
            .rev()
            .filter(|(id, _)| about.is_none_or(|about| about == **id));
        let mut only_session = None;
        let mut asker = None;
        for (_, waiter) in candidates {
            let Some((session, can_ask)) = &waiter.session else {
                continue;
            };
            if *only_session.get_or_insert(session) != session {
                return None;
            }
            if *can_ask && asker.is_none() {
                asker = Some(waiter.interim.clone());
            }
        }
        asker
    }
}

/// Some servers hand a number back as a string.
fn number_of(id: &Json) -> Option<u64> {
    id.to_text().parse().ok()
}
