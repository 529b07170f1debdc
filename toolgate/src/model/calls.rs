//! The ids and names of calls, in the form that a provider takes them back in.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use super::arguments;
use super::error::ModelError;
use crate::record::{Digest, Reply, ToolCall, ToolResult};

/// How many calls one turn may ask for.
pub(super) const MAX_CALLS: usize = 1024;
/// The longest id that Chat Completions takes, which is the shortest limit.
const MAX_ID: usize = 40;
const MAX_NAME: usize = 64;

pub(super) fn too_many_calls() -> ModelError {
    ModelError::malformed(format_args!(
        "it has more than the limit of {MAX_CALLS} calls"
    ))
}

/// Text in the characters that every provider takes in a name, and Anthropic in an id.
pub(super) fn in_plain_characters(text: &str) -> Cow<'_, str> {
    let is_other = |character: char| {
        !character.is_ascii_alphanumeric() && character != '-' && character != '_'
    };
    if text.contains(is_other) {
        text.replace(is_other, "_").into()
    } else {
        text.into()
    }
}

/// The model is told that there is no such tool, but the name itself would spoil every later request.
fn legal_name(name: &str) -> Cow<'_, str> {
    match in_plain_characters(name) {
        plain if plain.is_empty() => "unnamed".into(),
        plain if plain.len() > MAX_NAME => plain[..MAX_NAME].to_owned().into(),
        plain => plain,
    }
}

/// Gathers a turn's calls, and mends what a server would refuse to be sent back.
#[derive(Default)]
pub(super) struct Calls {
    calls: Vec<ToolCall>,
    ids: HashSet<String>,
}

impl Calls {
    /// `id` and `name` are mended in place. Returns the arguments to echo, which are an object.
    pub(super) fn add(
        &mut self,
        id: &mut Value,
        name: &mut Value,
        written: String,
    ) -> Result<String, ModelError> {
        if self.calls.len() == MAX_CALLS {
            return Err(too_many_calls());
        }
        match id.as_str() {
            Some(given) if !given.is_empty() && !self.ids.contains(given) => {
                self.ids.insert(given.to_owned());
            }
            _ => *id = format!("call_{}", uuid::Uuid::new_v4().simple()).into(),
        }
        let called = name.as_str().unwrap_or_default().to_owned();
        let legal = legal_name(&called);
        if legal != called {
            *name = legal.into();
        }
        let read = if arguments::is_object(&written) {
            Some(written.clone())
        } else {
            arguments::one_reading(&written)
        };
        let echoed = match &read {
            Some(object) => object.clone(),
            None => arguments::stand_in(&written).to_string(),
        };
        // Text with no one reading goes on as it was written, to be refused.
        let arguments = read.unwrap_or(written);
        self.calls.push(ToolCall {
            id: id.as_str().unwrap_or_default().into(),
            name: called,
            arguments,
        });
        Ok(echoed)
    }

    /// The same for a function in OpenAI's APIs.
    pub(super) fn add_openai(
        &mut self,
        id: &mut Value,
        function: &mut Map<String, Value>,
    ) -> Result<(), ModelError> {
        let written = arguments::take_from(function);
        let echoed = self.add(id, function.entry("name").or_insert(Value::Null), written)?;
        function.insert("arguments".into(), echoed.into());
        Ok(())
    }

    /// Fails if some arguments belong to no call while a call has none, since that one would run without them.
    pub(super) fn finish(self) -> Result<Vec<ToolCall>, ModelError> {
        let is_bare = |call: &ToolCall| arguments::says_nothing(&call.arguments);
        if self
            .calls
            .iter()
            .any(|call| call.name.is_empty() && !is_bare(call))
            && self.calls.iter().any(is_bare)
        {
            return Err(ModelError::Unusable(
                "it has arguments that belong to no call".into(),
            ));
        }
        Ok(self.calls)
    }
}

/// Mends the calls in one conversation that came from another model, and their results to match.
#[derive(Default)]
pub(super) struct ForeignCalls {
    taken: HashSet<String>,
    /// The new ids of the latest turn's calls.
    renamed: HashMap<String, String>,
}

impl ForeignCalls {
    /// The same conversation always gets the same ids, so that a provider's cache holds.
    pub(super) fn mend(&mut self, reply: &Reply, spell: fn(&str) -> Cow<'_, str>) -> Reply {
        self.renamed.clear();
        let mut calls = Vec::new();
        for call in &reply.calls {
            let mut id = spell(&call.id).into_owned();
            if id.is_empty() || id.len() > MAX_ID || self.taken.contains(&id) {
                let digest =
                    Digest::of(format!("{} {}", self.taken.len(), call.id).as_bytes()).to_string();
                id = format!("call_{digest:.24}");
            }
            self.taken.insert(id.clone());
            if id != call.id {
                self.renamed.insert(call.id.clone(), id.clone());
            }
            calls.push(ToolCall::new(
                id,
                legal_name(&call.name),
                arguments::echo(&call.arguments),
            ));
        }
        Reply {
            text: reply.text.clone(),
            calls,
            ..Reply::default()
        }
    }

    /// A turn of the model's own comes next, whose ids stand.
    pub(super) fn pass_own_turn(&mut self) {
        self.renamed.clear();
    }

    pub(super) fn result<'a>(&self, result: &'a ToolResult) -> Cow<'a, ToolResult> {
        match self.renamed.get(&result.id) {
            Some(id) => Cow::Owned(ToolResult {
                id: id.clone(),
                ..result.clone()
            }),
            None => Cow::Borrowed(result),
        }
    }
}
