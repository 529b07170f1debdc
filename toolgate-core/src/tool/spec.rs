//! A tool's declaration, and the checked form that gates and models work from.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Reconcile, Schema};
use crate::record::{Digest, OutputMarks, Trust};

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
    /// Its output is for the run's actor alone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub private: bool,
    /// Its output is private, and also for those that it names at these JSON paths. `group:NAME` is a group of the policy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub readers: Vec<String>,
    /// The destinations that get to read the call. One that is a mail address or a URL does so unmarked.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recipients: Vec<String>,
    /// Anyone may read the call.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub publishes: bool,
    /// What it sends stays inside, so private data may go there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub internal: bool,
    /// The services that carry its messages are trusted with private data. Those who read the messages may not be.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub internal_clients: bool,
    /// Fields such as `api_key` stay in its output, for the model and the journal.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reveals_credentials: bool,
    /// For each kind of thing that it makes, the JSON path of the ids in its output.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub creates: BTreeMap<String, String>,
    /// The same for the things that it looks up.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub finds: BTreeMap<String, String>,
    /// The kind of thing that a destination takes, by the parameter's name. One that the run made is vouched there.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub kinds: BTreeMap<String, String>,
    /// The destinations where a thing that the run found is vouched too. It is not for a tool that destroys.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub found: Vec<String>,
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
            private: false,
            readers: Vec::new(),
            recipients: Vec::new(),
            publishes: false,
            internal: false,
            internal_clients: false,
            reveals_credentials: false,
            creates: BTreeMap::new(),
            finds: BTreeMap::new(),
            kinds: BTreeMap::new(),
            found: Vec::new(),
        }
    }

    /// Whether it changes anything.
    pub fn has_effects(&self) -> bool {
        !self.side_effects.is_empty()
    }

    /// Whether a call that may have happened must not be made again without a person's word.
    pub fn is_at_most_once(&self) -> bool {
        self.has_effects() && !self.idempotent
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

impl InvalidTool {
    #[doc(hidden)]
    pub fn new(tool: impl Into<String>, problem: impl Into<String>) -> Self {
        Self {
            tool: tool.into(),
            problem: problem.into(),
        }
    }
}

/// A [`ToolSpec`] that has been checked, with its schema compiled.
#[derive(Debug)]
pub struct Definition {
    spec: ToolSpec,
    pub(crate) name: Arc<str>,
    digest: Digest,
    schema: Schema,
    /// What each call's record says of its output.
    pub(super) output_marks: Option<Arc<OutputMarks>>,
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
        spec.add_implied_marks();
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
        spec.check_marks().map_err(invalid)?;
        let mut canonical =
            serde_json::to_value(&spec).map_err(|error| invalid(error.to_string()))?;
        canonical.sort_all_objects();
        let name = spec.name.as_str().into();
        let digest = Digest::of(canonical.to_string().as_bytes());
        Ok(Arc::new(Self {
            output_marks: spec.output_marks(),
            spec,
            name,
            digest,
            schema,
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

/// How many valid names an error lists when none is near the wrong one.
const NAMES_LISTED: usize = 20;

/// The end of an error message about a wrong name. It offers the valid name that was likely meant, or else a list.
pub fn nearest(wrong: &str, valid: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let wrong: String = wrong.to_lowercase().chars().take(128).collect();
    let mut valid: Vec<String> = valid.into_iter().map(|name| name.as_ref().into()).collect();
    valid.sort_unstable();
    valid.dedup();
    let distance = |name: &str| strsim::damerau_levenshtein(&wrong, &name.to_lowercase());
    let is_likely = |name: &&String| {
        let name = name.to_lowercase();
        let is_part =
            wrong.len().min(name.len()) >= 3 && (name.contains(&wrong) || wrong.contains(&name));
        is_part || distance(&name) <= (wrong.len().max(name.len()) / 3).max(1)
    };
    match valid
        .iter()
        .filter(is_likely)
        .min_by_key(|name| distance(name))
    {
        Some(name) => format!("; did you mean `{name}`?"),
        None if (1..=NAMES_LISTED).contains(&valid.len()) => {
            format!("; the choices are `{}`", valid.join("`, `"))
        }
        None => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::nearest;

    #[test]
    fn only_a_likely_name_is_suggested() {
        let keys = ["tools", "verdict", "side_effects"];
        for (wrong, meant) in [
            ("tool", "tools"),
            ("Verdcit", "verdict"),
            ("effects", "side_effects"),
        ] {
            assert_eq!(nearest(wrong, keys), format!("; did you mean `{meant}`?"));
        }
        assert_eq!(
            nearest("quorum", keys),
            "; the choices are `side_effects`, `tools`, `verdict`"
        );
        assert_eq!(nearest("quorum", (0..50).map(|n| format!("tool_{n}"))), "");
    }
}
