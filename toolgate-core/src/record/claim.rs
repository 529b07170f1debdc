//! The result of checking claims against the record.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{CallId, Json, RunId};

/// What checking found. Outcomes are ordered so that the greatest wins: CAUGHT beats ERROR beats PASS.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum ClaimOutcome {
    /// The record bears the claim out.
    Pass,
    /// The claim could not be checked.
    Error,
    /// The record contradicts the claim, or is no evidence for it.
    Caught,
}

impl fmt::Display for ClaimOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pass => "PASS",
            Self::Error => "ERROR",
            Self::Caught => "CAUGHT",
        })
    }
}

/// How a claim is compared with its evidence.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VerificationMode {
    /// The claimed value equals the whole record.
    #[default]
    Verbatim,
    /// The claimed value equals the value at the path.
    FieldExtraction,
    /// The value at the path satisfies a schema, and equals the claimed value if there is one.
    SchemaType,
    /// The number at the path lies within bounds, and equals the claimed value if there is one.
    RangeThreshold,
}

/// What a claim rests on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EvidenceKind {
    /// What an endpoint answered.
    HttpIntercept,
    /// What a tool returned.
    ToolOutput,
}

/// The result of checking a payload's claims.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[must_use]
#[non_exhaustive]
pub struct Evaluation {
    /// The worst of the results.
    pub outcome: ClaimOutcome,
    /// One result for each claim, in order.
    pub per_claim: Vec<ClaimResult>,
    /// Problems with the payload or the record as a whole.
    pub errors: Vec<String>,
    /// The run that the claims are about, where this is recorded outside that run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run_id: Option<RunId>,
}

/// The result of checking one claim.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClaimResult {
    /// The action that the claim is about.
    pub action_name: String,
    /// What was found.
    pub result: ClaimOutcome,
    /// How it was compared.
    pub verification_mode: VerificationMode,
    /// Where in the record it was compared.
    pub json_path: String,
    /// The call that gave the evidence.
    pub call: Option<CallId>,
    /// What the evidence was.
    pub evidence: Option<EvidenceKind>,
    /// Where an intercept came from.
    pub source_url: Option<String>,
    /// The query record at Provably that was the evidence, in place of a run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub query_id: Option<String>,
    /// The claimed value.
    pub claimed: Option<Json>,
    /// The recorded value.
    pub recorded: Option<Json>,
    /// Why it did not pass.
    pub detail: Option<String>,
    /// The time taken to get authentic evidence.
    pub proof_time_ms: f64,
    /// The time taken to check the claim against it.
    pub verify_time_ms: f64,
}

impl Evaluation {
    /// An evaluation from its parts.
    pub fn new(outcome: ClaimOutcome, per_claim: Vec<ClaimResult>, errors: Vec<String>) -> Self {
        Self {
            outcome,
            per_claim,
            errors,
            run_id: None,
        }
    }
}

impl ClaimResult {
    /// A result for a whole record, with no evidence yet.
    pub fn new(
        action_name: String,
        result: ClaimOutcome,
        verification_mode: VerificationMode,
    ) -> Self {
        Self {
            action_name,
            result,
            verification_mode,
            json_path: "$".into(),
            call: None,
            evidence: None,
            source_url: None,
            query_id: None,
            claimed: None,
            recorded: None,
            detail: None,
            proof_time_ms: 0.0,
            verify_time_ms: 0.0,
        }
    }
}
