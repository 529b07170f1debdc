//! The SQLite driver, for a file or for memory.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rusqlite::types::{Assign, ValueRef};
use rusqlite::{Connection, ErrorCode, OpenFlags, ToSql, params_from_iter};

use super::create_private_folder;
use super::sql::{Access, Cell, Database, Param, Row, Sql, Work, params};
use crate::journal::StoreError;
use crate::record::Timestamp;

/// How long a write waits for another process's.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
const IDLE_READERS: usize = 4;

pub(super) struct Sqlite {
    path: Option<PathBuf>,
    writer: Mutex<Connection>,
    /// Connections for reads, which in WAL mode neither wait for the writer nor hold it up.
    readers: Mutex<Vec<Connection>>,
    syncs: AtomicU64,
}

impl Sqlite {
    pub(super) fn memory() -> Result<Self, StoreError> {
        let connection = Connection::open_in_memory()?;
        // Events of a few KiB fill larger pages better, and split them less often.
        connection.execute_batch("PRAGMA page_size = 16384")?;
        connection.set_prepared_statement_cache_capacity(64);
        Ok(Self::new(None, connection))
    }

    pub(super) fn open(path: &Path) -> Result<Self, StoreError> {
        let unusable = |error| StoreError::Location(format!("cannot create the store {}: {error}", path.display()));
        if !path.exists() {
            // SQLite would make the file readable by all. It gives its journal files the mode of this one.
            let file =
                tempfile::NamedTempFile::new_in(create_private_folder(path).map_err(unusable)?).map_err(unusable)?;
            if let Err(error) = file.into_temp_path().persist_noclobber(path)
                && !path.exists()
            {
                return Err(unusable(error.error));
            }
        }
        let path = std::path::absolute(path).map_err(unusable)?;
        let connection = connect(&path)?;
        Ok(Self::new(Some(path), connection))
    }

    fn new(path: Option<PathBuf>, connection: Connection) -> Self {
        Self { path, writer: Mutex::new(connection), readers: Mutex::default(), syncs: AtomicU64::new(0) }
    }
}

fn connect(path: &Path) -> Result<Connection, StoreError> {
    let connection =
        Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.set_prepared_statement_cache_capacity(64);
    // Switching a new file to WAL does not wait for the busy timeout, and several processes may try at once.
    let deadline = Instant::now() + BUSY_TIMEOUT;
    while let Err(error) = connection.execute_batch("PRAGMA journal_mode = WAL") {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(5)),
            Some(ErrorCode::ReadOnly) => break,
            _ => return Err(error.into()),
        }
    }
    connection.execute_batch("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")?;
    Ok(connection)
}

impl Database for Sqlite {
    fn transact(&self, access: Access, work: Work<'_>) -> Result<(), StoreError> {
        match (access, &self.path) {
            (Access::Read, Some(path)) => {
                let idle = self.readers.lock().pop();
                let mut reader = idle.map_or_else(|| connect(path), Ok)?;
                let result = within(&mut reader, "BEGIN", work);
                let mut readers = self.readers.lock();
                if readers.len() < IDLE_READERS {
                    readers.push(reader);
                }
                result
            }
            (Access::WriteAhead, _) => {
                let mut writer = self.writer.lock();
                writer.execute_batch("PRAGMA synchronous = NORMAL")?;
                let result = within(&mut writer, "BEGIN IMMEDIATE", work);
                writer.execute_batch("PRAGMA synchronous = FULL")?;
                result
            }
            (_, path) => {
                within(&mut self.writer.lock(), "BEGIN IMMEDIATE", work)?;
                self.syncs.fetch_add(u64::from(path.is_some()), Ordering::Relaxed);
                Ok(())
            }
        }
    }

    fn syncs(&self) -> u64 {
        self.syncs.load(Ordering::Relaxed)
    }
}

fn within(connection: &mut Connection, begin: &str, work: Work<'_>) -> Result<(), StoreError> {
    // Only work that panicked leaves a transaction open.
    if !connection.is_autocommit() {
        connection.execute_batch("ROLLBACK")?;
    }
    Sql::execute(connection, begin, &[])?;
    let result = work(connection).and_then(|()| Sql::execute(connection, "COMMIT", &[]).map(drop));
    if !connection.is_autocommit() {
        connection.execute_batch("ROLLBACK")?;
    }
    result
}

impl Sql for Connection {
    fn query(&mut self, statement: &str, params: &[Param<'_>]) -> Result<Vec<Row>, StoreError> {
        let mut statement = self.prepare_cached(statement)?;
        let columns = statement.column_count();
        let rows = statement.query_map(params_from_iter(params), |row| {
            let cells = (0..columns).map(|column| {
                row.get_ref(column).map(|value| match value {
                    ValueRef::Null => Cell::Null,
                    ValueRef::Integer(value) => Cell::Int(value),
                    ValueRef::Real(value) => Cell::Real(value),
                    ValueRef::Text(bytes) | ValueRef::Blob(bytes) => Cell::Bytes(bytes.to_vec()),
                })
            });
            cells.collect::<Result<_, _>>().map(Row::new)
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    fn execute(&mut self, statement: &str, params: &[Param<'_>]) -> Result<u64, StoreError> {
        Ok(self.prepare_cached(statement)?.execute(params_from_iter(params))? as u64)
    }

    fn define(&mut self, statements: &str) -> Result<(), StoreError> {
        Ok(self.execute_batch(&statements.replace("{key}", "INTEGER PRIMARY KEY").replace("{bytes}", "BLOB"))?)
    }

    fn has_table(&mut self, name: &str) -> Result<bool, StoreError> {
        Ok(self.first("SELECT 1 FROM sqlite_schema WHERE type = 'table' AND name = ?1", params![name])?.is_some())
    }

    fn now(&mut self) -> Result<Timestamp, StoreError> {
        Ok(Timestamp::now())
    }

    /// A writing transaction has the whole database to itself already.
    fn lock(&mut self, _name: &str) -> Result<(), StoreError> {
        Ok(())
    }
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

#[doc(hidden)]
impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        let fix = match error.sqlite_error_code() {
            Some(ErrorCode::DiskFull) => "free some disk space",
            Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => "close the program that holds its write lock",
            Some(ErrorCode::ReadOnly | ErrorCode::CannotOpen | ErrorCode::PermissionDenied) => {
                "make the file and its folder writable"
            }
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
                "check the path, or restore the file from a backup"
            }
            _ => "check the disk and its free space",
        };
        Self::database(error, fix)
    }
}
