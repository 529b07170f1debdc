//! What one gated call costs through the runner, with no model request, and what a full store changes.

mod workload;

use toolgate::prelude::*;
use workload::{agent, mebibytes, micros, run, runner};

#[tokio::main]
async fn main() {
    println!(
        "| Store | Tool | Runs at once | µs of CPU a call | Syncs a call |\n|---|---|---|---|---|"
    );
    for (on_disk, tool, lanes) in [
        (false, "read", 1),
        (true, "read", 1),
        (true, "write", 1),
        (true, "write", 64),
    ] {
        let (folder, agent, runs) = (
            tempfile::tempdir().unwrap(),
            agent(tool, 8, 10, 100),
            640 / lanes,
        );
        let runner = runner(on_disk.then_some(&folder))
            .await
            .build()
            .await
            .unwrap();
        run(&runner, &agent, 1, 1).await;
        let (syncs, calls) = (runner.store().syncs(), (lanes * runs * 8) as f64);
        let spent = micros(run(&runner, &agent, lanes, runs)).await / calls;
        let (store, syncs) = (
            if on_disk { "SQLite" } else { "memory" },
            (runner.store().syncs() - syncs) as f64 / calls,
        );
        println!("| {store} | {tool} | {lanes} | {spent:.1} | {syncs:.2} |");
    }

    let folder = tempfile::tempdir().unwrap();
    let policy =
        Policy::parse("default = 'allow'\n[[rule]]\ntools = ['write']\nverdict = 'defer'").unwrap();
    let runner = runner(Some(&folder))
        .await
        .policy(policy)
        .build()
        .await
        .unwrap();
    for _ in 0..10 {
        assert!(
            runner
                .run(&agent("write", 1, 10, 0), "go")
                .await
                .unwrap()
                .paused()
                .is_some()
        );
    }
    println!("\n| Finished runs | µs to list 10 pending calls | Resident MiB |\n|---|---|---|");
    let mut finished = 0;
    for total in [100, 10_000, 100_000] {
        run(
            &runner,
            &agent("read", 1, 10, 100),
            50,
            (total - finished) / 50,
        )
        .await;
        finished = total;
        let listing = micros(async {
            for _ in 0..1000 {
                assert_eq!(runner.pending().await.unwrap().len(), 10);
            }
        });
        println!(
            "| {total} | {:.0} | {:.0} |",
            listing.await / 1000.0,
            mebibytes("VmRSS")
        );
    }
}
