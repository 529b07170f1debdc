//! Which of a call's requests may have changed something, so that a failure after them is not a plain one.

use std::collections::{BTreeMap, HashSet};

use ::http::{Method, StatusCode};
use sha2::Digest as _;

use crate::record::{Digest, Hasher};

/// How many requests a person is told of. The journal has them all.
const SHOWN: usize = 5;

/// Whether this status says that the server did not act on the request.
///
/// No 5xx does, since a gateway gives those for a request that it has already passed on. Nor do 408 and nginx's 499,
/// or a redirect after which the request is not sent again.
pub(crate) fn is_refusal(status: StatusCode) -> bool {
    match status.as_u16() {
        307 | 308 => true,
        408 | 499 => false,
        _ => status.is_client_error(),
    }
}

/// The unsafe requests that have left and were not refused, by the id of their exchange.
#[derive(Default)]
pub(super) struct PossibleEffects(BTreeMap<u64, Sent>);

struct Sent {
    method: Method,
    url: String,
    /// What a retry would have in common with it, if a server may be sent it twice and act once.
    identity: Option<Digest>,
    answer: Option<StatusCode>,
}

/// A `POST` with no idempotency key has none: after a 504 and a 200 it may have been carried out twice.
fn identity(request: &reqwest::Request) -> Option<Digest> {
    let headers = request.headers().iter();
    let keys: Vec<_> = headers
        .filter(|(name, _)| name.as_str().contains("idempotency"))
        .map(|(_, key)| key.as_bytes())
        .collect();
    if keys.is_empty() && !request.method().is_idempotent() {
        return None;
    }
    let body = match request.body() {
        Some(body) => body.as_bytes()?,
        None => &[],
    };
    // The URL is the one that was sent, since two that differ only in a secret are recorded alike.
    let target = [request.method().as_str(), request.url().as_str()].map(str::as_bytes);
    let mut hasher = Hasher::default();
    for part in target.into_iter().chain([body]).chain(keys) {
        hasher.update(part.len().to_le_bytes());
        hasher.update(part);
    }
    Some(Digest(hasher.finalize().into()))
}

impl PossibleEffects {
    pub(super) fn add(&mut self, id: u64, request: &reqwest::Request, url: &str) {
        self.0.insert(
            id,
            Sent {
                method: request.method().clone(),
                url: url.to_owned(),
                identity: identity(request),
                answer: None,
            },
        );
    }

    pub(super) fn answered(&mut self, id: u64, status: StatusCode) {
        if let Some(sent) = self.0.get_mut(&id) {
            sent.answer = Some(status);
        }
    }

    pub(super) fn remove(&mut self, id: u64) {
        self.0.remove(&id);
    }

    /// Whether a request had no clear answer, and no later success of the very same request settles it.
    pub(super) fn is_any_in_doubt(&self) -> bool {
        let mut settled = HashSet::<Digest>::new();
        // What happened in a tunnel is never known, so only a failure after one counts.
        let requests = self
            .0
            .values()
            .filter(|sent| sent.method != Method::CONNECT);
        for sent in requests.rev() {
            if sent.answer.is_some_and(|status| status.as_u16() < 400) {
                settled.extend(sent.identity);
            } else if !sent.identity.is_some_and(|same| settled.contains(&same)) {
                return true;
            }
        }
        false
    }

    /// What became of the latest ones, if there are any.
    pub(super) fn describe(&self) -> Option<String> {
        let earlier = self.0.len().saturating_sub(SHOWN);
        let mut phrases = Vec::new();
        if earlier > 0 {
            phrases.push(format!("{earlier} more went before these"));
        }
        for Sent {
            method,
            url,
            answer,
            ..
        } in self.0.values().skip(earlier)
        {
            phrases.push(match answer {
                Some(status) => format!("{method} {url} got {}", status.as_u16()),
                None if method == Method::CONNECT => {
                    format!("a command had an encrypted connection to {url}")
                }
                None => format!("{method} {url} got no answer"),
            });
        }
        (!phrases.is_empty()).then(|| phrases.join(", "))
    }
}
