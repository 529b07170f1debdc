//! `POST /check`: Stage0's contract, answered from the local policy.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use futures_util::future::try_join_all;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use toolgate::gate::stage0::CheckRequest;
use toolgate::guard::{Checked, Constraint, OutsideCall};
use toolgate::record::{Issue, Timestamp};
use toolgate::{Actor, Verdict};

use super::App;
use super::access::Visitor;
use super::problem::{Problem, read_json};

/// The name under which a request that names no tool is judged.
const NO_TOOL: &str = "unnamed";
const MAX_NAME: usize = 256;

#[derive(Serialize)]
pub(super) struct Reply {
    verdict: Verdict,
    decision: &'static str,
    reason: String,
    issues: Vec<Issue>,
    risk_score: u8,
    high_risk: bool,
    request_id: String,
    policy_version: Arc<str>,
    policy_pack_version: Arc<str>,
    timestamp: i64,
    cached: bool,
    /// The request's constraints that were enforced. Any other is free text.
    constraints_applied: Vec<String>,
}

/// Whether a request says anything of side effects. [`CheckRequest`] reads a missing key as an empty list.
#[derive(Deserialize)]
struct Declared {
    side_effects: Option<IgnoredAny>,
}

pub(super) async fn judge(
    State(app): State<App>,
    visitor: Visitor,
    body: Result<Bytes, BytesRejection>,
) -> Result<Json<Reply>, Problem> {
    let body = body?;
    let request: CheckRequest = read_json(&body)?;
    let declared: Declared = read_json(&body)?;
    let applied = request
        .constraints
        .iter()
        .filter(|text| Constraint::parse(text).is_some())
        .cloned()
        .collect();
    let mut calls = calls(request, &declared, &visitor.name)?;
    for call in &mut calls {
        call.tenant = visitor.tenant.clone();
    }
    let checked = try_join_all(calls.iter().map(|call| app.guard.check(call))).await?;
    let strictest = checked
        .iter()
        .rev()
        .max_by_key(|checked| checked.judged.ruling.verdict);
    let strictest = strictest.ok_or_else(|| Problem::invalid("the request names no tool"))?;
    let reply = Reply::of(strictest, applied, &app).await;
    app.counters.checked(reply.verdict);
    Ok(Json(reply))
}

/// One call for each tool that the request names. What it says of approval or history is not read.
fn calls(
    mut request: CheckRequest,
    declared: &Declared,
    token: &str,
) -> Result<Vec<OutsideCall>, Problem> {
    request.validate().map_err(Problem::invalid)?;
    let context = &mut request.context;
    let mut call = OutsideCall::new(format!("check:{token}"), "");
    if let Some(agent) = name(context, &["agent_name"])? {
        call.agent = agent.into();
    }
    let id = name(context, &["actor_id"])?;
    let role = name(context, &["actor_role", "user_role", "requester_role"])?;
    if id.is_some() || role.is_some() {
        let mut actor = Actor::new(id.unwrap_or_default());
        actor.role = role;
        call.actor = Some(Arc::new(actor));
    }
    for key in ["environment", "target_environment"] {
        call.environments.extend(name(context, &[key])?);
    }
    call.constraints = request
        .constraints
        .iter()
        .filter_map(|text| Constraint::parse(text))
        .collect();
    if request.tools.is_empty() {
        request
            .tools
            .extend(name(context, &["tool_name", "current_tool"])?);
    }

    // An empty list says that a tool only reads. Of a bare goal it says nothing: clients send it by default.
    let is_labelled = !request.side_effects.is_empty()
        || declared.side_effects.is_some() && !request.tools.is_empty();
    if is_labelled {
        call.side_effects = Some(
            request
                .side_effects
                .iter()
                .map(|label| respell(&label.to_lowercase(), "-.: "))
                .collect(),
        );
    }
    if request.tools.is_empty() {
        request.tools.push(NO_TOOL.into());
    }
    // Among several tools, nothing says whose the arguments are.
    call.args = context
        .remove("arguments")
        .filter(|args| request.tools.len() == 1 && !args.is_null());
    let calls = std::iter::repeat_n(call, request.tools.len())
        .zip(&request.tools)
        .map(|(mut call, tool)| {
            call.tool = respell(tool, "-");
            call
        });
    Ok(calls.collect())
}

/// The first of these keys that is set. A value that cannot be read must not pass for a missing one.
fn name(context: &mut Map<String, Value>, keys: &[&str]) -> Result<Option<String>, Problem> {
    match keys
        .iter()
        .find_map(|key| Some((key, context.remove(*key).filter(|value| !value.is_null())?)))
    {
        None => Ok(None),
        Some((_, Value::Number(number))) => Ok(Some(number.to_string())),
        Some((_, Value::String(text)))
            if text.len() <= MAX_NAME && !text.contains(char::is_control) =>
        {
            Ok(Some(text))
        }
        Some((key, _)) => Err(Problem::invalid(format_args!(
            "context.{key} is one line of at most {MAX_NAME} bytes"
        ))),
    }
}

/// Stage0's names are free text. A policy knows `github.create_issue` as `github_create_issue`.
fn respell(name: &str, kept: &str) -> String {
    name.trim().replace(
        |c: char| !c.is_ascii_alphanumeric() && !kept.contains(c),
        "_",
    )
}

impl Reply {
    async fn of(
        Checked { run, judged, .. }: &Checked,
        constraints_applied: Vec<String>,
        app: &App,
    ) -> Self {
        let ruling = &judged.ruling;
        // The policy does not score risk. These keep a client's own threshold in step with the verdict.
        let (decision, risk_score, issue) = match ruling.verdict {
            Verdict::Allow => ("GO", 0, None),
            Verdict::Defer => ("DEFER", 50, Some(("APPROVAL_REQUIRED", "MEDIUM"))),
            Verdict::Deny if ruling.is_fault() => ("ERROR", 100, Some(("POLICY_FAULT", "HIGH"))),
            Verdict::Deny => ("NO_GO", 100, Some(("POLICY_DENIED", "HIGH"))),
        };
        let reason = match ruling.reason() {
            "" => format!(
                "The policy's verdict on `{}` is {}.",
                judged.tool, ruling.verdict
            ),
            reason => reason.to_owned(),
        };
        let issue = issue.map(|(code, severity)| Issue {
            code: code.into(),
            severity: severity.into(),
            message: reason.clone(),
        });
        let decided_by = ruling.opinions.first().and_then(|policy| policy.decision());
        let version = match decided_by {
            Some(decision) => decision.policy_version.as_str().into(),
            None => app.guard.current_policy().await.version(),
        };
        Self {
            verdict: ruling.verdict,
            decision,
            reason,
            issues: issue.into_iter().collect(),
            risk_score,
            high_risk: ruling.verdict == Verdict::Deny,
            request_id: format!("{run}/{}", judged.call),
            policy_pack_version: Arc::clone(&version),
            policy_version: version,
            timestamp: Timestamp::now().millis() / 1000,
            cached: false,
            constraints_applied,
        }
    }
}
