//! Forbids unknown fields throughout a Rust type's schema.
//!
//! serde also reads a field under its aliases, which the schema does not list and no gate knows to look at.

use serde_json::{Map, Value};

use crate::tool::subschemas::{merge, referent};

const BRANCHES: [&str; 3] = ["allOf", "anyOf", "oneOf"];
/// Ends the copying for a type that is flattened into itself.
const MAX_COPIES: usize = 8;

pub(super) fn close(root: &mut Map<String, Value>) {
    let original = Value::Object(root.clone());
    close_within(&original, root, false, 0);
}

/// `partial` says that other schemas add fields to this one, so that the object is closed further up.
fn close_within(root: &Value, schema: &mut Map<String, Value>, partial: bool, mut copies: usize) {
    let is_object = schema.get("type").is_some_and(|kind| kind == "object")
        || schema.contains_key("properties");
    // A definition is closed where it stands, and would refuse the tag that an enum's variant puts beside it.
    while (partial || is_object)
        && copies < MAX_COPIES
        && let Some(Value::Object(target)) = schema
            .get("$ref")
            .and_then(|target| referent(root, target.as_str()?))
    {
        schema.remove("$ref");
        merge(schema, target);
        copies += 1;
    }
    // A map says itself what else it takes.
    let is_open = [
        "additionalProperties",
        "unevaluatedProperties",
        "patternProperties",
    ]
    .iter()
    .all(|key| !schema.contains_key(*key));
    if is_object && is_open && !partial {
        let is_combined = BRANCHES.iter().any(|key| schema.contains_key(*key));
        schema.insert(
            if is_combined {
                "unevaluatedProperties"
            } else {
                "additionalProperties"
            }
            .into(),
            false.into(),
        );
    }
    for (key, child) in schema {
        let partial = BRANCHES.contains(&key.as_str()) && (partial || is_object);
        let children: Vec<&mut Value> = match (key.as_str(), child) {
            ("properties" | "patternProperties" | "$defs", Value::Object(named)) => {
                named.values_mut().collect()
            }
            ("allOf" | "anyOf" | "oneOf" | "prefixItems", Value::Array(listed)) => {
                listed.iter_mut().collect()
            }
            ("items" | "additionalProperties" | "unevaluatedProperties", single) => vec![single],
            _ => Vec::new(),
        };
        for child in children.into_iter().filter_map(Value::as_object_mut) {
            close_within(root, child, partial, copies);
        }
    }
}
