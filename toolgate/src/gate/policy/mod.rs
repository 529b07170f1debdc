//! The embedded policy engine: TOML rules with CEL conditions, and the means to test them before they ship.

mod edits;
mod file;
mod known;
mod limits;
mod servers;
mod tables;
mod terms;
mod totals;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;
use toolgate_core::policy::{Rules, may_show};

pub use servers::{McpOAuth, McpSandbox, McpServer};
#[doc(inline)]
pub use toolgate_core::policy::{McpLabels, PolicyError, RuleSummary, ToolCoverage};

#[doc(no_inline)]
pub use crate::guard::{PolicyTest, TestCall, TestError, TestRun, Tested};

pub(crate) use edits::{BeforeEffect, Followed, Purpose};
pub(crate) use known::KnownTools;
pub(crate) use limits::{apply_limits, apply_shadow_limits};
pub(crate) use toolgate_core::policy::{Destinations, Review, ToolsSoFar, UNLABELLED, legal_name};

use self::file::Content;
use super::Intent;
use crate::record::{History, Leak, PolicyRef, Timestamp};
use crate::tool::Definition;

pub(super) const DEFAULT_FILE: &str = "toolgate.toml";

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
    in_force: RwLock<InForce>,
    file: Option<PolicyFile>,
}

#[derive(Clone)]
struct InForce {
    rules: Arc<Rules>,
    /// An edit that decides beside them, and so can only narrow them.
    waiting: Option<Arc<Rules>>,
    /// Why the latest edit is not in force.
    notice: Option<Arc<str>>,
}

impl InForce {
    fn of(rules: Arc<Rules>) -> Self {
        Self {
            rules,
            waiting: None,
            notice: None,
        }
    }

    fn all(&self) -> impl Iterator<Item = &Arc<Rules>> {
        [&self.rules].into_iter().chain(&self.waiting)
    }
}

/// The file that a policy came from, or for the built-in rules, the one that would replace them.
#[derive(Clone)]
struct PolicyFile {
    path: PathBuf,
    /// What the store knows it by. It is worked out once, so that moving the folder does not make it another file.
    key: String,
    /// When it had last changed, as it was read.
    changed_at: Timestamp,
}

impl PolicyFile {
    fn at(path: &Path) -> Self {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        // The file may be a link that is swapped, so only its folder is resolved.
        let folder = path.parent().and_then(|folder| folder.canonicalize().ok());
        let resolved = folder
            .zip(path.file_name())
            .map(|(folder, name)| folder.join(name));
        let key = resolved
            .as_deref()
            .unwrap_or(&path)
            .to_string_lossy()
            .into_owned();
        Self {
            key,
            changed_at: file::changed_at(&path),
            path,
        }
    }
}

impl Policy {
    /// The rules that hold when there is no file: reads are allowed, `requires_approval` is deferred, all else denied.
    pub fn builtin() -> Self {
        Self::new(Arc::new(file::builtin()), None)
    }

    /// Reads rules from TOML text.
    pub fn parse(text: &str) -> Result<Self, PolicyError> {
        Ok(Self::new(
            Arc::new(file::parse(text, "policy", PathBuf::new())?),
            None,
        ))
    }

    /// Reads rules from a file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, PolicyError> {
        let path = path.as_ref();
        let rules = file::parse_file(&Content::of(path), path)?;
        Ok(Self::new(Arc::new(rules), Some(PolicyFile::at(path))))
    }

    /// The file in `TOOLGATE_POLICY`, else `toolgate.toml` if there is one, else the built-in rules until there is.
    pub fn from_env() -> Result<Self, PolicyError> {
        match Self::path_from_env() {
            Some(path) => Self::load(path),
            None => Ok(Self::new(
                Arc::new(file::builtin()),
                Some(PolicyFile::at(Path::new(DEFAULT_FILE))),
            )),
        }
    }

    /// The file that [`Policy::from_env`] reads.
    pub fn path_from_env() -> Option<PathBuf> {
        crate::env("TOOLGATE_POLICY")
            .map(PathBuf::from)
            .or_else(Self::file_here)
    }

    /// The `toolgate.toml` of the current folder.
    fn file_here() -> Option<PathBuf> {
        // A file that is there but cannot be read, such as a broken link, is an error and not a reason to do without.
        let found = Path::new(DEFAULT_FILE).symlink_metadata();
        (!found.is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound))
            .then(|| DEFAULT_FILE.into())
    }

    fn new(rules: Arc<Rules>, file: Option<PolicyFile>) -> Self {
        Self(Arc::new(Shared {
            in_force: RwLock::new(InForce::of(rules)),
            file,
        }))
    }

    fn in_force(&self) -> InForce {
        self.0.in_force.read().clone()
    }

    fn rules(&self) -> Arc<Rules> {
        self.0.in_force.read().rules.clone()
    }

    /// The rules as the file last had them, in force or not.
    fn latest_rules(&self) -> Arc<Rules> {
        let InForce { rules, waiting, .. } = self.in_force();
        waiting.unwrap_or(rules)
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        self.0.file.as_ref().map(|file| &*file.path)
    }

    /// The start of the digest of its text, or `builtin`.
    pub fn version(&self) -> Arc<str> {
        self.0.in_force.read().rules.version().clone()
    }

    /// Its text.
    pub fn text(&self) -> String {
        self.rules().text().to_owned()
    }

    /// For a runner's policy whose file has an edit that is not in force: why not, and what to do about it.
    pub fn edit_notice(&self) -> Option<String> {
        self.in_force().notice.map(|notice| notice.to_string())
    }

    /// The gates that a runner must have beside it.
    pub fn required_gates(&self) -> Vec<String> {
        self.in_force()
            .all()
            .flat_map(|rules| rules.required_gates())
            .cloned()
            .collect()
    }

    /// Checks every tool, label and argument that the rules name against `tools`.
    pub fn check(&self, tools: &[Arc<Definition>]) -> Result<(), PolicyError> {
        self.rules().check(tools)
    }

    /// Which rules reach a tool.
    pub fn coverage(&self, tool: &Definition) -> ToolCoverage {
        self.rules().coverage(tool)
    }

    /// The conditional `defer` rules under which a person is asked about a call that the default would deny.
    ///
    /// With no `tools`, it is every one that could.
    pub fn rules_lifting_the_default(&self, tools: Option<&[Arc<Definition>]>) -> Vec<String> {
        self.rules().lifting_the_default(tools)
    }

    /// What the rules in force make of a call, and then what a waiting edit does.
    pub(crate) fn review(&self, intent: &Intent, history: &History) -> Vec<Review> {
        self.in_force()
            .all()
            .map(|rules| Review::new(rules.clone(), intent, history))
            .collect()
    }

    /// The private data that a call could take beyond its readers, under the rules in force or else a waiting edit.
    pub(crate) fn leak(
        &self,
        intent: &Intent,
        history: &History,
        destinations: &Destinations,
    ) -> Option<Leak> {
        self.in_force()
            .all()
            .find_map(|rules| rules.leak(intent, history, destinations))
    }

    /// Whether a tainted model's text may show this address. A waiting edit can only take a host away.
    pub(crate) fn may_show(&self, address: &str, history: &History) -> bool {
        may_show(address, history, self.in_force().all().map(Arc::as_ref))
    }

    /// The names that its limits keep their totals under.
    pub(super) fn limit_names(&self) -> Vec<String> {
        self.in_force()
            .all()
            .flat_map(|rules| rules.limit_names())
            .cloned()
            .collect()
    }

    pub(crate) fn reference(&self) -> PolicyRef {
        PolicyRef {
            version: self.version(),
        }
    }

    pub(crate) fn forbids_self_approval(&self) -> bool {
        self.0
            .in_force
            .read()
            .all()
            .any(|rules| rules.forbids_self_approval())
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
        f.debug_struct("Policy")
            .field("version", &self.version())
            .field("path", &self.path())
            .finish()
    }
}
