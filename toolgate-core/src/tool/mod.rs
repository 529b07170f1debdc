//! What a tool is: its spec, its schema, and the arguments that fit it.

mod arguments;
mod marks;
pub mod order;
mod problems;
mod prose;
mod schema;
mod shape;
mod spec;
pub mod subschemas;
mod typed;

pub use schema::{InvalidArguments, Schema, compile_schema, decode_value, ordered_schema};
pub use spec::{Definition, InvalidTool, ToolSpec};

pub use arguments::parse_strictly;
pub use marks::check_kind;
pub use order::Ordered;
pub use prose::{ends_in_one_of, holds_prose};
pub use schema::Reconcile;
pub(crate) use shape::Place;
pub(crate) use spec::REQUIRES_APPROVAL;
pub use spec::{check_label, check_name, nearest};
pub use typed::{FieldNames, RustType, Serializer, schema_of_parameters, schema_of_type};
