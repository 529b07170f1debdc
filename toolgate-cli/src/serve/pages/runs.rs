//! The list of runs, with its filters.

use axum::extract::{Query, State};
use axum::response::{IntoResponse as _, Response};
use maud::{Markup, html};
use serde::Deserialize;
use toolgate::journal::{AuditFailure, RunFilter, RunPreview, Trouble};
use toolgate::record::{RunStatus, Timestamp};

use super::{given, refused};
use crate::serve::App;
use crate::serve::access::Visitor;
use crate::serve::problem::Problem;
use crate::serve::view::{self, Line, Section, Standing, Tone, VERDICTS};

const PAGE: usize = 50;
const MAX_PROMPT: usize = 120;
const ANY_TROUBLE: &str = "any";
const STATUSES: [RunStatus; 7] = [
    RunStatus::Running,
    RunStatus::Paused,
    RunStatus::Open,
    RunStatus::Stopped,
    RunStatus::Finished,
    RunStatus::Failed,
    RunStatus::Cancelled,
];

/// The form as a browser sends it, in which a field that is not set is blank.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::serve) struct Filters {
    agent: String,
    actor: String,
    session: String,
    status: String,
    tool: String,
    verdict: String,
    trouble: String,
    /// A blocked request, as the overview names it.
    request: String,
    since: String,
    until: String,
    before: String,
}

impl Filters {
    fn search(&self) -> Result<RunFilter, Problem> {
        let text = |field| given(field).map(str::to_owned);
        let mut search = RunFilter::default();
        search.agent = text(&self.agent);
        search.actor = text(&self.actor);
        search.session = text(&self.session);
        search.tool = text(&self.tool);
        search.blocked = text(&self.request);
        search.status = read(&self.status, "a status; choose one from the list", |text| {
            text.parse().ok()
        })?;
        search.verdict = read(
            &self.verdict,
            "a verdict; choose one from the list",
            |text| text.parse().ok(),
        )?;
        search.any_trouble = self.trouble == ANY_TROUBLE;
        if !search.any_trouble {
            let find = |text: &str| {
                Trouble::ALL
                    .iter()
                    .copied()
                    .find(|trouble| trouble.as_str() == text)
            };
            search.trouble = read(
                &self.trouble,
                "a kind of trouble; choose one from the list",
                find,
            )?;
        }
        search.before = read(&self.before, "the id of a run", |text| text.parse().ok())?;
        search.active_since = time(&self.since)?;
        search.active_until = time(&self.until)?;
        // One more than a page tells whether there is another page.
        search.limit = Some(PAGE as u32 + 1);
        Ok(search)
    }

    fn fields(&self) -> [(&'static str, &str); 10] {
        [
            ("agent", &self.agent),
            ("actor", &self.actor),
            ("session", &self.session),
            ("status", &self.status),
            ("tool", &self.tool),
            ("verdict", &self.verdict),
            ("trouble", &self.trouble),
            ("request", &self.request),
            ("since", &self.since),
            ("until", &self.until),
        ]
    }

    fn is_set(&self) -> bool {
        self.fields()
            .iter()
            .any(|(_, field)| given(field).is_some())
    }

    /// The page's heading, and its form.
    fn form(&self) -> Markup {
        let option = |field: &str, value: &str, name: &str| {
            html! { option value=(value) selected[field.eq_ignore_ascii_case(value)] { (name) } }
        };
        // A browser blanks a time that is not to the minute, and the filter would be lost with it.
        let time_field = |name: &str, field: &str| {
            let minute = time(field)
                .ok()
                .flatten()
                .map(|at| view::utc(at, "%Y-%m-%dT%H:%M"));
            html! { input type="datetime-local" name=(name) value=[minute]; }
        };
        html! {
            header.title { h1 { "Runs" } p { "Newest first. From and To, in UTC, go by when the call or the trouble happened, or else by when a run was active." } }
            form.card.filters action="/runs" role="search" {
                label { "Agent" input name="agent" value=(self.agent) placeholder="Any"; }
                label { "Actor" input name="actor" value=(self.actor) placeholder="Any"; }
                label { "Session" input name="session" value=(self.session) placeholder="Any"; }
                label { "Status" select name="status" {
                    option value="" { "Any" }
                    @for status in STATUSES { (option(&self.status, status.as_str(), status.as_str())) }
                } }
                label { "Tool" input name="tool" value=(self.tool) placeholder="Any"; }
                label { "Verdict" select name="verdict" {
                    option value="" { "Any" }
                    @for verdict in VERDICTS { (option(&self.verdict, verdict.as_str(), verdict.as_str())) }
                } }
                label { "From" (time_field("since", &self.since)) }
                label { "To" (time_field("until", &self.until)) }
                label.wide { "Trouble" select name="trouble" {
                    option value="" { "With or without" }
                    (option(&self.trouble, ANY_TROUBLE, "of any kind"))
                    @for trouble in Trouble::ALL { (option(&self.trouble, trouble.as_str(), view::trouble_name(*trouble))) }
                } }
                @if given(&self.request).is_some() { label.wide { "Blocked request" input name="request" value=(self.request); } }
                div { button.primary { "Filter" } @if self.is_set() { a.button href="/runs" { "Clear" } } }
            }
        }
    }
}

fn read<T>(
    field: &str,
    what: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, Problem> {
    let unread = || Problem::invalid(format_args!("{field:?} is not {what}"));
    given(field)
        .map(|text| parse(text).ok_or_else(unread))
        .transpose()
}

/// Reads a time in UTC, to the day, the minute or the second.
fn time(field: &str) -> Result<Option<Timestamp>, Problem> {
    read(field, "a time such as 2026-03-01T14:00", |text| {
        ["", ":00", "T00:00:00"]
            .iter()
            .find_map(|rest| format!("{text}{rest}").parse().ok())
    })
}

pub(in crate::serve) async fn show(
    State(app): State<App>,
    visitor: Visitor,
    Query(filters): Query<Filters>,
) -> Result<Response, Problem> {
    let store = app.store_for(&visitor);
    let search = match filters.search() {
        Ok(search) => search,
        Err(problem) => {
            let content = html! { (filters.form()) (view::problem(&problem.detail)) };
            return refused(
                &problem,
                view::framed(&app, &visitor, Section::Runs, None, content).await,
            );
        }
    };
    let is_first_page = search.before.is_none();
    let is_behind = !app.catch_up().await;
    let mut runs = store.run_previews(search).await?;
    let has_older = runs.len() > PAGE;
    runs.truncate(PAGE);
    let last = runs.last().map(|run| {
        run.as_ref()
            .map_or_else(|failure| failure.run, |run| run.summary.id)
    });
    let inbox = store.inbox().await?;
    let in_inbox = inbox.waiting.len() + store.changed_tools().await?.len();

    let content = html! {
        (filters.form())
        @if is_behind { (view::behind()) }
        @if !runs.is_empty() {
            div.card { table.runs {
                thead { tr { th { "Run" } th { "Status" } th { "Agent" } th { "Actor" } th { "Started" } } }
                tbody { @for run in &runs {
                    @match run {
                        Ok(run) => (row(run, &inbox.unverified)),
                        Err(failure) => tr {
                            td.lead { "Run " span.id { (failure.run) } small { (Line(&failure.problem)) } }
                            td colspan="4" { (view::badge(Tone::Bad, "does not verify")) }
                        },
                    }
                } }
            } }
        } @else if filters.is_set() {
            (view::empty("No run matches", html! { "Names must match exactly. Widen the filters, or " a href="/runs" { "clear them" } "." }))
        } @else {
            (view::empty("No runs yet", html! {
                @match store.tenant() {
                    Some(tenant) => { "The runs of " (Line(tenant)) " show up here." },
                    None => { "Run an agent with " code { "Runner::from_env()" } " on this store: " code { (Line(&store.location().to_string())) } },
                }
            }))
        }
        form.pages action="/runs" {
            @for (name, field) in filters.fields() { @if given(field).is_some() { input type="hidden" name=(name) value=(field); } }
            @if !is_first_page { button { "Newest" } }
            @if let Some(last) = last.filter(|_| has_older) { button name="before" value=(last) { "Older" } }
        }
    };
    let page = view::framed(&app, &visitor, Section::Runs, Some(in_inbox), content).await?;
    Ok(page.into_response())
}

fn row(preview: &RunPreview, unverified: &[AuditFailure]) -> Markup {
    let run = &preview.summary;
    let mut lines = preview.prompt.as_deref().unwrap_or_default().lines();
    let gist = lines
        .find(|line| !line.trim().is_empty())
        .unwrap_or("Calls without a prompt");
    let standing = Standing {
        status: run.status,
        is_interrupted: preview.is_interrupted,
        is_unverified: unverified.iter().any(|failure| failure.run == run.id),
        cancelled_by: preview.cancelled_by.as_deref(),
        troubles: &preview.troubles,
    };
    html! {
        tr {
            td.lead {
                a.gist href={ "/runs/" (run.id) } { (Line(view::split(gist, MAX_PROMPT).0)) }
                small {
                    span.id { (format!("{:.8}", run.id)) } " · " (view::number(run.events)) " events"
                    @if let Some(tenant) = &run.tenant { " · tenant " (Line(tenant)) }
                    @if let Some(session) = &run.session { " · session " a href=(view::href("/runs", &[("session", session)])) { (Line(session)) } }
                }
            }
            td { (standing) }
            td { (Line(&run.agent)) }
            td { (Line(run.actor.as_deref().unwrap_or_default())) }
            td.muted.tight { (view::relative(run.started_at)) }
        }
    }
}
