//! How far a run has come, and the seal that says so.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Digest;

/// Where a run stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RunStatus {
    /// A worker has it, or had it and died.
    #[default]
    Running,
    /// It waits for people.
    Paused,
    /// It is a guard's session with no call under way, and takes more at any time.
    Open,
    /// It stopped on an error, and can be resumed.
    Stopped,
    /// It has its answer.
    Finished,
    /// It stopped on an error, for good.
    Failed,
    /// It was cancelled.
    Cancelled,
}

impl RunStatus {
    /// Whether nothing more can happen in the run.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Finished | Self::Failed | Self::Cancelled)
    }

    /// Its name in lower case.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Open => "open",
            Self::Stopped => "stopped",
            Self::Finished => "finished",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }
}

impl fmt::Display for RunStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for RunStatus {
    type Err = serde::de::value::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(
            &text.to_ascii_lowercase(),
        ))
    }
}

/// A signature over the head of a run's chain.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Seal {
    /// How many events it covers.
    pub events: u64,
    /// The hash of the last of them.
    pub head: Digest,
    /// The run's status at that point.
    pub status: RunStatus,
    /// The public key that is said to have signed, in hex. It only picks among the keys that a verifier trusts. A
    /// working key has its certificate after it.
    pub key: String,
    /// The Ed25519 signature, in hex.
    pub signature: String,
}

impl Seal {
    /// A seal as it was stored. Nothing is checked.
    pub fn new(
        status: RunStatus,
        events: u64,
        head: Digest,
        key: String,
        signature: String,
    ) -> Self {
        Self {
            events,
            head,
            status,
            key,
            signature,
        }
    }
}
