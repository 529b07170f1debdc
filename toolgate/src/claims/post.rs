//! Sends a payload to whoever evaluates it.

use std::fmt;
use std::time::Duration;

use ::http::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use futures_util::future::BoxFuture;

use super::HandoffPayload;
use crate::tls;

const PATH: &str = "handoffs/receive";
const TIMEOUT: Duration = Duration::from_secs(120);

/// Posts a payload as JSON to `RECEIVER/handoffs/receive`, once. Await the result.
///
/// The receiver is HTTPS, or plain HTTP on loopback. No redirect is followed. This is your program's own request, so
/// it passes no gate or endpoint index, and is not recorded.
///
/// ```no_run
/// # async fn send(payload: toolgate::HandoffPayload) -> anyhow::Result<()> {
/// toolgate::post_handoff("https://verifier.example", &payload).header("x-trace-id", "17").await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// The receiver's URL or a header is not usable, the request fails, or its status is not 2xx.
pub fn post_handoff<'a>(receiver: &'a str, payload: &'a HandoffPayload) -> PostHandoff<'a> {
    PostHandoff {
        receiver,
        payload,
        headers: Vec::new(),
        timeout: TIMEOUT,
    }
}

/// A request that [`post_handoff`] has yet to send.
#[must_use = "nothing is sent until it is awaited"]
pub struct PostHandoff<'a> {
    receiver: &'a str,
    payload: &'a HandoffPayload,
    headers: Vec<(String, String)>,
    timeout: Duration,
}

/// A payload was not delivered. The message holds no header's value.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum PostHandoffError {
    /// Nothing was sent.
    #[error("the payload was not sent: {0}")]
    Invalid(String),
    /// There was no answer, so it may or may not have arrived.
    #[error("the receiver did not answer: {0}")]
    Unanswered(String),
    /// The answer had this status, which is not 2xx.
    #[error(
        "the receiver answered {0} to POST /{PATH}; check its URL and what it needs in headers"
    )]
    Refused(u16),
}

impl PostHandoff<'_> {
    /// Adds a header, such as `authorization`.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// How long the request may take. The default is two minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    fn header_map(&self) -> Result<HeaderMap, ::http::Error> {
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        for (name, value) in &self.headers {
            let mut value = HeaderValue::try_from(value)?;
            value.set_sensitive(true);
            headers.try_insert(HeaderName::try_from(name)?, value)?;
        }
        Ok(headers)
    }

    async fn send(self) -> Result<(), PostHandoffError> {
        fn invalid(problem: impl ToString) -> PostHandoffError {
            PostHandoffError::Invalid(problem.to_string())
        }
        let url = tls::service_url(self.receiver, PATH).ok_or_else(|| {
            invalid(
                "the receiver must be https://host, or http:// on loopback, with no user or query",
            )
        })?;
        let headers = self.header_map().map_err(invalid)?;
        let body = serde_json::to_vec(self.payload).map_err(invalid)?;
        let client = tls::service_client(&url).map_err(invalid)?;
        let request = client.post(url).headers(headers).body(body);
        let response = request.timeout(self.timeout).send().await;
        let response =
            response.map_err(|error| PostHandoffError::Unanswered(tls::describe(error)))?;
        if !response.status().is_success() {
            return Err(PostHandoffError::Refused(response.status().as_u16()));
        }
        Ok(())
    }
}

impl<'a> IntoFuture for PostHandoff<'a> {
    type Output = Result<(), PostHandoffError>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.send())
    }
}

impl fmt::Debug for PostHandoff<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostHandoff")
            .field("payload", self.payload)
            .finish_non_exhaustive()
    }
}
