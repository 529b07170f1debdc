//! Keeps toolgate's own credentials out of the record of a call whose arguments hold one.

use std::borrow::Cow;
use std::sync::Arc;

use serde_json::Value;

use crate::REDACTED;
use crate::journal::store::Token;
use crate::record::{GateAnswer, Ruling, Secrets};

/// A fault may quote any part of an argument, and a part of a secret cannot be searched for.
const WITHHELD: &str = "the policy cannot judge these arguments, and the cause is left out since they hold a \
                        credential; send them without it";

pub(super) struct Redactor(Arc<Secrets>);

impl Redactor {
    pub(super) fn new(secrets: Arc<Secrets>) -> Self {
        Self(secrets)
    }

    /// Cleans what is to be recorded of a call that was `sent` as this JSON. It comes after the ruling, since the
    /// caller will use the arguments as they are.
    pub(super) fn clean(&self, sent: &str, args: &mut Arc<Value>, ruling: &mut Ruling) {
        if self.scrub(sent).is_none() {
            return;
        }
        if let Some(clean) = self.scrub(&args.to_string()) {
            *args = Arc::new(serde_json::from_str(&clean).unwrap_or(clean.into()));
        }
        for opinion in ruling.opinions.iter_mut().chain(&mut ruling.shadow) {
            if let GateAnswer::Fault(fault) = &mut opinion.answer {
                fault.message = WITHHELD.into();
            }
        }
    }

    /// The text without its credentials, if it has any.
    fn scrub(&self, text: &str) -> Option<String> {
        let tokenless = without_tokens(text);
        match self
            .0
            .scrub(tokenless.as_deref().unwrap_or(text).as_bytes())
        {
            Cow::Owned(clean) => Some(String::from_utf8_lossy(&clean).into_owned()),
            Cow::Borrowed(_) => tokenless,
        }
    }
}

/// The store has only the digests of tokens, so they are known by their form.
fn without_tokens(text: &str) -> Option<String> {
    let mut clean = String::new();
    let mut from = 0;
    for (at, prefix) in text.match_indices(Token::PREFIX) {
        let digits = at + prefix.len()..at + prefix.len() + 2 * Token::BYTES;
        if text
            .get(digits.clone())
            .is_some_and(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()))
        {
            clean.extend([&text[from..at], REDACTED]);
            from = digits.end;
        }
    }
    (from > 0).then(|| clean + &text[from..])
}
