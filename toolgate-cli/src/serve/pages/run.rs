//! One run: where it stands, whether its seal verifies, and its timeline.

use axum::extract::{Path, Query, State};
use maud::html;
use serde::Deserialize;
use toolgate::record::RunStatus;

use super::{Page, evaluations, timeline};
use crate::serve::App;
use crate::serve::access::Visitor;
use crate::serve::view::{self, Line, Section, Tone};

const PAGE: usize = 200;

#[derive(Deserialize)]
pub(in crate::serve) struct Position {
    /// The first event to show.
    #[serde(default)]
    from: usize,
}

pub(in crate::serve) async fn show(
    State(app): State<App>,
    visitor: Visitor,
    Path(id): Path<String>,
    Query(Position { from }): Query<Position>,
) -> Page {
    let store = app.store_for(&visitor);
    let id = store.find_run(&id).await?;
    // The summary comes first: once it says that the run has ended, the record is whole.
    let summary = store.run(id).await?;
    let record = store.read_run(id).await?;
    let seal = store.check_run(&record).await;
    let evaluated = store.evaluations(id).await?;
    let start = record.start();
    let events = record.entries().len();
    let shown = from.min(events)..from.saturating_add(PAGE).min(events);
    let tokens = record.usage().total_tokens();

    let content = html! {
        div #heading data-live="swap" {
            header.title data-poll[!summary.status.is_final()] {
                h1 { "Run " span.id { (format!("{id:.8}")) } span #status { (view::status(summary.status)) } }
                p.id { (id) }
            }
            @if let Err(error) = &seal {
                p.notice.bad role="alert" { strong { "Do not rely on what follows. " } (Line(&error.to_string())) }
            }
            @if summary.status == RunStatus::Paused {
                p.notice.wait {
                    "It goes on once its questions in the " a href="/" { "inbox" } " have answers and your program resumes it."
                }
            }
            dl.card.facts {
                div { dt { "Agent" } dd { (Line(start.map_or("", |start| &start.agent))) } }
                div { dt { "Acting for" } dd { (view::actor(start.and_then(|start| start.actor.as_deref()))) } }
                @if let Some(tenant) = start.and_then(|start| start.tenant.as_ref()) { div { dt { "Tenant" } dd { (Line(tenant)) } } }
                @if let Some(session) = start.and_then(|start| start.session.as_ref()) { div { dt { "Session" } dd { (Line(session)) } } }
                @if let Some(first) = record.entries().first() { div { dt { "Started" } dd { (view::minute(first.at)) " UTC" } } }
                div { dt { "Policy" } dd.id { (Line(start.map_or("", |start| &start.policy.version))) } }
                @if tokens > 0 { div { dt { "Tokens" } dd { (view::number(tokens)) } } }
                div { dt { "Seal" } dd #seal {
                    @if seal.is_ok() { (view::badge(Tone::Good, "verifies")) } @else { (view::badge(Tone::Bad, "does not verify")) }
                } }
            }
        }
        @if !evaluated.is_empty() { (evaluations::list(&evaluated)) }
        ol.timeline #timeline data-live="merge" { (timeline::items(record.entries(), shown.clone())) }
        nav.pages #pages data-live="swap" aria-label="Pages" {
            @if shown.start > 0 { a.button href={ "?from=" (shown.start.saturating_sub(PAGE)) } { "Earlier events" } }
            @if shown.end < events { a.button href={ "?from=" (shown.end) } { (view::number((events - shown.end) as u64)) " later events" } }
        }
    };
    view::framed(&app, &visitor, Section::Runs, None, content).await
}
