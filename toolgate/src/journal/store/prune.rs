//! Removes the events of old runs. Each run's row stays, with a signed tombstone, so its id is never free again.

use std::time::Duration;

use serde::Serialize;

use super::sql::{Access, Sql, params};
use super::{RunPages, RunRow, Store};
use crate::journal::read_chain::ReadChain as _;
use crate::journal::seal::{Chain, Tombstone};
use crate::journal::{AuditFailure, SigningKey, StoreError, TrustedKeys};
use crate::record::{RunStatus, Timestamp};

/// Which runs to prune.
#[derive(Debug, Clone)]
#[must_use]
pub struct Prune {
    older_than: Duration,
    end_sessions: bool,
    dry_run: bool,
}

impl Prune {
    /// The runs that ended longer ago than this, and belong to no session.
    pub fn older_than(age: Duration) -> Self {
        Self {
            older_than: age,
            end_sessions: false,
            dry_run: false,
        }
    }

    /// Also the sessions whose runs have all ended that long ago. Such a session takes no further run.
    pub fn end_sessions(self, end_sessions: bool) -> Self {
        Self {
            end_sessions,
            ..self
        }
    }

    /// Only counts them.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }
}

/// What [`Store::prune`] did.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Pruned {
    /// How many runs were pruned.
    pub runs: u64,
    /// How many events they had.
    pub events: u64,
    /// How many old runs stay because their session may go on.
    pub kept_for_sessions: u64,
    /// The old runs that stay because they do not verify.
    pub failures: Vec<AuditFailure>,
}

impl Store {
    /// Removes the events of old runs that have ended and that verify with `keys`.
    ///
    /// `key` signs a tombstone for each, so an audit must trust it. Checkpoints still verify afterwards.
    pub async fn prune(
        &self,
        which: Prune,
        key: &SigningKey,
        keys: &TrustedKeys,
    ) -> Result<Pruned, StoreError> {
        self.check_unconfined("pruning")?;
        let now = self.run_in(Access::Read, |sql, _| sql.now()).await?;
        let keys = keys.without(
            &self
                .trusting(keys.keys().iter().copied())
                .settings()
                .await?
                .retired,
        );
        let mut pruner = Pruner {
            cutoff: now.minus(which.older_than),
            which,
            key: key.clone(),
            keys,
            now,
            pages: RunPages::new(),
            selected: Vec::new(),
            pruned: Pruned::default(),
        };
        while !pruner.pages.is_done() {
            // Verifying is the slow part, and needs no lock: a run that has ended never changes.
            let select = move |sql: &mut dyn Sql, org: &str| {
                pruner.select_from_next_page(sql, org)?;
                Ok(pruner)
            };
            pruner = self.run_in(Access::Read, select).await?;
            let selected = std::mem::take(&mut pruner.selected);
            if !selected.is_empty() && !pruner.which.dry_run {
                self.run_in(Access::Write, move |sql, org| {
                    remove_events(sql, org, &selected)
                })
                .await?;
            }
        }
        Ok(pruner.pruned)
    }
}

/// A run that is old enough and has verified.
struct Prunable {
    row: RunRow,
    tombstone: Tombstone,
}

/// A pruning under way.
struct Pruner {
    which: Prune,
    key: SigningKey,
    keys: TrustedKeys,
    now: Timestamp,
    /// A run that ended after this stays.
    cutoff: Timestamp,
    pages: RunPages,
    /// What the last page had to prune.
    selected: Vec<Prunable>,
    pruned: Pruned,
}

impl Pruner {
    fn select_from_next_page(&mut self, sql: &mut dyn Sql, org: &str) -> Result<(), StoreError> {
        for row in self.pages.read_next(sql, org)? {
            let selected = match row {
                Ok(row) => self.select(sql, org, row),
                Err(error) => Err(error),
            };
            match selected {
                Ok(()) => {}
                Err(StoreError::Tampered { run, problem }) => {
                    self.pruned.failures.push(AuditFailure { run, problem })
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// A session goes whole or not at all, since its history and taint are a fold over all its runs.
    fn select(&mut self, sql: &mut dyn Sql, org: &str, row: RunRow) -> Result<(), StoreError> {
        if row.tombstone.is_some() || !self.looks_old(&row) {
            return Ok(());
        }
        if row.summary.session.is_none() {
            return self.select_all_or_none(sql, org, vec![row]);
        }
        if !self.which.end_sessions {
            self.pruned.kept_for_sessions += 1;
            return Ok(());
        }
        let rows = row.unpruned_in_session(sql, org)?;
        if rows.is_empty() || !rows.iter().all(|row| self.looks_old(row)) {
            self.pruned.kept_for_sessions += 1;
            return Ok(());
        }
        // A session is selected once, at its first run.
        if rows[0].no != row.no {
            return Ok(());
        }
        self.select_all_or_none(sql, org, rows)
    }

    fn looks_old(&self, row: &RunRow) -> bool {
        // A guard's session never ends by itself, and counts as ended while it has nothing under way.
        let has_ended = row.seal.status.is_final() || row.seal.status == RunStatus::Open;
        has_ended && row.summary.updated_at <= self.cutoff
    }

    fn select_all_or_none(
        &mut self,
        sql: &mut dyn Sql,
        org: &str,
        rows: Vec<RunRow>,
    ) -> Result<(), StoreError> {
        let mut runs = Vec::new();
        for row in rows {
            let Some(tombstone) = self.tombstone(sql, org, &row)? else {
                return Ok(());
            };
            runs.push(Prunable { row, tombstone });
        }
        for run in runs {
            self.pruned.runs += 1;
            self.pruned.events += run.row.seal.events;
            self.selected.push(run);
        }
        Ok(())
    }

    /// Verifies a run, and signs its tombstone if it is old enough.
    ///
    /// The age that counts is that of the last sealed event. The row's own time is not signed, and could be set back.
    fn tombstone(
        &self,
        sql: &mut dyn Sql,
        org: &str,
        row: &RunRow,
    ) -> Result<Option<Tombstone>, StoreError> {
        let mut heads = Vec::new();
        let mut ended_at = self.now;
        let chain = Chain::read(sql, org, row, |chain, body| {
            heads.push(chain.head());
            if chain.events() == row.seal.events {
                ended_at = chain.parse(body)?.at;
            }
            Ok(())
        })?;
        chain.verify(&row.seal, &self.keys)?;
        if ended_at > self.cutoff {
            return Ok(None);
        }
        Ok(Some(Tombstone::new(
            &self.key,
            row.sealed(org),
            &heads,
            self.now,
        )))
    }
}

fn remove_events(sql: &mut dyn Sql, org: &str, runs: &[Prunable]) -> Result<(), StoreError> {
    sql.lock("prune")?;
    for Prunable { row, tombstone } in runs {
        let tombstone = serde_json::to_string(tombstone).map_err(StoreError::damaged)?;
        // A guard's session may have gone on since it was verified. The new epoch stops a step that is under way.
        let marked = sql.first(
            "UPDATE toolgate_runs SET tombstone = ?1, actor = NULL, cancelled_by = NULL, epoch = epoch + 1
             WHERE no = ?2 AND events = ?3 RETURNING no",
            params![&tombstone, row.no, row.seal.events],
        )?;
        if marked.is_none() {
            continue;
        }
        sql.execute(
            "DELETE FROM toolgate_answers
             WHERE org = ?2 AND approval IN (SELECT id FROM toolgate_approvals WHERE run = ?1)",
            params![row.no, org],
        )?;
        sql.execute(
            "DELETE FROM toolgate_approvals WHERE run = ?1 AND org = ?2",
            params![row.no, org],
        )?;
        sql.execute(
            "DELETE FROM toolgate_run_tags WHERE run = ?1",
            params![row.no],
        )?;
        sql.execute(
            "DELETE FROM toolgate_events WHERE run = ?1",
            params![row.no],
        )?;
    }
    Ok(())
}
