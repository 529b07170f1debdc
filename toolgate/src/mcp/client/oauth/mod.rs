//! OAuth for remote servers: a person signs in once with [`login`], and each connection renews the token by itself.

mod discovery;
mod file;
mod login;

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use tokio::sync::Mutex;
use url::Url;

pub use self::login::{login, logout};

use self::file::{Entry, Login, Logins};
use crate::gate::policy::McpOAuth;
use crate::http::{ClientConfig, Method, Scope};
use crate::record::{Endpoint, RunId, Timestamp};
use crate::{Guard, Http};

/// A token is renewed this long before it lapses.
const RENEW_AHEAD: Duration = Duration::from_secs(30);
const TOKEN_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_TOKEN_RESPONSE: u64 = 1 << 20;

/// What an authorization server hands out.
#[derive(Deserialize)]
struct Tokens {
    access_token: String,
    refresh_token: Option<String>,
    expires_in: Option<u64>,
}

impl Login {
    fn take(&mut self, tokens: Tokens) {
        self.access_token = Some(tokens.access_token);
        // A server that does not rotate its refresh tokens sends none.
        self.refresh_token = tokens.refresh_token.or(self.refresh_token.take());
        self.renew_at = tokens.expires_in.map(|seconds| {
            let lifetime = Duration::from_secs(seconds);
            Timestamp::now().plus(lifetime - RENEW_AHEAD.min(lifetime / 2))
        });
    }

    fn is_due(&self) -> bool {
        self.access_token.is_none() || self.renew_at.is_some_and(|at| at <= Timestamp::now())
    }
}

/// One process's use of the login for one server.
pub(super) struct Authorization {
    guard: Guard,
    server: String,
    logins: Logins,
    settings: McpOAuth,
    /// `None` until the file has been read.
    known: Mutex<Option<Entry>>,
}

impl Authorization {
    pub(super) fn new(guard: &Guard, server: &str, url: &Url, settings: &McpOAuth) -> Self {
        Self {
            guard: guard.clone(),
            server: server.to_owned(),
            logins: Logins::of(guard.store(), url),
            settings: settings.clone(),
            known: Mutex::default(),
        }
    }

    /// The token to send, if there is a login. Why one could not be renewed shows when the server refuses it.
    pub(super) async fn token(&self, scope: &Arc<Scope>, run: RunId) -> Option<String> {
        let mut known = self.known.lock().await;
        if known.is_none() {
            *known = self.read().await.ok();
        }
        let login = known.as_ref()?.login.as_ref()?;
        let token = login.access_token.clone();
        if !login.is_due() {
            return token;
        }
        drop(known);
        self.renew(token.as_deref(), scope, run)
            .await
            .ok()
            .flatten()
            .or(token)
    }

    async fn read(&self) -> Result<Entry, String> {
        let entry = self
            .logins
            .read()
            .await
            .map_err(|error| format!("has a login that cannot be read: {error}"))?;
        self.keep_secret(&entry);
        Ok(entry)
    }

    fn keep_secret(&self, entry: &Entry) {
        let Some(login) = &entry.login else { return };
        for secret in [
            &login.access_token,
            &login.refresh_token,
            &login.client_secret,
        ]
        .into_iter()
        .flatten()
        {
            self.guard.network().secrets.learn(secret);
        }
    }

    /// A token other than `refused`, or `None` if a person must sign in. The error ends a sentence about the server.
    pub(super) async fn renew(
        &self,
        refused: Option<&str>,
        scope: &Arc<Scope>,
        run: RunId,
    ) -> Result<Option<String>, String> {
        let mut known = self.known.lock().await;
        if self.read().await?.login.is_none() {
            return Ok(None);
        }
        // A refresh token may be good for one use, and other processes have the same one.
        let lock = self
            .logins
            .lock()
            .await
            .map_err(|error| format!("has a login that cannot be locked: {error}"))?;
        let mut entry = self.read().await?;
        let Some(login) = &mut entry.login else {
            return Ok(None);
        };
        if login.is_due() || login.access_token.as_deref() == refused {
            let tokens = self.ask_for_tokens(login, scope, run).await;
            let Some(tokens) = tokens
                .map_err(|problem| format!("has a login that could not be renewed: {problem}"))?
            else {
                return Ok(None);
            };
            login.take(tokens);
            self.keep_secret(&entry);
            let written = self.logins.write(&lock, entry.clone()).await;
            written.map_err(|error| format!("has a login that cannot be saved: {error}"))?;
        }
        let token = entry
            .login
            .as_ref()
            .and_then(|login| login.access_token.clone());
        *known = Some(entry);
        Ok(token)
    }

    /// The request passes the index, and is recorded without its bodies. `None` if the grant is no longer good.
    async fn ask_for_tokens(
        &self,
        login: &Login,
        scope: &Arc<Scope>,
        run: RunId,
    ) -> Result<Option<Tokens>, String> {
        let mut grant = match &login.refresh_token {
            _ if self.settings.client_credentials => Grant::client_credentials(login),
            Some(token) => Grant::refresh(login, token),
            None => return Ok(None),
        };
        let secret = login
            .secret(&self.settings)
            .map_err(|error| error.to_string())?;
        let basic = grant.authenticate(login, secret.as_deref());
        let network = self.guard.network();
        let url = Url::parse(&login.token_endpoint).map_err(|error| error.to_string())?;
        let endpoint = Endpoint::exact("POST", &url).map_err(|error| error.to_string())?;
        let config = ClientConfig::default()
            .endpoints([endpoint])
            .timeout(TOKEN_TIMEOUT)
            .max_response_bytes(MAX_TOKEN_RESPONSE);
        let client = network
            .client_from(&self.server, config)
            .map_err(|error| error.to_string())?;
        network
            .declare(std::slice::from_ref(&client))
            .await
            .map_err(|error| error.to_string())?;
        if let Some(secret) = &secret {
            network.secrets.learn(secret);
        }

        let http = Http::<Self>::new(scope.clone(), client, run);
        let mut request = http
            .request_to(Method::POST, Ok(url))
            .header("accept", "application/json");
        if let Some((user, password)) = basic {
            request = request.basic_auth(user, Some(password));
        }
        let sent = request
            .form(&grant.0)
            .record_body_as("")
            .streamed()
            .send()
            .await;
        let response = sent.map_err(|error| error.to_string())?;
        response.withhold(true);
        if matches!(response.status().as_u16(), 400 | 401) {
            return Ok(None);
        }
        let body = response
            .error_for_status()
            .map_err(|error| error.to_string())?
            .bytes()
            .await;
        let tokens = serde_json::from_slice(&body.map_err(|error| error.to_string())?);
        tokens
            .map(Some)
            .map_err(|_| "its authorization server gave no token".into())
    }

    /// Keeps what the server asked for, for the next login, and says what to do.
    pub(super) async fn ask_for_login(&self, challenge: Option<String>) -> String {
        let lacks_scope = challenge
            .as_ref()
            .is_some_and(|challenge| challenge.contains("insufficient_scope"));
        if challenge.is_some()
            && let Err(error) = self.logins.keep_challenge(challenge).await
        {
            tracing::debug!(
                "the challenge of the MCP server `{}` was not kept: {error}",
                self.server
            );
        }
        // A login from now on counts without a restart.
        *self.known.lock().await = None;
        let server = &self.server;
        if lacks_scope {
            format!("needs a scope that its login lacks; run `toolgate mcp login {server}` again")
        } else {
            format!(
                "answered 401 Unauthorized; run `toolgate mcp login {server}`, or give its table a `bearer_env`"
            )
        }
    }
}

/// The form of a request for tokens.
struct Grant(Vec<(&'static str, String)>);

impl Grant {
    fn refresh(login: &Login, token: &str) -> Self {
        Self(vec![
            ("grant_type", "refresh_token".into()),
            ("refresh_token", token.into()),
            ("resource", login.resource.clone()),
        ])
    }

    fn client_credentials(login: &Login) -> Self {
        let mut form = vec![
            ("grant_type", "client_credentials".into()),
            ("resource", login.resource.clone()),
        ];
        if !login.scopes.is_empty() {
            form.push(("scope", login.scopes.join(" ")));
        }
        Self(form)
    }

    /// Names the client in the form, or else returns the user and password for basic authentication.
    fn authenticate(&mut self, login: &Login, secret: Option<&str>) -> Option<(String, String)> {
        let encoded = |text: &str| url::form_urlencoded::byte_serialize(text.as_bytes()).collect();
        if let Some(secret) = secret.filter(|_| !login.sends_secret_in_body) {
            return Some((encoded(&login.client_id), encoded(secret)));
        }
        self.0.push(("client_id", login.client_id.clone()));
        self.0
            .extend(secret.map(|secret| ("client_secret", secret.to_owned())));
        None
    }
}
