//! Stands in for the names of properties that Anthropic refuses, such as `$filter` or `ids[]`.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::record::Digest;
use crate::tool::order::ORDER;
use crate::tool::{parse_strictly, subschemas};

const MAX_NAME: usize = 64;

/// The declared name for each stand-in in one schema.
pub(crate) struct Renaming(BTreeMap<String, String>);

fn is_legal(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '.' | '-')
}

/// A stand-in ends in a digest, so that no other key in the arguments can be taken for it.
fn stand_in(name: &str) -> Option<String> {
    if (1..=MAX_NAME).contains(&name.len()) && name.chars().all(is_legal) {
        return None;
    }
    let digest = Digest::of(name.as_bytes()).to_string();
    Some(format!(
        "{:.55}_{digest:.8}",
        name.replace(|character| !is_legal(character), "_")
    ))
}

impl Renaming {
    pub(super) fn of(schema: &Value) -> Self {
        let mut declared = BTreeMap::new();
        subschemas::for_each(&mut schema.clone(), &mut |keywords| {
            let names = keywords
                .get("properties")
                .and_then(Value::as_object)
                .into_iter()
                .flat_map(|all| all.keys());
            declared.extend(names.filter_map(|name| Some((stand_in(name)?, name.clone()))));
        });
        Self(declared)
    }

    /// Puts the stand-ins into a form of the schema.
    pub(crate) fn apply(&self, schema: &mut Value) {
        if self.0.is_empty() {
            return;
        }
        let renamed = |name: String| {
            stand_in(&name)
                .filter(|other| self.0.contains_key(other))
                .unwrap_or(name)
        };
        subschemas::for_each(schema, &mut |keywords| {
            if let Some(Value::Object(properties)) = keywords.get_mut("properties") {
                *properties = std::mem::take(properties)
                    .into_iter()
                    .map(|(name, field)| (renamed(name), field))
                    .collect();
            }
            for list in ["required", ORDER] {
                for name in keywords
                    .get_mut(list)
                    .and_then(Value::as_array_mut)
                    .into_iter()
                    .flatten()
                {
                    if let Value::String(name) = name {
                        *name = renamed(std::mem::take(name));
                    }
                }
            }
        });
    }

    /// Puts the declared names back into a call's arguments. Text that does not parse is left to be refused.
    pub(crate) fn undo(&self, arguments: &mut String) {
        if !self.0.is_empty()
            && let Ok(mut value) = parse_strictly(arguments)
        {
            self.undo_within(&mut value);
            *arguments = value.to_string();
        }
    }

    fn undo_within(&self, value: &mut Value) {
        match value {
            Value::Array(items) => {
                for item in items {
                    self.undo_within(item);
                }
            }
            Value::Object(fields) => {
                for field in fields.values_mut() {
                    self.undo_within(field);
                }
                for (stand_in, name) in &self.0 {
                    // If the model wrote both, neither is dropped.
                    if !fields.contains_key(name)
                        && let Some(field) = fields.remove(stand_in)
                    {
                        fields.insert(name.clone(), field);
                    }
                }
            }
            _ => {}
        }
    }
}
