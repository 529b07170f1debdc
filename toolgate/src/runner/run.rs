//! A run that has not started yet: a builder that is also a future.

use std::future::IntoFuture;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;

use super::stream::EventSender;
use super::{Agent, Outcome, RunError, RunStream, Runner};
use crate::guard::States;
use crate::record::{Actor, Message, RunId};

/// What a run starts from: a prompt, a [`Message`], or the earlier messages of a conversation.
#[derive(Debug, Clone)]
pub struct Input(pub(super) Vec<Message>);

impl From<&str> for Input {
    fn from(text: &str) -> Self {
        Self(vec![Message::user(text)])
    }
}

impl From<&String> for Input {
    fn from(text: &String) -> Self {
        Self(vec![Message::user(text)])
    }
}

impl From<String> for Input {
    fn from(text: String) -> Self {
        Self(vec![Message::user(text)])
    }
}

impl From<Message> for Input {
    fn from(message: Message) -> Self {
        Self(vec![message])
    }
}

impl From<Vec<Message>> for Input {
    fn from(messages: Vec<Message>) -> Self {
        Self(messages)
    }
}

impl From<&[Message]> for Input {
    fn from(messages: &[Message]) -> Self {
        Self(messages.to_vec())
    }
}

impl<const N: usize> From<[Message; N]> for Input {
    fn from(messages: [Message; N]) -> Self {
        Self(messages.into())
    }
}

pub(super) enum Origin {
    Input(Vec<Message>),
    Stored(RunId),
}

/// All that is asked for, apart from the output type.
pub(super) struct RunRequest {
    pub(super) runner: Runner,
    pub(super) agent: Agent<()>,
    pub(super) origin: Origin,
    pub(super) actor: Option<Actor>,
    pub(super) tenant: Option<Arc<str>>,
    pub(super) session: Option<String>,
    pub(super) key: Option<String>,
    pub(super) states: States,
}

impl RunRequest {
    /// The id that its key stands for.
    pub(super) fn keyed_id(&self) -> Option<RunId> {
        let key = self.key.as_deref()?;
        Some(match &self.tenant {
            Some(tenant) => RunId::from_tenant_key(tenant, key),
            None => RunId::from_key(key),
        })
    }
}

/// A run to await, to read with [`Run::stream`], or to start in the background with [`Run::spawn`].
///
/// # Errors
///
/// A run that neither answers nor pauses gives a [`RunError`]. [`RunErrorKind`](crate::RunErrorKind) lists the causes.
#[must_use = "a run does nothing until it is awaited or streamed"]
pub struct Run<O = String> {
    request: RunRequest,
    output: std::marker::PhantomData<fn() -> O>,
}

impl<O> Run<O> {
    pub(super) fn new(runner: &Runner, agent: &Agent<O>, origin: Origin) -> Self {
        let states = runner.guard.states().clone();
        let request = RunRequest {
            runner: runner.clone(),
            agent: agent.cast(),
            origin,
            actor: None,
            tenant: None,
            session: None,
            key: None,
            states,
        };
        Self {
            request,
            output: agent.output,
        }
    }

    /// Whom the run acts for. On a resume, it must be whom the run began for.
    pub fn actor(mut self, actor: impl Into<Actor>) -> Self {
        self.request.actor = Some(actor.into());
        self
    }

    /// The tenant that the run belongs to. Sessions, keys, limits and approvals of different tenants never meet.
    ///
    /// On a resume, another tenant's run is not found.
    pub fn tenant(mut self, tenant: impl Into<String>) -> Self {
        self.request.tenant = Some(tenant.into().into());
        self
    }

    /// Continues a conversation, with its history and taint. A session belongs to the actor who began it.
    ///
    /// If its last run waits for approval, the input joins that run, and the answer is
    /// [`PausedRun::reply`](crate::PausedRun::reply).
    pub fn session(mut self, id: impl Into<String>) -> Self {
        self.request.session = Some(id.into());
        self
    }

    /// A value for tools that inject `State<T>`, ahead of the runner's.
    ///
    /// Only its type is stored, and a resume that is not given that type again is an error. For runs that a worker
    /// resumes, use [`RunnerBuilder::state_with`](crate::RunnerBuilder::state_with).
    pub fn state<T: Send + Sync + 'static>(mut self, value: T) -> Self {
        self.request.states.give_to_run(value);
        self
    }

    /// Makes starting idempotent: if a run has this key already, that run is resumed instead.
    ///
    /// It is an error if that run has another input, actor or session.
    pub fn id(mut self, key: impl ToString) -> Self {
        self.request.key = Some(key.to_string());
        self
    }

    /// The id that its key stands for.
    #[cfg(feature = "ag-ui")]
    pub(crate) fn keyed_id(&self) -> Option<RunId> {
        self.request.keyed_id()
    }

    /// Starts the run as a task of its own, and gives its id once the store has its input. It goes on whether or not
    /// anyone reads it with [`Runner::attach`].
    ///
    /// # Errors
    ///
    /// The run could not begin. Any later error goes to its readers.
    pub async fn spawn(self) -> Result<RunId, RunError> {
        self.request.spawn().await
    }
}

impl<O: DeserializeOwned + Send + 'static> Run<O> {
    /// The run as a stream of events, of which the last is its outcome or its error.
    ///
    /// The run goes on only while the stream is polled, so a slow reader slows it down.
    pub fn stream(self) -> RunStream<O> {
        RunStream::new(|sender| self.start(Some(sender)))
    }

    fn start(
        self,
        sender: Option<EventSender>,
    ) -> BoxFuture<'static, Result<Outcome<O>, RunError>> {
        let stopped = self.request.execute(sender);
        Box::pin(async move {
            let (id, state) = stopped.await?;
            Outcome::of(id, state)
        })
    }
}

impl<O: DeserializeOwned + Send + 'static> IntoFuture for Run<O> {
    type Output = Result<Outcome<O>, RunError>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        self.start(None)
    }
}

impl<O> std::fmt::Debug for Run<O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Run")
            .field("agent", &self.request.agent.name())
            .finish_non_exhaustive()
    }
}
