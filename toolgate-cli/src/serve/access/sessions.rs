//! Browser sessions. A cookie holds a random id and never the token, since every port of a host is sent its cookies.

use std::time::Duration;

use axum::http::{HeaderMap, header};
use parking_lot::Mutex;
use toolgate::Store;
use toolgate::record::{Digest, Timestamp};

use super::text;

const SESSION_TTL: Duration = Duration::from_secs(12 * 3600);
const LINK_TTL: Duration = Duration::from_secs(3600);
/// A token's oldest session ends when it would have more.
const MAX_PER_TOKEN: usize = 32;

pub(in crate::serve) struct Sessions {
    /// Only for its clock.
    store: Store,
    /// It names the port, so that two servers on one machine do not sign each other out.
    cookie: String,
    open: ExpiringIds,
    links: ExpiringIds,
}

/// Random ids that each stand for a token for a while. Only their digests are kept.
#[derive(Default)]
struct ExpiringIds(Mutex<Vec<Issued>>);

struct Issued {
    id: Digest,
    token: Digest,
    expires_at: Timestamp,
}

impl ExpiringIds {
    fn issue(
        &self,
        token: Digest,
        ttl: Duration,
        now: Timestamp,
    ) -> Result<String, getrandom::Error> {
        let mut random = [0; 32];
        getrandom::fill(&mut random)?;
        let id = hex::encode(random);

        // The list is in the order of issue, so a token's first entry is its oldest.
        let mut all = self.0.lock();
        all.retain(|issued| issued.expires_at > now);
        let held = all.iter().filter(|issued| issued.token == token).count();
        if held >= MAX_PER_TOKEN
            && let Some(oldest) = all.iter().position(|issued| issued.token == token)
        {
            all.remove(oldest);
        }
        all.push(Issued {
            id: Digest::of(id.as_bytes()),
            token,
            expires_at: now.plus(ttl),
        });
        Ok(id)
    }

    fn find(&self, id: &str, now: Timestamp) -> Option<Digest> {
        let id = Digest::of(id.as_bytes());
        let all = self.0.lock();
        let issued = all.iter().find(|issued| issued.id == id)?;
        (issued.expires_at > now).then_some(issued.token)
    }

    /// Finds an id and removes it in one step, so that two requests cannot both use it.
    fn take(&self, id: &str, now: Timestamp) -> Option<Digest> {
        let id = Digest::of(id.as_bytes());
        let mut all = self.0.lock();
        let position = all.iter().position(|issued| issued.id == id)?;
        let issued = all.remove(position);
        (issued.expires_at > now).then_some(issued.token)
    }

    fn remove_all(&self, token: Digest) {
        self.0.lock().retain(|issued| issued.token != token);
    }
}

impl Sessions {
    pub(super) fn new(store: Store, port: u16) -> Self {
        Self {
            store,
            cookie: format!("toolgate_{port}"),
            open: ExpiringIds::default(),
            links: ExpiringIds::default(),
        }
    }

    /// A code for a sign-in link. It works once, so the browser's history keeps nothing of use.
    pub(in crate::serve) fn invite(&self, token: Digest) -> Result<String, getrandom::Error> {
        self.links.issue(token, LINK_TTL, self.store.now())
    }

    pub(in crate::serve) fn redeem(&self, code: &str) -> Option<Digest> {
        self.links.take(code.trim(), self.store.now())
    }

    /// Starts a session, and returns the value of its `Set-Cookie` header.
    pub(in crate::serve) fn begin(
        &self,
        token: Digest,
        headers: &HeaderMap,
    ) -> Result<String, getrandom::Error> {
        let is_https = text(headers, "origin").is_some_and(|origin| origin.starts_with("https://"))
            || text(headers, "x-forwarded-proto") == Some("https");
        let id = self.open.issue(token, SESSION_TTL, self.store.now())?;
        Ok(self.set_cookie(&id, SESSION_TTL) + if is_https { "; Secure" } else { "" })
    }

    /// Ends a request's session, and returns the `Set-Cookie` value that clears it.
    pub(in crate::serve) fn end(&self, headers: &HeaderMap) -> String {
        if let Some(id) = self.id(headers) {
            self.open.take(id, self.store.now());
        }
        self.set_cookie("", Duration::ZERO)
    }

    pub(super) fn end_all(&self, token: Digest) {
        self.open.remove_all(token);
    }

    pub(super) fn find(&self, headers: &HeaderMap) -> Option<Digest> {
        self.open.find(self.id(headers)?, self.store.now())
    }

    fn id<'a>(&self, headers: &'a HeaderMap) -> Option<&'a str> {
        // Another program's cookie on this host need not be ASCII.
        let lines = headers
            .get_all(header::COOKIE)
            .into_iter()
            .filter_map(|line| str::from_utf8(line.as_bytes()).ok());
        lines
            .flat_map(|line| line.split(';'))
            .find_map(|pair| pair.trim().strip_prefix(&self.cookie)?.strip_prefix('='))
    }

    /// `Lax` lets a link from a chat message open a run. No GET changes anything.
    fn set_cookie(&self, id: &str, ttl: Duration) -> String {
        format!(
            "{}={id}; Path=/; Max-Age={}; HttpOnly; SameSite=Lax",
            self.cookie,
            ttl.as_secs()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_works_until_it_expires_or_is_taken() {
        let ids = ExpiringIds::default();
        let token = Digest::of(b"token");
        let start = Timestamp::default();
        let id = ids.issue(token, LINK_TTL, start).unwrap();
        assert_eq!(ids.find(&id, start.plus(LINK_TTL)), None);
        assert_eq!(ids.take(&id, start), Some(token));
        assert_eq!(ids.find(&id, start), None);
    }

    #[test]
    fn past_the_limit_only_that_tokens_oldest_id_ends_even_if_the_clock_stands_still() {
        let ids = ExpiringIds::default();
        let now = Timestamp::default();
        let other = ids.issue(Digest::of(b"other"), SESSION_TTL, now).unwrap();
        let mut own = Vec::new();
        for _ in 0..=MAX_PER_TOKEN {
            own.push(ids.issue(Digest::of(b"token"), SESSION_TTL, now).unwrap());
        }
        assert_eq!(ids.find(&own[0], now), None);
        assert!(
            own[1..]
                .iter()
                .chain([&other])
                .all(|id| ids.find(id, now).is_some())
        );
    }
}
