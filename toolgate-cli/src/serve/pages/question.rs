//! One question at an address of its own, and the answer to it.

use axum::Form;
use axum::extract::{Path, State};
use axum::response::{Html, IntoResponse as _, Redirect, Response};
use maud::html;
use toolgate::journal::ApprovalRecord;

use super::cards::{Card, Specs};
use super::{Page, answer_form, refused};
use crate::serve::App;
use crate::serve::access::Visitor;
use crate::serve::problem::Problem;
use crate::serve::view::{self, Section};

pub(in crate::serve) async fn show(
    State(app): State<App>,
    visitor: Visitor,
    Path(id): Path<String>,
) -> Page {
    let record = find(&app, &visitor, &id).await?;
    page(&app, &visitor, &record, None, &[]).await
}

/// Leads to the question's own page, where a second press can land on no other call.
pub(in crate::serve) async fn answer(
    State(app): State<App>,
    visitor: Visitor,
    Path(id): Path<String>,
    Form(fields): Form<Vec<(String, String)>>,
) -> Result<Response, Problem> {
    let record = find(&app, &visitor, &id).await?;
    app.store_for(&visitor)
        .verify_run(record.call.run_id)
        .await?;
    let recorded = async {
        let given = answer_form::read(fields.clone(), &record.call)?;
        given.record(&app, &id, &visitor).await
    };
    match recorded.await {
        Ok(id) => Ok(Redirect::to(&format!("/approvals/{id}")).into_response()),
        Err(problem) => {
            // Someone else may have answered meanwhile.
            let record = find(&app, &visitor, &id).await?;
            refused(
                &problem,
                page(&app, &visitor, &record, Some(&problem), &fields).await,
            )
        }
    }
}

/// The question. Its run may have been changed since it was last verified.
async fn find(app: &App, visitor: &Visitor, id: &str) -> Result<ApprovalRecord, Problem> {
    let store = app.store_for(visitor);
    Ok(store.approval(store.find_approval(id).await?).await?)
}

/// Fails unless the question's run verifies as it is now.
async fn page(
    app: &App,
    visitor: &Visitor,
    record: &ApprovalRecord,
    problem: Option<&Problem>,
    fields: &[(String, String)],
) -> Page {
    let store = app.store_for(visitor);
    let specs = Specs::load(&store).await?;
    // This comes before the run is read, which for a large call takes as much memory as its page.
    let room = app
        .budget
        .reserve(|most| specs.size_within(&record.call, most))?;
    store.verify_run(record.call.run_id).await?;
    let card = Card::load(app, visitor, record, &specs).await?;
    let content = html! {
        div data-live="swap" #heading {
            header.title data-poll[card.waits()] {
                h1 { "Call " span.id { (format!("{:.8}", record.call.id)) } }
                p { a href="/" { "Back to the inbox" } }
            }
        }
        @if let Some(problem) = problem { (view::problem(&problem.detail)) }
        div.stack #questions { @if room.is_some() { (card.outline(fields)) } @else { (card.too_long()) } }
    };
    let Html(outline) = view::framed(app, visitor, Section::Inbox, None, content).await?;
    let size = room.as_ref().map_or(0, |room| room.size);
    Ok(Html(card.fill_in(outline, size)))
}
