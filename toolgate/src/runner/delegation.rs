//! Calls that bring in another agent: sub-agents and handoffs.

use tracing::Instrument as _;

use super::agent::{AgentConfig, Delegate};
use super::calls::Progress;
use super::conversation::{ActiveRun, ConversationRef, Stop};
use super::{RunErrorKind, RunEvent, trace};
use crate::guard::{Guardrail, Permit, ToolReturn};
use crate::record::{CallResult, Event, Judgement, Message};

impl ActiveRun {
    /// Runs a sub-agent within this run, from its start or from where it paused.
    pub(super) async fn call_sub_agent(
        &self,
        parent: ConversationRef<'_>,
        calling_agent: &AgentConfig,
        judged: &Judgement,
        delegate: &Delegate,
        guardrails: &[Guardrail<ToolReturn>],
    ) -> Result<Progress, RunErrorKind> {
        let call = judged.call;
        let owner = &**self.agent.member(&delegate.agent)?;
        let conversation = ConversationRef {
            thread: Some(call),
            owner,
            parent: Some((&parent, calling_agent)),
        };
        let result = match self.begin_sub_agent(conversation, judged).await {
            Err(refusal) => CallResult::Error(refusal),
            Ok(()) => match self.run_sub_agent(conversation).await {
                Ok(Stop::Paused) => return Ok(Progress::Waiting),
                Ok(Stop::Answered(answer)) => CallResult::Delegated(answer),
                Err(failure) if is_sub_agents_own(&failure) => {
                    CallResult::Error(failure.to_string())
                }
                Err(failure) => return Err(failure),
            },
        };
        let timeout = self.runner.guardrail_timeout();
        let result = Guardrail::screen(
            guardrails,
            timeout,
            &judged.tool,
            result,
            self.caller.log.secrets(),
        )
        .await;
        self.caller.record(Event::Returned { call, result });
        Ok(Progress::Done)
    }

    /// Records a sub-agent's input, unless it has begun already. The error is written for the calling model.
    async fn begin_sub_agent(
        &self,
        conversation: ConversationRef<'_>,
        judged: &Judgement,
    ) -> Result<(), String> {
        if self
            .caller
            .log
            .read(|state| state.conversation(conversation.thread).is_some())
        {
            return Ok(());
        }
        let owner = conversation.owner;
        let is_recursive = conversation
            .ancestors(owner)
            .skip(1)
            .any(|(above, _)| std::ptr::eq(above.owner, owner));
        if is_recursive {
            return Err(format!(
                "the agent `{}` is at work further up already",
                owner.name
            ));
        }
        let input = judged.args["input"].as_str().unwrap_or_default();
        let verdict = Guardrail::all_pass(
            &owner.guardrails.input,
            self.runner.guardrail_timeout(),
            || input.to_owned(),
        );
        if let Err(objection) = verdict.await {
            return Err(RunErrorKind::InputGuardrail(objection).to_string());
        }
        self.record_input(conversation, vec![Message::user(input)]);
        Ok(())
    }

    async fn run_sub_agent(&self, conversation: ConversationRef<'_>) -> Result<Stop, RunErrorKind> {
        let span = trace::sub_agent_span(
            conversation.owner,
            conversation.thread,
            self.caller.log.start(),
        );
        let running = self.run_conversation(conversation).instrument(span.clone());
        let stop = match conversation.owner.limits.duration {
            Some(limit) => tokio::time::timeout(limit, running)
                .await
                .unwrap_or(Err(RunErrorKind::MaxDuration(limit))),
            None => running.await,
        };
        trace::failure(&span, stop.as_ref().err());
        stop
    }

    /// The first handoff of a turn takes place, after its other calls.
    pub(super) fn hand_over(
        &self,
        conversation: ConversationRef<'_>,
        from: &AgentConfig,
        handoffs: Vec<(Permit, &Delegate)>,
    ) -> Result<(), RunErrorKind> {
        let Some((_, first)) = handoffs.first() else {
            return Ok(());
        };
        let to = self.agent.member(&first.agent)?;
        for (permit, _) in &handoffs {
            let result = CallResult::Delegated(
                format!("The conversation is now with `{}`.", to.name)
                    .as_str()
                    .into(),
            );
            self.caller.record(Event::Returned {
                call: permit.judged().call,
                result,
            });
        }
        self.record_instructions(conversation, to);
        self.listeners.emit(RunEvent::Handoff {
            from: from.name.clone(),
            to: to.name.clone(),
        });
        Ok(())
    }
}

/// A sub-agent's own failure is its parent's to deal with. Any other concerns the whole run.
fn is_sub_agents_own(failure: &RunErrorKind) -> bool {
    matches!(
        failure,
        RunErrorKind::MaxTurns(_)
            | RunErrorKind::InvalidCalls(_)
            | RunErrorKind::RepeatedFailure(_)
            | RunErrorKind::InvalidOutput(_)
            | RunErrorKind::ClaimsFailed(_)
            | RunErrorKind::OutputGuardrail(_)
    )
}
