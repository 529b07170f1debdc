//! A JSON object whose members keep their order and their text.

use std::fmt;

use serde::de::{Error as _, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use super::Json;

/// It refuses a key that is there twice, since readers differ on which of the two counts.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Object(Vec<(String, Json)>);

impl Object {
    /// Reads JSON that is an object.
    pub fn of(json: &Json) -> serde_json::Result<Self> {
        json.decode()
    }

    /// Whether it has no member.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Its keys and values, in order.
    pub fn members(&self) -> impl Iterator<Item = (&str, &Json)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// A member, even if it is null.
    pub fn member(&self, key: &str) -> Option<&Json> {
        self.members()
            .find(|(name, _)| *name == key)
            .map(|(_, value)| value)
    }

    /// A member that is not null.
    pub fn get(&self, key: &str) -> Option<&Json> {
        self.member(key).filter(|value| value.get() != "null")
    }

    /// A member, if it has this type.
    pub fn read<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Option<T> {
        self.get(key)?.decode().ok()
    }

    /// A member that is a string.
    pub fn text(&self, key: &str) -> Option<String> {
        self.read(key)
    }

    /// A member that is an object, or else an empty one.
    pub fn object(&self, key: &str) -> Self {
        self.read(key).unwrap_or_default()
    }

    /// Replaces a member in its place, or adds it at the end.
    pub fn set(&mut self, key: &str, value: impl Into<Json>) {
        match self.0.iter_mut().find(|(name, _)| name == key) {
            Some((_, old)) => *old = value.into(),
            None => self.0.push((key.to_owned(), value.into())),
        }
    }

    /// [`Self::set`], for building one.
    #[must_use]
    pub fn with(mut self, key: &str, value: impl Into<Json>) -> Self {
        self.set(key, value);
        self
    }

    /// Takes a member out.
    pub fn remove(&mut self, key: &str) -> Option<Json> {
        let place = self.0.iter().position(|(name, _)| name == key)?;
        Some(self.0.remove(place).1)
    }
}

/// Arguments as they were `written`, with only what a person changed in the form that they were `shown`.
///
/// That form has the schema's defaults, which must not reach a tool of another program as if someone had written them.
pub(super) fn with_changes(written: &str, shown: &Value, edited: &Value) -> String {
    let written = if written.trim().is_empty() {
        "{}"
    } else {
        written
    };
    let (Ok(mut arguments), Some(fields)) =
        (serde_json::from_str::<Object>(written), edited.as_object())
    else {
        return edited.to_string();
    };
    arguments
        .0
        .retain(|(key, _)| fields.contains_key(key) || shown.get(key).is_none());
    for (key, value) in fields
        .iter()
        .filter(|(key, value)| shown.get(key) != Some(value))
    {
        arguments.set(key, value);
    }
    Json::from(arguments).get().to_owned()
}

/// The keys must be distinct.
impl FromIterator<(String, Json)> for Object {
    fn from_iter<I: IntoIterator<Item = (String, Json)>>(members: I) -> Self {
        Self(members.into_iter().collect())
    }
}

impl From<Object> for Json {
    fn from(object: Object) -> Self {
        Self::encode(&object).expect("string keys and valid JSON always encode")
    }
}

impl Serialize for Object {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.members())
    }
}

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members)
    }
}

struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Object;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Object, A::Error> {
        let mut members: Vec<(String, Json)> = Vec::new();
        while let Some(member) = access.next_entry()? {
            members.push(member);
        }
        let mut keys: Vec<_> = members.iter().map(|(key, _)| key).collect();
        keys.sort_unstable();
        if let Some(pair) = keys.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(A::Error::custom(format_args!(
                "the key {:.100?} is there twice",
                pair[0]
            )));
        }
        Ok(Object(members))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn members_keep_their_order_and_their_text(
            members in prop::collection::hash_map("[a-z]{0,3}", r#"-?[1-9][0-9]{0,30}(\.[0-9]{1,30})?|"\\ud83d"|\{"b":1, "a":1e400\}"#, 0..8),
        ) {
            let members: Vec<_> = members.iter().map(|(key, value)| format!("\"{key}\":{value}")).collect();
            let text = format!("{{{}}}", members.join(","));
            let object: Object = serde_json::from_str(&text).unwrap();
            let written = Json::from(object);
            prop_assert_eq!(written.get(), text);
        }
    }

    #[test]
    fn a_key_that_is_there_twice_is_refused() {
        let error = serde_json::from_str::<Object>(r#"{"name":"a","n\u0061me":"b"}"#).unwrap_err();
        assert!(error.to_string().contains("twice"), "{error}");
    }
}
