//! What `toolgate mcp proxy` adds to an allowed read, in time and in memory, with the default store.
//!
//! The server behind it is this program, which answers at once. Memory is read from Linux's `/proc`.

use std::io::{BufRead as _, BufReader, Write as _};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use serde_json::{Value, json};

const WARM_UP: usize = 5_000;
const CALLS: usize = 100_000;
/// Calls that come after a pause, and so must first take the session's lease again.
const SPACED_CALLS: usize = 300;
const PAUSE: Duration = Duration::from_millis(60);

fn main() -> anyhow::Result<()> {
    if std::env::args().any(|arg| arg == "serve") {
        return serve();
    }
    let (folder, this) = (tempfile::tempdir()?, std::env::current_exe()?);
    let policy = format!(
        "[mcp.echo]\ncommand = [{}, 'serve']\ntools.echo.side_effects = []\n[[rule]]\nside_effects = []\nverdict = 'allow'",
        json!(this)
    );
    std::fs::write(folder.path().join("toolgate.toml"), policy)?;
    let mut proxy = Command::new(env!("CARGO_BIN_EXE_toolgate"));
    proxy
        .args(["mcp", "proxy", "--server", "echo"])
        .current_dir(&folder)
        .env_clear();
    let (mut proxied, mut direct) = (
        Client::start(&mut proxy)?,
        Client::start(Command::new(&this).arg("serve"))?,
    );

    (0..WARM_UP).try_for_each(|number| proxied.echo(number).map(drop))?;
    let before = proxied.resident_bytes()?;
    let mut measure = |calls: usize, pause: Duration| {
        let mut times = [Vec::new(), Vec::new()];
        for number in WARM_UP..WARM_UP + calls {
            for (client, times) in [&mut direct, &mut proxied].into_iter().zip(&mut times) {
                if !pause.is_zero() {
                    std::thread::sleep(pause);
                }
                times.push(client.echo(number)?);
            }
        }
        anyhow::Ok(times)
    };
    println!("| Reads | direct, µs | proxied, µs | added, µs |\n|---|---|---|---|");
    report(
        &format!("{CALLS} in a row"),
        measure(CALLS, Duration::ZERO)?,
    );
    report(
        &format!("{SPACED_CALLS} after a pause"),
        measure(SPACED_CALLS, PAUSE)?,
    );
    let grown = proxied.resident_bytes()? - before;
    println!(
        "\nThe proxy grew by {:.0} bytes a call, from {:.1} MiB.",
        grown / CALLS as f64,
        before / 1048576.0
    );
    [direct, proxied].into_iter().try_for_each(Client::stop)
}

fn report(what: &str, mut times: [Vec<Duration>; 2]) {
    for times in &mut times {
        times.sort();
    }
    for (name, percent) in [("median", 50), ("99th percentile", 99)] {
        let [direct, proxied] = times
            .each_ref()
            .map(|times| times[times.len() * percent / 100].as_secs_f64() * 1e6);
        println!(
            "| {what}, {name} | {direct:.0} | {proxied:.0} | {:.0} |",
            proxied - direct
        );
    }
}

struct Client {
    child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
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
        };
        let info = json!({"name": "bench", "version": "0"});
        client.ask(
            0,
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

    fn ask(&mut self, id: usize, method: &str, params: Value) -> anyhow::Result<(Value, Duration)> {
        let request = format!(
            "{}\n",
            json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
        );
        let (mut reply, started) = (String::new(), Instant::now());
        self.input.write_all(request.as_bytes())?;
        self.output.read_line(&mut reply)?;
        let took = started.elapsed();
        Ok((serde_json::from_str(&reply)?, took))
    }

    /// Each call has an argument of its own, since the run remembers each distinct value for `run.called_with`.
    fn echo(&mut self, number: usize) -> anyhow::Result<Duration> {
        let text = format!("note {number}");
        let (reply, took) = self.ask(
            number + 1,
            "tools/call",
            json!({"name": "echo", "arguments": {"text": text}}),
        )?;
        ensure!(
            reply["result"]["content"][0]["text"] == text,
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
                "inputSchema": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
            }]}),
            Some("tools/call") => {
                json!({"content": [{"type": "text", "text": request["params"]["arguments"]["text"]}]})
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
