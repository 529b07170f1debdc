//! What a tool's own declaration takes away from the clients that it is handed.

use std::sync::Arc;

use ::http::Method;
use reqwest::Request;

use super::{Admission, Client, EndpointIndex};

/// Many servers take the value of one of these for the request's method.
const METHOD_OVERRIDES: [&str; 3] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
];

/// The limits of one call. They hold for each redirect too.
pub(crate) struct CallLimits {
    /// The tool declares no side effects.
    pub(crate) is_read: bool,
    /// The tool's own endpoints, if it lists any.
    pub(crate) endpoints: Option<Arc<EndpointIndex>>,
}

impl CallLimits {
    /// Why the request may not leave, and what would allow it. `entry` names the request in that message.
    pub(super) fn objection(
        &self,
        client: &Client,
        request: &Request,
        entry: impl Fn() -> String,
    ) -> Option<String> {
        if let Some(own) = &self.endpoints
            && !look_up(own, request.method().as_str(), request.url()).is_allowed()
        {
            return Some(format!(
                "The tool does not declare it. To allow it, add \"{}\" to the tool's `endpoints`.",
                entry()
            ));
        }
        if !self.is_read {
            return None;
        }
        let headers = request.headers();
        if let Some(name) = METHOD_OVERRIDES
            .iter()
            .find(|name| headers.contains_key(**name))
        {
            return Some(format!(
                "A tool with no side effects may not send the header `{name}`. Declare the tool's `side_effects`."
            ));
        }
        let is_safe = [Method::GET, Method::HEAD, Method::OPTIONS].contains(request.method());
        if is_safe || is_query(client, request) {
            return None;
        }
        Some(format!(
            "A tool with no side effects may send only GET, HEAD and OPTIONS. If this only reads, add \"{}\" to \
             `queries`, beside `endpoints`. If not, declare the tool's `side_effects`.",
            entry()
        ))
    }
}

/// Looks up a request, or a tunnel if the method is `CONNECT`.
pub(super) fn look_up<'a>(index: &'a EndpointIndex, method: &str, url: &url::Url) -> Admission<'a> {
    if method == Method::CONNECT {
        index.check_tunnel(url)
    } else {
        index.check(method, url)
    }
}

pub(super) fn is_query(client: &Client, request: &Request) -> bool {
    let method = request.method();
    match look_up(&client.queries, method.as_str(), request.url()) {
        // An entry that names no method must not let a read send DELETE.
        Admission::Allowed(entry) => {
            entry.method().is_some() || [Method::POST, Method::CONNECT].contains(method)
        }
        Admission::Revoked(_) | Admission::Unlisted => false,
    }
}
