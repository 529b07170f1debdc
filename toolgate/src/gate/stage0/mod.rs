//! The client for Stage0, SignalPulse's hosted policy service.

mod reply;
mod request;

use std::time::Duration;

use reqwest::header::HeaderValue;
use secrecy::{ExposeSecret as _, SecretString};
use serde_json::{Map, Value};
use url::Url;

pub use reply::CheckReply;
pub use request::CheckRequest;

use super::{Gate, Intent};
use crate::record::{Decision, Fault, Verdict};
use crate::{ConfigError, tls};

const DEFAULT_ORIGIN: &str = "https://api.signalpulse.org";
const MAX_BODY: usize = 1_000_000;

/// The Stage0 gate. [`Runner::from_env`](crate::Runner::from_env) adds one when `STAGE0_API_KEY` is set.
///
/// ```
/// let stage0 = toolgate::Stage0::new("https://api.signalpulse.org", "my-key")?
///     .constraints(["required_role:admin"])
///     .risk_threshold(70.0)
///     .deny_on_issues(true);
/// let runner = toolgate::Runner::builder().gate(stage0);
/// # Ok::<(), toolgate::ConfigError>(())
/// ```
#[derive(Debug, Clone)]
pub struct Stage0 {
    client: reqwest::Client,
    url: Url,
    key: SecretString,
    timeout: Duration,
    /// What every request starts from.
    template: CheckRequest,
    send_arguments: bool,
    risk_threshold: Option<f64>,
    deny_on_issues: bool,
}

impl Stage0 {
    /// A client for an origin that is HTTPS, or plain HTTP on loopback.
    pub fn new(origin: &str, api_key: impl Into<String>) -> Result<Self, ConfigError> {
        let key = api_key.into().trim().to_owned();
        if key.is_empty() || key == "your_api_key_here" || HeaderValue::from_str(&key).is_err() {
            return Err(ConfigError::new(
                "the Stage0 API key is empty, a placeholder or not plain text; put a real one in STAGE0_API_KEY",
            ));
        }
        let url = tls::service_url(origin, "check").ok_or_else(|| {
            ConfigError::new("Stage0's origin must be https://host, or http:// on loopback, with no user or query; check STAGE0_BASE_URL")
        })?;
        Ok(Self {
            client: tls::service_client(&url).map_err(ConfigError::new)?,
            url,
            key: key.into(),
            timeout: Duration::from_secs(30),
            template: CheckRequest::new(""),
            send_arguments: false,
            risk_threshold: None,
            deny_on_issues: false,
        })
    }

    /// Reads `STAGE0_API_KEY`, `STAGE0_BASE_URL` (or `STAGE0_API_BASE`) and `STAGE0_TIMEOUT_SECONDS`.
    pub fn from_env() -> Result<Self, ConfigError> {
        let origin = crate::env("STAGE0_BASE_URL").or_else(|| crate::env("STAGE0_API_BASE"));
        let stage0 = Self::new(origin.as_deref().unwrap_or(DEFAULT_ORIGIN), crate::required_env("STAGE0_API_KEY")?)?;
        let Some(seconds) = crate::env("STAGE0_TIMEOUT_SECONDS") else { return Ok(stage0) };
        let timeout = seconds
            .parse()
            .ok()
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
            .filter(|span| !span.is_zero());
        let timeout = timeout.ok_or_else(|| {
            ConfigError::new(format!("STAGE0_TIMEOUT_SECONDS is {seconds:?}; give a number above zero"))
        })?;
        Ok(stage0.timeout(timeout))
    }

    /// How long to wait for an answer. The default is 30 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// What counts as success for each call. The default is that the call does only what its tool declares.
    pub fn success_criteria(mut self, criteria: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.template.success_criteria = criteria.into_iter().map(Into::into).collect();
        self
    }

    /// The guardrails to declare with each call, such as `required_role:admin`.
    pub fn constraints(mut self, constraints: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.template.constraints = constraints.into_iter().map(Into::into).collect();
        self
    }

    /// Adds a fact to each request's context, such as `environment`.
    pub fn context(mut self, key: impl Into<String>, value: impl Into<Value>) -> Self {
        self.template.context.insert(key.into(), value.into());
        self
    }

    /// Asks for the paid plan's checks.
    pub fn pro(mut self, pro: bool) -> Self {
        self.template.pro = pro;
        self
    }

    /// Asks for one policy pack.
    pub fn policy_pack_version(mut self, version: impl Into<String>) -> Self {
        self.template.policy_pack_version = version.into();
        self
    }

    /// Sends each call's arguments, as `context.arguments`. This is off by default, since Stage0 is a third party.
    pub fn send_arguments(self, send_arguments: bool) -> Self {
        Self { send_arguments, ..self }
    }

    /// Denies a call whose risk score is this or more. A reply without a readable score is then a fault.
    pub fn risk_threshold(self, threshold: impl Into<f64>) -> Self {
        Self { risk_threshold: Some(threshold.into()), ..self }
    }

    /// Denies a call that has a HIGH or CRITICAL issue.
    pub fn deny_on_issues(self, deny_on_issues: bool) -> Self {
        Self { deny_on_issues, ..self }
    }

    /// The request that it would send for a call.
    pub fn request_for(&self, intent: &Intent) -> CheckRequest {
        self.template.for_call(intent, self.send_arguments)
    }

    /// Asks Stage0 directly. Anything but a readable verdict is a fault, and nothing is retried.
    pub async fn check(&self, request: &CheckRequest) -> Result<CheckReply, Fault> {
        let request_id = uuid::Uuid::new_v4().to_string();
        let fault = |message: String| Fault { request_id: request_id.clone(), ..Fault::new(message) };
        let (status, retry_after, body) = self.post(request, &request_id).await.map_err(fault)?;
        // A service that quotes the key back must not get it into the journal.
        let body = String::from_utf8_lossy(&body);
        let key = self.key.expose_secret();
        let body = if key.len() < crate::MIN_SECRET { body } else { body.replace(key, crate::REDACTED).into() };
        let body = match crate::tool::parse_strictly(&body) {
            Ok(Value::Object(body)) => body,
            _ => Map::new(),
        };
        if !status.is_success() {
            return Err(reply::failure(status, retry_after, &body, request_id));
        }
        let mut reply = CheckReply::read(body, request_id)?;
        // An approved DEFER is about to run, so it must pass the same local rules as an ALLOW.
        let is_approved = request.context.get("approval_status").is_some_and(|status| status == "approved");
        if reply.decision.verdict == Verdict::Allow || reply.decision.verdict == Verdict::Defer && is_approved {
            reply.apply_local_rules(self.risk_threshold, self.deny_on_issues)?;
        }
        Ok(reply)
    }

    async fn post(
        &self,
        request: &CheckRequest,
        request_id: &str,
    ) -> Result<(reqwest::StatusCode, Option<f64>, Vec<u8>), String> {
        let unreachable = |error| format!("Stage0 could not be reached: {}", tls::describe(error));
        let mut key = HeaderValue::from_str(self.key.expose_secret()).map_err(|error| error.to_string())?;
        key.set_sensitive(true);
        let sent = self
            .client
            .post(self.url.clone())
            .timeout(self.timeout)
            .header("x-api-key", key)
            .header("x-request-id", request_id);
        let response = sent
            .header("content-type", "application/json")
            .body(request.encode(MAX_BODY)?)
            .send()
            .await
            .map_err(unreachable)?;
        let retry_after = response.headers().get("retry-after").and_then(|delay| delay.to_str().ok()?.parse().ok());
        let (status, body) =
            (response.status(), crate::tls::read_within(response, MAX_BODY).await.map_err(unreachable)?);
        let body = body.ok_or_else(|| format!("Stage0's reply is larger than the limit of {MAX_BODY} bytes"))?;
        Ok((status, retry_after, body))
    }
}

impl Gate for Stage0 {
    async fn check(&self, intent: &Intent) -> Result<Decision, Fault> {
        Ok(Self::check(self, &self.request_for(intent)).await?.decision)
    }

    fn name(&self) -> &str {
        "stage0"
    }

    fn secrets(&self) -> Vec<&str> {
        vec![self.key.expose_secret()]
    }
}
