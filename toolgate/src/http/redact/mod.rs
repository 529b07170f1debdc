//! Finds the credentials in an exchange by the name of their field or header, and keeps them out of the record.
//!
//! Their values are then looked for elsewhere, and who chose a value decides how far. One that the application chose is
//! erased from the whole run. One that a server or the model chose is erased from this client's record only, since they
//! could otherwise erase any text from what the model reads.

mod json;
mod names;
mod output;
mod traffic;

use std::borrow::Cow;

use ::http::header::{CONTENT_TYPE, COOKIE, HeaderMap, HeaderName, HeaderValue, SET_COOKIE};
use base64::Engine as _;
use serde::de::IgnoredAny;
use url::{Url, form_urlencoded};

pub(super) use self::names::{is_credential_name, is_named, is_secret_header};
pub(crate) use self::output::CredentialFields;
pub(super) use self::traffic::CallTraffic;
use super::Client;
use super::config::Peer;
use crate::REDACTED;
use crate::record::{Json, Secrets};

/// A shorter cookie without a digit is taken for a setting, and a shorter JSON `token` for a word or a symbol.
const MIN_TOKEN: usize = 16;

/// Who wrote the part of an exchange that is being read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Author {
    /// The code that made the request. It may be passing on what it got from others.
    Caller,
    /// A response, a request that follows a redirect, a confined program's request, or a model's conversation.
    Server,
}

/// What a body's `Content-Type` says that it is.
#[derive(Clone, Copy, PartialEq, Default)]
pub(super) enum BodyKind {
    Form,
    #[default]
    Other,
}

impl BodyKind {
    pub(super) fn of(headers: &HeaderMap) -> Self {
        const FORM: &[u8] = b"application/x-www-form-urlencoded";
        let start = headers
            .get(CONTENT_TYPE)
            .and_then(|value| value.as_bytes().get(..FORM.len()));
        if start.is_some_and(|start| start.eq_ignore_ascii_case(FORM)) {
            Self::Form
        } else {
            Self::Other
        }
    }
}

/// The secret values in a header whose name says that it has some.
pub(super) fn secrets_in_header(name: &HeaderName, value: &HeaderValue) -> Vec<String> {
    let value = String::from_utf8_lossy(value.as_bytes());
    if name == COOKIE || name == SET_COOKIE {
        return cookies(name, &value)
            .map(|(_, value)| value.to_owned())
            .collect();
    }
    let (scheme, credential) = value.split_once(' ').unwrap_or(("", &value));
    let mut secrets = vec![credential.trim().to_owned()];
    if scheme.eq_ignore_ascii_case("basic")
        && let Ok(pair) = base64::prelude::BASE64_STANDARD.decode(credential.trim())
        && let Some((user, password)) = String::from_utf8_lossy(&pair).split_once(':')
    {
        secrets.push(if password.is_empty() { user } else { password }.to_owned());
    }
    secrets
}

/// The names and values of the cookies that may be secret. `zone=Europe/London` is not.
fn cookies<'a>(
    header: &HeaderName,
    text: &'a str,
) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
    // After the first, a server's pairs are the cookie's attributes.
    let count = if header == SET_COOKIE { 1 } else { usize::MAX };
    let is_sent = header == COOKIE;
    let pairs = text
        .split(';')
        .take(count)
        .filter_map(|cookie| cookie.trim().split_once('='));
    pairs.filter(move |(_, value)| {
        is_sent || value.len() >= MIN_TOKEN || value.contains(|c: char| c.is_ascii_digit())
    })
}

/// Removes one client's secrets from what is recorded of an exchange.
pub(super) struct Redactor<'a> {
    /// The run's.
    pub(super) secrets: &'a Secrets,
    pub(super) client: &'a Client,
    /// `None` outside a tool's call.
    pub(super) traffic: Option<&'a CallTraffic>,
    pub(super) author: Author,
}

impl Redactor<'_> {
    fn is_the_applications(&self, value: &str) -> bool {
        self.author == Author::Caller
            && !self.secrets.some_client_knows(value)
            && !self
                .traffic
                .is_some_and(|traffic| traffic.came_from_outside(value))
    }

    /// Looks for the value of this field or header from now on.
    fn learn(&self, name: &str, value: &str) {
        // `?key=customers` must not erase the word, unless the client says that this field is secret.
        let is_plain_word = Secrets::is_word(value) && !self.is_named(name);
        if is_plain_word || value.len() < crate::MIN_SECRET || self.secrets.knows(value) {
            return;
        }
        if self.is_the_applications(value) {
            self.secrets.learn(value);
        } else {
            self.secrets.learn_for_client(self.client.id, value);
        }
    }

    fn is_named(&self, name: &str) -> bool {
        is_named(name, &self.client.secret_fields)
    }

    /// Where to note a secret field, so that it is also taken out of the tool's output.
    fn output(&self) -> Option<&CallTraffic> {
        if self.client.peer == Peer::Mcp {
            None
        } else {
            self.traffic
        }
    }

    /// Whether this name in a query or a form is a secret's.
    pub(super) fn is_secret_field(&self, name: &str) -> bool {
        names::is_secret_in_query(innermost(name)) || self.is_named(innermost(name))
    }

    pub(super) fn learn_from_headers(&self, headers: &HeaderMap) {
        for (name, value) in headers {
            if name == COOKIE {
                self.cookies_sent(&String::from_utf8_lossy(value.as_bytes()));
            } else if value.is_sensitive() || is_secret_header(name, &self.client.secret_fields) {
                for secret in secrets_in_header(name, value) {
                    self.learn(name.as_str(), &secret);
                }
            }
        }
    }

    /// A server chose each cookie once, if perhaps in another run, so none counts as the application's.
    fn cookies_sent(&self, header: &str) {
        for (name, value) in cookies(&COOKIE, header).filter(|(_, value)| !Secrets::is_word(value))
        {
            if value.len() >= crate::MIN_SECRET
                && let Some(output) = self.output()
            {
                output.add_pair(name, value);
            }
            self.secrets.learn_for_client(self.client.id, value);
        }
    }

    /// The URL as it is recorded. Its secrets are looked for from now on.
    pub(super) fn url(&self, url: &Url) -> String {
        self.secrets
            .learn_webhook(url.as_str(), |token| self.is_the_applications(token));
        let query = url.query().and_then(|query| self.pairs(query, None));
        let has_user = !url.username().is_empty() || url.password().is_some();
        let mut shown = url.clone();
        if has_user {
            _ = shown.set_username("REDACTED");
            _ = shown.set_password(None);
        }
        if let Some(query) = &query {
            shown.set_query(Some(query));
        }
        shown.set_fragment(None);
        let mut shown = self
            .secrets
            .scrub_text(self.secrets.mask_path(shown.as_str()).into_owned());
        // No server gets to hide from the record which host a request went to.
        if let Some(own) = self.secrets.of_client(self.client.id)
            && let Some((path, _)) = shown.match_indices('/').nth(2)
        {
            let path = shown.split_off(path);
            shown += &own.scrub_text(path);
        }
        shown
    }

    /// A query or form without its secret values, if it has any. Credentials among them are noted in `output`.
    fn pairs(&self, text: &str, output: Option<&CallTraffic>) -> Option<String> {
        if text
            .split('&')
            .all(|pair| self.secret_in_pair(pair).is_none())
        {
            return None;
        }
        let mut clean = Vec::new();
        for pair in text.split('&') {
            let Some((name, secret)) = self.secret_in_pair(pair) else {
                clean.push(pair.to_owned());
                continue;
            };
            let (written_name, written_secret) = pair.split_once('=').unwrap_or((pair, ""));
            self.learn(&name, &secret);
            // The caller may have percent-encoded it in a way of its own.
            if self.secrets.knows(&secret) {
                self.secrets.learn(written_secret);
            }
            if let Some(output) = output
                && (is_credential_name(&name) || self.is_named(&name))
            {
                output.add_pair(written_name, written_secret);
            }
            clean.push(format!("{written_name}={REDACTED}"));
        }
        Some(clean.join("&"))
    }

    /// The decoded name and value of a `name=value`, if it is a secret's.
    fn secret_in_pair(&self, pair: &str) -> Option<(String, String)> {
        let (name, value) = form_urlencoded::parse(pair.as_bytes()).next()?;
        if value.is_empty() || !self.is_secret_field(&name) {
            return None;
        }
        Some((innermost(&name).to_owned(), value.into_owned()))
    }

    /// The body as it is recorded, which is borrowed only if it has no secret. Its secrets are looked for from now on.
    pub(super) fn body<'b>(&self, bytes: &'b [u8], kind: BodyKind) -> Cow<'b, [u8]> {
        let mut clean = self
            .fields(bytes, kind)
            .map_or(Cow::Borrowed(bytes), Cow::Owned);
        let own = self.secrets.of_client(self.client.id);
        for secrets in std::iter::once(self.secrets).chain(own.as_deref()) {
            if !secrets.occurs_in(&clean) {
                continue;
            }
            let json = std::str::from_utf8(&clean)
                .ok()
                .and_then(|text| Json::parse(text).ok());
            clean = Cow::Owned(match json {
                Some(json) => secrets.scrub_json(json).get().into(),
                None => secrets.scrub(&clean).into_owned(),
            });
        }
        clean
    }

    pub(super) fn text(&self, text: String) -> String {
        let text = self.secrets.scrub_text(text);
        match self.secrets.of_client(self.client.id) {
            Some(own) => own.scrub_text(text),
            None => text,
        }
    }

    /// Whether these bytes hold a value that is known to be secret.
    pub(super) fn finds_value_in(&self, bytes: &[u8]) -> bool {
        self.secrets.occurs_in(bytes)
            || self
                .secrets
                .of_client(self.client.id)
                .is_some_and(|own| own.occurs_in(bytes))
    }

    /// Whether this part of a body holds such a value, or a secret field.
    pub(super) fn finds_secret_in(&self, bytes: &[u8], kind: BodyKind) -> bool {
        self.fields(bytes, kind).is_some() || self.finds_value_in(bytes)
    }

    /// A body without its secret fields, if it has any.
    fn fields(&self, bytes: &[u8], kind: BodyKind) -> Option<Vec<u8>> {
        let is_form = kind == BodyKind::Form;
        // The content type may be missing or wrong, either way round.
        let starts_as_json = matches!(bytes.trim_ascii_start().first(), Some(b'{' | b'[' | b'"'));
        let looks_like_a_form =
            || !bytes.trim_ascii().iter().any(u8::is_ascii_whitespace) && bytes.contains(&b'=');
        let mut clean = json::redact(bytes, |field| self.is_secret_json(field));
        if !starts_as_json && (is_form || looks_like_a_form()) {
            let text = String::from_utf8_lossy(clean.as_deref().unwrap_or(bytes).trim_ascii());
            if let Some(form) = self.pairs(&text, self.output()) {
                clean = Some(form.into_bytes());
            }
            if is_form || clean.is_some() {
                return clean;
            }
        }
        let named = &self.client.secret_fields;
        if named.is_empty() || serde_json::from_slice::<IgnoredAny>(bytes).is_ok() {
            return clean;
        }
        // In a body of any other form there is no telling where a named field's value ends.
        let text = String::from_utf8_lossy(bytes).to_ascii_lowercase();
        let mentions_one = named
            .iter()
            .any(|name| text.contains(&name.to_ascii_lowercase()));
        if mentions_one {
            Some(REDACTED.into())
        } else {
            clean
        }
    }

    /// Whether a JSON field is secret. If so, its value is looked for from now on.
    fn is_secret_json(&self, field: &json::Field<'_>) -> bool {
        let name = &*field.name;
        if self.is_named(name) {
            for value in field.scalars() {
                self.learn(name, &value);
            }
            return true;
        }
        if !names::may_hold_credential(name) {
            return false;
        }
        // An object under such a name is a schema or a group of settings, and a flag says that there is a secret.
        let mut is_secret = false;
        for value in field.values() {
            let could_be_one =
                !value.is_empty() && (!field.is_list() || names::is_one_word(&value));
            let is_credential = is_credential_name(name) && could_be_one
                || names::repeats_secret_header(name, &value);
            let is_token = name.eq_ignore_ascii_case("token") && value.len() >= MIN_TOKEN;
            if is_credential || is_token {
                is_secret = true;
                self.learn(name, &value);
            }
            // A bare `token` may be the cursor of the next page, which the model needs.
            if is_credential && let Some(output) = self.output() {
                output.add_json_field(name, &value);
            }
        }
        is_secret
    }
}

/// `user[password]` is how forms spell a nested field.
fn innermost(name: &str) -> &str {
    name.rsplit('[')
        .next()
        .unwrap_or(name)
        .trim_end_matches(']')
}
