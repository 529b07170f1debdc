//! The inbox: all that waits for a person, oldest first.

use std::collections::HashMap;

use axum::Form;
use axum::extract::{Path, Query, State};
use axum::response::Redirect;
use maud::{Markup, html};
use serde::Deserialize;
use toolgate::ApprovalId;
use toolgate::journal::ApprovalRecord;
use toolgate::record::{Digest, Timestamp};

use super::{Page, cards};
use crate::serve::App;
use crate::serve::access::Visitor;
use crate::serve::api::Given;
use crate::serve::problem::Problem;
use crate::serve::view::{self, Line, Section};

const PAGE: usize = 25;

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
    let (pending, changed) = tokio::try_join!(app.store.pending(), app.store.changed_tools())?;
    let rest = &pending[pending.partition_point(|call| Some(call.created_at) <= at.after)..];
    // A page takes all the calls of its last millisecond, since the next page starts after that.
    let last = rest
        .iter()
        .take(PAGE)
        .next_back()
        .map(|call| call.created_at);
    let (calls, later) = rest.split_at(rest.partition_point(|call| Some(call.created_at) <= last));
    let runs = calls.iter().map(|call| call.run_id).collect();
    let (prompts, specs) = tokio::try_join!(app.store.prompts(runs), app.store.tool_versions())?;
    let specs: HashMap<_, _> = specs.into_iter().collect();
    let answered = match at.answered {
        Some(id) => Some(app.store.approval(id).await?),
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
        div.stack #questions data-live="merge" {
            @for change in changed.iter().take(PAGE) { (cards::changed_tool(change, &visitor)) }
            @for (call, prompt) in calls.iter().zip(&prompts) {
                (cards::call(call, prompt.as_deref(), specs.get(&call.definition), &visitor))
            }
        }
        div #rest data-live="swap" {
            @if waiting == 0 {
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

fn receipt(ApprovalRecord { call, answer, .. }: &ApprovalRecord) -> Markup {
    html! {
        @if let Some(answer) = answer {
            p.notice.info #receipt role="status" {
                code { (Line(&call.tool)) } " was " (answer.choice) " by " (Line(&answer.by)) ". "
                a href={ "/runs/" (call.run_id) } { "Follow the run" }
            }
        }
    }
}

pub(in crate::serve) async fn answer(
    State(app): State<App>,
    visitor: Visitor,
    Path(id): Path<String>,
    Form(given): Form<Given>,
) -> Result<Redirect, Problem> {
    Ok(Redirect::to(&format!(
        "/?answered={}",
        given.record(&app, &id, &visitor).await?
    )))
}

pub(in crate::serve) async fn accept(
    State(app): State<App>,
    visitor: Visitor,
    Form(change): Form<Change>,
) -> Result<Redirect, Problem> {
    app.store
        .accept_tool(&change.server, &change.tool, change.digest, &visitor.name)
        .await?;
    Ok(Redirect::to("/"))
}
