//! Anthropic's Messages protocol.

mod reply;
mod stream;

use std::borrow::Cow;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Map, Value, json};

use self::reply::input;
use super::api::Api;
use super::calls::in_plain_characters;
use super::content::{self, Part};
use super::error::ModelError;
use super::offer::{Offer, SchemaForm};
use super::plan::Plan;
use super::protocol::{AsText, Items, Protocol, Turn};
use super::provider::Provider;
use super::request::ModelRequest;
use super::schemas::ApiKind;
use super::settings::ToolChoice;
use super::wire::Dialect;
use crate::record::{Image, Json, Reply, ToolResult};

pub struct Messages;

impl Api for Messages {
    const KIND: ApiKind = ApiKind::Messages;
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
}

impl Protocol for Messages {
    type Stream = stream::Events;

    fn tool(offer: Offer<'_>) -> Value {
        let mut tool = json!({"name": offer.tool.spec().name, "description": offer.description});
        tool["input_schema"] = offer.schema;
        if offer.form == SchemaForm::Strict {
            tool["strict"] = true.into();
        }
        tool
    }

    fn fields(plan: &Plan<'_, Self>, request: &ModelRequest<'_>) -> Value {
        let settings = plan.settings;
        let mut output = Map::new();
        if let Some((schema, _)) = plan.output(request) {
            output.insert(
                "format".into(),
                json!({"type": "json_schema", "schema": schema}),
            );
        }
        if let Some(effort) = &settings.reasoning_effort {
            output.insert("effort".into(), json!(effort));
        }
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
        let mut blocks = items
            .iter()
            .filter_map(|item| item["content"].as_array())
            .flatten();
        blocks.any(|block| block["type"] == "thinking" || block["type"] == "redacted_thinking")
    }

    fn spell_id(id: &str) -> Cow<'_, str> {
        in_plain_characters(id)
    }

    fn user(_: &Plan<'_, Self>, text: &str, images: &[Image], items: &mut Items) {
        items.push(&json!({"role": "user", "content": blocks(text, images)}));
    }

    fn foreign_turn(_: &Plan<'_, Self>, reply: &Reply, items: &mut Items) {
        let mut content = if reply.text.trim().is_empty() {
            Vec::new()
        } else {
            blocks(&reply.text, &[])
        };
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
            content: Vec<ResultBlock<'a>>,
        }
        #[derive(Serialize)]
        #[serde(tag = "type", rename = "tool_result")]
        struct ResultBlock<'a> {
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
        let content = results.iter().map(|result| ResultBlock {
            tool_use_id: &result.id,
            content: match &result.images[..] {
                [] if !is_blank(&result.content) => Content::Text(AsText(&result.content)),
                images => Content::Blocks(blocks(&result.content.to_text(), images)),
            },
            // An error may hold only text.
            is_error: result.failed && result.images.is_empty(),
        });
        items.push(&Results {
            content: content.collect(),
        });
    }

    fn read(body: &[u8]) -> Result<Turn, ModelError> {
        reply::read(body)
    }
}

fn blocks(text: &str, images: &[Image]) -> Vec<Value> {
    let block = |part| match part {
        Part::Text(text) => json!({"type": "text", "text": text}),
        Part::Image(Image::Url(url)) => {
            json!({"type": "image", "source": {"type": "url", "url": url}})
        }
        Part::Image(Image::Data { media_type, base64 }) => {
            json!({"type": "image", "source": {"type": "base64", "media_type": media_type, "data": base64}})
        }
    };
    content::parts(text, images, &[])
        .into_iter()
        .map(block)
        .collect()
}

/// Whether an output is a string of only white space, which is refused. Any other is not decoded to find out.
fn is_blank(output: &Json) -> bool {
    let has_words = output
        .get()
        .bytes()
        .any(|byte| byte.is_ascii_graphic() && !br#""\nrt"#.contains(&byte));
    !has_words && output.to_text().trim().is_empty()
}
