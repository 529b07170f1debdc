//! Reading a run that someone else drives, and a session's messages.

use std::fmt;
use std::future::IntoFuture;
use std::marker::PhantomData;
use std::pin::Pin;
use std::str::FromStr;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use futures_util::stream::{BoxStream, Stream, StreamExt as _};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::follow::{Follower, Owner};
use super::{Agent, Outcome, RunError, RunEvent, Runner};
use crate::journal::{Loaded, StoreError};
use crate::record::{Actor, Message, RunId};

/// A place in a run's events. It is the same in every process, and prints as a number.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Cursor(u64);

impl Cursor {
    /// The place before the first event.
    pub const START: Self = Self(0);

    pub(crate) fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Cursor {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.trim().parse().map(Self)
    }
}

type Item<O> = (Option<Cursor>, Result<RunEvent<O>, RunError>);

/// A reader of a run, as a [`Stream`]. Its last item is the run's outcome or its error. See [`Runner::attach`].
///
/// Dropping it does nothing to the run, and a slow reader holds up nobody.
#[must_use = "it reads nothing until it is polled"]
pub struct Attached<O = String> {
    runner: Runner,
    agent: Agent<()>,
    id: RunId,
    owner: Owner,
    cursor: Cursor,
    events: Option<BoxStream<'static, Item<O>>>,
    output: PhantomData<fn() -> O>,
}

impl Runner {
    /// Reads a run from its start, and then as it goes on, until it ends or pauses.
    ///
    /// Every recorded event comes, in whichever process the run is. Text comes as it is written if this runner
    /// [spawned](crate::Run::spawn) the run, and else a turn at a time.
    ///
    /// ```
    /// use toolgate::prelude::*;
    /// use toolgate::testing::{self, ScriptedModel};
    ///
    /// # #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// # let agent = Agent::builder("chat").model(ScriptedModel::new().say("Hello.")).build()?;
    /// # let runner = testing::runner().build().await?;
    /// let id = runner.run(&agent, "Hi.").actor("ann").spawn().await?;
    ///
    /// let mut events = runner.attach(&agent, id).actor("ann");
    /// while let Some(event) = events.next().await {
    ///     println!("id: {}\ndata: {}\n", events.cursor(), json!(event?));
    /// }
    /// # Ok(()) }
    /// ```
    pub fn attach<O>(&self, agent: &Agent<O>, id: RunId) -> Attached<O> {
        Attached {
            runner: self.clone(),
            agent: agent.cast(),
            id,
            owner: Owner::default(),
            cursor: Cursor::START,
            events: None,
            output: PhantomData,
        }
    }

    /// Reads a session's conversation. Await the result.
    pub fn messages(&self, session: impl Into<String>) -> SessionMessages {
        SessionMessages {
            runner: self.clone(),
            session: session.into(),
            owner: Owner::default(),
        }
    }

    /// The last run of a session, if that is exactly this owner's. Give it back to the journal when done.
    pub(crate) async fn last_run_of(
        &self,
        session: &str,
        owner: &Owner,
    ) -> Result<Option<Loaded>, StoreError> {
        let journal = self.guard.journal();
        let Some(last) = journal.load_session(owner.tenant.as_ref(), session).await? else {
            return Ok(None);
        };
        let actor = last
            .state
            .start
            .as_ref()
            .and_then(|start| start.actor.as_ref());
        if actor.map(|actor| &actor.id) == owner.actor.as_ref() {
            return Ok(Some(last));
        }
        journal.put_back(last);
        Err(StoreError::Forbidden(
            "that session belongs to another actor; give the same `.actor(..)`".into(),
        ))
    }
}

impl<O> Attached<O> {
    /// Leaves out the events up to this place, which [`Attached::cursor`] gave. The text of a turn that was under way
    /// then comes again from its start.
    pub fn after(self, cursor: Cursor) -> Self {
        Self { cursor, ..self }
    }

    /// Only a run for this actor is found.
    pub fn actor(mut self, actor: impl Into<Actor>) -> Self {
        self.owner.actor = Some(actor.into().id);
        self
    }

    /// Only a run of this tenant is found.
    pub fn tenant(mut self, tenant: impl Into<String>) -> Self {
        self.owner.tenant = Some(tenant.into().into());
        self
    }

    /// The place after the last event that was read.
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }
}

impl<O: DeserializeOwned + Send + 'static> Attached<O> {
    /// The next event, with no need for `StreamExt`.
    ///
    /// # Errors
    ///
    /// There is no such run of this agent, it does not verify, or it stopped on an error. That is then the last item.
    pub async fn next(&mut self) -> Option<Result<RunEvent<O>, RunError>> {
        futures_util::StreamExt::next(self).await
    }

    fn follow(&self) -> BoxStream<'static, Item<O>> {
        let follower = Follower::new(
            &self.runner,
            &self.agent,
            self.id,
            self.owner.clone(),
            self.cursor,
        );
        let step = |follower: Option<Box<Follower>>| async move {
            let mut follower = follower?;
            let last = match follower.next().await {
                Ok(Some(next)) => {
                    let item = (Some(next.cursor), Ok(next.event.with_output_type()));
                    return Some((item, Some(follower)));
                }
                Ok(None) => match follower.failure() {
                    Some(kind) => Err(RunError::in_run(kind, follower.id, &follower.state)),
                    None => Outcome::of(follower.id, follower.state).map(RunEvent::Outcome),
                },
                Err(error) => Err(error),
            };
            Some(((None, last), None))
        };
        futures_util::stream::unfold(Some(Box::new(follower)), step)
            .fuse()
            .boxed()
    }
}

impl<O: DeserializeOwned + Send + 'static> Stream for Attached<O> {
    type Item = Result<RunEvent<O>, RunError>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let mut events = self.events.take().unwrap_or_else(|| self.follow());
        let next = events.poll_next_unpin(context);
        self.events = Some(events);
        Poll::Ready(ready!(next).map(|(cursor, event)| {
            self.cursor = cursor.unwrap_or(self.cursor);
            event
        }))
    }
}

impl<O> fmt::Debug for Attached<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Attached({} at {})", self.id, self.cursor)
    }
}

/// A session's conversation, oldest first, to await. A session that has not begun has none.
///
/// # Errors
///
/// The session is another actor's, it does not verify, or the store cannot be read.
#[must_use = "it reads nothing until it is awaited"]
pub struct SessionMessages {
    runner: Runner,
    session: String,
    owner: Owner,
}

impl SessionMessages {
    /// Whose session it is. One that has an actor is read only with this.
    pub fn actor(mut self, actor: impl Into<Actor>) -> Self {
        self.owner.actor = Some(actor.into().id);
        self
    }

    /// The tenant that it belongs to.
    pub fn tenant(mut self, tenant: impl Into<String>) -> Self {
        self.owner.tenant = Some(tenant.into().into());
        self
    }
}

impl IntoFuture for SessionMessages {
    type Output = Result<Vec<Message>, StoreError>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let Some(last) = self.runner.last_run_of(&self.session, &self.owner).await? else {
                return Ok(Vec::new());
            };
            let messages = Arc::unwrap_or_clone(last.state.messages());
            self.runner.guard.journal().put_back(last);
            Ok(messages)
        })
    }
}

impl fmt::Debug for SessionMessages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SessionMessages({:?})", self.session)
    }
}
