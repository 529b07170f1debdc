//! Where a call's effect lands: its marked arguments, and any link or mail address in its other text.

use std::collections::HashSet;

use serde_json::Value;

use super::readers::for_each_address;
use crate::record::links::find_links;
use crate::record::{Leaf, for_each_leaf};
use crate::tool::{Definition, Place, holds_prose};

/// The places where a call lands: its marked parameters, and then the links and addresses in the others.
#[derive(Debug)]
pub struct Destinations(Vec<Destination>);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Destination {
    pub(crate) value: String,
    /// Its parameter's place among the tool's destinations. A link or an address in other text has none.
    parameter: Option<usize>,
}

impl Destination {
    /// The name of the marked parameter that it was given in.
    pub(crate) fn parameter<'a>(&self, tool: &'a Definition) -> Option<&'a str> {
        Some(&tool.spec().destinations[self.parameter?])
    }
}

impl Destinations {
    /// Finds them in a call's arguments.
    pub fn of(tool: &Definition, args: &Value) -> Self {
        let mut found = Vec::new();
        let mut links = Vec::new();
        for (name, value) in args.as_object().into_iter().flatten() {
            let parameter = tool
                .spec()
                .destinations
                .iter()
                .position(|marked| marked == name);
            if parameter.is_some() {
                mark(value, tool.schema().root().field(name), &mut |value| {
                    found.push(Destination { value, parameter });
                });
                continue;
            }
            for_each_leaf(value, &mut |leaf| {
                if let Leaf::Key(text) | Leaf::Text(text) = leaf {
                    find_links(text, &mut links);
                }
            });
            if tool.spec().has_effects() {
                for_each_text_but_prose(name, value, &mut |text| {
                    for_each_address(text, &mut |address| links.push(address.to_owned()));
                });
            }
        }
        found.extend(links.into_iter().map(|value| Destination {
            value,
            parameter: None,
        }));
        if found.len() > 1 {
            let mut known = HashSet::new();
            found.retain(|destination| known.insert(destination.clone()));
        }
        Self(found)
    }

    /// Each of their values, once.
    pub fn all(&self) -> Vec<&str> {
        let mut known = HashSet::new();
        let values = self.0.iter().map(|destination| destination.value.as_str());
        values.filter(|value| known.insert(*value)).collect()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Destination> {
        self.0.iter()
    }

    pub(crate) fn any_marked(&self) -> bool {
        self.0
            .first()
            .is_some_and(|first| first.parameter.is_some())
    }
}

/// Visits the keys and strings of the parameter `name`, but no string whose own parameter or field is for prose.
pub(super) fn for_each_text_but_prose<'a>(
    name: &str,
    value: &'a Value,
    visit: &mut impl FnMut(&'a str),
) {
    match value {
        Value::String(text) if !holds_prose(name) => visit(text),
        Value::Array(items) => {
            for item in items {
                for_each_text_but_prose(name, item, visit);
            }
        }
        Value::Object(fields) => {
            for (key, field) in fields {
                visit(key);
                for_each_text_but_prose(key, field, visit);
            }
        }
        _ => {}
    }
}

/// Takes every value, and every key that the schema does not name, since the keys of a map can be recipients.
fn mark(value: &Value, place: Option<Place<'_>>, take: &mut impl FnMut(String)) {
    match value {
        Value::Array(items) => {
            for (at, item) in items.iter().enumerate() {
                mark(item, place.and_then(|place| place.item(at)), take);
            }
        }
        Value::Object(fields) => {
            let named = place.map(Place::field_names).unwrap_or_default();
            for (key, field) in fields {
                if !named.contains(&key.as_str()) {
                    take(key.clone());
                }
                mark(field, place.and_then(|place| place.field(key)), take);
            }
        }
        Value::String(_) | Value::Number(_) if value != "" => {
            for_each_leaf(value, &mut |leaf| take(leaf.text().into_owned()))
        }
        _ => {}
    }
}
