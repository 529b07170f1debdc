//! What a call's approvals are worth, under the policy and the keys that are in force when it is about to run.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use super::Guard;
use crate::gate::policy::Destinations;
use crate::gate::{Approved, Intent, POLICY_GATE};
use crate::journal::{RunLog, StoreError, TrustedKeys};
use crate::record::{Answer, Grant, OpenCall, Reason, Requirement, Timestamp, is_same_person};

/// The approvals that count for one call.
#[derive(Default)]
pub(super) struct Approvals {
    /// Those given for this very call, oldest first and one for each person.
    pub(super) own: Vec<Answer>,
    /// Those too, and the ones that were extended to it from earlier calls.
    counting: Vec<Counting>,
    /// The reasons to defer that they answer.
    answered: Vec<Reason>,
    /// Why its latest approval does not count, if it does not.
    void: Option<String>,
}

struct Counting {
    grant: Grant,
    /// The reasons that it was given for.
    reasons: Vec<Reason>,
}

impl Approvals {
    pub(super) fn for_gates(&self) -> Option<Approved<'_>> {
        Some(Approved {
            id: self.counting.last()?.grant.asked.id,
            answers: &self.own,
            reasons: &self.answered,
        })
    }

    /// When the first of them lapses.
    pub(super) fn expires_at(&self) -> Option<Timestamp> {
        self.counting
            .iter()
            .filter_map(|counting| counting.grant.asked.expires_at)
            .min()
    }

    /// The people who have approved for this reason, and whom the requirement names.
    pub(super) fn approvers(
        &self,
        reason: &Reason,
        requirement: &Requirement,
        intent: &Intent,
        log: &RunLog,
    ) -> Vec<String> {
        let mut names: Vec<String> = Vec::new();
        for Counting { grant, reasons } in &self.counting {
            let answer = &grant.answer;
            let is_new = !names.iter().any(|name| is_same_person(name, &answer.by));
            let is_admitted =
                || log.read(|state| requirement.admits(answer, intent, &state.history).is_ok());
            if is_new
                && reasons.contains(reason)
                && !grant.asked.is_actor(&answer.by)
                && is_admitted()
            {
                names.push(answer.by.clone());
            }
        }
        names
    }

    /// Why a call that was approved is asked about again. `reasons` are those that it now has to wait.
    pub(super) fn why_not_enough(&self, open: &OpenCall, reasons: &[Reason]) -> Option<String> {
        let latest = &open.grants.last()?.answer;
        let done = if latest.args.is_some() {
            "edited and approved"
        } else {
            "approved"
        };
        let was_shown = |reason: &Reason| {
            self.counting
                .iter()
                .any(|counting| counting.reasons.contains(reason))
        };
        let why = match &self.void {
            Some(why) => why,
            None if !reasons.iter().all(was_shown) => "there is a new reason to wait",
            None if !reasons.iter().all(|reason| self.answered.contains(reason)) => {
                "a rule needs more approvals"
            }
            None => "a gate still defers it",
        };
        Some(format!(
            "{} {done} this call, and it is asked about again because {why}.",
            latest.by
        ))
    }
}

/// The approvals whose signatures were checked for one call. One may vouch for many values, and its signature covers them all.
///
/// Each is known by the address of its question, which is held here so that no other gets that address. An id or a
/// signature would not do, since a forgery could copy those.
#[derive(Default)]
struct CheckedGrants(Mutex<HashMap<usize, Vec<(Grant, bool)>>>);

impl CheckedGrants {
    fn is_signed(&self, grant: &Grant, verify: impl FnOnce() -> bool) -> bool {
        let mut checked = self.0.lock();
        let answers = checked.entry(Arc::as_ptr(&grant.asked).addr()).or_default();
        let known = answers
            .iter()
            .find(|(known, _)| known.answer == grant.answer);
        if let Some((_, is_signed)) = known {
            return *is_signed;
        }
        let is_signed = verify();
        answers.push((grant.clone(), is_signed));
        is_signed
    }
}

impl Guard {
    /// Lets the gates count what approvers have vouched for, as far as a key that may approve here has signed it.
    async fn trust_vouching(&self, log: &RunLog, intent: &mut Intent) -> Result<(), StoreError> {
        // A policy test stands in for whoever would approve.
        if !log.is_stored() {
            intent.trust_grants(|_| true);
            return Ok(());
        }
        let settings = self.store().recent_settings().await?;
        let org = self.store().org().to_owned();
        let forbids_self_approval = self.policy().forbids_self_approval();
        let checked = CheckedGrants::default();
        intent.trust_grants(move |grant| {
            let Grant { asked, answer } = grant;
            let is_barred =
                (asked.needs_other_person || forbids_self_approval) && asked.is_actor(&answer.by);
            let verify = || {
                settings
                    .approving
                    .verify_answer(&org, asked, answer)
                    .is_ok()
            };
            !is_barred && checked.is_signed(grant, verify)
        });
        Ok(())
    }

    /// Goes through the approvals of a call, and those that its session remembers or has vouched with.
    pub(super) async fn review_approvals(
        &self,
        log: &RunLog,
        open: &OpenCall,
        intent: &mut Intent,
    ) -> Result<Approvals, StoreError> {
        let (remembered, has_approved_values) = log.read(|state| {
            let of_tool = state
                .history
                .remembered()
                .iter()
                .filter(|grant| *grant.asked.tool == intent.tool().name);
            let remembered: Vec<_> = of_tool.cloned().collect();
            (remembered, state.history.has_approved_values())
        });
        if has_approved_values {
            Box::pin(self.trust_vouching(log, intent)).await?;
        }
        let intent = &*intent;
        let mut approvals = Approvals::default();
        if open.grants.is_empty() && remembered.is_empty() {
            return Ok(approvals);
        }
        // A policy test stands in for whoever would approve.
        let is_pretended = !log.is_stored();
        let keys = if is_pretended {
            TrustedKeys::default()
        } else {
            Box::pin(self.store().recent_settings())
                .await?
                .approving
                .clone()
        };
        let check = |grant: &Grant| {
            self.check_grant(grant, intent)?;
            let signed = keys.verify_answer(self.store().org(), &grant.asked, &grant.answer);
            if signed.is_err() && !is_pretended {
                return Err("no key that may approve here signed that");
            }
            Ok(())
        };

        for grant in remembered {
            if has_same_destinations(&grant, intent) && check(&grant).is_ok() {
                let reasons = self.remembered_reasons(&grant);
                approvals.counting.push(Counting { grant, reasons });
            }
        }
        for grant in &open.grants {
            let checked = check(grant).and_then(|()| check_same_arguments(grant, intent));
            approvals.void = checked.err().map(str::to_owned);
            if checked.is_ok() {
                approvals
                    .own
                    .retain(|answer| !is_same_person(&answer.by, &grant.answer.by));
                approvals.own.push(grant.answer.clone());
                let reasons = grant.asked.reasons.clone();
                approvals.counting.push(Counting {
                    grant: grant.clone(),
                    reasons,
                });
            }
        }

        let mut answered = Vec::new();
        for reason in approvals
            .counting
            .iter()
            .flat_map(|counting| &counting.reasons)
        {
            let has_enough = |requirement: &Requirement| {
                approvals.approvers(reason, requirement, intent, log).len()
                    >= requirement.quorum as usize
            };
            let is_answered = || {
                is_pretended
                    || self
                        .policy()
                        .terms(reason)
                        .requirements
                        .iter()
                        .all(has_enough)
            };
            if !answered.contains(reason) && is_answered() {
                answered.push(reason.clone());
            }
        }
        approvals.answered = answered;
        Ok(approvals)
    }

    /// An approval is for one tool definition, for a limited time, from someone who may give it.
    fn check_grant(
        &self,
        Grant { asked, answer }: &Grant,
        intent: &Intent,
    ) -> Result<(), &'static str> {
        let needs_other_person = asked.needs_other_person || self.policy().forbids_self_approval();
        if asked.definition != intent.definition().digest() {
            Err("the tool changed")
        } else if asked.is_expired(intent.time()) {
            Err("the approval lapsed")
        } else if needs_other_person && asked.is_actor(&answer.by) {
            Err("nobody may approve their own run")
        } else {
            Ok(())
        }
    }

    /// The reasons that an approval was extended for, and whose rules still allow that.
    fn remembered_reasons(&self, grant: &Grant) -> Vec<Reason> {
        let was_offered = |reason: &Reason| {
            reason.gate == POLICY_GATE
                && reason
                    .rule
                    .as_ref()
                    .is_some_and(|rule| grant.asked.rememberable.contains(rule))
        };
        let reasons = grant.asked.reasons.iter();
        let remembered =
            reasons.filter(|reason| was_offered(reason) && self.policy().terms(reason).remember);
        remembered.cloned().collect()
    }
}

/// An approval that was moved here from another call has another call's id in what was signed.
fn check_same_arguments(grant: &Grant, intent: &Intent) -> Result<(), &'static str> {
    let asked = &grant.asked;
    if asked.run_id != intent.run_id() || asked.call != intent.call_id() {
        Err("that was for another call")
    } else if **grant.args() != *intent.args() {
        Err("the tool now reads its arguments differently")
    } else {
        Ok(())
    }
}

fn has_same_destinations(grant: &Grant, intent: &Intent) -> bool {
    let sorted = |args| {
        let destinations = Destinations::of(intent.definition(), args);
        let values = destinations.all().into_iter();
        values.map(str::to_owned).collect::<BTreeSet<_>>()
    };
    grant.answer.remember && sorted(grant.args()) == sorted(intent.args())
}
