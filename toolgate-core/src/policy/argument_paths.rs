//! Looks up the arguments that a policy names in a tool's schema.

use crate::tool::{Definition, nearest};

/// Says so if a tool has no argument at this path.
pub(super) fn lacks(tool: &Definition, path: &[String]) -> Option<String> {
    let mut place = tool.schema().root();
    for (depth, name) in path.iter().enumerate() {
        place = place.item(0).unwrap_or(place);
        let names = place.field_names();
        place = match place.field(name) {
            Some(inner) => inner,
            // Below the top, a schema that names no fields leaves them open.
            None if depth > 0
                && names.is_empty()
                && !["string", "number", "integer", "boolean"]
                    .iter()
                    .any(|kind| place.admits(kind)) =>
            {
                return None;
            }
            None => {
                return Some(format!(
                    "`{}` has no argument `{}`{}",
                    tool.name,
                    path[..=depth].join("."),
                    nearest(name, names)
                ));
            }
        };
    }
    None
}
