//! What one call costs through a guard's session, beside the same call through the runner.

#[expect(dead_code, reason = "other benchmarks use the rest")]
mod workload;

use toolgate::Session;
use toolgate::prelude::*;
use workload::{agent, micros, read, run, runner, write};

const CALLS: usize = 4000;

async fn call(session: &Session, tool: &str, output: &str) {
    match session
        .admit(tool, json!({"path": "pppppppppp", "size": output.len()}))
        .await
        .unwrap()
    {
        Admission::Permitted(permit) => permit.finish(output).await.unwrap(),
        other => panic!("{other:?}"),
    }
}

#[tokio::main]
async fn main() {
    println!(
        "| Call | Calls in a session | Output, bytes | µs of CPU a call | Times the runner's | Syncs a call |"
    );
    println!("|---|---|---|---|---|---|");
    for (tool, length, size) in [
        ("read", 8, 100),
        ("read", CALLS, 100),
        ("read", 8, 100_000),
        ("write", 8, 100),
        ("write", CALLS, 100),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let runner = runner(Some(&folder)).await.build().await.unwrap();
        let sessions = CALLS / length;
        let by_runner = micros(run(&runner, &agent(tool, length, 10, size), 1, sessions)).await;

        let guard = runner.guard().clone();
        let output: String = (0..)
            .flat_map(|n| format!("record-10-{n} ").into_bytes())
            .take(size)
            .map(char::from)
            .collect();
        let syncs_before = runner.store().syncs();
        let calls = async move {
            for key in 0..sessions {
                let session = guard
                    .session(key.to_string())
                    .tools(tools![read, write])
                    .await
                    .unwrap();
                session.input("go").await.unwrap();
                for _ in 0..length {
                    call(&session, tool, &output).await;
                }
            }
        };
        let by_session = micros(async { tokio::spawn(calls).await.unwrap() }).await;
        let syncs = (runner.store().syncs() - syncs_before) as f64 / CALLS as f64;
        println!(
            "| {tool} | {length} | {size} | {:.0} | {:.1} | {syncs:.2} |",
            by_session / CALLS as f64,
            by_session / by_runner
        );
    }
}
