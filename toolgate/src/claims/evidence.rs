//! Where the record that claims are held against comes from.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::{HandoffPayload, QueryRecords};
use crate::journal::{Journal, RunRecord, SigningKey, Store, StoreError, TrustedKeys};
use crate::record::{
    CallId, CallResult, ClaimOutcome, ClaimResult, Ending, EndpointIndex, Evaluation, Event,
    Intercept, Json, RunId, RunKind, Start,
};

/// Something that can produce a run's authentic record: a [`Runner`](crate::Runner), [`Stored`] or [`Exported`].
pub trait EvidenceSource: Sync {
    /// The run's record, once it has been verified.
    fn evidence(&self, run: RunId) -> impl Future<Output = Result<Evidence, NoEvidence>> + Send;

    /// Has the last word on the claims that were held against `evidence`, for a source that has it proved elsewhere.
    fn confirm(
        &self,
        evidence: &Evidence,
        results: &mut [ClaimResult],
    ) -> impl Future<Output = ()> + Send {
        _ = (evidence, results);
        async {}
    }

    /// The records that a payload's claims cite by `query_id`. Only a source with a Provably backend has any.
    fn query_records(&self, payload: &HandoffPayload) -> impl Future<Output = QueryRecords> + Send {
        _ = payload;
        async { QueryRecords::default() }
    }

    /// Seals an evaluation beside the run that gave `evidence`, for a source that has a store and a key to sign with.
    fn record(
        &self,
        evidence: &Evidence,
        evaluation: &Evaluation,
    ) -> impl Future<Output = Result<(), StoreError>> + Send {
        _ = (evidence, evaluation);
        async { Ok(()) }
    }
}

/// A run's verified exchanges and outputs.
#[derive(Debug, Default)]
pub struct Evidence {
    /// How the run began.
    start: Option<Start>,
    pub(super) by_action: HashMap<Arc<str>, Vec<Action>>,
    /// The index as it is now, if the source has one.
    pub(super) index: Option<EndpointIndex>,
    /// Provably's table of trusted endpoints, if it is in use. An endpoint must be in both.
    pub(super) also_listed: Option<EndpointIndex>,
    /// Tells this run from every other, even one with the same id in another store.
    #[cfg(feature = "provably")]
    pub(super) origin: crate::record::Digest,
}

/// One call, or the requests of one client outside any tool.
#[derive(Debug)]
pub(super) struct Action {
    /// The tool, or the client.
    name: Arc<str>,
    pub(super) call: Option<CallId>,
    #[cfg_attr(not(feature = "provably"), expect(dead_code))]
    pub(super) agent: Arc<str>,
    pub(super) intercepts: Vec<Intercept>,
    pub(super) output: Option<Json>,
}

impl Action {
    fn new(call: Option<CallId>, name: &Arc<str>, agent: &Arc<str>) -> Self {
        Self {
            name: name.clone(),
            call,
            agent: agent.clone(),
            intercepts: Vec::new(),
            output: None,
        }
    }
}

/// There is no authentic record: CAUGHT if it was altered, and ERROR if it is out of reach.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{problem}")]
pub struct NoEvidence {
    pub(super) outcome: ClaimOutcome,
    pub(super) problem: String,
}

impl NoEvidence {
    pub(super) fn error(problem: impl ToString) -> Self {
        Self {
            outcome: ClaimOutcome::Error,
            problem: problem.to_string(),
        }
    }
}

impl From<StoreError> for NoEvidence {
    fn from(error: StoreError) -> Self {
        let outcome = if matches!(error, StoreError::Tampered { .. }) {
            ClaimOutcome::Caught
        } else {
            ClaimOutcome::Error
        };
        Self {
            outcome,
            problem: error.to_string(),
        }
    }
}

impl Evidence {
    /// Seals an evaluation that rests on this evidence.
    pub(crate) async fn record(
        &self,
        journal: &Arc<Journal>,
        evaluation: &Evaluation,
    ) -> Result<(), StoreError> {
        match &self.start {
            Some(subject) => journal.record_evaluation(subject, evaluation).await,
            None => Ok(()),
        }
    }

    fn of(record: &RunRecord, keys: &TrustedKeys) -> Result<Self, NoEvidence> {
        if keys.keys().is_empty() {
            let problem = format!(
                "there is no key to verify the record with; give --public-key, or set {}",
                TrustedKeys::VARIABLE
            );
            return Err(NoEvidence {
                outcome: ClaimOutcome::Error,
                problem,
            });
        }
        record.verify(keys)?;
        let is_direct = record
            .start()
            .is_some_and(|start| start.kind == RunKind::Direct);
        let mut actions = BTreeMap::<Option<CallId>, Action>::new();
        for entry in record.entries() {
            match &entry.event {
                Event::Decided(judged) => {
                    let call = Some(judged.call);
                    actions
                        .entry(call)
                        .or_insert_with(|| Action::new(call, &judged.tool, &judged.agent));
                }
                // In an agent's run, an exchange outside any call is the model's, and its words are no evidence.
                Event::Exchanged(intercept)
                    if (intercept.call.is_some() || is_direct)
                        && intercept.ending != Ending::Redirected =>
                {
                    let new =
                        || Action::new(intercept.call, &intercept.action_name, &intercept.agent);
                    let action = actions.entry(intercept.call).or_insert_with(new);
                    action.intercepts.push((**intercept).clone());
                }
                Event::Returned {
                    call,
                    result: CallResult::Output { value, .. },
                } => {
                    if let Some(action) = actions.get_mut(&Some(*call)) {
                        action.output = Some(value.clone());
                    }
                }
                _ => {}
            }
        }
        let mut evidence = Self {
            start: record.start().cloned(),
            #[cfg(feature = "provably")]
            origin: record.origin(),
            ..Self::default()
        };
        for action in actions.into_values() {
            evidence
                .by_action
                .entry(action.name.clone())
                .or_default()
                .push(action);
        }
        Ok(evidence)
    }
}

/// The runs in a store. Evidence from an endpoint that its index no longer trusts is CAUGHT.
#[derive(Debug, Clone, Copy)]
pub struct Stored<'a> {
    /// The store.
    pub store: &'a Store,
    /// The keys that may have sealed its runs.
    pub keys: &'a TrustedKeys,
}

impl EvidenceSource for Stored<'_> {
    async fn evidence(&self, run: RunId) -> Result<Evidence, NoEvidence> {
        // The endpoint index, and the retirement of a key, are signed by the same keys as the runs.
        // A handle with no key of its own cannot say which it trusts. Any other failure comes again below.
        let known = self.store.trusted_keys().await.unwrap_or_default();
        let mut given = self.keys.keys().iter().copied();
        let store = if given.all(|key| known.contains(key)) {
            self.store.clone()
        } else {
            self.store.trusting(self.keys.keys().iter().copied())
        };
        let keys = self.keys.without(&store.settings().await?.retired);
        let evidence = Evidence::of(&store.read_run(run).await?, &keys)?;
        Ok(Evidence {
            index: Some(EndpointIndex::load(&store).await?),
            ..evidence
        })
    }
}

impl<'a> Stored<'a> {
    /// The same source, which also records each evaluation, as a runner does. Audits must trust `key`.
    pub fn recording(self, key: &'a SigningKey) -> Recording<'a> {
        Recording { stored: self, key }
    }
}

/// The runs in a store, and a key to seal evaluations with. [`Stored::recording`] makes one.
#[derive(Debug, Clone, Copy)]
pub struct Recording<'a> {
    stored: Stored<'a>,
    key: &'a SigningKey,
}

impl EvidenceSource for Recording<'_> {
    async fn evidence(&self, run: RunId) -> Result<Evidence, NoEvidence> {
        self.stored.evidence(run).await
    }

    async fn record(&self, evidence: &Evidence, evaluation: &Evaluation) -> Result<(), StoreError> {
        let journal = Journal::for_evaluations(self.stored.store, self.key)?;
        evidence.record(&journal, evaluation).await
    }
}

/// One exported run. Its endpoints count as trusted if they were when it ran.
#[derive(Debug, Clone, Copy)]
pub struct Exported<'a> {
    /// The run.
    pub run: &'a RunRecord,
    /// The keys that may have sealed it.
    pub keys: &'a TrustedKeys,
}

impl EvidenceSource for Exported<'_> {
    async fn evidence(&self, run: RunId) -> Result<Evidence, NoEvidence> {
        if self.run.id() != run {
            let problem = format!(
                "the claims are about run {run}, and the record is of run {}",
                self.run.id()
            );
            return Err(NoEvidence {
                outcome: ClaimOutcome::Caught,
                problem,
            });
        }
        Evidence::of(self.run, self.keys)
    }
}
