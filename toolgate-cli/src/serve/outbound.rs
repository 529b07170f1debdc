//! The server's own requests, to webhooks and to an identity provider, and the address that others know it by.

use std::time::Duration;

use anyhow::ensure;
use url::{Host, Url};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// From connecting to the answer's last byte.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_URL: usize = 2048;

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// Reads an address that requests may go to. The error does not quote it, since a webhook's URL may be its secret.
pub(super) fn destination(what: &str, text: &str) -> anyhow::Result<Url> {
    ensure!(
        text.len() <= MAX_URL,
        "{what} is longer than the limit of {MAX_URL} bytes"
    );
    let url = Url::parse(text.trim()).ok().filter(|url| {
        let is_private = url.scheme() == "https" || (url.scheme() == "http" && is_loopback(url));
        is_private && url.username().is_empty() && url.password().is_none()
    });
    url.ok_or_else(|| {
        anyhow::anyhow!(
            "{what} must be an https:// URL, or http:// on loopback, with no user or password"
        )
    })
}

/// Reads the value of `--public-url`.
pub(super) fn public_url(text: &str) -> Result<Url, &'static str> {
    let is_origin = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && url.as_str() == url.origin().ascii_serialization() + "/"
    };
    let url = Url::parse(text.trim()).ok().filter(is_origin);
    url.ok_or("give only the scheme, the host and any port, such as https://toolgate.example.com")
}

/// A client for this address, which follows no redirect. What is meant for this machine goes through no proxy.
pub(super) fn client(url: &Url) -> reqwest::Result<reqwest::Client> {
    #[allow(deprecated, reason = "it is the provider that the library compiles in")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut builder = reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(REQUEST_TIMEOUT)
        .user_agent(concat!("toolgate/", env!("CARGO_PKG_VERSION")));
    if is_loopback(url) {
        builder = builder.no_proxy();
    }
    builder.build()
}

/// An error and its causes on one line, without the URL.
pub(super) fn describe(error: reqwest::Error) -> String {
    format!("{:#}", anyhow::Error::from(error.without_url()))
}
