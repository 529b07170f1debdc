//! Rewrites a portable schema into the few keywords that even Gemini's function declarations have.

use serde_json::{Map, Value, json};

use super::notes::add_notes;
use super::unions::flatten;
use crate::tool::Ordered;
use crate::tool::order::ORDER;
use crate::tool::subschemas::{self, listed};

pub(super) fn basic(portable: &Value) -> Value {
    let mut schema = portable.clone();
    subschemas::for_each(&mut schema, &mut reduce);
    schema
}

fn reduce(schema: &mut Map<String, Value>) {
    if schema.contains_key("properties") || schema.contains_key("allOf") {
        let (flat, _) = flatten(std::mem::take(schema).into(), &Map::new());
        *schema = if let Value::Object(flat) = flat {
            flat
        } else {
            Map::new()
        };
    }
    // A field that may be null may also be left out, which every provider can say.
    if let Some(Value::Array(mut variants)) =
        schema.remove("anyOf").or_else(|| schema.remove("oneOf"))
    {
        variants.retain(|variant| variant["type"] != "null");
        if !variants.is_empty() {
            schema.insert("anyOf".into(), variants.into());
        }
    }
    let mut notes = Vec::new();
    if let Some(Value::Array(kinds)) = schema.get("type") {
        let kinds: Vec<_> = kinds
            .iter()
            .filter(|kind| *kind != "null")
            .cloned()
            .collect();
        if let [only] = &kinds[..] {
            schema.insert("type".into(), only.clone());
        } else {
            schema.remove("type");
            notes.push(format!("type: {}", json!(kinds)));
        }
    }
    if let Some(only) = schema.remove("const") {
        schema.insert("enum".into(), json!([only]));
    }
    for (keyword, value) in &*schema {
        // These two say nothing that the model needs.
        let is_noise =
            keyword == "title" || (keyword == "additionalProperties" && value.is_boolean());
        if !is_basic(keyword, value) && !is_noise {
            notes.push(format!("{keyword}: {}", Ordered(value)));
        }
    }
    schema.retain(|keyword, value| is_basic(keyword, value));
    add_notes(schema, &notes);
}

fn is_basic(keyword: &str, value: &Value) -> bool {
    match keyword {
        "type" | "description" | "properties" | "required" | "items" | "anyOf" | ORDER => true,
        "enum" => listed(value).all(Value::is_string),
        _ => false,
    }
}
