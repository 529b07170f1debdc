//! The client that all three APIs share: it asks for a turn until it has one, or there is no use in asking again.

use std::fmt;
use std::marker::PhantomData;
use std::mem::take;
use std::sync::Arc;

use parking_lot::RwLock;
use reqwest::header::{CONTENT_TYPE, HeaderValue};
use url::Url;

use super::concessions::Concessions;
use super::exchange::Attempt;
use super::key::Key;
use super::plan::Plan;
use super::protocol::{Protocol, Turn};
use super::provider::Provider;
use super::settings::Settings;
use super::wire::Dialect;
use super::{Model, ModelError, ModelRequest, ToolChoice, arguments};
use crate::record::{Endpoint, Json, Native, Reply};
use crate::{ConfigError, ToolSpec, env, required_env};

/// A model behind an HTTP API. Use it as [`Responses`](super::Responses), [`Anthropic`](super::Anthropic) or
/// [`ChatCompletions`](super::ChatCompletions).
#[must_use]
pub struct Hosted<P> {
    pub(super) url: Url,
    endpoint: Endpoint,
    pub(super) provider: Provider,
    /// Tells its own turns, which it echoes whole, from those of any other model.
    pub(super) origin: Arc<str>,
    pub(super) key: Option<Key>,
    pub(super) settings: Settings,
    /// Clones share them, since they ask the same model.
    concessions: Arc<RwLock<Arc<Concessions>>>,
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
        let provider = Provider::at(&url);
        // People give the base with and without the parts that the API's path starts with.
        let base = match url.path().trim_end_matches('/') {
            "" if provider == Provider::Azure && P::VENDOR == Provider::OpenAi => "/openai/v1",
            base => base,
        };
        let base = base
            .strip_suffix(P::PATH)
            .or_else(|| base.strip_suffix("/v1").filter(|_| P::PATH.starts_with("/v1")))
            .unwrap_or(base);
        url.set_path(&format!("{base}{}", P::PATH));
        let endpoint = Endpoint::exact("POST", &url).map_err(|_| invalid())?;
        let mut settings = Settings::new(model.into(), P::DEFAULT_TIMEOUT);
        settings.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        for (name, value) in P::HEADERS {
            settings.headers.insert(*name, HeaderValue::from_static(value));
        }
        let origin = format!("{} {}", settings.model, &url[..url::Position::AfterPath]).into();
        let concessions = Arc::default();
        let hosted = Self { url, endpoint, provider, origin, key: None, settings, concessions, protocol: PhantomData };
        Ok(hosted.served_by(provider))
    }

    /// A model at `OPENAI_BASE_URL` with `OPENAI_API_KEY`, or for Anthropic `ANTHROPIC_BASE_URL` and
    /// `ANTHROPIC_API_KEY`. Without a base URL it is the vendor's own, and the key must be set.
    pub fn from_env(model: impl Into<String>) -> Result<Self, ConfigError> {
        Self::from_variables(P::VENDOR, model.into())
    }

    pub(super) fn from_variables(provider: Provider, model: String) -> Result<Self, ConfigError> {
        let (url_variable, key_variable) = provider.variables();
        let (base_url, key) = match provider.base_url() {
            Some(usual) if env(url_variable).is_none() => (usual.to_owned(), Some(required_env(key_variable)?)),
            _ => (required_env(url_variable)?, env(key_variable)),
        };
        let hosted = Self::new(&base_url, model)?.api_key(key.unwrap_or_default());
        match provider {
            // Their variables lead to any server that speaks the API.
            Provider::OpenAi | Provider::Anthropic | Provider::Compatible => hosted.checked(),
            _ => hosted.served_by(provider).checked(),
        }
    }

    /// Names the provider, where the URL does not tell.
    pub(super) fn served_by(self, provider: Provider) -> Self {
        let concessions = Concessions::known_for(provider, &self.settings.model);
        Self { provider, concessions: Arc::new(RwLock::new(Arc::new(concessions))), ..self }
    }

    fn plan<'a>(&'a self, concessions: &'a Arc<Concessions>) -> Plan<'a, P> {
        Plan { settings: &self.settings, concessions, provider: self.provider, protocol: PhantomData }
    }

    fn check_tool_count(&self, count: usize) -> Result<(), ConfigError> {
        match P::max_tools(self.provider) {
            Some(limit) if count > limit => Err(ConfigError::new(format!(
                "the model `{}` takes at most {limit} tools, and is given {count}; give it fewer, or share them among \
                 agents with `handoff` or `agent_tool`",
                self.settings.model
            ))),
            _ => Ok(()),
        }
    }

    /// [`Model::validate`] has not been called if a model of the user's own wraps this one.
    fn check_request(&self, request: &ModelRequest<'_>) -> Result<(), ConfigError> {
        self.check_transport()?;
        self.check_tool_count(request.tools.all().len())?;
        match &self.settings.tool_choice {
            ToolChoice::Tool(name) if request.first_turn && request.tools.get(name).is_none() => Err(ConfigError::new(
                format!("`tool_choice` names `{name}`, which is not a tool of `{}`", request.agent),
            )),
            _ => Ok(()),
        }
    }

    /// Points out that the server may want the other of OpenAI's two APIs.
    fn explain(&self, mut error: ModelError) -> ModelError {
        if let ModelError::Api { status, message, .. } = &mut error {
            if message.contains("use /v1/responses") {
                *message += " (in toolgate, use `Responses` in place of `ChatCompletions`)";
            } else if *status == Some(404) && self.provider == Provider::Compatible && P::PATH == "/responses" {
                *message += " (if the server has only Chat Completions, use `ChatCompletions`, or `chat:NAME` by name)";
            }
        }
        error
    }

    fn finish(&self, plan: &Plan<'_, P>, request: &ModelRequest<'_>, turn: Turn) -> Result<Reply, ModelError> {
        let Turn { mut reply, items } = turn;
        // Some servers call a turn complete when the cap cut its last call short.
        let at_cap = plan.cap().is_some_and(|cap| reply.usage.output_tokens >= cap.into());
        if at_cap && reply.calls.last().is_some_and(|call| !arguments::is_object(&call.arguments)) {
            return Err(ModelError::Truncated("it reached the token cap inside a call".into()));
        }
        plan.check_choice(request, &reply)?;
        if P::DIALECT == Dialect::Anthropic {
            for call in &mut reply.calls {
                if let Some(tool) = request.tools.get(&call.name) {
                    request.tools.wire_schema(tool).renaming().undo(&mut call.arguments);
                }
            }
        }
        let origin = if P::is_bound(&items) { self.bound_origin(plan, request) } else { &self.origin }.clone();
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
        self.check_request(&request).map_err(ModelError::other)?;
        let known = self.concessions.read().clone();
        let mut concessions = known.clone();
        let mut body = self.encode(&self.plan(&concessions), &mut request);
        let mut may_renew_key = matches!(self.key, Some(Key::Fetched(_)));
        let mut retries = 0;
        loop {
            let plan = self.plan(&concessions);
            let mut attempt = Attempt { holds_text: plan.asks_in_words(&request), ..Attempt::default() };
            let turn = self.send(&request, &body, &mut attempt).await;
            if turn.is_ok() && !Arc::ptr_eq(&concessions, &known) {
                let lasting = concessions.lasting(&known);
                if lasting != *known {
                    *self.concessions.write() = Arc::new(lasting);
                }
            }
            let error = match turn.and_then(|turn| self.finish(&plan, &request, turn)) {
                Ok(reply) => return Ok(reply),
                // Once text has reached the reader, starting over would repeat it.
                Err(error) if attempt.spoke => return Err(error),
                Err(error) => error,
            };

            if let Some(more) = plan.concede(&request, &error) {
                concessions = Arc::new(more);
                body = self.encode(&self.plan(&concessions), &mut request);
            } else if may_renew_key && matches!(error, ModelError::Api { status: Some(401), .. }) {
                // The token may have expired on its way.
                may_renew_key = false;
            } else if let Some(wait) = attempt.advice.wait(&error, retries).filter(|_| retries < self.settings.retries)
            {
                retries += 1;
                tokio::time::sleep(wait).await;
            } else {
                return Err(self.explain(attempt.advice.explain(error)));
            }
        }
    }

    fn provider(&self) -> &str {
        if self.provider == Provider::Compatible { P::VENDOR } else { self.provider }.traced_name()
    }

    fn endpoints(&self) -> Vec<Endpoint> {
        vec![self.endpoint.clone()]
    }

    fn secrets(&self) -> Vec<&str> {
        Vec::from_iter(self.fixed_key())
    }

    fn validate(&self, tools: &[&ToolSpec]) -> Result<(), ConfigError> {
        self.check_transport()?;
        self.check_tool_count(tools.len())
    }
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
            concessions: self.concessions.clone(),
            protocol: PhantomData,
        }
    }
}

impl<P> fmt::Debug for Hosted<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Hosted({} at {})", self.settings.model, self.endpoint)
    }
}
