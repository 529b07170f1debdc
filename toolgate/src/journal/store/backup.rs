//! Backups, and going on from one without repeating what was done after it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;

use super::marks::{Marked, Marks};
use super::sql::{Access, Sql, blocking, params};
use super::sqlite::{self, companion};
use super::{Change, Location, LogEnd, Opening, Store, StoredChange, create_private_folder};
use crate::journal::{SigningKey, StoreError};
use crate::record::{KnownBy, Timestamp};

/// What follows the database's name in that of a store which a restore has replaced.
const REPLACED: &str = ".replaced-";

/// What a restore did.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Restored {
    /// How many runs had not ended. Each of their effects now waits for a person.
    pub unfinished: u64,
    /// How many tokens were revoked, since later changes to them could not be ruled out.
    pub revoked_tokens: u64,
    /// Changes that were made after the backup are lost, such as a revoked endpoint or a halt.
    pub has_lost_changes: bool,
    /// How many erasures were made after the backup. It has their content, so they must be made again.
    pub undone_erasures: u64,
    /// Where the store that was replaced is now.
    pub replaced: Option<PathBuf>,
}

impl Store {
    /// Writes all of a SQLite store, as of one moment, to a new file. Workers go on meanwhile.
    ///
    /// # Errors
    ///
    /// The store is on Postgres, the file exists, or it cannot be written.
    pub async fn backup_to(&self, file: impl AsRef<Path>) -> Result<(), StoreError> {
        self.check_unconfined("a backup")?;
        let Location::Sqlite(database) = self.location().clone() else {
            return Err(StoreError::Refused(format!(
                "only a SQLite store is backed up this way; for {}, use pg_dump, and after pg_restore run `toolgate store restore`",
                self.location
            )));
        };
        self.check_present()?;
        let file = file.as_ref().to_owned();
        blocking(move || {
            let unwritable = |error| {
                StoreError::Refused(format!(
                    "cannot write the backup {}: {error}; name a new file",
                    file.display()
                ))
            };
            if file.exists() {
                return Err(unwritable(std::io::ErrorKind::AlreadyExists.into()));
            }
            let folder = file
                .parent()
                .filter(|folder| !folder.as_os_str().is_empty());
            let copy = tempfile::NamedTempFile::new_in(folder.unwrap_or(Path::new(".")))
                .map_err(unwritable)?;
            sqlite::copy(&database, copy.path())?;
            copy.as_file().sync_all().map_err(unwritable)?;
            copy.persist_noclobber(&file)
                .map_err(|failure| unwritable(failure.error))?;
            Ok(())
        })
        .await
    }

    /// Goes on from a database that was put back by other means, such as `pg_restore`, for all its organisations.
    ///
    /// Its runs are no longer refused for being behind their marks. Since those that had not ended may have gone on, each
    /// of their effects waits for a person.
    ///
    /// # Errors
    ///
    /// There is no key to sign with, or the store fails.
    pub async fn accept_restored(&self) -> Result<Restored, StoreError> {
        self.check_unconfined("a restore")?;
        let store = self.clone();
        blocking(move || store.begin_generation(None)).await
    }

    /// `replaced` is the store that this one takes the place of, if that can still be read.
    fn begin_generation(&self, replaced: Option<&Self>) -> Result<Restored, StoreError> {
        let mut restored = Restored::default();
        let mut orgs = self.transact(Access::Read, |sql, _| organisations(sql))?;
        orgs.push(self.org().to_owned());
        if let Some(replaced) = replaced {
            orgs.extend(replaced.transact(Access::Read, |sql, _| organisations(sql))?);
        }
        orgs.sort_unstable();
        orgs.dedup();
        for org in orgs {
            let unmarked = Self {
                marks: Arc::new(Marks::none()),
                ..self.for_org(&org)
            };
            let replaced = replaced.map(|replaced| replaced.for_org(&org));
            let is_carried = match &replaced {
                Some(replaced) => unmarked.go_on_from(replaced, &mut restored)?,
                None => false,
            };
            let restrictions = match replaced.filter(|_| !is_carried) {
                Some(replaced) => restrictions(&replaced),
                None => Vec::new(),
            };
            self.set_bookings_aside(&org)?;
            let mark = self.marks.get(&org, Marked::Changes, 0)?;
            unmarked.write_changes(|sql, settings| {
                let now = sql.now()?;
                let earlier = mark
                    .as_ref()
                    .map_or(0, |mark| mark.generation)
                    .max(settings.generation);
                let mut changes = vec![Change::Restored {
                    generation: now.millis().max(earlier + 1),
                }];
                changes.extend(restrictions);
                // Only a mark can say that the store which was replaced had not itself been put back.
                let is_whole = mark
                    .as_ref()
                    .map_or(is_carried, |mark| settings.has_reached(mark));
                if !is_whole {
                    restored.has_lost_changes = true;
                    for (digest, token) in settings
                        .tokens
                        .iter()
                        .filter(|(_, token)| token.revoked_at.is_none())
                    {
                        restored.revoked_tokens += 1;
                        changes.push(Change::TokenRevoked {
                            digest: *digest,
                            name: token.name.clone(),
                        });
                    }
                }
                Ok((
                    changes.into_iter().map(|change| (now, change)).collect(),
                    (),
                ))
            })?;
        }
        restored.unfinished = self.transact(Access::Read, |sql, _| {
            let count = "SELECT COUNT(*) FROM toolgate_runs WHERE status IN ('running', 'paused', 'stopped', 'open')";
            sql.first(count, &[])?.map_or(Ok(0), |mut row| row.int())
        })?;
        Ok(restored)
    }

    /// Takes over the later changes of the store that this backup replaces, and says whether its log had them.
    fn go_on_from(&self, replaced: &Self, restored: &mut Restored) -> Result<bool, StoreError> {
        let retired_before = self.read_settings()?.retired.clone();
        let is_carried = carry_log(replaced, self, restored)?;
        // The backup's runs still have the seals of the keys that were retired after it was made.
        for key in &self.read_settings()?.retired {
            if !retired_before.contains(key) {
                self.reseal_runs(*key, self.signing_key()?)?;
            }
        }
        Ok(is_carried)
    }

    /// A restored run gives the ids of its lost calls to new ones. What this machine booked for those must still count.
    fn set_bookings_aside(&self, org: &str) -> Result<(), StoreError> {
        let suffix = format!(" before {}", Timestamp::now().millis());
        self.marks.transact(Access::Write, |sql| {
            let statement = "UPDATE toolgate_charges SET call = call || ?2 WHERE org = ?1";
            sql.execute(statement, params![org, &suffix]).map(drop)
        })
    }
}

/// The halts and revoked endpoints of a store whose log cannot be carried over, if it can be read. They only narrow.
fn restrictions(replaced: &Store) -> Vec<Change> {
    let Ok(settings) = replaced.read_settings() else {
        return Vec::new();
    };
    let halts = settings
        .halts
        .iter()
        .map(|halt| Change::Halted(halt.scope.clone()));
    let revoked = settings
        .endpoints
        .values()
        .filter(|entry| entry.revoked_at.is_some());
    halts
        .chain(revoked.map(|entry| Change::EndpointRevoked(entry.endpoint.clone())))
        .collect()
}

impl Location {
    /// The files of the stores that restores have replaced here.
    pub(super) fn replaced_files(&self) -> Vec<PathBuf> {
        let Self::Sqlite(database) = self else {
            return Vec::new();
        };
        let start = companion(database, REPLACED);
        let start = start.file_name().unwrap_or_default().to_string_lossy();
        let entries = database
            .with_file_name(".")
            .read_dir()
            .into_iter()
            .flatten()
            .flatten();
        let names = entries.map(|entry| entry.file_name());
        let replaced = names.filter(|name| name.to_string_lossy().starts_with(&*start));
        replaced.map(|name| database.with_file_name(name)).collect()
    }

    /// Replaces a SQLite store with a backup, as `by`, and goes on as [`Store::accept_restored`] does.
    ///
    /// Tokens, endpoints and halts stay as the replaced store has them, if it can still be read. It is moved aside, and
    /// nothing is deleted. Stop the workers first.
    ///
    /// # Errors
    ///
    /// The store is not on SQLite, a worker is writing to it, or the backup is no store. Nothing has then changed.
    pub async fn restore_from(
        &self,
        backup: impl AsRef<Path>,
        key: SigningKey,
        by: &str,
    ) -> Result<Restored, StoreError> {
        let Self::Sqlite(database) = self.clone() else {
            return Err(StoreError::Refused(format!(
                "only a SQLite store is restored from a file; put {self} back with pg_restore, and then give no file"
            )));
        };
        let backup = backup.as_ref().to_owned();
        let by = by.to_owned();
        blocking(move || restore(&database, &backup, key, &by)).await
    }
}

fn restore(
    database: &Path,
    backup: &Path,
    key: SigningKey,
    by: &str,
) -> Result<Restored, StoreError> {
    let failed =
        |error| StoreError::Refused(format!("cannot restore {}: {error}", database.display()));
    if !backup.is_file() {
        return Err(StoreError::Missing(backup.display().to_string()));
    }
    let location = Location::Sqlite(database.to_owned());
    let replaced = Store::connect(location.clone(), Opening::Migrate).ok();
    let replaced = replaced.map(|store| store.with_signing_key(key.clone()));
    let replaced = replaced.filter(|store| {
        store
            .transact(Access::Read, |sql, _| organisations(sql))
            .is_ok()
    });
    if let Some(replaced) = &replaced {
        replaced.transact(Access::Read, |sql, _| check_no_worker(sql))?;
    }

    // All is done to a copy, so that no worker can find the backup in place before it is safe to go on from.
    let folder = create_private_folder(database).map_err(failed)?;
    let copy = tempfile::NamedTempFile::new_in(folder)
        .map_err(failed)?
        .into_temp_path();
    sqlite::copy(backup, &copy)?;
    let opened = Store::connect(Location::Sqlite(copy.to_path_buf()), Opening::Migrate).map_err(
        |error| match error {
            StoreError::Missing(_) => StoreError::Missing(backup.display().to_string()),
            other => other,
        },
    )?;
    let store = Store {
        marks: Arc::new(Marks::from_env(&location)),
        ..opened
            .with_signing_key(key)
            .acting_as(by, KnownBy::TypedName)
    };
    let mut restored = store.begin_generation(replaced.as_ref())?;
    store.database.rewrite()?;
    drop((store, opened, replaced));

    if database.exists() {
        let aside = companion(
            database,
            &format!("{REPLACED}{}", Timestamp::now().millis()),
        );
        // The link comes first, so that there is never a moment without a database, in which a worker would make one.
        std::fs::hard_link(database, &aside).map_err(failed)?;
        restored.replaced = Some(aside);
    }
    for suffix in ["-wal", "-shm"] {
        let file = companion(database, suffix);
        match &restored.replaced {
            _ if !file.exists() => {}
            Some(aside) => std::fs::rename(file, companion(aside, suffix)).map_err(failed)?,
            None => std::fs::remove_file(file).map_err(failed)?,
        }
    }
    copy.persist(database)
        .map_err(|failure| failed(failure.error))?;
    Ok(restored)
}

fn check_no_worker(sql: &mut dyn Sql) -> Result<(), StoreError> {
    let now = sql.now()?;
    match sql.first("SELECT 1 FROM toolgate_runs WHERE status = 'running' AND lease_until > ?1", params![now])? {
        Some(_) => Err(StoreError::Refused(
            "a worker is still writing to the store; stop it, wait for its lease to lapse, and restore again".into(),
        )),
        None => Ok(()),
    }
}

fn organisations(sql: &mut dyn Sql) -> Result<Vec<String>, StoreError> {
    let statement =
        "SELECT org FROM toolgate_changes WHERE seq = 0 UNION SELECT org FROM toolgate_upgraded
                     UNION SELECT org FROM toolgate_runs";
    sql.query(statement, &[])?
        .into_iter()
        .map(|mut row| row.text())
        .collect()
}

/// Adds to the backup's log what the replaced store's has after it. Returns false if that does not go on from it.
fn carry_log(
    replaced: &Store,
    backup: &Store,
    restored: &mut Restored,
) -> Result<bool, StoreError> {
    replaced.transact(Access::Read, |from, org| {
        backup.transact(Access::Write, |to, _| {
            let mut end = LogEnd::default();
            StoredChange::for_each(to, org, 0, |row| {
                end = end.then(&row);
                Ok(())
            })?;
            // A backup of format version 1 has no log, so nothing shows that it is of the same store.
            if end.entries == 0 {
                return Ok(false);
            }
            let mut passed = LogEnd::default();
            StoredChange::for_each(from, org, 0, |row| {
                if passed == end {
                    restored.undone_erasures += u64::from(matches!(row.change(), Some(Change::Erased { .. })));
                    row.insert(to, org)?;
                    end = end.then(&row);
                }
                passed = passed.then(&row);
                Ok(())
            })?;
            for mut row in from.query("SELECT name, digest, spec, seen_at FROM toolgate_tools WHERE org = ?1", params![org])? {
                to.execute(
                    "INSERT INTO toolgate_tools (org, name, digest, spec, seen_at) VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO NOTHING",
                    params![org, &row.text()?, &row.text()?, &row.text()?, row.time()?],
                )?;
            }
            Ok(passed == end)
        })
    })
}
