//! Approvals as JSON, for chat bots and scripts.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{Path, State};
use serde::Deserialize;
use serde_json::{Map, Value};
use toolgate::journal::ApprovalRecord;
use toolgate::record::Choice;
use toolgate::{ApprovalId, PendingCall};

use super::App;
use super::access::Visitor;
use super::problem::{Problem, read_json};

/// An answer as a form or a program gives it. Who gives it is never theirs to say.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Given {
    choice: Choice,
    note: Option<String>,
    /// The edited values.
    args: Option<Map<String, Value>>,
    #[serde(default)]
    remember: bool,
    #[serde(default)]
    vouch: bool,
}

impl Given {
    pub(super) async fn record(
        self,
        app: &App,
        id: &str,
        visitor: &Visitor,
    ) -> Result<ApprovalId, Problem> {
        if self.choice == Choice::Expired {
            return Err(Problem::invalid(
                "the choice is `approved`, `rejected`, `happened` or `did_not_happen`",
            ));
        }
        let store = app.store_for(visitor);
        let id = parse_id(id)?;
        let record = store.approval(id).await?;
        // The question may be from a cache, and its run changed since.
        store.verify_run(record.call.run_id).await?;
        if self.choice == Choice::Approved {
            visitor.check_not_own(&record.call)?;
        }
        let mut answer = visitor.answer(self.choice);
        answer.args = self.args.map(|args| Arc::new(args.into()));
        answer.remember = self.remember;
        answer.vouch = self.vouch;
        answer.note = self
            .note
            .map(|note| note.trim().replace("\r\n", "\n"))
            .filter(|note| !note.is_empty());
        Ok(store.answer(id, answer).await?.id)
    }
}

pub(super) fn parse_id(id: &str) -> Result<ApprovalId, Problem> {
    id.parse()
        .map_err(|error| Problem::new(axum::http::StatusCode::NOT_FOUND, error))
}

pub(super) async fn pending(
    State(app): State<App>,
    visitor: Visitor,
) -> Result<Json<Vec<PendingCall>>, Problem> {
    Ok(Json(app.store_for(&visitor).pending().await?))
}

pub(super) async fn approval(
    State(app): State<App>,
    visitor: Visitor,
    Path(id): Path<String>,
) -> Result<Json<ApprovalRecord>, Problem> {
    Ok(Json(
        app.store_for(&visitor).approval(parse_id(&id)?).await?,
    ))
}

pub(super) async fn answer(
    State(app): State<App>,
    visitor: Visitor,
    Path(id): Path<String>,
    body: Result<Bytes, BytesRejection>,
) -> Result<Json<ApprovalRecord>, Problem> {
    let id = read_json::<Given>(&body?)?
        .record(&app, &id, &visitor)
        .await?;
    Ok(Json(app.store_for(&visitor).approval(id).await?))
}
