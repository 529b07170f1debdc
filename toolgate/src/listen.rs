//! The connections of an HTTP server, for the MCP listener and `toolgate serve`.
//!
//! `axum::serve` gives hyper no timer and counts nothing, so clients that stall could hold every file descriptor.

use std::num::NonZeroU16;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::ConnectInfo;
use axum::http::{Request, StatusCode, header};
use axum::serve::Listener;
use axum::{Json, Router};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// A request's first line and headers.
const MAX_HEAD: usize = 64 << 10;
/// How many connections past the limit are being told so at once. Any more wait in the system's queue.
const REFUSALS: usize = 64;

/// What clients may hold of a server.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// Connections that are served at once.
    pub connections: NonZeroU16,
    /// How long a connection may go without a whole request head, when it is new and after each answer.
    pub header_timeout: Duration,
}

impl Limits {
    /// Leaves room for the store within the usual limit of 1,024 open files.
    pub const DEFAULT: Self =
        Self { connections: NonZeroU16::new(512).unwrap(), header_timeout: Duration::from_secs(30) };
}

/// Serves until `stop`, and then until the requests under way are answered. Each has its peer as a [`ConnectInfo`].
pub async fn serve(mut socket: TcpListener, app: Router, limits: Limits, stop: impl Future<Output = ()>) {
    let most = usize::from(limits.connections.get());
    let (open, served) = (Arc::new(Semaphore::new(most + REFUSALS)), Arc::new(Semaphore::new(most)));
    let (tasks, stopping, full) = (TaskTracker::new(), CancellationToken::new(), refusal(most));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(limits.header_timeout).max_header_size(MAX_HEAD);

    let accept = async {
        while let Ok(slot) = open.clone().acquire_owned().await {
            // axum's `accept` waits out errors such as a lack of file descriptors.
            let (stream, peer) = Listener::accept(&mut socket).await;
            _ = stream.set_nodelay(true);
            let seat = served.clone().try_acquire_owned();
            let routes = TowerToHyperService::new(if seat.is_ok() { app.clone() } else { full.clone() });
            let service = service_fn(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(ConnectInfo(peer));
                routes.call(request)
            });
            let (connection, stopping) = (http.serve_connection(TokioIo::new(stream), service), stopping.child_token());
            tasks.spawn(async move {
                let mut connection = pin!(connection);
                if stopping.run_until_cancelled(connection.as_mut()).await.is_none() {
                    connection.as_mut().graceful_shutdown();
                    _ = connection.await;
                }
                drop((seat, slot));
            });
        }
    };
    // Dropping this future winds the connections up too.
    let wind_up = stopping.clone().drop_guard();
    tokio::select! {
        () = accept => {}
        () = stop => {}
    }
    drop((socket, wind_up));
    tasks.close();
    tasks.wait().await;
}

fn refusal(most: usize) -> Router {
    let detail = format!("this server is at its limit of open connections, {most}; close one, or try again");
    let headers = [(header::CONNECTION, "close"), (header::RETRY_AFTER, "1")];
    Router::new().fallback((StatusCode::SERVICE_UNAVAILABLE, headers, Json(serde_json::json!({"detail": detail}))))
}
