//! `toolgate mcp changes` and `accept`.

use std::collections::BTreeSet;

use anyhow::Context;
use toolgate::Store;
use toolgate::journal::ChangedTool;

use crate::output::Output;

/// As much of a digest as is shown, and must be given. A server could find two definitions that share much less.
const DIGEST_SHOWN: usize = 32;

pub(super) async fn list(store: &Store, output: Output) -> anyhow::Result<()> {
    let changes = store.changed_tools().await?;
    output.show(&changes, || match &changes[..] {
        [] => vec!["No tool has changed.".to_owned()],
        changes => changes.iter().flat_map(difference).collect(),
    })
}

fn difference(change: &ChangedTool) -> Vec<String> {
    let ChangedTool {
        server,
        tool,
        old,
        new,
        digest,
        changed_at,
        ..
    } = change;
    let how = if old.is_null() { "added" } else { "changed" };
    let mut lines = vec![format!("{tool} of {server}, {how} at {changed_at}")];
    let keys: BTreeSet<_> = [old, new]
        .into_iter()
        .filter_map(|side| side.as_object())
        .flat_map(|side| side.keys())
        .collect();
    for key in keys.into_iter().filter(|key| old[key] != new[key]) {
        for (sign, side) in [('-', old), ('+', new)] {
            lines.extend(
                side.get(key)
                    .map(|value| format!("  {sign} {key}: {value}")),
            );
        }
    }
    // The name is the server's own text, and this line is made to be pasted into a shell.
    let is_plain = tool
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
        && !tool.starts_with('-');
    let tool = if is_plain { tool } else { "TOOL" };
    lines.push(format!(
        "  To accept it: toolgate mcp accept {server} {tool} {digest:.DIGEST_SHOWN$}"
    ));
    lines
}

pub(super) async fn accept(
    store: &Store,
    server: &str,
    tool: &str,
    digest: &str,
    by: &str,
    output: Output,
) -> anyhow::Result<()> {
    let digest = digest.trim().to_ascii_lowercase();
    let is_meant = |change: &ChangedTool| {
        (&*change.server, &*change.tool) == (server, tool)
            && digest.len() >= DIGEST_SHOWN
            && change.digest.to_string().starts_with(&digest)
    };
    let change = store.changed_tools().await?.into_iter().find(is_meant).with_context(|| {
        format!("no change to {tool} of {server} has that digest; read the latest with `toolgate mcp changes`")
    })?;
    let accepted = store.accept_tool(server, tool, change.digest, by).await?;
    output.show(&accepted, || {
        [format!(
            "{by} accepted the new definition of {tool} of {server}."
        )]
    })
}
