//! A run's events, in words.

use std::collections::HashMap;
use std::ops::Range;

use maud::{Markup, html};
use toolgate::Message;
use toolgate::record::{
    Body, CallId, CallResult, Choice, ClaimOutcome, Content, Ending, Entry, Evaluation, Event,
    Intercept, Judgement, Opinion, PendingKind, Thread,
};

use crate::serve::view::{self, Line, Lines, Tone};

/// How much of one value is shown. `toolgate audit export` gives all of it.
const MAX_TEXT: usize = 8000;

pub(super) struct Item {
    pub(super) tone: Tone,
    pub(super) title: Markup,
    pub(super) body: Markup,
}

fn item(tone: Tone, title: Markup, body: Markup) -> Option<Item> {
    Some(Item { tone, title, body })
}

fn note(tone: Tone, title: Markup) -> Option<Item> {
    item(tone, title, html! {})
}

pub(super) fn items(entries: &[Entry], shown: Range<usize>) -> Markup {
    let judged = entries.iter().filter_map(|entry| match &entry.event {
        Event::Decided(judged) => Some((judged.call, &*judged.tool)),
        _ => None,
    });
    let tools: HashMap<_, _> = judged.collect();
    html! {
        @for (index, entry) in shown.clone().zip(&entries[shown]) {
            @if let Some(Item { tone, title, body }) = describe(&entry.event, &tools) {
                li.(tone) id={ "e" (index) } {
                    header { div { (title) } time datetime=(entry.at) title=(entry.at) { (view::utc(entry.at, "%H:%M:%S")) } }
                    (body)
                }
            }
        }
    }
}

fn describe(event: &Event, tools: &HashMap<CallId, &str>) -> Option<Item> {
    let tool = |call: &CallId| html! { code { @if let Some(name) = tools.get(call) { (Line(name)) } @else { (call) } } };
    let within = |thread: &Thread| html! { @if let Some(call) = thread { span.muted { " in the sub-agent of " (tool(call)) } } };
    match event {
        // The page's heading tells of the start, and a question of the pause.
        Event::Started(_) | Event::Paused => None,
        Event::StateGiven { types } => note(
            Tone::Plain,
            html! { "It has its own " @for kind in types { code { (Line(&kind.name)) } " " } },
        ),
        Event::Briefed {
            thread,
            agent,
            instructions,
            ..
        } => item(
            Tone::Plain,
            html! { "Agent " strong { (Line(agent)) } " took over" (within(thread)) },
            html! { @if !instructions.is_empty() { (folded("Instructions", instructions)) } },
        ),
        Event::Prompted { thread, messages } => item(
            Tone::Info,
            html! { strong { "Prompt" } (within(thread)) },
            html! { @for each in messages { (message(each)) } },
        ),
        Event::Replied { thread, reply } => item(
            Tone::Plain,
            html! { strong { "Model" } (within(thread)) },
            message(&Message::Assistant(reply.clone())),
        ),
        Event::Disarmed { thread, text } => item(
            Tone::Wait,
            html! { "The next turn has made-up addresses, and was shown without them" (within(thread)) },
            quotation(text),
        ),
        Event::MarkedPrivate { call } => note(
            Tone::Plain,
            html! { (tool(call)) " marked its result as private" },
        ),
        Event::Corrected { thread, text, .. } => item(
            Tone::Wait,
            html! { "The answer was sent back" (within(thread)) },
            quotation(text),
        ),
        Event::Requested(call) => item(
            Tone::Plain,
            html! { "A client asked for " code { (Line(&call.name)) } },
            folded("Arguments", &call.arguments),
        ),
        Event::Decided(judged) => decision(judged),
        Event::Asked(call) => item(
            Tone::Wait,
            html! {
                @if call.kind == PendingKind::Approval { "A person was asked to approve " } @else { "A person was asked what became of " }
                (tool(&call.call))
            },
            html! { @for value in &call.unvouched { p.muted { "Nobody vouched for " code { (Line(value)) } } } },
        ),
        Event::Answered { call, answer, .. } | Event::PartlyApproved { call, answer, .. } => item(
            if matches!(answer.choice, Choice::Approved | Choice::Happened) {
                Tone::Good
            } else {
                Tone::Bad
            },
            html! { (tool(call)) " was " strong { (answer.choice) } " by " strong { (Line(&answer.by)) } },
            html! {
                @if let Some(note) = &answer.note { (quotation(note)) }
                @if let Some(args) = &answer.args { p { "With these arguments instead" } (view::arguments(args, usize::MAX)) }
                p.muted {
                    "Given " (view::minute(answer.at)) " UTC, known by " (answer.known_by)
                    @if answer.remember { ", for the rest of the session" }
                    @if answer.vouch { ", vouching for its destinations" }
                }
            },
        ),
        Event::Restored { at } => note(
            Tone::Bad,
            html! { "The store was put back from a backup on " (view::minute(*at)) " UTC, and what the run did after that backup is lost" },
        ),
        Event::Halted { call } => note(Tone::Wait, html! { (tool(call)) " was stopped by a halt" }),
        Event::Began { call } => note(Tone::Plain, html! { (tool(call)) " started" }),
        Event::Skipped { call, after } => note(
            Tone::Bad,
            html! { (tool(call)) " was not run, since " (tool(after)) " failed or was refused" },
        ),
        Event::Lost { call, cause } => note(
            Tone::Bad,
            html! { (tool(call)) " left no result: " (Line(cause)) },
        ),
        Event::Retried { call } => note(Tone::Wait, html! { (tool(call)) " is tried again" }),
        Event::Returned { call, result } => match result {
            CallResult::Output { value, .. } | CallResult::Delegated(value) => item(
                Tone::Plain,
                html! { (tool(call)) " returned" },
                block(&view::pretty(value)),
            ),
            CallResult::Error(error) => {
                item(Tone::Bad, html! { (tool(call)) " failed" }, block(error))
            }
            CallResult::Invalid(problem) => item(
                Tone::Bad,
                html! { (tool(call)) " was not a valid call" },
                block(problem),
            ),
        },
        Event::Exchanged(intercept) => exchange(intercept),
        Event::Accessed(access) => {
            note(Tone::Plain, html! { "File: " (Line(&access.to_string())) })
        }
        Event::Spawned(spawn) => note(Tone::Plain, html! { "Started " (Line(&spawn.to_string())) }),
        Event::Exited(exit) => note(Tone::Plain, html! { "The " (Line(&exit.to_string())) }),
        Event::Checked(evaluation) => claims(evaluation),
        Event::Resumed { policy, .. } => note(
            Tone::Plain,
            html! { "Resumed under policy " span.id { (Line(&policy.version)) } },
        ),
        Event::Finished { output } => item(
            Tone::Good,
            html! { strong { "Finished" } },
            html! { @if output.get() != "null" { (quotation(&view::pretty(output))) } },
        ),
        Event::Failed { error, resumable } => item(
            Tone::Bad,
            html! { strong { @if *resumable { "Stopped" } @else { "Failed" } } },
            block(error),
        ),
        Event::Cancelled { by } => note(
            Tone::Bad,
            html! { strong { "Cancelled" } " by " (Line(by)) },
        ),
        other => item(Tone::Plain, html! { "Event" }, block(&format!("{other:?}"))),
    }
}

fn message(message: &Message) -> Markup {
    html! {
        @match message {
            Message::User { text, images } => {
                (quotation(text))
                @if !images.is_empty() { p.muted { "Pictures: " (images.len()) } }
            },
            Message::Assistant(reply) => {
                @if reply.text.starts_with('{') { (block(&reply.text)) }
                @else if !reply.text.is_empty() { (quotation(&reply.text)) }
                @for call in &reply.calls { (folded(html! { "Asks for " (view::clipped(&call.name, 100)) }, &call.arguments)) }
            },
            Message::Tool(result) => (folded("An earlier tool result", &view::pretty(&result.content))),
        }
    }
}

fn decision(judged: &Judgement) -> Option<Item> {
    let ruling = &judged.ruling;
    let enforced = ruling.opinions.first().map(Opinion::verdict);
    let title = html! {
        (view::verdict(ruling.verdict)) " " code { strong { (Line(&judged.tool)) } } " "
        span.muted { (judged.call) " by " (Line(&judged.agent)) @if ruling.approval.is_some() { ", on a person's approval" } }
    };
    let body = html! {
        (view::arguments(&judged.args, MAX_TEXT))
        @for each in &ruling.opinions { (opinion(&each.gate, each)) }
        @if let Some(shadow) = ruling.shadow.as_ref().filter(|shadow| Some(shadow.verdict()) != enforced) {
            (opinion("shadow policy", shadow))
        }
    };
    item(ruling.verdict.into(), title, body)
}

fn opinion(gate: &str, opinion: &Opinion) -> Markup {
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

fn exchange(intercept: &Intercept) -> Option<Item> {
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
        span.muted { "by " (Line(&intercept.action_name)) " · " (intercept.duration_us / 1000) " ms" }
    };
    let body = html! {
        @if let Some(cause) = cause { p.muted { (Lines(cause)) } }
        @if let Some(request) = &intercept.request { (http_body("Request", request)) }
        @if let Some(response) = &intercept.response { (http_body("Response", response)) }
    };
    item(tone, title, body)
}

fn http_body(label: &str, body: &Body) -> Markup {
    let unit = if body.size == 1 { "byte" } else { "bytes" };
    let text = match &body.content {
        Some(Content::Json(json)) => view::pretty(json),
        Some(Content::Text(text) | Content::Base64(text)) => text.clone(),
        None => "The body was not kept.".to_owned(),
    };
    folded(
        format!("{label}, {} {unit}", view::number(body.size)),
        &text,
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
                p { (view::badge(tone(claim.result), claim.result.to_string())) " " code { (Line(&claim.action_name)) " " (Line(&claim.json_path)) } }
                @for (label, value) in [("Claimed", &claim.claimed), ("Recorded", &claim.recorded)] {
                    // As JSON, so that "5" and 5 differ.
                    div { h3 { (label) } (block(value.as_ref().map_or("nothing", |value| value.get()))) }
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

fn quotation(text: &str) -> Markup {
    html! { blockquote { (view::clipped(text, MAX_TEXT)) } }
}

fn block(text: &str) -> Markup {
    html! { pre { (view::clipped(text, MAX_TEXT)) } }
}

fn folded(summary: impl maud::Render, text: &str) -> Markup {
    html! { details { summary { (summary) } (block(text)) } }
}
