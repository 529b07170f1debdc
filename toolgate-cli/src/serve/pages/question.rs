//! The address of one question, for a link in a message.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::response::Redirect;

use crate::serve::App;
use crate::serve::access::Visitor;
use crate::serve::api::parse_id;
use crate::serve::problem::Problem;

/// Leads to the inbox from that call on while it waits, and to its run afterwards.
pub(in crate::serve) async fn show(
    State(app): State<App>,
    visitor: Visitor,
    Path(id): Path<String>,
) -> Result<Redirect, Problem> {
    let store = app.store_for(&visitor);
    let record = store.approval(parse_id(&id)?).await?;
    let call = &record.call;
    if !record.open || record.answer.is_some() || call.is_expired(store.now()) {
        return Ok(Redirect::to(&format!("/runs/{}", call.run_id)));
    }
    let just_before = call.created_at.minus(Duration::from_millis(1));
    Ok(Redirect::to(&format!(
        "/?after={just_before}#q-{}",
        call.id
    )))
}
