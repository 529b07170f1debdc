//! Why a request failed. Programs get it as JSON in Stage0's shape, and people as a page.

use axum::Json;
use axum::extract::rejection::BytesRejection;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::de::DeserializeOwned;
use toolgate::GuardError;
use toolgate::journal::StoreError;

#[derive(Debug, Clone)]
pub(super) struct Problem {
    pub(super) status: StatusCode,
    pub(super) detail: String,
}

impl Problem {
    pub(super) fn new(status: StatusCode, detail: impl ToString) -> Self {
        Self {
            status,
            detail: detail.to_string(),
        }
    }

    pub(super) fn invalid(detail: impl ToString) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, detail)
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        let status = match error {
            StoreError::NotFound { .. } | StoreError::Ambiguous { .. } => StatusCode::NOT_FOUND,
            StoreError::Forbidden(_) => StatusCode::FORBIDDEN,
            StoreError::Tampered { .. } | StoreError::PutBack(_) => StatusCode::CONFLICT,
            StoreError::Pruned { .. } => StatusCode::GONE,
            StoreError::Answered { .. } | StoreError::Refused(_) => StatusCode::CONFLICT,
            _ => {
                tracing::error!("{error}");
                StatusCode::SERVICE_UNAVAILABLE
            }
        };
        Self::new(status, error)
    }
}

impl From<GuardError> for Problem {
    fn from(error: GuardError) -> Self {
        match error {
            GuardError::Store(error) => error.into(),
            GuardError::OtherOwner(_)
            | GuardError::Cancelled(_)
            | GuardError::NotRunning(_)
            | GuardError::Full(_) => Self::new(StatusCode::CONFLICT, error),
            GuardError::ShuttingDown => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
            _ => Self::invalid(error),
        }
    }
}

impl From<BytesRejection> for Problem {
    fn from(rejection: BytesRejection) -> Self {
        Self::new(rejection.status(), rejection.body_text())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let mut response = (
            self.status,
            Json(serde_json::json!({"detail": self.detail})),
        )
            .into_response();
        match self.status {
            StatusCode::UNAUTHORIZED => {
                _ = response.headers_mut().insert("www-authenticate", BEARER)
            }
            StatusCode::TOO_MANY_REQUESTS => {
                _ = response.headers_mut().insert("retry-after", 60.into())
            }
            _ => {}
        }
        response.extensions_mut().insert(self);
        response
    }
}

const BEARER: axum::http::HeaderValue = axum::http::HeaderValue::from_static("Bearer");

/// Reads a JSON body, whatever type its sender gave it.
pub(super) fn read_json<T: DeserializeOwned>(body: &[u8]) -> Result<T, Problem> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    // serde would take a list for a struct's fields.
    if body.trim_ascii_start().starts_with(b"[") {
        return Err(Problem::invalid(
            "the body is not the JSON that this route takes: it is a list, not an object",
        ));
    }
    serde_json::from_slice(body).map_err(|error| {
        Problem::invalid(format_args!(
            "the body is not the JSON that this route takes: {error}"
        ))
    })
}
