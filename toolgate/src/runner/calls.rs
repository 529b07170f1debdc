//! The calls of one turn: judged in order, then the reads together, then the rest one by one.

use std::sync::Arc;

use futures_util::{StreamExt as _, TryStreamExt as _};
use tracing::Instrument as _;
use tracing::field::Empty;

use super::agent::{Delegate, Role};
use super::conversation::{Flow, Running, Strand};
use super::{Denial, RunErrorKind, RunEvent};
use crate::dispatch::{Guardrail, Permit, Step, ToolReturn};
use crate::record::{CallId, CallResult, Event, Judgement, Message, PendingKind, Stage};

const CONCURRENT_READS: usize = 64;

/// What runs one at a time, in the model's order.
enum InOrder<'a> {
    Effect(Permit),
    Consult(Arc<Judgement>, &'a Delegate),
}

impl Running {
    /// Takes a turn's open calls as far as they can go, and says whether all are settled.
    pub(super) async fn settle(
        &self,
        strand: Strand<'_>,
        role: &Role,
        calls: Vec<CallId>,
    ) -> Result<bool, RunErrorKind> {
        let (mut reads, mut ordered, mut handoffs) = (Vec::new(), Vec::new(), Vec::new());
        let (mut waiting, mut held) = (false, false);
        for call in calls {
            if let Some((judged, delegate)) = self.under_way(role, call) {
                ordered.push(InOrder::Consult(judged, delegate));
                continue;
            }
            match self.admit(strand, role, call).await? {
                Step::Settled(_) => {}
                Step::Waiting => (waiting, held) = (true, held || self.holds_up_effects(role, call)),
                Step::Permitted(permit) => match role.delegates.get(&permit.tool().spec().name) {
                    Some(delegate) if delegate.is_handoff => handoffs.push((permit, delegate)),
                    None if !permit.judged().effect => reads.push(permit),
                    // It waits behind an earlier effect, and is judged again when the run is resumed.
                    _ if held => {}
                    Some(delegate) => ordered.push(InOrder::Consult(permit.judged().clone(), delegate)),
                    None => ordered.push(InOrder::Effect(permit)),
                },
            }
        }

        let guardrails: Arc<[_]> =
            overseers(&strand, role).flat_map(|role| role.guardrails.tool_result.iter().cloned()).collect();
        let execute = |permit| self.runner.0.dispatcher.execute(&self.caller, permit, &guardrails);
        if reads.len() > 1 {
            let reads: Vec<_> = reads.into_iter().map(execute).collect();
            futures_util::stream::iter(reads)
                .buffer_unordered(CONCURRENT_READS)
                .try_for_each(|_| std::future::ready(Ok(())))
                .await?;
        } else if let Some(read) = reads.pop() {
            execute(read).await?;
        }

        for next in ordered {
            self.may_go_on().await?;
            let mut permit = match next {
                InOrder::Effect(permit) => permit,
                InOrder::Consult(judged, delegate) => {
                    match self.consult((&strand, role), &judged, delegate, &guardrails).await? {
                        true => continue,
                        false => return Ok(false),
                    }
                }
            };
            let call = permit.judged().call;
            while execute(permit).await?.is_none() {
                self.may_go_on().await?;
                permit = match self.admit(strand, role, call).await? {
                    Step::Permitted(again) => again,
                    Step::Settled(_) => break,
                    Step::Waiting => return Ok(false),
                };
            }
        }
        if !waiting {
            self.hand_over(strand, role, handoffs)?;
        }
        Ok(!waiting)
    }

    /// The ALLOW of a sub-agent that has begun. Refusing it now would orphan what it has done and what it waits for.
    fn under_way<'a>(&self, role: &'a Role, call: CallId) -> Option<(Arc<Judgement>, &'a Delegate)> {
        let judged =
            self.caller.log.read(|state| state.conversation(Some(call)).and(state.open.get(&call)?.allowed.clone()))?;
        role.delegates.get(&*judged.tool).map(|delegate| (judged, delegate))
    }

    async fn admit(&self, strand: Strand<'_>, role: &Role, call: CallId) -> Result<Step, RunErrorKind> {
        let step = self.runner.0.dispatcher.admit(&self.caller, &role.name, &role.tools, call).await?;
        if matches!(step, Step::Settled(_)) && overseers(&strand, role).any(|role| role.limits.end_on_denial) {
            let denied =
                self.caller.log.read(|state| state.counts.last_denied.clone()).filter(|denied| denied.call == call);
            denied.map_or(Ok(()), |denied| Err(RunErrorKind::Denied(Denial::of(self.audience.run, &denied))))?;
        }
        Ok(step)
    }

    /// Whether a waiting call has, or may have had, an effect that later ones must not overtake.
    fn holds_up_effects(&self, role: &Role, call: CallId) -> bool {
        self.caller.log.read(|state| match state.open.get(&call).map(|open| &open.stage) {
            Some(Stage::Waiting(pending)) => {
                pending.kind == PendingKind::UnknownOutcome
                    || !pending.side_effects.is_empty()
                    || role.delegates.contains_key(&*pending.tool)
            }
            _ => true,
        })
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
                Guardrail::all_pass(&owner.guardrails.input, self.runner.patience(), || input.to_owned()).await;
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
        let result = Guardrail::screen(guardrails, self.runner.patience(), &judged.tool, result).await;
        self.caller.record(Event::Returned { call, result });
        Ok(true)
    }

    async fn run_sub_agent(&self, strand: Strand<'_>) -> Result<Flow, RunErrorKind> {
        let name = &*strand.owner.name;
        let span = tracing::info_span!(
            "sub_agent",
            otel.name = format_args!("invoke_agent {name}"),
            otel.status_code = Empty,
            gen_ai.operation.name = "invoke_agent",
            gen_ai.agent.name = name,
            gen_ai.tool.call.id = strand.thread.map(tracing::field::display),
        );
        let conversation = self.converse(strand).instrument(span.clone());
        let flow = match strand.owner.limits.duration {
            Some(limit) => {
                tokio::time::timeout(limit, conversation).await.unwrap_or(Err(RunErrorKind::MaxDuration(limit)))
            }
            None => conversation.await,
        };
        span.record("otel.status_code", flow.is_err().then_some("ERROR"));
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
        self.audience.tell(RunEvent::Handoff { from: from.name.clone(), to: to.name.clone() });
        Ok(())
    }
}

/// The agents that have a say over a call: its maker, and those that it works for.
fn overseers<'a>(strand: &'a Strand<'a>, maker: &'a Role) -> impl Iterator<Item = &'a Role> {
    strand.lineage(maker).flat_map(|(strand, speaker)| strand.roles(speaker))
}
