//! One question of the inbox, with all that is needed to answer it.

use std::collections::BTreeSet;

use maud::{Markup, html};
use serde_json::Value;
use toolgate::ToolSpec;
use toolgate::journal::{ApprovalRecord, ChangedTool};
use toolgate::journal::{Role, Token};
use toolgate::record::{Digest, Leak, PendingCall, PendingKind};

use super::answer_form;
use crate::commands::approvals::needs;
use crate::serve::view::{self, Line, Lines, Tone};

const MAX_PROSE: usize = 600;

pub(super) fn call(record: &ApprovalRecord, spec: Option<&ToolSpec>, visitor: &Token) -> Markup {
    let call = &record.call;
    let (tone, kind) = match call.kind {
        PendingKind::Approval => (Tone::Wait, "Needs approval"),
        PendingKind::UnknownOutcome => (Tone::Bad, "Outcome unknown"),
    };
    let about = spec
        .and_then(|spec| spec.description.lines().next())
        .filter(|about| !about.is_empty());
    html! {
        article.card.question id={ "q-" (call.id) } {
            header {
                h2 { code { (Line(&call.tool)) } }
                (view::badge(tone, kind))
                span.when id={ "t-" (call.id) } data-live="swap" {
                    (view::relative(call.created_at))
                    @if let Some(expiry) = call.expires_at { " · lapses " (view::relative(expiry)) }
                }
            }
            div.halves {
                section {
                    h3 { @if call.kind == PendingKind::Approval { "What will happen" } @else { "What may have happened" } }
                    @if let Some(about) = about { p { (view::clipped(about, MAX_PROSE)) } }
                    // Never cut: what is left out would be approved unseen.
                    (view::arguments(&call.args, usize::MAX))
                    p.effects { span.muted { "Side effects " } (view::effects(&call.side_effects)) }
                    @if let Some(leak) = &call.leak { (private_data(leak, call)) }
                    (unvouched(call))
                }
                section {
                    h3 { "Why it waits" }
                    @for reason in &call.reasons {
                        p {
                            (Lines(&reason.text))
                            small { (Line(&reason.gate)) @if let Some(rule) = &reason.rule { " · rule " code { (Line(rule)) } } }
                        }
                    }
                    @if !call.questions.is_empty() { ul { @for question in &call.questions { li { (Lines(question)) } } } }
                    div id={ "a-" (call.id) } data-live="swap" { (approvers(record)) }
                    h3 { "Who asked" }
                    p {
                        (view::actor(call.actor.as_deref()))
                        small { @if let Some(tenant) = &call.tenant { "tenant " (Line(tenant)) " · " } "agent " (Line(&call.agent)) " · run " (view::run_link(call.run_id)) }
                    }
                    @if let Some(prompt) = &record.prompt { blockquote { (view::clipped(prompt, MAX_PROSE)) } }
                }
            }
            (actions(visitor, &format!("/approvals/{}", call.id), html! {
                (answer_form::options(call))
                // In a one-line field, Enter would press the first button.
                textarea name="note" rows="1" maxlength="4000" aria-label="Note" placeholder="Add a note (optional)" {}
                @match call.kind {
                    PendingKind::Approval => {
                        button name="choice" value="rejected" { "Reject" }
                        button.primary name="choice" value="approved" { "Approve" }
                    },
                    PendingKind::UnknownOutcome => {
                        button name="choice" value="did_not_happen" { "It did not happen" }
                        button name="choice" value="happened" { "It happened" }
                    },
                }
            }))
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
            ul { li { (Line(actor)) } @for reader in &leak.readers { li { code { (Line(reader)) } } } }
            p { "Who would, and may not" }
            ul { @for outsider in &leak.outsiders { li { code { (Line(outsider)) } } } }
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
                        @for destination in &call.unvouched { li { code { (Line(destination)) } } }
                    }
                    @for each in &call.vouchable {
                        li {
                            @if let Some(kind) = &each.kind { (Line(kind)) " " }
                            code { (Line(&each.value)) }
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

/// Who has approved, and who still must.
fn approvers(record: &ApprovalRecord) -> Markup {
    let earlier = record
        .call
        .requirements
        .iter()
        .flat_map(|requirement| &requirement.approved_by);
    let names: BTreeSet<_> = earlier
        .chain(record.approvals.iter().map(|answer| &answer.by))
        .collect();
    html! {
        @if !record.call.requirements.is_empty() {
            h3 { "Who must approve" }
            @for need in needs(record) { p { (Line(&need)) } }
            @for name in names { p { (view::badge(Tone::Good, "approved")) " " (Line(name)) } }
        }
    }
}

pub(super) fn changed_tool(change: &ChangedTool, visitor: &Token) -> Markup {
    let fields = [&change.old, &change.new]
        .into_iter()
        .filter_map(Value::as_object)
        .flat_map(|fields| fields.keys());
    let differing: BTreeSet<_> = fields
        .filter(|name| change.old.get(name) != change.new.get(name))
        .collect();
    let part = |definition: &Value| {
        differing
            .iter()
            .map(|name| (*name, definition[name].clone()))
            .collect::<Value>()
    };
    let id = Digest::of(format!("{:?}", (&change.server, &change.tool, change.digest)).as_bytes());
    html! {
        article.card.question id={ "q-" (id) } {
            header {
                h2 { code { (Line(&change.tool)) } }
                (view::badge(Tone::Info, "Definition changed"))
                span.when { "MCP server " (Line(&change.server)) " · " (view::relative(change.changed_at)) }
            }
            div.halves.even {
                section { h3 { "Pinned" } (view::arguments(&part(&change.old), usize::MAX)) }
                section { h3 { "Now" } (view::arguments(&part(&change.new), usize::MAX)) }
            }
            (actions(visitor, "/tools/accept", html! {
                p.muted { "Until the change is accepted, each call of this tool waits for approval." }
                input type="hidden" name="server" value=(change.server);
                input type="hidden" name="tool" value=(change.tool);
                input type="hidden" name="digest" value=(change.digest);
                button.primary { "Accept the change" }
            }))
        }
    }
}

fn actions(visitor: &Token, path: &str, controls: Markup) -> Markup {
    html! {
        @if visitor.role.includes(Role::Approver) {
            form.actions method="post" action=(path) { (controls) }
        } @else {
            div.actions { p.muted { "Answering needs a token with the role " code { "approver" } "." } }
        }
    }
}
