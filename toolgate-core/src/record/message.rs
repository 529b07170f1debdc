//! The items of a conversation, in a form that no provider owns.

use std::sync::Arc;

use base64::Engine as _;
use serde::{Deserialize, Serialize};

use super::{CallId, Json};

/// One item of a conversation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    /// What the user said, or the application passes on in their place.
    User {
        /// The text.
        text: String,
        /// Pictures that came with it.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        images: Vec<Image>,
        /// Someone else wrote it. It taints the run, and vouches for nothing.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        outside: bool,
    },
    /// A turn of the model.
    Assistant(Arc<Reply>),
    /// The answer to one of the model's calls.
    Tool(ToolResult),
}

impl Message {
    /// Text from the user. It vouches for the values in it, so give anyone else's to [`Message::outside`].
    pub fn user(text: impl Into<String>) -> Self {
        Self::user_with_images(text, [])
    }

    /// Text and pictures from the user.
    pub fn user_with_images(
        text: impl Into<String>,
        images: impl IntoIterator<Item = Image>,
    ) -> Self {
        Self::User {
            text: text.into(),
            images: images.into_iter().collect(),
            outside: false,
        }
    }

    /// Text that the user did not write, such as a ticket or a mail. It taints the run, and vouches for nothing.
    ///
    /// The model gets it as it stands, in a user's message of its own.
    pub fn outside(text: impl Into<String>) -> Self {
        Self::User {
            text: text.into(),
            images: Vec::new(),
            outside: true,
        }
    }

    /// Text that the model said earlier.
    pub fn assistant(text: impl Into<String>) -> Self {
        Reply::text(text).into()
    }

    /// Calls that the model made earlier. Each needs a [`Message::tool`] after it, and none runs again.
    pub fn calls(calls: impl IntoIterator<Item = ToolCall>) -> Self {
        Reply::calls(calls).into()
    }

    /// The result of an earlier call. It taints the run.
    pub fn tool(id: impl Into<String>, content: &str) -> Self {
        Self::Tool(ToolResult {
            id: id.into(),
            call: None,
            content: content.into(),
            images: Vec::new(),
            failed: false,
        })
    }

    /// How many bytes of text it holds.
    pub fn size(&self) -> usize {
        match self {
            Self::User { text, .. } => text.len(),
            Self::Assistant(reply) => reply.size(),
            Self::Tool(result) => result.content.get().len(),
        }
    }
}

impl From<Reply> for Message {
    fn from(reply: Reply) -> Self {
        Self::Assistant(Arc::new(reply))
    }
}

/// One finished turn of a model.
#[derive(Debug, Clone, PartialEq, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Reply {
    /// What it said.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub text: String,
    /// The calls that it asks for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub calls: Vec<ToolCall>,
    /// The turn as the provider sent it, to be echoed to that provider alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub native: Option<Native>,
    /// What the turn cost.
    pub usage: Usage,
    /// The provider paused the turn, and wants it sent back to go on.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unfinished: bool,
}

impl Reply {
    /// A turn that only speaks.
    pub fn text(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            ..Self::default()
        }
    }

    /// How many bytes of text and arguments it holds.
    pub fn size(&self) -> usize {
        let arguments = self.calls.iter().map(|call| call.arguments.len());
        self.text.len() + arguments.sum::<usize>()
    }

    /// A turn that only calls tools.
    pub fn calls(calls: impl IntoIterator<Item = ToolCall>) -> Self {
        Self {
            calls: calls.into_iter().collect(),
            ..Self::default()
        }
    }
}

/// A turn in its provider's own format, reasoning and other opaque fields included.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Native {
    /// The API and model that it came from.
    pub origin: Arc<str>,
    /// The turn.
    pub turn: Json,
}

/// A call as the model asked for it. Nothing in it has been checked.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    /// The model's id for the call.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// The arguments, as JSON text.
    pub arguments: String,
}

impl ToolCall {
    /// A call with these arguments, given as JSON text or a `serde_json::Value`.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: impl ToString) -> Self {
        Self {
            id: id.into(),
            name: name.into(),
            arguments: arguments.to_string(),
        }
    }
}

/// What the model is told about one call.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ToolResult {
    /// The model's id for the call.
    pub id: String,
    /// The runner's id for it, if this runner made the call.
    pub call: Option<CallId>,
    /// The output, or a string that says why there is none.
    pub content: Json,
    /// Pictures in the output.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<Image>,
    /// The call failed or did not run.
    pub failed: bool,
}

impl ToolResult {
    /// How many bytes it holds, its pictures included.
    pub(super) fn size(&self) -> usize {
        self.content.get().len() + self.images.iter().map(Image::size).sum::<usize>()
    }
}

/// A picture for the model to look at. A tool may return one that has its bytes, alone or within any other value.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Image {
    /// A picture that the provider fetches.
    Url(String),
    /// A picture sent with the request.
    Data {
        /// Such as `image/png`.
        media_type: String,
        /// Its bytes, in base64.
        base64: Arc<str>,
    },
}

impl Image {
    /// A picture from its bytes.
    pub fn from_bytes(media_type: impl Into<String>, bytes: &[u8]) -> Self {
        Self::Data {
            media_type: media_type.into(),
            base64: base64::prelude::BASE64_STANDARD.encode(bytes).into(),
        }
    }

    /// How many bytes it takes up in a request.
    pub fn size(&self) -> usize {
        match self {
            Self::Url(url) => url.len(),
            Self::Data { base64, .. } => base64.len(),
        }
    }

    /// The picture as a `data:` URL.
    pub fn to_url(&self) -> String {
        match self {
            Self::Url(url) => url.clone(),
            Self::Data { media_type, base64 } => format!("data:{media_type};base64,{base64}"),
        }
    }
}

/// Tokens that a provider counted. A count that it does not give is zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, Serialize, Deserialize)]
pub struct Usage {
    /// Tokens read, cached ones included.
    pub input_tokens: u64,
    /// Tokens written, reasoning included.
    pub output_tokens: u64,
    /// The input tokens that came from the provider's cache.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub cached_tokens: u64,
    /// The input tokens that were put into that cache.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub cache_write_tokens: u64,
    /// The output tokens that were reasoning.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub reasoning_tokens: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Usage {
    /// Input and output together.
    pub fn total_tokens(self) -> u64 {
        self.input_tokens.saturating_add(self.output_tokens)
    }
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.input_tokens = self.input_tokens.saturating_add(more.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(more.output_tokens);
        self.cached_tokens = self.cached_tokens.saturating_add(more.cached_tokens);
        self.cache_write_tokens = self
            .cache_write_tokens
            .saturating_add(more.cache_write_tokens);
        self.reasoning_tokens = self.reasoning_tokens.saturating_add(more.reasoning_tokens);
    }
}
