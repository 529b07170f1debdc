//! The client that all three APIs share: where it is, and what a user can set on it.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::RwLock;
use reqwest::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use secrecy::SecretString;
use serde_json::Value;
use url::Url;

use super::error::ModelError;
use super::protocol::Protocol;
use super::provider::Provider;
use super::settings::{RESERVED_FIELDS, Settings, ToolChoice};
use super::workarounds::Workarounds;
use crate::ConfigError;
use crate::record::Endpoint;

type Fetch = dyn Fn() -> BoxFuture<'static, Result<String, ModelError>> + Send + Sync;

#[derive(Clone)]
pub(super) enum Key {
    Fixed(SecretString),
    Fetched(Arc<Fetch>),
}

/// A model behind an HTTP API. Use it as [`Responses`](crate::Responses), [`Anthropic`](crate::Anthropic) or
/// [`ChatCompletions`](crate::ChatCompletions).
#[must_use]
pub struct Hosted<P> {
    pub(super) url: Url,
    pub(super) endpoint: Endpoint,
    pub(super) provider: Provider,
    /// Tells its own turns, which it echoes whole, from those of any other model.
    pub(super) origin: Arc<str>,
    pub(super) key: Option<Key>,
    pub(super) settings: Settings,
    /// Clones share them, since they ask the same model.
    pub(super) workarounds: Arc<RwLock<Arc<Workarounds>>>,
    protocol: PhantomData<P>,
}

impl<P: Protocol> Hosted<P> {
    /// A model at this base URL, such as `https://api.openai.com/v1` or `https://api.anthropic.com`.
    ///
    /// # Errors
    ///
    /// The URL is not an HTTP or HTTPS one, or has a user or a password in it.
    pub fn new(base_url: &str, model: impl Into<String>) -> Result<Self, ConfigError> {
        let invalid = || {
            ConfigError::new(
                "a model's base URL is http(s)://host[:port]/path, with no user or password in it",
            )
        };
        let mut url = Url::parse(base_url.trim())
            .ok()
            .filter(|url| url.username().is_empty() && url.password().is_none())
            .ok_or_else(invalid)?;
        let provider = Provider::at(&url);
        url.set_path(&api_path::<P>(url.path(), provider));
        let endpoint = Endpoint::exact("POST", &url).map_err(|_| invalid())?;
        let mut settings = Settings::new(model.into(), P::DEFAULT_TIMEOUT);
        settings
            .headers
            .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        for (name, value) in P::HEADERS {
            settings
                .headers
                .insert(*name, HeaderValue::from_static(value));
        }
        let origin = format!("{} {}", settings.model, &url[..url::Position::AfterPath]).into();
        let workarounds = Arc::default();
        let hosted = Self {
            url,
            endpoint,
            provider,
            origin,
            key: None,
            settings,
            workarounds,
            protocol: PhantomData,
        };
        Ok(hosted.served_by(provider))
    }

    /// Names the provider, where the URL does not tell.
    pub(super) fn served_by(self, provider: Provider) -> Self {
        let workarounds = Workarounds::known_for(provider, &self.settings.model);
        Self {
            provider,
            workarounds: Arc::new(RwLock::new(Arc::new(workarounds))),
            ..self
        }
    }

    /// The sampling temperature. None is sent by default.
    pub fn temperature(mut self, temperature: f64) -> Self {
        self.settings.temperature = Some(temperature);
        self
    }

    /// The most tokens that one turn may write. Anthropic needs a cap, and gets 32,000 by default.
    pub fn max_tokens(mut self, cap: u32) -> Self {
        self.settings.max_tokens = Some(cap);
        self
    }

    /// Whether it must call a tool.
    pub fn tool_choice(mut self, choice: ToolChoice) -> Self {
        self.settings.tool_choice = choice;
        self
    }

    /// How hard it reasons, in the provider's words, such as `low` or `high`.
    pub fn reasoning_effort(mut self, effort: impl Into<String>) -> Self {
        self.settings.reasoning_effort = Some(effort.into());
        self
    }

    /// Whether to ask the provider to enforce the schemas that it can. This is on by default.
    pub fn strict(mut self, strict: bool) -> Self {
        self.settings.strict = strict;
        self
    }

    /// How long to wait for a reply, or in a stream for its next piece. The default is ten minutes, and twenty
    /// for Anthropic.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// How many times a request that failed in passing is sent again. The default is two.
    pub fn retries(mut self, retries: u32) -> Self {
        self.settings.retries = retries;
        self
    }

    /// Sends a header with every request.
    ///
    /// # Errors
    ///
    /// HTTP does not allow the name or the value.
    pub fn header(mut self, name: &str, value: &str) -> Result<Self, ConfigError> {
        let invalid = || {
            ConfigError::new(format!(
                "the header {name:?} has a name or value that HTTP does not allow"
            ))
        };
        let header_name: HeaderName = name.parse().map_err(|_| invalid())?;
        let header_value: HeaderValue = value.parse().map_err(|_| invalid())?;
        self.settings.headers.insert(header_name, header_value);
        Ok(self)
    }

    /// Adds a field to every request's body, or replaces one.
    ///
    /// # Errors
    ///
    /// The field carries the conversation, or would give the provider tools that run outside the gate.
    pub fn body_field(mut self, name: &str, value: impl Into<Value>) -> Result<Self, ConfigError> {
        if RESERVED_FIELDS.contains(&name) {
            return Err(ConfigError::new(format!(
                "the body field `{name}` is toolgate's: it would change the recorded conversation, or run tools outside the gate"
            )));
        }
        self.settings
            .body_fields
            .insert(name.to_owned(), value.into());
        Ok(self)
    }
}

/// The whole path of the API. People give the base with and without the parts that the API's own path starts with.
fn api_path<P: Protocol>(base: &str, provider: Provider) -> String {
    let mut base = base.trim_end_matches('/');
    if base.is_empty() && provider == Provider::Azure && P::VENDOR == Provider::OpenAi {
        base = "/openai/v1";
    }
    if let Some(shorter) = base.strip_suffix(P::PATH) {
        base = shorter;
    } else if P::PATH.starts_with("/v1") {
        base = base.strip_suffix("/v1").unwrap_or(base);
    }
    format!("{base}{}", P::PATH)
}

impl<P> Clone for Hosted<P> {
    fn clone(&self) -> Self {
        Self {
            url: self.url.clone(),
            endpoint: self.endpoint.clone(),
            provider: self.provider,
            origin: self.origin.clone(),
            key: self.key.clone(),
            settings: self.settings.clone(),
            workarounds: self.workarounds.clone(),
            protocol: PhantomData,
        }
    }
}

impl<P> fmt::Debug for Hosted<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Hosted({} at {})", self.settings.model, self.endpoint)
    }
}
