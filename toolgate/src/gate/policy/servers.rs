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
    /// All that the program may reach. Without one, it can do whatever this process can.
    pub sandbox: Option<McpSandbox>,
    /// The address of a server that speaks streamable HTTP.
    pub url: Option<String>,
    /// The variable that holds the bearer token for `url`.
    pub bearer_env: Option<String>,
    /// Headers for each request to `url`.
    pub headers: BTreeMap<String, String>,
    /// Headers for each request to `url`, each with the variable that holds its value. Those are kept out of the journal.
    pub header_env: BTreeMap<String, String>,
    /// How to sign in to `url`, where its authorization server needs more than the defaults.
    pub oauth: McpOAuth,
    /// How long a request may go without an answer or progress. The default is a minute.
    #[serde(deserialize_with = "span")]
    pub timeout: Option<Duration>,
    /// How long a request may take in all, whatever progress it reports. The default is an hour.
    #[serde(deserialize_with = "span")]
    pub max_timeout: Option<Duration>,
    /// A tool without labels counts as a read if the server says that it is one.
    pub trust_read_only_hints: bool,
    /// The labels of its tools, by the names that the server gives them.
    pub tools: BTreeMap<String, McpLabels>,
}

/// The `sandbox` table of a server that is a program. Its paths are relative to the policy file.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct McpSandbox {
    /// What the server may read, beside the system's programs. Its own code must be here.
    pub read: Vec<PathBuf>,
    /// What it may read and change.
    pub write: Vec<PathBuf>,
    /// What it may reach through toolgate's proxy. With none it has no network.
    pub endpoints: Vec<String>,
    /// How much memory it and its descendants may use together. The default is 2 GiB.
    pub max_memory_bytes: Option<u64>,
}

/// The `oauth` table of a remote server. With none, toolgate registers itself and asks for the scopes that the server
/// names.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct McpOAuth {
    /// The id of a client that was registered beforehand.
    pub client_id: Option<String>,
    /// The variable that holds that client's secret.
    pub client_secret_env: Option<String>,
    /// The address of a client metadata document, for an authorization server that takes one as a client's id.
    pub client_metadata_url: Option<String>,
    /// The scopes to ask for.
    pub scopes: Vec<String>,
    /// The port on 127.0.0.1 that the browser is sent back to. The default is any free one.
    pub port: Option<u16>,
    /// Sign in as the client itself, with no person and no browser.
    pub client_credentials: bool,
}

impl McpOAuth {
    fn check(&self) -> Result<(), &'static str> {
        if self.client_secret_env.is_some() && self.client_id.is_none() {
            return Err("`oauth.client_secret_env` needs an `oauth.client_id`");
        }
        if self.client_credentials && self.client_secret_env.is_none() {
            return Err(
                "`oauth.client_credentials` needs an `oauth.client_id` and an `oauth.client_secret_env`",
            );
        }
        Ok(())
    }
}

/// Headers that the protocol or the connection sets.
fn is_reserved_header(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let fixed = [
        "accept",
        "content-length",
        "content-type",
        "host",
        "last-event-id",
        "transfer-encoding",
    ];
    name.starts_with("mcp-") || fixed.contains(&name.as_str())
}

fn span<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    let span = humantime::parse_duration(&String::deserialize(deserializer)?)
        .ok()
        .filter(|span| !span.is_zero());
    span.map(Some)
        .ok_or_else(|| D::Error::custom("a time-out is a span of time such as \"30s\" or \"5m\""))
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
            (true, Some(_)) if self.sandbox.is_some() => {
                Err("`sandbox` is for a `command`; toolgate cannot confine a remote server")
            }
            _ => Ok(()),
        }?;
        self.check_http()?;
        if let (Some(timeout), Some(longest)) = (self.timeout, self.max_timeout)
            && longest < timeout
        {
            return Err("`max_timeout` is shorter than `timeout`".into());
        }
        for (tool, labels) in &self.tools {
            labels
                .check()
                .map_err(|problem| format!("`{tool}`: {problem}"))?;
        }
        Ok(())
    }

    fn header_names(&self) -> impl Iterator<Item = &String> {
        self.headers.keys().chain(self.header_env.keys())
    }

    /// Whether the table itself gives the `Authorization` header, so that no login does.
    pub(crate) fn has_authorization(&self) -> bool {
        self.bearer_env.is_some()
            || self
                .header_names()
                .any(|name| name.eq_ignore_ascii_case("authorization"))
    }

    fn check_http(&self) -> Result<(), String> {
        let has_oauth = self.oauth != McpOAuth::default();
        if self.url.is_none() && (has_oauth || self.header_names().next().is_some()) {
            return Err("`headers`, `header_env` and `oauth` are for a `url`".into());
        }
        if has_oauth && self.has_authorization() {
            return Err(
                "`oauth` gives the Authorization header, so take out `bearer_env` or that header"
                    .into(),
            );
        }
        for name in self.header_names() {
            if http::HeaderName::try_from(name).is_err() || is_reserved_header(name) {
                return Err(format!("{name:?} is not a header that a table can set"));
            }
        }
        if self
            .headers
            .keys()
            .any(|name| name.eq_ignore_ascii_case("authorization"))
        {
            return Err("the store keeps a policy's text, so give Authorization in `header_env` or `bearer_env`".into());
        }
        Ok(self.oauth.check()?)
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
