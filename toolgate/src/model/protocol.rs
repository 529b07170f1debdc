//! What differs between wire protocols, and the pieces that they share.

use std::borrow::Cow;

use serde::Serialize;
use serde_json::{Map, Value};

use super::api::Api;
use super::error::ModelError;
use super::offer::Offer;
use super::plan::Plan;
use super::request::ModelRequest;
use crate::record::{Image, Json, Reply, ToolResult};

/// How an API's requests are written and its replies read.
pub trait Protocol: Api {
    type Stream: Assembler;

    fn tool(offer: Offer<'_>) -> Value;

    /// Every body field but the model, the tools and the conversation. Null ones are left out.
    fn fields(plan: &Plan<'_, Self>, request: &ModelRequest<'_>) -> Value;

    /// Whether the provider takes a turn back only after the very instructions, tools and messages that led to it.
    fn is_bound(_items: &[Value]) -> bool {
        false
    }

    /// A call's id in the characters that the provider takes.
    fn spell_id(id: &str) -> Cow<'_, str> {
        id.into()
    }

    /// Writes what goes ahead of the conversation.
    fn preamble(_instructions: &str, _items: &mut Items) {}

    fn user(plan: &Plan<'_, Self>, text: &str, images: &[Image], items: &mut Items);

    /// Writes a turn that came from elsewhere. Its calls have been made fit to send.
    fn foreign_turn(plan: &Plan<'_, Self>, reply: &Reply, items: &mut Items);

    /// Writes the results of one turn's calls.
    fn results(plan: &Plan<'_, Self>, results: &[Cow<'_, ToolResult>], items: &mut Items);

    fn read(body: &[u8]) -> Result<Turn, ModelError>;
}

/// Puts a turn together from a stream's events.
pub trait Assembler: Default + Send {
    /// Takes one event's data, and says whether it was the last.
    fn feed(&mut self, data: &str, text: &mut dyn FnMut(&str)) -> Result<bool, ModelError>;

    /// Fails unless the turn ended properly.
    fn finish(self) -> Result<Turn, ModelError>;
}

/// A turn, with the items that echo it.
pub struct Turn {
    pub(super) reply: Reply,
    pub(super) items: Vec<Value>,
}

/// A body that ends in the items of a JSON array, each after a comma.
pub struct Items(pub(super) Vec<u8>);

impl Items {
    pub(super) fn push(&mut self, item: &impl Serialize) {
        self.0.push(b',');
        serde_json::to_writer(&mut self.0, item)
            .expect("a message has only string keys, so it encodes");
    }

    /// Adds the items of an array that is JSON already.
    pub(super) fn extend(&mut self, array: &Json) {
        let items = array
            .get()
            .strip_prefix('[')
            .and_then(|array| array.strip_suffix(']'))
            .unwrap_or_default();
        if !items.is_empty() {
            self.0.push(b',');
            self.0.extend_from_slice(items.as_bytes());
        }
    }
}

/// A tool's output as a JSON string. One that is a string already is copied as it is, without decoding.
pub(super) struct AsText<'a>(pub(super) &'a Json);

impl Serialize for AsText<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0.is_string() {
            self.0.serialize(serializer)
        } else {
            serializer.serialize_str(self.0.get())
        }
    }
}

/// A count of tokens, which a server may leave out.
pub(super) fn count(tokens: &Value) -> u64 {
    tokens.as_u64().unwrap_or(0)
}

/// Fails if a turn has nothing in it, unless the model is known to have meant that.
pub(super) fn check_not_empty(reply: &Reply, reason: Option<&str>) -> Result<(), ModelError> {
    let reason = reason.unwrap_or("not given");
    let is_meant = ["stop", "end_turn", "stop_sequence", "eos"]
        .iter()
        .any(|known| known.eq_ignore_ascii_case(reason));
    if reply.calls.is_empty() && reply.text.trim().is_empty() && !reply.unfinished && !is_meant {
        return Err(ModelError::Unusable(format!(
            "it is empty, and its reason is {reason:.100}"
        )));
    }
    Ok(())
}

/// Fails if an object carries an error, as one can inside a 200.
pub(super) fn no_error(error: &Value) -> Result<(), ModelError> {
    if error.is_null() {
        Ok(())
    } else {
        Err(ModelError::from_body(None, error))
    }
}

/// Adds a piece to a text field.
pub(super) fn append(object: &mut Map<String, Value>, field: &str, piece: &str) {
    match object.get_mut(field) {
        Some(Value::String(text)) => text.push_str(piece),
        _ => {
            object.insert(field.to_owned(), piece.into());
        }
    }
}

pub(super) fn parse<'a, T: serde::Deserialize<'a>>(json: &'a [u8]) -> Result<T, ModelError> {
    serde_json::from_slice(json).map_err(|problem| match serde_json::from_slice::<Value>(json) {
        // Gemini wraps an error in an array.
        Ok(body) if !body[0]["error"].is_null() => ModelError::from_body(None, &body),
        _ => ModelError::malformed(problem),
    })
}
