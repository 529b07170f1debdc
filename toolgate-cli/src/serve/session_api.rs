//! A guard's sessions over HTTP, for an agent loop in any language. `docs/openapi.json` describes the routes.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use toolgate::record::{CallId, PendingKind};
use toolgate::{Actor, Admission, ApprovalId, CallOutcome, Session, Verdict};

use super::App;
use super::access::Visitor;
use super::problem::{Problem, read_json};

type Body = Result<Bytes, BytesRejection>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Input {
    text: String,
    /// Someone other than the user wrote the text.
    #[serde(default)]
    outside: bool,
    actor: Option<GivenActor>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "an id, or an object with `id` and `role`")]
enum GivenActor {
    Id(String),
    Whole(Actor),
}

/// It has no field for labels, so a caller that sends any is refused.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Call {
    #[serde(default)]
    id: String,
    tool: String,
    /// Kept as text, so that the guard sees a repeated key or a long number as it was sent.
    args: Option<Box<RawValue>>,
}

#[derive(Serialize)]
pub(super) struct Decided {
    verdict: Verdict,
    /// What to tell the model.
    reason: String,
    call: CallId,
    approval: Option<ApprovalId>,
    /// With DEFER, what a person is asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    question: Option<PendingKind>,
    /// With DEFER, the arguments that a person is asked about, or has approved in place of those that were sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    args: Option<Arc<Value>>,
    /// With DENY: a gate could not decide, or the arguments were not valid.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    fault: bool,
}

impl Decided {
    fn new(verdict: Verdict, reason: String, call: CallId) -> Self {
        Self {
            verdict,
            reason,
            call,
            approval: None,
            question: None,
            args: None,
            fault: false,
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Reported {
    #[serde(default, deserialize_with = "even_if_null")]
    output: Option<Box<RawValue>>,
    error: Option<String>,
    unknown: Option<String>,
}

#[derive(Serialize)]
pub(super) struct Recorded {}

fn even_if_null<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Box<RawValue>>, D::Error> {
    Box::deserialize(deserializer).map(Some)
}

async fn open(
    app: &App,
    visitor: &Visitor,
    key: String,
    actor: Option<GivenActor>,
) -> Result<Session, Problem> {
    // A caller that took ALLOW to mean its own arguments would run the call that an approver has edited away.
    let mut session = app.guard.session(key).runs_own_arguments();
    if let Some(tenant) = &visitor.tenant {
        session = session.tenant(&**tenant);
    }
    let session = match actor {
        Some(GivenActor::Id(id)) => session.actor(id),
        Some(GivenActor::Whole(actor)) => session.actor(actor),
        None => session,
    };
    Ok(session.await?)
}

pub(super) async fn input(
    State(app): State<App>,
    visitor: Visitor,
    Path(key): Path<String>,
    body: Body,
) -> Result<Json<Recorded>, Problem> {
    let Input {
        text,
        outside,
        actor,
    } = read_json(&body?)?;
    let session = open(&app, &visitor, key, actor).await?;
    if outside {
        session.outside(text).await?;
    } else {
        session.input(text).await?;
    }
    Ok(Json(Recorded {}))
}

pub(super) async fn call(
    State(app): State<App>,
    visitor: Visitor,
    Path(key): Path<String>,
    body: Body,
) -> Result<Json<Decided>, Problem> {
    let Call { id, tool, args } = read_json(&body?)?;
    let args = args.as_deref().map_or("{}", RawValue::get);
    let decided = match open(&app, &visitor, key, None)
        .await?
        .admit_with_id(&id, &tool, args)
        .await?
    {
        Admission::Permitted(permit) => {
            let approval = permit.judged().ruling.approval;
            let reason = if approval.is_some() {
                "A person approved it."
            } else {
                ""
            };
            Decided {
                approval,
                ..Decided::new(Verdict::Allow, reason.into(), permit.detach())
            }
        }
        Admission::Denied(denial) => Decided {
            fault: denial.fault,
            ..Decided::new(Verdict::Deny, denial.message, denial.call)
        },
        Admission::Waiting(pending) => {
            let reasons: Vec<_> = pending
                .reasons
                .iter()
                .map(|reason| reason.text.as_str())
                .collect();
            let decided = Decided::new(Verdict::Defer, reasons.join(" "), pending.call);
            Decided {
                approval: Some(pending.id),
                question: Some(pending.kind),
                args: Some(pending.args),
                ..decided
            }
        }
    };
    app.counters.checked(decided.verdict);
    Ok(Json(decided))
}

pub(super) async fn result(
    State(app): State<App>,
    visitor: Visitor,
    Path((key, call)): Path<(String, String)>,
    body: Body,
) -> Result<Json<Recorded>, Problem> {
    let call: CallId = call
        .parse()
        .map_err(|error| Problem::new(StatusCode::NOT_FOUND, error))?;
    let outcome = match read_json(&body?)? {
        Reported {
            output: Some(output),
            error: None,
            unknown: None,
        } => CallOutcome::output(output),
        Reported {
            output: None,
            error: Some(error),
            unknown: None,
        } => CallOutcome::Error(error),
        Reported {
            output: None,
            error: None,
            unknown: Some(cause),
        } => CallOutcome::Unknown(cause),
        _ => {
            return Err(Problem::invalid(
                "a result has exactly one of `output`, `error` and `unknown`",
            ));
        }
    };
    open(&app, &visitor, key, None)
        .await?
        .report(call, outcome)
        .await?;
    Ok(Json(Recorded {}))
}
