//! What a model is given for one turn.

use std::sync::atomic::{AtomicU64, Ordering};

use super::encoded::Encoded;
use super::schemas::{OfferedTools, OutputSchema};
use crate::http::Http;
use crate::record::Message;
use crate::tool::{Schema, ToolSpec};

/// Names the HTTP client that a model is given.
#[derive(Debug)]
pub enum ModelClient {}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Turn,
    Summary,
}

/// What is known of a model's work on a request apart from its reply. It is paid for even if no reply comes.
#[derive(Default)]
pub(crate) struct Effort {
    /// Attempts that the model answered, and that gave no turn.
    pub(crate) failed_attempts: AtomicU64,
    /// The tokens of a turn that was cut off.
    pub(crate) cut_off_tokens: AtomicU64,
    pub(crate) streamed_bytes: AtomicU64,
}

/// What a model is asked.
pub struct ModelRequest<'a> {
    pub(crate) agent: &'a str,
    pub(crate) purpose: Purpose,
    pub(crate) instructions: &'a str,
    pub(crate) messages: &'a [Message],
    /// How many of the session's messages were left out ahead of them.
    pub(crate) trimmed: usize,
    /// How many times the conversation has been compacted.
    pub(crate) compactions: u32,
    /// Where the messages start that the model has not been sent before.
    pub(crate) new_from: usize,
    pub(crate) first_turn: bool,
    pub(crate) tools: &'a OfferedTools,
    pub(crate) output: Option<&'a OutputSchema>,
    pub(crate) answer_only: bool,
    pub(crate) http: &'a Http<ModelClient>,
    pub(crate) deltas: Option<&'a (dyn Fn(&str) + Sync)>,
    pub(crate) encoded: &'a mut Encoded,
    pub(crate) effort: &'a Effort,
}

impl<'a> ModelRequest<'a> {
    /// The name of the agent whose turn it is.
    pub fn agent(&self) -> &'a str {
        self.agent
    }

    /// The agent's instructions.
    pub fn instructions(&self) -> &'a str {
        self.instructions
    }

    /// The runner wants a summary of old turns, which the one message holds, and no turn of the conversation.
    pub fn is_for_summary(&self) -> bool {
        self.purpose == Purpose::Summary
    }

    /// The conversation so far. It only grows at its end, until it is compacted.
    pub fn messages(&self) -> &'a [Message] {
        self.messages
    }

    /// The end of the conversation that is new since the model's last turn.
    pub fn new_messages(&self) -> &'a [Message] {
        &self.messages[self.new_from..]
    }

    /// The tools on offer.
    pub fn tools(&self) -> impl Iterator<Item = &'a ToolSpec> + use<'a> {
        self.tools.all().iter().map(|tool| tool.spec())
    }

    /// The schema that a final answer must fit. The instructions give it too.
    pub fn output(&self) -> Option<&'a Schema> {
        self.output.map(OutputSchema::declared)
    }

    /// The last answer had the wrong form, and this turn should only put that right.
    pub fn answer_only(&self) -> bool {
        self.answer_only
    }

    /// A client that passes the endpoint index and records what it sends.
    pub fn http(&self) -> &'a Http<ModelClient> {
        self.http
    }

    /// Whether someone is reading the run as a stream.
    pub fn is_streaming(&self) -> bool {
        self.deltas.is_some()
    }

    /// Hands a piece of the reply's text to that reader.
    pub fn emit(&self, text: &str) {
        if let Some(emit) = self.deltas
            && !text.is_empty()
        {
            self.effort
                .streamed_bytes
                .fetch_add(text.len() as u64, Ordering::Relaxed);
            emit(text);
        }
    }
}
