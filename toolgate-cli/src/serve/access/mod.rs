//! Who a request is from, and whether a browser was tricked into sending it.

mod sessions;
mod source;
mod strikes;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::{HeaderMap, Method, StatusCode, header};
use parking_lot::RwLock;
use toolgate::Store;
use toolgate::journal::{Role, Token};
use toolgate::record::Digest;

pub(super) use self::source::host_name;

use self::sessions::Sessions;
use self::strikes::{MAX_STRIKES, Strikes};
use super::problem::Problem;

/// How long `/check` goes by an earlier look-up of a token. Every other route asks the store each time.
const REMEMBERED: Duration = Duration::from_secs(1);

/// The token that a request came with.
pub(super) type Visitor = axum::Extension<Arc<Token>>;

pub(super) struct Access {
    store: Store,
    hosts: Vec<String>,
    pub(super) sessions: Sessions,
    pub(super) strikes: Strikes,
    /// The tokens that were good when last looked up.
    known: RwLock<HashMap<Digest, (Arc<Token>, Instant)>>,
    /// Checks that find their token stale at the same moment share one look-up.
    refreshing: tokio::sync::Mutex<()>,
}

impl Access {
    pub(super) fn new(store: Store, hosts: Vec<String>, port: u16) -> Self {
        let (strikes, known, refreshing) = Default::default();
        Self { store, hosts, sessions: Sessions::new(port), strikes, known, refreshing }
    }

    pub(super) fn check_source(&self, method: &Method, headers: &HeaderMap) -> Result<(), Problem> {
        source::check_host(headers, &self.hosts)?;
        if !method.is_safe() && source::is_own_page(headers) == Some(false) {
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
        let bearer = text(headers, header::AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, secret)| secret);
        let digest = match (text(headers, "x-api-key").or(bearer), self.sessions.find(headers)) {
            (Some(secret), _) => Token::digest(secret),
            // A browser adds the cookie by itself, so a change needs its word that one of our pages asked.
            (None, Some(_)) if !method.is_safe() && source::is_own_page(headers).is_none() => {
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
        if let Some(token) = self.remembered(digest) {
            return Ok(token);
        }
        let _alone = self.refreshing.lock().await;
        match self.remembered(digest) {
            Some(token) => Ok(token),
            None => Box::pin(self.look_up(digest, peer)).await,
        }
    }

    fn remembered(&self, digest: Digest) -> Option<Arc<Token>> {
        self.known.read().get(&digest).filter(|(_, at)| at.elapsed() < REMEMBERED).map(|(token, _)| token.clone())
    }

    /// Asks the store. An address that has failed too often can use only the tokens that have worked before, so that
    /// it learns nothing by guessing, and cannot lock out the others behind the same proxy.
    pub(super) async fn look_up(&self, digest: Digest, peer: IpAddr) -> Result<Arc<Token>, Problem> {
        if self.strikes.is_out(peer) && !self.known.read().contains_key(&digest) {
            return Err(Problem::new(
                StatusCode::TOO_MANY_REQUESTS,
                format_args!("too many failed sign-ins, of which the limit is {MAX_STRIKES}; wait a minute"),
            ));
        }
        let asked_at = Instant::now();
        let Some(token) = self.store.token(digest).await?.map(Arc::new) else {
            self.known.write().remove(&digest);
            self.sessions.end_all(digest);
            self.strikes.add(peer);
            return Err(Problem::new(StatusCode::UNAUTHORIZED, "that token is not known, or was revoked"));
        };
        self.known.write().insert(digest, (token.clone(), asked_at));
        Ok(token)
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}
