//! Finds the same effect unsettled in another session. A client that has reconnected waits for one that is running, and
//! takes over the answer about one that was lost.

use std::sync::Arc;

use serde_json::Value;

use super::ServedSession;
use super::lease::let_go;
use crate::guard::elsewhere::{
    HeldBack, began_as, is_owed_the_answer, is_same_call_elsewhere, load,
};
use crate::guard::session::Session;
use crate::guard::{Caller, GuardError};
use crate::journal::StoreError;
use crate::record::{
    Answer, CallId, Choice, OpenCall, PendingCall, PendingKind, RunId, RunKind, Stage, ToolResult,
};
use crate::tool::ToolSpec;

pub(super) enum Elsewhere {
    /// It is running, or was when its process was last heard of.
    UnderWay,
    /// Nobody has said whether it happened.
    Unknown(Arc<PendingCall>),
    /// A person has said that it happened, and no client has been told.
    Happened(RunId, ToolResult),
    /// It is refused for what is known of a call in another run.
    Held(HeldBack),
}

impl ServedSession {
    /// It waits for no other session's lease, since two sessions could then wait for each other.
    pub(super) async fn find_elsewhere(
        &self,
        caller: &Caller,
        tool: &ToolSpec,
        args: &Value,
    ) -> Result<Option<Elsewhere>, GuardError> {
        let guard = self.guard();
        let own = caller.log.start();
        let unsettled = guard
            .journal()
            .unsettled_effects(own.tenant.as_deref())
            .await?;
        for question in &unsettled.questions {
            if !is_same_call_elsewhere(guard, caller, question, &tool.name, args).await? {
                continue;
            }
            let question = &question.call;
            let Some(answers) = guard.store().settled_answers(question).await? else {
                return Ok(Some(Elsewhere::Unknown(question.clone())));
            };
            if is_owed_the_answer(caller, question)
                && let Some(found) = self.take_answer(caller, question, answers).await?
            {
                return Ok(Some(found));
            }
        }

        let is_out = |open: &OpenCall| {
            let is_unlisted = |question: &PendingCall| {
                question.kind == PendingKind::UnknownOutcome
                    && !unsettled
                        .questions
                        .iter()
                        .any(|listed| listed.call.id == question.id)
            };
            match &open.stage {
                Stage::Running => true,
                Stage::Waiting(question) => is_unlisted(question),
                Stage::Proposed | Stage::Allowed | Stage::Lost(_) => false,
            }
        };
        for key in &unsettled.running {
            if tool.idempotent || own.session.as_ref() == Some(key) {
                continue;
            }
            let Some(last) = load(guard, own.tenant.as_ref(), key).await? else {
                continue;
            };
            let is_this_call = |(call, open): (&CallId, &OpenCall)| {
                is_out(open) && began_as(&last.state, *call, &tool.name, args)
            };
            if last.state.open.iter().any(is_this_call) {
                let session = Session::of_anyone(guard, own.tenant.clone(), key.clone());
                session.ask_about_orphans(last).await?;
                return Ok(Some(Elsewhere::UnderWay));
            }
            guard.journal().put_back(last);
        }
        let hold = guard.hold_without_question(caller, tool, args, &unsettled);
        Ok(hold.await?.map(Elsewhere::Held))
    }

    /// Moves an answer into the session that asked, so that it is told once.
    async fn take_answer(
        &self,
        repeater: &Caller,
        question: &Arc<PendingCall>,
        answers: Vec<Answer>,
    ) -> Result<Option<Elsewhere>, GuardError> {
        let guard = self.guard();
        let run = guard.journal().load(question.run_id).await?;
        // Any other kind of run takes its answers when it is resumed.
        let start = run.state.start.clone();
        let Some(key) = start
            .filter(|start| start.kind == RunKind::Session)
            .and_then(|start| start.session.clone())
        else {
            let hold = guard.hold_after_answer(repeater, question, &answers);
            return Ok(hold.map(Elsewhere::Held));
        };
        let caller = match guard.journal().take(run).await {
            Err(StoreError::Busy(_)) => return Ok(Some(Elsewhere::UnderWay)),
            log => guard.caller(log?),
        };
        let has_happened = answers
            .last()
            .is_some_and(|answer| answer.choice == Choice::Happened);
        let result = caller.record_answers(question, answers);
        super::generations::finish_if_replaced(guard, &caller, &key).await?;
        let_go(guard, &caller).await?;
        let result = result.filter(|_| has_happened);
        Ok(result.map(|result| Elsewhere::Happened(question.run_id, result)))
    }
}
