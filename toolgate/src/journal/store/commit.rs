//! Appends to runs under their leases, many runs to a transaction.

use std::sync::Arc;
use std::time::Duration;

use super::sql::{Access, Row, Sql, params};
use super::{RunRow, Store};
use crate::journal::StoreError;
use crate::record::{ApprovalId, Digest, Seal, Start, Timestamp};

/// One event, ready to be stored.
#[derive(Debug)]
pub(crate) struct Line {
    pub(crate) seq: u64,
    pub(crate) hash: Digest,
    pub(crate) body: String,
    pub(crate) mark: Mark,
}

/// What an event means beyond its own row.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Mark {
    None,
    Opens { id: ApprovalId, created_at: Timestamp, expires_at: Option<Timestamp> },
    Closes(ApprovalId),
    ClosesAll,
    StartsEffect,
}

/// A worker's hold on a stored run.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Lease {
    no: i64,
    epoch: i64,
    pub(crate) events: u64,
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
    pub(crate) release: bool,
}

pub(crate) struct Committed {
    pub(crate) lease: Lease,
    pub(crate) cancelled_by: Option<String>,
}

impl Store {
    /// Writes all the commits in one transaction. One whose run belongs to another worker is `None`, and left out.
    pub(crate) fn commit(&self, commits: &[&Commit], term: Duration) -> Result<Vec<Option<Committed>>, StoreError> {
        self.transact(Access::Write, |sql, org| {
            let now = sql.now()?;
            let write = |commit: &&Commit| {
                let until = if commit.release { Timestamp::default() } else { now.plus(term) };
                let Some(committed) = write_run(sql, org, commit, now, until)? else { return Ok(None) };
                commit.lines.iter().try_for_each(|line| write_line(sql, org, committed.lease.no, line))?;
                Ok(Some(committed))
            };
            commits.iter().map(write).collect()
        })
    }

    /// Takes the lease of a run that is as `row` shows it, unless a worker has it.
    pub(crate) async fn acquire(&self, row: &RunRow, term: Duration) -> Result<Option<Committed>, StoreError> {
        let (no, events) = (row.no, row.seal.events);
        self.run_in(Access::WriteAhead, move |sql, _| {
            let now = sql.now()?;
            let taken = sql.first(
                "UPDATE toolgate_runs SET epoch = epoch + 1, lease_until = ?1
                 WHERE no = ?2 AND events = ?3 AND lease_until <= ?4 RETURNING no, epoch, events, cancelled_by",
                params![now.plus(term), no, events, now],
            )?;
            taken.map(committed).transpose()
        })
        .await
    }
}

fn committed(mut row: Row) -> Result<Committed, StoreError> {
    let lease = Lease { no: row.int()?, epoch: row.int()?, events: row.int()? };
    Ok(Committed { lease, cancelled_by: row.optional(Row::text)? })
}

fn write_run(
    sql: &mut dyn Sql,
    org: &str,
    commit: &Commit,
    now: Timestamp,
    until: Timestamp,
) -> Result<Option<Committed>, StoreError> {
    let row = match (commit.lease, &commit.seal) {
        (None, None) => None,
        (None, Some(seal)) => {
            let start = &commit.start;
            sql.first(
                "INSERT INTO toolgate_runs (org, id, agent, actor, session, position, started_at, updated_at,
                                            status, events, head, seal_key, seal, epoch, lease_until)
                 VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, 1, ?14)
                 ON CONFLICT DO NOTHING RETURNING no, epoch, events, cancelled_by",
                params![
                    org,
                    &start.run.to_string(),
                    &*start.agent,
                    start.actor.as_ref().map(|actor| &actor.id),
                    start.session.as_ref(),
                    start.position,
                    commit.started_at,
                    now,
                    seal.status.as_str(),
                    seal.events,
                    &seal.head.to_string(),
                    &seal.key,
                    &seal.signature,
                    until,
                ],
            )?
        }
        (Some(lease), Some(seal)) => sql.first(
            "UPDATE toolgate_runs
             SET lease_until = ?1, updated_at = ?2, status = ?3, events = ?4, head = ?5, seal_key = ?6, seal = ?7
             WHERE no = ?8 AND epoch = ?9 AND events = ?10 RETURNING no, epoch, events, cancelled_by",
            params![
                until,
                now,
                seal.status.as_str(),
                seal.events,
                &seal.head.to_string(),
                &seal.key,
                &seal.signature,
                lease.no,
                lease.epoch,
                lease.events,
            ],
        )?,
        (Some(lease), None) => sql.first(
            "UPDATE toolgate_runs SET lease_until = ?1
             WHERE no = ?2 AND epoch = ?3 AND events = ?4 RETURNING no, epoch, events, cancelled_by",
            params![until, lease.no, lease.epoch, lease.events],
        )?,
    };
    row.map(committed).transpose()
}

fn write_line(sql: &mut dyn Sql, org: &str, run: i64, line: &Line) -> Result<(), StoreError> {
    sql.execute(
        "INSERT INTO toolgate_events (run, seq, hash, body) VALUES (?1, ?2, ?3, ?4)",
        params![run, line.seq, &line.hash.0, &line.body],
    )?;
    match line.mark {
        Mark::None | Mark::StartsEffect => Ok(0),
        Mark::Opens { id, created_at, expires_at } => sql.execute(
            "INSERT INTO toolgate_approvals (org, id, run, seq, created_at, expires_at, open) VALUES (?1, ?2, ?3, ?4, ?5, ?6, 1)",
            params![org, &id.to_string(), run, line.seq, created_at, expires_at],
        ),
        Mark::Closes(id) => {
            sql.execute("UPDATE toolgate_approvals SET open = 0 WHERE org = ?1 AND id = ?2", params![org, &id.to_string()])
        }
        Mark::ClosesAll => close_approvals(sql, org, run),
    }
    .map(drop)
}

pub(super) fn close_approvals(sql: &mut dyn Sql, org: &str, run: i64) -> Result<u64, StoreError> {
    sql.execute("UPDATE toolgate_approvals SET open = 0 WHERE org = ?1 AND open = 1 AND run = ?2", params![org, run])
}
