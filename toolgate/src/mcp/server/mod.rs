//! Offers tools to MCP clients: the program's own, or those of other servers.
//!
//! A transport ([`stdio`], [`http`]) hands each message to its client's [`connection`], which makes a [`request`] of
//! it. [`methods`] answers that, by way of [`gated`] for all that the gates must see.

mod body;
mod connection;
mod earlier_runs;
mod gated;
mod http;
mod listener;
mod methods;
mod order;
mod relayed;
mod request;
mod served_tools;
mod stdio;
mod upstream;
mod waiting;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use listener::Listener;

use self::listener::Holder;
use self::relayed::Owners;
use self::request::Continuations;
use self::served_tools::ServedTools;
use super::client::{Changes, ClientTraits, Link};
use super::{McpError, McpServer, agent_name, sessions};
use crate::gate::policy::ToolsSoFar;
use crate::guard::served::{Owner, ServedSession};
use crate::journal::SessionKey;
use crate::{Actor, ConfigError, Guard, Tools};

/// What a proxy of several servers calls itself.
const GATEWAY_NAME: &str = "toolgate";

/// An MCP server whose calls pass a guard's gates and go into its journal.
///
/// Its calls belong to a session, which holds their taint, totals, approvals and unknown outcomes. All the servers and
/// proxies of one store and actor share one, so a client that reconnects or uses several of them sheds nothing. It ends
/// after 30 idle minutes, or by [`reset_session`](super::reset_session).
///
/// It serves until its client leaves or [`Guard::shutdown`] is called.
///
/// ```no_run
/// use toolgate::prelude::*;
///
/// /// Add two numbers.
/// #[function_tool(side_effects = [])]
/// fn add(a: f64, b: f64) -> f64 {
///     a + b
/// }
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let guard = Guard::from_env().await?;
/// toolgate::mcp::Server::new(&guard, "calculator", tools![add]).await?.stdio().await?;
/// # Ok(()) }
/// ```
#[must_use = "a server does nothing until it is served"]
pub struct Server {
    guard: Guard,
    name: String,
    served_tools: RwLock<Arc<ServedTools>>,
    /// The servers behind a proxy.
    links: Vec<Arc<Link>>,
    changes: Changes,
    tenant: Option<Arc<str>>,
    actor: Option<Arc<Actor>>,
    session_key: Option<String>,
    approval_wait: Option<Duration>,
    /// The sessions that its clients have used, by tenant and key.
    sessions: Mutex<HashMap<SessionKey, ServedSession>>,
    continuations: Continuations,
    owners: Owners,
    /// Cancels all that its clients have under way.
    closing: CancellationToken,
    /// A task for each request.
    requests: TaskTracker,
}

impl Server {
    /// A server of these tools, behind a [`Guard`] or a runner's. The journal knows it as the agent `mcp:NAME`.
    ///
    /// # Errors
    ///
    /// A tool is not valid or lacks its state, the policy does not fit the tools, or the store fails.
    pub async fn new(
        guard: &impl AsRef<Guard>,
        name: &str,
        tools: impl Into<Tools>,
    ) -> Result<Self, McpError> {
        let guard = guard.as_ref();
        let served_tools = ServedTools::of_own(guard, &agent_name(name), tools.into()).await?;
        guard.check_policy(&served_tools.definitions(), ToolsSoFar::All)?;
        earlier_runs::close_orphaned_runs(guard, &agent_name(name)).await?;
        Ok(Self::with(
            guard,
            name,
            served_tools,
            Vec::new(),
            Changes::default(),
        ))
    }

    /// A server that stands in front of another, which it starts or reaches now. `name` is what its pins go by.
    ///
    /// The other server is started again if the client turns out to speak or offer more than it was told.
    /// [`Server::gateway`] avoids that.
    ///
    /// # Errors
    ///
    /// The other server cannot be reached, the policy does not fit its tools, or the store fails.
    pub async fn proxy(
        guard: &impl AsRef<Guard>,
        name: &str,
        server: McpServer,
    ) -> Result<Self, McpError> {
        let proxy = Self::gateway(guard, [(name.to_owned(), server)]).await?;
        proxy.meet(ClientTraits::default()).await?;
        Ok(proxy)
    }

    /// A server that stands in front of any number of others, such as all those of [`Policy::mcp_servers`].
    ///
    /// They are started or reached when it is served, and are told what its client can do. One that is down, or whose
    /// table names a variable that is not set, costs only its own tools.
    ///
    /// # Errors
    ///
    /// There is no server, a server's settings are not valid, or the store fails.
    ///
    /// [`Policy::mcp_servers`]: crate::Policy::mcp_servers
    pub async fn gateway(
        guard: &impl AsRef<Guard>,
        servers: impl IntoIterator<Item = (String, McpServer)>,
    ) -> Result<Self, McpError> {
        let guard = guard.as_ref();
        let changes = Changes::default();
        let mut links = Vec::new();
        let servers = std::collections::BTreeMap::from_iter(servers);
        let new_link = if servers.len() > 1 {
            Link::among_others
        } else {
            Link::new
        };
        for (name, table) in servers {
            let link = new_link(guard, &name, table, changes.clone())?;
            earlier_runs::close_orphaned_runs(guard, &link.agent).await?;
            links.push(link);
        }
        let name = match &links[..] {
            [] => {
                return Err(ConfigError::new(
                    "the policy names no MCP server; add an [mcp.NAME] table to it",
                )
                .into());
            }
            [only] => only.name.clone(),
            _ => GATEWAY_NAME.to_owned(),
        };
        Ok(Self::with(
            guard,
            &name,
            ServedTools::default(),
            links,
            changes,
        ))
    }

    fn with(
        guard: &Guard,
        name: &str,
        served_tools: ServedTools,
        links: Vec<Arc<Link>>,
        changes: Changes,
    ) -> Self {
        Self {
            guard: guard.clone(),
            name: name.to_owned(),
            served_tools: RwLock::new(Arc::new(served_tools)),
            links,
            changes,
            tenant: None,
            actor: None,
            session_key: None,
            approval_wait: None,
            sessions: Mutex::default(),
            continuations: Continuations::default(),
            owners: Owners::default(),
            closing: CancellationToken::new(),
            requests: TaskTracker::new(),
        }
    }

    /// Whom its calls are made for. Each actor has a session of their own.
    pub fn actor(self, actor: impl Into<Actor>) -> Self {
        Self {
            actor: Some(Arc::new(actor.into())),
            ..self
        }
    }

    /// The tenant that its calls belong to. Over HTTP, a token that is confined to another is refused.
    pub fn tenant(self, tenant: impl Into<String>) -> Self {
        Self {
            tenant: Some(tenant.into().into()),
            ..self
        }
    }

    /// Puts all its calls into the session with this key, which does not end by being idle.
    ///
    /// It is the session that [`Guard::session`] opens under the same key, so an application can give it the user's input.
    pub fn session(self, key: impl Into<String>) -> Self {
        Self {
            session_key: Some(key.into()),
            ..self
        }
    }

    /// How long a deferred call waits for a person before the client is told to repeat it.
    ///
    /// The default is 45 seconds for a client that asks for progress, and so shows that it will wait, and otherwise 3.
    pub fn approval_wait(self, approval_wait: Duration) -> Self {
        Self {
            approval_wait: Some(approval_wait),
            ..self
        }
    }

    /// The session of a client that has this token, or none.
    fn session_of(&self, holder: Option<&Holder>) -> Result<ServedSession, ConfigError> {
        let actor = self.actor.as_ref().map(|actor| actor.id.as_str());
        let token = holder.map(|holder| holder.name.as_str());
        let key = self
            .session_key
            .clone()
            .unwrap_or_else(|| sessions::key_of(token, actor));
        let tenant = self.tenant.clone().or_else(|| holder?.tenant.clone());
        let mut known = self.sessions.lock();
        let unknown = match known.entry((tenant.clone(), key.clone())) {
            Entry::Occupied(known) => return Ok(known.get().clone()),
            Entry::Vacant(unknown) => unknown,
        };
        let expiry = sessions::expiry_of(&key);
        let owner = Owner {
            guard: self.guard.clone(),
            tenant,
            name: key,
            actor: self.actor.clone(),
            agent: agent_name(&self.name),
        };
        Ok(unknown.insert(ServedSession::new(owner, expiry)?).clone())
    }

    /// Waits for the requests under way, ends the servers behind it, and writes everything out.
    async fn finish(&self) -> Result<(), McpError> {
        self.requests.close();
        self.requests.wait().await;
        let sessions: Vec<_> = self.sessions.lock().values().cloned().collect();
        // The client may be about to kill this process, so the sessions go first.
        let released =
            futures_util::future::join_all(sessions.iter().map(ServedSession::release)).await;
        futures_util::future::join_all(self.links.iter().map(|link| link.close())).await;
        released.into_iter().collect::<Result<(), _>>()?;
        Ok(self.guard.flush().await?)
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
