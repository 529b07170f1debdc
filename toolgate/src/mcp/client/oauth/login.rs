//! Signs a person in to a remote server: discovery, registration, and the authorization code with PKCE.

use std::fmt::Display;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::RawQuery;
use hyper_util::service::TowerToHyperService;
use rmcp::transport::auth::{
    AuthError, AuthorizationManager, AuthorizationMetadata, OAuthClientConfig,
};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use url::Url;

use super::discovery::{Discovery, Problem, has_origin_of, is_safe_for_tokens};
use super::file::{Entry, Login, Logins};
use crate::gate::policy::{McpOAuth, McpServer};
use crate::listen::{self, Limits};
use crate::mcp::McpError;
use crate::{ConfigError, Store};

/// How long a person has to sign in.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(600);
const CALLBACK: &str = "/callback";
const OFFLINE_ACCESS: &str = "offline_access";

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
    if !is_safe_for_tokens(&url) {
        return Err(wrong(
            "its token would travel in the clear; use an https `url`",
        ));
    }
    Ok(url)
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
    if !is_safe_for_tokens(&page) {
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
