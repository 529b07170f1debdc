//! The destinations that approvers have vouched for.
//!
//! The fold has no keys, so it only keeps who said so. Whoever judges a call checks their signatures.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::words::{canonical, is_number};
use super::{Grant, Judgement, RunId, ToolUse, for_each_leaf};

/// A destination that an approver may vouch for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Vouchable {
    /// The destination.
    pub value: String,
    /// The kind of thing that the tool takes it for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// The call in whose output it first stood whole, if it is known to have stood in any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_seen: Option<ToolUse>,
}

/// Where a value counts as vouched for.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Scope {
    Kind(String),
    /// A number with no kind may stand for anything, so it counts only for the tool that it was approved for.
    Tool(String),
    AnyWithoutKind,
}

#[derive(Debug, Default)]
pub(super) struct Approved {
    /// For each value, all the approvals of each call with which it was vouched for.
    values: HashMap<(Scope, String), Vec<Arc<[Grant]>>>,
}

impl Approved {
    /// Takes in the approvals of a call that was then allowed. It takes as many people to vouch as to approve.
    pub(super) fn add(&mut self, run: RunId, call: &Judgement, grants: &[Grant]) {
        let vouches_here = |grant: &Grant| {
            grant.answer.vouch && grant.asked.run_id == run && grant.asked.call == call.call
        };
        if grants.is_empty() || !grants.iter().all(vouches_here) {
            return;
        }
        let shared: Arc<[Grant]> = grants.into();
        let mut shown = grants.iter().map(|grant| vouched_by(grant, call));
        let first = shown.next().unwrap_or_default();
        for key in shown.fold(first, |all, more| &all & &more) {
            self.values.entry(key).or_default().push(shared.clone());
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// Each set of approvals that vouches for a value, as a destination of this tool.
    pub(super) fn of(&self, value: &str, kind: Option<&str>, tool: &str) -> &[Arc<[Grant]>] {
        self.values
            .get(&key(value, kind, tool))
            .map_or(&[], Vec::as_slice)
    }
}

/// What its giver was shown, less what they edited away.
fn vouched_by(grant: &Grant, call: &Judgement) -> HashSet<(Scope, String)> {
    let mut kept = HashSet::new();
    if let Some(edited) = &grant.answer.args {
        for_each_leaf(edited, &mut |leaf| {
            kept.insert(leaf.text());
        });
    }
    let shown = grant.asked.vouchable.iter();
    shown
        .filter(|shown| grant.answer.args.is_none() || kept.contains(shown.value.as_str()))
        .map(|shown| key(&shown.value, shown.kind.as_deref(), &call.tool))
        .collect()
}

fn key(value: &str, kind: Option<&str>, tool: &str) -> (Scope, String) {
    let scope = match kind {
        Some(kind) => Scope::Kind(kind.to_owned()),
        None if is_number(value) => Scope::Tool(tool.to_owned()),
        None => Scope::AnyWithoutKind,
    };
    (scope, canonical(value).into_owned())
}
