//! Puts a Messages stream back together, block by block.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Block, turn};
use crate::model::ModelError;
use crate::model::protocol::{Assembler, Turn, append, no_error, parse};

#[derive(Default)]
pub struct Events {
    blocks: BTreeMap<u64, Block>,
    stop_reason: Option<String>,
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
}

impl Assembler for Events {
    fn feed(&mut self, data: &str, text: &mut dyn FnMut(&str)) -> Result<bool, ModelError> {
        // Some gateways end every stream in OpenAI's way.
        if data.trim() == "[DONE]" {
            return Ok(true);
        }
        let Event { kind, index, delta, content_block, message, usage, error } = match parse(data.as_bytes()) {
            Err(_) if is_of_unknown_type(data) => return Ok(false),
            event => event?,
        };
        no_error(&error)?;
        // Counts are running totals.
        for counts in [&message["usage"], &usage].into_iter().filter_map(Value::as_object) {
            self.usage.extend(counts.clone().into_iter().filter(|(_, count)| !count.is_null()));
        }
        match &*kind {
            "content_block_start" => {
                content_block.get("text").and_then(Value::as_str).inspect(|start| text(start));
                self.blocks.insert(index, (content_block, None));
            }
            "content_block_delta" => {
                let (block, arguments) =
                    self.blocks.get_mut(&index).ok_or_else(|| ModelError::malformed("a delta has no block"))?;
                delta.text.as_ref().inspect(|piece| text(piece));
                for (field, piece) in
                    [("text", delta.text), ("thinking", delta.thinking), ("signature", delta.signature)]
                {
                    piece.inspect(|piece| append(block, field, piece));
                }
                delta
                    .partial_json
                    .filter(|piece| !piece.is_empty())
                    .inspect(|piece| arguments.get_or_insert_default().push_str(piece));
            }
            "message_delta" => self.stop_reason = delta.stop_reason.or(self.stop_reason.take()),
            "message_stop" => self.stopped = true,
            "error" => return Err(ModelError::from_body(None, &parse(data.as_bytes())?)),
            _ => {}
        }
        Ok(self.stopped)
    }

    fn finish(self) -> Result<Turn, ModelError> {
        let reason = self.stop_reason.filter(|_| self.stopped).ok_or(ModelError::Incomplete)?;
        // A call's opening `input` is a placeholder, unless no deltas follow.
        let blocks = self.blocks.into_values().map(|(block, arguments)| {
            let arguments = arguments.or_else(|| block.get("input").map(Value::to_string));
            (block, arguments)
        });
        turn(blocks.collect(), Some(&reason), &self.usage.into())
    }
}

/// An event of a type that is yet to come may use a known field in a new way.
fn is_of_unknown_type(data: &str) -> bool {
    let is_known = |kind: &str| ["content_block_", "message_", "error"].iter().any(|known| kind.starts_with(known));
    serde_json::from_str::<Value>(data).is_ok_and(|event| event["type"].as_str().is_some_and(|kind| !is_known(kind)))
}
