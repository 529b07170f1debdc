//! Builds a request and sends it, hop by hop.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine as _;
use bytes::Bytes;
use reqwest::Request;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderMap, HeaderName, HeaderValue};
use serde::Serialize;

use super::exchange::Exchange;
use super::network::Refusal;
use super::{Client, HttpError, Response, Scope, redirect};
use crate::record::Ending;

/// The most that the `http` crate sends.
const MAX_URL: usize = 65_534;
const MAX_REDIRECTS: usize = 10;

/// A request being built. Its methods are those of reqwest's, and a mistake shows when it is sent.
#[must_use = "a request does nothing until it is sent"]
pub struct RequestBuilder {
    scope: Arc<Scope>,
    client: Arc<Client>,
    request: Result<Request, HttpError>,
    body: Option<Bytes>,
    recorded: Option<Bytes>,
    timeout: Duration,
    read_ahead: bool,
}

fn invalid(problem: impl Display) -> HttpError {
    HttpError::Invalid(problem.to_string())
}

impl RequestBuilder {
    pub(super) fn new(scope: Arc<Scope>, client: Arc<Client>, request: Result<Request, HttpError>) -> Self {
        Self { timeout: client.timeout, scope, client, request, body: None, recorded: None, read_ahead: true }
    }

    fn change(mut self, change: impl FnOnce(&mut Request) -> Result<(), HttpError>) -> Self {
        self.request = self.request.and_then(|mut request| change(&mut request).map(|()| request));
        self
    }

    /// Adds a header.
    pub fn header<K, V>(self, name: K, value: V) -> Self
    where
        K: TryInto<HeaderName, Error: Display>,
        V: TryInto<HeaderValue, Error: Display>,
    {
        self.change(|request| {
            request.headers_mut().append(name.try_into().map_err(invalid)?, value.try_into().map_err(invalid)?);
            Ok(())
        })
    }

    /// Sets several headers.
    pub fn headers(self, headers: HeaderMap) -> Self {
        self.change(|request| {
            match request.headers_mut() {
                none if none.is_empty() => *none = headers,
                some => some.extend(headers),
            }
            Ok(())
        })
    }

    /// Sends a bearer token.
    pub fn bearer_auth(self, token: impl Display) -> Self {
        self.header(AUTHORIZATION, format!("Bearer {token}"))
    }

    /// Sends a user name and password.
    pub fn basic_auth(self, user: impl Display, password: Option<impl Display>) -> Self {
        let pair = format!("{user}:{}", password.map(|password| password.to_string()).unwrap_or_default());
        self.header(AUTHORIZATION, format!("Basic {}", base64::prelude::BASE64_STANDARD.encode(pair)))
    }

    /// Adds to the query.
    pub fn query<T: Serialize + ?Sized>(self, query: &T) -> Self {
        self.change(|request| {
            let url = request.url_mut();
            query.serialize(serde_urlencoded::Serializer::new(&mut url.query_pairs_mut())).map_err(invalid)?;
            if url.query() == Some("") {
                url.set_query(None);
            }
            Ok(())
        })
    }

    /// Sends JSON.
    pub fn json<T: Serialize + ?Sized>(self, json: &T) -> Self {
        self.typed_body("application/json", serde_json::to_vec(json).map_err(invalid))
    }

    /// Sends a form.
    pub fn form<T: Serialize + ?Sized>(self, form: &T) -> Self {
        self.typed_body(
            "application/x-www-form-urlencoded",
            serde_urlencoded::to_string(form).map(String::into_bytes).map_err(invalid),
        )
    }

    fn typed_body(self, kind: &'static str, body: Result<Vec<u8>, HttpError>) -> Self {
        match body {
            Ok(body) => self.body(body).change(|request| {
                request.headers_mut().entry(CONTENT_TYPE).or_insert(HeaderValue::from_static(kind));
                Ok(())
            }),
            Err(error) => self.change(|_| Err(error)),
        }
    }

    /// Sends bytes or text.
    pub fn body(self, body: impl Into<Bytes>) -> Self {
        Self { body: Some(body.into()), ..self }
    }

    /// Records these bytes in place of the body. A [`Model`](crate::Model) records only its new items this way.
    pub fn record_body_as(self, recorded: impl Into<Bytes>) -> Self {
        Self { recorded: Some(recorded.into()), ..self }
    }

    /// How long this request may take, with its redirects and to the end of its body.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Leaves even a small body unread, and so unrecorded, until it is asked for.
    pub(crate) fn streamed(self) -> Self {
        Self { read_ahead: false, ..self }
    }

    /// Checks the request against the endpoint index, sends it, and does the same for each redirect.
    pub async fn send(self) -> Result<Response, HttpError> {
        let Self { scope, client, request, mut body, recorded, timeout, read_ahead } = self;
        let (mut request, started) = (request?, Instant::now());
        if request.headers().contains_key(HOST) {
            return Err(invalid(
                "a Host header would reach another site than the one that was checked; put the host in the URL",
            ));
        }
        for name in client.headers.keys() {
            if !request.headers().contains_key(name) {
                let meant = client
                    .headers
                    .get_all(name)
                    .into_iter()
                    .filter(|value| !value.is_sensitive() || client.owns(request.url()));
                for value in meant.cloned().collect::<Vec<_>>() {
                    request.headers_mut().append(name, value);
                }
            }
        }
        for _ in 0..=MAX_REDIRECTS {
            if request.url().as_str().len() > MAX_URL {
                return Err(invalid(format_args!("the URL is longer than the limit of {MAX_URL} bytes")));
            }
            let shown = body.as_ref().map_or(&[][..], |body| recorded.as_ref().unwrap_or(body));
            let exchange = Exchange::begin(&scope, &client, &request, shown)?;
            let (method, headers) = (request.method().clone(), request.headers().clone());
            *request.body_mut() = body.clone().map(Into::into);
            *request.timeout_mut() = Some(timeout.saturating_sub(started.elapsed()));

            let response = hop(&exchange, &client, request).await?;
            exchange.answered(&response)?;
            let redirect = redirect::follow(&response, method, headers, &mut body, &scope.redactor(&client));
            match redirect
                .map_err(|problem| exchange.fail(HttpError::Redirect { url: exchange.url.clone(), problem }))?
            {
                None => return Response::new(response, exchange, client.max_response, read_ahead).await,
                Some(next) => request = next,
            }
            exchange.end(Ending::Redirected);
        }
        Err(HttpError::Redirect {
            url: scope.redactor(&client).url(request.url()),
            problem: "there were more than 10 redirects",
        })
    }
}

/// The one place from which a request leaves. The URL that is checked is the very one that is sent.
async fn hop(exchange: &Exchange, client: &Client, request: Request) -> Result<reqwest::Response, HttpError> {
    let network = &exchange.scope.network;
    let route = match network.admit(client, request.method().as_str(), request.url()).await {
        Ok(route) => route,
        Err(Refusal::Blocked(detail)) => return Err(exchange.blocked(detail)),
        Err(Refusal::Store(error)) => return Err(exchange.fail(error.into())),
    };
    // What cannot be recorded does not leave.
    exchange.scope.log()?.ready().await.map_err(|error| exchange.fail(error.into()))?;
    match &network.canned {
        Some(canned) => {
            let (mut parts, body) = canned(&request).into_parts();
            let with_url = reqwest::ResponseBuilderExt::url(::http::Response::builder(), request.url().clone());
            parts.extensions = with_url.extensions_ref().cloned().unwrap_or_default();
            Ok(::http::Response::from_parts(parts, body).into())
        }
        None => {
            let pool = client.pools.client(route)?;
            exchange.awaits_answer(true);
            let answer = pool.execute(request).await;
            if answer.as_ref().err().is_none_or(reqwest::Error::is_connect) {
                exchange.awaits_answer(false);
            }
            answer.map_err(|error| exchange.broke(error))
        }
    }
}

impl fmt::Debug for RequestBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let request = self
            .request
            .as_ref()
            .map(|request| (request.method(), self.scope.redactor(&self.client).url(request.url())));
        f.debug_tuple("RequestBuilder").field(&request).finish()
    }
}
