//! High-water marks: how far this machine has seen the store come, kept in a file that the store's writers do not have.
//!
//! A signature shows that a record was once true, and not that it is the latest. A record that is behind its mark was
//! put back, and is refused.
//!
//! # Invariants
//!
//! - A mark is raised after the store has synced what it counts, and before anything is done on the strength of that.
//!   So an honest store is never behind a mark.
//! - A mark is read before the snapshot that it is held against, or under a lock that keeps out the record's writers.
//! - A mark of an earlier generation is void. A signed entry in the log of changes starts one, after a restore.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use parking_lot::Mutex;

use super::Location;
use super::sql::{Access, Database, Sql, params};
use super::sqlite::{Sqlite, companion};
use crate::journal::StoreError;
use crate::record::{ApprovalId, Digest, RunId};

/// The variable that names the folder for the marks.
const VARIABLE: &str = "TOOLGATE_MARKS";
const TABLES: [&str; 3] = [
    "CREATE TABLE IF NOT EXISTS marks (
        org TEXT NOT NULL, name TEXT NOT NULL, generation BIGINT NOT NULL, count BIGINT NOT NULL, detail TEXT NOT NULL,
        PRIMARY KEY (org, name)) WITHOUT ROWID",
    "CREATE TABLE IF NOT EXISTS toolgate_charges (
        org TEXT NOT NULL, tenant TEXT NOT NULL, rule TEXT NOT NULL, actor TEXT NOT NULL, call TEXT NOT NULL,
        at BIGINT NOT NULL, amount DOUBLE PRECISION NOT NULL, exact TEXT, PRIMARY KEY (org, rule, call))",
    "CREATE INDEX IF NOT EXISTS charges_by_time ON toolgate_charges (org, tenant, rule, actor, at)",
];

/// What a mark is of.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Marked<'a> {
    /// The count is of its events.
    Run(RunId),
    /// The count is the position of its latest run, and the detail that run's id.
    Session {
        tenant: Option<&'a str>,
        key: &'a str,
    },
    /// The count is of the log's entries, and the detail its head.
    Changes,
    /// The detail is a question's rejection.
    Rejection(ApprovalId),
    /// An edit to this policy file waits. The detail is the digest of the accepted text.
    PolicyFile(&'a str),
}

impl Marked<'_> {
    fn name(self) -> String {
        match self {
            Self::Run(id) => format!("run {id}"),
            Self::Session { tenant, key } => {
                let tenant = Digest::of(tenant.unwrap_or_default().as_bytes());
                format!("session {}", tenant.then(key.as_bytes()))
            }
            Self::Changes => "changes".into(),
            Self::Rejection(id) => format!("rejection {id}"),
            Self::PolicyFile(path) => format!("policy {path}"),
        }
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct HighWater {
    pub(crate) generation: i64,
    pub(crate) count: u64,
    pub(crate) detail: String,
}

enum Place {
    /// Nobody else can write to a store in memory.
    Nowhere,
    Memory,
    File(PathBuf),
}

pub(crate) struct Marks {
    place: Place,
    database: OnceLock<Box<dyn Database>>,
    opening: Mutex<()>,
}

impl Marks {
    pub(super) fn from_env(location: &Location) -> Self {
        Self::of(location, crate::env(VARIABLE).as_deref().map(Path::new))
    }

    /// For a handle that holds nothing against a mark, and leaves none.
    pub(super) fn none() -> Self {
        Self::of(&Location::Memory, None)
    }

    /// Leaves no byte of a removed mark in the file.
    pub(super) fn rewrite(&self) -> Result<(), StoreError> {
        self.database
            .get()
            .map_or(Ok(()), |database| database.rewrite())
    }

    /// The marks of the store at `location`: in `folder`, or else where its key file is.
    pub(super) fn of(location: &Location, folder: Option<&Path>) -> Self {
        let place = match (location.marks_file(), folder) {
            (None, _) => Place::Nowhere,
            (Some(_), Some(folder)) if folder == Path::new("memory") => Place::Memory,
            (Some(file), Some(folder)) => {
                Place::File(folder.join(file.file_name().unwrap_or_default()))
            }
            (Some(file), None) => Place::File(file),
        };
        let place = match place {
            Place::File(file) => Place::File(std::path::absolute(&file).unwrap_or(file)),
            other => other,
        };
        Self {
            place,
            database: OnceLock::new(),
            opening: Mutex::default(),
        }
    }

    /// The file, and those that SQLite keeps beside it.
    pub(super) fn files(&self) -> Vec<PathBuf> {
        match &self.place {
            Place::File(file) => vec![
                file.clone(),
                companion(file, "-wal"),
                companion(file, "-shm"),
            ],
            Place::Nowhere | Place::Memory => Vec::new(),
        }
    }

    /// Makes the file if there is none. Until someone does, there are no marks to read.
    pub(super) fn create(&self) -> Result<(), StoreError> {
        if self.database.get().is_some() {
            return Ok(());
        }
        let _opening = self.opening.lock();
        let opened = match &self.place {
            _ if self.database.get().is_some() => return Ok(()),
            Place::Nowhere => return Ok(()),
            Place::Memory => Sqlite::memory(),
            Place::File(file) => Sqlite::open_unsynced(file),
        };
        let database: Box<dyn Database> = Box::new(opened.map_err(|error| self.unusable(&error))?);
        let has_tables = database.run(Access::Read, None, |sql| sql.has_table("marks"));
        if !has_tables.map_err(|error| self.unusable(&error))? {
            let create = |sql: &mut dyn Sql| {
                TABLES
                    .iter()
                    .try_for_each(|table| sql.execute(table, &[]).map(drop))
            };
            database
                .run(Access::Write, None, create)
                .map_err(|error| self.unusable(&error))?;
        }
        self.database.get_or_init(|| database);
        Ok(())
    }

    fn unusable(&self, error: &StoreError) -> StoreError {
        let file = self.files().into_iter().next().unwrap_or_default();
        StoreError::Location(format!(
            "cannot keep the high-water marks in {} ({error}); set {VARIABLE} to a folder that this process can write",
            file.display()
        ))
    }

    /// Runs `work` on the marks, unless there are none.
    pub(super) fn transact<T: Default>(
        &self,
        access: Access,
        work: impl FnOnce(&mut dyn Sql) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let is_unopened = self.database.get().is_none();
        if is_unopened && !matches!(&self.place, Place::File(file) if !file.exists()) {
            self.create()?;
        }
        match self.database.get() {
            Some(database) => database.run(access, None, work),
            None => Ok(T::default()),
        }
    }

    /// The mark, unless there is none of this generation or a later one.
    pub(crate) fn get(
        &self,
        org: &str,
        marked: Marked<'_>,
        generation: i64,
    ) -> Result<Option<HighWater>, StoreError> {
        self.transact(Access::Read, |sql| {
            let statement = "SELECT generation, count, detail FROM marks WHERE org = ?1 AND name = ?2 AND generation >= ?3";
            let Some(mut row) = sql.first(statement, params![org, &marked.name(), generation])? else {
                return Ok(None);
            };
            Ok(Some(HighWater {
                generation: row.int()?,
                count: row.int()?,
                detail: row.text()?,
            }))
        })
    }

    /// Raises marks. One that is higher already stays.
    pub(crate) fn raise(
        &self,
        org: &str,
        marks: &[(Marked<'_>, HighWater)],
    ) -> Result<(), StoreError> {
        if marks.is_empty() {
            return Ok(());
        }
        self.transact(Access::Write, |sql| {
            for (marked, mark) in marks {
                sql.execute(
                    "INSERT INTO marks (org, name, generation, count, detail) VALUES (?1, ?2, ?3, ?4, ?5)
                     ON CONFLICT (org, name) DO UPDATE SET generation = ?3, count = ?4, detail = ?5
                     WHERE (generation, count) < (?3, ?4)",
                    params![org, &marked.name(), mark.generation, mark.count, &mark.detail],
                )?;
            }
            Ok(())
        })
    }

    pub(crate) fn remove(&self, org: &str, marked: Marked<'_>) -> Result<(), StoreError> {
        self.transact(Access::Write, |sql| {
            sql.execute(
                "DELETE FROM marks WHERE org = ?1 AND name = ?2",
                params![org, &marked.name()],
            )?;
            Ok(())
        })
    }

    /// A page of the runs that have a mark, after the run `after`, each with its number of events.
    pub(crate) fn runs(
        &self,
        org: &str,
        generation: i64,
        after: Option<RunId>,
    ) -> Result<Vec<(RunId, u64)>, StoreError> {
        let after = after.map_or_else(|| "run ".into(), |id| Marked::Run(id).name());
        self.transact(Access::Read, |sql| {
            let statement = "SELECT substr(name, 5), count FROM marks
                             WHERE org = ?1 AND name > ?2 AND name < 'run!' AND generation >= ?3 ORDER BY name LIMIT 256";
            let rows = sql.query(statement, params![org, &after, generation])?;
            rows.into_iter().map(|mut row| Ok((row.parsed()?, row.int()?))).collect()
        })
    }
}
