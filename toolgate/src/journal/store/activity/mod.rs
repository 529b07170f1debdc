//! What runs have done, in a form that is quick to ask: counts by the hour, and which runs had which verdicts.
//!
//! All of it is derived from the events by [`Store::index_activity`], outside the path on which runs commit. None of
//! it is sealed.

mod index;
mod limit_totals;
mod run_previews;
mod tallies;
mod trouble;

pub(super) use index::blocked_name;
pub use limit_totals::LimitTotal;
pub use run_previews::RunPreview;
pub use tallies::{Activity, Disagreement, Ranked, VerdictCounts};
pub use trouble::Trouble;

#[cfg(doc)]
use super::Store;
use crate::record::Verdict;

/// Counts are kept for each hour, in milliseconds.
const HOUR: i64 = 3_600_000;
/// A run is marked once for each minute in which something happened.
pub(super) const MINUTE: i64 = 60_000;

/// What a row of `toolgate_counts` counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Tally {
    /// Decisions, by verdict.
    Verdict,
    /// Denials, by tool.
    Denied,
    /// Requests that never left, by method and URL.
    Blocked,
    /// Calls on which the shadow policy differs, by tool and the two verdicts.
    Shadow,
    /// What models cost, in billionths, by model.
    Cost,
    /// Requests to models that had no price, by model.
    Unpriced,
}

impl Tally {
    fn as_str(self) -> &'static str {
        match self {
            Self::Verdict => "verdict",
            Self::Denied => "denied",
            Self::Blocked => "blocked",
            Self::Shadow => "shadow",
            Self::Cost => "cost",
            Self::Unpriced => "unpriced",
        }
    }
}

/// The mark of a run in which a call of `tool` got `verdict`. Either may be left open.
pub(super) fn tag(tool: Option<&str>, verdict: Option<Verdict>) -> String {
    format!(
        "{} {}",
        tool.unwrap_or_default(),
        verdict.map_or("", Verdict::as_str)
    )
}

/// The mark of a run that had this trouble, or any. Unlike the mark of a call, it has no space.
pub(super) fn trouble_tag(trouble: Option<Trouble>) -> String {
    format!("!{}", trouble.map_or("", Trouble::as_str))
}

/// The mark of a run in which the request with this [`blocked_name`] was blocked. No tool's name starts like it.
pub(super) fn blocked_tag(name: &str) -> String {
    format!("!blocked {name}")
}
