//! Reads a Responses stream. Deltas are only shown; the turn is made of the finished items.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::turn;
use crate::model::ModelError;
use crate::model::protocol::{Assembler, Turn, no_error, parse};

#[derive(Default)]
pub struct Events {
    items: Vec<(Option<u64>, Value)>,
    response: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event<'a> {
    #[serde(rename = "type", borrow)]
    kind: Cow<'a, str>,
    #[serde(borrow)]
    delta: Option<&'a RawValue>,
    output_index: Option<u64>,
    item: Value,
    response: Value,
    error: Value,
}

impl Assembler for Events {
    fn feed(&mut self, data: &str, text: &mut dyn FnMut(&str)) -> Result<bool, ModelError> {
        if data.trim() == "[DONE]" {
            return Ok(true);
        }
        let event: Event<'_> = parse(data.as_bytes())?;
        no_error(&event.error)?;
        match (&*event.kind, event.delta) {
            ("response.output_text.delta", Some(delta)) => text(&parse::<String>(delta.get().as_bytes())?),
            ("response.output_item.done", _) => self.items.push((event.output_index, event.item)),
            ("response.completed" | "response.incomplete" | "response.failed", _) => {
                self.response = Some(event.response)
            }
            ("error", _) => return Err(ModelError::from_body(None, &parse(data.as_bytes())?)),
            _ => {}
        }
        Ok(self.response.is_some())
    }

    fn finish(mut self) -> Result<Turn, ModelError> {
        let mut response = self.response.filter(Value::is_object).ok_or(ModelError::Incomplete)?;
        if !self.items.is_empty() {
            self.items.sort_by_key(|(index, _)| *index);
            response["output"] = self.items.into_iter().map(|(_, item)| item).collect();
        }
        turn(response)
    }
}
