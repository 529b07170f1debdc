//! `toolgate mcp scan`: a draft of a server's tables for the policy file.

use std::path::Path;

use anyhow::{Context, ensure};
use toolgate::mcp::{McpSandbox, McpServer, ScannedTool};
use toolgate::{GuardBuilder, Policy};

use super::table_text::{key, list, table};
use super::target::{Chosen, Target};
use crate::output::{self, Output};
use crate::place::Place;

const DESCRIPTION_SHOWN: usize = 110;

pub(super) async fn run(target: Target, place: &Place, output: Output) -> anyhow::Result<()> {
    let policy = target.load_policy()?;
    let (place, _) = target.place(place).split_tenant();
    let Chosen {
        name,
        server,
        draft,
        left_out,
    } = target
        .choose(&policy)?
        .context("name a server with --server NAME, or give its command after --")?;
    let store = place.open_or_create().await?;
    ensure!(
        draft.is_some() || policy.waits_to_replace(&store).await?.is_none(),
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
    let sandbox = sandbox_draft(&name, &server);
    let tools = toolgate::mcp::scan(&guard, &name, server).await?;
    guard.flush().await?;
    output.show(&tools, || {
        let mut lines = vec![
            "# A draft, guessed from what the server says of itself. Check each line: a read runs unasked.".to_owned(),
        ];
        if let Some(draft) = &draft {
            lines.extend(table(&name, draft));
        }
        lines.extend(sandbox);
        lines.push(format!("[mcp.{name}.tools]"));
        lines.extend(tools.iter().flat_map(labels));
        lines
    })
}

/// It is a comment, since what a server must write and reach cannot be guessed.
fn sandbox_draft(name: &str, server: &McpServer) -> Vec<String> {
    if server.command.is_empty() || server.sandbox.is_some() {
        return Vec::new();
    }
    let folder = server.folder.as_deref().unwrap_or(Path::new("."));
    let read = McpSandbox::draft(&server.command, folder).read;
    let read: Vec<_> = read.iter().map(|path| path.display().to_string()).collect();
    let mut lines = vec![
        format!(
            "# To confine it, put this in [mcp.{name}], and move what it must change to `write`."
        ),
        format!(
            "# sandbox = {{ read = {}, write = [], endpoints = [] }}",
            list(&read)
        ),
    ];
    for path in McpSandbox::left_out_of_draft(&server.command, folder) {
        lines.push(format!(
            "# {path:?} is left out, since it holds toolgate's own files. Give the server a folder that does not."
        ));
    }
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
    lines.extend(tool.changed.then(|| {
        "# CHANGED or added since the server was pinned; see `toolgate mcp changes`.".into()
    }));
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
