//! Sends one request to a model, and reads its reply or its stream.

use std::num::NonZeroUsize;
use std::time::Duration;

use reqwest::Method;
use secrecy::ExposeSecret as _;
use sse_core::{SseDecoder, SseEvent};

use super::encoded::Body;
use super::protocol::{Assembler as _, Protocol, Turn};
use super::retry::Advice;
use super::{Hosted, ModelError, ModelRequest};
use crate::REDACTED;
use crate::http::{HttpError, Response};

const MAX_EVENT: NonZeroUsize = NonZeroUsize::new(32 << 20).unwrap();
/// A stream has a limit on each wait, and this one on the whole.
const MAX_STREAM: Duration = Duration::from_secs(6 * 3600);

/// What decides whether a request that failed may go again.
#[derive(Default)]
pub(super) struct Attempt {
    /// The turn may yet be turned down, so its text is not streamed.
    pub(super) holds_text: bool,
    /// Text has reached the reader.
    pub(super) spoke: bool,
    pub(super) advice: Advice,
}

impl Attempt {
    fn emit(&mut self, request: &ModelRequest<'_>, text: &str) {
        if request.is_streaming() && !self.holds_text && !text.is_empty() {
            self.spoke = true;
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
        let secrets = request.http.secrets();
        let mut sent =
            request.http.request_to(Method::POST, Ok(self.url.clone())).headers(self.settings.headers.clone());
        if let Some(credential) = self.credential().await? {
            let key = credential.key.expose_secret();
            if self.fixed_key().is_none() {
                secrets.learn(key);
            }
            sent = sent.header(credential.header, [credential.scheme, key].concat());
        }
        let sent = sent.body(body.whole.clone()).record_body_as(body.new.clone());
        let response = match request.is_streaming() {
            true => self.in_time(sent.streamed().timeout(MAX_STREAM).send()).await?,
            false => sent.timeout(self.settings.timeout).send().await?,
        };
        let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
        if !response.status().is_success() {
            attempt.advice = Advice::of(response.headers());
            let status = response.status().as_u16();
            let id = header("x-request-id").or_else(|| header("request-id")).map(str::to_owned);
            let text = secrets.scrub_text(self.in_time(response.text()).await.unwrap_or_default());
            let mut error = ModelError::from_body(Some(status), &serde_json::from_str(&text).unwrap_or(text.into()));
            if let ModelError::Api { request_id, .. } = &mut error {
                *request_id = id;
            }
            return Err(error);
        }
        let is_whole = |kind: &str| kind.starts_with("application/json") || kind.starts_with("text/html");
        if request.is_streaming() && !header("content-type").is_some_and(is_whole) {
            return self.read_stream(request, response, attempt).await;
        }
        let body =
            if request.is_streaming() { self.in_time(response.bytes()).await? } else { response.bytes().await? };
        let turn = P::read(&secrets.scrub(&body))?;
        attempt.emit(request, &turn.reply.text);
        Ok(turn)
    }

    async fn read_stream(
        &self,
        request: &ModelRequest<'_>,
        mut response: Response,
        attempt: &mut Attempt,
    ) -> Result<Turn, ModelError> {
        let mut decoder = SseDecoder::with_limit(MAX_EVENT);
        let mut assembler = P::Stream::default();
        let mut text = |piece: &str| attempt.emit(request, piece);
        // Only the whole turn shows whether its pieces spell a secret.
        response.withhold(true);
        while let Some(mut chunk) = self.in_time(response.chunk()).await? {
            while let Some(event) = decoder.next(&mut chunk) {
                if let SseEvent::Message(event) = event
                    .map_err(|_| ModelError::malformed(format_args!("an event is larger than {MAX_EVENT} bytes")))?
                    && !event.data.trim().is_empty()
                    && assembler.feed(&request.http.secrets().scrub_text(event.data), &mut text)?
                {
                    let turn = assembler.finish();
                    let whole = turn.as_ref().ok().and_then(|turn| serde_json::to_string(&turn.items).ok());
                    // A last event may repeat the whole turn, and has been redacted by now.
                    let whole = whole.map(|whole| request.http.secrets().scrub_text(whole));
                    response.withhold(whole.is_none_or(|whole| whole.contains(REDACTED)));
                    // Reading the body's end, which is normally there already, lets the connection be used again.
                    let _ = tokio::time::timeout(Duration::from_millis(5), response.chunk()).await;
                    response.finish();
                    return turn;
                }
            }
        }
        assembler.finish()
    }

    async fn in_time<T>(&self, step: impl Future<Output = Result<T, HttpError>>) -> Result<T, HttpError> {
        let late = |_| HttpError::Timeout { url: self.url[..url::Position::AfterPath].to_owned() };
        tokio::time::timeout(self.settings.timeout, step).await.map_err(late)?
    }
}
