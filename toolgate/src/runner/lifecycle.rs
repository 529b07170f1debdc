//! A run from taking its lease to giving it up: starting or resuming, and recording how it stopped.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tracing::Instrument as _;

use super::conversation::{ActiveRun, Stop};
use super::interject::sets_aside_ahead_of_a_turn;
use super::run::{Origin, RunRequest};
use super::stream::{EventSender, Listeners};
use super::{RunError, RunErrorKind, trace};
use crate::ConfigError;
use crate::guard::{Caller, Guardrail, MAX_INPUT, MAX_NAME, check_tenant};
use crate::journal::{Loaded, RunLog, StoreError};
use crate::model::trace_usage;
use crate::record::{Event, Message, Redact as _, RunId, RunKind, RunState, RunStatus, Start};

/// A run that has stopped without an error, and its state then.
type Stopped = (RunId, RunState);

enum Opened {
    /// This worker holds its lease.
    Held { log: RunLog, input: NewInput },
    /// It has ended, or still waits, and this is how it stands.
    NothingToDo(RunId, Box<RunState>),
}

/// What is to be recorded before a run goes on.
enum NewInput {
    None,
    /// A new run's.
    First(Vec<Message>),
    /// What joins a run that waits for approval.
    Interjection(Vec<Message>),
}

impl RunRequest {
    /// Takes the run as far as it can go, within its span.
    pub(super) fn execute(
        self,
        sender: Option<EventSender>,
    ) -> BoxFuture<'static, Result<Stopped, RunError>> {
        let span = trace::run_span(&self.agent.config);
        Box::pin(async move {
            let stopped = self.run(sender, &span).instrument(span.clone()).await;
            match &stopped {
                Ok((_, state)) => trace_usage(&span, state.usage),
                Err(error) => trace_usage(&span, error.usage()),
            }
            trace::failure(&span, stopped.as_ref().err().map(RunError::kind));
            stopped
        })
    }

    async fn run(
        mut self,
        sender: Option<EventSender>,
        span: &tracing::Span,
    ) -> Result<Stopped, RunError> {
        let guard = self.runner.guard.clone();
        let _under_way = guard.track_run();
        if guard.stopping().is_cancelled() {
            return Err(RunErrorKind::ShuttingDown.into());
        }
        self.runner.pricing.check_prices(&self.agent)?;
        self.agent.prepare(&guard, &self.states).await?;
        let (log, input) = match Box::pin(self.open()).await? {
            Opened::Held { log, input } => (log, input),
            Opened::NothingToDo(id, state) => return Ok((id, *state)),
        };
        let id = log.id();
        span.record("run_id", tracing::field::display(id));
        span.record("gen_ai.conversation.id", log.start().session.as_deref());
        let types = self.states.own_types();
        if log.read(|state| state.own_state != types) {
            log.append(Event::StateGiven { types });
        }
        let key = self.keyed_id();
        let listeners = Listeners {
            run: id,
            hooks: self.runner.hooks.clone(),
            sender,
        };
        let caller = Caller::new(log.clone(), &self.states, listeners.observer());
        let active = ActiveRun {
            runner: self.runner,
            agent: self.agent,
            caller: caller.clone(),
            listeners,
            stream_disarmer: Default::default(),
        };

        let may_have_rival = self.key.is_some() || self.session.is_some();
        let work = async {
            let mut must_be_stored = false;
            match input {
                NewInput::None => {}
                NewInput::First(messages) => {
                    active.record_input(active.root(), messages);
                    // A key or a place in a session is made this run's in the store before anything is done under it.
                    must_be_stored = may_have_rival;
                }
                NewInput::Interjection(messages) => {
                    Box::pin(active.interject(messages, key)).await?;
                }
            }
            if let Some(EventSender::Broadcast(broadcast)) = &active.listeners.sender {
                log.flush().await?;
                broadcast.begin(id);
            } else if must_be_stored {
                log.flush().await?;
            }
            // The model must not be told that a call waits which has been answered, and no limit on its turns may keep
            // an answer from being acted on.
            if log.read(sets_aside_ahead_of_a_turn) {
                Box::pin(active.run_calls_set_aside()).await?;
            }
            active.run_conversation(active.root()).await
        };
        let stop = tokio::select! {
            biased;
            stop = work => stop,
            () = log.interrupted() => active.ensure_active().await.map(|()| Stop::Paused),
            () = guard.stopping().cancelled() => Err(RunErrorKind::ShuttingDown),
            limit = elapse(active.agent.config.limits.duration) => Err(RunErrorKind::MaxDuration(limit)),
        };
        // An effect that is under way has a task of its own, and its result belongs before the run's end.
        caller.idle().await;

        let failure = record_stop(&caller, stop).err();
        let closed = log.close().await;
        if closed.is_ok() {
            guard.announce(&caller);
        }
        // Of two runs that start at once in a session, the store takes one, and the other never began.
        if let (Err(StoreError::Busy(_)), Some(session)) = (&closed, &self.session)
            && let Some(ahead) =
                Box::pin(guard.journal().load_session(self.tenant.as_ref(), session)).await?
            && ahead.id() != id
        {
            return Err(RunErrorKind::SessionBusy(ahead.id()).into());
        }
        match closed.err().map(RunErrorKind::from).or(failure) {
            Some(kind) => Err(log.read(|state| RunError::in_run(kind, id, state))),
            None => Ok((id, log.into_state())),
        }
    }

    async fn open(&mut self) -> Result<Opened, RunError> {
        check_tenant(self.tenant.as_deref())?;
        let journal = self.runner.guard.journal().clone();
        let input = match &mut self.origin {
            Origin::Stored(id) => {
                let run = journal.load(*id).await?;
                if self.tenant.is_some() && run.tenant() != self.tenant.as_deref() {
                    let id = run.id().to_string();
                    return Err(StoreError::NotFound { what: "run", id }.into());
                }
                return self.resume(run).await;
            }
            Origin::Input(messages) => std::mem::take(messages),
        };
        if let Some(id) = self.keyed_id() {
            match journal.load(id).await {
                Ok(run) if run.tenant() != self.tenant.as_deref() => {
                    return Err(ConfigError::new(
                        "that key is the id of another tenant's run; use another",
                    )
                    .into());
                }
                Ok(run) => {
                    self.check_actor(&run, "run")?;
                    self.check_same_request(&run, input)?;
                    return self.resume(run).await;
                }
                Err(StoreError::NotFound { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        self.begin(input).await
    }

    async fn begin(&self, input: Vec<Message>) -> Result<Opened, RunError> {
        self.check_input(&input)?;
        self.runner.store().check_own_key().await?;
        let guardrails = &self.agent.config.guardrails.input;
        let verdict = Guardrail::all_pass(guardrails, self.runner.guardrail_timeout(), || {
            user_text(&input)
        })
        .await;

        let mut start = Start::new(
            RunKind::Agent,
            self.agent.config.name.clone(),
            self.runner.policy().reference(),
        );
        start.run = self.keyed_id().unwrap_or(start.run);
        let last = self.last_of_session().await?;
        let earlier = match last {
            None => RunState::default(),
            Some(last) if let Some(&joined) = last.state.joined.get(&start.run) => {
                let journal = self.runner.guard.journal();
                journal.put_back(last);
                return self.resume(journal.load(joined).await?).await;
            }
            Some(last) if self.can_join(&last, &input) => {
                let secrets = &self.runner.guard.network().secrets;
                verdict.map_err(|objection| {
                    RunErrorKind::InputGuardrail(secrets.scrub_text(objection))
                })?;
                return self.join(last, input).await;
            }
            Some(last) => self.end_last_run(last).await?,
        };
        start.position = earlier.start.as_ref().map_or(0, |last| last.position + 1);
        start.actor = self.actor.clone().map(Arc::new);
        start.tenant = self.tenant.clone();
        start.session = self.session.clone();
        start.first_call = earlier.next_call();
        let log = self.runner.guard.journal().begin(start, earlier);
        if self.key.is_some() {
            self.runner.guard.journal().note_if_lost(&log).await?;
        }
        // The refusal is recorded, and the input is not, so it never joins the session.
        if let Err(objection) = verdict {
            let kind = RunErrorKind::InputGuardrail(log.secrets().scrub_text(objection));
            log.append(Event::Failed {
                error: kind.to_string(),
                resumable: false,
            });
            log.close().await?;
            return Err(kind.into());
        }
        Ok(Opened::Held {
            log,
            input: NewInput::First(input),
        })
    }

    async fn join(&self, last: Loaded, input: Vec<Message>) -> Result<Opened, RunError> {
        let id = last.id();
        self.check_policy_file(&last)?;
        self.check_state(&last)?;
        let guard = &self.runner.guard;
        match guard
            .journal()
            .resume(last, guard.policy().reference())
            .await
        {
            Ok(log) => Ok(Opened::Held {
                log,
                input: NewInput::Interjection(input),
            }),
            Err(StoreError::Busy(_)) => Err(RunErrorKind::SessionBusy(id).into()),
            Err(error) => Err(error.into()),
        }
    }

    fn check_input(&self, input: &[Message]) -> Result<(), ConfigError> {
        if input.is_empty() {
            return Err(ConfigError::new("a run needs at least one message"));
        }
        if input.iter().map(Message::size).sum::<usize>() > MAX_INPUT {
            return Err(ConfigError::new(format!(
                "the input has more than the limit of {MAX_INPUT} bytes of text"
            )));
        }
        let mut names = self
            .session
            .iter()
            .chain(self.actor.iter().map(|actor| &actor.id));
        if names.any(|name| name.len() > MAX_NAME || name.contains('\0')) {
            return Err(ConfigError::new(format!(
                "the id of a session or an actor has at most {MAX_NAME} bytes, and no NUL"
            )));
        }
        Ok(())
    }

    async fn last_of_session(&self) -> Result<Option<Loaded>, RunErrorKind> {
        let Some(session) = &self.session else {
            return Ok(None);
        };
        let journal = self.runner.guard.journal();
        let Some(last) = journal.load_session(self.tenant.as_ref(), session).await? else {
            return Ok(None);
        };
        self.check_actor(&last, "session")?;
        if last
            .state
            .start
            .as_ref()
            .is_some_and(|start| start.kind == RunKind::Session)
        {
            return Err(ConfigError::new(
                "that session is a guard's, and no agent's; use another id",
            )
            .into());
        }
        Ok(Some(last))
    }

    /// The state that the session's runs have left. A run that stopped half-way is ended first, since resuming it
    /// later would judge its calls without those that came after.
    async fn end_last_run(&self, last: Loaded) -> Result<RunState, RunErrorKind> {
        let id = last.id();
        let now = self.runner.store().now();
        let may_have_acted = last
            .state
            .open
            .values()
            .any(|call| call.attempts > 0 || call.is_halted);
        let is_waiting = last.state.pending().any(|pending| !pending.is_expired(now));
        if last.cancelled_by().is_none() && (may_have_acted || is_waiting) {
            return Err(RunErrorKind::SessionBusy(id));
        }
        self.runner
            .write_cancellation(last, "the session's next run")
            .await
            .map_err(|error| match error {
                StoreError::Busy(_) => RunErrorKind::SessionBusy(id),
                other => other.into(),
            })
    }

    fn check_actor(&self, run: &Loaded, what: &str) -> Result<(), ConfigError> {
        let owner = run
            .state
            .start
            .as_ref()
            .and_then(|start| start.actor.as_ref())
            .map(|actor| &actor.id);
        if owner != self.actor.as_ref().map(|actor| &actor.id) {
            return Err(ConfigError::new(format!(
                "that {what} belongs to another actor; give the same `.actor(..)`, or use another id"
            )));
        }
        Ok(())
    }

    /// A key stands for one request. Another under the same key must not be given the first one's answer.
    fn check_same_request(&self, run: &Loaded, mut input: Vec<Message>) -> Result<(), ConfigError> {
        input.redact(&self.runner.guard.network().secrets);
        let recorded = run.state.input();
        let other = if run
            .state
            .start
            .as_ref()
            .is_some_and(|start| start.session != self.session)
        {
            "session"
        } else if !recorded.is_empty() && recorded != input {
            "input"
        } else {
            return Ok(());
        };
        let id = run.id();
        Err(ConfigError::new(format!(
            "that key started run {id} with another {other}; use a new key, or `resume` to go on with that run"
        )))
    }

    /// A run that had state of its own must not go on with the runner's, which may be another tenant's.
    fn check_state(&self, run: &Loaded) -> Result<(), ConfigError> {
        let mut given = self.states.own_types();
        for needed in &run.state.own_state {
            let Some(found) = given
                .iter()
                .position(|kind| kind.name == needed.name && kind.overrides >= needed.overrides)
            else {
                return Err(ConfigError::new(format!(
                    "run {} had a State<{}> of its own; give it again with `.state(..)` on the resume, or let \
                     the runner make it with `state_with` from the start",
                    run.id(),
                    needed.name
                )));
            };
            given.remove(found);
        }
        Ok(())
    }

    fn check_policy_file(&self, run: &Loaded) -> Result<(), ConfigError> {
        if run.state.had_policy_file && self.runner.policy().reference().is_builtin() {
            return Err(ConfigError::new(format!(
                "run {} began under a policy file, and this runner has only the built-in rules; set TOOLGATE_POLICY",
                run.id()
            )));
        }
        Ok(())
    }

    async fn resume(&self, run: Loaded) -> Result<Opened, RunError> {
        let guard = &self.runner.guard;
        let id = run.id();
        let policy = guard.policy().reference();
        if self.actor.is_some() {
            self.check_actor(&run, "run")?;
        }
        if let Some(start) = &run.state.start
            && (start.kind != RunKind::Agent || start.agent != self.agent.config.name)
        {
            return Err(ConfigError::new(format!(
                "run {id} belongs to `{}`, and cannot be resumed by `{}`",
                start.agent,
                self.agent.name()
            ))
            .into());
        }
        if run.state.status.is_final() || run.cancelled_by().is_some() {
            // No name is given, since a run that was cancelled has its own.
            let state = self.runner.write_cancellation(run, "").await?;
            return Ok(Opened::NothingToDo(id, Box::new(state)));
        }
        self.check_policy_file(&run)?;
        // A run that would only pause again is left as it is, so that polling it writes nothing.
        if run.state.status == RunStatus::Paused
            && !guard.has_approver()
            && !run.held
            && !self.can_continue(&run.state).await?
        {
            return Ok(Opened::NothingToDo(id, Box::new(run.state)));
        }
        if let Err(halted) = guard.check_still_halted(&run.state).await {
            return Err(RunError::in_run(halted.into(), id, &run.state));
        }
        self.check_state(&run)?;
        match guard.journal().resume(run, policy).await {
            // The worker that was ahead of this one may have finished by now.
            Err(StoreError::Busy(_)) => match guard.journal().load(id).await? {
                ended if ended.state.status.is_final() => {
                    Ok(Opened::NothingToDo(id, Box::new(ended.state)))
                }
                _ => Err(StoreError::Busy(id).into()),
            },
            Err(error) => Err(error.into()),
            Ok(log) => Ok(Opened::Held {
                log,
                input: NewInput::None,
            }),
        }
    }

    /// Whether a paused run has an answer to act on, or waits for none.
    async fn can_continue(&self, state: &RunState) -> Result<bool, StoreError> {
        for pending in state.pending() {
            if self
                .runner
                .store()
                .settled_answers(pending)
                .await?
                .is_some()
            {
                return Ok(true);
            }
        }
        Ok(state.pending().next().is_none())
    }
}

/// Waits out a time limit and returns it. Without one, it waits for ever.
async fn elapse(limit: Option<Duration>) -> Duration {
    let Some(limit) = limit else {
        return std::future::pending().await;
    };
    tokio::time::sleep(limit).await;
    limit
}

/// Records how a run stopped. A cancellation is no error here: like an answer, it is read off the run's state.
fn record_stop(caller: &Caller, stop: Result<Stop, RunErrorKind>) -> Result<(), RunErrorKind> {
    let event = match stop {
        Ok(Stop::Answered(output)) => Event::Finished { output },
        Ok(Stop::Paused) => Event::Paused,
        Err(RunErrorKind::Cancelled(by)) => Event::Cancelled { by },
        // Left as running, it is any worker's to resume.
        Err(
            kind @ (RunErrorKind::ShuttingDown | RunErrorKind::Store(_) | RunErrorKind::Halted(_)),
        ) => return Err(kind),
        Err(kind) => {
            caller.record(Event::Failed {
                error: kind.to_string(),
                resumable: kind.is_resumable(),
            });
            return Err(kind);
        }
    };
    caller.record(event);
    Ok(())
}

/// All that the user wrote in some messages.
pub(super) fn user_text(messages: &[Message]) -> String {
    let mut texts = Vec::new();
    for message in messages {
        if let Message::User { text, .. } = message {
            texts.push(text.as_str());
        }
    }
    texts.join("\n")
}
