//! Builds a request and sends it, and each request that it is redirected to.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ::http::header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderMap, HeaderName, HeaderValue};
use base64::Engine as _;
use bytes::Bytes;
use reqwest::Request;
use serde::Serialize;

use super::exchange::Exchange;
use super::network::Refusal;
use super::path::Target;
use super::pools::Route;
use super::redact::Author;
use super::response::Reading;
use super::{Client, HttpError, Response, Scope, credential, redirect};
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
    /// The URL as the caller wrote it, if it was given as text.
    target: Option<Target>,
    body: Option<Bytes>,
    recorded: Option<Bytes>,
    timeout: Duration,
    reading: Reading,
    author: Author,
}

fn invalid(problem: impl Display) -> HttpError {
    HttpError::Invalid(problem.to_string())
}

impl RequestBuilder {
    pub(super) fn new(
        scope: Arc<Scope>,
        client: Arc<Client>,
        request: Result<Request, HttpError>,
    ) -> Self {
        Self {
            timeout: client.timeout,
            scope,
            client,
            request,
            target: None,
            body: None,
            recorded: None,
            reading: Reading::Ahead,
            author: Author::Caller,
        }
    }

    pub(super) fn written_as(self, target: Target) -> Self {
        Self {
            target: Some(target),
            ..self
        }
    }

    /// Fills in `{name}` in the URL's path. The value is percent-encoded, so that it stays within its segment.
    /// The value of a `{*name}` keeps its slashes.
    ///
    /// ```
    /// # use toolgate::prelude::*;
    /// #[trusted_http(base_url = "https://shop.example", endpoints = ["GET https://shop.example/customers/{id}/notes"])]
    /// struct Shop;
    ///
    /// # #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// # let canned = toolgate::testing::CannedHttp::new();
    /// # let http = canned.client::<Shop>().await?;
    /// let response = http.get("/customers/{id}/notes").path_param("id", "7?all").send().await?;
    /// assert_eq!(response.url().path(), "/customers/7%3Fall/notes");
    /// # Ok(()) }
    /// ```
    ///
    /// The request is not sent if a value is empty, `.` or `..`, if the path has no such name, or if a name in the
    /// path gets no value.
    pub fn path_param(mut self, name: &str, value: impl Display) -> Self {
        if let Some(target) = &mut self.target {
            target.set(name, value.to_string());
        }
        self
    }

    fn change(mut self, change: impl FnOnce(&mut Request) -> Result<(), HttpError>) -> Self {
        // The first mistake is the one that is reported.
        if let Ok(request) = &mut self.request
            && let Err(error) = change(request)
        {
            self.request = Err(error);
        }
        self
    }

    /// Adds a header.
    pub fn header<K, V>(self, name: K, value: V) -> Self
    where
        K: TryInto<HeaderName, Error: Display>,
        V: TryInto<HeaderValue, Error: Display>,
    {
        self.change(|request| {
            request.headers_mut().append(
                name.try_into().map_err(invalid)?,
                value.try_into().map_err(invalid)?,
            );
            Ok(())
        })
    }

    /// Sets several headers.
    pub fn headers(self, headers: HeaderMap) -> Self {
        self.change(|request| {
            request.headers_mut().extend(headers);
            Ok(())
        })
    }

    /// Sends a bearer token.
    pub fn bearer_auth(self, token: impl Display) -> Self {
        self.header(AUTHORIZATION, format!("Bearer {token}"))
    }

    /// Sends a user name and password.
    pub fn basic_auth(self, user: impl Display, password: Option<impl Display>) -> Self {
        let pair = format!(
            "{user}:{}",
            password
                .map(|password| password.to_string())
                .unwrap_or_default()
        );
        self.header(
            AUTHORIZATION,
            format!("Basic {}", base64::prelude::BASE64_STANDARD.encode(pair)),
        )
    }

    /// Adds to the query.
    pub fn query<T: Serialize + ?Sized>(self, query: &T) -> Self {
        self.change(|request| {
            let url = request.url_mut();
            query
                .serialize(serde_urlencoded::Serializer::new(
                    &mut url.query_pairs_mut(),
                ))
                .map_err(invalid)?;
            if url.query() == Some("") {
                url.set_query(None);
            }
            Ok(())
        })
    }

    /// Sends JSON.
    pub fn json<T: Serialize + ?Sized>(self, json: &T) -> Self {
        self.typed_body(
            "application/json",
            serde_json::to_vec(json).map_err(invalid),
        )
    }

    /// Sends a form.
    pub fn form<T: Serialize + ?Sized>(self, form: &T) -> Self {
        self.typed_body(
            "application/x-www-form-urlencoded",
            serde_urlencoded::to_string(form)
                .map(String::into_bytes)
                .map_err(invalid),
        )
    }

    fn typed_body(self, kind: &'static str, body: Result<Vec<u8>, HttpError>) -> Self {
        match body {
            Ok(body) => self.body(body).change(|request| {
                request
                    .headers_mut()
                    .entry(CONTENT_TYPE)
                    .or_insert(HeaderValue::from_static(kind));
                Ok(())
            }),
            Err(error) => self.change(|_| Err(error)),
        }
    }

    /// Sends bytes or text.
    pub fn body(self, body: impl Into<Bytes>) -> Self {
        Self {
            body: Some(body.into()),
            ..self
        }
    }

    /// Records these bytes in place of the body. A [`Model`](crate::Model) records only its new items this way.
    pub fn record_body_as(self, recorded: impl Into<Bytes>) -> Self {
        Self {
            recorded: Some(recorded.into()),
            ..self
        }
    }

    /// How long this request may take, with its redirects and to the end of its body.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Leaves even a small body unread, and so unrecorded, until it is asked for.
    pub(crate) fn streamed(self) -> Self {
        Self {
            reading: Reading::OnDemand,
            ..self
        }
    }

    /// Says that a confined program wrote it, so that nothing in it is taken for a secret of the application's.
    pub(crate) fn forwarded(self) -> Self {
        Self {
            author: Author::Server,
            ..self
        }
    }

    /// Checks the request against the endpoint index, sends it, and does the same for each redirect.
    ///
    /// # Errors
    ///
    /// See [`Http`](super::Http#errors). A 4xx or 5xx status is not an error.
    pub async fn send(self) -> Result<Response, HttpError> {
        let Self {
            scope,
            client,
            request,
            target,
            mut body,
            recorded,
            timeout,
            reading,
            mut author,
        } = self;
        let mut request = request?;
        let started = Instant::now();
        if request.headers().contains_key(HOST) {
            return Err(invalid(
                "a Host header would reach another site than the one that was checked; put the host in the URL",
            ));
        }
        // The index reads that method as a tunnel's, and would not look at the path.
        if request.method() == ::http::Method::CONNECT {
            return Err(invalid(
                "CONNECT asks a proxy for a tunnel, and cannot be sent as a request",
            ));
        }
        // It is refused only once its exchange has begun, so that the refusal is on record.
        let mut unsafe_target = None;
        if let Some(target) = target {
            let target = target.fill_in(request.url_mut(), client.base_url.as_ref())?;
            unsafe_target = target.check(request.method()).err();
        }
        client.add_headers(&mut request);
        for _ in 0..=MAX_REDIRECTS {
            if request.url().as_str().len() > MAX_URL {
                return Err(invalid(format_args!(
                    "the URL is longer than the limit of {MAX_URL} bytes"
                )));
            }
            let shown: &[u8] = match &body {
                Some(body) => recorded.as_ref().unwrap_or(body),
                None => &[],
            };
            let exchange = Exchange::begin(&scope, &client, &request, shown, author)?;
            if let Some(problem) = unsafe_target {
                return Err(exchange.unsafe_to_send(&problem.to_string()));
            }
            let method = request.method().clone();
            let headers = request.headers().clone();
            *request.body_mut() = body.clone().map(Into::into);
            *request.timeout_mut() = Some(timeout.saturating_sub(started.elapsed()));

            let response = send_once(&exchange, &client, request).await?;
            exchange.answered(&response)?;
            let redirect = redirect::follow(
                &response,
                method,
                headers,
                &mut body,
                &scope.redactor(&client, author),
            );
            match redirect {
                Ok(Some(next)) => request = next,
                Ok(None) => {
                    return Response::new(response, exchange, client.max_response, reading).await;
                }
                Err(problem) => {
                    return Err(exchange.fail(HttpError::Redirect {
                        url: exchange.url.clone(),
                        problem,
                    }));
                }
            }
            exchange.end(Ending::Redirected);
            author = Author::Server;
        }
        Err(HttpError::Redirect {
            url: scope.redactor(&client, author).url(request.url()),
            problem: "there were more than 10 redirects",
        })
    }
}

/// Every check that a request or a tunnel must pass before a connection is made. A refusal is recorded.
pub(super) async fn admit(
    exchange: &Exchange,
    client: &Client,
    request: &Request,
) -> Result<Route, HttpError> {
    let network = &exchange.scope.network;
    let method = request.method().as_str();
    let limits = exchange.scope.limits.get();
    let of_tool = limits.and_then(|limits| limits.endpoints.as_deref());
    let route = match network.admit(client, of_tool, method, request.url()).await {
        Ok(route) => route,
        Err(Refusal::Blocked(detail)) => return Err(exchange.blocked(detail)),
        Err(Refusal::Store(error)) => return Err(exchange.fail(error.into())),
    };
    let entry = || network.suggested_entry(method, request.url());
    if let Some(limits) = limits
        && let Some(objection) = limits.objection(client, request, entry)
    {
        return Err(exchange.unsafe_to_send(&exchange.scrub(objection)));
    }
    if credential::would_travel_in_the_clear(request, client, &exchange.scope.secrets) {
        return Err(exchange.unsafe_to_send(
            "It would take a credential over plain HTTP to another machine. Use https, or a tunnel on loopback.",
        ));
    }
    // What cannot be recorded does not leave.
    exchange
        .scope
        .log()?
        .ready()
        .await
        .map_err(|error| exchange.fail(error.into()))?;
    Ok(route)
}

/// The one place from which a request leaves. The URL that is checked is the very one that is sent.
async fn send_once(
    exchange: &Exchange,
    client: &Client,
    request: Request,
) -> Result<reqwest::Response, HttpError> {
    let network = &exchange.scope.network;
    let route = admit(exchange, client, &request).await?;
    match &network.canned {
        Some(canned) => {
            exchange.sending(&request);
            let (mut parts, body) = canned(&request).into_parts();
            // reqwest keeps a response's URL in an extension that only a builder can set.
            let with_url = reqwest::ResponseBuilderExt::url(
                ::http::Response::builder(),
                request.url().clone(),
            );
            parts.extensions = with_url.extensions_ref().cloned().unwrap_or_default();
            Ok(::http::Response::from_parts(parts, body).into())
        }
        None => {
            let pool = client.pools.client(route)?;
            exchange.sending(&request);
            let answer = pool.execute(request).await;
            if answer
                .as_ref()
                .is_err_and(|error| error.is_connect() || error.is_builder())
            {
                exchange.never_left();
            }
            answer.map_err(|error| exchange.transport_failed(error))
        }
    }
}

impl fmt::Debug for RequestBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let request = self.request.as_ref().map(|request| {
            (
                request.method(),
                self.scope
                    .redactor(&self.client, self.author)
                    .url(request.url()),
            )
        });
        f.debug_tuple("RequestBuilder").field(&request).finish()
    }
}
