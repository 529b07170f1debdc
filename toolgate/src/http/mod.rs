//! HTTP for tools and models. Each request is checked against the endpoint index before it leaves, and recorded.

mod address;
mod client;
mod config;
mod credential;
mod error;
mod exchange;
mod index;
mod limits;
mod network;
mod outcome;
mod path;
mod pools;
mod redact;
mod redirect;
mod request;
mod response;
mod tunnel;

pub use client::Http;
pub use config::{ClientConfig, TrustedHttp};
pub use error::{Blocked, HttpError};
pub use request::RequestBuilder;
pub use response::Response;

pub use ::http::{Method, StatusCode, header};
pub use url::Url;

pub use crate::record::{Admission, EndpointIndex};

pub(crate) use config::Client;
pub(crate) use exchange::{Scope, ScopeGuard};
pub(crate) use limits::CallLimits;
pub(crate) use network::{Canned, Network, NetworkOptions};
#[cfg(feature = "mcp")]
pub(crate) use outcome::is_refusal;
pub(crate) use redact::CredentialFields;
pub(crate) use tunnel::Tunnel;
