//! Reads a Messages reply as a turn.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::model::calls::{Calls, in_plain_characters};
use crate::model::error::ModelError;
use crate::model::protocol::{Turn, check_not_empty, count, no_error, parse};
use crate::record::{Json, Reply, Usage};

/// A block of a turn.
pub(super) struct Block {
    pub(super) fields: Map<String, Value>,
    /// A call's arguments, as the text that the model wrote.
    pub(super) arguments: Option<String>,
}

/// Why a turn ended.
#[derive(Default)]
pub(super) struct Stop {
    pub(super) stop_reason: Option<String>,
    pub(super) stop_details: Value,
}

#[derive(Deserialize)]
struct Body {
    content: Option<Vec<Json>>,
    stop_reason: Option<String>,
    #[serde(default)]
    stop_details: Value,
    #[serde(default)]
    usage: Value,
    #[serde(default)]
    error: Value,
}

#[derive(Deserialize)]
struct Call {
    input: Option<Json>,
}

/// Reads a reply that came whole.
pub(super) fn read(body: &[u8]) -> Result<Turn, ModelError> {
    let body: Body = parse(body)?;
    no_error(&body.error)?;
    let content = body
        .content
        .ok_or_else(|| ModelError::malformed("it has no content"))?;
    let mut blocks = Vec::new();
    for block in content {
        let text = block.get().as_bytes();
        let fields = parse(text)?;
        // The arguments are read again as text, since parsing them would hide a key that is there twice.
        let call: Call = parse(text)?;
        blocks.push(Block {
            fields,
            arguments: call.input.map(|input| input.to_string()),
        });
    }
    let stop = Stop {
        stop_reason: body.stop_reason,
        stop_details: body.stop_details,
    };
    turn(blocks, &stop, &body.usage)
}

pub(super) fn input(arguments: &str) -> Value {
    serde_json::from_str(arguments).unwrap_or_else(|_| json!({}))
}

fn usage(counts: &Value) -> Usage {
    let cached_tokens = count(&counts["cache_read_input_tokens"]);
    let cache_write_tokens = count(&counts["cache_creation_input_tokens"]);
    Usage {
        input_tokens: count(&counts["input_tokens"])
            .saturating_add(cached_tokens)
            .saturating_add(cache_write_tokens),
        output_tokens: count(&counts["output_tokens"]),
        cached_tokens,
        cache_write_tokens,
        reasoning_tokens: count(&counts["output_tokens_details"]["thinking_tokens"]),
    }
}

/// Anthropic's explanation of a refusal and its category, or else what the model had said by then.
fn refusal(details: &Value, said: &str) -> ModelError {
    let why = details["explanation"]
        .as_str()
        .or(Some(said).filter(|said| !said.is_empty()));
    let why = why.unwrap_or("it gave no reason");
    ModelError::Refused(match details["category"].as_str() {
        Some(category) => format!("{why} ({category})"),
        None => why.to_owned(),
    })
}

pub(super) fn turn(blocks: Vec<Block>, stop: &Stop, counts: &Value) -> Result<Turn, ModelError> {
    let mut text = String::new();
    let mut calls = Calls::default();
    let mut content = Vec::new();
    for Block { fields, arguments } in blocks {
        let mut block = Value::Object(fields);
        match block["type"].as_str() {
            Some("text") => {
                let piece = block["text"].as_str().unwrap_or_default();
                text.push_str(piece);
                if piece.trim().is_empty() {
                    continue;
                }
            }
            Some("tool_use") => {
                let mut id = json!(block["id"].as_str().map(in_plain_characters));
                let echoed =
                    calls.add(&mut id, &mut block["name"], arguments.unwrap_or_default())?;
                block["input"] = input(&echoed);
                block["id"] = id;
            }
            _ => {}
        }
        content.push(block);
    }
    check_stop(stop, &text)?;
    let reason = stop.stop_reason.as_deref();
    let unfinished = reason == Some("pause_turn");
    let reply = Reply {
        text,
        calls: calls.finish()?,
        usage: usage(counts),
        unfinished,
        native: None,
    };
    check_not_empty(&reply, reason)?;
    // A message with no content would be refused when it is sent back.
    let items = if content.is_empty() {
        Vec::new()
    } else {
        vec![json!({"role": "assistant", "content": content})]
    };
    Ok(Turn { reply, items })
}

/// Fails if the turn did not end as the model meant it to.
fn check_stop(stop: &Stop, text: &str) -> Result<(), ModelError> {
    match stop.stop_reason.as_deref() {
        Some(reason @ ("max_tokens" | "model_context_window_exceeded")) => {
            Err(ModelError::Truncated(reason.into()))
        }
        reason if reason == Some("refusal") || stop.stop_details["type"] == "refusal" => {
            Err(refusal(&stop.stop_details, text))
        }
        Some("schema_enforcement_failed") => Err(ModelError::Unusable(
            "the provider could not enforce a schema".into(),
        )),
        _ => Ok(()),
    }
}
