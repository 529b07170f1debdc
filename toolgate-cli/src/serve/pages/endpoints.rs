//! The endpoint index: what tools and models may reach.

use axum::Form;
use axum::extract::{Query, State};
use axum::response::{IntoResponse as _, Redirect, Response};
use maud::{Markup, html};
use serde::Deserialize;
use toolgate::Endpoint;
use toolgate::journal::{Change, EndpointEntry, LoggedChange};
use toolgate::record::Overlap;

use super::{Page, refused};
use crate::commands::endpoints::Standing;
use crate::serve::App;
use crate::serve::access::Visitor;
use crate::serve::problem::Problem;
use crate::serve::view::{self, Line, Section, Tone};

const MAX_HISTORY: usize = 20;

#[derive(Deserialize)]
pub(in crate::serve) struct Named {
    endpoint: String,
}

impl Named {
    fn parse(&self) -> Result<Endpoint, Problem> {
        self.endpoint.trim().parse().map_err(Problem::invalid)
    }
}

pub(in crate::serve) async fn show(State(app): State<App>, visitor: Visitor) -> Page {
    page(&app, &visitor, "", None).await
}

async fn page(app: &App, visitor: &Visitor, typed: &str, problem: Option<&Problem>) -> Page {
    let store = app.store_for(visitor);
    let entries = store.endpoints().await?;
    // An operator's name is not for a tenant.
    let mut history = if store.tenant().is_none() {
        store.changes().await?
    } else {
        Vec::new()
    };
    history.retain(|logged| {
        matches!(
            logged.change,
            Change::EndpointAdded(_) | Change::EndpointRevoked(_) | Change::EndpointRemoved(_)
        )
    });
    let may_edit = visitor.is_operator();
    let content = html! {
        header.title {
            h1 { "Endpoints" }
            p { "A request leaves only if an active entry matches it and no revoked one does." }
        }
        @if let Some(problem) = problem { (view::problem(&problem.detail)) }
        @if may_edit {
            form.card.adding method="post" action="/endpoints/add" {
                label { "New entry" input.id name="endpoint" value=(typed) required spellcheck="false" autocapitalize="off" placeholder="GET https://api.example.com/v1/orders/{id}"; }
                button.primary { "Add" }
            }
        }
        @if entries.is_empty() {
            (view::empty("Nothing can be reached yet", html! {
                "A runner adds what its " code { "#[trusted_http]" } " clients declare when it starts, and an admin can add entries here."
            }))
        } @else {
            div.card { table {
                thead { tr { th { "Entry" } th { "State" } th { "Since" } @if may_edit { th.end { "Change" } } } }
                tbody { @for entry in &entries { (row(entry, &entries, &history, may_edit)) } }
            } }
        }
        @if !history.is_empty() {
            section.card.panel.history {
                h2 { "Latest changes" }
                ul { @for logged in history.iter().rev().take(MAX_HISTORY) {
                    li {
                        (author(logged)) " " (Line(&logged.change.to_string())) " " span.muted { (view::minute(logged.at)) " UTC" }
                        @if let Some(problem) = &logged.problem { " " (view::badge(Tone::Bad, "does not verify")) small { (Line(problem)) } }
                    }
                } }
            }
        }
    };
    view::framed(app, visitor, Section::Endpoints, None, content).await
}

fn author(logged: &LoggedChange) -> Markup {
    html! { strong { (Line(logged.by.as_ref().map_or("Someone whose name is not on record", |by| &by.name))) } }
}

fn row(
    entry: &EndpointEntry,
    all: &[EndpointEntry],
    history: &[LoggedChange],
    may_edit: bool,
) -> Markup {
    let endpoint = entry.endpoint.to_string();
    let standing = Standing::of(entry, all);
    let tone = match standing {
        Standing::Active => Tone::Good,
        Standing::PartlyBlocked(_) => Tone::Wait,
        Standing::Blocked(_) | Standing::Revoked => Tone::Bad,
    };
    let revocation = Change::EndpointRevoked(entry.endpoint.clone());
    let revoked = history
        .iter()
        .find(|logged| Some(logged.at) == entry.revoked_at && logged.change == revocation);
    let link = |path: &str, action: &str| {
        html! { a.button.small href=(view::href(path, &[("endpoint", &endpoint)])) aria-label={ (action) " " (endpoint) } { (action) } }
    };
    html! {
        tr {
            td.lead {
                code { (Line(&endpoint)) }
                @if let Some(blocker) = standing.blocker() { small { "by the revoked entry " code { (Line(&blocker.to_string())) } } }
                @if let Some(logged) = revoked { small { "revoked by " (author(logged)) } }
            }
            td { (view::badge(tone, standing.as_str())) }
            td.muted.tight { (view::relative(entry.revoked_at.unwrap_or(entry.added_at))) }
            @if may_edit { td.end { div.controls {
                @if entry.revoked_at.is_some() {
                    form method="post" action="/endpoints/add" data-guard {
                        button.small name="endpoint" value=(endpoint) aria-label={ "Restore " (endpoint) } { "Restore" }
                    }
                } @else {
                    (link("/endpoints/revoke", "Revoke"))
                }
                (link("/endpoints/remove", "Remove"))
            } } }
        }
    }
}

pub(in crate::serve) async fn confirm_revoke(
    State(app): State<App>,
    visitor: Visitor,
    Query(named): Query<Named>,
) -> Page {
    let endpoint = named.parse()?;
    let others = overlapped(&app.store_for(&visitor).endpoints().await?, &endpoint);
    let effects = html! {
        p { "Every request that it matches is blocked within a second, whatever other entries allow." }
        @if let Some(others) = others { div.notice.wait { strong { "It also blocks these active entries" } (others) } }
    };
    confirm(&app, &visitor, "Revoke", &endpoint, effects).await
}

pub(in crate::serve) async fn confirm_remove(
    State(app): State<App>,
    visitor: Visitor,
    Query(named): Query<Named>,
) -> Page {
    let endpoint = named.parse()?;
    let entries = app.store_for(&visitor).endpoints().await?;
    let is_revoked = entries
        .iter()
        .any(|entry| entry.endpoint == endpoint && entry.revoked_at.is_some());
    let freed = overlapped(&entries, &endpoint).filter(|_| is_revoked);
    let effects = html! {
        p { "It will neither allow nor block anything. A client that declares it adds it again when it next starts, so revoke it to keep it out." }
        @if let Some(freed) = freed { div.notice.wait { strong { "It will no longer block these entries" } (freed) } }
    };
    confirm(&app, &visitor, "Remove", &endpoint, effects).await
}

/// The other active entries that a revocation of `endpoint` reaches, if there are any.
fn overlapped(entries: &[EndpointEntry], endpoint: &Endpoint) -> Option<Markup> {
    let others = entries
        .iter()
        .filter(|entry| entry.revoked_at.is_none() && entry.endpoint != *endpoint);
    let mut reached: Vec<_> = others
        .map(|entry| (&entry.endpoint, entry.endpoint.blocked_by(endpoint)))
        .collect();
    reached.retain(|(_, overlap)| *overlap != Overlap::None);
    (!reached.is_empty()).then(|| {
        html! { ul { @for (other, overlap) in reached {
            li { code { (Line(&other.to_string())) } @if overlap == Overlap::Part { ", in part" } }
        } } }
    })
}

async fn confirm(
    app: &App,
    visitor: &Visitor,
    action: &str,
    endpoint: &Endpoint,
    effects: Markup,
) -> Page {
    let endpoint = endpoint.to_string();
    let content = html! {
        header.title { h1 { (action) " this entry?" } }
        div.card.panel.confirm {
            p { code { strong { (Line(&endpoint)) } } }
            (effects)
            p.muted { "The log of changes will have it under your name, " (Line(&visitor.name)) "." }
            form.actions method="post" action={ "/endpoints/" (action.to_lowercase()) } data-guard {
                a.button href="/endpoints" { "Cancel" }
                button.danger name="endpoint" value=(endpoint) { (action) }
            }
        }
    };
    view::framed(app, visitor, Section::Endpoints, None, content).await
}

pub(in crate::serve) async fn add(
    State(app): State<App>,
    visitor: Visitor,
    Form(named): Form<Named>,
) -> Result<Response, Problem> {
    let endpoint = match named.parse() {
        Ok(endpoint) => endpoint,
        Err(problem) => {
            return refused(
                &problem,
                page(&app, &visitor, &named.endpoint, Some(&problem)).await,
            );
        }
    };
    app.store_for(&visitor).add_endpoint(&endpoint).await?;
    Ok(Redirect::to("/endpoints").into_response())
}

pub(in crate::serve) async fn revoke(
    State(app): State<App>,
    visitor: Visitor,
    Form(named): Form<Named>,
) -> Result<Redirect, Problem> {
    app.store_for(&visitor)
        .revoke_endpoint(&named.parse()?)
        .await?;
    Ok(Redirect::to("/endpoints"))
}

pub(in crate::serve) async fn remove(
    State(app): State<App>,
    visitor: Visitor,
    Form(named): Form<Named>,
) -> Result<Redirect, Problem> {
    app.store_for(&visitor)
        .remove_endpoint(&named.parse()?)
        .await?;
    Ok(Redirect::to("/endpoints"))
}
