//! Reads a Chat Completions reply as a turn.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::model::arguments;
use crate::model::calls::Calls;
use crate::model::error::ModelError;
use crate::model::protocol::{Turn, check_not_empty, count, no_error};
use crate::record::{Reply, ToolCall, Usage};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Body {
    choices: Option<Vec<Choice>>,
    pub(super) usage: Value,
    error: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Choice {
    index: Option<u64>,
    pub(super) message: Option<Map<String, Value>>,
    pub(super) delta: Option<Map<String, Value>>,
    pub(super) finish_reason: Option<String>,
    error: Value,
}

impl Body {
    /// The first choice, unless the body or the choice carries an error.
    pub(super) fn choice(&mut self) -> Result<Option<Choice>, ModelError> {
        no_error(&self.error)?;
        let choice = self
            .choices
            .take()
            .into_iter()
            .flatten()
            .find(|choice| choice.index.unwrap_or(0) == 0);
        if let Some(choice) = &choice {
            no_error(&choice.error)?;
        }
        Ok(choice)
    }
}

/// The text of a `content`, which some servers send as a list of parts.
pub(super) fn text_of(content: &Value) -> String {
    match content {
        Value::Array(parts) => parts
            .iter()
            .filter_map(|part| part["text"].as_str())
            .collect(),
        other => other.as_str().unwrap_or_default().to_owned(),
    }
}

/// Takes a call's function, with any arguments that stand beside it and not in it.
pub(super) fn take_function(call: &mut Map<String, Value>) -> Map<String, Value> {
    let mut function = if let Some(Value::Object(function)) = call.remove("function") {
        function
    } else {
        Map::new()
    };
    let beside = arguments::take_from(call);
    if !beside.is_empty() {
        let all = arguments::take_from(&mut function) + &beside;
        function.insert("arguments".into(), all.into());
    }
    function
}

/// Fails if the reason says that the turn did not end as the model meant it to.
fn check_reason(reason: &str) -> Result<(), ModelError> {
    let shown = format!("{reason:.100}");
    match reason.to_ascii_lowercase().as_str() {
        "length" | "max_tokens" | "model_length" | "abort" => Err(ModelError::Truncated(shown)),
        "error" => Err(ModelError::from_body(
            None,
            &"the turn ended in an error".into(),
        )),
        lower
            if lower.contains("malformed")
                || matches!(lower, "insufficient_system_resource" | "network_error") =>
        {
            Err(ModelError::Unusable(format!("it ended with {shown}")))
        }
        lower
            if lower.starts_with("content_filter")
                || matches!(
                    lower,
                    "safety" | "recitation" | "prohibited_content" | "blocklist" | "spii"
                ) =>
        {
            Err(ModelError::Refused(
                "a content filter stopped the turn".into(),
            ))
        }
        _ => Ok(()),
    }
}

fn usage(counts: &Value) -> Usage {
    let input_tokens = count(&counts["prompt_tokens"]);
    let details = &counts["prompt_tokens_details"];
    // Gemini counts reasoning only in the total.
    let beyond_input = count(&counts["total_tokens"]).saturating_sub(input_tokens);
    let completion = count(&counts["completion_tokens"]);
    let reasoning = count(&counts["completion_tokens_details"]["reasoning_tokens"]);
    Usage {
        input_tokens,
        output_tokens: completion.max(beyond_input),
        cached_tokens: count(&details["cached_tokens"])
            .max(count(&counts["prompt_cache_hit_tokens"])),
        cache_write_tokens: count(&details["cache_write_tokens"]),
        reasoning_tokens: reasoning.max(beyond_input.saturating_sub(completion)),
    }
}

pub(super) fn turn(
    message: Option<Map<String, Value>>,
    finish_reason: Option<&str>,
    counts: &Value,
) -> Result<Turn, ModelError> {
    check_reason(finish_reason.unwrap_or_default())?;
    if message.is_none() && finish_reason.is_some() {
        check_not_empty(&Reply::default(), finish_reason)?;
    }
    let mut message = message.ok_or_else(|| ModelError::malformed("its choice has no message"))?;
    if let Some(refusal) = message
        .get("refusal")
        .and_then(Value::as_str)
        .filter(|refusal| !refusal.is_empty())
    {
        return Err(ModelError::Refused(refusal.to_owned()));
    }
    let calls = read_calls(&mut message)?;
    let text = message.get("content").map(text_of).unwrap_or_default();
    // A request may not hold an empty list, such as of calls, nor a turn with neither calls nor content.
    message.retain(|field, value| {
        field == "content" || !(value.is_null() || value.as_array().is_some_and(Vec::is_empty))
    });
    if calls.is_empty() && text.is_empty() {
        message.insert("content".into(), "".into());
    }
    message.insert("role".into(), "assistant".into());
    let reply = Reply {
        text,
        calls,
        usage: usage(counts),
        ..Reply::default()
    };
    check_not_empty(&reply, finish_reason)?;
    Ok(Turn {
        reply,
        items: vec![message.into()],
    })
}

/// Reads a message's calls, and leaves them in it in the form that any server takes back.
fn read_calls(message: &mut Map<String, Value>) -> Result<Vec<ToolCall>, ModelError> {
    // This is how the API first spelt a call, and a few servers still do.
    if let Some(function) = message.remove("function_call") {
        let is_named = function["name"]
            .as_str()
            .is_some_and(|name| !name.is_empty());
        let has_no_others = message
            .get("tool_calls")
            .and_then(Value::as_array)
            .is_none_or(Vec::is_empty);
        if is_named && has_no_others {
            message.insert("tool_calls".into(), json!([{"function": function}]));
        }
    }
    let mut calls = Calls::default();
    for call in message
        .get_mut("tool_calls")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
    {
        let call = call
            .as_object_mut()
            .filter(|call| call.get("function").is_some_and(Value::is_object));
        let call = call.ok_or_else(|| ModelError::malformed("a tool call has no function"))?;
        let mut id = call.remove("id").unwrap_or_default();
        let mut function = take_function(call);
        calls.add_openai(&mut id, &mut function)?;
        call.insert("id".into(), id);
        call.insert("type".into(), "function".into());
        call.insert("function".into(), function.into());
    }
    calls.finish()
}
