//! The messages of the protocol, kept as the JSON text that they came in.
//!
//! A relay must not read a message into values and write it out again: that sorts keys, rounds large numbers and drops
//! the fields that it does not know. So only the envelope is read, and what is inside it stays text.

mod headers;
mod lines;
mod message;

pub(super) use headers::{
    METHOD_HEADER, NAME_HEADER, SESSION_HEADER, VERSION_HEADER, header_text, name_of,
    parameter_headers,
};
pub(super) use lines::{Line, Lines, MAX_LINE, Unwritten, write_lines};
pub(super) use message::{
    Malformed, Message, Reply, answered_with, code, error, ids_in, notification, request, response,
};
pub(super) use toolgate_core::record::Object;

use crate::record::Json;

/// The versions that begin with `initialize`. The newest is last.
pub(super) const HANDSHAKE_VERSIONS: [&str; 4] = [
    "2024-11-05",
    "2025-03-26",
    "2025-06-18",
    LATEST_HANDSHAKE_VERSION,
];
pub(super) const LATEST_HANDSHAKE_VERSION: &str = "2025-11-25";
/// The version in which each request stands alone.
pub(super) const STATELESS_VERSION: &str = "2026-07-28";

/// The keys of `_meta` that the stateless version has in place of a handshake.
pub(super) mod meta {
    pub(crate) const VERSION: &str = "io.modelcontextprotocol/protocolVersion";
    pub(crate) const CAPABILITIES: &str = "io.modelcontextprotocol/clientCapabilities";
    pub(crate) const CLIENT: &str = "io.modelcontextprotocol/clientInfo";
    pub(crate) const LOG_LEVEL: &str = "io.modelcontextprotocol/logLevel";
    pub(crate) const SERVER: &str = "io.modelcontextprotocol/serverInfo";
    pub(crate) const SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";
}

pub(super) const PROGRESS_TOKEN: &str = "progressToken";
pub(super) const ELICIT: &str = "elicitation/create";

/// One of the lists that a server offers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum List {
    Tools,
    Resources,
    Prompts,
}

impl List {
    pub(super) const ALL: [Self; 3] = [Self::Tools, Self::Resources, Self::Prompts];

    /// Its key among a server's capabilities.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Tools => "tools",
            Self::Resources => "resources",
            Self::Prompts => "prompts",
        }
    }

    /// The notification that says that it has changed.
    pub(super) fn changed(self) -> String {
        format!("notifications/{}/list_changed", self.name())
    }

    /// The key under which `subscriptions/listen` asks for that notification.
    pub(super) fn filter(self) -> String {
        format!("{}ListChanged", self.name())
    }
}

pub(super) fn versions() -> Vec<&'static str> {
    HANDSHAKE_VERSIONS
        .into_iter()
        .chain([STATELESS_VERSION])
        .collect()
}

pub(super) fn implementation(name: &str) -> Json {
    Json::from(&serde_json::json!({"name": name, "version": env!("CARGO_PKG_VERSION")}))
}

/// The answer to a server's question that no person saw.
pub(super) fn dismissed() -> Json {
    Object::default().with("action", "cancel").into()
}
