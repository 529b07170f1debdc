//! `toolgate policy test` reads the calls from a file.

use serde_json::json;

use super::{Call, INPUT, Outcome, policy, specs};
use crate::support::Project;

pub(super) fn play(calls: &[Call]) -> Vec<Outcome> {
    let written = |call: &Call| {
        let unknown = call.is_lost().then_some("no answer");
        json!({"tool": call.tool, "args": call.args, "output": "done", "unknown": unknown})
    };
    let project = Project::new();
    project.write("toolgate.toml", policy());
    project.write("tools.json", json!(specs()).to_string());
    project.write(
        "runs.jsonl",
        json!({"input": INPUT, "calls": calls.iter().map(written).collect::<Vec<_>>()}).to_string(),
    );
    let table = project
        .run(&["policy", "test", "runs.jsonl", "--tools", "tools.json"])
        .ok();

    let became = |(row, call): (&str, &Call)| match row.split_whitespace().nth(2).unwrap() {
        "ALLOW" if call.is_lost() => Outcome::Unknown,
        "ALLOW" => Outcome::Ran,
        "DEFER" if row.contains("The outcome is unknown") => Outcome::Held,
        "DEFER" => Outcome::Approved,
        "DENY" => Outcome::Denied,
        "FAULT" => Outcome::Fault,
        other => panic!("{other} in {row}"),
    };
    table.lines().skip(1).zip(calls).map(became).collect()
}
