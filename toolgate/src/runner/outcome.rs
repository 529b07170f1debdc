//! What a run comes to.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Serialize, Serializer};

use super::error::Details;
use super::{RunError, RunErrorKind};
use crate::claims::{HandoffClaim, HandoffPayload};
use crate::record::{
    Cost, Evaluation, Json, Message, PendingCall, RunId, RunState, RunStatus, Usage,
};

/// How a run stopped, short of an error.
#[derive(Debug, Clone)]
#[must_use = "the run may be paused, and waiting for a person"]
pub enum Outcome<O = String> {
    /// It has its answer.
    Finished(FinishedRun<O>),
    /// It waits for people, and holds no process meanwhile.
    Paused(PausedRun),
}

impl<O> Outcome<O> {
    /// The run's id.
    pub fn id(&self) -> RunId {
        match self {
            Self::Finished(run) => run.id,
            Self::Paused(run) => run.id,
        }
    }

    /// The finished run.
    ///
    /// # Errors
    ///
    /// The run is paused. [`PausedRun`] is an error type, so that `?` works where no pause is expected.
    pub fn finished(self) -> Result<FinishedRun<O>, PausedRun> {
        match self {
            Self::Finished(run) => Ok(run),
            Self::Paused(run) => Err(run),
        }
    }

    /// The paused run, if it is.
    pub fn paused(self) -> Option<PausedRun> {
        self.finished().err()
    }
}

impl<O: DeserializeOwned> Outcome<O> {
    /// Reads the outcome off a run's state, which is the same for a run that has just stopped and for a stored one.
    pub(super) fn of(id: RunId, state: RunState) -> Result<Self, RunError> {
        let fail = |kind| Err(RunError::in_run(kind, id, &state));
        let ending = || state.ending.clone().unwrap_or_default();
        match state.status {
            RunStatus::Cancelled => return fail(RunErrorKind::Cancelled(ending())),
            RunStatus::Failed => return fail(RunErrorKind::Ended(ending())),
            _ => {}
        }
        let Some(json) = state.output.clone() else {
            return Ok(Self::Paused(PausedRun::of(id, &state)));
        };
        let output = match json.decode() {
            Ok(output) => output,
            Err(error) => return fail(RunErrorKind::InvalidOutput(error.to_string())),
        };
        Ok(Self::Finished(FinishedRun {
            id,
            agent: state
                .conversation(None)
                .map(|root| root.agent.clone())
                .unwrap_or_default(),
            output,
            json,
            messages: state.messages(),
            usage: state.usage,
            cost: state.cost(),
            turns: state.counts.turns,
            evaluation: state.evaluation.map(Box::new),
        }))
    }
}

/// An object with its `status`, `run_id`, `usage` and `cost`, and its `output` or else its `pending` calls and `reply`.
impl<O> Serialize for Outcome<O> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        #[serde(tag = "status", rename_all = "snake_case")]
        enum Written<'a> {
            Finished {
                run_id: RunId,
                usage: Usage,
                cost: Option<Cost>,
                output: &'a Json,
            },
            Paused {
                run_id: RunId,
                usage: Usage,
                cost: Option<Cost>,
                pending: &'a [PendingCall],
                reply: Option<&'a str>,
            },
        }
        let run_id = self.id();
        let written = match self {
            Self::Finished(run) => Written::Finished {
                run_id,
                usage: run.usage,
                cost: run.cost,
                output: &run.json,
            },
            Self::Paused(run) => Written::Paused {
                run_id,
                usage: run.usage,
                cost: run.cost,
                pending: &run.pending,
                reply: run.reply(),
            },
        };
        written.serialize(serializer)
    }
}

impl RunError {
    pub(super) fn in_run(kind: RunErrorKind, id: RunId, state: &RunState) -> Self {
        Self(Box::new(Details {
            kind,
            run: Some(id),
            messages: state.messages(),
            usage: state.usage,
            cost: state.cost(),
        }))
    }
}

/// A run that has its answer.
#[derive(Debug, Clone)]
pub struct FinishedRun<O = String> {
    id: RunId,
    agent: Arc<str>,
    output: O,
    json: Json,
    messages: Arc<Vec<Message>>,
    usage: Usage,
    cost: Option<Cost>,
    turns: u32,
    evaluation: Option<Box<Evaluation>>,
}

impl<O> FinishedRun<O> {
    /// The run's id.
    pub fn id(&self) -> RunId {
        self.id
    }

    /// The name of the agent that answered, which after a handoff is not the one that the run began with.
    pub fn agent(&self) -> &str {
        &self.agent
    }

    /// The answer.
    pub fn output(&self) -> &O {
        &self.output
    }

    /// The answer, by value.
    pub fn into_output(self) -> O {
        self.output
    }

    /// The conversation, after that of its session's earlier runs.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// The tokens that it used, those of sub-agents included.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// What those cost, if each model has a price.
    pub fn cost(&self) -> Option<Cost> {
        self.cost
    }

    /// How many turns its models took.
    pub fn turns(&self) -> u32 {
        self.turns
    }

    /// The check of its claims, which passed, if the agent makes claims.
    pub fn evaluation(&self) -> Option<&Evaluation> {
        self.evaluation.as_deref()
    }

    /// The answer and its claims, for another process to check.
    pub fn payload(&self) -> HandoffPayload {
        let claims = self
            .evaluation
            .iter()
            .flat_map(|evaluation| &evaluation.per_claim)
            .map(|checked| HandoffClaim {
                action_name: checked.action_name.clone(),
                call: checked.call,
                verification_mode: Some(checked.verification_mode),
                json_path: checked.json_path.clone(),
                claimed_value: checked.claimed.clone(),
                ..HandoffClaim::default()
            });
        HandoffPayload {
            answer: self.json.to_text().into_owned(),
            ..HandoffPayload::new(self.id, claims)
        }
    }
}

/// A run that waits for people.
#[derive(Debug, Clone, thiserror::Error)]
#[error("run {id} is paused with {} pending; see `toolgate approvals list`, then resume it", pending.len())]
pub struct PausedRun {
    id: RunId,
    pending: Vec<PendingCall>,
    reply: Option<Box<str>>,
    usage: Usage,
    cost: Option<Cost>,
}

impl PausedRun {
    fn of(id: RunId, state: &RunState) -> Self {
        Self {
            id,
            pending: state.pending().map(|pending| (**pending).clone()).collect(),
            reply: state
                .interim_output
                .as_ref()
                .map(|reply| reply.to_text().into()),
            usage: state.usage,
            cost: state.cost(),
        }
    }

    /// The run's id.
    pub fn id(&self) -> RunId {
        self.id
    }

    /// The calls that wait.
    pub fn pending(&self) -> &[PendingCall] {
        &self.pending
    }

    /// The agent's answer, as text or JSON, to what the user last wrote while those calls waited.
    pub fn reply(&self) -> Option<&str> {
        self.reply.as_deref()
    }

    /// The tokens used so far.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// What they cost, if each model has a price.
    pub fn cost(&self) -> Option<Cost> {
        self.cost
    }
}
