//! Finds secrets by their value, wherever they recur, so that they stay out of the record.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::Arc;

use memchr::memmem::Finder;
use parking_lot::RwLock;
use url::form_urlencoded;

use super::Json;
use crate::{MIN_SECRET, REDACTED};

/// How many values a run remembers beside the runner's own.
const REMEMBERED: usize = 512;
/// The longest value that is looked for. Longer ones are still removed by name.
pub(crate) const MAX_SECRET: usize = 8192;

/// The secret values that a runner or one of its runs has handled.
#[derive(Default)]
pub(crate) struct Secrets {
    runner: Option<Arc<Secrets>>,
    spellings: RwLock<VecDeque<Finder<'static>>>,
}

impl Secrets {
    pub(crate) fn for_run(runner: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self { runner: Some(runner.clone()), ..Self::default() })
    }

    pub(crate) fn knows(&self, value: &str) -> bool {
        self.runner.as_ref().is_some_and(|runner| runner.knows(value))
            || self.spellings.read().iter().any(|known| known.needle() == value.as_bytes())
    }

    /// Remembers a value, in the spellings that it has in JSON and in URLs too.
    pub(crate) fn learn(&self, value: &str) {
        if !(MIN_SECRET..=MAX_SECRET).contains(&value.len()) || value == REDACTED || self.knows(value) {
            return;
        }
        let escaped = |text: &str| {
            let quoted = Json::from(text);
            quoted.get()[1..quoted.get().len() - 1].to_owned()
        };
        let in_form: String = form_urlencoded::byte_serialize(value.as_bytes()).collect();
        let (in_json, in_url) = (escaped(value), in_form.replace('+', "%20"));
        let with_slashes = in_json.replace('/', "\\/");
        let mut spellings = self.spellings.write();
        // A tool that returns a JSON body as text escapes it a second time.
        for spelling in [&escaped(&with_slashes), &escaped(&in_json), &with_slashes, &in_json, &in_form, &in_url, value]
        {
            if !spellings.iter().any(|known| known.needle() == spelling.as_bytes()) {
                spellings.push_back(Finder::new(spelling).into_owned());
            }
        }
        while self.runner.is_some() && spellings.len() > REMEMBERED {
            spellings.pop_front();
        }
    }

    pub(crate) fn occurs_in(&self, bytes: &[u8]) -> bool {
        self.runner.as_ref().is_some_and(|runner| runner.occurs_in(bytes))
            || self.spellings.read().iter().any(|secret| secret.find(bytes).is_some())
    }

    pub(crate) fn scrub<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        let mut bytes = self.runner.as_ref().map_or(Cow::Borrowed(bytes), |runner| runner.scrub(bytes));
        for secret in self.spellings.read().iter() {
            let (mut clean, mut from) = (Vec::new(), 0);
            for at in secret.find_iter(&bytes) {
                clean.extend_from_slice(&bytes[from..at]);
                clean.extend_from_slice(REDACTED.as_bytes());
                from = at + secret.needle().len();
            }
            if from > 0 {
                clean.extend_from_slice(&bytes[from..]);
                bytes = Cow::Owned(clean);
            }
        }
        bytes
    }

    pub(crate) fn scrub_text(&self, text: String) -> String {
        match self.scrub(text.as_bytes()) {
            Cow::Borrowed(_) => text,
            Cow::Owned(clean) => String::from_utf8_lossy(&clean).into_owned(),
        }
    }

    /// If a secret was a number, what is left is no longer JSON, and is kept as a string.
    pub(crate) fn scrub_json(&self, json: Json) -> Json {
        let Cow::Owned(clean) = self.scrub(json.get().as_bytes()) else { return json };
        let clean = String::from_utf8_lossy(&clean);
        Json::parse(&clean).unwrap_or_else(|_| Json::from(&*clean))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_limit_a_run_forgets_its_oldest_secret_and_none_of_the_runners() {
        let runner = Arc::new(Secrets::default());
        runner.learn("the-runners-key");
        let (run, secret) = (Secrets::for_run(&runner), |n| format!("secret{n:04}"));
        (0..=REMEMBERED).for_each(|n| run.learn(&secret(n)));
        let known = [secret(0), secret(1), "the-runners-key".into()].map(|value| run.occurs_in(value.as_bytes()));
        assert_eq!(known, [false, true, true]);
    }
}
