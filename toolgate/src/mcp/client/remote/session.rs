//! One connection to a remote server: its requests, and what their statuses mean.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Method, StatusCode};

use super::events::is_events;
use super::{Remote, twin_of};
use crate::guard::CallContext;
use crate::http::{RequestBuilder, Response, Scope, is_refusal};
use crate::mcp::client::inbox::{Failed, Inbox};
use crate::mcp::protocol::{
    self, METHOD_HEADER, NAME_HEADER, Object, SESSION_HEADER, STATELESS_VERSION, VERSION_HEADER,
    answered_with, header_text, name_of,
};
use crate::record::RunId;
use crate::{Http, HttpError};

/// How long a server is given for what nothing depends on.
pub(super) const BRIEFLY: Duration = Duration::from_secs(3);

/// A request, and how it is sent.
pub(in crate::mcp::client) struct Post<'a> {
    pub(in crate::mcp::client) id: u64,
    pub(in crate::mcp::client) method: &'a str,
    pub(in crate::mcp::client) params: Object,
    pub(in crate::mcp::client) is_stateless: bool,
    pub(in crate::mcp::client) headers: Vec<(String, String)>,
    pub(in crate::mcp::client) call: Option<&'a CallContext>,
    pub(in crate::mcp::client) timeout: Duration,
}

pub(in crate::mcp::client) struct RemoteSession {
    pub(super) remote: Arc<Remote>,
    pub(super) inbox: Arc<Inbox>,
    pub(super) scope: Arc<Scope>,
    pub(super) run: RunId,
    pub(super) id: RwLock<Option<String>>,
    pub(super) version: RwLock<Option<String>>,
}

impl RemoteSession {
    pub(in crate::mcp::client) fn set_version(&self, version: &str) {
        *self.version.write() = Some(version.to_owned());
    }

    pub(super) fn request(&self, scope: &Arc<Scope>, method: Method) -> RequestBuilder {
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
    pub(super) async fn authorized(
        &self,
        build: impl Fn() -> RequestBuilder,
    ) -> Result<Response, Failed> {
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
    pub(in crate::mcp::client) async fn send(&self, message: String) -> Result<(), Failed> {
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
    pub(in crate::mcp::client) async fn exchange(&self, post: Post<'_>) -> Result<(), Failed> {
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

    pub(in crate::mcp::client) async fn end(&self) {
        if self.id.read().is_some() {
            // Any status will do: a server need not let its clients end sessions.
            let _ = self
                .authorized(|| self.request(&self.scope, Method::DELETE).timeout(BRIEFLY))
                .await;
        }
    }
}

pub(super) fn lost(error: HttpError) -> Failed {
    Failed::Lost(format!("did not finish its answer: {error}"))
}

pub(super) fn header(response: &Response, name: &str) -> Option<String> {
    Some(response.headers().get(name)?.to_str().ok()?.to_owned())
}
