//! Finds the credentials in an exchange by the name of their field or header, and keeps them out of the record.

use std::borrow::Cow;

use base64::Engine as _;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;
use url::{Url, form_urlencoded};

use crate::REDACTED;
use crate::record::{Json, Leaf, Secrets, for_each_leaf};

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

/// Remembers the credential in a header, without the scheme before it.
pub(super) fn learn_header(secrets: &Secrets, value: &HeaderValue) {
    let value = String::from_utf8_lossy(value.as_bytes());
    let (scheme, credential) = value.split_once(' ').unwrap_or(("", &value));
    secrets.learn(credential.trim());
    if scheme.eq_ignore_ascii_case("basic")
        && let Ok(pair) = base64::prelude::BASE64_STANDARD.decode(credential.trim())
        && let Some((user, password)) = String::from_utf8_lossy(&pair).split_once(':')
    {
        secrets.learn(if password.is_empty() { user } else { password });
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
                    learn_header(self.secrets, value);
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
