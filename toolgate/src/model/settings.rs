//! What a user can set on any of the three APIs.

use std::time::Duration;

use reqwest::header::HeaderMap;
use serde_json::{Map, Value};

/// Body fields that carry the conversation, or give the provider tools that would run outside the gate.
pub(super) const RESERVED_FIELDS: &[&str] = &[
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
#[non_exhaustive]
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
