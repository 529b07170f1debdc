//! What a user can set on any of the three APIs.

use std::time::Duration;

use reqwest::header::{HeaderMap, HeaderValue};
use serde_json::{Map, Value};

use super::protocol::Protocol;
use super::{Anthropic, ChatCompletions, Hosted};
use crate::ConfigError;

/// Body fields that carry the conversation, or give the provider tools that would run outside the gate.
const RESERVED: &[&str] = &[
    "messages",
    "input",
    "system",
    "instructions",
    "stream",
    "tools",
    "functions",
    "mcp_servers",
    "web_search_options",
    "plugins",
    "container",
    "prompt",
    "conversation",
    "previous_response_id",
    "background",
];

/// Whether a model must call a tool. Forcing holds for the first turn of a run or a sub-agent only, so that it can go
/// on to answer. A model that cannot be forced is asked in its instructions, and a turn without the call is an error.
#[derive(Debug, Clone, PartialEq, Default)]
pub enum ToolChoice {
    /// It decides.
    #[default]
    Auto,
    /// It calls none.
    None,
    /// It calls at least one.
    Required,
    /// It calls this one.
    Tool(String),
}

impl ToolChoice {
    pub(super) fn is_forced(&self) -> bool {
        matches!(self, Self::Required | Self::Tool(_))
    }
}

#[derive(Debug, Clone)]
pub(super) struct Settings {
    pub(super) model: String,
    pub(super) temperature: Option<f64>,
    pub(super) max_tokens: Option<u32>,
    pub(super) tool_choice: ToolChoice,
    pub(super) reasoning_effort: Option<String>,
    pub(super) strict: bool,
    pub(super) legacy_max_tokens: bool,
    pub(super) prompt_caching: bool,
    pub(super) headers: HeaderMap,
    pub(super) body_fields: Map<String, Value>,
    pub(super) timeout: Duration,
    pub(super) retries: u32,
}

impl Settings {
    pub(super) fn new(model: String, timeout: Duration) -> Self {
        Self {
            model,
            temperature: None,
            max_tokens: None,
            tool_choice: ToolChoice::Auto,
            reasoning_effort: None,
            strict: true,
            legacy_max_tokens: false,
            prompt_caching: true,
            headers: HeaderMap::new(),
            body_fields: Map::new(),
            timeout,
            retries: 2,
        }
    }
}

impl<P: Protocol> Hosted<P> {
    fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    /// The sampling temperature. None is sent by default.
    pub fn temperature(self, temperature: f64) -> Self {
        self.set(|settings| settings.temperature = Some(temperature))
    }

    /// The most tokens that one turn may write. Anthropic needs a cap, and gets 32,000 by default.
    pub fn max_tokens(self, cap: u32) -> Self {
        self.set(|settings| settings.max_tokens = Some(cap))
    }

    /// Whether it must call a tool.
    pub fn tool_choice(self, choice: ToolChoice) -> Self {
        self.set(|settings| settings.tool_choice = choice)
    }

    /// How hard it reasons, in the provider's words, such as `low` or `high`.
    pub fn reasoning_effort(self, effort: impl Into<String>) -> Self {
        self.set(|settings| settings.reasoning_effort = Some(effort.into()))
    }

    /// Whether to ask the provider to enforce the schemas that it can. This is on by default.
    pub fn strict(self, strict: bool) -> Self {
        self.set(|settings| settings.strict = strict)
    }

    /// How long to wait for a reply, or in a stream for its next piece. The default is ten minutes, and twenty
    /// for Anthropic.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.set(|settings| settings.timeout = timeout)
    }

    /// How many times a request that failed in passing is sent again. The default is two.
    pub fn retries(self, retries: u32) -> Self {
        self.set(|settings| settings.retries = retries)
    }

    /// Sends a header with every request.
    pub fn header(self, name: &str, value: &str) -> Result<Self, ConfigError> {
        let invalid = || ConfigError::new(format!("the header {name:?} has a name or value that HTTP does not allow"));
        let (name, value): (reqwest::header::HeaderName, HeaderValue) =
            (name.parse().map_err(|_| invalid())?, value.parse().map_err(|_| invalid())?);
        Ok(self.set(|settings| drop(settings.headers.insert(name, value))))
    }

    /// Adds a field to every request's body, or replaces one.
    pub fn body_field(self, name: &str, value: impl Into<Value>) -> Result<Self, ConfigError> {
        if RESERVED.contains(&name) {
            return Err(ConfigError::new(format!(
                "the body field `{name}` is toolgate's: it would change the recorded conversation, or run tools outside the gate"
            )));
        }
        Ok(self.set(|settings| drop(settings.body_fields.insert(name.to_owned(), value.into()))))
    }
}

impl ChatCompletions {
    /// Sends the token cap only as `max_tokens`, whatever the server is taken to be.
    pub fn legacy_max_tokens(self) -> Self {
        self.set(|settings| settings.legacy_max_tokens = true)
    }
}

impl Anthropic {
    /// Whether Anthropic caches the conversation from turn to turn. This is on by default.
    pub fn prompt_caching(self, caching: bool) -> Self {
        self.set(|settings| settings.prompt_caching = caching)
    }
}
