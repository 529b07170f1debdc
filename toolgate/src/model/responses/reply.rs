//! Reads a Responses reply as a turn.

use serde_json::Value;

use crate::model::calls::Calls;
use crate::model::error::ModelError;
use crate::model::protocol::{Turn, count, no_error};
use crate::record::{Reply, Usage};

pub(super) fn is_call(item: &Value) -> bool {
    item["type"] == "function_call"
}

/// Whether a message is what the model says on the way, and not its answer.
pub(super) fn is_commentary(item: &Value) -> bool {
    item["phase"] == "commentary"
}

fn usage(counts: &Value) -> Usage {
    Usage {
        input_tokens: count(&counts["input_tokens"]),
        output_tokens: count(&counts["output_tokens"]),
        cached_tokens: count(&counts["input_tokens_details"]["cached_tokens"]),
        cache_write_tokens: count(&counts["input_tokens_details"]["cache_write_tokens"]),
        reasoning_tokens: count(&counts["output_tokens_details"]["reasoning_tokens"]),
    }
}

/// Leaves out the reasoning that would be refused when it is sent back.
fn drop_unusable_reasoning(items: &mut Vec<Value>) {
    // Reasoning must be followed by what it led to.
    while items.last().is_some_and(|last| last["type"] == "reasoning") {
        items.pop();
    }
    // Without its content it is only an id, of something that the server was told not to store.
    let is_only_an_id = |item: &Value| {
        item["type"] == "reasoning"
            && item["encrypted_content"].is_null()
            && item["content"].get(0).is_none()
    };
    if items.iter().any(is_only_an_id) {
        items.retain(|item| item["type"] != "reasoning");
        // By its id, the server would know that an item had reasoning before it.
        for item in items.iter_mut().filter_map(Value::as_object_mut) {
            item.remove("id");
        }
    }
}

/// Fails unless the model completed the turn.
fn check_status(response: &Value) -> Result<(), ModelError> {
    match (
        response["status"].as_str(),
        response["incomplete_details"]["reason"].as_str(),
    ) {
        (Some("completed"), _) => Ok(()),
        (_, Some("content_filter")) => Err(ModelError::Refused(
            "a content filter stopped the turn".into(),
        )),
        (Some("incomplete"), reason) => {
            Err(ModelError::Truncated(reason.unwrap_or("incomplete").into()))
        }
        (status, _) => Err(ModelError::malformed(format_args!(
            "its status is {}",
            status.unwrap_or("missing")
        ))),
    }
}

pub(super) fn turn(mut response: Value) -> Result<Turn, ModelError> {
    no_error(&response["error"])?;
    check_status(&response)?;
    let Value::Array(mut items) = response["output"].take() else {
        return Err(ModelError::malformed("it has no output"));
    };
    let mut answer = String::new();
    let mut commentary = String::new();
    let mut calls = Calls::default();
    for item in &mut items {
        if item["status"] == "incomplete" {
            return Err(ModelError::Truncated("an item is incomplete".into()));
        }
        for part in item["content"]
            .as_array()
            .filter(|_| item["type"] == "message")
            .into_iter()
            .flatten()
        {
            if let Some(refusal) = part["refusal"].as_str() {
                return Err(ModelError::Refused(refusal.to_owned()));
            }
            let text = if is_commentary(item) {
                &mut commentary
            } else {
                &mut answer
            };
            text.push_str(part["text"].as_str().unwrap_or_default());
        }
        if is_call(item)
            && let Value::Object(call) = item
        {
            let mut id = call.remove("call_id").unwrap_or_default();
            calls.add_openai(&mut id, call)?;
            call.insert("call_id".into(), id);
        }
    }
    drop_unusable_reasoning(&mut items);
    let mut reply = Reply {
        text: answer,
        calls: calls.finish()?,
        usage: usage(&response["usage"]),
        ..Reply::default()
    };
    if reply.text.is_empty() && !reply.calls.is_empty() {
        reply.text = commentary;
    } else if reply.text.is_empty() {
        // The model has said what it is about to do, and has yet to do it.
        reply.unfinished = !commentary.is_empty();
    }
    Ok(Turn { reply, items })
}
