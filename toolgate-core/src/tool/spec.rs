//! A tool's declaration, and the checked form that gates and models work from.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Reconcile, Schema};
use crate::record::{Digest, Trust};

/// The side effect that makes a tool wait for a person, whatever the gates say.
pub(crate) const REQUIRES_APPROVAL: &str = "requires_approval";

/// What a tool declares about itself. This is also the form that `toolgate tools --json` prints.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ToolSpec {
    /// The name that the model calls it by.
    pub name: String,
    /// What it does, for the model.
    #[serde(default)]
    pub description: String,
    /// The JSON Schema of its arguments.
    #[serde(default = "no_parameters")]
    pub parameters: Value,
    /// Labels for what it changes. A tool that only reads has none.
    pub side_effects: Vec<String>,
    /// The parameters that say where its effect lands.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub destinations: Vec<String>,
    /// The output that no third party can write.
    #[serde(default, skip_serializing_if = "Trust::is_none")]
    pub trusted_output: Trust,
    /// Running it twice with one idempotency key is the same as running it once.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub idempotent: bool,
    /// It is given an HTTP client.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub http: bool,
}

fn no_parameters() -> Value {
    serde_json::json!({"type": "object"})
}

impl ToolSpec {
    /// A spec with the parts that every tool needs. Pass `&[]` as the side effects of a tool that only reads.
    pub fn new(
        name: impl Into<String>,
        description: impl Into<String>,
        parameters: Value,
        side_effects: &[&str],
    ) -> Self {
        Self {
            name: name.into(),
            description: description.into(),
            parameters,
            side_effects: side_effects
                .iter()
                .map(|label| (*label).to_owned())
                .collect(),
            destinations: Vec::new(),
            trusted_output: Trust::default(),
            idempotent: false,
            http: false,
        }
    }

    /// Whether it changes anything.
    pub fn has_effects(&self) -> bool {
        !self.side_effects.is_empty()
    }

    /// Whether it never runs unapproved.
    pub fn requires_approval(&self) -> bool {
        self.side_effects
            .iter()
            .any(|label| label == REQUIRES_APPROVAL)
    }
}

/// A tool's declaration is not usable.
#[derive(Debug, Clone, thiserror::Error)]
#[error("tool `{tool}`: {problem}")]
pub struct InvalidTool {
    tool: String,
    problem: String,
}

/// A [`ToolSpec`] that has been checked, with its schema compiled.
#[derive(Debug)]
pub struct Definition {
    spec: ToolSpec,
    pub(crate) name: Arc<str>,
    digest: Digest,
    schema: Schema,
    /// The words for what the tool acts on: `file` for `delete_file(file_id)`.
    pub(crate) nouns: Vec<String>,
}

impl Definition {
    /// Checks a spec.
    pub fn new(spec: ToolSpec) -> Result<Arc<Self>, InvalidTool> {
        Self::reconciling(spec, None)
    }

    /// The same for a tool whose Rust types may read its arguments as something other than what was written.
    pub fn reconciling(
        mut spec: ToolSpec,
        reconcile: Option<Box<dyn Reconcile>>,
    ) -> Result<Arc<Self>, InvalidTool> {
        let invalid = |problem: String| InvalidTool {
            tool: spec.name.clone(),
            problem,
        };
        check_name(&spec.name).map_err(|problem| invalid(problem.into()))?;
        spec.side_effects
            .iter()
            .try_for_each(|label| check_label(label))
            .map_err(|problem| invalid(problem.into()))?;
        let schema = Schema::new(spec.parameters.take())
            .map_err(invalid)?
            .reconciling(reconcile);
        spec.parameters = schema.as_value().clone();
        if let Some(unknown) = spec
            .destinations
            .iter()
            .find(|name| schema.root().field(name).is_none())
        {
            let hint = nearest(unknown, schema.root().field_names());
            return Err(invalid(format!(
                "destination `{unknown}` is not one of its parameters{hint}"
            )));
        }
        if let Trust::Paths(paths) = &spec.trusted_output {
            for path in paths {
                serde_json_path::JsonPath::parse(path).map_err(|error| {
                    invalid(format!("trusted_output path {path:?} is not a JSON path such as $.items[*].id: {error}"))
                })?;
            }
        }
        let mut canonical =
            serde_json::to_value(&spec).map_err(|error| invalid(error.to_string()))?;
        canonical.sort_all_objects();
        let named = spec
            .destinations
            .iter()
            .map(String::as_str)
            .chain(spec.name.rsplit(['_', '-']).take(1));
        let nouns = named
            .flat_map(|name| name.split(['_', '-']))
            .map(str::to_lowercase)
            .collect();
        let name = spec.name.as_str().into();
        let digest = Digest::of(canonical.to_string().as_bytes());
        Ok(Arc::new(Self {
            spec,
            name,
            digest,
            schema,
            nouns,
        }))
    }

    /// What the tool declares.
    pub fn spec(&self) -> &ToolSpec {
        &self.spec
    }

    /// Its name, to be shared.
    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    /// The digest of all that it declares.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// The schema of its arguments.
    pub fn schema(&self) -> &Schema {
        &self.schema
    }
}

/// Checks that every provider takes a name. It is `const` so that the macro runs the same check at compile time.
pub const fn check_name(name: &str) -> Result<(), &'static str> {
    let mut rest = name.as_bytes();
    while let [
        b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'_' | b'-',
        others @ ..,
    ] = rest
    {
        rest = others;
    }
    match name.as_bytes() {
        [b'a'..=b'z' | b'A'..=b'Z', ..] if rest.is_empty() && name.len() <= 64 => Ok(()),
        _ => Err(
            "a tool's name is a letter followed by up to 63 letters, digits, `_` or `-`; choose another with `name = \"..\"`",
        ),
    }
}

/// Labels are compared exactly, so `Requires_Approval` must not pass for a label of its own.
pub const fn check_label(label: &str) -> Result<(), &'static str> {
    let mut rest = label.as_bytes();
    while let [
        b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-' | b'.' | b':' | b' ',
        others @ ..,
    ] = rest
    {
        rest = others;
    }
    if rest.is_empty()
        && !label.is_empty()
        && label.len() <= 64
        && label.trim_ascii().len() == label.len()
    {
        Ok(())
    } else {
        Err(
            "a side effect is a label of 1 to 64 lower-case letters, digits or `_-.:`, such as \"data_deletion\"",
        )
    }
}

/// The end of an error message that offers the valid name nearest to a wrong one.
pub fn nearest(wrong: &str, valid: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let wrong: String = wrong.to_lowercase().chars().take(128).collect();
    let distance = |name: &str| strsim::damerau_levenshtein(&wrong, &name.to_lowercase());
    let best = valid
        .into_iter()
        .min_by_key(|name| (distance(name.as_ref()), name.as_ref().to_owned()));
    best.map_or_else(String::new, |name| {
        format!("; did you mean `{}`?", name.as_ref())
    })
}
