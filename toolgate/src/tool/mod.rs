//! What a tool is: its spec, its schema, and the arguments that fit it.

mod arguments;
mod closed;
mod problems;
mod schema;
mod shape;
mod spec;
mod strict;

pub use schema::Schema;
pub use spec::{Definition, InvalidTool, ToolSpec};

pub(crate) use arguments::parse_strictly;
pub(crate) use shape::Place;
pub(crate) use spec::{REQUIRES_APPROVAL, check_label, check_name, nearest};
pub(crate) use strict::{Dialect, Strict};

use schema::referent;
