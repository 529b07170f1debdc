//! A run's events, a line for each.

use toolgate::record::{
    CallResult, Ending, Entry, Event, Intercept, Judgement, Message, Opinion, ToolCall,
};

use crate::output::Table;

/// Longer text is cut. `--json` has all of it.
const MAX_DETAIL: usize = 400;

pub(super) fn table(entries: &[Entry]) -> Table<3> {
    let mut table = Table::new(["TIME", "EVENT", "DETAIL"], "It has no events.");
    for entry in entries {
        let (name, mut detail) = describe(&entry.event);
        if let Some((end, _)) = detail.char_indices().nth(MAX_DETAIL) {
            detail.replace_range(end.., "… (cut; see --json)");
        }
        table.row([&entry.at, &name, &detail]);
    }
    table
}

fn describe(event: &Event) -> (&'static str, String) {
    match event {
        Event::Started(start) => ("started", format!("under policy {}", start.policy.version)),
        Event::StateGiven { types } => (
            "state",
            types
                .iter()
                .map(|kind| &*kind.name)
                .collect::<Vec<_>>()
                .join(", "),
        ),
        Event::Briefed {
            agent,
            instructions,
            ..
        } => ("briefed", format!("{agent}: {instructions}")),
        Event::Prompted { messages, .. } => (
            "prompted",
            messages
                .iter()
                .map(describe_message)
                .collect::<Vec<_>>()
                .join(" | "),
        ),
        Event::Interjected { messages, .. } => {
            let messages: Vec<_> = messages.iter().map(describe_message).collect();
            ("interjected", messages.join(" | "))
        }
        Event::Responded { output } => ("responded", output.to_text().into_owned()),
        Event::Compacted { compaction, .. } => {
            let mut text = format!("to fit {} tokens", compaction.window.tokens);
            if let Some(summary) = &compaction.summary {
                text += &format!(", with the summary: {}", summary.text);
            }
            ("compacted", text)
        }
        Event::ReadOn { call, text } => ("read on", format!("{call} {text}")),
        Event::Spent { model, cost, .. } => match cost {
            Some(cost) => ("spent", format!("{cost} on {model}")),
            None => ("spent", format!("{model} has no price")),
        },
        Event::Replied { reply, .. } => (
            "replied",
            describe_message(&Message::Assistant(reply.clone())),
        ),
        Event::Disarmed { text, .. } => ("disarmed", format!("the next turn is shown as: {text}")),
        Event::MarkedPrivate { call } => ("private", format!("the result of {call}")),
        Event::Corrected { text, .. } => ("corrected", text.clone()),
        Event::Requested(call) => ("requested", describe_call(call)),
        Event::Decided(judged) => ("decided", describe_decision(judged)),
        Event::Asked(pending) => (
            "asked",
            format!("{} {} waits as {}", pending.call, pending.tool, pending.id),
        ),
        Event::Answered { call, answer, .. } | Event::PartlyApproved { call, answer, .. } => {
            let mut text = format!("{call} {} by {}", answer.choice, answer.by);
            if let Some(note) = &answer.note {
                text += &format!(": {note}");
            }
            if let Some(args) = &answer.args {
                text += &format!(", edited to {args}");
            }
            if answer.vouch {
                text += ", vouching for its destinations";
            }
            ("answered", format!("{text} (known by {})", answer.known_by))
        }
        Event::Restored { at } => (
            "restored",
            format!("the store was put back from a backup at {at}"),
        ),
        Event::Halted { call } => ("halted", call.to_string()),
        Event::Began { call } => ("began", call.to_string()),
        Event::Repeated { call, id } => ("repeated", format!("{call} as {id}")),
        Event::Undelivered { call, .. } => ("undelivered", format!("{call} is kept for a repeat")),
        Event::Skipped { call, after } => {
            ("skipped", format!("{call} since {after} had not succeeded"))
        }
        Event::Lost { call, cause } => ("lost", format!("{call} {cause}")),
        Event::Retried { call } => ("retried", call.to_string()),
        Event::Returned { call, result } => match result {
            CallResult::Output { value, .. } | CallResult::Delegated(value) => {
                ("returned", format!("{call} {value}"))
            }
            CallResult::Error(error) => ("erred", format!("{call} {error}")),
            CallResult::Invalid(problem) => ("invalid", format!("{call} {problem}")),
        },
        Event::Exchanged(intercept) => ("http", describe_exchange(intercept)),
        Event::Accessed(access) => ("file", access.to_string()),
        Event::Spawned(spawn) => ("spawned", spawn.to_string()),
        Event::Exited(exit) => ("exited", exit.to_string()),
        Event::Checked(evaluation) => match evaluation.run_id {
            Some(run) => (
                "checked",
                format!("claims about run {run}: {}", evaluation.outcome),
            ),
            None => ("checked", format!("claims: {}", evaluation.outcome)),
        },
        Event::Paused => ("paused", String::new()),
        Event::Resumed { policy, .. } => ("resumed", format!("under policy {}", policy.version)),
        Event::Finished { output } => ("finished", output.to_text().into_owned()),
        Event::Failed { error, resumable } => {
            (if *resumable { "stopped" } else { "failed" }, error.clone())
        }
        Event::Cancelled { by } => ("cancelled", format!("by {by}")),
        other => ("other", format!("{other:?}")),
    }
}

fn describe_message(message: &Message) -> String {
    match message {
        Message::User {
            text,
            outside: true,
            ..
        } => format!("(outside text) {text}"),
        Message::User { text, .. } => text.clone(),
        Message::Assistant(reply) => {
            let mut parts = Vec::new();
            if !reply.text.is_empty() {
                parts.push(reply.text.clone());
            }
            parts.extend(reply.calls.iter().map(describe_call));
            parts.join(" ")
        }
        Message::Tool(result) => result.content.to_text().into_owned(),
    }
}

fn describe_call(call: &ToolCall) -> String {
    format!("{}({})", call.name, call.arguments)
}

fn describe_decision(judged: &Judgement) -> String {
    let ruling = &judged.ruling;
    let why = match ruling.approval {
        Some(approval) => format!("on approval {approval}"),
        None => ruling.deciding().map(grounds).unwrap_or_default(),
    };
    let shadow = ruling
        .shadow
        .as_ref()
        .map(|shadow| format!(" (shadow: {})", shadow.verdict()))
        .unwrap_or_default();
    let verdict = if ruling.is_fault() {
        "FAULT"
    } else {
        ruling.verdict.as_str()
    };
    format!("{} {} {verdict}{shadow} {why}", judged.call, judged.tool)
}

/// The gate, the rules and the reason behind an opinion.
pub(crate) fn grounds(opinion: &Opinion) -> String {
    let rules = opinion
        .decision()
        .into_iter()
        .flat_map(|decision| &decision.rules)
        .map(|rule| rule.name.as_str());
    let names: Vec<_> = [&*opinion.gate].into_iter().chain(rules).collect();
    format!("[{}] {}", names.join(", "), opinion.reason())
}

fn describe_exchange(intercept: &Intercept) -> String {
    let outcome = match (&intercept.ending, intercept.status) {
        (Ending::Blocked(reason), _) => format!("BLOCKED: {reason}"),
        (Ending::Failed(reason), _) => format!("failed: {reason}"),
        (_, status) => status.map_or_else(|| "no answer".into(), |status| status.to_string()),
    };
    format!(
        "{} {} {} -> {outcome}",
        intercept.action_name, intercept.method, intercept.url
    )
}
