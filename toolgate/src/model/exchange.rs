//! Sends one request to a model, and reads its reply or its stream.

use std::num::NonZeroUsize;
use std::time::Duration;

use reqwest::Method;
use secrecy::ExposeSecret as _;
use sse_core::{SseDecoder, SseEvent};

use super::body::Body;
use super::error::ModelError;
use super::hosted::Hosted;
use super::protocol::{Assembler as _, Protocol, Turn};
use super::request::ModelRequest;
use super::retry::RetryAdvice;
use crate::REDACTED;
use crate::http::{HttpError, RequestBuilder, Response};
use crate::record::Secrets;

const MAX_EVENT: NonZeroUsize = NonZeroUsize::new(32 << 20).unwrap();
/// A stream has a limit on each wait, and this one on the whole.
const MAX_STREAM: Duration = Duration::from_secs(6 * 3600);

/// What decides whether a request that failed may go again.
#[derive(Default)]
pub(super) struct Attempt {
    /// The turn may yet be turned down, so its text is not streamed.
    pub(super) holds_text: bool,
    /// Text has reached the reader.
    pub(super) has_emitted_text: bool,
    pub(super) advice: RetryAdvice,
}

impl Attempt {
    fn emit(&mut self, request: &ModelRequest<'_>, text: &str) {
        if request.is_streaming() && !self.holds_text && !text.is_empty() {
            self.has_emitted_text = true;
            request.emit(text);
        }
    }
}

impl<P: Protocol> Hosted<P> {
    pub(super) async fn send(
        &self,
        request: &ModelRequest<'_>,
        body: &Body,
        attempt: &mut Attempt,
    ) -> Result<Turn, ModelError> {
        let http_request = self.http_request(request, body).await?;
        let response = if request.is_streaming() {
            self.with_timeout(http_request.streamed().timeout(MAX_STREAM).send())
                .await?
        } else {
            http_request.timeout(self.settings.timeout).send().await?
        };
        if !response.status().is_success() {
            attempt.advice = RetryAdvice::of(response.headers());
            return Err(self.read_error(request, response).await);
        }
        // A server may answer a request for a stream with a whole reply, or with a page.
        let is_whole = header(&response, "content-type").is_some_and(|kind| {
            kind.starts_with("application/json") || kind.starts_with("text/html")
        });
        if request.is_streaming() && !is_whole {
            return self.read_stream(request, response, attempt).await;
        }
        let body = if request.is_streaming() {
            self.with_timeout(response.bytes()).await?
        } else {
            response.bytes().await?
        };
        let turn = P::read(&request.http.secrets().scrub(&body))?;
        attempt.emit(request, &turn.reply.text);
        Ok(turn)
    }

    async fn http_request(
        &self,
        request: &ModelRequest<'_>,
        body: &Body,
    ) -> Result<RequestBuilder, ModelError> {
        let mut builder = request
            .http
            .request_to(Method::POST, Ok(self.url.clone()))
            .headers(self.settings.headers.clone());
        if let Some(credential) = self.credential().await? {
            let key = credential.key.expose_secret();
            // The runner knows a fixed key already, through `Model::secrets`.
            if self.fixed_key().is_none() {
                request.http.secrets().learn(key);
            }
            builder = builder.header(credential.header, [credential.scheme, key].concat());
        }
        Ok(builder
            .body(body.whole.clone())
            .record_body_as(body.new.clone()))
    }

    async fn read_error(&self, request: &ModelRequest<'_>, response: Response) -> ModelError {
        let status = response.status().as_u16();
        let id = header(&response, "x-request-id")
            .or_else(|| header(&response, "request-id"))
            .map(str::to_owned);
        let text = self.with_timeout(response.text()).await.unwrap_or_default();
        let text = request.http.secrets().scrub_text(text);
        let body = serde_json::from_str(&text).unwrap_or(text.into());
        let mut error = ModelError::from_body(Some(status), &body);
        if let ModelError::Api { request_id, .. } = &mut error {
            *request_id = id;
        }
        error
    }

    async fn read_stream(
        &self,
        request: &ModelRequest<'_>,
        mut response: Response,
        attempt: &mut Attempt,
    ) -> Result<Turn, ModelError> {
        let secrets = request.http.secrets();
        let mut decoder = SseDecoder::with_limit(MAX_EVENT);
        let mut assembler = P::Stream::default();
        let mut emit = |piece: &str| attempt.emit(request, piece);
        // Only the whole turn shows whether its pieces spell a secret.
        response.withhold(true);
        while let Some(mut chunk) = self.with_timeout(response.chunk()).await? {
            while let Some(event) = decoder.next(&mut chunk) {
                let event = event.map_err(|_| {
                    ModelError::malformed(format_args!("an event is larger than {MAX_EVENT} bytes"))
                })?;
                let SseEvent::Message(event) = event else {
                    continue;
                };
                if event.data.trim().is_empty() {
                    continue;
                }
                let is_last = assembler.feed(&secrets.scrub_text(event.data), &mut emit)?;
                if is_last {
                    let turn = assembler.finish();
                    let may_hold_secret = turn
                        .as_ref()
                        .map_or(true, |turn| may_hold_secret(turn, secrets));
                    response.withhold(may_hold_secret);
                    // Reading the body's end, which is normally there already, lets the connection be used again.
                    let _ = tokio::time::timeout(Duration::from_millis(5), response.chunk()).await;
                    response.finish();
                    return turn;
                }
            }
        }
        assembler.finish()
    }

    async fn with_timeout<T>(
        &self,
        step: impl Future<Output = Result<T, HttpError>>,
    ) -> Result<T, HttpError> {
        let late = |_| HttpError::Timeout {
            url: self.url[..url::Position::AfterPath].to_owned(),
        };
        tokio::time::timeout(self.settings.timeout, step)
            .await
            .map_err(late)?
    }
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// A last event may repeat the whole turn, and has been redacted by now. So the mark of a redaction counts too.
fn may_hold_secret(turn: &Turn, secrets: &Secrets) -> bool {
    match serde_json::to_string(&turn.items) {
        Ok(whole) => secrets.scrub_text(whole).contains(REDACTED),
        Err(_) => true,
    }
}
