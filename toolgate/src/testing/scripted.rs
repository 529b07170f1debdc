//! A model that does as its script says.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::model::{Model, ModelError, ModelRequest};
use crate::record::{Json, Message, Native, Reply, ToolCall};

/// A model that plays a script of turns.
///
/// It plays the turn after its last one in the conversation, so one script serves any number of runs, and goes
/// on at the right place after a resume. Clones share what they were asked.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct ScriptedModel {
    turns: Vec<Reply>,
    asked: Arc<Mutex<Asked>>,
}

#[derive(Debug, Default)]
struct Asked {
    requests: usize,
    last: Vec<Message>,
}

impl ScriptedModel {
    /// An empty script.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a turn that calls one tool, with arguments as JSON text or a `Value`.
    pub fn call(self, tool: &str, arguments: impl ToString) -> Self {
        self.calls([(tool, arguments)])
    }

    /// Adds a turn that calls several tools at once.
    pub fn calls<'a>(self, calls: impl IntoIterator<Item = (&'a str, impl ToString)>) -> Self {
        let turn = self.turns.len();
        let calls = calls.into_iter().enumerate().map(|(n, (tool, arguments))| {
            ToolCall::new(format!("scripted_{turn}_{n}"), tool, arguments)
        });
        self.reply(Reply::calls(calls))
    }

    /// Adds a turn that answers, with text or a `Value`.
    pub fn say(self, text: impl ToString) -> Self {
        self.reply(Reply::text(text.to_string()))
    }

    /// Adds any turn.
    pub fn reply(mut self, reply: Reply) -> Self {
        self.turns.push(reply);
        self
    }

    /// How many turns it has been asked for.
    pub fn requests(&self) -> usize {
        self.asked.lock().requests
    }

    /// The conversation in its latest request.
    pub fn last_messages(&self) -> Vec<Message> {
        self.asked.lock().last.clone()
    }

    /// The text of each tool result in its latest request.
    pub fn tool_results(&self) -> Vec<String> {
        let text = |message: &Message| {
            if let Message::Tool(result) = message {
                Some(result.content.to_text().into_owned())
            } else {
                None
            }
        };
        self.asked.lock().last.iter().filter_map(text).collect()
    }
}

impl Model for ScriptedModel {
    fn name(&self) -> &str {
        "scripted"
    }

    async fn respond(&self, request: ModelRequest<'_>) -> Result<Reply, ModelError> {
        if request.is_for_summary() {
            return Ok(Reply::text("A scripted summary."));
        }
        let messages = request.messages();
        let mut asked = self.asked.lock();
        asked.requests += 1;
        asked.last = messages.to_vec();
        // Its own turns are marked, which tells them from another agent's before a handoff.
        let origin: Arc<str> = format!("scripted {}", request.agent()).into();
        let last_own = messages.iter().rev().find_map(|message| match message {
            Message::Assistant(reply) => reply
                .native
                .as_ref()
                .filter(|native| native.origin == origin),
            _ => None,
        });
        let taken: usize = last_own
            .and_then(|native| native.turn.decode().ok())
            .unwrap_or(0);
        let turn = self.turns.get(taken).ok_or_else(|| {
            let told = match messages.last() {
                Some(Message::User { text, .. }) => format!(", after: {text:.500}"),
                Some(Message::Tool(result)) => {
                    format!(", after the result: {:.500}", result.content.to_text())
                }
                _ => String::new(),
            };
            ModelError::other(format!(
                "the run asks for turn {}, which the script lacks{told}",
                taken + 1
            ))
        })?;
        let mark = Native {
            origin,
            turn: Json::from(&serde_json::json!(taken + 1)),
        };
        Ok(Reply {
            native: Some(mark),
            ..turn.clone()
        })
    }
}
