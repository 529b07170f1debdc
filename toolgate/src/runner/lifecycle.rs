//! A run from taking its lease to giving it up: starting or resuming, and recording how it stopped.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tracing::Instrument as _;

use super::conversation::{Flow, Running};
use super::run::{Order, Origin};
use super::stream::{Listeners, Outlet};
use super::{RunError, RunErrorKind, trace};
use crate::ConfigError;
use crate::guard::{Caller, Guardrail};
use crate::journal::{Loaded, RunLog, StoreError};
use crate::model::trace_usage;
use crate::record::{Event, Message, Redact as _, RunId, RunKind, RunState, RunStatus, Start};

const MAX_INPUT: usize = 32 << 20;
/// For the ids of sessions and actors, which are indexed.
const MAX_NAME: usize = 512;

type Stopped = Result<(RunId, RunState), RunError>;

enum Opened {
    /// This worker holds it. A new run comes with its input.
    Held(RunLog, Option<Vec<Message>>),
    /// There is nothing to do, and this is how it stands.
    Settled(RunId, Box<RunState>),
}

impl Order {
    pub(super) fn carry_out(self, outlet: Option<Outlet>) -> BoxFuture<'static, Stopped> {
        let span = trace::run_span(&self.agent.role);
        Box::pin(async move {
            let stopped = self.run(outlet, &span).instrument(span.clone()).await;
            trace_usage(&span, stopped.as_ref().map_or_else(RunError::usage, |(_, state)| state.usage));
            trace::failure(&span, stopped.as_ref().err().map(RunError::kind));
            stopped
        })
    }

    async fn run(mut self, outlet: Option<Outlet>, span: &tracing::Span) -> Stopped {
        let guard = self.runner.guard.clone();
        let _under_way = guard.track_run();
        if guard.stopping().is_cancelled() {
            return Err(RunErrorKind::ShuttingDown.into());
        }
        self.agent.prepare(&guard, &self.states).await?;
        let (log, input) = match Box::pin(self.open()).await? {
            Opened::Held(log, input) => (log, input),
            Opened::Settled(id, state) => return Ok((id, *state)),
        };
        let id = log.id();
        span.record("run_id", tracing::field::display(id));
        span.record("gen_ai.conversation.id", log.start().session.as_deref());
        let listeners = Listeners { run: id, hooks: self.runner.hooks.clone(), outlet };
        let types = self.states.own_types();
        if log.read(|state| state.own_state != types) {
            log.append(Event::StateGiven { types });
        }
        let caller = Caller::new(log.clone(), &self.states, listeners.observer());
        let running = Running { runner: self.runner, agent: self.agent, caller: caller.clone(), listeners };

        let limit = running.agent.role.limits.duration;
        let flow = tokio::select! {
            biased;
            flow = running.go_on(input, self.id.is_some() || self.session.is_some()) => flow,
            () = log.interrupted() => running.may_go_on().await.map(|()| Flow::Paused),
            () = guard.stopping().cancelled() => Err(RunErrorKind::ShuttingDown),
            Some(limit) = async { tokio::time::sleep(limit?).await; limit } => Err(RunErrorKind::MaxDuration(limit)),
        };
        caller.idle().await;

        let (ending, failure) = match flow {
            Ok(Flow::Answered(output)) => (Some(Event::Finished { output }), None),
            Ok(Flow::Paused) => (Some(Event::Paused), None),
            Err(RunErrorKind::Cancelled(by)) => (Some(Event::Cancelled { by }), None),
            // Left as running, it is any worker's to take up.
            Err(kind @ (RunErrorKind::ShuttingDown | RunErrorKind::Store(_))) => (None, Some(kind)),
            Err(kind) => (Some(Event::Failed { error: kind.to_string(), resumable: kind.is_resumable() }), Some(kind)),
        };
        if let Some(event) = ending {
            caller.record(event);
        }
        let closed = log.close().await;
        if closed.is_ok() {
            guard.announce(&caller);
        }
        // Of two runs that start at once in a session, the store takes one, and the other never began.
        if let (Err(StoreError::Busy(_)), Some(session)) = (&closed, &self.session)
            && let Some(ahead) = Box::pin(guard.journal().load_session(session)).await?
            && ahead.id() != id
        {
            return Err(RunErrorKind::SessionBusy(ahead.id()).into());
        }
        match closed.err().map(RunErrorKind::from).or(failure) {
            Some(kind) => Err(log.read(|state| RunError::in_run(kind, id, state))),
            None => Ok((id, log.into_state())),
        }
    }

    async fn open(&mut self) -> Result<Opened, RunErrorKind> {
        let journal = self.runner.guard.journal().clone();
        let input = match &mut self.origin {
            Origin::Stored(id) => {
                let id = *id;
                return self.take_up(journal.load(id).await?).await;
            }
            Origin::Input(messages) => std::mem::take(messages),
        };
        if let Some(id) = self.id {
            match journal.load(id).await {
                Err(StoreError::NotFound { .. }) => {}
                loaded => {
                    let run = loaded?;
                    self.check_actor(&run, "run")?;
                    self.check_same_request(&run, input)?;
                    return self.take_up(run).await;
                }
            }
        }
        self.check(&input)?;
        let said = || {
            input
                .iter()
                .filter_map(|message| if let Message::User { text, .. } = message { Some(text.as_str()) } else { None })
        };
        let text = || said().collect::<Vec<_>>().join("\n");
        let verdict =
            Guardrail::all_pass(&self.agent.role.guardrails.input, self.runner.guardrail_timeout(), text).await;

        let mut start = Start::new(RunKind::Agent, self.agent.role.name.clone(), self.runner.policy().reference());
        start.run = self.id.unwrap_or(start.run);
        let earlier = self.earlier_runs().await?;
        start.position = earlier.start.as_ref().map_or(0, |last| last.position + 1);
        start.actor = self.actor.clone().map(Arc::new);
        start.session = self.session.clone();
        start.first_call = earlier.next_call();
        let log = journal.begin(start, earlier);
        if let Err(objection) = verdict {
            let kind = RunErrorKind::InputGuardrail(log.secrets().scrub_text(objection));
            log.append(Event::Failed { error: kind.to_string(), resumable: false });
            return Err(log.close().await.map_or_else(Into::into, |()| kind));
        }
        Ok(Opened::Held(log, Some(input)))
    }

    fn check(&self, input: &[Message]) -> Result<(), ConfigError> {
        let mut names = self.session.iter().chain(self.actor.iter().map(|actor| &actor.id));
        let problem = if input.is_empty() {
            "a run needs at least one message".into()
        } else if input.iter().map(Message::size).sum::<usize>() > MAX_INPUT {
            format!("the input has more than the limit of {MAX_INPUT} bytes of text")
        } else if names.any(|name| name.len() > MAX_NAME || name.contains('\0')) {
            format!("the id of a session or an actor has at most {MAX_NAME} bytes, and no NUL")
        } else {
            return Ok(());
        };
        Err(ConfigError::new(problem))
    }

    /// The state that the session's runs have left. A run that stopped half-way is ended first, since resuming it
    /// later would judge its calls without those that came after.
    async fn earlier_runs(&self) -> Result<RunState, RunErrorKind> {
        let Some(session) = &self.session else { return Ok(RunState::default()) };
        let Some(last) = self.runner.guard.journal().load_session(session).await? else {
            return Ok(RunState::default());
        };
        self.check_actor(&last, "session")?;
        if last.state.start.as_ref().is_some_and(|start| start.kind == RunKind::Session) {
            return Err(ConfigError::new("that session is a guard's, and no agent's; use another id").into());
        }
        let id = last.id();
        let now = self.runner.store().now();
        let may_have_acted = last.state.open.values().any(|call| call.attempts > 0);
        if last.cancelled_by().is_none()
            && (may_have_acted || last.state.pending().any(|pending| !pending.is_expired(now)))
        {
            return Err(RunErrorKind::SessionBusy(id));
        }
        self.runner.write_cancellation(last, "the session's next run").await.map_err(|error| match error {
            StoreError::Busy(_) => RunErrorKind::SessionBusy(id),
            other => other.into(),
        })
    }

    fn check_actor(&self, run: &Loaded, what: &str) -> Result<(), ConfigError> {
        let owner = run.state.start.as_ref().and_then(|start| start.actor.as_ref()).map(|actor| &actor.id);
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
        let other = if run.state.start.as_ref().is_some_and(|start| start.session != self.session) {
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
            let Some(found) =
                given.iter().position(|kind| kind.name == needed.name && kind.overrides >= needed.overrides)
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

    async fn take_up(&self, run: Loaded) -> Result<Opened, RunErrorKind> {
        let guard = &self.runner.guard;
        let id = run.id();
        let policy = guard.policy().reference();
        if self.actor.is_some() {
            self.check_actor(&run, "run")?;
        }
        if let Some(start) =
            run.state.start.as_ref().filter(|start| start.kind != RunKind::Agent || start.agent != self.agent.role.name)
        {
            return Err(ConfigError::new(format!(
                "run {id} belongs to `{}`, and cannot be resumed by `{}`",
                start.agent,
                self.agent.name()
            ))
            .into());
        }
        if run.state.status.is_final() || run.cancelled_by().is_some() {
            return Ok(Opened::Settled(id, Box::new(self.runner.write_cancellation(run, "").await?)));
        }
        if run.state.had_policy_file && policy.is_builtin() {
            let problem = format!(
                "run {id} began under a policy file, and this runner has only the built-in rules; set TOOLGATE_POLICY"
            );
            return Err(ConfigError::new(problem).into());
        }
        if run.state.status == RunStatus::Paused
            && !guard.has_approver()
            && !run.held
            && !self.has_news(&run.state).await?
        {
            return Ok(Opened::Settled(id, Box::new(run.state)));
        }
        self.check_state(&run)?;
        match guard.journal().resume(run, policy).await {
            // The worker that was ahead of this one may have finished by now.
            Err(StoreError::Busy(_)) => match guard.journal().load(id).await? {
                ended if ended.state.status.is_final() => Ok(Opened::Settled(id, Box::new(ended.state))),
                _ => Err(StoreError::Busy(id).into()),
            },
            taken => Ok(Opened::Held(taken?, None)),
        }
    }

    async fn has_news(&self, state: &RunState) -> Result<bool, StoreError> {
        for pending in state.pending() {
            if self.runner.store().standing_answer(pending.id).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(state.pending().next().is_none())
    }
}
