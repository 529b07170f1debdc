//! The declared order of an object's properties, which is the order that a model writes them in.
//!
//! `serde_json` sorts keys, and its feature that keeps their order would change the user's whole program. So the order
//! is kept beside the properties, and applied when a schema is written out.

use std::collections::HashSet;

use serde::ser::{Serialize, SerializeMap as _, Serializer};
use serde_json::Value;

use super::subschemas::{self, listed};

/// The keyword that lists an object's properties in order. It is never sent or stored.
pub const ORDER: &str = "x-toolgate-order";

/// The names of a schema's properties, in the order that it declares or failing that suggests.
pub fn names(schema: &Value) -> Vec<&str> {
    let Some(properties) = schema["properties"].as_object() else {
        return Vec::new();
    };
    let first = match schema.get(ORDER) {
        Some(order) => order,
        // Generators list the required names as they were declared.
        None if properties.keys().is_sorted() => &schema["required"],
        // The user's program has turned `preserve_order` on.
        None => &Value::Null,
    };
    let first = listed(first)
        .filter_map(Value::as_str)
        .filter(|name| properties.contains_key(*name));
    let mut seen = HashSet::new();
    first
        .chain(properties.keys().map(String::as_str))
        .filter(|name| seen.insert(*name))
        .collect()
}

/// A schema without the notes of order in it.
pub(super) fn without_order(schema: &Value) -> Value {
    let mut plain = schema.clone();
    subschemas::for_each(&mut plain, &mut |keywords| {
        keywords.retain(|keyword, _| keyword != ORDER)
    });
    plain
}

/// Serializes a value with the properties of each schema in it in their order.
pub struct Ordered<'a>(pub &'a Value);

impl Serialize for Ordered<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let fields = match self.0 {
            Value::Object(fields) => fields,
            Value::Array(items) => return serializer.collect_seq(items.iter().map(Ordered)),
            scalar => return scalar.serialize(serializer),
        };
        let mut written = serializer.serialize_map(None)?;
        for (key, value) in fields {
            match (key.as_str(), value) {
                (ORDER, Value::Array(_)) => {}
                ("properties", Value::Object(_)) => {
                    written.serialize_entry(key, &Properties(self.0))?
                }
                _ => written.serialize_entry(key, &Ordered(value))?,
            }
        }
        written.end()
    }
}

impl std::fmt::Display for Ordered<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| std::fmt::Error)?)
    }
}

/// The `properties` of this schema.
struct Properties<'a>(&'a Value);

impl Serialize for Properties<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(
            names(self.0)
                .into_iter()
                .map(|name| (name, Ordered(&self.0["properties"][name]))),
        )
    }
}
