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
    /// The turn ended, but holds nothing that can be used.
    #[error(
        "the model gave no usable turn: {0}; resume the run to ask again, or give the agent a fallback"
    )]
    Unusable(String),
    /// The function that was given to `api_key_with` failed.
    #[error("the model's key could not be fetched: {0}")]
    Key(#[source] Box<dyn std::error::Error + Send + Sync>),
    /// The reply is not in the API's format.
    #[error("the model's reply does not read: {0}; check the base URL and the kind of API")]
    Malformed(String),
    /// The error of a [`Model`](crate::Model) of your own.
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
        let error = body
            .get("error")
            .filter(|error| !error.is_null())
            .unwrap_or(body);
        let code = [
            &error["details"]["error_code"],
            &error["code"],
            &error["type"],
        ]
        .into_iter()
        .find_map(Value::as_str);
        let implied = [&error["code"], &error["type"]]
            .into_iter()
            .find_map(status_for);
        let mut message = error["message"]
            .as_str()
            .or(error.as_str())
            .map_or_else(|| error.to_string(), str::to_owned);
        // The field that is at fault, and the words of the provider behind OpenRouter.
        for detail in [&error["param"], &error["metadata"]["raw"]]
            .into_iter()
            .filter_map(Value::as_str)
        {
            if !message.contains(detail) {
                message += &format!(" ({detail})");
            }
        }
        let message = message.chars().take(MAX_MESSAGE).collect();
        Self::Api {
            status: status.or(implied),
            code: code.map(str::to_owned),
            message,
            request_id: None,
        }
    }

    /// Whether the model worked on the request, which is then paid for.
    pub(crate) fn was_answered(&self) -> bool {
        matches!(
            self,
            Self::Refused(_) | Self::Truncated(_) | Self::Unusable(_)
        )
    }

    /// Whether the account is out of money, which no waiting mends.
    pub(super) fn is_out_of_credit(&self) -> bool {
        let Self::Api { code, message, .. } = self else {
            return false;
        };
        let codes = [
            "insufficient_quota",
            "credit_balance",
            "spend_limit",
            "usage_limit",
            "billing",
        ];
        code.as_ref()
            .is_some_and(|code| codes.iter().any(|known| code.contains(known)))
            || message.to_lowercase().contains("credit balance")
    }
}

/// The HTTP status that the code or type of an error inside a 200 stands for.
fn status_for(code: &Value) -> Option<u16> {
    match code.as_str() {
        Some("invalid_request_error") => Some(400),
        Some("billing_error") => Some(402),
        Some("rate_limit_error" | "rate_limit_exceeded") => Some(429),
        Some("api_error" | "server_error") => Some(500),
        Some("server_is_overloaded" | "service_unavailable_error") => Some(503),
        Some("timeout_error") => Some(504),
        Some("overloaded_error") => Some(529),
        _ => code.as_u64()?.try_into().ok(),
    }
}
