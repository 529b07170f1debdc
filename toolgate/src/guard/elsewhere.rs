//! Holds an effect back while another call has an unknown outcome, so that neither a fresh run nor a cent less is a
//! way to run it again.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;

use super::caller::held_arguments;
use super::{Caller, Guard, Tool};
use crate::journal::{Loaded, Question, StoreError, Unsettled};
use crate::record::{
    Answer, CallId, CallResult, Choice, Event, PendingCall, RunId, RunKind, RunState, Stage, Start,
    Timestamp, ToolResult, is_same_value,
};
use crate::tool::ToolSpec;

/// What was read of abandoned runs is forgotten past this many.
const MAX_RUNS_KEPT: usize = 65_536;

/// Why an effect is not put to the gates.
pub(super) enum HeldBack {
    /// Nobody has answered another run's question about the same call.
    Asked(Arc<PendingCall>),
    /// A person has answered that it happened.
    Happened(Arc<PendingCall>),
    /// The worker of this run died under the same call, and no other has taken the run up.
    Abandoned(RunId),
    /// A call of this run to the same destinations has an unknown outcome.
    SamePlaceHere(CallId),
    /// One of the same actor has, in another run.
    SamePlaceIn(RunId),
}

impl HeldBack {
    /// Gives an open call its refusal, and returns what its maker is told.
    pub(super) fn close(&self, caller: &Caller, call: CallId) -> Option<ToolResult> {
        const ASK: &str =
            "so this call was not run; a person must first say whether that one happened";
        let problem = match self {
            Self::Asked(question) => is_unknown_in(question.run_id),
            Self::Abandoned(run) => is_unknown_in(*run),
            Self::Happened(question) => {
                let id = id_of_answer(question);
                caller.record(Event::Repeated { call, id });
                took_effect_in(question.run_id)
            }
            Self::SamePlaceHere(earlier) => {
                format!("{earlier} has the same destination and an unknown outcome, {ASK}")
            }
            Self::SamePlaceIn(run) => {
                format!("a call to the same destination has an unknown outcome in run {run}, {ASK}")
            }
        };
        let result = CallResult::Invalid(problem);
        caller.record(Event::Returned { call, result })
    }
}

/// An effect that an agent's worker was running when it died.
#[derive(Clone)]
struct AbandonedEffect {
    start: Arc<Start>,
    tool: Arc<str>,
    args: Arc<Value>,
}

/// The effects of each run whose lease has lapsed, by its id and that lease's end, so that each is read once.
#[derive(Default)]
pub(super) struct AbandonedEffects(Mutex<HashMap<(RunId, Timestamp), Vec<AbandonedEffect>>>);

impl Guard {
    /// What keeps an open effect from being judged.
    pub(super) async fn hold_on(
        &self,
        caller: &Caller,
        tool: &Tool,
        args: &Value,
    ) -> Result<Option<HeldBack>, StoreError> {
        let start = caller.log.start();
        // A session has looked at other runs before it proposed the call, and an agent's run pauses at its own.
        if start.kind != RunKind::Agent {
            return self.hold_here(caller, tool.spec(), args).await;
        }
        let tenant = start.tenant.as_deref();
        let mut unknown = self.journal().unsettled_effects(tenant).await?;
        if unknown.has_unheld_session {
            self.find_unknown_outcomes().await?;
            unknown = self.journal().unsettled_effects(tenant).await?;
        }
        self.hold_elsewhere(caller, tool.spec(), args, &unknown)
            .await
    }

    async fn hold_here(
        &self,
        caller: &Caller,
        tool: &ToolSpec,
        args: &Value,
    ) -> Result<Option<HeldBack>, StoreError> {
        if !tool.is_at_most_once() {
            return Ok(None);
        }
        let unsettled: Vec<_> = caller.log.read(|state| {
            let unknown = state.open.iter().filter(|(_, open)| {
                open.stage.has_unknown_outcome()
                    && open.request.name == tool.name
                    && held_arguments(open).is_some_and(|held| is_same_place(tool, &held, args))
            });
            unknown
                .map(|(call, open)| (*call, open.stage.clone()))
                .collect()
        });
        for (earlier, stage) in unsettled {
            // A session takes an answer up only when that very call is repeated.
            if let Stage::Waiting(question) = &stage
                && self.store().settled_answers(question).await?.is_some()
            {
                continue;
            }
            return Ok(Some(HeldBack::SamePlaceHere(earlier)));
        }
        Ok(None)
    }

    /// What the tenant's other runs have against a call. An idempotent tool is no exception, since a new call would
    /// give its service a new key.
    pub(super) async fn hold_elsewhere(
        &self,
        caller: &Caller,
        tool: &ToolSpec,
        args: &Value,
        unknown: &Unsettled,
    ) -> Result<Option<HeldBack>, StoreError> {
        for question in &unknown.questions {
            if !is_same_call_elsewhere(self, caller, question, &tool.name, args).await? {
                continue;
            }
            let question = &question.call;
            let Some(answers) = self.store().settled_answers(question).await? else {
                return Ok(Some(HeldBack::Asked(question.clone())));
            };
            if let Some(hold) = self.hold_after_answer(caller, question, &answers) {
                return Ok(Some(hold));
            }
        }
        self.hold_without_question(caller, tool, args, unknown)
            .await
    }

    /// The answer stays with the run that asked, which may be waiting for it too. Another of its actor is told once.
    pub(super) fn hold_after_answer(
        &self,
        caller: &Caller,
        question: &Arc<PendingCall>,
        answers: &[Answer],
    ) -> Option<HeldBack> {
        let was_told = caller
            .log
            .read(|state| !state.calls_with_id(&id_of_answer(question)).is_empty());
        let has_happened_lately = answers.last().is_some_and(|answer| {
            answer.choice == Choice::Happened
                && caller.log.now().since(answer.at) < self.0.approval_ttl
        });
        let is_news = has_happened_lately && !was_told && is_owed_the_answer(caller, question);
        is_news.then(|| HeldBack::Happened(question.clone()))
    }

    /// What other runs have against a call, beyond the questions that are about this very call.
    pub(super) async fn hold_without_question(
        &self,
        caller: &Caller,
        tool: &ToolSpec,
        args: &Value,
        unknown: &Unsettled,
    ) -> Result<Option<HeldBack>, StoreError> {
        let own = caller.log.start();
        for question in unknown.questions.iter().map(|question| &question.call) {
            if question.run_id != own.run
                && *question.tool == *tool.name
                && is_owed_the_answer(caller, question)
                && is_same_place(tool, &question.args, args)
                && self.store().settled_answers(question).await?.is_none()
            {
                return Ok(Some(HeldBack::SamePlaceIn(question.run_id)));
            }
        }
        let actor = |start: &Start| start.actor.as_ref().map(|actor| actor.id.clone());
        for effect in self.abandoned_effects(own, unknown).await? {
            if *effect.tool != *tool.name {
                continue;
            }
            if may_mean_the_same(&effect.args, args) {
                return Ok(Some(HeldBack::Abandoned(effect.start.run)));
            }
            if actor(&effect.start) == actor(own) && is_same_place(tool, &effect.args, args) {
                return Ok(Some(HeldBack::SamePlaceIn(effect.start.run)));
            }
        }
        Ok(None)
    }

    /// Nobody is asked about these until their runs are resumed, which takes their agents.
    async fn abandoned_effects(
        &self,
        own: &Start,
        unknown: &Unsettled,
    ) -> Result<Vec<AbandonedEffect>, StoreError> {
        let kept = &self.0.abandoned_effects.0;
        let mut effects = Vec::new();
        for lapsed in unknown.lapsed.iter().filter(|(run, _)| *run != own.run) {
            let known = kept.lock().get(lapsed).cloned();
            if let Some(known) = known {
                effects.extend(known);
                continue;
            }
            let read = match self.journal().load(lapsed.0).await {
                Ok(run) => effects_under_way(&run.state),
                // One that is damaged must not stop the effects of all others, and the audit reports it.
                Err(
                    StoreError::Tampered { .. }
                    | StoreError::Damaged(_)
                    | StoreError::NotFound { .. }
                    | StoreError::Pruned { .. },
                ) => Vec::new(),
                Err(error) => return Err(error),
            };
            effects.extend(read.iter().cloned());
            let mut kept = kept.lock();
            if kept.len() == MAX_RUNS_KEPT {
                kept.clear();
            }
            kept.insert(*lapsed, read);
        }
        Ok(effects)
    }
}

/// The effects that an agent's run has begun, and that have neither a result nor a question.
fn effects_under_way(state: &RunState) -> Vec<AbandonedEffect> {
    let start = state.start.as_ref();
    let Some(start) = start.filter(|start| start.kind == RunKind::Agent) else {
        return Vec::new();
    };
    let open = state.open.values();
    let begun = open.filter(|open| open.attempts > 0 && !matches!(open.stage, Stage::Waiting(_)));
    begun
        .filter_map(|open| open.allowed.as_ref())
        .map(|judged| AbandonedEffect {
            start: start.clone(),
            tool: judged.tool.clone(),
            args: judged.args.clone(),
        })
        .collect()
}

fn is_same_place(tool: &ToolSpec, left: &Value, right: &Value) -> bool {
    let mut names = tool.destinations.iter();
    !tool.destinations.is_empty() && names.all(|name| may_mean_the_same(&left[name], &right[name]))
}

/// A service may pass over letter case, spaces around a text and a null, so those are no way to make a call a new one.
fn may_mean_the_same(left: &Value, right: &Value) -> bool {
    match (left, right) {
        (Value::String(left), Value::String(right)) => {
            let [left, right] =
                [left, right].map(|text| text.trim().chars().flat_map(char::to_lowercase));
            left.eq(right)
        }
        (Value::Array(left), Value::Array(right)) => {
            let mut pairs = left.iter().zip(right);
            left.len() == right.len() && pairs.all(|(left, right)| may_mean_the_same(left, right))
        }
        (Value::Object(left_fields), Value::Object(right_fields)) => {
            let is_also_left = |(name, value): (_, &Value)| {
                value.is_null() || left_fields.contains_key::<String>(name)
            };
            right_fields.iter().all(is_also_left)
                && left_fields
                    .iter()
                    .all(|(name, value)| may_mean_the_same(value, &right[name]))
        }
        _ => is_same_value(left, right),
    }
}

/// A run notes under this id that it was told the answer.
fn id_of_answer(question: &PendingCall) -> String {
    format!("the answer to {}", question.id)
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
    question: &Question,
    tool: &str,
    args: &Value,
) -> Result<bool, StoreError> {
    let call = &question.call;
    if call.run_id == caller.log.id() || *call.tool != *tool {
        return Ok(false);
    }
    if may_mean_the_same(&call.args, args) {
        return Ok(true);
    }
    let look_up = || first_arguments(guard, call);
    let first = question.first_arguments.get_or_try_init(look_up).await?;
    Ok(first
        .as_ref()
        .is_some_and(|first| may_mean_the_same(first, args)))
}

/// The arguments that a session's call had before a person edited it.
async fn first_arguments(
    guard: &Guard,
    call: &PendingCall,
) -> Result<Option<Arc<Value>>, StoreError> {
    let Some(key) = guard.store().run(call.run_id).await?.session else {
        return Ok(None);
    };
    let Some(last) = load(guard, call.tenant.as_ref(), &key).await? else {
        return Ok(None);
    };
    let first = last.state.first_arguments(call.call).cloned();
    guard.journal().put_back(last);
    Ok(first)
}

/// Whether an effect that has begun is this call. Whoever repeats a call does not know that a person has edited it.
#[cfg(feature = "mcp")]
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
