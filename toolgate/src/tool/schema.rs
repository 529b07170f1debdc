//! A JSON Schema, compiled once for validation and rendered once for each provider.

use std::sync::OnceLock;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::shape::Shape;
use super::{Dialect, Place, Strict, closed, parse_strictly, problems};
use crate::record::Json;

/// What a `$ref` within `root` points at.
pub(super) fn referent<'a>(root: &'a Value, target: &str) -> Option<&'a Value> {
    root.pointer(&percent_encoding::percent_decode_str(target.strip_prefix('#')?).decode_utf8().ok()?)
}

fn generator() -> SchemaGenerator {
    SchemaSettings::draft2020_12().with(|settings| settings.meta_schema = None).into_generator()
}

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

    /// The schema of a Rust type. Its objects take no unknown fields.
    pub(crate) fn generate<T: JsonSchema>() -> Value {
        let mut schema = generator().into_root_schema_for::<T>().to_value();
        if let Some(root) = schema.as_object_mut() {
            root.remove("title");
            closed::close(root);
        }
        schema
    }

    /// The same for one object that has the fields of several.
    pub(crate) fn combine(objects: impl FnOnce(&mut SchemaGenerator) -> Vec<Value>) -> Value {
        let (mut generator, mut root) = (generator(), Map::from_iter([("type".into(), "object".into())]));
        objects(&mut generator).iter().filter_map(Value::as_object).for_each(|object| closed::merge(&mut root, object));
        let definitions = generator.take_definitions(true);
        if !definitions.is_empty() {
            root.insert("$defs".into(), definitions.into());
        }
        closed::close(&mut root);
        root.into()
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
        Err(problems::describe(self.validator.iter_errors(&value)))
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
