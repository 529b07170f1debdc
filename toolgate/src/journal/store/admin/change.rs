//! The entries of the log of administrative changes. Their JSON form is the stored format.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::journal::{HaltScope, PublicKey, Role};
use crate::record::{Digest, Endpoint, KnownBy, RunId, Timestamp};

/// Something that was changed outside any run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Change {
    /// The log began. What a store of format version 1 had follows this entry.
    LogBegan,
    /// A client declared an endpoint. If that was revoked, it stays so.
    EndpointDeclared(Endpoint),
    /// An endpoint was added, or made active again.
    EndpointAdded(Endpoint),
    /// An endpoint was revoked.
    EndpointRevoked(Endpoint),
    /// An endpoint was taken out of the index.
    EndpointRemoved(Endpoint),
    /// A token was made.
    TokenAdded {
        /// Whose it is.
        name: String,
        /// The tenant that it is confined to.
        tenant: Option<Arc<str>>,
        /// What it may do.
        role: Role,
        /// The groups of its holder.
        groups: Vec<String>,
        /// The digest of its secret.
        digest: Digest,
    },
    /// A token was revoked.
    TokenRevoked {
        /// The digest of its secret.
        digest: Digest,
        /// Whose it was.
        name: String,
    },
    /// The sign-in whose secret has this digest was ended.
    SignedOut(Digest),
    /// Every sign-in that a person had was ended.
    SignedOutEverywhere {
        /// Their name.
        name: String,
        /// The tenant that they are confined to.
        tenant: Option<Arc<str>>,
    },
    /// A worker offered a tool with another definition than the last.
    ToolRecorded {
        /// The tool's name.
        name: String,
        /// The digest of its definition.
        digest: Digest,
    },
    /// An MCP server listed a tool that is new, or not as it was last. A new one is pinned by this.
    ToolListed {
        /// The server's name.
        server: String,
        /// The tool's name on that server.
        tool: String,
        /// What the server said of it.
        definition: Value,
    },
    /// An MCP tool was pinned to this definition.
    ToolPinned {
        /// The server's name.
        server: String,
        /// The tool's name on that server.
        tool: String,
        /// The definition.
        definition: Value,
        /// Who accepted it, unless it is the first that was seen.
        accepted_by: Option<String>,
    },
    /// An edit to the policy was accepted.
    PolicyAccepted {
        /// The digest of its text.
        digest: Digest,
    },
    /// A policy file came into force with another text than it last had.
    PolicyInForce {
        /// The file's path.
        file: String,
        /// The digest of its text.
        digest: Digest,
    },
    /// A run was cancelled.
    RunCancelled(RunId),
    /// New effects were stopped.
    Halted(HaltScope),
    /// A halt was ended.
    HaltLifted(HaltScope),
    /// A key was retired. What it had signed was signed again, by the key of this entry.
    KeyRetired(PublicKey),
    /// Content was erased. It does not say whose.
    Erased {
        /// How many runs.
        runs: u64,
        /// The entries of this log whose authors went with it.
        authors: Vec<u64>,
    },
    /// The store was put back from a backup.
    Restored {
        /// The time, in milliseconds. High-water marks of earlier generations are void.
        generation: i64,
    },
}

/// Whose signature makes a change count.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Authority {
    /// It only narrows. Passing over it because its key is unknown here would fail open.
    Anyone,
    Trusted,
    /// It lets someone approve calls.
    Approver,
}

impl Change {
    pub(super) fn authority(&self) -> Authority {
        match self {
            Self::EndpointRevoked(_)
            | Self::TokenRevoked { .. }
            | Self::RunCancelled(_)
            | Self::Halted(_) => Authority::Anyone,
            Self::SignedOut(_) | Self::SignedOutEverywhere { .. } => Authority::Anyone,
            Self::TokenAdded { role, .. } if role.can_approve() => Authority::Approver,
            _ => Authority::Trusted,
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LogBegan => write!(f, "began the log"),
            Self::EndpointDeclared(endpoint) => write!(f, "declared the endpoint {endpoint}"),
            Self::EndpointAdded(endpoint) => write!(f, "added the endpoint {endpoint}"),
            Self::EndpointRevoked(endpoint) => write!(f, "revoked the endpoint {endpoint}"),
            Self::EndpointRemoved(endpoint) => write!(f, "removed the endpoint {endpoint}"),
            Self::TokenAdded {
                name,
                tenant,
                role,
                groups,
                ..
            } => {
                write!(f, "made a token for {name}, as {role}")?;
                if !groups.is_empty() {
                    write!(f, " in {}", groups.join(", "))?;
                }
                if let Some(tenant) = tenant {
                    write!(f, ", for the tenant {tenant}")?;
                }
                Ok(())
            }
            Self::TokenRevoked { name, .. } => write!(f, "revoked the token of {name}"),
            Self::SignedOut(_) => write!(f, "ended a sign-in"),
            Self::SignedOutEverywhere { name, .. } => write!(f, "ended every sign-in of {name}"),
            Self::ToolRecorded { name, digest } => {
                write!(f, "recorded the tool {name} as {digest:.12}")
            }
            Self::ToolListed { server, tool, .. } => {
                write!(f, "saw a definition of {tool} on {server}")
            }
            Self::ToolPinned { server, tool, .. } => write!(f, "pinned {tool} on {server}"),
            Self::PolicyAccepted { digest } => write!(f, "accepted the policy {digest:.12}"),
            Self::PolicyInForce { file, digest } => {
                write!(f, "put {file} into force as {digest:.12}")
            }
            Self::RunCancelled(run) => write!(f, "cancelled run {run}"),
            Self::Halted(scope) => write!(f, "halted {scope}"),
            Self::HaltLifted(scope) => write!(f, "lifted the halt on {scope}"),
            Self::KeyRetired(key) => write!(f, "retired the key {key}"),
            Self::Erased { runs, .. } => write!(f, "erased the content of runs: {runs}"),
            Self::Restored { .. } => write!(f, "restored the store"),
        }
    }
}

/// Who made a change.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Author {
    /// Their name.
    pub name: String,
    /// How that is known.
    pub known_by: KnownBy,
    /// Why, if they said.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl Default for Author {
    fn default() -> Self {
        Self {
            name: "the application".into(),
            known_by: KnownBy::Application,
            reason: None,
        }
    }
}

/// An entry of the log, as [`Store::changes`](crate::Store::changes) gives it.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct LoggedChange {
    /// Its position, from 0.
    pub seq: u64,
    /// When it was made.
    pub at: Timestamp,
    /// Who made it, unless that was erased.
    pub by: Option<Author>,
    /// What it is.
    pub change: Change,
    /// Why its signature is not believed, if it is not. It then counts only if it narrows.
    pub problem: Option<String>,
}
