//! An auditor's evidence for a period, as one file of JSON Lines that verifies without the store.
//!
//! In order, the file has a header, the log of changes, each run followed by its events and answers, the policies and tools that
//! those name, the runs' ids, and a signature over every line before it.

mod read;
mod write;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::read::{is_bundle, verify_bundle};
pub use self::write::Bundled;
use super::StoreError;
use super::seal::Tombstone;
use super::sql::params;
use super::store::{RunRow, Sql, StoredChange};
use crate::record::{Answer, ApprovalId, Digest, RunId, Seal, Timestamp};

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

    /// Whether any of a run's life is in it. That goes by the run's events where it has any, since a seal covers those.
    pub(super) fn has_run(self, sql: &mut dyn Sql, row: &RunRow) -> Result<bool, StoreError> {
        // Each event starts with its time.
        let statement = "SELECT substr(body, 8, 24) FROM toolgate_events WHERE run = ?1 AND seq IN (0, ?2) ORDER BY seq";
        let mut times = Vec::<Timestamp>::new();
        for mut event in sql.query(
            statement,
            params![row.no, row.seal.events.saturating_sub(1)],
        )? {
            times.extend(event.parsed::<Timestamp>().ok());
        }
        let first = times.first().copied().unwrap_or(row.summary.started_at);
        let last = times.last().copied().unwrap_or(row.summary.updated_at);
        // A run that has not ended may have been given an answer since its last event.
        let goes_on = !row.seal.status.is_final();
        Ok(first < self.until && (goes_on || last.max(first) >= self.since))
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
    /// A signed answer to a question of the run before it, which no worker has taken up yet.
    Answer {
        approval: ApprovalId,
        answer: Box<Answer>,
    },
    /// How many problems an audit of the whole store found at the time. Such a run may be missing from the file.
    Problems(usize),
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
