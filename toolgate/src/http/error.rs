//! Why a request gave no response.

use std::fmt;

use ::http::StatusCode;

use crate::journal::StoreError;

/// A request failed. No error holds a credential.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum HttpError {
    /// The endpoint index refused it, or it was not safe to send, and it never left.
    #[error(transparent)]
    Blocked(#[from] Blocked),
    /// The index could not be read or the journal not written, so it never left.
    #[error("the request was not sent: {0}")]
    Store(#[from] StoreError),
    /// The client was used after its call had ended.
    #[error(
        "this HTTP client belongs to a call that has ended; finish requests before the tool returns"
    )]
    CallEnded,
    /// The request could not be built.
    #[error("bad request: {0}")]
    Invalid(String),
    /// The connection failed.
    #[error("the request to {url} failed: {cause}")]
    Connection {
        /// The URL.
        url: String,
        /// What went wrong.
        cause: String,
    },
    /// No whole answer came in time.
    #[error("the request to {url} timed out")]
    Timeout {
        /// The URL.
        url: String,
    },
    /// A redirect could not be followed safely.
    #[error("the redirect from {url} was not followed: {problem}")]
    Redirect {
        /// The URL that redirected.
        url: String,
        /// Why not.
        problem: &'static str,
    },
    /// The response is larger than the client's limit.
    #[error(
        "the response from {url} is larger than the limit of {limit} bytes; \
         a `#[trusted_http]` client can raise `max_response_bytes`"
    )]
    TooLarge {
        /// The URL.
        url: String,
        /// The limit.
        limit: u64,
    },
    /// The status is 4xx or 5xx.
    #[error("{url} answered {status}")]
    Status {
        /// The URL.
        url: String,
        /// The status.
        status: StatusCode,
    },
    /// The body is not what the caller asked for.
    #[error("the response from {url} does not decode: {cause}")]
    Decode {
        /// The URL.
        url: String,
        /// What is wrong with it.
        cause: String,
    },
}

impl HttpError {
    /// Whether the request was refused before it left.
    pub fn is_blocked(&self) -> bool {
        matches!(self, Self::Blocked(_))
    }

    /// Whether it timed out.
    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::Timeout { .. })
    }

    /// The status, if that is what is wrong.
    pub fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Status { status, .. } => Some(*status),
            _ => None,
        }
    }
}

/// A request that was refused before it left.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub struct Blocked {
    /// The URL, without its secrets.
    pub url: String,
    /// The organisation whose index was asked.
    pub org: String,
    /// Why, and how to allow it.
    pub detail: String,
    pub(super) by: BlockedBy,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum BlockedBy {
    Index,
    /// Something in the request itself, which no entry would allow.
    Request,
}

impl fmt::Display for Blocked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            url,
            org,
            detail,
            by,
        } = self;
        match by {
            BlockedBy::Index => write!(
                f,
                "BLOCKED: endpoint {url} not in trusted index for org {org}\n{detail}"
            ),
            BlockedBy::Request => write!(f, "BLOCKED: the request to {url} was not sent\n{detail}"),
        }
    }
}
