//! The stored endpoint index. Entries are revoked, never deleted.

use std::collections::HashSet;

use serde::Serialize;

use super::Store;
use super::sql::{Access, Row, Sql, params};
use crate::journal::StoreError;
use crate::record::{Endpoint, Timestamp};

/// An entry of the endpoint index, with its history.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct EndpointEntry {
    /// What it matches.
    pub endpoint: Endpoint,
    /// When it was first stored.
    pub added_at: Timestamp,
    /// When it was revoked, if it is. It then blocks what it matches, whatever other entries say.
    pub revoked_at: Option<Timestamp>,
}

/// What is done to entries of the index.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Change {
    Add,
    Revoke,
    /// Adds an entry only if it is unknown, so that a revocation stands.
    Declare,
}

impl Change {
    /// What it does to an entry that is stored already.
    fn on_conflict(self) -> &'static str {
        match self {
            Self::Add => "DO UPDATE SET revoked_at = NULL, revision = ?5",
            Self::Revoke => "DO UPDATE SET revoked_at = ?4, revision = ?5",
            Self::Declare => "DO NOTHING",
        }
    }
}

impl Store {
    /// Every entry, active and revoked.
    pub async fn endpoints(&self) -> Result<Vec<EndpointEntry>, StoreError> {
        self.run_in(Access::Read, entries).await
    }

    /// Adds an entry, or makes a revoked one active again.
    pub async fn add_endpoint(&self, endpoint: &Endpoint) -> Result<(), StoreError> {
        self.write_endpoints(vec![endpoint.to_string()], Change::Add)
            .await
    }

    /// Revokes an entry, whether or not it was added. Running processes obey within a second.
    pub async fn revoke_endpoint(&self, endpoint: &Endpoint) -> Result<(), StoreError> {
        self.write_endpoints(vec![endpoint.to_string()], Change::Revoke)
            .await
    }

    /// Adds the entries that the index has never had, as a runner does for those that its clients declare. One that
    /// was revoked stays revoked.
    ///
    /// # Errors
    ///
    /// The store cannot be written.
    pub async fn declare_endpoints(&self, endpoints: &[Endpoint]) -> Result<(), StoreError> {
        let known = self.endpoints().await?;
        let known: HashSet<_> = known.iter().map(|entry| &entry.endpoint).collect();
        let new: Vec<_> = endpoints
            .iter()
            .filter(|endpoint| !known.contains(endpoint))
            .map(Endpoint::to_string)
            .collect();
        if new.is_empty() {
            return Ok(());
        }
        self.write_endpoints(new, Change::Declare).await
    }

    async fn write_endpoints(
        &self,
        entries: Vec<String>,
        change: Change,
    ) -> Result<(), StoreError> {
        self.run_in(Access::Write, move |sql, org| {
            sql.lock("endpoints")?;
            let now = sql.now()?;
            let revoked_at = (change == Change::Revoke).then_some(now);
            let revision = revision(sql, org)? + 1;
            mask_old_entries(sql, org)?;
            let statement = format!(
                "INSERT INTO toolgate_endpoints (org, entry, added_at, revoked_at, revision) VALUES (?1, ?2, ?3, ?4, ?5)
                 ON CONFLICT (org, entry) {}",
                change.on_conflict()
            );
            for entry in &entries {
                sql.execute(&statement, params![org, entry, now, revoked_at, revision])?;
            }
            Ok(())
        })
        .await
    }

    /// The index and its revision, unless that is still `known`.
    pub(crate) async fn endpoints_since(
        &self,
        known: i64,
    ) -> Result<Option<(i64, Vec<EndpointEntry>)>, StoreError> {
        self.run_in(Access::Read, move |sql, org| {
            let revision = revision(sql, org)?;
            if revision == known {
                return Ok(None);
            }
            Ok(Some((revision, entries(sql, org)?)))
        })
        .await
    }
}

/// Version 0.1 stored a webhook's path in the clear. Such a row gets today's spelling, so that a write finds it.
fn mask_old_entries(sql: &mut dyn Sql, org: &str) -> Result<(), StoreError> {
    for mut row in sql.query(
        "SELECT entry FROM toolgate_endpoints WHERE org = ?1",
        params![org],
    )? {
        let stored: String = row.parsed()?;
        let Ok(masked) = stored
            .parse::<Endpoint>()
            .map(|endpoint| endpoint.to_string())
        else {
            continue;
        };
        if masked == stored {
            continue;
        }
        // If both spellings are there, they become one row, and a revocation of either stands.
        sql.execute(
            "INSERT INTO toolgate_endpoints (org, entry, added_at, revoked_at, revision)
             SELECT org, ?3, added_at, revoked_at, revision FROM toolgate_endpoints WHERE org = ?1 AND entry = ?2
             ON CONFLICT (org, entry) DO UPDATE SET
                 revoked_at = COALESCE(toolgate_endpoints.revoked_at, excluded.revoked_at)",
            params![org, &stored, &masked],
        )?;
        sql.execute(
            "DELETE FROM toolgate_endpoints WHERE org = ?1 AND entry = ?2",
            params![org, &stored],
        )?;
    }
    Ok(())
}

fn revision(sql: &mut dyn Sql, org: &str) -> Result<i64, StoreError> {
    let latest = sql.first(
        "SELECT revision FROM toolgate_endpoints WHERE org = ?1 ORDER BY revision DESC LIMIT 1",
        params![org],
    )?;
    latest.map_or(Ok(0), |mut row| row.int())
}

fn entries(sql: &mut dyn Sql, org: &str) -> Result<Vec<EndpointEntry>, StoreError> {
    let rows = sql.query(
        "SELECT entry, added_at, revoked_at FROM toolgate_endpoints WHERE org = ?1 ORDER BY entry",
        params![org],
    )?;
    let read = |mut row: Row| {
        Ok(EndpointEntry {
            endpoint: row.parsed()?,
            added_at: row.time()?,
            revoked_at: row.optional(Row::time)?,
        })
    };
    rows.into_iter().map(read).collect()
}
