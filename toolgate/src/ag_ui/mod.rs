//! An agent behind an axum handler that speaks [AG-UI](https://docs.ag-ui.com) 1.0, for a chat in a browser. Start at
//! [`Chat`].

mod events;
mod input;
mod view;

use std::fmt;
use std::sync::Arc;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

use self::input::{Input, Refusal, Resume};
use self::view::{View, is_own_message_id};
use crate::journal::{RunFilter, StoreError};
use crate::record::{Actor, Answer, Message, PendingCall, PendingKind, RunId};
use crate::runner::{Follower, Owner};
use crate::{Agent, Cursor, Run, RunErrorKind, Runner};

/// How many of a session's latest runs a page that connects is shown.
const RUNS_SHOWN: u32 = 50;

/// One person's chat with an agent. Make one for each request, once you know who sends it.
///
/// ```
/// use axum::extract::{Request, State};
/// use axum::response::Response;
/// use toolgate::ag_ui::Chat;
/// use toolgate::{Agent, Runner};
///
/// async fn chat(State((runner, agent)): State<(Runner, Agent)>, request: Request) -> Response {
///     let user = "ann"; // from your own sign-in
///     Chat::new(&runner, &agent, user).respond(request).await
/// }
/// ```
///
/// The client's `threadId` is the session. Of its messages only the last is read, and only if that is the user's: the
/// history comes from the journal, so a client cannot rewrite it. A request with no new message is given that history,
/// and then follows the latest run. The run goes on in the background when the client leaves.
#[must_use]
pub struct Chat {
    runner: Runner,
    agent: Agent<()>,
    actor: Actor,
    tenant: Option<Arc<str>>,
    may_approve: bool,
    may_vouch: bool,
    shows_tool_data: bool,
}

impl Chat {
    /// A chat whose runs act for `actor`, who sees no other's threads.
    pub fn new<O>(runner: &Runner, agent: &Agent<O>, actor: impl Into<Actor>) -> Self {
        Self {
            runner: runner.clone(),
            agent: agent.cast(),
            actor: actor.into(),
            tenant: None,
            may_approve: false,
            may_vouch: false,
            shows_tool_data: false,
        }
    }

    /// The tenant that its runs belong to.
    pub fn tenant(self, tenant: impl Into<String>) -> Self {
        Self {
            tenant: Some(tenant.into().into()),
            ..self
        }
    }

    /// Lets this person approve their own agent's calls, as the protocol's interrupts. Without it they are only told
    /// that a call waits. A call that the policy keeps for other people is never theirs to approve.
    pub fn may_approve(self, may_approve: bool) -> Self {
        Self {
            may_approve,
            ..self
        }
    }

    /// Lets what this person types vouch for the values in it, as it does if they may approve. Without either it is
    /// outside text, since a customer can type anyone's order.
    pub fn may_vouch(self, may_vouch: bool) -> Self {
        Self { may_vouch, ..self }
    }

    /// Sends each call's arguments and result to the browser. Without it only the tool's name goes, and whether it
    /// succeeded, since a tool's output may hold more than this person should see.
    pub fn show_tool_data(self, shows_tool_data: bool) -> Self {
        Self {
            shows_tool_data,
            ..self
        }
    }

    /// Answers a POST of a `RunAgentInput` with a stream of events.
    ///
    /// A request that cannot be served gets a status of 400 or above, and `{"error": ..}`.
    pub async fn respond(self, request: Request) -> Response {
        match self.open(request).await {
            Ok(view) => view.into_response(),
            Err(refusal) => refusal.into_response(),
        }
    }

    async fn open(self, request: Request) -> Result<View, Refusal> {
        let input = Input::read(request).await?;
        let message = input
            .last_message()?
            .filter(|(id, _)| !is_own_message_id(id));
        let last = self
            .runner
            .last_run_of(&input.thread_id, &self.owner())
            .await?;
        let run = message.map(|(id, message)| self.run(&input.thread_id, id, message));
        let key = run.as_ref().and_then(Run::keyed_id);
        let mut is_repeat = false;
        let last = last.map(|last| {
            is_repeat =
                key.is_some_and(|key| key == last.id() || last.state.joined.contains_key(&key));
            let found = (last.id(), last.state.status.is_final());
            self.runner.guard().journal().put_back(last);
            found
        });
        // A client that goes on from an interrupt sends its old messages again, which may end with one of the user's.
        let answers: Vec<_> = input
            .resume
            .iter()
            .filter(|entry| entry.is_answer())
            .collect();
        if answers.is_empty() && (run.is_none() || is_repeat) {
            // Nobody knows how much of the answer a client has that sends its message again.
            if let Some(run) = run {
                run.spawn().await?;
            }
            return self.connect(input).await;
        }

        // The client has all that an unfinished run has shown so far.
        let mut open = None;
        if let Some((id, false)) = last {
            let mut follower = self.follower(id);
            follower.read().await?;
            follower.ready.clear();
            open = Some(follower);
        }
        for entry in &answers {
            self.answer(open.as_ref(), entry).await?;
        }
        let has_message = run.is_some() && !is_repeat;
        let id = match (run, &open) {
            (Some(run), _) => run.spawn().await?,
            (None, Some(open)) => self.runner.resume(&self.agent, open.id).spawn().await?,
            (None, None) => return self.connect(input).await,
        };
        let mut follower = open
            .filter(|open| open.id == id)
            .unwrap_or_else(|| self.follower(id));
        follower.read().await?;
        Ok(View::going_on(self, input, follower, has_message))
    }

    /// A client that sends a message again, after a broken connection, gets the run that it has started already.
    fn run(&self, thread: &str, message_id: &str, mut message: Message) -> Run<()> {
        if let Message::User { outside, .. } = &mut message {
            *outside = !self.may_vouch && !self.may_approve;
        }
        let key = serde_json::json!(["ag-ui", self.actor.id, thread, message_id]);
        let run = self
            .runner
            .run(&self.agent, message)
            .actor(self.actor.clone())
            .session(thread)
            .id(key);
        match &self.tenant {
            Some(tenant) => run.tenant(&**tenant),
            None => run,
        }
    }

    async fn connect(self, input: Input) -> Result<View, Refusal> {
        let filter = RunFilter {
            session: Some(input.thread_id.clone()),
            actor: Some(self.actor.id.clone()),
            limit: Some(RUNS_SHOWN),
            ..RunFilter::default()
        };
        let store = match &self.tenant {
            Some(tenant) => self.runner.store().for_tenant(tenant),
            None => self.runner.store().clone(),
        };
        let mut runs = store.runs(filter).await?;
        runs.retain(|run| {
            run.tenant.as_deref() == self.tenant.as_deref() && run.agent == self.agent.name()
        });

        let mut messages = Vec::new();
        let mut latest = None;
        for run in runs.iter().rev() {
            let mut follower = self.follower(run.id);
            follower.read().await?;
            messages.extend(View::take_history(&self, &mut follower));
            latest = Some(follower);
        }
        Ok(View::connected(self, input, messages, latest))
    }

    async fn answer(&self, open: Option<&Follower>, entry: &Resume) -> Result<(), Refusal> {
        let mut pending = open.into_iter().flat_map(|open| open.state.pending());
        let Some(pending) = pending.find(|pending| pending.id.to_string() == entry.interrupt_id)
        else {
            return Err(Refusal::new(
                StatusCode::CONFLICT,
                "that call does not wait in this thread",
            ));
        };
        if !self.can_answer(pending) {
            return Err(Refusal::new(
                StatusCode::FORBIDDEN,
                "someone else must answer for that call",
            ));
        }
        let decision = entry.decision()?;
        let mut answer = if decision.approved {
            Answer::approve(&self.actor.id)
        } else {
            Answer::reject(&self.actor.id)
        };
        answer.note = decision.note;
        self.runner.answer(pending.id, answer).await?;
        Ok(())
    }

    fn can_answer(&self, pending: &PendingCall) -> bool {
        self.may_approve && pending.kind == PendingKind::Approval && !pending.needs_other_person
    }

    fn owner(&self) -> Owner {
        Owner {
            actor: Some(self.actor.id.clone()),
            tenant: self.tenant.clone(),
        }
    }

    fn follower(&self, run: RunId) -> Follower {
        Follower::new(&self.runner, &self.agent, run, self.owner(), Cursor::START)
    }
}

/// A code and a sentence for the person in the chat. The cause may quote a provider or a store, and goes to the log.
fn explain(kind: &RunErrorKind) -> (StatusCode, &'static str, &'static str) {
    match kind {
        RunErrorKind::SessionBusy(_) => (
            StatusCode::CONFLICT,
            "busy",
            "The last message is still being worked on.",
        ),
        RunErrorKind::InputGuardrail(_) => (
            StatusCode::UNPROCESSABLE_ENTITY,
            "refused",
            "That message cannot be taken.",
        ),
        RunErrorKind::Store(StoreError::Forbidden(_)) => (
            StatusCode::FORBIDDEN,
            "forbidden",
            "That is not yours to do.",
        ),
        RunErrorKind::Store(StoreError::Answered { .. } | StoreError::Refused(_)) => (
            StatusCode::CONFLICT,
            "conflict",
            "That can no longer be done.",
        ),
        other => {
            tracing::warn!("a chat's run failed: {other}");
            (
                StatusCode::INTERNAL_SERVER_ERROR,
                "failed",
                "The agent could not answer.",
            )
        }
    }
}

impl fmt::Debug for Chat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Chat({} with {})", self.agent.name(), self.actor.id)
    }
}
