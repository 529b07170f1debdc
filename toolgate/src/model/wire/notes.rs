//! Says in a schema's description what its keywords cannot.

use serde_json::{Map, Value};

/// Tells the model in the description what the form cannot say in keywords.
pub(super) fn add_notes(schema: &mut Map<String, Value>, notes: &[String]) {
    if !notes.is_empty() {
        let own = schema
            .get("description")
            .and_then(Value::as_str)
            .unwrap_or_default();
        let description = format!("{own} ({})", notes.join(", "));
        schema.insert("description".into(), description.trim().into());
    }
}
