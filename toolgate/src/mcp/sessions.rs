//! Which session a client's calls belong to, and what a person can do about one.

use super::{McpError, SessionSummary};
use crate::Guard;
use crate::guard::served::Expiry;
use crate::record::RunId;

/// The key of the default session, and how the keys of the others that toolgate names start.
const DEFAULT: &str = "mcp";

/// The key of the session that the servers and proxies of one store share when they act for this actor.
pub fn default_session(actor: Option<&str>) -> String {
    key_of(None, actor)
}

/// The key of the session of a client that has this token over HTTP, or none.
pub(super) fn key_of(token: Option<&str>, actor: Option<&str>) -> String {
    let escaped = |name: &str| {
        name.replace('%', "%25")
            .replace('#', "%23")
            .replace(':', "%3A")
    };
    match (token.map(escaped), actor.map(escaped)) {
        (None, None) => DEFAULT.to_owned(),
        (None, Some(actor)) => format!("{DEFAULT}:{actor}"),
        (Some(token), None) => format!("{DEFAULT}:token:{token}"),
        (Some(token), Some(actor)) => format!("{DEFAULT}:token:{token}:{actor}"),
    }
}

/// A session that someone named lasts as a guard's does. One that toolgate named has no owner to end it.
pub(super) fn expiry_of(key: &str) -> Expiry {
    match key.strip_prefix(DEFAULT) {
        Some(rest) if rest.is_empty() || rest.starts_with(':') => Expiry::WhenIdle,
        _ => Expiry::Never,
    }
}

/// The sessions that the next calls of MCP clients would join, oldest first.
///
/// # Errors
///
/// The store cannot be read, or a session does not verify.
pub async fn sessions(guard: &impl AsRef<Guard>) -> Result<Vec<SessionSummary>, McpError> {
    Ok(guard.as_ref().served_sessions(expiry_of).await?)
}

/// Ends a session, so that the next call under its key has no taint and no totals. Returns the run that ended.
///
/// It counts at once, in servers that are running too. The session's approvals are withdrawn. An unknown outcome stays
/// in the inbox, and still blocks the same call.
///
/// # Errors
///
/// No session has the key, one of its effects is running, or the store fails.
pub async fn reset_session(
    guard: &impl AsRef<Guard>,
    tenant: Option<&str>,
    key: &str,
) -> Result<RunId, McpError> {
    Ok(guard
        .as_ref()
        .reset_served_session(tenant.map(Into::into), key)
        .await?)
}

/// Puts into the inbox each effect that a server or a proxy was running when it died.
///
/// [`Guard::pending`] and `toolgate serve` do this too. It needs no policy, so any guard of the store will do.
///
/// # Errors
///
/// The store cannot be read. A session that cannot be taken is logged and passed over.
pub async fn find_lost_calls(guard: &impl AsRef<Guard>) -> Result<(), McpError> {
    Ok(guard.as_ref().find_orphans().await?)
}
