//! The limits of the command and of `toolgate serve` in docs/limits.md, each at its value and just past it.

use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::TcpStream;
use toolgate::journal::RunFilter;

use crate::serve::server::{Got, Served, eventually};
use crate::support::{Project, Ran};

const HEALTH: &str = "GET /healthz HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n";

fn x(length: usize) -> String {
    "x".repeat(length)
}

async fn connect(server: &Served, sent: &str) -> TcpStream {
    let mut stream = TcpStream::connect(server.url.trim_start_matches("http://"))
        .await
        .unwrap();
    stream.write_all(sent.as_bytes()).await.unwrap();
    stream
}

/// What the server sends until it closes the connection, which it may do with a reset.
async fn rest_of(mut stream: TcpStream) -> String {
    let mut answer = Vec::new();
    _ = stream.read_to_end(&mut answer).await;
    String::from_utf8(answer).unwrap()
}

#[tokio::test]
async fn a_connection_past_the_limit_is_refused_until_one_closes() {
    let project = Project::new();
    let server = Served::of(Served::command(&project).args([
        "--max-connections",
        "2",
        "--header-timeout",
        "1h",
    ]));
    let _held = connect(&server, "").await;
    let mut last = connect(&server, HEALTH).await;
    let check = async || {
        server
            .post(server.admin(), "/check", &json!({"goal": "x"}))
            .await
    };
    check().await.has(503, &["limit of open connections, 2"]);
    assert!(
        project
            .store()
            .await
            .runs(RunFilter::default())
            .await
            .unwrap()
            .is_empty()
    );

    last.write_all(b"\r\n").await.unwrap();
    assert!(rest_of(last).await.starts_with("HTTP/1.1 200"));
    eventually("its place is free", async || check().await.status == 200).await;
}

#[tokio::test]
async fn a_connection_that_stalls_before_the_end_of_its_headers_is_closed() {
    let project = Project::new();
    let server = Served::of(Served::command(&project).args(["--header-timeout", "50ms"]));
    for sent in ["", HEALTH] {
        assert_eq!(rest_of(connect(&server, sent).await).await, "");
    }
    assert!(
        project
            .run(&["serve", "--header-timeout", "25h"])
            .stderr
            .contains("at most 24h")
    );
}

#[tokio::test]
async fn headers_are_limited_in_size_and_number() {
    let project = Project::new();
    let server = Served::start(&project);
    let of_size = |bytes: usize| format!("{HEALTH}x: {}\r\n\r\n", x(bytes - HEALTH.len() - 7));
    let of_number = |headers: usize| format!("{HEALTH}{}\r\n", "x: y\r\n".repeat(headers - 2));
    for (head, status) in [
        (of_size(65_536), 200),
        (of_size(65_537), 431),
        (of_number(100), 200),
        (of_number(101), 431),
    ] {
        let answer = rest_of(connect(&server, &head).await).await;
        assert!(
            answer.starts_with(&format!("HTTP/1.1 {status}")),
            "{}: {answer}",
            head.len()
        );
    }
}

#[tokio::test]
async fn a_check_past_a_limit_is_refused_and_not_recorded() {
    type Body = fn(usize) -> Value;
    let cases: [(usize, Body, u16, &str); 9] = [
        (
            1_000_000,
            |n| json!({"goal": "x", "context": {"p": x(n - 31)}}),
            413,
            "limit of 1000000 bytes",
        ),
        (8000, |n| json!({"goal": x(n)}), 422, "8000 characters"),
        (
            200,
            |n| json!({"goal": "x", "tools": vec!["t"; n]}),
            422,
            "at most 200 tools",
        ),
        (
            200,
            |n| json!({"goal": "x", "side_effects": vec!["e"; n]}),
            422,
            "200 side effects",
        ),
        (
            64,
            |n| json!({"goal": "x", "tools": [x(n)]}),
            422,
            "up to 63",
        ),
        (
            64,
            |n| json!({"goal": "x", "side_effects": [x(n)]}),
            422,
            "1 to 64",
        ),
        (
            256,
            |n| json!({"goal": "x", "context": {"agent_name": x(n)}}),
            422,
            "256 bytes",
        ),
        (
            256,
            |n| json!({"goal": "x", "context": {"actor_id": x(n)}}),
            422,
            "256 bytes",
        ),
        (
            127,
            |n| json!({"goal": "x", "context": (1..n).fold(json!(1), |inner, _| json!({"a": inner}))}),
            422,
            "recursion limit",
        ),
    ];
    let project = Project::new();
    let server = Served::start(&project);
    for (limit, body, status, words) in cases {
        server
            .post(server.admin(), "/check", &body(limit + 1))
            .await
            .has(status, &[words]);
    }
    assert!(
        project
            .store()
            .await
            .runs(RunFilter::default())
            .await
            .unwrap()
            .is_empty()
    );
    for (limit, body, ..) in cases {
        server
            .post(server.admin(), "/check", &body(limit))
            .await
            .has(200, &[]);
    }
}

#[tokio::test]
async fn forms_and_a_tokens_sessions_are_limited() {
    let project = Project::new();
    let server = Served::start(&project);
    let form = async |bytes: usize| {
        server
            .sign_in(&[("token", &x(bytes - "token=".len()))])
            .await
    };
    form(65_536).await.has(401, &[]);
    form(65_537).await.has(413, &["limit of 65536 bytes"]);

    let sign_in = async || server.sign_in(&[("token", server.admin())]).await;
    let oldest = sign_in().await;
    for sessions in 2..=33 {
        sign_in().await;
        let page = Got::of(
            server
                .request(Method::GET, "/metrics")
                .header("cookie", oldest.cookie()),
        )
        .await;
        page.has(if sessions <= 32 { 200 } else { 401 }, &[]);
    }
}

#[test]
fn names_and_files_are_limited() {
    let project = Project::new();
    let add = |length| project.run(&["tokens", "add", &x(length), "--role", "viewer"]);
    add(256).ok();
    add(257).fails_with("1 to 256");

    // The last character lies across the limit.
    project.write("toolgate.toml", format!("#{}é", x((4 << 20) - 1)));
    project
        .run(&["policy", "check"])
        .fails_with("at most 4194304 bytes");
    // Where a file's holes take no room.
    if cfg!(unix) {
        std::fs::File::create(project.path("run.jsonl"))
            .unwrap()
            .set_len((1 << 30) + 1)
            .unwrap();
        project
            .run(&["claims", "evaluate", "run.jsonl"])
            .fails_with("limit of 1 GiB");
    }
}

#[test]
fn a_webhooks_url_and_secrets_are_limited() {
    let project = Project::new();
    let start = |url_length: usize, secrets: usize| {
        let url = format!("{:x<url_length$}", "http://127.0.0.1/");
        let secret = "whsec_MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY=";
        let mut command = Served::command(&project);
        command.args(["--webhook", &url]);
        command.env("TOOLGATE_WEBHOOK_SECRET", vec![secret; secrets].join(","));
        command
    };
    Ran::of(&mut start(2049, 4)).fails_with("limit of 2048 bytes");
    Ran::of(&mut start(2048, 5)).fails_with("at most 4 secrets");
    // No call waits, so nothing is posted.
    assert!(Served::of(&mut start(2048, 4)).url.starts_with("http://"));
}
