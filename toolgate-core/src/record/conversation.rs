//! The messages of one agent, as the fold keeps them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::open_call::CallEnding;
use super::{CallId, Compaction, Context, Cost, Message, Reply, ToolCall, ToolResult};

/// What stands in the conversation for an answer that did not pass its checks.
pub(super) const WITHHELD: &str = "(This answer was withheld.)";
const STILL_WAITING: &str = "This call has not run. It waits for a person's approval, and you will get its result \
                             later. Do not make it again. You cannot withdraw it.";
const NO_LONGER_WAITING: &str =
    "(The call that waited for approval has been settled. Its result follows.)";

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
    /// What its turns in this run cost, as far as they had a price.
    pub cost: Cost,
    /// How it is shortened for the model.
    pub context: Context,
    /// Where the user's latest message stands.
    pub(super) request: usize,
    /// The model has answered, and has nothing to do until a call that was set aside has its result.
    pub is_idle: bool,
    /// The results of calls that were set aside, held back until the last turn has all of its own.
    late: Vec<(ToolCall, ToolResult)>,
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
    /// What the model is sent.
    pub fn shown(&self) -> &Arc<Vec<Message>> {
        self.context.of(&self.messages)
    }

    /// Where this run's messages start in [`Conversation::shown`].
    pub fn shown_own_from(&self) -> usize {
        match self.own_from.checked_sub(self.context.from) {
            Some(earlier) => self.context.head.len() + earlier,
            None => 0,
        }
    }

    /// A part of the output that a note in the context gave this number: from `offset`, or from the first place after
    /// it that has `find`.
    pub fn read_output(&self, output: usize, offset: usize, find: Option<&str>) -> Option<String> {
        match self.messages.get(output)? {
            Message::Tool(result) => Some(self.context.read(result, output, offset, find)),
            _ => None,
        }
    }

    /// What the session's next run starts from.
    pub(super) fn for_next_run(&self) -> Self {
        Self {
            own_from: self.messages.len(),
            messages: self.messages.clone(),
            context: self.context.clone(),
            ..Self::default()
        }
    }

    pub(super) fn push(&mut self, message: Message) {
        self.answer = None;
        self.form_only = false;
        self.is_idle = false;
        self.context.push(&self.messages, &message);
        Arc::make_mut(&mut self.messages).push(message);
    }

    pub(super) fn push_input(&mut self, messages: &[Message]) {
        for message in messages {
            if matches!(message, Message::User { .. }) {
                self.request = self.messages.len();
            }
            self.push(message.clone());
        }
    }

    pub(super) fn compact(&mut self, compaction: &Compaction) {
        self.context
            .compact(compaction, &self.messages, self.request);
        self.context
            .release_old_output(&mut self.messages, self.own_from);
    }

    /// Takes out an answer that has not passed its checks.
    pub(super) fn withhold_answer(&mut self) {
        if self.answer.take().is_some()
            && let Some(answer) = Arc::make_mut(&mut self.messages).last_mut()
        {
            *answer = Message::assistant(WITHHELD);
            self.context.replace_last(answer);
        }
    }

    /// Tells the model that a call of its last turn still waits, so that the conversation can go on.
    pub(super) fn set_aside(&mut self, call: CallId, request: &ToolCall) {
        let result = ToolResult {
            id: request.id.clone(),
            call: None,
            content: STILL_WAITING.into(),
            images: Vec::new(),
            failed: false,
        };
        self.receive(call, &result, CallEnding::Failed);
    }

    /// Takes the result of a call that was set aside.
    pub(super) fn receive_late(&mut self, call: CallId, request: ToolCall, result: &ToolResult) {
        self.late.push((request, self.as_shown(call, result)));
        if self.awaited.is_empty() {
            self.push_late();
        }
    }

    /// A late result comes after a copy of its call, so that a tool's words never stand in the user's role.
    fn push_late(&mut self) {
        for (mut request, mut result) in std::mem::take(&mut self.late) {
            request.id = format!("late_{}", self.messages.len());
            result.id.clone_from(&request.id);
            self.push(Message::user(NO_LONGER_WAITING));
            self.push(Message::calls([request]));
            self.push(Message::Tool(result));
        }
    }

    fn as_shown(&self, call: CallId, result: &ToolResult) -> ToolResult {
        let mut shown = result.clone();
        if self.cites_calls {
            let cited = format!("[{call}] {}", result.content.to_text());
            shown.content = cited.as_str().into();
        }
        shown
    }

    /// A call from outside any conversation belongs to no turn.
    pub(super) fn note_failure(&mut self, failed: FailedCall) {
        if self.awaited.contains_key(&failed.call) {
            self.failed_calls.push(failed);
        }
    }

    pub(super) fn receive(&mut self, call: CallId, result: &ToolResult, ending: CallEnding) {
        if !self.awaited.contains_key(&call) {
            return;
        }
        self.awaited.insert(call, Some(self.as_shown(call, result)));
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
            self.push_late();
        }
    }
}
