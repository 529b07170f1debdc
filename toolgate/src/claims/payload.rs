//! Claims, as plain JSON that holds no credential.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::sdk::{IntegrationKey, WrittenClaim, WrittenPayload};
use crate::record::{CallId, EvidenceKind, Json, RunId, VerificationMode};

/// What one agent hands on: its answer, and the claims that the answer rests on.
///
/// It also reads from the JSON of Provably's SDK for Python. The key in such a payload is never written out again.
#[derive(Debug, Clone, PartialEq, Default, Serialize, Deserialize)]
#[serde(try_from = "WrittenPayload")]
#[non_exhaustive]
pub struct HandoffPayload {
    /// The run whose record is the evidence.
    pub run_id: Option<RunId>,
    /// What was asked.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub task: String,
    /// The answer. It is not checked.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub answer: String,
    /// The claims.
    pub claims: Vec<HandoffClaim>,
    /// Why its sender left claims out. With any, the outcome is not PASS.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub build_errors: Vec<String>,
    /// The organisation at Provably that has the claims' query records.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provably_org_id: Option<String>,
    #[serde(skip)]
    pub(crate) integration_key: Option<IntegrationKey>,
}

impl HandoffPayload {
    /// Claims about one run.
    pub fn new(run: RunId, claims: impl IntoIterator<Item = HandoffClaim>) -> Self {
        Self {
            run_id: Some(run),
            claims: claims.into_iter().collect(),
            ..Self::default()
        }
    }
}

/// One statement about what an endpoint answered or a tool returned.
///
/// An unknown key is an error, since a misspelt bound would otherwise go unchecked.
#[derive(Debug, Clone, PartialEq, Default, Serialize, Deserialize)]
#[serde(try_from = "WrittenClaim")]
#[non_exhaustive]
pub struct HandoffClaim {
    /// The tool, or the name of a client outside any tool.
    pub action_name: String,
    /// The call. Without it, any call of the action may bear the claim out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<CallId>,
    /// How it is compared. If unset, `field_extraction` when there is a path and `verbatim` when not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verification_mode: Option<VerificationMode>,
    /// An RFC 9535 path into the record.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub json_path: String,
    /// The value that is claimed, or for `field_extraction` a list of `{"path": .., "value": ..}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claimed_value: Option<Json>,
    /// The schema, for `schema_type`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expected_json_schema: Option<Value>,
    /// The least value, for `range_threshold`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub range_min: Option<Json>,
    /// The greatest value, for `range_threshold`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub range_max: Option<Json>,
    /// The HTTP status that the evidence has. Without it, only a 2xx is evidence.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// The recorded URL that the evidence has, with or without its query.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// What the evidence must be. Without it, what the endpoint answered goes before what the tool returned.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evidence: Option<EvidenceKind>,
    /// The query record at Provably that is the evidence, in place of a run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub query_id: Option<String>,
    /// The `call_ref` of the row in that record.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call_ref: Option<String>,
}

fn json(value: impl Into<Value>) -> Option<Json> {
    Some(Json::from(&value.into()))
}

impl HandoffClaim {
    fn new(action: impl Into<String>, mode: VerificationMode, path: impl Into<String>) -> Self {
        Self {
            action_name: action.into(),
            verification_mode: Some(mode),
            json_path: path.into(),
            ..Self::default()
        }
    }

    /// The whole record is this value.
    pub fn verbatim(action: impl Into<String>, value: impl Into<Value>) -> Self {
        Self {
            claimed_value: json(value),
            ..Self::new(action, VerificationMode::Verbatim, "")
        }
    }

    /// The value at `path` is this one.
    pub fn field(
        action: impl Into<String>,
        path: impl Into<String>,
        value: impl Into<Value>,
    ) -> Self {
        Self {
            claimed_value: json(value),
            ..Self::new(action, VerificationMode::FieldExtraction, path)
        }
    }

    /// The value at `path` satisfies this schema.
    pub fn schema(action: impl Into<String>, path: impl Into<String>, schema: Value) -> Self {
        Self {
            expected_json_schema: Some(schema),
            ..Self::new(action, VerificationMode::SchemaType, path)
        }
    }

    /// The number at `path` lies within these bounds, which are inclusive.
    pub fn range(
        action: impl Into<String>,
        path: impl Into<String>,
        min: Option<f64>,
        max: Option<f64>,
    ) -> Self {
        Self {
            range_min: min.and_then(json),
            range_max: max.and_then(json),
            ..Self::new(action, VerificationMode::RangeThreshold, path)
        }
    }

    /// Rests it on one call.
    #[must_use]
    pub fn call(self, call: CallId) -> Self {
        Self {
            call: Some(call),
            ..self
        }
    }

    /// Rests it on a response with this status.
    #[must_use]
    pub fn status(self, status: u16) -> Self {
        Self {
            status: Some(status),
            ..self
        }
    }

    /// Rests it on one kind of evidence.
    #[must_use]
    pub fn evidence(self, kind: EvidenceKind) -> Self {
        Self {
            evidence: Some(kind),
            ..self
        }
    }

    pub(super) fn mode(&self) -> VerificationMode {
        let implied = if matches!(self.json_path.trim(), "" | "$") {
            VerificationMode::Verbatim
        } else {
            VerificationMode::FieldExtraction
        };
        self.verification_mode.unwrap_or(implied)
    }
}
