//! SQLite's own statements. A statement costs no round trip here, so each row has one.

use rusqlite::params_from_iter;

use super::error::of_driver;
use super::transaction::Transaction;
use crate::journal::store::Committed;
use crate::journal::store::backend::{Backend, Batch, NewEvent, Results};
use crate::journal::store::sql::{Sql, params};
use crate::journal::{FORMAT_VERSION, StoreError};

/// A released migration never changes. Each has a twin for Postgres.
const MIGRATIONS: [&str; FORMAT_VERSION as usize] = [
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
];

const INSERT_RUN: &str = "
    INSERT INTO toolgate_runs (epoch, org, id, agent, actor, session, position, started_at, updated_at,
                               status, events, head, seal_key, seal, lease_until, tenant)
    VALUES (1, ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, COALESCE(?8 + ?14, 0), ?15)
    ON CONFLICT DO NOTHING";

/// Setting the status, even to what it is, writes one more page: that of its index. So this leaves it out.
const UPDATE_RUN: &str = "
    UPDATE toolgate_runs
    SET lease_until = COALESCE(?5 + ?4, 0), updated_at = IIF(?6 IS NULL, updated_at, ?5),
        events = COALESCE(?6, events), head = COALESCE(?7, head), seal_key = COALESCE(?8, seal_key),
        seal = COALESCE(?9, seal)
    WHERE no = ?1 AND epoch = ?2 AND events = ?3";

const UPDATE_RUN_AND_STATUS: &str = "
    UPDATE toolgate_runs
    SET lease_until = COALESCE(?5 + ?4, 0), updated_at = ?5, events = ?6, head = ?7, seal_key = ?8, seal = ?9,
        status = ?10
    WHERE no = ?1 AND epoch = ?2 AND events = ?3";

const INSERT_EVENT: &str =
    "INSERT INTO toolgate_events (run, seq, hash, body) VALUES (?1, ?2, ?3, ?4)";

impl Backend for Transaction<'_> {
    fn migrate_from(&mut self, version: usize) -> Result<(), StoreError> {
        self.connection
            .execute_batch(MIGRATIONS[version])
            .map_err(of_driver)
    }

    fn write_runs(&mut self, batch: &Batch<'_>) -> Result<Results, StoreError> {
        let now = Some(self.now()?);
        let mut results = vec![None; batch.commits.len()];
        for run in &batch.new_runs {
            if self.execute(INSERT_RUN, &run.params(now))? > 0 {
                results[run.index] = self.read_back(self.connection.last_insert_rowid())?;
            }
        }
        for update in &batch.updates {
            let params = update.params(now);
            let [without_status @ .., _] = &params;
            let updated = match update.new_status() {
                Some(_) => self.execute(UPDATE_RUN_AND_STATUS, &params)?,
                None => self.execute(UPDATE_RUN, without_status)?,
            };
            if updated > 0 {
                results[update.index] = self.read_back(update.lease.no)?;
            }
        }
        Ok(results)
    }

    fn insert_events(&mut self, events: &[NewEvent<'_>]) -> Result<(), StoreError> {
        let mut insert = self.prepare(INSERT_EVENT)?;
        for event in events {
            insert
                .execute(params_from_iter(event.params()))
                .map_err(of_driver)?;
        }
        Ok(())
    }
}

impl Transaction<'_> {
    /// For `RETURNING`, SQLite makes a temporary table each time, which costs more than reading the row again.
    fn read_back(&mut self, run: i64) -> Result<Option<Committed>, StoreError> {
        let statement =
            "SELECT no, epoch, events, status, cancelled_by FROM toolgate_runs WHERE no = ?1";
        self.first(statement, params![run])?
            .map(Committed::read)
            .transpose()
    }
}
