//! Checks chains and seals, for one run or a whole store.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::store::{Access, RunRow, Sql, for_each_line};
use super::{FORMAT_VERSION, Store, StoreError, TrustedKeys};
use crate::record::{Digest, Entry, Event, RunId, Seal, Timestamp};

/// Follows one run's events and checks them against its seal, in flat memory.
pub(super) struct Chain<'a> {
    org: &'a str,
    run: RunId,
    events: u64,
    head: Digest,
}

impl<'a> Chain<'a> {
    pub(super) fn new(org: &'a str, run: RunId) -> Self {
        Self { org, run, events: 0, head: Digest::default() }
    }

    pub(super) fn head(&self) -> Digest {
        self.head
    }

    fn tampered(&self, problem: impl Into<String>) -> StoreError {
        StoreError::Tampered { run: self.run, problem: problem.into() }
    }

    pub(super) fn parse(&self, body: &[u8]) -> Result<Entry, StoreError> {
        serde_json::from_slice(body).map_err(|error| self.tampered(format!("an event does not read: {error}")))
    }

    pub(super) fn link(&mut self, body: &[u8]) {
        (self.events, self.head) = (self.events + 1, self.head.then(body));
    }

    /// Follows a stored run, and hands on each event's body.
    pub(super) fn read(
        sql: &mut dyn Sql,
        org: &'a str,
        row: &RunRow,
        mut visit: impl FnMut(&Self, &[u8]) -> Result<(), StoreError>,
    ) -> Result<Self, StoreError> {
        let (mut chain, summary) = (Self::new(org, row.summary.id), &row.summary);
        let read = for_each_line(sql, row.no, |seq, hash, body| {
            let expected = chain.events;
            chain.link(body);
            if u64::try_from(seq) != Ok(expected) || hash != chain.head.0 {
                return Err(chain.tampered(format!("event {expected} was changed, moved or removed")));
            }
            if seq == 0 {
                let Event::Started(start) = chain.parse(body)?.event else {
                    return Err(chain.tampered("its start is missing"));
                };
                let actor = start.actor.as_ref().map(|actor| &actor.id);
                if (&*start.agent, actor, &start.session) != (&summary.agent, summary.actor.as_ref(), &summary.session)
                {
                    return Err(chain.tampered("its agent, actor or session was changed"));
                }
            }
            visit(&chain, body)
        });
        match read {
            Err(StoreError::Damaged(problem)) => Err(chain.tampered(problem)),
            other => other.map(|()| chain),
        }
    }

    /// Checks that the events are those that one of `keys` sealed.
    pub(super) fn verify(&self, seal: &Seal, keys: &TrustedKeys) -> Result<(), StoreError> {
        if self.events != seal.events {
            return Err(self.tampered(format!("it has {} events, and its seal covers {}", self.events, seal.events)));
        }
        if self.head != seal.head {
            return Err(self.tampered("its events are not those that were sealed"));
        }
        keys.check(self.org, self.run, seal).map_err(|problem| self.tampered(problem))
    }
}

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

    fn note(&mut self, result: Result<(), StoreError>) -> Result<(), StoreError> {
        match result {
            Err(StoreError::Tampered { run, problem }) => self.failures.push(AuditFailure { run, problem }),
            other => other?,
        }
        Ok(())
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
    pub async fn verify(
        &self,
        keys: &TrustedKeys,
        checkpoint: Option<&Checkpoint>,
        mut progress: impl FnMut(&Audit),
    ) -> Result<Audit, StoreError> {
        if let Some(newer) = checkpoint.filter(|checkpoint| checkpoint.format > FORMAT_VERSION) {
            return Err(StoreError::Newer { found: newer.format.into() });
        }
        let expected =
            checkpoint.iter().flat_map(|checkpoint| &checkpoint.runs).map(|run| (run.id, run.clone())).collect();
        let mut walk = Walk { audit: Audit::default(), keys: keys.clone(), expected, after: i64::MIN, done: false };
        while !walk.done {
            walk = self.run_in(Access::Read, move |sql, org| walk.page(sql, org).map(|()| walk)).await?;
            progress(&walk.audit);
        }
        let missing = |run| AuditFailure { run, problem: "it is in the checkpoint, and gone from the store".into() };
        walk.audit.failures.extend(walk.expected.into_keys().map(missing));
        Ok(walk.audit)
    }

    /// Notes how far every run has come.
    pub async fn checkpoint(&self) -> Result<Checkpoint, StoreError> {
        self.run_in(Access::Read, |sql, org| {
            let (mut runs, mut after) = (Vec::new(), i64::MIN);
            while let rows = RunRow::page(sql, org, &mut after)?
                && !rows.is_empty()
            {
                for row in rows {
                    let RunRow { summary, seal, .. } = row?;
                    runs.push(CheckpointedRun { id: summary.id, events: seal.events, head: seal.head });
                }
            }
            Ok(Checkpoint { format: FORMAT_VERSION, org: org.to_owned(), created_at: sql.now()?, runs })
        })
        .await
    }
}

/// An audit under way. Each page of runs has its own transaction, so that none stays open for long.
struct Walk {
    audit: Audit,
    keys: TrustedKeys,
    expected: HashMap<RunId, CheckpointedRun>,
    after: i64,
    done: bool,
}

impl Walk {
    fn page(&mut self, sql: &mut dyn Sql, org: &str) -> Result<(), StoreError> {
        let rows = RunRow::page(sql, org, &mut self.after)?;
        self.done = rows.is_empty();
        for row in rows {
            self.audit.runs += 1;
            let result = row.and_then(|row| self.run(sql, org, &row));
            self.audit.note(result)?;
        }
        Ok(())
    }

    fn run(&mut self, sql: &mut dyn Sql, org: &str, row: &RunRow) -> Result<(), StoreError> {
        let mut unmet = self.expected.remove(&row.summary.id);
        let tampered = |problem| StoreError::Tampered { run: row.summary.id, problem };
        if let Some(tombstone) = &row.tombstone {
            tombstone.check(org, row, &self.keys).map_err(tampered)?;
            self.audit.pruned += 1;
            unmet.take_if(|noted| tombstone.passed(noted.events, noted.head));
        } else {
            let chain = Chain::read(sql, org, row, |chain, _| {
                self.audit.events += 1;
                unmet.take_if(|noted| (noted.events, noted.head) == (chain.events, chain.head));
                Ok(())
            })?;
            chain.verify(&row.seal, &self.keys)?;
        }
        unmet.map_or(Ok(()), |_| Err(tampered("it no longer starts with the events that the checkpoint saw".into())))
    }
}
