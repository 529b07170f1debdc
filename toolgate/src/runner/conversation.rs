//! The one loop, for plain, streamed, resumed and delegated runs. Each step is read off the journal's state.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use toolgate_core::policy::Disarmer;

use super::agent::AgentConfig;
use super::calls::Progress;
use super::interject::has_calls_set_aside;
use super::stream::{EventSender, Listeners};
use super::turn::ModelContext;
use super::{Agent, CostLimit, CostScope, Denial, RunContext, RunErrorKind, RunEvent, Runner};
use crate::ConfigError;
use crate::guard::Caller;
use crate::record::{CallId, Event, Json, Message, Reply, RunState, Thread};

/// A run that this worker is driving.
pub(super) struct ActiveRun {
    pub(super) runner: Runner,
    pub(super) agent: Agent<()>,
    pub(super) caller: Arc<Caller>,
    pub(super) listeners: Listeners,
    /// What the stream's text goes through, once the run is tainted.
    pub(super) stream_disarmer: Mutex<Option<Box<Disarmer>>>,
}

/// How a conversation stopped, short of an error.
pub(super) enum Stop {
    Answered(Json),
    Paused,
}

/// One conversation of a run: the root, or a sub-agent's. Its messages are in the journal's state.
#[derive(Clone, Copy)]
pub(super) struct ConversationRef<'a> {
    pub(super) thread: Thread,
    /// The agent that began it, whose output type, guardrails and limits hold through any handoff.
    pub(super) owner: &'a AgentConfig,
    /// For a sub-agent, the conversation that called it and the agent that had that conversation then.
    pub(super) parent: Option<(&'a ConversationRef<'a>, &'a AgentConfig)>,
}

impl<'a> ConversationRef<'a> {
    /// This conversation and then each above it, with the agent that has it. Here, that is `current`.
    pub(super) fn ancestors(
        &'a self,
        current: &'a AgentConfig,
    ) -> impl Iterator<Item = (&'a Self, &'a AgentConfig)> {
        std::iter::successors(Some((self, current)), |(conversation, _)| {
            conversation.parent
        })
    }

    /// The agent that began it, and `current` if that is another.
    pub(super) fn agents(
        &self,
        current: &'a AgentConfig,
    ) -> impl Iterator<Item = &'a AgentConfig> + use<'a> {
        let after_handoff = if std::ptr::eq(current, self.owner) {
            None
        } else {
            Some(current)
        };
        std::iter::once(self.owner).chain(after_handoff)
    }

    /// Whether an answer must pass a check before a stream's reader may have its text.
    pub(super) fn checks_text(&self, current: &'a AgentConfig) -> bool {
        self.owner.output_format.claims
            || self
                .agents(current)
                .any(|agent| !agent.guardrails.output.is_empty())
    }

    /// The same for this conversation or any above it, whose checks a sub-agent's text has not passed either.
    fn is_under_checks(&'a self, current: &'a AgentConfig) -> bool {
        self.ancestors(current)
            .any(|(conversation, agent)| conversation.checks_text(agent))
    }
}

enum NextStep {
    RunCalls(Vec<CallId>),
    CheckAnswer(Arc<Reply>),
    RequestTurn,
    /// The user has had an answer, and only calls that were set aside are left.
    AwaitApprovals,
}

impl ActiveRun {
    /// The conversation that the run began with.
    pub(super) fn root(&self) -> ConversationRef<'_> {
        ConversationRef {
            thread: None,
            owner: &self.agent.config,
            parent: None,
        }
    }

    /// Begins a conversation with its owner's instructions and these messages.
    pub(super) fn record_input(&self, conversation: ConversationRef<'_>, messages: Vec<Message>) {
        self.record_instructions(conversation, conversation.owner);
        self.caller.record(Event::Prompted {
            thread: conversation.thread,
            messages,
        });
    }

    /// Gives the conversation to `agent`.
    pub(super) fn record_instructions(
        &self,
        conversation: ConversationRef<'_>,
        agent: &AgentConfig,
    ) {
        let run = RunContext {
            start: self.caller.log.start(),
            states: &self.caller.states,
        };
        let format = &conversation.owner.output_format;
        self.caller.record(Event::Briefed {
            thread: conversation.thread,
            agent: agent.name.clone(),
            instructions: agent.instructions.text(&run, format),
            cites_calls: format.claims,
        });
    }

    /// Goes on from where the journal has the conversation. Boxed, since a sub-agent's runs inside its parent's.
    pub(super) fn run_conversation<'a>(
        &'a self,
        conversation: ConversationRef<'a>,
    ) -> BoxFuture<'a, Result<Stop, RunErrorKind>> {
        Box::pin(async move {
            let mut context: Option<ModelContext<'_>> = None;
            loop {
                self.ensure_active().await?;
                let (name, step) = self
                    .caller
                    .log
                    .read(|state| self.next_step(conversation, state))?;
                let agent = &**self.agent.member(&name)?;
                match step {
                    NextStep::RunCalls(calls) => {
                        if self.run_calls(conversation, agent, calls).await? == Progress::Waiting {
                            if conversation.thread.is_none() {
                                Box::pin(self.run_calls_set_aside()).await?;
                            }
                            return Ok(Stop::Paused);
                        }
                    }
                    NextStep::AwaitApprovals => {
                        Box::pin(self.run_calls_set_aside()).await?;
                        let is_idle = |state: &RunState| {
                            state.conversation(None).is_some_and(|root| root.is_idle)
                        };
                        if self.caller.log.read(is_idle) {
                            return Ok(Stop::Paused);
                        }
                    }
                    NextStep::CheckAnswer(reply) => {
                        let checked =
                            Box::pin(self.check_answer(conversation, agent, &reply)).await;
                        if conversation.is_under_checks(agent) {
                            let passed = checked.as_ref().ok().and_then(Option::as_ref);
                            self.emit_checked(conversation, reply, passed);
                        }
                        let Some(output) = checked? else { continue };
                        if conversation.thread.is_some()
                            || !self.caller.log.read(has_calls_set_aside)
                        {
                            return Ok(Stop::Answered(output));
                        }
                        self.caller.record(Event::Responded { output });
                    }
                    NextStep::RequestTurn => {
                        let context = match &mut context {
                            Some(known) if std::ptr::eq(known.agent, agent) => known,
                            // This is the first turn, or the first after a handoff.
                            other => other.insert(self.model_context(agent).await?),
                        };
                        let reply = self.request_turn(conversation, context).await?;
                        self.record_reply(conversation, agent, reply);
                    }
                }
            }
        })
    }

    /// Records a turn and emits it. An answer that has checks to pass is emitted after them.
    fn record_reply(&self, conversation: ConversationRef<'_>, agent: &AgentConfig, reply: Reply) {
        let thread = conversation.thread;
        // This comes first, so that no crash leaves the turn in the store without it.
        let mut disarmed = None;
        if let Some(text) = self.disarm_turn(conversation, &reply) {
            disarmed = Some(
                self.caller
                    .log
                    .append(Event::Disarmed { thread, text })
                    .event,
            );
        }
        let recorded = self.caller.log.append(Event::Replied {
            thread,
            reply: Arc::new(reply),
        });
        // Listeners get the journal's copy, which has no secret.
        let Event::Replied { mut reply, .. } = recorded.event else {
            return;
        };
        if let Some(Event::Disarmed { text, .. }) = disarmed {
            Arc::make_mut(&mut reply).text = text;
        }
        if !conversation.is_under_checks(agent) {
            self.listeners.emit(RunEvent::Reply(reply));
        } else if !reply.calls.is_empty() || reply.unfinished {
            self.listeners.emit_without_text(&reply);
        }
    }

    /// Emits an answer after its checks. Only the run's own, and only once it has `passed`, is shown with its text.
    fn emit_checked(
        &self,
        conversation: ConversationRef<'_>,
        reply: Arc<Reply>,
        passed: Option<&Json>,
    ) {
        match passed {
            Some(answer) if conversation.thread.is_none() => {
                self.listeners.emit(RunEvent::Reply(reply));
                if let Some(sender) = self.text_sender(conversation) {
                    sender.send(RunEvent::TextDelta(answer.to_text().into_owned()));
                }
            }
            _ => self.listeners.emit_without_text(&reply),
        }
    }

    /// Where this conversation's text goes. A sub-agent's is for its parent, not for a stream's reader.
    pub(super) fn text_sender(&self, conversation: ConversationRef<'_>) -> Option<&EventSender> {
        if conversation.thread.is_none() {
            self.listeners.sender.as_ref()
        } else {
            None
        }
    }

    /// Fails if the journal cannot be written, the run was cancelled, or the runner is shutting down.
    pub(super) async fn ensure_active(&self) -> Result<(), RunErrorKind> {
        self.caller.log.ready().await?;
        match self.caller.log.cancelled_by() {
            Some(by) => Err(RunErrorKind::Cancelled(by)),
            None if self.runner.guard.is_shutting_down() => Err(RunErrorKind::ShuttingDown),
            None => Ok(()),
        }
    }

    /// The name of the agent that has the conversation and what it needs next, unless a limit has been reached.
    fn next_step(
        &self,
        conversation: ConversationRef<'_>,
        state: &RunState,
    ) -> Result<(Arc<str>, NextStep), RunErrorKind> {
        let recorded = state.conversation(conversation.thread);
        let Some(recorded) =
            recorded.filter(|recorded| recorded.messages.len() > recorded.own_from)
        else {
            let problem =
                "the run stopped before its input was recorded; cancel it and start another";
            return Err(ConfigError::new(problem).into());
        };
        let agent = recorded.agent.clone();
        // The root's budgets are for the whole run, and a sub-agent's for the turns of its one conversation.
        let run_limits = &self.agent.config.limits;
        let own_limits = &conversation.owner.limits;
        let is_sub_agent = conversation.thread.is_some();

        // This comes before the calls, so that none of a turn that passes the limit runs.
        if let Some(limit) = run_limits.tool_calls
            && state.counts.calls > limit
        {
            return Err(RunErrorKind::MaxToolCalls(limit));
        }
        if is_sub_agent
            && let Some(limit) = own_limits.tool_calls
            && recorded.calls > limit
        {
            return Err(RunErrorKind::MaxToolCalls(limit));
        }
        let open = state
            .open
            .iter()
            .filter(|(_, call)| call.thread == conversation.thread && call.set_aside_by.is_none());
        let open: Vec<_> = open.map(|(id, _)| *id).collect();
        if !open.is_empty() {
            return Ok((agent, NextStep::RunCalls(open)));
        }
        if let Some(reply) = &recorded.answer {
            return Ok((agent, NextStep::CheckAnswer(reply.clone())));
        }
        if recorded.is_idle {
            return Ok((agent, NextStep::AwaitApprovals));
        }

        // The other limits only stop the model from taking another turn.
        if let Some(last) = &state.counts.last_denied
            && state.counts.denials > run_limits.denials
        {
            let last = Box::new(Denial::of(self.listeners.run, last));
            return Err(RunErrorKind::TooManyDenials {
                limit: run_limits.denials,
                last,
            });
        }
        if recorded.invalid_turns > own_limits.retries {
            return Err(RunErrorKind::InvalidCalls(recorded.last_invalid.clone()));
        }
        if let Some((call, times)) = &recorded.repeated_failure
            && *times > own_limits.retries
        {
            return Err(RunErrorKind::RepeatedFailure(call.name.clone()));
        }
        if recorded.turns >= own_limits.turns {
            return Err(RunErrorKind::MaxTurns(own_limits.turns));
        }
        if let Some(limit) = run_limits.tokens
            && state.counts.tokens >= limit
        {
            return Err(RunErrorKind::MaxTokens(limit));
        }
        if is_sub_agent
            && let Some(limit) = own_limits.tokens
            && recorded.tokens >= limit
        {
            return Err(RunErrorKind::MaxTokens(limit));
        }
        let run_cap = run_limits.cost.filter(|max| state.priced_cost() >= *max);
        let own_cap = own_limits
            .cost
            .filter(|max| is_sub_agent && recorded.cost >= *max);
        if let Some(max) = run_cap.or(own_cap) {
            let scope = CostScope::Run;
            return Err(RunErrorKind::MaxCost(CostLimit { max, scope }));
        }
        Ok((agent, NextStep::RequestTurn))
    }
}
