//! What stands in for a pruned run's events.

use serde::{Deserialize, Serialize};

use super::store::RunRow;
use super::{SigningKey, TrustedKeys};
use crate::record::{Digest, Seal, Timestamp};

/// How many hex digits of each event's hash are kept.
const KEPT: usize = 16;

/// A signed statement that a run verified, and that its events were then removed on purpose.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Tombstone {
    pub(super) at: Timestamp,
    /// The start of each event's hash, against which a checkpoint from the middle of the run is checked.
    heads: String,
    key: String,
    signature: String,
}

impl Tombstone {
    pub(super) fn new(key: &SigningKey, org: &str, row: &RunRow, heads: &[Digest], at: Timestamp) -> Self {
        let heads: String = heads.iter().map(|head| format!("{head:.KEPT$}")).collect();
        let signed = digest(row, &heads, at);
        let Seal { key, signature, .. } = key.seal(org, row.summary.id, row.seal.events, signed, row.seal.status);
        Self { at, heads, key, signature }
    }

    /// The error completes "the run does not verify: ".
    pub(super) fn check(&self, org: &str, row: &RunRow, keys: &TrustedKeys) -> Result<(), String> {
        let (head, key, signature) = (digest(row, &self.heads, self.at), self.key.clone(), self.signature.clone());
        keys.check(org, row.summary.id, &Seal { head, key, signature, ..row.seal })
            .map_err(|problem| format!("it is marked as pruned, but {problem}"))
    }

    /// Whether the run had this head when it had so many events.
    pub(super) fn passed(&self, events: u64, head: Digest) -> bool {
        let index = usize::try_from(events).ok().and_then(|events| events.checked_sub(1));
        index.and_then(|index| self.heads.as_bytes().chunks(KEPT).nth(index))
            == Some(format!("{head:.KEPT$}").as_bytes())
    }
}

/// What is signed in place of a head. A link of a chain hashes a digest first, and this hashes 32 bytes of fixed text
/// there, so no seal of a run can pass for a tombstone's, nor the reverse.
fn digest(row: &RunRow, heads: &str, at: Timestamp) -> Digest {
    let session = row.summary.session.as_ref().map(|session| Digest::of(session.as_bytes())).unwrap_or_default();
    let facts = format!("{} {} {session} {heads}", row.seal.head, at.millis());
    Digest(*b"toolgate-tombstone-1 of the run:").then(facts.as_bytes())
}
