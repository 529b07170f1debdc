//! A transaction on one SQLite connection.

use rusqlite::types::{Assign, ValueRef};
use rusqlite::{CachedStatement, Connection, ToSql, params_from_iter};

use super::error::of_driver;
use crate::journal::store::sql::{Access, Cell, Param, Row, Sql, Work, params};
use crate::journal::{Clock, StoreError};
use crate::record::Timestamp;

pub(super) struct Transaction<'a> {
    pub(super) connection: &'a Connection,
    clock: Option<&'a dyn Clock>,
}

impl<'a> Transaction<'a> {
    /// Commits if `work` succeeds, and rolls back if not.
    pub(super) fn run(
        connection: &'a Connection,
        access: Access,
        clock: Option<&'a dyn Clock>,
        work: Work<'_>,
    ) -> Result<(), StoreError> {
        let mut transaction = Self { connection, clock };
        // Work that panicked has left its transaction open.
        transaction.roll_back_if_open()?;
        let result = transaction.run_and_commit(access, work);
        transaction.roll_back_if_open()?;
        result
    }

    fn run_and_commit(&mut self, access: Access, work: Work<'_>) -> Result<(), StoreError> {
        // A writer takes its lock at once. One that asks after it has read may be refused without any wait.
        let begin = if access == Access::Read {
            "BEGIN"
        } else {
            "BEGIN IMMEDIATE"
        };
        self.execute(begin, &[])?;
        work(self)?;
        self.execute("COMMIT", &[])?;
        Ok(())
    }

    fn roll_back_if_open(&self) -> Result<(), StoreError> {
        if self.connection.is_autocommit() {
            return Ok(());
        }
        self.connection.execute_batch("ROLLBACK").map_err(of_driver)
    }

    pub(super) fn prepare(&self, statement: &str) -> Result<CachedStatement<'a>, StoreError> {
        self.connection.prepare_cached(statement).map_err(of_driver)
    }
}

impl Sql for Transaction<'_> {
    fn query(&mut self, statement: &str, params: &[Param<'_>]) -> Result<Vec<Row>, StoreError> {
        let mut statement = self.prepare(statement)?;
        let columns = statement.column_count();
        let rows = statement
            .query_map(params_from_iter(params), |row| read_row(row, columns))
            .map_err(of_driver)?;
        rows.collect::<Result<_, _>>().map_err(of_driver)
    }

    fn execute(&mut self, statement: &str, params: &[Param<'_>]) -> Result<u64, StoreError> {
        let changed = self
            .prepare(statement)?
            .execute(params_from_iter(params))
            .map_err(of_driver)?;
        Ok(changed as u64)
    }

    fn has_table(&mut self, name: &str) -> Result<bool, StoreError> {
        Ok(self
            .first(
                "SELECT 1 FROM sqlite_schema WHERE type = 'table' AND name = ?1",
                params![name],
            )?
            .is_some())
    }

    fn now(&mut self) -> Result<Timestamp, StoreError> {
        Ok(self.clock.map_or_else(Timestamp::now, Clock::now))
    }

    /// A writing transaction has the whole database to itself already.
    fn lock(&mut self, _name: &str) -> Result<(), StoreError> {
        Ok(())
    }
}

fn read_row(row: &rusqlite::Row<'_>, columns: usize) -> rusqlite::Result<Row> {
    let mut cells = Vec::with_capacity(columns);
    for column in 0..columns {
        cells.push(match row.get_ref(column)? {
            ValueRef::Null => Cell::Null,
            ValueRef::Integer(value) => Cell::Int(value),
            ValueRef::Real(value) => Cell::Real(value),
            ValueRef::Text(bytes) | ValueRef::Blob(bytes) => Cell::Bytes(bytes.to_vec()),
        });
    }
    Ok(Row::new(cells))
}

impl ToSql for Param<'_> {
    fn to_sql(&self, parameter: Assign) -> rusqlite::Result<()> {
        let value = match *self {
            Self::Null => ValueRef::Null,
            Self::Int(value) => ValueRef::Integer(value),
            Self::Real(value) => ValueRef::Real(value),
            Self::Text(text) => ValueRef::Text(text.as_bytes()),
            Self::Bytes(bytes) => ValueRef::Blob(bytes),
        };
        value.to_sql(parameter)
    }
}
