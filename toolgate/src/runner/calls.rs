//! The calls of one turn, in the model's order. Neighbouring reads run together, and all else one by one.
//!
//! A call is judged once all before it have run, so it is judged on the files and the history that it will meet.

use std::sync::Arc;

use futures_util::{StreamExt as _, TryStreamExt as _};
use tracing::Instrument as _;

use super::agent::{Delegate, Role};
use super::conversation::{Flow, Running, Strand};
use super::{Denial, RunErrorKind, RunEvent};
use crate::guard::{Guardrail, Permit, Step, ToolReturn};
use crate::journal::StoreError;
use crate::record::{CallId, CallResult, Event, FailedCall, Judgement, Message};

const CONCURRENT_READS: usize = 64;

type Guardrails = Arc<[Guardrail<ToolReturn>]>;

/// How a call takes its place in a turn.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Read,
    /// A tool with side effects, a sub-agent, which may have some, or a name that may be a slip for either.
    Effect,
    Handoff,
}

/// What, earlier in a turn, stops an effect that nobody has approved.
#[derive(Clone, Copy, PartialEq)]
enum Stops {
    /// Before it is judged. Someone who rejects one call is still asked about the next, as in an inbox.
    Failure,
    /// Once it is allowed with no question.
    FailureOrRejection,
}

impl Kind {
    fn of(role: &Role, tool: &str) -> Self {
        match role.delegates.get(tool) {
            Some(delegate) if delegate.is_handoff => Self::Handoff,
            None if role.tools.get(tool).is_some_and(|tool| !tool.spec().has_effects()) => Self::Read,
            _ => Self::Effect,
        }
    }
}

impl Running {
    /// Takes a turn's open calls as far as they can go, and says whether all are settled.
    ///
    /// Behind a call that waits for a person, calls are judged and not run, so that all the turn's questions are put at
    /// once. They are judged again when the run is resumed.
    pub(super) async fn run_calls(
        &self,
        strand: Strand<'_>,
        role: &Role,
        calls: Vec<CallId>,
    ) -> Result<bool, RunErrorKind> {
        let guardrails: Guardrails =
            overseers(&strand, role).flat_map(|role| role.guardrails.tool_result.iter().cloned()).collect();
        let mut reads = Vec::new();
        let mut handoffs = Vec::new();
        // Whether any call so far waits, and whether the reads from here on come after an effect that has not run.
        let mut is_waiting = false;
        let mut holds_reads = false;

        for call in calls {
            let kind = self.caller.log.read(|state| Some(Kind::of(role, &state.open.get(&call)?.request.name)));
            let Some(kind) = kind else { continue };
            if kind == Kind::Effect {
                self.read_together(std::mem::take(&mut reads), &guardrails).await?;
                let is_settled = if is_waiting {
                    self.judge_ahead(strand, role, call).await?
                } else {
                    self.carry_out(strand, role, call, &guardrails).await?
                };
                is_waiting |= !is_settled;
                holds_reads |= !is_settled;
                continue;
            }
            match self.admit(strand, role, call).await? {
                Step::Denied(..) | Step::Invalid(_) | Step::Answered(_) => {}
                Step::Waiting(_) | Step::Elsewhere => is_waiting = true,
                Step::Permitted(permit) => match role.delegates.get(&permit.tool().spec().name) {
                    Some(delegate) => handoffs.push((permit, delegate)),
                    None if holds_reads => {}
                    None => reads.push(permit),
                },
            }
        }
        self.read_together(reads, &guardrails).await?;
        if !is_waiting {
            self.hand_over(strand, role, handoffs)?;
        }
        Ok(!is_waiting)
    }

    async fn read_together(&self, mut reads: Vec<Permit>, guardrails: &Guardrails) -> Result<(), RunErrorKind> {
        let execute = |permit| self.runner.guard.execute(&self.caller, permit, guardrails);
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

    /// Judges and runs an effect or a sub-agent, and says whether it is settled.
    async fn carry_out(
        &self,
        strand: Strand<'_>,
        role: &Role,
        call: CallId,
        guardrails: &Guardrails,
    ) -> Result<bool, RunErrorKind> {
        self.may_go_on().await?;
        if let Some((judged, delegate)) = self.under_way(role, call) {
            return self.consult((&strand, role), &judged, delegate, guardrails).await;
        }
        if self.skip_after(strand, role, call, Stops::Failure).await? {
            return Ok(true);
        }
        loop {
            let permit = match self.admit(strand, role, call).await? {
                Step::Permitted(permit) => permit,
                Step::Denied(..) | Step::Invalid(_) | Step::Answered(_) => return Ok(true),
                Step::Waiting(_) | Step::Elsewhere => return Ok(false),
            };
            if self.skip_after(strand, role, call, Stops::FailureOrRejection).await? {
                return Ok(true);
            }
            self.may_go_on().await?;
            if let Some(delegate) = role.delegates.get(&permit.tool().spec().name) {
                return self.consult((&strand, role), permit.judged(), delegate, guardrails).await;
            }
            if self.runner.guard.execute(&self.caller, permit, guardrails).await?.is_some() {
                return Ok(true);
            }
            self.may_go_on().await?;
        }
    }

    /// Judges an effect that cannot run yet, and says whether that settled it.
    async fn judge_ahead(&self, strand: Strand<'_>, role: &Role, call: CallId) -> Result<bool, RunErrorKind> {
        if self.under_way(role, call).is_some() {
            return Ok(false);
        }
        if self.skip_after(strand, role, call, Stops::Failure).await? {
            return Ok(true);
        }
        Ok(matches!(self.admit(strand, role, call).await?, Step::Denied(..) | Step::Invalid(_) | Step::Answered(_)))
    }

    /// The model asked for this effect before it knew that an earlier one would fail, so it runs only if a person has
    /// approved it. Returns whether it was skipped.
    async fn skip_after(
        &self,
        strand: Strand<'_>,
        role: &Role,
        call: CallId,
        stops: Stops,
    ) -> Result<bool, StoreError> {
        let stops_it = |failed: &&FailedCall| {
            failed.call < call
                && Kind::of(role, &failed.tool) == Kind::Effect
                && (!failed.was_rejected || stops == Stops::FailureOrRejection)
        };
        let failed = self.caller.log.read(|state| {
            let failed = state.conversation(strand.thread)?.failed_calls.iter().find(stops_it)?;
            // A name that is no tool's has its own error, which the model needs.
            let open = state.open.get(&call).filter(|open| role.tools.get(&open.request.name).is_some())?;
            open.is_untouched().then_some(failed.call)
        });
        let Some(after) = failed else { return Ok(false) };
        self.runner.guard.skip(&self.caller, call, after).await?;
        Ok(true)
    }

    /// The ALLOW of a sub-agent that has begun. Refusing it now would orphan what it has done and what it waits for.
    fn under_way<'a>(&self, role: &'a Role, call: CallId) -> Option<(Arc<Judgement>, &'a Delegate)> {
        let judged =
            self.caller.log.read(|state| state.conversation(Some(call)).and(state.open.get(&call)?.allowed.clone()))?;
        role.delegates.get(&*judged.tool).map(|delegate| (judged, delegate))
    }

    async fn admit(&self, strand: Strand<'_>, role: &Role, call: CallId) -> Result<Step, RunErrorKind> {
        let step = self.runner.guard.admit(&self.caller, &role.name, role.tools.toolbox(), call).await?;
        if let Step::Denied(judged, _) = &step
            && overseers(&strand, role).any(|role| role.limits.end_on_denial)
        {
            let denied = self.caller.log.read(|state| state.counts.last_denied.clone());
            // The journal's copy has no secret.
            let denial = Denial::of(self.caller.log.id(), denied.as_ref().unwrap_or(judged));
            return Err(RunErrorKind::Denied(Box::new(denial)));
        }
        Ok(step)
    }

    /// Runs a sub-agent within this run, from its start or from where it paused, and says whether it has answered.
    async fn consult(
        &self,
        (parent, asker): (&Strand<'_>, &Role),
        judged: &Judgement,
        delegate: &Delegate,
        guardrails: &[Guardrail<ToolReturn>],
    ) -> Result<bool, RunErrorKind> {
        let (call, owner) = (judged.call, &**self.agent.member(&delegate.agent)?);
        let strand = Strand { thread: Some(call), owner, parent: Some((parent, asker)) };
        let refusal = if self.caller.log.read(|state| state.conversation(strand.thread).is_some()) {
            None
        } else if parent.lineage(asker).any(|(strand, _)| std::ptr::eq(strand.owner, owner)) {
            Some(format!("the agent `{}` is at work further up already", owner.name))
        } else {
            let input = judged.args["input"].as_str().unwrap_or_default();
            let verdict =
                Guardrail::all_pass(&owner.guardrails.input, self.runner.guardrail_timeout(), || input.to_owned())
                    .await;
            verdict
                .map(|()| self.prompt(strand, vec![Message::user(input)]))
                .err()
                .map(|objection| RunErrorKind::InputGuardrail(objection).to_string())
        };
        let result = match refusal {
            Some(refusal) => CallResult::Error(refusal),
            None => match self.run_sub_agent(strand).await {
                Ok(Flow::Paused) => return Ok(false),
                Ok(Flow::Answered(answer)) => CallResult::Delegated(answer),
                // What is the sub-agent's own failure is its parent's to deal with. The rest concerns the whole run.
                Err(
                    failure @ (RunErrorKind::MaxTurns(_)
                    | RunErrorKind::InvalidCalls(_)
                    | RunErrorKind::RepeatedFailure(_)
                    | RunErrorKind::InvalidOutput(_)
                    | RunErrorKind::ClaimsFailed(_)
                    | RunErrorKind::OutputGuardrail(_)),
                ) => CallResult::Error(failure.to_string()),
                Err(other) => return Err(other),
            },
        };
        let result = Guardrail::screen(
            guardrails,
            self.runner.guardrail_timeout(),
            &judged.tool,
            result,
            self.caller.log.secrets(),
        )
        .await;
        self.caller.record(Event::Returned { call, result });
        Ok(true)
    }

    async fn run_sub_agent(&self, strand: Strand<'_>) -> Result<Flow, RunErrorKind> {
        let span = super::trace::sub_agent_span(strand.owner, strand.thread, self.caller.log.start());
        let conversation = self.converse(strand).instrument(span.clone());
        let flow = match strand.owner.limits.duration {
            Some(limit) => {
                tokio::time::timeout(limit, conversation).await.unwrap_or(Err(RunErrorKind::MaxDuration(limit)))
            }
            None => conversation.await,
        };
        super::trace::failure(&span, flow.as_ref().err());
        flow
    }

    /// The first handoff of a turn takes place, after its other calls.
    fn hand_over(
        &self,
        strand: Strand<'_>,
        from: &Role,
        handoffs: Vec<(Permit, &Delegate)>,
    ) -> Result<(), RunErrorKind> {
        let Some((_, first)) = handoffs.first() else { return Ok(()) };
        let to = self.agent.member(&first.agent)?;
        for (permit, _) in &handoffs {
            let result = CallResult::Delegated(format!("The conversation is now with `{}`.", to.name).as_str().into());
            self.caller.record(Event::Returned { call: permit.judged().call, result });
        }
        self.brief(strand, to);
        self.listeners.tell(RunEvent::Handoff { from: from.name.clone(), to: to.name.clone() });
        Ok(())
    }
}

/// The agents that have a say over a call: its maker, and those that it works for.
fn overseers<'a>(strand: &'a Strand<'a>, maker: &'a Role) -> impl Iterator<Item = &'a Role> {
    strand.lineage(maker).flat_map(|(strand, speaker)| strand.roles(speaker))
}
