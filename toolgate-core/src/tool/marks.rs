//! A tool's marks on private data and on things: their checks, and what they imply.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::{Definition, ToolSpec};
use crate::record::{GROUP, OutputMarks, Takes, Trust, is_same_value};

/// The side effect of a tool that destroys what it is aimed at.
const DATA_DELETION: &str = "data_deletion";
/// The side effect of a tool that sends someone a message.
const COMMUNICATION: &str = "communication";

impl ToolSpec {
    /// Readers make a tool private, and a recipient or a parameter with a kind is a destination.
    pub(super) fn add_implied_marks(&mut self) {
        self.private |= !self.readers.is_empty();
        for name in self.recipients.iter().chain(self.kinds.keys()) {
            if !self.destinations.contains(name) {
                self.destinations.push(name.clone());
            }
        }
    }

    /// Checks all that can be checked without its schema.
    pub(crate) fn check_marks(&self) -> Result<(), String> {
        if let Trust::Paths(paths) = &self.trusted_output {
            for path in paths {
                check_path("trusted_output", path)?;
            }
        }
        for entry in &self.readers {
            match entry.strip_prefix(GROUP) {
                None => check_path("readers", entry)?,
                Some("") => return Err("a group among `readers` is written \"group:NAME\"".into()),
                Some(_) => {}
            }
        }
        for (mark, paths) in [("creates", &self.creates), ("finds", &self.finds)] {
            for (kind, path) in paths {
                check_kind(kind)?;
                check_path(mark, path)?;
            }
        }
        for kind in self.kinds.values() {
            check_kind(kind)?;
        }
        if let Some(name) = self
            .found
            .iter()
            .find(|name| !self.kinds.contains_key(*name))
        {
            return Err(format!(
                "`found` needs to know what `{name}` takes; give it a kind, such as \"file\""
            ));
        }
        if self.publishes && self.internal {
            return Err("a tool that `publishes` is not `internal`; keep one of the two".into());
        }
        Ok(())
    }

    pub(super) fn output_marks(&self) -> Option<Arc<OutputMarks>> {
        let marks = OutputMarks {
            private: self.private,
            readers: self.readers.clone(),
            creates: self.creates.clone(),
            finds: self.finds.clone(),
            query: Vec::new(),
        };
        (marks != OutputMarks::default()).then(|| Arc::new(marks))
    }

    /// What a destination takes.
    pub(crate) fn takes(&self, parameter: &str) -> Takes<'_> {
        Takes {
            kind: self.kinds.get(parameter).map(String::as_str),
            found: self.found.iter().any(|name| name == parameter),
        }
    }

    pub(crate) fn destroys(&self) -> bool {
        self.side_effects.iter().any(|label| label == DATA_DELETION)
    }

    pub(crate) fn communicates(&self) -> bool {
        self.side_effects.iter().any(|label| label == COMMUNICATION)
    }

    /// Takes in that all its clients are `internal`. A message does not stay with the service that carries it.
    #[doc(hidden)]
    pub fn trust_its_clients(&mut self) {
        if self.communicates() {
            self.internal_clients = true;
        } else {
            self.internal |= !self.publishes;
        }
    }

    /// The first of its marks that restricts, and that `other` lacks.
    pub(crate) fn mark_missing_from(&self, other: &Self) -> Option<&'static str> {
        let is_private = |spec: &Self| spec.private || !spec.readers.is_empty();
        let has_kind = |name: &String| other.kinds.contains_key(name);
        let missing = [
            ("private", is_private(self) && !is_private(other)),
            ("publishes", self.publishes && !other.publishes),
            (
                "recipients",
                !self
                    .recipients
                    .iter()
                    .all(|name| other.recipients.contains(name)),
            ),
            ("kinds", !self.kinds.keys().all(has_kind)),
        ];
        Some(missing.into_iter().find(|(_, is_missing)| *is_missing)?.0)
    }

    /// Takes on each mark of another declaration of the same tool that restricts, so that neither can take one away.
    #[doc(hidden)]
    pub fn narrow_by(&mut self, other: &Self) {
        let is_private = self.private || !self.readers.is_empty();
        if other.private && is_private {
            self.readers.retain(|entry| other.readers.contains(entry));
        } else if other.private {
            self.readers.clone_from(&other.readers);
        }
        self.private |= other.private;
        self.publishes |= other.publishes;
        if other.http {
            self.internal = other.internal;
            self.internal_clients = other.internal_clients;
            self.http = true;
        } else {
            self.internal &= other.internal;
        }
        self.reveals_credentials &= other.reveals_credentials;
        self.internal &= !self.publishes;
        self.recipients.extend(other.recipients.iter().cloned());
        self.found
            .retain(|name| other.found.contains(name) || !other.kinds.contains_key(name));
        self.kinds.extend(other.kinds.clone());
    }

    /// Makes the paths of its marks start at this field of its output.
    #[doc(hidden)]
    pub fn move_paths_below(&mut self, field: &str) {
        let things = [&mut self.creates, &mut self.finds]
            .into_iter()
            .flat_map(BTreeMap::values_mut);
        for path in things.chain(&mut self.readers) {
            if let Some(rest) = path.strip_prefix('$') {
                *path = format!("$.{field}{rest}");
            }
        }
    }
}

impl Definition {
    /// What the record of a call with these arguments says of its output.
    pub(crate) fn marks_of_call(&self, args: &Value) -> Option<Arc<OutputMarks>> {
        let marks = self.output_marks.as_ref()?;
        if marks.finds.is_empty() {
            return Some(marks.clone());
        }
        let parameters = &self.spec().parameters["properties"];
        let given = args.as_object().into_iter().flatten();
        let query = given
            .filter(|(name, value)| !is_same_value(value, &parameters[name.as_str()]["default"]));
        Some(Arc::new(OutputMarks {
            query: query.map(|(name, _)| name.clone()).collect(),
            ..OutputMarks::clone(marks)
        }))
    }
}

fn check_path(mark: &str, path: &str) -> Result<(), String> {
    match serde_json_path::JsonPath::parse(path) {
        Ok(_) => Ok(()),
        Err(error) => Err(format!(
            "{mark} path {path:?} is not a JSON path such as $.items[*].id: {error}"
        )),
    }
}

/// Kinds are compared exactly, so `File` must not pass for a kind of its own. It is `const` for the macro's sake.
pub const fn check_kind(kind: &str) -> Result<(), &'static str> {
    let mut rest = kind.as_bytes();
    while let [
        b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-' | b' ' | 0x80..,
        others @ ..,
    ] = rest
    {
        rest = others;
    }
    if rest.is_empty()
        && !kind.is_empty()
        && kind.len() <= 64
        && kind.trim_ascii().len() == kind.len()
    {
        Ok(())
    } else {
        Err(
            "a kind is a word of up to 64 bytes in lower case, such as \"file\" or \"calendar_event\"",
        )
    }
}
