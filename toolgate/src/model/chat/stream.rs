//! Puts a Chat Completions stream back together as the message that a plain request would have returned.

use serde_json::{Map, Value, json};

use super::pieces::StreamedCalls;
use super::reply::{Body, text_of, turn};
use crate::model::error::ModelError;
use crate::model::protocol::{Assembler, Turn, append, parse};

#[derive(Default)]
pub struct Chunks {
    message: Map<String, Value>,
    calls: StreamedCalls,
    /// A call in the API's first spelling, which some servers send beside the current one.
    function_call: StreamedCalls,
    finish_reason: Option<String>,
    usage: Value,
}

impl Assembler for Chunks {
    fn feed(&mut self, data: &str, text: &mut dyn FnMut(&str)) -> Result<bool, ModelError> {
        if data.trim() == "[DONE]" {
            return Ok(true);
        }
        let mut chunk: Body = parse(data.as_bytes())?;
        let choice = chunk.choice()?.unwrap_or_default();
        if !chunk.usage.is_null() {
            self.usage = chunk.usage;
        }
        if let Some(reason) = choice.finish_reason
            && !reason.is_empty()
        {
            self.finish_reason = Some(reason);
        }
        for (field, piece) in choice.delta.into_iter().flatten() {
            match (field.as_str(), piece) {
                ("role", _) | (_, Value::Null) => {}
                ("content", piece) => {
                    let piece = if let Value::String(piece) = piece {
                        piece
                    } else {
                        text_of(&piece)
                    };
                    text(&piece);
                    append(&mut self.message, "content", &piece);
                }
                ("tool_calls", Value::Array(pieces)) => {
                    for piece in pieces {
                        self.calls.add(piece)?;
                    }
                }
                ("function_call", function) => {
                    self.function_call.add(json!({"function": function}))?
                }
                (_, Value::String(piece)) => append(&mut self.message, &field, &piece),
                (_, Value::Array(pieces))
                    if let Some(Value::Array(list)) = self.message.get_mut(&field) =>
                {
                    for piece in pieces {
                        extend(list, piece);
                    }
                }
                (_, piece) => {
                    self.message.insert(field, piece);
                }
            }
        }
        Ok(false)
    }

    fn finish(mut self) -> Result<Turn, ModelError> {
        let reason = self.finish_reason.ok_or(ModelError::Incomplete)?;
        self.message
            .insert("tool_calls".into(), self.calls.finish());
        if let Some(call) = self.function_call.finish().get_mut(0) {
            self.message
                .insert("function_call".into(), call["function"].take());
        }
        turn(Some(self.message), Some(&reason), &self.usage)
    }
}

/// Adds to a list such as `reasoning_details`, whose texts come in pieces that share a type and an index.
fn extend(list: &mut Vec<Value>, piece: Value) {
    let continues = |last: &&mut Value| {
        piece["index"].is_number()
            && ["index", "type"].iter().all(|key| last[key] == piece[key])
            && piece["data"].is_null()
    };
    match (list.last_mut().filter(continues), &piece) {
        (Some(Value::Object(last)), Value::Object(piece)) => {
            for (field, value) in piece
                .iter()
                .filter(|(_, value)| !value.is_null() && **value != "")
            {
                match (field.as_str(), value) {
                    ("text" | "summary", Value::String(more)) => append(last, field, more),
                    _ => {
                        last.insert(field.clone(), value.clone());
                    }
                }
            }
        }
        _ => list.push(piece),
    }
}
