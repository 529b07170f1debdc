//! When a failed model request is sent again, and after how long.

use std::time::{Duration, SystemTime};

use backon::{BackoffBuilder as _, ExponentialBuilder};
use reqwest::header::HeaderMap;

use super::error::ModelError;
use crate::http::HttpError;

/// If a server asks for a longer wait, the request fails instead of going early.
const MAX_WAIT: Duration = Duration::from_secs(60);

/// What a response's headers say about trying again.
#[derive(Debug, Default)]
pub(super) struct RetryAdvice {
    should_retry: Option<bool>,
    wait: Option<Duration>,
}

impl RetryAdvice {
    pub(super) fn of(headers: &HeaderMap) -> Self {
        let header = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
        let seconds = |name, per_second: f64| {
            let seconds = header(name)?
                .parse::<f64>()
                .ok()
                .filter(|count| *count >= 0.0)?
                / per_second;
            Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
        };
        let date = || {
            httpdate::parse_http_date(header("retry-after")?)
                .ok()?
                .duration_since(SystemTime::now())
                .ok()
        };
        Self {
            should_retry: header("x-should-retry").and_then(|flag| flag.parse().ok()),
            wait: seconds("retry-after-ms", 1000.0)
                .or_else(|| seconds("retry-after", 1.0))
                .or_else(date),
        }
    }

    /// Adds to an error that the server asked for a longer wait than is kept, if it did.
    pub(super) fn explain(&self, mut error: ModelError) -> ModelError {
        if let (ModelError::Api { message, .. }, Some(wait)) =
            (&mut error, self.wait.filter(|wait| *wait > MAX_WAIT))
        {
            let asked = wait.as_secs();
            let most = MAX_WAIT.as_secs();
            *message += &format!(
                " (it asks for a wait of {asked} s, past the limit of {most} s; resume the run then)"
            );
        }
        error
    }

    /// How long to wait before retry number `retry`, counted from zero, or `None` if there should be none.
    pub(super) fn wait(&self, error: &ModelError, retry: u32) -> Option<Duration> {
        if error.is_out_of_credit() {
            return None;
        }
        let is_transient = match error {
            ModelError::Http(HttpError::Connection { .. } | HttpError::Timeout { .. })
            | ModelError::Incomplete => true,
            // The server is well, and the model may do better at once.
            ModelError::Unusable(_) => return Some(Duration::ZERO),
            ModelError::Api {
                status: Some(status),
                ..
            } => matches!(status, 408 | 409 | 429 | 500..),
            _ => false,
        };
        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(250))
            .with_max_delay(Duration::from_secs(4));
        let wait = self.wait.or_else(|| {
            backoff
                .with_jitter()
                .without_max_times()
                .build()
                .nth(retry as usize)
        })?;
        (self.should_retry.unwrap_or(is_transient) && wait <= MAX_WAIT).then_some(wait)
    }
}
