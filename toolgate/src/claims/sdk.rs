//! Reads payloads as they are written, by toolgate or by any version of Provably's SDK for Python.

use secrecy::{ExposeSecret as _, SecretString};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::compare::same;
use super::{HandoffClaim, HandoffPayload};
use crate::record::{CallId, EvidenceKind, Json, VerificationMode};

const NIL_UUID: &str = "00000000-0000-0000-0000-000000000000";
const MAX_ID: usize = 128;
/// How far a claim may be from the mean of a list.
const MEAN_TOLERANCE: f64 = 1e-9;

/// The key with which a payload's sender lets its query records be read.
#[derive(Debug, Clone)]
pub(crate) struct IntegrationKey(pub(super) SecretString);

impl PartialEq for IntegrationKey {
    fn eq(&self, other: &Self) -> bool {
        self.0.expose_secret() == other.0.expose_secret()
    }
}

/// Its other keys are passed over. In particular, no address in a payload is ever asked anything.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "a payload")]
pub(super) struct WrittenPayload {
    run_id: Option<String>,
    task: String,
    #[serde(alias = "reasoning")]
    answer: String,
    claims: Vec<HandoffClaim>,
    build_errors: Vec<String>,
    provably_org_id: Option<String>,
    integration_api_key: Option<String>,
}

impl TryFrom<WrittenPayload> for HandoffPayload {
    type Error = String;

    fn try_from(written: WrittenPayload) -> Result<Self, String> {
        let cites_records = written.claims.iter().any(|claim| claim.query_id.is_some());
        let run_id = match written.run_id.map(|id| id.parse()) {
            Some(Ok(id)) => Some(id),
            // The SDK's `run_id` is any label that its user likes.
            Some(Err(error)) if !cites_records => return Err(format!("run_id: {error}")),
            Some(Err(_)) | None => None,
        };
        let key = if_set(written.integration_api_key);
        Ok(Self {
            run_id,
            task: written.task,
            answer: written.answer,
            claims: written.claims,
            build_errors: written.build_errors,
            provably_org_id: if_set(written.provably_org_id),
            integration_key: key.map(|key| IntegrationKey(key.into())),
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a claim")]
pub(super) struct WrittenClaim {
    action_name: String,
    call: Option<CallId>,
    call_ref: Option<String>,
    verification_mode: Option<VerificationMode>,
    json_path: String,
    #[serde(deserialize_with = "even_null")]
    claimed_value: Option<Json>,
    expected_json_schema: Option<Value>,
    range_min: Option<Json>,
    range_max: Option<Json>,
    status: Option<u16>,
    url: Option<String>,
    evidence: Option<EvidenceKind>,
    #[serde(alias = "query_record_id")]
    query_id: Option<String>,
    // These are the sender's own account of the exchange, and no evidence.
    #[serde(rename = "request_payload")]
    _request_payload: IgnoredAny,
    #[serde(rename = "response_payload")]
    _response_payload: IgnoredAny,
    #[serde(rename = "trace_intercept_id")]
    _trace_intercept_id: IgnoredAny,
}

impl TryFrom<WrittenClaim> for HandoffClaim {
    type Error = String;

    fn try_from(written: WrittenClaim) -> Result<Self, String> {
        let query_id = if_set(written.query_id);
        if let Some(id) = &query_id
            && !is_query_id(id)
        {
            return Err(format!(
                "a query_id has at most {MAX_ID} letters, digits, `-` and `_`"
            ));
        }
        let mut call = written.call;
        let mut call_ref = if_set(written.call_ref);
        if let Some(text) = &call_ref
            && text.parse::<uuid::Uuid>().is_err()
        {
            let id = text.parse().map_err(|error| format!("call_ref: {error}"))?;
            if call.is_some_and(|call| call != id) {
                return Err("call and call_ref name different calls".into());
            }
            call = Some(id);
            call_ref = None;
        }
        // The SDK writes every key, so where no value is needed its `null` means that none was given.
        let needs_no_value = matches!(
            written.verification_mode,
            Some(VerificationMode::SchemaType | VerificationMode::RangeThreshold)
        );
        let is_unset = |value: &Json| query_id.is_some() && needs_no_value && value.get() == "null";
        Ok(Self {
            action_name: written.action_name,
            call,
            verification_mode: written.verification_mode,
            json_path: written.json_path,
            claimed_value: written.claimed_value.filter(|value| !is_unset(value)),
            expected_json_schema: written.expected_json_schema,
            range_min: written.range_min,
            range_max: written.range_max,
            status: written.status,
            url: written.url,
            evidence: written.evidence,
            query_id,
            call_ref,
        })
    }
}

fn even_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Json>, D::Error> {
    Json::deserialize(deserializer).map(Some)
}

/// The SDK writes an empty string, or the nil UUID, for what is not set.
fn if_set(text: Option<String>) -> Option<String> {
    let text = text?.trim().to_owned();
    (!text.is_empty() && text != NIL_UUID).then_some(text)
}

/// Whether it is safe as a segment of a URL's path.
pub(super) fn is_query_id(id: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    (1..=MAX_ID).contains(&id.len()) && id.bytes().all(is_plain)
}

/// One item of a `claimed_value` that lists paths and their values.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PathValue {
    pub(super) path: String,
    pub(super) value: Json,
    #[serde(default, rename = "sourcerykit_ref")]
    _row: IgnoredAny,
}

/// The paths and values that a claim lists. It is empty for a claim of any other form.
pub(super) fn listed_values(claim: &HandoffClaim) -> Vec<PathValue> {
    let may_list = matches!(
        claim.verification_mode,
        None | Some(VerificationMode::FieldExtraction)
    );
    let claimed = claim.claimed_value.as_ref().filter(|_| may_list);
    let Some(Ok(items)) = claimed.map(Json::decode::<Vec<Json>>) else {
        return Vec::new();
    };
    // serde would also take a list for a struct's fields.
    if !items.iter().all(|item| item.get().starts_with('{')) {
        return Vec::new();
    }
    let listed: Result<_, _> = items.iter().map(Json::decode).collect();
    listed.unwrap_or_default()
}

/// Whether a listed value is the recorded one. The SDK has every such value written as a string, in Python's spelling.
pub(super) fn same_as_text(claimed: &str, recorded: &str) -> bool {
    let Ok(text) = serde_json::from_str::<String>(claimed) else {
        return same(claimed, recorded);
    };
    if let Ok(recorded) = serde_json::from_str::<String>(recorded) {
        return text.trim() == recorded.trim();
    }
    let spelt = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    Json::parse(spelt).is_ok_and(|claimed| same(claimed.get(), recorded))
}

fn number(value: &Value) -> Option<f64> {
    let written = || value.as_str()?.trim().parse().ok();
    value.as_f64().or_else(written)
}

/// The mean of a list of numbers, which is what the SDK holds against a range. A claim that is near enough is the mean.
pub(super) fn mean(list: &str, claimed: Option<&str>) -> Option<Json> {
    let items: Vec<Value> = serde_json::from_str(list).ok()?;
    let sum: f64 = items.iter().map(number).sum::<Option<_>>()?;
    let mut mean = sum / items.len() as f64;
    let claimed = claimed.and_then(|claimed| number(&serde_json::from_str(claimed).ok()?));
    if let Some(claimed) = claimed
        && (claimed - mean).abs() <= MEAN_TOLERANCE
    {
        mean = claimed;
    }
    let mean = serde_json::Number::from_f64(mean)?;
    Some(Json::from(&Value::Number(mean)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_number_as_text_matches_that_number_alone(claimed: i64, other: i64) {
            let text = format!("\"{claimed}\"");
            prop_assert!(same_as_text(&text, &claimed.to_string()));
            prop_assert_eq!(same_as_text(&text, &other.to_string()), claimed == other);
        }

        #[test]
        fn any_text_is_compared_without_a_panic(text in "\\PC{0,12}") {
            let claimed = Value::from(text.as_str()).to_string();
            prop_assert!(same_as_text(&claimed, &claimed));
            let recorded = r#"{"a": [1]}"#;
            prop_assert!(!same_as_text(&claimed, recorded));
        }
    }
}
