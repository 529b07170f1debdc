//! Evaluations of a run's claims that were made from outside it.
//!
//! A run that has ended never changes, so each evaluation is a short run of its own, with its own seal. Its id is
//! partly a digest of the id of the run that it is about. That is how it is found, with no table that could be edited.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::sql::params;
use super::store::{Access, Sql};
use super::{Journal, SigningKey, Store, StoreError};
use crate::record::{
    CallId, Digest, Evaluation, Event, Json, RunId, RunKind, RunState, Secrets, Start, Timestamp,
};

/// How many of a run's evaluations are read.
const MAX_READ: usize = 100;
/// An evaluation is written in one commit, so this is never renewed.
const LEASE: Duration = Duration::from_secs(10);
/// How many hex digits at the start of an evaluation's id, and at its end, come from the digest. The start is short,
/// so that two evaluations of one run mostly differ within the eight digits that lists show.
const ID_START: usize = 5;
const ID_END: usize = 12;

/// One time that [`evaluate_handoff`](crate::evaluate_handoff) checked claims against a run.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct RecordedEvaluation {
    /// The run that holds it.
    pub id: RunId,
    /// When it was recorded.
    pub at: Timestamp,
    /// What was found, or `None` if its record does not verify.
    pub evaluation: Option<Evaluation>,
    /// Why its record does not verify.
    pub problem: Option<String>,
}

/// What the ids of a run's evaluations start and end with.
fn id_parts(run: RunId) -> (String, String) {
    let digest = Digest::of(format!("toolgate evaluation of {run}").as_bytes()).to_string();
    let (start, rest) = digest.split_at(ID_START);
    (start.to_owned(), rest[..ID_END].to_owned())
}

fn new_id(run: RunId) -> Result<RunId, StoreError> {
    let (start, end) = id_parts(run);
    let random = RunId::random().to_string();
    let middle = &random[ID_START..random.len() - ID_END];
    let id = format!("{start}{middle}{end}");
    id.parse().map_err(StoreError::damaged)
}

/// The runs that hold a run's evaluations and are not pruned, the oldest first. They quote its content.
pub(super) fn evaluation_runs(
    sql: &mut dyn Sql,
    org: &str,
    run: RunId,
) -> Result<Vec<(RunId, Timestamp)>, StoreError> {
    let (start, end) = id_parts(run);
    let rows = sql.query(
        "SELECT id, started_at FROM toolgate_runs
         WHERE org = ?1 AND id >= ?2 AND id < ?3 AND id LIKE ?4 AND tombstone IS NULL ORDER BY started_at, no",
        // `~` sorts after every character of an id.
        params![org, &start, &format!("{start}~"), &format!("%{end}")],
    )?;
    rows.into_iter()
        .map(|mut row| Ok((row.parsed()?, row.time()?)))
        .collect()
}

impl Store {
    /// The latest 100 evaluations of claims about a run, the oldest first, each verified.
    ///
    /// Those that an agent with `checked_claims` made of its own answers are events of the run instead.
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn evaluations(&self, run: RunId) -> Result<Vec<RecordedEvaluation>, StoreError> {
        let find = move |sql: &mut dyn Sql, org: &str| evaluation_runs(sql, org, run);
        let runs = self.run_in(Access::Read, find).await?;
        let mut evaluations = Vec::new();
        for &(id, at) in &runs[runs.len().saturating_sub(MAX_READ)..] {
            match self.read_evaluation(id).await {
                Ok(Some(found)) => evaluations.push(found),
                // Another tenant's is not found.
                Ok(None) | Err(StoreError::Pruned { .. } | StoreError::NotFound { .. }) => {}
                Err(error @ StoreError::Database { .. }) => return Err(error),
                Err(error) => evaluations.push(RecordedEvaluation {
                    id,
                    at,
                    evaluation: None,
                    problem: Some(error.to_string()),
                }),
            }
        }
        Ok(evaluations)
    }

    /// `None` for an ordinary run that was given such an id.
    async fn read_evaluation(&self, id: RunId) -> Result<Option<RecordedEvaluation>, StoreError> {
        let record = self.read_run(id).await?;
        self.check_run(&record).await?;
        if record
            .start()
            .is_none_or(|start| start.kind != RunKind::Direct)
        {
            return Ok(None);
        }
        Ok(record
            .entries()
            .iter()
            .find_map(|entry| match &entry.event {
                Event::Checked(evaluation) => Some(RecordedEvaluation {
                    id,
                    at: entry.at,
                    evaluation: Some(evaluation.clone()),
                    problem: None,
                }),
                _ => None,
            }))
    }
}

impl Journal {
    /// A journal for a process that has no worker.
    pub(crate) fn for_evaluations(
        store: &Store,
        key: &SigningKey,
    ) -> Result<Arc<Self>, StoreError> {
        let secrets = Arc::new(Secrets::default());
        store.share_secrets(key, &secrets);
        Self::new(store.with_signing_key(key.clone()), secrets, LEASE)
    }

    /// Seals an evaluation of claims about the run that began with `subject`, and waits until it is on disk.
    pub(crate) async fn record_evaluation(
        self: &Arc<Self>,
        subject: &Start,
        evaluation: &Evaluation,
    ) -> Result<(), StoreError> {
        // It belongs to whomever that run belongs to, and takes no place in its session.
        let mut start = subject.clone();
        start.run = new_id(subject.run)?;
        start.kind = RunKind::Direct;
        start.agent = format!("evaluation:{}", subject.agent).into();
        start.session = None;
        start.position = 0;
        start.first_call = CallId::FIRST;

        let mut evaluation = evaluation.clone();
        evaluation.run_id = Some(subject.run);
        let log = self.begin(start, RunState::default());
        log.append(Event::Checked(evaluation));
        log.append(Event::Finished {
            output: Json::default(),
        });
        log.close().await
    }
}
