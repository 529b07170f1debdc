//! Which of a call's requests may have changed something, so that a failure after them is not a plain one.

use std::collections::BTreeMap;

use ::http::{Method, StatusCode};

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
    answer: Option<StatusCode>,
}

impl PossibleEffects {
    pub(super) fn add(&mut self, id: u64, method: &Method, url: &str) {
        self.0.insert(
            id,
            Sent {
                method: method.clone(),
                url: url.to_owned(),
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
