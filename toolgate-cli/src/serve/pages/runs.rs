//! The list of runs, with its filters.

use axum::extract::{Query, State};
use maud::{Markup, html};
use serde::Deserialize;
use toolgate::Verdict;
use toolgate::journal::{RunFilter, RunSummary};
use toolgate::record::Timestamp;

use super::Page;
use crate::serve::App;
use crate::serve::access::Visitor;
use crate::serve::problem::Problem;
use crate::serve::view::{self, Line, Section, Tone, VERDICTS};

const PAGE: usize = 50;
const MAX_PROMPT: usize = 120;

/// The form as a browser sends it, in which a field that is not set is blank.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::serve) struct Filters {
    agent: String,
    actor: String,
    tool: String,
    verdict: String,
    since: String,
    until: String,
    before: String,
}

impl Filters {
    fn search(&self) -> Result<RunFilter, Problem> {
        let mut search = RunFilter::default();
        search.agent = given(&self.agent).map(str::to_owned);
        search.actor = given(&self.actor).map(str::to_owned);
        search.tool = given(&self.tool).map(str::to_owned);
        search.verdict = given(&self.verdict)
            .map(str::parse)
            .transpose()
            .map_err(Problem::invalid)?;
        search.before = given(&self.before)
            .map(str::parse)
            .transpose()
            .map_err(Problem::invalid)?;
        search.since = time(&self.since)?;
        search.until = time(&self.until)?;
        // One more than a page tells whether there is another page.
        search.limit = Some(PAGE as u32 + 1);
        Ok(search)
    }

    fn fields(&self) -> [(&'static str, &str); 6] {
        let Self {
            agent,
            actor,
            tool,
            verdict,
            since,
            until,
            ..
        } = self;
        [
            ("agent", agent),
            ("actor", actor),
            ("tool", tool),
            ("verdict", verdict),
            ("since", since),
            ("until", until),
        ]
    }
}

fn given(field: &str) -> Option<&str> {
    Some(field.trim()).filter(|field| !field.is_empty())
}

/// Reads a time in UTC, to the day, the minute or the second.
fn time(field: &str) -> Result<Option<Timestamp>, Problem> {
    let read = |text| {
        ["", ":00", "T00:00:00"]
            .iter()
            .find_map(|rest| format!("{text}{rest}").parse().ok())
    };
    let unread = || {
        Problem::invalid(format_args!(
            "{field:?} is not a time such as 2026-03-01T14:00"
        ))
    };
    given(field)
        .map(|text| read(text).ok_or_else(unread))
        .transpose()
}

pub(in crate::serve) async fn show(
    State(app): State<App>,
    visitor: Visitor,
    Query(filters): Query<Filters>,
) -> Page {
    let store = app.store_for(&visitor);
    let search = filters.search()?;
    let verdict = search.verdict;
    let is_first_page = search.before.is_none();
    let is_up_to_date = app.catch_up().await;
    let is_behind = !is_up_to_date && (search.tool.is_some() || verdict.is_some());
    let mut runs = store.runs(search).await?;
    let has_older = runs.len() > PAGE;
    runs.truncate(PAGE);
    let ids: Vec<_> = runs.iter().map(|run| run.id).collect();
    let (prompts, denied) = tokio::try_join!(
        store.prompts(ids.clone()),
        store.had_verdict(ids, Verdict::Deny)
    )?;
    let is_filtered = filters
        .fields()
        .iter()
        .any(|(_, field)| given(field).is_some());

    let content = html! {
        header.title { h1 { "Runs" } p { "Everything that agents did, newest first. Times are in UTC." } }
        form.card.filters action="/runs" role="search" {
            label { "Agent" input name="agent" value=(filters.agent) placeholder="Any"; }
            label { "Actor" input name="actor" value=(filters.actor) placeholder="Any"; }
            label { "Tool" input name="tool" value=(filters.tool) placeholder="Any"; }
            label { "Verdict" select name="verdict" {
                option value="" { "Any" }
                @for choice in VERDICTS { option selected[verdict == Some(choice)] { (choice) } }
            } }
            label { "From" input type="datetime-local" name="since" value=(filters.since); }
            label { "To" input type="datetime-local" name="until" value=(filters.until); }
            div { button.primary { "Filter" } @if is_filtered { a.button href="/runs" { "Clear" } } }
        }
        @if is_behind { (view::behind()) }
        @if !runs.is_empty() {
            div.card { table.runs {
                thead { tr { th { "Run" } th { "Status" } th { "Agent" } th { "Actor" } th { "Started" } } }
                tbody { @for ((run, prompt), denied) in runs.iter().zip(&prompts).zip(denied) { (row(run, prompt.as_deref(), denied)) } }
            } }
        } @else if is_filtered {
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
            @if has_older { @if let Some(last) = runs.last() { button name="before" value=(last.id) { "Older" } } }
        }
    };
    view::framed(&app, &visitor, Section::Runs, None, content).await
}

fn row(run: &RunSummary, prompt: Option<&str>, had_denial: bool) -> Markup {
    let gist = prompt.and_then(|prompt| prompt.lines().find(|line| !line.trim().is_empty()));
    let gist: Option<String> = gist.map(|line| line.chars().take(MAX_PROMPT).collect());
    html! {
        tr {
            td.lead {
                a.gist href={ "/runs/" (run.id) } { (Line(gist.as_deref().unwrap_or("Calls without a prompt"))) }
                small { span.id { (format!("{:.8}", run.id)) } " · " (view::number(run.events)) " events" }
            }
            td { (view::status(run.status)) @if had_denial { " " (view::badge(Tone::Bad, "denial")) } }
            td { (Line(&run.agent)) }
            td { (Line(run.actor.as_deref().unwrap_or_default())) }
            td.muted.tight { (view::relative(run.started_at)) }
        }
    }
}
