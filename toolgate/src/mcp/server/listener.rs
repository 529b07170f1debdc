//! Listens on loopback, for clients that have a token.

use std::collections::HashMap;
use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpSocket};

use super::Server;
use super::http::{Endpoint, PATH};
use crate::journal::{Role, StoreError, Token};
use crate::listen::{self, Limits};
use crate::mcp::McpError;
use crate::mcp::client::ClientTraits;
use crate::record::{Digest, Timestamp};
use crate::{ConfigError, Store};

const MIN_TOKEN: usize = 16;
/// What the system has taken counts as written. By default it would take megabytes that the client has not read.
const SEND_BUFFER: u32 = 128 << 10;
const BACKLOG: u32 = 1024;
/// How long the store's word on a token is used before it is read again.
const TOKEN_FRESH: Duration = Duration::from_secs(1);

/// A [`Server`] that has its port. Each token has a session of its own, unless the server names one for all.
#[must_use = "a listener does nothing until it is served"]
pub struct Listener {
    server: Arc<Server>,
    socket: TcpListener,
    address: SocketAddr,
    tokens: Tokens,
    limits: Limits,
}

/// Who has a token.
#[derive(Clone, PartialEq)]
pub(super) struct Holder {
    pub(super) name: String,
    pub(super) tenant: Option<Arc<str>>,
}

/// The tokens that a listener takes.
pub(super) enum Tokens {
    One(Digest),
    /// With the holders of those that were found lately, and when.
    InStore(Store, Mutex<HashMap<Digest, (Holder, Timestamp)>>),
}

impl Tokens {
    /// The holder of a token, if it is taken. Digests are compared, so the time that it takes says nothing about a token.
    pub(super) async fn holder(&self, secret: &str) -> Result<Option<Holder>, StoreError> {
        let digest = Token::digest(secret);
        let (store, found) = match self {
            Self::One(own) => {
                // The name goes into the journal, so it has only a little of the digest.
                let name = format!("{digest:.8}");
                return Ok((*own == digest).then_some(Holder { name, tenant: None }));
            }
            Self::InStore(store, found) => (store, found),
        };
        let now = store.now();
        let is_fresh = |at: Timestamp| at <= now && now.since(at) < TOKEN_FRESH;
        if let Some((holder, _)) = found.lock().get(&digest).filter(|(_, at)| is_fresh(*at)) {
            return Ok(Some(holder.clone()));
        }
        let token = store
            .token(digest)
            .await?
            .filter(|token| token.role.includes(Role::Check));
        let mut found = found.lock();
        found.retain(|_, (_, at)| is_fresh(*at));
        let holder = token.map(|Token { name, tenant, .. }| Holder { name, tenant });
        found.extend(holder.clone().map(|holder| (digest, (holder, now))));
        Ok(holder)
    }
}

impl Server {
    /// Binds a port on 127.0.0.1, or any free one for 0. Clients must send `token` as `Authorization: Bearer`.
    ///
    /// # Errors
    ///
    /// The token is not at least 16 ASCII characters without spaces, the port cannot be bound, or none of a proxy's
    /// servers can be reached.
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
        self.bind(port, Tokens::One(Token::digest(token))).await
    }

    /// The same for clients that have any token of the store with the role `check`, as [`Store::add_token`] makes them.
    ///
    /// # Errors
    ///
    /// The port cannot be bound, or none of a proxy's servers can be reached.
    pub async fn listen_with_store_tokens(self, port: u16) -> Result<Listener, McpError> {
        let tokens = Tokens::InStore(self.guard.store().clone(), Mutex::default());
        self.bind(port, tokens).await
    }

    async fn bind(self, port: u16, tokens: Tokens) -> Result<Listener, McpError> {
        let socket = bind_loopback(port).map_err(McpError::Listen)?;
        let address = socket.local_addr().map_err(McpError::Listen)?;
        // A key that is not valid shows now, and not at the first request.
        self.session_of(None)?;
        self.meet(ClientTraits::any()).await?;
        Ok(Listener {
            server: Arc::new(self),
            socket,
            address,
            tokens,
            limits: Limits::DEFAULT,
        })
    }
}

fn bind_loopback(port: u16) -> std::io::Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    // On Windows it would let another program take the port.
    socket.set_reuseaddr(cfg!(not(windows)))?;
    socket.set_send_buffer_size(SEND_BUFFER)?;
    socket.bind((Ipv4Addr::LOCALHOST, port).into())?;
    socket.listen(BACKLOG)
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
            tokens,
            limits,
            ..
        } = self;
        // Dropping this future cancels the requests too.
        let closes = server.closing.clone().drop_guard();
        let app = TowerToHyperService::new(Endpoint::router(&server, tokens));
        tokio::select! {
            () = listen::serve(socket, app, limits, std::future::pending()) => {}
            () = server.watch_acceptances() => {}
            () = server.guard.stopping().cancelled() => {}
        }
        drop(closes);
        server.finish().await
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener")
            .field("url", &self.url())
            .finish_non_exhaustive()
    }
}
