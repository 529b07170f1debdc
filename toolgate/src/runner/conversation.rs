//! The one loop, for plain, streamed, resumed and delegated runs. Each step is read off the journal's state.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use futures_util::future::BoxFuture;

use super::agent::{Instructions, Role};
use super::stream::{Listeners, Outlet};
use super::{Agent, Denial, RunContext, RunErrorKind, RunEvent, Runner};
use crate::ConfigError;
use crate::guard::Caller;
use crate::http::{Http, Scope, ScopeGuard};
use crate::model::{Encoded, ModelError, ModelRequest, traced};
use crate::record::{CallId, Event, Json, Message, Reply, RunState, Thread};

static MODEL: LazyLock<Arc<str>> = LazyLock::new(|| "model".into());

/// A run that this worker is driving.
pub(super) struct Running {
    pub(super) runner: Runner,
    pub(super) agent: Agent<()>,
    pub(super) caller: Arc<Caller>,
    pub(super) listeners: Listeners,
}

pub(super) enum Flow {
    Answered(Json),
    Paused,
}

/// One conversation of a run.
#[derive(Clone, Copy)]
pub(super) struct Strand<'a> {
    pub(super) thread: Thread,
    /// The agent that began it, whose output type, guardrails and limits hold through any handoff.
    pub(super) owner: &'a Role,
    /// For a sub-agent, the conversation that asked for it and the agent that had it then.
    pub(super) parent: Option<(&'a Strand<'a>, &'a Role)>,
}

impl<'a> Strand<'a> {
    /// This conversation with `speaker` in it, and then each above it.
    pub(super) fn lineage(&'a self, speaker: &'a Role) -> impl Iterator<Item = (&'a Self, &'a Role)> {
        std::iter::successors(Some((self, speaker)), |(strand, _)| strand.parent)
    }

    /// The agent that began it, and the speaker if that is another.
    pub(super) fn roles(&self, speaker: &'a Role) -> impl Iterator<Item = &'a Role> + use<'a> {
        [self.owner].into_iter().chain((!std::ptr::eq(speaker, self.owner)).then_some(speaker))
    }

    /// Whether an answer must pass a check before a stream's reader may have its text.
    pub(super) fn checks_text(&self, speaker: &'a Role) -> bool {
        self.owner.contract.claims || self.roles(speaker).any(|role| !role.guardrails.output.is_empty())
    }

    /// The same for this conversation or any above it, whose checks a sub-agent's text has not passed either.
    fn is_under_checks(&'a self, speaker: &'a Role) -> bool {
        self.lineage(speaker).any(|(strand, speaker)| strand.checks_text(speaker))
    }
}

enum Next {
    Settle(Vec<CallId>),
    Check(Arc<Reply>),
    Ask,
}

/// What an agent keeps from turn to turn, until another takes over.
struct Speaker<'a> {
    role: &'a Role,
    http: Http<crate::model::ModelClient>,
    encoded: Vec<Encoded>,
    _scope: ScopeGuard,
}

impl Running {
    /// Runs the root conversation, from its input or from where the journal has it. With `claim_first`, a key or a
    /// place in a session is made this run's in the store before anything is done under it.
    pub(super) async fn go_on(&self, input: Option<Vec<Message>>, claim_first: bool) -> Result<Flow, RunErrorKind> {
        let strand = Strand { thread: None, owner: &self.agent.role, parent: None };
        if let Some(messages) = input {
            self.prompt(strand, messages);
            if claim_first {
                self.caller.log.flush().await?;
            }
        }
        self.converse(strand).await
    }

    pub(super) fn prompt(&self, strand: Strand<'_>, messages: Vec<Message>) {
        self.brief(strand, strand.owner);
        self.caller.record(Event::Prompted { thread: strand.thread, messages });
    }

    pub(super) fn brief(&self, Strand { thread, owner, .. }: Strand<'_>, role: &Role) {
        let own = match &role.instructions {
            Instructions::Fixed(text) => text.to_string(),
            Instructions::Computed(compute) => {
                compute(&RunContext { start: self.caller.log.start(), states: &self.caller.states })
            }
        };
        let text = if owner.contract.hint.is_empty() {
            own
        } else {
            format!("{own}\n\n{}", owner.contract.hint).trim().to_owned()
        };
        self.caller.record(Event::Briefed {
            thread,
            agent: role.name.clone(),
            instructions: text.into(),
            cites_calls: owner.contract.claims,
        });
    }

    /// Boxed, since a sub-agent's conversation runs inside its parent's.
    pub(super) fn converse<'a>(&'a self, strand: Strand<'a>) -> BoxFuture<'a, Result<Flow, RunErrorKind>> {
        Box::pin(async move {
            let mut speaker: Option<Speaker<'_>> = None;
            loop {
                self.may_go_on().await?;
                let (name, next) = self.caller.log.read(|state| self.next(strand, state))?;
                let role = &**self.agent.member(&name)?;
                match next {
                    Next::Settle(calls) => {
                        if !self.run_calls(strand, role, calls).await? {
                            return Ok(Flow::Paused);
                        }
                    }
                    Next::Check(reply) => {
                        let accepted = Box::pin(self.accept(strand, role, &reply)).await;
                        if strand.is_under_checks(role) {
                            self.tell_checked(strand, reply, accepted.as_ref().ok().and_then(Option::as_ref));
                        }
                        if let Some(answer) = accepted? {
                            return Ok(Flow::Answered(answer));
                        }
                    }
                    Next::Ask => {
                        let speaker = match &mut speaker {
                            Some(known) if std::ptr::eq(known.role, role) => known,
                            other => other.insert(self.speaker(role).await?),
                        };
                        let reply = self.ask(strand, speaker).await.map_err(|error| self.without_secrets(error))?;
                        self.record_reply(strand, role, reply);
                    }
                }
            }
        })
    }

    /// Records a turn and tells of it. An answer that has checks to pass is told of after them.
    fn record_reply(&self, strand: Strand<'_>, role: &Role, reply: Reply) {
        let recorded = self.caller.log.append(Event::Replied { thread: strand.thread, reply: Arc::new(reply) });
        let Event::Replied { reply, .. } = recorded.event else { return };
        if !strand.is_under_checks(role) {
            self.listeners.tell(RunEvent::Reply(reply));
        } else if !reply.calls.is_empty() || reply.unfinished {
            self.listeners.tell_without_text(&reply);
        }
    }

    /// Tells of an answer after its checks. Only the run's own, and only once it has `passed`, is shown with its text.
    fn tell_checked(&self, strand: Strand<'_>, reply: Arc<Reply>, passed: Option<&Json>) {
        let Some(answer) = passed.filter(|_| strand.thread.is_none()) else {
            return self.listeners.tell_without_text(&reply);
        };
        self.listeners.tell(RunEvent::Reply(reply));
        if let Some(reader) = self.reader(strand) {
            drop(reader.send(RunEvent::TextDelta(answer.to_text().into_owned())));
        }
    }

    /// A model of the user's own may quote its key in an error, which goes to the application and not to the journal.
    fn without_secrets(&self, error: ModelError) -> ModelError {
        let secrets = self.caller.log.secrets();
        if secrets.occurs_in(format!("{error} {error:?}").as_bytes()) {
            return ModelError::other(secrets.scrub_text(error.to_string()));
        }
        error
    }

    pub(super) async fn may_go_on(&self) -> Result<(), RunErrorKind> {
        self.caller.log.ready().await?;
        match self.caller.log.cancelled_by() {
            Some(by) => Err(RunErrorKind::Cancelled(by)),
            None if self.runner.guard.is_shutting_down() => Err(RunErrorKind::ShuttingDown),
            None => Ok(()),
        }
    }

    /// The agent that has the conversation and what it needs next, unless a limit has been reached.
    fn next(&self, strand: Strand<'_>, state: &RunState) -> Result<(Arc<str>, Next), RunErrorKind> {
        let (run, own) = (&self.agent.role.limits, &strand.owner.limits);
        let conversation = state
            .conversation(strand.thread)
            .filter(|conversation| conversation.messages.len() > conversation.own_from);
        let conversation = conversation.ok_or_else(|| {
            ConfigError::new("the run stopped before its input was recorded; cancel it and start another")
        })?;
        let open: Vec<_> =
            state.open.iter().filter(|(_, call)| call.thread == strand.thread).map(|(id, _)| *id).collect();
        let repeated = conversation.repeated_failure.as_ref().filter(|(_, times)| *times > own.retries);

        // The root's budgets are for the whole run, and a sub-agent's for the turns of its one conversation.
        let sub_agent = strand.thread.map(|_| own);
        let calls = (run.tool_calls.filter(|limit| state.counts.calls > *limit))
            .or_else(|| sub_agent?.tool_calls.filter(|limit| conversation.calls > *limit));
        let tokens = (run.tokens.filter(|limit| state.counts.tokens >= *limit))
            .or_else(|| sub_agent?.tokens.filter(|limit| conversation.tokens >= *limit));

        let next = match (&conversation.answer, &state.counts.last_denied) {
            _ if let Some(limit) = calls => return Err(RunErrorKind::MaxToolCalls(limit)),
            _ if !open.is_empty() => Next::Settle(open),
            (Some(reply), _) => Next::Check(reply.clone()),
            (_, Some(last)) if state.counts.denials > run.denials => {
                return Err(RunErrorKind::TooManyDenials {
                    limit: run.denials,
                    last: Box::new(Denial::of(self.listeners.run, last)),
                });
            }
            _ if conversation.invalid_turns > own.retries => {
                return Err(RunErrorKind::InvalidCalls(conversation.last_invalid.clone()));
            }
            _ if let Some((call, _)) = repeated => return Err(RunErrorKind::RepeatedFailure(call.name.clone())),
            _ if conversation.turns >= own.turns => return Err(RunErrorKind::MaxTurns(own.turns)),
            _ if let Some(limit) = tokens => return Err(RunErrorKind::MaxTokens(limit)),
            _ => Next::Ask,
        };
        Ok((conversation.agent.clone(), next))
    }

    async fn speaker<'a>(&self, role: &'a Role) -> Result<Speaker<'a>, ConfigError> {
        let guard = &self.runner.guard;
        let caller = &self.caller;
        let scope = Scope::new(guard.network(), caller.log.secrets(), &caller.log, &role.name, &MODEL, None);
        let http = Http::new(scope.clone(), role.client(guard).await?, caller.log.id());
        Ok(Speaker {
            role,
            http,
            encoded: role.engines.iter().map(|_| Encoded::default()).collect(),
            _scope: ScopeGuard(scope),
        })
    }

    /// Where this conversation's text goes. A sub-agent's is for its parent, not for a stream's reader.
    pub(super) fn reader(&self, strand: Strand<'_>) -> Option<&Outlet> {
        self.listeners.outlet.as_ref().filter(|_| strand.thread.is_none())
    }

    /// Gets one turn from the agent's model, or failing that from its fallbacks.
    async fn ask(&self, strand: Strand<'_>, speaker: &mut Speaker<'_>) -> Result<Reply, ModelError> {
        let Some((instructions, messages, own_from, first_turn, answer_only)) = self.caller.log.read(|state| {
            let known = state.conversation(strand.thread)?;
            Some((
                known.instructions.clone(),
                known.messages.clone(),
                known.own_from,
                known.turns == 0,
                known.form_only,
            ))
        }) else {
            return Err(ModelError::Incomplete);
        };
        let is_user = |at: &usize| matches!(messages[*at], Message::User { .. });
        let from = strand
            .owner
            .limits
            .history
            .map_or(0, |kept| (own_from.saturating_sub(kept)..own_from).find(is_user).unwrap_or(own_from));
        let last_turn = messages.iter().rposition(|message| matches!(message, Message::Assistant(_)));
        let new_from = last_turn.filter(|_| !first_turn).map_or(own_from, |last| last + 1);

        let spoke = AtomicBool::new(false);
        let deltas = self.reader(strand).filter(|_| !strand.checks_text(speaker.role)).map(|outlet| {
            |text: &str| {
                spoke.store(true, Ordering::Relaxed);
                drop(outlet.send(RunEvent::TextDelta(self.caller.log.secrets().scrub_text(text.to_owned()))));
            }
        });
        let mut result = Err(ModelError::Incomplete);
        for (engine, encoded) in speaker.role.engines.iter().zip(&mut speaker.encoded) {
            let request = ModelRequest {
                agent: &speaker.role.name,
                instructions: &instructions,
                messages: &messages[from..],
                trimmed: from,
                new_from: new_from - from,
                first_turn,
                tools: &speaker.role.tools,
                output: strand.owner.contract.schema.as_ref(),
                answer_only,
                http: &speaker.http,
                deltas: deltas.as_ref().map(|emit| emit as _),
                encoded,
            };
            result = traced(engine, request, self.caller.log.start().session.as_deref()).await;
            match &result {
                Ok(_) | Err(ModelError::Refused(_) | ModelError::Truncated(_)) => break,
                Err(_) if spoke.load(Ordering::Relaxed) => break,
                Err(_) => {}
            }
        }
        let reply = result?;
        if let Some(emit) = deltas.filter(|_| !spoke.load(Ordering::Relaxed) && !reply.text.is_empty()) {
            emit(&reply.text);
        }
        Ok(reply)
    }
}
