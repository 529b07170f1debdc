//! Browser sessions. A cookie holds a random id and never the token, since every port of a host is sent its cookies.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, header};
use parking_lot::Mutex;
use toolgate::record::Digest;

use super::text;

const SESSION: Duration = Duration::from_secs(12 * 3600);
const INVITATION: Duration = Duration::from_secs(3600);
/// A token's oldest session ends when it would have more.
const MAX_PER_TOKEN: usize = 32;

pub(in crate::serve) struct Sessions {
    /// It names the port, so that two servers on one machine do not sign each other out.
    cookie: String,
    open: Passes,
    invitations: Passes,
}

/// By the digest of a random id: the token that it stands for, and until when.
#[derive(Default)]
struct Passes(Mutex<HashMap<Digest, (Digest, Instant)>>);

impl Passes {
    fn issue(&self, token: Digest, term: Duration) -> Result<String, getrandom::Error> {
        let mut random = [0; 32];
        getrandom::fill(&mut random)?;
        let (id, now, mut passes) = (hex::encode(random), Instant::now(), self.0.lock());
        let mut ends: Vec<_> = passes.values().filter(|(of, _)| *of == token).map(|(_, end)| *end).collect();
        ends.sort_unstable();
        let dropped = ends.iter().rev().nth(MAX_PER_TOKEN - 1);
        passes.retain(|_, (of, end)| *end > now && (*of != token || dropped.is_none_or(|dropped| *end > *dropped)));
        passes.insert(Digest::of(id.as_bytes()), (token, now + term));
        Ok(id)
    }

    fn find(&self, id: &str, remove: bool) -> Option<Digest> {
        let (key, mut passes) = (Digest::of(id.as_bytes()), self.0.lock());
        let (token, end) = if remove { passes.remove(&key)? } else { *passes.get(&key)? };
        (end > Instant::now()).then_some(token)
    }
}

impl Sessions {
    pub(super) fn new(port: u16) -> Self {
        Self { cookie: format!("toolgate_{port}"), open: Passes::default(), invitations: Passes::default() }
    }

    /// A code for a sign-in link. It works once, so the browser's history keeps nothing of use.
    pub(in crate::serve) fn invite(&self, token: Digest) -> Result<String, getrandom::Error> {
        self.invitations.issue(token, INVITATION)
    }

    pub(in crate::serve) fn redeem(&self, code: &str) -> Option<Digest> {
        self.invitations.find(code.trim(), true)
    }

    /// Starts a session, and returns the value of its `Set-Cookie` header.
    pub(in crate::serve) fn begin(&self, token: Digest, headers: &HeaderMap) -> Result<String, getrandom::Error> {
        let is_https = text(headers, "origin").is_some_and(|origin| origin.starts_with("https://"))
            || text(headers, "x-forwarded-proto") == Some("https");
        let id = self.open.issue(token, SESSION)?;
        Ok(self.set_cookie(&id, SESSION) + if is_https { "; Secure" } else { "" })
    }

    /// Ends a request's session, and returns the `Set-Cookie` value that clears it.
    pub(in crate::serve) fn end(&self, headers: &HeaderMap) -> String {
        self.id(headers).map(|id| self.open.find(id, true));
        self.set_cookie("", Duration::ZERO)
    }

    pub(super) fn end_all(&self, token: Digest) {
        self.open.0.lock().retain(|_, (of, _)| *of != token);
    }

    pub(super) fn find(&self, headers: &HeaderMap) -> Option<Digest> {
        self.open.find(self.id(headers)?, false)
    }

    fn id<'a>(&self, headers: &'a HeaderMap) -> Option<&'a str> {
        // Another program's cookie on this host need not be ASCII.
        let lines = headers.get_all(header::COOKIE).into_iter().filter_map(|line| str::from_utf8(line.as_bytes()).ok());
        lines
            .flat_map(|line| line.split(';'))
            .find_map(|pair| pair.trim().strip_prefix(&self.cookie)?.strip_prefix('='))
    }

    /// `Lax` lets a link from a chat message open a run. No GET changes anything.
    fn set_cookie(&self, id: &str, term: Duration) -> String {
        format!("{}={id}; Path=/; Max-Age={}; HttpOnly; SameSite=Lax", self.cookie, term.as_secs())
    }
}
