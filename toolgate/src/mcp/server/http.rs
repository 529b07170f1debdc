//! The streamable HTTP transport, with and without the protocol's own sessions.
//!
//! What the protocol calls a session is a connection here: it keeps a client's calls in order and knows what that client
//! can do. The session that holds taint and totals follows from the token.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{
    ALLOW, AUTHORIZATION, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, HOST, ORIGIN,
    WWW_AUTHENTICATE,
};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt as _;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::Instant;
use tokio_util::sync::DropGuard;
use url::Url;

use super::Server;
use super::body::frames;
use super::connection::{Connection, Outgoing};
use super::listener::{Holder, Tokens};
use super::methods::unsupported_version;
use crate::mcp::protocol::{
    self, List, METHOD_HEADER, Message, NAME_HEADER, Object, SESSION_HEADER, STATELESS_VERSION,
    Unwritten, VERSION_HEADER, code, header_text, meta, name_of,
};
use crate::record::Json;

pub(super) const PATH: &str = "/mcp";
const MAX_BODY: usize = 4 << 20;
/// A connection that has been quiet for this long is closed.
const IDLE: Duration = Duration::from_secs(3600);
const MAX_CONNECTIONS: usize = 1000;
/// An effect goes on after its client has gone, so the limit on sockets does not bound these.
const MAX_REQUESTS: usize = 2048;
/// How many messages wait in one response for a client that is slow to read.
const MAX_UNWRITTEN: usize = 128;
/// How long a response may be silent.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

pub(super) struct Endpoint {
    server: Arc<Server>,
    tokens: Tokens,
    /// By the ids that clients send in a header.
    connections: Mutex<HashMap<String, Open>>,
    slots: Arc<Semaphore>,
}

struct Open {
    connection: Arc<Connection>,
    holder: Holder,
    used_at: Instant,
}

/// A request that is not taken.
struct Refusal {
    status: StatusCode,
    id: Json,
    error: Json,
}

fn refusal(status: StatusCode, problem: impl Display) -> Refusal {
    Refusal {
        status,
        id: Json::default(),
        error: protocol::error(code::INVALID_REQUEST, problem),
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response = json_response(protocol::response(&self.id, &Err(self.error)).into());
        *response.status_mut() = self.status;
        if self.status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

fn json_response(message: Unwritten) -> Response {
    let headers = [
        (CONTENT_TYPE, HeaderValue::from_static("application/json")),
        (CONTENT_LENGTH, message.text.len().into()),
    ];
    let body = frames(message).map(Ok::<_, Infallible>);
    (headers, Body::from_stream(body)).into_response()
}

fn header(headers: &HeaderMap, name: impl axum::http::header::AsHeaderName) -> Option<&str> {
    headers
        .get(name)
        .map(|value| value.to_str().unwrap_or_default())
}

impl Endpoint {
    pub(super) fn router(server: &Arc<Server>, tokens: Tokens) -> axum::Router {
        let endpoint = Self {
            server: server.clone(),
            tokens,
            connections: Mutex::default(),
            slots: Arc::new(Semaphore::new(MAX_REQUESTS)),
        };
        let handler = axum::routing::any(
            async |State(endpoint): State<Arc<Self>>, request: Request| {
                endpoint.handle(request).await
            },
        );
        axum::Router::new()
            .route(PATH, handler.clone())
            .route(&format!("{PATH}/"), handler)
            .with_state(Arc::new(endpoint))
    }

    async fn handle(&self, request: Request) -> Result<Response, Refusal> {
        let (head, body) = request.into_parts();
        let headers = &head.headers;
        let holder = self.authenticate(headers).await?;
        check_local(headers)?;
        match head.method {
            Method::POST => {
                let body = axum::body::to_bytes(body, MAX_BODY).await.map_err(|_| {
                    let problem = format!(
                        "the message broke off, or is longer than the limit of {MAX_BODY} bytes"
                    );
                    refusal(StatusCode::PAYLOAD_TOO_LARGE, problem)
                })?;
                self.post(headers, &body, &holder).await
            }
            Method::GET if headers.contains_key(SESSION_HEADER) => {
                let connection = self.connection(headers, &holder)?;
                let (outlet, unwritten) = mpsc::channel(MAX_UNWRITTEN);
                let announcing =
                    connection.announce_changes(List::ALL.into(), Object::default(), outlet);
                tokio::spawn(async move {
                    announcing.await;
                    // A client that listens is not idle.
                    drop(connection);
                });
                Ok(Events {
                    unwritten,
                    first: None,
                    cancels: None,
                    is_open: false,
                }
                .into_response())
            }
            Method::DELETE if headers.contains_key(SESSION_HEADER) => {
                self.connection(headers, &holder)?.closed.cancel();
                self.connections
                    .lock()
                    .remove(header(headers, SESSION_HEADER).unwrap_or_default());
                Ok(StatusCode::NO_CONTENT.into_response())
            }
            _ => Ok((StatusCode::METHOD_NOT_ALLOWED, [(ALLOW, "POST")]).into_response()),
        }
    }

    async fn authenticate(&self, headers: &HeaderMap) -> Result<Holder, Refusal> {
        let given = header(headers, AUTHORIZATION).and_then(|value| value.split_once(' '));
        let holder = match given {
            Some((scheme, secret)) if scheme.eq_ignore_ascii_case("bearer") => {
                self.tokens.holder(secret.trim()).await
            }
            _ => Ok(None),
        };
        let holder = holder.map_err(|error| refusal(StatusCode::SERVICE_UNAVAILABLE, error))?;
        let own = &self.server.tenant;
        let holder = holder
            .filter(|holder| own.is_none() || holder.tenant.is_none() || holder.tenant == *own);
        holder.ok_or_else(|| {
            refusal(
                StatusCode::UNAUTHORIZED,
                "Send a token of this server as a bearer token.",
            )
        })
    }

    async fn post(
        &self,
        headers: &HeaderMap,
        body: &[u8],
        holder: &Holder,
    ) -> Result<Response, Refusal> {
        let message = Message::parse(body).map_err(|malformed| Refusal {
            status: StatusCode::BAD_REQUEST,
            id: malformed.id.unwrap_or_default(),
            error: protocol::error(
                malformed.code,
                format_args!("the message was not read: {}", malformed.problem),
            ),
        })?;
        let (outlet, mut unwritten) = mpsc::channel(MAX_UNWRITTEN);
        let Message::Request { id, method, params } = &message else {
            if headers.contains_key(SESSION_HEADER) {
                self.connection(headers, holder)?
                    .accept(message, &outlet, None);
            }
            return Ok(StatusCode::ACCEPTED.into_response());
        };
        let is_stateless = check_version(headers, method, params).map_err(|error| Refusal {
            status: StatusCode::BAD_REQUEST,
            id: id.clone(),
            error,
        })?;
        let slot = self.slots.clone().try_acquire_owned().map_err(|_| {
            let problem =
                format!("This server is at its limit of {MAX_REQUESTS} requests under way.");
            refusal(StatusCode::SERVICE_UNAVAILABLE, problem)
        })?;
        let mut opened = None;
        let connection = if is_stateless {
            let mut connection = self.new_connection(holder)?;
            connection.is_one_request = true;
            Arc::new(connection)
        } else if method == "initialize" {
            let (id, connection) = self.open(holder)?;
            opened = HeaderValue::try_from(id).ok();
            connection
        } else {
            self.connection(headers, holder)?
        };

        // No stream is resumed here, so a request whose stream ends has no way left to get its result.
        let cancels = connection
            .accept(message, &outlet, Some(slot))
            .map(|cancelled| cancelled.drop_guard());
        drop(outlet);
        let first = tokio::time::timeout(KEEP_ALIVE, unwritten.recv())
            .await
            .ok()
            .flatten();
        let mut response = match first {
            Some(Outgoing {
                message,
                is_last: true,
            }) => {
                cancels.map(DropGuard::disarm);
                json_response(message)
            }
            first => Events {
                unwritten,
                first,
                cancels,
                is_open: false,
            }
            .into_response(),
        };
        if let Some(id) = opened {
            response.headers_mut().insert(SESSION_HEADER, id);
        }
        Ok(response)
    }

    fn new_connection(&self, holder: &Holder) -> Result<Connection, Refusal> {
        Connection::new(&self.server, Some(holder))
            .map_err(|error| refusal(StatusCode::INTERNAL_SERVER_ERROR, error))
    }

    fn open(&self, holder: &Holder) -> Result<(String, Arc<Connection>), Refusal> {
        let mut connections = self.connections.lock();
        connections.retain(|_, open| {
            open.used_at.elapsed() < IDLE || Arc::strong_count(&open.connection) > 1
        });
        if connections.len() >= MAX_CONNECTIONS {
            let problem = format!(
                "This server is at its limit of {MAX_CONNECTIONS} sessions. End one with DELETE."
            );
            return Err(refusal(StatusCode::SERVICE_UNAVAILABLE, problem));
        }
        let id = uuid::Uuid::new_v4().to_string();
        let connection = Arc::new(self.new_connection(holder)?);
        let open = Open {
            connection: connection.clone(),
            holder: holder.clone(),
            used_at: Instant::now(),
        };
        connections.insert(id.clone(), open);
        Ok((id, connection))
    }

    fn connection(&self, headers: &HeaderMap, holder: &Holder) -> Result<Arc<Connection>, Refusal> {
        let Some(id) = header(headers, SESSION_HEADER) else {
            let problem = "Send `initialize` first, and then the Mcp-Session-Id header that it is answered with.";
            return Err(refusal(StatusCode::BAD_REQUEST, problem));
        };
        let mut connections = self.connections.lock();
        let Some(open) = connections
            .get_mut(id)
            .filter(|open| open.holder == *holder)
        else {
            return Err(refusal(
                StatusCode::NOT_FOUND,
                "That session has ended. Send `initialize` again.",
            ));
        };
        open.used_at = Instant::now();
        Ok(open.connection.clone())
    }
}

/// A web page can make a browser send requests to loopback, under the page's own name.
fn check_local(headers: &HeaderMap) -> Result<(), Refusal> {
    let is_local = |address: &str| {
        let url = Url::parse(address);
        url.is_ok_and(|url| {
            url.scheme() == "http"
                && matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]"))
        })
    };
    let has_local_host =
        header(headers, HOST).is_some_and(|host| is_local(&format!("http://{host}")));
    if has_local_host && header(headers, ORIGIN).is_none_or(is_local) {
        return Ok(());
    }
    Err(refusal(
        StatusCode::FORBIDDEN,
        "This server takes only a local Host and Origin.",
    ))
}

/// Returns whether the request is stateless. Its headers must then say what its body does.
fn check_version(headers: &HeaderMap, method: &str, params: &Object) -> Result<bool, Json> {
    let in_header = header(headers, VERSION_HEADER);
    let in_body = params.object("_meta").text(meta::VERSION);
    if let Some(unknown) = in_body
        .as_deref()
        .filter(|version| *version != STATELESS_VERSION)
    {
        return Err(unsupported_version(unknown));
    }
    if let Some(unknown) = in_header
        .filter(|version| method != "initialize" && !protocol::versions().contains(version))
    {
        return Err(unsupported_version(unknown));
    }
    if in_body.is_none() {
        return Ok(false);
    }
    let name = name_of(method, params).map(|name| header_text(&name));
    let expected = [
        (VERSION_HEADER, Some(STATELESS_VERSION)),
        (METHOD_HEADER, Some(method)),
        (NAME_HEADER, name.as_deref()),
    ];
    for (name, value) in expected {
        if value.is_some() && header(headers, name) != value {
            let problem =
                format!("the header {name} is missing, or does not say what the body does");
            return Err(protocol::error(code::HEADER_MISMATCH, problem));
        }
    }
    Ok(true)
}

/// A response that is a stream of messages.
struct Events {
    unwritten: mpsc::Receiver<Outgoing>,
    first: Option<Outgoing>,
    /// Cancels the request, if the stream is dropped before its response.
    cancels: Option<DropGuard>,
    /// Something has been written, without which some clients do not take the stream for open.
    is_open: bool,
}

impl Events {
    async fn next(&mut self) -> Option<Unwritten> {
        const COMMENT: &str = ":\n\n";
        let was_open = std::mem::replace(&mut self.is_open, true);
        let outgoing = match self.first.take() {
            Some(first) => first,
            None if !was_open => return Some(COMMENT.to_owned().into()),
            None => match tokio::time::timeout(KEEP_ALIVE, self.unwritten.recv()).await {
                Ok(outgoing) => outgoing?,
                Err(_) => return Some(COMMENT.to_owned().into()),
            },
        };
        if outgoing.is_last {
            self.cancels.take().map(DropGuard::disarm);
            self.unwritten.close();
        }
        let Unwritten { text, receipt } = outgoing.message;
        let text = format!("event: message\ndata: {text}\n\n");
        Some(Unwritten { text, receipt })
    }
}

impl IntoResponse for Events {
    fn into_response(self) -> Response {
        let events = futures_util::stream::unfold(self, async |mut events| {
            let event = events.next().await?;
            Some((event, events))
        });
        let events = events.flat_map(frames).map(Ok::<_, Infallible>);
        let headers = [
            (CONTENT_TYPE, "text/event-stream"),
            (CACHE_CONTROL, "no-cache"),
        ];
        (headers, Body::from_stream(events)).into_response()
    }
}
