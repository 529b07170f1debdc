//! An MCP tool whose definition has changed: its card in the inbox, and the receipt for accepting it.

use std::collections::BTreeSet;

use axum::Form;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::Redirect;
use maud::{Markup, html};
use serde::Deserialize;
use serde_json::Value;
use toolgate::journal::{ChangedTool, Role, Token};
use toolgate::record::Digest;

use super::{Page, cards};
use crate::serve::App;
use crate::serve::access::Visitor;
use crate::serve::problem::Problem;
use crate::serve::view::{self, Line, Section, Tone};

#[derive(Deserialize)]
pub(in crate::serve) struct Named {
    server: String,
    tool: String,
}

#[derive(Deserialize)]
pub(in crate::serve) struct Shown {
    server: String,
    tool: String,
    digest: Digest,
}

pub(super) fn element_id(change: &ChangedTool) -> Digest {
    Digest::of(format!("{:?}", (&change.server, &change.tool, change.digest)).as_bytes())
}

pub(super) fn address(server: &str, tool: &str) -> String {
    view::href("/tools/pin", &[("server", server), ("tool", tool)])
}

pub(super) fn card(change: &ChangedTool, visitor: &Token) -> Markup {
    let definitions = [&change.old, &change.new]
        .into_iter()
        .filter_map(Value::as_object);
    let mut names: BTreeSet<_> = definitions.flat_map(|fields| fields.keys()).collect();
    names.retain(|name| change.old.get(name) != change.new.get(name));
    let address = address(&change.server, &change.tool);
    html! {
        article.card.question id={ "q-" (element_id(change)) } data-href=(address) tabindex="-1" {
            header {
                h2 { a.address href=(address) { code { (Line(&change.tool)) } } }
                (view::badge(Tone::Info, "Definition changed"))
                span.when { "MCP server " (Line(&change.server)) " · " (view::relative(change.changed_at)) }
            }
            div.halves.whole {
                p.muted { "What was " del { "removed" } " and " ins { "added" } " since it was pinned." }
                @for name in names {
                    section { p { code { (Line(name)) } } (difference(change.old.get(name), change.new.get(name))) }
                }
            }
            footer {
                @if visitor.role.includes(Role::Approver) {
                    form.actions method="post" action="/tools/accept" data-guard {
                        p.muted { "Until the change is accepted, each call of this tool waits for approval." }
                        input type="hidden" name="server" value=(change.server);
                        input type="hidden" name="tool" value=(change.tool);
                        input type="hidden" name="digest" value=(change.digest);
                        button.primary { "Accept the change" }
                    }
                } @else {
                    (cards::refusal(cards::NEEDS_ROLE))
                }
            }
        }
    }
}

fn difference(old: Option<&Value>, new: Option<&Value>) -> Markup {
    if let (Some(Value::String(old)), Some(Value::String(new))) = (old, new) {
        return view::diff(old, new);
    }
    let as_json =
        |value: Option<&Value>| value.map(|value| format!("{value:#}")).unwrap_or_default();
    view::diff(&as_json(old), &as_json(new))
}

pub(in crate::serve) async fn show_pin(
    State(app): State<App>,
    visitor: Visitor,
    Query(Named { server, tool }): Query<Named>,
) -> Page {
    let store = app.store_for(&visitor);
    let Some(pin) = store.pinned_tool(&server, &tool).await? else {
        let detail = format!("no MCP server named {server:?} has listed a tool named {tool:?}");
        return Err(Problem::new(StatusCode::NOT_FOUND, detail));
    };
    let mut changes = store.changed_tools().await?;
    changes.retain(|change| change.server == server && change.tool == tool);
    let content = html! {
        header.title { h1 { "MCP tool" } p { a href="/" { "Back to the inbox" } } }
        @match changes.first() {
            Some(change) => div.stack #questions { (card(change, &visitor)) },
            None => {
                p.notice.info.receipt role="status" tabindex="-1" {
                    code { strong { (Line(&tool)) } } " of " (Line(&server)) " has the definition that was "
                    @if let Some(by) = &pin.accepted_by { "accepted by " strong { (Line(by)) } } @else { "first seen" }
                    " at " (view::minute(pin.pinned_at)) " UTC."
                }
                (view::arguments(&pin.definition, &[], usize::MAX))
            },
        }
    };
    view::framed(&app, &visitor, Section::Inbox, None, content).await
}

pub(in crate::serve) async fn accept(
    State(app): State<App>,
    visitor: Visitor,
    Form(shown): Form<Shown>,
) -> Result<Redirect, Problem> {
    app.store_for(&visitor)
        .accept_tool(&shown.server, &shown.tool, shown.digest, &visitor.name)
        .await?;
    Ok(Redirect::to(&address(&shown.server, &shown.tool)))
}
