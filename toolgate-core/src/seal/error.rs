//! Why a key is not usable, or a run does not verify.

use std::fmt;

use super::{SigningKey, TrustedKeys};
use crate::record::{RunId, Timestamp};

/// A key could not be read or made. The message never holds the key.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct KeyError(String);

impl KeyError {
    /// An error with this message.
    pub fn new(problem: impl fmt::Display) -> Self {
        Self(problem.to_string())
    }
}

/// A run's events are not those that a trusted key sealed.
#[derive(Debug, thiserror::Error)]
#[error("run {run} does not verify: {problem}")]
#[non_exhaustive]
pub struct ChainError {
    /// The run.
    pub run: RunId,
    /// What is wrong with it.
    pub problem: ChainProblem,
}

/// What is wrong with a run. Each message completes "the run does not verify: ".
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ChainProblem {
    /// An event is not the JSON of one.
    #[error("an event does not read: {0}")]
    Unreadable(#[source] serde_json::Error),
    /// The event at this position does not follow from those before it.
    #[error("event {0} was changed, moved or removed")]
    BrokenLink(u64),
    /// It has more or fewer events than were sealed.
    #[error("it has {found} events, and its seal covers {sealed}")]
    WrongLength {
        /// How many it has.
        found: u64,
        /// How many were sealed.
        sealed: u64,
    },
    /// Its chain ends in another hash than the one that was sealed.
    #[error("its events are not those that were sealed")]
    WrongHead,
    /// Its seal is not a trusted key's.
    #[error(transparent)]
    Seal(SignatureError),
    /// Its tombstone is not a trusted key's.
    #[error("it is marked as pruned, but {0}")]
    Tombstone(#[source] SignatureError),
}

/// No trusted key made a signature.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SignatureError {
    /// The key that it names is not among the trusted ones.
    #[error(
        "it is sealed by the key {key}, which is not trusted here; if that key is yours, add it to {trusted}, \
         or give every worker the same {signing}",
        key = .0.escape_debug(),
        trusted = TrustedKeys::VARIABLE,
        signing = SigningKey::VARIABLE
    )]
    UntrustedKey(String),
    /// The key that it names did not sign this.
    #[error("its seal's signature is wrong, so it was changed after it was written")]
    Mismatch,
    /// The working key that signed it was certified only until this time.
    #[error("it is dated after {0}, when the working key that sealed it had lapsed")]
    Lapsed(Timestamp),
    /// It has no signature.
    #[error("it is not signed")]
    Missing,
}
