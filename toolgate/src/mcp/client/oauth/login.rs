//! Signs a person in to a remote server: discovery, registration, and the authorization code with PKCE.

use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::RawQuery;
use hyper_util::service::TowerToHyperService;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use rmcp::transport::OAuthAddressPolicy;
use rmcp::transport::auth::{
    AuthError, AuthorizationManager, AuthorizationMetadata, OAuthClientConfig, OAuthHttpClient,
    OAuthHttpClientFuture, OAuthHttpRequest,
};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use url::Url;

use super::file::{Entry, Login, Logins};
use super::{Grant, MAX_TOKEN_RESPONSE, TOKEN_TIMEOUT, Tokens};
use crate::gate::policy::{McpOAuth, McpServer};
use crate::listen::{self, Limits};
use crate::mcp::McpError;
use crate::{ConfigError, Store, tls};

/// How long a person has to sign in.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(600);
const CALLBACK: &str = "/callback";
const OFFLINE_ACCESS: &str = "offline_access";

type Problem = Box<dyn std::error::Error + Send + Sync>;

/// Signs in to a remote server, and keeps the tokens in a private file in the store's folder.
///
/// `visit` is given the address that a person must open in a browser on this machine. From then on every connection to
/// the table's `url` uses the login, and renews it.
///
/// # Errors
///
/// The table has no `url` or gives a token of its own, the server offers no OAuth, the person does not sign in within
/// ten minutes, or the file cannot be written.
pub async fn login(
    store: &Store,
    name: &str,
    server: &McpServer,
    visit: impl FnOnce(&Url),
) -> Result<(), McpError> {
    let url = url_of(name, server)?;
    let logins = Logins::of(store, &url);
    let signed_in = async {
        // Whether the login can be kept is known before anyone is asked to sign in.
        drop(logins.lock().await?);
        let login = sign_in(&url, &server.oauth, logins.read().await?, visit).await?;
        let entry = Entry {
            login: Some(login),
            challenge: None,
        };
        Ok::<_, Problem>(logins.write(&logins.lock().await?, entry).await?)
    };
    signed_in
        .await
        .map_err(|problem| failed(name, format_args!("could not be signed in to: {problem}")))
}

/// Forgets the login for a remote server. Returns whether there was one.
///
/// # Errors
///
/// The table has no `url`, or the file cannot be written.
pub async fn logout(store: &Store, name: &str, server: &McpServer) -> Result<bool, McpError> {
    let logins = Logins::of(store, &url_of(name, server)?);
    let forgotten = async {
        let lock = logins.lock().await?;
        let had_login = logins.read().await?.login.is_some();
        logins.write(&lock, Entry::default()).await?;
        Ok::<_, std::io::Error>(had_login)
    };
    forgotten.await.map_err(|error| {
        failed(
            name,
            format_args!("has a login that cannot be removed: {error}"),
        )
    })
}

fn failed(name: &str, problem: impl Display) -> McpError {
    McpError::Server {
        server: name.to_owned(),
        problem: problem.to_string(),
    }
}

fn url_of(name: &str, server: &McpServer) -> Result<Url, ConfigError> {
    let wrong = |problem: &str| ConfigError::new(format!("MCP server `{name}`: {problem}"));
    server.check(name).map_err(|problem| wrong(&problem))?;
    if server.has_authorization() {
        return Err(wrong(
            "its table gives a token already, so it needs no login",
        ));
    }
    let url = server
        .url
        .as_deref()
        .ok_or_else(|| wrong("only a server with a `url` has a login"))?;
    let url = Url::parse(url).map_err(|_| wrong("`url` is not a URL"))?;
    if !is_private_way(&url) {
        return Err(wrong(
            "its token would travel in the clear; use an https `url`",
        ));
    }
    Ok(url)
}

fn is_private_way(url: &Url) -> bool {
    url.scheme() == "https" || url.scheme() == "http" && tls::is_loopback(url)
}

fn has_origin_of(url: &Url, other: &str) -> bool {
    Url::parse(other).is_ok_and(|other| other.origin() == url.origin())
}

async fn sign_in(
    url: &Url,
    settings: &McpOAuth,
    before: Entry,
    visit: impl FnOnce(&Url),
) -> Result<Login, Problem> {
    let http = Arc::new(Discovery::new(url)?);
    let mut manager =
        AuthorizationManager::new_with_oauth_http_client(url.clone(), http.clone()).await?;
    let resolved = manager
        .resolve_metadata_from_challenge(before.challenge.as_deref())
        .await;
    let metadata = match resolved {
        Ok(resolution) => resolution.metadata,
        Err(AuthError::AuthorizationServerMismatch {
            expected_issuer,
            received_issuer,
        }) if [&expected_issuer, &received_issuer]
            .iter()
            .all(|issuer| has_origin_of(url, issuer)) =>
        {
            http.own_metadata(url).await?
        }
        Err(error) => return Err(error.into()),
    };
    manager.set_metadata(metadata.clone());
    let scopes = choose_scopes(&manager, &metadata, settings, &before).await;
    let mut login = Login {
        token_endpoint: metadata.token_endpoint.clone(),
        resource: url.to_string(),
        scopes: scopes.clone(),
        client_id: settings.client_id.clone().unwrap_or_default(),
        client_secret: None,
        sends_secret_in_body: sends_secret_in_body(&metadata),
        access_token: None,
        refresh_token: None,
        renew_at: None,
    };
    let secret = login.secret(settings)?;
    if settings.client_credentials {
        login.take(http.client_credentials(&login, secret.as_deref()).await?);
        return Ok(login);
    }

    let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, settings.port.unwrap_or(0))).await?;
    let redirect = format!("http://{}{CALLBACK}", socket.local_addr()?);
    let scopes: Vec<_> = scopes.iter().map(String::as_str).collect();
    let takes_documents = metadata
        .additional_fields
        .get("client_id_metadata_document_supported")
        == Some(&json!(true));
    let known_id = settings.client_id.as_ref().or(settings
        .client_metadata_url
        .as_ref()
        .filter(|_| takes_documents));
    if let Some(id) = known_id {
        let mut client = OAuthClientConfig::new(id, &redirect);
        client.client_secret = secret;
        manager.configure_client(client)?;
        login.client_id.clone_from(id);
    } else {
        let client = manager
            .register_client("toolgate", &redirect, &scopes)
            .await;
        let client = client.map_err(|error| {
            format!("{error}; if it registers no clients, give its table an `oauth.client_id`")
        })?;
        login.client_id = client.client_id;
        login.client_secret = client.client_secret;
    }

    let page = Url::parse(&manager.get_authorization_url(&scopes).await?)?;
    // A browser would run another scheme's handler on what the server chose.
    if !is_private_way(&page) {
        return Err("its sign-in page is not at an https address".into());
    }
    login.resource = query_field(page.query(), "resource").unwrap_or(login.resource);
    let state = query_field(page.query(), "state").ok_or("the request has no state")?;
    visit(&page);
    let answer = tokio::time::timeout(LOGIN_TIMEOUT, wait_for_browser(socket, state.clone())).await;
    let answer = answer
        .ok()
        .flatten()
        .ok_or("nobody signed in within ten minutes")?;
    let field = |name: &str| query_field(Some(&answer), name);
    let Some(code) = field("code") else {
        let reason = field("error_description")
            .or_else(|| field("error"))
            .unwrap_or_default();
        return Err(format!("it was refused: {reason}").into());
    };
    let tokens = manager
        .exchange_code_for_token_with_issuer(&code, &state, field("iss").as_deref())
        .await?;
    login.take(serde_json::from_value(json!(tokens))?);
    Ok(login)
}

/// The table's scopes, or else those that the server names. If it has asked for more, the earlier ones are kept.
async fn choose_scopes(
    manager: &AuthorizationManager,
    metadata: &AuthorizationMetadata,
    settings: &McpOAuth,
    before: &Entry,
) -> Vec<String> {
    let mut scopes = settings.scopes.clone();
    if scopes.is_empty() {
        scopes = manager.select_initial_scopes(&[]).await;
        if let Some(login) = before.login.as_ref().filter(|_| before.challenge.is_some()) {
            scopes.extend(login.scopes.iter().cloned());
        }
    }
    let offers_refresh = metadata
        .scopes_supported
        .iter()
        .flatten()
        .any(|scope| scope == OFFLINE_ACCESS);
    if offers_refresh && !scopes.is_empty() {
        scopes.push(OFFLINE_ACCESS.into());
    }
    scopes.retain(|scope| !settings.client_credentials || scope != OFFLINE_ACCESS);
    let mut seen = std::collections::HashSet::new();
    scopes.retain(|scope| seen.insert(scope.clone()));
    scopes
}

fn sends_secret_in_body(metadata: &AuthorizationMetadata) -> bool {
    let methods = metadata
        .additional_fields
        .get("token_endpoint_auth_methods_supported");
    let has = |method: &str| {
        methods
            .and_then(|methods| methods.as_array())
            .is_some_and(|methods| methods.contains(&json!(method)))
    };
    has("client_secret_post") && !has("client_secret_basic")
}

fn query_field(query: Option<&str>, name: &str) -> Option<String> {
    let mut fields = url::form_urlencoded::parse(query?.as_bytes());
    fields
        .find(|(key, _)| key == name)
        .map(|(_, value)| value.into_owned())
}

/// The query with which the browser comes back. Any page can send a browser here, so one without the state is ignored.
async fn wait_for_browser(socket: TcpListener, state: String) -> Option<String> {
    let (found, mut queries) = mpsc::channel(1);
    let callback = move |RawQuery(query): RawQuery| async move {
        if query_field(query.as_deref(), "state") != Some(state) {
            return (
                http::StatusCode::BAD_REQUEST,
                "This is not the sign-in that toolgate waits for.",
            );
        }
        let _ = found.try_send(query);
        (
            http::StatusCode::OK,
            "toolgate has the answer. You can close this page.",
        )
    };
    let app = axum::Router::new().route(CALLBACK, axum::routing::get(callback));
    let mut query = None;
    let answered = async { query = queries.recv().await.flatten() };
    let limits = Limits {
        // A browser opens spare connections, which must not keep the login waiting.
        header_timeout: Duration::from_secs(3),
        ..Limits::DEFAULT
    };
    listen::serve(socket, TowerToHyperService::new(app), limits, answered).await;
    query
}

/// The client for a login. A server chooses the addresses, so it reaches no private one unless the server is at one.
struct Discovery {
    client: reqwest::Client,
    resolver: CheckedResolver,
}

#[derive(Clone)]
struct CheckedResolver {
    addresses: OAuthAddressPolicy,
    /// The operator chose this one.
    own_host: String,
}

impl Resolve for CheckedResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let Self {
            addresses,
            own_host,
        } = self.clone();
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str().to_owned(), 0)).await?;
            let is_allowed = |address: &SocketAddr| {
                name.as_str() == own_host || addresses.allows_resolved_ip(address.ip())
            };
            let allowed: Vec<_> = found.filter(is_allowed).collect();
            if allowed.is_empty() {
                return Err(format!("{} has only private addresses", name.as_str()).into());
            }
            Ok(Box::new(allowed.into_iter()) as Addrs)
        })
    }
}

impl Discovery {
    fn new(url: &Url) -> Result<Self, Problem> {
        let resolver = CheckedResolver {
            addresses: OAuthAddressPolicy::new(url),
            own_host: url.host_str().unwrap_or_default().to_owned(),
        };
        let mut builder = tls::client(&[])
            .timeout(TOKEN_TIMEOUT)
            .dns_resolver(resolver.clone());
        if tls::is_loopback(url) {
            builder = builder.no_proxy();
        }
        Ok(Self {
            client: builder.build()?,
            resolver,
        })
    }

    async fn fetch(&self, request: reqwest::Request) -> Result<http::Response<Vec<u8>>, Problem> {
        let url = request.url();
        if !is_private_way(url) || !self.resolver.addresses.allows_url(url) {
            return Err(format!(
                "{} is not a public https address",
                url.origin().ascii_serialization()
            )
            .into());
        }
        let response = self.client.execute(request).await.map_err(tls::describe)?;
        let mut answer = http::Response::new(Vec::new());
        *answer.status_mut() = response.status();
        *answer.headers_mut() = response.headers().clone();
        // An open stream has no end to wait for, and only its status counts.
        let kind = response.headers().get(http::header::CONTENT_TYPE);
        if kind.is_none_or(|kind| !kind.as_bytes().starts_with(b"text/event-stream")) {
            let body = tls::read_within(response, MAX_TOKEN_RESPONSE as usize)
                .await
                .map_err(tls::describe)?;
            *answer.body_mut() = body.ok_or_else(|| {
                format!("an answer is larger than the limit of {MAX_TOKEN_RESPONSE} bytes")
            })?;
        }
        Ok(answer)
    }

    /// In the version of 2025-03-26 a server has its metadata at its root, whatever path its issuer has.
    async fn own_metadata(&self, url: &Url) -> Result<AuthorizationMetadata, Problem> {
        let request = self
            .client
            .get(url.join("/.well-known/oauth-authorization-server")?);
        let metadata: AuthorizationMetadata =
            serde_json::from_slice(self.fetch(request.build()?).await?.body())?;
        if !metadata
            .issuer
            .as_ref()
            .is_some_and(|issuer| has_origin_of(url, issuer))
        {
            return Err("its metadata names another server as the issuer".into());
        }
        Ok(metadata)
    }

    async fn client_credentials(
        &self,
        login: &Login,
        secret: Option<&str>,
    ) -> Result<Tokens, Problem> {
        let mut grant = Grant::client_credentials(login);
        let mut request = self.client.post(&login.token_endpoint);
        if let Some((user, password)) = grant.authenticate(login, secret) {
            request = request.basic_auth(user, Some(password));
        }
        let answer = self.fetch(request.form(&grant.0).build()?).await?;
        let tokens = serde_json::from_slice(answer.body());
        Ok(tokens.map_err(|_| {
            format!(
                "its authorization server answered {} with no token",
                answer.status()
            )
        })?)
    }
}

/// It follows no redirect. rmcp follows those of discovery itself, within one origin.
impl OAuthHttpClient for Discovery {
    fn execute(&self, request: OAuthHttpRequest) -> OAuthHttpClientFuture<'_> {
        Box::pin(async move { self.fetch(request.request.try_into()?).await })
    }
}
