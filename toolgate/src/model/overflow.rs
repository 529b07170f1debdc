//! Tells from a provider's error that a request did not fit the model's window.

use super::error::ModelError;

/// What providers say then, in their error's code or message.
const PHRASES: &[&str] = &[
    // OpenAI, and the servers that copy it.
    "context_length_exceeded",
    "maximum context length",
    "exceeds the context window",
    "tokens exceed the configured limit",
    "string_above_max_length",
    // Anthropic, also on Bedrock.
    "prompt is too long",
    "input is too long",
    "exceed context limit",
    "model_context_window_exceeded",
    // Gemini.
    "exceeds the maximum number of tokens",
    // xAI.
    "maximum prompt length",
    // Groq.
    "reduce the length of the messages",
    // Mistral.
    "model_length",
    // llama.cpp.
    "exceed_context_size",
    "exceeds the available context size",
];

/// The words that come just before the window's size.
const BEFORE_SIZE: &[&str] = &[
    "maximum context length is ",
    "maximum prompt length is ",
    "configured limit of ",
    "tokens allowed (",
    "context size (",
    "for model with ",
    " > ",
];

/// A request was larger than the model takes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Overflow {
    /// The window's size in tokens, if the provider says.
    pub(crate) window: Option<u64>,
    /// It had too many bytes, as pictures may, which says nothing of the window.
    pub(crate) is_of_bytes: bool,
}

impl ModelError {
    /// For a model of your own whose window is too small for the request. The runner then compacts, and asks again.
    pub fn context_overflow(window_tokens: u64) -> Self {
        Self::Api {
            status: None,
            code: Some("context_length_exceeded".into()),
            message: format!("its maximum context length is {window_tokens} tokens"),
            request_id: None,
        }
    }

    pub(crate) fn overflow(&self) -> Option<Overflow> {
        let (text, is_too_large) = match self {
            Self::Api {
                status,
                code,
                message,
                ..
            } => {
                let code = code.as_deref().unwrap_or_default();
                (format!("{code} {message}"), *status == Some(413))
            }
            Self::Truncated(reason) => (reason.clone(), false),
            Self::Other(error) => (error.to_string(), false),
            _ => return None,
        };
        let text = text.to_lowercase();
        if !is_too_large && !PHRASES.iter().any(|phrase| text.contains(phrase)) {
            return None;
        }
        let number_after = |words: &&str| {
            let (_, rest) = text.split_once(words)?;
            rest.split(|c: char| !c.is_ascii_digit())
                .next()?
                .parse()
                .ok()
        };
        Some(Overflow {
            window: BEFORE_SIZE.iter().find_map(number_after),
            is_of_bytes: is_too_large,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(status: u16, message: &str) -> Option<Overflow> {
        ModelError::from_body(Some(status), &json!({"error": {"message": message}})).overflow()
    }

    #[test]
    fn each_providers_overflow_is_known_with_its_window() {
        for (message, window) in [
            (
                "This model's maximum context length is 128000 tokens. However, your messages resulted in 130211 tokens.",
                Some(128_000),
            ),
            (
                "Your input exceeds the context window of this model. Please adjust your input and try again.",
                None,
            ),
            (
                "Input tokens exceed the configured limit of 272000 tokens.",
                Some(272_000),
            ),
            (
                "prompt is too long: 210034 tokens > 200000 maximum",
                Some(200_000),
            ),
            (
                "input length and `max_tokens` exceed context limit: 188240 + 21333 > 200000",
                Some(200_000),
            ),
            ("Input is too long for requested model.", None),
            (
                "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",
                Some(1_048_575),
            ),
            (
                "This model's maximum prompt length is 131072 but the request contains 140000 tokens.",
                Some(131_072),
            ),
            (
                "Please reduce the length of the messages or completion.",
                None,
            ),
            (
                "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
                Some(32_768),
            ),
            (
                "request (5000 tokens) exceeds the available context size (4096 tokens), try increasing it",
                Some(4096),
            ),
        ] {
            assert_eq!(
                read(400, message),
                Some(Overflow {
                    window,
                    is_of_bytes: false
                }),
                "{message}"
            );
        }
        assert_eq!(
            read(413, "<h1>Too large</h1>"),
            Some(Overflow {
                window: None,
                is_of_bytes: true
            })
        );
    }

    #[test]
    fn other_errors_are_no_overflow() {
        assert_eq!(
            read(400, "max_tokens: 64000 > 8192, which is the maximum"),
            None
        );
        assert_eq!(read(429, "Rate limit reached for tokens per minute"), None);
        assert_eq!(ModelError::Truncated("max_tokens".into()).overflow(), None);
    }
}
