//! Puts a Messages stream back together, block by block.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::reply::{Block, Stop, turn};
use crate::model::arguments::is_placeholder;
use crate::model::error::ModelError;
use crate::model::protocol::{Assembler, Turn, append, no_error, parse};

#[derive(Default)]
pub struct Events {
    /// Each with its index, which a gateway may use more than once.
    blocks: Vec<(u64, Block)>,
    stop: Stop,
    usage: Map<String, Value>,
    stopped: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event<'a> {
    #[serde(rename = "type", borrow)]
    kind: Cow<'a, str>,
    index: u64,
    delta: Delta,
    content_block: Map<String, Value>,
    message: Value,
    usage: Value,
    error: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Delta {
    text: Option<String>,
    partial_json: Option<String>,
    thinking: Option<String>,
    signature: Option<String>,
    stop_reason: Option<String>,
    stop_details: Value,
}

impl Assembler for Events {
    fn feed(&mut self, data: &str, text: &mut dyn FnMut(&str)) -> Result<bool, ModelError> {
        // Some gateways end every stream in OpenAI's way.
        if data.trim() == "[DONE]" {
            return Ok(true);
        }
        let Event {
            kind,
            index,
            delta,
            content_block,
            message,
            usage,
            error,
        } = match parse(data.as_bytes()) {
            Err(_) if is_of_unknown_type(data) => return Ok(false),
            event => event?,
        };
        no_error(&error)?;
        // Counts are running totals.
        for counts in [&message["usage"], &usage]
            .into_iter()
            .filter_map(Value::as_object)
        {
            self.usage.extend(
                counts
                    .clone()
                    .into_iter()
                    .filter(|(_, count)| !count.is_null()),
            );
        }
        match &*kind {
            "content_block_start" => {
                if let Some(start) = content_block.get("text").and_then(Value::as_str) {
                    text(start);
                }
                self.blocks.push((
                    index,
                    Block {
                        fields: content_block,
                        arguments: None,
                    },
                ));
            }
            "content_block_delta" => self.extend_block(index, delta, text)?,
            "message_delta" if delta.stop_reason.is_some() => {
                self.stop = Stop {
                    stop_reason: delta.stop_reason,
                    stop_details: delta.stop_details,
                };
            }
            "message_stop" => self.stopped = true,
            "error" => return Err(ModelError::from_body(None, &parse(data.as_bytes())?)),
            _ => {}
        }
        Ok(self.stopped)
    }

    fn finish(self) -> Result<Turn, ModelError> {
        if !self.stopped || self.stop.stop_reason.is_none() {
            return Err(ModelError::Incomplete);
        }
        let blocks = self
            .blocks
            .into_iter()
            .map(|(_, block)| with_opening_input(block));
        turn(blocks.collect(), &self.stop, &self.usage.into())
    }
}

impl Events {
    fn extend_block(
        &mut self,
        index: u64,
        delta: Delta,
        text: &mut dyn FnMut(&str),
    ) -> Result<(), ModelError> {
        let latest = self.blocks.iter_mut().rfind(|(known, _)| *known == index);
        let (_, block) = latest.ok_or_else(|| ModelError::malformed("a delta has no block"))?;
        if let Some(piece) = &delta.text {
            text(piece);
        }
        for (field, piece) in [
            ("text", delta.text),
            ("thinking", delta.thinking),
            ("signature", delta.signature),
        ] {
            if let Some(piece) = piece {
                append(&mut block.fields, field, &piece);
            }
        }
        if let Some(piece) = delta.partial_json.filter(|piece| !piece.is_empty()) {
            let kind = block.fields.get("type").and_then(Value::as_str);
            // The call that they are meant for would run without them.
            if !kind.is_some_and(|kind| kind.ends_with("tool_use")) {
                return Err(ModelError::malformed(
                    "arguments came for a block that is no call",
                ));
            }
            block.arguments.get_or_insert_default().push_str(&piece);
        }
        Ok(())
    }
}

/// A call's opening `input` is normally a placeholder. If it is not, the deltas must agree with it.
fn with_opening_input(block: Block) -> Block {
    let opening = block.fields.get("input").map(Value::to_string);
    let arguments = match (opening, block.arguments) {
        (Some(opening), Some(streamed)) if !is_placeholder(&opening) => Some(opening + &streamed),
        (opening, streamed) => streamed.or(opening),
    };
    Block {
        fields: block.fields,
        arguments,
    }
}

/// An event of a type that is yet to come may use a known field in a new way.
fn is_of_unknown_type(data: &str) -> bool {
    let is_known = |kind: &str| {
        ["content_block_", "message_", "error"]
            .iter()
            .any(|known| kind.starts_with(known))
    };
    serde_json::from_str::<Value>(data)
        .is_ok_and(|event| event["type"].as_str().is_some_and(|kind| !is_known(kind)))
}
