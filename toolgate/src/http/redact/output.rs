//! Takes the values of credential fields out of any tool's output, such as a row of a database.
//!
//! It looks only at what is JSON: the output, and a string that is a whole object or list, and a line that is one or
//! is a whole field. In other text a third party could open a field, and so erase what follows it.

use serde::de::IgnoredAny;

use super::names::{is_credential_name, is_one_word, may_hold_credential, repeats_secret_header};
use super::{MIN_TOKEN, json};
use crate::REDACTED;
use crate::record::Json;
use crate::tool::Definition;

/// A shorter number is a flag or a count, as in `"has_password": 1`.
const MIN_DIGITS: usize = 4;

/// The credential fields of one tool's results.
#[derive(Clone, Copy)]
pub(crate) struct CredentialFields<'a>(pub(crate) &'a Definition);

impl CredentialFields<'_> {
    pub(crate) fn remove_from_output(self, output: Json) -> Json {
        if !self.may_be_in(output.get()) {
            return output;
        }
        match self.clean_json(output.get()) {
            Some(clean) => Json::parse(&clean).unwrap_or_else(|_| Json::from(clean.as_str())),
            None => output,
        }
    }

    pub(crate) fn remove_from_error(self, error: String) -> String {
        if !self.may_be_in(&error) {
            return error;
        }
        self.clean_text(&error).unwrap_or(error)
    }

    /// A quick look, which is all that most outputs cost.
    fn may_be_in(self, text: &str) -> bool {
        let mut has_name = false;
        json::redact(text.as_bytes(), |field| {
            has_name |= may_hold_credential(&field.name);
            false
        });
        has_name && !self.0.spec().reveals_credentials
    }

    /// `written` is the field's value, as a JSON string or number.
    fn is_credential(self, name: &str, written: &str) -> bool {
        if !may_hold_credential(name) {
            return false;
        }
        let value = written.trim_matches('"');
        let length = value.len();
        if repeats_secret_header(name, value) {
            return true;
        }
        if is_credential_name(name) {
            let is_string = written.starts_with('"');
            let shortest = if is_string { 1 } else { MIN_DIGITS };
            return length >= shortest;
        }
        // A tool that takes a `token` gives the cursor of its next page, which the model needs.
        let is_cursor = || self.0.spec().parameters["properties"].get(name).is_some();
        name.eq_ignore_ascii_case("token") && length >= MIN_TOKEN && !is_cursor()
    }

    /// The same for an item of the field's list.
    fn is_listed_credential(self, name: &str, item: &str) -> bool {
        is_credential_name(name) && is_one_word(item) || repeats_secret_header(name, item)
    }

    /// Valid JSON without its credentials, if it has any. Every byte outside the strings that held one stays.
    fn clean_json(self, json: &str) -> Option<String> {
        let mut clean = String::with_capacity(json.len());
        let mut rest = json;
        let mut previous = String::new();
        // The name of the field whose list this is, while its items are strings and numbers.
        let mut list: Option<String> = None;
        while let Some(start) = rest.find(|c: char| c == '"' || c == '-' || c.is_ascii_digit()) {
            let (between, from_value) = rest.split_at(start);
            let mut values =
                serde_json::Deserializer::from_str(from_value).into_iter::<IgnoredAny>();
            values.next()?.ok()?;
            let (written, after) = from_value.split_at(values.byte_offset());
            let text: String = serde_json::from_str(written).unwrap_or_default();

            let punctuation = between.trim();
            if punctuation.strip_prefix(':').map(str::trim) == Some("[") {
                list = Some(previous.clone());
            } else if punctuation != "," {
                list = None;
            }
            let is_credential = match &list {
                Some(name) => self.is_listed_credential(name, &text),
                None => punctuation == ":" && self.is_credential(&previous, written),
            };

            clean.push_str(between);
            if is_credential {
                clean.push_str(Json::from(REDACTED).get());
            } else if let Some(inner) = self.clean_text(&text) {
                clean.push_str(Json::from(inner.as_str()).get());
            } else {
                clean.push_str(written);
            }
            previous = text;
            rest = after;
        }
        clean.push_str(rest);
        (clean != json).then_some(clean)
    }

    fn clean_text(self, text: &str) -> Option<String> {
        if !text.contains('"') {
            return None;
        }
        if is_object_or_list(text) {
            return self.clean_json(text);
        }
        let mut clean = String::with_capacity(text.len());
        for line in text.split_inclusive('\n') {
            let cleaned =
                (is_object_or_list(line) || is_field(line)).then(|| self.clean_json(line));
            clean.push_str(cleaned.flatten().as_deref().unwrap_or(line));
        }
        (clean != text).then_some(clean)
    }
}

fn is_object_or_list(text: &str) -> bool {
    text.trim_start().starts_with(['{', '[']) && serde_json::from_str::<IgnoredAny>(text).is_ok()
}

/// Whether it is one field, as a line of pretty-printed JSON is.
fn is_field(line: &str) -> bool {
    let field = line.trim().trim_end_matches(',');
    field.starts_with('"') && is_object_or_list(&format!("{{{field}}}"))
}
