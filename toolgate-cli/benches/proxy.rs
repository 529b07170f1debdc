//! What `toolgate mcp proxy` and toolgate's own MCP server add to an allowed read, with the default store.
//!
//! The plain server is this program, which answers at once. Memory is read from Linux's `/proc`.

use std::io::{BufRead as _, BufReader, Write as _};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use toolgate::prelude::*;

const READS: &str = "[[rule]]\nside_effects = []\nverdict = 'allow'";
const WARM_UP: usize = 5_000;
const CALLS: usize = 100_000;
/// Calls that come after a pause, and so must first take the session's lease again.
const SPACED_CALLS: usize = 300;
const PAUSE: Duration = Duration::from_millis(60);
/// The sizes of large outputs, and how many calls are made at each.
const LARGE: [(usize, usize); 2] = [(100_000, 300), (1_000_000, 30)];

/// Give the text back, with rows after it up to this size.
#[function_tool(side_effects = [])]
async fn echo(text: String, size: usize) -> String {
    padded(text, size)
}

fn padded(text: String, size: usize) -> String {
    const ROW: &str = "\n{\"order\": \"A-1\", \"paid\": true}";
    text + &ROW.repeat(size / ROW.len())
}

#[tokio::main(flavor = "current_thread")]
async fn serve_gated() -> anyhow::Result<()> {
    let guard = Guard::from_env().await?;
    let server = toolgate::mcp::Server::new(&guard, "echo", tools![echo]).await?;
    Ok(server.stdio().await?)
}

fn main() -> anyhow::Result<()> {
    if std::env::args().any(|arg| arg == "serve-gated") {
        return serve_gated();
    }
    if std::env::args().any(|arg| arg == "serve") {
        return serve();
    }
    let (folder, this) = (tempfile::tempdir()?, std::env::current_exe()?);
    let policy = format!(
        "[mcp.echo]\ncommand = [{}, 'serve']\ntools.echo.side_effects = []\n{READS}",
        json!(this)
    );
    std::fs::write(folder.path().join("toolgate.toml"), policy)?;
    let mut proxy = Command::new(env!("CARGO_BIN_EXE_toolgate"));
    proxy
        .args(["mcp", "proxy", "--server", "echo"])
        .current_dir(&folder)
        .env_clear();
    let own_folder = tempfile::tempdir()?;
    std::fs::write(own_folder.path().join("toolgate.toml"), READS)?;
    let mut clients = [
        Client::start(Command::new(&this).arg("serve"))?,
        Client::start(&mut proxy)?,
        Client::start(
            Command::new(&this)
                .arg("serve-gated")
                .current_dir(&own_folder),
        )?,
    ];

    measure(&mut clients, WARM_UP, 0, Duration::ZERO)?;
    let before = clients[1].resident_bytes()?;
    println!(
        "| Reads | Plain server, µs | The proxy adds | Our own server adds |\n|---|---|---|---|"
    );
    let times = measure(&mut clients, CALLS, 0, Duration::ZERO)?;
    report(&format!("{CALLS} in a row"), times);
    let grown = clients[1].resident_bytes()? - before;
    let times = measure(&mut clients, SPACED_CALLS, 0, PAUSE)?;
    report(&format!("{SPACED_CALLS} after a pause"), times);
    for (size, calls) in LARGE {
        let times = measure(&mut clients, calls, size, Duration::ZERO)?;
        report(&format!("{calls} of {size} bytes"), times);
    }
    println!(
        "\nThe proxy grew by {:.0} bytes a call, from {:.1} MiB.",
        grown / CALLS as f64,
        before / 1048576.0
    );
    clients.into_iter().try_for_each(Client::stop)
}

/// The times of each client's calls. They take turns.
fn measure(
    clients: &mut [Client; 3],
    calls: usize,
    size: usize,
    pause: Duration,
) -> anyhow::Result<[Vec<Duration>; 3]> {
    let mut times: [Vec<Duration>; 3] = Default::default();
    for _ in 0..calls {
        for (client, times) in clients.iter_mut().zip(&mut times) {
            if !pause.is_zero() {
                std::thread::sleep(pause);
            }
            times.push(client.echo(size)?);
        }
    }
    Ok(times)
}

fn report(what: &str, mut times: [Vec<Duration>; 3]) {
    for times in &mut times {
        times.sort();
    }
    for (name, percent) in [("median", 50), ("99th percentile", 99)] {
        let [plain, proxied, own] = times
            .each_ref()
            .map(|times| times[times.len() * percent / 100].as_secs_f64() * 1e6);
        println!(
            "| {what}, {name} | {plain:.0} | {:.0} | {:.0} |",
            proxied - plain,
            own - plain
        );
    }
}

struct Client {
    child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    requests: usize,
}

impl Client {
    fn start(command: &mut Command) -> anyhow::Result<Self> {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (input, output) = child
            .stdin
            .take()
            .zip(child.stdout.take())
            .context("no pipes")?;
        let mut client = Self {
            child,
            input,
            output: BufReader::new(output),
            requests: 0,
        };
        let info = json!({"name": "bench", "version": "0"});
        client.ask(
            "initialize",
            json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": info}),
        )?;
        writeln!(
            client.input,
            "{}",
            json!({"jsonrpc": "2.0", "method": "notifications/initialized"})
        )?;
        Ok(client)
    }

    fn ask(&mut self, method: &str, params: Value) -> anyhow::Result<(Value, Duration)> {
        self.requests += 1;
        let request = format!(
            "{}\n",
            json!({"jsonrpc": "2.0", "id": self.requests, "method": method, "params": params})
        );
        let (mut reply, started) = (String::new(), Instant::now());
        self.input.write_all(request.as_bytes())?;
        self.output.read_line(&mut reply)?;
        let took = started.elapsed();
        Ok((serde_json::from_str(&reply)?, took))
    }

    /// Each call has an argument of its own, since the run remembers each distinct value for `run.called_with`.
    fn echo(&mut self, size: usize) -> anyhow::Result<Duration> {
        let text = format!("note {}", self.requests);
        let (reply, took) = self.ask(
            "tools/call",
            json!({"name": "echo", "arguments": {"text": text, "size": size}}),
        )?;
        ensure!(
            reply["result"]["content"][0]["text"] == padded(text, size),
            "the call failed: {reply}"
        );
        Ok(took)
    }

    fn resident_bytes(&self) -> anyhow::Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix("VmRSS:"))
            .context("no VmRSS")?;
        Ok(line.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0)
    }

    fn stop(mut self) -> anyhow::Result<()> {
        drop(self.input);
        ensure!(
            self.child.wait()?.success(),
            "a server failed as it stopped"
        );
        Ok(())
    }
}

fn serve() -> anyhow::Result<()> {
    for line in std::io::stdin().lines() {
        let request: Value = serde_json::from_str(&line?)?;
        let result = match request["method"].as_str() {
            Some("initialize") => json!({
                "protocolVersion": "2025-11-25",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "echo", "version": "0"},
            }),
            Some("tools/list") => json!({"tools": [{
                "name": "echo",
                "inputSchema": {"type": "object", "properties": {"text": {"type": "string"}, "size": {"type": "integer"}}},
            }]}),
            Some("tools/call") => {
                let args = &request["params"]["arguments"];
                let text = args["text"].as_str().context("no text")?.to_owned();
                let size = args["size"].as_u64().context("no size")?.try_into()?;
                json!({"content": [{"type": "text", "text": padded(text, size)}]})
            }
            _ => continue,
        };
        let reply = format!(
            "{}\n",
            json!({"jsonrpc": "2.0", "id": request["id"], "result": result})
        );
        std::io::stdout().write_all(reply.as_bytes())?;
    }
    Ok(())
}
