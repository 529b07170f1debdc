//! Offers tools to MCP clients: the program's own, or those of another server.

mod connection;
mod ending;
mod handler;
mod listener;
mod order;
mod served_tools;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use rmcp::ServiceExt as _;
use rmcp::service::ServerInitializeError;
use rmcp::transport::async_rw::AsyncRwTransport;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::task::TaskTracker;

pub use listener::Listener;

use self::handler::Handler;
use self::order::InOrder;
use self::served_tools::ServedTools;
use super::client::Link;
use super::{McpError, McpServer, agent_name};
use crate::gate::policy::ToolsSoFar;
use crate::{Actor, Guard, Tools};

/// Less than the minute after which most clients give up on a request.
const APPROVAL_WAIT: Duration = Duration::from_secs(45);

/// An MCP server whose calls pass a guard's gates and go into its journal. Each connection is one run.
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
    /// The server behind a proxy.
    upstream: Option<Arc<Link>>,
    actor: Option<Arc<Actor>>,
    approval_wait: Duration,
    /// A task for each connection's run, which ends once that run is closed.
    runs: TaskTracker,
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
        Self::with(
            guard,
            name,
            ServedTools::of_own(guard, tools.into()).await?,
            None,
        )
        .await
    }

    /// A server that stands in front of another, which it starts or reaches now. `name` is what its pins go by.
    ///
    /// # Errors
    ///
    /// The other server cannot be reached, the policy does not fit its tools, or the store fails.
    pub async fn proxy(
        guard: &impl AsRef<Guard>,
        name: &str,
        server: McpServer,
    ) -> Result<Self, McpError> {
        let guard = guard.as_ref();
        let link = Link::open(guard, name, server).await?;
        let served_tools = ServedTools::of_upstream(guard, &link).await?;
        Self::with(guard, name, served_tools, Some(link)).await
    }

    async fn with(
        guard: &Guard,
        name: &str,
        served_tools: ServedTools,
        upstream: Option<Arc<Link>>,
    ) -> Result<Self, McpError> {
        guard.check_policy(&served_tools.tools.definitions(), ToolsSoFar::All)?;
        ending::close_orphaned_runs(guard, &agent_name(name)).await?;
        Ok(Self {
            guard: guard.clone(),
            name: name.to_owned(),
            served_tools: RwLock::new(Arc::new(served_tools)),
            upstream,
            actor: None,
            approval_wait: APPROVAL_WAIT,
            runs: TaskTracker::new(),
        })
    }

    /// Whom its runs act for.
    pub fn actor(self, actor: impl Into<Actor>) -> Self {
        Self {
            actor: Some(Arc::new(actor.into())),
            ..self
        }
    }

    /// How long a deferred call waits for a person before the client is told to repeat it. The default is 45 seconds.
    pub fn approval_wait(self, approval_wait: Duration) -> Self {
        Self {
            approval_wait,
            ..self
        }
    }

    /// Serves one client on standard input and output. Nothing else may print to standard output.
    ///
    /// # Errors
    ///
    /// As for [`Server::serve`].
    pub async fn stdio(self) -> Result<(), McpError> {
        let (input, output) = rmcp::transport::stdio_pipes();
        self.serve(input, output).await
    }

    /// Serves one client on any pair of streams, with one message on each line.
    ///
    /// # Errors
    ///
    /// The client does not open the connection as the protocol says, or the journal cannot be written at the end. A
    /// client that leaves is no error.
    pub async fn serve(
        self,
        input: impl AsyncRead + Send + Unpin + 'static,
        output: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Result<(), McpError> {
        let server = Arc::new(self);
        let stopping = server.guard.stopping().child_token();
        let handler = Handler::new(&server);
        let transport = InOrder {
            transport: AsyncRwTransport::new_server(input, output),
            order: handler.order.clone(),
        };
        let served = match handler.serve_with_ct(transport, stopping).await {
            Ok(service) => match service.waiting().await {
                Ok(_) => Ok(()),
                Err(error) => Err(McpError::Handshake(error.to_string())),
            },
            Err(ServerInitializeError::ConnectionClosed(_) | ServerInitializeError::Cancelled) => {
                Ok(())
            }
            Err(error) => Err(McpError::Handshake(error.to_string())),
        };
        // Runs are closed and written out even if serving failed.
        let finished = server.finish().await;
        served.and(finished)
    }

    async fn finish(&self) -> Result<(), McpError> {
        self.runs.close();
        self.runs.wait().await;
        if let Some(link) = &self.upstream {
            link.close().await;
        }
        Ok(self.guard.flush().await?)
    }

    fn served_tools(&self) -> Arc<ServedTools> {
        self.served_tools.read().clone()
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
