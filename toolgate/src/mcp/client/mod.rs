//! The tools of other people's MCP servers.

mod arguments;
mod call;
mod catalog;
mod child;
mod handshake;
mod inbox;
mod link;
mod listing;
mod oauth;
mod peer;
mod remote;
mod requester;
mod result;
mod scan;

use std::fmt;
use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};

pub use oauth::{login, logout};
pub use scan::{ScannedTool, scan};

pub(super) use arguments::path_of;
pub(super) use call::{GET_PROMPT, READ_RESOURCE};
pub(super) use catalog::{Catalog, offer};
pub(super) use handshake::ClientTraits;
pub(super) use inbox::Changes;
pub(super) use link::Link;
pub(super) use listing::Listing;
pub(super) use requester::{REQUESTER, Requester};
pub(super) use result::{ResultForm, reply_in_failure};

use super::McpError;
use crate::gate::policy::ToolsSoFar;
use crate::tool::nearest;
use crate::{ConfigError, Guard, Tools};

/// Connections to the servers that the runner's policy names in its `[mcp.NAME]` tables.
///
/// A server lives until [`Client::close`], or until the client and its tools are dropped.
///
/// ```no_run
/// use toolgate::prelude::*;
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let runner = Runner::from_env().await?;
/// let mcp = toolgate::mcp::Client::connect(&runner).await?;
/// let agent = Agent::builder("assistant")
///     .model(toolgate::model::from_env()?)
///     .tools(mcp.tools()?)
///     .build()?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Client {
    guard: Guard,
    links: Vec<Arc<Link>>,
}

impl Client {
    /// Starts or reaches every server in the policy.
    ///
    /// # Errors
    ///
    /// The policy names no server, a server's settings are not valid, a server does not start or answer, or the store
    /// fails.
    pub async fn connect(guard: &impl AsRef<Guard>) -> Result<Self, McpError> {
        let guard = guard.as_ref();
        let servers = guard.policy().mcp_servers();
        if servers.is_empty() {
            return Err(ConfigError::new(
                "the policy names no MCP server; add an [mcp.NAME] table to it",
            )
            .into());
        }
        Self::connect_to(guard, servers.keys()).await
    }

    /// The same for only some of them.
    ///
    /// # Errors
    ///
    /// The policy lacks one of the names, or as for [`Client::connect`].
    pub async fn connect_to(
        guard: &impl AsRef<Guard>,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, McpError> {
        let guard = guard.as_ref();
        let servers = guard.policy().mcp_servers();
        let names: std::collections::BTreeSet<_> = names
            .into_iter()
            .map(|name| name.as_ref().to_owned())
            .collect();
        let links = names.iter().map(async |name| {
            let missing = || {
                ConfigError::new(format!(
                    "the policy has no [mcp.{name}] table{}",
                    nearest(name, servers.keys())
                ))
            };
            let table = servers.get(name).ok_or_else(missing)?.clone();
            let link = Link::new(guard, name, table, Changes::default())?;
            link.meet(ClientTraits::default()).await?;
            Ok::<_, McpError>(link)
        });
        Ok(Self {
            guard: guard.clone(),
            links: try_join_all(links).await?,
        })
    }

    /// The servers' tools, under their pinned definitions and the policy's labels.
    ///
    /// # Errors
    ///
    /// A label or a rule names an argument that the tool lacks, and so cannot be what was meant.
    pub fn tools(&self) -> Result<Tools, McpError> {
        let offered = offer(self.guard.policy(), &self.links, ResultForm::ForModel)?.tools;
        let definitions: Vec<_> = offered
            .iter()
            .map(|offered| offered.tool.definition().clone())
            .collect();
        self.guard.check_policy(&definitions, ToolsSoFar::Some)?;
        Ok(offered.into_iter().map(|offered| offered.tool).collect())
    }

    /// Lists the servers' tools again, so that [`Client::tools`] has the new ones and the accepted changes.
    ///
    /// # Errors
    ///
    /// A server cannot be reached or gives an unusable list, or the store fails.
    pub async fn refresh(&self) -> Result<(), McpError> {
        try_join_all(self.links.iter().map(|link| link.relist())).await?;
        Ok(())
    }

    /// Ends the connections, and waits for each child process to exit. Later calls of their tools fail.
    pub async fn close(self) {
        join_all(self.links.iter().map(|link| link.close())).await;
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client")
            .field(&self.links.iter().map(|link| &link.name).collect::<Vec<_>>())
            .finish()
    }
}
