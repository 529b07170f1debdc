//! Offers tools to MCP clients: the program's own, or those of another server.

mod connection;
mod ending;
mod handler;
mod listener;
mod menu;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use rmcp::ServiceExt as _;
use rmcp::service::ServerInitializeError;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::task::TaskTracker;

pub use listener::Listener;

use self::handler::Handler;
use self::menu::Menu;
use super::client::Link;
use super::{McpError, McpServer, agent_name};
use crate::{Actor, ConfigError, Definition, Runner, Tools};

/// Less than the minute after which most clients give up on a request.
const APPROVAL_WAIT: Duration = Duration::from_secs(45);

/// An MCP server whose calls pass the runner's gates and go into its journal. Each connection is one run.
///
/// It serves until its client leaves or [`Runner::shutdown`] is called.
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
/// let runner = Runner::from_env().await?;
/// toolgate::mcp::Server::new(&runner, "calculator", tools![add]).await?.stdio().await?;
/// # Ok(()) }
/// ```
#[must_use = "a server does nothing until it is served"]
pub struct Server {
    runner: Runner,
    name: String,
    menu: RwLock<Arc<Menu>>,
    /// The server behind a proxy.
    upstream: Option<Arc<Link>>,
    actor: Option<Arc<Actor>>,
    approval_wait: Duration,
    /// A task for each connection's run, which ends once that run is wound up.
    runs: TaskTracker,
}

impl Server {
    /// A server of these tools. The journal knows it as the agent `mcp:NAME`.
    pub async fn new(runner: &Runner, name: &str, tools: impl Into<Tools>) -> Result<Self, McpError> {
        Self::with(runner, name, Menu::of_own(runner, tools.into()).await?, None).await
    }

    /// A server that stands in front of another, which it starts or reaches now. `name` is what its pins go by.
    pub async fn proxy(runner: &Runner, name: &str, server: McpServer) -> Result<Self, McpError> {
        let link = Link::open(runner, name, server).await?;
        let menu = Menu::of_upstream(runner, &link).await?;
        runner.policy().check(&Definition::all_alive()).map_err(ConfigError::from)?;
        Self::with(runner, name, menu, Some(link)).await
    }

    async fn with(runner: &Runner, name: &str, menu: Menu, upstream: Option<Arc<Link>>) -> Result<Self, McpError> {
        ending::wind_up_orphans(runner, &agent_name(name)).await?;
        Ok(Self {
            runner: runner.clone(),
            name: name.to_owned(),
            menu: RwLock::new(Arc::new(menu)),
            upstream,
            actor: None,
            approval_wait: APPROVAL_WAIT,
            runs: TaskTracker::new(),
        })
    }

    /// Whom its runs act for.
    pub fn actor(self, actor: impl Into<Actor>) -> Self {
        Self { actor: Some(Arc::new(actor.into())), ..self }
    }

    /// How long a deferred call waits for a person before the client is told to repeat it. The default is 45 seconds.
    pub fn approval_wait(self, approval_wait: Duration) -> Self {
        Self { approval_wait, ..self }
    }

    /// Serves one client on standard input and output. Nothing else may print to standard output.
    pub async fn stdio(self) -> Result<(), McpError> {
        let (input, output) = rmcp::transport::stdio_pipes();
        self.serve(input, output).await
    }

    /// Serves one client on any pair of streams, with one message on each line.
    pub async fn serve(
        self,
        input: impl AsyncRead + Send + Unpin + 'static,
        output: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Result<(), McpError> {
        let server = Arc::new(self);
        let stopping = server.runner.stopping().child_token();
        let served = match Handler::new(&server).serve_with_ct((input, output), stopping).await {
            Ok(service) => service.waiting().await.map(drop).map_err(|error| McpError::Handshake(error.to_string())),
            Err(ServerInitializeError::ConnectionClosed(_) | ServerInitializeError::Cancelled) => Ok(()),
            Err(error) => Err(McpError::Handshake(error.to_string())),
        };
        served.and(server.finish().await)
    }

    async fn finish(&self) -> Result<(), McpError> {
        self.runs.close();
        self.runs.wait().await;
        if let Some(link) = &self.upstream {
            link.close().await;
        }
        Ok(self.runner.flush().await?)
    }

    fn menu(&self) -> Arc<Menu> {
        self.menu.read().clone()
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("name", &self.name).finish_non_exhaustive()
    }
}
