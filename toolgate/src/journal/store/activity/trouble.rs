//! What can go wrong in a run that finishes all the same.

use crate::record::{CallResult, ClaimOutcome, Ending, Event, Verdict};

/// A reason to look into a run, whatever its status.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Trouble {
    /// A claim did not match the record.
    Caught,
    /// A claim could not be checked.
    Unchecked,
    /// A call was denied.
    Denied,
    /// A request was blocked.
    Blocked,
    /// A call failed, or was not valid.
    FailedCall,
    /// An effect left no result, and may have happened.
    Lost,
    /// The run stopped on an error.
    Error,
}

impl Trouble {
    /// Every kind.
    pub const ALL: &[Self] = &[
        Self::Caught,
        Self::Unchecked,
        Self::Denied,
        Self::Blocked,
        Self::FailedCall,
        Self::Lost,
        Self::Error,
    ];

    /// The trouble that an event is, if any.
    pub fn of(event: &Event) -> Option<Self> {
        match event {
            Event::Checked(evaluation) => match evaluation.outcome {
                ClaimOutcome::Caught => Some(Self::Caught),
                ClaimOutcome::Error => Some(Self::Unchecked),
                ClaimOutcome::Pass => None,
            },
            Event::Decided(judged) if judged.ruling.verdict == Verdict::Deny => Some(Self::Denied),
            Event::Exchanged(exchange) if matches!(exchange.ending, Ending::Blocked(_)) => {
                Some(Self::Blocked)
            }
            Event::Returned {
                result: CallResult::Error(_) | CallResult::Invalid(_),
                ..
            } => Some(Self::FailedCall),
            Event::Lost { .. } => Some(Self::Lost),
            Event::Failed { .. } => Some(Self::Error),
            _ => None,
        }
    }

    /// Its name in lower case.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Caught => "caught",
            Self::Unchecked => "unchecked",
            Self::Denied => "denied",
            Self::Blocked => "blocked",
            Self::FailedCall => "failed_call",
            Self::Lost => "lost",
            Self::Error => "error",
        }
    }
}
