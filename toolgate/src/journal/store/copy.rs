//! Copies a SQLite store into Postgres, row for row, so that every seal still holds.

use serde::Serialize;

use super::postgres::{EmptyTable, Postgres, Transaction};
use super::sql::{Access, Param, Sql, params};
use super::{Location, Store, blocking};
use crate::journal::StoreError;

/// How many rows are read at a time.
const PAGE: u32 = 256;
const UNFINISHED: &str = "status NOT IN ('finished', 'failed', 'cancelled')";

/// What [`Store::copy_to`] copied.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Copied {
    /// How many runs.
    pub runs: u64,
    /// How many events.
    pub events: u64,
    /// How many of the runs can still go on. They do so only in the copy.
    pub unfinished: u64,
}

impl Store {
    /// Copies this SQLite store, with all its organisations, into an empty Postgres store: all of it or none.
    ///
    /// Runs that have not ended are marked as moved, since resuming one in both stores would repeat its effects.
    ///
    /// # Errors
    ///
    /// The stores are of other kinds, a worker still holds a lease in this one, or the target has rows already.
    pub async fn copy_to(&self, target: &Self) -> Result<Copied, StoreError> {
        let url = match target.location() {
            Location::Postgres(url) if !self.spans_machines() => url.clone(),
            _ => {
                return Err(StoreError::Refused(format!(
                    "a copy goes from SQLite to Postgres, not from {} to {}",
                    self.location, target.location
                )));
            }
        };
        let source = self.clone();
        blocking(move || {
            let target = Postgres::new(&url)?;
            // The source's write lock is held throughout, so that nothing is added to it that the copy would miss.
            source.transact(Access::Write, |from, _| {
                let copied = target.in_transaction(Access::Write, None, |to| copy(from, to))?;
                // The new epoch shuts out a worker that has only stalled.
                let mark = format!(
                    "UPDATE toolgate_runs SET moved_to = ?1, epoch = epoch + 1 WHERE {UNFINISHED}"
                );
                from.execute(&mark, params![&url.to_string()])?;
                Ok(copied)
            })
        })
        .await
    }
}

fn copy(from: &mut dyn Sql, to: &mut Transaction<'_>) -> Result<Copied, StoreError> {
    let now = from.now()?;
    if count(from, "toolgate_runs WHERE lease_until > ?1", params![now])? > 0 {
        return Err(StoreError::Refused(
            "a worker is still writing to the store; stop it, wait for its lease to lapse, and copy again".into(),
        ));
    }
    let names = from.query(
        "SELECT name FROM sqlite_schema WHERE type = 'table' AND name GLOB 'toolgate_*' AND name <> 'toolgate_format'",
        &[],
    )?;
    // The migration gives this table its one row.
    to.execute("DELETE FROM toolgate_index_cursor", &[])?;
    let mut tables = Vec::new();
    for mut row in names {
        tables.push(to.lock_empty_table(row.text()?)?);
    }
    for table in &tables {
        copy_table(from, to, table)?;
    }
    Ok(Copied {
        runs: count(from, "toolgate_runs", &[])?,
        events: count(from, "toolgate_events", &[])?,
        unfinished: count(from, &format!("toolgate_runs WHERE {UNFINISHED}"), &[])?,
    })
}

fn count(sql: &mut dyn Sql, rows: &str, params: &[Param<'_>]) -> Result<u64, StoreError> {
    sql.first(&format!("SELECT COUNT(*) FROM {rows}"), params)?
        .map_or(Ok(0), |mut row| row.int())
}

fn copy_table(
    from: &mut dyn Sql,
    to: &mut Transaction<'_>,
    table: &EmptyTable,
) -> Result<(), StoreError> {
    let columns = table.column_list();
    let select = format!(
        "SELECT rowid, {columns} FROM {} WHERE rowid > ?1 ORDER BY rowid LIMIT ?2",
        table.name
    );
    let mut last_rowid = i64::MIN;
    loop {
        let mut rows = from.query(&select, params![last_rowid, PAGE])?;
        if rows.is_empty() {
            return to.finish_import(table);
        }
        // Reading each row's `rowid` leaves the table's own columns.
        for row in &mut rows {
            last_rowid = row.int()?;
        }
        to.import(table, &rows)?;
    }
}
