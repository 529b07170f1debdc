//! The questions that calls put to people, and their answers.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt as _;

use super::approvals::Approvals;
use super::{CallOutcome, Caller, Guard, Tool};
use crate::gate::Intent;
use crate::gate::policy::Destinations;
use crate::journal::{RunLog, StoreError};
use crate::record::{
    Answer, CallId, Choice, Editable, Event, Judgement, OpenCall, PendingCall, PendingKind, Reason,
    Requirement, RunKind, ToolResult,
};

/// Stands where a person's name would.
const LATE_RESULT: &str = "its late result";

/// Why a call waits for a person.
#[derive(Clone, Copy)]
pub(super) enum Question<'a> {
    Approve {
        intent: &'a Intent,
        open: &'a OpenCall,
        /// Those that it has so far, which were not enough.
        approvals: &'a Approvals,
    },
    /// It left no result, for this cause.
    DidItHappen(&'a str),
}

impl Guard {
    /// Closes a call that never started, because the call `after` failed. What it was booked for is given back.
    pub(crate) async fn skip(
        &self,
        caller: &Caller,
        call: CallId,
        after: CallId,
    ) -> Result<Option<ToolResult>, StoreError> {
        let was_allowed = caller.log.read(|state| {
            state
                .open
                .get(&call)
                .is_some_and(|open| open.allowed.is_some())
        });
        if was_allowed {
            Box::pin(self.gates().release(&caller.log, call)).await?;
        }
        Ok(caller.record(Event::Skipped { call, after }))
    }

    /// Makes a call wait for a person.
    pub(super) fn put_question(
        &self,
        caller: &Caller,
        judged: &Judgement,
        tool: Option<&Tool>,
        question: Question<'_>,
    ) {
        let kind = match question {
            Question::Approve { .. } => PendingKind::Approval,
            Question::DidItHappen(_) => PendingKind::UnknownOutcome,
        };
        let mut pending = PendingCall::new(caller.log.start(), judged, kind, caller.log.now());
        pending.needs_other_person = self.policy().forbids_self_approval();
        if let Some(tool) = tool {
            self.add_destinations(&mut pending, tool, question, &caller.log);
            pending.side_effects = tool.spec().side_effects.clone();
        }
        match question {
            Question::Approve {
                intent,
                open,
                approvals,
            } => {
                pending.reasons = judged.ruling.reasons_to_defer();
                pending
                    .questions
                    .extend(approvals.why_not_enough(open, &pending.reasons));
                let decisions = judged
                    .ruling
                    .opinions
                    .iter()
                    .filter_map(|opinion| opinion.decision());
                pending
                    .questions
                    .extend(decisions.flat_map(|decision| decision.questions.clone()));
                self.add_terms(&mut pending, approvals, intent, &caller.log);
            }
            Question::DidItHappen(cause) => pending.reasons.push(Reason {
                gate: "toolgate".into(),
                rule: None,
                text: format!("The outcome is unknown: {cause}."),
            }),
        }

        caller.unannounced.lock().push(pending.id);
        caller.record(Event::Asked(Arc::new(pending)));
    }

    /// Adds what is known of where the call lands.
    fn add_destinations(
        &self,
        pending: &mut PendingCall,
        tool: &Tool,
        question: Question<'_>,
        log: &RunLog,
    ) {
        let destinations = Destinations::of(tool.definition(), &pending.args);
        let unvouched = log.read(|state| match question {
            Question::Approve { intent, .. } => {
                pending.leak = self
                    .policy()
                    .leak(intent, &state.history, &destinations)
                    .map(Box::new);
                destinations.unvouched(intent, &state.history)
            }
            Question::DidItHappen(_) => {
                let args = pending.args.clone();
                let intent = Intent::in_run(
                    log.start(),
                    &pending.agent,
                    pending.call,
                    tool.definition(),
                    args,
                    pending.created_at,
                );
                destinations.unvouched(&intent, &state.history)
            }
        });
        pending.unvouched = unvouched.iter().map(|each| each.value.clone()).collect();
        if pending.kind == PendingKind::Approval {
            pending.vouchable = unvouched;
        }
    }

    /// Adds what the question's rules say: who must still approve, what they may change, and for how long.
    fn add_terms(
        &self,
        pending: &mut PendingCall,
        approvals: &Approvals,
        intent: &Intent,
        log: &RunLog,
    ) {
        let mut ttls = Vec::new();
        for reason in &pending.reasons {
            let terms = self.policy().terms(reason);
            let rule = reason.rule.clone().unwrap_or_default();
            for mut requirement in terms.requirements {
                pending.needs_other_person = true;
                requirement.approved_by = approvals.approvers(reason, &requirement, intent, log);
                if requirement.missing(&[]) > 0 {
                    pending.requirements.push(requirement);
                }
            }
            for argument in terms.editable {
                if intent.definition().schema().takes(&argument) {
                    pending.editable.push(Editable {
                        argument,
                        rule: rule.clone(),
                    });
                }
            }
            if terms.remember {
                pending.rememberable.push(rule);
            }
            ttls.push(terms.ttl.unwrap_or(self.0.approval_ttl));
        }
        let ttl = ttls.into_iter().min().unwrap_or(self.0.approval_ttl);
        pending.expires_at = Some(pending.created_at.plus(ttl));
    }

    /// Whether a call's question goes to the in-process approver at once. A session lets its lease go first.
    pub(super) fn asks_approver_in_step(&self, caller: &Caller) -> bool {
        self.has_approver() && caller.log.start().kind != RunKind::Session
    }

    /// Puts a question to the in-process approver, if there is one. Returns whether it gave an answer.
    pub(super) async fn ask_approver(&self, pending: &PendingCall) -> Result<bool, StoreError> {
        let Some(approver) = &self.0.approver else {
            return Ok(false);
        };
        let Ok(Some(given)) = AssertUnwindSafe(approver.ask(pending)).catch_unwind().await else {
            return Ok(false);
        };
        // It goes through the store like any other, since someone elsewhere may be answering too.
        match self.answer(pending.id, given).await {
            Ok(_) => Ok(true),
            Err(
                refusal @ (StoreError::Answered { .. }
                | StoreError::Refused(_)
                | StoreError::Forbidden(_)),
            ) => {
                tracing::warn!("{refusal}");
                Ok(matches!(refusal, StoreError::Answered { .. }))
            }
            Err(error) => Err(error),
        }
    }

    /// The answers that end a question, if it has them or the in-process approver gives them now.
    pub(super) async fn answers_to(
        &self,
        caller: &Caller,
        pending: &Arc<PendingCall>,
    ) -> Result<Option<Vec<Answer>>, StoreError> {
        caller.log.flush().await?;
        let mut answers = self.store().settled_answers(pending).await?;
        // It is asked once for each person that a quorum needs, and no more once an answer of its is refused.
        for _ in 0..Requirement::MAX_QUORUM {
            if answers.is_some() || !self.asks_approver_in_step(caller) {
                break;
            }
            let has_answered = self.ask_approver(pending).await?;
            answers = self.store().settled_answers(pending).await?;
            if !has_answered {
                break;
            }
        }
        Ok(answers)
    }

    /// Answers whether a call happened with its own late result. Returns false if a person has answered first.
    pub(super) async fn withdraw_question(
        &self,
        pending: &PendingCall,
        outcome: &CallOutcome,
    ) -> Result<bool, StoreError> {
        let choice = if matches!(outcome, CallOutcome::Output(_)) {
            Choice::Happened
        } else {
            Choice::DidNotHappen
        };
        match self
            .answer(pending.id, Answer::new(choice, LATE_RESULT))
            .await
        {
            Ok(_) => Ok(true),
            Err(StoreError::Answered { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Tells the application of the questions that are new and still open. They must be on disk by now.
    pub(crate) fn announce(&self, caller: &Caller) {
        for id in std::mem::take(&mut *caller.unannounced.lock()) {
            if let Some(on_pending) = &self.0.on_pending
                && let Some(pending) = caller
                    .log
                    .read(|state| state.pending().find(|open| open.id == id).cloned())
            {
                let _ = std::panic::catch_unwind(AssertUnwindSafe(|| on_pending(&pending)));
            }
        }
    }
}
