//! `toolgate policy replay`.

use toolgate::{Policy, Store};

use crate::commands::runs::grounds;
use crate::output::{Output, Progress, Table, count, short};

pub(super) async fn run(policy: &Policy, store: &Store, output: Output) -> anyhow::Result<()> {
    let mut progress = Progress::new("runs replayed");
    let replay = policy
        .replay(store, |replay| progress.set(replay.runs))
        .await?;
    drop(progress);
    output.show(&replay, || {
        let mut table = Table::new(
            ["RUN", "CALL", "WAS", "NOW", "WHY", "TOOL"],
            "No decision would change.",
        );
        for changed in &replay.changed {
            let was = changed.was.verdict();
            let now = changed.now.verdict();
            let call = format!("{}({})", changed.tool, changed.args);
            table.row([
                &short(changed.run_id),
                &changed.call,
                &was,
                &now,
                &grounds(&changed.now),
                &call,
            ]);
        }
        let total = format!(
            "{} of {} in {} would change.",
            replay.changed.len(),
            count(replay.calls, "decision"),
            count(replay.runs, "run")
        );
        let skipped = format!(
            "Skipped {} whose tool's spec the store lacks.",
            count(replay.skipped, "call")
        );
        table
            .into_iter()
            .chain([total])
            .chain((replay.skipped > 0).then_some(skipped))
    })
}
