//! The `[mcp.NAME]` tables of a policy file: how to reach each server, and what its tools do.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::Policy;
use crate::gate::ToolHost;
use crate::record::Trust;
use crate::tool::{ToolSpec, check_label, check_name};

/// The side effect of a tool that nobody has labelled. Its calls are deferred unless a rule denies them.
pub(crate) const UNLABELLED: &str = "unlabelled";

/// One `[mcp.NAME]` table.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct McpServer {
    /// The program and its arguments, for a server that speaks over standard input and output.
    pub command: Vec<String>,
    /// The folder that the program starts in. For a table in a file, it is that file's.
    #[serde(skip)]
    pub folder: Option<PathBuf>,
    /// Variables to set for the program.
    pub env: BTreeMap<String, String>,
    /// Variables to hand on to the program. Their values are kept out of the journal.
    pub secret_env: Vec<String>,
    /// The address of a server that speaks streamable HTTP.
    pub url: Option<String>,
    /// The variable that holds the bearer token for `url`.
    pub bearer_env: Option<String>,
    /// How long a call may take. The default is a minute.
    #[serde(deserialize_with = "span")]
    pub timeout: Option<Duration>,
    /// A tool without labels counts as a read if the server says that it is one.
    pub trust_read_only_hints: bool,
    /// The labels of its tools, by the names that the server gives them.
    pub tools: BTreeMap<String, McpLabels>,
}

/// What the operator declares of one tool. The fields are those of a [`ToolSpec`](crate::ToolSpec).
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct McpLabels {
    /// Labels for what it changes. A tool that only reads has none.
    pub side_effects: Vec<String>,
    /// The parameters that say where its effect lands.
    #[serde(default)]
    pub destinations: Vec<String>,
    /// The output that no third party can write.
    #[serde(default)]
    pub trusted_output: Trust,
    /// Running it twice is the same as running it once.
    #[serde(default)]
    pub idempotent: bool,
    /// The name that models and rules know it by, in place of its own.
    pub name: Option<String>,
}

fn span<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    let span = humantime::parse_duration(&String::deserialize(deserializer)?).ok().filter(|span| !span.is_zero());
    span.map(Some).ok_or_else(|| D::Error::custom("`timeout` is a span of time such as \"30s\" or \"5m\""))
}

impl McpServer {
    /// Says what is wrong with the table, if anything is.
    pub(crate) fn check(&self, name: &str) -> Result<(), String> {
        check_name(name).map_err(|_| "a server's name is a letter followed by up to 63 letters, digits, `_` or `-`")?;
        match (self.command.is_empty(), &self.url) {
            (true, None) | (false, Some(_)) => Err("give either `command = [\"program\", ..]` or `url = \"..\"`"),
            (false, None) if self.bearer_env.is_some() => Err("`bearer_env` is for a `url`; use `secret_env`"),
            (true, Some(_)) if !self.env.is_empty() || !self.secret_env.is_empty() => {
                Err("`env` and `secret_env` are for a `command`; use `bearer_env`")
            }
            _ => Ok(()),
        }?;
        for (tool, labels) in &self.tools {
            labels.check().map_err(|problem| format!("`{tool}`: {problem}"))?;
        }
        Ok(())
    }
}

impl McpLabels {
    fn check(&self) -> Result<(), &'static str> {
        for label in &self.side_effects {
            check_label(label)?;
        }
        self.name.as_deref().map_or(Ok(()), check_name)
    }
}

/// Shows no argument, variable or address, since any of them may hold a key.
impl fmt::Debug for McpServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("McpServer").field("tools", &self.tools).finish_non_exhaustive()
    }
}

impl Policy {
    /// Its `[mcp.NAME]` tables, by name.
    ///
    /// A table starts a program, so while an edit waits, only those count that are the same in both versions.
    pub fn mcp_servers(&self) -> BTreeMap<String, McpServer> {
        let in_force = self.in_force();
        let mut servers = in_force.rules.mcp.0.clone();
        servers.retain(|name, server| in_force.all().all(|rules| rules.mcp.0.get(name) == Some(server)));
        for server in servers.values_mut() {
            server.folder = self.path().and_then(Path::parent).map(Path::to_owned);
        }
        servers
    }

    /// Where a tool runs, for a call that is only tried: in another program if a table labels it, or if nobody has.
    pub(crate) fn host_of(&self, tool: &ToolSpec) -> ToolHost {
        let is_served = tool.side_effects == [UNLABELLED] || self.rules().labelled_names().contains(&tool.name);
        if is_served { ToolHost::Other } else { ToolHost::ThisProcess }
    }
}

/// The servers of one file.
#[derive(Debug, Default)]
pub(crate) struct McpServers(pub(crate) BTreeMap<String, McpServer>);

impl McpServers {
    fn labelled(&self) -> impl Iterator<Item = (&str, &str, &McpLabels)> {
        self.0.iter().flat_map(|(server, table)| {
            table.tools.iter().map(move |(tool, labels)| (server.as_str(), tool.as_str(), labels))
        })
    }

    /// The name of each labelled tool, by its server and its own name.
    ///
    /// These follow from the file alone, so nothing that a server lists can move a rule from one tool to another.
    pub(crate) fn names(&self) -> BTreeMap<(&str, &str), String> {
        let wanted = |tool: &str, labels: &McpLabels| labels.name.clone().unwrap_or_else(|| legal_name(tool));
        let mut wishes = BTreeMap::<String, usize>::new();
        self.labelled().for_each(|(_, tool, labels)| *wishes.entry(wanted(tool, labels)).or_default() += 1);
        let named = self.labelled().map(|(server, tool, labels)| match wanted(tool, labels) {
            name if labels.name.is_none() && wishes[&name] > 1 => {
                ((server, tool), legal_name(&format!("{server}_{tool}")))
            }
            name => ((server, tool), name),
        });
        named.collect()
    }

    /// A name that two labelled tools would share.
    pub(super) fn clash(&self) -> Option<(&str, String)> {
        let mut taken = std::collections::HashSet::new();
        self.names().into_iter().find(|(_, name)| !taken.insert(name.clone())).map(|((server, _), name)| (server, name))
    }

    pub(super) fn side_effects(&self) -> impl Iterator<Item = &str> {
        self.labelled().flat_map(|(.., labels)| &labels.side_effects).map(String::as_str).chain([UNLABELLED])
    }
}

/// The nearest name that every provider takes.
pub(crate) fn legal_name(name: &str) -> String {
    let lead = if name.starts_with(|c: char| c.is_ascii_alphabetic()) { "" } else { "tool_" };
    let rest = name.chars().map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' });
    lead.chars().chain(rest).take(64).collect()
}
