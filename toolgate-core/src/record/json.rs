//! JSON that is kept as text, so that it is encoded once and its numbers stay exact.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use serde_json::{Number, Value};

use super::parse_amount;

/// Valid JSON text on one line, cheap to clone.
#[derive(Clone, Serialize)]
pub struct Json(Arc<Box<RawValue>>);

impl Json {
    /// Encodes a value.
    pub fn encode<T: Serialize + ?Sized>(value: &T) -> serde_json::Result<Self> {
        Self::from_raw(serde_json::value::to_raw_value(value)?)
    }

    /// Checks that `text` is JSON, and keeps it.
    pub fn parse(text: &str) -> serde_json::Result<Self> {
        Self::from_raw(serde_json::from_str(text)?)
    }

    fn from_raw(raw: Box<RawValue>) -> serde_json::Result<Self> {
        // In valid JSON a line break is only ever white space, and an exported run has one event per line.
        Ok(Self(
            match memchr::memchr2(b'\n', b'\r', raw.get().as_bytes()) {
                None => raw.into(),
                Some(_) => RawValue::from_string(raw.get().replace(['\n', '\r'], " "))?.into(),
            },
        ))
    }

    /// The JSON text.
    pub fn get(&self) -> &str {
        self.0.get()
    }

    /// Decodes it.
    pub fn decode<'a, T: Deserialize<'a>>(&'a self) -> serde_json::Result<T> {
        serde_json::from_str(self.get())
    }

    /// The content of a string, or the JSON text of anything else.
    pub fn to_text(&self) -> Cow<'_, str> {
        match self.is_string().then(|| self.decode::<String>()) {
            Some(Ok(text)) => Cow::Owned(text),
            _ => Cow::Borrowed(self.get()),
        }
    }

    /// Whether it is a JSON string.
    pub fn is_string(&self) -> bool {
        self.get().starts_with('"')
    }
}

impl Default for Json {
    fn default() -> Self {
        Self(RawValue::NULL.to_owned().into())
    }
}

impl From<&Value> for Json {
    fn from(value: &Value) -> Self {
        Self::encode(value).expect("a JSON value always encodes")
    }
}

impl From<&str> for Json {
    /// A JSON string with this content.
    fn from(text: &str) -> Self {
        Self::encode(text).expect("a string always encodes")
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_raw(Box::<RawValue>::deserialize(deserializer)?)
            .map_err(serde::de::Error::custom)
    }
}

impl PartialEq for Json {
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}

impl fmt::Debug for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.get())
    }
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.get())
    }
}

/// A piece of a JSON value that says something.
#[derive(Debug, Clone, Copy)]
pub enum Leaf<'a> {
    /// The name of a field.
    Key(&'a str),
    /// A string.
    Text(&'a str),
    /// A number.
    Number(&'a Number),
    /// A boolean.
    Flag(bool),
}

impl<'a> Leaf<'a> {
    /// Its plain spelling, in which `12`, `12.0` and `"12"` agree.
    pub fn text(self) -> Cow<'a, str> {
        match self {
            Self::Key(text) | Self::Text(text) => Cow::Borrowed(text),
            Self::Number(number) => Cow::Owned(match number.as_f64() {
                Some(float) if number.is_f64() => float.to_string(),
                _ => number.to_string(),
            }),
            Self::Flag(flag) => Cow::Borrowed(if flag { "true" } else { "false" }),
        }
    }
}

/// Visits every key and every value that is not null, at any depth.
pub fn for_each_leaf<'a>(value: &'a Value, visit: &mut impl FnMut(Leaf<'a>)) {
    match value {
        Value::Null => {}
        Value::Bool(flag) => visit(Leaf::Flag(*flag)),
        Value::Number(number) => visit(Leaf::Number(number)),
        Value::String(text) => visit(Leaf::Text(text)),
        Value::Array(items) => items.iter().for_each(|item| for_each_leaf(item, visit)),
        Value::Object(fields) => fields.iter().for_each(|(key, field)| {
            visit(Leaf::Key(key));
            for_each_leaf(field, visit);
        }),
    }
}

/// Whether two values are equal, where `40` and `40.0` are. A model that repeats a call may spell it either way.
pub fn is_same_value(left: &Value, right: &Value) -> bool {
    match (left, right) {
        (Value::Number(left), Value::Number(right)) => {
            let amount = parse_amount(&left.to_string());
            left == right || amount.is_some() && amount == parse_amount(&right.to_string())
        }
        (Value::Array(left), Value::Array(right)) => {
            left.len() == right.len()
                && left
                    .iter()
                    .zip(right)
                    .all(|(left, right)| is_same_value(left, right))
        }
        (Value::Object(left), Value::Object(right)) => {
            let is_in_right = |(name, value)| {
                right
                    .get(name)
                    .is_some_and(|other| is_same_value(value, other))
            };
            left.len() == right.len() && left.iter().all(is_in_right)
        }
        _ => left == right,
    }
}
