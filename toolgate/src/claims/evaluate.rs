//! Holds each claim against the evidence that it may rest on.

use std::collections::HashSet;
use std::time::Instant;

use super::compare::{Decimal, Path, Records, same};
use super::evidence::Action;
use super::{Evidence, EvidenceSource, HandoffClaim, HandoffPayload, NoEvidence};
use crate::REDACTED;
use crate::record::ClaimOutcome::{self, Caught, Error, Pass};
use crate::record::{
    CallId, ClaimResult, Content, Ending, Evaluation, EvidenceKind, Intercept, Json, VerificationMode as Mode,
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
pub async fn evaluate_handoff(payload: &HandoffPayload, source: &impl EvidenceSource) -> Evaluation {
    let unusable = |problem: String| NoEvidence { outcome: Error, problem };
    let started = Instant::now();
    let evidence = match (payload.run_id, payload.claims.len()) {
        (_, 0) => Err(unusable("the payload has no claims, so nothing was checked".into())),
        (_, count) if count > MAX_CLAIMS => {
            Err(unusable(format!("the payload has {count} claims, and the limit is {MAX_CLAIMS}")))
        }
        (None, _) => Err(unusable("the payload has no run_id, so there is no record to check it against".into())),
        (Some(run), _) => source.evidence(run).await,
    };
    let proof_time_ms = millis_since(started);
    let records = Records::default();
    let per_claim = payload.claims.iter().take(MAX_CLAIMS).map(|claim| {
        let started = Instant::now();
        let finding = match (&evidence, Test::new(claim, &records)) {
            (Err(missing), _) => Finding::new(missing.outcome, &missing.problem),
            (_, Err(problem)) => Finding::new(Error, problem),
            (Ok(evidence), Ok(test)) => test.against(evidence),
        };
        ClaimResult {
            action_name: claim.action_name.clone(),
            result: finding.outcome,
            verification_mode: claim.mode(),
            json_path: Some(claim.json_path.trim()).filter(|path| !path.is_empty()).unwrap_or("$").to_owned(),
            call: finding.call.or(claim.call),
            evidence: finding.kind,
            source_url: finding.url,
            claimed: claim.claimed_value.clone(),
            recorded: finding.recorded,
            detail: Some(finding.detail).filter(|detail| !detail.is_empty()),
            proof_time_ms,
            verify_time_ms: millis_since(started),
        }
    });
    let mut per_claim: Vec<_> = per_claim.collect();
    if let Ok(evidence) = &evidence {
        source.confirm(evidence, &mut per_claim).await;
    }
    let missing = evidence.err();
    let outcome = per_claim.iter().map(|claim| claim.result).chain(missing.iter().map(|missing| missing.outcome)).max();
    Evaluation {
        outcome: outcome.unwrap_or(Error),
        per_claim,
        errors: missing.into_iter().map(|missing| missing.problem).collect(),
    }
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
    /// The evidence is sound, and has nothing at the claim's path.
    silent: bool,
}

impl Finding {
    fn new(outcome: ClaimOutcome, detail: impl Into<String>) -> Self {
        Self { outcome, detail: detail.into(), call: None, kind: None, url: None, recorded: None, silent: false }
    }

    /// One piece of evidence that bears a claim out is enough. Short of that, the latest that speaks to it is shown.
    fn best(findings: impl IntoIterator<Item = Self>) -> Option<Self> {
        findings
            .into_iter()
            .max_by_key(|finding| (finding.outcome == Pass, finding.recorded.is_some(), !finding.silent))
    }
}

/// A claim that says something.
struct Test<'a> {
    claim: &'a HandoffClaim,
    records: &'a Records,
    path: Path,
    schema: Option<jsonschema::Validator>,
    bounds: [Option<Decimal>; 2],
}

impl<'a> Test<'a> {
    fn new(claim: &'a HandoffClaim, records: &'a Records) -> Result<Self, String> {
        let mode = claim.mode();
        let bound = |bound: &Option<Json>| {
            bound.as_ref().map(|bound| Decimal::read(bound.get()).ok_or("a bound is not a number")).transpose()
        };
        let bounds = [bound(&claim.range_min)?, bound(&claim.range_max)?];
        let schema = claim
            .expected_json_schema
            .as_ref()
            .filter(|schema| schema.as_object().is_some_and(|schema| !schema.is_empty()));
        let missing = match mode {
            _ if claim.action_name.trim().is_empty() => "action_name",
            Mode::Verbatim | Mode::FieldExtraction if claim.claimed_value.is_none() => "claimed_value",
            Mode::SchemaType if schema.is_none() => "expected_json_schema",
            Mode::RangeThreshold if bounds == [None, None] => "range_min or range_max",
            _ => "",
        };
        if !missing.is_empty() {
            return Err(format!("the claim is empty: it has no {missing}"));
        }
        let schema = schema
            .map(jsonschema::validator_for)
            .transpose()
            .map_err(|error| format!("expected_json_schema is not valid: {error}"))?;
        Ok(Self {
            claim,
            records,
            path: Path::parse(if mode == Mode::Verbatim { "" } else { &claim.json_path })?,
            schema,
            bounds,
        })
    }

    fn against(&self, evidence: &Evidence) -> Finding {
        let (name, call) = (&self.claim.action_name, self.claim.call);
        let actions = evidence
            .by_action
            .get(name.as_str())
            .into_iter()
            .flatten()
            .filter(|action| call.is_none() || action.call == call);
        let findings = (actions.clone())
            .filter_map(|action| Some(Finding { call: action.call, ..self.against_action(action, evidence)? }));
        Finding::best(findings).unwrap_or_else(|| {
            let which = call.map_or_else(String::new, |call| format!(" as {call}"));
            let is_empty = actions.clone().next().is_some() && actions.clone().all(|action| action.output.is_none());
            let why = if is_empty { "; the call was not allowed, or it failed" } else { "" };
            Finding::new(Caught, format!("this run has no such evidence from `{name}`{which}{why}"))
        })
    }

    fn against_action(&self, action: &Action, evidence: &Evidence) -> Option<Finding> {
        let claim = self.claim;
        let from_output = || {
            let output = action.output.as_ref()?;
            Some(Finding { kind: Some(EvidenceKind::ToolOutput), ..self.against_record(output) })
        };
        if claim.evidence == Some(EvidenceKind::ToolOutput) {
            return from_output();
        }
        // Of the answers to one request, such as a poll or a retry, only the last still holds.
        let mut asked = HashSet::new();
        let latest = action
            .intercepts
            .iter()
            .rev()
            .filter(|seen| asked.insert((&seen.method, &seen.url, seen.request.as_ref().map(|body| body.digest))));
        let wanted = latest.filter(|seen| {
            claim.url.as_ref().is_none_or(|url| *url == seen.url || seen.url.split('?').next() == Some(url))
        });
        let mut findings: Vec<_> = wanted
            .map(|seen| Finding {
                kind: Some(EvidenceKind::HttpIntercept),
                url: Some(seen.url.clone()),
                ..self.against_intercept(seen, evidence)
            })
            .collect();
        findings.reverse();

        // A tool's output stands in only where every endpoint answered soundly and none speaks to the claim.
        let needs_http = claim.evidence.is_some() || claim.status.is_some() || claim.url.is_some();
        let output = (!needs_http && findings.iter().all(|finding| finding.silent)).then(from_output).flatten();
        Finding::best(output.into_iter().chain(findings))
    }

    fn against_intercept(&self, seen: &Intercept, evidence: &Evidence) -> Finding {
        let is_trusted = |index: &crate::http::EndpointIndex| {
            seen.url.parse().is_ok_and(|url| index.check(&seen.method, &url).is_allowed())
        };
        let is_wanted = |status| self.claim.status.map_or((200..300).contains(&status), |wanted| wanted == status);
        let record = match (&seen.ending, seen.status, seen.response.as_ref().map(|body| &body.content)) {
            (Ending::Blocked(_), ..) => {
                return Finding::new(Caught, "the endpoint is not trusted, and the request was blocked");
            }
            _ if !evidence.index.as_ref().is_none_or(is_trusted) => {
                return Finding::new(Caught, "the endpoint is no longer in the trusted index");
            }
            _ if !evidence.also_listed.as_ref().is_none_or(is_trusted) => {
                return Finding::new(Caught, "the endpoint is not active in the table trusted_endpoints");
            }
            (_, Some(status), _) if !is_wanted(status) => {
                return Finding::new(
                    Caught,
                    format!("the response has status {status}, which is no evidence unless the claim asks for it"),
                );
            }
            (Ending::Failed(cause), ..) => return Finding::new(Error, cause),
            (Ending::Unread | Ending::Redirected, ..) => {
                return Finding::new(Error, "the response was not read to its end");
            }
            (.., Some(None)) => {
                return Finding::new(Error, "the response was too large to keep, so only its digest is on record");
            }
            (.., Some(Some(Content::Json(json)))) => json.clone(),
            (.., Some(Some(Content::Text(text) | Content::Base64(text)))) => text.as_str().into(),
            (.., None) => "".into(),
        };
        let finding = self.against_record(&record);
        let is_redacted = |json: &Option<Json>| json.as_ref().is_some_and(|json| json.get().contains(REDACTED));
        // The record no longer says what the endpoint did, so it can neither bear the claim out nor catch it.
        let is_claimed_redacted = is_redacted(&self.claim.claimed_value);
        if is_redacted(&finding.recorded) && (finding.outcome == Caught || is_claimed_redacted) {
            return Finding { silent: true, ..Finding::new(Error, "the value was kept out of the record as a secret") };
        }
        finding
    }

    fn against_record(&self, record: &Json) -> Finding {
        let found = match self.records.find(&self.path, record) {
            Ok(found) if found.is_empty() => {
                return Finding {
                    silent: true,
                    ..Finding::new(Caught, format!("the record has nothing at {}", self.path.text))
                };
            }
            Ok(found) => found,
            Err(error) => return Finding::new(Error, format!("the record cannot be searched: {error}")),
        };
        let found: Vec<_> = found.iter().map(Json::get).collect();
        let claimed = self.claim.claimed_value.as_ref().map(Json::get);
        let list = format!("[{}]", found.join(","));
        let as_list = found.len() > 1 || self.path.is_plural() && claimed.is_some_and(|claimed| same(claimed, &list));
        let recorded = if as_list { &list } else { found[0] };
        let (outcome, detail) = self.judge(claimed, recorded, &found).err().unwrap_or((Pass, String::new()));
        // A tool that returns one value out of a response is cited at `$`, where the response has something else.
        let is_container = |json: &str| json.starts_with(['{', '[']);
        let silent = self.claim.mode() == Mode::FieldExtraction
            && self.path.is_root()
            && is_container(recorded)
            && claimed.is_some_and(|claimed| !is_container(claimed));
        Finding { recorded: Json::parse(recorded).ok(), silent, ..Finding::new(outcome, detail) }
    }

    fn judge(&self, claimed: Option<&str>, recorded: &str, each: &[&str]) -> Result<(), (ClaimOutcome, String)> {
        let is_range = self.bounds != [None, None];
        let agrees = |claimed| {
            same(claimed, recorded)
                || is_range && Decimal::read(claimed).is_some_and(|claimed| Decimal::read(recorded) == Some(claimed))
        };
        if let Some(claimed) = claimed.filter(|claimed| !agrees(claimed)) {
            let says_nothing =
                self.path.is_root() && ["null", "[]", "{}", "\"\""].iter().any(|empty| same(claimed, empty));
            return Err(if says_nothing {
                (Error, "the claim is empty".into())
            } else {
                (Caught, "the claimed value is not the recorded one".into())
            });
        }
        if let Some(schema) = &self.schema {
            let value = serde_json::from_str(recorded).map_err(|error| (Error, error.to_string()))?;
            schema
                .validate(&value)
                .map_err(|error| (Caught, format!("the recorded value does not fit the schema: {}", error.masked())))?;
        }
        let [min, max] = &self.bounds;
        let within = |number: Decimal| {
            min.as_ref().is_none_or(|min| *min <= number) && max.as_ref().is_none_or(|max| number <= *max)
        };
        if is_range && !each.iter().all(|value| Decimal::read(value).is_some_and(within)) {
            return Err((Caught, "the recorded value is not a number within the bounds".into()));
        }
        Ok(())
    }
}
