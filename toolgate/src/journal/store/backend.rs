//! The operations for which each driver has statements of its own: migrations, and the writes of a commit.

use std::collections::HashSet;
use std::time::Duration;

use super::commit::{Commit, Committed, Lease, Line};
use super::sql::{Param, params};
use crate::journal::StoreError;
use crate::record::{RunStatus, Seal, Start, Timestamp};

/// One for each commit of a batch, in order: `None` if it was left out.
pub(crate) type Results = Vec<Option<Committed>>;

/// What SQLite and Postgres do differently inside a transaction.
///
/// The writes take all the rows of a batch at once, so that Postgres needs one round trip for each.
pub(crate) trait Backend {
    /// Takes the tables from this format version to the next.
    fn migrate_from(&mut self, version: usize) -> Result<(), StoreError>;

    /// Stores the new runs, each with its first lease, and then the held runs' leases and seals.
    ///
    /// A new run is left out if its id, or its position in its session, is taken. A held one is left out if its row
    /// no longer matches its lease.
    fn write_runs(&mut self, batch: &Batch<'_>) -> Result<Results, StoreError>;

    fn insert_events(&mut self, events: &[NewEvent<'_>]) -> Result<(), StoreError>;
}

/// The commits of one transaction, and the rows of their runs.
pub(crate) struct Batch<'a> {
    pub(super) commits: &'a [&'a Commit],
    /// No two have one id.
    pub(super) new_runs: Vec<NewRun<'a>>,
    pub(super) updates: Vec<RunUpdate<'a>>,
}

impl<'a> Batch<'a> {
    pub(super) fn new(org: &'a str, commits: &'a [&'a Commit], term: Duration) -> Self {
        // A statement adds the time to it, which must not overflow.
        let term = term.as_millis().min(i64::MAX as u128 / 2) as i64;
        let mut new_runs = Vec::new();
        let mut updates = Vec::new();
        let mut ids = HashSet::new();
        for (index, commit) in commits.iter().enumerate() {
            let seal = commit.seal.as_ref().map(StoredSeal::new);
            let lease_term = (!commit.release).then_some(term);
            if let Some(lease) = commit.lease {
                updates.push(RunUpdate {
                    index,
                    lease,
                    lease_term,
                    seal,
                });
                continue;
            }
            let Some(seal) = seal else { continue };
            let start = &*commit.start;
            if has_nul(start) {
                tracing::error!(run_id = %start.run, "a run is refused, since its agent's or actor's name has a NUL");
                continue;
            }
            let is_first_with_its_id = ids.insert(start.run);
            if is_first_with_its_id {
                new_runs.push(NewRun {
                    index,
                    org,
                    start,
                    id: start.run.to_string(),
                    started_at: commit.started_at,
                    seal,
                    lease_term,
                });
            }
        }
        Self {
            commits,
            new_runs,
            updates,
        }
    }
}

/// Postgres cannot store a NUL, and would fail the batch of every other run with it.
fn has_nul(start: &Start) -> bool {
    let actor = start.actor.as_ref().map(|actor| actor.id.as_str());
    let names = [
        Some(&*start.agent),
        actor,
        start.tenant.as_deref(),
        start.session.as_deref(),
    ];
    names.into_iter().flatten().any(|name| name.contains('\0'))
}

/// A run's first commit.
pub(crate) struct NewRun<'a> {
    /// The commit's place in its batch.
    pub(super) index: usize,
    org: &'a str,
    pub(super) start: &'a Start,
    /// The run's id as text.
    pub(super) id: String,
    started_at: Timestamp,
    seal: StoredSeal<'a>,
    /// In milliseconds. `None` ends the lease.
    lease_term: Option<i64>,
}

impl NewRun<'_> {
    /// The parameters of each driver's statement. With no `now`, a server goes by its own time.
    pub(super) fn params(&self, now: Option<Timestamp>) -> [Param<'_>; 15] {
        *params![
            self.org,
            &self.id,
            &*self.start.agent,
            self.start.actor.as_ref().map(|actor| &actor.id),
            self.start.session.as_ref(),
            self.start.position,
            self.started_at,
            now,
            self.seal.status.as_str(),
            self.seal.events,
            &self.seal.head,
            self.seal.key,
            self.seal.signature,
            self.lease_term,
            self.start.tenant.as_deref().unwrap_or_default(),
        ]
    }
}

/// A later commit of a run.
pub(crate) struct RunUpdate<'a> {
    /// The commit's place in its batch.
    pub(super) index: usize,
    pub(super) lease: Lease,
    /// In milliseconds. `None` ends the lease.
    lease_term: Option<i64>,
    /// `None` for a commit with no events, which only renews or ends its lease.
    seal: Option<StoredSeal<'a>>,
}

impl RunUpdate<'_> {
    /// The status, if it differs from the stored one.
    pub(super) fn new_status(&self) -> Option<RunStatus> {
        let status = self.seal.as_ref()?.status;
        (status != self.lease.status).then_some(status)
    }

    /// As for a new run. A null in the seal or the status leaves its column as it is.
    pub(super) fn params(&self, now: Option<Timestamp>) -> [Param<'_>; 10] {
        let seal = self.seal.as_ref();
        *params![
            self.lease.no,
            self.lease.epoch,
            self.lease.events,
            self.lease_term,
            now,
            seal.map(|seal| seal.events),
            seal.map(|seal| &seal.head),
            seal.map(|seal| seal.key),
            seal.map(|seal| seal.signature),
            self.new_status().map(RunStatus::as_str),
        ]
    }
}

/// A seal as a run's row has it, with the head as text.
struct StoredSeal<'a> {
    status: RunStatus,
    events: u64,
    head: String,
    key: &'a str,
    signature: &'a str,
}

impl<'a> StoredSeal<'a> {
    fn new(seal: &'a Seal) -> Self {
        let Seal {
            status,
            events,
            head,
            key,
            signature,
            ..
        } = seal;
        Self {
            status: *status,
            events: *events,
            head: head.to_string(),
            key,
            signature,
        }
    }
}

/// An event of the run with the number `run`.
pub(crate) struct NewEvent<'a> {
    pub(super) run: i64,
    pub(super) line: &'a Line,
}

impl NewEvent<'_> {
    /// The parameters of each driver's statement.
    pub(super) fn params(&self) -> [Param<'_>; 4] {
        *params![self.run, self.line.seq, &self.line.hash.0, &*self.line.body]
    }
}
