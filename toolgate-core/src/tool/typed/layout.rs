//! What schemars leaves out of a Rust type's schema: the order of its fields, and defaults that it cannot write.
//!
//! Both follow from two other sources. The schema for serializing lists nearly every field as required, in order. For
//! the rest, serde names a struct's fields when it is asked to read one.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::FieldNames;
use crate::tool::order::ORDER;
use crate::tool::subschemas::{has_type, listed, pointer_of, referent, requires};

/// How far references and unions are followed to find out whether a field takes null.
const MAX_NESTING: usize = 8;

/// The objects of a schema, by their JSON pointers.
pub(super) struct Layout(BTreeMap<String, Object>);

struct Object {
    order: Vec<String>,
    hidden_defaults: Vec<(String, Hidden)>,
}

/// A default that the schema does not give.
enum Hidden {
    /// The field is a list or a map that is not serialized at its default, which is to say when it is empty.
    Empty(Value),
    Unknown,
}

impl Hidden {
    /// The default of a field with `skip_serializing_if`.
    fn of_skipped(field: &Value) -> Self {
        if has_type(field, "array") && field.get("minItems").is_none() {
            Self::Empty(json!([]))
        } else if has_type(field, "object") && field.get("properties").is_none() {
            Self::Empty(json!({}))
        } else {
            Self::Unknown
        }
    }
}

impl Layout {
    pub(super) fn of(
        schema: &Value,
        serialized: &Value,
        field_names: &dyn Fn(&Value) -> Vec<FieldNames>,
    ) -> Self {
        let mut search = Search {
            root: schema,
            serialized,
            field_names,
            found: BTreeMap::new(),
            followed: Vec::new(),
        };
        search.visit("", &|sample| sample);
        Self(search.found)
    }

    pub(super) fn note_order(&self, schema: &mut Value) {
        for (pointer, object) in &self.0 {
            if let Some(found) = schema.pointer_mut(pointer) {
                found[ORDER] = object.order.clone().into();
            }
        }
    }

    /// A gate would see such a field as missing while the tool gets a value, so the model must give one.
    pub(super) fn expose_defaults(&self, schema: &mut Value) {
        for (pointer, object) in &self.0 {
            let Some(found) = schema.pointer_mut(pointer) else {
                continue;
            };
            for (name, hidden) in &object.hidden_defaults {
                match hidden {
                    Hidden::Empty(empty) => found["properties"][name]["default"] = empty.clone(),
                    Hidden::Unknown => {
                        found["required"] = listed(&found["required"])
                            .cloned()
                            .chain([json!(name)])
                            .collect()
                    }
                }
            }
        }
    }
}

struct Search<'a> {
    root: &'a Value,
    serialized: &'a Value,
    field_names: &'a dyn Fn(&Value) -> Vec<FieldNames>,
    found: BTreeMap<String, Object>,
    followed: Vec<String>,
}

impl Search<'_> {
    /// `place` puts a value where this schema stands in the whole.
    fn visit(&mut self, pointer: &str, place: &dyn Fn(Value) -> Value) {
        let Some(schema) = self.root.pointer(pointer) else {
            return;
        };
        if let Some(target) = schema["$ref"].as_str().and_then(pointer_of)
            && !self.followed.contains(&target)
        {
            self.followed.push(target.clone());
            self.visit(&target, place);
        }
        if schema["properties"].is_object() {
            self.found
                .insert(pointer.to_owned(), self.object(schema, pointer, place));
        }
        for keyword in ["properties", "patternProperties"] {
            for name in schema[keyword]
                .as_object()
                .into_iter()
                .flat_map(|named| named.keys())
            {
                let escaped = name.replace('~', "~0").replace('/', "~1");
                let key = if keyword == "properties" { name } else { "0" };
                self.visit(&format!("{pointer}/{keyword}/{escaped}"), &|inner| {
                    place(json!({key: inner}))
                });
            }
        }
        for keyword in ["additionalProperties", "unevaluatedProperties"] {
            self.visit(&format!("{pointer}/{keyword}"), &|inner| {
                place(json!({"0": inner}))
            });
        }
        self.visit(&format!("{pointer}/items"), &|inner| place(json!([inner])));
        for keyword in ["allOf", "anyOf", "oneOf", "prefixItems"] {
            for index in 0..listed(&schema[keyword]).count() {
                self.visit(&format!("{pointer}/{keyword}/{index}"), place);
            }
        }
    }

    fn object(&self, schema: &Value, pointer: &str, place: &dyn Fn(Value) -> Value) -> Object {
        let properties: Vec<_> = schema["properties"]
            .as_object()
            .into_iter()
            .flatten()
            .collect();
        let serialized = self.serialized.pointer(pointer).unwrap_or(&Value::Null);
        let mut order: Vec<_> = listed(&serialized["required"])
            .filter_map(Value::as_str)
            .map(str::to_owned)
            .collect();
        // serde gives no names for a struct with a flattened part, whose fields may be optional for that reason.
        let mut is_plain_struct = false;
        if !properties.iter().all(|(name, _)| order.contains(name)) {
            let has_all = |names: &&FieldNames| {
                properties
                    .iter()
                    .all(|(name, _)| names.contains(&name.as_str()))
            };
            if let Some(names) = (self.field_names)(&place(json!({}))).iter().rfind(has_all) {
                order = names.iter().map(|name| (*name).to_owned()).collect();
                is_plain_struct = true;
            }
        }

        let mut hidden_defaults = Vec::new();
        for (name, field) in properties {
            if requires(schema, name) || field.get("default").is_some() || self.takes_null(field, 0)
            {
                continue;
            }
            if requires(serialized, name) || field["writeOnly"] == true {
                hidden_defaults.push((name.clone(), Hidden::Unknown));
            } else if is_plain_struct {
                hidden_defaults.push((name.clone(), Hidden::of_skipped(field)));
            }
        }
        Object {
            order,
            hidden_defaults,
        }
    }

    fn takes_null(&self, schema: &Value, depth: usize) -> bool {
        let target = schema["$ref"]
            .as_str()
            .and_then(|target| referent(self.root, target));
        let branches: Vec<_> = listed(&schema["anyOf"])
            .chain(listed(&schema["oneOf"]))
            .chain(target)
            .collect();
        if schema.get("type").is_some() {
            return has_type(schema, "null");
        }
        branches.is_empty()
            || depth < MAX_NESTING
                && branches
                    .iter()
                    .any(|branch| self.takes_null(branch, depth + 1))
    }
}
