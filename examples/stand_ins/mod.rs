//! Stand-ins for hosted services, so that the examples need no key and no network.
//!
//! Each is a real HTTP server on loopback, which toolgate reaches with the client that it uses for the real service.
#![allow(dead_code, reason = "each example uses only some of this")]

pub(crate) mod model;
pub(crate) mod settings;
pub(crate) mod stage0;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Router;
use axum::serve::ListenerExt as _;
use tokio::net::TcpListener;

/// A server that lasts as long as the program.
pub(crate) struct StandIn {
    /// `http://127.0.0.1:PORT`
    pub(crate) url: String,
    connections: Arc<AtomicUsize>,
}

impl StandIn {
    pub(crate) async fn serve(routes: Router) -> std::io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}", listener.local_addr()?);
        let connections = Arc::new(AtomicUsize::new(0));
        let counted = connections.clone();
        let listener = listener.tap_io(move |_| {
            counted.fetch_add(1, Ordering::SeqCst);
        });
        tokio::spawn(axum::serve(listener, routes).into_future());
        Ok(Self { url, connections })
    }

    /// A site that answers every request with this text.
    pub(crate) async fn site(text: &'static str) -> std::io::Result<Self> {
        Self::serve(Router::new().fallback(move || async move { text })).await
    }

    /// How many connections it has had.
    pub(crate) fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }
}
