//! Why a model gave no turn.

use serde_json::Value;

use crate::http::HttpError;

/// How much of a provider's error is kept.
const MAX_MESSAGE: usize = 1000;

/// A model gave no usable turn. No call of a turn that ends this way is run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ModelError {
    /// The request failed, or was blocked.
    #[error(transparent)]
    Http(#[from] HttpError),
    /// The provider answered with an error.
    #[error("the model's API failed{}: {message}", status.map_or_else(String::new, |status| format!(" with status {status}")))]
    Api {
        /// The HTTP status, or the one that an error inside a reply stands for.
        status: Option<u16>,
        /// The provider's code or type for the error.
        code: Option<String>,
        /// Its message.
        message: String,
        /// Its id for the request.
        request_id: Option<String>,
    },
    /// The model or a content filter refused.
    #[error("the model refused: {0}")]
    Refused(String),
    /// The turn was cut off.
    #[error("the model's turn was cut off ({0}); raise `max_tokens`, or shorten the conversation")]
    Truncated(String),
    /// The stream ended before the turn did.
    #[error("the model's stream ended before its turn did")]
    Incomplete,
    /// The reply is not in the API's format.
    #[error("the model's reply does not read: {0}; check the base URL and the kind of API")]
    Malformed(String),
    /// The error of a [`Model`](super::Model) of your own.
    #[error(transparent)]
    Other(Box<dyn std::error::Error + Send + Sync>),
}

impl ModelError {
    /// An error for a model of your own.
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(error.into())
    }

    pub(super) fn malformed(problem: impl std::fmt::Display) -> Self {
        Self::Malformed(problem.to_string().chars().take(MAX_MESSAGE).collect())
    }

    /// Reads an error object, whether it stands alone, under `error` or in an array.
    pub(super) fn from_body(status: Option<u16>, body: &Value) -> Self {
        let body = body.get(0).unwrap_or(body);
        let error = body.get("error").filter(|error| !error.is_null()).unwrap_or(body);
        let code = error["code"].as_str().or_else(|| error["type"].as_str());
        let implied = match code {
            Some("overloaded_error") => Some(529),
            Some("rate_limit_error" | "rate_limit_exceeded") => Some(429),
            Some("api_error" | "server_error") => Some(500),
            _ => error["code"].as_u64().and_then(|code| code.try_into().ok()),
        };
        let message = error["message"].as_str().or(error.as_str()).map_or_else(|| error.to_string(), str::to_owned);
        let message = message.chars().take(MAX_MESSAGE).collect();
        Self::Api { status: status.or(implied), code: code.map(str::to_owned), message, request_id: None }
    }
}
