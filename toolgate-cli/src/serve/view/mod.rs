//! What the pages are made of.

mod chart;
mod frame;
mod text;

use maud::{Markup, html};
use toolgate::record::{RunStatus, Timestamp};
use toolgate::{Actor, RunId, Verdict};

pub(super) use self::chart::{bar, chart};
pub(super) use self::frame::{CONTENT_POLICY, Section, bare, framed};
pub(super) use self::text::{Line, Lines, arguments, clipped, pretty};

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

pub(super) fn status(status: RunStatus) -> Markup {
    let tone = match status {
        RunStatus::Finished => Tone::Good,
        RunStatus::Paused | RunStatus::Stopped => Tone::Wait,
        RunStatus::Failed => Tone::Bad,
        RunStatus::Running => Tone::Info,
        _ => Tone::Plain,
    };
    badge(tone, status.as_str())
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
