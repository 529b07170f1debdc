//! What one runner and one worker cost at rest, with one tenant and with many. Each tenant has a call that waits.

#[expect(dead_code, reason = "other benchmarks use the rest")]
mod workload;

use std::time::Duration;

use workload::{agent, mebibytes, micros, runner};

const POLICY: &str = "default = 'allow'\n[[guard]]\ntools = ['write']\nverdict = 'defer'";
/// Longer than tokio keeps a thread that has no blocking work.
const SETTLE: Duration = Duration::from_secs(12);
const REST: Duration = Duration::from_secs(10);

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let builder = runner(Some(&folder)).await.policy(POLICY.parse()?);
    let runner = builder.build().await?;
    let agent = agent("write", 1, 10, 0);
    runner.worker().agent(&agent).spawn();

    println!(
        "| Tenants | Threads | ms of CPU a second, at rest | Resident MiB |\n|---|---|---|---|"
    );
    let mut served = 0;
    for tenants in [1, 10_000] {
        for tenant in served..tenants {
            let run = runner.run(&agent, "go").tenant(format!("tenant-{tenant}"));
            let outcome = run.actor("user-1").session("chat").await?;
            anyhow::ensure!(outcome.paused().is_some(), "the call did not wait");
        }
        served = tenants;
        tokio::time::sleep(SETTLE).await;
        let spent = micros(tokio::time::sleep(REST)).await / 1000.0;
        println!(
            "| {tenants} | {} | {:.2} | {:.0} |",
            std::fs::read_dir("/proc/self/task")?.count(),
            spent / REST.as_secs_f64(),
            mebibytes("VmRSS")
        );
    }
    Ok(())
}
