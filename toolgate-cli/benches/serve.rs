//! Times the real server over a store of a million events, and of a tenth of that: each page's first screen, a session's
//! calls, and `/check` beside `/healthz`.

mod shop;

use std::io::{BufRead as _, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use tokio::io::{AsyncReadExt as _, AsyncWriteExt as _};
use tokio::net::TcpStream;
use toolgate::journal::RunFilter;
use toolgate::prelude::*;

const RUNS: [usize; 2] = [10_000, 100_000];
/// The sizes of a session's outputs, and how many calls are made at each.
const OUTPUTS: [(usize, usize); 3] = [(1000, 1000), (100_000, 100), (1_000_000, 20)];
const CONNECTIONS: usize = 64;
const VIEWS: usize = 7;
const ROUNDS: usize = 3;
const ROUND: Duration = Duration::from_secs(1);

struct Server {
    child: Child,
    address: String,
    token: String,
}

impl Server {
    fn start(folder: &Path) -> anyhow::Result<Self> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_toolgate"));
        command
            .args(["serve", "--json", "--listen", "127.0.0.1:0"])
            .current_dir(folder)
            .env_clear();
        let mut child = command.stdout(Stdio::piped()).spawn()?;
        let line = BufReader::new(child.stdout.take().context("no output")?)
            .lines()
            .next()
            .context("no greeting")??;
        let greeting: Value = serde_json::from_str(&line)?;
        let field = |name: &str| {
            greeting[name]
                .as_str()
                .unwrap_or_default()
                .replace("http://", "")
        };
        Ok(Self {
            child,
            address: field("url"),
            token: field("token"),
        })
    }

    fn request(&self, route: &str, body: &str) -> String {
        let Self { address, token, .. } = self;
        format!(
            "{route} HTTP/1.1\r\nhost: {address}\r\nx-api-key: {token}\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
    }

    /// Requests a second, over all the connections. Each answer must hold `expected`.
    async fn rate(&self, request: &str, expected: &str) -> anyhow::Result<f64> {
        let connections = futures_util::future::try_join_all(
            (0..CONNECTIONS).map(|_| TcpStream::connect(&self.address)),
        );
        let (connections, started) = (connections.await?, Instant::now());
        let mut clients = tokio::task::JoinSet::new();
        for mut connection in connections {
            let (request, expected) = (request.to_owned(), expected.to_owned());
            clients.spawn(async move {
                let (mut answered, mut buffer) = (0.0, Vec::new());
                while started.elapsed() < ROUND {
                    let body = exchange(&mut connection, &request, &mut buffer).await?;
                    ensure!(body.contains(&expected), "unexpected answer: {body}");
                    answered += 1.0;
                }
                anyhow::Ok(answered)
            });
        }
        Ok(clients
            .join_all()
            .await
            .into_iter()
            .sum::<anyhow::Result<f64>>()?
            / started.elapsed().as_secs_f64())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Sends a request and returns the body. A full HTTP client would cost more than `/healthz` does, and flatter the ratio.
async fn exchange<'a>(
    connection: &mut TcpStream,
    request: &str,
    buffer: &'a mut Vec<u8>,
) -> anyhow::Result<&'a str> {
    connection.write_all(request.as_bytes()).await?;
    buffer.clear();
    buffer.reserve(4096);
    loop {
        ensure!(connection.read_buf(buffer).await? > 0, "the server hung up");
        let text = str::from_utf8(buffer)
            .ok()
            .and_then(|text| text.split_once("\r\n\r\n"));
        let Some((head, body)) = text else { continue };
        ensure!(head.starts_with("HTTP/1.1 200"), "{head}\n{body}");
        let length = head
            .split_once("content-length: ")
            .and_then(|(_, rest)| rest.lines().next())
            .context("no length")?;
        if body.len() == length.parse::<usize>()? {
            let start = head.len() + 4;
            return Ok(str::from_utf8(&buffer[start..])?);
        }
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    for runs in RUNS {
        let folder = tempfile::tempdir()?;
        let store = shop::fill(folder.path(), runs).await?;
        let started = Instant::now();
        while store.index_activity().await? {}
        println!("\nindexed from nothing in {:.1?}", started.elapsed());
        let server = Server::start(folder.path())?;
        time_pages(&server, &store).await?;
        time_checks(&server, &store).await?;
        time_sessions(&server).await?;
    }
    Ok(())
}

/// A read through the session API is two requests: the question, and the result.
async fn time_sessions(server: &Server) -> anyhow::Result<()> {
    const ROW: &str = "{\"order\": \"A-1\", \"paid\": true}\n";
    let mut connection = TcpStream::connect(&server.address).await?;
    let mut buffer = Vec::new();
    println!();
    for (size, calls) in OUTPUTS {
        let route = format!("POST /api/sessions/{size}/calls");
        let question = json!({"tool": "lookup", "args": {"order": "A-1"}});
        let question = server.request(&route, &question.to_string());
        let result = json!({"output": ROW.repeat(size / ROW.len())}).to_string();
        let mut times = Vec::new();
        for _ in 0..calls {
            let started = Instant::now();
            let answer = exchange(&mut connection, &question, &mut buffer).await?;
            let answer: Value = serde_json::from_str(answer)?;
            ensure!(answer["verdict"] == "ALLOW", "unexpected answer: {answer}");
            let call = answer["call"].as_str().context("no call")?;
            let result = server.request(&format!("{route}/{call}/result"), &result);
            exchange(&mut connection, &result, &mut buffer).await?;
            times.push(started.elapsed().as_secs_f64() * 1000.0);
        }
        println!("a session's read of {size} bytes: {:.2} ms", median(times));
    }
    Ok(())
}

async fn time_pages(server: &Server, store: &Store) -> anyhow::Result<()> {
    let mut all = RunFilter::default();
    all.limit = Some(u32::MAX);
    let runs = store.runs(all).await?;
    let (events, run) = (
        runs.iter().map(|run| run.events).sum::<u64>(),
        format!("/runs/{}", runs[0].id),
    );
    println!(
        "{events} events in {} runs, {} of them waiting",
        runs.len(),
        store.pending().await?.len()
    );
    println!(
        "{:<44}{:>10}{:>10}{:>10}",
        "page (goal: under 100 ms)", "first", "median", "worst"
    );
    let (mut connection, mut buffer) = (TcpStream::connect(&server.address).await?, Vec::new());
    let filters = [
        "/runs?verdict=DENY",
        "/runs?tool=refund&verdict=DEFER",
        "/runs?trouble=any",
        "/runs?verdict=DENY&until=2020-01-01",
        "/?q=refund&view=compact",
        "/runs?actor=user1",
        "/runs?tool=lookup&actor=user1",
    ];
    for path in [
        "/",
        "/runs",
        &run,
        "/overview?span=month",
        "/endpoints",
        "/tools",
    ]
    .into_iter()
    .chain(filters)
    {
        let (request, mut times) = (server.request(&format!("GET {path}"), ""), Vec::new());
        for _ in 0..VIEWS {
            let started = Instant::now();
            exchange(&mut connection, &request, &mut buffer).await?;
            times.push(started.elapsed().as_secs_f64() * 1000.0);
        }
        let (first, worst) = (times[0], times.iter().copied().fold(0.0, f64::max));
        println!(
            "{path:<44}{first:>7.1} ms{:>7.1} ms{worst:>7.1} ms",
            median(times)
        );
    }
    Ok(())
}

async fn time_checks(server: &Server, store: &Store) -> anyhow::Result<()> {
    let check = |tool: &str, context: Value| {
        let body =
            json!({"goal": format!("Execute tool: {tool}"), "tools": [tool], "context": context});
        server.request("POST /check", &body.to_string())
    };
    let loads = [
        ("/healthz", server.request("GET /healthz", ""), "ok"),
        (
            "/check, a read",
            check("lookup", json!({"agent_name": "support"})),
            "ALLOW",
        ),
        (
            "/check, a denial",
            check("erase", json!({"agent_name": "support"})),
            "DENY",
        ),
        (
            "/check, an effect: a condition and a sync",
            check("refund", json!({"arguments": {"amount": 5}})),
            "ALLOW",
        ),
    ];
    let mut rates = loads.each_ref().map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for ((_, request, expected), rates) in loads.iter().zip(&mut rates) {
            rates.push(server.rate(request, expected).await?);
            // Each load starts with no backlog from the one before.
            while store.index_activity().await? {}
        }
    }
    let rates = rates.map(median);
    println!(
        "\n{:<44}{:>10}{:>14}",
        format!("{CONNECTIONS} connections (goal: 0.33)"),
        "a second",
        "of /healthz"
    );
    for ((name, ..), rate) in loads.iter().zip(rates) {
        println!("{name:<44}{rate:>10.0}{:>14.2}", rate / rates[0]);
    }
    Ok(())
}
