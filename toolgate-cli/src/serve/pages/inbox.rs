//! The inbox: all that waits for a person, oldest first.

use std::collections::HashMap;

use axum::Form;
use axum::extract::{Path, Query, State};
use axum::response::Redirect;
use maud::{Markup, html};
use serde::Deserialize;
use toolgate::ApprovalId;
use toolgate::journal::{ApprovalRecord, Inbox};
use toolgate::record::{Digest, Timestamp};

use super::{Page, answer_form, cards};
use crate::serve::App;
use crate::serve::access::Visitor;
use crate::serve::api::parse_id;
use crate::serve::problem::Problem;
use crate::serve::view::{self, Line, Section};

const PAGE: usize = 25;
const MAX_CAUSE: usize = 300;

#[derive(Deserialize)]
pub(in crate::serve) struct Position {
    /// Only calls that began to wait after this. Unlike an offset, it stays put as older ones are answered.
    after: Option<Timestamp>,
    /// The question that the visitor has just answered.
    answered: Option<ApprovalId>,
}

#[derive(Deserialize)]
pub(in crate::serve) struct Change {
    server: String,
    tool: String,
    digest: Digest,
}

pub(in crate::serve) async fn show(
    State(app): State<App>,
    visitor: Visitor,
    Query(at): Query<Position>,
) -> Page {
    let store = app.store_for(&visitor);
    let (inbox, changed) = tokio::try_join!(store.inbox(), store.changed_tools())?;
    let pending = &inbox.waiting;
    let rest =
        &pending[pending.partition_point(|record| Some(record.call.created_at) <= at.after)..];
    // A page takes all the calls of its last millisecond, since the next page starts after that.
    let last = rest
        .iter()
        .take(PAGE)
        .next_back()
        .map(|record| record.call.created_at);
    let (calls, later) =
        rest.split_at(rest.partition_point(|record| Some(record.call.created_at) <= last));
    let specs: HashMap<_, _> = store.tool_versions().await?.into_iter().collect();
    let answered = match at.answered {
        Some(id) => Some(store.approval(id).await?),
        None => None,
    };
    let waiting = pending.len() + changed.len();

    let content = html! {
        header.title data-poll {
            h1 { "Inbox" }
            p #summary data-live="swap" role="status" {
                @match waiting {
                    0 => "No question waits for an answer.",
                    1 => "One question waits for an answer.",
                    _ => { (view::number(waiting as u64)) " questions wait for an answer, oldest first." },
                }
            }
        }
        @if let Some(record) = &answered { (receipt(record)) }
        div #troubles data-live="swap" { (troubles(&inbox)) }
        div.stack #questions data-live="merge" {
            @for change in changed.iter().take(PAGE) { (cards::changed_tool(change, &visitor)) }
            @for record in calls { (cards::call(record, specs.get(&record.call.definition), &visitor)) }
        }
        div #rest data-live="swap" {
            @if waiting == 0 && inbox.unverified.is_empty() {
                (view::empty("All clear", html! {
                    "A call shows up here as soon as a rule with " code { "verdict = \"defer\"" } " pauses it. "
                    "See " a href="/tools" { "which rules reach each tool" } "."
                }))
            }
            nav.pages aria-label="Pages" {
                @if at.after.is_some() { a.button href="/" { "Oldest" } }
                @if !later.is_empty() {
                    @if let Some(last) = last {
                        a.button href={ "/?after=" (last) } { (view::number(later.len() as u64)) " newer" }
                    }
                }
            }
        }
    };
    view::framed(&app, &visitor, Section::Inbox, Some(waiting), content).await
}

/// What people must hear of, though there is nothing to answer.
fn troubles(inbox: &Inbox) -> Markup {
    html! {
        @for failure in inbox.unverified.iter().take(PAGE) {
            p.notice.bad {
                strong { "A run does not verify, so its questions are not shown. " }
                (view::run_link(failure.run)) ": " (Line(&failure.problem))
            }
        }
        @for ApprovalRecord { call, not_run, .. } in inbox.not_run.iter().rev().take(PAGE) {
            p.notice.wait {
                code { (Line(&call.tool)) } " was approved and could not run, in run " (view::run_link(call.run_id)) ": "
                (view::clipped(not_run.as_deref().unwrap_or_default(), MAX_CAUSE))
            }
        }
    }
}

fn receipt(ApprovalRecord { call, answer, .. }: &ApprovalRecord) -> Markup {
    html! {
        p.notice.info #receipt role="status" {
            code { (Line(&call.tool)) }
            @match answer {
                Some(answer) => {
                    " was " @if answer.args.is_some() { "edited and " } (answer.choice) " by " (Line(&answer.by)) ". "
                },
                None => " still waits for more approvals. ",
            }
            a href={ "/runs/" (call.run_id) } { "Follow the run" }
        }
    }
}

pub(in crate::serve) async fn answer(
    State(app): State<App>,
    visitor: Visitor,
    Path(id): Path<String>,
    Form(fields): Form<Vec<(String, String)>>,
) -> Result<Redirect, Problem> {
    let record = app.store_for(&visitor).approval(parse_id(&id)?).await?;
    let id = answer_form::read(fields, &record.call)?
        .record(&app, &id, &visitor)
        .await?;
    Ok(Redirect::to(&format!("/?answered={id}")))
}

pub(in crate::serve) async fn accept(
    State(app): State<App>,
    visitor: Visitor,
    Form(change): Form<Change>,
) -> Result<Redirect, Problem> {
    app.store_for(&visitor)
        .accept_tool(&change.server, &change.tool, change.digest, &visitor.name)
        .await?;
    Ok(Redirect::to("/"))
}
