//! `toolgate mcp sessions` and `reset`.

use serde_json::json;
use toolgate::mcp::{self, SessionSummary};
use toolgate::{Guard, GuardBuilder, Policy};

use crate::output::{Output, Table, short};
use crate::place::Place;

#[derive(clap::Args)]
pub(crate) struct Reset {
    /// The session's key, as `toolgate mcp sessions` shows it [default: the one that proxies share]
    key: Option<String>,
    /// The one that this actor's proxies share
    #[arg(long, value_name = "ID", conflicts_with = "key")]
    actor: Option<String>,
}

/// A guard that judges nothing, and the tenant that the command keeps to.
async fn open(place: &Place) -> anyhow::Result<(Guard, Option<String>)> {
    let (place, tenant) = place.split_tenant();
    let builder = GuardBuilder::settings_from_env()?.policy(Policy::builtin());
    Ok((
        builder.store(place.open_to_read().await?).build().await?,
        tenant,
    ))
}

/// Puts what a killed proxy was running into the inbox. It takes the signing key, and whoever lacks that still sees the
/// rest of the inbox.
pub(crate) async fn find_lost_calls(place: &Place) {
    let found = async {
        if place.location()?.signing_key()?.is_some() {
            mcp::find_lost_calls(&open(place).await?.0).await?;
        }
        anyhow::Ok(())
    };
    if let Err(error) = found.await {
        tracing::debug!("cannot look for the calls of MCP servers that have died: {error:#}");
    }
}

pub(super) async fn list(place: &Place, output: Output) -> anyhow::Result<()> {
    let (guard, tenant) = open(place).await?;
    mcp::find_lost_calls(&guard).await?;
    let mut sessions = mcp::sessions(&guard).await?;
    sessions.retain(|session| tenant.is_none() || session.tenant == tenant);
    output.show(&sessions, || {
        let headings = [
            "KEY",
            "TENANT",
            "RUN",
            "STATUS",
            "TAINTED",
            "CALLS",
            "WAITING",
            "LAST USED",
        ];
        let mut table = Table::new(
            headings,
            "No session is open, so the next call begins a fresh one.",
        );
        for SessionSummary {
            key,
            tenant,
            run,
            status,
            tainted,
            calls,
            waiting,
            used_at,
            ..
        } in &sessions
        {
            let tenant = tenant.as_deref().unwrap_or("-");
            let tainted = if *tainted { "yes" } else { "no" };
            table.row([
                key,
                &tenant,
                &short(run),
                status,
                &tainted,
                calls,
                waiting,
                used_at,
            ]);
        }
        table
    })
}

impl Reset {
    pub(super) async fn run(self, place: &Place, output: Output) -> anyhow::Result<()> {
        let (guard, tenant) = open(place).await?;
        let key = self
            .key
            .unwrap_or_else(|| mcp::default_session(self.actor.as_deref()));
        let run = mcp::reset_session(&guard, tenant.as_deref(), &key).await?;
        output.show(&json!({"key": key, "ended": run}), || {
            [format!(
                "Ended the session {key}, which was run {}. Start a new conversation too: the model still has what it read.",
                short(run)
            )]
        })
    }
}
