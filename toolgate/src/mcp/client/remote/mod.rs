//! A server that speaks streamable HTTP. Each request goes through [`Http`](crate::Http), so it passes the index and is recorded.

mod events;
mod session;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use url::Url;

pub(super) use self::session::{Post, RemoteSession};
use super::inbox::Inbox;
use super::oauth::Authorization;
use crate::gate::policy::McpServer;
use crate::http::{Client, ClientConfig, Scope};
use crate::journal::StoreError;
use crate::record::{Endpoint, RunKind, RunState, Secrets, Start};
use crate::{ConfigError, Guard};

pub(super) struct Remote {
    guard: Guard,
    name: String,
    /// The table's, or where that has redirected to.
    url: RwLock<Url>,
    client: Arc<Client>,
    headers: HeaderMap,
    /// `None` if the table gives a token.
    authorization: Option<Authorization>,
}

/// The same address with a slash at the end of its path, or without. Many servers redirect from one to the other.
fn twin_of(url: &Url) -> Url {
    let mut twin = url.clone();
    match url.path().strip_suffix('/') {
        Some(path) => twin.set_path(path),
        None => twin.set_path(&format!("{}/", url.path())),
    }
    twin
}

fn headers_of(table: &McpServer, secrets: &Secrets) -> Result<HeaderMap, ConfigError> {
    let mut headers = HeaderMap::new();
    let mut add = |name: &str, value: &str, is_secret: bool| {
        let wrong = || {
            ConfigError::new(format!(
                "the value for the header `{name}` has a line break or a control character"
            ))
        };
        let mut value = HeaderValue::try_from(value).map_err(|_| wrong())?;
        value.set_sensitive(is_secret);
        headers.insert(HeaderName::try_from(name).map_err(|_| wrong())?, value);
        Ok::<_, ConfigError>(())
    };
    for (name, value) in &table.headers {
        add(name, value, false)?;
    }
    for (name, variable) in &table.header_env {
        let value = crate::required_env(variable)?;
        secrets.learn(&value);
        // A server that echoes a key leaves out its scheme.
        if let Some((_, key)) = value.split_once(' ') {
            secrets.learn(key.trim());
        }
        add(name, &value, true)?;
    }
    Ok(headers)
}

impl Remote {
    pub(super) fn new(
        guard: &Guard,
        name: &str,
        table: &McpServer,
        timeout: Duration,
    ) -> Result<Arc<Self>, ConfigError> {
        let url = Url::parse(table.url.as_deref().unwrap_or_default());
        let url = url.map_err(|error| ConfigError::new(format!("`url` is not a URL: {error}")))?;
        let network = guard.network();
        // Hosted servers often take their key as a segment of the path.
        network.secrets.learn_tokens_in_path(&url);
        let mut endpoints = Vec::new();
        for url in [&url, &twin_of(&url)] {
            for method in ["POST", "GET", "DELETE"] {
                endpoints.push(
                    Endpoint::exact(method, url)
                        .map_err(|error| ConfigError::new(error.to_string()))?,
                );
            }
        }
        let has_secret = table.bearer_env.is_some() || !table.header_env.is_empty();
        if has_secret && url.scheme() != "https" && !crate::tls::is_loopback(&url) {
            return Err(ConfigError::new(
                "its token would travel in the clear; use an https `url`",
            ));
        }
        let mut config = ClientConfig::default()
            .endpoints(endpoints)
            .timeout(timeout)
            .for_mcp();
        if let Some(variable) = &table.bearer_env {
            config = config.bearer_env(variable);
        }
        Ok(Arc::new(Self {
            client: network.client_from(name, config)?,
            headers: headers_of(table, &network.secrets)?,
            authorization: (!table.has_authorization())
                .then(|| Authorization::new(guard, name, &url, &table.oauth)),
            guard: guard.clone(),
            name: name.to_owned(),
            url: url.into(),
        }))
    }

    /// The requests that belong to no call are recorded in a run of the session's own.
    pub(super) async fn open(
        self: &Arc<Self>,
        inbox: Arc<Inbox>,
    ) -> Result<Arc<RemoteSession>, StoreError> {
        let network = self.guard.network();
        network.declare(std::slice::from_ref(&self.client)).await?;
        let agent = crate::mcp::agent_name(&self.name);
        let start = Start::new(
            RunKind::Direct,
            agent.clone(),
            self.guard.policy().reference(),
        );
        let log = self.guard.journal().begin(start, RunState::default());
        let secrets = Secrets::for_run(&network.secrets);
        Ok(Arc::new(RemoteSession {
            remote: self.clone(),
            inbox,
            scope: Scope::new(
                network,
                &secrets,
                &log,
                &agent,
                &self.name.as_str().into(),
                None,
            ),
            run: log.id(),
            id: RwLock::default(),
            version: RwLock::default(),
        }))
    }
}
