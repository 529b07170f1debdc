//! Describes and decodes the parameters of a `#[function_tool]`.
//!
//! The work is generic over one parameter's type and not over the tool, so that a crate compiles it once for all the
//! tools that take a `String`.

use std::any::Any;
use std::sync::Arc;

use schemars::{JsonSchema, SchemaGenerator};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde::de::value::MapDeserializer;
use serde_json::{Map, Value};

use super::Failure;
use crate::tool::{
    FieldNames, Reconcile, RustType, Serializer, decode_value, schema_of_parameters,
};

type Object = Map<String, Value>;
type Decoded = Box<dyn Any + Send>;

/// One parameter, or the struct of those that have serde or schemars attributes.
pub struct Parameter {
    /// `None` for that struct, which reads every argument that no other parameter names.
    name: Option<&'static str>,
    description: &'static str,
    /// For that struct, all of the function's parameters in order, since its members need not be neighbours.
    declared: &'static [&'static str],
    rust_type: RustType,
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
                Some(given) => decode_value(
                    this.rust_type
                        .without_hidden_defaults(given)
                        .as_ref()
                        .unwrap_or(given),
                ),
                None => decode_value(&Object::new().into()).map(|Field::<T> { value }| value),
            };
            Ok(Box::new(value.map_err(|problem| format!("{name}: {problem}"))?) as Decoded)
        };
        let describe = Field::<T>::json_schema;
        Self {
            name: Some(name),
            description,
            declared: &[],
            rust_type: RustType::of::<T>(),
            describe,
            decode,
        }
    }

    /// The struct of the parameters that have attributes. `Members` is a tuple of their types, or the struct itself if
    /// an attribute changes how one is read.
    pub fn group<T, Members>(declared: &'static [&'static str]) -> Self
    where
        T: DeserializeOwned + JsonSchema + Send + 'static,
    {
        let decode = |this: &Self, all: &[Self], args: &Object| {
            let group: T = match this.rust_type.serializer {
                Some(_) => {
                    serde_path_to_error::deserialize(MapDeserializer::new(Self::grouped(all, args)))
                        .map_err(|error| error.to_string())?
                }
                None => {
                    let given = Self::grouped_value(all, args);
                    decode_value(
                        &this
                            .rust_type
                            .without_hidden_defaults(&given)
                            .unwrap_or(given),
                    )?
                }
            };
            Ok(Box::new(group) as Decoded)
        };
        let rust_type = RustType::of::<T>().read_as::<Members>();
        Self {
            name: None,
            description: "",
            declared,
            rust_type,
            describe: T::json_schema,
            decode,
        }
    }

    /// Says how the type is serialized, if it can be.
    #[must_use]
    pub fn serialized_by(mut self, serializer: Option<Serializer>) -> Self {
        self.rust_type.serializer = serializer;
        self
    }

    /// The arguments that no parameter names.
    fn grouped<'a>(all: &[Self], args: &'a Object) -> impl Iterator<Item = (&'a str, &'a Value)> {
        let is_free = move |name: &str| all.iter().all(|parameter| parameter.name != Some(name));
        args.iter()
            .map(|(name, value)| (name.as_str(), value))
            .filter(move |(name, _)| is_free(name))
    }

    fn grouped_value(all: &[Self], args: &Object) -> Value {
        Self::grouped(all, args)
            .map(|(name, value)| (name, value.clone()))
            .collect()
    }

    /// The schema of an object that has only this.
    fn schema(&self, generator: &mut SchemaGenerator) -> Value {
        let mut object = (self.describe)(generator).to_value();
        let Some(name) = self.name else { return object };
        let mut field =
            schemars::Schema::try_from(object["properties"]["value"].take()).unwrap_or_default();
        if !self.description.is_empty() {
            field.insert("description".into(), self.description.into());
        }
        object["properties"] = Value::from_iter([(name, field.to_value())]);
        if let Some(required) = object.get_mut("required") {
            *required = vec![name].into();
        }
        object
            .as_object_mut()
            .map(|object| object.remove("description"));
        object
    }

    fn field_names(&self, sample: &Value) -> Vec<FieldNames> {
        let own = self.name.map_or(Some(sample), |name| sample.get(name));
        own.map(|own| self.rust_type.field_names(own))
            .unwrap_or_default()
    }

    pub(super) fn schema_of(all: &[Self]) -> Value {
        let group = all.iter().find(|parameter| parameter.name.is_none());
        schema_of_parameters(
            &|generator| {
                all.iter()
                    .map(|parameter| parameter.schema(generator))
                    .collect()
            },
            &|sample| {
                all.iter()
                    .flat_map(|parameter| parameter.field_names(sample))
                    .collect()
            },
            group.map_or(&[], |group| group.declared),
        )
    }

    /// What makes arguments say what these parameters will hold, unless they always hold what was written.
    pub(super) fn reconciler(all: &Arc<[Self]>) -> Option<Box<dyn Reconcile>> {
        if all
            .iter()
            .all(|parameter| parameter.rust_type.is_always_literal())
        {
            return None;
        }
        Some(Box::new(Parameters(all.clone())))
    }

    fn reconcile(&self, all: &[Self], args: &mut Object) -> Result<bool, String> {
        if let Some(name) = self.name {
            let Some(given) = args.get_mut(name) else {
                return Ok(false);
            };
            return self.rust_type.reconcile(given, &format!("/{name}"));
        }
        let mut group = Self::grouped_value(all, args);
        let changed = self.rust_type.reconcile(&mut group, "")?;
        if changed && let Value::Object(fields) = group {
            args.extend(fields);
        }
        Ok(changed)
    }

    pub(super) fn decode_all(all: &[Self], args: &Value) -> Result<Arguments, String> {
        let args = args.as_object().ok_or("expected a JSON object")?;
        let decoded = all
            .iter()
            .map(|parameter| (parameter.decode)(parameter, all, args));
        Ok(Arguments(
            decoded.collect::<Result<Vec<_>, _>>()?.into_iter(),
        ))
    }
}

/// All the parameters of one function.
struct Parameters(Arc<[Parameter]>);

impl Reconcile for Parameters {
    fn reconcile(&self, args: &mut Value) -> Result<bool, String> {
        let args = args.as_object_mut().ok_or("expected a JSON object")?;
        let mut changed = false;
        for parameter in self.0.iter() {
            if !parameter.rust_type.is_always_literal() {
                changed |= parameter.reconcile(&self.0, args)?;
            }
        }
        Ok(changed)
    }

    fn may_convert_unseen(&self, args: &Value, name: &str) -> bool {
        let find = |name| self.0.iter().find(|parameter| parameter.name == name);
        if let Some(parameter) = find(Some(name)) {
            return parameter.rust_type.may_convert_unseen(&args[name]);
        }
        let (Some(group), Some(args)) = (find(None), args.as_object()) else {
            return false;
        };
        group
            .rust_type
            .may_convert_unseen(&Parameter::grouped_value(&self.0, args))
    }
}

/// The decoded arguments, in the order of their parameters.
pub struct Arguments(std::vec::IntoIter<Decoded>);

impl Arguments {
    /// Takes the next one.
    pub fn take<T: 'static>(&mut self) -> Result<T, Failure> {
        let next = self.0.next().and_then(|value| value.downcast().ok());
        next.map(|value| *value)
            .ok_or_else(|| Failure::Error("the permit is for another tool".into()))
    }
}
