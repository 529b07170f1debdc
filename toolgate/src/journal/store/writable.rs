//! Finds out whether a store can take more, which reading it does not show.

use std::io::Write as _;
use std::path::Path;

use super::sql::{Access, Sql, blocking};
use super::{Location, Store};
use crate::journal::StoreError;

/// SQLite's write-ahead log grows to 4 MiB, and is then copied into the database.
const SQLITE_ROOM: usize = 8 << 20;

impl Store {
    /// Checks that the store can be written, and has room to grow. It leaves the store's content as it was.
    ///
    /// # Errors
    ///
    /// Its disk is full, or it is read-only.
    pub async fn check_writable(&self) -> Result<(), StoreError> {
        if let Location::Sqlite(file) = self.location() {
            let file = file.clone();
            blocking(move || check_room_beside(&file)).await?;
        }
        let is_on_server = self.spans_machines();
        self.run_in(Access::Write, move |sql, _| {
            sql.execute("UPDATE toolgate_format SET version = version", &[])?;
            if is_on_server {
                grow_a_table(sql)?;
            }
            Ok(())
        })
        .await
    }
}

/// Only a real write also meets a quota, or a disk that promises more than it has.
fn check_room_beside(file: &Path) -> Result<(), StoreError> {
    let write = || {
        let file = file.canonicalize()?;
        let mut probe = tempfile::tempfile_in(file.parent().unwrap_or(&file))?;
        // Zeros would take no room on a disk that compresses.
        let mut bytes = vec![0; SQLITE_ROOM];
        getrandom::fill(&mut bytes).map_err(std::io::Error::other)?;
        probe.write_all(&bytes)?;
        probe.sync_all()
    };
    write().map_err(|error| {
        let megabytes = SQLITE_ROOM >> 20;
        let problem = format!(
            "{megabytes} MiB cannot be written beside {}: {error}",
            file.display()
        );
        StoreError::database(
            std::io::Error::other(problem),
            "free some disk space, and see that the folder is writable",
        )
    })
}

/// Has Postgres find about 350 KiB for a table, and takes the rows out again before anyone can see them.
fn grow_a_table(sql: &mut dyn Sql) -> Result<(), StoreError> {
    sql.execute(
        "INSERT INTO toolgate_format SELECT -1 FROM generate_series(1, 10000)",
        &[],
    )?;
    sql.execute("DELETE FROM toolgate_format WHERE version = -1", &[])?;
    Ok(())
}
