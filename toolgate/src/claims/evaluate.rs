//! Holds each claim against the evidence that it may rest on.

use std::collections::HashSet;
use std::time::Instant;

use super::compare::{Decimal, InvalidClaim, Path, Records, same};
use super::evidence::Action;
use super::{Evidence, EvidenceSource, HandoffClaim, HandoffPayload, NoEvidence};
use crate::REDACTED;
use crate::record::ClaimOutcome::{self, Caught, Error, Pass};
use crate::record::{
    CallId, ClaimResult, Content, Ending, Evaluation, EvidenceKind, Intercept, Json,
    VerificationMode as Mode,
};

const MAX_CLAIMS: usize = 1000;

/// Checks a payload's claims against its run's sealed record. CAUGHT beats ERROR beats PASS.
///
/// ```
/// # use toolgate::prelude::*;
/// # use toolgate::testing::{self, ScriptedModel};
/// /// The temperature in London.
/// #[function_tool(side_effects = [])]
/// fn weather() -> Value { json!({"celsius": 12}) }
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// # let model = ScriptedModel::new().call("weather", json!({})).say("It is 12 °C.");
/// # let agent = Agent::builder("forecaster").model(model).tools(tools![weather]).build()?;
/// # let runner = testing::runner().build().await?;
/// let run = runner.run(&agent, "Is it warm?").await?.finished()?;
/// let payload = HandoffPayload::new(run.id(), [HandoffClaim::field("weather", "$.celsius", 21)]);
/// assert_eq!(evaluate_handoff(&payload, &runner).await.outcome, ClaimOutcome::Caught);
/// # Ok(()) }
/// ```
pub async fn evaluate_handoff(
    payload: &HandoffPayload,
    source: &impl EvidenceSource,
) -> Evaluation {
    let unusable = |problem: String| NoEvidence {
        outcome: Error,
        problem,
    };
    let started = Instant::now();
    let evidence = match (payload.run_id, payload.claims.len()) {
        (_, 0) => Err(unusable(
            "the payload has no claims, so nothing was checked".into(),
        )),
        (_, count) if count > MAX_CLAIMS => Err(unusable(format!(
            "the payload has {count} claims, and the limit is {MAX_CLAIMS}"
        ))),
        (None, _) => Err(unusable(
            "the payload has no run_id, so there is no record to check it against".into(),
        )),
        (Some(run), _) => source.evidence(run).await,
    };
    let proof_time_ms = millis_since(started);
    let records = Records::default();
    let mut per_claim = Vec::new();
    for claim in payload.claims.iter().take(MAX_CLAIMS) {
        let started = Instant::now();
        let finding = match (&evidence, Check::new(claim, &records)) {
            (Err(missing), _) => Finding::new(missing.outcome, &missing.problem),
            (_, Err(problem)) => Finding::new(Error, problem.to_string()),
            (Ok(evidence), Ok(check)) => check.against(evidence),
        };
        let mut result = ClaimResult::new(claim.action_name.clone(), finding.outcome, claim.mode());
        result.json_path = Some(claim.json_path.trim())
            .filter(|path| !path.is_empty())
            .unwrap_or("$")
            .to_owned();
        result.call = finding.call.or(claim.call);
        result.evidence = finding.kind;
        result.source_url = finding.url;
        result.claimed = claim.claimed_value.clone();
        result.recorded = finding.recorded;
        result.detail = Some(finding.detail).filter(|detail| !detail.is_empty());
        result.proof_time_ms = proof_time_ms;
        result.verify_time_ms = millis_since(started);
        per_claim.push(result);
    }
    let mut errors = Vec::new();
    let outcome = match evidence {
        Ok(evidence) => {
            source.confirm(&evidence, &mut per_claim).await;
            per_claim
                .iter()
                .map(|claim| claim.result)
                .max()
                .unwrap_or(Error)
        }
        // Each claim has this outcome too.
        Err(missing) => {
            errors.push(missing.problem);
            missing.outcome
        }
    };
    Evaluation::new(outcome, per_claim, errors)
}

fn millis_since(start: Instant) -> f64 {
    start.elapsed().as_micros() as f64 / 1000.0
}

/// What one piece of evidence says of a claim.
struct Finding {
    outcome: ClaimOutcome,
    detail: String,
    call: Option<CallId>,
    kind: Option<EvidenceKind>,
    url: Option<String>,
    recorded: Option<Json>,
    /// The evidence is sound, and says nothing either way: it has no value at the claim's path, or only a secret.
    is_inconclusive: bool,
}

impl Finding {
    fn new(outcome: ClaimOutcome, detail: impl Into<String>) -> Self {
        Self {
            outcome,
            detail: detail.into(),
            call: None,
            kind: None,
            url: None,
            recorded: None,
            is_inconclusive: false,
        }
    }

    /// One piece of evidence that bears a claim out is enough. Short of that, the latest that speaks to it is shown.
    fn best(findings: impl IntoIterator<Item = Self>) -> Option<Self> {
        findings.into_iter().max_by_key(|finding| {
            (
                finding.outcome == Pass,
                finding.recorded.is_some(),
                !finding.is_inconclusive,
            )
        })
    }
}

/// A well-formed claim, ready to be held against evidence.
struct Check<'a> {
    claim: &'a HandoffClaim,
    records: &'a Records,
    path: Path,
    schema: Option<jsonschema::Validator>,
    min: Option<Decimal>,
    max: Option<Decimal>,
}

impl<'a> Check<'a> {
    fn new(claim: &'a HandoffClaim, records: &'a Records) -> Result<Self, InvalidClaim> {
        let mode = claim.mode();
        let read_bound = |bound: &Json| Decimal::read(bound.get()).ok_or(InvalidClaim::Bound);
        let min = claim.range_min.as_ref().map(read_bound).transpose()?;
        let max = claim.range_max.as_ref().map(read_bound).transpose()?;
        // `{}` and `true` fit every value, so they count as no schema.
        let schema = claim
            .expected_json_schema
            .as_ref()
            .filter(|schema| schema.as_object().is_some_and(|schema| !schema.is_empty()));
        if claim.action_name.trim().is_empty() {
            return Err(InvalidClaim::Missing("action_name"));
        }
        let missing = match mode {
            Mode::Verbatim | Mode::FieldExtraction if claim.claimed_value.is_none() => {
                Some("claimed_value")
            }
            Mode::SchemaType if schema.is_none() => Some("expected_json_schema"),
            Mode::RangeThreshold if min.is_none() && max.is_none() => {
                Some("range_min or range_max")
            }
            _ => None,
        };
        if let Some(field) = missing {
            return Err(InvalidClaim::Missing(field));
        }
        let schema = schema.map(jsonschema::validator_for).transpose();
        let schema = schema.map_err(|error| InvalidClaim::Schema(error.to_string()))?;
        let path = Path::parse(if mode == Mode::Verbatim {
            ""
        } else {
            &claim.json_path
        })?;
        Ok(Self {
            claim,
            records,
            path,
            schema,
            min,
            max,
        })
    }

    fn against(&self, evidence: &Evidence) -> Finding {
        let name = &self.claim.action_name;
        let call = self.claim.call;
        let with_name = evidence.by_action.get(name.as_str()).into_iter().flatten();
        let actions: Vec<_> = with_name
            .filter(|action| call.is_none() || action.call == call)
            .collect();
        let findings = actions.iter().filter_map(|action| {
            let finding = self.against_action(action, evidence)?;
            Some(Finding {
                call: action.call,
                ..finding
            })
        });
        if let Some(best) = Finding::best(findings) {
            return best;
        }
        let which = call.map_or_else(String::new, |call| format!(" as {call}"));
        let none_returned =
            !actions.is_empty() && actions.iter().all(|action| action.output.is_none());
        let why = if none_returned {
            "; the call was not allowed, or it failed"
        } else {
            ""
        };
        Finding::new(
            Caught,
            format!("this run has no such evidence from `{name}`{which}{why}"),
        )
    }

    fn against_action(&self, action: &Action, evidence: &Evidence) -> Option<Finding> {
        let claim = self.claim;
        let from_output = || {
            let output = action.output.as_ref()?;
            Some(Finding {
                kind: Some(EvidenceKind::ToolOutput),
                ..self.against_record(output)
            })
        };
        if claim.evidence == Some(EvidenceKind::ToolOutput) {
            return from_output();
        }
        // Of the answers to one request, such as a poll or a retry, only the last still holds.
        let mut requests = HashSet::new();
        let mut findings = Vec::new();
        for seen in action.intercepts.iter().rev() {
            let is_latest = requests.insert((
                &seen.method,
                &seen.url,
                seen.request.as_ref().map(|body| body.digest),
            ));
            let is_cited = claim
                .url
                .as_ref()
                .is_none_or(|url| *url == seen.url || seen.url.split('?').next() == Some(url));
            if is_latest && is_cited {
                findings.push(Finding {
                    kind: Some(EvidenceKind::HttpIntercept),
                    url: Some(seen.url.clone()),
                    ..self.against_intercept(seen, evidence)
                });
            }
        }
        findings.reverse();

        // A tool's output stands in only where every endpoint answered soundly and none speaks to the claim.
        let needs_http = claim.evidence.is_some() || claim.status.is_some() || claim.url.is_some();
        let may_use_output = !needs_http && findings.iter().all(|finding| finding.is_inconclusive);
        let output = if may_use_output { from_output() } else { None };
        Finding::best(output.into_iter().chain(findings))
    }

    fn against_intercept(&self, seen: &Intercept, evidence: &Evidence) -> Finding {
        let is_trusted = |index: &crate::http::EndpointIndex| {
            seen.url
                .parse()
                .is_ok_and(|url| index.check(&seen.method, &url).is_allowed())
        };
        let is_wanted = |status| {
            self.claim
                .status
                .map_or((200..300).contains(&status), |wanted| wanted == status)
        };
        let record = match (
            &seen.ending,
            seen.status,
            seen.response.as_ref().map(|body| &body.content),
        ) {
            (Ending::Blocked(_), ..) => {
                return Finding::new(
                    Caught,
                    "the endpoint is not trusted, and the request was blocked",
                );
            }
            _ if !evidence.index.as_ref().is_none_or(is_trusted) => {
                return Finding::new(Caught, "the endpoint is no longer in the trusted index");
            }
            _ if !evidence.also_listed.as_ref().is_none_or(is_trusted) => {
                return Finding::new(
                    Caught,
                    "the endpoint is not active in the table trusted_endpoints",
                );
            }
            (_, Some(status), _) if !is_wanted(status) => {
                return Finding::new(
                    Caught,
                    format!(
                        "the response has status {status}, which is no evidence unless the claim asks for it"
                    ),
                );
            }
            (Ending::Failed(cause), ..) => return Finding::new(Error, cause),
            (Ending::Unread | Ending::Redirected, ..) => {
                return Finding::new(Error, "the response was not read to its end");
            }
            (.., Some(None)) => {
                return Finding::new(
                    Error,
                    "the response was too large to keep, so only its digest is on record",
                );
            }
            (.., Some(Some(Content::Json(json)))) => json.clone(),
            (.., Some(Some(Content::Text(text) | Content::Base64(text)))) => text.as_str().into(),
            (.., None) => "".into(),
        };
        let finding = self.against_record(&record);
        let is_redacted = |json: &Option<Json>| {
            json.as_ref()
                .is_some_and(|json| json.get().contains(REDACTED))
        };
        // The record no longer says what the endpoint did, so it can neither bear the claim out nor catch it.
        let is_claimed_redacted = is_redacted(&self.claim.claimed_value);
        if is_redacted(&finding.recorded) && (finding.outcome == Caught || is_claimed_redacted) {
            return Finding {
                is_inconclusive: true,
                ..Finding::new(Error, "the value was kept out of the record as a secret")
            };
        }
        finding
    }

    fn against_record(&self, record: &Json) -> Finding {
        let found = match self.records.find(&self.path, record) {
            Ok(found) if found.is_empty() => {
                return Finding {
                    is_inconclusive: true,
                    ..Finding::new(
                        Caught,
                        format!("the record has nothing at {}", self.path.text),
                    )
                };
            }
            Ok(found) => found,
            Err(error) => {
                return Finding::new(Error, format!("the record cannot be searched: {error}"));
            }
        };
        let found: Vec<_> = found.iter().map(Json::get).collect();
        let claimed = self.claim.claimed_value.as_ref().map(Json::get);
        let list = format!("[{}]", found.join(","));
        let as_list = found.len() > 1
            || (self.path.is_plural() && claimed.is_some_and(|claimed| same(claimed, &list)));
        let recorded = if as_list { &list } else { found[0] };
        let finding = self.compare(claimed, recorded, &found);
        // A tool that returns one value out of a response is cited at `$`, where the response has something else.
        let is_container = |json: &str| json.starts_with(['{', '[']);
        let is_inconclusive = self.claim.mode() == Mode::FieldExtraction
            && self.path.is_root()
            && is_container(recorded)
            && claimed.is_some_and(|claimed| !is_container(claimed));
        Finding {
            recorded: Json::parse(recorded).ok(),
            is_inconclusive,
            ..finding
        }
    }

    /// `recorded` is what the path found as one value, and `each` is its matches one by one.
    fn compare(&self, claimed: Option<&str>, recorded: &str, each: &[&str]) -> Finding {
        let is_range = self.min.is_some() || self.max.is_some();
        let agrees = |claimed| {
            same(claimed, recorded)
                || (is_range
                    && Decimal::read(claimed)
                        .is_some_and(|claimed| Decimal::read(recorded) == Some(claimed)))
        };
        if let Some(claimed) = claimed
            && !agrees(claimed)
        {
            let says_nothing = self.path.is_root()
                && ["null", "[]", "{}", "\"\""]
                    .iter()
                    .any(|empty| same(claimed, empty));
            if says_nothing {
                return Finding::new(Error, "the claim is empty");
            }
            return Finding::new(Caught, "the claimed value is not the recorded one");
        }
        if let Some(schema) = &self.schema {
            let value = match serde_json::from_str(recorded) {
                Ok(value) => value,
                Err(error) => return Finding::new(Error, error.to_string()),
            };
            if let Err(error) = schema.validate(&value) {
                return Finding::new(
                    Caught,
                    format!(
                        "the recorded value does not fit the schema: {}",
                        error.masked()
                    ),
                );
            }
        }
        let within = |number: Decimal| {
            self.min.as_ref().is_none_or(|min| *min <= number)
                && self.max.as_ref().is_none_or(|max| number <= *max)
        };
        if is_range
            && !each
                .iter()
                .all(|value| Decimal::read(value).is_some_and(within))
        {
            return Finding::new(
                Caught,
                "the recorded value is not a number within the bounds",
            );
        }
        Finding::new(Pass, "")
    }
}
