//! Where a credential may go: to one origin, and never over plain HTTP to another machine.

use ::http::header::{AUTHORIZATION, PROXY_AUTHORIZATION};
use reqwest::Request;
use url::{Origin, Url};

use super::Client;
use super::redact::{is_credential_name, is_named};
use crate::record::{Endpoint, Secrets};
use crate::tls;

/// The origin that a client's credential is for: that of its base URL, or else the only one that it declares.
pub(super) fn origin(
    base_url: Option<&Url>,
    endpoints: &[Endpoint],
) -> Result<Origin, &'static str> {
    let url = match (base_url, endpoints) {
        (Some(base_url), _) => base_url.clone(),
        (None, []) => {
            return Err(
                "its credential would go to any endpoint in the index; give it `endpoints` or a `base_url`",
            );
        }
        (None, [first, others @ ..]) => {
            let is_shared = |origin: &Url| {
                others
                    .iter()
                    .all(|other| other.origin().as_ref() == Some(origin))
            };
            first.origin().filter(is_shared).ok_or(
                "it declares more than one host, and its credential may go to only one; name that one as its \
                 `base_url`, and declare another client for another host that needs a credential",
            )?
        }
    };
    if is_in_the_clear(&url) {
        return Err(
            "its credential would go over plain HTTP to another machine; use https, or a tunnel on loopback",
        );
    }
    Ok(url.origin())
}

fn is_in_the_clear(url: &Url) -> bool {
    url.scheme() != "https" && !tls::is_loopback(url)
}

/// Whether this request has a credential, and would take it over plain HTTP to another machine.
pub(super) fn would_travel_in_the_clear(
    request: &Request,
    client: &Client,
    secrets: &Secrets,
) -> bool {
    if !is_in_the_clear(request.url()) {
        return false;
    }
    let is_credential =
        |name: &str| is_credential_name(name) || is_named(name, &client.secret_fields);
    let in_header = request.headers().iter().any(|(name, value)| {
        [AUTHORIZATION, PROXY_AUTHORIZATION].contains(name)
            || is_credential(name.as_str())
            || secrets.occurs_in(value.as_bytes())
    });
    let in_url = request
        .url()
        .query_pairs()
        .any(|(name, value)| is_credential(&name) && !value.is_empty())
        || secrets.occurs_in(request.url().as_str().as_bytes());
    let in_body = request
        .body()
        .and_then(reqwest::Body::as_bytes)
        .is_some_and(|body| secrets.occurs_in(body));
    in_header || in_url || in_body
}
