//! The record of one HTTP exchange.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{CallId, Digest, Json};

/// One HTTP request and what came of it, with credentials removed. Each redirect hop has its own.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Intercept {
    /// The agent at work.
    pub agent: Arc<str>,
    /// The tool's name, `model` for a model request, or the name given to a client outside any tool.
    pub action_name: Arc<str>,
    /// The call that made the request.
    pub call: Option<CallId>,
    /// The method.
    pub method: String,
    /// The URL.
    pub url: String,
    /// The status, if an answer came.
    pub status: Option<u16>,
    /// The request's body. For a model, only the items that are new since its last request.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<Body>,
    /// The response's body, after decompression.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub response: Option<Body>,
    /// How the exchange ended.
    pub ending: Ending,
    /// How long it took, in microseconds.
    pub duration_us: u64,
}

/// How an exchange ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    /// The whole response was read.
    Complete,
    /// The response was a redirect. The next hop has its own record.
    Redirected,
    /// The caller stopped before the response's end.
    Unread,
    /// The request never left, for this reason.
    Blocked(String),
    /// It failed on the way, for this reason.
    Failed(String),
}

/// A recorded body.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Body {
    /// Its size in bytes.
    pub size: u64,
    /// The digest of its bytes after redaction. A body that cannot be redacted and may hold a secret has none.
    pub digest: Option<Digest>,
    /// The body itself, unless it was too large to keep or has no digest.
    pub content: Option<Content>,
}

/// The bytes of a body, in the most readable form that holds them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    /// JSON.
    Json(Json),
    /// Other UTF-8.
    Text(String),
    /// Anything else.
    Base64(String),
}

impl Intercept {
    /// A request that belongs to no call, with no status and no body.
    pub fn new(
        agent: Arc<str>,
        action_name: Arc<str>,
        method: String,
        url: String,
        ending: Ending,
    ) -> Self {
        Self {
            agent,
            action_name,
            call: None,
            method,
            url,
            status: None,
            request: None,
            response: None,
            ending,
            duration_us: 0,
        }
    }
}

impl Body {
    /// A body from its parts.
    pub fn new(size: u64, digest: Option<Digest>, content: Option<Content>) -> Self {
        Self {
            size,
            digest,
            content,
        }
    }
}
