//! The Responses protocol.

mod stream;

use serde::Serialize;
use serde_json::{Value, json};

use super::protocol::{
    AsText, Calls, Items, Protocol, Turn, echo_arguments, for_openai, no_error, output_format, parse, usage,
};
use super::settings::Settings;
use super::{ModelError, ModelRequest, ToolChoice};
use crate::dispatch::Tool;
use crate::record::{Image, Message, Reply, ToolResult};

pub struct Responses;

impl Protocol for Responses {
    const SLOT: usize = 1;
    const PROVIDER: &'static str = "openai";
    const PATH: &'static str = "/responses";
    const CONVERSATION: &'static str = "input";

    type Stream = stream::Events;

    fn tools(tools: &[Tool], strict: bool) -> Value {
        let function = |tool: &Tool| {
            let spec = tool.spec();
            let (parameters, strict) = for_openai(&spec.name, tool.definition().schema(), strict);
            json!({"type": "function", "name": spec.name, "description": spec.description, "parameters": parameters, "strict": strict})
        };
        tools.iter().map(function).collect()
    }

    fn fields(settings: &Settings, request: &ModelRequest<'_>, choice: &ToolChoice) -> Value {
        let format = request.output.map(|schema| {
            let mut format = output_format(schema, settings);
            format["type"] = "json_schema".into();
            json!({"format": format})
        });
        json!({
            "store": false,
            "include": ["reasoning.encrypted_content"],
            "instructions": Some(request.instructions).filter(|instructions| !instructions.is_empty()),
            "temperature": settings.temperature,
            "max_output_tokens": settings.max_tokens,
            "reasoning": settings.reasoning_effort.as_ref().map(|effort| json!({"effort": effort})),
            "text": format,
            "tool_choice": match choice {
                ToolChoice::Auto => Value::Null,
                ToolChoice::None => json!("none"),
                ToolChoice::Required => json!("required"),
                ToolChoice::Tool(name) => json!({"type": "function", "name": name}),
            },
        })
    }

    fn message(message: &Message, items: &mut Items) {
        match message {
            Message::User { text, images } => {
                items.push(&json!({"type": "message", "role": "user", "content": content(text, images)}))
            }
            Message::Assistant(reply) => {
                if !reply.text.is_empty() {
                    items.push(&json!({"type": "message", "role": "assistant", "content": reply.text}));
                }
                for call in &reply.calls {
                    items.push(&json!({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": echo_arguments(call)}));
                }
            }
            Message::Tool(result) => Self::results(&[result], items),
        }
    }

    fn results(results: &[&ToolResult], items: &mut Items) {
        #[derive(Serialize)]
        #[serde(tag = "type", rename = "function_call_output")]
        struct Output<'a, T> {
            call_id: &'a str,
            output: T,
        }
        for result in results {
            match &result.images[..] {
                [] => items.push(&Output { call_id: &result.id, output: AsText(&result.content) }),
                images => {
                    items.push(&Output { call_id: &result.id, output: content(&result.content.to_text(), images) })
                }
            }
        }
    }

    fn read(body: &[u8]) -> Result<Turn, ModelError> {
        turn(parse(body)?)
    }
}

fn content(text: &str, images: &[Image]) -> Value {
    if images.is_empty() {
        return text.into();
    }
    let images =
        images.iter().map(|image| json!({"type": "input_image", "image_url": image.to_url(), "detail": "auto"}));
    [json!({"type": "input_text", "text": text})].into_iter().chain(images).collect()
}

fn turn(mut response: Value) -> Result<Turn, ModelError> {
    no_error(&response["error"])?;
    match (response["status"].as_str(), response["incomplete_details"]["reason"].as_str()) {
        (Some("completed"), _) => {}
        (_, Some("content_filter")) => return Err(ModelError::Refused("a content filter stopped the turn".into())),
        (Some("incomplete"), reason) => return Err(ModelError::Truncated(reason.unwrap_or("incomplete").into())),
        (status, _) => {
            return Err(ModelError::malformed(format_args!("its status is {}", status.unwrap_or("missing"))));
        }
    }
    let Value::Array(mut items) = response["output"].take() else {
        return Err(ModelError::malformed("it has no output"));
    };
    let (mut text, mut calls) = (String::new(), Calls::default());
    for item in &mut items {
        if item["status"] == "incomplete" {
            return Err(ModelError::Truncated("an item is incomplete".into()));
        }
        for part in item["content"].as_array().filter(|_| item["type"] == "message").into_iter().flatten() {
            if let Some(refusal) = part["refusal"].as_str() {
                return Err(ModelError::Refused(refusal.to_owned()));
            }
            text.push_str(part["text"].as_str().unwrap_or_default());
        }
        if let (true, Value::Object(call)) = (item["type"] == "function_call", item) {
            let mut id = call.remove("call_id").unwrap_or_default();
            calls.add_openai(&mut id, call)?;
            call.insert("call_id".into(), id);
        }
    }
    // Reasoning that nothing follows is refused when it is sent back.
    while items.pop_if(|last| last["type"] == "reasoning").is_some() {}
    let usage = usage(&response["usage"], &["input_tokens"], "output_tokens");
    Ok(Turn { reply: Reply { text, calls: calls.calls, usage, ..Reply::default() }, items })
}
