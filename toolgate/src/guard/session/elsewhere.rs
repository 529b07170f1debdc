//! Holds an effect back while the same call has an unknown outcome in another run, so that a fresh session is no way to
//! run it again.

use std::sync::Arc;

use serde_json::Value;

use super::Session;
use crate::guard::{Admission, Caller, Denial, Guard, GuardError, Tool};
use crate::journal::{Loaded, StoreError};
use crate::record::{
    CallId, CallResult, Choice, Event, PendingCall, RunId, RunState, Stage, ToolCall, is_same_value,
};

impl Session {
    /// What a request gets in place of a judgement, if the same effect may have happened in another run.
    pub(super) async fn hold_back(
        &self,
        caller: &Caller,
        tool: &Tool,
        request: &ToolCall,
    ) -> Result<Option<Admission>, GuardError> {
        let guard = self.guard();
        let unsettled = guard
            .store()
            .unsettled_effects(self.0.tenant.clone())
            .await?;
        if unsettled.questions.is_empty() || has_begun_here(caller, tool, request) {
            return Ok(None);
        }
        let Some(args) = caller.as_judged(tool, request) else {
            return Ok(None);
        };
        for question in &unsettled.questions {
            if !is_same_call_elsewhere(guard, caller, question, &request.name, &args).await? {
                continue;
            }
            let Some(answers) = guard.store().settled_answers(question).await? else {
                refuse(caller, request.clone(), is_unknown_in(question.run_id));
                return Ok(Some(Admission::Waiting((**question).clone())));
            };
            // The answer stays with the session that asked, which may be waiting for it too. This one is told once.
            let id = format!("the answer to {}", question.id);
            let was_told = caller
                .log
                .read(|state| !state.calls_with_id(&id).is_empty());
            let has_happened_lately = answers.last().is_some_and(|answer| {
                answer.choice == Choice::Happened
                    && caller.log.now().since(answer.at) < guard.0.approval_ttl
            });
            if has_happened_lately && !was_told && is_owed_the_answer(caller, question) {
                let call = caller.propose(request.clone());
                caller.record(Event::Repeated { call, id });
                let result = CallResult::Invalid(took_effect_in(question.run_id));
                let result = caller.record(Event::Returned { call, result });
                let result = result.ok_or(GuardError::NotRunning(call))?;
                let denial = Denial::without_a_gate(caller.log.id(), call, &request.name, &result);
                return Ok(Some(Admission::Denied(denial)));
            }
        }
        Ok(None)
    }
}

/// Such a request is held back, or refused, by this session's own record.
fn has_begun_here(caller: &Caller, tool: &Tool, request: &ToolCall) -> bool {
    match caller.find_repeat(tool, request) {
        Some((_, Stage::Proposed)) => false,
        Some((call, _)) => caller.log.read(|state| state.begun(call).is_some()),
        None => caller.find_begun(tool, request).is_some(),
    }
}

pub(super) fn is_unknown_in(run: RunId) -> String {
    format!("the same call has an unknown outcome in run {run}, so it was not run")
}

pub(super) fn took_effect_in(run: RunId) -> String {
    format!("the same call took effect in run {run}, so it was not run")
}

/// An answer is owed to whoever made the call, and says nothing of another's.
pub(super) fn is_owed_the_answer(caller: &Caller, question: &PendingCall) -> bool {
    let own = caller.log.start().actor.as_ref();
    question.actor.as_ref().map(|actor| &actor.id) == own.map(|actor| &actor.id)
}

/// Whether another run's question is about this call, or about what a person edited it into.
pub(super) async fn is_same_call_elsewhere(
    guard: &Guard,
    caller: &Caller,
    question: &PendingCall,
    tool: &str,
    args: &Value,
) -> Result<bool, GuardError> {
    if question.run_id == caller.log.id() || *question.tool != *tool {
        return Ok(false);
    }
    if is_same_value(&question.args, args) {
        return Ok(true);
    }
    let Some(key) = guard.store().run(question.run_id).await?.session else {
        return Ok(false);
    };
    let Some(last) = load(guard, question.tenant.as_ref(), &key).await? else {
        return Ok(false);
    };
    let is_same = began_as(&last.state, question.call, tool, args);
    guard.journal().put_back(last);
    Ok(is_same)
}

/// Whether an effect that has begun is this call. Whoever repeats a call does not know that a person has edited it.
pub(super) fn began_as(state: &RunState, call: CallId, tool: &str, args: &Value) -> bool {
    let Some(begun) = state.begun(call).filter(|begun| *begun.tool == *tool) else {
        return false;
    };
    let spellings = [Some(&begun.args), state.first_arguments(call)];
    spellings
        .into_iter()
        .flatten()
        .any(|spelling| is_same_value(spelling, args))
}

/// Records a request that gets no further, and why.
pub(super) fn refuse(caller: &Caller, request: ToolCall, problem: String) -> CallId {
    let call = caller.propose(request);
    let result = CallResult::Invalid(problem);
    caller.record(Event::Returned { call, result });
    call
}

/// A guard's session. One that is damaged must not stop the effects of all others, and the audit reports it.
pub(super) async fn load(
    guard: &Guard,
    tenant: Option<&Arc<str>>,
    key: &str,
) -> Result<Option<Loaded>, StoreError> {
    match guard.journal().load_session(tenant, key).await {
        Ok(last) => Ok(last.filter(Loaded::is_session)),
        Err(StoreError::Tampered { .. } | StoreError::Damaged(_)) => Ok(None),
        Err(error) => Err(error),
    }
}
