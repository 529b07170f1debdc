//! Serves the scripted model, runs each contender in a process of its own, and prints the tables.

use anyhow::{Result, ensure};
use compare::{Cost, Job, Runtime};
use tokio::process::Command;

const REPEATS: usize = 3;
/// How many of the contenders are peers.
const PEERS: usize = 2;

/// The chart for the README.
const CHART: &str = "target/cpu-per-call.svg";
/// A name, its program, whether the store is on disk, and whether every call has side effects. The peers are first.
const CONTENDERS: [(&str, &str, bool, bool); 7] = [
    ("adk-rust 2.3.0, no gate", "with_adk", false, false),
    ("Rig 0.44.0, no gate", "with_rig", false, false),
    (
        "toolgate, SQLite, every call an effect",
        "with_toolgate",
        true,
        true,
    ),
    ("toolgate, SQLite", "with_toolgate", true, false),
    ("toolgate, memory store", "with_toolgate", false, false),
    (
        "Hand-written loop, syncing each call",
        "with_floor",
        true,
        true,
    ),
    ("Hand-written loop", "with_floor", false, false),
];

/// The median cost of each entry. They take turns, so that a slow spell of the machine falls on all alike.
async fn costs(entries: &[(&str, Job)]) -> Result<Vec<Cost>> {
    let mut samples: Vec<Vec<Cost>> = vec![Vec::new(); entries.len()];
    for _ in 0..REPEATS {
        for ((contender, job), samples) in entries.iter().zip(&mut samples) {
            let output = sibling(contender)?
                .arg(serde_json::to_string(job)?)
                .output()
                .await?;
            ensure!(
                output.status.success(),
                "{contender} failed: {}",
                String::from_utf8_lossy(&output.stderr)
            );
            samples.push(serde_json::from_slice(&output.stdout)?);
        }
    }
    samples
        .iter_mut()
        .for_each(|samples| samples.sort_by(|left, right| left.micros.total_cmp(&right.micros)));
    Ok(samples.iter().map(|samples| samples[REPEATS / 2]).collect())
}

fn sibling(name: &str) -> Result<Command> {
    Ok(Command::new(std::env::current_exe()?.with_file_name(name)))
}

async fn calls(origin: &str, runtime: Runtime) -> Result<()> {
    let job = |turns, runs, concurrency, delay_ms| Job {
        runtime,
        origin: origin.into(),
        turns,
        runs,
        concurrency,
        delay_ms,
        ..Job::default()
    };
    let mut rows = CONTENDERS.map(|(name, ..)| name.to_owned());
    for job in [job(8, 100, 1, 0), job(200, 2, 1, 0), job(8, 1, 1000, 50)] {
        let entries = CONTENDERS.map(|(_, program, on_disk, effects)| {
            (
                program,
                Job {
                    on_disk,
                    effects,
                    ..job.clone()
                },
            )
        });
        let costs = costs(&entries).await?;
        let peer = costs[..PEERS]
            .iter()
            .map(|cost| cost.micros)
            .fold(f64::INFINITY, f64::min);
        for (row, cost) in rows.iter_mut().zip(&costs) {
            let memory = if job.concurrency > 1 {
                format!(", {:.0} MiB", cost.peak_mib)
            } else {
                String::new()
            };
            row.push_str(&format!(
                " | {:.0} ({:.1}×){memory}",
                cost.micros,
                peer / cost.micros
            ));
        }
        if (job.turns, job.concurrency, runtime) == (8, 1, Runtime::CurrentThread) {
            let bars: Vec<_> = CONTENDERS
                .iter()
                .zip(&costs)
                .map(|((name, ..), cost)| (*name, cost.micros))
                .collect();
            std::fs::write(
                CHART,
                compare::chart::bars(
                    "CPU per tool call in runs of 8 turns, µs (less is better)",
                    &bars,
                ),
            )?;
        }
    }
    println!(
        "\n| {runtime:?}: µs of CPU a call (times less than the faster peer) | 8 turns | 200 turns | 1,000 runs at once |\n|---|---|---|---|"
    );
    rows.iter().for_each(|row| println!("| {row} |"));
    Ok(())
}

async fn stream(origin: &str) -> Result<()> {
    println!("\n| Chunks | toolgate, µs a chunk | Rig, µs a chunk | Share |\n|---|---|---|---|");
    for chunks in [100, 1000, 100_000] {
        let job = Job {
            origin: origin.into(),
            chunks,
            runs: 100_000 / chunks,
            concurrency: 1,
            ..Job::default()
        };
        let costs = costs(&[("with_toolgate", job.clone()), ("with_rig", job)]).await?;
        println!(
            "| {chunks} | {:.2} | {:.2} | {:.2} |",
            costs[0].micros,
            costs[1].micros,
            costs[0].micros / costs[1].micros
        );
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let (origin, only) = (compare::server::start().await?, std::env::args().nth(1));
    if only.as_deref() == Some("serve") {
        println!("{origin}");
        return std::future::pending().await;
    }
    let wanted = |part: &str| only.as_ref().is_none_or(|only| only == part);
    if wanted("calls") {
        calls(&origin, Runtime::CurrentThread).await?;
        calls(&origin, Runtime::MultiThread).await?;
    }
    if wanted("stream") {
        stream(&origin).await?;
    }
    ensure!(
        !wanted("policy") || sibling("policy")?.status().await?.success(),
        "the policy comparison failed"
    );
    Ok(())
}
