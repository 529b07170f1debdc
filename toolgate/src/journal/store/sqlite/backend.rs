//! SQLite's own statements. A statement costs no round trip here, so each row has one.

use rusqlite::params_from_iter;

use super::error::of_driver;
use super::transaction::Transaction;
use crate::journal::store::Committed;
use crate::journal::store::backend::{Backend, NewEvent, NewRun, RunUpdate};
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
    VALUES (1, ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15)
    ON CONFLICT DO NOTHING";

/// Setting the status, even to what it is, writes one more page: that of its index. So this leaves it out.
const UPDATE_RUN: &str = "
    UPDATE toolgate_runs
    SET lease_until = ?4, updated_at = COALESCE(?5, updated_at), events = COALESCE(?6, events),
        head = COALESCE(?7, head), seal_key = COALESCE(?8, seal_key), seal = COALESCE(?9, seal)
    WHERE no = ?1 AND epoch = ?2 AND events = ?3";

const UPDATE_RUN_AND_STATUS: &str = "
    UPDATE toolgate_runs
    SET lease_until = ?4, updated_at = ?5, events = ?6, head = ?7, seal_key = ?8, seal = ?9, status = ?10
    WHERE no = ?1 AND epoch = ?2 AND events = ?3";

const INSERT_EVENT: &str =
    "INSERT INTO toolgate_events (run, seq, hash, body) VALUES (?1, ?2, ?3, ?4)";

impl Backend for Transaction<'_> {
    fn migrate_from(&mut self, version: usize) -> Result<(), StoreError> {
        self.connection
            .execute_batch(MIGRATIONS[version])
            .map_err(of_driver)
    }

    fn insert_runs(&mut self, runs: &[NewRun<'_>]) -> Result<Vec<Option<Committed>>, StoreError> {
        let mut results = Vec::with_capacity(runs.len());
        for run in runs {
            let inserted = self.execute(INSERT_RUN, &run.params())?;
            results.push(if inserted == 0 {
                None
            } else {
                self.read_back(self.connection.last_insert_rowid())?
            });
        }
        Ok(results)
    }

    fn update_runs(
        &mut self,
        updates: &[RunUpdate<'_>],
    ) -> Result<Vec<Option<Committed>>, StoreError> {
        let mut results = Vec::with_capacity(updates.len());
        for update in updates {
            let params = update.params();
            let [without_status @ .., _] = &params;
            let updated = match update.new_status() {
                Some(_) => self.execute(UPDATE_RUN_AND_STATUS, &params)?,
                None => self.execute(UPDATE_RUN, without_status)?,
            };
            results.push(if updated == 0 {
                None
            } else {
                self.read_back(update.lease.no)?
            });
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
