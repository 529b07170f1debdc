//! What differs between wire protocols, and the pieces that they share.

use std::collections::HashSet;

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::settings::Settings;
use super::{ModelError, ModelRequest, ToolChoice};
use crate::dispatch::Tool;
use crate::record::{Json, Message, Reply, ToolCall, ToolResult, Usage};
use crate::tool::{Dialect, Schema};

/// How many calls one turn may ask for.
pub(super) const MAX_CALLS: usize = 1024;

pub trait Protocol: Send + Sync + 'static {
    /// Which of a toolbox's rendered lists is this protocol's.
    const SLOT: usize;
    const PROVIDER: &'static str;
    /// What follows the base URL.
    const PATH: &'static str;
    /// The body field that holds the conversation.
    const CONVERSATION: &'static str;

    const DEFAULT_BASE_URL: &'static str = "https://api.openai.com/v1";
    const BASE_URL_VARIABLE: &'static str = "OPENAI_BASE_URL";
    const KEY_VARIABLE: &'static str = "OPENAI_API_KEY";
    /// The header that carries the key, and what goes before the key in it.
    const KEY_HEADER: (&'static str, &'static str) = ("authorization", "Bearer ");
    const HEADERS: &'static [(&'static str, &'static str)] = &[];

    type Stream: Assembler;

    fn tools(tools: &[Tool], strict: bool) -> Value;

    /// Every body field but the model, the tools and the conversation. Null ones are left out.
    fn fields(settings: &Settings, request: &ModelRequest<'_>, choice: &ToolChoice) -> Value;

    /// Whether this request offers the tools at all.
    fn offers_tools(_request: &ModelRequest<'_>) -> bool {
        true
    }

    /// Whether the provider takes a turn back only after the very instructions, tools and messages that led to it.
    fn is_bound(_items: &[Value]) -> bool {
        false
    }

    /// Writes what goes ahead of the conversation.
    fn preamble(_instructions: &str, _items: &mut Items) {}

    /// Writes a message from the user, or a turn that came from elsewhere.
    fn message(message: &Message, items: &mut Items);

    /// Writes the results of one turn's calls.
    fn results(results: &[&ToolResult], items: &mut Items);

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
        serde_json::to_writer(&mut self.0, item).expect("a message has only string keys, so it encodes");
    }

    /// Adds the items of an array that is JSON already.
    pub(super) fn extend(&mut self, array: &Json) {
        let items = array.get().strip_prefix('[').and_then(|array| array.strip_suffix(']')).unwrap_or_default();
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
        if self.0.is_string() { self.0.serialize(serializer) } else { serializer.serialize_str(self.0.get()) }
    }
}

/// A schema in OpenAI's strict subset if it fits there, and whether it does.
pub(super) fn for_openai<'a>(name: &str, schema: &'a Schema, strict: bool) -> (&'a Json, bool) {
    match strict.then(|| schema.strict(Dialect::OpenAi)) {
        Some(Ok(strict)) => (&strict.schema, true),
        unfit => {
            unfit
                .and_then(Result::err)
                .inspect(|why| tracing::info!("`{name}` is sent without strict mode, because {why}"));
            (schema.loose(), false)
        }
    }
}

pub(super) fn output_format(schema: &Schema, settings: &Settings) -> Value {
    let (schema, strict) = for_openai("output", schema, settings.strict);
    json!({"name": "output", "schema": schema, "strict": strict})
}

/// Gathers a turn's calls, and mends what a server would refuse to be sent back.
#[derive(Default)]
pub(super) struct Calls {
    pub(super) calls: Vec<ToolCall>,
    ids: HashSet<String>,
}

impl Calls {
    /// `id` is replaced if it is missing or taken. Returns arguments that are safe to echo, if these are not.
    pub(super) fn add(&mut self, id: &mut Value, name: &Value, arguments: String) -> Result<Option<Value>, ModelError> {
        if self.calls.len() == MAX_CALLS {
            return Err(ModelError::malformed(format_args!("it has more than the limit of {MAX_CALLS} calls")));
        }
        if !id.as_str().is_some_and(|id| !id.is_empty() && self.ids.insert(id.to_owned())) {
            *id = format!("call_{}", uuid::Uuid::new_v4().simple()).into();
        }
        let mended = mend_arguments(&arguments);
        self.calls.push(ToolCall {
            id: id.as_str().unwrap_or_default().into(),
            name: name.as_str().unwrap_or_default().into(),
            arguments,
        });
        Ok(mended)
    }

    /// The same for the `arguments` field of OpenAI's APIs, which some servers fill with an object.
    pub(super) fn add_openai(&mut self, id: &mut Value, function: &mut Map<String, Value>) -> Result<(), ModelError> {
        let arguments = match function.remove("arguments") {
            Some(Value::String(text)) => text,
            None | Some(Value::Null) => String::new(),
            Some(other) => other.to_string(),
        };
        let mended = self.add(id, function.get("name").unwrap_or(&Value::Null), arguments.clone())?;
        function.insert("arguments".into(), mended.map_or(arguments, |mended| mended.to_string()).into());
        Ok(())
    }
}

/// An object to send in place of arguments that are not one.
pub(super) fn mend_arguments(arguments: &str) -> Option<Value> {
    match arguments.trim() {
        "" => Some(json!({})),
        text if text.starts_with('{') && serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok() => None,
        text => Some(json!({"invalid_arguments": text})),
    }
}

/// A call's arguments as text that any server takes back.
pub(super) fn echo_arguments(call: &ToolCall) -> String {
    mend_arguments(&call.arguments).map_or_else(|| call.arguments.clone(), |mended| mended.to_string())
}

pub(super) fn usage(counts: &Value, input: &[&str], output: &str) -> Usage {
    let count = |key: &str| counts[key].as_u64().unwrap_or(0);
    Usage {
        input_tokens: input.iter().map(|key| count(key)).fold(0, u64::saturating_add),
        output_tokens: count(output),
    }
}

/// Fails if an object carries an error, as one can inside a 200.
pub(super) fn no_error(error: &Value) -> Result<(), ModelError> {
    if error.is_null() { Ok(()) } else { Err(ModelError::from_body(None, error)) }
}

/// Adds a piece to a text field.
pub(super) fn append(object: &mut Map<String, Value>, field: &str, piece: &str) {
    match object.get_mut(field) {
        Some(Value::String(text)) => text.push_str(piece),
        _ => drop(object.insert(field.to_owned(), piece.into())),
    }
}

pub(super) fn parse<'a, T: serde::Deserialize<'a>>(json: &'a [u8]) -> Result<T, ModelError> {
    serde_json::from_slice(json).map_err(|problem| match serde_json::from_slice::<Value>(json) {
        // Gemini wraps an error in an array.
        Ok(body) if !body[0]["error"].is_null() => ModelError::from_body(None, &body),
        _ => ModelError::malformed(problem),
    })
}
