//! Reads a Responses stream. Text deltas are only shown; the turn is made of the finished items.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::reply::{is_call, is_commentary, turn};
use crate::model::arguments::says_nothing;
use crate::model::calls::{MAX_CALLS, too_many_calls};
use crate::model::error::ModelError;
use crate::model::protocol::{Assembler, Turn, no_error, parse};

#[derive(Default)]
pub struct Events {
    items: Vec<(Option<u64>, Value)>,
    /// Every call that the stream has begun, in order.
    calls: Vec<StreamedCall>,
    /// The message that is being written is no part of the answer.
    in_commentary: bool,
    response: Option<Value>,
}

#[derive(Default)]
struct StreamedCall {
    output_index: Option<u64>,
    /// The item's id and the call's. An event may give either.
    ids: [Value; 2],
    arguments: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event<'a> {
    #[serde(rename = "type", borrow)]
    kind: Cow<'a, str>,
    #[serde(borrow)]
    delta: Option<&'a RawValue>,
    arguments: Value,
    output_index: Option<u64>,
    item_id: Value,
    item: Value,
    response: Value,
    error: Value,
}

impl Events {
    fn open_call(&mut self, event: &Event<'_>) -> Result<(), ModelError> {
        if self.calls.len() == MAX_CALLS {
            return Err(too_many_calls());
        }
        let id = if event.item.is_null() {
            &event.item_id
        } else {
            &event.item["id"]
        };
        self.calls.push(StreamedCall {
            output_index: event.output_index,
            ids: [id.clone(), event.item["call_id"].clone()],
            arguments: event.item["arguments"]
                .as_str()
                .unwrap_or_default()
                .to_owned(),
        });
        Ok(())
    }

    /// The arguments so far of the call that an event is about.
    fn arguments_for(&mut self, event: &Event<'_>) -> Result<&mut String, ModelError> {
        let has_id =
            |call: &StreamedCall| !event.item_id.is_null() && call.ids.contains(&event.item_id);
        let has_index = |call: &StreamedCall| {
            event.output_index.is_some() && call.output_index == event.output_index
        };
        let found = self
            .calls
            .iter()
            .rposition(has_id)
            .or_else(|| self.calls.iter().rposition(has_index));
        if let Some(at) = found {
            return Ok(&mut self.calls[at].arguments);
        }
        // The event names no known call. It is about the one that is unfinished, or else about a new one.
        let finished = count_calls(self.items.iter().map(|(_, item)| item));
        if self.calls.is_empty() || self.calls.len() == finished {
            self.open_call(event)?;
        }
        let last = self.calls.len() - 1;
        Ok(&mut self.calls[last].arguments)
    }
}

impl Assembler for Events {
    fn feed(&mut self, data: &str, text: &mut dyn FnMut(&str)) -> Result<bool, ModelError> {
        if data.trim() == "[DONE]" {
            return Ok(true);
        }
        let event: Event<'_> = parse(data.as_bytes())?;
        no_error(&event.error)?;
        let piece = |delta: &RawValue| parse::<String>(delta.get().as_bytes());
        match (&*event.kind, event.delta) {
            ("response.output_item.added", _) if is_call(&event.item) => self.open_call(&event)?,
            ("response.output_item.added", _) => self.in_commentary = is_commentary(&event.item),
            ("response.output_text.delta", Some(delta)) if !self.in_commentary => {
                text(&piece(delta)?)
            }
            ("response.function_call_arguments.delta", Some(delta)) => {
                self.arguments_for(&event)?.push_str(&piece(delta)?)
            }
            ("response.function_call_arguments.done", _) => {
                if let Some(whole) = event
                    .arguments
                    .as_str()
                    .filter(|whole| !says_nothing(whole))
                {
                    *self.arguments_for(&event)? = whole.to_owned();
                }
            }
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
        let mut response = self
            .response
            .filter(Value::is_object)
            .ok_or(ModelError::Incomplete)?;
        // Some servers give the items only one by one, and some only in the last event.
        if self.items.len() >= response["output"].as_array().map_or(1, Vec::len) {
            self.items.sort_by_key(|(index, _)| *index);
            response["output"] = self.items.into_iter().map(|(_, item)| item).collect();
        }
        if response["status"] == "completed"
            && let Some(items) = response["output"].as_array_mut()
        {
            restore_arguments(items, self.calls)?;
        }
        turn(response)
    }
}

fn count_calls<'a>(items: impl Iterator<Item = &'a Value>) -> usize {
    items.filter(|item| is_call(item)).count()
}

/// Some servers finish a call without the arguments that they streamed for it.
fn restore_arguments(items: &mut [Value], streamed: Vec<StreamedCall>) -> Result<(), ModelError> {
    let finished = count_calls(items.iter());
    let lacks_arguments = |item: &Value| {
        item["arguments"].is_null() || item["arguments"].as_str().is_some_and(says_nothing)
    };
    let mut calls = items.iter_mut().filter(|item| is_call(item));
    if finished == streamed.len() {
        for (item, streamed) in calls.zip(streamed) {
            if lacks_arguments(item) && !says_nothing(&streamed.arguments) {
                item["arguments"] = streamed.arguments.into();
            }
        }
        return Ok(());
    }
    // A call was never finished, or there is no telling whose the streamed arguments are.
    let any_streamed = streamed.iter().any(|call| !says_nothing(&call.arguments));
    if finished < streamed.len() || any_streamed && calls.any(|item| lacks_arguments(item)) {
        return Err(ModelError::Incomplete);
    }
    Ok(())
}
