//! What a model is sent of a conversation: a summary, the later messages, and the first part of each long output.
//!
//! Between two compactions the context only grows at its end, which is what a provider's prompt cache needs.
//! Nothing here reaches the [`History`](super::History), so a compaction lifts no taint and a summary vouches for nothing.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Message, ToolResult, Usage};

/// The tool with which a model reads more of an output.
pub const READ_OUTPUT: &str = "toolgate_read_output";
/// How many bytes of one output a model is sent, unless its window needs less.
pub(super) const OUTPUT_LIMIT: usize = 50_000;
/// Room for the note at the end of a part. An output that is over the limit by less is left whole.
pub(super) const NOTE: usize = 300;
/// How many bytes of cleared output from a session's earlier runs stay in memory, to be read again.
const READABLE: usize = 8 << 20;
/// A picture counts as this many bytes of text.
const PICTURE: usize = 5_000;
/// So does what a provider puts around a message or a call.
const FRAMING: usize = 20;
/// How much of the text before a match is shown with it.
const BEFORE_MATCH: usize = 100;
const ASK_FOR_SUMMARY: &str = "Summarise our conversation so far.";
const RELEASED: &str = "(This output is no longer kept with the conversation. The journal has it.)";

/// The context was made smaller. Its counts go back from the end of the conversation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Compaction {
    /// The window that it was made to fit.
    pub window: Window,
    /// How many bytes of each output the model gets from now on.
    pub output_limit: usize,
    /// How many of the latest messages keep their tool output. That of the others is cleared.
    pub outputs_kept: usize,
    /// What stands for the earlier messages, if clearing output was not enough.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<Summary>,
}

/// How many tokens a model takes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Window {
    /// The model's name.
    pub model: String,
    /// Its size.
    pub tokens: u64,
    /// The model's refusal showed it, so it holds for the session's later runs.
    pub is_learnt: bool,
}

/// Text that stands for the start of a conversation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// The text.
    pub text: String,
    /// How many of the latest messages it does not cover.
    pub messages_kept: usize,
    /// The tokens that writing it took.
    pub usage: Usage,
}

/// How a conversation is shortened for its model.
#[derive(Debug, Clone)]
pub struct Context {
    /// `None` while it is the conversation itself.
    shown: Option<Arc<Vec<Message>>>,
    /// What comes ahead of the conversation's own messages: a summary, and the request if the summary covers it.
    pub(super) head: Vec<Message>,
    /// The first message of the conversation that is shown.
    pub(super) from: usize,
    /// The tool output before this message is cleared.
    pub(super) cleared_to: usize,
    /// The cleared output before this message has left memory too.
    released_to: usize,
    pub(super) output_limit: usize,
    /// The turns from this message on were taken in this context, so their counts of tokens measure it.
    pub(super) measured_from: usize,
    /// The [`weight`] of what is shown.
    pub(super) bytes: usize,
    /// The model's window, once a refusal has shown it.
    pub window: Option<Window>,
    /// How many compactions there have been.
    pub compactions: u32,
    /// Some output was cut or cleared, so the model needs [`READ_OUTPUT`].
    pub omits_output: bool,
}

impl Default for Context {
    fn default() -> Self {
        Self {
            shown: None,
            head: Vec::new(),
            from: 0,
            cleared_to: 0,
            released_to: 0,
            output_limit: OUTPUT_LIMIT,
            measured_from: 0,
            bytes: 0,
            window: None,
            compactions: 0,
            omits_output: false,
        }
    }
}

impl Context {
    /// What the model is sent of these messages.
    pub(super) fn of<'a>(&'a self, messages: &'a Arc<Vec<Message>>) -> &'a Arc<Vec<Message>> {
        self.shown.as_ref().unwrap_or(messages)
    }

    /// Takes in a message that is about to follow `earlier`.
    pub(super) fn push(&mut self, earlier: &[Message], message: &Message) {
        let shortened = self.shorten(earlier.len(), message);
        self.bytes += weight(shortened.as_ref().unwrap_or(message));
        if shortened.is_some() {
            self.omits_output = true;
            self.shown.get_or_insert_with(|| earlier.to_vec().into());
        }
        if let Some(shown) = &mut self.shown {
            Arc::make_mut(shown).push(shortened.unwrap_or_else(|| message.clone()));
        }
    }

    pub(super) fn replace_last(&mut self, message: &Message) {
        if let Some(shown) = &mut self.shown
            && let Some(last) = Arc::make_mut(shown).last_mut()
        {
            last.clone_from(message);
        }
    }

    /// Applies a compaction. `request` is where the user's latest message stands, which no summary replaces.
    pub(super) fn compact(
        &mut self,
        compaction: &Compaction,
        messages: &[Message],
        request: usize,
    ) {
        let end = messages.len();
        self.compactions += 1;
        self.measured_from = end;
        if compaction.window.is_learnt {
            self.window = Some(compaction.window.clone());
        }
        self.output_limit = compaction.output_limit;
        if let Some(summary) = &compaction.summary {
            self.from = end.saturating_sub(summary.messages_kept);
            // It stays in the model's own role, since it may repeat a third party's words.
            self.head = vec![
                Message::user(ASK_FOR_SUMMARY),
                Message::assistant(&summary.text),
            ];
            self.head.extend(
                messages
                    .get(request)
                    .filter(|_| request < self.from)
                    .cloned(),
            );
        }
        self.cleared_to = end.saturating_sub(compaction.outputs_kept).max(self.from);

        let mut shown = self.head.clone();
        for (index, message) in messages.iter().enumerate().skip(self.from) {
            let shortened = self.shorten(index, message);
            self.omits_output |= shortened.is_some();
            shown.push(shortened.unwrap_or_else(|| message.clone()));
        }
        self.bytes = shown.iter().map(weight).sum();
        self.shown = Some(shown.into());
    }

    /// Frees the cleared output of earlier runs, but for the latest. So a long session's memory does not grow with it.
    pub(super) fn release_old_output(&mut self, messages: &mut Arc<Vec<Message>>, own_from: usize) {
        let mut kept = 0;
        let first_over = (self.released_to..self.cleared_to.min(own_from))
            .rev()
            .find(|index| {
                if let Message::Tool(result) = &messages[*index] {
                    kept += result.size();
                }
                kept > READABLE
            });
        let Some(last) = first_over else { return };
        for message in &mut Arc::make_mut(messages)[self.released_to..=last] {
            if let Message::Tool(result) = message
                && result.size() > NOTE
            {
                result.content = RELEASED.into();
                result.images.clear();
            }
        }
        self.released_to = last + 1;
    }

    /// What is shown of the message at `index`, unless that is all of it.
    fn shorten(&self, index: usize, message: &Message) -> Option<Message> {
        let Message::Tool(result) = message else {
            return None;
        };
        let (content, images) = if index < self.cleared_to && weight(message) > NOTE {
            let note = format!(
                "(Cleared to save space. To see it again, call {READ_OUTPUT} with output {index}.)"
            );
            (note, Vec::new())
        } else if result.content.get().len() > self.output_limit + NOTE {
            let text = result.content.to_text();
            if text.len() <= self.output_limit + NOTE {
                return None;
            }
            (self.part(&text, index, 0), result.images.clone())
        } else {
            return None;
        };
        Some(Message::Tool(ToolResult {
            content: content.as_str().into(),
            images,
            ..result.clone()
        }))
    }

    /// A part of the output at `index`: from `offset`, or from the first place after it that has `find`.
    pub(super) fn read(
        &self,
        result: &ToolResult,
        index: usize,
        offset: usize,
        find: Option<&str>,
    ) -> String {
        let text = result.content.to_text();
        let mut start = text.floor_char_boundary(offset);
        if let Some(wanted) = find {
            let Some(found) = text[start..].find(wanted) else {
                return format!("(Output {index} does not have that text after offset {start}.)");
            };
            start = text.floor_char_boundary(start + found.saturating_sub(BEFORE_MATCH));
        }
        self.part(&text, index, start)
    }

    fn part(&self, text: &str, index: usize, start: usize) -> String {
        let end = text.floor_char_boundary(start.saturating_add(self.output_limit));
        let part = &text[start..end];
        let size = text.len();
        if end == size {
            return format!("{part}\n(This is the end of output {index}.)");
        }
        format!(
            "{part}\n(This is bytes {start} to {end} of {size}. To read on, call {READ_OUTPUT} with output {index} \
             and offset {end}.)"
        )
    }
}

/// The room that a message takes in a request, in bytes of text.
pub(super) fn weight(message: &Message) -> usize {
    let beside_text = match message {
        Message::User { images, .. } | Message::Tool(ToolResult { images, .. }) => {
            images.len() * PICTURE
        }
        Message::Assistant(reply) => reply
            .calls
            .iter()
            .map(|call| FRAMING + call.name.len())
            .sum(),
    };
    FRAMING + message.size() + beside_text
}
