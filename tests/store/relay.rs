//! A slow network between a store and its server, which counts round trips and can lose an answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::{TcpListener, TcpStream};

/// Answers are held back until both sides have been quiet for this long. So what a client sends without waiting counts
/// as one round trip.
const LATENCY: Duration = Duration::from_millis(60);

#[derive(Default)]
pub(super) struct Traffic {
    /// Those of the connections that have stored events.
    pub(super) round_trips: AtomicU64,
    /// Set it to break the next connection that stores an effect's start, in place of passing on the answer.
    pub(super) loses_an_answer: AtomicBool,
}

/// Gives the URL that leads to the same server through the relay.
pub(super) async fn start(url: &str) -> (String, Arc<Traffic>) {
    let (_, place) = url.split_once('@').unwrap();
    let server = place.split_once('/').unwrap().0.to_owned();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = url.replace(&server, &listener.local_addr().unwrap().to_string());
    let traffic = Arc::new(Traffic::default());
    let shared = traffic.clone();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let server = TcpStream::connect(&server).await.unwrap();
            tokio::spawn(relay(client, server, shared.clone()));
        }
    });
    (format!("{url}?sslmode=disable"), traffic)
}

async fn relay(
    mut client: TcpStream,
    mut server: TcpStream,
    traffic: Arc<Traffic>,
) -> std::io::Result<()> {
    server.set_nodelay(true)?;
    let mut requests = Vec::new();
    let mut answers = Vec::new();
    let mut stores_events = false;
    loop {
        let sent = requests.len();
        tokio::select! {
            biased;
            read = client.read_buf(&mut requests) => {
                if read? == 0 {
                    return Ok(());
                }
                server.write_all(&requests[sent..]).await?;
            }
            read = server.read_buf(&mut answers) => {
                if read? == 0 {
                    return client.write_all(&answers).await;
                }
            }
            () = tokio::time::sleep(LATENCY), if !answers.is_empty() => {
                let asked = String::from_utf8_lossy(&requests);
                if asked.contains("\"began\"") && traffic.loses_an_answer.swap(false, Ordering::SeqCst) {
                    return Ok(());
                }
                stores_events |= asked.contains("INSERT INTO toolgate_events");
                // A server that is slow may answer one request in two parts.
                if stores_events && !requests.is_empty() {
                    traffic.round_trips.fetch_add(1, Ordering::SeqCst);
                }
                client.write_all(&answers).await?;
                requests.clear();
                answers.clear();
            }
        }
    }
}
