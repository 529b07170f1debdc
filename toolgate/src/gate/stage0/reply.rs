//! Reads Stage0's answers and its errors.

use ::http::StatusCode;
use serde_json::{Map, Value};

use crate::record::{Decision, Fault, Issue, Verdict};

type Body = Map<String, Value>;

/// The client's own rules, which can only turn a verdict into DENY.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct LocalRules {
    pub(super) risk_threshold: Option<f64>,
    pub(super) deny_on_issues: bool,
}

/// What Stage0 answered.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct CheckReply {
    /// The decision, after the client's own rules.
    pub decision: Decision,
    /// The whole reply.
    pub raw: Body,
}

fn text<'a>(body: &'a Body, key: &str) -> Option<&'a str> {
    body.get(key)?
        .as_str()
        .filter(|text| !text.trim().is_empty())
}

fn list<'a>(body: &'a Body, key: &str) -> impl Iterator<Item = &'a Value> {
    body.get(key)
        .and_then(Value::as_array)
        .into_iter()
        .flatten()
}

impl CheckReply {
    pub(super) fn read(raw: Body, sent_id: String) -> Result<Self, Fault> {
        let request_id = text(&raw, "request_id").map_or(sent_id, str::to_owned);
        let Some(verdict) = text(&raw, "verdict").and_then(|verdict| verdict.parse().ok()) else {
            let problem =
                "Stage0's reply is not a JSON object with a verdict of ALLOW, DENY or DEFER";
            return Err(Fault::new(problem).with_request_id(request_id));
        };
        let issue = |issue: &Body| Issue {
            code: text(issue, "code").unwrap_or("UNKNOWN").to_owned(),
            severity: text(issue, "severity")
                .unwrap_or("UNKNOWN")
                .trim()
                .to_uppercase(),
            message: text(issue, "message").unwrap_or_default().to_owned(),
        };
        let issues: Vec<_> = list(&raw, "issues")
            .filter_map(Value::as_object)
            .map(issue)
            .collect();
        let listed = issues.iter().map(describe).collect::<Vec<_>>().join("; ");
        let reason = match text(&raw, "reason") {
            Some(reason) => reason,
            None if !listed.is_empty() => &listed,
            None => text(&raw, "decision_trace_summary").unwrap_or("No reason provided"),
        };
        let strings = |key| {
            list(&raw, key)
                .filter_map(Value::as_str)
                .map(str::to_owned)
                .collect::<Vec<_>>()
        };
        let mut questions = strings("defer_questions");
        if questions.is_empty() {
            questions = strings("clarifying_questions");
        }
        let mut decision = Decision::new(verdict, reason);
        decision.request_id = request_id;
        decision.policy_version = text(&raw, "policy_version")
            .or_else(|| text(&raw, "policy_pack_version"))
            .unwrap_or_default()
            .to_owned();
        decision.risk_score = raw
            .get("risk_score")
            .and_then(Value::as_f64)
            .filter(|score| *score >= 0.0);
        decision.questions = questions;
        decision.issues = issues;

        Ok(Self { decision, raw })
    }

    pub(super) fn apply(&mut self, rules: LocalRules) -> Result<(), Fault> {
        let decision = &mut self.decision;
        let unreadable = |what: &str| {
            Fault::new(format_args!("Stage0's reply has no readable {what}"))
                .with_request_id(&decision.request_id)
        };
        if let Some(threshold) = rules.risk_threshold {
            let score = decision
                .risk_score
                .ok_or_else(|| unreadable("risk_score to hold against the threshold"))?;
            if score >= threshold || threshold.is_nan() {
                let message = format!("risk score {score} reaches the threshold of {threshold}");
                let issue = Issue {
                    code: "RISK_THRESHOLD_EXCEEDED".into(),
                    severity: "HIGH".into(),
                    message,
                };
                decision.verdict = Verdict::Deny;
                decision.reason = describe(&issue);
                decision.issues.push(issue);
                return Ok(());
            }
        }
        if rules.deny_on_issues {
            if self
                .raw
                .get("issues")
                .is_some_and(|issues| !issues.is_array() && !issues.is_null())
            {
                return Err(unreadable("list of issues"));
            }
            if let Some(severe) = decision
                .issues
                .iter()
                .find(|issue| matches!(issue.severity.as_str(), "HIGH" | "CRITICAL"))
            {
                decision.verdict = Verdict::Deny;
                decision.reason = describe(severe);
            }
        }
        Ok(())
    }
}

fn describe(issue: &Issue) -> String {
    format!("{}: {}", issue.code, issue.message)
}

/// The fault for any status but 2xx. An error's keys stand either at the top of its body or under `detail`.
pub(super) fn failure(
    status: StatusCode,
    retry_after: Option<f64>,
    body: &Body,
    sent_id: String,
) -> Fault {
    let nested = body
        .get("detail")
        .and_then(Value::as_object)
        .unwrap_or(body);
    let cause = match status.as_u16() {
        300..=399 => "redirected the check, which is never followed",
        401 | 403 => "refused the key in STAGE0_API_KEY",
        402 => "needs a paid plan or more quota (PRO_PLAN_REQUIRED)",
        429 => "is rate-limiting this key",
        _ => "failed",
    };
    let mut message = format!("Stage0 {cause}: HTTP {}", status.as_u16());
    if let Some(detail) = text(nested, "detail") {
        message = format!(
            "{message}: {}",
            detail.chars().take(300).collect::<String>()
        );
    }
    let delay = [nested, body]
        .iter()
        .find_map(|body| body.get("retry_after_seconds")?.as_f64());
    if let Some(seconds) = delay.or(retry_after) {
        message = format!("{message}; retry after {seconds} seconds");
    }
    let request_id = text(nested, "request_id")
        .or_else(|| text(body, "request_id"))
        .map_or(sent_id, str::to_owned);
    Fault::new(message).with_request_id(request_id)
}
