//! Lists a server's tools, and drafts labels for a person to check.

use serde::Serialize;

use super::listing::Version;
use super::{ClientTraits, Link};
use crate::Guard;
use crate::gate::policy::McpServer;
use crate::mcp::McpError;

/// Words in a tool's name, and the side effect that they suggest.
const EFFECTS: &[(&[&str], &str)] = &[
    (
        &["delete", "remove", "drop", "purge", "clear"],
        "data_deletion",
    ),
    (
        &["file", "files", "directory", "folder"],
        "filesystem_modification",
    ),
    (
        &["send", "post", "publish", "reply", "email", "message"],
        "external_communication",
    ),
    (
        &["exec", "execute", "run", "shell", "eval"],
        "code_execution",
    ),
    (
        &["pay", "payment", "refund", "charge", "transfer"],
        "payment",
    ),
];
const OTHER_EFFECT: &str = "data_modification";
const DESTINATIONS: &[&str] = &[
    "path",
    "destination",
    "url",
    "to",
    "cc",
    "bcc",
    "recipient",
    "recipients",
    "channel",
    "address",
];

/// A tool as its server lists it, with a guess at its labels.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ScannedTool {
    /// Its name on the server.
    pub name: String,
    /// What the server says of it.
    pub description: String,
    /// Its side effects, guessed from its name. There are none if the server says that it only reads.
    pub side_effects: Vec<String>,
    /// The parameters whose names suggest that they say where its effect lands.
    pub destinations: Vec<String>,
    /// The operator has labelled it already.
    pub labelled: bool,
    /// Its definition differs from the pinned one, or the server has added it since its tools were pinned.
    pub changed: bool,
}

/// Lists the tools of a server, and pins those that are new. It calls none of them.
///
/// # Errors
///
/// The server's settings are not valid, it does not start or answer, or the store fails.
pub async fn scan(
    guard: &impl AsRef<Guard>,
    name: &str,
    server: McpServer,
) -> Result<Vec<ScannedTool>, McpError> {
    let link = Link::new(guard.as_ref(), name, server, Default::default())?;
    // Some servers have more tools for a client that can ask its user.
    let listed = link.meet(ClientTraits::any()).await;
    link.close().await;
    listed?;
    let listing = link.listing();
    let tools = listing.tools.iter().map(|listed| {
        let tool = &listed.current.tool;
        let reads = listed.current.claims_to_read();
        ScannedTool {
            name: tool.name.to_string(),
            description: tool.description.as_deref().unwrap_or_default().to_owned(),
            side_effects: if reads {
                Vec::new()
            } else {
                side_effects(&tool.name)
            },
            destinations: if reads {
                Vec::new()
            } else {
                destinations(&listed.current)
            },
            labelled: link.table.tools.contains_key(&*tool.name),
            changed: !listed.is_as_pinned(),
        }
    });
    Ok(tools.collect())
}

fn side_effects(name: &str) -> Vec<String> {
    let name = name.to_lowercase();
    let says = |words: &[&str]| {
        name.split(|c: char| !c.is_alphanumeric())
            .any(|word| words.contains(&word))
    };
    let effects: Vec<_> = EFFECTS
        .iter()
        .filter(|(words, _)| says(words))
        .map(|(_, label)| (*label).into())
        .collect();
    if effects.is_empty() {
        vec![OTHER_EFFECT.into()]
    } else {
        effects
    }
}

fn destinations(version: &Version) -> Vec<String> {
    let parameters = &version.json["inputSchema"]["properties"];
    DESTINATIONS
        .iter()
        .filter(|name| parameters.get(name).is_some())
        .map(|name| (*name).into())
        .collect()
}
