//! Finding, reading and cancelling runs.

mod search;

use std::str::FromStr;
use std::time::Duration;

use serde::Serialize;

pub use self::search::RunFilter;
use super::commit::close_approvals;
use super::sql::{Access, Param, Row, Sql, params};
use super::{Change, Store};
use crate::journal::seal::{SealedRun, Tombstone};
use crate::journal::{PublicKey, StoreError};
use crate::record::{RunId, RunKind, RunStatus, Seal, Timestamp};

const COLUMNS: &str = "no, id, agent, actor, tenant, session, position, started_at, updated_at, status, events, head, seal_key, seal, lease_until, cancelled_by, tombstone, moved_to";
/// A run that was written this far in the future was written by a clock that has since been set back.
const CLOCK_SLACK: Duration = Duration::from_secs(5);
/// How many runs or events are read at a time.
const PAGE: u32 = 256;

/// A run as lists show it. It is read from an index; only its events are sealed.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RunSummary {
    /// The run's id.
    pub id: RunId,
    /// The agent that it began with.
    pub agent: String,
    /// The id of its actor.
    pub actor: Option<String>,
    /// Its tenant.
    pub tenant: Option<String>,
    /// Its session.
    pub session: Option<String>,
    /// Where it stands.
    pub status: RunStatus,
    /// When it began.
    pub started_at: Timestamp,
    /// When it was last written.
    pub updated_at: Timestamp,
    /// How many events it has.
    pub events: u64,
}

/// A row of `toolgate_runs`. Nothing in it is to be believed until the run's chain has verified against `seal`.
#[derive(Debug, Clone)]
pub(crate) struct RunRow {
    /// The primary key, by which other tables name the run.
    pub(crate) no: i64,
    pub(crate) summary: RunSummary,
    /// How many runs of its session came before it.
    pub(crate) position: u32,
    pub(crate) seal: Seal,
    pub(crate) lease_until: Timestamp,
    pub(crate) cancelled_by: Option<String>,
    pub(crate) tombstone: Option<Tombstone>,
    /// The store that it was copied to before it had ended.
    pub(crate) moved_to: Option<String>,
}

impl RunRow {
    /// Reads [`COLUMNS`]. Once the run's id is known, a column that does not read is a failure of that run alone.
    fn read(mut row: Row) -> Result<Self, StoreError> {
        let no = row.int()?;
        let id = row.parsed()?;
        Self::read_rest(no, id, row).map_err(|error| StoreError::tampered(id, error))
    }

    fn read_rest(no: i64, id: RunId, mut row: Row) -> Result<Self, StoreError> {
        let agent = row.text()?;
        let actor = row.optional(Row::text)?;
        let tenant = Some(row.text()?).filter(|tenant| !tenant.is_empty());
        let session = row.optional(Row::text)?;
        let position = row.int()?;
        let started_at = row.time()?;
        let updated_at = row.time()?;
        let seal = Seal::new(
            row.parsed()?,
            row.int()?,
            row.parsed()?,
            row.text()?,
            row.text()?,
        );
        let lease_until = row.time()?;
        let cancelled_by = row.optional(Row::text)?;
        let tombstone = row.optional(Row::json)?;
        let moved_to = row.optional(Row::text)?;

        // A cancellation shows at once, though only the next worker to hold the run can seal it.
        let status = if cancelled_by.is_some() && !seal.status.is_final() {
            RunStatus::Cancelled
        } else {
            seal.status
        };
        let summary = RunSummary {
            id,
            agent,
            actor,
            tenant,
            session,
            status,
            started_at,
            updated_at,
            events: seal.events,
        };
        Ok(Self {
            no,
            summary,
            position,
            seal,
            lease_until,
            cancelled_by,
            tombstone,
            moved_to,
        })
    }

    /// Whether a worker has its lease. [`lease_is_free`] says the opposite in SQL.
    pub(crate) fn is_held(&self, now: Timestamp) -> bool {
        let updated_at = self.summary.updated_at;
        let is_of_a_wrong_clock =
            updated_at > now.plus(CLOCK_SLACK) && self.lease_until > updated_at;
        self.lease_until > now && !is_of_a_wrong_clock
    }

    /// Whether it says that it is running, though the process that ran it is gone.
    pub(crate) fn is_interrupted(&self, kind: Option<RunKind>, now: Timestamp) -> bool {
        // A session's caller runs its effects without the lease, which is then given up and set to zero.
        let needs_no_worker = kind == Some(RunKind::Session) && self.lease_until.millis() == 0;
        self.summary.status == RunStatus::Running && !self.is_held(now) && !needs_no_worker
    }

    /// What its tombstone is bound to.
    pub(crate) fn sealed<'a>(&'a self, org: &'a str) -> SealedRun<'a> {
        SealedRun {
            org,
            id: self.summary.id,
            session: self.summary.session.as_deref(),
            seal: &self.seal,
        }
    }

    /// Fails if one of them has been pruned, so that nothing takes such a run for one that never was.
    fn select(
        sql: &mut dyn Sql,
        condition: &str,
        params: &[Param<'_>],
    ) -> Result<Vec<Self>, StoreError> {
        let statement = format!("SELECT {COLUMNS} FROM toolgate_runs WHERE {condition}");
        let rows = sql.query(&statement, params)?;
        rows.into_iter()
            .map(|row| Self::read(row)?.unless_pruned())
            .collect()
    }

    fn unless_pruned(self) -> Result<Self, StoreError> {
        match &self.tombstone {
            Some(tombstone) => Err(StoreError::Pruned {
                run: self.summary.id,
                at: tombstone.pruned_at(),
            }),
            None => Ok(self),
        }
    }

    /// Fails if the run goes on in another store, which would not learn of what is done to it here.
    pub(super) fn check_not_moved(&self) -> Result<(), StoreError> {
        let Some(target) = &self.moved_to else {
            return Ok(());
        };
        let id = self.summary.id;
        Err(StoreError::Refused(format!(
            "run {id} was copied to {target}, and goes on only there; point TOOLGATE_STORE at that store"
        )))
    }

    pub(crate) fn last_of_session(
        sql: &mut dyn Sql,
        org: &str,
        tenant: Option<&str>,
        session: &str,
    ) -> Result<Option<Self>, StoreError> {
        let condition = "org = ?1 AND tenant = ?2 AND session = ?3 ORDER BY position DESC LIMIT 1";
        let tenant = tenant.unwrap_or_default();
        Ok(Self::select(sql, condition, params![org, tenant, session])?.pop())
    }

    /// The runs that have not been pruned, and name this key in their seals.
    pub(super) fn sealed_by(
        sql: &mut dyn Sql,
        org: &str,
        key: PublicKey,
    ) -> Result<Vec<Self>, StoreError> {
        let condition = "org = ?1 AND tombstone IS NULL AND seal_key LIKE ?2";
        Self::select(sql, condition, params![org, &format!("%{key}%")])
    }

    /// As the column has it.
    pub(super) fn stored_tenant(&self) -> &str {
        self.summary.tenant.as_deref().unwrap_or_default()
    }

    /// The runs of its session that came before it, in order.
    pub(crate) fn earlier_in_session(
        &self,
        sql: &mut dyn Sql,
        org: &str,
    ) -> Result<Vec<Self>, StoreError> {
        self.earlier_in_session_from(sql, org, 0)
    }

    /// The same, from the run at this position on.
    pub(crate) fn earlier_in_session_from(
        &self,
        sql: &mut dyn Sql,
        org: &str,
        first: u32,
    ) -> Result<Vec<Self>, StoreError> {
        let Some(session) = &self.summary.session else {
            return Ok(Vec::new());
        };
        let condition = "org = ?1 AND tenant = ?2 AND session = ?3 AND position < ?4 AND position >= ?5 ORDER BY position";
        Self::select(
            sql,
            condition,
            params![org, self.stored_tenant(), session, self.position, first],
        )
    }

    /// All the runs of its session, pruned ones too, in order. There are none if it has no session.
    pub(super) fn whole_session(
        &self,
        sql: &mut dyn Sql,
        org: &str,
    ) -> Result<Vec<Self>, StoreError> {
        if self.summary.session.is_none() {
            return Ok(Vec::new());
        }
        let statement = format!(
            "SELECT {COLUMNS} FROM toolgate_runs WHERE org = ?1 AND tenant = ?2 AND session = ?3 ORDER BY position"
        );
        let rows = sql.query(
            &statement,
            params![org, self.stored_tenant(), self.summary.session.as_ref()],
        )?;
        rows.into_iter().map(Self::read).collect()
    }
}

/// The condition that no worker holds the run `r`, for the time in this parameter.
///
/// A lease from a clock that was ahead would last until that time came. A worker that is alive renews it by the right one.
pub(super) fn lease_is_free(now: &str) -> String {
    let slack = CLOCK_SLACK.as_millis();
    format!(
        "(r.lease_until <= {now} OR r.updated_at - {slack} > {now} AND r.lease_until > r.updated_at)"
    )
}

/// Goes through all of an organisation's runs, oldest first and pruned ones too. It may outlive a transaction.
pub(crate) struct RunPages {
    last_no: i64,
    is_done: bool,
}

impl RunPages {
    pub(crate) fn new() -> Self {
        Self {
            last_no: i64::MIN,
            is_done: false,
        }
    }

    /// Whether a page has come back empty.
    pub(crate) fn is_done(&self) -> bool {
        self.is_done
    }

    /// The next page. A run that does not read is an error of its own, so that the others can still be checked.
    pub(crate) fn read_next(
        &mut self,
        sql: &mut dyn Sql,
        org: &str,
    ) -> Result<Vec<Result<RunRow, StoreError>>, StoreError> {
        // `||` keeps the planner on the primary key, where the index on the organisation would need a sort.
        let statement = format!(
            "SELECT no, {COLUMNS} FROM toolgate_runs WHERE no > ?1 AND org || '' = ?2 ORDER BY no LIMIT ?3"
        );
        let mut page = Vec::new();
        for mut row in sql.query(&statement, params![self.last_no, org, PAGE])? {
            self.last_no = row.int()?;
            page.push(RunRow::read(row));
        }
        self.is_done = page.is_empty();
        Ok(page)
    }
}

/// Visits the position, stored hash and body of each event of a run, in order and a page at a time.
pub(crate) fn for_each_line(
    sql: &mut dyn Sql,
    run: i64,
    visit: impl FnMut(i64, &[u8], &[u8]) -> Result<(), StoreError>,
) -> Result<(), StoreError> {
    for_each_line_from(sql, run, i64::MIN, visit)
}

/// The same, from the event at position `from`.
pub(crate) fn for_each_line_from(
    sql: &mut dyn Sql,
    run: i64,
    mut from: i64,
    mut visit: impl FnMut(i64, &[u8], &[u8]) -> Result<(), StoreError>,
) -> Result<(), StoreError> {
    loop {
        let statement = "SELECT seq, hash, body FROM toolgate_events WHERE run = ?1 AND seq >= ?2 ORDER BY seq LIMIT ?3";
        let rows = sql.query(statement, params![run, from, PAGE])?;
        let last_page = rows.len() < PAGE as usize;
        for mut row in rows {
            let seq: i64 = row.int()?;
            visit(seq, &row.bytes()?, &row.bytes()?)?;
            from = seq.saturating_add(1);
        }
        if last_page {
            return Ok(());
        }
    }
}

impl Store {
    /// The run whose id starts with `prefix`.
    pub async fn find_run(&self, prefix: &str) -> Result<RunId, StoreError> {
        self.find_id(
            "run",
            "toolgate_runs x CROSS JOIN toolgate_runs r WHERE r.no = x.no",
            prefix,
        )
        .await
    }

    /// The one id of a `what` that starts with `prefix`. In `source`, `x` has the ids and `r` is the run of each.
    pub(super) async fn find_id<T>(
        &self,
        what: &'static str,
        source: &'static str,
        prefix: &str,
    ) -> Result<T, StoreError>
    where
        T: FromStr<Err: std::fmt::Display> + Send + 'static,
    {
        let prefix = prefix.to_owned();
        self.run_on(Access::Read, move |sql, store| {
            let start = prefix.trim().to_ascii_lowercase();
            // `~` sorts after every character of an id.
            let end = format!("{start}~");
            let statement = format!(
                "SELECT x.id FROM {source} AND x.org = ?1 AND x.id >= ?2 AND x.id < ?3
                 AND r.tenant = COALESCE(?4, r.tenant) LIMIT 2"
            );
            match &mut sql.query(
                &statement,
                params![store.org(), &start, &end, store.tenant()],
            )?[..]
            {
                [row] if !start.is_empty() => row.parsed(),
                [] => Err(StoreError::NotFound { what, id: prefix }),
                _ => Err(StoreError::Ambiguous { what, prefix }),
            }
        })
        .await
    }

    /// A run's row. To a handle that is confined, another tenant's run is not there.
    pub(in crate::journal) fn run_row(
        &self,
        sql: &mut dyn Sql,
        id: RunId,
    ) -> Result<RunRow, StoreError> {
        self.row_even_if_pruned(sql, id)?.unless_pruned()
    }

    pub(super) fn row_even_if_pruned(
        &self,
        sql: &mut dyn Sql,
        id: RunId,
    ) -> Result<RunRow, StoreError> {
        let id = id.to_string();
        let statement = format!(
            "SELECT {COLUMNS} FROM toolgate_runs WHERE org = ?1 AND id = ?2 AND tenant = COALESCE(?3, tenant)"
        );
        let found = sql.first(&statement, params![self.org(), &id, self.tenant()])?;
        RunRow::read(found.ok_or(StoreError::NotFound { what: "run", id })?)
    }

    /// One run's summary.
    pub async fn run(&self, id: RunId) -> Result<RunSummary, StoreError> {
        self.run_on(Access::Read, move |sql, store| {
            Ok(store.run_row(sql, id)?.summary)
        })
        .await
    }

    /// Cancels a run. Its pending calls are withdrawn, and its worker starts no further effect.
    ///
    /// The next runner to touch the run writes the cancellation into its journal.
    pub async fn cancel(&self, id: RunId, by: &str) -> Result<(), StoreError> {
        let store = self.named(by);
        self.named(by)
            .change(move |sql, settings| {
                let row = store.run_row(sql, id)?;
                row.check_not_moved()?;
                if row.seal.status.is_final() && row.seal.status != RunStatus::Cancelled {
                    return Err(StoreError::Refused(format!(
                        "run {id} has {} already, so there is nothing to cancel",
                        row.seal.status
                    )));
                }
                sql.execute(
                "UPDATE toolgate_runs SET cancelled_by = ?1 WHERE no = ?2 AND cancelled_by IS NULL",
                params![&store.author.name, row.no],
            )?;
                close_approvals(sql, store.org(), row.no)?;
                // The column tells the run's worker at once. The log keeps anyone from taking that back.
                let is_new = !row.seal.status.is_final() && !settings.cancelled.contains_key(&id);
                Ok((
                    Vec::from_iter(is_new.then_some(Change::RunCancelled(id))),
                    (),
                ))
            })
            .await
    }

    /// The runs that no worker holds and that can go on: their worker died, or a question has an answer or lapsed.
    pub(crate) async fn due_runs(&self) -> Result<Vec<(RunId, String)>, StoreError> {
        self.run_in(Access::Read, |sql, org| {
            let now = sql.now()?;
            let is_free = lease_is_free("?2");
            let statement = format!(
                "SELECT id, agent FROM toolgate_runs r
                 WHERE status = 'running' AND org || '' = ?1 AND {is_free} AND moved_to IS NULL
                 UNION
                 SELECT r.id, r.agent FROM toolgate_approvals a CROSS JOIN toolgate_runs r
                 WHERE a.org = ?1 AND a.open = 1 AND a.answer IS NOT NULL
                   AND r.no = a.run AND {is_free} AND r.moved_to IS NULL
                 UNION
                 SELECT r.id, r.agent FROM toolgate_approvals a CROSS JOIN toolgate_runs r
                 WHERE a.org = ?1 AND a.open = 1 AND a.expires_at <= ?2
                   AND r.no = a.run AND {is_free} AND r.moved_to IS NULL"
            );
            let rows = sql.query(&statement, params![org, now])?;
            rows.into_iter()
                .map(|mut row| Ok((row.parsed()?, row.text()?)))
                .collect()
        })
        .await
    }
}
