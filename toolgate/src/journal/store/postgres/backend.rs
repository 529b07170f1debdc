//! Postgres's own statements. Each writes many rows in one round trip.

use super::batch::RunsStatement;
use super::transaction::Transaction;
use crate::journal::store::backend::{Backend, Batch, NewEvent, Results};
use crate::journal::store::sql::Sql as _;
use crate::journal::{FORMAT_VERSION, StoreError};

/// A released migration never changes. Each has a twin for SQLite.
///
/// Text is `COLLATE "C"`, so that it sorts by its bytes as in SQLite. Finding an id by its start relies on that.
const MIGRATIONS: [&str; FORMAT_VERSION as usize] = [
    include_str!("migrations/1.sql"),
    include_str!("migrations/2.sql"),
];

const INSERT_EVENTS: &str = "
    INSERT INTO toolgate_events (run, seq, hash, body)
    SELECT * FROM unnest($1::int8[], $2::int8[], $3::bytea[], $4::text[])";

impl Backend for Transaction<'_> {
    fn migrate_from(&mut self, version: usize) -> Result<(), StoreError> {
        self.execute_script(MIGRATIONS[version])
    }

    fn write_runs(&mut self, batch: &Batch<'_>) -> Result<Results, StoreError> {
        let statement = RunsStatement::new(batch, Some(self.now()?));
        let rows = self.query_native(RunsStatement::TEXT, &statement.without_events())?;
        statement.results(rows)
    }

    fn insert_events(&mut self, events: &[NewEvent<'_>]) -> Result<(), StoreError> {
        let rows: Vec<_> = events.iter().map(NewEvent::params).collect();
        self.query_with_arrays(INSERT_EVENTS, &rows)?;
        Ok(())
    }
}
