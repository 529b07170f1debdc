//! Who may read all the private output that a session has seen.
//!
//! The actor always may, and so is not kept here. Names are kept as the tools gave them, since groups are the policy's.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::addresses::mail_address;
use super::marks::{GROUP, values_at};
use super::{CallId, Json, Judgement};

/// How many reads, and how many readers, a question lists.
const LISTED: usize = 20;

/// Why a call would take private data beyond its readers.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Leak {
    /// The latest calls that read private data, 20 at most. Those that a restore lost are not among them.
    pub read: Vec<ToolUse>,
    /// Who may read all of it, beside the actor. 20 at most.
    pub readers: Vec<String>,
    /// Who would read the call, and may not.
    pub outsiders: Vec<String>,
}

impl std::fmt::Display for Leak {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut read: Vec<_> = self.read.iter().map(ToString::to_string).collect();
        if read.is_empty() {
            read.push("any call that a restore lost".to_owned());
        }
        let readers = ["the actor"]
            .into_iter()
            .chain(self.readers.iter().map(String::as_str));
        write!(
            f,
            "read by {}; may be read by {}; would be read by {}",
            read.join(", "),
            readers.collect::<Vec<_>>().join(", "),
            self.outsiders.join(", ")
        )
    }
}

/// One call of a tool.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolUse {
    /// The call.
    pub call: CallId,
    /// The tool's name.
    pub tool: Arc<str>,
}

impl ToolUse {
    pub(super) fn of(call: &Judgement) -> Self {
        Self {
            call: call.call,
            tool: call.tool.clone(),
        }
    }
}

impl std::fmt::Display for ToolUse {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", self.tool, self.call)
    }
}

type Readers = BTreeSet<String>;

#[derive(Debug, Default)]
pub(crate) struct Audience {
    /// The readers of each output, each set once.
    sets: HashSet<Readers>,
    /// In how many of those sets each name is.
    counts: HashMap<String, usize>,
    /// The latest reads.
    reads: BTreeMap<CallId, ToolUse>,
    /// Output that is on its way to the model. Calls that it proposed before seeing it hold nothing of it.
    ahead: Vec<(ToolUse, Readers)>,
    /// Calls whose output a session's caller may have shown its model, and has not reported. Their readers are not known.
    unreported: BTreeMap<CallId, ToolUse>,
}

impl Audience {
    /// Whether the model has seen private output.
    pub(crate) fn is_limited(&self) -> bool {
        !self.sets.is_empty() || !self.unreported.is_empty()
    }

    /// Whether it will have at its next turn.
    pub(super) fn will_be_limited(&self) -> bool {
        self.is_limited() || !self.ahead.is_empty()
    }

    /// Whether someone may read all of it. `names` are their own name and their groups', each once.
    pub(crate) fn admits(&self, names: &[&str]) -> bool {
        if !self.unreported.is_empty() {
            return false;
        }
        let counts = names.iter().filter_map(|name| self.counts.get(*name));
        if counts.clone().any(|count| *count == self.sets.len()) {
            return true;
        }
        // Only someone who reads some outputs under one name, and the rest under another, costs a pass over them.
        let is_in = |readers: &Readers| names.iter().any(|name| readers.contains(*name));
        counts.sum::<usize>() >= self.sets.len() && self.sets.iter().all(is_in)
    }

    /// Every name that some output gave.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.counts.keys().map(String::as_str)
    }

    pub(crate) fn describe(&self, mut readers: Vec<String>, outsiders: Vec<String>) -> Leak {
        readers.sort_unstable();
        readers.truncate(LISTED);
        let reads = self.reads.values().chain(self.unreported.values());
        let mut read: Vec<_> = reads.rev().take(LISTED).cloned().collect();
        read.reverse();
        Leak {
            read,
            readers,
            outsiders,
        }
    }

    /// Takes in a private call's result. An error may hold the data too, and names no reader.
    ///
    /// `written` are the entries of its tool's `readers`.
    pub(super) fn read(&mut self, call: ToolUse, written: &[String], output: Option<&Json>) {
        let output = output
            .filter(|_| !written.is_empty())
            .and_then(|output| output.decode::<Value>().ok());
        let mut readers = Readers::new();
        for entry in written {
            if entry.starts_with(GROUP) {
                readers.insert(reader_name(entry));
            } else if let Some(output) = &output {
                readers.extend(
                    values_at(output, entry)
                        .iter()
                        .map(|name| reader_name(name)),
                );
            }
        }
        self.unreported.remove(&call.call);
        self.ahead.push((call, readers));
    }

    pub(super) fn note_unreported(&mut self, call: &Judgement) {
        self.unreported.insert(call.call, ToolUse::of(call));
    }

    /// The model may have seen private output of which nothing is known, so only the actor is left.
    pub(super) fn narrow_to_actor(&mut self) {
        self.sets.insert(Readers::new());
    }

    /// The model has now seen every result so far.
    pub(super) fn show_results(&mut self) {
        while let Some((read, readers)) = self.ahead.pop() {
            self.reads.insert(read.call, read);
            if self.reads.len() > LISTED {
                self.reads.pop_first();
            }
            if self.sets.contains(&readers) {
                continue;
            }
            for name in &readers {
                *self.counts.entry(name.clone()).or_default() += 1;
            }
            self.sets.insert(readers);
        }
    }
}

/// The spelling that readers are compared by. Only a mail address has more than one.
pub(crate) fn reader_name(written: &str) -> String {
    match mail_address(written) {
        Some(address) => address.to_ascii_lowercase(),
        None => written.trim().to_owned(),
    }
}
