//! The SQLite driver, for a file or for memory.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rusqlite::config::DbConfig;
use rusqlite::types::{Assign, ValueRef};
use rusqlite::{Connection, ErrorCode, OpenFlags, Statement, ToSql, params_from_iter};

use super::sql::{Access, Cell, Database, Param, Row, Sql, Work, params};
use super::{FileId, create_private_folder};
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
    /// The database and its write-ahead log. SQLite would go on writing to them after they were deleted.
    files: Vec<OpenFile>,
}

struct OpenFile {
    path: PathBuf,
    /// Set when the file is first seen, which for the log is after the first transaction.
    id: OnceLock<FileId>,
    may_be_empty: bool,
}

impl OpenFile {
    fn is_present(&self) -> bool {
        let found = self.path.metadata().ok().filter(|file| self.may_be_empty || file.len() > 0);
        match found.as_ref().and_then(FileId::from_metadata) {
            Some(id) => *self.id.get_or_init(|| id) == id,
            None => self.id.get().is_none(),
        }
    }
}

/// A file that SQLite keeps beside a database, such as its `-wal`.
pub(super) fn companion(database: &Path, suffix: &str) -> PathBuf {
    let mut path = database.canonicalize().unwrap_or_else(|_| database.to_owned()).into_os_string();
    path.push(suffix);
    path.into()
}

impl Sqlite {
    pub(super) fn memory() -> Result<Self, StoreError> {
        let connection = Connection::open_in_memory()?;
        // Events of a few KiB fill larger pages better, and split them less often.
        connection.execute_batch("PRAGMA page_size = 16384")?;
        keep_statements(&connection)?;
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
        let mut files = Vec::new();
        if let Some(path) = &path {
            files.push(OpenFile { path: path.clone(), id: OnceLock::new(), may_be_empty: false });
            files.push(OpenFile { path: companion(path, "-wal"), id: OnceLock::new(), may_be_empty: true });
        }
        Self { path, writer: Mutex::new(connection), readers: Mutex::default(), syncs: AtomicU64::new(0), files }
    }
}

fn connect(path: &Path) -> Result<Connection, StoreError> {
    let connection =
        Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    keep_statements(&connection)?;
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

/// Each statement is written for an index, so it is planned once, and not again for each value that is bound to it.
fn keep_statements(connection: &Connection) -> rusqlite::Result<()> {
    connection.set_prepared_statement_cache_capacity(64);
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true).map(drop)
}

impl Database for Sqlite {
    fn transact(&self, access: Access, work: Work<'_>) -> Result<(), StoreError> {
        self.check_present()?;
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
                // An effect starts on the strength of this commit, so it must be in a store that still exists.
                self.check_present()
            }
        }
    }

    fn check_present(&self) -> Result<(), StoreError> {
        match self.files.iter().find(|file| !file.is_present()) {
            Some(file) => Err(StoreError::database(
                std::io::Error::other(format!("{} was removed or replaced while it was open", file.path.display())),
                "restore the store from a backup if need be, and restart the process",
            )),
            None => Ok(()),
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
        rows(&mut *self.prepare_cached(statement)?, params)
    }

    fn execute(&mut self, statement: &str, params: &[Param<'_>]) -> Result<u64, StoreError> {
        Ok(self.prepare_cached(statement)?.execute(params_from_iter(params))? as u64)
    }

    /// For `RETURNING`, SQLite makes a temporary table each time, which costs more than reading the row again.
    fn batch(&mut self, statement: &str, width: usize, params: &[Param<'_>]) -> Result<Vec<Row>, StoreError> {
        if params.is_empty() {
            return Ok(Vec::new());
        }
        let (change, read_back) = match statement.split_once(" RETURNING ") {
            Some((change, columns)) => (change, Some(read_back(change, columns))),
            None => (statement, None),
        };
        let (mut change, mut returned) = (self.prepare_cached(change)?, Vec::new());
        let mut read_back = read_back.map(|select| self.prepare_cached(&select)).transpose()?;
        for row in params.chunks(width) {
            if change.execute(params_from_iter(row))? > 0
                && let Some(select) = &mut read_back
            {
                let used = select.parameter_count();
                returned.append(&mut rows(select, &row[..used])?);
            }
        }
        Ok(returned)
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

fn rows(statement: &mut Statement<'_>, params: &[Param<'_>]) -> Result<Vec<Row>, StoreError> {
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

/// Selects these columns of the row that one statement of a batch has just inserted or updated.
fn read_back(change: &str, columns: &str) -> String {
    let table = change.split_whitespace().find(|word| word.starts_with("toolgate_")).unwrap_or_default();
    let row = change.split_once("WHERE ").and_then(|(_, conditions)| conditions.split(" AND ").next());
    format!("SELECT {columns} FROM {table} WHERE {}", row.unwrap_or("rowid = last_insert_rowid()"))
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
