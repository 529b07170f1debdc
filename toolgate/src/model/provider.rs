//! The providers that toolgate knows by name, and what sets each apart.

use url::Url;

/// The models that are used when none is named. `.ci/services wire-types` checks that they are not retiring.
const OPENAI_MODEL: &str = "gpt-6-luna";
const ANTHROPIC_MODEL: &str = "claude-sonnet-5-6";

const AZURE_DOMAINS: [&str; 4] = [
    ".openai.azure.com",
    ".cognitiveservices.azure.com",
    ".services.ai.azure.com",
    ".openai.azure.us",
];
pub(super) const OLLAMA_PORT: u16 = 11434;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Provider {
    OpenAi,
    Anthropic,
    Azure,
    Gemini,
    OpenRouter,
    DeepSeek,
    Groq,
    Ollama,
    /// Any other server.
    Compatible,
}

impl Provider {
    /// Each with the name that it has in `TOOLGATE_MODEL`.
    pub(super) const ALL: [(&str, Self); 9] = [
        ("openai", Self::OpenAi),
        ("anthropic", Self::Anthropic),
        ("azure", Self::Azure),
        ("gemini", Self::Gemini),
        ("openrouter", Self::OpenRouter),
        ("deepseek", Self::DeepSeek),
        ("groq", Self::Groq),
        ("ollama", Self::Ollama),
        ("chat", Self::Compatible),
    ];

    pub(super) fn at(url: &Url) -> Self {
        match url.host_str().unwrap_or_default() {
            host if host.ends_with(".api.openai.com") || host == "api.openai.com" => Self::OpenAi,
            host if AZURE_DOMAINS.iter().any(|domain| host.ends_with(domain)) => Self::Azure,
            "api.anthropic.com" => Self::Anthropic,
            "generativelanguage.googleapis.com" => Self::Gemini,
            "openrouter.ai" => Self::OpenRouter,
            "api.deepseek.com" => Self::DeepSeek,
            "api.groq.com" => Self::Groq,
            host if host == "ollama.com" || url.port() == Some(OLLAMA_PORT) => Self::Ollama,
            _ => Self::Compatible,
        }
    }

    /// The variables for its base URL and its key.
    pub(super) fn variables(self) -> (&'static str, &'static str) {
        match self {
            Self::OpenAi | Self::Compatible => ("OPENAI_BASE_URL", "OPENAI_API_KEY"),
            Self::Anthropic => ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
            Self::Azure => ("AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY"),
            Self::Gemini => ("GEMINI_BASE_URL", "GEMINI_API_KEY"),
            Self::OpenRouter => ("OPENROUTER_BASE_URL", "OPENROUTER_API_KEY"),
            Self::DeepSeek => ("DEEPSEEK_BASE_URL", "DEEPSEEK_API_KEY"),
            Self::Groq => ("GROQ_BASE_URL", "GROQ_API_KEY"),
            Self::Ollama => ("OLLAMA_HOST", "OLLAMA_API_KEY"),
        }
    }

    /// Where it is, if that is the same for everyone.
    pub(super) fn base_url(self) -> Option<&'static str> {
        match self {
            Self::OpenAi => Some("https://api.openai.com/v1"),
            Self::Anthropic => Some("https://api.anthropic.com"),
            Self::Gemini => Some("https://generativelanguage.googleapis.com/v1beta/openai"),
            Self::OpenRouter => Some("https://openrouter.ai/api/v1"),
            Self::DeepSeek => Some("https://api.deepseek.com/v1"),
            Self::Groq => Some("https://api.groq.com/openai/v1"),
            Self::Azure | Self::Ollama | Self::Compatible => None,
        }
    }

    pub(super) fn default_model(self) -> Option<String> {
        match self {
            Self::OpenAi => Some(OPENAI_MODEL.into()),
            Self::OpenRouter => Some(format!("openai/{OPENAI_MODEL}")),
            Self::Anthropic => Some(ANTHROPIC_MODEL.into()),
            _ => None,
        }
    }

    /// Its `gen_ai.provider.name`.
    pub(super) fn traced_name(self) -> &'static str {
        match self {
            Self::OpenAi | Self::Compatible => "openai",
            Self::Anthropic => "anthropic",
            Self::Azure => "azure.ai.openai",
            Self::Gemini => "gcp.gemini",
            Self::OpenRouter => "openrouter",
            Self::DeepSeek => "deepseek",
            Self::Groq => "groq",
            Self::Ollama => "ollama",
        }
    }

    /// How many tools it takes in a Chat Completions request, if it has said.
    pub(super) fn max_chat_tools(self) -> Option<usize> {
        match self {
            Self::OpenAi | Self::Azure | Self::DeepSeek | Self::Groq => Some(128),
            Self::Gemini => Some(512),
            _ => None,
        }
    }
}
