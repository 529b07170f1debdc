//! The Model Context Protocol in both directions, with every call on the one gated path.
//!
//! - [`Client`] gives an agent the tools of the servers in the policy file.
//! - [`Server::new`] offers your own tools to any MCP client.
//! - [`Server::gateway`] stands between any client and any servers, and [`scan`] drafts a server's labels.
//! - [`sessions`] shows what clients have done so far, and [`reset_session`] gives them a fresh start.

mod client;
mod protocol;
mod server;
mod sessions;

pub use crate::gate::policy::{McpLabels, McpOAuth, McpSandbox, McpServer};
pub use crate::guard::served::SessionSummary;
pub use client::{Client, ScannedTool, login, logout, scan};
pub use server::{Listener, Server};
pub use sessions::{default_session, find_lost_calls, reset_session, sessions};

use crate::journal::StoreError;
use crate::record::SERVED_AGENT;
use crate::{ConfigError, GuardError};

/// An MCP server cannot be reached, or cannot be served.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum McpError {
    /// A setting is missing or wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The store failed.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// A server did not start, did not answer, or broke the protocol.
    #[error("the MCP server `{server}` {problem}")]
    Server {
        /// Its name.
        server: String,
        /// What it did.
        problem: String,
    },
    /// A client did not open the connection as the protocol says.
    #[error("the MCP client did not connect: {0}")]
    Handshake(String),
    /// The port cannot be listened on.
    #[error("cannot listen on loopback: {0}; choose another port")]
    Listen(#[source] std::io::Error),
}

impl From<GuardError> for McpError {
    fn from(error: GuardError) -> Self {
        match error {
            GuardError::Config(error) => error.into(),
            GuardError::Store(error) => error.into(),
            other => ConfigError::new(other.to_string()).into(),
        }
    }
}

/// What stands for an agent's name in the runs of the server with this name.
fn agent_name(server: &str) -> std::sync::Arc<str> {
    format!("{SERVED_AGENT}{server}").into()
}
