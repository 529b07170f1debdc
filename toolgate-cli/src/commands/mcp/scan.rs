//! `toolgate mcp scan`: a draft of a server's tables for the policy file.

use anyhow::ensure;
use serde_json::json;
use toolgate::mcp::{McpServer, ScannedTool};
use toolgate::{GuardBuilder, Policy};

use super::target::{Chosen, Target};
use crate::output::{self, Output};
use crate::place::Place;

const DESCRIPTION_SHOWN: usize = 110;

pub(super) async fn run(target: Target, place: &Place, output: Output) -> anyhow::Result<()> {
    let policy = target.load_policy()?;
    let Chosen {
        name,
        server,
        is_known,
        left_out,
    } = target.choose(&policy)?;
    let store = place.open_or_create().await?;
    ensure!(
        !is_known || policy.waits_to_replace(&store).await?.is_none(),
        "a tool may have edited [mcp.{name}]; read the edit with `toolgate policy check`, and accept or undo it first"
    );
    if !left_out.is_empty() {
        output::note(format_args!(
            "warning: the server does not get {} from [mcp.{name}]; to use that table, give --server {name}",
            left_out.join(", ")
        ));
    }
    // No tool is called, so rules that cannot be checked yet must not stand in the way.
    let guard = GuardBuilder::from_env_with(Policy::builtin())?
        .store(store)
        .build()
        .await?;
    let tools = toolgate::mcp::scan(&guard, &name, server.clone()).await?;
    guard.flush().await?;
    output.show(&tools, || {
        let mut lines = vec![
            "# A draft, guessed from what the server says of itself. Check each line: a read runs unasked.".to_owned(),
        ];
        if !is_known {
            lines.extend(table(&name, &server));
        }
        lines.push(format!("[mcp.{name}.tools]"));
        lines.extend(tools.iter().flat_map(labels));
        lines
    })
}

fn table(name: &str, server: &McpServer) -> Vec<String> {
    let mut lines = vec![
        format!("[mcp.{name}]"),
        format!("command = {}", list(&server.command)),
    ];
    lines.extend(
        server
            .env
            .iter()
            .map(|(name, value)| format!("env.{} = {}", key(name), json!(value))),
    );
    lines.extend(
        (!server.secret_env.is_empty())
            .then(|| format!("secret_env = {}", list(&server.secret_env))),
    );
    lines.push(String::new());
    lines
}

fn labels(tool: &ScannedTool) -> Vec<String> {
    let (name, about) = (
        key(&tool.name),
        tool.description
            .lines()
            .find(|line| !line.trim().is_empty())
            .unwrap_or(""),
    );
    let mut lines = vec![format!("# {:.DESCRIPTION_SHOWN$}", about.trim())];
    lines.extend(
        tool.changed
            .then(|| "# CHANGED since it was pinned; see `toolgate mcp changes`.".into()),
    );
    lines.push(match (list(&tool.side_effects), &tool.destinations[..]) {
        _ if tool.labelled => format!("# {name} has its labels."),
        (effects, []) => format!("{name} = {{ side_effects = {effects} }}"),
        (effects, places) => format!(
            "{name} = {{ side_effects = {effects}, destinations = {} }}",
            list(places)
        ),
    });
    lines
}

/// A JSON string is a TOML string too.
fn list(items: &[String]) -> String {
    format!(
        "[{}]",
        items
            .iter()
            .map(|item| json!(item).to_string())
            .collect::<Vec<_>>()
            .join(", ")
    )
}

fn key(name: &str) -> String {
    let is_bare = !name.is_empty()
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '-'));
    if is_bare {
        name.to_owned()
    } else {
        json!(name).to_string()
    }
}
