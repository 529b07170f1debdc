//! The stop button.

use axum::Form;
use axum::extract::State;
use axum::response::Redirect;
use maud::html;
use serde::Deserialize;
use toolgate::journal::HaltScope;

use super::{Page, given};
use crate::serve::App;
use crate::serve::access::Visitor;
use crate::serve::problem::Problem;
use crate::serve::view::{self, Line, Lines, Section};

/// The form as a browser sends it, in which a field that is not set is blank.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::serve) struct Order {
    agent: String,
    tool: String,
    reason: String,
}

impl Order {
    fn scope(&self) -> HaltScope {
        let mut scope = HaltScope::everything();
        if let Some(agent) = given(&self.agent) {
            scope = scope.agent(agent);
        }
        if let Some(tool) = given(&self.tool) {
            scope = scope.tool(tool);
        }
        scope
    }
}

pub(in crate::serve) async fn show(State(app): State<App>, visitor: Visitor) -> Page {
    let halts = app.store_for(&visitor).halts().await?;
    let content = html! {
        header.title {
            h1 { "Halt" }
            p { "A halt keeps new effects from starting, on every worker within a second. Reads go on, and an effect that is running finishes." }
        }
        @if halts.is_empty() {
            (view::empty("Nothing is halted", html! { "An admin can halt every effect, or those of one agent or tool." }))
        } @else if visitor.tenant.is_none() {
            // An operator's name and reason are not for a tenant.
            div.card { table {
                thead { tr { th { "Halted" } th { "By" } th { "Since" } @if visitor.is_operator() { th.end { "Change" } } } }
                tbody { @for halt in &halts {
                    tr {
                        td.lead { p.sentence { (Line(&halt.scope.to_string())) } @if let Some(reason) = &halt.reason { small { (Lines(reason)) } } }
                        td { (Line(&halt.by)) }
                        td.muted.tight { (view::relative(halt.since)) }
                        @if visitor.is_operator() { td.end { form method="post" action="/halt/lift" data-guard {
                            input type="hidden" name="agent" value=[&halt.scope.agent];
                            input type="hidden" name="tool" value=[&halt.scope.tool];
                            button.small { @if halt.scope == HaltScope::everything() { "Lift every halt" } @else { "Lift" } }
                        } } }
                    }
                } }
            } }
        }
        @if visitor.is_operator() {
            form.card.filters.halting method="post" action="/halt" data-guard {
                label { "Agent" input name="agent" placeholder="Every agent"; }
                label { "Tool" input name="tool" placeholder="Every tool"; }
                label { "Reason" input name="reason" required; }
                div { button.danger { "Halt" } }
            }
        }
    };
    view::framed(&app, &visitor, Section::Halt, None, content).await
}

pub(in crate::serve) async fn halt(
    State(app): State<App>,
    visitor: Visitor,
    Form(order): Form<Order>,
) -> Result<Redirect, Problem> {
    app.store_for(&visitor)
        .halt(order.scope(), given(&order.reason))
        .await?;
    Ok(Redirect::to("/halt"))
}

pub(in crate::serve) async fn lift(
    State(app): State<App>,
    visitor: Visitor,
    Form(order): Form<Order>,
) -> Result<Redirect, Problem> {
    app.store_for(&visitor).lift_halt(order.scope()).await?;
    Ok(Redirect::to("/halt"))
}
