//! Reads and sets cookies.

use std::time::Duration;

use axum::http::{HeaderMap, header};

/// The name and value of each cookie that a request has.
pub(super) fn all(headers: &HeaderMap) -> impl Iterator<Item = (&str, &str)> {
    // Another program's cookie on this host need not be ASCII.
    let lines = headers.get_all(header::COOKIE).into_iter();
    let lines = lines.filter_map(|line| str::from_utf8(line.as_bytes()).ok());
    let pairs = lines.flat_map(|line| line.split(';'));
    pairs.filter_map(|pair| pair.trim().split_once('='))
}

/// A `Set-Cookie` value. `Lax` lets a link from a chat message, or an identity provider, lead to a page.
pub(super) fn set(name: &str, value: &str, ttl: Duration, is_https: bool) -> String {
    let secure = if is_https { "; Secure" } else { "" };
    let seconds = ttl.as_secs();
    format!("{name}={value}; Path=/; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}")
}

/// 256 random bits, in hex.
pub(super) fn random_id() -> Result<String, getrandom::Error> {
    let mut random = [0; 32];
    getrandom::fill(&mut random)?;
    Ok(hex::encode(random))
}
