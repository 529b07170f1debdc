//! The Chat Completions protocol.

mod stream;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::protocol::{
    AsText, Calls, Items, Protocol, Turn, echo_arguments, for_openai, no_error, output_format, parse, usage,
};
use super::settings::Settings;
use super::{ModelError, ModelRequest, ToolChoice};
use crate::dispatch::Tool;
use crate::record::{Image, Message, Reply, ToolCall, ToolResult};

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
    const PROVIDER: &'static str = "openai";
    const PATH: &'static str = "/chat/completions";
    const CONVERSATION: &'static str = "messages";

    type Stream = stream::Chunks;

    fn tools(tools: &[Tool], strict: bool) -> Value {
        let function = |tool: &Tool| {
            let spec = tool.spec();
            let (parameters, strict) = for_openai(&spec.name, tool.definition().schema(), strict);
            let mut function = json!({"name": spec.name, "description": spec.description, "parameters": parameters});
            if strict {
                function["strict"] = true.into();
            }
            json!({"type": "function", "function": function})
        };
        tools.iter().map(function).collect()
    }

    fn fields(settings: &Settings, request: &ModelRequest<'_>, choice: &ToolChoice) -> Value {
        // Several servers make no calls once a format is asked for, so it waits for a turn without tools.
        let format = request.output.filter(|_| request.answer_only || request.tools.all().is_empty());
        let cap = if settings.legacy_max_tokens { "max_tokens" } else { "max_completion_tokens" };
        json!({
            "temperature": settings.temperature,
            cap: settings.max_tokens,
            "reasoning_effort": settings.reasoning_effort,
            "response_format": format.map(|schema| json!({"type": "json_schema", "json_schema": output_format(schema, settings)})),
            "stream_options": request.is_streaming().then(|| json!({"include_usage": true})),
            "tool_choice": match choice {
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

    fn preamble(instructions: &str, items: &mut Items) {
        if !instructions.is_empty() {
            items.push(&json!({"role": "system", "content": instructions}));
        }
    }

    fn message(message: &Message, items: &mut Items) {
        match message {
            Message::User { text, images } => items.push(&user(text, images.iter())),
            Message::Assistant(reply) => {
                let mut turn = json!({"role": "assistant", "content": reply.text});
                if !reply.calls.is_empty() {
                    let call = |call: &ToolCall| json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": echo_arguments(call)}});
                    turn["tool_calls"] = reply.calls.iter().map(call).collect();
                }
                items.push(&turn);
            }
            Message::Tool(result) => Self::results(&[result], items),
        }
    }

    fn results(results: &[&ToolResult], items: &mut Items) {
        #[derive(Serialize)]
        struct Result<'a> {
            role: &'static str,
            tool_call_id: &'a str,
            content: AsText<'a>,
        }
        results.iter().for_each(|result| {
            items.push(&Result { role: "tool", tool_call_id: &result.id, content: AsText(&result.content) })
        });
        // A tool message holds only text.
        if results.iter().any(|result| !result.images.is_empty()) {
            items.push(&user("The tools returned these images.", results.iter().flat_map(|result| &result.images)));
        }
    }

    fn read(body: &[u8]) -> Result<Turn, ModelError> {
        let mut body: Body = parse(body)?;
        let choice = body.choice()?.ok_or_else(|| ModelError::malformed("it has no choices"))?;
        turn(choice.message, choice.finish_reason.as_deref(), &body.usage)
    }
}

fn user<'a>(text: &str, images: impl Iterator<Item = &'a Image>) -> Value {
    let mut parts: Vec<_> =
        images.map(|image| json!({"type": "image_url", "image_url": {"url": image.to_url()}})).collect();
    if parts.is_empty() {
        return json!({"role": "user", "content": text});
    }
    parts.insert(0, json!({"type": "text", "text": text}));
    json!({"role": "user", "content": parts})
}

/// The text of a `content`, which some servers send as a list of parts.
fn text_of(content: &Value) -> String {
    match content {
        Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
        other => other.as_str().unwrap_or_default().to_owned(),
    }
}

fn turn(message: Option<Map<String, Value>>, finish_reason: Option<&str>, counts: &Value) -> Result<Turn, ModelError> {
    match finish_reason.map(str::to_ascii_lowercase).as_deref() {
        Some(reason @ ("length" | "max_tokens" | "model_length" | "abort")) => {
            return Err(ModelError::Truncated(reason.into()));
        }
        Some("content_filter") => return Err(ModelError::Refused("a content filter stopped the turn".into())),
        Some("error") => return Err(ModelError::from_body(None, &"the turn ended in an error".into())),
        _ => {}
    }
    let mut message = message.ok_or_else(|| ModelError::malformed("its choice has no message"))?;
    if let Some(refusal) = message.get("refusal").and_then(Value::as_str).filter(|refusal| !refusal.is_empty()) {
        return Err(ModelError::Refused(refusal.to_owned()));
    }
    let mut calls = Calls::default();
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        let not_a_call = || ModelError::malformed("a tool call has no function");
        let call = call.as_object_mut().ok_or_else(not_a_call)?;
        let mut id = call.remove("id").unwrap_or_default();
        calls.add_openai(&mut id, call.get_mut("function").and_then(Value::as_object_mut).ok_or_else(not_a_call)?)?;
        call.extend([("id".into(), id), ("type".into(), "function".into())]);
    }
    let text = message.get("content").map(text_of).unwrap_or_default();
    // A request may not hold an empty list, such as of calls, nor a turn with neither calls nor content.
    message
        .retain(|field, value| field == "content" || !(value.is_null() || value.as_array().is_some_and(Vec::is_empty)));
    if calls.calls.is_empty() && text.is_empty() {
        message.insert("content".into(), "".into());
    }
    message.insert("role".into(), "assistant".into());
    let reply = Reply {
        text,
        calls: calls.calls,
        usage: usage(counts, &["prompt_tokens"], "completion_tokens"),
        ..Reply::default()
    };
    Ok(Turn { reply, items: vec![message.into()] })
}
