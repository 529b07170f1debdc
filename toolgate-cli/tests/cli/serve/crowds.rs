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

/// A shop with a call that has this letter, and the path of its page.
async fn with_letter(letter: String) -> (Shop, String) {
    let shop = Shop::open().await;
    let (tool, mut args) = super::shop::payout(2000.0, "ann@shop.example");
    args["letter"] = json!(letter);
    let call = shop.pause("maya", "Pay.", &[(tool, args)]).await;
    (shop, format!("/approvals/{}", call.id))
}

/// A shop in which the page at the returned path takes 9 MB.
async fn with_large_page() -> (Shop, String) {
    with_letter("&".repeat(1_800_000)).await
}

#[cfg(target_os = "linux")]
fn peak_mib(server: &Served) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    let (_, peak) = status.split_once("VmHWM:").unwrap();
    let kib: u64 = peak.split_whitespace().next().unwrap().parse().unwrap();
    kib >> 10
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

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_crowd_that_asks_for_a_page_of_21_mb_does_not_have_it_built_for_each() {
    let (shop, path) = with_letter("&".repeat(4_200_000)).await;
    let mut command = Served::command(&shop.project);
    // Each thread has memory of its own in the allocator, so the peak would depend on the machine.
    command.env("TOKIO_WORKER_THREADS", "2");
    let server = Served::of(command.args(["--header-timeout", "1h"]));
    let stalled =
        futures_util::future::join_all((0..60).map(|_| ask_and_stall(&server, &path))).await;
    let held = stalled.iter().filter(|(_, status)| status == "200").count();
    assert_eq!(held, 3);
    let peak = peak_mib(&server);
    assert!(peak < 350, "{peak} MiB");

    // An answer that is refused gets the whole page back.
    let refused = server.submit(server.admin(), &path, &[("choice", "maybe")]);
    assert_eq!(refused.await.status, 503);
}

#[tokio::test]
async fn a_call_whose_page_would_pass_64_mib_is_left_to_the_command() {
    // Each of these is marked, in 50 bytes.
    let (shop, path) = with_letter("\u{7f}".repeat(1_400_000)).await;
    let server = Served::start(&shop.project);
    let page = server.get(server.admin(), &path).await;
    assert!(page.body.len() < 100_000, "{} bytes", page.body.len());
    page.has(200, &["too long for a page", "toolgate approvals show"]);
    assert!(!page.content().contains("value=\"approved\""));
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
