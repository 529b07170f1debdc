//! The Responses protocol.

mod stream;

use std::borrow::Cow;

use serde::Serialize;
use serde_json::{Value, json};

use super::calls::Calls;
use super::content::{self, Part};
use super::offer::{Form, Offer};
use super::plan::Plan;
use super::protocol::{AsText, Items, Protocol, Turn, count, no_error, parse};
use super::{ModelError, ModelRequest, ToolChoice};
use crate::record::{Image, Reply, ToolResult, Usage};

pub struct Responses;

impl Protocol for Responses {
    const SLOT: usize = 1;
    const PATH: &'static str = "/responses";
    const CONVERSATION: &'static str = "input";

    type Stream = stream::Events;

    fn tool(offer: Offer<'_>) -> Value {
        let mut tool = json!({"type": "function", "name": offer.tool.spec().name, "description": offer.description});
        tool["parameters"] = offer.schema;
        tool["strict"] = (offer.form == Form::Strict).into();
        tool
    }

    fn fields(plan: &Plan<'_, Self>, request: &ModelRequest<'_>) -> Value {
        let settings = plan.settings;
        let format = plan.openai_format(request).map(|mut format| {
            format["type"] = "json_schema".into();
            json!({"format": format})
        });
        json!({
            "store": false,
            "include": ["reasoning.encrypted_content"],
            "instructions": Some(plan.instructions(request)).filter(|instructions| !instructions.is_empty()),
            "temperature": settings.temperature,
            "max_output_tokens": settings.max_tokens,
            "reasoning": settings.reasoning_effort.as_ref().map(|effort| json!({"effort": effort})),
            "text": format,
            "tool_choice": match plan.choice(request) {
                ToolChoice::Auto => Value::Null,
                ToolChoice::None => json!("none"),
                ToolChoice::Required => json!("required"),
                ToolChoice::Tool(name) => json!({"type": "function", "name": name}),
            },
        })
    }

    fn user(_: &Plan<'_, Self>, text: &str, images: &[Image], items: &mut Items) {
        items.push(&json!({"type": "message", "role": "user", "content": content(text, images)}));
    }

    fn foreign_turn(_: &Plan<'_, Self>, reply: &Reply, items: &mut Items) {
        if !reply.text.is_empty() {
            items.push(&json!({"type": "message", "role": "assistant", "content": reply.text}));
        }
        for call in &reply.calls {
            items.push(
                &json!({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}),
            );
        }
    }

    fn results(_: &Plan<'_, Self>, results: &[Cow<'_, ToolResult>], items: &mut Items) {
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
        return content::or_blank(text).into();
    }
    let parts = content::parts(text, images, &[]).into_iter().map(|part| match part {
        Part::Text(text) => json!({"type": "input_text", "text": text}),
        Part::Image(image) => json!({"type": "input_image", "image_url": image.to_url(), "detail": "auto"}),
    });
    parts.collect()
}

fn is_call(item: &Value) -> bool {
    item["type"] == "function_call"
}

/// Whether a message is what the model says on the way, and not its answer.
fn is_commentary(item: &Value) -> bool {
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
    while items.pop_if(|last| last["type"] == "reasoning").is_some() {}
    // Without its content it is only an id, of something that the server was told not to store.
    let is_only_an_id = |item: &Value| {
        item["type"] == "reasoning" && item["encrypted_content"].is_null() && item["content"].get(0).is_none()
    };
    if items.iter().any(is_only_an_id) {
        items.retain(|item| item["type"] != "reasoning");
        // By its id, the server would know that an item had reasoning before it.
        for item in items.iter_mut().filter_map(Value::as_object_mut) {
            item.remove("id");
        }
    }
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
    let mut answer = String::new();
    let mut commentary = String::new();
    let mut calls = Calls::default();
    for item in &mut items {
        if item["status"] == "incomplete" {
            return Err(ModelError::Truncated("an item is incomplete".into()));
        }
        for part in item["content"].as_array().filter(|_| item["type"] == "message").into_iter().flatten() {
            if let Some(refusal) = part["refusal"].as_str() {
                return Err(ModelError::Refused(refusal.to_owned()));
            }
            let text = if is_commentary(item) { &mut commentary } else { &mut answer };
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
    let mut reply =
        Reply { text: answer, calls: calls.finish()?, usage: usage(&response["usage"]), ..Reply::default() };
    if reply.text.is_empty() && !reply.calls.is_empty() {
        reply.text = commentary;
    } else if reply.text.is_empty() {
        // The model has said what it is about to do, and has yet to do it.
        reply.unfinished = !commentary.is_empty();
    }
    Ok(Turn { reply, items })
}
