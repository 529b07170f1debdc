//! Who a request is from, and whether a browser was tricked into sending it.

mod cookies;
mod identity;
mod login_throttle;
pub(super) mod oidc;
mod sessions;
mod source;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderMap, Method, StatusCode, header};
use parking_lot::RwLock;
use toolgate::Store;
use toolgate::journal::{Bearer, Role, Token};
use toolgate::record::{Digest, Timestamp};

pub(super) use self::identity::Identity;
pub(super) use self::sessions::is_https;
pub(super) use self::source::host_name;

use self::login_throttle::{LoginThrottle, MAX_FAILURES};
use self::oidc::SingleSignOn;
use self::sessions::Sessions;
use self::source::Sender;
use super::problem::Problem;

/// How long `/check` goes by an earlier look-up of a token. Every other route asks the store each time.
const TOKEN_CACHE_TTL: Duration = Duration::from_secs(1);

/// Who a request that was admitted is from.
pub(super) type Visitor = axum::Extension<Arc<Identity>>;

pub(super) struct Access {
    store: Store,
    hosts: Vec<String>,
    pub(super) sessions: Sessions,
    pub(super) single_sign_on: Option<SingleSignOn>,
    pub(super) login_throttle: LoginThrottle,
    /// The tokens that were good when last looked up. An old entry stays, since the throttle lets its token through.
    tokens: RwLock<HashMap<Digest, CachedToken>>,
    /// Checks that find their token stale at the same moment share one look-up.
    refreshing: tokio::sync::Mutex<()>,
}

struct CachedToken {
    token: Arc<Identity>,
    read_at: Timestamp,
}

impl Access {
    pub(super) fn new(
        store: Store,
        hosts: Vec<String>,
        port: u16,
        single_sign_on: Option<SingleSignOn>,
    ) -> Self {
        Self {
            sessions: Sessions::new(store.clone(), port),
            store,
            hosts,
            single_sign_on,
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

    /// The holder of the token in a request's `Authorization` or `X-API-Key` header, or else of its session.
    pub(super) async fn identify(
        &self,
        method: &Method,
        headers: &HeaderMap,
        peer: IpAddr,
        needed: Role,
    ) -> Result<Arc<Identity>, Problem> {
        let bearer =
            text(headers, header::AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
        let bearer = bearer
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map(|(_, secret)| secret);
        let Some(secret) = text(headers, "x-api-key").or(bearer) else {
            return Box::pin(self.identify_session(method, headers)).await;
        };
        let digest = Token::digest(secret);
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

    async fn identify_session(
        &self,
        method: &Method,
        headers: &HeaderMap,
    ) -> Result<Arc<Identity>, Problem> {
        let provider = self.single_sign_on.as_ref().map(|provider| provider.digest);
        let found = self
            .sessions
            .find(headers)
            .await?
            .filter(|sign_in| match &sign_in.bearer {
                Bearer::Token(_) => true,
                Bearer::Person(person) => Some(person.provider) == provider,
            });
        let Some(sign_in) = found else {
            let detail =
                "send a token as `Authorization: Bearer TOKEN`; `toolgate tokens add` makes one";
            return Err(Problem::new(StatusCode::UNAUTHORIZED, detail));
        };
        // A browser adds the cookie by itself, so a change needs its word that one of our pages asked.
        if !method.is_safe() && source::sender(headers) == Sender::Unknown {
            return Err(source::forged());
        }
        Ok(Arc::new(sign_in.into()))
    }

    fn cached(&self, digest: Digest) -> Option<Arc<Identity>> {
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
    ) -> Result<Arc<Identity>, Problem> {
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
        let Some(token) = self.store.token(digest).await? else {
            self.tokens.write().remove(&digest);
            self.login_throttle.add_failure(peer, now);
            return Err(Problem::new(
                StatusCode::UNAUTHORIZED,
                "that token is not known, or was revoked",
            ));
        };
        let token = Arc::new(Identity::from(token));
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
