//! Each tool, with its side effects and the rules that reach it.

use axum::extract::State;
use maud::{Markup, html};
use toolgate::{Definition, Policy, ToolSpec};

use super::Page;
use crate::serve::App;
use crate::serve::access::Visitor;
use crate::serve::view::{self, Line, Lines, Section};

const MAX_DESCRIPTION: usize = 400;

pub(in crate::serve) async fn show(State(app): State<App>, visitor: Visitor) -> Page {
    let store = app.store_for(&visitor);
    let tools = store.tools().await?;
    let policy = app.guard.current_policy().await;
    let content = html! {
        header.title {
            h1 { "Tools" }
            p { "The rules are those of this server's policy, " span.id { (Line(&policy.version())) } ". The strictest one that matches wins." }
        }
        @if let Some(notice) = policy.edit_notice() { p.notice.bad role="alert" { (Lines(&notice)) } }
        @if tools.is_empty() {
            (view::empty("No tools yet", html! { "A runner records its tools here the first time that an agent runs with them." }))
        }
        div.stack { @for spec in &tools { (tool(spec, policy)) } }
    };
    view::framed(&app, &visitor, Section::Tools, None, content).await
}

fn tool(spec: &ToolSpec, policy: &Policy) -> Markup {
    html! {
        article.card.halves.even {
            section {
                h2 { a href={ "/runs?tool=" (spec.name) } title="Runs that called it" { code { (Line(&spec.name)) } } }
                p.muted { (view::clipped(&spec.description, MAX_DESCRIPTION)) }
                p { (view::effects(&spec.side_effects)) }
            }
            section.rules {
                @match Definition::new(spec.clone()).map(|tool| policy.coverage(&tool)) {
                    Ok(coverage) => {
                        @for rule in &coverage.rules {
                            (view::verdict(rule.verdict))
                            p {
                                (Line(&rule.name)) @if rule.guard { span.muted { ", a guard" } } @if rule.limited { span.muted { ", past its limit" } }
                                @if let Some(when) = &rule.when { small { "when " code { (Lines(when)) } } }
                            }
                        }
                        @if coverage.rules.iter().all(|rule| rule.when.is_some() || rule.limited || rule.guard) {
                            (view::verdict(coverage.default))
                            p.muted { @if coverage.rules.iter().all(|rule| rule.guard) { "by default, since no rule reaches it" } @else { "if no rule matches" } }
                        }
                        @if coverage.requires_approval {
                            (view::verdict(toolgate::Verdict::Defer))
                            p.muted { "at the least, since the tool always needs approval" }
                        }
                    },
                    Err(error) => { span {} p.muted { (Line(&error.to_string())) } },
                }
            }
        }
    }
}
