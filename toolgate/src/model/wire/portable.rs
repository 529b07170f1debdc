//! Rewrites a schema into the JSON Schema that providers and MCP clients take without strict mode.
//!
//! That is draft 2020-12 with a plain object at the root, and a reference only where a type is recursive.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::notes::add_notes;
use super::pattern;
use super::unions::{absorb, flatten};
use crate::tool::order::ORDER;
use crate::tool::subschemas::{self, has_type, holds_schemas, listed, referent};

/// Keywords with no schema in them that are passed on. Others are a vendor's own, or only name the schema.
const KEPT: &[&str] = &[
    "type",
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "enum",
    "const",
    "required",
    "format",
    "pattern",
    "minLength",
    "maxLength",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minItems",
    "maxItems",
    "uniqueItems",
    "minProperties",
    "maxProperties",
    "dependentRequired",
    ORDER,
];
/// The formats that JSON Schema defines.
const FORMATS: &[&str] = &[
    "date-time",
    "date",
    "time",
    "duration",
    "email",
    "idn-email",
    "hostname",
    "idn-hostname",
    "ipv4",
    "ipv6",
    "uri",
    "uri-reference",
    "iri",
    "iri-reference",
    "uuid",
    "uri-template",
    "json-pointer",
    "relative-json-pointer",
    "regex",
];
/// How many bytes may be copied in place of references, beyond twice the schema's own size.
const SPARE_BYTES: usize = 32 << 10;
/// Below this depth a reference stays one.
const MAX_INLINED_DEPTH: usize = 32;

pub(super) struct Portable {
    pub(super) schema: Value,
    /// The root had variants, and now takes more than the declared schema does.
    pub(super) has_variants: bool,
}

impl Portable {
    pub(super) fn of(declared: &Value) -> Self {
        let budget = SPARE_BYTES + 2 * declared.to_string().len();
        let mut writer = Writer {
            root: declared,
            budget,
            inlining: vec!["#".into()],
            referenced: Vec::new(),
        };
        let root = writer.write(declared, 0);
        let mut definitions = Map::new();
        // Writing one may add more.
        while let Some((target, name)) = writer.referenced.get(definitions.len()).cloned() {
            let definition = referent(declared, &target).unwrap_or(&Value::Null);
            writer.inlining = vec![target];
            definitions.insert(name, writer.write(definition, 0));
        }

        let (mut schema, has_variants) = flatten(root, &definitions);
        schema["type"] = "object".into();
        if schema.get("properties").is_none() {
            schema["properties"] = json!({});
        }
        define_required(&mut schema);
        if !definitions.is_empty() {
            schema["$defs"] = definitions.into();
        }
        Self {
            schema,
            has_variants,
        }
    }
}

struct Writer<'a> {
    root: &'a Value,
    budget: usize,
    /// The references that are being written out, from the outermost in.
    inlining: Vec<String>,
    /// The references that stay, each with its name under `$defs`.
    referenced: Vec<(String, String)>,
}

impl Writer<'_> {
    fn write(&mut self, schema: &Value, depth: usize) -> Value {
        let Some(source) = schema.as_object() else {
            // Several servers cannot read `true` or `false` in place of a schema.
            return if *schema == false {
                json!({"not": {}})
            } else {
                json!({})
            };
        };
        let mut written = upgrade(source);
        written.retain(|keyword, _| {
            KEPT.contains(&keyword.as_str()) || keyword != "$defs" && holds_schemas(keyword)
        });
        keep_patterns_local(&mut written);
        for (keyword, value) in &mut written {
            if value.is_boolean()
                && matches!(
                    keyword.as_str(),
                    "additionalProperties" | "unevaluatedProperties"
                )
            {
                continue;
            }
            for child in subschemas::under(keyword, value) {
                *child = self.write(child, depth + 1);
            }
        }

        let mut parts = Vec::new();
        if let Some(target) = schema["$ref"].as_str() {
            parts.push(self.reference(target, depth));
        }
        if let Some(Value::Array(all)) = written.remove("allOf") {
            parts.extend(all);
        }
        for part in &parts {
            absorb(&mut written, part);
        }
        let mut written = Value::Object(written);
        complete(&mut written);
        written
    }

    fn reference(&mut self, target: &str, depth: usize) -> Value {
        let Some(definition) = referent(self.root, target) else {
            return json!({});
        };
        let is_recursive = self.inlining.iter().any(|outer| outer == target);
        if !is_recursive && depth < MAX_INLINED_DEPTH && self.budget > 0 {
            self.budget = self.budget.saturating_sub(definition.to_string().len());
            self.inlining.push(target.to_owned());
            let written = self.write(definition, depth + 1);
            self.inlining.pop();
            return written;
        }
        json!({"$ref": format!("#/$defs/{}", self.name_for(target))})
    }

    fn name_for(&mut self, target: &str) -> String {
        if let Some((_, name)) = self.referenced.iter().find(|(known, _)| known == target) {
            return name.clone();
        }
        let last = if target == "#" {
            "Root"
        } else {
            target.rsplit('/').next().unwrap_or_default()
        };
        let mut name = last.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        while name.is_empty() || self.referenced.iter().any(|(_, taken)| *taken == name) {
            name = format!("{name}_{}", self.referenced.len());
        }
        self.referenced.push((target.to_owned(), name.clone()));
        name
    }
}

/// Says in the keywords of 2020-12 what older drafts spell differently.
fn upgrade(source: &Map<String, Value>) -> Map<String, Value> {
    let mut schema = source.clone();
    if let Some(tuple @ Value::Array(_)) = source.get("items") {
        schema.insert("prefixItems".into(), tuple.clone());
        schema.insert(
            "items".into(),
            source
                .get("additionalItems")
                .cloned()
                .unwrap_or(true.into()),
        );
    }
    if schema.get("items") == Some(&Value::Bool(false)) {
        let length = schema
            .get("prefixItems")
            .map_or(0, |tuple| listed(tuple).count());
        schema.insert("maxItems".into(), length.into());
        schema.remove("items");
    }
    for (exclusive, bound) in [
        ("exclusiveMinimum", "minimum"),
        ("exclusiveMaximum", "maximum"),
    ] {
        if let Some(Value::Bool(is_exclusive)) = source.get(exclusive) {
            schema.remove(exclusive);
            if *is_exclusive && let Some(limit) = schema.remove(bound) {
                schema.insert(exclusive.into(), limit);
            }
        }
    }
    for (name, dependency) in source
        .get("dependencies")
        .and_then(Value::as_object)
        .into_iter()
        .flatten()
    {
        let keyword = if dependency.is_array() {
            "dependentRequired"
        } else {
            "dependentSchemas"
        };
        if let Value::Object(all) = schema.entry(keyword).or_insert(json!({})) {
            all.insert(name.clone(), dependency.clone());
        }
    }
    schema
}

/// Moves what a provider would refuse to compile, and formats that it does not know, into the description.
fn keep_patterns_local(schema: &mut Map<String, Value>) {
    let mut notes = Vec::new();
    if let Some(Value::String(text)) = schema.get("pattern")
        && !pattern::is_portable(text)
    {
        notes.push(format!("pattern: {text}"));
        schema.remove("pattern");
    }
    if let Some(Value::String(format)) = schema.get("format")
        && !FORMATS.contains(&format.as_str())
    {
        // A number's format, such as `uint32`, only says how it is stored.
        if schema.get("type").is_some_and(|kind| kind == "string") {
            notes.push(format!("format: {format}"));
        }
        schema.remove("format");
    }
    if let Some(Value::Object(patterns)) = schema.get("patternProperties")
        && !patterns.keys().all(|text| pattern::is_portable(text))
    {
        notes.extend(patterns.keys().map(|text| format!("keys may match {text}")));
        let others = schema
            .get("additionalProperties")
            .cloned()
            .unwrap_or(true.into());
        let values: Vec<_> = patterns
            .values()
            .cloned()
            .chain((others != false).then_some(others))
            .collect();
        schema.insert("additionalProperties".into(), json!({"anyOf": values}));
        schema.remove("patternProperties");
    }
    add_notes(schema, &notes);
}

/// Adds what JSON Schema lets a schema leave unsaid, and providers do not.
fn complete(schema: &mut Value) {
    let choices: Vec<_> = listed(&schema["enum"]).chain(schema.get("const")).collect();
    if schema.get("type").is_none() && !choices.is_empty() {
        let mut kinds: Vec<_> = choices.into_iter().map(type_of).collect();
        kinds.sort_unstable();
        kinds.dedup();
        schema["type"] = if let [only] = kinds[..] {
            only.into()
        } else {
            kinds.into()
        };
    }
    if has_type(schema, "array") && schema.get("items").is_none() {
        schema["items"] = json!({});
    }
    if schema.get("properties").is_some() {
        define_required(schema);
    }
}

/// Lists each required name once, and gives it a property.
fn define_required(schema: &mut Value) {
    let mut seen = HashSet::new();
    let required = listed(&schema["required"])
        .filter_map(Value::as_str)
        .filter(|name| seen.insert(*name));
    let required: Vec<_> = required.map(str::to_owned).collect();
    let undefined = schema
        .get("additionalProperties")
        .filter(|others| others.is_object())
        .cloned();
    if let Some(Value::Object(properties)) = schema.get_mut("properties")
        && !required.is_empty()
    {
        for name in &required {
            properties
                .entry(name)
                .or_insert_with(|| undefined.clone().unwrap_or(json!({})));
        }
        schema["required"] = required.into();
    }
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
