//! Appends to runs under their leases, many runs to a transaction.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::sql::{Access, Row, Sql, params};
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
    events: u64,
    status: RunStatus,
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
            let until = |commit: &Commit| if commit.release { Timestamp::default() } else { now.plus(term) };
            let mut results: Vec<_> = commits.iter().map(|_| None).collect();
            // Every worker takes its locks in one order, so no two batches wait for each other: new runs, then held
            // ones, then their approvals.
            insert_runs(sql, self, commits, now, until, &mut results)?;
            update_runs(sql, commits, now, until, &mut results)?;
            let lines = commits.iter().zip(&results).flat_map(|(commit, result)| {
                result.iter().flat_map(|committed| commit.lines.iter().map(|line| (committed.lease.no, line)))
            });
            let events = lines.clone().flat_map(|(run, line)| *params![run, line.seq, &line.hash.0, &*line.body]);
            let statement = "INSERT INTO toolgate_events (run, seq, hash, body) VALUES (?1, ?2, ?3, ?4)";
            sql.batch(statement, 4, &events.collect::<Vec<_>>())?;
            for (run, line) in lines {
                write_mark(sql, org, run, line)?;
            }
            Ok(results)
        })
    }

    /// Takes the lease of a run that is as `row` shows it, unless a worker has it.
    pub(crate) async fn acquire(&self, row: &RunRow, term: Duration) -> Result<Option<Committed>, StoreError> {
        row.is_here()?;
        let (no, events) = (row.no, row.seal.events);
        self.run_in(Access::WriteAhead, move |sql, _| {
            let now = sql.now()?;
            let taken = sql.first(
                "UPDATE toolgate_runs SET epoch = epoch + 1, lease_until = ?1
                 WHERE no = ?2 AND events = ?3 AND lease_until <= ?4 AND moved_to IS NULL
                 RETURNING no, epoch, events, status, cancelled_by",
                params![now.plus(term), no, events, now],
            )?;
            taken.map(committed).transpose()
        })
        .await
    }
}

fn committed(mut row: Row) -> Result<Committed, StoreError> {
    let lease = Lease { no: row.int()?, epoch: row.int()?, events: row.int()?, status: row.parsed()? };
    Ok(Committed { lease, cancelled_by: row.optional(Row::text)? })
}

fn insert_runs(
    sql: &mut dyn Sql,
    store: &Store,
    commits: &[&Commit],
    now: Timestamp,
    until: impl Fn(&Commit) -> Timestamp,
    results: &mut [Option<Committed>],
) -> Result<(), StoreError> {
    let (mut new, mut index_of) = (Vec::new(), HashMap::new());
    for (index, commit) in commits.iter().enumerate() {
        if commit.lease.is_none() && has_nul(&commit.start) {
            tracing::error!(run_id = %commit.start.run, "a run is refused, since its agent's or actor's name has a NUL");
            continue;
        }
        // Of two runs with one id, the first has it.
        if let (None, Some(seal)) = (commit.lease, &commit.seal)
            && *index_of.entry(commit.start.run).or_insert(index) == index
        {
            new.push((commit, seal, commit.start.run.to_string(), seal.head.to_string()));
        }
    }
    // SQLite has one writer at a time, and there runs keep the order in which they began.
    if store.spans_machines() {
        new.sort_by_key(|(commit, ..)| (&commit.start.session, commit.start.position, commit.start.run));
    }
    let rows = new.iter().flat_map(|(commit, seal, id, head)| {
        let start = &commit.start;
        *params![
            store.org(),
            id,
            &*start.agent,
            start.actor.as_ref().map(|actor| &actor.id),
            start.session.as_ref(),
            start.position,
            commit.started_at,
            now,
            seal.status.as_str(),
            seal.events,
            head,
            &seal.key,
            &seal.signature,
            until(commit),
        ]
    });
    let statement = "INSERT INTO toolgate_runs (org, id, agent, actor, session, position, started_at, updated_at,
                                                status, events, head, seal_key, seal, epoch, lease_until)
                     VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, 1, ?14)
                     ON CONFLICT DO NOTHING RETURNING id, no, epoch, events, status, cancelled_by";
    for mut row in sql.batch(statement, 14, &rows.collect::<Vec<_>>())? {
        if let Some(index) = index_of.get(&row.parsed()?) {
            results[*index] = Some(committed(row)?);
        }
    }
    Ok(())
}

/// Postgres cannot store a NUL, and would fail the batch of every other run with it.
fn has_nul(start: &Start) -> bool {
    let actor = start.actor.as_ref().map(|actor| actor.id.as_str());
    [Some(&*start.agent), actor, start.session.as_deref()].into_iter().flatten().any(|name| name.contains('\0'))
}

fn update_runs(
    sql: &mut dyn Sql,
    commits: &[&Commit],
    now: Timestamp,
    until: impl Fn(&Commit) -> Timestamp,
    results: &mut [Option<Committed>],
) -> Result<(), StoreError> {
    let held = commits.iter().enumerate().filter_map(|(index, commit)| {
        Some((commit.lease?, index, commit.seal.as_ref().map(|seal| seal.head.to_string())))
    });
    let mut held: Vec<_> = held.collect();
    held.sort_unstable_by_key(|(lease, ..)| (lease.no, lease.epoch));
    // Setting the status, even to what it is, makes SQLite write one more page: that of its index.
    let changes_status = |(lease, index, _): &(Lease, usize, _)| {
        commits[*index].seal.as_ref().is_some_and(|seal| seal.status != lease.status)
    };
    let (status, width) =
        if held.iter().any(changes_status) { (", status = COALESCE(?10, status)", 10) } else { ("", 9) };
    let rows = held.iter().flat_map(|(lease, index, head)| {
        let seal = commits[*index].seal.as_ref();
        let row = *params![
            until(commits[*index]),
            seal.map(|_| now),
            seal.map(|seal| seal.events),
            head.as_ref(),
            seal.map(|seal| &seal.key),
            seal.map(|seal| &seal.signature),
            lease.no,
            lease.epoch,
            lease.events,
            seal.map(|seal| seal.status.as_str()),
        ];
        row.into_iter().take(width)
    });
    // A commit with no lines has no seal, and only renews or ends its lease.
    let statement = format!(
        "UPDATE toolgate_runs
         SET lease_until = ?1, updated_at = COALESCE(?2, updated_at), events = COALESCE(?3, events),
             head = COALESCE(?4, head), seal_key = COALESCE(?5, seal_key), seal = COALESCE(?6, seal){status}
         WHERE no = ?7 AND epoch = ?8 AND events = ?9 RETURNING no, epoch, events, status, cancelled_by"
    );
    for row in sql.batch(&statement, width, &rows.collect::<Vec<_>>())? {
        let committed = committed(row)?;
        let key = (committed.lease.no, committed.lease.epoch);
        if let Ok(found) = held.binary_search_by_key(&key, |(lease, ..)| (lease.no, lease.epoch)) {
            results[held[found].1] = Some(committed);
        }
    }
    Ok(())
}

fn write_mark(sql: &mut dyn Sql, org: &str, run: i64, line: &Line) -> Result<(), StoreError> {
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
