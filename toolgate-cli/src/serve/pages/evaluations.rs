//! The evaluations that were recorded beside a run, for its page.

use maud::{Markup, html};
use toolgate::journal::RecordedEvaluation;

use super::timeline_items::{self, Item};
use crate::serve::view::{self, Line};

/// They come before the run's own events, so that a run that was caught does not read like an honest one.
pub(super) fn list(evaluations: &[RecordedEvaluation]) -> Markup {
    html! {
        ol.timeline #evaluations {
            @for recorded in evaluations {
                @let link = html! { a.at href={ "/runs/" (recorded.id) } { (view::minute(recorded.at)) " UTC" } };
                @if let Some(Item { tone, title, body }) = recorded.evaluation.as_ref().and_then(timeline_items::claims) {
                    li.(tone) { header { div { (title) } (link) } (body) }
                }
                @if let Some(problem) = &recorded.problem {
                    li.bad { header { div { strong { "An evaluation of its claims does not verify" } } (link) } p { (Line(problem)) } }
                }
            }
        }
    }
}
