//! Follows a run through the store, as the events that its readers see. It is the same in any process.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::background::Draft;
use super::conversation::ConversationRef;
use super::{Agent, Cursor, RunError, RunErrorKind, RunEvent, Runner};
use crate::journal::{Position, StoreError};
use crate::record::{CallId, Entry, Event, Json, Message, Reply, RunId, RunState, RunStatus};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A worker takes an abandoned run over within a second of its lease's end. After this long there is none.
const ABANDONED_AFTER: Duration = Duration::from_secs(5);

/// An event, with where it stands in its run.
pub(crate) struct Followed {
    /// The cursor that comes after it. Text that is still being written has that of the event before it.
    pub(crate) cursor: Cursor,
    pub(crate) event: RunEvent,
    /// The id of a reply's first call, or of the call that has this result.
    #[cfg_attr(not(feature = "ag-ui"), expect(dead_code))]
    pub(crate) call: Option<CallId>,
}

/// Whose run a reader expects. What is `None` is not checked.
#[derive(Clone, Default)]
pub(crate) struct Owner {
    pub(crate) actor: Option<String>,
    pub(crate) tenant: Option<Arc<str>>,
}

pub(crate) struct Follower {
    runner: Runner,
    agent: Agent<()>,
    pub(crate) id: RunId,
    owner: Owner,
    position: Position,
    /// The run alone, without its session's earlier ones.
    pub(crate) state: RunState,
    /// The cursor after the last recorded event that was read, and the one that the reader has come to already.
    cursor: Cursor,
    skip_to: Cursor,
    pub(crate) ready: VecDeque<Followed>,
    /// What the reader has had of the turn that is being written.
    draft: String,
    live: Option<watch::Receiver<Draft>>,
    /// Why the run stopped, if it may be resumed.
    stopped_by: Option<String>,
    cancelled_by: Option<String>,
    unheld_since: Option<Instant>,
    last_read: Option<Instant>,
}

impl Follower {
    pub(crate) fn new<O>(
        runner: &Runner,
        agent: &Agent<O>,
        id: RunId,
        owner: Owner,
        after: Cursor,
    ) -> Self {
        Self {
            runner: runner.clone(),
            agent: agent.cast(),
            id,
            owner,
            position: Position::default(),
            state: RunState::default(),
            cursor: Cursor::START,
            skip_to: after,
            ready: VecDeque::new(),
            draft: String::new(),
            live: None,
            stopped_by: None,
            cancelled_by: None,
            unheld_since: None,
            last_read: None,
        }
    }

    /// The next event, or `None` once the run has ended, stopped or paused.
    pub(crate) async fn next(&mut self) -> Result<Option<Followed>, RunError> {
        loop {
            if let Some(event) = self.ready.pop_front() {
                return Ok(Some(event));
            }
            if self.last_read.is_none() {
                self.read().await?;
            } else if self.is_at_rest() {
                return Ok(None);
            } else {
                self.wait().await?;
            }
        }
    }

    fn is_at_rest(&self) -> bool {
        let is_abandoned = self
            .unheld_since
            .is_some_and(|since| since.elapsed() > ABANDONED_AFTER);
        self.state.status != RunStatus::Running || self.cancelled_by.is_some() || is_abandoned
    }

    /// Why a run that is at rest has no outcome, if its state does not say.
    pub(crate) fn failure(&self) -> Option<RunErrorKind> {
        match (self.state.status, &self.cancelled_by) {
            (status, _) if status.is_final() => None,
            (_, Some(by)) => Some(RunErrorKind::Cancelled(by.clone())),
            (RunStatus::Paused, _) => None,
            (RunStatus::Stopped, _) => self.stopped_by.clone().map(RunErrorKind::Stopped),
            _ => Some(RunErrorKind::Stopped("no worker has it".into())),
        }
    }

    /// Waits for a while, or until this process has news of the run, and takes in what is new.
    pub(crate) async fn wait(&mut self) -> Result<(), RunError> {
        if self.runner.guard.is_shutting_down() {
            return Err(RunErrorKind::ShuttingDown.into());
        }
        let Some(live) = &mut self.live else {
            tokio::time::sleep(POLL_INTERVAL).await;
            return self.read().await;
        };
        let has_changed = tokio::time::timeout(POLL_INTERVAL, live.changed()).await;
        if matches!(has_changed, Ok(Err(_))) {
            self.live = None;
        }
        // More text of the same turn needs no look at the store.
        if !matches!(has_changed, Ok(Ok(()))) || !self.read_draft() {
            self.read().await?;
        }
        Ok(())
    }

    /// Takes in all that has been recorded, and the text that has been written since.
    pub(crate) async fn read(&mut self) -> Result<(), RunError> {
        if self.live.is_none() {
            self.live = self.runner.background.draft_of(self.id);
        }
        if let Some(live) = &mut self.live {
            live.mark_unchanged();
        }
        let journal = self.runner.guard.journal();
        let news = journal.read_from(self.id, self.position).await?;
        self.position = news.position;
        self.last_read = Some(Instant::now());
        self.cancelled_by = news.cancelled_by.filter(|_| !news.is_held);
        for entry in &news.entries {
            self.take(entry)?;
        }
        self.unheld_since = match news.is_held || self.state.status != RunStatus::Running {
            true => None,
            false => self.unheld_since.or(self.last_read),
        };
        self.read_draft();
        Ok(())
    }

    /// Returns whether the model is writing the turn that this reader has come to.
    fn read_draft(&mut self) -> bool {
        let Some(live) = &self.live else { return false };
        let draft = live.borrow();
        if draft.after_turns != Some(self.state.counts.turns) {
            return false;
        }
        let more = draft
            .text
            .get(self.draft.len()..)
            .unwrap_or_default()
            .to_owned();
        drop(draft);
        self.push_text(more);
        true
    }

    fn push_text(&mut self, text: String) {
        if !text.is_empty() && self.cursor >= self.skip_to {
            self.draft.push_str(&text);
            self.ready.push_back(Followed {
                cursor: self.cursor,
                event: RunEvent::TextDelta(text),
                call: None,
            });
        }
    }

    fn push(&mut self, event: RunEvent, call: Option<CallId>) {
        self.cursor = self.cursor.next();
        if self.cursor > self.skip_to {
            self.ready.push_back(Followed {
                cursor: self.cursor,
                event,
                call,
            });
        }
    }

    /// A reply comes after all of its text. The provider's own form of it is left out, since that has its reasoning.
    fn push_reply(&mut self, reply: &Reply, text: String, first_call: Option<CallId>) {
        if let Some(rest) = text.strip_prefix(&self.draft) {
            self.push_text(rest.to_owned());
        }
        self.draft.clear();
        let reply = Reply {
            text,
            native: None,
            ..reply.clone()
        };
        self.push(RunEvent::Reply(Arc::new(reply)), first_call);
    }

    /// Whether the root's text must pass a check before a reader may have it. It must if the agent is not known.
    fn checks_text(&self) -> bool {
        let root = ConversationRef {
            thread: None,
            owner: &self.agent.config,
            parent: None,
        };
        let speaker = self
            .state
            .conversation(None)
            .and_then(|root| self.agent.member(&root.agent).ok());
        speaker.is_none_or(|agent| root.checks_text(agent))
    }

    fn take(&mut self, entry: &Entry) -> Result<(), RunError> {
        let root = self.state.conversation(None);
        let speaker = root.map(|root| root.agent.clone()).unwrap_or_default();
        let answer = root.and_then(|root| root.answer.clone());
        let next_call = self.state.next_call();
        let closing = entry
            .event
            .call()
            .and_then(|call| self.state.open.get(&call));
        let tool = closing.map(|open| open.request.name.clone());
        let result = self.state.apply(entry);

        match &entry.event {
            Event::Started(_) => self.check_owner()?,
            Event::Prompted {
                thread: None,
                messages,
            }
            | Event::Interjected { messages, .. } => {
                self.push(RunEvent::Input(messages.clone()), None);
            }
            Event::Briefed {
                thread: None,
                agent,
                ..
            } if !speaker.is_empty() => {
                let to = agent.clone();
                self.push(RunEvent::Handoff { from: speaker, to }, None);
            }
            Event::Replied { thread, reply } => {
                // The conversation's copy has made-up pictures and links disarmed.
                let last = self
                    .state
                    .conversation(None)
                    .and_then(|root| root.messages.last());
                let text = match last {
                    Some(Message::Assistant(shown)) if thread.is_none() && !self.checks_text() => {
                        shown.text.clone()
                    }
                    _ => String::new(),
                };
                let is_unchecked_answer =
                    thread.is_none() && self.checks_text() && reply.calls.is_empty();
                if !is_unchecked_answer {
                    self.push_reply(reply, text, Some(next_call));
                }
            }
            Event::Finished { output } | Event::Responded { output } if self.checks_text() => {
                self.push_reply(
                    &answer.unwrap_or_default(),
                    Json::to_text(output).into_owned(),
                    None,
                );
            }
            Event::Decided(judged) => self.push(RunEvent::Decision(judged.clone()), None),
            Event::Asked(pending) => self.push(RunEvent::Pending(pending.clone()), None),
            Event::Paused => self.push(RunEvent::Paused, None),
            Event::Failed { error, .. } => self.stopped_by = Some(error.clone()),
            _ => {}
        }
        if let Some((tool, result)) = tool.zip(result) {
            let call = result.call;
            self.push(RunEvent::ToolResult { tool, result }, call);
        }
        Ok(())
    }

    /// Someone else's run is not found, so that its id tells nothing.
    fn check_owner(&self) -> Result<(), StoreError> {
        let Owner { actor, tenant } = &self.owner;
        let is_theirs = self.state.start.as_ref().is_some_and(|start| {
            let own_actor = start.actor.as_ref().map(|actor| &actor.id);
            start.agent == self.agent.config.name
                && (actor.is_none() || actor.as_ref() == own_actor)
                && (tenant.is_none() || *tenant == start.tenant)
        });
        if is_theirs {
            return Ok(());
        }
        Err(StoreError::NotFound {
            what: "run",
            id: self.id.to_string(),
        })
    }
}
