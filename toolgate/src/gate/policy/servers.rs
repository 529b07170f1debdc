//! How to reach the MCP servers that a policy file names. The engine reads only their tools' labels.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use toml::Spanned;
use toolgate_core::policy::{McpLabels, PolicyError, Rules};

use crate::tool::check_name;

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

fn span<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    let span = humantime::parse_duration(&String::deserialize(deserializer)?)
        .ok()
        .filter(|span| !span.is_zero());
    span.map(Some)
        .ok_or_else(|| D::Error::custom("`timeout` is a span of time such as \"30s\" or \"5m\""))
}

impl McpServer {
    /// Says what is wrong with the table, if anything is.
    pub(crate) fn check(&self, name: &str) -> Result<(), String> {
        check_name(name).map_err(
            |_| "a server's name is a letter followed by up to 63 letters, digits, `_` or `-`",
        )?;
        match (self.command.is_empty(), &self.url) {
            (true, None) | (false, Some(_)) => {
                Err("give either `command = [\"program\", ..]` or `url = \"..\"`")
            }
            (false, None) if self.bearer_env.is_some() => {
                Err("`bearer_env` is for a `url`; use `secret_env`")
            }
            (true, Some(_)) if !self.env.is_empty() || !self.secret_env.is_empty() => {
                Err("`env` and `secret_env` are for a `command`; use `bearer_env`")
            }
            _ => Ok(()),
        }?;
        for (tool, labels) in &self.tools {
            labels
                .check()
                .map_err(|problem| format!("`{tool}`: {problem}"))?;
        }
        Ok(())
    }
}

/// Shows no argument, variable or address, since any of them may hold a key.
impl fmt::Debug for McpServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("McpServer")
            .field("tools", &self.tools)
            .finish_non_exhaustive()
    }
}

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    mcp: BTreeMap<Spanned<String>, McpServer>,
}

/// The `[mcp.NAME]` tables in the text of these rules.
pub(super) fn read_servers(rules: &Rules) -> Result<BTreeMap<String, McpServer>, PolicyError> {
    let mut servers = BTreeMap::new();
    for (name, server) in rules.read_beside::<File>()?.mcp {
        let error = |problem| {
            rules.error_at(
                name.span().start,
                format_args!("MCP server `{name}`: {problem}"),
            )
        };
        server.check(name.get_ref()).map_err(error)?;
        servers.insert(name.into_inner(), server);
    }
    Ok(servers)
}
