//! A JSON Schema, compiled once for validation.

use std::collections::HashMap;
use std::fmt;

use jsonschema::Validator;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::order::without_order;
use super::shape::Shape;
use super::{Place, parse_strictly, problems};

/// The Rust types behind a schema, which may read arguments as something other than what was written.
pub trait Reconcile: Send + Sync {
    /// Changes valid arguments into what the types will make of them, and says whether it changed any.
    fn reconcile(&self, args: &mut Value) -> Result<bool, String>;

    /// Whether the tool may get another value for this argument, since its type cannot be serialized to tell.
    fn may_convert_unseen(&self, args: &Value, name: &str) -> bool;
}

/// The schema of a tool's arguments or of an agent's output.
pub struct Schema {
    value: Value,
    /// The same with the order of its properties, if it came from Rust types.
    ordered: Option<Value>,
    validator: Validator,
    shape: Shape,
    reconcile: Option<Box<dyn Reconcile>>,
}

impl Schema {
    pub(super) fn new(given: Value) -> Result<Self, String> {
        if !given.is_object() || given.get("type").is_some_and(|kind| kind != "object") {
            return Err("its parameters must be a JSON Schema with \"type\": \"object\"".into());
        }
        let value = without_order(&given);
        Ok(Self {
            validator: compile(&value)?,
            shape: Shape::of(&value),
            ordered: (given != value).then_some(given),
            value,
            reconcile: None,
        })
    }

    pub(super) fn reconciling(self, reconcile: Option<Box<dyn Reconcile>>) -> Self {
        Self { reconcile, ..self }
    }

    /// The schema as it was declared.
    pub fn as_value(&self) -> &Value {
        &self.value
    }

    /// Parses JSON text, fills in defaults and validates it. The error is written for the model.
    pub fn read(&self, text: &str) -> Result<Value, InvalidArguments> {
        self.read_value(text).map_err(InvalidArguments)
    }

    fn read_value(&self, text: &str) -> Result<Value, String> {
        let mut value = if text.trim().is_empty() {
            Value::Object(Map::new())
        } else {
            parse_strictly(text)?
        };
        if !value.is_object() {
            return Err("expected a JSON object".into());
        }
        self.root().normalise(&mut value);
        self.validate(&value)?;
        self.refuse_case_twins(&value)?;
        if let Some(reconcile) = &self.reconcile
            && reconcile.reconcile(&mut value)?
        {
            self.validate(&value)
                .map_err(|problem| format!("once the tool has converted them, {problem}"))?;
        }
        Ok(value)
    }

    /// Some decoders, Go's among them, ignore the case of a key. A gate would judge `cents`, and the tool read `Cents`.
    fn refuse_case_twins(&self, args: &Value) -> Result<(), String> {
        let root = self.root();
        let names = args.as_object().into_iter().flat_map(Map::keys);
        let mut undeclared = names.filter(|name| !root.declares(name)).peekable();
        if undeclared.peek().is_none() {
            return Ok(());
        }
        // By way of upper case, so that the long s and the Kelvin sign fold as they do there.
        let fold = |name: &str| name.to_uppercase().to_lowercase();
        let declared = root.field_names().into_iter();
        let mut seen: HashMap<_, _> = declared.map(|name| (fold(name), name)).collect();
        for name in undeclared {
            if let Some(twin) = seen.insert(fold(name), name) {
                return Err(format!(
                    "{name:?} differs from {twin:?} only in letter case, so a tool may take one for the other; use one name"
                ));
            }
        }
        Ok(())
    }

    /// Whether a call may have an argument with this name.
    pub fn takes(&self, argument: &str) -> bool {
        let named = self.root().field_names();
        named.is_empty() || named.contains(&argument)
    }

    /// The first of the `wanted` arguments that the tool may read as something other than what is here.
    pub(crate) fn unseen_conversion<'a>(
        &self,
        args: &'a Value,
        wanted: impl Fn(&str) -> bool,
    ) -> Option<&'a String> {
        let types = self.reconcile.as_ref()?;
        let mut names = args.as_object()?.keys();
        names.find(|name| wanted(name) && types.may_convert_unseen(args, name))
    }

    fn validate(&self, value: &Value) -> Result<(), String> {
        if self.validator.is_valid(value) {
            return Ok(());
        }
        Err(problems::describe(self.validator.iter_errors(value)))
    }

    /// The place of the whole value.
    pub(crate) fn root(&self) -> Place<'_> {
        self.shape.root()
    }
}

/// Many schemas are written in an older draft without saying so.
fn compile(schema: &Value) -> Result<Validator, String> {
    let problem = match jsonschema::validator_for(schema) {
        Ok(validator) => return Ok(validator),
        Err(problem) => format!("its schema is not valid: {problem}"),
    };
    if schema.get("$schema").is_some() {
        return Err(problem);
    }
    // An older draft would pass over these, and so take arguments that the schema forbids.
    let mut is_newer = false;
    let mut needs_draft_7 = false;
    super::subschemas::for_each(&mut schema.clone(), &mut |keywords| {
        let has_any = |names: &[&str]| names.iter().any(|name| keywords.contains_key(*name));
        is_newer |= has_any(&[
            "prefixItems",
            "unevaluatedProperties",
            "dependentRequired",
            "dependentSchemas",
        ]);
        needs_draft_7 |= has_any(&["const", "contains", "propertyNames", "if"]);
    });
    match jsonschema::draft7::new(schema) {
        Ok(validator) if !is_newer => Ok(validator),
        _ if is_newer || needs_draft_7 => Err(problem),
        _ => jsonschema::draft4::new(schema).map_err(|_| problem),
    }
}

impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Schema({})", self.value)
    }
}

/// Compiles the schema of a typed answer. The error says what is wrong with it.
pub fn compile_schema(given: Value) -> Result<Schema, String> {
    Schema::new(given)
}

/// A schema with the order of its properties, if it came from Rust types.
pub fn ordered_schema(schema: &Schema) -> Option<&Value> {
    schema.ordered.as_ref()
}

/// Turns a validated value into the Rust type that its schema came from.
pub fn decode_value<T: DeserializeOwned>(value: &Value) -> Result<T, String> {
    T::deserialize(value)
        .or_else(|_| serde_path_to_error::deserialize(value))
        .map_err(|error| error.to_string())
}

/// Arguments do not fit a schema. The message is written for a model.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidArguments(String);

impl From<InvalidArguments> for String {
    fn from(error: InvalidArguments) -> Self {
        error.0
    }
}
