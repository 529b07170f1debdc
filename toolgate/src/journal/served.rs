//! What the MCP server looks up across runs. These are only leads: a run is verified when it is loaded.

use std::sync::Arc;

use super::store::{Access, Store};
use super::{Location, StoreError};
use crate::journal::sql::{Row, params};
use crate::record::RunId;

/// A session's tenant and key.
pub(crate) type SessionKey = (Option<Arc<str>>, String);

/// The key of one generation of a session. The first has the session's own name.
pub(crate) fn generation_key(name: &str, generation: u32) -> String {
    match generation {
        0 | 1 => name.to_owned(),
        later => format!("{name}#{later}"),
    }
}

fn keys(rows: Vec<Row>) -> Result<Vec<SessionKey>, StoreError> {
    let mut keys = Vec::new();
    for mut row in rows {
        let tenant = Some(row.text()?).filter(|tenant| !tenant.is_empty());
        keys.push((tenant.map(Arc::from), row.text()?));
    }
    Ok(keys)
}

impl Store {
    /// The latest generation of a session that an MCP server has begun, or 1. Earlier ones may have been erased.
    pub(crate) async fn latest_generation(
        &self,
        tenant: Option<&str>,
        name: &str,
    ) -> Result<u32, StoreError> {
        let tenant = tenant.unwrap_or_default().to_owned();
        let start = format!("{name}#");
        let past_the_end = format!("{name}$");
        // SQLite compares bytes, and Postgres must be told to.
        let session = match self.location() {
            Location::Memory | Location::Sqlite(_) => "session",
            #[cfg(feature = "postgres")]
            Location::Postgres(_) => r#"session COLLATE "C""#,
        };
        self.run_in(Access::Read, move |sql, org| {
            let statement = format!(
                "SELECT session FROM toolgate_runs
                 WHERE org = ?1 AND {session} > ?2 AND {session} < ?3 AND tenant || '' = ?4 AND agent LIKE 'mcp:%'"
            );
            let mut latest = 1;
            for mut row in sql.query(&statement, params![org, &start, &past_the_end, &tenant])? {
                let number = row.text()?.strip_prefix(&start).and_then(|number| number.parse().ok());
                latest = latest.max(number.unwrap_or(1));
            }
            Ok(latest)
        })
        .await
    }

    /// Whether an MCP server has begun the generation after this one.
    pub(crate) async fn is_replaced(
        &self,
        tenant: Option<&str>,
        name: &str,
        generation: u32,
    ) -> Result<bool, StoreError> {
        let tenant = tenant.unwrap_or_default().to_owned();
        let next = generation_key(name, generation.saturating_add(1));
        self.run_in(Access::Read, move |sql, org| {
            let statement = "SELECT no FROM toolgate_runs
                             WHERE org = ?1 AND session = ?2 AND tenant = ?3 AND agent LIKE 'mcp:%' LIMIT 1";
            Ok(sql.first(statement, params![org, &next, &tenant])?.is_some())
        })
        .await
    }

    /// Whether a worker has this run's lease.
    pub(crate) async fn is_held(&self, run: RunId) -> Result<bool, StoreError> {
        self.run_in(Access::Read, move |sql, org| {
            let now = sql.now()?;
            let statement =
                "SELECT no FROM toolgate_runs WHERE org = ?1 AND id = ?2 AND lease_until > ?3";
            Ok(sql
                .first(statement, params![org, &run.to_string(), now])?
                .is_some())
        })
        .await
    }

    /// The keys of the sessions that nobody holds, and in which an MCP server may have died under an effect.
    pub(crate) async fn unheld_served_sessions(&self) -> Result<Vec<SessionKey>, StoreError> {
        self.run_in(Access::Read, |sql, org| {
            let now = sql.now()?;
            // `||` keeps the planner on the small index of running runs. A lease that was given up is set to zero,
            // so any other has lapsed.
            let statement = "SELECT tenant, session FROM toolgate_runs
                             WHERE status = 'running' AND org || '' = ?1 AND session IS NOT NULL AND moved_to IS NULL
                               AND lease_until <= ?2 AND (lease_until > 0 OR agent LIKE 'mcp:%')";
            keys(sql.query(statement, params![org, now])?)
        })
        .await
    }

    /// The keys of the sessions that an MCP server began and that have not finished, oldest first.
    pub(crate) async fn served_sessions(&self) -> Result<Vec<SessionKey>, StoreError> {
        self.run_in(Access::Read, |sql, org| {
            let statement = "SELECT tenant, session FROM toolgate_runs
                             WHERE org = ?1 AND session IS NOT NULL AND agent LIKE 'mcp:%' AND status <> 'finished'
                               AND tombstone IS NULL AND moved_to IS NULL ORDER BY no";
            keys(sql.query(statement, params![org])?)
        })
        .await
    }
}
