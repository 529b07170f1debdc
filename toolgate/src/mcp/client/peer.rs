//! One connection to a server, over either transport: sends a request, and waits for what comes of it.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture};
use parking_lot::Mutex;
use tokio::process::ChildStdout;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::child::{Process, Program, StderrTail};
use super::handshake::Greeting;
use super::inbox::{Expected, Failed, Inbox, Interim};
use super::remote::{Post, RemoteSession};
use super::requester::Requester;
use crate::guard::CallContext;
use crate::mcp::protocol::{
    self, Line, Lines, List, MAX_LINE, Object, PROGRESS_TOKEN, Reply, write_lines,
};
use crate::record::Json;

/// How many messages wait for a child that does not read.
const MAX_UNWRITTEN: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Timeouts {
    /// For an answer or progress.
    pub(super) silence: Duration,
    pub(super) total: Duration,
}

impl Timeouts {
    pub(super) fn ran_out(self) -> Failed {
        let total = humantime::format_duration(self.total);
        Failed::Lost(format!(
            "did not finish within its `max_timeout` of {total}"
        ))
    }
}

/// A request to a server.
#[derive(Clone)]
pub(super) struct Outgoing<'a> {
    pub(super) method: &'a str,
    /// All but `_meta`.
    pub(super) params: Object,
    pub(super) meta: Object,
    pub(super) timeouts: Timeouts,
    pub(super) requester: Option<&'a dyn Requester>,
    /// The call on whose record an HTTP exchange goes.
    pub(super) call: Option<&'a CallContext>,
    /// More headers, for a stateless request over HTTP.
    pub(super) headers: Vec<(String, String)>,
}

impl<'a> Outgoing<'a> {
    pub(super) fn new(method: &'a str, params: Object, timeouts: Timeouts) -> Self {
        Self {
            method,
            params,
            meta: Object::default(),
            timeouts,
            requester: None,
            call: None,
            headers: Vec::new(),
        }
    }
}

enum Transport {
    Child {
        input: mpsc::Sender<String>,
        process: Mutex<Option<Process>>,
    },
    Remote(Arc<RemoteSession>),
}

/// Dropping it ends a child.
pub(super) struct Peer {
    inbox: Arc<Inbox>,
    transport: Transport,
    /// What reads from the server and writes to it.
    tasks: Mutex<Vec<AbortOnDropHandle<()>>>,
    pub(super) greeting: OnceLock<Greeting>,
}

impl Peer {
    pub(super) async fn of_child(
        program: &Program,
        server: &str,
        inbox: Arc<Inbox>,
    ) -> Result<(Self, StderrTail), String> {
        let started = program.start(server).await?;
        let (input, unwritten) = mpsc::channel(MAX_UNWRITTEN);
        let tasks = [
            tokio::spawn(write_lines(started.input, unwritten)),
            tokio::spawn(read_child(started.output, inbox.clone(), input.clone())),
        ];
        let peer = Self {
            inbox,
            transport: Transport::Child {
                input,
                process: Some(started.process).into(),
            },
            tasks: Mutex::new(tasks.map(AbortOnDropHandle::new).into()),
            greeting: OnceLock::new(),
        };
        Ok((peer, started.stderr))
    }

    pub(super) fn of_remote(session: Arc<RemoteSession>, inbox: Arc<Inbox>) -> Self {
        Self {
            inbox,
            transport: Transport::Remote(session),
            tasks: Mutex::default(),
            greeting: OnceLock::new(),
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.inbox.is_closed()
    }

    pub(super) fn remote(&self) -> Option<&Arc<RemoteSession>> {
        match &self.transport {
            Transport::Child { .. } => None,
            Transport::Remote(session) => Some(session),
        }
    }

    pub(super) fn is_stateless(&self) -> bool {
        self.greeting.get().is_some_and(Greeting::is_stateless)
    }

    /// Sends a message that has no answer.
    pub(super) async fn send(&self, message: String) -> Result<(), Failed> {
        match &self.transport {
            Transport::Child { input, .. } => input.send(message).await.map_err(|_| has_ended()),
            Transport::Remote(session) => session.send(message).await,
        }
    }

    /// Asks to be told when the server's lists change. `meta` is what a stateless request carries.
    pub(super) async fn listen(&self, meta: Option<Object>) {
        let subscription = meta.map(|meta| {
            let wanted = List::ALL
                .into_iter()
                .map(|list| (list.filter(), Json::from(&serde_json::Value::Bool(true))));
            let params = Object::default()
                .with("notifications", wanted.collect::<Object>())
                .with("_meta", meta);
            protocol::request(Json::from("changes"), "subscriptions/listen", params)
        });
        match (&self.transport, subscription) {
            (Transport::Child { input, .. }, Some(subscription)) => {
                drop(input.send(subscription).await)
            }
            (Transport::Child { .. }, None) => {}
            (Transport::Remote(session), subscription) => {
                let task = tokio::spawn(session.clone().listen(subscription));
                self.tasks.lock().push(AbortOnDropHandle::new(task));
            }
        }
    }

    /// Sends one request. If this future is dropped or times out, the server is told that the request is cancelled.
    pub(super) async fn request(&self, outgoing: Outgoing<'_>) -> Result<Reply, Failed> {
        let Outgoing {
            method,
            mut params,
            mut meta,
            timeouts,
            requester,
            call,
            headers,
        } = outgoing;
        let session =
            requester.map(|requester| (requester.session(), requester.elicitation().is_some()));
        let mut expected = self
            .inbox
            .expect(meta.get(PROGRESS_TOKEN).cloned(), session)?;
        let id = expected.id;
        let _cancels = CancelOnDrop { peer: self, id };
        if let Some(token) = expected.progress_token.take() {
            meta.set(PROGRESS_TOKEN, token);
        }
        let is_stateless = meta.get(protocol::meta::VERSION).is_some();
        if !meta.is_empty() {
            params.set("_meta", meta);
        }
        let sending = async {
            let sent = match &self.transport {
                Transport::Child { .. } => self.send(protocol::request(id, method, params)).await,
                Transport::Remote(session) => {
                    let post = Post {
                        id,
                        method,
                        params,
                        is_stateless,
                        headers,
                        call,
                        // The wait below ends first, with an error that names the setting.
                        timeout: timeouts.total.saturating_add(timeouts.silence),
                    };
                    Box::pin(session.exchange(post)).await
                }
            };
            if let Err(failed) = sent {
                self.inbox.settle(id, Err(failed));
            }
        };
        self.wait(sending, expected, timeouts, requester).await
    }

    async fn wait(
        &self,
        sending: impl Future<Output = ()>,
        mut expected: Expected,
        timeouts: Timeouts,
        requester: Option<&dyn Requester>,
    ) -> Result<Reply, Failed> {
        let mut sending = pin!(sending);
        let mut is_sent = false;
        let mut asking: Option<BoxFuture<'_, ()>> = None;
        let started = Instant::now();
        loop {
            let left = timeouts.total.saturating_sub(started.elapsed());
            let is_asking = asking.is_some();
            // A server that waits for the user is not silent.
            let is_last_wait = is_asking || left < timeouts.silence;
            let interim = tokio::select! {
                biased;
                () = &mut sending, if !is_sent => {
                    is_sent = true;
                    continue;
                }
                Some(interim) = expected.interim.recv(), if !left.is_zero() && !is_asking => interim,
                answer = &mut expected.answer => return answer.unwrap_or_else(|_| Err(has_ended())),
                Some(()) = OptionFuture::from(asking.as_mut()) => {
                    asking = None;
                    continue;
                }
                () = tokio::time::sleep(if is_last_wait { left } else { timeouts.silence }) => {
                    return Err(if is_last_wait {
                        timeouts.ran_out()
                    } else {
                        Failed::Lost(format!("gave no answer in {}", humantime::format_duration(timeouts.silence)))
                    });
                }
            };
            match (interim, requester) {
                (Interim::Progress(params), Some(requester)) => requester.progress(params),
                (Interim::Question { id, params }, Some(requester)) => {
                    asking = Some(Box::pin(async move {
                        let answer = protocol::response(&id, &requester.ask(params).await);
                        // If the server is gone, the request fails by itself.
                        let _ = tokio::time::timeout(timeouts.silence, self.send(answer)).await;
                    }));
                }
                (_, None) => {}
            }
        }
    }

    /// Ends the connection, and waits for a child to exit.
    pub(super) async fn close(&self) {
        // This closes a child's input.
        self.tasks.lock().clear();
        match &self.transport {
            Transport::Child { process, .. } => {
                self.inbox.close();
                let process = process.lock().take();
                if let Some(process) = process {
                    process.stop().await;
                }
            }
            Transport::Remote(session) => {
                // Each request has a stream of its own, which may still bring its answer.
                self.inbox.retire();
                session.end().await;
            }
        }
    }
}

fn has_ended() -> Failed {
    Failed::NotSent("ended before it had answered".into())
}

struct CancelOnDrop<'a> {
    peer: &'a Peer,
    id: u64,
}

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        // The requests that open a connection may not be cancelled.
        if !self.peer.inbox.forget(self.id) || self.peer.greeting.get().is_none() {
            return;
        }
        let params = Object::default().with("requestId", &serde_json::Value::from(self.id));
        let cancelled = protocol::notification("notifications/cancelled", params);
        match (&self.peer.transport, tokio::runtime::Handle::try_current()) {
            (Transport::Child { input, .. }, _) => drop(input.try_send(cancelled)),
            // A stateless request is cancelled by the end of its stream.
            (Transport::Remote(session), Ok(runtime)) if !self.peer.is_stateless() => {
                let session = session.clone();
                runtime.spawn(async move { session.send(cancelled).await });
            }
            (Transport::Remote(_), _) => {}
        }
    }
}

async fn read_child(output: ChildStdout, inbox: Arc<Inbox>, input: mpsc::Sender<String>) {
    let mut lines = Lines::new(output);
    while let Some(line) = lines.next().await {
        match line {
            Line::Whole(bytes) => {
                if let Some(owed) = inbox.receive(&bytes, None) {
                    // Waiting here for a child that does not read would stop its answers too.
                    let _ = input.try_send(owed);
                }
            }
            Line::TooLong(ends) => {
                let problem = format!("gave an answer larger than the limit of {MAX_LINE} bytes");
                inbox.take_broken(&ends, problem, None);
            }
        }
    }
    inbox.close();
}
