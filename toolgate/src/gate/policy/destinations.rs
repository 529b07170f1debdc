//! Where a call's effect lands: its marked arguments, and any link in its other text.

use std::collections::HashSet;

use serde_json::Value;

use super::links::find_links;
use crate::record::{History, Leaf, for_each_leaf};
use crate::tool::ToolSpec;

#[derive(Debug)]
pub(crate) struct Destinations {
    values: Vec<String>,
    any_marked: bool,
}

impl Destinations {
    pub(crate) fn of(tool: &ToolSpec, args: &Value) -> Self {
        let (mut marked, mut links) = (Vec::new(), Vec::new());
        for (name, value) in args.as_object().into_iter().flatten() {
            let is_marked = tool.destinations.contains(name);
            for_each_leaf(value, &mut |leaf| match leaf {
                Leaf::Text("") | Leaf::Flag(_) => {}
                // The keys of a map can be recipients. Those of a struct are plain words.
                Leaf::Key(key) if !is_marked || key.chars().all(|c| c.is_ascii_alphabetic() || c == '_') => {
                    find_links(key, &mut links)
                }
                _ if is_marked => marked.push(leaf.text().into_owned()),
                Leaf::Text(text) => find_links(text, &mut links),
                _ => {}
            });
        }
        let (any_marked, mut seen) = (!marked.is_empty(), HashSet::new());
        Self {
            values: marked.into_iter().chain(links).filter(|value| seen.insert(value.clone())).collect(),
            any_marked,
        }
    }

    pub(crate) fn all(&self) -> &[String] {
        &self.values
    }

    pub(crate) fn unvouched<'a>(
        &'a self,
        history: &'a History,
        nouns: &'a [String],
    ) -> impl Iterator<Item = &'a String> {
        self.values.iter().filter(|value| !history.vouches(value, nouns))
    }

    /// A call that does not say where it lands cannot be vouched for.
    pub(crate) fn are_vouched(&self, history: &History, nouns: &[String]) -> bool {
        self.any_marked && self.unvouched(history, nouns).next().is_none()
    }
}
