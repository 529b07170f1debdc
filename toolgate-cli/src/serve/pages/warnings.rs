//! What an approver must read before a call's arguments.

use maud::{Markup, html};
use toolgate::journal::LimitTotal;
use toolgate::record::{Leak, PendingCall};

use crate::serve::view::{self, Address, Line, Lines};

/// Why it waits, and all that is suspect about it.
pub(super) fn of(call: &PendingCall, destinations: &[String]) -> Markup {
    html! {
        @if let Some(leak) = &call.leak { (private_data(leak, call)) }
        (unvouched(call))
        @if has_look_alike(call, destinations) {
            p.notice.bad { strong { "A destination has a look-alike letter. " } "It is marked, with its code. It may not be the place that it seems to be." }
        }
        div.notice.wait {
            strong { "Why a person is asked" }
            @for reason in &call.reasons {
                p {
                    (Lines(&reason.text))
                    small { (Line(&reason.gate)) @if let Some(rule) = &reason.rule { " · rule " code { (Line(rule)) } } }
                }
            }
            @if !call.questions.is_empty() { ul { @for question in &call.questions { li { (Lines(question)) } } } }
        }
    }
}

pub(super) fn has_look_alike(call: &PendingCall, destinations: &[String]) -> bool {
    let marked = destinations
        .iter()
        .flat_map(|name| view::strings(&call.args[name]));
    let mut all = marked.chain(call.unvouched.iter().map(String::as_str));
    all.any(|text| Address(text).has_look_alike())
}

/// `is_other_policy` says that the server's policy, which these limits are from, did not defer the call.
pub(super) fn limits(totals: &[LimitTotal], is_other_policy: bool) -> Markup {
    html! {
        @for limit in totals {
            p.notice.wait.limit {
                strong { "With this call the total is " (limit.total) ", and the limit is " (limit.max) ". " }
                "Other calls have used " (limit.used) " within " (humantime::format_duration(limit.window))
                ", and this one adds " (limit.adds) "."
                small {
                    "rule " code { (Line(&limit.rule)) }
                    @if is_other_policy { ", as this server's policy has it. Another version deferred the call." }
                }
            }
        }
    }
}

/// What was read, who may read it, and who would.
fn private_data(leak: &Leak, call: &PendingCall) -> Markup {
    let actor = call.actor.as_ref().map_or("the user", |actor| &actor.id);
    html! {
        div.notice.bad {
            strong { "Private data could leave" }
            p { "It was read by" }
            ul { @for read in &leak.read { li { code { (Line(&read.tool)) } " (" (read.call) ")" } } }
            p { "Who may read it" }
            ul { li { (Line(actor)) } @for reader in &leak.readers { li { code { (Address(reader)) } } } }
            p { "Who would, and may not" }
            ul { @for outsider in &leak.outsiders { li { code { (Address(outsider)) } } } }
        }
    }
}

/// The destinations that nobody vouched for, each with where it came from.
fn unvouched(call: &PendingCall) -> Markup {
    html! {
        @if !call.unvouched.is_empty() {
            div.notice.bad {
                strong { "Nobody vouched for" }
                ul {
                    @if call.vouchable.is_empty() {
                        @for destination in &call.unvouched { li { code { (Address(destination)) } } }
                    }
                    @for each in &call.vouchable {
                        li {
                            @if let Some(kind) = &each.kind { (Line(kind)) " " }
                            code { (Address(&each.value)) }
                            @match &each.first_seen {
                                Some(source) => { ", first seen in the output of " code { (Line(&source.tool)) } " (" (source.call) ")" },
                                None => ", first seen in the model's own call",
                            }
                        }
                    }
                }
                small { "Not named by the user, or by any output that is trusted." }
            }
        }
    }
}
