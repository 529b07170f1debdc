//! Removes the events of old runs. Each run's row stays, with a signed tombstone, so its id is never free again.

use std::time::Duration;

use serde::Serialize;

use super::sql::{Access, Sql, params};
use super::{RunRow, Store};
use crate::journal::audit::Chain;
use crate::journal::tombstone::Tombstone;
use crate::journal::{AuditFailure, SigningKey, StoreError, TrustedKeys};
use crate::record::{Digest, Timestamp};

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
        Self { older_than: age, end_sessions: false, dry_run: false }
    }

    /// Also the sessions whose runs have all ended that long ago. Such a session takes no further run.
    pub fn end_sessions(self, end_sessions: bool) -> Self {
        Self { end_sessions, ..self }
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
    pub async fn prune(&self, which: Prune, key: &SigningKey, keys: &TrustedKeys) -> Result<Pruned, StoreError> {
        let now = self.run_in(Access::Read, |sql, _| sql.now()).await?;
        let (key, keys, cutoff) = (key.clone(), keys.clone(), now.minus(which.older_than));
        let mut sweep = Sweep { which, key, keys, now, cutoff, pruned: Pruned::default(), after: i64::MIN };
        loop {
            // Verifying is the slow part, and needs no lock: a run that has ended never changes.
            let buried;
            (buried, sweep) = self.run_in(Access::Read, move |sql, org| Ok((sweep.page(sql, org)?, sweep))).await?;
            match buried {
                None => return Ok(sweep.pruned),
                Some(buried) if buried.is_empty() || sweep.which.dry_run => {}
                Some(buried) => self.run_in(Access::Write, move |sql, org| bury(sql, org, &buried)).await?,
            }
        }
    }
}

struct Sweep {
    which: Prune,
    key: SigningKey,
    keys: TrustedKeys,
    now: Timestamp,
    cutoff: Timestamp,
    pruned: Pruned,
    after: i64,
}

impl Sweep {
    /// The tombstones for the next page of runs, if there is one.
    fn page(&mut self, sql: &mut dyn Sql, org: &str) -> Result<Option<Vec<(RunRow, Tombstone)>>, StoreError> {
        let rows = RunRow::page(sql, org, &mut self.after)?;
        if rows.is_empty() {
            return Ok(None);
        }
        let mut buried = Vec::new();
        for row in rows {
            match row.and_then(|row| self.group(sql, org, row)) {
                Err(StoreError::Tampered { run, problem }) => self.pruned.failures.push(AuditFailure { run, problem }),
                group => buried.append(&mut group?),
            }
        }
        self.pruned.runs += buried.len() as u64;
        self.pruned.events += buried.iter().map(|(row, _)| row.seal.events).sum::<u64>();
        Ok(Some(buried))
    }

    /// A session goes whole or not at all, since its history and taint are a fold over all its runs.
    fn group(&mut self, sql: &mut dyn Sql, org: &str, row: RunRow) -> Result<Vec<(RunRow, Tombstone)>, StoreError> {
        let is_old = |row: &RunRow| row.seal.status.is_final() && row.summary.updated_at <= self.cutoff;
        if row.tombstone.is_some() || !is_old(&row) {
            return Ok(Vec::new());
        }
        let rows = match &row.summary.session {
            None => vec![row],
            Some(session) => {
                let rows = if self.which.end_sessions { RunRow::left_of_session(sql, org, session)? } else { vec![] };
                if rows.is_empty() || !rows.iter().all(is_old) {
                    self.pruned.kept_for_sessions += 1;
                    return Ok(Vec::new());
                }
                if rows[0].no != row.no {
                    return Ok(Vec::new());
                }
                rows
            }
        };
        let buried = rows.into_iter().map(|row| Ok(self.tombstone(sql, org, &row)?.map(|tombstone| (row, tombstone))));
        Ok(buried.collect::<Result<Option<_>, StoreError>>()?.unwrap_or_default())
    }

    /// The age that counts is that of the last sealed event. The row's own time is not signed, and could be set back.
    fn tombstone(&self, sql: &mut dyn Sql, org: &str, row: &RunRow) -> Result<Option<Tombstone>, StoreError> {
        let (mut heads, mut ended_at) = (Vec::<Digest>::new(), self.now);
        let chain = Chain::read(sql, org, row, |chain, body| {
            heads.push(chain.head());
            if heads.len() as u64 == row.seal.events {
                ended_at = chain.parse(body)?.at;
            }
            Ok(())
        })?;
        chain.verify(&row.seal, &self.keys)?;
        Ok((ended_at <= self.cutoff).then(|| Tombstone::new(&self.key, org, row, &heads, self.now)))
    }
}

fn bury(sql: &mut dyn Sql, org: &str, buried: &[(RunRow, Tombstone)]) -> Result<(), StoreError> {
    sql.lock("prune")?;
    for (row, tombstone) in buried {
        let tombstone = serde_json::to_string(tombstone).map_err(StoreError::damaged)?;
        sql.execute(
            "UPDATE toolgate_runs SET tombstone = ?1, actor = NULL, cancelled_by = NULL WHERE no = ?2",
            params![&tombstone, row.no],
        )?;
        sql.execute("DELETE FROM toolgate_approvals WHERE run = ?1 AND org = ?2", params![row.no, org])?;
        sql.execute("DELETE FROM toolgate_run_tags WHERE run = ?1", params![row.no])?;
        sql.execute("DELETE FROM toolgate_events WHERE run = ?1", params![row.no])?;
    }
    Ok(())
}
