//! The Model Context Protocol in both directions, with every call on the one gated path.
//!
//! - [`Client`] gives an agent the tools of the servers in the policy file.
//! - [`Server::new`] offers your own tools to any MCP client.
//! - [`Server::proxy`] stands between any client and any server, and [`scan`] drafts that server's labels.

mod client;
mod server;

use rmcp::model::{Implementation, ProtocolVersion};

pub use crate::gate::policy::{McpLabels, McpServer};
pub use client::{Client, ScannedTool, scan};
pub use server::{Listener, Server};

use crate::ConfigError;
use crate::journal::StoreError;

/// The protocol versions in which a connection has a session, and so can be one run. The newest is last.
const VERSIONS: &[ProtocolVersion] = &[
    ProtocolVersion::V_2024_11_05,
    ProtocolVersion::V_2025_03_26,
    ProtocolVersion::V_2025_06_18,
    ProtocolVersion::V_2025_11_25,
];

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

fn implementation(name: &str) -> Implementation {
    Implementation::new(name, env!("CARGO_PKG_VERSION"))
}

/// What stands for an agent's name in the runs of the server with this name.
fn agent_name(server: &str) -> std::sync::Arc<str> {
    format!("mcp:{server}").into()
}
