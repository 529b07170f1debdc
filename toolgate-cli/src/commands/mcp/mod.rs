//! `toolgate mcp`: puts the gate in front of an MCP server, and keeps that server's labels and pins.

mod changes;
mod proxy;
mod scan;
mod target;

use super::approvals::Person;
use crate::output::Output;
use crate::place::Place;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Serve an MCP server's tools on standard input and output, behind the policy
    Proxy(proxy::Proxy),
    /// List a server's tools, as a draft of their labels for toolgate.toml
    Scan(target::Target),
    /// Show the tools whose definitions have changed since they were pinned
    Changes,
    /// Accept a tool's changed definition
    Accept {
        /// The server's name
        server: String,
        /// The tool's name on that server
        tool: String,
        /// The digest that `toolgate mcp changes` shows for the new definition
        digest: String,
        #[command(flatten)]
        by: Person,
    },
}

impl Command {
    pub(crate) async fn run(self, place: &Place, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Proxy(proxy) => proxy.run(place).await,
            Self::Scan(target) => scan::run(target, place, output).await,
            Self::Changes => changes::list(&place.open_existing().await?, output).await,
            Self::Accept {
                server,
                tool,
                digest,
                by,
            } => {
                changes::accept(
                    &place.open_existing().await?,
                    &server,
                    &tool,
                    &digest,
                    &by.name()?,
                    output,
                )
                .await
            }
        }
    }
}
