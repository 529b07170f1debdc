//! The Chat Completions protocol.

mod pieces;
mod stream;

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::calls::Calls;
use super::concessions::CapFields;
use super::content::{self, Part};
use super::offer::{Form, Offer};
use super::plan::Plan;
use super::protocol::{AsText, Items, Protocol, Turn, check_not_empty, count, no_error, parse};
use super::provider::Provider;
use super::{ModelError, ModelRequest, ToolChoice, arguments};
use crate::record::{Image, Reply, ToolCall, ToolResult, Usage};

/// What Gemini documents for a call that it did not make itself.
const NO_SIGNATURE: &str = "skip_thought_signature_validator";

pub struct Chat;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Body {
    choices: Option<Vec<Choice>>,
    usage: Value,
    error: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Choice {
    index: Option<u64>,
    message: Option<Map<String, Value>>,
    delta: Option<Map<String, Value>>,
    finish_reason: Option<String>,
    error: Value,
}

impl Body {
    /// The first choice, unless the body or the choice carries an error.
    fn choice(&mut self) -> Result<Option<Choice>, ModelError> {
        no_error(&self.error)?;
        let choice = self.choices.take().into_iter().flatten().find(|choice| choice.index.unwrap_or(0) == 0);
        choice.map(|choice| no_error(&choice.error).map(|()| choice)).transpose()
    }
}

impl Protocol for Chat {
    const SLOT: usize = 0;
    const PATH: &'static str = "/chat/completions";
    const CONVERSATION: &'static str = "messages";

    type Stream = stream::Chunks;

    fn tool(offer: Offer<'_>) -> Value {
        let mut function = json!({"name": offer.tool.spec().name, "description": offer.description});
        function["parameters"] = offer.schema;
        if offer.form == Form::Strict {
            function["strict"] = true.into();
        }
        json!({"type": "function", "function": function})
    }

    fn max_tools(provider: Provider) -> Option<usize> {
        provider.max_chat_tools()
    }

    fn fields(plan: &Plan<'_, Self>, request: &ModelRequest<'_>) -> Value {
        let settings = plan.settings;
        let cap_fields = if settings.legacy_max_tokens { CapFields::MaxTokens } else { plan.concessions.cap_fields };
        let no_reasoning = (plan.concessions.no_reasoning && plan.offers_tools(request)).then_some("none");
        let format = plan.openai_format(request).map(|format| json!({"type": "json_schema", "json_schema": format}));
        json!({
            "temperature": settings.temperature,
            "max_tokens": settings.max_tokens.filter(|_| cap_fields != CapFields::MaxCompletionTokens),
            "max_completion_tokens": settings.max_tokens.filter(|_| cap_fields != CapFields::MaxTokens),
            "reasoning_effort": settings.reasoning_effort.as_deref().or(no_reasoning),
            "response_format": format,
            "stream_options": request.is_streaming().then(|| json!({"include_usage": true})),
            "tool_choice": match plan.choice(request) {
                ToolChoice::Auto => Value::Null,
                ToolChoice::None => json!("none"),
                ToolChoice::Required => json!("required"),
                ToolChoice::Tool(name) => json!({"type": "function", "function": {"name": name}}),
            },
        })
    }

    fn offers_tools(request: &ModelRequest<'_>) -> bool {
        !request.answer_only
    }

    /// Several servers make no calls once a format is asked for, so it waits for a turn without tools.
    fn asks_for_format(request: &ModelRequest<'_>) -> bool {
        request.answer_only || request.tools.all().is_empty()
    }

    fn preamble(instructions: &str, items: &mut Items) {
        if !instructions.is_empty() {
            items.push(&json!({"role": "system", "content": instructions}));
        }
    }

    fn user(plan: &Plan<'_, Self>, text: &str, images: &[Image], items: &mut Items) {
        items.push(&user(plan.provider, text, &Vec::from_iter(images)));
    }

    fn foreign_turn(plan: &Plan<'_, Self>, reply: &Reply, items: &mut Items) {
        if reply.calls.is_empty() {
            return items.push(&json!({"role": "assistant", "content": content::or_blank(&reply.text)}));
        }
        let call = |call: &ToolCall| {
            let function = json!({"name": call.name, "arguments": call.arguments});
            let mut call = json!({"id": call.id, "type": "function", "function": function});
            if plan.concessions.wants_signatures {
                call["extra_content"] = json!({"google": {"thought_signature": NO_SIGNATURE}});
            }
            call
        };
        let text = Some(&reply.text).filter(|text| !text.trim().is_empty());
        let mut turn = json!({"role": "assistant", "content": text});
        turn["tool_calls"] = reply.calls.iter().map(call).collect();
        if plan.concessions.wants_reasoning {
            turn["reasoning_content"] = "".into();
        }
        items.push(&turn);
    }

    fn results(plan: &Plan<'_, Self>, results: &[Cow<'_, ToolResult>], items: &mut Items) {
        #[derive(Serialize)]
        struct Result<'a> {
            role: &'static str,
            tool_call_id: &'a str,
            content: AsText<'a>,
        }
        for result in results {
            items.push(&Result { role: "tool", tool_call_id: &result.id, content: AsText(&result.content) });
        }
        // A tool message holds only text.
        let images: Vec<_> = results.iter().flat_map(|result| &result.images).collect();
        if !images.is_empty() {
            items.push(&user(plan.provider, "The tools returned these images.", &images));
        }
    }

    fn read(body: &[u8]) -> Result<Turn, ModelError> {
        let mut body: Body = parse(body)?;
        let choice = body.choice()?.ok_or_else(|| ModelError::malformed("it has no choices"))?;
        turn(choice.message, choice.finish_reason.as_deref(), &body.usage)
    }
}

fn user(provider: Provider, text: &str, images: &[&Image]) -> Value {
    if images.is_empty() {
        return json!({"role": "user", "content": content::or_blank(text)});
    }
    let also: &[&str] = if provider == Provider::Gemini { &["image/heic", "image/heif"] } else { &[] };
    let parts = content::parts(text, images.iter().copied(), also).into_iter().map(|part| match part {
        Part::Text(text) => json!({"type": "text", "text": text}),
        Part::Image(image) => json!({"type": "image_url", "image_url": {"url": image.to_url()}}),
    });
    json!({"role": "user", "content": parts.collect::<Value>()})
}

/// The text of a `content`, which some servers send as a list of parts.
fn text_of(content: &Value) -> String {
    match content {
        Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
        other => other.as_str().unwrap_or_default().to_owned(),
    }
}

/// Takes a call's function, with any arguments that stand beside it and not in it.
fn take_function(call: &mut Map<String, Value>) -> Map<String, Value> {
    let mut function = if let Some(Value::Object(function)) = call.remove("function") { function } else { Map::new() };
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
        "error" => Err(ModelError::from_body(None, &"the turn ended in an error".into())),
        lower if lower.contains("malformed") || matches!(lower, "insufficient_system_resource" | "network_error") => {
            Err(ModelError::Unusable(format!("it ended with {shown}")))
        }
        lower
            if lower.starts_with("content_filter")
                || matches!(lower, "safety" | "recitation" | "prohibited_content" | "blocklist" | "spii") =>
        {
            Err(ModelError::Refused("a content filter stopped the turn".into()))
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
        cached_tokens: count(&details["cached_tokens"]).max(count(&counts["prompt_cache_hit_tokens"])),
        cache_write_tokens: count(&details["cache_write_tokens"]),
        reasoning_tokens: reasoning.max(beyond_input.saturating_sub(completion)),
    }
}

fn turn(message: Option<Map<String, Value>>, finish_reason: Option<&str>, counts: &Value) -> Result<Turn, ModelError> {
    check_reason(finish_reason.unwrap_or_default())?;
    if message.is_none() && finish_reason.is_some() {
        check_not_empty(&Reply::default(), finish_reason)?;
    }
    let mut message = message.ok_or_else(|| ModelError::malformed("its choice has no message"))?;
    if let Some(refusal) = message.get("refusal").and_then(Value::as_str).filter(|refusal| !refusal.is_empty()) {
        return Err(ModelError::Refused(refusal.to_owned()));
    }
    // This is how the API first spelt a call, and a few servers still do.
    if let Some(function) = message
        .remove("function_call")
        .filter(|function| function["name"].as_str().is_some_and(|name| !name.is_empty()))
        && message.get("tool_calls").and_then(Value::as_array).is_none_or(Vec::is_empty)
    {
        message.insert("tool_calls".into(), json!([{"function": function}]));
    }
    let mut calls = Calls::default();
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        let call = call.as_object_mut().filter(|call| call.get("function").is_some_and(Value::is_object));
        let call = call.ok_or_else(|| ModelError::malformed("a tool call has no function"))?;
        let mut id = call.remove("id").unwrap_or_default();
        let mut function = take_function(call);
        calls.add_openai(&mut id, &mut function)?;
        call.extend([("id".into(), id), ("type".into(), "function".into()), ("function".into(), function.into())]);
    }
    let calls = calls.finish()?;
    let text = message.get("content").map(text_of).unwrap_or_default();
    // A request may not hold an empty list, such as of calls, nor a turn with neither calls nor content.
    message
        .retain(|field, value| field == "content" || !(value.is_null() || value.as_array().is_some_and(Vec::is_empty)));
    if calls.is_empty() && text.is_empty() {
        message.insert("content".into(), "".into());
    }
    message.insert("role".into(), "assistant".into());
    let reply = Reply { text, calls, usage: usage(counts), ..Reply::default() };
    check_not_empty(&reply, finish_reason)?;
    Ok(Turn { reply, items: vec![message.into()] })
}
