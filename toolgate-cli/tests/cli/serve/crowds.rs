//! Clients that hold a connection and do nothing with it.

use reqwest::Method;
use serde_json::json;
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::{TcpSocket, TcpStream};

use super::server::{Got, Served, eventually};
use super::shop::Shop;
use crate::support::Project;

async fn connect(server: &Served) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let address = server.url.trim_start_matches("http://").parse().unwrap();
    socket.connect(address).await.unwrap()
}

/// Asks for a page, and reads only its status.
async fn ask_and_stall(server: &Served, path: &str) -> (TcpStream, String) {
    let mut stream = connect(server).await;
    let request = format!(
        "GET {path} HTTP/1.1\r\nhost: localhost\r\nx-api-key: {}\r\n\r\n",
        server.admin()
    );
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut start = [0; 12];
    stream.read_exact(&mut start).await.unwrap();
    (stream, String::from_utf8_lossy(&start[9..]).into_owned())
}

/// A shop in which the page at the returned path takes 9 MB.
async fn with_large_page() -> (Shop, String) {
    let shop = Shop::open().await;
    let (tool, mut args) = super::shop::payout(2000.0, "ann@shop.example");
    args["letter"] = json!("&".repeat(1_800_000));
    let call = shop.pause("maya", "Pay.", &[(tool, args)]).await;
    (shop, format!("/approvals/{}", call.id))
}

#[tokio::test]
async fn idle_connections_give_way_and_one_with_a_request_under_way_does_not() {
    let project = Project::new();
    let server = Served::start(&project);
    let mut busy = connect(&server).await;
    let head = format!(
        "POST /check HTTP/1.1\r\nhost: localhost\r\nx-api-key: {}\r\nconnection: close\r\ncontent-length: 12\r\n\r\n",
        server.admin()
    );
    busy.write_all(head.as_bytes()).await.unwrap();
    let mut idle = Vec::new();
    for _ in 0..580 {
        idle.push(connect(&server).await);
    }

    // Well within the 30 seconds after which idle connections close by themselves.
    let healthy = eventually("it is healthy", async || {
        Got::of(server.request(Method::GET, "/healthz"))
            .await
            .status
            == 200
    });
    tokio::time::timeout(std::time::Duration::from_secs(10), healthy)
        .await
        .unwrap();
    busy.write_all(br#"{"goal":"x"}"#).await.unwrap();
    let mut answer = String::new();
    busy.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
}

#[tokio::test]
async fn clients_that_do_not_read_hold_a_bounded_amount_and_small_pages_go_on() {
    let (shop, path) = with_large_page().await;
    let server = Served::of(Served::command(&shop.project).args(["--header-timeout", "1h"]));
    let stalled =
        futures_util::future::join_all((0..12).map(|_| ask_and_stall(&server, &path))).await;
    let held = stalled.iter().filter(|(_, status)| status == "200").count();
    assert_eq!(held, 7, "64 MiB holds seven such pages");
    server.get(server.admin(), "/runs").await.has(200, &[]);

    drop(stalled);
    eventually("the page is served again", async || {
        server.get(server.admin(), &path).await.status == 200
    })
    .await;
}

#[tokio::test]
async fn a_client_that_does_not_read_is_cut_off() {
    let (shop, path) = with_large_page().await;
    let server = Served::of(Served::command(&shop.project).args(["--header-timeout", "1s"]));
    let (mut stream, status) = ask_and_stall(&server, &path).await;
    assert_eq!(status, "200");
    eventually("the server has hung up", async || {
        stream.write_all(b"\r\n").await.is_err()
    })
    .await;
}
