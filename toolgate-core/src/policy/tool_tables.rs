//! The `[tools.NAME]` tables of a policy file, which label the tools of other programs.

use std::collections::BTreeMap;

use serde_json::{Map, json};
use toml::Spanned;

use super::error::{PolicyError, Source};
use super::labels::{McpLabels, legal_name};
use crate::tool::{Definition, ToolSpec};

/// The tables of one file, by the names that callers use, in lower case.
#[derive(Debug, Default)]
pub struct ToolTables(BTreeMap<String, ToolTable>);

#[derive(Debug)]
struct ToolTable {
    spec: ToolSpec,
    /// Where it starts in the file.
    at: usize,
}

impl ToolTables {
    pub(super) fn read(
        source: &Source,
        written: BTreeMap<Spanned<String>, McpLabels>,
    ) -> Result<Self, PolicyError> {
        let mut tables = BTreeMap::<String, ToolTable>::new();
        for (key, labels) in written {
            let at = key.span().start;
            let called = legal_name(key.get_ref());
            let spec = spec_of(&called, labels);
            Definition::new(spec.clone()).map_err(|problem| source.error(at, problem))?;
            let called = called.to_ascii_lowercase();
            if tables.contains_key(&called)
                || tables.values().any(|table| table.spec.name == spec.name)
            {
                return Err(source.error(
                    at,
                    format_args!("two tables label the tool `{}`; keep one", spec.name),
                ));
            }
            tables.insert(called, ToolTable { spec, at });
        }
        Ok(Self(tables))
    }

    /// Their tools.
    pub fn specs(&self) -> impl Iterator<Item = &ToolSpec> {
        self.0.values().map(|table| &table.spec)
    }

    /// Finds a tool by the name that its callers use, or else the one that its table gives it.
    pub fn find(&self, name: &str) -> Option<&ToolSpec> {
        let called = self
            .0
            .get(&name.to_ascii_lowercase())
            .map(|table| &table.spec);
        called.or_else(|| {
            self.specs()
                .find(|spec| spec.name.eq_ignore_ascii_case(name))
        })
    }

    /// Whether a tool is one of theirs, and nothing says which arguments it takes.
    pub(super) fn takes_any_argument(&self, tool: &ToolSpec) -> bool {
        tool.parameters["additionalProperties"].is_object()
            && tool.parameters.get("properties").is_none()
            && self.specs().any(|spec| spec.name == tool.name)
    }

    /// A tool that is declared in code is judged as declared, so a table that says more of it would be ignored.
    pub(super) fn check_against(
        &self,
        source: &Source,
        tool: &ToolSpec,
    ) -> Result<(), PolicyError> {
        let Some(table) = self.0.get(&tool.name.to_ascii_lowercase()) else {
            return Ok(());
        };
        let extra_effects = table
            .spec
            .side_effects
            .iter()
            .filter(|label| !tool.side_effects.contains(label));
        let extra_destinations = table
            .spec
            .destinations
            .iter()
            .filter(|name| !tool.destinations.contains(name));
        let extra = extra_effects
            .chain(extra_destinations)
            .next()
            .map(String::as_str);
        let Some(extra) = extra.or_else(|| table.spec.mark_missing_from(tool)) else {
            return Ok(());
        };
        let name = &tool.name;
        Err(source.error(
            table.at,
            format_args!("the tool `{name}` is declared in code, and a table cannot add `{extra}`; declare it there"),
        ))
    }
}

fn spec_of(called: &str, labels: McpLabels) -> ToolSpec {
    let any_value = json!({"type": ["string", "number", "boolean", "null", "array", "object"]});
    let parameters = match &labels.arguments {
        None => json!({"type": "object", "additionalProperties": any_value}),
        Some(listed) => {
            let marked = labels.destinations.iter().chain(&labels.recipients);
            let names = listed.iter().chain(marked).chain(labels.kinds.keys());
            let properties: Map<_, _> = names
                .map(|name| (name.clone(), any_value.clone()))
                .collect();
            json!({"type": "object", "properties": properties, "additionalProperties": false})
        }
    };
    let mut spec = ToolSpec::new(
        labels.name.as_deref().unwrap_or(called),
        "",
        parameters,
        &[],
    );
    labels.apply_to(&mut spec);
    spec
}
