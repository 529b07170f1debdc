//! Holds one claim against the evidence that it may rest on.

use std::collections::HashSet;

use super::compare::{Decimal, InvalidClaim, Path, Records, same};
use super::evidence::Action;
use super::query_records::QueryRecord;
use super::{Evidence, HandoffClaim, sdk};
use crate::REDACTED;
use crate::record::ClaimOutcome::{self, Caught, Error, Pass};
use crate::record::{
    CallId, Content, Ending, EvidenceKind, Intercept, Json, VerificationMode as Mode,
};

/// What one piece of evidence says of a claim.
pub(super) struct Finding {
    pub(super) outcome: ClaimOutcome,
    pub(super) detail: String,
    pub(super) call: Option<CallId>,
    pub(super) kind: Option<EvidenceKind>,
    pub(super) url: Option<String>,
    pub(super) recorded: Option<Json>,
    /// The evidence is sound, and says nothing either way: it has no value at the claim's path, or only a secret.
    is_inconclusive: bool,
}

impl Finding {
    pub(super) fn new(outcome: ClaimOutcome, detail: impl Into<String>) -> Self {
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
pub(super) struct Check<'a> {
    claim: &'a HandoffClaim,
    records: &'a Records,
    path: Path,
    claimed: Option<Json>,
    /// This is one of a claim's listed values, which may be written as text.
    is_listed: bool,
    /// A check for each value, if the claim lists paths and values.
    listed: Vec<Check<'a>>,
    schema: Option<jsonschema::Validator>,
    min: Option<Decimal>,
    max: Option<Decimal>,
}

impl<'a> Check<'a> {
    pub(super) fn new(claim: &'a HandoffClaim, records: &'a Records) -> Result<Self, InvalidClaim> {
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
        let path = match (mode, &claim.query_id) {
            (Mode::Verbatim, _) => Path::parse("")?,
            (_, None) => Path::parse(&claim.json_path)?,
            (_, Some(_)) => Path::parse_dotted(&claim.json_path)?,
        };
        let mut listed = Vec::new();
        for item in sdk::listed_values(claim) {
            listed.push(Self {
                claim,
                records,
                path: Path::parse_dotted(&item.path)?,
                claimed: Some(item.value),
                is_listed: true,
                listed: Vec::new(),
                schema: schema.clone(),
                min: min.clone(),
                max: max.clone(),
            });
        }
        Ok(Self {
            claim,
            records,
            path,
            claimed: claim.claimed_value.clone(),
            is_listed: false,
            listed,
            schema,
            min,
            max,
        })
    }

    /// What `find` says of the claim, or the worst that it says of the values that the claim lists.
    fn whole_or_listed(&self, find: impl Fn(&Self) -> Option<Finding>) -> Option<Finding> {
        // A record may itself be a list of paths and values.
        let whole = find(self)?;
        if self.listed.is_empty() || whole.outcome == Pass {
            return Some(whole);
        }
        let mut worst: Option<Finding> = None;
        let mut recorded = Vec::new();
        for check in &self.listed {
            let mut finding = find(check)?;
            let path = Json::from(check.path.text.as_str());
            let value = finding.recorded.take().unwrap_or_default();
            recorded.push(format!(r#"{{"path":{path},"value":{value}}}"#));
            if finding.outcome != Pass {
                finding.detail = format!("{}: {}", check.path.text, finding.detail);
            }
            if worst
                .as_ref()
                .is_none_or(|worst| finding.outcome > worst.outcome)
            {
                worst = Some(finding);
            }
        }
        Some(Finding {
            recorded: Json::parse(&format!("[{}]", recorded.join(","))).ok(),
            ..worst?
        })
    }

    pub(super) fn against_query_record(&self, record: &QueryRecord) -> Finding {
        let claim = self.claim;
        if claim.call.is_some()
            || claim.status.is_some()
            || claim.url.is_some()
            || claim.evidence.is_some()
        {
            let problem =
                "a claim with a query_id cannot have `call`, `status`, `url` or `evidence`";
            return Finding::new(Error, problem);
        }
        let is_of_other_action = record
            .action_name
            .as_ref()
            .is_some_and(|name| *name != claim.action_name);
        let is_of_other_call = match (&record.call_ref, &claim.call_ref) {
            (Some(proven), Some(cited)) => !proven.eq_ignore_ascii_case(cited),
            _ => false,
        };
        if is_of_other_action || is_of_other_call {
            return Finding::new(Caught, "the query record is of another action or call");
        }
        let finding = self.whole_or_listed(|check| Some(check.against_record(&record.response)));
        Finding {
            kind: Some(EvidenceKind::HttpIntercept),
            url: record.source_url.clone(),
            ..finding.unwrap_or_else(|| Finding::new(Error, "the claim is empty"))
        }
    }

    pub(super) fn against(&self, evidence: &Evidence) -> Finding {
        let name = &self.claim.action_name;
        let call = self.claim.call;
        let with_name = evidence.by_action.get(name.as_str()).into_iter().flatten();
        let actions: Vec<_> = with_name
            .filter(|action| call.is_none() || action.call == call)
            .collect();
        let findings = actions.iter().filter_map(|action| {
            let finding = self.whole_or_listed(|check| check.against_action(action, evidence))?;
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
        let is_claimed_redacted = is_redacted(&self.claimed);
        if is_redacted(&finding.recorded) && (finding.outcome == Caught || is_claimed_redacted) {
            return Finding {
                is_inconclusive: true,
                ..Finding::new(Error, "the value was kept out of the record as a secret")
            };
        }
        finding
    }

    fn against_record(&self, record: &Json) -> Finding {
        let mut found = match self.records.find(&self.path, record) {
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
        let claimed = self.claimed.as_ref().map(Json::get);
        let takes_mean = self.claim.query_id.is_some() && self.claim.mode() == Mode::RangeThreshold;
        if takes_mean
            && let [list] = &mut found[..]
            && let Some(mean) = sdk::mean(list.get(), claimed)
        {
            *list = mean;
        }
        let found: Vec<_> = found.iter().map(Json::get).collect();
        let list = format!("[{}]", found.join(","));
        let as_list = found.len() > 1
            || (self.path.is_plural() && claimed.is_some_and(|claimed| same(claimed, &list)));
        let recorded = if as_list { &list } else { found[0] };
        let finding = self.compare(claimed, recorded, &found);
        // A tool that returns one value out of a response is cited at `$`, where the response has something else.
        let is_container = |json: &str| json.starts_with(['{', '[']);
        let is_inconclusive = (self.is_listed || self.claim.mode() == Mode::FieldExtraction)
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
                || (self.is_listed && sdk::same_as_text(claimed, recorded))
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
