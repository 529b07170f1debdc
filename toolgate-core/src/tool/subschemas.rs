//! Finds the schemas within a schema. A property may itself be called `format`, so only these positions hold keywords.

use serde_json::{Map, Value};

/// Keywords whose value is a schema, or a list of them.
const UNNAMED: &[&str] = &[
    "items",
    "prefixItems",
    "contains",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "then",
    "else",
];
/// Keywords whose value has a schema under each key.
const NAMED: &[&str] = &[
    "properties",
    "patternProperties",
    "dependentSchemas",
    "$defs",
];

/// What a `$ref` within `root` points at.
pub fn referent<'a>(root: &'a Value, target: &str) -> Option<&'a Value> {
    root.pointer(&pointer_of(target)?)
}

/// The JSON pointer in a `$ref`.
pub(super) fn pointer_of(target: &str) -> Option<String> {
    Some(
        percent_encoding::percent_decode_str(target.strip_prefix('#')?)
            .decode_utf8()
            .ok()?
            .into_owned(),
    )
}

/// Whether this keyword's value is made of schemas.
pub fn holds_schemas(keyword: &str) -> bool {
    UNNAMED.contains(&keyword) || NAMED.contains(&keyword)
}

/// The schemas in one keyword's value.
pub fn under<'a>(keyword: &str, value: &'a mut Value) -> Vec<&'a mut Value> {
    if !holds_schemas(keyword) {
        return Vec::new();
    }
    match value {
        Value::Array(listed) => listed.iter_mut().collect(),
        _ if NAMED.contains(&keyword) => value
            .as_object_mut()
            .into_iter()
            .flat_map(Map::values_mut)
            .collect(),
        single => vec![single],
    }
}

/// Calls `change` on a schema, and then on each within it.
pub fn for_each(schema: &mut Value, change: &mut impl FnMut(&mut Map<String, Value>)) {
    let Value::Object(keywords) = schema else {
        return;
    };
    change(keywords);
    for (keyword, value) in keywords {
        for child in under(keyword, value) {
            for_each(child, change);
        }
    }
}

/// The items of a keyword's list, if it is one.
pub fn listed(list: &Value) -> impl Iterator<Item = &Value> + Clone {
    list.as_array().into_iter().flatten()
}

/// Whether the schema's `type` is or includes `kind`.
pub fn has_type(schema: &Value, kind: &str) -> bool {
    schema["type"] == kind || listed(&schema["type"]).any(|known| known == kind)
}

/// Whether the schema lists `name` as required.
pub fn requires(schema: &Value, name: &str) -> bool {
    listed(&schema["required"]).any(|known| known == name)
}

/// Adds the keywords of `other` that `schema` lacks, and joins their fields.
pub fn merge(schema: &mut Map<String, Value>, other: &Map<String, Value>) {
    let mut clashing = Vec::new();
    for (keyword, theirs) in other {
        match (keyword.as_str(), schema.get_mut(keyword), theirs) {
            (_, None, _) => drop(schema.insert(keyword.clone(), theirs.clone())),
            ("properties", Some(Value::Object(ours)), Value::Object(fields)) => {
                ours.extend(fields.clone())
            }
            (
                "required" | "allOf" | super::order::ORDER,
                Some(Value::Array(ours)),
                Value::Array(more),
            ) => {
                ours.extend(more.clone());
            }
            ("anyOf" | "oneOf", ..) => clashing.push(serde_json::json!({keyword: theirs})),
            _ => {}
        }
    }
    if !clashing.is_empty() {
        merge(schema, &Map::from_iter([("allOf".into(), clashing.into())]));
    }
}
