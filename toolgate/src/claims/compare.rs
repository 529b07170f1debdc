//! Finds and compares JSON values as text, so that no number is rounded on the way.

use std::cell::RefCell;
use std::cmp::Ordering;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use serde_json_path::{JsonPath, PathElement};

use crate::record::Json;

const MAX_PATH: usize = 512;
/// Limits on the parts of a path that multiply its work.
const MAX_NESTING: usize = 4;
const MAX_DESCENTS: usize = 2;
const MAX_COMMAS: usize = 8;
const MAX_DEPTH: usize = 128;

/// Why a claim cannot be checked, whatever the evidence.
#[derive(Debug, thiserror::Error)]
pub(super) enum InvalidClaim {
    #[error("the claim is empty: it has no {0}")]
    Missing(&'static str),
    #[error("a bound is not a number")]
    Bound,
    #[error("expected_json_schema is not valid: {0}")]
    Schema(String),
    #[error(
        "a json_path has at most {MAX_PATH} bytes, {MAX_NESTING} filters and parentheses, {MAX_DESCENTS} `..` and \
         {MAX_COMMAS} commas"
    )]
    PathTooComplex,
    #[error("json_path {text:?} is not an RFC 9535 path: {source}")]
    Path {
        text: String,
        source: serde_json_path::ParseError,
    },
}

/// An RFC 9535 path. The leading `$.` may be left out.
pub(super) struct Path {
    pub(super) text: String,
    parsed: Parsed,
}

enum Parsed {
    Rfc9535(JsonPath),
    /// Each step is a key or an index, whichever the value at hand takes.
    Dotted(Vec<String>),
}

impl Path {
    pub(super) fn parse(text: &str) -> Result<Self, InvalidClaim> {
        let text = match text.trim() {
            text if text.starts_with('$') => text.to_owned(),
            text if text.is_empty() || text.starts_with(['[', '.']) => format!("${text}"),
            text => format!("$.{text}"),
        };
        // Filters are counted whether or not they nest, since a bracket in a string would fool a count of depth.
        let count = |part: &str| text.matches(part).count();
        if text.len() > MAX_PATH
            || count("?") + count("(") > MAX_NESTING
            || count("..") > MAX_DESCENTS
            || count(",") > MAX_COMMAS
        {
            return Err(InvalidClaim::PathTooComplex);
        }
        match JsonPath::parse(&text) {
            Ok(parsed) => Ok(Self {
                text,
                parsed: Parsed::Rfc9535(parsed),
            }),
            Err(source) => Err(InvalidClaim::Path { text, source }),
        }
    }

    /// Reads a path as Provably's SDK does, where `a.0.b-c` is `a[0]['b-c']`. One that only RFC 9535 gives a meaning
    /// is read by that.
    pub(super) fn parse_dotted(text: &str) -> Result<Self, InvalidClaim> {
        let text = text.trim();
        if text.len() > MAX_PATH
            || ["[*", "[?", "['", "[\""]
                .iter()
                .any(|part| text.contains(part))
        {
            return Self::parse(text);
        }
        let steps = text
            .strip_prefix('$')
            .unwrap_or(text)
            .split(['.', '[', ']']);
        let steps = steps.map(str::trim).filter(|step| !step.is_empty());
        let steps: Vec<_> = steps.map(str::to_owned).collect();
        Ok(Self {
            text: if steps.is_empty() { "$" } else { text }.to_owned(),
            parsed: Parsed::Dotted(steps),
        })
    }

    pub(super) fn is_root(&self) -> bool {
        self.text == "$"
    }

    /// Whether it can match several values, so that one match may be claimed as a list of one.
    pub(super) fn is_plural(&self) -> bool {
        matches!(self.parsed, Parsed::Rfc9535(_))
            && (self.text.contains(['*', '?', ':', ',']) || self.text.contains(".."))
    }
}

/// The records that paths have been tried on, each parsed once however many claims rest on it.
#[derive(Default)]
pub(super) struct Records {
    /// Keyed by the address of the text, which its entry keeps alive.
    parsed: RefCell<HashMap<usize, (Value, Part)>>,
}

impl Records {
    /// The values that a path matches.
    pub(super) fn find(&self, path: &Path, record: &Json) -> Result<Vec<Json>, serde_json::Error> {
        if path.is_root() {
            return Ok(vec![record.clone()]);
        }
        let mut parsed = self.parsed.borrow_mut();
        let (value, root) = match parsed.entry(record.get().as_ptr().addr()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert((record.decode()?, Part::from(record.clone()))),
        };
        let query = match &path.parsed {
            Parsed::Rfc9535(query) => query,
            Parsed::Dotted(steps) => {
                let found = steps
                    .iter()
                    .try_fold(root, |part, step| part.dotted_child(step));
                return Ok(Vec::from_iter(found.map(|part| part.text.clone())));
            }
        };
        // The path runs on the parsed value, whose numbers may be rounded. So each match is then taken from the text.
        let mut found = Vec::new();
        for location in query.query_located(value).locations() {
            if let Some(part) = location.iter().try_fold(&mut *root, Part::child) {
                found.push(part.text.clone());
            }
        }
        Ok(found)
    }
}

/// JSON text that is split into its children once, when one is first asked for.
#[derive(Deserialize)]
#[serde(from = "Json")]
struct Part {
    text: Json,
    fields: Option<HashMap<String, Part>>,
    items: Option<Vec<Part>>,
}

impl From<Json> for Part {
    fn from(text: Json) -> Self {
        Self {
            text,
            fields: None,
            items: None,
        }
    }
}

impl Part {
    fn dotted_child(&mut self, step: &str) -> Option<&mut Self> {
        if self.text.get().starts_with('[') {
            return self.child(&PathElement::Index(step.parse().ok()?));
        }
        self.child(&PathElement::Name(step))
    }

    fn child(&mut self, step: &PathElement<'_>) -> Option<&mut Self> {
        let Self {
            text,
            fields,
            items,
        } = self;
        match step {
            PathElement::Name(name) => fields
                .get_or_insert_with(|| text.decode().unwrap_or_default())
                .get_mut(*name),
            PathElement::Index(index) => items
                .get_or_insert_with(|| text.decode().unwrap_or_default())
                .get_mut(*index),
        }
    }
}

fn fields(text: &str) -> Option<BTreeMap<String, &RawValue>> {
    serde_json::from_str(text).ok()
}

fn items(text: &str) -> Option<Vec<&RawValue>> {
    serde_json::from_str(text).ok()
}

/// Whether two JSON texts are the same value: `12` is `12.0`, and is not `"12"`.
pub(super) fn same(left: &str, right: &str) -> bool {
    same_within(left, right, MAX_DEPTH)
}

fn same_within(left: &str, right: &str, depth: usize) -> bool {
    let same = |left: &RawValue, right: &RawValue| {
        depth > 0 && same_within(left.get(), right.get(), depth - 1)
    };
    match left.as_bytes().first() {
        _ if left == right => true,
        Some(b'{') => fields(left)
            .zip(fields(right))
            .is_some_and(|(left, right)| {
                left.keys().eq(right.keys())
                    && left
                        .values()
                        .zip(right.values())
                        .all(|(left, right)| same(left, right))
            }),
        Some(b'[') => items(left).zip(items(right)).is_some_and(|(left, right)| {
            left.len() == right.len()
                && left
                    .iter()
                    .zip(right)
                    .all(|(left, right)| same(left, right))
        }),
        Some(b'"') => serde_json::from_str::<String>(left)
            .is_ok_and(|left| serde_json::from_str(right).is_ok_and(|right: String| left == right)),
        _ => Decimal::parse(left).is_some_and(|left| Decimal::parse(right) == Some(left)),
    }
}

/// A number of any size, as `sign × 0.digits × 10^exponent`, without leading or trailing zeros.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Decimal {
    sign: i8,
    exponent: i64,
    digits: String,
}

impl Decimal {
    fn parse(text: &str) -> Option<Self> {
        let (sign, text) = text.strip_prefix('-').map_or((1, text), |text| (-1, text));
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let all = [whole, fraction].concat();
        if whole.is_empty() || !all.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let significant = all.trim_start_matches('0');
        let exponent = i64::from(exponent.parse::<i32>().ok()?) + significant.len() as i64
            - fraction.len() as i64;
        Some(match significant.trim_end_matches('0') {
            "" => Self {
                sign: 0,
                exponent: 0,
                digits: String::new(),
            },
            digits => Self {
                sign,
                exponent,
                digits: digits.to_owned(),
            },
        })
    }

    /// A JSON number, or a string that holds one, as APIs send amounts.
    pub(super) fn read(json: &str) -> Option<Self> {
        Self::parse(json).or_else(|| Self::parse(serde_json::from_str::<String>(json).ok()?.trim()))
    }
}

impl Ord for Decimal {
    fn cmp(&self, other: &Self) -> Ordering {
        let size = (self.exponent, &self.digits).cmp(&(other.exponent, &other.digits));
        self.sign
            .cmp(&other.sign)
            .then(if self.sign < 0 { size.reverse() } else { size })
    }
}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn values_are_compared_exactly_and_not_by_spelling() {
        for (left, right) in [
            ("12", "12.0"),
            ("1.2e1", "12"),
            ("-0", "0.0"),
            (r#"{"a":[1],"b":"é"}"#, r#"{"b": "\u00e9", "a": [1.0]}"#),
        ] {
            assert!(same(left, right), "{left} {right}");
        }
        for (left, right) in [
            ("9007199254740993", "9007199254740992"),
            ("1e30", "1000000000000000000000000000001"),
            ("12", "\"12\""),
            ("[1]", "[1,1]"),
            ("null", "0"),
        ] {
            assert!(!same(left, right) && !same(right, left), "{left} {right}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn decimals_order_as_floats_do(left: f64, right: f64) {
            let read = |number: f64| Decimal::read(&serde_json::to_string(&number).unwrap()).unwrap();
            prop_assert_eq!(read(left).partial_cmp(&read(right)), left.partial_cmp(&right));
        }
    }

    #[test]
    fn below_the_limit_of_depth_only_the_same_text_matches() {
        let nested = |depth, inner| format!("{}{inner}{}", "[".repeat(depth), "]".repeat(depth));
        assert!(same(&nested(MAX_DEPTH, "1"), &nested(MAX_DEPTH, "1.0")));
        assert!(!same(
            &nested(MAX_DEPTH + 1, "1"),
            &nested(MAX_DEPTH + 1, "1.0")
        ));
        assert!(same(&nested(100_000, "1"), &nested(100_000, "1")));
    }
}
