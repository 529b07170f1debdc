//! The forms in which a schema goes to a provider. Whatever a form leaves out is still checked here.

mod basic;
mod names;
mod notes;
mod pattern;
mod portable;
mod strict;
mod unions;

use std::sync::OnceLock;

use serde_json::Value;

pub(super) use names::Renaming;
pub(super) use strict::{Dialect, Strict};

use crate::tool::Schema;
use portable::Portable;
use strict::Nulls;

/// One schema in every form that it can be sent in. Write a form through [`crate::tool::Ordered`].
pub(crate) struct WireSchema {
    portable: Portable,
    nulls: Nulls,
    strict_for_openai: OnceLock<Result<Strict, String>>,
    strict_for_anthropic: OnceLock<Result<Strict, String>>,
    renaming: OnceLock<Renaming>,
}

impl WireSchema {
    pub(crate) fn of(schema: &Schema) -> Self {
        let (declared, nulls) = match crate::tool::ordered_schema(schema) {
            Some(from_rust_types) => (from_rust_types, Nulls::MeanNone),
            None => (schema.as_value(), Nulls::MayDiffer),
        };
        Self {
            portable: Portable::of(declared),
            nulls,
            strict_for_openai: OnceLock::new(),
            strict_for_anthropic: OnceLock::new(),
            renaming: OnceLock::new(),
        }
    }

    /// The form for a provider that does not enforce it.
    pub(crate) fn loose(&self) -> &Value {
        &self.portable.schema
    }

    /// The form with only the keywords that every provider knows.
    pub(super) fn basic(&self) -> Value {
        basic::basic(self.loose())
    }

    /// The form that a provider can enforce, or why there is none.
    pub(super) fn strict(&self, dialect: Dialect) -> Result<&Strict, &str> {
        let cache = match dialect {
            Dialect::OpenAi => &self.strict_for_openai,
            Dialect::Anthropic => &self.strict_for_anthropic,
        };
        let strict = cache.get_or_init(|| Strict::render(&self.portable, dialect, self.nulls));
        strict.as_ref().map_err(String::as_str)
    }

    /// Other names for the properties whose own Anthropic refuses.
    pub(super) fn renaming(&self) -> &Renaming {
        self.renaming.get_or_init(|| Renaming::of(self.loose()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::tool::Ordered;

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
                inner
                    .clone()
                    .prop_map(|items| json!({"type": "array", "items": items})),
                (union, prop::collection::vec(inner, 1..3))
                    .prop_map(|(keyword, all)| json!({keyword: all})),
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
                let schema = crate::tool::compile_schema(json!({keyword: variants, "$defs": {"other": other}})).unwrap();
                let schema = WireSchema::of(&schema);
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
