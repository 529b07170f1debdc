//! The client that all three APIs share: it sends, retries, and reads a reply or a stream.

use std::fmt;
use std::marker::PhantomData;
use std::mem::take;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use reqwest::Method;
use reqwest::header::{CONTENT_TYPE, HeaderValue};
use secrecy::{ExposeSecret as _, SecretString};
use sse_core::{SseDecoder, SseEvent};
use url::Url;

use super::protocol::{Assembler as _, Protocol, Turn, mend_arguments};
use super::retry::Advice;
use super::settings::Settings;
use super::{Model, ModelError, ModelRequest, ToolChoice};
use crate::http::{HttpError, Response};
use crate::record::{Endpoint, Json, Native, Reply};
use crate::{ConfigError, REDACTED};

const MAX_EVENT: NonZeroUsize = NonZeroUsize::new(32 << 20).unwrap();
/// A stream has a limit on each wait, and this one on the whole.
const MAX_STREAM: Duration = Duration::from_secs(6 * 3600);

/// A model behind an HTTP API. Use it as [`ChatCompletions`](super::ChatCompletions),
/// [`Responses`](super::Responses) or [`Anthropic`](super::Anthropic).
#[must_use]
pub struct Hosted<P> {
    url: Url,
    endpoint: Endpoint,
    /// Tells its own turns, which it echoes whole, from those of any other model.
    pub(super) origin: Arc<str>,
    key: Option<SecretString>,
    pub(super) settings: Settings,
    protocol: PhantomData<P>,
}

impl<P: Protocol> Hosted<P> {
    /// A model at this base URL, such as `https://api.openai.com/v1` or `https://api.anthropic.com`.
    pub fn new(base_url: &str, model: impl Into<String>) -> Result<Self, ConfigError> {
        let invalid =
            || ConfigError::new("a model's base URL is http(s)://host[:port]/path, with no user or password in it");
        let mut url = Url::parse(base_url.trim())
            .ok()
            .filter(|url| url.username().is_empty() && url.password().is_none())
            .ok_or_else(invalid)?;
        // People give the base with and without the parts that the API's path starts with.
        let base = url.path().trim_end_matches('/');
        let base = base
            .strip_suffix(P::PATH)
            .or_else(|| base.strip_suffix("/v1").filter(|_| P::PATH.starts_with("/v1")))
            .unwrap_or(base);
        url.set_path(&format!("{base}{}", P::PATH));
        let endpoint = Endpoint::exact("POST", &url).map_err(|_| invalid())?;
        let mut settings = Settings::new(model.into());
        settings.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        P::HEADERS
            .iter()
            .for_each(|(name, value)| drop(settings.headers.insert(*name, HeaderValue::from_static(value))));
        let origin = format!("{} {}", settings.model, &url[..url::Position::AfterPath]).into();
        Ok(Self { url, endpoint, origin, key: None, settings, protocol: PhantomData })
    }

    /// A model at `OPENAI_BASE_URL` with `OPENAI_API_KEY`, or for Anthropic `ANTHROPIC_BASE_URL` and
    /// `ANTHROPIC_API_KEY`. Without a base URL it is the vendor's own, and the key must be set.
    pub fn from_env(model: impl Into<String>) -> Result<Self, ConfigError> {
        let (hosted, key) = match crate::env(P::BASE_URL_VARIABLE) {
            Some(base_url) => (Self::new(&base_url, model)?, crate::env(P::KEY_VARIABLE)),
            None => (Self::new(P::DEFAULT_BASE_URL, model)?, Some(crate::required_env(P::KEY_VARIABLE)?)),
        };
        Ok(Self { key: key.map(Into::into), ..hosted })
    }

    /// The API key.
    pub fn api_key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into().trim().into()), ..self }
    }

    async fn attempt(
        &self,
        request: &ModelRequest<'_>,
        body: &(Bytes, Bytes),
        advice: &mut Advice,
        spoke: &mut bool,
    ) -> Result<Turn, ModelError> {
        let mut sent =
            request.http.request_to(Method::POST, Ok(self.url.clone())).headers(self.settings.headers.clone());
        if let Some(key) = &self.key {
            sent = sent.header(P::KEY_HEADER.0, [P::KEY_HEADER.1, key.expose_secret()].concat());
        }
        let sent = sent.body(body.0.clone()).record_body_as(body.1.clone());
        let response = match request.is_streaming() {
            true => self.in_time(sent.streamed().timeout(MAX_STREAM).send()).await?,
            false => sent.timeout(self.settings.timeout).send().await?,
        };
        let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
        let secrets = request.http.secrets();
        if !response.status().is_success() {
            *advice = Advice::of(response.headers());
            let (status, id) = (
                response.status().as_u16(),
                header("x-request-id").or_else(|| header("request-id")).map(str::to_owned),
            );
            let text = secrets.scrub_text(self.in_time(response.text()).await.unwrap_or_default());
            let mut error = ModelError::from_body(Some(status), &serde_json::from_str(&text).unwrap_or(text.into()));
            if let ModelError::Api { request_id, .. } = &mut error {
                *request_id = id;
            }
            return Err(error);
        }
        let is_whole = |kind: &str| kind.starts_with("application/json") || kind.starts_with("text/html");
        if request.is_streaming() && !header("content-type").is_some_and(is_whole) {
            return self.read_stream(request, response, spoke).await;
        }
        let body =
            if request.is_streaming() { self.in_time(response.bytes()).await? } else { response.bytes().await? };
        P::read(&secrets.scrub(&body)).inspect(|turn| request.emit(&turn.reply.text))
    }

    async fn read_stream(
        &self,
        request: &ModelRequest<'_>,
        mut response: Response,
        spoke: &mut bool,
    ) -> Result<Turn, ModelError> {
        let (mut decoder, mut assembler) = (SseDecoder::with_limit(MAX_EVENT), P::Stream::default());
        let mut text = |piece: &str| {
            *spoke |= !piece.is_empty();
            request.emit(piece);
        };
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

    fn finish(&self, request: &ModelRequest<'_>, Turn { mut reply, items }: Turn) -> Result<Reply, ModelError> {
        // Some servers call a turn complete when the cap cut its last call short.
        let at_cap = self.settings.max_tokens.is_some_and(|cap| reply.usage.output_tokens >= cap.into());
        if at_cap && reply.calls.last().is_some_and(|call| mend_arguments(&call.arguments).is_some()) {
            return Err(ModelError::Truncated("it reached the token cap inside a call".into()));
        }
        let origin = if P::is_bound(&items) { self.bound_origin(request) } else { &self.origin }.clone();
        let mut turn = Json::encode(&items).map_err(ModelError::malformed)?;
        // A secret that came in pieces is whole only now.
        if request.is_streaming() {
            let secrets = request.http.secrets();
            let texts = reply.calls.iter_mut().flat_map(|call| [&mut call.name, &mut call.arguments]);
            texts.chain([&mut reply.text]).for_each(|text| *text = secrets.scrub_text(take(text)));
            turn = secrets.scrub_json(turn);
        }
        reply.native = Some(Native { origin, turn });
        Ok(reply)
    }
}

impl<P: Protocol> Model for Hosted<P> {
    fn name(&self) -> &str {
        &self.settings.model
    }

    async fn respond(&self, mut request: ModelRequest<'_>) -> Result<Reply, ModelError> {
        if let ToolChoice::Tool(name) = &self.settings.tool_choice
            && request.first_turn
            && request.tools.get(name).is_none()
        {
            let agent = request.agent;
            return Err(ModelError::other(format!("`tool_choice` names `{name}`, which is not a tool of `{agent}`")));
        }
        let (body, mut retry) = (self.encode(&mut request), 0);
        loop {
            let (mut advice, mut spoke) = (Advice::default(), false);
            let error = match self.attempt(&request, &body, &mut advice, &mut spoke).await {
                Ok(turn) => return self.finish(&request, turn),
                Err(error) => error,
            };
            // Once text has reached the reader, starting over would repeat it.
            match advice.wait(&error, retry).filter(|_| retry < self.settings.retries && !spoke) {
                Some(wait) => tokio::time::sleep(wait).await,
                None => return Err(advice.explain(error)),
            }
            retry += 1;
        }
    }

    fn provider(&self) -> &str {
        P::PROVIDER
    }

    fn endpoints(&self) -> Vec<Endpoint> {
        vec![self.endpoint.clone()]
    }

    fn secrets(&self) -> Vec<&str> {
        self.key.iter().map(|key| key.expose_secret()).collect()
    }
}

impl<P> Clone for Hosted<P> {
    fn clone(&self) -> Self {
        let (url, endpoint, origin, key) =
            (self.url.clone(), self.endpoint.clone(), self.origin.clone(), self.key.clone());
        Self { url, endpoint, origin, key, settings: self.settings.clone(), protocol: PhantomData }
    }
}

impl<P> fmt::Debug for Hosted<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Hosted({} at {})", self.settings.model, self.endpoint)
    }
}
