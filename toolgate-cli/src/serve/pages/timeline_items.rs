//! The items of a timeline that can be shown without the rest of their run.

use maud::{Markup, html};
use serde_json::Value;
use toolgate::record::{
    Body, ClaimOutcome, Compaction, Content, Ending, Evaluation, Intercept, Json, Judgement,
    Opinion,
};

use crate::serve::view::{self, Line, Lines, Tone};

/// How much of one value is shown. `toolgate audit export` gives all of it.
pub(super) const MAX_TEXT: usize = 8000;

pub(super) struct Item {
    pub(super) tone: Tone,
    pub(super) title: Markup,
    pub(super) body: Markup,
}

pub(super) fn item(tone: Tone, title: Markup, body: Markup) -> Option<Item> {
    Some(Item { tone, title, body })
}

pub(super) fn note(tone: Tone, title: Markup) -> Option<Item> {
    item(tone, title, html! {})
}

pub(super) fn compacted(compaction: &Compaction) -> Option<Item> {
    let window = &compaction.window;
    let title = html! {
        "The conversation was shortened to fit the " (view::number(window.tokens)) " tokens of " code { (Line(&window.model)) }
    };
    let body = html! {
        p.muted {
            "The model now gets tool output only from the latest " (compaction.outputs_kept) " messages, and "
            (view::number(compaction.output_limit as u64)) " bytes of each. This record keeps all of it."
        }
        @if let Some(summary) = &compaction.summary { (folded("The summary of earlier messages", block(&summary.text))) }
    };
    item(Tone::Plain, title, body)
}

pub(super) fn answer(output: &Json) -> Markup {
    match output.decode() {
        Ok(Value::Null) => html! {},
        Ok(Value::String(text)) => quotation(&text),
        _ => view::json(output, MAX_TEXT),
    }
}

pub(super) fn decision(judged: &Judgement, destinations: &[String]) -> Option<Item> {
    let ruling = &judged.ruling;
    let enforced = ruling.opinions.first().map(Opinion::verdict);
    let title = html! {
        (view::verdict(ruling.verdict)) " " code { strong { (Line(&judged.tool)) } } " "
        span.muted { (judged.call) " by " (Line(&judged.agent)) @if ruling.approval.is_some() { ", on a person's approval" } }
    };
    let body = html! {
        (view::arguments(&judged.args, destinations, MAX_TEXT))
        @for each in &ruling.opinions { (opinion(&each.gate, each)) }
        @if let Some(shadow) = ruling.shadow.as_ref().filter(|shadow| Some(shadow.verdict()) != enforced) {
            (opinion("shadow policy", shadow))
        }
    };
    item(ruling.verdict.into(), title, body)
}

pub(super) fn opinion(gate: &str, opinion: &Opinion) -> Markup {
    html! {
        p.muted {
            (Line(gate)) ": "
            @if let Some(decision) = opinion.decision() {
                (decision.verdict) @for rule in &decision.rules { " · " code { (Line(&rule.name)) } }
            } @else { "could not decide" }
            @if !opinion.reason().is_empty() { " · " (Lines(opinion.reason())) }
        }
    }
}

pub(super) fn exchange(intercept: &Intercept, by: Markup) -> Option<Item> {
    let (tone, outcome, cause) = match (&intercept.ending, intercept.status) {
        (Ending::Blocked(cause), _) => (Tone::Bad, "blocked".to_owned(), Some(cause)),
        (Ending::Failed(cause), _) => (Tone::Bad, "failed".to_owned(), Some(cause)),
        (_, Some(status @ ..400)) => (Tone::Plain, status.to_string(), None),
        (_, status) => (
            Tone::Wait,
            status.map_or("no answer".to_owned(), |status| status.to_string()),
            None,
        ),
    };
    let title = html! {
        (view::badge(tone, outcome)) " " code { (Line(&intercept.method)) " " (view::clipped(&intercept.url, 500)) } " "
        span.muted { "by " (by) " · " (intercept.duration_us / 1000) " ms" }
    };
    let body = html! {
        @if let Some(cause) = cause { p.muted { (Lines(cause)) } }
        @if let Some(request) = &intercept.request { (http_body("Request", request)) }
        @if let Some(response) = &intercept.response { (http_body("Response", response)) }
    };
    item(tone, title, body)
}

pub(super) fn http_body(label: &str, body: &Body) -> Markup {
    let unit = if body.size == 1 { "byte" } else { "bytes" };
    let content = match &body.content {
        Some(Content::Json(json)) => view::json(json, MAX_TEXT),
        Some(Content::Text(text) | Content::Base64(text)) => block(text),
        None => html! { p.muted { "The body was not kept." } },
    };
    folded(
        format!("{label}, {} {unit}", view::number(body.size)),
        content,
    )
}

pub(super) fn claims(evaluation: &Evaluation) -> Option<Item> {
    let tone = |outcome| match outcome {
        ClaimOutcome::Pass => Tone::Good,
        ClaimOutcome::Error => Tone::Wait,
        ClaimOutcome::Caught => Tone::Bad,
    };
    let body = html! {
        @for claim in &evaluation.per_claim {
            div.claim {
                p { (view::badge(tone(claim.result), claim.result.to_string())) " " code { (Line(&claim.action_name)) " " (Line(&claim.json_path)) } @if let Some(call) = claim.call { " " span.muted { (call) } } }
                @for (label, value) in [("Claimed", &claim.claimed), ("Recorded", &claim.recorded)] {
                    // As JSON, so that "5" and 5 differ.
                    div { small { (label) } (block(value.as_ref().map_or("nothing", |value| value.get()))) }
                }
                @if let Some(detail) = &claim.detail { p.muted { (Lines(detail)) } }
            }
        }
        @for error in &evaluation.errors { p.muted { (Lines(error)) } }
    };
    let overall = tone(evaluation.outcome);
    item(
        overall,
        html! { (view::badge(overall, evaluation.outcome.to_string())) " " strong { "Claims were checked" } },
        body,
    )
}

pub(super) fn quotation(text: &str) -> Markup {
    html! { blockquote { (view::clipped(text, MAX_TEXT)) } }
}

pub(super) fn block(text: &str) -> Markup {
    view::block(text, MAX_TEXT)
}

/// Text that is meant to be JSON, and may not be.
pub(super) fn json_text(text: &str) -> Markup {
    Json::parse(text).map_or_else(|_| block(text), |json| view::json(&json, MAX_TEXT))
}

pub(super) fn folded(summary: impl maud::Render, content: Markup) -> Markup {
    html! { details { summary { (summary) } (content) } }
}
