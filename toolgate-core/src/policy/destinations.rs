//! Where a call's effect lands: its marked arguments, and any link in its other text.

use std::collections::HashSet;

use serde_json::Value;

use super::links::find_links;
use crate::record::{History, Leaf, for_each_leaf};
use crate::tool::{Definition, Place};

/// The places where a call lands: its marked parameters, and the links in the others.
#[derive(Debug)]
pub struct Destinations {
    values: Vec<String>,
    any_marked: bool,
}

impl Destinations {
    /// Finds them in a call's arguments.
    pub fn of(tool: &Definition, args: &Value) -> Self {
        let mut marked = Vec::new();
        let mut links = Vec::new();
        for (name, value) in args.as_object().into_iter().flatten() {
            if tool.spec().destinations.contains(name) {
                mark(value, tool.schema().root().field(name), &mut marked);
                continue;
            }
            for_each_leaf(value, &mut |leaf| {
                if let Leaf::Key(text) | Leaf::Text(text) = leaf {
                    find_links(text, &mut links);
                }
            });
        }
        let any_marked = !marked.is_empty();
        let mut seen = HashSet::new();
        Self {
            values: marked
                .into_iter()
                .chain(links)
                .filter(|value| seen.insert(value.clone()))
                .collect(),
            any_marked,
        }
    }

    /// Each of them, once.
    pub fn all(&self) -> &[String] {
        &self.values
    }

    /// Those that nobody has vouched for.
    pub fn strangers(&self, history: &History, tool: &Definition) -> Vec<String> {
        self.unvouched(history, &tool.nouns).cloned().collect()
    }

    fn unvouched<'a>(
        &'a self,
        history: &'a History,
        nouns: &'a [String],
    ) -> impl Iterator<Item = &'a String> {
        self.values
            .iter()
            .filter(|value| !history.vouches(value, nouns))
    }

    /// A call that does not say where it lands cannot be vouched for.
    pub(crate) fn are_vouched(&self, history: &History, nouns: &[String]) -> bool {
        self.any_marked && self.unvouched(history, nouns).next().is_none()
    }
}

/// Takes every value, and every key that the schema does not name, since the keys of a map can be recipients.
fn mark(value: &Value, place: Option<Place<'_>>, marked: &mut Vec<String>) {
    match value {
        Value::Array(items) => {
            items
                .iter()
                .enumerate()
                .for_each(|(at, item)| mark(item, place.and_then(|place| place.item(at)), marked));
        }
        Value::Object(fields) => {
            let named = place.map(Place::field_names).unwrap_or_default();
            for (key, field) in fields {
                marked.extend(
                    Some(key)
                        .filter(|key| !named.contains(&key.as_str()))
                        .cloned(),
                );
                mark(field, place.and_then(|place| place.field(key)), marked);
            }
        }
        Value::String(_) | Value::Number(_) if value != "" => {
            for_each_leaf(value, &mut |leaf| marked.push(leaf.text().into_owned()))
        }
        _ => {}
    }
}
