//! The labels that a policy file gives to the tools of MCP servers.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::Spanned;

use super::error::{PolicyError, Source};
use crate::record::Trust;
use crate::tool::{ToolSpec, check_label, check_name};

/// The side effect of a tool that nobody has labelled. Its calls are deferred unless a rule denies them.
pub const UNLABELLED: &str = "unlabelled";

/// What the operator declares of one tool. The fields are those of a [`ToolSpec`].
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
    /// Its output is for the run's actor alone.
    #[serde(default)]
    pub private: bool,
    /// Its output is private, and also for those that it names at these JSON paths. `group:NAME` is a group of the policy.
    #[serde(default)]
    pub readers: Vec<String>,
    /// The destinations that get to read the call. One that is a mail address or a URL does so unmarked.
    #[serde(default)]
    pub recipients: Vec<String>,
    /// Anyone may read the call.
    #[serde(default)]
    pub publishes: bool,
    /// What it sends stays inside, so private data may go there.
    #[serde(default)]
    pub internal: bool,
    /// Fields such as `api_key` stay in its output, for the model and the journal.
    #[serde(default)]
    pub reveals_credentials: bool,
    /// For each kind of thing that it makes, the JSON path of the ids in its output.
    #[serde(default)]
    pub creates: BTreeMap<String, String>,
    /// The same for the things that it looks up.
    #[serde(default)]
    pub finds: BTreeMap<String, String>,
    /// The kind of thing that a destination takes, by the parameter's name. One that the run made is vouched there.
    #[serde(default)]
    pub kinds: BTreeMap<String, String>,
    /// The destinations where a thing that the run found is vouched too. It is not for a tool that destroys.
    #[serde(default)]
    pub found: Vec<String>,
    /// For a `[tools.NAME]` table, which has no schema: the only arguments that it takes beside its destinations.
    pub arguments: Option<Vec<String>>,
    /// The name that models and rules know it by, in place of its own.
    pub name: Option<String>,
}

impl McpLabels {
    /// The labels of a tool that nobody has labelled.
    pub fn unlabelled() -> Self {
        Self {
            side_effects: vec![UNLABELLED.into()],
            ..Self::default()
        }
    }

    /// Gives a tool these labels in place of its own. Its name stays.
    pub fn apply_to(self, spec: &mut ToolSpec) {
        // No field is left out with `..`, so that a new label cannot be lost here.
        let Self {
            side_effects,
            destinations,
            trusted_output,
            idempotent,
            private,
            readers,
            recipients,
            publishes,
            internal,
            reveals_credentials,
            creates,
            finds,
            kinds,
            found,
            arguments: _,
            name: _,
        } = self;
        spec.side_effects = side_effects;
        spec.destinations = destinations;
        spec.trusted_output = trusted_output;
        spec.idempotent = idempotent;
        spec.private = private;
        spec.readers = readers;
        spec.recipients = recipients;
        spec.publishes = publishes;
        spec.internal = internal;
        spec.reveals_credentials = reveals_credentials;
        spec.creates = creates;
        spec.finds = finds;
        spec.kinds = kinds;
        spec.found = found;
    }

    /// Checks the spelling of its side effects and its name.
    pub fn check(&self) -> Result<(), &'static str> {
        for label in &self.side_effects {
            check_label(label)?;
        }
        self.name.as_deref().map_or(Ok(()), check_name)
    }
}

/// What the engine reads of an `[mcp.NAME]` table. The other keys say how to reach the server.
#[derive(Deserialize)]
pub(super) struct WrittenServer {
    #[serde(default)]
    tools: BTreeMap<String, McpLabels>,
}

/// The labels of some servers' tools, by the server's name and the tool's own.
#[derive(Debug, Default)]
pub struct McpServers(pub BTreeMap<String, BTreeMap<String, McpLabels>>);

impl McpServers {
    pub(super) fn read(
        source: &Source,
        written: BTreeMap<Spanned<String>, WrittenServer>,
    ) -> Result<Self, PolicyError> {
        for (server, table) in &written {
            for (tool, labels) in &table.tools {
                let mut spec = ToolSpec::new(tool, "", serde_json::Value::Null, &[]);
                labels.clone().apply_to(&mut spec);
                let checked = match labels.arguments {
                    Some(_) => Err("its server says what it takes; remove `arguments`".to_owned()),
                    None => spec.check_marks(),
                };
                checked.map_err(|problem| {
                    source.error(
                        server.span().start,
                        format_args!("MCP server `{server}`: tool `{tool}`: {problem}"),
                    )
                })?;
            }
        }
        let servers = Self(
            written
                .iter()
                .map(|(name, table)| (name.get_ref().clone(), table.tools.clone()))
                .collect(),
        );
        let Some((server, tool)) = servers.clash() else {
            return Ok(servers);
        };
        let at = written
            .keys()
            .find(|name| name.get_ref() == server)
            .map_or(0, |name| name.span().start);
        Err(source.error(
            at,
            format_args!(
                "MCP server `{server}`: two tools would be named `{tool}`; give one another `name`"
            ),
        ))
    }

    fn labelled(&self) -> impl Iterator<Item = (&str, &str, &McpLabels)> {
        self.0.iter().flat_map(|(server, tools)| {
            tools
                .iter()
                .map(move |(tool, labels)| (server.as_str(), tool.as_str(), labels))
        })
    }

    /// The name of each labelled tool, by its server and its own name.
    ///
    /// These follow from the file alone, so nothing that a server lists can move a rule from one tool to another.
    pub fn names(&self) -> BTreeMap<(&str, &str), String> {
        let wanted = |tool: &str, labels: &McpLabels| {
            labels.name.clone().unwrap_or_else(|| legal_name(tool))
        };
        let mut wishes = BTreeMap::<String, usize>::new();
        for (_, tool, labels) in self.labelled() {
            *wishes.entry(wanted(tool, labels)).or_default() += 1;
        }
        let named = self
            .labelled()
            .map(|(server, tool, labels)| match wanted(tool, labels) {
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
        self.names()
            .into_iter()
            .find(|(_, name)| !taken.insert(name.clone()))
            .map(|((server, _), name)| (server, name))
    }

    pub(super) fn side_effects(&self) -> impl Iterator<Item = &str> {
        self.labelled()
            .flat_map(|(.., labels)| &labels.side_effects)
            .map(String::as_str)
            .chain([UNLABELLED])
    }
}

/// The nearest name that every provider takes.
pub fn legal_name(name: &str) -> String {
    let lead = if name.starts_with(|c: char| c.is_ascii_alphabetic()) {
        ""
    } else {
        "tool_"
    };
    let rest = name.chars().map(|c| {
        if c.is_ascii_alphanumeric() || c == '-' {
            c
        } else {
            '_'
        }
    });
    lead.chars().chain(rest).take(64).collect()
}
