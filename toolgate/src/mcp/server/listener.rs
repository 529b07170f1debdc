//! Serves streamable HTTP on loopback, to clients that have the token.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{Method, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse as _, Response};
use hyper_util::service::TowerToHyperService;
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use tokio::net::TcpListener;

use super::{Handler, Server};
use crate::ConfigError;
use crate::listen::{self, Limits};
use crate::mcp::McpError;
use crate::record::Digest;

const PATH: &str = "/mcp";
const MIN_TOKEN: usize = 16;
/// A session that has been quiet for this long is closed, and its run with it.
const IDLE: Duration = Duration::from_secs(3600);
const MAX_SESSIONS: usize = 1000;
const ORIGINS: [&str; 3] = ["http://localhost:*", "http://127.0.0.1:*", "http://[::1]:*"];

/// A [`Server`] that has its port. Each session of a client is one run.
#[must_use = "a listener does nothing until it is served"]
pub struct Listener {
    server: Arc<Server>,
    socket: TcpListener,
    address: SocketAddr,
    token: Digest,
    limits: Limits,
}

impl Server {
    /// Binds a port on 127.0.0.1, or any free one for 0. Clients must send `token` as `Authorization: Bearer`.
    ///
    /// # Errors
    ///
    /// The token is not at least 16 ASCII characters without spaces, or the port cannot be bound.
    pub async fn listen(self, port: u16, token: &str) -> Result<Listener, McpError> {
        let token = token.trim();
        if token.len() < MIN_TOKEN || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(ConfigError::new(format!(
                "an MCP server's token is at least {MIN_TOKEN} ASCII characters without spaces; \
                 make one with `openssl rand -hex 32`"
            ))
            .into());
        }
        self.guard.network().secrets.learn(token);
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
            .await
            .map_err(McpError::Listen)?;
        let address = socket.local_addr().map_err(McpError::Listen)?;
        Ok(Listener {
            server: Arc::new(self),
            socket,
            address,
            token: Digest::of(token.as_bytes()),
            limits: Limits::DEFAULT,
        })
    }
}

impl Listener {
    /// The address to give to clients.
    pub fn url(&self) -> String {
        format!("http://{}{PATH}", self.address)
    }

    /// How many connections are served at once. The default is 512, and one past it gets 503.
    pub fn max_connections(self, connections: NonZeroU16) -> Self {
        Self {
            limits: Limits {
                connections,
                ..self.limits
            },
            ..self
        }
    }

    /// Serves until [`Guard::shutdown`](crate::Guard::shutdown).
    ///
    /// # Errors
    ///
    /// The journal cannot be written at the end.
    pub async fn serve(self) -> Result<(), McpError> {
        let Self {
            server,
            socket,
            token,
            limits,
            ..
        } = self;
        let stopping = server.guard.stopping().child_token();
        // Dropping this future ends the sessions too.
        let _sessions_end = stopping.clone().drop_guard();
        let config = StreamableHttpServerConfig::default()
            .with_allowed_hosts(["localhost", "127.0.0.1", "::1"])
            .with_allowed_origins(ORIGINS)
            .with_cancellation_token(stopping.clone());
        let mut sessions = LocalSessionManager::default();
        sessions.session_config.keep_alive = Some(IDLE);
        let sessions = Arc::new(sessions);
        let served = server.clone();
        let service =
            StreamableHttpService::new(move || Ok(Handler::new(&served)), sessions.clone(), config);
        let app = axum::Router::new()
            .route_service(PATH, service)
            .layer(middleware::from_fn_with_state(sessions, limit_sessions))
            .layer(middleware::from_fn_with_state(token, authenticate));
        let app = TowerToHyperService::new(app);
        stopping
            .run_until_cancelled(listen::serve(socket, app, limits, std::future::pending()))
            .await;
        server.finish().await
    }
}

/// Digests are compared, so the time that it takes says nothing about the token.
async fn authenticate(State(token): State<Digest>, request: Request, next: Next) -> Response {
    let given = request
        .headers()
        .get(AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.split_once(' '));
    match given {
        Some((scheme, given))
            if scheme.eq_ignore_ascii_case("bearer")
                && Digest::of(given.trim().as_bytes()) == token =>
        {
            next.run(request).await
        }
        _ => (
            StatusCode::UNAUTHORIZED,
            [(WWW_AUTHENTICATE, "Bearer")],
            "Send this server's token as a bearer token.",
        )
            .into_response(),
    }
}

/// A session outlives its connections, so their limit does not bound a client that never ends one.
async fn limit_sessions(
    State(open): State<Arc<LocalSessionManager>>,
    request: Request,
    next: Next,
) -> Response {
    let is_new =
        request.method() == Method::POST && !request.headers().contains_key("mcp-session-id");
    if is_new && open.sessions.read().await.len() >= MAX_SESSIONS {
        let problem =
            format!("This server is at its limit of {MAX_SESSIONS} sessions. End one with DELETE.");
        return (StatusCode::SERVICE_UNAVAILABLE, problem).into_response();
    }
    next.run(request).await
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener")
            .field("url", &self.url())
            .finish_non_exhaustive()
    }
}
