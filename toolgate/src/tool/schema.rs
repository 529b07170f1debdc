//! A JSON Schema, compiled once for validation and rendered once for each provider.

use std::sync::OnceLock;

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::shape::Shape;
use super::{Dialect, Place, Strict, parse_strictly};
use crate::record::Json;

/// How many of a value's problems the model is told.
const PROBLEMS_SHOWN: usize = 5;

/// The schema of a tool's arguments or of an agent's output.
#[derive(Debug)]
pub struct Schema {
    value: Value,
    validator: jsonschema::Validator,
    shape: Shape,
    loose: OnceLock<Json>,
    strict: [OnceLock<Result<Strict, String>>; 2],
}

impl Schema {
    pub(crate) fn new(value: Value) -> Result<Self, String> {
        if !value.is_object() || value.get("type").is_some_and(|kind| kind != "object") {
            return Err("its parameters must be a JSON Schema with \"type\": \"object\"".into());
        }
        let validator =
            jsonschema::validator_for(&value).map_err(|error| format!("its schema is not valid: {error}"))?;
        Ok(Self { shape: Shape::of(&value), value, validator, loose: OnceLock::new(), strict: Default::default() })
    }

    /// The schema of a Rust type. Its objects are closed, since serde would read a field under an alias that no
    /// gate knows to look at.
    pub(crate) fn generate<T: JsonSchema>() -> Value {
        let settings = SchemaSettings::draft2020_12().with(|settings| settings.meta_schema = None);
        let mut schema = settings.into_generator().into_root_schema_for::<T>().to_value();
        if let Some(root) = schema.as_object_mut() {
            root.remove("title");
            close(root, false);
        }
        schema
    }

    /// The schema as it was declared.
    pub fn as_value(&self) -> &Value {
        &self.value
    }

    /// Parses JSON text, fills in defaults and validates it. The error is written for the model.
    pub fn read(&self, text: &str) -> Result<Value, String> {
        let mut value = if text.trim().is_empty() { Value::Object(Map::new()) } else { parse_strictly(text)? };
        if !value.is_object() {
            return Err("expected a JSON object".into());
        }
        self.root().normalise(&mut value);
        if self.validator.is_valid(&value) {
            return Ok(value);
        }
        let problems = self.validator.iter_errors(&value).take(PROBLEMS_SHOWN).map(|error| {
            let problem = error.masked_with("the value").to_string().chars().take(300).collect::<String>();
            match error.instance_path().as_str() {
                "" => problem,
                path => format!("at {path}: {problem}"),
            }
        });
        Err(problems.collect::<Vec<_>>().join("; "))
    }

    /// Turns a validated value into the Rust type that the schema came from.
    pub(crate) fn decode<T: DeserializeOwned>(value: &Value) -> Result<T, String> {
        T::deserialize(value).or_else(|_| serde_path_to_error::deserialize(value)).map_err(|error| error.to_string())
    }

    pub(crate) fn root(&self) -> Place<'_> {
        self.shape.root()
    }

    /// The form for a provider that does not enforce it.
    pub(crate) fn loose(&self) -> &Json {
        self.loose.get_or_init(|| {
            let mut root = self.value.as_object().cloned().unwrap_or_default();
            root.remove("$schema");
            root.insert("type".into(), "object".into());
            root.entry("properties").or_insert_with(|| Map::new().into());
            Json::from(&Value::Object(root))
        })
    }

    /// The form that a provider can enforce, or why there is none.
    pub(crate) fn strict(&self, dialect: Dialect) -> Result<&Strict, &str> {
        self.strict[dialect as usize]
            .get_or_init(|| Strict::render(&self.value, dialect))
            .as_ref()
            .map_err(String::as_str)
    }
}

/// Forbids unknown fields in each object that lists all of its own. `partial` says that others add to this one.
fn close(schema: &mut Map<String, Value>, partial: bool) {
    let branches = ["allOf", "anyOf", "oneOf"];
    let combined = branches.iter().any(|key| schema.contains_key(*key)) || schema.contains_key("$ref");
    let is_object = schema.get("type").is_some_and(|kind| kind == "object") || schema.contains_key("properties");
    let open = ["additionalProperties", "unevaluatedProperties", "patternProperties"]
        .iter()
        .all(|key| !schema.contains_key(*key));
    // Only a type without fields has no `properties`, or a map, which says what else it takes.
    if is_object && open && !combined && !partial {
        schema.insert("additionalProperties".into(), false.into());
    }
    for (key, child) in schema {
        let partial = branches.contains(&key.as_str()) && (partial || is_object || key == "allOf");
        let children: Vec<&mut Value> = match (key.as_str(), child) {
            ("properties" | "patternProperties" | "$defs", Value::Object(named)) => named.values_mut().collect(),
            ("allOf" | "anyOf" | "oneOf" | "prefixItems", Value::Array(listed)) => listed.iter_mut().collect(),
            ("items" | "additionalProperties", single) => vec![single],
            _ => Vec::new(),
        };
        children.into_iter().filter_map(Value::as_object_mut).for_each(|child| close(child, partial));
    }
}
