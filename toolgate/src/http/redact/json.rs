//! Replaces the values of JSON fields in place, and leaves every other byte as it is.
//!
//! Parsing and printing a body would reorder its keys and round its numbers. It would also miss JSON that is cut short,
//! comes line by line, or stands escaped inside a string. So a field is found by the `":` that ends its name.

use std::borrow::Cow;

use serde_json::Value;

use crate::REDACTED;
use crate::record::{Leaf, for_each_leaf};

/// The longest name that is recognised, in bytes.
const MAX_NAME: usize = 256;
/// The backslashes before a quote in plain JSON, and in JSON that is one, two or three strings deep.
const ESCAPES: [usize; 4] = [0, 1, 3, 7];

/// A field that was found in a text.
pub(super) struct Field<'a> {
    pub(super) name: Cow<'a, str>,
    /// The text from the start of its value on.
    rest: &'a [u8],
    /// How many backslashes stand before each of its quotes.
    escapes: usize,
}

/// The text with the marker in place of each value that `is_secret` picks, if it picks any.
pub(super) fn redact(
    text: &[u8],
    mut is_secret: impl FnMut(&Field<'_>) -> bool,
) -> Option<Vec<u8>> {
    let mut clean = Vec::new();
    let mut from = 0;
    for colon in memchr::memchr_iter(b':', text) {
        if colon < from {
            continue;
        }
        let Some(field) = Field::around(&text[from..colon], &text[colon + 1..]) else {
            continue;
        };
        if !is_secret(&field) {
            continue;
        }
        let length = field.value_length();
        if length == 0 {
            continue;
        }
        let start = text.len() - field.rest.len();
        let quote = "\\".repeat(field.escapes) + "\"";
        clean.extend_from_slice(&text[from..start]);
        clean.extend_from_slice(format!("{quote}{REDACTED}{quote}").as_bytes());
        from = start + length;
    }
    if from == 0 {
        return None;
    }
    clean.extend_from_slice(&text[from..]);
    Some(clean)
}

impl<'a> Field<'a> {
    /// The field whose colon stands between these two texts, if that is a field's colon.
    fn around(before: &'a [u8], after: &'a [u8]) -> Option<Self> {
        let before = before.trim_ascii_end().strip_suffix(b"\"")?;
        let escapes = trailing_backslashes(before);
        if !ESCAPES.contains(&escapes) {
            return None;
        }
        let before = &before[..before.len() - escapes];
        let length = before
            .iter()
            .rev()
            .take(MAX_NAME + 1)
            .position(|byte| *byte == b'"')?;
        let name = std::str::from_utf8(&before[before.len() - length..]).ok()?;
        Some(Self {
            name: unescape(name, escapes + 1),
            rest: after.trim_ascii_start(),
            escapes,
        })
    }

    /// Its value, if that is a string or a number.
    pub(super) fn scalar(&self) -> Option<Cow<'a, str>> {
        if let Some((content, _)) = self.string_at(self.rest) {
            let content = String::from_utf8_lossy(content);
            return Some(Cow::Owned(
                unescape(&content, self.escapes + 1).into_owned(),
            ));
        }
        let is_number = self.rest.first().is_some_and(u8::is_ascii_digit);
        is_number.then(|| String::from_utf8_lossy(&self.rest[..self.value_length()]))
    }

    pub(super) fn is_list(&self) -> bool {
        self.rest.starts_with(b"[")
    }

    /// Its string or number, or else the items of a list that has only strings.
    pub(super) fn values(&self) -> Vec<String> {
        if !self.is_list() {
            return self.scalar().map(Cow::into_owned).into_iter().collect();
        }
        let written = String::from_utf8_lossy(&self.rest[..self.value_length()]);
        serde_json::from_str(&unescape(&written, self.escapes)).unwrap_or_default()
    }

    /// The strings and numbers in its value, at any depth.
    pub(super) fn scalars(&self) -> Vec<String> {
        if let Some(scalar) = self.scalar() {
            return vec![scalar.into_owned()];
        }
        let written = String::from_utf8_lossy(&self.rest[..self.value_length()]);
        let value: Value =
            serde_json::from_str(&unescape(&written, self.escapes)).unwrap_or_default();
        let mut scalars = Vec::new();
        for_each_leaf(&value, &mut |leaf| {
            if matches!(leaf, Leaf::Text(_) | Leaf::Number(_)) {
                scalars.push(leaf.text().into_owned());
            }
        });
        scalars
    }

    /// A value that is cut short ends where the text does, or the string that holds it.
    fn value_length(&self) -> usize {
        if let Some((_, length)) = self.string_at(self.rest) {
            return length;
        }
        if !matches!(self.rest.first(), Some(b'{' | b'[')) {
            return self
                .rest
                .iter()
                .take_while(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte))
                .count();
        }
        let mut depth = 0;
        let mut at = 0;
        while let Some(byte) = self.rest.get(at) {
            if let Some((_, length)) = self.string_at(&self.rest[at..]) {
                at += length;
                continue;
            }
            match byte {
                b'{' | b'[' => depth += 1,
                b'}' | b']' if depth == 1 => return at + 1,
                b'}' | b']' => depth -= 1,
                b'"' => return at - trailing_backslashes(&self.rest[..at]),
                _ => {}
            }
            at += 1;
        }
        at
    }

    /// The content of the string that `text` starts with, if it does, and the length of that string with its quotes.
    fn string_at(&self, text: &'a [u8]) -> Option<(&'a [u8], usize)> {
        let quote = self.escapes + 1;
        let (opening, content) = text.split_at_checked(quote)?;
        if trailing_backslashes(opening.strip_suffix(b"\"")?) != self.escapes {
            return None;
        }
        for at in memchr::memchr_iter(b'"', content) {
            // Each backslash of this JSON's own is written as `quote` of them.
            let backslashes = trailing_backslashes(&content[..at]);
            if backslashes % (2 * quote) == self.escapes {
                return Some((&content[..at - self.escapes], quote + at + 1));
            }
            let ends_the_outer_string = backslashes % quote != self.escapes;
            if ends_the_outer_string {
                return Some((&content[..at - backslashes], quote + at - backslashes));
            }
        }
        Some((content, text.len()))
    }
}

fn trailing_backslashes(text: &[u8]) -> usize {
    text.iter().rev().take_while(|byte| **byte == b'\\').count()
}

/// Undoes JSON's escapes once for each string around the text. Each of them doubled its `backslashes`.
fn unescape(text: &str, mut backslashes: usize) -> Cow<'_, str> {
    let mut text = Cow::Borrowed(text);
    while backslashes > 0 && text.contains('\\') {
        let Ok(plainer) = serde_json::from_str(&format!("\"{text}\"")) else {
            break;
        };
        text = Cow::Owned(plainer);
        backslashes /= 2;
    }
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn value() -> impl Strategy<Value = Value> {
        let scalar = prop_oneof![
            "[\"\\\\:{}\\[\\], a\né]{0,6}".prop_map(Value::from),
            any::<i32>().prop_map(Value::from),
            Just(Value::Null),
        ];
        scalar.prop_recursive(3, 16, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec(("pin|other|", inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    /// What a parser gives.
    fn without_pins(value: &Value) -> Value {
        match value {
            Value::Array(items) => items.iter().map(without_pins).collect(),
            Value::Object(fields) => fields
                .iter()
                .map(|(name, field)| {
                    (
                        name.clone(),
                        if name == "pin" {
                            json!(REDACTED)
                        } else {
                            without_pins(field)
                        },
                    )
                })
                .collect(),
            scalar => scalar.clone(),
        }
    }

    fn redacted(text: &[u8]) -> Vec<u8> {
        redact(text, |field| field.name == "pin").unwrap_or_else(|| text.to_vec())
    }

    #[test]
    fn a_fields_values_are_read_without_their_escapes() {
        let plain = r#"{"p\u0069n": {"a": ["x\"y", 12, true]}}"#;
        for text in [plain.to_owned(), json!(plain).to_string()] {
            let mut found = Vec::new();
            redact(text.as_bytes(), |field| {
                found.push((field.name.to_string(), field.scalars()));
                true
            });
            assert_eq!(
                found,
                [("pin".to_owned(), vec!["x\"y".to_owned(), "12".to_owned()])]
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, ..crate::seeded() })]

        #[test]
        fn it_agrees_with_a_parser_at_every_depth_of_escaping(value in value(), depth in 0..=3_usize) {
            let nested = |value: &Value| (0..depth).fold(value.to_string(), |text, _| json!(text).to_string());
            prop_assert_eq!(String::from_utf8(redacted(nested(&value).as_bytes())).unwrap(), nested(&without_pins(&value)));
        }

        #[test]
        fn json_that_was_cut_short_leaves_the_string_around_it_whole(value in value(), cut in any::<prop::sample::Index>()) {
            let text = value.to_string();
            let text = &text.as_bytes()[..cut.index(text.len())];
            redacted(text);
            let outer = json!([String::from_utf8_lossy(text), "next"]).to_string();
            let outer: Value = serde_json::from_slice(&redacted(outer.as_bytes())).unwrap();
            prop_assert_eq!(&outer[1], "next");
        }
    }
}
