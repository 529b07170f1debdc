//! How a session ends, and how a fresh one takes over its name.
//!
//! The generations of `NAME` are the sessions `NAME`, `NAME#2`, `NAME#3` and so on, and the latest is the current one.
//! Only a sealed event ends one, and only a sealed start begins the next. Whether it is idle is read from its sealed
//! events too. So no column of the store can be set to clear a session's taint.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::lease::let_go;
use super::{Owner, ServedSession};
use crate::ConfigError;
use crate::guard::session::Session;
use crate::guard::session::hold::patiently;
use crate::guard::{Caller, Guard, GuardError};
use crate::journal::{Loaded, RunLog, StoreError, generation_key};
use crate::record::{
    Answer, CallResult, Choice, Event, Json, PendingCall, PendingKind, RunId, RunState, RunStatus,
    Stage, Timestamp,
};

const IDLE: Duration = Duration::from_secs(30 * 60);
/// The agent of a generation that a reset begins.
const RESET_AGENT: &str = "mcp:toolgate";
/// Stands where a person's name would.
const WITHDRAWN_BY: &str = "the end of its MCP session";

/// When a session ends by itself.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Expiry {
    WhenIdle,
    Never,
}

/// A session of MCP clients, as it stands.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct SessionSummary {
    /// Its key.
    pub key: String,
    /// Its tenant.
    pub tenant: Option<String>,
    /// The run that holds its record.
    pub run: RunId,
    /// The id of its actor.
    pub actor: Option<String>,
    /// Where its run stands.
    pub status: RunStatus,
    /// Whether it has read what a third party may have written.
    pub tainted: bool,
    /// How many calls it has been asked for.
    pub calls: u32,
    /// How many of them wait for a person.
    pub waiting: usize,
    /// When it began.
    pub started_at: Timestamp,
    /// When it was last used.
    pub used_at: Timestamp,
}

/// A session's name and the number of the generation that has this key.
fn split_key(key: &str) -> (&str, u32) {
    let numbered = key.rsplit_once('#');
    let numbered = numbered.and_then(|(name, number)| Some((name, number.parse().ok()?)));
    numbered.unwrap_or((key, 1))
}

impl ServedSession {
    /// Takes the lease of the current generation. `known` is the latest that this process knows of, or 0.
    pub(super) async fn take_current(
        &self,
        known: &mut u32,
    ) -> Result<(Session, RunLog), GuardError> {
        let owner = &self.0.owner;
        let guard = self.guard();
        if *known == 0 {
            *known = owner.latest().await?;
        }
        loop {
            let generation = *known;
            if let Some(log) = patiently(guard, || self.take_generation(generation)).await? {
                return Ok((self.0.owner.generation(generation), log));
            }
            let next = generation
                .checked_add(1)
                .ok_or_else(|| StoreError::damaged("a session has no generation left"))?;
            *known = owner.latest().await?.max(next);
        }
    }

    /// `None` if it is over.
    async fn take_generation(&self, generation: u32) -> Result<Option<RunLog>, GuardError> {
        let Owner { guard, tenant, .. } = &self.0.owner;
        let session = self.0.owner.generation(generation);
        let last = match guard
            .journal()
            .load_session(tenant.as_ref(), &session.0.key)
            .await
        {
            Ok(Some(last)) => last,
            Ok(None) => return session.begin().await.map(Some),
            Err(StoreError::Pruned { .. }) => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        let has_expired = self.0.expiry == Expiry::WhenIdle
            && last.is_session()
            && is_idle(guard, &last.state).await?;
        let is_replaced = || self.0.owner.is_replaced(generation);
        match last.state.status {
            RunStatus::Finished if last.is_session() => return Ok(None),
            status if status.is_final() && last.is_session() => {
                if has_expired || is_replaced().await? {
                    return Ok(None);
                }
                return Err(GuardError::Cancelled(last.state.ending.unwrap_or_default()));
            }
            _ => {}
        }
        if !has_expired && let Err(error) = session.check_owner(&last) {
            return if is_replaced().await? {
                Ok(None)
            } else {
                Err(error)
            };
        }

        let log = guard.journal().take(last).await?;
        // This is asked under the lease, which whoever begins the next generation must have too.
        if is_replaced().await? {
            log.close().await?;
            return Ok(None);
        }
        if !has_expired {
            return Ok(Some(log));
        }
        let caller = guard.caller(log);
        if end(&self.0.owner, generation, &caller).await? {
            return Ok(None);
        }
        // An effect is still running, which counts as use.
        Ok(Some(caller.log.clone()))
    }
}

/// A person's answer counts as use, so that a call which was approved late can still be repeated.
async fn is_idle(guard: &Guard, state: &RunState) -> Result<bool, StoreError> {
    let now = guard.store().now();
    if now.since(state.used_at()) < IDLE {
        return Ok(false);
    }
    for question in state.pending().filter(|question| !question.is_expired(now)) {
        let answers = guard.store().settled_answers(question).await?;
        if answers
            .iter()
            .flatten()
            .any(|answer| now.since(answer.at) < IDLE)
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Ends a generation and lets go of it, unless an effect is running. Its approvals are withdrawn, and its questions
/// about unknown outcomes stay in the inbox.
async fn end(owner: &Owner, generation: u32, caller: &Caller) -> Result<bool, GuardError> {
    let guard = &owner.guard;
    owner.generation(generation).close_leftovers(caller).await?;
    if caller.log.read(|state| state.status == RunStatus::Running) {
        return Ok(false);
    }
    for (call, open) in caller.log.read(|state| state.open.clone()) {
        match open.stage {
            Stage::Waiting(question) if question.kind == PendingKind::Approval => {
                withdraw_approval(guard, caller, &question, WITHDRAWN_BY).await?;
            }
            Stage::Waiting(_) => {}
            // With no tools to choose from, this can only ask whether it happened.
            _ if open.attempts > 0 => {
                guard
                    .admit(caller, &owner.agent, &Default::default(), call)
                    .await?;
            }
            _ => {
                let result = CallResult::Invalid("its session ended before it had a result".into());
                caller.record(Event::Returned { call, result });
            }
        }
    }
    if !finish_if_settled(caller) {
        caller.log.flush().await?;
        begin_empty(owner, generation.saturating_add(1)).await?;
    }
    let_go(guard, caller).await?;
    Ok(true)
}

async fn begin_empty(owner: &Owner, generation: u32) -> Result<(), GuardError> {
    match owner.generation(generation).begin().await {
        Ok(log) => Ok(log.close().await?),
        Err(GuardError::Store(StoreError::Busy(_))) => Ok(()),
        Err(error) => Err(error),
    }
}

fn finish_if_settled(caller: &Caller) -> bool {
    let is_settled = caller.log.read(|state| state.open.is_empty());
    if is_settled {
        let output = Json::default();
        caller.record(Event::Finished { output });
    }
    is_settled
}

/// Finishes a generation that stayed open only for its questions, once it has none.
pub(super) async fn finish_if_replaced(
    guard: &Guard,
    caller: &Caller,
    key: &str,
) -> Result<(), StoreError> {
    let (name, generation) = split_key(key);
    let tenant = caller.log.start().tenant.as_deref();
    if guard.store().is_replaced(tenant, name, generation).await? {
        finish_if_settled(caller);
    }
    Ok(())
}

/// The withdrawal is an answer like any other, so a person who comes later is told that they are too late.
pub(crate) async fn withdraw_approval(
    guard: &Guard,
    caller: &Caller,
    question: &Arc<PendingCall>,
    by: &str,
) -> Result<(), StoreError> {
    let lapse = Answer::new(Choice::Expired, by);
    match guard.answer(question.id, lapse.clone()).await {
        Ok(_)
        | Err(StoreError::Answered { .. } | StoreError::Refused(_) | StoreError::Forbidden(_)) => {}
        Err(error) => return Err(error),
    }
    let answers = guard.store().settled_answers(question).await?;
    let call = question.call;
    let result = caller.record_answers(question, answers.unwrap_or_else(|| vec![lapse]));
    // Any answer but an approval gives the call its result.
    if result.is_none() {
        let problem =
            format!("it was approved, but no client repeated it before {by}, so it was not run");
        tracing::warn!(approval = %question.id, "a call of `{}`: {problem}", question.tool);
        let result = CallResult::Invalid(problem);
        caller.record(Event::Returned { call, result });
    }
    Ok(())
}

impl Guard {
    /// The current generation of each session that an MCP server began, unless it has expired.
    pub(crate) async fn served_sessions(
        &self,
        expiry_of: impl Fn(&str) -> Expiry,
    ) -> Result<Vec<SessionSummary>, StoreError> {
        let mut summaries = Vec::new();
        for (tenant, key) in self.store().served_sessions().await? {
            let (name, generation) = split_key(&key);
            if self
                .store()
                .latest_generation(tenant.as_deref(), name)
                .await?
                > generation
            {
                continue;
            }
            let Some(Loaded { state, .. }) =
                self.journal().load_session(tenant.as_ref(), &key).await?
            else {
                continue;
            };
            let may_expire =
                expiry_of(name) == Expiry::WhenIdle && state.status != RunStatus::Running;
            if may_expire && is_idle(self, &state).await? {
                continue;
            }
            summaries.extend(state.start.as_ref().map(|start| SessionSummary {
                key: name.to_owned(),
                tenant: tenant.as_deref().map(str::to_owned),
                run: start.run,
                actor: start.actor.as_ref().map(|actor| actor.id.clone()),
                status: state.status,
                tainted: state.is_tainted(),
                calls: state.counts.calls,
                waiting: state.pending().count(),
                started_at: state.started_at,
                used_at: state.used_at(),
            }));
        }
        Ok(summaries)
    }

    /// Ends a session, so that the next call under its name begins a fresh one. Returns the run that ended.
    pub(crate) async fn reset_served_session(
        &self,
        tenant: Option<Arc<str>>,
        name: &str,
    ) -> Result<RunId, GuardError> {
        patiently(self, || self.try_to_reset(tenant.clone(), name)).await
    }

    async fn try_to_reset(
        &self,
        tenant: Option<Arc<str>>,
        name: &str,
    ) -> Result<RunId, GuardError> {
        let generation = self
            .store()
            .latest_generation(tenant.as_deref(), name)
            .await?;
        let last = self
            .journal()
            .load_session(tenant.as_ref(), &generation_key(name, generation))
            .await?;
        let last =
            last.filter(|last| last.is_session() && last.state.status != RunStatus::Finished);
        let Some((start, last)) = last.and_then(|last| Some((last.state.start.clone()?, last)))
        else {
            let problem =
                format!("no session has the key {name:?}; list them with `toolgate mcp sessions`");
            return Err(ConfigError::new(problem).into());
        };
        let owner = Owner {
            guard: self.clone(),
            tenant,
            name: name.to_owned(),
            actor: start.actor.clone(),
            agent: RESET_AGENT.into(),
        };
        if last.state.status.is_final() {
            begin_empty(&owner, generation.saturating_add(1)).await?;
            return Ok(start.run);
        }
        let caller = self.caller(self.journal().take(last).await?);
        if end(&owner, generation, &caller).await? {
            return Ok(start.run);
        }
        let_go(self, &caller).await?;
        let problem = format!(
            "an effect of the session {name:?} is running; try again once it has its result"
        );
        Err(ConfigError::new(problem).into())
    }
}
