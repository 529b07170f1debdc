//! What the rule behind a reason to defer says about approvals.

use std::time::Duration;

use super::Policy;
use crate::gate::POLICY_GATE;
use crate::record::{Reason, Requirement};

/// A waiting edit can add a requirement and take away what an approver may do, and nothing else.
#[derive(Default)]
pub(crate) struct ApprovalTerms {
    pub(crate) requirements: Vec<Requirement>,
    pub(crate) editable: Vec<String>,
    pub(crate) remember: bool,
    pub(crate) ttl: Option<Duration>,
}

impl Policy {
    /// For a reason that no rule gave, any one approver is enough.
    pub(crate) fn terms(&self, reason: &Reason) -> ApprovalTerms {
        let Some(rule) = reason.rule.as_ref().filter(|_| reason.gate == POLICY_GATE) else {
            return ApprovalTerms::default();
        };
        let in_force = self.in_force();
        let mut terms = ApprovalTerms::default();
        if let Some(own) = in_force.rules.terms(rule) {
            terms.requirements.extend(own.requirement);
            terms.editable = own.editable;
            terms.remember = own.remember;
            terms.ttl = own.ttl;
        }
        if let Some(edit) = in_force.waiting.and_then(|edit| edit.terms(rule)) {
            terms.requirements.extend(edit.requirement);
            terms.requirements.dedup();
            terms.editable.retain(|name| edit.editable.contains(name));
            terms.remember &= edit.remember;
            terms.ttl = terms.ttl.map(|ttl| ttl.min(edit.ttl.unwrap_or(ttl)));
        }
        terms
    }
}
