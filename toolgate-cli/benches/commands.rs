//! Times each command from its start to its exit: on a store of a usual size, on one with ten times the runs, and on one
//! with a long log of changes, whose signatures most commands check first.
//!
//! With a server in `TOOLGATE_TEST_POSTGRES` whose database is empty, `store copy` is timed too, on the larger store.

mod shop;

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context as _, ensure};
use toolgate::journal::RunFilter;
use toolgate::prelude::*;
use toolgate::record::RunStatus;
use toolgate::testing::ScriptedModel;

const RUNS: usize = 10_000;

/// The runs and the endpoints of each store. Each endpoint is an entry in the log of changes.
const SIZES: [(usize, usize); 3] = [(RUNS, 100), (RUNS * 10, 100), (RUNS, 10_000)];

/// In the order in which they run. A word in capitals is replaced, and `> FILE` keeps the output for a later one.
const COMMANDS: &[&str] = &[
    "completions bash",
    "doctor",
    "tools",
    "approvals list",
    "approvals show FIRST",
    "approvals approve FIRST --by ann",
    "approvals reject SECOND --by ann",
    "runs list",
    "runs list --actor user1",
    "runs show RUN",
    "runs resolve LOST --happened --by ann",
    "runs cancel LOST --by ann",
    "endpoints add https://new.example/",
    "endpoints list",
    "endpoints check https://host7.example/",
    "endpoints revoke https://new.example/",
    "tokens add ann --role admin",
    "tokens list",
    "tokens revoke ann",
    "mcp changes",
    "mcp accept files read DIGEST --by ann",
    "audit key",
    "audit export RUN > run.jsonl",
    "audit verify run.jsonl",
    "claims evaluate payload.json",
    "audit checkpoint > checkpoint.json",
    "audit verify",
    "audit verify --checkpoint checkpoint.json",
    "policy check",
    "policy test runs.jsonl",
    "policy replay",
    "policy suggest",
    "store prune --older-than 0s --dry-run",
    "store prune --older-than 0s",
    "init",
];

/// Stop half-way.
#[function_tool(side_effects = ["payment"], timeout = "1ms")]
async fn hang() {
    std::future::pending().await
}

/// Fills a folder, with a line of `runs.jsonl` for each run. Returns what to replace.
async fn prepare(
    folder: &Path,
    runs: usize,
    endpoints: usize,
) -> anyhow::Result<Vec<(&'static str, String)>> {
    let store = shop::fill(folder, runs).await?;
    let hosts = (0..endpoints).map(|n| format!("https://host{n}.example/").parse());
    store
        .declare_endpoints(&hosts.collect::<Result<Vec<_>, _>>()?)
        .await?;
    let line = json!({"input": "Refund me.", "calls": [{"tool": "refund", "args": {"amount": 5}, "expect": "allow"}]});
    fs::write(folder.join("runs.jsonl"), format!("{line}\n").repeat(runs))?;

    let (pending, mut finished) = (store.pending().await?, RunFilter::default());
    finished.status = Some(RunStatus::Finished);
    let run = store.runs(finished).await?[0].id;
    let payload = HandoffPayload::new(run, [HandoffClaim::verbatim("lookup", "A-1")]);
    fs::write(
        folder.join("payload.json"),
        serde_json::to_string(&payload)?,
    )?;

    let runner = Runner::builder()
        .store(store.clone())
        .policy("default = 'allow'".parse()?)
        .build()
        .await?;
    let agent = Agent::builder("support")
        .model(ScriptedModel::new().call("hang", "{}"))
        .tools(tools![hang])
        .build()?;
    let lost = runner.run(&agent, "Go.").await?.id();
    for version in [1, 2] {
        store
            .pin_tools("files", vec![("read".into(), json!({"version": version}))])
            .await?;
    }
    Ok(vec![
        ("FIRST", pending[0].id.to_string()),
        ("SECOND", pending[1].id.to_string()),
        ("RUN", run.to_string()),
        ("LOST", lost.to_string()),
        ("DIGEST", store.changed_tools().await?[0].digest.to_string()),
    ])
}

/// The milliseconds that a command takes. It must succeed.
fn time(folder: &Path, line: &str) -> anyhow::Result<f64> {
    let (line, file) = line.split_once(" > ").unwrap_or((line, "output"));
    let mut command = Command::new(env!("CARGO_BIN_EXE_toolgate"));
    command
        .args(line.split(' '))
        .current_dir(folder)
        .env_clear()
        .stdin(Stdio::null());
    command.stdout(File::create(folder.join(file))?);
    let started = Instant::now();
    let ran = command.output()?;
    ensure!(
        ran.status.success(),
        "`{line}` failed: {}",
        String::from_utf8_lossy(&ran.stderr)
    );
    Ok(started.elapsed().as_secs_f64() * 1000.0)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut columns = Vec::new();
    for (runs, endpoints) in SIZES {
        let (folder, mut times) = (tempfile::tempdir()?, Vec::new());
        let names = prepare(folder.path(), runs, endpoints).await?;
        for command in COMMANDS {
            match (*command, std::env::var("TOOLGATE_TEST_POSTGRES")) {
                ("init", _) => fs::remove_file(folder.path().join("toolgate.toml"))?,
                ("store prune --older-than 0s", Ok(url)) if runs > RUNS => {
                    let took = time(folder.path(), &format!("store copy --to {url}"))
                        .ok()
                        .context("the copy failed")?;
                    println!("`store copy` of {runs} runs takes {took:.0} ms.\n");
                }
                _ => {}
            }
            let line = names
                .iter()
                .fold(command.to_string(), |line, (name, value)| {
                    line.replace(name, value)
                });
            times.push(time(folder.path(), &line)?);
        }
        columns.push(times);
    }
    let headings =
        SIZES.map(|(runs, endpoints)| format!("ms at {runs} runs, {endpoints} endpoints"));
    println!("| Command | {} |\n|---|---|---|---|", headings.join(" | "));
    for (row, command) in COMMANDS.iter().enumerate() {
        let cells: Vec<_> = columns
            .iter()
            .map(|times| format!("{:.0}", times[row]))
            .collect();
        println!("| `{command}` | {} |", cells.join(" | "));
    }
    Ok(())
}
