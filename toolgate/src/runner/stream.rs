//! What a run shows of itself, to a stream's reader and to hooks.

use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::Stream;
use futures_util::future::BoxFuture;
use serde::{Serialize, Serializer};
use tokio::sync::mpsc;

use super::background::Broadcast;
use super::{Outcome, RunError};
use crate::guard::Observer;
use crate::record::{Event, Judgement, Message, PendingCall, Reply, RunId, ToolResult};

pub(super) type Hook = Arc<dyn Fn(RunId, &RunEvent) + Send + Sync>;

/// Where a run's events go, beside the hooks.
#[derive(Clone)]
pub(super) enum EventSender {
    /// The queue to a stream's reader. It needs no bound: the run is not polled while an event waits in it.
    Queue(mpsc::UnboundedSender<RunEvent>),
    /// The readers of a run in the background.
    Broadcast(Arc<Broadcast>),
}

impl EventSender {
    pub(super) fn send(&self, event: RunEvent) {
        match self {
            // This fails only once the reader has dropped the stream, and then nobody wants the event.
            Self::Queue(queue) => drop(queue.send(event)),
            Self::Broadcast(broadcast) => broadcast.send(&event),
        }
    }

    /// The text that follows is of the turn after this many.
    pub(super) fn begin_turn(&self, after_turns: u32) {
        if let Self::Broadcast(broadcast) = self {
            broadcast.begin_turn(after_turns);
        }
    }
}

/// Something that happened in a run. Its JSON is `{"type": "text_delta", "data": ..}`.
#[derive(Debug, Clone, Serialize)]
#[serde(tag = "type", content = "data", rename_all = "snake_case", bound = "")]
#[non_exhaustive]
pub enum RunEvent<O = String> {
    /// The run was given these messages. Only a reader that has [attached](crate::Runner::attach) is told.
    Input(Vec<Message>),
    /// A piece of the model's text. With an output guardrail or checked claims, it is the answer, once that has passed.
    TextDelta(String),
    /// A model, perhaps a sub-agent's, finished a turn. With an output guardrail or checked claims, it has text only if
    /// it is an answer that has passed.
    Reply(#[serde(serialize_with = "without_native")] Arc<Reply>),
    /// The gates judged a call.
    Decision(Arc<Judgement>),
    /// A call has its result, from its tool or as a refusal.
    ToolResult {
        /// The tool's name.
        tool: String,
        /// What the model is told.
        result: ToolResult,
    },
    /// Another agent took over.
    Handoff {
        /// The agent that had the conversation.
        from: Arc<str>,
        /// The agent that has it now.
        to: Arc<str>,
    },
    /// A call began to wait for a person.
    Pending(Arc<PendingCall>),
    /// The run paused. The outcome comes next.
    Paused,
    /// The last event of a stream.
    Outcome(Outcome<O>),
}

/// The provider's own form of a turn has its reasoning, and its text as it was before any check.
fn without_native<S: Serializer>(reply: &Arc<Reply>, serializer: S) -> Result<S::Ok, S::Error> {
    let reply = Reply {
        native: None,
        ..Reply::clone(reply)
    };
    reply.serialize(serializer)
}

impl RunEvent {
    /// The same event for a stream of any output type. Only an outcome has that type, and none goes through the queue.
    pub(super) fn with_output_type<O>(self) -> RunEvent<O> {
        match self {
            RunEvent::Input(messages) => RunEvent::Input(messages),
            RunEvent::TextDelta(text) => RunEvent::TextDelta(text),
            RunEvent::Reply(reply) => RunEvent::Reply(reply),
            RunEvent::Decision(judged) => RunEvent::Decision(judged),
            RunEvent::ToolResult { tool, result } => RunEvent::ToolResult { tool, result },
            RunEvent::Handoff { from, to } => RunEvent::Handoff { from, to },
            RunEvent::Pending(pending) => RunEvent::Pending(pending),
            RunEvent::Paused | RunEvent::Outcome(_) => RunEvent::Paused,
        }
    }
}

/// Tells hooks and a stream's reader of a run's events.
#[derive(Clone)]
pub(super) struct Listeners {
    pub(super) run: RunId,
    pub(super) hooks: Arc<[Hook]>,
    pub(super) sender: Option<EventSender>,
}

impl Listeners {
    pub(super) fn emit(&self, event: RunEvent) {
        for hook in self.hooks.iter() {
            // A hook only observes, so its panic must not end the run.
            let _ = std::panic::catch_unwind(AssertUnwindSafe(|| hook(self.run, &event)));
        }
        if let Some(sender) = &self.sender {
            sender.send(event);
        }
    }

    /// Emits a turn whose text has not passed its checks.
    pub(super) fn emit_without_text(&self, reply: &Reply) {
        if self.is_listening() {
            self.emit(RunEvent::Reply(Arc::new(Reply {
                text: String::new(),
                native: None,
                ..reply.clone()
            })));
        }
    }

    fn is_listening(&self) -> bool {
        self.sender.is_some() || !self.hooks.is_empty()
    }

    /// It emits all but a model's turns, which the loop does once it knows what may be shown of them.
    pub(super) fn observer(&self) -> Option<Observer> {
        if !self.is_listening() {
            return None;
        }
        let listeners = self.clone();
        Some(Box::new(move |event, finished_call| {
            match event {
                Event::Decided(judged) => listeners.emit(RunEvent::Decision(judged.clone())),
                Event::Asked(pending) => listeners.emit(RunEvent::Pending(pending.clone())),
                Event::Paused => listeners.emit(RunEvent::Paused),
                _ => {}
            }
            if let Some((tool, result)) = finished_call {
                listeners.emit(RunEvent::ToolResult {
                    tool: tool.to_owned(),
                    result: result.clone(),
                });
            }
        }))
    }
}

/// A run as a [`Stream`]. Dropping it leaves the run to be resumed.
#[must_use = "a run does nothing until its stream is polled"]
pub struct RunStream<O = String> {
    events: mpsc::UnboundedReceiver<RunEvent>,
    run: Option<BoxFuture<'static, Result<Outcome<O>, RunError>>>,
    last: Option<Box<Result<Outcome<O>, RunError>>>,
}

impl<O> RunStream<O> {
    pub(super) fn new(
        start: impl FnOnce(EventSender) -> BoxFuture<'static, Result<Outcome<O>, RunError>>,
    ) -> Self {
        let (sender, events) = mpsc::unbounded_channel();
        Self {
            events,
            run: Some(start(EventSender::Queue(sender))),
            last: None,
        }
    }

    /// The next event, with no need for `StreamExt`.
    ///
    /// # Errors
    ///
    /// The run stopped with a [`RunError`]. That is then the last item.
    pub async fn next(&mut self) -> Option<Result<RunEvent<O>, RunError>> {
        futures_util::StreamExt::next(self).await
    }
}

impl<O> Stream for RunStream<O> {
    type Item = Result<RunEvent<O>, RunError>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        // The run goes on only once the reader has had all its events.
        if self.events.is_empty()
            && let Some(run) = &mut self.run
            && let Poll::Ready(last) = run.as_mut().poll(context)
        {
            self.run = None;
            self.last = Some(Box::new(last));
        }
        let event = match self.events.try_recv() {
            Ok(event) => event,
            Err(_) if self.run.is_none() => {
                return Poll::Ready(self.last.take().map(|last| last.map(RunEvent::Outcome)));
            }
            // An effect's own task may have something to tell while the run waits.
            Err(_) => match self.events.poll_recv(context) {
                Poll::Ready(Some(event)) => event,
                _ => return Poll::Pending,
            },
        };
        Poll::Ready(Some(Ok(event.with_output_type())))
    }
}

impl<O> std::fmt::Debug for RunStream<O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RunStream").finish_non_exhaustive()
    }
}
