//! An auditor's evidence for a period, as one file of JSON Lines that verifies without the store.
//!
//! In order, the file has a header, the log of changes, each run followed by its events, the policies and tools that
//! those name, the runs' ids, and a signature over every line before it.

mod read;
mod write;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::read::{is_bundle, verify_bundle};
pub use self::write::Bundled;
use super::seal::Tombstone;
use super::store::StoredChange;
use crate::record::{Digest, RunId, Seal, Timestamp};

/// A stretch of time. A run belongs to it if any of the run's life does.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Period {
    /// Its first moment.
    pub since: Timestamp,
    /// The first moment after it.
    pub until: Timestamp,
}

impl Period {
    /// All time.
    pub fn all() -> Self {
        Self {
            since: Timestamp::default(),
            until: Timestamp::from_millis(i64::MAX),
        }
    }

    /// Whether it has this moment.
    pub fn contains(self, time: Timestamp) -> bool {
        (self.since..self.until).contains(&time)
    }

    pub(super) fn overlaps(self, run: &super::RunSummary) -> bool {
        run.started_at < self.until && run.updated_at.max(run.started_at) >= self.since
    }
}

/// A line that is not an event. Events stand exactly as they were hashed.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Bundle {
        format: u32,
        org: String,
        tenant: Option<String>,
        #[serde(flatten)]
        period: Period,
    },
    Change(StoredChange),
    Run {
        id: RunId,
        seal: Seal,
        /// For a run that was pruned or erased.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        tombstone: Option<Tombstone>,
        /// What that is bound to.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        session: Option<String>,
    },
    Policy {
        version: String,
        text: String,
    },
    Tool {
        digest: Digest,
        spec: Value,
    },
    /// Some of the runs' ids. The signature shows that a line is missing, and these say which.
    Contents(Vec<RunId>),
    End {
        at: Timestamp,
        key: String,
        signature: String,
    },
}

/// What the last line signs. `head` is the hash chain over all the others.
fn statement(head: Digest, at: Timestamp) -> Vec<u8> {
    format!("toolgate-bundle-1 {head} {}", at.millis()).into_bytes()
}
