//! Why a run has no outcome.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{CostLimit, Denial};
use crate::ConfigError;
use crate::journal::{Halt, StoreError};
use crate::model::ModelError;
use crate::record::{ClaimOutcome, Cost, Evaluation, Message, RunId, Usage};

/// A run stopped without an answer. All that it did so far is in the journal, and its conversation is here.
pub struct RunError(pub(super) Box<Details>);

pub(super) struct Details {
    pub(super) kind: RunErrorKind,
    pub(super) run: Option<RunId>,
    pub(super) messages: Arc<Vec<Message>>,
    pub(super) usage: Usage,
    pub(super) cost: Option<Cost>,
}

impl RunError {
    /// What went wrong.
    pub fn kind(&self) -> &RunErrorKind {
        &self.0.kind
    }

    /// The run, unless it never began.
    pub fn run_id(&self) -> Option<RunId> {
        self.0.run
    }

    /// The conversation so far.
    pub fn messages(&self) -> &[Message] {
        &self.0.messages
    }

    /// The tokens used so far.
    pub fn usage(&self) -> Usage {
        self.0.usage
    }

    /// What they cost, if each model has a price.
    pub fn cost(&self) -> Option<Cost> {
        self.0.cost
    }

    /// Whether [`Runner::resume`](crate::Runner::resume) can go on with the run once the cause is gone.
    pub fn is_resumable(&self) -> bool {
        self.0.run.is_some() && self.0.kind.is_resumable()
    }
}

impl<K: Into<RunErrorKind>> From<K> for RunError {
    fn from(kind: K) -> Self {
        Self(Box::new(Details {
            kind: kind.into(),
            run: None,
            messages: Arc::default(),
            usage: Usage::default(),
            cost: None,
        }))
    }
}

impl fmt::Display for RunError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.kind.fmt(f)
    }
}

/// Prints the message, since that is what a `main` that returns this error shows.
impl fmt::Debug for RunError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")?;
        if let Some(run) = self.0.run {
            write!(f, " (run {run})")?;
        }
        Ok(())
    }
}

impl std::error::Error for RunError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.kind.source()
    }
}

/// The causes of a [`RunError`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RunErrorKind {
    /// A call was denied, and the agent is set to end on that.
    #[error("{0}")]
    Denied(Box<Denial>),
    /// More calls were denied than the agent allows.
    #[error("more than {limit} calls were denied. The last: {last}")]
    TooManyDenials {
        /// The agent's `max_denials`.
        limit: u32,
        /// The last of them.
        last: Box<Denial>,
    },
    /// The model used all its turns.
    #[error("the model gave no answer in {0} turns; raise `max_turns` and resume the run")]
    MaxTurns(u32),
    /// The run asked for more calls than it may.
    #[error("the run asked for more than {0} calls; raise `max_tool_calls` and resume it")]
    MaxToolCalls(u32),
    /// The run used all its tokens.
    #[error("the run used its {0} tokens; raise `max_total_tokens` and resume it")]
    MaxTokens(u64),
    /// The run, its actor or its tenant has cost all that it may.
    #[error("{0}")]
    MaxCost(CostLimit),
    /// The run used all its time.
    #[error("the run took longer than {}; resume it to go on", humantime::format_duration(*.0))]
    MaxDuration(Duration),
    /// The model kept making calls that are not valid.
    #[error("the model kept making invalid calls. The last: {0}")]
    InvalidCalls(String),
    /// The model kept making one call that fails.
    #[error("the model kept repeating a failing call of `{0}`")]
    RepeatedFailure(String),
    /// The model's answers did not fit the output type.
    #[error("the model's answer does not fit the output type: {0}")]
    InvalidOutput(String),
    /// The model's claims did not pass.
    #[error("the answer's claims gave {}: {}", .0.outcome, problems(.0))]
    ClaimsFailed(Box<Evaluation>),
    /// An input guardrail objected.
    #[error("an input guardrail stopped the run: {0}")]
    InputGuardrail(String),
    /// An output guardrail objected.
    #[error("an output guardrail stopped the run: {0}")]
    OutputGuardrail(String),
    /// The model gave no usable turn.
    #[error(transparent)]
    Model(#[from] ModelError),
    /// The store failed, or another worker has the run.
    #[error(transparent)]
    Store(StoreError),
    /// A halt kept an effect from starting. A worker resumes the run once that is lifted.
    #[error("{0}; the run goes on after `toolgate halt --lift`")]
    Halted(Box<Halt>),
    /// The run cannot start or resume as it is set up.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The session has a run that is under way, or that waits to be told whether an effect happened.
    #[error(
        "the session's run {0} has not ended; resume it, or end it with `toolgate runs cancel {0}`"
    )]
    SessionBusy(RunId),
    /// The run was cancelled.
    #[error("the run was cancelled by {0}")]
    Cancelled(String),
    /// The run had failed for good before it was resumed.
    #[error("the run has failed: {0}")]
    Ended(String),
    /// A run that was only read has stopped for this cause, and can be resumed.
    #[error("the run has stopped: {0}")]
    Stopped(String),
    /// The runner is shutting down.
    #[error("the runner is shutting down; resume the run elsewhere")]
    ShuttingDown,
}

impl From<StoreError> for RunErrorKind {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Halted(halt) => Self::Halted(halt),
            other => Self::Store(other),
        }
    }
}

impl RunErrorKind {
    pub(super) fn is_resumable(&self) -> bool {
        use RunErrorKind::*;
        !matches!(
            self,
            Denied(_)
                | TooManyDenials { .. }
                | InvalidOutput(_)
                | ClaimsFailed(_)
                | InputGuardrail(_)
                | OutputGuardrail(_)
                | Cancelled(_)
                | Ended(_)
        )
    }
}

/// What is wrong with an answer's claims, for the model and for the user.
pub(super) fn problems(evaluation: &Evaluation) -> String {
    let failed = evaluation
        .per_claim
        .iter()
        .filter(|claim| claim.result != ClaimOutcome::Pass)
        .take(10)
        .map(|claim| {
            let claimed = claim
                .claimed
                .as_ref()
                .map_or("", |claimed| claimed.get())
                .chars()
                .take(200)
                .collect::<String>();
            let call = claim
                .call
                .map_or_else(|| claim.action_name.clone(), |call| call.to_string());
            format!(
                "{claimed} at {} of {call}: {}",
                claim.json_path,
                claim.detail.as_deref().unwrap_or_default()
            )
        });
    evaluation
        .errors
        .iter()
        .cloned()
        .chain(failed)
        .collect::<Vec<_>>()
        .join("; ")
}
