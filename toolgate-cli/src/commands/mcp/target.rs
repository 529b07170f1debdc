//! Which server a command is about.

use std::mem::take;
use std::path::Path;

use anyhow::{Context, ensure};
use toolgate::Policy;
use toolgate::mcp::McpServer;
use toolgate::record::Digest;

use super::{PolicyFile, variables};
use crate::place::Place;

#[derive(clap::Args)]
pub(crate) struct Target {
    /// The server of the policy's [mcp.NAME] table [default for the proxy: all of them]
    #[arg(long, value_name = "NAME", conflicts_with = "command")]
    server: Option<String>,
    #[command(flatten)]
    policy: PolicyFile,
    /// Set a variable for the server
    #[arg(long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Hand a variable on to the server, and keep its value out of the journal
    #[arg(long, value_name = "NAME")]
    secret_env: Vec<String>,
    /// Count a tool without labels as a read if the server says that it is one
    #[arg(long)]
    trust_read_only_hints: bool,
    /// The server's program and arguments. It gets this process's variables, but for credentials. A table with the same `command` gives it its name and labels
    #[arg(last = true)]
    command: Vec<String>,
}

pub(super) struct Chosen {
    pub(super) name: String,
    pub(super) server: McpServer,
    /// What its table would say, if the policy has none.
    pub(super) draft: Option<McpServer>,
    /// The variables of that table which the server does not get, since the table was not named.
    pub(super) left_out: Vec<String>,
}

pub(super) fn table_named(policy: &Policy, name: &str) -> anyhow::Result<McpServer> {
    let mut tables = policy.mcp_servers();
    tables.remove(name).with_context(|| {
        let names = tables.into_keys().collect::<Vec<_>>();
        format!("the policy has no [mcp.{name}] table, only {names:?}; add one, or give another --policy")
    })
}

impl Target {
    pub(super) fn load_policy(&self) -> anyhow::Result<Policy> {
        self.policy.load()
    }

    /// A desktop client starts the proxy in a folder of its own choosing, so the store goes with the policy.
    pub(super) fn place(&self, place: &Place) -> Place {
        place.beside(self.policy.named())
    }

    pub(super) fn is_command(&self) -> bool {
        !self.command.is_empty()
    }

    /// `None` if no server is named.
    ///
    /// A table names a program to start, so `policy` must be one that is in force, and not an edit that waits.
    pub(super) fn choose(self, policy: &Policy) -> anyhow::Result<Option<Chosen>> {
        let is_command = self.is_command();
        let known = match self.server {
            Some(name) => Some((name.clone(), table_named(policy, &name)?)),
            None if is_command => policy
                .mcp_servers()
                .into_iter()
                .find(|(_, table)| table.command == self.command),
            None => {
                ensure!(
                    self.env.is_empty()
                        && self.secret_env.is_empty()
                        && !self.trust_read_only_hints,
                    "--env, --secret-env and --trust-read-only-hints are for one server; name it, or put them in its table"
                );
                return Ok(None);
            }
        };
        let is_known = known.is_some();
        let (name, mut server) =
            known.unwrap_or_else(|| (name_for(&self.command), McpServer::default()));
        let mut left_out = Vec::new();
        if is_command {
            // A typed command starts in this folder and with these variables, and a confined one does neither.
            ensure!(
                server.sandbox.is_none(),
                "[mcp.{name}] confines this command; give --server {name} in its place"
            );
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
        let draft = (!is_known).then(|| server.clone());
        if is_command {
            for (name, value) in variables::inherited() {
                server.env.entry(name).or_insert(value);
            }
        }
        Ok(Some(Chosen {
            name,
            server,
            draft,
            left_out,
        }))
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
