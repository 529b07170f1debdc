//! From a server's result to a tool's output.

use std::fmt::Display;

use rmcp::model::{ContentBlock, ResourceContents};
use serde_json::Value;

use super::Link;
use crate::guard::{Failure, Output};
use crate::mcp::protocol::{Object, Reply, answered_with};
use crate::record::{Image, Json, Trust};

/// The kinds of picture that model providers take. Any other would fail every later request of the run.
const PICTURES: &[&str] = &["image/png", "image/jpeg", "image/gif", "image/webp"];
/// Where text goes that says more than the structured content beside it.
const TEXT_KEY: &str = "_text";
/// What stands before a server's error object in the journal.
const RPC_ERROR: &str = "the server answered with the error ";

/// The form in which results are recorded and handed on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ResultForm {
    /// The structured content or else the text, and the pictures.
    ForModel,
    /// The result as the server sent it, for a client of the proxy.
    Whole,
}

impl ResultForm {
    /// Paths start at the structured content in either form.
    pub(super) fn trust(self, trust: Trust) -> Trust {
        match (self, trust) {
            (Self::Whole, Trust::Paths(paths)) => Trust::Paths(
                paths
                    .iter()
                    .map(|path| path.replacen('$', "$.structuredContent", 1))
                    .collect(),
            ),
            (_, trust) => trust,
        }
    }

    /// A server's answer to a call, as the call's output or failure.
    pub(super) fn output(self, reply: Reply, link: &Link) -> Result<Output, Failure> {
        let result = match reply {
            Ok(result) => result,
            Err(error) if self == Self::Whole => {
                return Err(Failure::Error(format!("{RPC_ERROR}{error}")));
            }
            Err(error) => {
                return Err(Failure::Error(
                    link.error(answered_with(&error)).to_string(),
                ));
            }
        };
        let garbled = |problem: &dyn Display| {
            let problem = format_args!("gave something other than a result: {problem}");
            Failure::Lost(link.error(problem).to_string())
        };
        let fields = Object::of(&result).map_err(|problem| garbled(&problem))?;
        if fields
            .get("content")
            .is_some_and(|content| !content.get().starts_with('['))
        {
            return Err(garbled(&"its `content` is not a list"));
        }
        let failed = fields
            .get("isError")
            .is_some_and(|flag| flag.get() == "true");
        let output = match self {
            Self::Whole => Output {
                value: result,
                images: Vec::new(),
            },
            Self::ForModel => for_model(&fields).map_err(|problem| garbled(&problem))?,
        };
        if failed {
            return Err(Failure::Error(output.value.to_text().into_owned()));
        }
        Ok(output)
    }
}

/// What the server itself answered, if that is what the journal has as this failure of a whole result.
pub(crate) fn reply_in_failure(told: &str) -> Option<Reply> {
    let failure = told.strip_prefix("Error: ")?;
    match failure.strip_prefix(RPC_ERROR) {
        Some(error) => Json::parse(error).ok().map(Err),
        None if failure.starts_with('{') => Json::parse(failure).ok().map(Ok),
        None => None,
    }
}

fn for_model(result: &Object) -> serde_json::Result<Output> {
    let blocks: Vec<Json> = result.get("content").map_or(Ok(Vec::new()), Json::decode)?;
    let mut images = Vec::new();
    let mut texts = Vec::new();
    for block in blocks {
        match block.decode().map_or_else(|_| placeholder(""), part_of) {
            Part::Text(text) => texts.push(text),
            Part::Image(image) => images.push(image),
        }
    }
    let value = merge(result.get("structuredContent"), texts.join("\n"))?;
    Ok(Output { value, images })
}

/// A block of content, as a model can take it.
enum Part {
    Text(String),
    Image(Image),
}

fn part_of(block: ContentBlock) -> Part {
    match block {
        ContentBlock::Text(text) => Part::Text(text.text),
        ContentBlock::ResourceLink(link) => {
            Part::Text(format!("[a link to {}: {}]", link.name, link.uri))
        }
        ContentBlock::Image(image) => binary(image.mime_type, image.data),
        ContentBlock::Audio(audio) => binary(audio.mime_type, audio.data),
        ContentBlock::Resource(embedded) => match embedded.resource {
            ResourceContents::TextResourceContents { text, .. } => Part::Text(text),
            ResourceContents::BlobResourceContents {
                mime_type, blob, ..
            } => binary(mime_type.unwrap_or_default(), blob),
            _ => placeholder(""),
        },
        _ => placeholder(""),
    }
}

fn binary(media_type: String, base64: String) -> Part {
    if PICTURES.contains(&media_type.as_str()) {
        Part::Image(Image::Data {
            media_type,
            base64: base64.into(),
        })
    } else {
        placeholder(&media_type)
    }
}

fn placeholder(media_type: &str) -> Part {
    Part::Text(format!(
        "[content of the type {media_type:?}, which cannot be shown]"
    ))
}

/// Most servers say the same thing in both ways, and the model need read it only once.
fn merge(structured: Option<&Json>, text: String) -> serde_json::Result<Json> {
    let Some(structured) = structured else {
        return Ok(text.as_str().into());
    };
    let value: Value = structured.decode()?;
    let in_field = value
        .as_object()
        .is_some_and(|fields| fields.values().any(|field| *field == *text));
    if text.is_empty()
        || in_field
        || serde_json::from_str::<Value>(&text).is_ok_and(|same| same == value)
    {
        return Ok(structured.clone());
    }
    match Object::of(structured) {
        Ok(fields) if fields.get(TEXT_KEY).is_none() => {
            Ok(fields.with(TEXT_KEY, text.as_str()).into())
        }
        _ => Json::encode(&(structured, text)),
    }
}
