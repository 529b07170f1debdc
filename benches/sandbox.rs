//! What confining adds to a command: `true` run plainly and in a sandbox, by turns, from its start to its end.

use std::time::{Duration, Instant};

use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

const ROUNDS: usize = 200;

#[trusted_dir]
struct Scratch;

#[trusted_command(program = "true", dir = Scratch)]
struct Offline;

#[trusted_command(program = "true", dir = Scratch, endpoints = ["https://unused.test/{*rest}"])]
struct Online;

/// Time each way of running `true`.
#[function_tool(side_effects = [])]
async fn measure(
    #[inject] offline: Command<Offline>,
    #[inject] online: Command<Online>,
) -> anyhow::Result<String> {
    let mut times: [Vec<Duration>; 3] = Default::default();
    for _ in 0..ROUNDS {
        let started = Instant::now();
        tokio::process::Command::new("/usr/bin/true")
            .output()
            .await?;
        times[0].push(started.elapsed());

        let started = Instant::now();
        offline.output().await?.error_for_status()?;
        times[1].push(started.elapsed());

        let started = Instant::now();
        online.output().await?.error_for_status()?;
        times[2].push(started.elapsed());
    }
    let mut lines = Vec::new();
    for (name, mut times) in ["unconfined", "confined", "confined, with a proxy"]
        .into_iter()
        .zip(times)
    {
        times.sort();
        lines.push(format!(
            "{name:24} least {:.2?}, median {:.2?}, 90th percentile {:.2?}",
            times[0],
            times[ROUNDS / 2],
            times[ROUNDS * 9 / 10]
        ));
    }
    Ok(lines.join("\n"))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let runner = testing::runner()
        .dir::<Scratch>(|config| config.path(folder.path()))
        .build()
        .await?;
    let model = ScriptedModel::new().call("measure", json!({})).say("Done.");
    let agent = Agent::builder("bench")
        .model(model.clone())
        .tools(tools![measure])
        .build()?;
    runner.run(&agent, "Go.").await?.finished()?;
    println!("{}", model.tool_results()[0]);
    Ok(())
}
