//! What the pages are made of.

mod chart;
mod diff;
mod frame;
mod text;
mod values;

use maud::{Markup, html};
use toolgate::journal::Trouble;
use toolgate::record::{RunStatus, Timestamp};
use toolgate::{Actor, RunId, Verdict};

pub(super) use self::chart::{bar, chart};
pub(super) use self::diff::diff;
pub(super) use self::frame::{CONTENT_POLICY, Section, bare, framed};
pub(super) use self::text::{Address, Line, Lines, clipped, split};
pub(super) use self::values::{
    arguments, arguments_size, block, gist, json, strings, write_arguments,
};

pub(super) const VERDICTS: [Verdict; 3] = [Verdict::Allow, Verdict::Defer, Verdict::Deny];

/// The colour that something is shown in. The words beside it always say the same.
#[derive(Clone, Copy)]
pub(super) enum Tone {
    Good,
    Wait,
    Bad,
    Info,
    Plain,
}

impl maud::Render for Tone {
    fn render_to(&self, html: &mut String) {
        let class = match self {
            Self::Good => "good",
            Self::Wait => "wait",
            Self::Bad => "bad",
            Self::Info => "info",
            Self::Plain => "plain",
        };
        html.push_str(class);
    }
}

impl From<Verdict> for Tone {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Allow => Self::Good,
            Verdict::Defer => Self::Wait,
            Verdict::Deny => Self::Bad,
        }
    }
}

pub(super) fn badge(tone: Tone, words: impl maud::Render) -> Markup {
    html! { span.badge.(tone) { (words) } }
}

pub(super) fn verdict(verdict: Verdict) -> Markup {
    badge(verdict.into(), verdict.as_str())
}

/// Where a run stands, and what went wrong in it.
pub(super) struct Standing<'a> {
    pub(super) status: RunStatus,
    pub(super) is_interrupted: bool,
    pub(super) is_unverified: bool,
    pub(super) cancelled_by: Option<&'a str>,
    pub(super) troubles: &'a [Trouble],
}

impl maud::Render for Standing<'_> {
    fn render(&self) -> Markup {
        let (tone, status) = match self.status {
            _ if self.is_interrupted => (Tone::Wait, "interrupted"),
            RunStatus::Finished if self.troubles.is_empty() && !self.is_unverified => {
                (Tone::Good, "finished")
            }
            status @ (RunStatus::Paused | RunStatus::Stopped) => (Tone::Wait, status.as_str()),
            RunStatus::Failed => (Tone::Bad, "failed"),
            RunStatus::Running => (Tone::Info, "running"),
            status => (Tone::Plain, status.as_str()),
        };
        let canceller = self
            .cancelled_by
            .filter(|_| self.status == RunStatus::Cancelled);
        html! {
            span.badges {
                (badge(tone, html! { (status) @if let Some(by) = canceller { " by " (Line(by)) } }))
                @if self.is_unverified { " " (badge(Tone::Bad, "does not verify")) }
                @for trouble in self.troubles { " " (badge(Tone::Bad, trouble_name(*trouble))) }
            }
        }
    }
}

pub(super) fn trouble_name(trouble: Trouble) -> &'static str {
    match trouble {
        Trouble::Caught => "claim caught",
        Trouble::Unchecked => "claim unchecked",
        Trouble::Denied => "denial",
        Trouble::Blocked => "request blocked",
        Trouble::FailedCall => "call failed",
        Trouble::Lost => "result lost",
        other => other.as_str(),
    }
}

/// A path with those of the fields that are not blank as its query.
pub(super) fn href(path: &str, fields: &[(&str, &str)]) -> String {
    let given = fields.iter().filter(|(_, value)| !value.is_empty());
    let mut query = url::form_urlencoded::Serializer::new(String::new());
    match query.extend_pairs(given).finish() {
        query if query.is_empty() => path.to_owned(),
        query => format!("{path}?{query}"),
    }
}

/// Why what was just sent did not work.
pub(super) fn problem(detail: &str) -> Markup {
    html! { p.notice.bad.sentence #problem role="alert" { (Lines(detail)) } }
}

pub(super) fn effects(labels: &[String]) -> Markup {
    html! {
        span.chips {
            @for label in labels { span.chip { (Line(label)) } " " }
            @if labels.is_empty() { span.muted { "only reads" } }
        }
    }
}

pub(super) fn actor(actor: Option<&Actor>) -> Markup {
    html! {
        @if let Some(actor) = actor {
            strong { (Line(&actor.id)) }
            @if let Some(role) = &actor.role { " " span.muted { "(" (Line(role)) ")" } }
        } @else {
            span.muted { "nobody named" }
        }
    }
}

pub(super) fn run_link(id: RunId) -> Markup {
    html! { a.id href={ "/runs/" (id) } { (format!("{id:.8}")) } }
}

/// What a list shows when it has nothing, and what to do about that.
pub(super) fn empty(title: &str, next: Markup) -> Markup {
    html! { div.empty { h2 { (title) } p { (next) } } }
}

/// Says that counts or filters do not cover every event yet.
pub(super) fn behind() -> Markup {
    html! { p.notice.wait role="status" { "Events are still being counted, so some are missing here. Reload in a moment." } }
}

/// `2026-03-01 14:05`, in UTC.
pub(super) fn minute(at: Timestamp) -> String {
    utc(at, "%Y-%m-%d %H:%M")
}

/// `2026-03-01 14:05:09`, in UTC.
pub(super) fn second(at: Timestamp) -> Markup {
    html! { time datetime=(at) { (utc(at, "%Y-%m-%d %H:%M:%S")) } }
}

/// A moment in UTC, in a `strftime` format.
pub(super) fn utc(at: Timestamp, format: &'static str) -> String {
    chrono::DateTime::from_timestamp_millis(at.millis())
        .unwrap_or_default()
        .format(format)
        .to_string()
}

/// `5 min ago` or `in 3 h`, with the exact time a hover away.
pub(super) fn relative(at: Timestamp) -> Markup {
    let now = Timestamp::now();
    let seconds = now.since(at).max(at.since(now)).as_secs();
    let span = match seconds {
        0..60 => "under a minute".to_owned(),
        60..5400 => format!("{} min", seconds / 60),
        5400..172_800 => format!("{} h", (seconds + 1800) / 3600),
        _ => format!("{} days", seconds / 86_400),
    };
    html! {
        time datetime=(at) title={ (minute(at)) " UTC" } {
            @if at > now { "in " (span) } @else if seconds < 60 { "just now" } @else { (span) " ago" }
        }
    }
}

/// `12,345`
pub(super) fn number(number: u64) -> String {
    match (number / 1000, number % 1000) {
        (0, units) => units.to_string(),
        (thousands, units) => format!("{},{units:03}", self::number(thousands)),
    }
}
