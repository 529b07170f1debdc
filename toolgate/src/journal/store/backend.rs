//! The operations for which each driver has statements of its own: migrations, and the writes of a commit.

use super::commit::{Committed, Lease, Line};
use super::sql::{Param, params};
use crate::journal::StoreError;
use crate::record::{RunStatus, Seal, Start, Timestamp};

/// What SQLite and Postgres do differently inside a transaction.
///
/// The writes take all the rows of a commit at once, so that Postgres needs one round trip for each kind.
pub(crate) trait Backend {
    /// Takes the tables from this format version to the next.
    fn migrate_from(&mut self, version: usize) -> Result<(), StoreError>;

    /// Stores runs, no two of which have one id, each with its first lease.
    ///
    /// Gives one result for each, in order: `None` if its id, or its position in its session, is taken.
    fn insert_runs(&mut self, runs: &[NewRun<'_>]) -> Result<Vec<Option<Committed>>, StoreError>;

    /// Renews or ends leases, and stores new seals.
    ///
    /// Gives one result for each, in order: `None` if the run's row no longer matches the lease.
    fn update_runs(
        &mut self,
        updates: &[RunUpdate<'_>],
    ) -> Result<Vec<Option<Committed>>, StoreError>;

    fn insert_events(&mut self, events: &[NewEvent<'_>]) -> Result<(), StoreError>;
}

/// A run's first commit.
pub(crate) struct NewRun<'a> {
    pub(super) org: &'a str,
    pub(super) start: &'a Start,
    /// The run's id as text.
    pub(super) id: String,
    pub(super) started_at: Timestamp,
    pub(super) updated_at: Timestamp,
    pub(super) seal: StoredSeal<'a>,
    pub(super) lease_until: Timestamp,
}

impl NewRun<'_> {
    /// The parameters of each driver's statement.
    pub(super) fn params(&self) -> [Param<'_>; 15] {
        *params![
            self.org,
            &self.id,
            &*self.start.agent,
            self.start.actor.as_ref().map(|actor| &actor.id),
            self.start.session.as_ref(),
            self.start.position,
            self.started_at,
            self.updated_at,
            self.seal.status.as_str(),
            self.seal.events,
            &self.seal.head,
            self.seal.key,
            self.seal.signature,
            self.lease_until,
            self.start.tenant.as_deref().unwrap_or_default(),
        ]
    }
}

/// A later commit of a run.
pub(crate) struct RunUpdate<'a> {
    pub(super) lease: Lease,
    pub(super) lease_until: Timestamp,
    pub(super) now: Timestamp,
    /// `None` for a commit with no events, which only renews or ends its lease.
    pub(super) seal: Option<StoredSeal<'a>>,
}

impl RunUpdate<'_> {
    /// The status, if it differs from the stored one.
    pub(super) fn new_status(&self) -> Option<RunStatus> {
        let status = self.seal.as_ref()?.status;
        (status != self.lease.status).then_some(status)
    }

    /// The parameters of each driver's statement. A null leaves its column as it is.
    pub(super) fn params(&self) -> [Param<'_>; 10] {
        let seal = self.seal.as_ref();
        *params![
            self.lease.no,
            self.lease.epoch,
            self.lease.events,
            self.lease_until,
            seal.is_some().then_some(self.now),
            seal.map(|seal| seal.events),
            seal.map(|seal| &seal.head),
            seal.map(|seal| seal.key),
            seal.map(|seal| seal.signature),
            self.new_status().map(RunStatus::as_str),
        ]
    }
}

/// A seal as a run's row has it, with the head as text.
pub(super) struct StoredSeal<'a> {
    status: RunStatus,
    events: u64,
    head: String,
    key: &'a str,
    signature: &'a str,
}

impl<'a> StoredSeal<'a> {
    pub(super) fn new(seal: &'a Seal) -> Self {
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
