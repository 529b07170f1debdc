//! Finds secrets by their value, wherever they recur, so that they stay out of the record.
//!
//! Each spelling has a searcher of its own. One automaton for all of them cannot be added to, so it would be built
//! again for each new value, and a server may set a new cookie with every response.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use memchr::memmem::Finder;
use parking_lot::RwLock;
use url::form_urlencoded;

use super::Json;
use crate::{MIN_SECRET, REDACTED};

/// How many spellings a run remembers beside the runner's own, and how many more for each of its clients.
const REMEMBERED: usize = 512;
/// The longest value that is looked for. Longer ones are still removed by name.
pub const MAX_SECRET: usize = 8192;
/// Letters alone count as a word up to this length.
const LONGEST_WORD: usize = 15;

/// The secret values that a runner or one of its runs has handled.
///
/// They are erased from all that the run records and the model reads, so they must be the application's own choice.
/// Whoever could add one could erase any text. What others chose goes to [`Self::of_client`].
#[derive(Default)]
pub struct Secrets {
    runner: Option<Arc<Secrets>>,
    /// Past this many spellings the oldest is forgotten.
    limit: Option<usize>,
    spellings: RwLock<VecDeque<Spelling>>,
    /// What each client of a run keeps out of its own record, by the client's id.
    clients: RwLock<Vec<(u64, Arc<Secrets>)>>,
}

/// One way of writing a secret, with any text that must stand around it.
struct Spelling {
    finder: Finder<'static>,
    /// Where the secret itself is in the finder's needle.
    secret: Range<usize>,
}

impl Secrets {
    /// One run's secrets, on top of its runner's.
    pub fn for_run(runner: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self {
            runner: Some(runner.clone()),
            ..Self::limited()
        })
    }

    /// An empty set that forgets its oldest values, since there is no end to those that it may be given.
    pub fn limited() -> Self {
        Self {
            limit: Some(REMEMBERED),
            ..Self::default()
        }
    }

    /// The values that one client of this run keeps out of its own record, if it has any.
    pub fn of_client(&self, client: u64) -> Option<Arc<Self>> {
        self.clients
            .read()
            .iter()
            .find(|(id, _)| *id == client)
            .map(|(_, secrets)| secrets.clone())
    }

    /// Remembers a value for one client's record only.
    pub fn learn_for_client(&self, client: u64, value: &str) {
        let mut clients = self.clients.write();
        if let Some((_, secrets)) = clients.iter().find(|(id, _)| *id == client) {
            secrets.learn(value);
            return;
        }
        let secrets = Self::limited();
        secrets.learn(value);
        clients.push((client, Arc::new(secrets)));
    }

    /// Whether any client has learnt this value.
    pub fn some_client_knows(&self, value: &str) -> bool {
        self.clients
            .read()
            .iter()
            .any(|(_, secrets)| secrets.knows(value))
    }

    /// Whether this value is kept secret.
    pub fn knows(&self, value: &str) -> bool {
        self.runner
            .as_ref()
            .is_some_and(|runner| runner.knows(value))
            || self
                .spellings
                .read()
                .iter()
                .any(|known| known.finder.needle() == value.as_bytes())
    }

    /// Whether a value looks like an ordinary word, which would be erased from text that has nothing to do with it.
    pub fn is_word(value: &str) -> bool {
        let is_lower_case = value.chars().skip(1).all(char::is_lowercase);
        let is_upper_case = value.chars().all(char::is_uppercase);
        value.len() <= LONGEST_WORD
            && value.starts_with(char::is_alphabetic)
            && (is_lower_case || is_upper_case)
    }

    /// Remembers a value, in the spellings that it has in JSON and in URLs too.
    pub fn learn(&self, value: &str) {
        self.learn_between("", value, "");
    }

    /// Remembers a value that is a secret only between these two texts, which are not secret themselves.
    pub fn learn_between(&self, before: &str, value: &str, after: &str) {
        let whole = [before, value, after].concat();
        if !(MIN_SECRET..=MAX_SECRET).contains(&whole.len()) || self.knows(&whole) {
            return;
        }
        // A part of the marker would be found again in what was already redacted.
        if REDACTED.contains(value) {
            return;
        }
        let in_form: String = form_urlencoded::byte_serialize(value.as_bytes()).collect();
        let in_url = in_form.replace('+', "%20");
        let in_json = escaped(value);
        let with_slashes = in_json.replace('/', "\\/");
        let mut spellings = self.spellings.write();
        // A tool that returns a JSON body as text escapes it a second time.
        for spelling in [
            &escaped(&with_slashes),
            &escaped(&in_json),
            &with_slashes,
            &in_json,
            &in_form,
            &in_url,
            value,
        ] {
            let needle = [before, spelling, after].concat();
            if !spellings
                .iter()
                .any(|known| known.finder.needle() == needle.as_bytes())
            {
                let secret = before.len()..before.len() + spelling.len();
                spellings.push_back(Spelling {
                    finder: Finder::new(&needle).into_owned(),
                    secret,
                });
            }
        }
        while self.limit.is_some_and(|limit| spellings.len() > limit) {
            spellings.pop_front();
        }
    }

    /// Whether the bytes hold any secret.
    pub fn occurs_in(&self, bytes: &[u8]) -> bool {
        self.runner
            .as_ref()
            .is_some_and(|runner| runner.occurs_in(bytes))
            || self
                .spellings
                .read()
                .iter()
                .any(|known| known.finder.find(bytes).is_some())
    }

    /// Where the secrets are, in no order. The places may overlap.
    pub(super) fn find(&self, bytes: &[u8]) -> Vec<Range<usize>> {
        let mut places = self
            .runner
            .as_ref()
            .map(|runner| runner.find(bytes))
            .unwrap_or_default();
        for Spelling { finder, secret } in self.spellings.read().iter() {
            places.extend(
                finder
                    .find_iter(bytes)
                    .map(|at| at + secret.start..at + secret.end),
            );
        }
        places
    }

    /// The bytes, with each secret replaced.
    pub fn scrub<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        let mut places = self.find(bytes);
        if places.is_empty() {
            return Cow::Borrowed(bytes);
        }
        places.sort_unstable_by_key(|place| place.start);
        let mut clean = Vec::with_capacity(bytes.len());
        let mut from = 0;
        for place in places {
            // Secrets that overlap share one marker, so that no end of the longer one is left.
            if place.start >= from {
                clean.extend_from_slice(&bytes[from..place.start]);
                clean.extend_from_slice(REDACTED.as_bytes());
            }
            from = from.max(place.end);
        }
        clean.extend_from_slice(&bytes[from..]);
        Cow::Owned(clean)
    }

    /// The same for text.
    pub fn scrub_text(&self, text: String) -> String {
        match self.scrub(text.as_bytes()) {
            Cow::Borrowed(_) => text,
            Cow::Owned(clean) => String::from_utf8_lossy(&clean).into_owned(),
        }
    }

    /// The JSON keeps its shape: a number that holds a secret becomes a string. Only a secret that spans several
    /// values makes a string of the whole.
    pub fn scrub_json(&self, json: Json) -> Json {
        let Cow::Owned(clean) = self.scrub(json.get().as_bytes()) else {
            return json;
        };
        let clean = String::from_utf8_lossy(&clean);
        if let Ok(clean) = Json::parse(&clean) {
            return clean;
        }
        let by_value = self
            .scrub_each_value(json.get())
            .filter(|json| !self.occurs_in(json.get().as_bytes()));
        by_value.unwrap_or_else(|| Json::from(&*clean))
    }

    fn scrub_each_value(&self, mut json: &str) -> Option<Json> {
        let mut clean = String::with_capacity(json.len());
        while let Some(start) = json.find(|c: char| c == '"' || c == '-' || c.is_ascii_digit()) {
            let mut values = serde_json::Deserializer::from_str(&json[start..])
                .into_iter::<serde::de::IgnoredAny>();
            values.next()?.ok()?;
            let end = start + values.byte_offset();
            let value = &json[start..end];
            clean.push_str(&json[..start]);
            if self.occurs_in(value.as_bytes()) {
                let text = self.scrub_text(Json::parse(value).ok()?.to_text().into_owned());
                clean.push_str(Json::from(text.as_str()).get());
            } else {
                clean.push_str(value);
            }
            json = &json[end..];
        }
        Json::parse(&(clean + json)).ok()
    }
}

/// Text as it stands between the quotes of a JSON string.
fn escaped(text: &str) -> String {
    let quoted = Json::from(text);
    quoted.get()[1..quoted.get().len() - 1].to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_limit_a_run_forgets_its_oldest_secret_and_none_of_the_runners() {
        let runner = Arc::new(Secrets::default());
        runner.learn("the-runners-key");
        let run = Secrets::for_run(&runner);
        let secret = |n| format!("secret{n:04}");
        for n in 0..=REMEMBERED {
            run.learn(&secret(n));
        }
        let known = [secret(0), secret(1), "the-runners-key".into()]
            .map(|value| run.occurs_in(value.as_bytes()));
        assert_eq!(known, [false, true, true]);
    }

    #[test]
    fn a_clients_values_neither_erase_nor_push_out_the_runs() {
        let run = Secrets::for_run(&Arc::default());
        run.learn("the-runs-key");
        for n in 0..=REMEMBERED {
            run.learn_for_client(1, &format!("cookie{n:04}"));
        }
        assert_eq!(
            run.scrub_text("the-runs-key cookie0007".into()),
            "[REDACTED] cookie0007"
        );
        assert!(run.of_client(1).unwrap().knows("cookie0007") && run.of_client(2).is_none());
    }

    #[test]
    fn a_secret_that_starts_another_leaves_no_end_and_a_second_pass_changes_nothing() {
        let secrets = Secrets::default();
        for value in ["abcdefgh", "abcdefgh-the-rest", "REDACTED"] {
            secrets.learn(value);
        }
        let once = secrets.scrub_text("a abcdefgh-the-rest b".into());
        assert_eq!(secrets.scrub_text(once), "a [REDACTED] b");
    }
}
