//! Which server a command is about.

use std::mem::take;
use std::path::{Path, PathBuf};

use anyhow::Context;
use toolgate::Policy;
use toolgate::mcp::McpServer;
use toolgate::record::Digest;

#[derive(clap::Args)]
pub(crate) struct Target {
    /// The server of the policy's [mcp.NAME] table
    #[arg(
        long,
        value_name = "NAME",
        required_unless_present = "command",
        conflicts_with = "command"
    )]
    server: Option<String>,
    /// The policy [default: TOOLGATE_POLICY, else toolgate.toml, else the built-in rules]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Set a variable for the server
    #[arg(long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Hand a variable on to the server, and keep its value out of the journal
    #[arg(long, value_name = "NAME")]
    secret_env: Vec<String>,
    /// Count a tool without labels as a read if the server says that it is one
    #[arg(long)]
    trust_read_only_hints: bool,
    /// The server's program and arguments. A table with the same `command` gives it its name and labels, but no variables
    #[arg(last = true)]
    command: Vec<String>,
}

pub(super) struct Chosen {
    pub(super) name: String,
    pub(super) server: McpServer,
    /// The policy has a table for it.
    pub(super) is_known: bool,
    /// The variables of that table which the server does not get, since the table was not named.
    pub(super) left_out: Vec<String>,
}

impl Target {
    pub(super) fn load_policy(&self) -> anyhow::Result<Policy> {
        Ok(self
            .policy
            .as_ref()
            .map_or_else(Policy::from_env, Policy::load)?)
    }

    /// A table names a program to start, so `policy` must be one that is in force, and not an edit that waits.
    pub(super) fn choose(self, policy: &Policy) -> anyhow::Result<Chosen> {
        let mut tables = policy.mcp_servers();
        let known = match self.server {
            Some(name) => Some(tables.remove_entry(&name).with_context(|| {
                let names = tables.into_keys().collect::<Vec<_>>();
                format!("the policy has no [mcp.{name}] table, only {names:?}; add one, or give another --policy")
            })?),
            None => tables.into_iter().find(|(_, table)| table.command == self.command),
        };
        let is_known = known.is_some();
        let (name, mut server) =
            known.unwrap_or_else(|| (name_for(&self.command), McpServer::default()));
        let mut left_out = Vec::new();
        if !self.command.is_empty() {
            // The policy may have come with the folder, and a variable such as NODE_OPTIONS changes what a command runs.
            left_out.extend(take(&mut server.env).into_keys());
            left_out.extend(take(&mut server.secret_env));
            // What is typed on a command line means what it does in this folder.
            server.command = self.command;
            server.folder = None;
        }
        for setting in &self.env {
            let (name, value) = setting
                .split_once('=')
                .context("--env takes NAME=VALUE; for a key, use --secret-env")?;
            server.env.insert(name.to_owned(), value.to_owned());
        }
        server.secret_env.extend(self.secret_env);
        server.trust_read_only_hints |= self.trust_read_only_hints;
        left_out.retain(|name| !server.env.contains_key(name) && !server.secret_env.contains(name));
        Ok(Chosen {
            name,
            server,
            is_known,
            left_out,
        })
    }
}

/// The digest keeps apart the pins of servers that share a launcher such as `npx`.
fn name_for(command: &[String]) -> String {
    let program = command
        .first()
        .and_then(|program| Path::new(program).file_stem())
        .unwrap_or_default();
    let program = program
        .to_string_lossy()
        .replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let program = Some(program.trim_start_matches(|c: char| !c.is_ascii_alphabetic()))
        .filter(|name| !name.is_empty());
    format!(
        "{:.40}-{:.8}",
        program.unwrap_or("server"),
        Digest::of(command.join("\0").as_bytes())
    )
}
