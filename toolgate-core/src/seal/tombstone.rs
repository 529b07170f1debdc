//! What stands in for the events of a run that was pruned or erased.

use serde::{Deserialize, Serialize};

use super::error::{ChainError, ChainProblem};
use super::{Erasure, SigningKey, TrustedKeys};
use crate::record::{Digest, Json, RunId, Seal, Timestamp};

/// How many hex digits of each event's hash are kept.
const KEPT_DIGITS: usize = 16;

/// What a tombstone is bound to, so that it cannot be moved to another run.
#[derive(Debug, Clone, Copy)]
pub struct SealedRun<'a> {
    /// Its organisation.
    pub org: &'a str,
    /// Its id.
    pub id: RunId,
    /// Its session.
    pub session: Option<&'a str>,
    /// Its last seal.
    pub seal: &'a Seal,
}

/// A signed statement that a run verified, and that its events were then removed on purpose.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Tombstone {
    at: Timestamp,
    /// The start of each event's hash, against which a checkpoint from the middle of the run is checked.
    heads: String,
    /// An [`Erasure`], as the text that was signed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    erasure: Option<Json>,
    key: String,
    signature: String,
}

impl Tombstone {
    /// Signs for a run that has verified. `heads` has the hash of each of its events.
    pub fn new(
        key: &SigningKey,
        run: SealedRun<'_>,
        heads: &[Digest],
        erasure: Option<&Erasure>,
        at: Timestamp,
    ) -> Self {
        let heads: String = heads.iter().map(|head| shorten(*head)).collect();
        Self::sign(key, run, heads, erasure.map(encode), at)
    }

    /// The same statement, by another key.
    #[must_use]
    pub fn signed_again(&self, key: &SigningKey, run: SealedRun<'_>) -> Self {
        Self::sign(key, run, self.heads.clone(), self.erasure.clone(), self.at)
    }

    /// The tombstone of a pruned run that is now erased, and so no longer has a session.
    #[must_use]
    pub fn erased(
        &self,
        key: &SigningKey,
        run: SealedRun<'_>,
        erasure: &Erasure,
        at: Timestamp,
    ) -> Self {
        let run = SealedRun {
            session: None,
            ..run
        };
        Self::sign(key, run, self.heads.clone(), Some(encode(erasure)), at)
    }

    /// Whether its run was erased, and not only pruned.
    pub fn is_of_erasure(&self) -> bool {
        self.erasure.is_some()
    }

    /// What stays of its run, if that was erased.
    pub fn erasure(&self) -> Option<Erasure> {
        self.erasure.as_ref()?.decode().ok()
    }

    /// The key that it names, as a [`Seal`] does.
    pub fn key(&self) -> &str {
        &self.key
    }

    fn sign(
        key: &SigningKey,
        run: SealedRun<'_>,
        heads: String,
        erasure: Option<Json>,
        at: Timestamp,
    ) -> Self {
        let signed = signed_digest(run, &heads, erasure.as_ref(), at);
        let seal = key.seal(run.org, run.id, run.seal.events, signed, run.seal.status);
        Self {
            at,
            heads,
            erasure,
            key: seal.key,
            signature: seal.signature,
        }
    }

    /// When the run was pruned.
    pub fn pruned_at(&self) -> Timestamp {
        self.at
    }

    /// Checks that one of `keys` signed it for this run.
    pub fn verify(&self, run: SealedRun<'_>, keys: &TrustedKeys) -> Result<(), ChainError> {
        let seal = Seal {
            events: run.seal.events,
            head: signed_digest(run, &self.heads, self.erasure.as_ref(), self.at),
            status: run.seal.status,
            key: self.key.clone(),
            signature: self.signature.clone(),
        };
        keys.check(run.org, run.id, &seal, self.at)
            .map_err(|error| ChainError {
                run: run.id,
                problem: ChainProblem::Tombstone(error),
            })
    }

    /// Whether the run had this head when it had so many events.
    pub fn had_head(&self, events: u64, head: Digest) -> bool {
        let Ok(count @ 1..) = usize::try_from(events) else {
            return false;
        };
        let kept = self.heads.as_bytes().chunks(KEPT_DIGITS).nth(count - 1);
        kept == Some(shorten(head).as_bytes())
    }
}

fn encode(erasure: &Erasure) -> Json {
    Json::encode(erasure).expect("an erasure has only string keys, so it encodes")
}

fn shorten(head: Digest) -> String {
    format!("{head:.KEPT_DIGITS$}")
}

/// What is signed in place of a head. A link of a chain hashes a digest first, and this hashes 32 bytes of fixed text
/// there, so no seal of a run can pass for a tombstone's, nor the reverse.
fn signed_digest(run: SealedRun<'_>, heads: &str, erasure: Option<&Json>, at: Timestamp) -> Digest {
    let session = run
        .session
        .map(|session| Digest::of(session.as_bytes()))
        .unwrap_or_default();
    let facts = format!("{} {} {session} {heads}", run.seal.head, at.millis());
    let of_pruning = Digest(*b"toolgate-tombstone-1 of the run:").then(facts.as_bytes());
    match erasure {
        Some(erasure) => Digest(*b"toolgate-erasure-1 of this run: ")
            .then(format!("{of_pruning} {erasure}").as_bytes()),
        None => of_pruning,
    }
}
