//! Who a request is from, and whether a browser was tricked into sending it.

mod login_throttle;
mod sessions;
mod source;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderMap, Method, StatusCode, header};
use parking_lot::RwLock;
use toolgate::Store;
use toolgate::journal::{Role, Token};
use toolgate::record::{Digest, Timestamp};

pub(super) use self::source::host_name;

use self::login_throttle::{LoginThrottle, MAX_FAILURES};
use self::sessions::Sessions;
use self::source::Sender;
use super::problem::Problem;

/// How long `/check` goes by an earlier look-up of a token. Every other route asks the store each time.
const TOKEN_CACHE_TTL: Duration = Duration::from_secs(1);

/// The token that a request came with.
pub(super) type Visitor = axum::Extension<Arc<Token>>;

pub(super) struct Access {
    store: Store,
    hosts: Vec<String>,
    pub(super) sessions: Sessions,
    pub(super) login_throttle: LoginThrottle,
    /// The tokens that were good when last looked up. An old entry stays, since the throttle lets its token through.
    tokens: RwLock<HashMap<Digest, CachedToken>>,
    /// Checks that find their token stale at the same moment share one look-up.
    refreshing: tokio::sync::Mutex<()>,
}

struct CachedToken {
    token: Arc<Token>,
    read_at: Timestamp,
}

impl Access {
    pub(super) fn new(store: Store, hosts: Vec<String>, port: u16) -> Self {
        Self {
            sessions: Sessions::new(store.clone(), port),
            store,
            hosts,
            login_throttle: LoginThrottle::default(),
            tokens: RwLock::default(),
            refreshing: tokio::sync::Mutex::default(),
        }
    }

    pub(super) fn check_source(&self, method: &Method, headers: &HeaderMap) -> Result<(), Problem> {
        source::check_host(headers, &self.hosts)?;
        if !method.is_safe() && source::sender(headers) == Sender::OtherSite {
            return Err(source::forged());
        }
        Ok(())
    }

    /// The token in a request's `Authorization` or `X-API-Key` header, or behind its session.
    pub(super) async fn identify(
        &self,
        method: &Method,
        headers: &HeaderMap,
        peer: IpAddr,
        needed: Role,
    ) -> Result<Arc<Token>, Problem> {
        let bearer =
            text(headers, header::AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
        let bearer = bearer
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map(|(_, secret)| secret);
        let digest = match (
            text(headers, "x-api-key").or(bearer),
            self.sessions.find(headers),
        ) {
            (Some(secret), _) => Token::digest(secret),
            // A browser adds the cookie by itself, so a change needs its word that one of our pages asked.
            (None, Some(_)) if !method.is_safe() && source::sender(headers) == Sender::Unknown => {
                return Err(source::forged());
            }
            (None, Some(digest)) => digest,
            (None, None) => {
                let detail = "send a token as `Authorization: Bearer TOKEN`; `toolgate tokens add` makes one";
                return Err(Problem::new(StatusCode::UNAUTHORIZED, detail));
            }
        };
        if needed != Role::Check {
            return self.look_up(digest, peer).await;
        }
        if let Some(token) = self.cached(digest) {
            return Ok(token);
        }
        let _refreshing = self.refreshing.lock().await;
        match self.cached(digest) {
            Some(token) => Ok(token),
            None => Box::pin(self.look_up(digest, peer)).await,
        }
    }

    fn cached(&self, digest: Digest) -> Option<Arc<Token>> {
        let tokens = self.tokens.read();
        let CachedToken { token, read_at } = tokens.get(&digest)?;
        let now = self.store.now();
        // After the clock is set back the age is unknown, and a revocation must not wait for it to catch up.
        let is_fresh = *read_at <= now && now.since(*read_at) < TOKEN_CACHE_TTL;
        is_fresh.then(|| token.clone())
    }

    /// Asks the store. An address that has failed too often can use only the tokens that have worked before, so that
    /// it learns nothing by guessing, and cannot lock out the others behind the same proxy.
    pub(super) async fn look_up(
        &self,
        digest: Digest,
        peer: IpAddr,
    ) -> Result<Arc<Token>, Problem> {
        let now = self.store.now();
        if self.login_throttle.is_throttled(peer, now) && !self.tokens.read().contains_key(&digest)
        {
            return Err(Problem::new(
                StatusCode::TOO_MANY_REQUESTS,
                format_args!(
                    "too many failed sign-ins, of which the limit is {MAX_FAILURES}; wait a minute"
                ),
            ));
        }
        let Some(token) = self.store.token(digest).await?.map(Arc::new) else {
            self.tokens.write().remove(&digest);
            self.sessions.end_all(digest);
            self.login_throttle.add_failure(peer, now);
            return Err(Problem::new(
                StatusCode::UNAUTHORIZED,
                "that token is not known, or was revoked",
            ));
        };
        self.tokens.write().insert(
            digest,
            CachedToken {
                token: token.clone(),
                read_at: now,
            },
        );
        Ok(token)
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers
        .get(name)
        .map(|value| value.to_str().unwrap_or_default())
}
