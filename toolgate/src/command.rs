//! What only the `toolgate` command needs. It is not public API, and nor is any method that is hidden from these docs.

pub use crate::gate::checker::{CheckError, Checked, Checker, Constraint, OutsideCall};
pub use crate::gate::policy::check::{RuleSummary, ToolCoverage};
pub use crate::gate::policy::replay::{Changed, Replay};
#[cfg(feature = "postgres")]
pub use crate::journal::store::Copied;
pub use crate::journal::store::{Activity, Disagreement, PinnedTool, Ranked, Role, Token, VerdictCounts};
#[cfg(feature = "mcp")]
pub use crate::listen::{Limits, serve};
