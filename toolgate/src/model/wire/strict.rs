//! Rewrites a schema into the subset that a provider can enforce. What it drops is still checked locally.

use serde_json::{Map, Value, json};

use super::notes::add_notes;
use super::portable::Portable;
use crate::tool::order::{self, ORDER};
use crate::tool::subschemas::{has_type, listed, requires};

const FORMATS: &[&str] = &[
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
];
const MAX_DEPTH: usize = 10;
const MAX_PROPERTIES: usize = 5000;
const MAX_ENUM_VALUES: usize = 1000;
const MAX_BYTES: usize = 120_000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Dialect {
    OpenAi,
    Anthropic,
}

/// What null says in a field that may also be left out.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Nulls {
    /// The same as nothing, as in Rust's `Option`.
    MeanNone,
    /// Perhaps something else, such as "clear this field".
    MayDiffer,
}

/// A schema in a provider's strict subset, with the counts that Anthropic limits per request.
#[derive(Debug)]
pub(crate) struct Strict {
    pub(crate) schema: Value,
    pub(crate) optional: usize,
    pub(crate) unions: usize,
}

impl Strict {
    pub(super) fn render(
        portable: &Portable,
        dialect: Dialect,
        nulls: Nulls,
    ) -> Result<Self, String> {
        if portable.has_variants {
            return Err("its root is a union".into());
        }
        let schema = &portable.schema;
        let mut writer = Writer {
            dialect,
            nulls,
            properties: 0,
            enum_values: 0,
            optional: 0,
            unions: 0,
        };
        let mut root = writer.write(schema, 0)?;
        if let Some(definitions) = schema["$defs"].as_object() {
            let mut written = Map::new();
            for (name, definition) in definitions {
                written.insert(name.clone(), writer.write(definition, 1)?);
            }
            root["$defs"] = written.into();
        }
        if writer.enum_values > MAX_ENUM_VALUES || root.to_string().len() > MAX_BYTES {
            return Err("it is too large".into());
        }
        Ok(Self {
            schema: root,
            optional: writer.optional,
            unions: writer.unions,
        })
    }
}

struct Writer {
    dialect: Dialect,
    nulls: Nulls,
    properties: usize,
    enum_values: usize,
    optional: usize,
    unions: usize,
}

impl Writer {
    fn write(&mut self, schema: &Value, depth: usize) -> Result<Value, String> {
        let Some(source) = schema.as_object() else {
            return Err("it takes any value somewhere".into());
        };
        self.properties += 1;
        if depth > MAX_DEPTH || self.properties > MAX_PROPERTIES {
            return Err("it is too deep or too large".into());
        }
        if let Some(target) = schema["$ref"].as_str() {
            return self.reference(target, source);
        }
        if !["type", "anyOf", "oneOf"]
            .iter()
            .any(|key| source.contains_key(*key))
        {
            return Err("it takes any value somewhere".into());
        }
        let mut written = Map::new();
        let mut notes = Vec::new();
        for (key, value) in source {
            let value = match key.as_str() {
                "type" | "description" => value.clone(),
                "const" => {
                    check_literal(value)?;
                    value.clone()
                }
                "enum" => {
                    listed(value).try_for_each(check_literal)?;
                    self.enum_values += listed(value).count();
                    value.clone()
                }
                "items" => self.write(value, depth + 1)?,
                "anyOf" | "oneOf" if !source.contains_key("properties") => {
                    let branches = value
                        .as_array()
                        .into_iter()
                        .flatten()
                        .map(|branch| self.write(branch, depth));
                    written.insert("anyOf".into(), branches.collect::<Result<_, _>>()?);
                    continue;
                }
                "anyOf" | "oneOf" | "allOf" | "not" | "if" | "prefixItems"
                | "patternProperties" => {
                    return Err(format!("it uses {key}"));
                }
                _ if self.is_enforced(key, value) => value.clone(),
                "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf"
                | "minItems" | "maxItems" | "minLength" | "maxLength" | "uniqueItems"
                | "format" | "default"
                    if !value.is_null() =>
                {
                    notes.push(format!("{key}: {value}"));
                    continue;
                }
                _ => continue,
            };
            written.insert(key.clone(), value);
        }
        if has_type(schema, "object") {
            self.object(schema, &mut written, depth)?;
        }
        if has_type(schema, "array") && !written.contains_key("items") {
            return Err("it has a list of any values".into());
        }
        add_notes(&mut written, &notes);
        if written.contains_key("anyOf") || schema["type"].is_array() {
            self.unions += 1;
        }
        Ok(split_nullable_enum(written))
    }

    fn is_enforced(&self, key: &str, value: &Value) -> bool {
        let open_ai = self.dialect == Dialect::OpenAi;
        match key {
            "format" => value
                .as_str()
                .is_some_and(|format| FORMATS.contains(&format) || !open_ai && format == "uri"),
            "pattern" => true,
            "minItems" => open_ai || value.as_u64().is_some_and(|least| least <= 1),
            "minimum" | "maximum" | "multipleOf" | "maxItems" => open_ai,
            _ => false,
        }
    }

    /// Only a type that is recursive, or too large to copy, is still a reference.
    fn reference(&self, target: &str, source: &Map<String, Value>) -> Result<Value, String> {
        match (self.dialect, source.get("description")) {
            (Dialect::Anthropic, _) => Err("it is recursive".into()),
            (Dialect::OpenAi, Some(description)) => {
                Ok(json!({"anyOf": [{"$ref": target}], "description": description}))
            }
            (Dialect::OpenAi, None) => Ok(json!({"$ref": target})),
        }
    }

    fn object(
        &mut self,
        schema: &Value,
        written: &mut Map<String, Value>,
        depth: usize,
    ) -> Result<(), String> {
        let names = order::names(schema);
        let is_map = match schema
            .get("additionalProperties")
            .or(schema.get("unevaluatedProperties"))
        {
            Some(others) => *others != false,
            None => names.is_empty(),
        };
        if is_map {
            return Err("it has a map".into());
        }
        let mut properties = Map::new();
        let mut required = Vec::new();
        for name in &names {
            check_literal(&json!(name))?;
            let declared = &schema["properties"][name];
            let mut property = self.write(declared, depth + 1)?;
            let is_optional = !requires(schema, name);
            if is_optional {
                self.optional += 1;
            }
            // OpenAI has no optional fields, so null stands for one that is left out.
            if is_optional && self.dialect == Dialect::OpenAi {
                if !takes_null(&property) {
                    property = or_null(property);
                } else if self.nulls == Nulls::MayDiffer
                    && declared.get("default") != Some(&Value::Null)
                {
                    return Err(format!("`{name}` could not be left out, only set to null"));
                }
            }
            if !is_optional || self.dialect == Dialect::OpenAi {
                required.push(*name);
            }
            properties.insert((*name).to_owned(), property);
        }
        written.insert("properties".into(), properties.into());
        written.insert("required".into(), required.into());
        written.insert("additionalProperties".into(), false.into());
        written.insert(ORDER.into(), names.into());
        Ok(())
    }
}

/// A grammar is made of the names and the listed values, and these are reported to be refused there.
fn check_literal(literal: &Value) -> Result<(), String> {
    match literal {
        Value::String(text) if !text.contains(['"', '\n', '\t']) => Ok(()),
        Value::Null | Value::Bool(_) | Value::Number(_) => Ok(()),
        _ => Err("a name or a listed value is not plain text".into()),
    }
}

fn takes_null(schema: &Value) -> bool {
    has_type(schema, "null") && schema.get("enum").is_none()
        || listed(&schema["anyOf"]).any(takes_null)
}

fn or_null(mut schema: Value) -> Value {
    let description = schema
        .as_object_mut()
        .and_then(|schema| schema.remove("description"));
    let mut union = json!({"anyOf": [schema, {"type": "null"}]});
    if let Some(description) = description {
        union["description"] = description;
    }
    union
}

/// Providers want null as a branch of its own, not as one of an enum's values.
fn split_nullable_enum(mut schema: Map<String, Value>) -> Value {
    let Some(Value::Array(values)) = schema.get_mut("enum").filter(|values| {
        values
            .as_array()
            .is_some_and(|all| all.contains(&Value::Null))
    }) else {
        return schema.into();
    };
    values.retain(|value| !value.is_null());
    if let Some(Value::Array(kinds)) = schema.get_mut("type") {
        kinds.retain(|kind| kind != "null");
    }
    or_null(schema.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schema_past_a_providers_limit_has_no_strict_form() {
        let object = |fields: Value| json!({"type": "object", "properties": fields});
        let nested = |depth| {
            (0..depth).fold(json!({"type": "null"}), |inner, _| {
                object(json!({"a": inner}))
            })
        };
        let listed = |count: usize| {
            object(json!({"a": {"type": "integer", "enum": (0..count).collect::<Vec<_>>()}}))
        };
        let long =
            |bytes| object(json!({"a": {"type": "string", "description": "x".repeat(bytes)}}));
        let fits = |schema: Value| {
            Strict::render(&Portable::of(&schema), Dialect::OpenAi, Nulls::MeanNone).is_ok()
        };
        let required = |mut schema: Value| {
            schema["required"] = json!(["a"]);
            schema
        };
        assert!(fits(nested(MAX_DEPTH)) && !fits(nested(MAX_DEPTH + 1)));
        assert!(
            fits(required(listed(MAX_ENUM_VALUES))) && !fits(required(listed(MAX_ENUM_VALUES + 1)))
        );
        assert!(fits(long(MAX_BYTES - 300)) && !fits(long(MAX_BYTES)));
        assert!(!fits(object(
            (0..=MAX_PROPERTIES)
                .map(|n| (n.to_string(), json!({"type": "null"})))
                .collect()
        )));
    }
}
