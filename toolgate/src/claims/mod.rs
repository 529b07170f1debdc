//! Checks what an agent claims against what its run recorded. Only the listed claims are checked, not the prose.

mod check;
mod compare;
mod evaluate;
mod evidence;
mod payload;
mod post;
#[cfg(feature = "provably")]
pub mod provably;
mod query_records;
mod sdk;

pub use evaluate::evaluate_handoff;
pub(crate) use evaluate::evaluate_unrecorded;
pub use evidence::{Evidence, EvidenceSource, Exported, NoEvidence, Recording, Stored};
pub use payload::{HandoffClaim, HandoffPayload};
pub use post::{PostHandoff, PostHandoffError, post_handoff};
pub use query_records::QueryRecords;

pub use crate::record::{ClaimOutcome, ClaimResult, Evaluation, EvidenceKind, VerificationMode};
