//! The messages of one agent, as the fold keeps them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::open_call::CallEnding;
use super::{CallId, Message, Reply, ToolCall, ToolResult};

/// One agent's side of a run.
#[derive(Debug, Default)]
pub struct Conversation {
    /// The agent that has the conversation now.
    pub agent: Arc<str>,
    /// That agent's instructions.
    pub instructions: Arc<str>,
    /// Shared with a model request while that is under way, and changed in place otherwise.
    pub messages: Arc<Vec<Message>>,
    /// Where this run's messages start, after those of the session's earlier runs.
    pub own_from: usize,
    /// Its turns in this run.
    pub turns: u32,
    /// The calls that it proposed in this run.
    pub calls: u32,
    /// As in [`Counts::tokens`](super::Counts::tokens).
    pub tokens: u64,
    /// The size of the text in `messages`.
    pub(super) bytes: usize,
    /// How many of its answers were sent back.
    pub corrections: u32,
    /// The model's last turn, if it asked for nothing and so is its answer.
    pub answer: Option<Arc<Reply>>,
    /// The last correction was only of the answer's form, so no tool is offered.
    pub form_only: bool,
    /// Turns in a row in which every call was invalid, and what was wrong with the last.
    pub invalid_turns: u32,
    /// What was wrong with the last invalid call.
    pub last_invalid: String,
    /// The call that has failed most recently, and how many times in a row.
    pub repeated_failure: Option<(ToolCall, u32)>,
    /// The calls of the last turn that failed or were refused.
    pub failed_calls: Vec<FailedCall>,
    /// The last turn's results, held back until all are in so that the model gets them in its own order.
    pub(super) awaited: BTreeMap<CallId, Option<ToolResult>>,
    /// The text that stands for that of the turn which is about to be recorded.
    pub(super) disarmed: Option<String>,
    pub(super) any_valid: bool,
    pub(super) cites_calls: bool,
}

/// A call that failed or was refused.
#[derive(Debug)]
pub struct FailedCall {
    /// The call.
    pub call: CallId,
    /// Its tool's name.
    pub tool: String,
    /// A person was asked to approve it, and did not.
    pub was_rejected: bool,
}

impl Conversation {
    pub(super) fn push(&mut self, message: Message) {
        self.answer = None;
        self.form_only = false;
        self.bytes += message.size();
        Arc::make_mut(&mut self.messages).push(message);
    }

    /// A call from outside any conversation belongs to no turn.
    pub(super) fn note_failure(&mut self, failed: FailedCall) {
        if self.awaited.contains_key(&failed.call) {
            self.failed_calls.push(failed);
        }
    }

    pub(super) fn receive(&mut self, call: CallId, result: &ToolResult, ending: CallEnding) {
        let Some(place) = self.awaited.get_mut(&call) else {
            return;
        };
        let shown = place.insert(result.clone());
        if self.cites_calls {
            shown.content = format!("[{call}] {}", result.content.to_text())
                .as_str()
                .into();
        }
        self.any_valid |= ending != CallEnding::Invalid;
        if self.awaited.values().all(Option::is_some) {
            self.invalid_turns = if std::mem::take(&mut self.any_valid) {
                0
            } else {
                self.invalid_turns + 1
            };
            for result in std::mem::take(&mut self.awaited).into_values().flatten() {
                self.push(Message::Tool(result));
            }
        }
    }
}
