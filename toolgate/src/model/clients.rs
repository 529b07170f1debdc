//! The client for each API, and the settings that only one of them has.

use super::hosted::Hosted;
use super::{anthropic, chat, responses};

/// OpenAI's Chat Completions API, which OpenRouter, Ollama, vLLM, llama.cpp and Gemini also speak.
///
/// ```
/// let local = toolgate::ChatCompletions::new("http://localhost:11434/v1", "llama3.2")?.temperature(0.0);
/// # anyhow::Ok(())
/// ```
pub type ChatCompletions = Hosted<chat::Chat>;

/// OpenAI's Responses API, used without state on OpenAI's side.
pub type Responses = Hosted<responses::Responses>;

/// Anthropic's Messages API.
pub type Anthropic = Hosted<anthropic::Messages>;

impl ChatCompletions {
    /// Sends the token cap only as `max_tokens`, whatever the server is taken to be.
    pub fn legacy_max_tokens(mut self) -> Self {
        self.settings.legacy_max_tokens = true;
        self
    }
}

impl Anthropic {
    /// Whether Anthropic caches the conversation from turn to turn. This is on by default.
    pub fn prompt_caching(mut self, caching: bool) -> Self {
        self.settings.prompt_caching = caching;
        self
    }
}
