//! Times the commands that go through a whole store, and reads their peak memory, at two sizes of store.
//!
//! The store starts in format version 1. Its runs are copies of a released one, spread over a hundred actors.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::ensure;
use rusqlite::{Connection, params};
use toolgate::RunId;
use toolgate::journal::SigningKey;
use toolgate::record::{Digest, RunStatus};

const EVENTS: [usize; 2] = [100_000, 1_000_000];
const ACTORS: usize = 100;
const KEY: &str = "0202020202020202020202020202020202020202020202020202020202020202";

/// What each step is, and its command. The first command that writes migrates the store.
const STEPS: &[(&str, &str)] = &[
    ("Migrate", "endpoints add https://new.example/"),
    ("Verify the store", "audit verify"),
    (
        "Export a bundle",
        "audit export --since 2000-01-01 --output bundle.jsonl",
    ),
    ("Verify the bundle", "audit verify bundle.jsonl"),
    (
        "Export OCSF",
        "audit export --since 2000-01-01 --format ocsf --output ocsf.jsonl",
    ),
    ("Back up", "store backup backup.db"),
    ("Erase 1% by actor", "store erase --actor user-7. --yes"),
    ("Erase 1% by text", "store erase --containing user-8. --yes"),
    ("Erase the rest", "store erase --containing user- --yes"),
    ("Verify what is left", "audit verify"),
];

/// Writes a store of version 1 that has at least this many events.
fn fill(folder: &Path, events: usize) -> anyhow::Result<()> {
    let released = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/formats/v1/toolgate.db");
    fs::copy(released, folder.join("toolgate.db"))?;
    let mut connection = Connection::open(folder.join("toolgate.db"))?;
    let sql = connection.transaction()?;
    let original = RunId::from_key("finished").to_string();
    let bodies: Vec<String> = sql
        .prepare("SELECT body FROM toolgate_events WHERE run = 1 ORDER BY seq")?
        .query_map([], |row| row.get(0))?
        .collect::<Result<_, _>>()?;

    let key: SigningKey = KEY.parse()?;
    for copy in 0..events.div_ceil(bodies.len()) {
        let no = i64::try_from(copy)? + 100;
        let id = RunId::from_key(&format!("run-{copy}"));
        let actor = format!("user-{}.", copy % ACTORS);
        let session = format!("chat-{copy}");
        let mut head = Digest::default();
        for (seq, body) in (0_i64..).zip(&bodies) {
            let body = body
                .replace(&original, &id.to_string())
                .replace("carl", &actor)
                .replace("chat", &session);
            head = head.then(body.as_bytes());
            sql.prepare_cached("INSERT INTO toolgate_events VALUES (?1, ?2, ?3, ?4)")?
                .execute(params![no, seq, head.0, body])?;
        }
        let length = u64::try_from(bodies.len())?;
        let seal = key.seal("default", id, length, head, RunStatus::Finished);
        sql.prepare_cached(
            "INSERT INTO toolgate_runs
             SELECT ?1, org, ?2, agent, ?3, ?4, position, started_at, updated_at, status, events, ?5, seal_key, ?6,
                    epoch, lease_until, NULL, NULL, NULL
             FROM toolgate_runs WHERE no = 1",
        )?
        .execute(params![
            no,
            id.to_string(),
            actor,
            session,
            head.to_string(),
            seal.signature
        ])?;
    }
    Ok(sql.commit()?)
}

/// The most memory that a living process has held, in MiB.
fn peak_memory(process: u32) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))?;
    let kibibytes: f64 = line.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes / 1024.0)
}

/// Runs a command, which must succeed, and gives its time and memory as cells of a table.
fn measure(folder: &Path, line: &str) -> anyhow::Result<String> {
    let started = Instant::now();
    let mut child = Command::new(env!("CARGO_BIN_EXE_toolgate"))
        .args(line.split(' '))
        .current_dir(folder)
        .env_clear()
        .env("TOOLGATE_STORE", "toolgate.db")
        .env("TOOLGATE_SIGNING_KEY", KEY)
        .stdout(Stdio::null())
        .stderr(fs::File::create(folder.join("errors"))?)
        .spawn()?;
    let mut peak = 0.0;
    let status = loop {
        peak = peak_memory(child.id()).unwrap_or(peak);
        if let Some(status) = child.try_wait()? {
            break status;
        }
        std::thread::sleep(Duration::from_millis(2));
    };
    let errors = fs::read_to_string(folder.join("errors"))?;
    ensure!(status.success(), "`{line}` failed: {errors}");
    let seconds = started.elapsed().as_secs_f64();
    Ok(format!(" {seconds:.2} s, {peak:.0} MiB |"))
}

fn main() -> anyhow::Result<()> {
    let mut rows: Vec<_> = STEPS
        .iter()
        .map(|(name, _)| format!("| {name} |"))
        .collect();
    for events in EVENTS {
        let folder = tempfile::tempdir()?;
        fill(folder.path(), events)?;
        for (row, (_, line)) in rows.iter_mut().zip(STEPS) {
            row.push_str(&measure(folder.path(), line)?);
        }
    }
    let [small, large] = EVENTS;
    println!("| Step | {small} events | {large} events |\n|---|---|---|");
    println!("{}", rows.join("\n"));
    Ok(())
}
