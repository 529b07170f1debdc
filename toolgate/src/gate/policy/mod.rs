//! The embedded policy engine: TOML rules with CEL conditions, and the means to test them before they ship.

pub(crate) mod check;
mod condition;
mod destinations;
mod error;
mod facts;
mod file;
mod functions;
mod links;
pub(crate) mod mcp;
pub(crate) mod replay;
mod rules;
mod trial;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

pub use error::PolicyError;
#[cfg(feature = "mcp")]
pub(crate) use mcp::UNLABELLED;
pub use mcp::{McpLabels, McpServer};
pub use trial::{PolicyTest, TestCall, TestError, TestRun, Tested};

pub(crate) use destinations::Destinations;
pub(crate) use rules::Review;

use self::rules::Rules;
use super::Intent;
use crate::record::{Decision, Fault, History, PolicyRef, Timestamp};
use crate::tool::Definition;

const DEFAULT_FILE: &str = "toolgate.toml";
/// How often a running process looks at its policy file.
const RELOAD_EVERY: Duration = Duration::from_millis(250);
/// A file that changed more recently may be half written, and the first half of a policy is a laxer policy.
const SETTLED_AFTER: Duration = Duration::from_millis(200);

const BUILTIN: &str = r#"
[[rule]]
name = "builtin-reads"
side_effects = []
verdict = "allow"

[[rule]]
name = "builtin-approval"
side_effects = ["requires_approval"]
verdict = "defer"
reason = "The tool always needs approval."
"#;

/// A set of rules. One that came from a file follows that file's edits while a runner has it.
///
/// ```
/// let policy = toolgate::Policy::parse(r#"
///     [[rule]]
///     name = "small-refunds"
///     tools = ["refund"]
///     when = 'args.amount <= 100'
///     verdict = "allow"
/// "#)?;
/// # Ok::<(), toolgate::gate::policy::PolicyError>(())
/// ```
#[derive(Clone)]
pub struct Policy(Arc<Shared>);

struct Shared {
    rules: RwLock<Arc<Rules>>,
    path: Option<PathBuf>,
    watch: Option<Watch>,
}

struct Watch {
    /// The gates that `require_gates` may name. A shadow has no say in that.
    gates: Option<Vec<Arc<str>>>,
    /// Whether the tools that the rules name must be among this process's.
    owns_tools: bool,
    looked_at: AtomicI64,
    /// The text or the error last read, so that each edit is handled and logged once.
    seen: Mutex<Result<String, String>>,
}

impl Policy {
    /// The rules that hold when there is no file: reads are allowed, `requires_approval` is deferred, all else denied.
    pub fn builtin() -> Self {
        let mut rules = file::parse(BUILTIN, "built-in rules").expect("the built-in rules are valid");
        (rules.version, rules.allow_unknown_tools) = (PolicyRef::BUILTIN.into(), true);
        Self::new(Arc::new(rules), None, None)
    }

    /// Reads rules from TOML text.
    pub fn parse(text: &str) -> Result<Self, PolicyError> {
        Ok(Self::new(Arc::new(file::parse(text, "policy")?), None, None))
    }

    /// Reads rules from a file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, PolicyError> {
        let path = path.as_ref();
        let rules = file::parse(&file::read(path)?, &path.display().to_string())?;
        Ok(Self::new(Arc::new(rules), Some(std::path::absolute(path).unwrap_or_else(|_| path.to_owned())), None))
    }

    /// The file in `TOOLGATE_POLICY`, else `toolgate.toml` if there is one, else the built-in rules.
    pub fn from_env() -> Result<Self, PolicyError> {
        Self::path_from_env().map_or_else(|| Ok(Self::builtin()), Self::load)
    }

    /// The file that [`Policy::from_env`] reads.
    #[doc(hidden)]
    pub fn path_from_env() -> Option<PathBuf> {
        crate::env("TOOLGATE_POLICY").map(PathBuf::from).or_else(Self::file_here)
    }

    /// The `toolgate.toml` of the current folder.
    pub(crate) fn file_here() -> Option<PathBuf> {
        // A file that is there but cannot be read, such as a broken link, is an error and not a reason to do without.
        let found = Path::new(DEFAULT_FILE).symlink_metadata();
        (!found.is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)).then(|| DEFAULT_FILE.into())
    }

    fn new(rules: Arc<Rules>, path: Option<PathBuf>, watch: Option<Watch>) -> Self {
        Self(Arc::new(Shared { rules: RwLock::new(rules), path, watch }))
    }

    fn rules(&self) -> Arc<Rules> {
        self.0.rules.read().clone()
    }

    /// The start of the digest of its text, or `builtin`.
    pub fn version(&self) -> Arc<str> {
        self.0.rules.read().version.clone()
    }

    /// The gates that a runner must have beside it.
    #[doc(hidden)]
    pub fn required_gates(&self) -> Vec<String> {
        self.rules().require_gates.iter().map(|gate| gate.get_ref().clone()).collect()
    }

    /// Checks every tool, label and argument that the rules name against `tools`.
    pub fn check(&self, tools: &[Arc<Definition>]) -> Result<(), PolicyError> {
        self.rules().check(tools)
    }

    /// Which rules reach a tool.
    #[doc(hidden)]
    pub fn coverage(&self, tool: &Definition) -> check::ToolCoverage {
        self.rules().coverage(tool)
    }

    /// What the rules say of a run's first call. Limits over time are not looked up.
    pub fn decide(&self, intent: &Intent) -> Result<Arc<Decision>, Fault> {
        self.review(intent, &History::default()).decision(intent)
    }

    pub(crate) fn review(&self, intent: &Intent, history: &History) -> Review {
        Review::new(self.rules(), intent, history)
    }

    pub(crate) fn reference(&self) -> PolicyRef {
        PolicyRef { version: self.version() }
    }

    pub(crate) fn forbids_self_approval(&self) -> bool {
        self.0.rules.read().forbid_self_approval
    }

    /// The same policy for a runner with these gates: checked now against this process's tools, and after each edit.
    pub(crate) fn watched(&self, gates: Option<Vec<Arc<str>>>) -> Result<Self, PolicyError> {
        let rules = self.rules();
        let watch = Watch { gates, owns_tools: true, ..Watch::of(&rules) };
        watch.accept(&rules)?;
        Ok(Self::new(rules, self.0.path.clone(), Some(watch)))
    }

    /// The same policy, following its file's edits, for a process that judges other programs' tools.
    pub(crate) fn followed(&self) -> Self {
        let rules = self.rules();
        let watch = Watch::of(&rules);
        Self::new(rules, self.0.path.clone(), Some(watch))
    }

    pub(crate) fn refresh(&self, now: Timestamp) {
        let (Some(path), Some(watch)) = (&self.0.path, &self.0.watch) else { return };
        if now.millis().abs_diff(watch.looked_at.load(Ordering::Relaxed)) < RELOAD_EVERY.as_millis() as u64 {
            return;
        }
        let Some(mut seen) = watch.seen.try_lock() else { return };
        let read = file::read(path).map_err(|error| error.to_string());
        let age = path.metadata().and_then(|file| file.modified()).ok().and_then(|changed| changed.elapsed().ok());
        if read != *seen && age.is_some_and(|age| age < SETTLED_AFTER) {
            return;
        }
        watch.looked_at.store(now.millis(), Ordering::Relaxed);
        if read == *seen {
            return;
        }
        *seen = read.clone();
        let origin = self.rules().source.origin.clone();
        let edited = read.and_then(|text| {
            let rules = file::parse(&text, &origin).and_then(|rules| watch.accept(&rules).map(|()| rules));
            rules.map_err(|error| error.to_string())
        });
        match edited {
            Ok(rules) => {
                tracing::info!(version = &*rules.version, "reloaded the policy from {origin}");
                *self.0.rules.write() = Arc::new(rules);
            }
            Err(error) => {
                tracing::error!("THE POLICY EDIT IS NOT IN FORCE, and version {} still is: {error}", self.version())
            }
        }
    }
}

impl Watch {
    fn of(rules: &Rules) -> Self {
        let seen = Mutex::new(Ok(rules.source.text.clone()));
        Self { gates: None, owns_tools: false, looked_at: AtomicI64::new(0), seen }
    }

    fn accept(&self, rules: &Rules) -> Result<(), PolicyError> {
        self.gates.iter().try_for_each(|gates| rules.check_gates(gates))?;
        if self.owns_tools { rules.check(&Definition::all_alive()) } else { Ok(()) }
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self::builtin()
    }
}

impl std::str::FromStr for Policy {
    type Err = PolicyError;

    fn from_str(text: &str) -> Result<Self, PolicyError> {
        Self::parse(text)
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Policy").field("version", &self.version()).field("path", &self.0.path).finish()
    }
}
