//! What a tool is: its spec, its schema, and the arguments that fit it.

mod arguments;
pub(crate) mod order;
mod problems;
mod schema;
mod shape;
mod spec;
pub(crate) mod subschemas;
mod typed;

pub use schema::Schema;
pub use spec::{Definition, InvalidTool, ToolSpec};

pub(crate) use arguments::parse_strictly;
pub(crate) use order::Ordered;
pub(crate) use schema::Reconcile;
pub(crate) use shape::Place;
pub(crate) use spec::{REQUIRES_APPROVAL, check_label, check_name, nearest};
pub(crate) use typed::{FieldNames, RustType, Serializer, schema_of_parameters, schema_of_type};
