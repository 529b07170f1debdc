//! A server that speaks streamable HTTP. Each request goes through [`Http`], so it passes the index and is recorded.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::RwLock;
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Method, StatusCode};
use sse_core::{SseDecoder, SseEvent};
use url::Url;

use super::inbox::{Failed, Inbox};
use super::oauth::Authorization;
use crate::gate::policy::McpServer;
use crate::guard::CallContext;
use crate::http::{Client, ClientConfig, RequestBuilder, Response, Scope, is_refusal};
use crate::journal::StoreError;
use crate::mcp::protocol::{
    self, METHOD_HEADER, NAME_HEADER, Object, SESSION_HEADER, STATELESS_VERSION, VERSION_HEADER,
    answered_with, header_text, name_of,
};
use crate::record::{Endpoint, RunId, RunKind, RunState, Secrets, Start};
use crate::{ConfigError, Guard, Http, HttpError};

const EVENTS: &str = "text/event-stream";
const MAX_EVENT: NonZeroUsize = NonZeroUsize::new(32 << 20).unwrap();
/// How long the stream of notifications is read before it is opened again.
const LISTEN_FOR: Duration = Duration::from_secs(3600);
/// The pause before a stream is opened again, unless the server names one.
const RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// How long a server is given for what nothing depends on.
const BRIEFLY: Duration = Duration::from_secs(3);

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

/// A request, and how it is sent.
pub(super) struct Post<'a> {
    pub(super) id: u64,
    pub(super) method: &'a str,
    pub(super) params: Object,
    pub(super) is_stateless: bool,
    pub(super) headers: Vec<(String, String)>,
    pub(super) call: Option<&'a CallContext>,
    pub(super) timeout: Duration,
}

pub(super) struct RemoteSession {
    remote: Arc<Remote>,
    inbox: Arc<Inbox>,
    scope: Arc<Scope>,
    run: RunId,
    id: RwLock<Option<String>>,
    version: RwLock<Option<String>>,
}

/// Where a stream of events has come to.
struct Position {
    last_event: Option<Arc<str>>,
    retry: Duration,
}

impl Position {
    fn start() -> Self {
        Self {
            last_event: None,
            retry: RETRY,
        }
    }

    fn resume(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.last_event {
            Some(id) => request.header("last-event-id", &**id),
            None => request,
        }
    }
}

impl RemoteSession {
    pub(super) fn set_version(&self, version: &str) {
        *self.version.write() = Some(version.to_owned());
    }

    fn request(&self, scope: &Arc<Scope>, method: Method) -> RequestBuilder {
        let http = Http::<Self>::new(scope.clone(), self.remote.client.clone(), self.run);
        let url = self.remote.url.read().clone();
        let mut headers = self.remote.headers.clone();
        headers.insert(
            ACCEPT,
            HeaderValue::from_static("application/json, text/event-stream"),
        );
        if method == Method::POST {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        let mut request = http.request_to(method, Ok(url)).headers(headers);
        for (name, value) in [(SESSION_HEADER, &self.id), (VERSION_HEADER, &self.version)] {
            if let Some(value) = value.read().as_deref() {
                request = request.header(name, value);
            }
        }
        request
    }

    /// Sends a request with the login's token, and once more if the server wants a newer one.
    async fn authorized(&self, build: impl Fn() -> RequestBuilder) -> Result<Response, Failed> {
        let send = async |token: Option<&str>| {
            let request = match token {
                Some(token) => build().bearer_auth(token),
                None => build(),
            };
            request.send().await.map_err(|error| self.failed(error))
        };
        let Some(authorization) = &self.remote.authorization else {
            return send(None).await;
        };
        let token = authorization.token(&self.scope, self.run).await;
        let mut response = send(token.as_deref()).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            let renewed = authorization
                .renew(token.as_deref(), &self.scope, self.run)
                .await;
            if let Some(token) = renewed.map_err(Failed::NotSent)? {
                response = send(Some(&token)).await?;
            }
        }
        let challenge = header(&response, WWW_AUTHENTICATE.as_str());
        let lacks_scope = challenge
            .as_ref()
            .is_some_and(|challenge| challenge.contains("insufficient_scope"));
        match response.status() {
            StatusCode::UNAUTHORIZED => Err(Failed::NotSent(
                authorization.ask_for_login(challenge).await,
            )),
            StatusCode::FORBIDDEN if lacks_scope => Err(Failed::NotSent(
                authorization.ask_for_login(challenge).await,
            )),
            _ => Ok(response),
        }
    }

    fn failed(&self, error: HttpError) -> Failed {
        match error {
            HttpError::Store(_) => {
                // Its run takes nothing more, so the next request gets a new session with a run of its own.
                self.inbox.retire();
                Failed::NotSent(format!("could not be asked: {error}"))
            }
            HttpError::Blocked(_) | HttpError::Invalid(_) => {
                Failed::NotSent(format!("cannot be reached: {error}"))
            }
            _ => Failed::Lost(format!("could not be asked: {error}")),
        }
    }

    /// Turns any status but a success into a failure.
    async fn check(&self, response: Response) -> Result<Response, Failed> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        if status == StatusCode::NOT_FOUND && self.id.read().is_some() {
            self.inbox.retire();
            return Err(Failed::SessionExpired);
        }
        let body: Option<Object> = response.json().await.ok();
        let error = body.and_then(|body| body.get("error").cloned());
        let error = error
            .filter(|error| Object::of(error).is_ok_and(|fields| fields.get("code").is_some()));
        let problem = match &error {
            Some(error) => format!("{}, under the status {status}", answered_with(error)),
            None => format!("answered with the status {status}"),
        };
        Err(if is_refusal(status) {
            Failed::Refused { problem, error }
        } else {
            Failed::Lost(problem)
        })
    }

    /// Posts a notification, or the answer to a request of the server's.
    pub(super) async fn send(&self, message: String) -> Result<(), Failed> {
        let message = bytes::Bytes::from(message);
        let response = self
            .authorized(|| {
                self.request(&self.scope, Method::POST)
                    .body(message.clone())
            })
            .await?;
        self.check(response).await.map(drop)
    }

    /// Posts a request, and hands all that comes back to the inbox. It is never posted twice once it may have been taken.
    pub(super) async fn exchange(&self, post: Post<'_>) -> Result<(), Failed> {
        let Post {
            id,
            method,
            params,
            is_stateless,
            mut headers,
            call,
            timeout,
        } = post;
        let scope = call
            .and_then(|call| call.scope.as_ref())
            .unwrap_or(&self.scope);
        let is_greeting = self.version.read().is_none();
        if is_stateless {
            headers.push((METHOD_HEADER.into(), method.into()));
            headers.extend(
                name_of(method, &params).map(|name| (NAME_HEADER.into(), header_text(&name))),
            );
            headers.extend(is_greeting.then(|| (VERSION_HEADER.into(), STATELESS_VERSION.into())));
        }
        let body = bytes::Bytes::from(protocol::request(id, method, params));
        let build = || {
            let mut request = self
                .request(scope, Method::POST)
                .timeout(timeout)
                .body(body.clone());
            for (name, value) in &headers {
                request = request.header(name, value);
            }
            request
        };
        let mut response = self.authorized(build).await?;
        if is_greeting {
            // A 301 or a 302 has turned the request into a GET.
            if self.follow_redirect(&response)
                && (!response.status().is_success() || header(&response, SESSION_HEADER).is_none())
            {
                response = self.authorized(build).await?;
            }
            if response.status().is_success() && !is_stateless {
                *self.id.write() = header(&response, SESSION_HEADER);
            }
        }
        let response = self.check(response).await?;
        if response.status() == StatusCode::ACCEPTED {
            // Some servers answer on the stream of notifications.
            return Ok(());
        }
        if is_events(&response) {
            return self.read_answer(response, id, scope, timeout).await;
        }
        let body = response.bytes().await.map_err(lost)?;
        self.inbox.receive(&body, Some(id));
        if !self.inbox.is_waiting(id) {
            return Ok(());
        }
        let start = String::from_utf8_lossy(&body[..body.len().min(200)]).into_owned();
        Err(Failed::Lost(format!(
            "gave something other than the answer: {start:?}"
        )))
    }

    /// Goes straight to where the server has redirected to, from now on. Returns whether it has.
    fn follow_redirect(&self, response: &Response) -> bool {
        let mut url = self.remote.url.write();
        let twin = twin_of(&url);
        let has_moved = response.url().path() == twin.path() && twin != *url;
        if has_moved {
            *url = twin;
        }
        has_moved
    }

    /// A server may end the stream before the answer, and have its client read on from the last event.
    async fn read_answer(
        &self,
        mut response: Response,
        id: u64,
        scope: &Arc<Scope>,
        timeout: Duration,
    ) -> Result<(), Failed> {
        let mut position = Position::start();
        loop {
            let read = self.read_events(response, Some(id), &mut position).await;
            if !self.inbox.is_waiting(id) {
                return Ok(());
            }
            let is_stateless = self.version.read().as_deref() == Some(STATELESS_VERSION);
            if position.last_event.is_none()
                || is_stateless
                || matches!(read, Err(HttpError::TooLarge { .. }))
            {
                read.map_err(lost)?;
                return Err(Failed::Lost(
                    "ended its stream before it had answered".into(),
                ));
            }
            tokio::time::sleep(position.retry).await;
            let resumed = self
                .authorized(|| position.resume(self.request(scope, Method::GET).timeout(timeout)))
                .await;
            response = match resumed {
                Ok(response) if response.status().is_success() && is_events(&response) => response,
                _ => {
                    return Err(Failed::Lost(
                        "ended its stream before it had answered, and would not resume it".into(),
                    ));
                }
            };
        }
    }

    /// Reads until the stream ends, or the request that it is `about` has its answer.
    async fn read_events(
        &self,
        mut response: Response,
        about: Option<u64>,
        position: &mut Position,
    ) -> Result<(), HttpError> {
        let mut decoder = SseDecoder::with_limit(MAX_EVENT);
        while let Some(mut chunk) = response.chunk().await? {
            // The client's limit on a response comes before the one on an event.
            while let Some(Ok(event)) = decoder.next(&mut chunk) {
                match event {
                    SseEvent::Retry(millis) => {
                        position.retry = Duration::from_millis(millis.into()).min(LONGEST_RETRY)
                    }
                    SseEvent::Message(event) if event.data.trim().is_empty() => {}
                    SseEvent::Message(event) => {
                        if let Some(owed) = self.inbox.receive(event.data.as_bytes(), about) {
                            let _ = self.send(owed).await;
                        }
                    }
                }
            }
            if let Some(id) = decoder.last_event_id() {
                position.last_event = Some(id.clone());
            }
            if about.is_some_and(|id| !self.inbox.is_waiting(id)) {
                // Reading the body's end, which is normally there already, lets the connection be used again.
                let _ = futures_util::FutureExt::now_or_never(response.chunk());
                response.finish();
                break;
            }
        }
        Ok(())
    }

    /// Reads the server's notifications for as long as it has a stream of them. A stateless one needs a `subscription`.
    pub(super) async fn listen(self: Arc<Self>, subscription: Option<String>) {
        let mut position = Position::start();
        let mut pause = Duration::ZERO;
        while !self.inbox.is_closed() {
            let build = || match &subscription {
                Some(request) => self
                    .request(&self.scope, Method::POST)
                    .header(METHOD_HEADER, "subscriptions/listen")
                    .body(request.clone()),
                None => position.resume(self.request(&self.scope, Method::GET)),
            };
            let opened_at = tokio::time::Instant::now();
            match self.authorized(|| build().timeout(LISTEN_FOR)).await {
                Ok(response) if response.status().is_success() && is_events(&response) => {
                    let _ = self.read_events(response, None, &mut position).await;
                }
                Ok(response) if !response.status().is_server_error() => return,
                Err(Failed::NotSent(_)) => return,
                Ok(_) | Err(_) => {}
            }
            let has_lasted = opened_at.elapsed() > LONGEST_RETRY;
            pause = if has_lasted {
                position.retry
            } else {
                (pause * 2).clamp(position.retry.max(RETRY), LONGEST_RETRY)
            };
            tokio::time::sleep(pause).await;
            // A change may have been announced in between.
            self.inbox.news.is_stale.store(true, Ordering::SeqCst);
        }
    }

    /// In that transport a GET opens a stream, whose first event says where to post.
    pub(super) async fn speaks_legacy_sse(&self) -> bool {
        let first_event = async {
            let mut response = self
                .authorized(|| self.request(&self.scope, Method::GET).streamed())
                .await
                .ok()?;
            let mut decoder = SseDecoder::new();
            while is_events(&response) {
                let mut chunk = response.chunk().await.ok()??;
                while let Some(event) = decoder.next(&mut chunk) {
                    if let SseEvent::Message(event) = event.ok()? {
                        return Some(event.event);
                    }
                }
            }
            None
        };
        let first_event = tokio::time::timeout(BRIEFLY, first_event).await;
        first_event.is_ok_and(|event| event.as_deref() == Some("endpoint"))
    }

    pub(super) async fn end(&self) {
        if self.id.read().is_some() {
            // Any status will do: a server need not let its clients end sessions.
            let _ = self
                .authorized(|| self.request(&self.scope, Method::DELETE).timeout(BRIEFLY))
                .await;
        }
    }
}

fn lost(error: HttpError) -> Failed {
    Failed::Lost(format!("did not finish its answer: {error}"))
}

fn header(response: &Response, name: &str) -> Option<String> {
    Some(response.headers().get(name)?.to_str().ok()?.to_owned())
}

fn is_events(response: &Response) -> bool {
    header(response, CONTENT_TYPE.as_str())
        .is_some_and(|kind| kind.to_ascii_lowercase().starts_with(EVENTS))
}
