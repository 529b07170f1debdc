//! The Chat Completions protocol.

mod pieces;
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
use super::provider::Provider;
use super::request::ModelRequest;
use super::schemas::ApiKind;
use super::settings::ToolChoice;
use super::workarounds::CapFields;
use crate::record::{Image, Reply, ToolCall, ToolResult};

/// What Gemini documents for a call that it did not make itself.
const NO_SIGNATURE: &str = "skip_thought_signature_validator";

pub struct Chat;

impl Api for Chat {
    const KIND: ApiKind = ApiKind::Chat;
    const PATH: &'static str = "/chat/completions";
    const CONVERSATION: &'static str = "messages";

    fn max_tools(provider: Provider) -> Option<usize> {
        provider.max_chat_tools()
    }

    fn offers_tools(request: &ModelRequest<'_>) -> bool {
        !request.answer_only
    }

    /// Several servers make no calls once a format is asked for, so it waits for a turn without tools.
    fn asks_for_format(request: &ModelRequest<'_>) -> bool {
        request.answer_only || request.tools.all().is_empty()
    }
}

impl Protocol for Chat {
    type Stream = stream::Chunks;

    fn tool(offer: Offer<'_>) -> Value {
        let mut function =
            json!({"name": offer.tool.spec().name, "description": offer.description});
        function["parameters"] = offer.schema;
        if offer.form == SchemaForm::Strict {
            function["strict"] = true.into();
        }
        json!({"type": "function", "function": function})
    }

    fn fields(plan: &Plan<'_, Self>, request: &ModelRequest<'_>) -> Value {
        let settings = plan.settings;
        let cap_fields = if settings.legacy_max_tokens {
            CapFields::MaxTokens
        } else {
            plan.workarounds.cap_fields
        };
        let no_reasoning =
            (plan.workarounds.no_reasoning && plan.offers_tools(request)).then_some("none");
        let format = plan
            .openai_format(request)
            .map(|format| json!({"type": "json_schema", "json_schema": format}));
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
            items.push(&json!({"role": "assistant", "content": content::or_blank(&reply.text)}));
            return;
        }
        let call = |call: &ToolCall| {
            let function = json!({"name": call.name, "arguments": call.arguments});
            let mut call = json!({"id": call.id, "type": "function", "function": function});
            if plan.workarounds.wants_signatures {
                call["extra_content"] = json!({"google": {"thought_signature": NO_SIGNATURE}});
            }
            call
        };
        let text = Some(&reply.text).filter(|text| !text.trim().is_empty());
        let mut turn = json!({"role": "assistant", "content": text});
        turn["tool_calls"] = reply.calls.iter().map(call).collect();
        if plan.workarounds.wants_reasoning {
            turn["reasoning_content"] = "".into();
        }
        items.push(&turn);
    }

    fn results(plan: &Plan<'_, Self>, results: &[Cow<'_, ToolResult>], items: &mut Items) {
        #[derive(Serialize)]
        struct ToolMessage<'a> {
            role: &'static str,
            tool_call_id: &'a str,
            content: AsText<'a>,
        }
        for result in results {
            items.push(&ToolMessage {
                role: "tool",
                tool_call_id: &result.id,
                content: AsText(&result.content),
            });
        }
        // A tool message holds only text.
        let images: Vec<_> = results.iter().flat_map(|result| &result.images).collect();
        if !images.is_empty() {
            items.push(&user(
                plan.provider,
                "The tools returned these images.",
                &images,
            ));
        }
    }

    fn read(body: &[u8]) -> Result<Turn, ModelError> {
        let mut body: reply::Body = parse(body)?;
        let choice = body
            .choice()?
            .ok_or_else(|| ModelError::malformed("it has no choices"))?;
        reply::turn(choice.message, choice.finish_reason.as_deref(), &body.usage)
    }
}

fn user(provider: Provider, text: &str, images: &[&Image]) -> Value {
    if images.is_empty() {
        return json!({"role": "user", "content": content::or_blank(text)});
    }
    let also: &[&str] = if provider == Provider::Gemini {
        &["image/heic", "image/heif"]
    } else {
        &[]
    };
    let parts = content::parts(text, images.iter().copied(), also)
        .into_iter()
        .map(|part| match part {
            Part::Text(text) => json!({"type": "text", "text": text}),
            Part::Image(image) => {
                json!({"type": "image_url", "image_url": {"url": image.to_url()}})
            }
        });
    json!({"role": "user", "content": parts.collect::<Value>()})
}
