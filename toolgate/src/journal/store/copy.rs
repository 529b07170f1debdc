//! Copies a SQLite store into Postgres, row for row, so that every seal still holds.

use serde::Serialize;

use super::sql::{Access, Param, Row, Sql, params};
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
    #[doc(hidden)]
    pub async fn copy_to(&self, target: &Self) -> Result<Copied, StoreError> {
        if self.spans_machines() || !matches!(target.location(), Location::Postgres(_)) {
            return Err(StoreError::Refused(format!(
                "a copy goes from SQLite to Postgres, not from {} to {}",
                self.location, target.location
            )));
        }
        let (source, target) = (self.clone(), target.clone());
        blocking(move || {
            source.transact(Access::Write, |from, _| {
                let copied = target.transact(Access::Write, |to, _| copy(from, to))?;
                // The new epoch shuts out a worker that has only stalled.
                let mark = format!("UPDATE toolgate_runs SET moved_to = ?1, epoch = epoch + 1 WHERE {UNFINISHED}");
                from.execute(&mark, params![&target.location.to_string()]).map(|_| copied)
            })
        })
        .await
    }
}

fn copy(from: &mut dyn Sql, to: &mut dyn Sql) -> Result<Copied, StoreError> {
    let now = from.now()?;
    if count(from, "toolgate_runs WHERE lease_until > ?1", params![now])? > 0 {
        return Err(StoreError::Refused(
            "a worker is still writing to the store; stop it, wait for its lease to lapse, and copy again".into(),
        ));
    }
    let tables = from.query(
        "SELECT name FROM sqlite_schema WHERE type = 'table' AND name GLOB 'toolgate_*' AND name <> 'toolgate_format'",
        &[],
    )?;
    let tables: Vec<_> = tables.into_iter().map(|mut row| row.text()).collect::<Result<_, _>>()?;
    // The migration gives this table its one row.
    to.execute("DELETE FROM toolgate_index_cursor", &[])?;
    // A table is copied only if the target has it, so no name from the file reaches a statement unchecked.
    for table in &tables {
        if !to.has_table(table)? {
            return Err(StoreError::damaged(format!("toolgate has no table {table:?}")));
        }
        to.execute(&format!("LOCK TABLE {table} IN EXCLUSIVE MODE"), &[])?;
        if to.first(&format!("SELECT 1 FROM {table} LIMIT 1"), &[])?.is_some() {
            return Err(StoreError::Refused(format!(
                "the Postgres store has rows in {table} already; copy into a new database or schema, before any worker uses it"
            )));
        }
    }
    tables.iter().try_for_each(|table| copy_table(from, to, table))?;
    Ok(Copied {
        runs: count(from, "toolgate_runs", &[])?,
        events: count(from, "toolgate_events", &[])?,
        unfinished: count(from, &format!("toolgate_runs WHERE {UNFINISHED}"), &[])?,
    })
}

fn count(sql: &mut dyn Sql, rows: &str, params: &[Param<'_>]) -> Result<u64, StoreError> {
    sql.first(&format!("SELECT COUNT(*) FROM {rows}"), params)?.map_or(Ok(0), |mut row| row.int())
}

fn copy_table(from: &mut dyn Sql, to: &mut dyn Sql, table: &str) -> Result<(), StoreError> {
    let described = to.query(
        "SELECT attname, attidentity <> '' FROM pg_attribute
         WHERE attrelid = to_regclass(?1::text) AND attnum > 0 AND NOT attisdropped",
        params![table],
    )?;
    let described = described.into_iter().map(|mut row| Ok((row.text()?, row.int::<u8>()? == 1)));
    let described: Vec<_> = described.collect::<Result<_, StoreError>>()?;
    let columns = described.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ");
    let slots = (1..=described.len()).map(|n| format!("?{n}")).collect::<Vec<_>>().join(", ");
    let select = format!("SELECT rowid, {columns} FROM {table} WHERE rowid > ?1 ORDER BY rowid LIMIT ?2");
    let insert = format!("INSERT INTO {table} ({columns}) VALUES ({slots})");

    let mut after = i64::MIN;
    while let mut rows = from.query(&select, params![after, PAGE])?
        && !rows.is_empty()
    {
        for row in &mut rows {
            after = row.int()?;
        }
        to.batch(&insert, described.len(), &rows.iter().flat_map(Row::rest).collect::<Vec<_>>())?;
    }
    for (key, _) in described.iter().filter(|(_, numbers_itself)| *numbers_itself) {
        to.execute(
            &format!("SELECT setval(pg_get_serial_sequence('{table}', '{key}'), MAX({key})) FROM {table}"),
            &[],
        )?;
    }
    Ok(())
}
