//! The inbox: all that waits for a person, oldest first.

use std::collections::HashSet;
use std::ops::Range;
use std::time::Duration;

use axum::extract::{Query, State};
use maud::{Markup, html};
use toolgate::journal::{ApprovalRecord, ChangedTool, Inbox};
use toolgate::{RunId, Store};

use super::cards::{self, Card, Specs};
use super::inbox_search::{COMPACT, Search};
use super::{Page, changed_tools, warnings};
use crate::serve::App;
use crate::serve::access::Visitor;
use crate::serve::problem::Problem;
use crate::serve::view::{self, Line, Section, Tone};

const CARDS: usize = 25;
const ROWS: usize = 100;
/// A card that takes more bytes than this is shown whole only on its own page.
const MAX_CARD: usize = 128 << 10;
const MAX_CAUSE: usize = 300;
const SHORTCUTS: [(&str, &str); 8] = [
    ("j", "Go to the next call"),
    ("k", "Go to the previous call"),
    ("o", "Open the call's own page"),
    ("n", "Write a note, which Escape leaves"),
    ("a", "Go to Approve, which Enter presses"),
    ("r", "Go to Reject, which Enter presses"),
    ("/", "Search"),
    ("?", "Show or hide this list"),
];

pub(in crate::serve) async fn show(
    State(app): State<App>,
    visitor: Visitor,
    Query(search): Query<Search>,
) -> Page {
    let store = app.store_for(&visitor);
    let inbox = checked_inbox(&store, &search).await?;
    let mut changed = store.changed_tools().await?;
    let waiting = inbox.waiting.len() + changed.len();
    let (calls, page) = find(&inbox, &search)?;
    changed.retain(|change| search.has_change(change));
    let found = calls.len() + changed.len();
    // Changed tools come before the oldest call.
    changed.truncate(if page.start == 0 { CARDS } else { 0 });

    let specs = Specs::load(&store).await?;
    let shown = &calls[page.clone()];
    let list = if search.is_compact() {
        rows(&changed, shown, &specs)
    } else {
        cards(&app, &visitor, &changed, shown, &specs).await?
    };
    let has_tenants = store.tenant().is_none()
        && inbox
            .waiting
            .iter()
            .any(|record| record.call.tenant.is_some());

    let content = html! {
        header.title data-poll {
            h1 { "Inbox" }
            p #summary data-live="swap" role="status" {
                @match waiting {
                    0 => "No question waits for an answer.",
                    1 => "One question waits for an answer.",
                    _ => { (view::number(waiting as u64)) " questions wait for an answer, oldest first." },
                }
                @if search.narrows() { " The search finds " (view::number(found as u64)) "." }
            }
            nav.switch aria-label="View" {
                @for (view, name) in [("", "Cards"), (COMPACT, "List")] {
                    @let other = search.with_view(view);
                    a href=(other.href(&[])) aria-current=[(other.is_compact() == search.is_compact()).then_some("true")] { (name) }
                }
            }
        }
        (search.form(has_tenants))
        div.card #shortcuts popover {
            h2 { "Shortcuts" }
            dl { @for (key, meaning) in SHORTCUTS { dt { kbd { (key) } } dd { (meaning) } } }
        }
        div.notices #troubles data-live="swap" { (troubles(&inbox, &specs)) }
        (list)
        div #rest data-live="swap" {
            @if waiting == 0 && inbox.unverified.is_empty() {
                (view::empty("All clear", html! {
                    "A call shows up here as soon as a rule with " code { "verdict = \"defer\"" } " pauses it. "
                    "See " a href="/tools" { "which rules reach each tool" } "."
                }))
            } @else if found == 0 && search.narrows() {
                (view::empty("Nothing matches", html! { "Each word must be somewhere in a call, and a filter must match exactly." }))
            }
            (paging(&search, &calls, page))
        }
    };
    view::framed(&app, &visitor, Section::Inbox, Some(waiting), content).await
}

/// The calls that a search finds, and which of them are on its page.
fn find<'a>(
    inbox: &'a Inbox,
    search: &Search,
) -> Result<(Vec<&'a ApprovalRecord>, Range<usize>), Problem> {
    let calls: Vec<_> = inbox
        .waiting
        .iter()
        .filter(|record| search.has_call(record))
        .collect();
    let page = search.page(&calls, if search.is_compact() { ROWS } else { CARDS })?;
    Ok((calls, page))
}

/// The store keeps the questions of a run that has verified once. So the runs on the page are checked again.
async fn checked_inbox(store: &Store, search: &Search) -> Result<Inbox, Problem> {
    let inbox = store.inbox().await?;
    let (calls, page) = find(&inbox, search)?;
    let runs: HashSet<RunId> = calls[page]
        .iter()
        .map(|record| record.call.run_id)
        .collect();
    let mut all_verify = true;
    for run in runs {
        all_verify &= store.verify_run(run).await.is_ok();
    }
    if all_verify {
        return Ok(inbox);
    }
    Ok(store.inbox().await?)
}

async fn cards(
    app: &App,
    visitor: &Visitor,
    changed: &[ChangedTool],
    calls: &[&ApprovalRecord],
    specs: &Specs,
) -> Result<Markup, Problem> {
    let mut cards: Vec<_> = changed
        .iter()
        .map(|change| changed_tools::card(change, visitor))
        .collect();
    for record in calls {
        let card = Card::load(app, visitor, record, specs).await?;
        let size = specs.size_within(&record.call, MAX_CARD as u64);
        let whole = size.map(|_| card.whole());
        let whole = whole.filter(|whole| whole.0.len() <= MAX_CARD);
        cards.push(whole.unwrap_or_else(|| card.stub()));
    }
    Ok(html! { div.stack #questions data-live="merge" { @for card in cards { (card) } } })
}

/// A row has no buttons, since it does not show all that would be approved.
fn rows(changed: &[ChangedTool], calls: &[&ApprovalRecord], specs: &Specs) -> Markup {
    html! {
        div.card { table.calls {
            thead { tr { th { "Call" } th { "Kind" } th { "Actor" } th { "Since" } } }
            tbody #questions data-live="merge" {
                @for change in changed {
                    tr id={ "q-" (changed_tools::element_id(change)) } tabindex="-1" {
                        td.lead { a.address href=(changed_tools::address(&change.server, &change.tool)) { code { strong { (Line(&change.tool)) } } " of " (Line(&change.server)) } }
                        td { (view::badge(Tone::Info, "Definition changed")) }
                        td {}
                        td.muted { (view::relative(change.changed_at)) }
                    }
                }
                @for ApprovalRecord { call, .. } in calls {
                    @let destinations = specs.destinations(call.definition);
                    tr id={ "q-" (call.id) } tabindex="-1" {
                        td.lead {
                            a.address href={ "/approvals/" (call.id) } { code { strong { (Line(&call.tool)) } } " " (view::gist(&call.args, destinations)) }
                            @if call.leak.is_some() { " " (view::badge(Tone::Bad, "private data")) }
                            @if !call.unvouched.is_empty() { " " (view::badge(Tone::Bad, "not vouched for")) }
                            @if warnings::has_look_alike(call, destinations) { " " (view::badge(Tone::Bad, "look-alike")) }
                        }
                        td { (cards::kind_badge(call.kind)) }
                        td { (Line(call.actor.as_ref().map_or("", |actor| &actor.id))) }
                        td.muted { (view::relative(call.created_at)) }
                    }
                }
            }
        } }
    }
}

fn paging(search: &Search, calls: &[&ApprovalRecord], page: Range<usize>) -> Markup {
    const TICK: Duration = Duration::from_millis(1);
    let older = calls[..page.start]
        .last()
        .map(|record| record.call.created_at.plus(TICK).to_string());
    let newer = calls
        .get(page.end)
        .map(|record| record.call.created_at.minus(TICK).to_string());
    html! {
        nav.pages aria-label="Pages" {
            @if let Some(before) = older {
                a.button href=(search.href(&[])) { "Oldest" }
                a.button rel="prev" href=(search.href(&[("before", &before)])) { (view::number(page.start as u64)) " older" }
            }
            @if let Some(after) = newer {
                a.button rel="next" href=(search.href(&[("after", &after)])) { (view::number((calls.len() - page.end) as u64)) " newer" }
            }
        }
    }
}

/// What people must hear of, though there is nothing to answer.
fn troubles(inbox: &Inbox, specs: &Specs) -> Markup {
    html! {
        @for failure in inbox.unverified.iter().take(CARDS) {
            p.notice.bad {
                strong { "A run does not verify, so its questions are not shown. " }
                (view::run_link(failure.run)) ": " (Line(&failure.problem))
            }
        }
        @if inbox.unverified.len() > CARDS {
            p.notice.bad { (inbox.unverified.len() - CARDS) " more do not verify. " code { "toolgate audit verify" } " lists them." }
        }
        @for ApprovalRecord { call, not_run, .. } in inbox.not_run.iter().rev().take(CARDS) {
            p.notice.wait {
                code { (Line(&call.tool)) } " (" (view::gist(&call.args, specs.destinations(call.definition)))
                ") was approved and could not run, in run " (view::run_link(call.run_id)) ": "
                (view::clipped(not_run.as_deref().unwrap_or_default(), MAX_CAUSE))
            }
        }
    }
}
