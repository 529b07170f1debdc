//! `toolgate policy accept` and `show`, and the difference that an edit which waits would make.

use anyhow::{Context, ensure};
use serde_json::json;
use similar::TextDiff;
use toolgate::{Policy, Store};

use crate::output::Output;

/// The edit as a unified diff.
pub(super) fn difference(accepted: &str, edit: &Policy) -> Vec<String> {
    let edited = edit.text();
    let diff = TextDiff::from_lines(accepted, &edited);
    diff.unified_diff()
        .missing_newline_hint(false)
        .to_string()
        .lines()
        .map(str::to_owned)
        .collect()
}

pub(super) async fn accept(
    policy: &Policy,
    read: Option<&str>,
    by: &str,
    store: &Store,
    output: Output,
) -> anyhow::Result<()> {
    let version = policy.version();
    if let Some(read) = read {
        ensure!(
            read.trim().eq_ignore_ascii_case(&version),
            "the policy has changed again, to version {version}; read that with `toolgate policy check`"
        );
    }
    let Some(replaced) = policy.waits_to_replace(store).await? else {
        let report = json!({"version": version, "accepted": false});
        return output.show(&report, || {
            [format!(
                "No edit waits. Policy {version} needs no acceptance."
            )]
        });
    };
    policy.accept(store, by).await?;
    let mut lines = difference(&replaced, policy);
    let report = json!({"version": version, "accepted": true, "by": by, "difference": lines});
    lines.push(format!("{by} accepted policy {version}."));
    output.show(&report, || lines)
}

pub(super) async fn show(version: &str, store: &Store, output: Output) -> anyhow::Result<()> {
    let text = store.policy_text(version).await?.with_context(|| {
        format!("the store has no policy of version {version:?}; `toolgate runs show` gives a run's version")
    })?;
    // A tab is white space in a policy, and would be spelt out as an escape.
    output.show(&json!({"version": version, "text": text}), || {
        text.lines().map(|line| line.replace('\t', "    "))
    })
}
