//! A sign-in that is under way, as its cookie holds it.

use std::time::Duration;

use axum::http::HeaderMap;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use toolgate::record::Digest;

use crate::serve::access::cookies;

const TTL: Duration = Duration::from_secs(600);
/// A longer address would not fit the cookie.
const MAX_NEXT: usize = 2048;

/// The state, the nonce and the PKCE verifier all follow from one secret, and none tells anything of another.
pub(in crate::serve) struct Attempt {
    secret: String,
    /// The page to go to afterwards.
    pub(in crate::serve) next: String,
    is_https: bool,
}

impl Attempt {
    pub(super) fn new(next: &str, is_https: bool) -> Result<Self, getrandom::Error> {
        Ok(Self {
            secret: cookies::random_id()?,
            next: if next.len() <= MAX_NEXT { next } else { "/" }.to_owned(),
            is_https,
        })
    }

    /// The attempt with this state, if the request has its cookie. Another browser's state is of no use.
    pub(super) fn find(state: &str, headers: &HeaderMap, is_https: bool) -> Option<Self> {
        let wanted = cookie_name(state, is_https);
        let (_, value) = cookies::all(headers).find(|(name, _)| *name == wanted)?;
        let (secret, next) = value.split_once('.')?;
        let attempt = Self {
            secret: secret.to_owned(),
            next: String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(next).ok()?).ok()?,
            is_https,
        };
        (attempt.state() == state).then_some(attempt)
    }

    fn derive(&self, purpose: &str) -> String {
        Digest::of(format!("{purpose} {}", self.secret).as_bytes()).to_string()
    }

    pub(super) fn state(&self) -> String {
        self.derive("state")
    }

    pub(super) fn nonce(&self) -> String {
        self.derive("nonce")
    }

    pub(super) fn verifier(&self) -> String {
        self.derive("verifier")
    }

    pub(super) fn set_cookie(&self) -> String {
        let value = format!(
            "{}.{}",
            self.secret,
            BASE64_URL_SAFE_NO_PAD.encode(&self.next)
        );
        cookies::set(
            &cookie_name(&self.state(), self.is_https),
            &value,
            TTL,
            self.is_https,
        )
    }

    pub(in crate::serve) fn clear_cookie(&self) -> String {
        cookies::set(
            &cookie_name(&self.state(), self.is_https),
            "",
            Duration::ZERO,
            self.is_https,
        )
    }
}

/// Each attempt has a cookie of its own, so that two tabs can sign in at once. Over HTTPS, the prefix keeps a site on a
/// neighbouring name from planting one.
fn cookie_name(state: &str, is_https: bool) -> String {
    let prefix = if is_https { "__Host-" } else { "" };
    format!("{prefix}toolgate-oidc-{state:.12}")
}
