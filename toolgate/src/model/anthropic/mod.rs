//! Anthropic's Messages protocol.

mod stream;

use std::borrow::Cow;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::calls::{Calls, in_plain_characters};
use super::content::{self, Part};
use super::offer::{Form, Offer};
use super::plan::Plan;
use super::protocol::{AsText, Items, Protocol, Turn, check_not_empty, count, no_error, parse};
use super::provider::Provider;
use super::wire::Dialect;
use super::{ModelError, ModelRequest, ToolChoice};
use crate::record::{Image, Json, Reply, ToolResult, Usage};

pub struct Messages;

/// A block of a turn, with a call's arguments as the text that the model wrote.
type Block = (Map<String, Value>, Option<String>);

/// Why a turn ended.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Stop {
    stop_reason: Option<String>,
    stop_details: Value,
}

impl Protocol for Messages {
    const SLOT: usize = 2;
    const PATH: &'static str = "/v1/messages";
    const CONVERSATION: &'static str = "messages";
    const VENDOR: Provider = Provider::Anthropic;
    const DIALECT: Dialect = Dialect::Anthropic;
    /// Thinking counts towards it.
    const DEFAULT_CAP: Option<u32> = Some(32_000);
    /// Anthropic's own client allows a quarter of an hour for that many tokens.
    const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1200);
    /// The newer version refuses `temperature`.
    const HEADERS: &'static [(&'static str, &'static str)] = &[("anthropic-version", "2023-06-01")];

    type Stream = stream::Events;

    fn tool(offer: Offer<'_>) -> Value {
        let mut tool = json!({"name": offer.tool.spec().name, "description": offer.description});
        tool["input_schema"] = offer.schema;
        if offer.form == Form::Strict {
            tool["strict"] = true.into();
        }
        tool
    }

    fn fields(plan: &Plan<'_, Self>, request: &ModelRequest<'_>) -> Value {
        let settings = plan.settings;
        let format = plan.output(request).map(|(schema, _)| json!({"type": "json_schema", "schema": schema}));
        let format = format.map(|format| ("format".to_owned(), format));
        let output: Map<_, _> = format
            .into_iter()
            .chain(settings.reasoning_effort.iter().map(|effort| ("effort".into(), json!(effort))))
            .collect();
        json!({
            "max_tokens": plan.cap(),
            "system": Some(plan.instructions(request)).filter(|instructions| !instructions.is_empty()),
            "temperature": settings.temperature,
            "cache_control": settings.prompt_caching.then(|| json!({"type": "ephemeral"})),
            "output_config": Some(output).filter(|output| !output.is_empty()),
            "tool_choice": match plan.choice(request) {
                ToolChoice::Auto => Value::Null,
                ToolChoice::None => json!({"type": "none"}),
                ToolChoice::Required => json!({"type": "any"}),
                ToolChoice::Tool(name) => json!({"type": "tool", "name": name}),
            },
        })
    }

    fn is_bound(items: &[Value]) -> bool {
        let mut blocks = items.iter().filter_map(|item| item["content"].as_array()).flatten();
        blocks.any(|block| block["type"] == "thinking" || block["type"] == "redacted_thinking")
    }

    fn spell_id(id: &str) -> Cow<'_, str> {
        in_plain_characters(id)
    }

    fn user(_: &Plan<'_, Self>, text: &str, images: &[Image], items: &mut Items) {
        items.push(&json!({"role": "user", "content": blocks(text, images)}));
    }

    fn foreign_turn(_: &Plan<'_, Self>, reply: &Reply, items: &mut Items) {
        let mut content = if reply.text.trim().is_empty() { Vec::new() } else { blocks(&reply.text, &[]) };
        for call in &reply.calls {
            content
                .push(json!({"type": "tool_use", "id": call.id, "name": call.name, "input": input(&call.arguments)}));
        }
        if !content.is_empty() {
            items.push(&json!({"role": "assistant", "content": content}));
        }
    }

    fn results(_: &Plan<'_, Self>, results: &[Cow<'_, ToolResult>], items: &mut Items) {
        #[derive(Serialize)]
        #[serde(tag = "role", rename = "user")]
        struct Results<'a> {
            content: Vec<Result<'a>>,
        }
        #[derive(Serialize)]
        #[serde(tag = "type", rename = "tool_result")]
        struct Result<'a> {
            tool_use_id: &'a str,
            content: Content<'a>,
            #[serde(skip_serializing_if = "std::ops::Not::not")]
            is_error: bool,
        }
        #[derive(Serialize)]
        #[serde(untagged)]
        enum Content<'a> {
            Text(AsText<'a>),
            Blocks(Vec<Value>),
        }
        let content = results.iter().map(|result| Result {
            tool_use_id: &result.id,
            content: match &result.images[..] {
                [] if !is_blank(&result.content) => Content::Text(AsText(&result.content)),
                images => Content::Blocks(blocks(&result.content.to_text(), images)),
            },
            // An error may hold only text.
            is_error: result.failed && result.images.is_empty(),
        });
        items.push(&Results { content: content.collect() });
    }

    fn read(body: &[u8]) -> Result<Turn, ModelError> {
        #[derive(Deserialize)]
        struct Body {
            content: Option<Vec<Json>>,
            stop_reason: Option<String>,
            #[serde(default)]
            stop_details: Value,
            #[serde(default)]
            usage: Value,
            #[serde(default)]
            error: Value,
        }
        #[derive(Deserialize)]
        struct Call {
            input: Option<Json>,
        }
        let body: Body = parse(body)?;
        no_error(&body.error)?;
        let blocks = body.content.ok_or_else(|| ModelError::malformed("it has no content"))?.into_iter().map(|block| {
            let block = block.get().as_bytes();
            Ok((parse(block)?, parse::<Call>(block)?.input.map(|input| input.to_string())))
        });
        let stop = Stop { stop_reason: body.stop_reason, stop_details: body.stop_details };
        turn(blocks.collect::<Result<_, ModelError>>()?, &stop, &body.usage)
    }
}

fn blocks(text: &str, images: &[Image]) -> Vec<Value> {
    let block = |part| match part {
        Part::Text(text) => json!({"type": "text", "text": text}),
        Part::Image(Image::Url(url)) => json!({"type": "image", "source": {"type": "url", "url": url}}),
        Part::Image(Image::Data { media_type, base64 }) => {
            json!({"type": "image", "source": {"type": "base64", "media_type": media_type, "data": base64}})
        }
    };
    content::parts(text, images, &[]).into_iter().map(block).collect()
}

/// Whether an output is a string of only white space, which is refused. Any other is not decoded to find out.
fn is_blank(output: &Json) -> bool {
    let has_words = output.get().bytes().any(|byte| byte.is_ascii_graphic() && !br#""\nrt"#.contains(&byte));
    !has_words && output.to_text().trim().is_empty()
}

fn input(arguments: &str) -> Value {
    serde_json::from_str(arguments).unwrap_or_else(|_| json!({}))
}

fn usage(counts: &Value) -> Usage {
    let cached_tokens = count(&counts["cache_read_input_tokens"]);
    let cache_write_tokens = count(&counts["cache_creation_input_tokens"]);
    Usage {
        input_tokens: count(&counts["input_tokens"]).saturating_add(cached_tokens).saturating_add(cache_write_tokens),
        output_tokens: count(&counts["output_tokens"]),
        cached_tokens,
        cache_write_tokens,
        reasoning_tokens: count(&counts["output_tokens_details"]["thinking_tokens"]),
    }
}

/// Anthropic's explanation of a refusal and its category, or else what the model had said by then.
fn refusal(details: &Value, said: &str) -> ModelError {
    let why = details["explanation"].as_str().or(Some(said).filter(|said| !said.is_empty()));
    let why = why.unwrap_or("it gave no reason");
    ModelError::Refused(match details["category"].as_str() {
        Some(category) => format!("{why} ({category})"),
        None => why.to_owned(),
    })
}

fn turn(blocks: Vec<Block>, stop: &Stop, counts: &Value) -> Result<Turn, ModelError> {
    let mut text = String::new();
    let mut calls = Calls::default();
    let mut content = Vec::new();
    for (block, arguments) in blocks {
        let mut block = Value::Object(block);
        match block["type"].as_str() {
            Some("text") => {
                let piece = block["text"].as_str().unwrap_or_default();
                text.push_str(piece);
                if piece.trim().is_empty() {
                    continue;
                }
            }
            Some("tool_use") => {
                let mut id = json!(block["id"].as_str().map(in_plain_characters));
                let echoed = calls.add(&mut id, &mut block["name"], arguments.unwrap_or_default())?;
                block["input"] = input(&echoed);
                block["id"] = id;
            }
            _ => {}
        }
        content.push(block);
    }
    let reason = stop.stop_reason.as_deref();
    match reason {
        Some(reason @ ("max_tokens" | "model_context_window_exceeded")) => {
            return Err(ModelError::Truncated(reason.into()));
        }
        _ if reason == Some("refusal") || stop.stop_details["type"] == "refusal" => {
            return Err(refusal(&stop.stop_details, &text));
        }
        Some("schema_enforcement_failed") => {
            return Err(ModelError::Unusable("the provider could not enforce a schema".into()));
        }
        _ => {}
    }
    let unfinished = reason == Some("pause_turn");
    let reply = Reply { text, calls: calls.finish()?, usage: usage(counts), unfinished, native: None };
    check_not_empty(&reply, reason)?;
    Ok(Turn {
        reply,
        items: (!content.is_empty()).then(|| json!({"role": "assistant", "content": content})).into_iter().collect(),
    })
}
