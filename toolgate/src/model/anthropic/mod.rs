//! Anthropic's Messages protocol.

mod stream;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::protocol::{AsText, Calls, Items, Protocol, Turn, echo_arguments, no_error, parse, usage};
use super::settings::Settings;
use super::{ModelError, ModelRequest, ToolChoice};
use crate::dispatch::Tool;
use crate::record::{Image, Json, Message, Reply, ToolResult};
use crate::tool::Dialect;

const DEFAULT_MAX_TOKENS: u32 = 8192;
/// What one request may hold in strict mode: tools, optional parameters, and parameters that are unions. The last
/// two are half of Anthropic's limits, and the other half is for the output's schema.
const STRICT_BUDGET: [usize; 3] = [20, 12, 8];

pub struct Messages;

/// A block of a turn, with a call's arguments as the text that the model wrote.
type Block = (Map<String, Value>, Option<String>);

impl Protocol for Messages {
    const SLOT: usize = 2;
    const PROVIDER: &'static str = "anthropic";
    const PATH: &'static str = "/v1/messages";
    const CONVERSATION: &'static str = "messages";
    const DEFAULT_BASE_URL: &'static str = "https://api.anthropic.com";
    const BASE_URL_VARIABLE: &'static str = "ANTHROPIC_BASE_URL";
    const KEY_VARIABLE: &'static str = "ANTHROPIC_API_KEY";
    const KEY_HEADER: (&'static str, &'static str) = ("x-api-key", "");
    /// The newer version refuses `temperature`.
    const HEADERS: &'static [(&'static str, &'static str)] = &[("anthropic-version", "2023-06-01")];

    type Stream = stream::Events;

    fn tools(tools: &[Tool], strict: bool) -> Value {
        let mut spent = [0; 3];
        let describe = |tool: &Tool| {
            let (spec, schema) = (tool.spec(), tool.definition().schema());
            let mut described =
                json!({"name": spec.name, "description": spec.description, "input_schema": schema.loose()});
            let fitted = schema.strict(Dialect::Anthropic).and_then(|fitted| {
                let total = [spent[0] + 1, spent[1] + fitted.optional, spent[2] + fitted.unions];
                total
                    .iter()
                    .zip(STRICT_BUDGET)
                    .all(|(total, budget)| *total <= budget)
                    .then_some((fitted, total))
                    .ok_or("a request can hold no more strict tools")
            });
            match fitted {
                Ok((fitted, total)) if strict => {
                    (described["input_schema"], described["strict"], spent) = (json!(fitted.schema), true.into(), total)
                }
                Err(why) if strict => tracing::info!("`{}` is sent without strict mode, because {why}", spec.name),
                _ => {}
            }
            // A union at the root is refused even without strict mode. The arguments are still validated against it.
            if let Some(root) = described["input_schema"].as_object_mut() {
                root.retain(|key, _| !matches!(key.as_str(), "allOf" | "anyOf" | "oneOf"));
            }
            described
        };
        tools.iter().map(describe).collect()
    }

    fn fields(settings: &Settings, request: &ModelRequest<'_>, choice: &ToolChoice) -> Value {
        let schema =
            request.output.filter(|_| settings.strict).and_then(|schema| schema.strict(Dialect::Anthropic).ok());
        let schema = schema.filter(|schema| schema.optional <= STRICT_BUDGET[1] && schema.unions <= STRICT_BUDGET[2]);
        let format =
            schema.map(|strict| ("format".to_owned(), json!({"type": "json_schema", "schema": strict.schema})));
        let output: Map<_, _> = format
            .into_iter()
            .chain(settings.reasoning_effort.iter().map(|effort| ("effort".into(), json!(effort))))
            .collect();
        json!({
            "max_tokens": settings.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS),
            "system": Some(request.instructions).filter(|instructions| !instructions.is_empty()),
            "temperature": settings.temperature,
            "cache_control": settings.prompt_caching.then(|| json!({"type": "ephemeral"})),
            "output_config": Some(output).filter(|output| !output.is_empty()),
            "tool_choice": match choice {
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

    fn message(message: &Message, items: &mut Items) {
        let (role, content) = match message {
            Message::User { text, images } => ("user", blocks(text, images)),
            Message::Assistant(reply) => {
                let calls = reply.calls.iter().map(|call| {
                    let input = serde_json::from_str(&echo_arguments(call)).unwrap_or_else(|_| json!({}));
                    json!({"type": "tool_use", "id": legal_id(&call.id), "name": call.name, "input": input})
                });
                ("assistant", blocks(&reply.text, &[]).into_iter().chain(calls).collect())
            }
            Message::Tool(result) => return Self::results(&[result], items),
        };
        if !content.is_empty() {
            items.push(&json!({"role": role, "content": content}));
        }
    }

    fn results(results: &[&ToolResult], items: &mut Items) {
        #[derive(Serialize)]
        #[serde(tag = "role", rename = "user")]
        struct Results<'a> {
            content: Vec<Result<'a>>,
        }
        #[derive(Serialize)]
        #[serde(tag = "type", rename = "tool_result")]
        struct Result<'a> {
            tool_use_id: String,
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
            tool_use_id: legal_id(&result.id),
            content: match &result.images[..] {
                [] => Content::Text(AsText(&result.content)),
                images => Content::Blocks(blocks(&result.content.to_text(), images)),
            },
            is_error: result.failed,
        });
        items.push(&Results { content: content.collect() });
    }

    fn read(body: &[u8]) -> Result<Turn, ModelError> {
        #[derive(Deserialize)]
        struct Body {
            content: Option<Vec<Json>>,
            stop_reason: Option<String>,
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
        turn(blocks.collect::<Result<_, ModelError>>()?, body.stop_reason.as_deref(), &body.usage)
    }
}

/// Empty text blocks are refused.
fn blocks(text: &str, images: &[Image]) -> Vec<Value> {
    let images = images.iter().map(|image| match image {
        Image::Url(url) => json!({"type": "image", "source": {"type": "url", "url": url}}),
        Image::Data { media_type, base64 } => {
            json!({"type": "image", "source": {"type": "base64", "media_type": media_type, "data": base64}})
        }
    });
    (!text.trim().is_empty()).then(|| json!({"type": "text", "text": text})).into_iter().chain(images).collect()
}

/// Another provider's id, in the characters that Anthropic takes.
fn legal_id(id: &str) -> String {
    id.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_")
}

fn turn(blocks: Vec<Block>, stop_reason: Option<&str>, counts: &Value) -> Result<Turn, ModelError> {
    let (mut text, mut calls, mut content) = (String::new(), Calls::default(), Vec::new());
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
                let (mut id, arguments) = (json!(block["id"].as_str().map(legal_id)), arguments.unwrap_or_default());
                let input = serde_json::from_str(&arguments).unwrap_or_else(|_| json!({}));
                block["input"] = calls.add(&mut id, &block["name"], arguments)?.unwrap_or(input);
                block["id"] = id;
            }
            _ => {}
        }
        content.push(block);
    }
    match stop_reason {
        Some(reason @ ("max_tokens" | "model_context_window_exceeded")) => {
            return Err(ModelError::Truncated(reason.into()));
        }
        Some("refusal") => {
            return Err(ModelError::Refused(if text.is_empty() { "it gave no reason".into() } else { text }));
        }
        Some("schema_enforcement_failed") => {
            return Err(ModelError::malformed("the provider could not enforce a schema"));
        }
        _ => {}
    }
    let usage =
        usage(counts, &["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"], "output_tokens");
    let reply = Reply { text, calls: calls.calls, usage, unfinished: stop_reason == Some("pause_turn"), native: None };
    Ok(Turn {
        reply,
        items: (!content.is_empty()).then(|| json!({"role": "assistant", "content": content})).into_iter().collect(),
    })
}
