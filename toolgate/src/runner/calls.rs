//! The calls of one turn, in the model's order. Neighbouring reads run together, and all else one by one.
//!
//! A call is judged once all before it have run, so it is judged on the files and the history that it will meet.

use std::sync::Arc;

use futures_util::{StreamExt as _, TryStreamExt as _};

use super::agent::{AgentConfig, Delegate, DelegateKind};
use super::conversation::{ActiveRun, ConversationRef};
use super::{Denial, RunErrorKind};
use crate::guard::{Guardrail, Permit, Step, ToolReturn};
use crate::journal::StoreError;
use crate::record::{CallId, FailedCall, Judgement, READ_OUTPUT};

const CONCURRENT_READS: usize = 64;

type Guardrails = Arc<[Guardrail<ToolReturn>]>;

/// How far a call, or all the calls of a turn, have come.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Progress {
    /// There is a result for the model, which may be a refusal.
    Done,
    /// There is none yet: a person must answer first.
    Waiting,
}

/// How a call takes its place in a turn.
#[derive(Clone, Copy, PartialEq)]
enum CallKind {
    Read,
    /// A tool with side effects, a sub-agent, which may have some, or a name that may be a slip for either.
    Effect,
    Handoff,
    /// The runner's own tool for reading on in a long output.
    ReadOutput,
}

/// What, earlier in a turn, stops an effect that nobody has approved.
#[derive(Clone, Copy, PartialEq)]
enum SkipAfter {
    /// Before it is judged. Someone who rejects one call is still asked about the next, as in an inbox.
    Failure,
    /// Once it is allowed with no question.
    FailureOrRejection,
}

impl CallKind {
    fn of(agent: &AgentConfig, tool: &str) -> Self {
        match agent.delegates.get(tool) {
            Some(delegate) if delegate.kind == DelegateKind::Handoff => Self::Handoff,
            None if tool == READ_OUTPUT => Self::ReadOutput,
            None if agent
                .tools
                .get(tool)
                .is_some_and(|tool| !tool.spec().has_effects()) =>
            {
                Self::Read
            }
            _ => Self::Effect,
        }
    }
}

impl ActiveRun {
    /// Takes a turn's open calls as far as they can go.
    ///
    /// Behind a call that waits for a person, calls are judged and not run, so that all the turn's questions are put at
    /// once. They are judged again when the run is resumed.
    pub(super) async fn run_calls(
        &self,
        conversation: ConversationRef<'_>,
        agent: &AgentConfig,
        calls: Vec<CallId>,
    ) -> Result<Progress, RunErrorKind> {
        let guardrails: Guardrails = responsible_agents(&conversation, agent)
            .flat_map(|agent| agent.guardrails.tool_result.iter().cloned())
            .collect();
        let mut reads = Vec::new();
        let mut handoffs = Vec::new();
        // Whether any call so far waits, and whether the reads from here on come after an effect that has not run.
        let mut is_waiting = false;
        let mut holds_reads = false;

        for call in calls {
            let kind = self
                .caller
                .log
                .read(|state| Some(CallKind::of(agent, &state.open.get(&call)?.request.name)));
            let Some(kind) = kind else { continue };
            if kind == CallKind::ReadOutput {
                self.read_output(conversation, call);
                continue;
            }
            if self.refuse_repeat(agent, call) {
                continue;
            }
            if kind == CallKind::Effect {
                self.read_together(std::mem::take(&mut reads), &guardrails)
                    .await?;
                let progress = if is_waiting {
                    self.judge_ahead(conversation, agent, call).await?
                } else {
                    self.run_effect(conversation, agent, call, &guardrails)
                        .await?
                };
                if progress == Progress::Waiting {
                    is_waiting = true;
                    holds_reads = true;
                }
                continue;
            }
            match self.admit(conversation, agent, call).await? {
                Step::Denied(..) | Step::Invalid(_) | Step::Answered(_) => {}
                Step::Waiting(_) | Step::Elsewhere => is_waiting = true,
                Step::Permitted(permit) => match agent.delegates.get(&permit.tool().spec().name) {
                    Some(delegate) => handoffs.push((permit, delegate)),
                    None if holds_reads => {}
                    None => reads.push(permit),
                },
            }
        }
        self.read_together(reads, &guardrails).await?;
        if is_waiting {
            return Ok(Progress::Waiting);
        }
        self.hand_over(conversation, agent, handoffs)?;
        Ok(Progress::Done)
    }

    async fn read_together(
        &self,
        mut reads: Vec<Permit>,
        guardrails: &Guardrails,
    ) -> Result<(), RunErrorKind> {
        let execute = |permit| self.runner.guard.execute(&self.caller, permit, guardrails);
        // One read is the common case, and needs no queue.
        if reads.len() > 1 {
            let reads: Vec<_> = reads.into_iter().map(execute).collect();
            futures_util::stream::iter(reads)
                .buffer_unordered(CONCURRENT_READS)
                .try_for_each(|_| std::future::ready(Ok(())))
                .await?;
        } else if let Some(read) = reads.pop() {
            execute(read).await?;
        }
        Ok(())
    }

    /// Judges and runs an effect or a sub-agent.
    async fn run_effect(
        &self,
        conversation: ConversationRef<'_>,
        agent: &AgentConfig,
        call: CallId,
        guardrails: &Guardrails,
    ) -> Result<Progress, RunErrorKind> {
        self.ensure_active().await?;
        if let Some((judged, delegate)) = self.begun_sub_agent(agent, call) {
            return self
                .call_sub_agent(conversation, agent, &judged, delegate, guardrails)
                .await;
        }
        if self
            .skip_if_needed(conversation, agent, call, SkipAfter::Failure)
            .await?
        {
            return Ok(Progress::Done);
        }
        // A call that was permitted and has no result is judged again: its approval lapsed, or its outcome is unknown.
        loop {
            let permit = match self.admit(conversation, agent, call).await? {
                Step::Permitted(permit) => permit,
                Step::Denied(..) | Step::Invalid(_) | Step::Answered(_) => {
                    return Ok(Progress::Done);
                }
                Step::Waiting(_) | Step::Elsewhere => return Ok(Progress::Waiting),
            };
            if self
                .skip_if_needed(conversation, agent, call, SkipAfter::FailureOrRejection)
                .await?
            {
                return Ok(Progress::Done);
            }
            self.ensure_active().await?;
            if let Some(delegate) = agent.delegates.get(&permit.tool().spec().name) {
                return self
                    .call_sub_agent(conversation, agent, permit.judged(), delegate, guardrails)
                    .await;
            }
            if self
                .runner
                .guard
                .execute(&self.caller, permit, guardrails)
                .await?
                .is_some()
            {
                return Ok(Progress::Done);
            }
            self.ensure_active().await?;
        }
    }

    /// Judges an effect that cannot run yet. Only a refusal gives it a result.
    async fn judge_ahead(
        &self,
        conversation: ConversationRef<'_>,
        agent: &AgentConfig,
        call: CallId,
    ) -> Result<Progress, RunErrorKind> {
        if self.begun_sub_agent(agent, call).is_some() {
            return Ok(Progress::Waiting);
        }
        if self
            .skip_if_needed(conversation, agent, call, SkipAfter::Failure)
            .await?
        {
            return Ok(Progress::Done);
        }
        match self.admit(conversation, agent, call).await? {
            Step::Denied(..) | Step::Invalid(_) | Step::Answered(_) => Ok(Progress::Done),
            Step::Permitted(_) | Step::Waiting(_) | Step::Elsewhere => Ok(Progress::Waiting),
        }
    }

    /// The model asked for this effect before it knew that an earlier one would fail, so it runs only if a person has
    /// approved it. Returns whether it was skipped.
    async fn skip_if_needed(
        &self,
        conversation: ConversationRef<'_>,
        agent: &AgentConfig,
        call: CallId,
        cause: SkipAfter,
    ) -> Result<bool, StoreError> {
        let stops_it = |failed: &&FailedCall| {
            failed.call < call
                && CallKind::of(agent, &failed.tool) == CallKind::Effect
                && (!failed.was_rejected || cause == SkipAfter::FailureOrRejection)
        };
        let failed = self.caller.log.read(|state| {
            let failed = state
                .conversation(conversation.thread)?
                .failed_calls
                .iter()
                .find(stops_it)?;
            // A name that is no tool's has its own error, which the model needs.
            let open = state
                .open
                .get(&call)
                .filter(|open| agent.tools.get(&open.request.name).is_some())?;
            open.is_untouched().then_some(failed.call)
        });
        let Some(after) = failed else {
            return Ok(false);
        };
        self.runner.guard.skip(&self.caller, call, after).await?;
        Ok(true)
    }

    /// The ALLOW of a sub-agent that has begun. Refusing it now would orphan what it has done and what it waits for.
    fn begun_sub_agent<'a>(
        &self,
        agent: &'a AgentConfig,
        call: CallId,
    ) -> Option<(Arc<Judgement>, &'a Delegate)> {
        let judged = self.caller.log.read(|state| {
            state
                .conversation(Some(call))
                .and(state.open.get(&call)?.allowed.clone())
        })?;
        agent
            .delegates
            .get(&*judged.tool)
            .map(|delegate| (judged, delegate))
    }

    async fn admit(
        &self,
        conversation: ConversationRef<'_>,
        agent: &AgentConfig,
        call: CallId,
    ) -> Result<Step, RunErrorKind> {
        let step = self
            .runner
            .guard
            .admit(&self.caller, &agent.name, agent.tools.toolbox(), call)
            .await?;
        if let Step::Denied(judged, _) = &step
            && responsible_agents(&conversation, agent).any(|agent| agent.limits.end_on_denial)
        {
            let denied = self
                .caller
                .log
                .read(|state| state.counts.last_denied.clone());
            // The journal's copy has no secret.
            let denial = Denial::of(self.caller.log.id(), denied.as_ref().unwrap_or(judged));
            return Err(RunErrorKind::Denied(Box::new(denial)));
        }
        Ok(step)
    }
}

/// The agents that have a say over a call: the one that makes it, and those that it works for.
fn responsible_agents<'a>(
    conversation: &'a ConversationRef<'a>,
    agent: &'a AgentConfig,
) -> impl Iterator<Item = &'a AgentConfig> {
    conversation
        .ancestors(agent)
        .flat_map(|(conversation, current)| conversation.agents(current))
}
