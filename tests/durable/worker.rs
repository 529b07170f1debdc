//! A worker for the tests to kill and to race. Its one tool appends to a file.
//!
//! It takes the file as its argument and the store from the environment. Each line of input is a command and a run's
//! key. It prints a dot at each step of a run, and `done` after each command.

use std::io::Write as _;
use std::path::PathBuf;
use std::time::Duration;

use toolgate::RunnerBuilder;
use toolgate::journal::StoreError;
use toolgate::prelude::*;
use toolgate::record::PendingKind;
use toolgate::testing::ScriptedModel;

const POLICY: &str = r#"
default = "allow"

[[rule]]
when = "args.n == 3"
verdict = "defer"
approvers = '"finance" in approver.groups'
quorum = 2
"#;

/// Append a line. Runs differ in their `job`, or the unknown outcome of one would hold back the others.
#[function_tool(side_effects = ["write"])]
fn append(
    #[inject] file: State<PathBuf>,
    #[inject] call: CallInfo,
    _job: String,
    n: u32,
) -> std::io::Result<()> {
    println!(".");
    let line = format!("{} {} {n}\n", call.run_id(), call.call_id());
    std::fs::File::options()
        .create(true)
        .append(true)
        .open(&*file)?
        .write_all(line.as_bytes())?;
    println!(".");
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let file = PathBuf::from(std::env::args().nth(1).expect("the file to append to"));
    let builder = RunnerBuilder::from_env()
        .await?
        .policy(POLICY.parse()?)
        .state(file.clone());
    let runner = builder.on_event(|_, _| println!(".")).build().await?;

    for line in std::io::stdin().lines() {
        let line = line?;
        let (command, key) = line.split_once(' ').expect("a command and a key");
        let agent = appender(key)?;
        match command {
            "pause" => drop(
                runner
                    .run(&agent, "go")
                    .id(key)
                    .await?
                    .paused()
                    .expect("a pause"),
            ),
            "resume" => match runner.resume(&agent, RunId::from_key(key)).await {
                Err(error) if !is_busy(&error) => return Err(error.into()),
                _ => {}
            },
            _ => finish(&runner, &agent, key, &file).await?,
        }
        println!("done");
    }
    Ok(())
}

fn appender(job: &str) -> anyhow::Result<Agent> {
    let call = |n: u32| ("append", json!({"job": job, "n": n}));
    let model = ScriptedModel::new()
        .calls([call(1), call(2)])
        .calls([call(3), call(4)])
        .say("done");
    let agent = Agent::builder("appender")
        .model(model)
        .tools(tools![append])
        .build()?;
    Ok(agent)
}

fn is_busy(error: &RunError) -> bool {
    matches!(
        error.kind(),
        RunErrorKind::Store(StoreError::Busy(_) | StoreError::LeaseLost(_))
    )
}

/// Takes a run to its end, as its operator would: approves, and looks in the file when an outcome is unknown.
async fn finish(runner: &Runner, agent: &Agent, key: &str, file: &PathBuf) -> anyhow::Result<()> {
    loop {
        let paused = match runner.run(agent, "go").id(key).await {
            Ok(Outcome::Finished(_)) => return Ok(()),
            Ok(Outcome::Paused(paused)) => paused,
            Err(error) if is_busy(&error) => {
                tokio::time::sleep(Duration::from_millis(20)).await;
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        for call in paused.pending() {
            let written = std::fs::read_to_string(file).unwrap_or_default();
            let answer = match call.kind {
                PendingKind::Approval => {
                    let so_far = runner.store().approval(call.id).await?.approvals;
                    Answer::approve(if so_far.is_empty() { "ann" } else { "bob" })
                        .groups(["finance"])
                }
                _ if written.contains(&format!("{} {} ", call.run_id, call.call)) => {
                    Answer::happened("test")
                }
                _ => Answer::did_not_happen("test"),
            };
            runner.answer(call.id, answer).await?;
            println!(".");
        }
    }
}
