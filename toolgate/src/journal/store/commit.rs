//! Appends to runs under their leases, many runs to a transaction.
//!
//! # Invariants of the lease
//!
//! - A run has one writer. Taking the lease raises the `epoch` in the run's row, and a commit changes the row only if
//!   it has the epoch and the number of events that its [`Lease`] remembers. So a worker that stalled cannot write once
//!   another has taken over, whatever the clocks say.
//! - Time decides only when a lease may be taken: once `lease_until` has passed, by [`Sql::now`]. A lease that has
//!   lapsed, and that nobody took, is still good.
//! - A lease is taken only if the run has as many events as the taker has read, so nobody goes on from an old state.
//! - A run's events, its seal and its approvals change in one transaction, and only if its row did. So the stored seal
//!   always covers exactly the stored events.
//! - A run that is refused does not fail the others in its transaction.

use std::sync::Arc;
use std::time::Duration;

use super::backend::{Batch, NewEvent, Results};
use super::runs::lease_is_free;
use super::sql::{Access, Row, Sql, params};
use super::verified::{run_mark, session_mark};
use super::{RunRow, Store};
use crate::journal::StoreError;
use crate::record::{ApprovalId, Digest, RunStatus, Seal, Start, Timestamp};

/// One event, ready to be stored.
#[derive(Debug)]
pub(crate) struct Line {
    pub(crate) seq: u64,
    pub(crate) hash: Digest,
    pub(crate) body: Box<str>,
    pub(crate) mark: Mark,
}

/// What an event means beyond its own row.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Mark {
    None,
    /// It puts a question in the inbox.
    Opens {
        id: ApprovalId,
        created_at: Timestamp,
        expires_at: Option<Timestamp>,
    },
    /// It takes this question out of the inbox.
    Closes(ApprovalId),
    /// It ends a call that had this approval, without running it.
    LeavesUnused(ApprovalId),
    /// It takes all the run's questions out of the inbox.
    ClosesAll,
    /// A tool with side effects runs once it is stored.
    StartsEffect,
}

/// A worker's right to append to a stored run: the run's row as the worker last left it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Lease {
    /// The run's number, which is its primary key.
    pub(super) no: i64,
    pub(super) epoch: i64,
    pub(super) events: u64,
    pub(super) status: RunStatus,
}

/// What one run adds to a transaction.
pub(crate) struct Commit {
    pub(crate) start: Arc<Start>,
    pub(crate) started_at: Timestamp,
    /// `None` for a run that is not stored yet.
    pub(crate) lease: Option<Lease>,
    pub(crate) lines: Vec<Line>,
    /// The seal over the new head, if there are lines.
    pub(crate) seal: Option<Seal>,
    /// The lease ends with this commit.
    pub(crate) release: bool,
}

impl Commit {
    /// Whether putting the run back to before this commit could repeat an effect, or undo an answer or a taint.
    ///
    /// A short run that only reads has nothing to lose, and is spared the write.
    fn needs_mark(&self) -> bool {
        self.start.session.is_some()
            || self.release && self.lease.is_some()
            || self.lines.iter().any(|line| line.mark != Mark::None)
    }

    /// Whether it writes to more tables than those of runs and events.
    fn changes_approvals(&self) -> bool {
        let mut marks = self.lines.iter().map(|line| line.mark);
        marks.any(|mark| !matches!(mark, Mark::None | Mark::StartsEffect))
    }
}

/// What a worker learns from writing a run's row.
#[derive(Clone)]
pub(crate) struct Committed {
    pub(crate) lease: Lease,
    pub(crate) cancelled_by: Option<String>,
}

impl Committed {
    /// Reads the columns `no, epoch, events, status, cancelled_by`.
    pub(super) fn read(mut row: Row) -> Result<Self, StoreError> {
        let lease = Lease {
            no: row.int()?,
            epoch: row.int()?,
            events: row.int()?,
            status: row.parsed()?,
        };
        Ok(Self {
            lease,
            cancelled_by: row.optional(Row::text)?,
        })
    }
}

impl Store {
    /// Writes all the commits in one transaction, and gives one result for each, in order.
    ///
    /// A commit whose run belongs to another worker is left out, and its result is `None`.
    pub(crate) fn commit(
        &self,
        commits: &[&Commit],
        term: Duration,
    ) -> Result<Results, StoreError> {
        let settings = self.last_settings().unwrap_or_default();
        settings.check_key(&self.signing_key()?, self.now())?;
        let batch = Batch::new(self.org(), commits, term);
        if !commits.iter().any(|commit| commit.changes_approvals())
            && let Some(results) = self.database.write_at_once(self.clock.as_deref(), &batch)?
        {
            return Ok(results);
        }
        self.transact(Access::Write, |sql, org| {
            // Every worker takes its locks in one order, so no two batches wait for each other: new runs, then held
            // ones, then their approvals.
            let results = sql.write_runs(&batch)?;
            let events = accepted_events(commits, &results);
            sql.insert_events(&events)?;
            for event in &events {
                write_mark(sql, org, event)?;
            }
            Ok(results)
        })
    }

    /// Raises the high-water marks of runs whose commits are on disk.
    pub(crate) fn mark_commits<'a>(
        &self,
        commits: impl Iterator<Item = &'a Commit>,
    ) -> Result<(), StoreError> {
        if self.is_in_memory() {
            return Ok(());
        }
        let generation = self
            .last_settings()
            .map_or(0, |settings| settings.generation);
        let mut marks = Vec::new();
        for commit in commits.filter(|commit| commit.needs_mark()) {
            let Some(seal) = &commit.seal else { continue };
            marks.push(run_mark(&commit.start, seal.events, generation));
            if commit.lease.is_none() {
                marks.extend(session_mark(&commit.start, generation));
            }
        }
        self.marks.raise(self.org(), &marks)
    }

    /// Takes the lease of a run that is as `row` shows it, unless a worker has it.
    pub(crate) async fn acquire(
        &self,
        row: &RunRow,
        term: Duration,
    ) -> Result<Option<Committed>, StoreError> {
        row.check_not_moved()?;
        let no = row.no;
        let events = row.seal.events;
        self.run_in(Access::WriteAhead, move |sql, _| {
            let now = sql.now()?;
            let statement = format!(
                "UPDATE toolgate_runs AS r SET epoch = epoch + 1, lease_until = ?1, updated_at = ?4
                 WHERE no = ?2 AND events = ?3 AND {} AND moved_to IS NULL AND tombstone IS NULL
                 RETURNING no, epoch, events, status, cancelled_by",
                lease_is_free("?4")
            );
            let taken = sql.first(&statement, params![now.plus(term), no, events, now])?;
            taken.map(Committed::read).transpose()
        })
        .await
    }
}

/// The events of the runs whose rows were written.
fn accepted_events<'a>(commits: &[&'a Commit], results: &Results) -> Vec<NewEvent<'a>> {
    let mut events = Vec::new();
    for (commit, result) in commits.iter().zip(results) {
        if let Some(committed) = result {
            events.extend(commit.lines.iter().map(|line| NewEvent {
                run: committed.lease.no,
                line,
            }));
        }
    }
    events
}

fn write_mark(sql: &mut dyn Sql, org: &str, event: &NewEvent<'_>) -> Result<(), StoreError> {
    match event.line.mark {
        Mark::None | Mark::StartsEffect => {}
        Mark::Opens {
            id,
            created_at,
            expires_at,
        } => {
            sql.execute(
                "INSERT INTO toolgate_approvals (org, id, run, seq, created_at, expires_at, open)
                 VALUES (?1, ?2, ?3, ?4, ?5, ?6, 1)",
                params![
                    org,
                    &id.to_string(),
                    event.run,
                    event.line.seq,
                    created_at,
                    expires_at
                ],
            )?;
            super::notices::queue_question(sql, org, id, expires_at)?;
        }
        Mark::Closes(id) => {
            let statement = "UPDATE toolgate_approvals SET open = 0 WHERE org = ?1 AND id = ?2";
            sql.execute(statement, params![org, &id.to_string()])?;
        }
        Mark::LeavesUnused(id) => {
            tracing::warn!(
                "a call that was approved cannot run; see `toolgate approvals show {id}`"
            );
            let now = sql.now()?;
            let statement =
                "UPDATE toolgate_approvals SET not_run_at = ?3 WHERE org = ?1 AND id = ?2";
            sql.execute(statement, params![org, &id.to_string(), now])?;
            super::notices::queue_not_run(sql, org, id)?;
        }
        Mark::ClosesAll => close_approvals(sql, org, event.run)?,
    }
    Ok(())
}

pub(super) fn close_approvals(sql: &mut dyn Sql, org: &str, run: i64) -> Result<(), StoreError> {
    sql.execute(
        "UPDATE toolgate_approvals SET open = 0 WHERE org = ?1 AND open = 1 AND run = ?2",
        params![org, run],
    )?;
    Ok(())
}
