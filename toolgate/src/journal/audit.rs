//! Checks the chains and seals of a whole store.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::read_chain::ReadChain as _;
use super::seal::Chain;
use super::store::{Access, RunPages, RunRow, Sql};
use super::{FORMAT_VERSION, Store, StoreError, TrustedKeys};
use crate::record::{Digest, RunId, Timestamp};

/// What an audit found.
#[derive(Debug, Clone, Default, Serialize)]
#[must_use]
#[non_exhaustive]
pub struct Audit {
    /// How many runs were checked.
    pub runs: u64,
    /// How many events they hold.
    pub events: u64,
    /// How many of the runs were pruned, and have only a tombstone.
    pub pruned: u64,
    /// The runs that do not verify.
    pub failures: Vec<AuditFailure>,
}

impl Audit {
    /// Whether every run verifies.
    pub fn is_intact(&self) -> bool {
        self.failures.is_empty()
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
    /// Verifies every run, and that each run of a checkpoint is still there and has only grown.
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
            expected,
            pages: RunPages::new(),
        };
        while !auditor.pages.is_done() {
            let check_page = move |sql: &mut dyn Sql, org: &str| {
                auditor.check_page(sql, org)?;
                Ok(auditor)
            };
            auditor = self.run_in(Access::Read, check_page).await?;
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
        Ok(auditor.audit)
    }

    /// Notes how far every run has come.
    pub async fn checkpoint(&self) -> Result<Checkpoint, StoreError> {
        self.run_in(Access::Read, |sql, org| {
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
            })
        })
        .await
    }
}

/// An audit under way. Each page of runs has its own transaction, so that none stays open for long.
struct Auditor {
    audit: Audit,
    keys: TrustedKeys,
    /// The checkpoint's runs that have not been found yet.
    expected: HashMap<RunId, CheckpointedRun>,
    pages: RunPages,
}

impl Auditor {
    fn check_page(&mut self, sql: &mut dyn Sql, org: &str) -> Result<(), StoreError> {
        for row in self.pages.read_next(sql, org)? {
            self.audit.runs += 1;
            let checked = match row {
                Ok(row) => self.check_run(sql, org, &row),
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

    fn check_run(&mut self, sql: &mut dyn Sql, org: &str, row: &RunRow) -> Result<(), StoreError> {
        let expected = self.expected.remove(&row.summary.id);
        let mut had_expected_head = false;
        if let Some(tombstone) = &row.tombstone {
            tombstone.verify(row.sealed(org), &self.keys)?;
            self.audit.pruned += 1;
            had_expected_head = expected
                .as_ref()
                .is_some_and(|run| tombstone.had_head(run.events, run.head));
        } else {
            let chain = Chain::read(sql, org, row, |chain, _| {
                self.audit.events += 1;
                if expected
                    .as_ref()
                    .is_some_and(|run| run.events == chain.events() && run.head == chain.head())
                {
                    had_expected_head = true;
                }
                Ok(())
            })?;
            chain.verify(&row.seal, &self.keys)?;
        }
        if expected.is_some() && !had_expected_head {
            let problem = "it no longer starts with the events that the checkpoint saw";
            return Err(StoreError::tampered(row.summary.id, problem));
        }
        Ok(())
    }
}
