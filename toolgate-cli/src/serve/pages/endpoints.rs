//! The endpoint index: what tools and models may reach.

use axum::Form;
use axum::extract::State;
use axum::response::Redirect;
use maud::html;
use serde::Deserialize;
use toolgate::Endpoint;
use toolgate::journal::Role;

use super::Page;
use crate::serve::App;
use crate::serve::access::Visitor;
use crate::serve::problem::Problem;
use crate::serve::view::{self, Line, Section, Tone};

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
    let store = app.store_for(&visitor);
    let entries = store.endpoints().await?;
    let may_edit = visitor.role.includes(Role::Admin) && visitor.tenant.is_none();
    let content = html! {
        header.title {
            h1 { "Endpoints" }
            p { "A request leaves only if an active entry matches it and no revoked one does." }
        }
        @if may_edit {
            form.card.adding method="post" action="/endpoints/add" {
                label { "New entry" input.id name="endpoint" required spellcheck="false" autocapitalize="off" placeholder="GET https://api.example.com/v1/orders/{id}"; }
                button.primary { "Add" }
            }
        }
        @if entries.is_empty() {
            (view::empty("Nothing can be reached yet", html! {
                "A runner adds what its " code { "#[trusted_http]" } " clients declare when it starts, and an admin can add entries here."
            }))
        } @else {
            div.card { table {
                thead { tr { th { "Entry" } th { "State" } th { "Since" } @if may_edit { td {} } } }
                tbody { @for entry in &entries {
                    @let endpoint = entry.endpoint.to_string();
                    @let (tone, state, path, action) = match entry.revoked_at {
                        None => (Tone::Good, "active", "/endpoints/revoke", "Revoke"),
                        Some(_) => (Tone::Bad, "revoked", "/endpoints/add", "Restore"),
                    };
                    tr {
                        td.lead { code { (Line(&endpoint)) } }
                        td { (view::badge(tone, state)) }
                        td.muted.tight { (view::relative(entry.revoked_at.unwrap_or(entry.added_at))) }
                        @if may_edit { td.end { form method="post" action=(path) {
                            button.small name="endpoint" value=(endpoint) aria-label={ (action) " " (endpoint) } { (action) }
                        } } }
                    }
                } }
            } }
        }
    };
    view::framed(&app, &visitor, Section::Endpoints, None, content).await
}

pub(in crate::serve) async fn add(
    State(app): State<App>,
    visitor: Visitor,
    Form(named): Form<Named>,
) -> Result<Redirect, Problem> {
    app.store_for(&visitor)
        .add_endpoint(&named.parse()?)
        .await?;
    Ok(Redirect::to("/endpoints"))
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
