//! The way to one server. Its connection is made anew when it breaks, and it knows what the server listed last.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::RwLock;
use tokio::sync::Mutex;

use super::child::Program;
use super::handshake::{ClientTraits, greet};
use super::inbox::{Changes, Failed, Inbox, News};
use super::listing::{Listing, NewTools, Version};
use super::peer::{Outgoing, Peer, Timeouts};
use super::remote::Remote;
use super::requester::Requester;
use crate::gate::policy::McpServer;
use crate::journal::StoreError;
use crate::mcp::McpError;
use crate::mcp::protocol::{ELICIT, List, Object, Reply, dismissed, meta};
use crate::record::{Json, Secrets};
use crate::{ConfigError, Guard, Store};

const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_PROBLEM: usize = 2000;
/// How many times a stateless server may ask for more before it finishes one request.
const MAX_ROUNDS: u32 = 32;
/// The pause before a request is repeated for a server that asked for nothing but that.
const ROUND_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Link {
    pub(crate) name: String,
    /// What stands for an agent's name in its calls.
    pub(crate) agent: Arc<str>,
    pub(crate) table: McpServer,
    pub(super) timeouts: Timeouts,
    target: Target,
    pub(super) store: Store,
    pub(super) secrets: Arc<Secrets>,
    connection: Mutex<Connection>,
    listing: RwLock<Arc<Listing>>,
    news: Arc<News>,
    /// A request went unanswered, so the server must answer a ping before it gets another.
    needs_ping: AtomicBool,
}

enum Target {
    Child(Program),
    Remote(Arc<Remote>),
    /// This process lacks something that the table needs, such as a variable.
    Unusable(String),
}

#[derive(Default)]
struct Connection {
    peer: Option<Arc<Peer>>,
    client: ClientTraits,
    is_closed: bool,
}

impl Link {
    /// Checks a table. Nothing is started until [`Self::meet`].
    pub(crate) fn new(
        guard: &Guard,
        name: &str,
        table: McpServer,
        changes: Changes,
    ) -> Result<Arc<Self>, McpError> {
        let link = Self::among_others(guard, name, table, changes)?;
        if let Target::Unusable(problem) = &link.target {
            return Err(wrong_table(name, problem));
        }
        Ok(link)
    }

    /// The same for one of several servers. If this process lacks what its table needs, the server counts as down.
    pub(crate) fn among_others(
        guard: &Guard,
        name: &str,
        table: McpServer,
        changes: Changes,
    ) -> Result<Arc<Self>, McpError> {
        table
            .check(name)
            .map_err(|problem| wrong_table(name, problem))?;
        let total = table.max_timeout;
        let silence = table
            .timeout
            .unwrap_or(TIMEOUT.min(total.unwrap_or(TIMEOUT)));
        let timeouts = Timeouts {
            silence,
            total: total.unwrap_or(MAX_TIMEOUT.max(silence)),
        };
        let secrets = guard.network().secrets.clone();
        let target = match table.command.split_first() {
            Some((program, args)) => Program::new(program, args, &table, guard).map(Target::Child),
            None => Remote::new(guard, name, &table, silence).map(Target::Remote),
        };
        Ok(Arc::new(Self {
            name: name.to_owned(),
            agent: crate::mcp::agent_name(name),
            target: target.unwrap_or_else(|problem| Target::Unusable(problem.to_string())),
            table,
            timeouts,
            store: guard.store().clone(),
            secrets,
            connection: Mutex::default(),
            listing: RwLock::default(),
            news: Arc::new(News {
                is_stale: AtomicBool::new(true),
                changes,
            }),
            needs_ping: AtomicBool::new(false),
        }))
    }

    /// Connects as this client would. A connection that was made for another kind of client is made anew.
    pub(crate) async fn meet(&self, client: ClientTraits) -> Result<(), McpError> {
        let mut connection = self.connection.lock().await;
        let mut new_tools = NewTools::Wait;
        if connection.client != client
            && let Some(peer) = connection.peer.take()
        {
            peer.close().await;
            // No client has been shown anything yet, so this is still the first sight of the server.
            if self.listing().is_first_sight {
                new_tools = NewTools::Pin;
            }
        }
        connection.client = client;
        self.connect_and_list(&mut connection, new_tools).await?;
        Ok(())
    }

    pub(crate) fn listing(&self) -> Arc<Listing> {
        self.listing.read().clone()
    }

    pub(super) fn is_remote(&self) -> bool {
        matches!(self.target, Target::Remote(_))
    }

    pub(crate) async fn relist(&self) -> Result<(), McpError> {
        self.news.is_stale.store(true, Ordering::SeqCst);
        self.ready().await
    }

    pub(crate) fn is_stale(&self) -> bool {
        self.news.is_stale.load(Ordering::SeqCst)
    }

    /// Has the tools listed again before the next call, and tells clients.
    pub(crate) fn note_change(&self) {
        self.news.is_stale.store(true, Ordering::SeqCst);
        self.news.changes.announce(List::Tools);
    }

    /// Whether someone has accepted a changed definition since it was listed.
    pub(super) async fn is_accepted(&self, version: &Version) -> Result<bool, StoreError> {
        let listed = vec![(version.tool.name.to_string(), version.json.clone())];
        let pins = self.store.pin_tools(&self.name, listed).await?;
        let is_accepted = pins.iter().any(|pin| pin.definition == version.json);
        if is_accepted {
            self.note_change();
        }
        Ok(is_accepted)
    }

    /// Makes sure that there is a live connection, on which [`Link::listing`] is what the server offers.
    pub(crate) async fn ready(&self) -> Result<(), McpError> {
        self.peer().await.map(drop)
    }

    pub(super) async fn peer(&self) -> Result<Arc<Peer>, McpError> {
        let mut connection = self.connection.lock().await;
        let is_in_doubt =
            self.needs_ping.load(Ordering::SeqCst) || self.news.is_stale.load(Ordering::SeqCst);
        match &connection.peer {
            Some(peer) if !is_in_doubt && !peer.is_closed() => Ok(peer.clone()),
            _ => Box::pin(self.connect_and_list(&mut connection, NewTools::Wait)).await,
        }
    }

    async fn connect_and_list(
        &self,
        connection: &mut Connection,
        new_tools: NewTools,
    ) -> Result<Arc<Peer>, McpError> {
        if connection.is_closed {
            return Err(self.error("was closed"));
        }
        if let Some(peer) = connection.peer.clone()
            && self.is_alive(&peer).await
        {
            let listed = self.list_if_stale(&peer, new_tools).await;
            // The connection may turn out to be over only now, as when the server has forgotten its session.
            if listed.is_ok() || self.is_alive(&peer).await {
                return listed.map(|()| peer);
            }
        }
        if let Some(dead) = connection.peer.take() {
            dead.close().await;
        }
        self.news.is_stale.store(true, Ordering::SeqCst);
        self.needs_ping.store(false, Ordering::SeqCst);
        let peer = Arc::new(self.connect(&connection.client).await?);
        connection.peer = Some(peer.clone());
        self.list_if_stale(&peer, new_tools).await?;
        Ok(peer)
    }

    async fn list_if_stale(&self, peer: &Peer, new_tools: NewTools) -> Result<(), McpError> {
        if self.news.is_stale.swap(false, Ordering::SeqCst) {
            // The listing stays stale if this fails, or is dropped half-way.
            let stale_on_drop = StaleOnDrop(&self.news.is_stale);
            let listing = Listing::read(self, peer, new_tools).await?;
            *self.listing.write() = Arc::new(listing);
            std::mem::forget(stale_on_drop);
        }
        Ok(())
    }

    async fn is_alive(&self, peer: &Peer) -> bool {
        if self.needs_ping.load(Ordering::SeqCst) && !peer.is_closed() {
            let method = if peer.is_stateless() {
                "server/discover"
            } else {
                "ping"
            };
            let answer = self
                .request(
                    peer,
                    Outgoing::new(method, Object::default(), self.timeouts),
                )
                .await;
            self.needs_ping.store(answer.is_err(), Ordering::SeqCst);
            return answer.is_ok();
        }
        !peer.is_closed()
    }

    async fn connect(&self, client: &ClientTraits) -> Result<Peer, McpError> {
        let connected = self.connect_once(client).await;
        if connected.is_ok() || !client.prefers_stateless || self.is_remote() {
            return connected;
        }
        // Some programs exit on a first message that is not `initialize`.
        let client = ClientTraits {
            prefers_stateless: false,
            ..client.clone()
        };
        self.connect_once(&client).await
    }

    async fn connect_once(&self, client: &ClientTraits) -> Result<Peer, McpError> {
        let inbox = Inbox::new(&self.name, self.news.clone());
        let (peer, stderr) = match &self.target {
            Target::Remote(remote) => (
                Peer::of_remote(remote.open(inbox.clone()).await?, inbox),
                None,
            ),
            Target::Unusable(problem) => {
                return Err(self.error(format_args!("cannot be used: {problem}")));
            }
            Target::Child(program) => {
                let started = Peer::of_child(program, &self.name, inbox).await;
                let (peer, stderr) = started.map_err(|problem| self.error(problem))?;
                (peer, Some(stderr))
            }
        };
        // A program may first have to be fetched, as `npx` does.
        let Err(problem) = greet(&peer, client, self.timeouts.silence.max(TIMEOUT)).await else {
            return Ok(peer);
        };
        Err(match stderr {
            Some(stderr) => self.error(problem + &stderr.describe().await),
            None => self.error(problem),
        })
    }

    /// Makes a request that is no call of a tool, for a client of the proxy.
    pub(crate) async fn relay(
        &self,
        method: &str,
        params: Object,
        requester: &dyn Requester,
    ) -> Result<Reply, McpError> {
        let mut outgoing = Outgoing::new(method, params, self.timeouts);
        outgoing.requester = Some(requester);
        let mut answer = self.request(&*self.peer().await?, outgoing.clone()).await;
        if matches!(answer, Err(Failed::SessionExpired)) {
            answer = self.request(&*self.peer().await?, outgoing).await;
        }
        answer.map_err(|failed| self.error(failed))
    }

    /// Sends a request in the version that the server speaks, through all of its rounds.
    pub(super) async fn request(
        &self,
        peer: &Peer,
        mut outgoing: Outgoing<'_>,
    ) -> Result<Reply, Failed> {
        if let Some(requester) = outgoing.requester {
            outgoing.meta = requester.meta().clone();
        }
        outgoing.meta.remove(meta::LOG_LEVEL);
        let mut answer = match peer.greeting.get() {
            Some(greeting) if greeting.is_stateless() => {
                let mut client = greeting.client.clone();
                if let Some(requester) = outgoing.requester {
                    client.elicitation = requester.elicitation();
                }
                outgoing.meta = client.introduce(outgoing.meta);
                Box::pin(in_rounds(peer, outgoing)).await
            }
            _ => {
                for key in [meta::VERSION, meta::CAPABILITIES, meta::CLIENT] {
                    outgoing.meta.remove(key);
                }
                peer.request(outgoing).await
            }
        };
        if answer.is_err() {
            self.needs_ping.store(true, Ordering::SeqCst);
        }
        if let Target::Child(program) = &self.target {
            program
                .explain(&self.name, &mut answer, peer.is_closed())
                .await;
        }
        answer
    }

    pub(crate) fn error(&self, problem: impl Display) -> McpError {
        let problem = self.secrets.scrub_text(problem.to_string());
        McpError::Server {
            server: self.name.clone(),
            problem: problem.chars().take(MAX_PROBLEM).collect(),
        }
    }

    pub(crate) async fn close(&self) {
        let mut connection = self.connection.lock().await;
        connection.is_closed = true;
        if let Some(peer) = connection.peer.take() {
            peer.close().await;
        }
    }
}

fn wrong_table(name: &str, problem: impl Display) -> McpError {
    ConfigError::new(format!("MCP server `{name}`: {problem}")).into()
}

/// Repeats a stateless request with what the server asks for, until it has a result. The rounds are one call.
async fn in_rounds(peer: &Peer, first: Outgoing<'_>) -> Result<Reply, Failed> {
    let started = tokio::time::Instant::now();
    let mut outgoing = first.clone();
    for round in 0..MAX_ROUNDS {
        let reply = match peer.request(outgoing).await {
            // Its errors come with an HTTP status.
            Err(Failed::Refused {
                error: Some(error), ..
            }) => Err(error),
            // An earlier round may have done a part of the work.
            Err(failed) if round > 0 => return Err(Failed::Lost(failed.to_string())),
            answer => answer?,
        };
        let result = reply
            .as_ref()
            .ok()
            .and_then(|result| Object::of(result).ok())
            .unwrap_or_default();
        match result.text("resultType").as_deref() {
            None | Some("complete") => return Ok(reply),
            Some("input_required") => {}
            Some(other) => {
                return Err(Failed::Lost(format!(
                    "gave a result of the type {other:?}, which it was not offered"
                )));
            }
        }
        outgoing = first.clone();
        let requests = result.object("inputRequests");
        let left = first.timeouts.total.saturating_sub(started.elapsed());
        let answers = tokio::time::timeout(left, answer_all(&requests, first.requester)).await;
        let answers = answers.map_err(|_| first.timeouts.ran_out())??;
        if answers.is_empty() {
            tokio::time::sleep(ROUND_PAUSE * (round + 1)).await;
        } else {
            outgoing.params.set("inputResponses", answers);
        }
        if let Some(state) = result.get("requestState") {
            outgoing.params.set("requestState", state.clone());
        }
        outgoing.timeouts.total = first.timeouts.total.saturating_sub(started.elapsed());
    }
    Err(Failed::Lost(format!(
        "asked for more input more than {MAX_ROUNDS} times"
    )))
}

async fn answer_all(
    requests: &Object,
    requester: Option<&dyn Requester>,
) -> Result<Object, Failed> {
    let mut answers = Vec::<(String, Json)>::new();
    for (key, request) in requests.members() {
        let request = Object::of(request).unwrap_or_default();
        let method = request.text("method").unwrap_or_default();
        let requester =
            requester.filter(|requester| method == ELICIT && requester.elicitation().is_some());
        let (Some(requester), Some(params)) = (requester, request.get("params")) else {
            return Err(Failed::Lost(format!(
                "asked for {method:?}, which this client cannot give"
            )));
        };
        let answer = requester.ask(params.clone()).await;
        answers.push((key.to_owned(), answer.unwrap_or_else(|_| dismissed())));
    }
    Ok(answers.into_iter().collect())
}

/// Marks the listing as stale again, unless it is forgotten first.
struct StaleOnDrop<'a>(&'a AtomicBool);

impl Drop for StaleOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}
