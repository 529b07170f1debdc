//! What can go wrong in a store.

use std::sync::Arc;

use super::seal::ChainError;
use super::{Halt, KeyError};
use crate::record::{Answer, ApprovalId, RunId, Timestamp};

/// A store could not do what was asked. Nothing that it had recorded is lost.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// The database failed.
    #[error("the store failed: {cause}; {fix}")]
    Database {
        /// The driver's error.
        cause: Arc<dyn std::error::Error + Send + Sync>,
        /// What to do about it.
        fix: &'static str,
    },
    /// There is no store to open.
    #[error(
        "there is no store at {0}; run an agent first, or point --store or TOOLGATE_STORE at one"
    )]
    Missing(String),
    /// The store's location is not usable.
    #[error("{0}")]
    Location(String),
    /// A later release wrote the store or the file.
    #[error("the data has format version {found}, and this toolgate reads up to {known}; upgrade toolgate", known = super::FORMAT_VERSION)]
    Newer {
        /// Its version.
        found: i64,
    },
    /// Stored data does not read as toolgate wrote it.
    #[error("the record is damaged: {0}; run `toolgate audit verify`, and restore a backup")]
    Damaged(String),
    /// A run's chain or seal does not verify.
    #[error("run {run} does not verify: {problem}")]
    Tampered {
        /// The run.
        run: RunId,
        /// What is wrong with it.
        problem: String,
    },
    /// The store has less of this than this machine has seen, so an earlier state was put back.
    #[error(
        "{0} is behind its high-water mark, so the store was put back to an earlier state, and effects could happen \
         twice; if you did that, run `toolgate store restore` to go on from there"
    )]
    PutBack(String),
    /// A halt keeps an effect from starting. Its run goes on once that is lifted.
    #[error("{0}; the run goes on after `toolgate halt --lift`")]
    Halted(Box<Halt>),
    /// The signing key is not usable.
    #[error(transparent)]
    Key(#[from] KeyError),
    /// Nothing has this id.
    #[error("no {what} has the id {id:?}; list them with `toolgate {what}s list`")]
    NotFound {
        /// `run`, `approval` or `endpoint`.
        what: &'static str,
        /// The id or prefix.
        id: String,
    },
    /// The run's events have been removed.
    #[error(
        "run {run} was pruned or erased at {at}, so neither it nor its session can be read or go on; use a new id or session"
    )]
    Pruned {
        /// The run.
        run: RunId,
        /// When it was pruned.
        at: Timestamp,
    },
    /// Several ids start this way.
    #[error("more than one {what} has an id that starts with {prefix:?}; give more of it")]
    Ambiguous {
        /// `run` or `approval`.
        what: &'static str,
        /// The prefix.
        prefix: String,
    },
    /// Another worker has the run.
    #[error(
        "run {0} is held by another worker; try again when it pauses or ends, or when its lease lapses"
    )]
    Busy(RunId),
    /// This worker's lease lapsed, and another took the run.
    #[error(
        "another worker took over run {0}, so this one has stopped; resume it to see its outcome"
    )]
    LeaseLost(RunId),
    /// The question has its answer already.
    #[error("{id} was already {} by {}, and the first answer stands", answer.choice, answer.by)]
    Answered {
        /// The question.
        id: ApprovalId,
        /// The answer that stands.
        answer: Box<Answer>,
    },
    /// This person, or this key, may not do that.
    #[error("{0}")]
    Forbidden(String),
    /// The request is not possible as things stand.
    #[error("{0}")]
    Refused(String),
}

impl StoreError {
    pub(crate) fn database(
        cause: impl std::error::Error + Send + Sync + 'static,
        fix: &'static str,
    ) -> Self {
        Self::Database {
            cause: Arc::new(cause),
            fix,
        }
    }

    pub(crate) fn damaged(problem: impl std::fmt::Display) -> Self {
        Self::Damaged(problem.to_string())
    }

    pub(crate) fn tampered(run: RunId, problem: impl std::fmt::Display) -> Self {
        Self::Tampered {
            run,
            problem: problem.to_string(),
        }
    }
}

impl From<ChainError> for StoreError {
    fn from(error: ChainError) -> Self {
        Self::tampered(error.run, error.problem)
    }
}
