//! Schemas that come from Rust types, and what it takes for gates to see the values that serde will make.

mod agreement;
mod closed;
mod layout;
mod watch;

use schemars::generate::{Contract, SchemaSettings};
use schemars::{JsonSchema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub use agreement::{RustType, Serializer};
pub use watch::FieldNames;

use self::layout::Layout;
use super::order::{self, ORDER};
use super::subschemas::merge;

fn generator(contract: Contract) -> SchemaGenerator {
    let settings = SchemaSettings::draft2020_12().with(|settings| {
        settings.meta_schema = None;
        settings.contract = contract;
    });
    settings.into_generator()
}

fn closed_schema<T: JsonSchema>(contract: Contract) -> Value {
    let mut schema = generator(contract).into_root_schema_for::<T>().to_value();
    if let Some(root) = schema.as_object_mut() {
        root.remove("title");
        closed::close(root);
    }
    schema
}

/// The schema of a Rust type. Its objects take no unknown fields, and know their order.
pub fn schema_of_type<T: JsonSchema + DeserializeOwned>() -> Value {
    let mut schema = closed_schema::<T>(Contract::Deserialize);
    let field_names = |sample: &Value| watch::decode::<T>(sample).1.field_names.into_inner();
    Layout::of(
        &schema,
        &closed_schema::<T>(Contract::Serialize),
        &field_names,
    )
    .note_order(&mut schema);
    schema
}

/// The same for one object that has the fields of several, and no default that gates would miss.
///
/// `declared` is the function's parameters in order, if that is not the order of the objects. A name in it that is no
/// field stands for the fields that it does not name.
pub fn schema_of_parameters(
    objects: &dyn Fn(&mut SchemaGenerator) -> Vec<Value>,
    field_names: &dyn Fn(&Value) -> Vec<FieldNames>,
    declared: &[&str],
) -> Value {
    let mut schema = combine(objects, Contract::Deserialize);
    let layout = Layout::of(&schema, &combine(objects, Contract::Serialize), field_names);
    layout.note_order(&mut schema);
    layout.expose_defaults(&mut schema);
    if !declared.is_empty() {
        let fields = order::names(&schema);
        let flattened: Vec<_> = fields
            .iter()
            .copied()
            .filter(|field| !declared.contains(field))
            .collect();
        let in_order = declared.iter().flat_map(|name| {
            if fields.contains(name) {
                vec![*name]
            } else {
                flattened.clone()
            }
        });
        let in_order = in_order.collect();
        schema[ORDER] = in_order;
    }
    schema
}

fn combine(objects: &dyn Fn(&mut SchemaGenerator) -> Vec<Value>, contract: Contract) -> Value {
    let mut generator = generator(contract);
    let mut root = Map::from_iter([("type".into(), "object".into())]);
    for object in objects(&mut generator).iter().filter_map(Value::as_object) {
        merge(&mut root, object);
    }
    let definitions = generator.take_definitions(true);
    if !definitions.is_empty() {
        root.insert("$defs".into(), definitions.into());
    }
    closed::close(&mut root);
    root.into()
}
