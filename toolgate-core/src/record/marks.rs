//! What a tool's marks say of one call's output. It is recorded with the call, since the fold knows no tool.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json_path::JsonPath;

use super::{Leaf, for_each_leaf};

/// What starts an entry of `readers` that names a group of the policy, and is no path.
pub(crate) const GROUP: &str = "group:";

/// The marks that bear on a call's output.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct OutputMarks {
    /// It is for the run's actor and the `readers` alone.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub private: bool,
    /// The paths at which it names who else may read it, and groups that may.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub readers: Vec<String>,
    /// For each kind of thing that the call made, the path of its ids.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub creates: BTreeMap<String, String>,
    /// The same for what it found.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub finds: BTreeMap<String, String>,
    /// For a look-up, the arguments that say what to look for: all but those that have their default.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub query: Vec<String>,
}

/// The strings and numbers at a path, or in a list there. The fields of an object there may be anything, so they are not.
pub(super) fn values_at(output: &Value, path: &str) -> Vec<String> {
    let Ok(path) = JsonPath::parse(path) else {
        return Vec::new();
    };
    let mut values = Vec::new();
    for found in path.query(output).all() {
        let items = found
            .as_array()
            .map_or(std::slice::from_ref(found), Vec::as_slice);
        for item in items
            .iter()
            .filter(|item| item.is_string() || item.is_number())
        {
            for_each_leaf(item, &mut |leaf: Leaf<'_>| {
                values.push(leaf.text().into_owned())
            });
        }
    }
    values.retain(|value| !value.trim().is_empty());
    values
}
