//! The forms in which a schema goes to a provider. Whatever a form leaves out is still checked here.

mod basic;
mod names;
mod pattern;
mod portable;
mod strict;
mod unions;

use serde_json::{Map, Value};

pub(crate) use names::Renaming;
pub(crate) use strict::{Dialect, Strict};

pub(super) use basic::basic;
pub(super) use portable::Portable;
pub(super) use strict::Nulls;

/// Tells the model in the description what the form cannot say in keywords.
fn add_notes(schema: &mut Map<String, Value>, notes: &[String]) {
    if !notes.is_empty() {
        let own = schema.get("description").and_then(Value::as_str).unwrap_or_default();
        let description = format!("{own} ({})", notes.join(", "));
        schema.insert("description".into(), description.trim().into());
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::tool::{Ordered, Schema};

    /// Schemas of every construction that the forms rewrite, references that go round in circles included.
    fn schemas() -> impl Strategy<Value = Value> {
        let leaves = vec![
            json!(true),
            json!({"type": "string", "pattern": "^(?!a)"}),
            json!({"type": ["integer", "null"], "format": "uint8"}),
            json!({"enum": ["a", 1]}),
            json!({"const": "a"}),
            json!({"type": "array"}),
            json!({"$ref": "#"}),
            json!({"$ref": "#/$defs/other"}),
        ];
        prop::sample::select(leaves).prop_recursive(3, 24, 3, |inner| {
            let fields = prop::collection::btree_map("[ab]", inner.clone(), 0..3);
            let union = prop::sample::select(vec!["anyOf", "oneOf"]);
            prop_oneof![
                fields.prop_map(|fields| json!({"type": "object", "properties": fields})),
                inner.clone().prop_map(|items| json!({"type": "array", "items": items})),
                (union, prop::collection::vec(inner, 1..3)).prop_map(|(keyword, all)| json!({keyword: all})),
            ]
        })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_form_is_a_valid_schema_with_every_parameter(first in schemas(), second in schemas(), other in schemas()) {
            let variants = json!([{"properties": {"first": first}}, {"properties": {"second": second}}]);
            let other = json!({"type": "object", "properties": {"next": other}});
            for keyword in ["allOf", "oneOf"] {
                let schema = Schema::new(json!({keyword: variants, "$defs": {"other": other}})).unwrap();
                let strict = [Dialect::OpenAi, Dialect::Anthropic].map(|dialect| schema.strict(dialect).ok());
                let strict = strict.into_iter().flatten().map(|strict| strict.schema.clone());
                for form in strict.chain([schema.loose().clone(), schema.basic()]) {
                    let sent = serde_json::to_value(Ordered(&form)).unwrap();
                    prop_assert!(jsonschema::draft202012::new(&sent).is_ok(), "{}", sent);
                    prop_assert_eq!(Vec::from_iter(sent["properties"].as_object().unwrap().keys()), ["first", "second"]);
                    prop_assert!(sent.get(keyword).is_none() && !sent.to_string().contains("toolgate"));
                }
            }
        }
    }
}
