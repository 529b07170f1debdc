//! A run's events, in words.

use std::collections::HashMap;
use std::ops::Range;

use maud::{Markup, html};
use toolgate::Message;
use toolgate::journal::{Inspection, Trouble};
use toolgate::record::{
    Answer, CallId, CallResult, Choice, Entry, Event, ExitStatus, Judgement, PendingKind, Reply,
    Thread, Timestamp,
};

use super::cards::Specs;
use super::timeline_items::{
    Item, MAX_TEXT, answer, block, claims, compacted, decision, exchange, folded, item, json_text,
    note, quotation,
};
use crate::serve::view::{self, Address, Line, Lines, Tone};

/// A page ends after the event that takes it past this many bytes.
const MAX_PAGE: usize = 2 << 20;
/// How many levels of sub-agents are set further in.
const MAX_INDENT: usize = 3;
const MAX_NAME: usize = 100;

pub(super) struct Timeline<'a> {
    run: &'a Inspection,
    specs: &'a Specs,
    /// For each call, every decision on it with its position.
    decisions: HashMap<CallId, Vec<(usize, &'a Judgement)>>,
    /// For each event, the calls that it asks for.
    requests: HashMap<usize, Vec<CallId>>,
    is_clean: bool,
}

impl<'a> Timeline<'a> {
    pub(super) fn new(run: &'a Inspection, specs: &'a Specs) -> Self {
        let mut timeline = Self {
            run,
            specs,
            decisions: HashMap::new(),
            requests: HashMap::new(),
            is_clean: run.problem.is_none(),
        };
        for (index, entry) in run.entries.iter().enumerate() {
            let Some(Entry { event, .. }) = entry else {
                continue;
            };
            timeline.is_clean &= Trouble::of(event).is_none();
            if let Event::Decided(judged) = event {
                timeline
                    .decisions
                    .entry(judged.call)
                    .or_default()
                    .push((index, judged));
            }
        }
        for (id, call) in &run.calls {
            timeline.requests.entry(call.event).or_default().push(*id);
        }
        timeline
    }

    /// As many of the `wanted` events as fit a page, and the position of the first that is not among them.
    pub(super) fn items(&self, wanted: Range<usize>) -> (Markup, usize) {
        let mut items = html! {};
        for index in wanted.clone() {
            if items.0.len() > MAX_PAGE {
                return (items, index);
            }
            items.0 += &self.entry(index).0;
        }
        (items, wanted.end)
    }

    fn entry(&self, index: usize) -> Markup {
        let entry = self.run.entries[index].as_ref();
        let is_changed = self.run.changed_event == Some(index);
        let described = match entry {
            None => note(Tone::Bad, html! { strong { "This event does not read" } }),
            Some(entry) => self.describe(index, entry),
        };
        let described = described.or_else(|| {
            note(Tone::Bad, html! { "The run began or paused" }).filter(|_| is_changed)
        });
        let Some(Item { tone, title, body }) = described else {
            return html! {};
        };
        let thread = entry.and_then(|entry| self.thread_of(&entry.event));
        let parents = std::iter::successors(thread, |call| self.run.calls.get(call)?.thread);
        let indent = match parents.take(MAX_INDENT).count() {
            0 => String::new(),
            depth => format!("nested nested-{depth}"),
        };
        html! {
            li.(if is_changed { Tone::Bad } else { tone }).(indent) id={ "e" (index) } {
                header {
                    div { (title) }
                    a.at href={ "?from=" (index) "#e" (index) } { "#" (index) @if let Some(entry) = entry { " · " (view::second(happened_at(entry))) } }
                }
                @if let Some(parent) = thread { small { "In the sub-agent of " (self.name(parent, index)) } }
                @if is_changed { p.notice.bad { strong { "The record stops verifying at this event." } } }
                (body)
            }
        }
    }

    /// The conversation that an event belongs to.
    fn thread_of(&self, event: &Event) -> Thread {
        let call = match event {
            Event::Briefed { thread, .. }
            | Event::Prompted { thread, .. }
            | Event::Replied { thread, .. }
            | Event::Disarmed { thread, .. }
            | Event::Compacted { thread, .. }
            | Event::Spent { thread, .. }
            | Event::Corrected { thread, .. } => return *thread,
            Event::Decided(judged) => judged.call,
            Event::Asked(pending) => pending.call,
            Event::Exchanged(exchange) => exchange.call?,
            Event::Accessed(access) => access.call,
            Event::Spawned(spawn) => spawn.call?,
            Event::Exited(exit) => exit.call?,
            Event::PartlyApproved { call, .. }
            | Event::Answered { call, .. }
            | Event::Began { call }
            | Event::ReadOn { call, .. }
            | Event::Halted { call }
            | Event::Repeated { call, .. }
            | Event::Skipped { call, .. }
            | Event::Lost { call, .. }
            | Event::Retried { call }
            | Event::MarkedPrivate { call }
            | Event::Undelivered { call, .. }
            | Event::Returned { call, .. } => *call,
            _ => return None,
        };
        self.run.calls.get(&call)?.thread
    }

    /// The latest decision on a call as of an event. An edit changes its arguments.
    fn decision_on(&self, call: CallId, index: usize) -> Option<&'a Judgement> {
        let mut decisions = self.decisions.get(&call)?.iter().rev();
        Some(decisions.find(|(at, _)| *at <= index)?.1)
    }

    /// A call's tool and id.
    fn name(&self, call: CallId, index: usize) -> Markup {
        let requested = self.run.calls.get(&call).map(|call| &*call.request.name);
        let tool = self
            .decision_on(call, index)
            .map(|judged| &*judged.tool)
            .or(requested);
        html! {
            @if let Some(tool) = tool { code { (Line(view::split(tool, MAX_NAME).0)) } " " }
            span.muted { (call) }
        }
    }

    /// The same with its main arguments, which tell it from another call of that tool.
    fn call(&self, call: CallId, index: usize) -> Markup {
        let judged = self.decision_on(call, index);
        let judged =
            judged.filter(|judged| judged.args.as_object().is_some_and(|args| !args.is_empty()));
        html! {
            (self.name(call, index))
            @if let Some(judged) = judged { " (" (view::gist(&judged.args, self.specs.destinations(judged.definition))) ")" }
        }
    }

    /// An answer to a question about `call`, as of an event.
    pub(super) fn answer(&self, call: CallId, answer: &Answer, index: usize, then: Markup) -> Item {
        let judged = self.decision_on(call, index);
        let destinations =
            judged.map_or(&[][..], |judged| self.specs.destinations(judged.definition));
        let is_yes = matches!(answer.choice, Choice::Approved | Choice::Happened);
        Item {
            tone: if is_yes { Tone::Good } else { Tone::Bad },
            title: html! {
                (self.call(call, index)) " was "
                strong { @if answer.args.is_some() { "edited and " } (answer.choice) } " by " strong { (Line(&answer.by)) }
            },
            body: html! {
                @if let Some(note) = &answer.note { blockquote { (Lines(note)) } }
                @if let Some(args) = &answer.args { p { "With these arguments instead" } (view::arguments(args, destinations, usize::MAX)) }
                p.muted {
                    "Known by " (answer.known_by)
                    @if !answer.meets.is_empty() { ", as an approver for " (Line(&answer.meets.join(", "))) }
                    @if answer.remember { ", for the rest of the session" }
                    @if answer.vouch { ", vouching for its destinations" }
                    ". " (then)
                }
            },
        }
    }

    fn reply(&self, reply: &Reply, ids: &[CallId]) -> Markup {
        html! {
            @if reply.text.starts_with('{') { (json_text(&reply.text)) }
            @else if !reply.text.is_empty() { (quotation(&reply.text)) }
            @for (at, call) in reply.calls.iter().enumerate() {
                @let summary = html! { "Asks for " (view::clipped(&call.name, MAX_NAME)) @if let Some(id) = ids.get(at) { " " (id) } };
                (folded(summary, json_text(&call.arguments)))
            }
        }
    }

    fn message(&self, message: &Message) -> Markup {
        html! {
            @match message {
                Message::User { text, images, outside } => {
                    @if *outside { p.muted { "Outside text, which vouches for nothing:" } }
                    (quotation(text))
                    @if !images.is_empty() { p.muted { "Pictures: " (images.len()) } }
                },
                Message::Assistant(reply) => (self.reply(reply, &[])),
                Message::Tool(result) => (folded("An earlier tool result", view::json(&result.content, MAX_TEXT))),
            }
        }
    }

    fn describe(&self, index: usize, Entry { at, event }: &Entry) -> Option<Item> {
        let tool = |call: &CallId| self.call(*call, index);
        let requested = self.requests.get(&index).map_or(&[][..], Vec::as_slice);
        match event {
            // The page's heading tells of the start, and a question of the pause.
            Event::Started(_) | Event::Paused => None,
            Event::StateGiven { types } => note(
                Tone::Plain,
                html! { "It has its own " @for kind in types { code { (Line(&kind.name)) } " " } },
            ),
            Event::Briefed {
                agent,
                instructions,
                ..
            } => item(
                Tone::Plain,
                html! { "Agent " strong { (Line(agent)) } " took over" },
                html! { @if !instructions.is_empty() { (folded("Instructions", block(instructions))) } },
            ),
            Event::Prompted { messages, .. } => item(
                Tone::Info,
                html! { strong { "Prompt" } },
                html! { @for each in messages { (self.message(each)) } },
            ),
            Event::Replied { reply, .. } => item(
                Tone::Plain,
                html! { strong { "Model" } },
                self.reply(reply, requested),
            ),
            Event::Disarmed { text, .. } => item(
                Tone::Wait,
                html! { "The next turn has made-up addresses, and was shown without them" },
                quotation(text),
            ),
            Event::Interjected { messages, .. } => item(
                Tone::Info,
                html! { strong { "Prompt" } ", while calls waited for a person" },
                html! { @for each in messages { (self.message(each)) } },
            ),
            Event::Responded { output } => item(
                Tone::Plain,
                html! { strong { "Answered" } ", and calls still wait" },
                answer(output),
            ),
            Event::Compacted { compaction, .. } => compacted(compaction),
            Event::ReadOn { call, text } => item(
                Tone::Plain,
                html! { (self.name(*call, index)) " read more of an earlier output" },
                folded("What it read", block(text)),
            ),
            Event::Spent { model, cost, .. } => note(
                Tone::Plain,
                html! { "A request to " code { (Line(model)) } @if let Some(cost) = cost { " cost " (cost) } @else { " has no price" } },
            ),
            Event::MarkedPrivate { call } => note(
                Tone::Plain,
                html! { (tool(call)) " marked its result as private" },
            ),
            Event::Corrected { text, .. } => item(
                Tone::Wait,
                html! { "The answer was sent back" },
                quotation(text),
            ),
            Event::Requested(call) => item(
                Tone::Plain,
                html! { "A client asked for " code { (view::clipped(&call.name, MAX_NAME)) } @for id in requested { " " span.muted { (id) } } },
                folded("Arguments", json_text(&call.arguments)),
            ),
            Event::Repeated { call, .. } => note(
                Tone::Plain,
                html! { "A client asked again for " (tool(call)) },
            ),
            Event::Undelivered { call, .. } => note(
                Tone::Wait,
                html! { "The result of " (tool(call)) " did not reach its client" },
            ),
            Event::Decided(judged) => decision(judged, self.specs.destinations(judged.definition)),
            Event::Asked(call) => item(
                Tone::Wait,
                html! {
                    @if call.kind == PendingKind::Approval { "A person was asked to approve " } @else { "A person was asked what became of " }
                    (tool(&call.call)) " " a href={ "/approvals/" (call.id) } { "Open the question" }
                },
                html! { @for value in &call.unvouched { p.muted { "Nobody vouched for " code { (Address(value)) } } } },
            ),
            Event::Answered { call, answer, .. } | Event::PartlyApproved { call, answer, .. } => {
                let then = html! { "The run took it up at " (view::second(*at)) "." };
                Some(self.answer(*call, answer, index, then))
            }
            Event::Restored { at } => note(
                Tone::Bad,
                html! { "The store was put back from a backup on " (view::minute(*at)) " UTC, and what the run did after that backup is lost" },
            ),
            Event::Halted { call } => {
                note(Tone::Wait, html! { (tool(call)) " was stopped by a halt" })
            }
            Event::Began { call } => note(Tone::Plain, html! { (tool(call)) " started" }),
            Event::Skipped { call, after } => note(
                Tone::Bad,
                html! { (tool(call)) " was not run, since " (tool(after)) " failed, was refused or still waited" },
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
                    view::json(value, MAX_TEXT),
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
            Event::Exchanged(intercept) => {
                let by = intercept.call.map_or_else(
                    || html! { (Line(&intercept.action_name)) },
                    |call| self.name(call, index),
                );
                exchange(intercept, by)
            }
            Event::Accessed(access) => note(
                if access.error.is_some() {
                    Tone::Wait
                } else {
                    Tone::Plain
                },
                html! { (self.name(access.call, index)) " used a file: " (Line(&access.to_string())) },
            ),
            Event::Spawned(spawn) => note(
                Tone::Plain,
                html! { @if let Some(call) = spawn.call { (self.name(call, index)) " started " } @else { "Started " } (Line(&spawn.to_string())) },
            ),
            Event::Exited(exit) => note(
                if exit.status == ExitStatus::Code(0) {
                    Tone::Plain
                } else {
                    Tone::Wait
                },
                html! { @if let Some(call) = exit.call { (self.name(call, index)) ": the " } @else { "The " } (Line(&exit.to_string())) },
            ),
            Event::Checked(evaluation) => claims(evaluation),
            Event::Resumed { policy, .. } => note(
                Tone::Plain,
                html! { "Resumed under policy " span.id { (Line(&policy.version)) } },
            ),
            Event::Finished { output } => item(
                if self.is_clean {
                    Tone::Good
                } else {
                    Tone::Plain
                },
                html! { strong { "Finished" } },
                answer(output),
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
}

/// An answer is recorded in its run only when a worker takes it up, which may be hours after it was given.
fn happened_at(entry: &Entry) -> Timestamp {
    match &entry.event {
        Event::Answered { answer, .. } | Event::PartlyApproved { answer, .. } => answer.at,
        _ => entry.at,
    }
}
