//! Browser sessions. A cookie holds a random id and never the token, since every port of a host is sent its cookies.

use std::time::Duration;

use axum::http::HeaderMap;
use parking_lot::Mutex;
use toolgate::Store;
use toolgate::journal::{Bearer, SignIn, StoreError};
use toolgate::record::{Digest, Timestamp};

use super::{cookies, text};
use crate::serve::problem::Problem;

const SESSION_TTL: Duration = Duration::from_secs(12 * 3600);
const LINK_TTL: Duration = Duration::from_secs(3600);
const COOKIE_PREFIX: &str = "toolgate_";
/// How many of a request's cookies are looked up.
const MAX_COOKIES: usize = 8;

pub(in crate::serve) struct Sessions {
    store: Store,
    /// It names the port, so that servers of two stores on one machine do not sign each other out.
    cookie: String,
    /// The link that a first start prints.
    link: Mutex<Option<Link>>,
}

struct Link {
    code: Digest,
    token: Digest,
    expires_at: Timestamp,
}

impl Sessions {
    pub(super) fn new(store: Store, port: u16) -> Self {
        Self {
            store,
            cookie: format!("{COOKIE_PREFIX}{port}"),
            link: Mutex::default(),
        }
    }

    /// A code for a sign-in link. It works once, so the browser's history keeps nothing of use.
    pub(in crate::serve) fn invite(&self, token: Digest) -> Result<String, getrandom::Error> {
        let code = cookies::random_id()?;
        *self.link.lock() = Some(Link {
            code: Digest::of(code.as_bytes()),
            token,
            expires_at: self.store.now().plus(LINK_TTL),
        });
        Ok(code)
    }

    pub(in crate::serve) fn redeem(&self, code: &str) -> Option<Digest> {
        let code = Digest::of(code.trim().as_bytes());
        let link = self.link.lock().take_if(|link| link.code == code)?;
        (link.expires_at > self.store.now()).then_some(link.token)
    }

    /// Starts a session, and returns the value of its `Set-Cookie` header.
    pub(in crate::serve) async fn begin(
        &self,
        bearer: Bearer,
        is_https: bool,
    ) -> Result<String, Problem> {
        let secret = self.store.sign_in(bearer, SESSION_TTL).await?;
        Ok(cookies::set(&self.cookie, &secret, SESSION_TTL, is_https))
    }

    /// Ends a request's sessions, and returns the `Set-Cookie` value that clears this server's.
    pub(in crate::serve) async fn end(&self, headers: &HeaderMap) -> Result<String, StoreError> {
        for secret in self.secrets(headers) {
            self.store.sign_out(secret).await?;
        }
        Ok(cookies::set(&self.cookie, "", Duration::ZERO, false))
    }

    pub(super) async fn find(&self, headers: &HeaderMap) -> Result<Option<SignIn>, StoreError> {
        for secret in self.secrets(headers) {
            if let Some(sign_in) = self.store.signed_in(secret).await? {
                return Ok(Some(sign_in));
            }
        }
        Ok(None)
    }

    /// This server's own cookie comes first. The others count too, since the servers behind one address may listen
    /// on different ports.
    fn secrets<'a>(&self, headers: &'a HeaderMap) -> Vec<&'a str> {
        let mut ours: Vec<_> = cookies::all(headers)
            .filter(|(name, _)| name.starts_with(COOKIE_PREFIX))
            .collect();
        ours.sort_by_key(|(name, _)| *name != self.cookie);
        let secrets = ours.into_iter().map(|(_, secret)| secret);
        secrets.take(MAX_COOKIES).collect()
    }
}

/// Whether the browser reached a proxy in front by HTTPS.
pub(in crate::serve) fn is_https(headers: &HeaderMap) -> bool {
    text(headers, "origin").is_some_and(|origin| origin.starts_with("https://"))
        || text(headers, "x-forwarded-proto") == Some("https")
}

#[cfg(test)]
mod tests {
    use toolgate::testing::ManualClock;

    use super::*;

    #[test]
    fn a_link_works_once_and_within_the_hour() {
        let clock = ManualClock::new();
        let sessions = Sessions::new(Store::memory().unwrap().with_clock(clock.clone()), 80);
        let token = Digest::of(b"token");
        let code = sessions.invite(token).unwrap();
        assert_eq!(sessions.redeem("a guess"), None);
        assert_eq!(sessions.redeem(&code), Some(token));
        assert_eq!(sessions.redeem(&code), None);

        let code = sessions.invite(token).unwrap();
        clock.advance(LINK_TTL);
        assert_eq!(sessions.redeem(&code), None);
    }
}
