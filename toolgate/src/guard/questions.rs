//! The questions that calls put to people, and their answers.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt as _;

use super::{CallOutcome, Caller, Guard, Tool};
use crate::gate::policy::Destinations;
use crate::journal::StoreError;
use crate::record::{
    Answer, CallId, Choice, Event, Judgement, PendingCall, PendingKind, Reason, RunKind, ToolResult,
};

/// Stands where a person's name would.
const LATE_RESULT: &str = "its late result";

/// Why a call waits for a person.
#[derive(Clone, Copy)]
pub(super) enum Question<'a> {
    Approve,
    /// This approval was not enough for the gates.
    ApproveAgain(&'a Answer),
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
        let now = caller.log.now();
        let unvouched = tool.map(|tool| {
            let destinations = Destinations::of(tool.definition(), &judged.args);
            caller
                .log
                .read(|state| destinations.strangers(&state.history, tool.definition()))
        });
        let (kind, reasons) = match question {
            Question::Approve | Question::ApproveAgain(_) => {
                (PendingKind::Approval, judged.ruling.reasons_to_defer())
            }
            Question::DidItHappen(cause) => {
                let text = format!("The outcome is unknown: {cause}.");
                (
                    PendingKind::UnknownOutcome,
                    vec![Reason {
                        gate: "toolgate".into(),
                        rule: None,
                        text,
                    }],
                )
            }
        };
        let mut questions = Vec::new();
        if let Question::ApproveAgain(answer) = question {
            questions.push(format!(
                "{} approved this call, and a gate still defers it.",
                answer.by
            ));
        }
        if kind == PendingKind::Approval {
            let decisions = judged
                .ruling
                .opinions
                .iter()
                .filter_map(|opinion| opinion.decision());
            questions.extend(decisions.flat_map(|decision| decision.questions.clone()));
        }
        let mut pending = PendingCall::new(caller.log.start(), judged, kind, now);
        pending.side_effects = tool
            .map(|tool| tool.spec().side_effects.clone())
            .unwrap_or_default();
        pending.reasons = reasons;
        pending.questions = questions;
        pending.unvouched = unvouched.unwrap_or_default();
        pending.needs_other_person = self.policy().forbids_self_approval();
        pending.expires_at = (kind == PendingKind::Approval).then(|| now.plus(self.0.approval_ttl));

        caller.unannounced.lock().push(pending.id);
        caller.record(Event::Asked(Arc::new(pending)));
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
            Err(refusal @ (StoreError::Answered { .. } | StoreError::Refused(_))) => {
                tracing::warn!("{refusal}");
                Ok(matches!(refusal, StoreError::Answered { .. }))
            }
            Err(error) => Err(error),
        }
    }

    /// The answer that a question has, or that the in-process approver gives it now.
    pub(super) async fn answer_to(
        &self,
        caller: &Caller,
        pending: &PendingCall,
    ) -> Result<Option<Answer>, StoreError> {
        caller.log.flush().await?;
        let mut answer = self.store().standing_answer(pending.id).await?;
        if answer.is_none() && self.asks_approver_in_step(caller) {
            self.ask_approver(pending).await?;
            answer = self.store().standing_answer(pending.id).await?;
        }
        match answer {
            Some(answer) if answer.choice.answers() != pending.kind => {
                Err(StoreError::damaged("an answer does not fit its question"))
            }
            answer => Ok(answer),
        }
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
