//! Removes the events of runs that are past their retention period.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::removal::{BATCH_EVENTS, Removal, VerifiedRun};
use super::sql::{Access, Sql, blocking};
use super::{RunPages, RunRow, Settings, Store};
use crate::journal::{AuditFailure, SigningKey, StoreError, TrustedKeys};
use crate::record::{RunId, Timestamp};

/// Which runs to prune.
#[derive(Debug, Clone)]
#[must_use]
pub struct Prune {
    older_than: Duration,
    end_sessions: bool,
    dry_run: bool,
}

impl Prune {
    /// The runs in which nothing has happened for this long, and that belong to no session.
    pub fn older_than(age: Duration) -> Self {
        Self {
            older_than: age,
            end_sessions: false,
            dry_run: false,
        }
    }

    /// Also the sessions in which nothing has happened for that long. Such a session takes no further run.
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
    /// How many of them had not ended, and were cancelled.
    pub ended: u64,
    /// The old runs that stay because a person has yet to say whether an effect happened.
    pub unknown_outcomes: Vec<RunId>,
    /// How many old runs stay because their session may go on.
    pub kept_for_sessions: u64,
    /// The old runs that stay because they do not verify.
    pub failures: Vec<AuditFailure>,
}

impl Store {
    /// Removes the events of old runs that verify with `keys`. One that is paused or stopped is cancelled first.
    ///
    /// `key` signs a tombstone for each, so an audit must trust it. Checkpoints still verify afterwards.
    pub async fn prune(
        &self,
        which: Prune,
        key: &SigningKey,
        keys: &TrustedKeys,
    ) -> Result<Pruned, StoreError> {
        self.check_unconfined("pruning")?;
        if !which.dry_run {
            self.location.release_reserve();
        }
        let now = self.run_in(Access::Read, |sql, _| sql.now()).await?;
        let store = self.trusting(keys.keys().iter().copied());
        let settings = store.settings().await?;
        let keys = keys.without(&settings.retired);
        let mut pruner = Pruner {
            cutoff: now.minus(which.older_than),
            which,
            key: key.clone(),
            keys,
            store,
            settings,
            now,
            pages: RunPages::new(),
            selected: Vec::new(),
            pruned: Pruned::default(),
        };
        while !pruner.pages.is_done() {
            // Verifying is the slow part, and takes no lock. A run that goes on meanwhile is left alone.
            let store = self.clone();
            pruner = blocking(move || {
                store.transact(Access::Read, |sql, org| {
                    pruner.select_from_next_page(sql, org)
                })?;
                pruner.remove_selected(&store)?;
                Ok(pruner)
            })
            .await?;
        }
        Ok(pruner.pruned)
    }
}

/// A pruning under way.
struct Pruner {
    which: Prune,
    key: SigningKey,
    keys: TrustedKeys,
    /// It trusts those keys.
    store: Store,
    settings: Arc<Settings>,
    now: Timestamp,
    /// A run with an event after this stays.
    cutoff: Timestamp,
    pages: RunPages,
    /// What the last page had to prune, by session.
    selected: Vec<Vec<Removal>>,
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
        let mut rows = row.whole_session(sql, org)?;
        rows.retain(|row| row.tombstone.is_none());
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
        row.summary.updated_at <= self.cutoff && !row.is_held(self.now)
    }

    fn select_all_or_none(
        &mut self,
        sql: &mut dyn Sql,
        org: &str,
        rows: Vec<RunRow>,
    ) -> Result<(), StoreError> {
        let mut group = Vec::new();
        for row in rows {
            let run = VerifiedRun::read(sql, org, row, &self.keys, |_| {})?;
            if run.last_at > self.cutoff {
                return Ok(());
            }
            let untaken = self.store.untaken_answers(sql, &self.settings, &run.row)?;
            if run.has_unknown_outcome(&untaken) {
                self.pruned.unknown_outcomes.push(run.row.summary.id);
                return Ok(());
            }
            group.push(run.into_removal(org, &self.key, None, self.now));
        }
        self.selected.push(group);
        Ok(())
    }

    fn remove_selected(&mut self, store: &Store) -> Result<(), StoreError> {
        let mut groups = std::mem::take(&mut self.selected).into_iter().peekable();
        while groups.peek().is_some() {
            let mut batch = Vec::new();
            let mut planned = Counts::default();
            while planned.events < BATCH_EVENTS
                && let Some(group) = groups.next()
            {
                planned.add(&group);
                batch.push(group);
            }
            let mut left = Counts::default();
            if !self.which.dry_run {
                for group in store.remove_runs(batch)? {
                    left.add(&group);
                }
            }
            self.pruned.runs += planned.runs - left.runs;
            self.pruned.events += planned.events - left.events;
            self.pruned.ended += planned.unfinished - left.unfinished;
        }
        Ok(())
    }
}

#[derive(Default)]
struct Counts {
    runs: u64,
    events: u64,
    unfinished: u64,
}

impl Counts {
    fn add(&mut self, group: &[Removal]) {
        for Removal { row, .. } in group {
            self.runs += 1;
            self.events += row.seal.events;
            self.unfinished += u64::from(!row.summary.status.is_final());
        }
    }
}
