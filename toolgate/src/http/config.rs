//! What a client declares, and the checked form that requests are made from.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ::http::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject as _;
use secrecy::{ExposeSecret as _, SecretString};
use url::{Origin, Url};

use super::pools::{CONNECT_TIMEOUT, Pools};
use super::{EndpointIndex, Network, credential, redact};
use crate::ConfigError;
use crate::record::{Endpoint, Secrets};

const TIMEOUT: Duration = Duration::from_secs(120);
const MAX_RESPONSE: u64 = 32 << 20;

/// A type that names an HTTP client. [`#[trusted_http]`](macro@crate::trusted_http) implements it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an HTTP client",
    note = "put `#[trusted_http(endpoints = [..])]` on `{Self}`"
)]
pub trait TrustedHttp: 'static {
    /// What it sends stays inside, so private data may go there.
    const INTERNAL: bool = false;

    /// What the attribute declares.
    fn config() -> ClientConfig;
}

/// A client's settings. The attribute sets them, and [`RunnerBuilder::client`](crate::RunnerBuilder::client) can
/// change them at run time.
#[derive(Clone, Default)]
#[must_use]
pub struct ClientConfig {
    endpoints: Vec<String>,
    queries: Vec<String>,
    base_url: Option<String>,
    timeout: Option<Duration>,
    connect_timeout: Option<Duration>,
    headers: Vec<(String, SecretString)>,
    credential: Option<Credential>,
    secret_fields: Vec<String>,
    root_certificates: Option<PathBuf>,
    max_response_bytes: Option<u64>,
    peer: Peer,
}

/// What a client talks to.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Peer {
    #[default]
    Api,
    /// Its requests carry the conversation, which anyone may have written in.
    Model,
    /// Its responses carry a tool's own result, which says how the call went and is handed on unchanged.
    Mcp,
}

/// Shows no URL, since its path or query may hold a secret.
impl fmt::Debug for ClientConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientConfig")
            .field("timeout", &self.timeout)
            .field("headers", &self.headers)
            .field("credential", &self.credential)
            .field("secret_fields", &self.secret_fields)
            .finish_non_exhaustive()
    }
}

#[derive(Debug, Clone)]
struct Credential {
    /// `None` for a bearer token.
    header: Option<String>,
    source: Source,
}

#[derive(Debug, Clone)]
enum Source {
    Variable(String),
    Value(SecretString),
}

impl ClientConfig {
    #[cfg(feature = "openapi")]
    pub(crate) fn sets_header(&self, name: &str) -> bool {
        self.headers
            .iter()
            .any(|(own, _)| own.eq_ignore_ascii_case(name))
    }

    /// The only endpoints that the client may reach. With none, it may reach what an operator has added to the index
    /// and no other client declares.
    pub fn endpoints(self, endpoints: impl IntoIterator<Item = impl ToString>) -> Self {
        Self {
            endpoints: endpoints
                .into_iter()
                .map(|endpoint| endpoint.to_string())
                .collect(),
            ..self
        }
    }

    /// More endpoints, which only read although their method is not `GET`, such as a search. A tool with no side
    /// effects may use them. An entry that names no method stands for `POST` there.
    pub fn queries(self, queries: impl IntoIterator<Item = impl ToString>) -> Self {
        Self {
            queries: queries.into_iter().map(|query| query.to_string()).collect(),
            ..self
        }
    }

    /// What goes before a URL that has no scheme. The client's credential goes to this origin alone.
    pub fn base_url(self, url: impl Into<String>) -> Self {
        Self {
            base_url: Some(url.into()),
            ..self
        }
    }

    /// How long a request may take, to the end of its body. The default is two minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self {
            timeout: Some(timeout),
            ..self
        }
    }

    /// How long connecting may take. The default is five seconds.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self {
            connect_timeout: Some(timeout),
            ..self
        }
    }

    /// A header for every request that does not set its own.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into().into()));
        self
    }

    /// Sends the token in this environment variable as `Authorization: Bearer`.
    pub fn bearer_env(self, variable: impl Into<String>) -> Self {
        self.credential(None, Source::Variable(variable.into()))
    }

    /// Sends this token as `Authorization: Bearer`.
    pub fn bearer(self, token: impl Into<String>) -> Self {
        self.credential(None, Source::Value(token.into().into()))
    }

    /// Sends the key in this environment variable in a header.
    pub fn key_env(self, header: impl Into<String>, variable: impl Into<String>) -> Self {
        self.credential(Some(header.into()), Source::Variable(variable.into()))
    }

    /// Sends this key in a header.
    pub fn key(self, header: impl Into<String>, key: impl Into<String>) -> Self {
        self.credential(Some(header.into()), Source::Value(key.into().into()))
    }

    fn credential(self, header: Option<String>, source: Source) -> Self {
        Self {
            credential: Some(Credential { header, source }),
            ..self
        }
    }

    /// Names query, form, JSON and header fields whose values are kept out of the record, beside the common ones.
    pub fn secret_fields(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.secret_fields.extend(names.into_iter().map(Into::into));
        self
    }

    /// Trusts the certificates in this PEM file, beside the system's.
    pub fn root_certificates(self, path: impl Into<PathBuf>) -> Self {
        Self {
            root_certificates: Some(path.into()),
            ..self
        }
    }

    /// The largest response, after decompression. The default is 32 MiB.
    pub fn max_response_bytes(self, limit: u64) -> Self {
        Self {
            max_response_bytes: Some(limit),
            ..self
        }
    }

    /// Makes it the transport of an MCP server.
    #[cfg(feature = "mcp")]
    pub(crate) fn for_mcp(self) -> Self {
        Self {
            peer: Peer::Mcp,
            ..self
        }
    }

    pub(crate) fn for_models(self) -> Self {
        Self {
            peer: Peer::Model,
            ..self
        }
    }
}

/// A client that is ready for use with one runner.
pub(crate) struct Client {
    /// No other client in this process has it.
    pub(super) id: u64,
    pub(super) endpoints: Vec<Endpoint>,
    /// The same endpoints, if there are any.
    pub(super) declared: Option<EndpointIndex>,
    /// Those of them that a read may use with any method.
    pub(super) queries: EndpointIndex,
    pub(super) base_url: Option<Url>,
    pub(super) timeout: Duration,
    pub(super) headers: HeaderMap,
    /// The one origin that its sensitive headers go to, if it has any.
    credential_origin: Option<Origin>,
    pub(super) peer: Peer,
    pub(super) secret_fields: Vec<String>,
    pub(super) max_response: u64,
    pub(super) pools: Arc<Pools>,
}

impl Client {
    #[cfg(feature = "openapi")]
    pub(crate) fn base_url(&self) -> Option<&Url> {
        self.base_url.as_ref()
    }

    pub(super) fn new(config: ClientConfig, network: &Network) -> Result<Self, ConfigError> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);

        let mut endpoints = Vec::new();
        for text in config.endpoints.iter().chain(&config.queries) {
            endpoints.push(
                text.parse::<Endpoint>()
                    .map_err(|error| ConfigError::new(error.to_string()))?,
            );
        }
        let base_url = config.base_url.as_deref().map(Url::parse).transpose();
        let base_url = base_url
            .map_err(|error| ConfigError::new(format!("`base_url` is not a URL: {error}")))?;

        let mut headers = default_headers(&config, &network.secrets)?;
        // Canned responses go nowhere, so a test needs no real key.
        if let Some(credential) = &config.credential
            && network.canned.is_none()
        {
            let (name, value) = credential_header(credential, &network.secrets)?;
            headers.insert(name, value);
        }
        let credential_origin = if headers.values().any(HeaderValue::is_sensitive) {
            Some(credential::origin(base_url.as_ref(), &endpoints).map_err(ConfigError::new)?)
        } else {
            None
        };

        let listed = config.endpoints.iter().chain(&config.queries);
        for url in listed.chain(&config.base_url) {
            network.secrets.learn_webhook(url, |_| true);
        }
        // The index is stored, and shown to every operator.
        let endpoints: Vec<_> = endpoints
            .iter()
            .map(|endpoint| endpoint.masked(&network.secrets))
            .collect();
        let pools = match (&config.root_certificates, config.connect_timeout) {
            (None, None) => network.pools.clone(),
            (roots, timeout) => {
                let roots = roots
                    .as_deref()
                    .map(read_roots)
                    .transpose()?
                    .unwrap_or_default();
                Arc::new(Pools::new(
                    network.lookup.clone(),
                    roots,
                    timeout.unwrap_or(CONNECT_TIMEOUT),
                ))
            }
        };
        Ok(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            credential_origin,
            peer: config.peer,
            declared: (!endpoints.is_empty()).then(|| endpoints.iter().cloned().collect()),
            queries: endpoints[config.endpoints.len()..]
                .iter()
                .cloned()
                .collect(),
            endpoints,
            base_url,
            timeout: config.timeout.unwrap_or(TIMEOUT),
            headers,
            secret_fields: config.secret_fields,
            max_response: config.max_response_bytes.unwrap_or(MAX_RESPONSE),
            pools,
        })
    }

    pub(crate) fn endpoints(&self) -> &[Endpoint] {
        &self.endpoints
    }

    /// Adds the default headers that a request has not set itself. A credential goes only to its own origin.
    pub(super) fn add_headers(&self, request: &mut reqwest::Request) {
        let is_own_origin = self
            .credential_origin
            .as_ref()
            .is_some_and(|own| *own == request.url().origin());
        for name in self.headers.keys() {
            if request.headers().contains_key(name) {
                continue;
            }
            for value in self.headers.get_all(name) {
                if is_own_origin || !value.is_sensitive() {
                    request.headers_mut().append(name, value.clone());
                }
            }
        }
    }
}

/// The client's default headers. The secret values among them are added to `secrets`.
fn default_headers(config: &ClientConfig, secrets: &Secrets) -> Result<HeaderMap, ConfigError> {
    let mut headers = HeaderMap::new();
    for (name, value) in &config.headers {
        let (name, mut value) = parse_header(name, value.expose_secret())?;
        if redact::is_secret_header(&name, &config.secret_fields) {
            value.set_sensitive(true);
            for secret in redact::secrets_in_header(&name, &value) {
                // Only its name suggests a secret, and `X-Auth-Type: internal` must not erase the word.
                if !Secrets::is_word(&secret) {
                    secrets.learn(&secret);
                }
            }
        }
        headers.append(name, value);
    }
    Ok(headers)
}

/// The header that carries a credential. The credential is added to `secrets`.
fn credential_header(
    credential: &Credential,
    secrets: &Secrets,
) -> Result<(HeaderName, HeaderValue), ConfigError> {
    let secret = match &credential.source {
        Source::Variable(variable) => crate::required_env(variable)?,
        Source::Value(value) => value.expose_secret().trim().to_owned(),
    };
    let (name, mut value) = match &credential.header {
        Some(name) => parse_header(name, &secret)?,
        None => parse_header(AUTHORIZATION.as_str(), &format!("Bearer {secret}"))?,
    };
    value.set_sensitive(true);
    secrets.learn(&secret);
    for part in redact::secrets_in_header(&name, &value) {
        secrets.learn(&part);
    }
    Ok((name, value))
}

fn parse_header(name: &str, value: &str) -> Result<(HeaderName, HeaderValue), ConfigError> {
    let Ok(parsed_name) = name.parse() else {
        return Err(ConfigError::new(format!("{name:?} is not a header's name")));
    };
    let Ok(value) = value.parse() else {
        let problem =
            format!("the value for the header `{name}` has a line break or a control character");
        return Err(ConfigError::new(problem));
    };
    Ok((parsed_name, value))
}

fn read_roots(path: &std::path::Path) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
    let file = path.display();
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(roots) if !roots.is_empty() => Ok(roots),
        Ok(_) => Err(ConfigError::new(format!("{file} holds no PEM certificate"))),
        Err(error) => Err(ConfigError::new(format!(
            "cannot read root certificates from {file}: {error}"
        ))),
    }
}
