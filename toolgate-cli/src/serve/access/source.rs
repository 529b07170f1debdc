//! Guards against DNS rebinding and requests forged by other sites.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};

use super::text;
use crate::serve::problem::Problem;

/// Reads the value of `--allow-host`.
pub(in crate::serve) fn host_name(text: &str) -> Result<String, &'static str> {
    let authority: Authority = text.trim().parse().map_err(|_| "give only the name, such as toolgate.example.com")?;
    Ok(authority.host().to_owned())
}

/// Rebinding needs a name that its owner can point here, so only names that the operator gave are answered.
pub(super) fn check_host(headers: &HeaderMap, allowed: &[String]) -> Result<(), Problem> {
    let authority = text(headers, "host").and_then(|host| host.parse::<Authority>().ok());
    let host = authority.as_ref().map_or("", Authority::host);
    let is_address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    if is_address || allowed.iter().map(String::as_str).chain(["localhost"]).any(|name| name.eq_ignore_ascii_case(host))
    {
        return Ok(());
    }
    let detail = format!("this server does not answer to the name {host:?}; if it is yours, give it to --allow-host");
    Err(Problem::new(StatusCode::FORBIDDEN, detail))
}

/// Whether a browser says that a page of this server made the request. Other programs say nothing.
pub(super) fn is_own_page(headers: &HeaderMap) -> Option<bool> {
    // Browsers send the first only over HTTPS and to loopback, and the second with every POST.
    text(headers, "sec-fetch-site").map(|site| site == "same-origin").or_else(|| {
        let origin = text(headers, "origin")?.split_once("://").map(|(_, host)| host);
        Some(origin.zip(text(headers, "host")).is_some_and(|(origin, host)| origin.eq_ignore_ascii_case(host)))
    })
}

pub(super) fn forged() -> Problem {
    Problem::new(StatusCode::FORBIDDEN, "a browser may change things only from this server's own pages")
}
