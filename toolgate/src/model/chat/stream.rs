//! Puts a Chat Completions stream back together as the message that a plain request would have returned.

use std::borrow::Cow;

use serde_json::{Map, Value, json};

use super::{Body, text_of, turn};
use crate::model::ModelError;
use crate::model::protocol::{Assembler, MAX_CALLS, Turn, append, mend_arguments, parse};

#[derive(Default)]
pub struct Chunks {
    message: Map<String, Value>,
    /// Each call so far, with the index that its pieces carry.
    calls: Vec<(Option<u64>, Map<String, Value>)>,
    /// The name in the last piece, if that had neither an id nor arguments.
    last_name: Option<String>,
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
        self.finish_reason = choice.finish_reason.filter(|reason| !reason.is_empty()).or(self.finish_reason.take());
        for (field, piece) in choice.delta.into_iter().flatten() {
            match (field.as_str(), piece) {
                ("role", _) | (_, Value::Null) => {}
                ("content", piece) => {
                    let piece = if let Value::String(piece) = piece { piece } else { text_of(&piece) };
                    text(&piece);
                    append(&mut self.message, "content", &piece);
                }
                ("tool_calls", Value::Array(pieces)) => pieces.into_iter().try_for_each(|piece| self.call(piece))?,
                (_, Value::String(piece)) => append(&mut self.message, &field, &piece),
                (_, Value::Array(pieces)) if let Some(Value::Array(list)) = self.message.get_mut(&field) => {
                    pieces.into_iter().for_each(|piece| extend(list, piece));
                }
                (_, piece) => drop(self.message.insert(field, piece)),
            }
        }
        Ok(false)
    }

    fn finish(mut self) -> Result<Turn, ModelError> {
        let reason = self.finish_reason.ok_or(ModelError::Incomplete)?;
        self.message.insert("tool_calls".into(), self.calls.into_iter().map(|(_, call)| Value::Object(call)).collect());
        turn(Some(self.message), Some(&reason), &self.usage)
    }
}

impl Chunks {
    fn call(&mut self, piece: Value) -> Result<(), ModelError> {
        let Value::Object(mut piece) = piece else { return Err(ModelError::malformed("a tool call is not an object")) };
        let (index, function) =
            (piece.remove("index").and_then(|index| index.as_u64()), piece.remove("function").unwrap_or_default());
        piece.retain(|_, value| !value.is_null() && value != "");
        let (id, name) = (piece.get("id"), function["name"].as_str().filter(|name| !name.is_empty()));

        let more = match &function["arguments"] {
            Value::Null => Cow::Borrowed(""),
            Value::String(more) => Cow::Borrowed(more.as_str()),
            whole => Cow::Owned(whole.to_string()),
        };

        // Indexes may be missing or all zero, so a new id opens a call too.
        let latest = self.calls.iter().rposition(|(known, call)| {
            (index.is_none() || *known == index)
                && (id.is_none() || call.get("id").is_none_or(|known| Some(known) == id))
        });
        // So does a name after whole arguments, once it is plain that the server is not just repeating itself.
        let announced = name.or(self.last_name.as_deref());
        let starts_again = |at: &usize| {
            let known = &self.calls[*at].1["function"];
            let so_far = known["arguments"].as_str().unwrap_or_default();
            let is_new = |name| match id {
                Some(_) => more != so_far && is_whole(&more),
                None => known["name"] != name || more.trim_start().starts_with('{'),
            };
            announced.is_some_and(is_new) && is_whole(so_far)
        };
        let at = latest.filter(|at| !starts_again(at)).unwrap_or_else(|| {
            self.calls.push((index, Map::from_iter([("function".into(), json!({"name": announced}))])));
            self.calls.len() - 1
        });
        if at == MAX_CALLS {
            return Err(ModelError::malformed(format_args!("it has more than the limit of {MAX_CALLS} calls")));
        }
        let call = &mut self.calls[at].1;
        if let Some(Value::Object(known)) = call.get_mut("function") {
            // A name comes whole, again with each piece, or in pieces.
            if let Some(name) = name.filter(|name| known.get("name").is_none_or(|known| known != name)) {
                append(known, "name", name);
            }
            append(known, "arguments", &more);
        }
        self.last_name = function["name"]
            .as_str()
            .filter(|name| !name.is_empty() && more.is_empty() && id.is_none())
            .map(str::to_owned);
        call.extend(piece);
        Ok(())
    }
}

fn is_whole(arguments: &str) -> bool {
    arguments.trim_end().ends_with('}') && mend_arguments(arguments).is_none()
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
            for (field, value) in piece.iter().filter(|(_, value)| !value.is_null() && **value != "") {
                match (field.as_str(), value) {
                    ("text" | "summary", Value::String(more)) => append(last, field, more),
                    _ => drop(last.insert(field.clone(), value.clone())),
                }
            }
        }
        _ => list.push(piece),
    }
}
