//! `toolgate mcp`: puts the gate in front of MCP servers, and keeps their labels, pins, logins and sessions.

mod changes;
mod import;
mod login;
mod proxy;
mod scan;
mod sessions;
mod table_text;
mod target;
mod variables;

use std::path::{Path, PathBuf};

use toolgate::Policy;

pub(crate) use self::sessions::find_lost_calls;
use super::approvals::Person;
use crate::output::Output;
use crate::place::Place;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Serve the tools of MCP servers behind the policy, on standard input and output or a port
    Proxy(proxy::Proxy),
    /// List a server's tools, as a draft of their labels for toolgate.toml
    Scan(target::Target),
    /// Add the servers of a desktop client's JSON to the policy, and print the entry that replaces them
    Import(import::Import),
    /// Sign in to a remote server with OAuth
    Login(login::Remote),
    /// Forget the login for a remote server
    Logout(login::Remote),
    /// Show the sessions that clients' next calls would join
    Sessions,
    /// End a session, so that its clients go on with no taint and no totals
    Reset(sessions::Reset),
    /// Show the tools that have been changed or added since their server's were pinned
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
            Self::Import(import) => import.run(place, output),
            Self::Login(remote) => remote.login(place, output).await,
            Self::Logout(remote) => remote.logout(place, output).await,
            Self::Sessions => sessions::list(place, output).await,
            Self::Reset(reset) => reset.run(place, output).await,
            Self::Changes => changes::list(&place.open_to_read().await?, output).await,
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

/// Which policy a command is about.
#[derive(clap::Args)]
struct PolicyFile {
    /// The policy, beside which the store is unless one is named [default: TOOLGATE_POLICY, else toolgate.toml]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
}

impl PolicyFile {
    fn named(&self) -> Option<&Path> {
        self.policy.as_deref()
    }

    fn load(&self) -> anyhow::Result<Policy> {
        Ok(self.named().map_or_else(Policy::from_env, Policy::load)?)
    }
}
