//! The client for Stage0, SignalPulse's hosted policy service.

mod reply;
mod request;

use std::time::Duration;

use ::http::{HeaderValue, StatusCode};
use secrecy::{ExposeSecret as _, SecretString};
use serde_json::{Map, Value};
use url::Url;

pub use reply::CheckReply;
pub use request::{CheckRequest, InvalidRequest};

use self::reply::LocalRules;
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
    local_rules: LocalRules,
}

/// What came back, before it is read.
struct RawReply {
    status: StatusCode,
    /// In seconds.
    retry_after: Option<f64>,
    body: Vec<u8>,
}

impl Stage0 {
    /// A client for an origin that is HTTPS, or plain HTTP on loopback.
    ///
    /// # Errors
    ///
    /// The origin is neither, or has a user or a query. Or the key is empty, a placeholder or not plain text.
    pub fn new(origin: &str, api_key: impl Into<String>) -> Result<Self, ConfigError> {
        let key = api_key.into().trim().to_owned();
        if key.is_empty() || key == "your_api_key_here" || HeaderValue::from_str(&key).is_err() {
            return Err(ConfigError::new(
                "the Stage0 API key is empty, a placeholder or not plain text; put a real one in STAGE0_API_KEY",
            ));
        }
        let url = tls::service_url(origin, "check").ok_or_else(|| {
            ConfigError::new(
                "Stage0's origin must be https://host, or http:// on loopback, with no user or query; \
                 check STAGE0_BASE_URL",
            )
        })?;
        Ok(Self {
            client: tls::service_client(&url)?,
            url,
            key: key.into(),
            timeout: Duration::from_secs(30),
            template: CheckRequest::new(""),
            send_arguments: false,
            local_rules: LocalRules::default(),
        })
    }

    /// Reads `STAGE0_API_KEY`, `STAGE0_BASE_URL` (or `STAGE0_API_BASE`) and `STAGE0_TIMEOUT_SECONDS`.
    ///
    /// # Errors
    ///
    /// The key is not set, or a variable's value cannot be used.
    pub fn from_env() -> Result<Self, ConfigError> {
        let origin = crate::env("STAGE0_BASE_URL").or_else(|| crate::env("STAGE0_API_BASE"));
        let stage0 = Self::new(
            origin.as_deref().unwrap_or(DEFAULT_ORIGIN),
            crate::required_env("STAGE0_API_KEY")?,
        )?;
        let Some(seconds) = crate::env("STAGE0_TIMEOUT_SECONDS") else {
            return Ok(stage0);
        };
        let timeout = seconds
            .parse()
            .ok()
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
            .filter(|span| !span.is_zero());
        let timeout = timeout.ok_or_else(|| {
            ConfigError::new(format!(
                "STAGE0_TIMEOUT_SECONDS is {seconds:?}; give a number above zero"
            ))
        })?;
        Ok(stage0.timeout(timeout))
    }

    /// How long to wait for an answer. The default is 30 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// What counts as success for each call. The default is that the call does only what its tool declares.
    pub fn success_criteria(
        mut self,
        criteria: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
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
        Self {
            send_arguments,
            ..self
        }
    }

    /// Denies a call whose risk score is this or more. A reply without a readable score is then a fault.
    pub fn risk_threshold(mut self, threshold: impl Into<f64>) -> Self {
        self.local_rules.risk_threshold = Some(threshold.into());
        self
    }

    /// Denies a call that has a HIGH or CRITICAL issue.
    pub fn deny_on_issues(mut self, deny_on_issues: bool) -> Self {
        self.local_rules.deny_on_issues = deny_on_issues;
        self
    }

    /// The request that it would send for a call.
    pub fn request_for(&self, intent: &Intent) -> CheckRequest {
        let mut request = self.template.for_call(intent);
        if self.send_arguments && !intent.args().is_null() {
            request
                .context
                .insert("arguments".into(), intent.args().clone());
        }
        request
    }

    /// Asks Stage0 directly.
    ///
    /// # Errors
    ///
    /// Anything but a readable verdict is a fault. Nothing is retried.
    pub async fn check(&self, request: &CheckRequest) -> Result<CheckReply, Fault> {
        let request_id = uuid::Uuid::new_v4().to_string();
        let RawReply {
            status,
            retry_after,
            body,
        } = match self.post(request, &request_id).await {
            Ok(reply) => reply,
            Err(fault) => return Err(fault.with_request_id(request_id)),
        };
        // A service that quotes the key back must not get it into the journal.
        let body = String::from_utf8_lossy(&body);
        let key = self.key.expose_secret();
        let body = if key.len() < crate::MIN_SECRET {
            body
        } else {
            body.replace(key, crate::REDACTED).into()
        };
        let body = match crate::tool::parse_strictly(&body) {
            Ok(Value::Object(body)) => body,
            _ => Map::new(),
        };
        if !status.is_success() {
            return Err(reply::failure(status, retry_after, &body, request_id));
        }
        let mut reply = CheckReply::read(body, request_id)?;
        // An approved DEFER is about to run, so it must pass the same local rules as an ALLOW.
        let is_approved = request
            .context
            .get("approval_status")
            .is_some_and(|status| status == "approved");
        let verdict = reply.decision.verdict;
        if verdict == Verdict::Allow || (verdict == Verdict::Defer && is_approved) {
            reply.apply(self.local_rules)?;
        }
        Ok(reply)
    }

    async fn post(&self, request: &CheckRequest, request_id: &str) -> Result<RawReply, Fault> {
        let unreachable = |error| {
            Fault::new(format!(
                "Stage0 could not be reached: {}",
                tls::describe(error)
            ))
        };
        let mut key = HeaderValue::from_str(self.key.expose_secret()).map_err(Fault::new)?;
        key.set_sensitive(true);
        let response = self
            .client
            .post(self.url.clone())
            .timeout(self.timeout)
            .header("x-api-key", key)
            .header("x-request-id", request_id)
            .header("content-type", "application/json")
            .body(request.encode(MAX_BODY)?)
            .send()
            .await
            .map_err(unreachable)?;
        let status = response.status();
        let retry_after = response
            .headers()
            .get("retry-after")
            .and_then(|delay| delay.to_str().ok()?.parse().ok());
        let Some(body) = tls::read_within(response, MAX_BODY)
            .await
            .map_err(unreachable)?
        else {
            return Err(Fault::new(format!(
                "Stage0's reply is larger than the limit of {MAX_BODY} bytes"
            )));
        };
        Ok(RawReply {
            status,
            retry_after,
            body,
        })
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
