//! What confining adds to a command. `date` is run plainly and in a sandbox, by turns. The time that it prints says when
//! it started, and the whole includes taking the sandbox down.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

const ROUNDS: usize = 200;
const NANOSECONDS: &str = "+%s%N";

#[trusted_dir]
struct Scratch;

#[trusted_command(program = "date", dir = Scratch)]
struct Offline;

#[trusted_command(program = "date", dir = Scratch, endpoints = ["https://unused.test/{*rest}"])]
struct Online;

#[derive(Default)]
struct Times {
    start: Vec<Duration>,
    whole: Vec<Duration>,
}

impl Times {
    async fn add(
        &mut self,
        date: impl Future<Output = anyhow::Result<Vec<u8>>>,
    ) -> anyhow::Result<()> {
        let asked = SystemTime::now();
        let printed = String::from_utf8(date.await?)?;
        self.whole.push(asked.elapsed()?);
        let started = UNIX_EPOCH + Duration::from_nanos(printed.trim().parse()?);
        self.start.push(started.duration_since(asked)?);
        Ok(())
    }

    fn line(&self, name: &str, plain: &Self) -> String {
        let start = median(&self.start);
        let whole = median(&self.whole);
        format!(
            "{name:24} median start {start:.2?}, which adds {:.2?}; whole {whole:.2?}, which adds {:.2?}",
            start.saturating_sub(median(&plain.start)),
            whole.saturating_sub(median(&plain.whole)),
        )
    }
}

fn median(times: &[Duration]) -> Duration {
    let mut sorted = times.to_vec();
    sorted.sort();
    sorted[sorted.len() / 2]
}

/// Time each way of running `date`.
#[function_tool(side_effects = [])]
async fn measure(
    #[inject] offline: Command<Offline>,
    #[inject] online: Command<Online>,
) -> anyhow::Result<String> {
    let mut plain = Times::default();
    let mut confined = Times::default();
    let mut proxied = Times::default();
    for _ in 0..ROUNDS {
        let mut date = tokio::process::Command::new("/usr/bin/date");
        plain
            .add(async { Ok(date.arg(NANOSECONDS).output().await?.stdout) })
            .await?;
        confined
            .add(async { Ok(offline.arg(NANOSECONDS).output().await?.stdout) })
            .await?;
        proxied
            .add(async { Ok(online.arg(NANOSECONDS).output().await?.stdout) })
            .await?;
    }
    let lines = [
        plain.line("unconfined", &plain),
        confined.line("confined", &plain),
        proxied.line("confined, with a proxy", &plain),
    ];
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
