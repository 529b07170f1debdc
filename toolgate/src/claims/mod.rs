//! Checks what an agent claims against what its run recorded. Only the listed claims are checked, not the prose.

mod compare;
mod evaluate;
mod evidence;
mod payload;
#[cfg(feature = "provably")]
pub mod provably;

pub use evaluate::evaluate_handoff;
pub use evidence::{Evidence, EvidenceSource, Exported, NoEvidence, Stored};
pub use payload::{HandoffClaim, HandoffPayload};

pub use crate::record::{ClaimOutcome, ClaimResult, Evaluation, EvidenceKind, VerificationMode};
