//! Keeps what a proxy offers in step with the servers behind it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt as _;
use futures_util::stream::FuturesUnordered;

use super::Server;
use super::served_tools::ServedTools;
use crate::gate::policy::ToolsSoFar;
use crate::mcp::McpError;
use crate::mcp::client::{ClientTraits, Link};
use crate::mcp::protocol::List;

/// How long one slow server keeps a client from the tools of the others. The client is told when it has caught up.
const SLOWEST: Duration = Duration::from_secs(10);
/// How often the store is asked whether a change has been accepted, while one waits.
const ACCEPTANCE_POLL: Duration = Duration::from_secs(2);

impl Server {
    /// Connects to the servers behind it as this client would.
    pub(super) async fn meet(&self, client: ClientTraits) -> Result<(), McpError> {
        if self.links.is_empty() {
            return Ok(());
        }
        let are_all_up = self
            .with_each_link(|link| {
                let client = client.clone();
                async move { link.meet(client).await }
            })
            .await?;
        let tools = self.tools().await?;
        // A rule may name a tool that is not there just now.
        let so_far = if are_all_up && tools.left_out.is_empty() {
            ToolsSoFar::All
        } else {
            ToolsSoFar::Some
        };
        Ok(self.guard.check_policy(&tools.definitions(), so_far)?)
    }

    /// Has each server list its tools again.
    pub(super) async fn relist(&self) -> Result<Arc<ServedTools>, McpError> {
        self.with_each_link(|link| async move { link.relist().await })
            .await?;
        self.tools().await
    }

    /// Returns whether every server did it in time. It is an error only if every one has failed.
    async fn with_each_link<F>(&self, work: impl Fn(Arc<Link>) -> F) -> Result<bool, McpError>
    where
        F: Future<Output = Result<(), McpError>> + Send + 'static,
    {
        if let [only] = &self.links[..] {
            return work(only.clone()).await.map(|()| true);
        }
        let mut working: FuturesUnordered<_> =
            self.links.iter().map(|link| work(link.clone())).collect();
        let deadline = tokio::time::Instant::now() + SLOWEST;
        let mut failures = Vec::new();
        while let Ok(Some(done)) = tokio::time::timeout_at(deadline, working.next()).await {
            failures.extend(done.err());
        }
        let is_complete = failures.is_empty() && working.is_empty();
        let last = (failures.len() == self.links.len())
            .then(|| failures.pop())
            .flatten();
        for failure in failures {
            tracing::warn!("{failure}");
        }
        if let Some(failure) = last {
            return Err(failure);
        }
        if !working.is_empty() {
            let changes = self.changes.clone();
            tokio::spawn(self.closing.clone().run_until_cancelled_owned(async move {
                while let Some(done) = working.next().await {
                    match done {
                        Ok(()) => List::ALL
                            .into_iter()
                            .for_each(|list| changes.announce(list)),
                        Err(failure) => tracing::warn!("{failure}"),
                    }
                }
            }));
        }
        Ok(is_complete)
    }

    /// The tools as their servers last listed them.
    pub(super) async fn tools(&self) -> Result<Arc<ServedTools>, McpError> {
        let tools = self.served_tools.read().clone();
        if tools.is_made_from(&self.links) {
            return Ok(tools);
        }
        let tools = Arc::new(Box::pin(ServedTools::of_upstream(&self.guard, &self.links)).await?);
        *self.served_tools.write() = tools.clone();
        Ok(tools)
    }

    /// Tells clients when someone has accepted a change. It never returns.
    pub(super) async fn watch_acceptances(&self) {
        loop {
            tokio::time::sleep(ACCEPTANCE_POLL).await;
            for link in &self.links {
                let listing = link.listing();
                if link.is_stale() || listing.changed().next().is_none() {
                    continue;
                }
                let Ok(changes) = self.guard.store().changed_tools().await else {
                    continue;
                };
                let still_waits = |tool: &str| {
                    changes
                        .iter()
                        .any(|change| change.server == link.name && change.tool == tool)
                };
                if !listing.changed().all(still_waits) {
                    link.note_change();
                }
            }
        }
    }
}
