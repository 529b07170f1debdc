//! What one response shows of a run.

use std::collections::VecDeque;

use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use serde_json::json;

use super::events::{Event, Function, Interrupt, Message, Outcome, ToolCall};
use super::input::Input;
use super::{Chat, explain};
use crate::record::{self, CallId, PendingCall, RunId, RunStatus};
use crate::runner::{Followed, Follower};
use crate::{Cursor, RunError, RunErrorKind, RunEvent};

/// The custom event that lists the calls which wait for other people.
const WAITING: &str = "toolgate.waiting";

pub(super) struct View {
    chat: Chat,
    thread_id: String,
    run_id: String,
    /// `None` once the last event is in the queue.
    follower: Option<Box<Follower>>,
    queue: VecDeque<Event>,
    /// The id of the message whose text is being sent.
    open_text: Option<String>,
    /// The next input is the client's own, which it has already.
    skips_input: bool,
    /// It stays open while calls wait for other people. The response to a message does not, so that the user can write.
    waits_for_others: bool,
    has_told_of_waiting: bool,
}

/// Ids follow from the journal, so they are the same in every tab and after a reload.
fn message_id(run: RunId, cursor: Cursor) -> String {
    format!("{run}:{cursor}")
}

fn call_id(run: RunId, call: CallId) -> String {
    format!("{run}:{call}")
}

/// Whether the client has this message from us, so that it is no new one.
pub(super) fn is_own_message_id(id: &str) -> bool {
    id.split_once(':').is_some_and(|(run, cursor)| {
        run.parse::<RunId>().is_ok() && cursor.parse::<Cursor>().is_ok()
    })
}

impl View {
    fn new(chat: Chat, input: Input, follower: Option<Follower>) -> Self {
        let started = Event::RunStarted {
            thread_id: input.thread_id.clone(),
            run_id: input.run_id.clone(),
            protocol_version: "1.0",
        };
        Self {
            chat,
            thread_id: input.thread_id,
            run_id: input.run_id,
            follower: follower.map(Box::new),
            queue: [started].into(),
            open_text: None,
            skips_input: false,
            waits_for_others: false,
            has_told_of_waiting: false,
        }
    }

    /// For a client that has sent a message or an answer.
    pub(super) fn going_on(
        chat: Chat,
        input: Input,
        follower: Follower,
        has_message: bool,
    ) -> Self {
        Self {
            skips_input: has_message,
            ..Self::new(chat, input, Some(follower))
        }
    }

    /// For a client that only looks. The error of a run that failed before it came is no news to it.
    pub(super) fn connected(
        chat: Chat,
        input: Input,
        messages: Vec<Message>,
        latest: Option<Follower>,
    ) -> Self {
        let is_under_way = |latest: &Follower| {
            matches!(latest.state.status, RunStatus::Running | RunStatus::Paused)
        };
        let mut view = Self::new(chat, input, latest.filter(is_under_way));
        view.waits_for_others = true;
        view.queue.push_back(Event::MessagesSnapshot { messages });
        if view.follower.is_none() {
            view.finish(Outcome::Success);
        }
        view
    }

    /// Takes the recorded events that a follower has ready, as messages. Text that is still being written stays.
    pub(super) fn take_history(chat: &Chat, follower: &mut Follower) -> Vec<Message> {
        let is_recorded = |followed: &Followed| !matches!(followed.event, RunEvent::TextDelta(_));
        let recorded = follower
            .ready
            .iter()
            .rposition(is_recorded)
            .map_or(0, |last| last + 1);
        let run = follower.id;
        follower
            .ready
            .drain(..recorded)
            .filter_map(|followed| message(chat, run, followed))
            .collect()
    }

    async fn next(&mut self) -> Option<Event> {
        while self.queue.is_empty() {
            let mut follower = self.follower.take()?;
            match self.advance(&mut follower).await {
                Ok(None) => self.follower = Some(follower),
                Ok(Some(outcome)) => self.finish(outcome),
                Err(error) if matches!(error.kind(), RunErrorKind::Cancelled(_)) => {
                    self.finish(Outcome::Cancelled)
                }
                Err(error) => {
                    let (_, code, message) = explain(error.kind());
                    self.queue.push_back(Event::RunError { code, message });
                }
            }
        }
        self.queue.pop_front()
    }

    /// Queues what the run does next, or returns how this response ends.
    async fn advance(&mut self, follower: &mut Follower) -> Result<Option<Outcome>, RunError> {
        if let Some(followed) = follower.next().await? {
            self.show(follower.id, followed);
            return Ok(None);
        }
        if let Some(failure) = follower.failure() {
            return Err(failure.into());
        }
        match follower.state.status {
            RunStatus::Finished => return Ok(Some(Outcome::Success)),
            RunStatus::Cancelled => return Ok(Some(Outcome::Cancelled)),
            RunStatus::Paused => {}
            _ => {
                return Err(
                    RunErrorKind::Ended(follower.state.ending.clone().unwrap_or_default()).into(),
                );
            }
        }
        let pending = follower
            .state
            .pending()
            .map(|pending| self.interrupt(pending));
        let (interrupts, for_others): (Vec<_>, Vec<_>) =
            pending.partition(|call| call.response_schema.is_some());
        if !for_others.is_empty() && !self.has_told_of_waiting {
            self.has_told_of_waiting = true;
            self.queue.push_back(Event::Custom {
                name: WAITING,
                value: for_others,
            });
            return Ok(None);
        }
        if !interrupts.is_empty() {
            return Ok(Some(Outcome::Interrupt { interrupts }));
        }
        if !self.waits_for_others {
            return Ok(Some(Outcome::Success));
        }
        follower.wait().await?;
        Ok(None)
    }

    fn interrupt(&self, pending: &PendingCall) -> Interrupt {
        let mut interrupt = Interrupt {
            id: pending.id.to_string(),
            reason: "tool_call",
            tool_call_id: call_id(pending.run_id, pending.call),
            expires_at: pending.expires_at,
            message: None,
            response_schema: None,
            metadata: None,
        };
        if self.chat.can_answer(pending) {
            let reasons: Vec<_> = pending
                .reasons
                .iter()
                .map(|reason| reason.text.as_str())
                .collect();
            // The message holds the arguments too, since an approval covers what its giver was shown.
            let call = crate::visible(&format!("{}({})", pending.tool, pending.args));
            interrupt.message = Some(format!("Allow {call}? {}", reasons.join(" ")));
            interrupt.metadata = Some(
                json!({"tool": pending.tool, "args": pending.args, "unvouched": pending.unvouched}),
            );
            interrupt.response_schema = Some(json!({
                "type": "object",
                "properties": {"approved": {"type": "boolean"}, "note": {"type": "string"}},
                "required": ["approved"],
            }));
        }
        interrupt
    }

    fn finish(&mut self, outcome: Outcome) {
        self.end_text();
        self.queue.push_back(Event::RunFinished {
            thread_id: self.thread_id.clone(),
            run_id: self.run_id.clone(),
            outcome,
        });
    }

    fn add_text(&mut self, message_id: String, role: &'static str, delta: String) {
        if self.open_text.as_ref() != Some(&message_id) {
            self.end_text();
            self.open_text = Some(message_id.clone());
            let message_id = message_id.clone();
            self.queue
                .push_back(Event::TextMessageStart { message_id, role });
        }
        self.queue
            .push_back(Event::TextMessageContent { message_id, delta });
    }

    fn end_text(&mut self) {
        if let Some(message_id) = self.open_text.take() {
            self.queue.push_back(Event::TextMessageEnd { message_id });
        }
    }

    fn show(&mut self, run: RunId, followed: Followed) {
        self.has_told_of_waiting = false;
        match followed.event {
            // The reply that it belongs to is the next recorded event.
            RunEvent::TextDelta(text) => {
                return self.add_text(message_id(run, followed.cursor.next()), "assistant", text);
            }
            RunEvent::Input(_) if std::mem::take(&mut self.skips_input) => return,
            _ => self.end_text(),
        }
        match message(&self.chat, run, followed) {
            None => {}
            Some(Message::User { id, content }) => {
                self.add_text(id, "user", content);
                self.end_text();
            }
            Some(Message::Assistant { id, tool_calls, .. }) => {
                for ToolCall {
                    id: tool_call_id,
                    function,
                } in tool_calls
                {
                    self.queue.extend([
                        Event::ToolCallStart {
                            tool_call_id: tool_call_id.clone(),
                            tool_call_name: function.name,
                            parent_message_id: id.clone(),
                        },
                        Event::ToolCallArgs {
                            tool_call_id: tool_call_id.clone(),
                            delta: function.arguments,
                        },
                        Event::ToolCallEnd { tool_call_id },
                    ]);
                }
            }
            Some(Message::Tool {
                id,
                tool_call_id,
                content,
            }) => self.queue.push_back(Event::ToolCallResult {
                message_id: id,
                tool_call_id,
                content,
            }),
        }
    }
}

/// The message that an event stands for, if any.
fn message(chat: &Chat, run: RunId, followed: Followed) -> Option<Message> {
    let id = message_id(run, followed.cursor);
    match followed.event {
        RunEvent::Input(messages) => {
            let content = messages
                .into_iter()
                .rev()
                .find_map(|message| match message {
                    record::Message::User { text, .. } => Some(text),
                    _ => None,
                })?;
            Some(Message::User { id, content })
        }
        RunEvent::Reply(reply) if !reply.text.is_empty() || !reply.calls.is_empty() => {
            let ids = std::iter::successors(followed.call, |call| Some(call.next()));
            let tool_calls = reply.calls.iter().zip(ids).map(|(request, call)| ToolCall {
                id: call_id(run, call),
                function: Function {
                    name: request.name.clone(),
                    arguments: if chat.shows_tool_data {
                        request.arguments.clone()
                    } else {
                        "{}".into()
                    },
                },
            });
            Some(Message::Assistant {
                id,
                tool_calls: tool_calls.collect(),
                content: reply.text.clone(),
            })
        }
        RunEvent::ToolResult { result, .. } => Some(Message::Tool {
            id,
            tool_call_id: call_id(run, followed.call?),
            content: match (chat.shows_tool_data, result.failed) {
                (true, _) => result.content.to_text().into_owned(),
                (false, true) => "not done".into(),
                (false, false) => "done".into(),
            },
        }),
        _ => None,
    }
}

impl IntoResponse for View {
    fn into_response(self) -> Response {
        let events = futures_util::stream::unfold(self, async |mut view| {
            let event = view.next().await?;
            Some((sse::Event::default().json_data(event), view))
        });
        // Without this header nginx holds a stream back until it ends.
        let unbuffered = [("x-accel-buffering", "no")];
        (
            unbuffered,
            Sse::new(events).keep_alive(KeepAlive::default()),
        )
            .into_response()
    }
}
