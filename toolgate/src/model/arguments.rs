//! Reads a call's arguments as compatible servers spell, open and pad them. Text with two readings is left as it is.

use std::borrow::Cow;

use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::tool::parse_strictly;

/// The fields that servers are reported to put a function's arguments in.
const FIELDS: [&str; 4] = ["arguments", "parameters", "input", "args"];

pub(super) fn is_object(text: &str) -> bool {
    text.trim_start().starts_with('{') && serde_json::from_str::<IgnoredAny>(text).is_ok()
}

/// Whether more text could make this one JSON value, or it is one already.
pub(super) fn is_start_of_json(text: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(text)
        .err()
        .is_none_or(|error| error.is_eof())
}

/// What servers send for "no arguments", and also before or after the real ones.
pub(super) fn is_placeholder(text: &str) -> bool {
    let mut marks = text.chars().filter(|character| !character.is_whitespace());
    matches!(
        marks.by_ref().take(5).collect::<String>().as_str(),
        "{}" | "[]" | "\"\"" | "null"
    )
}

pub(super) fn says_nothing(text: &str) -> bool {
    text.trim().is_empty() || is_placeholder(text)
}

/// Takes the arguments out of an object, as text. If several fields have some, it is all of theirs.
pub(super) fn take_from(object: &mut Map<String, Value>) -> String {
    let mut arguments = String::new();
    for field in FIELDS {
        match object.remove(field) {
            None | Some(Value::Null) => {}
            Some(Value::String(text)) if arguments.is_empty() => arguments = text,
            Some(Value::String(text)) => arguments.push_str(&text),
            Some(whole) => arguments.push_str(&whole.to_string()),
        }
    }
    arguments
}

/// The JSON object that this text stands for, if there is exactly one. Nothing that was cut off is completed.
pub(super) fn one_reading(text: &str) -> Option<String> {
    let text = escape_control_characters(without_padding(text));
    let values = serde_json::Deserializer::from_str(&text)
        .into_iter::<&RawValue>()
        .collect::<Result<Vec<_>, _>>()
        .ok()?;
    if values.is_empty() {
        return None;
    }
    let mut real = values
        .iter()
        .map(|value| value.get())
        .filter(|value| !is_placeholder(value));
    let Some(first) = real.next() else {
        return Some("{}".into());
    };
    // A server may send all of the arguments again at the end.
    let parsed = parse_strictly(first).ok()?;
    if !real.all(|again| parse_strictly(again).is_ok_and(|again| again == parsed)) {
        return None;
    }
    match parsed {
        Value::Object(_) => Some(first.to_owned()),
        Value::String(encoded_twice) if is_object(&encoded_twice) => Some(encoded_twice),
        _ => None,
    }
}

/// An object to send back in place of arguments that are not one, which a server would refuse.
pub(super) fn stand_in(arguments: &str) -> Value {
    match arguments.trim() {
        "" => json!({}),
        text => json!({"invalid_arguments": text}),
    }
}

/// Arguments as text that any server takes back.
pub(super) fn echo(arguments: &str) -> Cow<'_, str> {
    if is_object(arguments) {
        arguments.into()
    } else {
        stand_in(arguments).to_string().into()
    }
}

/// Removes white space, a chat template's tokens and a Markdown fence from around the text.
fn without_padding(mut text: &str) -> &str {
    let is_blank = |character: char| {
        character.is_whitespace() || matches!(character, '\u{feff}' | '\u{200b}' | '\0')
    };
    loop {
        text = text.trim_matches(is_blank);
        if let Some(start) = text.rfind('<').filter(|start| is_token(&text[*start..])) {
            text = &text[..start];
        } else if text.starts_with('<')
            && let Some(end) = text.find('>').filter(|end| is_token(&text[..=*end]))
        {
            text = &text[end + 1..];
        } else {
            break;
        }
    }
    match text
        .strip_prefix("```")
        .and_then(|fenced| fenced.strip_suffix("```"))
    {
        Some(fenced) => fenced.strip_prefix("json").unwrap_or(fenced).trim(),
        None => text,
    }
}

/// Such as `<|call|>` or `</tool_call>`.
fn is_token(text: &str) -> bool {
    let Some(inner) = text
        .strip_prefix('<')
        .and_then(|text| text.strip_suffix('>'))
    else {
        return false;
    };
    let is_special = inner.starts_with(['|', '｜']) && !inner.contains([' ', '"', '{', '}']);
    is_special || matches!(inner, "tool_call" | "/tool_call" | "/function" | "/s")
}

/// A line break or a tab inside a string can only mean itself.
fn escape_control_characters(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    let mut in_string = false;
    let mut after_backslash = false;
    for character in text.chars() {
        match character {
            _ if !in_string || after_backslash => escaped.push(character),
            '\n' => escaped.push_str("\\n"),
            '\r' => escaped.push_str("\\r"),
            '\t' => escaped.push_str("\\t"),
            _ => escaped.push(character),
        }
        if character == '"' && !after_backslash {
            in_string = !in_string;
        }
        after_backslash = character == '\\' && !after_backslash;
    }
    escaped
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn objects() -> impl Strategy<Value = String> {
        let text = r#"([a-c{}<>|"\\\n `]|<\|end\|>|```){0,8}"#;
        prop::collection::btree_map(text, text, 1..3).prop_map(|fields| json!(fields).to_string())
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn padding_changes_no_value(
            object in objects(),
            before in prop::sample::select(&["", "{}", "\u{feff}\n", "<tool_call>", "null"][..]),
            after in prop::sample::select(&["", "{ }", "\"\"", " <|call|><|end|>"][..]),
        ) {
            prop_assert_eq!(one_reading(&format!("{before}{object}{after}")), Some(object));
        }

        #[test]
        fn arguments_that_were_cut_off_have_no_reading(object in objects(), before in prop::sample::select(&["", "{}"][..])) {
            for (end, _) in object.char_indices().skip(1) {
                prop_assert_eq!(one_reading(&format!("{before}{}", &object[..end])), None);
            }
        }

        #[test]
        fn two_different_objects_have_no_reading(first in objects(), second in objects()) {
            prop_assert_eq!(one_reading(&format!("{first}{second}")).is_some(), first == second);
        }
    }
}
