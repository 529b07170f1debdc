//! The SQLite driver, for a file or for memory.

mod backend;
mod error;
mod transaction;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rusqlite::backup::Backup;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, ffi};

use self::error::of_driver;
use self::transaction::Transaction;
use super::sql::{Access, Database, Sql, Work};
use super::{FileId, create_private_folder};
use crate::journal::{Clock, StoreError};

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
    /// Whether the path still names the file that it named at first. A file that was never seen is not missed.
    fn is_present(&self) -> bool {
        match FileId::with_size(&self.path).filter(|(_, size)| self.may_be_empty || *size > 0) {
            Some((id, _)) => *self.id.get_or_init(|| id) == id,
            None => self.id.get().is_none(),
        }
    }
}

/// A file that SQLite keeps beside a database, such as its `-wal`.
pub(super) fn companion(database: &Path, suffix: &str) -> PathBuf {
    let mut path = database
        .canonicalize()
        .unwrap_or_else(|_| database.to_owned())
        .into_os_string();
    path.push(suffix);
    path.into()
}

impl Sqlite {
    pub(super) fn memory() -> Result<Self, StoreError> {
        let connection = Connection::open_in_memory().map_err(of_driver)?;
        // Events of a few KiB fill larger pages better, and split them less often.
        connection
            .execute_batch("PRAGMA page_size = 16384")
            .map_err(of_driver)?;
        cache_statements(&connection).map_err(of_driver)?;
        Ok(Self::new(None, connection))
    }

    /// Opens a file. If it has to be created, the `stale` files are removed first.
    pub(super) fn open(path: &Path, stale: &[PathBuf]) -> Result<Self, StoreError> {
        let unusable = |error| {
            StoreError::Location(format!(
                "cannot create the store {}: {error}",
                path.display()
            ))
        };
        // They are looked for first, so that none is taken for stale that another process made for its new file.
        let stale: Vec<_> = stale.iter().filter(|file| file.exists()).collect();
        if !path.exists() {
            for file in stale {
                let _ = std::fs::remove_file(file);
            }
            create_private_file(path).map_err(unusable)?;
        }
        let path = std::path::absolute(path).map_err(unusable)?;
        let connection = connect(&path).map_err(of_driver)?;
        Ok(Self::new(Some(path), connection))
    }

    /// The same for a file whose last commits may be lost in a power cut. It is synced only at checkpoints.
    pub(super) fn open_unsynced(path: &Path) -> Result<Self, StoreError> {
        let opened = Self::open(path, &[])?;
        let unsynced = opened
            .writer
            .lock()
            .execute_batch("PRAGMA synchronous = NORMAL");
        unsynced.map_err(of_driver)?;
        Ok(opened)
    }

    /// A copy of a file that lasts until it is dropped, with the writes of `prepare`.
    pub(super) fn temporary_copy(
        path: &Path,
        mut prepare: impl FnMut(&mut dyn Sql) -> Result<(), StoreError>,
    ) -> Result<Self, StoreError> {
        let source = connect(path).map_err(of_driver)?;
        // SQLite keeps a database with an empty name on disk, and removes it when it is closed.
        let mut copy = Connection::open("").map_err(of_driver)?;
        Backup::new(&source, &mut copy)
            .and_then(|backup| backup.step(-1))
            .map_err(of_driver)?;
        Transaction::run(&copy, Access::Write, None, &mut prepare)?;
        Ok(Self::new(None, copy))
    }

    pub(super) fn read_only(self) -> Result<Self, StoreError> {
        let refusing = self.writer.lock().execute_batch("PRAGMA query_only = ON");
        refusing.map_err(of_driver)?;
        Ok(self)
    }

    fn new(path: Option<PathBuf>, connection: Connection) -> Self {
        let mut files = Vec::new();
        if let Some(path) = &path {
            files.push(OpenFile {
                path: path.clone(),
                id: OnceLock::new(),
                may_be_empty: false,
            });
            files.push(OpenFile {
                path: companion(path, "-wal"),
                id: OnceLock::new(),
                may_be_empty: true,
            });
        }
        Self {
            path,
            writer: Mutex::new(connection),
            readers: Mutex::default(),
            syncs: AtomicU64::new(0),
            files,
        }
    }

    fn read_file(
        &self,
        path: &Path,
        clock: Option<&dyn Clock>,
        work: Work<'_>,
    ) -> Result<(), StoreError> {
        let idle = self.readers.lock().pop();
        let reader = match idle {
            Some(reader) => reader,
            None => connect(path).map_err(of_driver)?,
        };
        let result = Transaction::run(&reader, Access::Read, clock, work);
        let mut readers = self.readers.lock();
        if readers.len() < IDLE_READERS {
            readers.push(reader);
        }
        result
    }

    fn write_ahead(&self, clock: Option<&dyn Clock>, work: Work<'_>) -> Result<(), StoreError> {
        let writer = self.writer.lock();
        writer
            .execute_batch("PRAGMA synchronous = NORMAL")
            .map_err(of_driver)?;
        let result = Transaction::run(&writer, Access::WriteAhead, clock, work);
        writer
            .execute_batch("PRAGMA synchronous = FULL")
            .map_err(of_driver)?;
        result
    }

    fn write(&self, clock: Option<&dyn Clock>, work: Work<'_>) -> Result<(), StoreError> {
        // An effect starts on the strength of this commit, so the store is looked for after any wait for its lock.
        let mut checked_work = |sql: &mut dyn Sql| {
            self.check_present()?;
            work(sql)
        };
        Transaction::run(&self.writer.lock(), Access::Write, clock, &mut checked_work)?;
        if self.path.is_some() {
            self.syncs.fetch_add(1, Ordering::Relaxed);
        }
        Ok(())
    }
}

/// Writes a database, as of one moment and without its deleted rows, into an empty file.
pub(super) fn copy(from: &Path, to: &Path) -> Result<(), StoreError> {
    let source =
        Connection::open_with_flags(from, OpenFlags::SQLITE_OPEN_READ_ONLY).map_err(of_driver)?;
    source.busy_timeout(BUSY_TIMEOUT).map_err(of_driver)?;
    source
        .execute("VACUUM INTO ?1", [to.to_string_lossy()])
        .map_err(of_driver)?;
    Ok(())
}

/// SQLite would make the file readable by all. It gives its journal files the mode of this one.
fn create_private_file(path: &Path) -> std::io::Result<()> {
    let file = tempfile::NamedTempFile::new_in(create_private_folder(path)?)?;
    match file.into_temp_path().persist_noclobber(path) {
        Ok(()) => Ok(()),
        // Another process was first.
        Err(_) if path.exists() => Ok(()),
        Err(failure) => Err(failure.error),
    }
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let connection = Connection::open_with_flags(
        path,
        OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    cache_statements(&connection)?;
    // Several processes may try to switch a new file to WAL at once.
    match retry_while_busy(|| connection.execute_batch("PRAGMA journal_mode = WAL")) {
        Err(error) if error.sqlite_error_code() == Some(ErrorCode::ReadOnly) => {}
        switched => switched?,
    }
    connection.execute_batch("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")?;
    Ok(connection)
}

/// Gives [`BUSY_TIMEOUT`] to a statement for which SQLite does not wait by itself.
fn retry_while_busy(mut attempt: impl FnMut() -> rusqlite::Result<()>) -> rusqlite::Result<()> {
    let deadline = Instant::now() + BUSY_TIMEOUT;
    loop {
        match attempt() {
            Err(error) if is_busy(&error) && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(5));
            }
            result => return result,
        }
    }
}

fn is_busy(error: &rusqlite::Error) -> bool {
    error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
}

/// Empties the write-ahead log. It waits for readers, but is busy at once if another connection makes a checkpoint.
fn truncate_log(connection: &Connection) -> rusqlite::Result<()> {
    let was_busy = connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0))?;
    if was_busy {
        let busy = ffi::Error::new(ffi::SQLITE_BUSY);
        return Err(rusqlite::Error::SqliteFailure(busy, None));
    }
    Ok(())
}

/// Each statement is written for an index, so it is planned once, and not again for each value that is bound to it.
fn cache_statements(connection: &Connection) -> rusqlite::Result<()> {
    connection.set_prepared_statement_cache_capacity(96);
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    Ok(())
}

impl Database for Sqlite {
    fn transact(
        &self,
        access: Access,
        clock: Option<&dyn Clock>,
        work: Work<'_>,
    ) -> Result<(), StoreError> {
        if !matches!(access, Access::Write) {
            self.check_present()?;
        }
        match (access, &self.path) {
            (Access::Read, Some(path)) => self.read_file(path, clock, work),
            // A database in memory has only the one connection.
            (Access::Read, None) => Transaction::run(&self.writer.lock(), access, clock, work),
            (Access::WriteAhead, _) => self.write_ahead(clock, work),
            (Access::Write, _) => self.write(clock, work),
        }
    }

    fn checkpoint(&self) -> Result<(), StoreError> {
        let checkpoint = "PRAGMA wal_checkpoint(PASSIVE)";
        self.writer
            .lock()
            .query_row(checkpoint, [], |_| Ok(()))
            .map_err(of_driver)
    }

    fn rewrite(&self) -> Result<(), StoreError> {
        let writer = self.writer.lock();
        writer.execute_batch("VACUUM").map_err(of_driver)?;
        match retry_while_busy(|| truncate_log(&writer)) {
            Err(error) if is_busy(&error) => Err(StoreError::database(
                std::io::Error::other(
                    "another program is reading it, so its files still hold what was deleted",
                ),
                "close that program, and run this again",
            )),
            truncated => truncated.map_err(of_driver),
        }
    }

    fn check_present(&self) -> Result<(), StoreError> {
        match self.files.iter().find(|file| !file.is_present()) {
            Some(file) => Err(StoreError::database(
                std::io::Error::other(format!(
                    "{} was removed or replaced while it was open",
                    file.path.display()
                )),
                "restore the store from a backup if need be, and restart the process",
            )),
            None => Ok(()),
        }
    }

    fn syncs(&self) -> u64 {
        self.syncs.load(Ordering::Relaxed)
    }
}
