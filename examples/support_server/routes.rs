//! The HTTP interface. Who asks is settled here, by the request's token.

use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{StatusCode, request};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use toolgate::ag_ui::Chat;
use toolgate::journal::{ApprovalRecord, StoreError};
use toolgate::record::RunStatus;
use toolgate::{Actor, Agent, Answer, ApprovalId, Outcome, PendingCall, RunError, RunId, Runner};

/// Tokens, names, roles and groups. A real service asks its identity provider.
const PEOPLE: [(&str, &str, &str, &[&str]); 5] = [
    ("alice-token", "alice", "customer", &[]),
    ("bob-token", "bob", "customer", &[]),
    ("morgan-token", "morgan", "manager", &["finance"]),
    ("noor-token", "noor", "manager", &["finance"]),
    ("sam-token", "sam", "manager", &["sales"]),
];

#[derive(Clone)]
struct Desk {
    runner: Runner,
    agent: Agent,
}

pub(crate) fn router(runner: Runner, agent: Agent) -> Router {
    Router::new()
        .route("/", get(Html(include_str!("chat.html"))))
        .route("/chat", post(chat))
        .route("/runs", post(start))
        .route("/runs/{id}", get(status))
        .route("/approvals", get(pending))
        .route("/approvals/{id}", post(answer))
        .with_state(Desk { runner, agent })
}

/// Speaks AG-UI. A customer may not approve, so a large refund shows in the chat as waiting for a manager.
async fn chat(desk: State<Desk>, Person { actor, .. }: Person, request: Request) -> Response {
    Chat::new(&desk.runner, &desk.agent, actor)
        .respond(request)
        .await
}

#[derive(Deserialize)]
struct Question {
    message: String,
}

#[derive(Serialize)]
struct Progress {
    run_id: RunId,
    status: RunStatus,
    answer: Option<String>,
}

impl From<Outcome> for Progress {
    fn from(outcome: Outcome) -> Self {
        let (run_id, answer) = (
            outcome.id(),
            outcome.finished().ok().map(|run| run.into_output()),
        );
        Self {
            run_id,
            status: if answer.is_some() {
                RunStatus::Finished
            } else {
                RunStatus::Paused
            },
            answer,
        }
    }
}

async fn start(
    desk: State<Desk>,
    Person { actor, .. }: Person,
    Json(asked): Json<Question>,
) -> Reply<Progress> {
    Ok(Json(
        desk.runner
            .run(&desk.agent, asked.message)
            .actor(actor)
            .await?
            .into(),
    ))
}

async fn status(
    desk: State<Desk>,
    Person { actor, .. }: Person,
    Path(run_id): Path<RunId>,
) -> Reply<Progress> {
    let run = desk.runner.store().run(run_id).await?;
    if run.actor.as_ref() != Some(&actor.id) {
        return Err(Refusal(
            StatusCode::NOT_FOUND,
            "you have no such run".into(),
        ));
    }
    Ok(Json(match run.status {
        // Resuming a finished run only reads its answer.
        RunStatus::Finished => desk.runner.resume(&desk.agent, run_id).await?.into(),
        status => Progress {
            run_id,
            status,
            answer: None,
        },
    }))
}

async fn pending(desk: State<Desk>, _: Manager) -> Reply<Vec<PendingCall>> {
    let mut calls = desk.runner.pending().await?;
    calls.retain(|call| *call.agent == *desk.agent.name());
    Ok(Json(calls))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Ruling {
    approve: bool,
    note: Option<String>,
    /// The values to run the call with instead.
    args: Option<Value>,
}

async fn answer(
    desk: State<Desk>,
    Manager(manager): Manager,
    Path(id): Path<ApprovalId>,
    Json(ruling): Json<Ruling>,
) -> Reply<ApprovalRecord> {
    // Other programs may share the store, and their calls are not this desk's to answer.
    if *desk.runner.store().approval(id).await?.call.agent != *desk.agent.name() {
        return Err(Refusal(
            StatusCode::NOT_FOUND,
            "this desk has no such approval".into(),
        ));
    }
    let mut answer = if ruling.approve {
        Answer::approve(manager.actor.id)
    } else {
        Answer::reject(manager.actor.id)
    };
    answer.note = ruling.note;
    answer.args = ruling.args.map(Into::into);
    // The policy says whose answer counts. This only says who the person is.
    desk.runner
        .answer(id, answer.groups(manager.groups.iter().copied()))
        .await?;
    Ok(Json(desk.runner.store().approval(id).await?))
}

struct Person {
    actor: Actor,
    groups: &'static [&'static str],
}

impl FromRequestParts<Desk> for Person {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut request::Parts, _: &Desk) -> Result<Self, Refusal> {
        let token = parts
            .headers
            .get(AUTHORIZATION)
            .and_then(|header| header.to_str().ok()?.strip_prefix("Bearer "));
        match PEOPLE.iter().find(|(known, ..)| Some(*known) == token) {
            Some((_, name, role, groups)) => Ok(Self {
                actor: Actor::new(*name).role(*role),
                groups,
            }),
            None => Err(Refusal(
                StatusCode::UNAUTHORIZED,
                "send `Authorization: Bearer TOKEN`".into(),
            )),
        }
    }
}

struct Manager(Person);

impl FromRequestParts<Desk> for Manager {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut request::Parts, desk: &Desk) -> Result<Self, Refusal> {
        match Person::from_request_parts(parts, desk).await? {
            person if person.actor.role.as_deref() == Some("manager") => Ok(Self(person)),
            _ => Err(Refusal(
                StatusCode::FORBIDDEN,
                "only a manager may do that".into(),
            )),
        }
    }
}

type Reply<T> = Result<Json<T>, Refusal>;

struct Refusal(StatusCode, String);

impl Refusal {
    /// The cause is for the operator, not for the customer.
    fn internal(cause: impl std::fmt::Display) -> Self {
        eprintln!(
            "A request failed: {}",
            toolgate::visible(&cause.to_string())
        );
        Self(
            StatusCode::INTERNAL_SERVER_ERROR,
            "the request failed; see the server's log".into(),
        )
    }
}

impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::NotFound { .. } => Self(StatusCode::NOT_FOUND, error.to_string()),
            StoreError::Answered { .. } => Self(StatusCode::CONFLICT, error.to_string()),
            StoreError::Refused(why) | StoreError::Forbidden(why) => {
                Self(StatusCode::FORBIDDEN, why)
            }
            _ => Self::internal(error),
        }
    }
}

impl From<RunError> for Refusal {
    fn from(error: RunError) -> Self {
        Self::internal(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(json!({"error": self.1}))).into_response()
    }
}
