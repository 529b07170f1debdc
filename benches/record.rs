//! What the endpoint index, recording a request, and verifying the record cost.

mod workload;

use std::hint::black_box;
use std::io::BufRead as _;
use std::process::{Command, Stdio};

use toolgate::http::EndpointIndex;
use toolgate::prelude::*;
use workload::{agent, mebibytes, micros, run, runner};

#[trusted_http]
struct Api;

#[tokio::main]
async fn main() {
    if std::env::args().any(|argument| argument == "--serve") {
        return serve().await;
    }
    verifying().await;
    matching().await;
    tokio::spawn(recording()).await.unwrap();
}

async fn matching() {
    println!("\n| Entries | ns a match |\n|---|---|");
    for entries in [10, 10_000] {
        let entry = |n| {
            format!("GET https://api{}.example.com/v1/things{n}/{{id}}", n % 7)
                .parse()
                .unwrap()
        };
        let index: EndpointIndex = (0..entries).map(entry).collect();
        let url = "https://api3.example.com/v1/things3/42?full=1"
            .parse()
            .unwrap();
        let spent = micros(async {
            (0..1_000_000).for_each(|_| assert!(index.check("GET", black_box(&url)).is_allowed()))
        });
        println!("| {entries} | {:.0} |", spent.await / 1000.0);
    }
}

/// Answers 1 KiB of JSON, in a process of its own so that its CPU is not counted.
async fn serve() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    println!("http://{}/items", listener.local_addr().unwrap());
    let body = json!({"items": vec![json!({"id": 1234, "name": "a small thing"}); 29]}).to_string();
    axum::serve(
        listener,
        axum::Router::new().fallback(move || std::future::ready(body.clone())),
    )
    .await
    .unwrap();
}

async fn recording() {
    let mut server = Command::new(std::env::current_exe().unwrap())
        .arg("--serve")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let url = std::io::BufReader::new(server.stdout.take().unwrap())
        .lines()
        .next()
        .unwrap()
        .unwrap();
    #[allow(deprecated, reason = "it is the provider that is compiled in")]
    drop(tokio_rustls::rustls::crypto::ring::default_provider().install_default());
    let runner = runner(None)
        .await
        .client::<Api>(|config| config.endpoints([&url]))
        .build()
        .await
        .unwrap();
    let (plain, http) = (
        reqwest::Client::builder().no_proxy().build().unwrap(),
        runner.http::<Api>().await.unwrap(),
    );

    let (mut theirs, mut ours) = (0.0, 0.0);
    for _ in 0..10 {
        theirs += micros(async {
            for _ in 0..2000 {
                plain
                    .get(&url)
                    .send()
                    .await
                    .unwrap()
                    .json::<Value>()
                    .await
                    .unwrap();
            }
        })
        .await;
        ours += micros(async {
            for _ in 0..2000 {
                http.get(&url)
                    .send()
                    .await
                    .unwrap()
                    .json::<Value>()
                    .await
                    .unwrap();
            }
            runner.flush().await.unwrap();
        })
        .await;
    }
    server.kill().and_then(|()| server.wait()).unwrap();
    println!(
        "\n| reqwest, µs | Recorded, µs | Ratio |\n|---|---|---|\n| {:.1} | {:.1} | {:.2} |",
        theirs / 20_000.0,
        ours / 20_000.0,
        ours / theirs
    );
}

async fn verifying() {
    let folder = tempfile::tempdir().unwrap();
    let runner = runner(Some(&folder)).await.build().await.unwrap();
    println!("| Events | ms to verify | Peak MiB so far |\n|---|---|---|");
    for runs in [500, 4500] {
        run(&runner, &agent("read", 32, 10, 100), 4, runs / 4).await;
        let mut events = 0;
        let spent = micros(async {
            let audit = runner
                .store()
                .verify(runner.trusted_keys(), None, |_| {})
                .await
                .unwrap();
            assert!(audit.is_intact());
            events = audit.events;
        });
        let spent = spent.await;
        println!(
            "| {events} | {:.0} | {:.0} |",
            spent / 1000.0,
            mebibytes("VmHWM")
        );
    }
}
