//! The tools of other programs. Their labels come from the policy's `[tools.NAME]` tables and from the store.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use serde_json::json;

use super::{Guard, GuardError, Tool};
use crate::ConfigError;
use crate::gate::ToolHost;
use crate::gate::policy::{UNLABELLED, legal_name};
use crate::record::Timestamp;
use crate::tool::{Definition, ToolSpec};

/// How long the store's word on a tool is used before it is read again.
const FRESH: Duration = Duration::from_secs(1);
/// The tools are forgotten past this many, in case a caller makes up tools without end.
const MAX_KEPT: usize = 4096;

/// A tool as it is known here.
#[derive(Clone)]
pub(super) struct Listed {
    pub(super) tool: Tool,
    /// Whether a runner recorded it, and so its parameters are known.
    pub(super) has_schema: bool,
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    name: String,
    /// The side effects that the caller declares, if it gives any word on them.
    declared: Option<Vec<String>>,
    /// The policy's tables that were in force.
    tables: Arc<str>,
}

#[derive(Default)]
pub(super) struct Catalog {
    listed: RwLock<HashMap<Key, (Listed, Timestamp)>>,
    /// Callers that need the store's specs at the same time take turns, and all but the first find their tool kept.
    reading: tokio::sync::Mutex<()>,
}

impl Catalog {
    fn kept(&self, key: &Key, now: Timestamp) -> Option<Listed> {
        let listed = self.listed.read();
        let (tool, read_at) = listed.get(key)?;
        (*read_at <= now && now.since(*read_at) < FRESH).then(|| tool.clone())
    }

    fn keep(&self, key: Key, tool: Listed, read_at: Timestamp) {
        let mut listed = self.listed.write();
        if listed.len() == MAX_KEPT {
            listed.clear();
        }
        listed.insert(key, (tool, read_at));
    }
}

impl Guard {
    /// The tool that another program calls by this name. Its caller cannot label it.
    pub(super) async fn outside_tool(&self, name: &str) -> Result<Tool, GuardError> {
        Ok(self.look_up(&legal_name(name), None).await?.tool)
    }

    /// The same, with any side effects that its caller declares added.
    pub(super) async fn look_up(
        &self,
        name: &str,
        declared: Option<&[String]>,
    ) -> Result<Listed, GuardError> {
        let catalog = &self.0.catalog;
        let tables = self.current_policy().await.version();
        let key = Key {
            name: name.to_owned(),
            declared: declared.map(<[_]>::to_vec),
            tables,
        };
        if let Some(listed) = catalog.kept(&key, self.store().now()) {
            return Ok(listed);
        }
        let _reading = catalog.reading.lock().await;
        let now = self.store().now();
        if let Some(listed) = catalog.kept(&key, now) {
            return Ok(listed);
        }
        let table = self.policy().tool_table(name);
        let wanted = table.map_or_else(|| name.to_owned(), |table| table.name);
        // Another letter case must not shed the side effects that the store has for the name.
        let is_namesake = move |name: &str| name.eq_ignore_ascii_case(&wanted);
        let recorded = Box::pin(self.store().tools_where(is_namesake)).await?;
        let listed = self.define(&key, recorded)?;
        catalog.keep(key, listed.clone(), now);
        Ok(listed)
    }

    /// Side effects add up, so that no source can take away one that another knows of.
    fn define(&self, key: &Key, recorded: Vec<ToolSpec>) -> Result<Listed, ConfigError> {
        let table = self.policy().tool_table(&key.name);
        let name = table.as_ref().map_or(&key.name, |table| &table.name);
        let recorded = recorded.into_iter().max_by_key(|spec| spec.name == *name);

        let has_schema = recorded.is_some();
        let mut spec = match (table, recorded) {
            (Some(mut table), Some(recorded)) => {
                add_labels(
                    &mut table,
                    recorded
                        .side_effects
                        .iter()
                        .filter(|label| *label != UNLABELLED),
                );
                table.narrow_by(&recorded);
                // A recorded schema that names no parameter must not lift the table's `arguments`.
                let names_some = |spec: &ToolSpec| spec.parameters.get("properties").is_some();
                if names_some(&recorded) || !names_some(&table) {
                    table.parameters = recorded.parameters;
                }
                table.destinations.extend(recorded.destinations);
                table
            }
            (Some(spec), None) | (None, Some(spec)) => spec,
            (None, None) => {
                let side_effects = if key.declared.is_some() {
                    &[][..]
                } else {
                    &[UNLABELLED]
                };
                ToolSpec::new(&key.name, "", json!({"type": "object"}), side_effects)
            }
        };
        add_labels(&mut spec, key.declared.iter().flatten());
        Ok(Listed {
            tool: Tool::declared(Definition::new(spec)?).hosted_by(ToolHost::Other),
            has_schema,
        })
    }
}

fn add_labels<'a>(spec: &mut ToolSpec, labels: impl Iterator<Item = &'a String>) {
    for label in labels {
        if !spec.side_effects.contains(label) {
            spec.side_effects.push(label.clone());
        }
    }
}
