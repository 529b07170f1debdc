//! `toolgate mcp import`: from a desktop client's list of servers to the policy's tables.

use std::collections::BTreeMap;
use std::io::Write as _;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use toolgate::Policy;
use toolgate::mcp::McpServer;

use super::variables::{holds_credential, is_credential};
use super::{PolicyFile, table_text};
use crate::input;
use crate::output::{self, Output};
use crate::place::Place;

const STARTER: &str = include_str!("../starter.toml");
const MAX_NAME: usize = 64;

#[derive(clap::Args)]
pub(crate) struct Import {
    /// The client's settings, with an `mcpServers` object, or `-` for standard input. The file is not changed
    file: PathBuf,
    #[command(flatten)]
    policy: PolicyFile,
}

#[derive(Deserialize)]
struct Settings {
    #[serde(rename = "mcpServers")]
    mcp_servers: Option<BTreeMap<String, Value>>,
    /// VS Code's name for it.
    servers: Option<BTreeMap<String, Value>>,
}

/// One server, as clients describe it.
#[derive(Deserialize)]
struct Entry {
    command: Option<String>,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    env: BTreeMap<String, Value>,
    #[serde(alias = "serverUrl", alias = "httpUrl")]
    url: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    #[serde(rename = "type", alias = "transport")]
    kind: Option<String>,
    #[serde(default)]
    disabled: bool,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

/// A table, and the variables that the client must go on setting for it.
struct Imported {
    table: McpServer,
    secrets: BTreeMap<String, String>,
}

impl Import {
    pub(super) fn run(self, place: &Place, output: Output) -> anyhow::Result<()> {
        let settings: Settings = input::json(&self.file, "a client's settings")?;
        let (list_key, entries) = match (settings.mcp_servers, settings.servers) {
            (Some(entries), _) => ("mcpServers", entries),
            (None, Some(entries)) => ("servers", entries),
            (None, None) => bail!("{} has no `mcpServers` object", self.file.display()),
        };
        let named = self
            .policy
            .named()
            .map(Path::to_owned)
            .or_else(Policy::path_from_env);
        let path = std::path::absolute(named.unwrap_or_else(|| "toolgate.toml".into()))?;

        let mut imported = BTreeMap::new();
        let mut entries_back = serde_json::Map::new();
        for (given, written) in entries {
            let name = table_name(&given);
            match read_entry(&name, &written) {
                Ok(server) => {
                    ensure!(
                        imported.insert(name.clone(), server).is_none(),
                        "two servers would be named `{name}`; rename one"
                    );
                }
                Err(why) => {
                    output::note(format_args!(
                        "warning: `{given}` stays as it is, outside the proxy: {why:#}"
                    ));
                    entries_back.insert(given, written);
                }
            }
        }
        ensure!(
            !imported.is_empty(),
            "{} has no server that can be imported",
            self.file.display()
        );
        add_tables(&path, &imported)?;
        for (name, server) in &imported {
            note_secrets(name, server);
        }
        for (name, entry) in proxy_entries(&path, place, &imported)? {
            let name = if entries_back.contains_key(&name) {
                format!("{name}-proxy")
            } else {
                name
            };
            entries_back.insert(name, entry);
        }

        output::note(format_args!(
            "{} has the tables. Each tool waits for approval until it is labelled; draft the labels with\n\
             toolgate mcp scan --server NAME\nPut this in the place of `{list_key}` in the client's settings:",
            path.display()
        ));
        let replacement = json!({list_key: entries_back});
        output.show(&replacement, || {
            format!("{replacement:#}")
                .lines()
                .map(str::to_owned)
                .collect::<Vec<_>>()
        })
    }
}

fn note_secrets(name: &str, server: &Imported) {
    if server.secrets.is_empty() {
        return;
    }
    let variables = Vec::from_iter(server.secrets.keys().map(String::as_str));
    output::note(format_args!(
        "These are taken for secrets of `{name}`: {}. Their values are redacted in calls and results, so move any that \
         is no secret to the table's `env` or `headers`.",
        variables.join(", ")
    ));
}

/// The nearest name that a table can have.
fn table_name(given: &str) -> String {
    let name = given.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-");
    let start = if name.starts_with(|c: char| c.is_ascii_alphabetic()) {
        ""
    } else {
        "server-"
    };
    start.chars().chain(name.chars()).take(MAX_NAME).collect()
}

/// The client fills these in, so they mean nothing in a table.
fn has_placeholder(text: &str) -> bool {
    text.contains("${")
}

/// The store keeps a policy's text, so what may be a credential stays with the client, and the table names its variable.
fn read_entry(name: &str, written: &Value) -> anyhow::Result<Imported> {
    let entry = Entry::deserialize(written)?;
    ensure!(!entry.disabled, "it is disabled");
    ensure!(
        entry.kind.as_deref() != Some("sse"),
        "it speaks the HTTP+SSE transport of 2024; give its streamable HTTP address"
    );
    if let Some(key) = ["cwd", "envFile"]
        .into_iter()
        .find(|key| entry.others.contains_key(*key))
    {
        bail!(
            "a table has nothing for its `{key}`; give whole paths and an `env`, and import it again"
        );
    }
    let mut table = McpServer::default();
    let mut secrets = BTreeMap::new();
    match (entry.command, entry.url) {
        (Some(program), None) => {
            let is_toolgate = Path::new(&program)
                .file_stem()
                .is_some_and(|stem| stem == "toolgate");
            ensure!(!is_toolgate, "it is a proxy already");
            table.command = [vec![program], entry.args].concat();
            for (variable, value) in entry.env {
                let value = value
                    .as_str()
                    .map_or_else(|| value.to_string(), str::to_owned);
                if !value.is_empty()
                    && (is_credential(&variable, &value) || has_placeholder(&value))
                {
                    table.secret_env.push(variable.clone());
                    secrets.insert(variable, value);
                } else {
                    table.env.insert(variable, value);
                }
            }
        }
        (None, Some(url)) => {
            table.url = Some(url);
            for (header, value) in entry.headers {
                if is_credential(&header, &value) || has_placeholder(&value) {
                    let variable = format!("MCP_{name}_{header}")
                        .replace('-', "_")
                        .to_ascii_uppercase();
                    table.header_env.insert(header, variable.clone());
                    secrets.insert(variable, value);
                } else {
                    table.headers.insert(header, value);
                }
            }
        }
        _ => bail!("it needs either a `command` or a `url`"),
    }
    let mut fixed = table.command.iter().chain(&table.url);
    ensure!(
        !fixed.clone().any(|text| has_placeholder(text)),
        "its command or address has a ${{..}} that only the client can fill in"
    );
    if fixed.any(|text| holds_credential(text)) {
        output::note(format_args!(
            "warning: the command or address of `{name}` may hold a credential, and the store keeps the policy's text; \
             if the server can take it from a variable or a header, move it to `secret_env` or `header_env`"
        ));
    }
    Policy::parse(&table_text::table(name, &table).join("\n"))?;
    Ok(Imported { table, secrets })
}

/// Appends the tables that the policy lacks, and begins a starter policy if there is none.
fn add_tables(path: &Path, imported: &BTreeMap<String, Imported>) -> anyhow::Result<()> {
    let before = if path.exists() {
        Some(input::text(path)?)
    } else {
        None
    };
    let known = Policy::parse(before.as_deref().unwrap_or_default())?.mcp_servers();
    let mut added = if before.is_some() {
        String::new()
    } else {
        STARTER.to_owned()
    };
    for (name, Imported { table, .. }) in imported {
        let lines = table_text::table(name, table);
        match known.get(name) {
            None => added += &format!("\n{}", lines.join("\n")),
            Some(known) => ensure!(
                table_text::table(name, known) == lines,
                "{} has another [mcp.{name}] already; rename one of the two",
                path.display()
            ),
        }
    }
    Policy::parse(&(before.unwrap_or_default() + &added))
        .context("the tables would not fit the policy")?;
    let file = std::fs::OpenOptions::new()
        .create(true)
        .append(true)
        .open(path);
    let written = file.and_then(|mut file| file.write_all(added.as_bytes()));
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// One entry for all the servers, unless two need different values in one variable. Their proxies share a session then.
fn proxy_entries(
    policy: &Path,
    place: &Place,
    imported: &BTreeMap<String, Imported>,
) -> anyhow::Result<Vec<(String, Value)>> {
    let program = std::env::current_exe().context("cannot tell where this program is")?;
    let mut args = vec![
        "mcp".to_owned(),
        "proxy".into(),
        "--policy".into(),
        policy.display().to_string(),
    ];
    for (option, value) in place.options() {
        let Some(value) = value.filter(|value| !value.trim().is_empty()) else {
            continue;
        };
        let value = match place.location()? {
            toolgate::journal::Location::Sqlite(file) if option == "--store" => {
                std::path::absolute(file)?.display().to_string()
            }
            _ => value.clone(),
        };
        args.extend([option.to_owned(), value]);
    }
    let entry = |args: Vec<String>, env: &BTreeMap<String, String>| {
        let mut entry = json!({"command": program, "args": args});
        if !env.is_empty() {
            entry["env"] = json!(env);
        }
        entry
    };
    let all: BTreeMap<_, _> = imported
        .values()
        .flat_map(|server| server.secrets.clone())
        .collect();
    let agrees = |server: &Imported| {
        server
            .secrets
            .iter()
            .all(|(name, value)| all.get(name) == Some(value))
    };
    if imported.values().all(agrees) {
        return Ok(vec![("toolgate".into(), entry(args, &all))]);
    }
    let each = imported.iter().map(|(name, server)| {
        let args = [args.clone(), vec!["--server".into(), name.clone()]].concat();
        (name.clone(), entry(args, &server.secrets))
    });
    Ok(each.collect())
}
