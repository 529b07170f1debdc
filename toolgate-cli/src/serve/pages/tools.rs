//! Each tool, with its side effects and what the rules make of its calls.

use axum::extract::State;
use maud::{Markup, html};
use toolgate::gate::policy::{RuleSummary, ToolCoverage};
use toolgate::journal::StoreError;
use toolgate::record::PolicyRef;
use toolgate::{Definition, Policy, ToolSpec, Verdict};

use super::Page;
use crate::serve::App;
use crate::serve::access::Visitor;
use crate::serve::view::{self, Line, Lines, Section};

pub(in crate::serve) async fn show(State(app): State<App>, visitor: Visitor) -> Page {
    let store = app.store_for(&visitor);
    let tools = match store.tools().await {
        Err(StoreError::Damaged(problem)) => Err(problem),
        other => Ok(other?),
    };
    let policy = app.guard.current_policy().await;
    let version = policy.version();
    let file = html! { code { (Line(&app.policy_file.to_string_lossy())) } };
    let content = html! {
        header.title {
            h1 { "Tools" }
            p {
                @if &*version == PolicyRef::BUILTIN { "The rules are the built-in ones" } @else { "The rules are version " span.id { (Line(&version)) } }
                @if store.tenant().is_none() { @if &*version == PolicyRef::BUILTIN { ", until there is a " } @else { " of " } (file) }
                ". The strictest one that matches wins. A runner with another policy, or with gates of its own, may decide otherwise."
            }
        }
        @match &tools {
            Err(problem) => p.notice.bad role="alert" { "The tools cannot be shown, since " (Line(problem)) ". A runner records it again when it next starts." },
            Ok(tools) if tools.is_empty() => (view::empty("No tools yet", html! { "A runner records its tools here the first time that an agent runs with them." })),
            Ok(tools) => div.stack { @for spec in tools { (tool(spec, policy)) } },
        }
    };
    view::framed(&app, &visitor, Section::Tools, None, content).await
}

fn tool(spec: &ToolSpec, policy: &Policy) -> Markup {
    // This server has no gate but its policy.
    let gates = policy.required_gates().join(", ");
    html! {
        article.card.halves.even id={ "tool-" (spec.name) } {
            section {
                h2 { a href=(view::href("/runs", &[("tool", &spec.name)])) title="Runs that called it" { code { (Line(&spec.name)) } } }
                p.muted { (Lines(&spec.description)) }
                p { (view::effects(&spec.side_effects)) }
            }
            section.rules {
                @if !gates.is_empty() {
                    (view::verdict(Verdict::Deny))
                    p { "every call through this server" small { "The policy requires " code { (Line(&gates)) } ", which this server cannot ask." } }
                    h3.across { "In a runner that has it, if it agrees" }
                }
                @match Definition::new(spec.clone()) {
                    Ok(tool) => (rules(&policy.coverage(&tool))),
                    Err(error) => p.muted.across { (Line(&error.to_string())) },
                }
            }
        }
    }
}

fn rules(coverage: &ToolCoverage) -> Markup {
    html! {
        @for rule in &coverage.rules {
            @let outcome = outcome(coverage, Some(rule));
            (view::verdict(outcome))
            p {
                (Line(&rule.name)) @if rule.guard { span.muted { ", a guard" } }
                @if let Some(when) = &rule.when { small { "when " code { (Lines(when)) } } }
                @if let Some(limit) = &rule.limit { small { "past " code { (Lines(limit)) } } }
                @if !rule.reason.is_empty() { small { (Lines(&rule.reason)) } }
                @if let Some(approvers) = &rule.approvers { small { "approvers: " code { (Lines(approvers)) } } }
                @if let Some(quorum) = rule.quorum { small { "approvals needed: " (quorum) } }
                @if outcome != rule.verdict { small { "It says " (rule.verdict) ", and something stricter always holds beside it." } }
            }
        }
        @if can_fall_to_default(coverage) {
            (view::verdict(outcome(coverage, None)))
            p.muted { @if coverage.rules.iter().all(only_narrows) { "by default, since no rule allows it" } @else { "if no rule matches" } }
        }
        @if coverage.requires_approval { p.muted.across { "The tool always needs approval." } }
    }
}

/// A guard, or a rule with a limit, does not set the default aside.
fn only_narrows(rule: &RuleSummary) -> bool {
    rule.guard || rule.limited
}

fn always_matches(rule: &RuleSummary) -> bool {
    rule.when.is_none() && !rule.limited
}

fn can_fall_to_default(coverage: &ToolCoverage) -> bool {
    coverage
        .rules
        .iter()
        .all(|rule| only_narrows(rule) || !always_matches(rule))
}

/// The mildest verdict that a call can get when `matching` matches it, or when only the default does.
fn outcome(coverage: &ToolCoverage, matching: Option<&RuleSummary>) -> Verdict {
    let rules = coverage.rules.iter();
    let own = match matching {
        None => coverage.default,
        Some(rule) if only_narrows(rule) => {
            let deciding = rules
                .clone()
                .filter(|rule| !only_narrows(rule))
                .map(|rule| rule.verdict);
            let mildest = deciding.fold(coverage.default, Verdict::min);
            rule.verdict.max(mildest)
        }
        Some(rule) => rule.verdict,
    };
    let certain = rules
        .filter(|rule| always_matches(rule))
        .map(|rule| rule.verdict);
    let approval = coverage.requires_approval.then_some(Verdict::Defer);
    certain.chain(approval).fold(own, Verdict::max)
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use toolgate::guard::OutsideCall;
    use toolgate::{Guard, Store};

    use super::*;

    /// Every rule here matches the one call, so each row must show the verdict that the call gets.
    #[tokio::test]
    async fn no_row_is_milder_than_what_a_call_gets() {
        let limit = "limit = { max = 1, sum = 'args.n', per = '1h' }";
        let spec = ToolSpec::new("pay", "", json!({"type": "object"}), &["payment"]);
        let tool = Definition::new(spec).unwrap();
        for rules in [
            format!("[[rule]]\nname = 'a'\nverdict = 'defer'\n{limit}"),
            format!("default = 'allow'\n[[rule]]\nname = 'a'\nverdict = 'defer'\n{limit}"),
            "[[guard]]\nname = 'a'\nverdict = 'defer'".into(),
            "[[rule]]\nname = 'a'\nverdict = 'allow'\n[[guard]]\nname = 'b'\nverdict = 'deny'".into(),
            "[[rule]]\nname = 'a'\nverdict = 'allow'\nwhen = 'args.n > 1'\n[[rule]]\nname = 'b'\nverdict = 'defer'".into(),
        ] {
            let policy = Policy::parse(&rules.replace("\nverdict", "\nside_effects = ['payment']\nverdict")).unwrap();
            let coverage = policy.coverage(&tool);
            let builder = Guard::builder().policy(policy).store(Store::memory().unwrap());
            let guard = builder.for_other_programs().build().await.unwrap();
            let mut call = OutsideCall::new("test", "pay");
            call.side_effects = Some(vec!["payment".into()]);
            call.args = Some(json!({"n": 5}));
            let ruling = guard.check(&call).await.unwrap().judged.ruling.clone();
            assert!(!ruling.is_fault(), "{ruling:?}");
            for rule in &coverage.rules {
                assert_eq!(outcome(&coverage, Some(rule)), ruling.verdict, "{rules}");
            }
        }
    }
}
