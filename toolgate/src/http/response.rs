//! A response, whose body is recorded as it is read.

use std::fmt;

use ::http::StatusCode;
use ::http::header::HeaderMap;
use bytes::Bytes;
use futures_util::Stream;
use futures_util::stream::try_unfold;
use serde::de::DeserializeOwned;
use url::Url;

use super::HttpError;
use super::exchange::{Exchange, MAX_KEPT};
use crate::record::Ending;

/// When a response's body is read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reading {
    /// A small body at once, so that it is on record even if the caller only looks at the status.
    Ahead,
    /// Only as the caller asks for it.
    OnDemand,
}

/// The answer to a request. Its methods are those of reqwest's.
///
/// # Errors
///
/// Reading the body fails if the connection breaks, the request's time runs out, the body passes the client's
/// `max_response_bytes`, or the tool's call has ended.
pub struct Response {
    inner: reqwest::Response,
    exchange: Exchange,
    limit: u64,
    received: u64,
    /// A body that was read ahead, and not yet handed over.
    ahead: Option<Bytes>,
    /// How the body ended, once it has.
    ended: Option<Result<(), HttpError>>,
}

impl Response {
    pub(super) async fn new(
        inner: reqwest::Response,
        exchange: Exchange,
        limit: u64,
        reading: Reading,
    ) -> Result<Self, HttpError> {
        let length = inner.content_length();
        let mut response = Self {
            inner,
            exchange,
            limit,
            received: 0,
            ahead: None,
            ended: None,
        };
        match length {
            Some(length) if length > limit => return Err(response.too_large()),
            Some(length) if reading == Reading::Ahead && length <= MAX_KEPT as u64 => {
                let body = response.read_all().await?;
                if !body.is_empty() {
                    response.ahead = Some(body);
                }
            }
            _ => {}
        }
        Ok(response)
    }

    /// The status.
    pub fn status(&self) -> StatusCode {
        self.inner.status()
    }

    /// The headers.
    pub fn headers(&self) -> &HeaderMap {
        self.inner.headers()
    }

    /// The URL that answered, after any redirects.
    pub fn url(&self) -> &Url {
        self.inner.url()
    }

    /// Turns a 4xx or 5xx status into an error.
    pub fn error_for_status(self) -> Result<Self, HttpError> {
        match self.status() {
            status if status.is_client_error() || status.is_server_error() => {
                Err(HttpError::Status {
                    url: self.exchange.url.clone(),
                    status,
                })
            }
            _ => Ok(self),
        }
    }

    /// The next piece of the body, or `None` at its end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, HttpError> {
        if let Some(ended) = &self.ended {
            ended.clone()?;
            return Ok(self.ahead.take());
        }
        let chunk = self.receive().await;
        if !matches!(chunk, Ok(Some(_))) {
            self.exchange.end(Ending::Complete);
            self.ended = Some(chunk.clone().map(drop));
        }
        chunk
    }

    async fn receive(&mut self) -> Result<Option<Bytes>, HttpError> {
        let Some(chunk) = self
            .inner
            .chunk()
            .await
            .map_err(|error| self.exchange.transport_failed(error))?
        else {
            return Ok(None);
        };
        self.received += chunk.len() as u64;
        if self.received > self.limit {
            return Err(self.too_large());
        }
        self.exchange.received(&chunk)?;
        Ok(Some(chunk))
    }

    fn too_large(&self) -> HttpError {
        self.exchange.fail(HttpError::TooLarge {
            url: self.exchange.url.clone(),
            limit: self.limit,
        })
    }

    async fn read_all(&mut self) -> Result<Bytes, HttpError> {
        let Some(first) = self.chunk().await? else {
            return Ok(Bytes::new());
        };
        // Most bodies come in one chunk, which is then not copied.
        let Some(second) = self.chunk().await? else {
            return Ok(first);
        };
        let mut body = [first, second].concat();
        while let Some(chunk) = self.chunk().await? {
            body.extend_from_slice(&chunk);
        }
        Ok(body.into())
    }

    /// The body, piece by piece.
    pub fn bytes_stream(
        self,
    ) -> impl Stream<Item = Result<Bytes, HttpError>> + Send + Unpin + 'static {
        Box::pin(try_unfold(self, |mut response| async move {
            Ok(response.chunk().await?.map(|chunk| (chunk, response)))
        }))
    }

    /// The whole body.
    pub async fn bytes(mut self) -> Result<Bytes, HttpError> {
        self.read_all().await
    }

    /// The whole body as UTF-8, with anything else replaced.
    pub async fn text(self) -> Result<String, HttpError> {
        Ok(String::from_utf8_lossy(&self.bytes().await?).into_owned())
    }

    /// The whole body as JSON.
    pub async fn json<T: DeserializeOwned>(mut self) -> Result<T, HttpError> {
        serde_json::from_slice(&self.read_all().await?).map_err(|error| HttpError::Decode {
            url: self.exchange.url.clone(),
            cause: self.exchange.scrub(error.to_string()),
        })
    }

    /// Has only the body's size recorded, or takes that back.
    ///
    /// Redaction cannot find a secret that is spread over events.
    pub(crate) fn withhold(&self, withheld: bool) {
        self.exchange.withhold(withheld);
    }

    /// Records the body as whole, for a stream whose own last event has come.
    pub(crate) fn finish(self) {
        self.exchange.end(Ending::Complete);
    }
}

impl fmt::Debug for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Response")
            .field("url", &self.exchange.url)
            .field("status", &self.status())
            .finish_non_exhaustive()
    }
}
