//! Rewrites a schema into the subset that a provider can enforce. What it drops is still checked locally.

use serde_json::{Map, Value, json};

use crate::record::Json;

const FORMATS: &[&str] = &["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"];
const MAX_DEPTH: usize = 10;
const MAX_PROPERTIES: usize = 5000;
const MAX_ENUM_VALUES: usize = 1000;
const MAX_BYTES: usize = 120_000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Dialect {
    OpenAi,
    Anthropic,
}

/// A schema in a provider's strict subset, with the counts that Anthropic limits per request.
#[derive(Debug)]
pub(crate) struct Strict {
    pub(crate) schema: Json,
    pub(crate) optional: usize,
    pub(crate) unions: usize,
}

impl Strict {
    pub(super) fn render(schema: &Value, dialect: Dialect) -> Result<Self, String> {
        let mut writer = Writer { root: schema, dialect, properties: 0, enum_values: 0, optional: 0, unions: 0 };
        if ["anyOf", "oneOf", "$ref"].iter().any(|key| schema.get(key).is_some()) {
            return Err("its root is not a plain object".into());
        }
        let mut root = schema.clone();
        root["type"] = "object".into();
        let mut root = writer.write(&root, 0)?;
        if dialect == Dialect::OpenAi
            && let Some(definitions) = schema["$defs"].as_object()
        {
            let written = definitions.iter().map(|(name, inner)| Ok((name.clone(), writer.write(inner, 1)?)));
            root["$defs"] = written.collect::<Result<Map<_, _>, String>>()?.into();
        }
        let schema = Json::from(&root);
        if writer.enum_values > MAX_ENUM_VALUES || schema.get().len() > MAX_BYTES {
            return Err("it is too large".into());
        }
        Ok(Self { schema, optional: writer.optional, unions: writer.unions })
    }
}

struct Writer<'a> {
    root: &'a Value,
    dialect: Dialect,
    properties: usize,
    enum_values: usize,
    optional: usize,
    unions: usize,
}

impl Writer<'_> {
    fn write(&mut self, schema: &Value, depth: usize) -> Result<Value, String> {
        let Some(source) = schema.as_object() else { return Err("it takes any value somewhere".into()) };
        self.properties += 1;
        if depth > MAX_DEPTH || self.properties > MAX_PROPERTIES {
            return Err("it is recursive, too deep or too large".into());
        }
        if let Some(target) = schema["$ref"].as_str() {
            return self.reference(target, source, depth);
        }
        if !["type", "anyOf", "oneOf", "enum", "const"].iter().any(|key| source.contains_key(*key)) {
            return Err("it takes any value somewhere".into());
        }
        let (mut written, mut notes) = (Map::new(), Vec::new());
        for (key, value) in source {
            let value = match key.as_str() {
                "type" | "const" | "description" => value.clone(),
                "enum" => {
                    self.enum_values += value.as_array().map_or(0, Vec::len);
                    value.clone()
                }
                "items" => self.write(value, depth + 1)?,
                "anyOf" | "oneOf" if !source.contains_key("properties") => {
                    let branches = value.as_array().into_iter().flatten().map(|branch| self.write(branch, depth));
                    written.insert("anyOf".into(), branches.collect::<Result<_, _>>()?);
                    continue;
                }
                "anyOf" | "oneOf" | "allOf" | "not" | "if" | "prefixItems" | "patternProperties" => {
                    return Err(format!("it uses {key}"));
                }
                _ if self.is_enforced(key, value) => value.clone(),
                "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf" | "minItems"
                | "maxItems" | "minLength" | "maxLength" | "uniqueItems" | "pattern" | "default"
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
        if !notes.is_empty() {
            let description = format!("{} ({})", schema["description"].as_str().unwrap_or_default(), notes.join(", "));
            written.insert("description".into(), description.trim().into());
        }
        self.unions += usize::from(written.contains_key("anyOf") || schema["type"].is_array());
        Ok(split_nullable_enum(written))
    }

    fn is_enforced(&self, key: &str, value: &Value) -> bool {
        let open_ai = self.dialect == Dialect::OpenAi;
        match key {
            "format" => value.as_str().is_some_and(|format| FORMATS.contains(&format) || !open_ai && format == "uri"),
            "pattern" => true,
            "minItems" => open_ai || value.as_u64().is_some_and(|least| least <= 1),
            "minimum" | "maximum" | "multipleOf" | "maxItems" => open_ai,
            _ => false,
        }
    }

    fn reference(&mut self, target: &str, source: &Map<String, Value>, depth: usize) -> Result<Value, String> {
        let mut written = match self.dialect {
            Dialect::OpenAi if target != "#" && !target.starts_with("#/$defs/") => {
                return Err(format!("it refers to {target}"));
            }
            Dialect::OpenAi if source.contains_key("description") => json!({"anyOf": [{"$ref": target}]}),
            Dialect::OpenAi => json!({"$ref": target}),
            // Written in place, a recursive type runs into the depth limit, and Anthropic cannot take one.
            Dialect::Anthropic => {
                let inner = super::referent(self.root, target);
                self.write(inner.ok_or_else(|| format!("it refers to {target}"))?, depth + 1)?
            }
        };
        if let Some(description) = source.get("description") {
            written["description"] = description.clone();
        }
        Ok(written)
    }

    fn object(&mut self, schema: &Value, written: &mut Map<String, Value>, depth: usize) -> Result<(), String> {
        let is_map = match schema.get("additionalProperties") {
            Some(others) => *others != false,
            None => schema.get("properties").is_none(),
        };
        if is_map {
            return Err("it has a map".into());
        }
        let (mut properties, mut required) = (Map::new(), Vec::new());
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            let mut property = self.write(property, depth + 1)?;
            let optional = !schema["required"].as_array().is_some_and(|names| names.iter().any(|known| known == name));
            self.optional += usize::from(optional);
            let nullable = has_type(&property, "null")
                || property["anyOf"].as_array().is_some_and(|all| all.iter().any(|one| has_type(one, "null")));
            if optional && !nullable && self.dialect == Dialect::OpenAi {
                property = or_null(property);
            }
            if !optional || self.dialect == Dialect::OpenAi {
                required.push(name.as_str());
            }
            properties.insert(name.clone(), property);
        }
        written.insert("properties".into(), properties.into());
        written.insert("required".into(), required.into());
        written.insert("additionalProperties".into(), false.into());
        Ok(())
    }
}

fn has_type(schema: &Value, kind: &str) -> bool {
    schema["type"] == kind || schema["type"].as_array().is_some_and(|kinds| kinds.iter().any(|known| known == kind))
}

fn or_null(mut schema: Value) -> Value {
    let description = schema.as_object_mut().and_then(|schema| schema.remove("description"));
    let mut union = json!({"anyOf": [schema, {"type": "null"}]});
    if let Some(description) = description {
        union["description"] = description;
    }
    union
}

/// Providers want null as a branch of its own, not as one of an enum's values.
fn split_nullable_enum(mut schema: Map<String, Value>) -> Value {
    let Some(Value::Array(values)) =
        schema.get_mut("enum").filter(|values| values.as_array().is_some_and(|all| all.contains(&Value::Null)))
    else {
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
        let nested = |depth| (0..depth).fold(json!({"type": "null"}), |inner, _| object(json!({"a": inner})));
        let listed = |count: usize| object(json!({"a": {"type": "integer", "enum": (0..count).collect::<Vec<_>>()}}));
        let long = |bytes| object(json!({"a": {"type": "string", "description": "x".repeat(bytes)}}));
        let fits = |schema: Value| Strict::render(&schema, Dialect::OpenAi).is_ok();
        let required = |mut schema: Value| {
            schema["required"] = json!(["a"]);
            schema
        };
        assert!(fits(nested(MAX_DEPTH)) && !fits(nested(MAX_DEPTH + 1)));
        assert!(fits(required(listed(MAX_ENUM_VALUES))) && !fits(required(listed(MAX_ENUM_VALUES + 1))));
        assert!(fits(long(MAX_BYTES - 200)) && !fits(long(MAX_BYTES)));
        assert!(!fits(object((0..=MAX_PROPERTIES).map(|n| (n.to_string(), json!({"type": "null"}))).collect())));
    }
}
