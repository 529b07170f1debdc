//! Turns a description's schemas into JSON Schema that stands alone.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::description::Description;
use crate::tool::subschemas::{for_each, has_type};

/// Keywords that are only for documentation, or would move what a `$ref` points at.
const DROPPED: [&str; 10] = [
    "$id",
    "$schema",
    "deprecated",
    "discriminator",
    "example",
    "examples",
    "externalDocs",
    "readOnly",
    "writeOnly",
    "xml",
];

/// The schemas of one tool, and those that they refer to.
pub(super) struct Schemas<'a> {
    description: &'a Description,
    /// The target of each reference, by its number in the tool's `$defs`.
    targets: Vec<String>,
    numbers: HashMap<String, usize>,
}

impl<'a> Schemas<'a> {
    pub(super) fn new(description: &'a Description) -> Self {
        Self {
            description,
            targets: Vec::new(),
            numbers: HashMap::new(),
        }
    }

    pub(super) fn convert(&mut self, written: &Value) -> Result<Value, String> {
        let mut schema = match written {
            Value::Null => json!({}),
            written
                if written
                    .as_object()
                    .is_some_and(|keywords| keywords.len() == 1) =>
            {
                self.description.resolve(written)?.clone()
            }
            written => written.clone(),
        };
        for_each(&mut schema, &mut |keywords| {
            self.leave_out_read_only(keywords);
            self.redirect(keywords);
            move_default_to_description(keywords);
            read_version_3_0(keywords);
            keywords.retain(|keyword, _| {
                !keyword.starts_with("x-") && !DROPPED.contains(&keyword.as_str())
            });
        });
        Ok(schema)
    }

    /// Adds all that the converted schemas refer to.
    pub(super) fn add_definitions(mut self, root: &mut Value) -> Result<(), String> {
        let mut done = 0;
        while let Some(target) = self.targets.get(done) {
            let written = self.description.referent(target)?;
            root["$defs"][format!("d{done}")] = self.convert(written)?;
            done += 1;
        }
        Ok(())
    }

    fn redirect(&mut self, keywords: &mut Map<String, Value>) {
        let Some(Value::String(target)) = keywords.get_mut("$ref") else {
            return;
        };
        let number = *self.numbers.entry(target.clone()).or_insert_with(|| {
            self.targets.push(target.clone());
            self.targets.len() - 1
        });
        *target = format!("#/$defs/d{number}");
    }

    /// Such a field is only ever in a response.
    fn leave_out_read_only(&self, keywords: &mut Map<String, Value>) {
        let Some(Value::Object(fields)) = keywords.get_mut("properties") else {
            return;
        };
        let mut left_out = Vec::new();
        fields.retain(|name, field| {
            let referent = self.description.resolve(field).unwrap_or(field);
            let is_read_only = field["readOnly"] == true || referent["readOnly"] == true;
            if is_read_only {
                left_out.push(Value::from(name.as_str()));
            }
            !is_read_only
        });
        if let Some(Value::Array(required)) = keywords.get_mut("required") {
            required.retain(|name| !left_out.contains(name));
        }
    }
}

/// A default would be filled in and sent, and an update would then reset a field that the model never named.
fn move_default_to_description(keywords: &mut Map<String, Value>) {
    if let Some(default) = keywords
        .remove("default")
        .filter(|default| !default.is_null())
    {
        let text = keywords
            .get("description")
            .and_then(Value::as_str)
            .unwrap_or_default();
        let text = format!("{text} The server's default is {default}.");
        keywords.insert("description".into(), text.trim().into());
    }
}

/// Version 3.0 has words of its own for null and for open bounds.
fn read_version_3_0(keywords: &mut Map<String, Value>) {
    if keywords.remove("nullable") == Some(true.into()) {
        let kind = json!({"type": keywords.get("type")});
        if kind["type"].is_string() && !has_type(&kind, "null") {
            keywords.insert("type".into(), json!([kind["type"], "null"]));
        }
        if let Some(Value::Array(values)) = keywords.get_mut("enum")
            && !values.contains(&Value::Null)
        {
            values.push(Value::Null);
        }
    }
    for (open, closed) in [
        ("exclusiveMinimum", "minimum"),
        ("exclusiveMaximum", "maximum"),
    ] {
        if let Some(&Value::Bool(is_open)) = keywords.get(open) {
            keywords.remove(open);
            if is_open && let Some(bound) = keywords.remove(closed) {
                keywords.insert(open.into(), bound);
            }
        }
    }
}
