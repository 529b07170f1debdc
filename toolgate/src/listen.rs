//! An HTTP/1 server that bounds what its clients may hold. The MCP listener and `toolgate serve` run on it.
//!
//! A server that counts no connections and sets no timer lets clients that stall hold every file descriptor, and the
//! store then cannot open its files. [`serve`] takes any hyper service. For an axum router or another tower service,
//! wrap it in `hyper_util::service::TowerToHyperService`.
//!
//! ```
//! use std::convert::Infallible;
//!
//! use hyper::{Request, Response, body::Incoming, service::service_fn};
//! use toolgate::listen::{self, Limits, Peer};
//!
//! async fn greet(request: Request<Incoming>) -> Result<Response<String>, Infallible> {
//!     Ok(Response::new(format!("Hello, {:?}", request.extensions().get::<Peer>())))
//! }
//!
//! # #[tokio::main] async fn main() -> std::io::Result<()> {
//! # let stop = async {};
//! let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
//! listen::serve(socket, service_fn(greet), Limits::DEFAULT, stop).await;
//! # Ok(()) }
//! ```

use std::collections::HashMap;
use std::convert::Infallible;
use std::error::Error;
use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use ::http::header::{CONNECTION, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use ::http::{Request, Response, StatusCode};
use axum::serve::Listener;
use http_body_util::BodyExt as _;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_io_timeout::TimeoutWriter;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// A request's first line and headers.
const MAX_HEAD: usize = 64 << 10;
/// How many connections past the limit are being told so at once. Any more wait in the system's queue.
const MAX_REFUSALS: usize = 64;
/// How long such a connection has to send its request, so that the queue keeps moving.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);
/// At the limit, a connection gives way once it has been idle for this fraction of the header timeout.
const IDLE_DIVISOR: u32 = 30;

/// What clients may hold of a server. Start from [`Limits::DEFAULT`], and set the fields.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Limits {
    /// Connections that are served at once. One past that takes the place of the one that has been idle longest, if
    /// that has been for a thirtieth of `header_timeout`. Otherwise it gets 503.
    pub connections: NonZeroU16,
    /// How long a connection may go without a whole request head, when it is new and after each answer. It is also
    /// how long a client may go without reading any of an answer.
    pub header_timeout: Duration,
}

impl Limits {
    /// 512 connections and 30 seconds. That leaves room for the store within the usual limit of 1,024 open files.
    pub const DEFAULT: Self = Self {
        connections: NonZeroU16::new(512).unwrap(),
        header_timeout: Duration::from_secs(30),
    };
}

/// The address that a request came from. [`serve`] puts it among each request's extensions.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Peer(pub SocketAddr);

/// Serves until `stop`, and then until the requests under way are answered.
///
/// A request's first line and headers may take 64 KiB. The size of its body, and the time that takes, are for
/// `service` to limit. An error ends only its own connection.
pub async fn serve<S, B>(
    mut socket: TcpListener,
    service: S,
    limits: Limits,
    stop: impl Future<Output = ()>,
) where
    S: Service<Request<Incoming>, Response = Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Into<Box<dyn Error + Send + Sync>>,
    B: Body + Send + 'static,
    B::Data: Send,
    B::Error: Into<Box<dyn Error + Send + Sync>>,
{
    let max_served = usize::from(limits.connections.get());
    let open = Arc::new(Semaphore::new(max_served + MAX_REFUSALS));
    let places = Places::default();
    let tasks = TaskTracker::new();
    let stopping = CancellationToken::new();

    let accept = async {
        // Moved in, since a borrow across `await` would need the service to be `Sync`.
        let service = service;
        while let Ok(open_permit) = open.clone().acquire_owned().await {
            // axum's `accept` waits out errors such as a lack of file descriptors.
            let (stream, peer) = Listener::accept(&mut socket).await;
            let mut connection = Connection {
                stream,
                peer: Peer(peer),
                limits,
                stopping: stopping.child_token(),
            };
            let place = places.take(limits);
            let service = service.clone();
            tasks.spawn(async move {
                if let Some(place) = place {
                    connection.serve_in(place, service).await;
                } else {
                    connection.limits.header_timeout = limits.header_timeout.min(REFUSAL_TIMEOUT);
                    connection
                        .serve(service_fn(move |_| std::future::ready(refusal(max_served))))
                        .await;
                }
                drop(open_permit);
            });
        }
    };
    // A guard, so that dropping this future also tells the connections to close.
    let close_connections = stopping.clone().drop_guard();
    tokio::select! {
        () = accept => {}
        () = stop => {}
    }
    drop(socket);
    drop(close_connections);
    tasks.close();
    tasks.wait().await;
}

/// The connections that are being served.
#[derive(Clone, Default)]
struct Places(Arc<Mutex<Taken>>);

#[derive(Default)]
struct Taken {
    next_id: u64,
    by_id: HashMap<u64, Holder>,
}

struct Holder {
    /// The requests that are under way, until the end of each answer's body.
    requests: usize,
    /// When it began, or last had a request under way.
    busy_at: Instant,
    evicted: CancellationToken,
}

impl Places {
    /// A free place, or else that of an idle connection.
    fn take(&self, limits: Limits) -> Option<Place> {
        let mut taken = self.0.lock();
        if taken.by_id.len() >= usize::from(limits.connections.get()) {
            let idle = taken
                .by_id
                .iter()
                .filter(|(_, holder)| holder.requests == 0);
            let (&id, longest) = idle.min_by_key(|(_, holder)| holder.busy_at)?;
            if longest.busy_at.elapsed() < limits.header_timeout / IDLE_DIVISOR {
                return None;
            }
            longest.evicted.cancel();
            taken.by_id.remove(&id);
        }
        let id = taken.next_id;
        taken.next_id += 1;
        let evicted = CancellationToken::new();
        let holder = Holder {
            requests: 0,
            busy_at: Instant::now(),
            evicted: evicted.clone(),
        };
        taken.by_id.insert(id, holder);
        Some(Place {
            places: self.clone(),
            id,
            evicted,
        })
    }
}

/// One connection's place, which is free again when this is dropped.
struct Place {
    places: Places,
    id: u64,
    evicted: CancellationToken,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.places.0.lock().by_id.remove(&self.id);
    }
}

/// Keeps a connection from counting as idle.
struct Busy(Arc<Place>);

impl Busy {
    fn begin(place: &Arc<Place>) -> Self {
        if let Some(holder) = place.places.0.lock().by_id.get_mut(&place.id) {
            holder.requests += 1;
        }
        Self(place.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        if let Some(holder) = self.0.places.0.lock().by_id.get_mut(&self.0.id) {
            holder.requests -= 1;
            holder.busy_at = Instant::now();
        }
    }
}

struct Connection {
    stream: TcpStream,
    peer: Peer,
    limits: Limits,
    stopping: CancellationToken,
}

impl Connection {
    /// Serves until it ends, or until another connection takes its place.
    async fn serve_in<S, B>(self, place: Place, service: S)
    where
        S: Service<Request<Incoming>, Response = Response<B>>,
        S::Error: Into<Box<dyn Error + Send + Sync>>,
        B: Body + 'static,
        B::Error: Into<Box<dyn Error + Send + Sync>>,
    {
        let evicted = place.evicted.clone();
        let place = Arc::new(place);
        let service = service_fn(move |request| {
            let busy = Busy::begin(&place);
            let response = service.call(request);
            async move {
                // The closure does nothing but keep `busy` for as long as the body, which may be a stream.
                let hold = move |error| {
                    let _busy = &busy;
                    error
                };
                let response = response.await;
                response.map(|response| response.map(|body| body.map_err(hold)))
            }
        });
        evicted.run_until_cancelled(self.serve(service)).await;
    }

    async fn serve<S, B>(self, service: S)
    where
        S: Service<Request<Incoming>, Response = Response<B>>,
        S::Error: Into<Box<dyn Error + Send + Sync>>,
        B: Body + 'static,
        B::Error: Into<Box<dyn Error + Send + Sync>>,
    {
        let Self {
            stream,
            peer,
            limits,
            stopping,
        } = self;
        _ = stream.set_nodelay(true);
        let mut stream = TimeoutWriter::new(stream);
        stream.set_timeout(Some(limits.header_timeout));
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(peer);
            service.call(request)
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new())
            .header_read_timeout(limits.header_timeout)
            .max_header_size(MAX_HEAD);

        let mut connection = pin!(http.serve_connection(TokioIo::new(Box::pin(stream)), service));
        let was_stopped = stopping
            .run_until_cancelled(connection.as_mut())
            .await
            .is_none();
        if was_stopped {
            connection.as_mut().graceful_shutdown();
            _ = connection.await;
        }
    }
}

fn refusal(max_served: usize) -> Result<Response<String>, Infallible> {
    let detail = format!(
        "this server is at its limit of open connections, {max_served}; close one, or try again"
    );
    let mut response = Response::new(serde_json::json!({"detail": detail}).to_string());
    *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(CONNECTION, HeaderValue::from_static("close"));
    headers.insert(RETRY_AFTER, HeaderValue::from_static("1"));
    Ok(response)
}
