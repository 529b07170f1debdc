//! One run: where it stands, whether it verifies, and its timeline.

use std::collections::BTreeSet;

use axum::extract::{Path, Query, State};
use maud::{Markup, html};
use serde::Deserialize;
use toolgate::journal::{ApprovalRecord, Inspection, RecordedEvaluation, Trouble};
use toolgate::record::{Choice, Entry, Event, RunKind, RunStatus, Start};

use super::cards::Specs;
use super::timeline::Timeline;
use super::timeline_items::Item;
use super::{Page, evaluations, given, receipt};
use crate::serve::App;
use crate::serve::access::Visitor;
use crate::serve::problem::Problem;
use crate::serve::view::{self, Line, Section, Standing, Tone};

const PAGE: usize = 200;
/// How many events a link to one shows before it.
const LEAD_IN: usize = 5;
/// How many of its waiting calls the heading names.
const MAX_WAITING: usize = 10;

#[derive(Deserialize)]
pub(in crate::serve) struct Position {
    /// The first event to show.
    #[serde(default)]
    from: String,
}

pub(in crate::serve) async fn show(
    State(app): State<App>,
    visitor: Visitor,
    Path(id): Path<String>,
    Query(Position { from }): Query<Position>,
) -> Page {
    let unread = |_| Problem::invalid(format_args!("{from:?} is not the number of an event"));
    let from: Option<usize> = given(&from).map(str::parse).transpose().map_err(unread)?;
    let store = app.store_for(&visitor);
    let id = store.find_run(&id).await?;
    let run = store.inspect_run(id).await?;
    let evaluated = store.evaluations(id).await?;
    let specs = Specs::load(&store).await?;
    let mut waiting = store.inbox().await?.waiting;
    let in_inbox = waiting.len() + store.changed_tools().await?.len();
    waiting.retain(|record| record.call.run_id == id);

    let events = run.entries.len();
    let is_live = !run.summary.status.is_final();
    // Someone who opens a run that goes on wants its end.
    let from = from
        .unwrap_or(if is_live {
            events.saturating_sub(PAGE)
        } else {
            0
        })
        .min(events);
    let end = events.min(from + PAGE);
    let follows = is_live && end == events;
    let timeline = Timeline::new(&run, &specs);
    let (items, next) = timeline.items(from..end);
    let troubles = troubles(&run, &evaluated);
    let standing = Standing {
        status: run.summary.status,
        is_interrupted: run.is_interrupted,
        is_unverified: run.problem.is_some(),
        cancelled_by: run.cancelled_by.as_deref(),
        troubles: &troubles,
    };

    let content = html! {
        div #heading data-live="swap" {
            header.title data-poll[is_live] {
                h1 { "Run " span.id { (format!("{id:.8}")) } span #status { (standing) } }
                p.id { (id) }
            }
            (notices(&run, &waiting, &specs))
            (facts(&run))
        }
        @if !evaluated.is_empty() { (evaluations::list(&evaluated)) }
        @if from > 0 {
            nav.pages aria-label="Earlier pages" {
                a.button href="?from=0" { "First events" }
                a.button href={ "?from=" (from.saturating_sub(PAGE)) } { "Earlier events" }
            }
        }
        ol.timeline #timeline data-live="merge" data-follow[follows] data-next=(next) data-events=(events) { (items) }
        ol.timeline #untaken data-live="swap" { (untaken_answers(&run, &timeline)) }
        @if next < events {
            nav.pages aria-label="Later pages" {
                a.button href={ "?from=" (next) } { "Later events" }
                a.button href={ "?from=" (events.saturating_sub(PAGE).max(next)) } { "Last events" }
            }
        }
    };
    view::framed(&app, &visitor, Section::Runs, Some(in_inbox), content).await
}

fn start(run: &Inspection) -> Option<&Start> {
    match &run.entries.first()?.as_ref()?.event {
        Event::Started(start) => Some(start),
        _ => None,
    }
}

fn trouble_of(entry: &Option<Entry>) -> Option<Trouble> {
    Trouble::of(&entry.as_ref()?.event)
}

fn troubles(run: &Inspection, evaluated: &[RecordedEvaluation]) -> Vec<Trouble> {
    let mut troubles: BTreeSet<_> = run.entries.iter().filter_map(trouble_of).collect();
    for recorded in evaluated {
        troubles.extend(match &recorded.evaluation {
            Some(evaluation) => Trouble::of(&Event::Checked(evaluation.clone())),
            None => Some(Trouble::Unchecked),
        });
    }
    troubles.into_iter().collect()
}

fn event_link(index: usize) -> String {
    format!("?from={}#e{index}", index.saturating_sub(LEAD_IN))
}

fn notices(run: &Inspection, waiting: &[ApprovalRecord], specs: &Specs) -> Markup {
    let first_trouble = run
        .entries
        .iter()
        .enumerate()
        .find_map(|(index, entry)| Some((index, trouble_of(entry)?)));
    let has_worker = start(run).is_some_and(|start| start.kind == RunKind::Agent);
    html! {
        @if let Some(problem) = &run.problem {
            p.notice.bad #unverified role="alert" {
                strong { "Do not rely on what follows. " } "This run does not verify: " (Line(problem)) ". "
                @if let Some(index) = run.changed_event { a href=(event_link(index)) { "Go to event " (index) } }
            }
        }
        @if let Some((index, trouble)) = first_trouble {
            p.notice.bad { a #first-failure href=(event_link(index)) { "Go to the first failure" } ": " (view::trouble_name(trouble)) ", in event " (index) "." }
        }
        @if run.is_interrupted {
            p.notice.wait {
                "The process that ran it is gone, and last wrote at " (view::minute(run.summary.updated_at)) " UTC."
                @if has_worker { " It goes on when a worker resumes it." }
            }
        }
        @if !waiting.is_empty() {
            div.notice.wait #waits {
                "It waits for " a href=(view::href("/", &[("run", &run.summary.id.to_string())])) { "its questions in the inbox" } "."
                ul { @for ApprovalRecord { call, .. } in waiting.iter().take(MAX_WAITING) {
                    li { a href={ "/approvals/" (call.id) } { code { (Line(&call.tool)) } } " (" (view::gist(&call.args, specs.destinations(call.definition))) ")" }
                } }
            }
        } @else if run.summary.status == RunStatus::Paused && run.problem.is_none() && has_worker {
            p.notice.wait { "No question of it waits any longer. It goes on when your program resumes it." }
        }
    }
}

fn facts(run: &Inspection) -> Markup {
    let start = start(run);
    let tokens = run.usage.total_tokens();
    html! {
        dl.card.facts {
            div { dt { "Agent" } dd { (Line(start.map_or("", |start| &start.agent))) } }
            div { dt { "Acting for" } dd { (view::actor(start.and_then(|start| start.actor.as_deref()))) } }
            @if let Some(tenant) = start.and_then(|start| start.tenant.as_ref()) { div { dt { "Tenant" } dd { (Line(tenant)) } } }
            @if let Some(session) = start.and_then(|start| start.session.as_ref()) {
                div { dt { "Session" } dd #session {
                    a href=(view::href("/runs", &[("session", session)])) { (Line(session)) }
                    @if let Some(previous) = run.previous { " · " a rel="prev" href={ "/runs/" (previous) } { "previous run" } }
                    @if let Some(next) = run.next { " · " a rel="next" href={ "/runs/" (next) } { "next run" } }
                } }
            }
            @if let Some(Some(first)) = run.entries.first() { div { dt { "Started" } dd { (view::minute(first.at)) " UTC" } } }
            div { dt { "Policy" } dd.id { (Line(start.map_or("", |start| &start.policy.version))) } }
            @if tokens > 0 { div { dt { "Tokens" } dd { (view::number(tokens)) } } }
            @if let Some(cost) = run.cost { div { dt { "Cost" } dd #cost { (cost) } } }
            div { dt { "Seal" } dd #seal {
                @if run.problem.is_none() { (view::badge(Tone::Good, "verifies")) } @else { (view::badge(Tone::Bad, "does not verify")) }
            } }
        }
    }
}

/// The answers that have been given, and are not among the run's events yet.
fn untaken_answers(run: &Inspection, timeline: &Timeline<'_>) -> Markup {
    let kind = start(run).map_or(RunKind::Agent, |start| start.kind);
    html! {
        @for (call, answer) in &run.untaken_answers {
            @let then = html! {
                @if run.summary.status.is_final() { "The run ended without taking it up." }
                @else if answer.choice == Choice::Approved { (receipt::still_to_run(kind)) }
                @else { "The run has not taken it up yet." }
            };
            @let Item { tone, title, body } = timeline.answer(call.call, answer, run.entries.len(), then);
            li.(tone) { header { div { (title) } span.at { (view::second(answer.at)) } } (body) }
        }
    }
}
