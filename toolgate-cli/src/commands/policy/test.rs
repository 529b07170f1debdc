//! `toolgate policy test`.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use serde_json::json;
use toolgate::gate::policy::PolicyTest;
use toolgate::journal::RunRecord;
use toolgate::{Definition, Policy};

use crate::input;
use crate::output::{self, Output, Progress, Table, count};

pub(super) async fn run(
    policy: Policy,
    tools: Vec<Arc<Definition>>,
    file: &Path,
    output: Output,
) -> anyhow::Result<()> {
    let test = PolicyTest::new(policy, tools)?;
    let text = input::text(file)?;
    if RunRecord::is_export(&text) {
        let runs = RunRecord::import_all(&text).with_context(|| file.display().to_string())?;
        let calls = test.replay(&runs).await?;
        return output.show(&json!({"runs": runs.len(), "calls": calls}), || {
            [format!(
                "{} in {} went as recorded.",
                count(calls, "call"),
                count(runs.len(), "run")
            )]
        });
    }
    let mut progress = Progress::new("runs judged");
    let mut judged = Vec::new();
    for (line, number) in text.lines().zip(1u64..) {
        let at = || format!("{}:{number}", file.display());
        let Some(run) = PolicyTest::parse_line(line).with_context(at)? else {
            continue;
        };
        let results = test.run(&run).await.with_context(at)?;
        let calls = run.calls.into_iter().map(|call| (call.tool, call.expect));
        judged.push((number, calls.zip(results).collect::<Vec<_>>()));
        progress.set(judged.len() as u64);
    }
    drop(progress);
    ensure!(
        !judged.is_empty(),
        "{} holds no run, so nothing was tested",
        file.display()
    );

    let mut table = Table::new(
        ["LINE", "TOOL", "VERDICT", "RULES", "REASON"],
        "The runs make no call.",
    );
    let mut expected = 0;
    let mut unmet = 0;
    for (line, calls) in &judged {
        for (((tool, expect), got), call) in calls.iter().zip(1..) {
            let verdict = if got.fault {
                "FAULT"
            } else {
                got.verdict.as_str()
            };
            table.row([line, tool, &verdict, &got.rules.join(", "), &got.reason]);
            expected += usize::from(expect.is_some());
            unmet += usize::from(!got.as_expected);
            // A fault is told even when nothing was expected, since `--json` shows it as a plain DENY.
            if got.fault || !got.as_expected {
                let wanted = expect
                    .map(|expect| format!("expected {expect}, "))
                    .unwrap_or_default();
                let at = format!("{}:{line}: call {call} of `{tool}`", file.display());
                output::note(format_args!("{at}: {wanted}got {verdict}. {}", got.reason));
            }
        }
        if output.is_json() {
            output.json(
                &json!({"verdicts": calls.iter().map(|(_, got)| got.verdict).collect::<Vec<_>>()}),
            )?;
        }
    }
    let expectations = count(expected, "expectation");
    if !output.is_json() {
        output.lines(
            table
                .into_iter()
                .chain([format!("{} of {expectations} met.", expected - unmet)]),
        )?;
    }
    ensure!(unmet == 0, "{unmet} of {expectations} not met");
    Ok(())
}
