//! What one call has been given, has sent and has received. It tells the values that the tool's own code chose from
//! those that it only passes on, and finds the secret fields of a body again in the tool's output.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::json;
use super::names::{is_named, may_hold_credential};
use crate::record::{Secrets, for_each_leaf};

/// How much of its responses a call keeps. After more, any value may have come from a server.
const MAX_RECEIVED: usize = 4 << 20;

pub(in crate::http) struct CallTraffic {
    args: Arc<Value>,
    /// The values of the responses' headers, and their bodies. `None` past the limit.
    received: Mutex<Option<Vec<u8>>>,
    fields: Mutex<SecretFields>,
}

/// What to take out of the tool's output. Each of these needs a field's name beside the value, so that no server can
/// erase other text by calling it a secret.
#[derive(Default)]
struct SecretFields {
    /// The `secret_fields` of the clients that were used. They are secret whatever their value.
    named: Vec<String>,
    /// The names and values of the credentials in JSON bodies.
    json: HashSet<(String, String)>,
    /// Those in forms and cookies, each after its `name=`.
    pairs: Option<Secrets>,
}

impl CallTraffic {
    pub(in crate::http) fn new(args: Arc<Value>) -> Self {
        Self {
            args,
            received: Mutex::new(Some(Vec::new())),
            fields: Mutex::default(),
        }
    }

    pub(in crate::http) fn received<'a>(&self, pieces: impl IntoIterator<Item = &'a [u8]>) {
        let mut received = self.received.lock();
        let Some(kept) = received.as_mut() else {
            return;
        };
        for piece in pieces {
            kept.extend_from_slice(piece);
        }
        if kept.len() > MAX_RECEIVED {
            *received = None;
        }
    }

    /// Whether the model or a server may have chosen this value.
    pub(super) fn came_from_outside(&self, value: &str) -> bool {
        self.is_in_args(value) || self.was_received(value)
    }

    fn is_in_args(&self, value: &str) -> bool {
        let plain = |text: &str| {
            percent_decode_str(text)
                .decode_utf8_lossy()
                .replace('+', " ")
                .to_lowercase()
        };
        let value = plain(value);
        let mut found = false;
        for_each_leaf(&self.args, &mut |leaf| {
            let given = plain(&leaf.text());
            // The tool may add a prefix. A short match does not count, or guessing `sk-` would expose a key.
            let is_most_of_it = 2 * given.len() >= value.len() && value.contains(&given);
            found |= given.contains(&value) || is_most_of_it;
        });
        found
    }

    fn was_received(&self, value: &str) -> bool {
        let spellings = Secrets::default();
        spellings.learn(value);
        self.received
            .lock()
            .as_ref()
            .is_none_or(|received| spellings.occurs_in(received))
    }

    pub(in crate::http) fn add_names(&self, names: &[String]) {
        for name in names {
            let named = &mut self.fields.lock().named;
            if !named.contains(name) {
                named.push(name.clone());
            }
        }
    }

    pub(super) fn add_json_field(&self, name: &str, value: &str) {
        self.fields
            .lock()
            .json
            .insert((name.to_owned(), value.to_owned()));
    }

    pub(super) fn add_pair(&self, name: &str, value: &str) {
        let mut fields = self.fields.lock();
        let pairs = fields.pairs.get_or_insert_with(Secrets::limited);
        pairs.learn_between(&format!("{name}="), value, "");
    }

    /// A tool's output or error without the secret fields, if it has any.
    pub(in crate::http) fn redact(&self, text: &str) -> Option<String> {
        let SecretFields { named, json, pairs } = &*self.fields.lock();
        if named.is_empty() && json.is_empty() && pairs.is_none() {
            return None;
        }
        let without_fields = json::redact(text.as_bytes(), |field| {
            let was_in_a_body = |value: String| json.contains(&(field.name.to_string(), value));
            is_named(&field.name, named)
                || may_hold_credential(&field.name) && field.values().into_iter().any(was_in_a_body)
        });
        let clean = without_fields.as_deref().unwrap_or(text.as_bytes());
        let clean = pairs
            .as_ref()
            .map_or(clean.into(), |pairs| pairs.scrub(clean));
        (*clean != *text.as_bytes()).then(|| String::from_utf8_lossy(&clean).into_owned())
    }
}
