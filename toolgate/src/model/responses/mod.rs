//! The Responses protocol.

mod reply;
mod stream;

use std::borrow::Cow;

use serde::Serialize;
use serde_json::{Value, json};

use super::api::Api;
use super::content::{self, Part};
use super::error::ModelError;
use super::offer::{Offer, SchemaForm};
use super::plan::Plan;
use super::protocol::{AsText, Items, Protocol, Turn, parse};
use super::request::ModelRequest;
use super::schemas::ApiKind;
use super::settings::ToolChoice;
use crate::record::{Image, Reply, ToolResult};

pub struct Responses;

impl Api for Responses {
    const KIND: ApiKind = ApiKind::Responses;
    const PATH: &'static str = "/responses";
    const CONVERSATION: &'static str = "input";
}

impl Protocol for Responses {
    type Stream = stream::Events;

    fn tool(offer: Offer<'_>) -> Value {
        let mut tool = json!({"type": "function", "name": offer.tool.spec().name, "description": offer.description});
        tool["parameters"] = offer.schema;
        tool["strict"] = (offer.form == SchemaForm::Strict).into();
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
                [] => items.push(&Output {
                    call_id: &result.id,
                    output: AsText(&result.content),
                }),
                images => items.push(&Output {
                    call_id: &result.id,
                    output: content(&result.content.to_text(), images),
                }),
            }
        }
    }

    fn read(body: &[u8]) -> Result<Turn, ModelError> {
        reply::turn(parse(body)?)
    }
}

fn content(text: &str, images: &[Image]) -> Value {
    if images.is_empty() {
        return content::or_blank(text).into();
    }
    let parts = content::parts(text, images, &[])
        .into_iter()
        .map(|part| match part {
            Part::Text(text) => json!({"type": "input_text", "text": text}),
            Part::Image(image) => {
                json!({"type": "input_image", "image_url": image.to_url(), "detail": "auto"})
            }
        });
    parts.collect()
}
