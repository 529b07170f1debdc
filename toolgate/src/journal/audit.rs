//! Checks the chains and seals of a whole store.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::read_chain::ReadChain as _;
use super::seal::Chain;
use super::sql::{blocking, params};
use super::store::{
    Access, LogEnd, LogReader, Marked, RunPages, RunRow, Sql, StoredChange, check_run_mark,
};
use super::{Change, FORMAT_VERSION, LoggedChange, RunRecord, Store, StoreError, TrustedKeys};
use crate::record::{Digest, RunId, Timestamp};

const BEHIND_MARK: &str =
    "it is behind its high-water mark, so it was removed or put back to an earlier state";

/// What an audit found.
#[derive(Debug, Clone, Default, Serialize)]
#[must_use]
#[non_exhaustive]
pub struct Audit {
    /// How many runs were checked.
    pub runs: u64,
    /// How many events they hold.
    pub events: u64,
    /// How many of the runs were pruned or erased, and have only a tombstone.
    pub pruned: u64,
    /// The runs that do not verify.
    pub failures: Vec<AuditFailure>,
    /// How many entries the log of administrative changes has.
    pub changes: u64,
    /// What is wrong with that log, or with a bundle beyond its runs.
    pub problems: Vec<String>,
}

impl Audit {
    /// Whether every run verifies, and the log of changes does.
    pub fn is_intact(&self) -> bool {
        self.failures.is_empty() && self.problems.is_empty()
    }
}

/// A run that does not verify.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct AuditFailure {
    /// The run.
    pub run: RunId,
    /// What is wrong with it.
    pub problem: String,
}

/// Which runs a store held at one time, and how far each had come. Keep it where the database's writers cannot.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The format version.
    pub format: u32,
    /// The organisation.
    pub org: String,
    /// When it was made.
    pub created_at: Timestamp,
    /// The runs.
    pub runs: Vec<CheckpointedRun>,
    /// The hash of the last entry in the log of administrative changes, if that had one.
    #[serde(default)]
    pub changes: Option<Digest>,
}

/// One run in a [`Checkpoint`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CheckpointedRun {
    /// The run.
    pub id: RunId,
    /// How many events it had.
    pub events: u64,
    /// The hash of the last of them.
    pub head: Digest,
}

impl Store {
    /// Verifies every run and the log of changes, and that nothing is behind a checkpoint or a high-water mark.
    ///
    /// `progress` is called now and then with what has been found so far.
    ///
    /// # Errors
    ///
    /// The store cannot be read, or a later release made the checkpoint. A run that does not verify is no error: it is
    /// among the [`Audit::failures`].
    pub async fn verify(
        &self,
        keys: &TrustedKeys,
        checkpoint: Option<&Checkpoint>,
        mut progress: impl FnMut(&Audit),
    ) -> Result<Audit, StoreError> {
        self.check_unconfined("an audit")?;
        let mut expected = HashMap::new();
        if let Some(checkpoint) = checkpoint {
            if checkpoint.format > FORMAT_VERSION {
                return Err(StoreError::Newer {
                    found: checkpoint.format.into(),
                });
            }
            expected.extend(checkpoint.runs.iter().map(|run| (run.id, run.clone())));
        }
        let mut auditor = Auditor {
            audit: Audit::default(),
            keys: keys.clone(),
            generation: 0,
            expected,
            pages: RunPages::new(),
        };
        let store = self.clone();
        let checkpointed = checkpoint.and_then(|checkpoint| checkpoint.changes);
        auditor = blocking(move || {
            auditor.check_log(&store, checkpointed)?;
            auditor.check_marks(&store)?;
            Ok(auditor)
        })
        .await?;
        while !auditor.pages.is_done() {
            let check_page = move |sql: &mut dyn Sql, store: &Self| {
                auditor.check_page(sql, store)?;
                Ok(auditor)
            };
            auditor = self.run_on(Access::Read, check_page).await?;
            progress(&auditor.audit);
        }
        let missing = |run| AuditFailure {
            run,
            problem: "it is in the checkpoint, and gone from the store".into(),
        };
        auditor
            .audit
            .failures
            .extend(auditor.expected.into_keys().map(missing));
        // A run that fails in two ways is named once.
        let mut named = HashSet::new();
        auditor.audit.failures.reverse();
        auditor
            .audit
            .failures
            .retain(|failure| named.insert(failure.run));
        auditor.audit.failures.reverse();
        Ok(auditor.audit)
    }

    /// Checks a run that was read from this store as an audit would, with the keys that this handle trusts.
    ///
    /// # Errors
    ///
    /// The run does not verify, is behind its high-water mark, or the store cannot be read.
    pub async fn check_run(&self, record: &RunRecord) -> Result<(), StoreError> {
        let keys = self.check_stored(record.id()).await?;
        // The rows may have been put right since the record was read.
        record.verify(&keys)
    }

    /// Checks a run as the store has it now. If it does not verify, the [inbox](Self::inbox) says so from then on.
    ///
    /// # Errors
    ///
    /// As for [`Store::check_run`].
    pub async fn verify_run(&self, id: RunId) -> Result<(), StoreError> {
        self.check_stored(id).await.map(drop)
    }

    /// Returns the keys that it went by.
    async fn check_stored(&self, id: RunId) -> Result<TrustedKeys, StoreError> {
        let store = self.clone();
        blocking(move || {
            let settings = store.read_settings()?;
            let mark = store.run_mark(&settings, id)?;
            store.transact(Access::Read, |sql, _| {
                let row = store.run_row(sql, id)?;
                store.check_row(sql, &row, &settings.trusted, |_| {})?;
                check_run_mark(id, Some(&row), mark.as_ref())
            })?;
            Ok(settings.trusted.clone())
        })
        .await
    }

    /// The one check of a run's row, events and seal. `visit` gets the chain as of each event that follows from those
    /// before it.
    pub(super) fn check_row(
        &self,
        sql: &mut dyn Sql,
        row: &RunRow,
        keys: &TrustedKeys,
        mut visit: impl FnMut(&Chain<'_>),
    ) -> Result<(), StoreError> {
        let read = Chain::read(sql, self.org(), row, |chain, _| {
            visit(chain);
            Ok(())
        });
        let checked = read.and_then(|chain| Ok(chain.verify(&row.seal, keys)?));
        if checked.is_err() {
            self.forget_questions(row.summary.id);
        }
        checked
    }

    /// Notes how far every run has come.
    pub async fn checkpoint(&self) -> Result<Checkpoint, StoreError> {
        self.check_unconfined("a checkpoint")?;
        self.run_in(Access::Read, |sql, org| {
            let mut log = LogEnd::default();
            StoredChange::for_each(sql, org, 0, |row| {
                log = log.then(&row);
                Ok(())
            })?;
            let mut runs = Vec::new();
            let mut pages = RunPages::new();
            while !pages.is_done() {
                for row in pages.read_next(sql, org)? {
                    let RunRow { summary, seal, .. } = row?;
                    runs.push(CheckpointedRun {
                        id: summary.id,
                        events: seal.events,
                        head: seal.head,
                    });
                }
            }
            Ok(Checkpoint {
                format: FORMAT_VERSION,
                org: org.to_owned(),
                created_at: sql.now()?,
                runs,
                changes: (log.entries > 0).then_some(log.head),
            })
        })
        .await
    }
}

/// An audit under way. Each page of runs has its own transaction, so that none stays open for long.
struct Auditor {
    audit: Audit,
    keys: TrustedKeys,
    /// The generation of high-water marks.
    generation: i64,
    /// The checkpoint's runs that have not been found yet.
    expected: HashMap<RunId, CheckpointedRun>,
    pages: RunPages,
}

impl Auditor {
    /// It comes first, since the log says which keys are retired.
    fn check_log(&mut self, store: &Store, checkpointed: Option<Digest>) -> Result<(), StoreError> {
        let mark = store.marks().get(store.org(), Marked::Changes, 0)?;
        let mut reader = LogReader::new(store.org(), &self.keys);
        let mut has_checkpointed = checkpointed.is_none();
        let mut has_marked = false;
        store.transact(Access::Read, |sql, org| {
            StoredChange::for_each(sql, org, 0, |row| {
                if let Some(LoggedChange {
                    change: Change::Restored { generation },
                    problem: None,
                    ..
                }) = reader.read(&row)
                {
                    self.generation = self.generation.max(generation);
                }
                let head = reader.end().head;
                has_checkpointed |= checkpointed == Some(head);
                has_marked |= mark
                    .as_ref()
                    .is_some_and(|mark| mark.detail == head.to_string());
                Ok(())
            })
        })?;
        self.keys = reader.keys().clone();
        self.audit.changes = reader.end().entries;
        self.audit.problems = reader.into_problems();
        if !has_checkpointed {
            self.audit.problems.push(
                "the log of changes no longer has the entries that the checkpoint saw".into(),
            );
        }
        if !has_marked && mark.is_some_and(|mark| mark.generation >= self.generation) {
            self.audit
                .problems
                .push(format!("the log of changes: {BEHIND_MARK}"));
        }
        Ok(())
    }

    fn check_marks(&mut self, store: &Store) -> Result<(), StoreError> {
        let mut after = None;
        loop {
            let marked = store.marks().runs(store.org(), self.generation, after)?;
            let Some((last, _)) = marked.last() else {
                return Ok(());
            };
            after = Some(*last);
            store.transact(Access::Read, |sql, org| {
                for (run, events) in marked {
                    let statement =
                        "SELECT 1 FROM toolgate_runs WHERE org = ?1 AND id = ?2 AND events >= ?3";
                    if sql
                        .first(statement, params![org, &run.to_string(), events])?
                        .is_none()
                    {
                        self.audit.failures.push(AuditFailure {
                            run,
                            problem: BEHIND_MARK.into(),
                        });
                    }
                }
                Ok(())
            })?;
        }
    }

    fn check_page(&mut self, sql: &mut dyn Sql, store: &Store) -> Result<(), StoreError> {
        for row in self.pages.read_next(sql, store.org())? {
            self.audit.runs += 1;
            let checked = match row {
                Ok(row) => self.check_run(sql, store, &row),
                Err(error) => Err(error),
            };
            match checked {
                Ok(()) => {}
                Err(StoreError::Tampered { run, problem }) => {
                    self.audit.failures.push(AuditFailure { run, problem })
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn check_run(
        &mut self,
        sql: &mut dyn Sql,
        store: &Store,
        row: &RunRow,
    ) -> Result<(), StoreError> {
        let expected = self.expected.remove(&row.summary.id);
        let mut had_expected_head = false;
        if let Some(tombstone) = &row.tombstone {
            tombstone.verify(row.sealed(store.org()), &self.keys)?;
            self.audit.pruned += 1;
            had_expected_head = expected
                .as_ref()
                .is_some_and(|run| tombstone.had_head(run.events, run.head));
        } else {
            store.check_row(sql, row, &self.keys, |chain| {
                self.audit.events += 1;
                if expected
                    .as_ref()
                    .is_some_and(|run| run.events == chain.events() && run.head == chain.head())
                {
                    had_expected_head = true;
                }
            })?;
        }
        if expected.is_some() && !had_expected_head {
            let problem = "it no longer starts with the events that the checkpoint saw";
            return Err(StoreError::tampered(row.summary.id, problem));
        }
        Ok(())
    }
}
