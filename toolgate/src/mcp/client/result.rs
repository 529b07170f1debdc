//! From a server's result to a tool's output.

use rmcp::model::{CallToolResult, ContentBlock, ResourceContents};
use serde_json::Value;

use crate::guard::{Failure, Output};
use crate::record::{Image, Json, Trust};

/// The kinds of picture that model providers take. Any other would fail every later request of the run.
const PICTURES: &[&str] = &["image/png", "image/jpeg", "image/gif", "image/webp"];
/// Where text goes that says more than the structured content beside it.
const TEXT_KEY: &str = "_text";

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

    pub(super) fn output(self, result: CallToolResult) -> Result<Output, Failure> {
        let failed = result.is_error == Some(true);
        if self == Self::Whole && !failed {
            return Output::of::<_, String>(Ok(result));
        }
        let mut images = Vec::new();
        let mut texts = Vec::new();
        for block in result.content {
            match part_of(block) {
                Part::Text(text) => texts.push(text),
                Part::Image(image) => images.push(image),
            }
        }
        let value = merge(result.structured_content, texts.join("\n"));
        let value = Json::from(&value);
        if failed {
            Err(Failure::Error(value.to_text().into_owned()))
        } else {
            Ok(Output { value, images })
        }
    }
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
fn merge(structured: Option<Value>, text: String) -> Value {
    let Some(structured) = structured.filter(|value| !value.is_null()) else {
        return text.into();
    };
    let in_field = structured
        .as_object()
        .is_some_and(|fields| fields.values().any(|field| *field == *text));
    if text.is_empty()
        || in_field
        || serde_json::from_str::<Value>(&text).is_ok_and(|same| same == structured)
    {
        return structured;
    }
    match structured {
        Value::Object(mut fields) if !fields.contains_key(TEXT_KEY) => {
            fields.insert(TEXT_KEY.into(), text.into());
            fields.into()
        }
        other => Value::Array(vec![other, text.into()]),
    }
}
