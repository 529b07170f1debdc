//! Requests to the backend: credentials, retries and polling.

use std::time::Duration;

use ::http::header::{AUTHORIZATION, CONTENT_TYPE, HeaderName, HeaderValue};
use ::http::{Method, StatusCode};
use backon::{ExponentialBuilder, Retryable as _};
use secrecy::ExposeSecret as _;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::Url;

use super::{Credential, ProvablyError, Scheme};
use crate::{ConfigError, REDACTED, tls};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const RETRIES: usize = 3;
const MAX_REPLY: usize = 64 << 20;
const MAX_DESCRIPTION: usize = 300;

#[derive(Clone)]
pub(super) struct Backend {
    client: reqwest::Client,
    /// Where the organisation's routes start.
    base: Url,
    org: String,
    credential: Credential,
}

impl Backend {
    pub(super) fn new(
        origin: &str,
        org: &str,
        credential: Credential,
    ) -> Result<Self, ConfigError> {
        let mut base = tls::service_url(origin, "api/v1/organizations").ok_or_else(|| {
            ConfigError::new(
                "Provably's origin must be https://host, or http:// on loopback, with no user or query; \
                 check PROVABLY_RUST_BE_URL",
            )
        })?;
        let org = org.trim();
        if org.trim_matches('.').is_empty() {
            return Err(ConfigError::new(
                "Provably needs the organisation's id; set PROVABLY_ORG_ID",
            ));
        }
        if let Ok(mut path) = base.path_segments_mut() {
            path.push(org);
        }
        Ok(Self {
            client: tls::service_client(&base)?,
            base,
            org: org.into(),
            credential,
        })
    }

    pub(super) fn org(&self) -> &str {
        &self.org
    }

    /// The same backend, for the routes that take an integration's key.
    pub(super) fn with(&self, credential: Credential) -> Self {
        Self {
            credential,
            ..self.clone()
        }
    }

    /// `None` if there is no such thing.
    pub(super) async fn find<T: DeserializeOwned>(
        &self,
        path: &str,
    ) -> Result<Option<T>, ProvablyError> {
        retried(|| self.send(Method::GET, path, None)).await
    }

    pub(super) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, ProvablyError> {
        self.find(path).await?.ok_or_else(|| absent(path))
    }

    /// For a request that does no harm if it arrives twice.
    pub(super) async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &Value,
    ) -> Result<T, ProvablyError> {
        retried(|| self.create(path, body)).await
    }

    /// For a request that makes something, and so is sent once.
    pub(super) async fn create<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &Value,
    ) -> Result<T, ProvablyError> {
        self.send(Method::POST, path, Some(body))
            .await?
            .ok_or_else(|| absent(path))
    }

    async fn send<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Option<T>, ProvablyError> {
        let unavailable = |error| ProvablyError::Unavailable(tls::describe(error));
        let (name, value) = self.credential.header()?;
        let mut request = self
            .client
            .request(method.clone(), format!("{}/{path}", self.base));
        request = request
            .header(name, value)
            .header(CONTENT_TYPE, "application/json")
            .timeout(REQUEST_TIMEOUT);
        if let Some(body) = body {
            request = request.body(body.to_string());
        }
        let response = request.send().await.map_err(unavailable)?;
        let status = response.status();
        let reply = tls::read_within(response, MAX_REPLY)
            .await
            .map_err(unavailable)?;
        let reply = reply.ok_or_else(|| {
            ProvablyError::Backend(format!("sent more than the limit of {MAX_REPLY} bytes"))
        })?;
        if status.is_success() {
            // A route that has nothing to say may answer with no body, or with plain text.
            let is_json = serde_json::from_slice::<serde::de::IgnoredAny>(&reply).is_ok();
            // serde's own message may quote the reply, and so a key.
            return serde_json::from_slice(if is_json { &reply } else { b"{}" })
                .map(Some)
                .map_err(|_| {
                    ProvablyError::Backend(format!(
                        "answered {method} {path} in a form that toolgate does not know"
                    ))
                });
        }
        let password = body.and_then(|body| body["password"].as_str());
        let problem = format!(
            "answered {status} to {method} {path}{}",
            self.description(&reply, password)
        );
        match status {
            StatusCode::NOT_FOUND => Ok(None),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                Err(ProvablyError::Backend(format!(
                    "{problem}; check the organisation's id, and the API key or access token, which may have expired"
                )))
            }
            _ if matches!(status.as_u16(), 408 | 429 | 500..) => {
                Err(ProvablyError::Unavailable(format!("it {problem}")))
            }
            _ => Err(ProvablyError::Backend(problem)),
        }
    }

    fn description(&self, reply: &[u8], password: Option<&str>) -> String {
        #[derive(Deserialize)]
        struct Refusal {
            description: String,
        }
        let Ok(Refusal { mut description }) = serde_json::from_slice(reply) else {
            return String::new();
        };
        if let Some(password) = password {
            description = description.replace(password, REDACTED);
        }
        format!(" ({})", self.quote(description))
    }

    /// The backend's own words, fit for a message.
    pub(super) fn quote(&self, words: String) -> String {
        let words = words.replace(self.credential.secret.expose_secret(), REDACTED);
        words
            .chars()
            .take(MAX_DESCRIPTION)
            .flat_map(char::escape_debug)
            .collect()
    }
}

impl Credential {
    fn header(&self) -> Result<(HeaderName, HeaderValue), ProvablyError> {
        let (name, scheme) = match self.scheme {
            Scheme::Bearer => (AUTHORIZATION, "Bearer "),
            Scheme::ApiKey => (HeaderName::from_static("x-api-key"), ""),
        };
        let mut value = HeaderValue::try_from(format!("{scheme}{}", self.secret.expose_secret()))
            .map_err(|_| {
            ProvablyError::Setup(
                "Provably's key or token has a control character; copy it again".into(),
            )
        })?;
        value.set_sensitive(true);
        Ok((name, value))
    }
}

fn absent(path: &str) -> ProvablyError {
    ProvablyError::Backend(format!(
        "has nothing at {path}; check the origin and the organisation's id"
    ))
}

async fn retried<T, F>(request: impl FnMut() -> F) -> Result<T, ProvablyError>
where
    F: Future<Output = Result<T, ProvablyError>>,
{
    let waits = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(250))
        .with_max_times(RETRIES);
    let is_transient = |error: &_| matches!(error, ProvablyError::Unavailable(_));
    request
        .retry(waits.with_jitter())
        .sleep(tokio::time::sleep)
        .when(is_transient)
        .await
}

/// Asks until there is an answer, less often as time goes on. The caller bounds it.
pub(super) async fn poll<T, F>(mut attempt: impl FnMut() -> F) -> Result<T, ProvablyError>
where
    F: Future<Output = Result<Option<T>, ProvablyError>>,
{
    let waits = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(50))
        .with_max_delay(Duration::from_secs(1));
    let mut waits = backon::BackoffBuilder::build(waits.without_max_times());
    loop {
        if let Some(answer) = attempt().await? {
            return Ok(answer);
        }
        tokio::time::sleep(waits.next().unwrap_or_default()).await;
    }
}
