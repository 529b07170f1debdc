//! Describes and decodes the parameters of a `#[function_tool]`.
//!
//! The work is generic over one parameter's type and not over the tool, so that a crate compiles it once for all the
//! tools that take a `String`.

use std::any::Any;

use schemars::{JsonSchema, SchemaGenerator};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde::de::value::MapDeserializer;
use serde_json::{Map, Value};

use super::Failure;
use crate::tool::Schema;

type Object = Map<String, Value>;
type Decoded = Box<dyn Any + Send>;

/// One parameter, or the struct of those that have serde or schemars attributes.
pub struct Parameter {
    /// `None` for that struct, which reads every argument that no other parameter names.
    name: Option<&'static str>,
    description: &'static str,
    describe: fn(&mut SchemaGenerator) -> schemars::Schema,
    decode: fn(&Self, &[Self], &Object) -> Result<Decoded, String>,
}

/// Leaves it to the derives whether a `T` may be left out.
#[derive(Deserialize, JsonSchema)]
struct Field<T> {
    value: T,
}

impl Parameter {
    pub(crate) fn named<T>(name: &'static str, description: &'static str) -> Self
    where
        T: DeserializeOwned + JsonSchema + Send + 'static,
    {
        let decode = |this: &Self, _: &[Self], args: &Object| {
            let name = this.name.unwrap_or_default();
            let value = match args.get(name) {
                Some(given) => Schema::decode(given),
                None => Schema::decode(&Object::new().into()).map(|Field::<T> { value }| value),
            };
            Ok(Box::new(value.map_err(|problem| format!("{name}: {problem}"))?) as Decoded)
        };
        Self { name: Some(name), description, describe: Field::<T>::json_schema, decode }
    }

    /// The struct of the parameters that have attributes.
    pub fn group<T: DeserializeOwned + JsonSchema + Send + 'static>() -> Self {
        let decode = |_: &Self, all: &[Self], args: &Object| {
            let is_free = |name: &str| all.iter().all(|parameter| parameter.name != Some(name));
            let free = args.iter().map(|(name, value)| (name.as_str(), value)).filter(|(name, _)| is_free(name));
            let group = serde_path_to_error::deserialize::<_, T>(MapDeserializer::new(free));
            Ok(Box::new(group.map_err(|error| error.to_string())?) as Decoded)
        };
        Self { name: None, description: "", describe: T::json_schema, decode }
    }

    /// The schema of an object that has only this.
    fn schema(&self, generator: &mut SchemaGenerator) -> Value {
        let mut object = (self.describe)(generator).to_value();
        let Some(name) = self.name else { return object };
        let mut field = schemars::Schema::try_from(object["properties"]["value"].take()).unwrap_or_default();
        if !self.description.is_empty() {
            field.insert("description".into(), self.description.into());
        }
        object["properties"] = Value::from_iter([(name, field.to_value())]);
        if let Some(required) = object.get_mut("required") {
            *required = vec![name].into();
        }
        object.as_object_mut().map(|object| object.remove("description"));
        object
    }

    pub(super) fn schema_of(all: &[Self]) -> Value {
        Schema::combine(|generator| all.iter().map(|parameter| parameter.schema(generator)).collect())
    }

    pub(super) fn decode_all(all: &[Self], args: &Value) -> Result<Arguments, String> {
        let args = args.as_object().ok_or("expected a JSON object")?;
        let decoded = all.iter().map(|parameter| (parameter.decode)(parameter, all, args));
        Ok(Arguments(decoded.collect::<Result<Vec<_>, _>>()?.into_iter()))
    }
}

/// The decoded arguments, in the order of their parameters.
pub struct Arguments(std::vec::IntoIter<Decoded>);

impl Arguments {
    /// Takes the next one.
    pub fn take<T: 'static>(&mut self) -> Result<T, Failure> {
        let next = self.0.next().and_then(|value| value.downcast().ok());
        next.map(|value| *value).ok_or_else(|| Failure::Error("the permit is for another tool".into()))
    }
}
