//! Guards against DNS rebinding and requests forged by other sites.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};

use super::text;
use crate::serve::problem::Problem;

/// Reads the value of `--allow-host`.
pub(in crate::serve) fn host_name(text: &str) -> Result<String, &'static str> {
    let authority: Authority = text
        .trim()
        .parse()
        .map_err(|_| "give only the name, such as toolgate.example.com")?;
    Ok(authority.host().to_owned())
}

/// Rebinding needs a name that its owner can point here, so only names that the operator gave are answered.
pub(super) fn check_host(headers: &HeaderMap, allowed: &[String]) -> Result<(), Problem> {
    let authority = text(headers, "host").and_then(|host| host.parse::<Authority>().ok());
    let host = authority.as_ref().map_or("", Authority::host);
    let is_address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    let is_allowed = host.eq_ignore_ascii_case("localhost")
        || allowed.iter().any(|name| name.eq_ignore_ascii_case(host));
    if is_address || is_allowed {
        return Ok(());
    }
    let detail = format!(
        "this server does not answer to the name {host:?}; if it is yours, give it to --allow-host"
    );
    Err(Problem::new(StatusCode::FORBIDDEN, detail))
}

/// Whose page a browser says that a request came from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sender {
    OwnPage,
    OtherSite,
    /// Programs other than browsers say nothing.
    Unknown,
}

pub(super) fn sender(headers: &HeaderMap) -> Sender {
    // Browsers send the first only over HTTPS and to loopback, and the second with every POST.
    let is_own = if let Some(site) = text(headers, "sec-fetch-site") {
        site == "same-origin"
    } else if let Some(origin) = text(headers, "origin") {
        match (origin.split_once("://"), text(headers, "host")) {
            (Some((_, origin)), Some(host)) => origin.eq_ignore_ascii_case(host),
            _ => false,
        }
    } else {
        return Sender::Unknown;
    };
    if is_own {
        Sender::OwnPage
    } else {
        Sender::OtherSite
    }
}

pub(super) fn forged() -> Problem {
    Problem::new(
        StatusCode::FORBIDDEN,
        "a browser may change things only from this server's own pages",
    )
}
