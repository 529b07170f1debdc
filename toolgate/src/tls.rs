//! What every outgoing connection starts from: TLS settings, client defaults, and a plain client for hosted services.

use std::sync::{Arc, LazyLock};

use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, RootCertStore};

use crate::ConfigError;

static SYSTEM_ROOTS: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
});

/// The system's roots and `extra_roots`.
pub(crate) fn roots(extra_roots: &[CertificateDer<'static>]) -> RootCertStore {
    let mut roots = SYSTEM_ROOTS.clone();
    roots.add_parsable_certificates(extra_roots.iter().cloned());
    roots
}

/// Trusts the system's roots and `extra_roots`. A program that installs its own rustls provider gets that one.
pub(crate) fn config(extra_roots: &[CertificateDer<'static>]) -> ClientConfig {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but is much quicker to build"
    )]
    let ring = || Arc::new(rustls::crypto::ring::default_provider());
    ClientConfig::builder_with_provider(
        rustls::crypto::CryptoProvider::get_default().map_or_else(ring, Arc::clone),
    )
    .with_safe_default_protocol_versions()
    .expect("a crypto provider supports the default protocol versions")
    .with_root_certificates(roots(extra_roots))
    .with_no_client_auth()
}

/// A client that follows no redirect and sends no `Referer`.
pub(crate) fn client(extra_roots: &[CertificateDer<'static>]) -> reqwest::ClientBuilder {
    let mut config = config(extra_roots);
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    reqwest::Client::builder()
        .tls_backend_preconfigured(config)
        .redirect(reqwest::redirect::Policy::none())
        .referer(false)
        .user_agent(concat!("toolgate/", env!("CARGO_PKG_VERSION")))
}

/// `path` at a hosted service, if its origin is HTTPS or plain HTTP on loopback, and has no user or query.
pub(crate) fn service_url(origin: &str, path: &str) -> Option<url::Url> {
    let url = url::Url::parse(&format!("{}/{path}", origin.trim().trim_end_matches('/'))).ok()?;
    let is_safe = url.scheme() == "https" || (url.scheme() == "http" && is_loopback(&url));
    let has_user = !url.username().is_empty() || url.password().is_some();
    (is_safe && !has_user && url.query().is_none() && url.fragment().is_none()).then_some(url)
}

/// A client for a hosted service. What is meant for this machine goes through no proxy.
pub(crate) fn service_client(url: &url::Url) -> Result<reqwest::Client, ConfigError> {
    let mut builder = client(&[]);
    if is_loopback(url) {
        builder = builder.no_proxy();
    }
    builder
        .build()
        .map_err(|error| ConfigError::new(describe(error)))
}

/// Whether a URL names this machine.
pub(crate) fn is_loopback(url: &url::Url) -> bool {
    match url.host() {
        Some(url::Host::Domain(name)) => name == "localhost",
        Some(url::Host::Ipv4(address)) => address.is_loopback(),
        Some(url::Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// An error and its causes on one line, since reqwest keeps what matters at the bottom.
pub(crate) fn describe(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| {
        error.source()
    });
    causes
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}

/// A service's whole reply, or `None` as soon as it is larger than `limit`.
pub(crate) async fn read_within(
    mut response: reqwest::Response,
    limit: usize,
) -> reqwest::Result<Option<Vec<u8>>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        if body.len() > limit {
            return Ok(None);
        }
    }
    Ok(Some(body))
}
