//! The `response_hash` column: SHA-256 of a value as Python's `json.dumps(value, sort_keys=True)` spells it.

use std::collections::BTreeMap;
use std::fmt::Write as _;

use serde::de::Error as _;
use serde_json::value::RawValue;

use crate::record::Digest;

const MAX_DEPTH: usize = 128;

pub(super) fn response_hash(json: &str) -> serde_json::Result<Digest> {
    let mut spelt = String::with_capacity(json.len());
    spell(serde_json::from_str(json)?, 0, &mut spelt)?;
    Ok(Digest::of(spelt.as_bytes()))
}

/// Values stay text until they are spelt, since Python's whole numbers have no limit.
fn spell(value: &RawValue, depth: usize, out: &mut String) -> serde_json::Result<()> {
    if depth > MAX_DEPTH {
        return Err(serde_json::Error::custom(format_args!(
            "it nests deeper than the limit of {MAX_DEPTH}"
        )));
    }
    let text = value.get();
    match text.as_bytes().first() {
        Some(b'{') => {
            out.push('{');
            for (index, (key, value)) in serde_json::from_str::<BTreeMap<String, _>>(text)?
                .into_iter()
                .enumerate()
            {
                out.push_str(if index == 0 { "" } else { ", " });
                spell_text(&key, out)?;
                out.push_str(": ");
                spell(value, depth + 1, out)?;
            }
            out.push('}');
        }
        Some(b'[') => {
            out.push('[');
            for (index, value) in serde_json::from_str::<Vec<_>>(text)?
                .into_iter()
                .enumerate()
            {
                out.push_str(if index == 0 { "" } else { ", " });
                spell(value, depth + 1, out)?;
            }
            out.push(']');
        }
        Some(b'"') => spell_text(&serde_json::from_str::<String>(text)?, out)?,
        Some(b'-' | b'0'..=b'9') if text.contains(['.', 'e', 'E']) => {
            out.push_str(&spell_float(
                text.parse().map_err(serde_json::Error::custom)?,
            ));
        }
        _ => out.push_str(if text == "-0" { "0" } else { text }),
    }
    Ok(())
}

fn spell_text(text: &str, out: &mut String) -> serde_json::Result<()> {
    for c in serde_json::to_string(text)?.chars() {
        match c {
            ' '..='~' => out.push(c),
            _ => {
                for unit in c.encode_utf16(&mut [0; 2]) {
                    _ = write!(out, "\\u{unit:04x}");
                }
            }
        }
    }
    Ok(())
}

/// Rust's `Debug` turns to an exponent where Python does, but writes it with no sign or padding.
fn spell_float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    match text
        .split_once('e')
        .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)))
    {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash(json: &str) -> String {
        response_hash(json).unwrap().to_string()
    }

    #[test]
    fn matches_provablys_vectors() {
        assert_eq!(
            hash(r#"{"ok":true}"#),
            "6bc0da1f42f96fc37b8bd7ed20ba57606d2a0da5cda2b135c7854fbdc985b8a3"
        );
        assert_eq!(
            hash(r#"{"c":[1,null,true],"a":"é","b":1.00}"#),
            "2dcee044e9a6747909e2919bac40d4cdba0b29b9749b741c8c5612b4c0bd4f73"
        );
    }

    #[test]
    fn spells_numbers_and_text_as_python_does() {
        let json = r#"[1E16,1e15,0.00001,0.0001,-0,-0.0,1.5e300,1e999,123456789012345678901234567890,"🦀\u007f\/\n"]"#;
        let python = r#"[1e+16, 1000000000000000.0, 1e-05, 0.0001, 0, -0.0, 1.5e+300, Infinity, 123456789012345678901234567890, "\ud83e\udd80\u007f/\n"]"#;
        assert_eq!(hash(json), Digest::of(python.as_bytes()).to_string());
        assert!(response_hash(&format!("{}{}", "[".repeat(5000), "]".repeat(5000))).is_err());
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_spelling_is_ascii_and_means_the_same(key: String, text: String, number in proptest::num::f64::NORMAL) {
            let value = serde_json::json!({key: [text, number]});
            let mut spelt = String::new();
            spell(&serde_json::value::to_raw_value(&value).unwrap(), 0, &mut spelt).unwrap();
            proptest::prop_assert!(spelt.is_ascii());
            proptest::prop_assert_eq!(serde_json::from_str::<serde_json::Value>(&spelt).unwrap(), value);
        }
    }

    #[test]
    fn evidence_past_the_limit_of_depth_is_refused() {
        let nested = |depth| format!("{}1{}", "[".repeat(depth), "]".repeat(depth));
        assert!(response_hash(&nested(MAX_DEPTH)).is_ok());
        assert!(
            response_hash(&nested(MAX_DEPTH + 1))
                .unwrap_err()
                .to_string()
                .contains("limit of 128")
        );
    }
}
