//! Keeps credentials out of the record: by the name of the field that holds one, and by value wherever it recurs.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::Arc;

use base64::Engine as _;
use memchr::memmem::Finder;
use parking_lot::RwLock;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;
use url::{Url, form_urlencoded};

use crate::record::{Json, Leaf, for_each_leaf};
use crate::{MIN_SECRET, REDACTED};

/// Names of query and form fields that are secret by default, without their case and punctuation.
const COMMON_NAMES: &[&str] = &[
    "key",
    "apikey",
    "appkey",
    "appid",
    "accesskey",
    "secretkey",
    "subscriptionkey",
    "token",
    "apitoken",
    "accesstoken",
    "authtoken",
    "refreshtoken",
    "idtoken",
    "privatetoken",
    "oauthtoken",
    "jwt",
    "auth",
    "authorization",
    "secret",
    "apisecret",
    "clientsecret",
    "password",
    "passwd",
    "pwd",
    "signature",
    "sig",
    "xapikey",
    "xamzsignature",
    "xamzcredential",
    "xamzsecuritytoken",
    "xgoogsignature",
];
/// How many values a run remembers beside the runner's own.
const REMEMBERED: usize = 512;
/// The longest value that is looked for. Longer ones are still removed by name.
pub(super) const MAX_SECRET: usize = 8192;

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

    fn knows(&self, value: &str) -> bool {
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

    /// Remembers the credential in a header, without the scheme before it.
    pub(super) fn learn_header(&self, value: &HeaderValue) {
        let value = String::from_utf8_lossy(value.as_bytes());
        let (scheme, credential) = value.split_once(' ').unwrap_or(("", &value));
        self.learn(credential.trim());
        if scheme.eq_ignore_ascii_case("basic")
            && let Ok(pair) = base64::prelude::BASE64_STANDARD.decode(credential.trim())
            && let Some((user, password)) = String::from_utf8_lossy(&pair).split_once(':')
        {
            self.learn(if password.is_empty() { user } else { password });
        }
    }

    pub(super) fn occurs_in(&self, bytes: &[u8]) -> bool {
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

fn same_name(left: &str, right: &str) -> bool {
    let letters = |name| str::chars(name).filter(|c| !matches!(c, '_' | '-')).map(|c| c.to_ascii_lowercase());
    letters(left).eq(letters(right))
}

fn is_named(name: &str, named: &[String]) -> bool {
    named.iter().any(|secret| same_name(secret, name))
}

/// Headers are never recorded. This says which ones' values to look for elsewhere, and not to hand on.
pub(super) fn is_secret_header(name: &HeaderName, named: &[String]) -> bool {
    let name = name.as_str();
    let is_secret =
        |word| matches!(word, "authorization" | "auth" | "cookie" | "key" | "apikey" | "token" | "secret" | "password");
    name.split(['-', '_']).any(is_secret) && !name.contains("idempotency") && !name.starts_with("x-ratelimit")
        || is_named(name, named)
}

/// Removes one client's secrets from what is recorded of an exchange.
pub(super) struct Redactor<'a> {
    pub(super) secrets: &'a Secrets,
    pub(super) named: &'a [String],
    /// The call's arguments. What the model wrote is in the journal already, and is not a secret to hunt for.
    pub(super) args: Option<&'a Value>,
}

impl Redactor<'_> {
    fn learn(&self, value: &str) {
        let mut from_model = false;
        self.args.inspect(|args| for_each_leaf(args, &mut |leaf| from_model |= leaf.text() == value));
        if !from_model {
            self.secrets.learn(value);
        }
    }

    pub(super) fn is_secret_field(&self, name: &str) -> bool {
        // `user[password]` is how forms spell a nested field.
        let name = name.rsplit('[').next().unwrap_or(name).trim_end_matches(']');
        COMMON_NAMES.iter().any(|common| same_name(common, name)) || is_named(name, self.named)
    }

    pub(super) fn headers(&self, headers: &HeaderMap) {
        for (name, value) in
            headers.iter().filter(|(name, value)| value.is_sensitive() || is_secret_header(name, self.named))
        {
            let cookies = match name.as_str() {
                "cookie" => usize::MAX,
                "set-cookie" => 1,
                _ => {
                    self.secrets.learn_header(value);
                    continue;
                }
            };
            let text = String::from_utf8_lossy(value.as_bytes());
            let values = text.split(';').take(cookies).filter_map(|cookie| Some(cookie.split_once('=')?.1.trim()));
            // Servers also set cookies such as `city=Manchester`, and that word must not vanish from their answers.
            let is_word = |value: &str| value.len() < 16 && !value.contains(|c: char| c.is_ascii_digit());
            values.filter(|value| name == "cookie" || !is_word(value)).for_each(|value| self.learn(value));
        }
    }

    pub(super) fn url(&self, url: &Url) -> String {
        let query = url.query().and_then(|query| self.pairs(query));
        if query.is_none() && url.username().is_empty() && url.password().is_none() && url.fragment().is_none() {
            return self.secrets.scrub_text(url.as_str().to_owned());
        }
        let mut shown = url.clone();
        if !url.username().is_empty() || url.password().is_some() {
            let _ = (shown.set_username("REDACTED"), shown.set_password(None));
        }
        shown.set_query(query.as_deref().or(url.query()));
        shown.set_fragment(None);
        self.secrets.scrub_text(shown.into())
    }

    /// A query or form without its secret values, if it has any.
    fn pairs(&self, text: &str) -> Option<String> {
        let secret_of = |pair: &str| {
            let (name, value) = form_urlencoded::parse(pair.as_bytes()).next()?;
            (self.is_secret_field(&name) && !value.is_empty()).then(|| value.into_owned())
        };
        text.split('&').find_map(secret_of)?;
        let pairs = text.split('&').map(|pair| match (secret_of(pair), pair.split_once('=')) {
            (Some(secret), Some((name, as_written))) => {
                self.learn(&secret);
                if self.secrets.knows(&secret) {
                    self.secrets.learn(as_written);
                }
                format!("{name}={REDACTED}")
            }
            _ => pair.to_owned(),
        });
        Some(pairs.collect::<Vec<_>>().join("&"))
    }

    pub(super) fn body<'b>(&self, bytes: &'b [u8], is_form: bool) -> Cow<'b, [u8]> {
        match self.fields(bytes, is_form) {
            Some(clean) => Cow::Owned(self.secrets.scrub(clean.as_bytes()).into_owned()),
            None => self.secrets.scrub(bytes),
        }
    }

    /// A body without its secret fields, if it has any.
    fn fields(&self, bytes: &[u8], is_form: bool) -> Option<String> {
        if self.named.is_empty() && !is_form {
            return None;
        }
        if let Ok(mut value) = serde_json::from_slice(bytes) {
            return self.json(&mut value).then(|| value.to_string());
        }
        let text = String::from_utf8_lossy(bytes);
        let is_pairs = is_form || text.contains('=') && !text.contains(char::is_whitespace);
        // In a body of any other form, or JSON that was cut short, there is no telling where the field's value ends.
        let mentions_one =
            || self.named.iter().any(|name| text.to_ascii_lowercase().contains(&name.to_ascii_lowercase()));
        is_pairs.then(|| self.pairs(&text)).flatten().or_else(|| (!is_form && mentions_one()).then(|| REDACTED.into()))
    }

    /// A tool's output without the named fields, in case it hands a body on, as a value or as text.
    pub(super) fn output(&self, output: Json) -> Json {
        let Ok(mut value) = serde_json::from_str(&output.to_text()) else { return output };
        match (self.json(&mut value), output.is_string()) {
            (false, _) => output,
            (true, false) => Json::from(&value),
            (true, true) => Json::from(value.to_string().as_str()),
        }
    }

    fn json(&self, value: &mut Value) -> bool {
        let mut found = false;
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| found |= self.json(item)),
            Value::Object(fields) => fields.iter_mut().for_each(|(name, field)| {
                if !is_named(name, self.named) {
                    return found |= self.json(field);
                }
                for_each_leaf(field, &mut |leaf| match leaf {
                    Leaf::Key(_) => {}
                    _ => self.learn(&leaf.text()),
                });
                (*field, found) = (REDACTED.into(), true);
            }),
            _ => {}
        }
        found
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
