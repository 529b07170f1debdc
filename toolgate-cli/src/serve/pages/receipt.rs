//! What became of a question, and what is still to happen.

use maud::{Markup, html};
use toolgate::journal::ApprovalRecord;
use toolgate::record::{Choice, RunKind, Timestamp};

use crate::serve::view::{self, Line, Lines, Tone};

const MAX_CAUSE: usize = 300;

pub(super) fn of(record: &ApprovalRecord, destinations: &[String], now: Timestamp) -> Markup {
    let call = &record.call;
    let edited = record
        .answer
        .as_ref()
        .and_then(|answer| answer.args.as_ref());
    let answers: Vec<_> = record.approvals.iter().chain(&record.answer).collect();
    let tone = if record.not_run.is_some() {
        Tone::Wait
    } else {
        Tone::Info
    };
    html! {
        div.notice.receipt.(tone) role="status" tabindex="-1" {
            p {
                code { strong { (Line(&call.tool)) } } " (" (view::gist(edited.unwrap_or(&call.args), destinations)) ")"
                @for (index, answer) in answers.iter().enumerate() {
                    @if index == 0 { " was " } @else { ", then " }
                    @if answer.args.is_some() { "edited and " }
                    (answer.choice) " by " strong { (Line(&answer.by)) } " at " (view::minute(answer.at)) " UTC"
                    @if answer.remember { ", for the rest of the session" }
                    @if answer.vouch { ", vouching for its destinations" }
                }
                @if answers.is_empty() { " got no answer" }
                ". " (what_follows(record, now))
            }
            @for note in answers.iter().filter_map(|answer| answer.note.as_ref()) { blockquote { (Lines(note)) } }
        }
    }
}

fn what_follows(record: &ApprovalRecord, now: Timestamp) -> Markup {
    let has_lapsed = record.call.is_expired(now);
    let choice = record.answer.as_ref().map(|answer| answer.choice);
    html! {
        @if let Some(cause) = &record.not_run {
            "It could not run: " (view::clipped(cause, MAX_CAUSE))
        } @else {
            @match choice {
                None if !record.open => "It was withdrawn, since its run has ended or was cancelled.",
                None if has_lapsed => "It has lapsed.",
                None => "It still waits for more approvals.",
                Some(Choice::Approved) if record.open && has_lapsed => "The approval lapsed before it was used.",
                Some(Choice::Approved) if record.open => (still_to_run(record.run_kind)),
                Some(_) => {},
            }
        }
    }
}

/// What an approved call waits for. A receipt stays on its page, so this must stay true after the call has run.
pub(super) fn still_to_run(kind: RunKind) -> &'static str {
    match kind {
        RunKind::Session => {
            "That alone runs nothing. Its client must send the call again, unless it is still waiting for this answer."
        }
        RunKind::Agent => "It runs only once your program resumes the run.",
        _ => "It runs only if the program that asked is still waiting.",
    }
}
