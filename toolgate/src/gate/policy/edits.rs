//! Follows a policy's file, and keeps a tool from widening the policy by editing it.
//!
//! An edit goes into force unasked only if no tool can have made it. Two things tell:
//!
//! - A worker reads the file before and after each effect. If it differs, the worker marks the edit in the store, before
//!   it records the effect's result.
//! - So an effect that made an edit has either left that mark, or has no result in the journal yet. Whoever finds the
//!   file changed looks for both.
//!
//! Any other edit waits for a person. Both versions then decide, and the stricter one wins.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Duration;

use super::file::{self, Content};
use super::{InForce, KnownTools, Policy, PolicyError};
use crate::ConfigError;
use crate::journal::store::{PolicyEdit, Standing};
use crate::journal::{Store, StoreError};
use crate::record::Timestamp;
use crate::tool::Definition;
use toolgate_core::policy::{PolicyText, Rules};

/// How often a running process looks at its policy file.
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// A file that changed more recently may be half written, and the first half of a policy is a laxer policy.
const SETTLED_AFTER: Duration = Duration::from_millis(200);

/// What a process does with a policy.
pub(crate) enum Purpose {
    /// It decides calls, beside these gates.
    Decide { gates: Vec<Arc<str>> },
    /// Its verdicts are only recorded or shown.
    Shadow,
}

/// A process's own copy of a policy, which it keeps up to date.
pub(crate) struct Followed {
    pub(crate) policy: Policy,
    purpose: Purpose,
    /// What an edit is checked against. `None` if the tools are other programs', of which the store knows some.
    tools: Option<Arc<KnownTools>>,
    store: Store,
    looked_at: AtomicI64,
    /// What the file held at the last look, so that each edit is handled and logged once.
    seen: tokio::sync::Mutex<Content>,
    /// An effect changed the file, and the store would not take the mark.
    unmarked_edit: AtomicBool,
}

/// What the policy file held just before an effect.
pub(crate) struct BeforeEffect(Option<Content>);

impl Followed {
    /// A policy that stays as it is.
    pub(crate) fn fixed(policy: &Policy, store: &Store) -> Self {
        let followed = Self::new(policy, Purpose::Shadow, None, store);
        followed.looked_at.store(NEVER_LOOK, Ordering::Relaxed);
        followed
    }

    fn new(
        policy: &Policy,
        purpose: Purpose,
        tools: Option<Arc<KnownTools>>,
        store: &Store,
    ) -> Self {
        let rules = policy.latest_rules();
        let seen = if rules.is_builtin() {
            Content::Missing
        } else {
            Content::Text(rules.text().to_owned())
        };
        Self {
            policy: Policy::new(rules, policy.0.file.clone()),
            purpose,
            tools,
            store: store.clone(),
            looked_at: AtomicI64::new(0),
            seen: seen.into(),
            unmarked_edit: AtomicBool::new(false),
        }
    }

    /// Checks a policy that a process starts with, and records it. It may be an edit that still waits.
    pub(crate) async fn start(
        policy: &Policy,
        purpose: Purpose,
        tools: Option<Arc<KnownTools>>,
        store: &Store,
    ) -> Result<Self, ConfigError> {
        let followed = Self::new(policy, purpose, tools, store);
        let rules = followed.policy.rules();
        followed.check(&rules)?;
        if !followed.decides() {
            return Ok(followed);
        }
        let Some(file) = &policy.0.file else {
            store.record_policy(rules.to_text()).await?;
            return Ok(followed);
        };
        if let Standing::Waits { accepted } = followed
            .standing(&file.path, &rules, file.changed_at)
            .await?
        {
            let accepted = file::parse_recorded(&accepted, &file.path)?;
            // Its tools may be gone, so their names are not checked. Its gates must be there.
            followed.check_gates(&accepted)?;
            followed.hold(Arc::new(accepted), rules, None);
        }
        Ok(followed)
    }

    fn key(&self) -> String {
        self.policy
            .0
            .file
            .as_ref()
            .map(|file| file.key.clone())
            .unwrap_or_default()
    }

    pub(crate) fn store(&self) -> &Store {
        &self.store
    }

    fn decides(&self) -> bool {
        matches!(self.purpose, Purpose::Decide { .. })
    }

    fn check(&self, rules: &Rules) -> Result<(), PolicyError> {
        self.check_gates(rules)?;
        self.tools
            .as_ref()
            .map_or(Ok(()), |tools| tools.check(rules))
    }

    fn check_gates(&self, rules: &Rules) -> Result<(), PolicyError> {
        match &self.purpose {
            Purpose::Decide { gates } if self.tools.is_some() => rules.check_gates(gates),
            _ => Ok(()),
        }
    }

    /// A gate that the policy requires and this process lacks. A server starts all the same, to show its dashboard.
    pub(crate) fn missing_gate(&self) -> Option<String> {
        let (Purpose::Decide { gates }, None) = (&self.purpose, &self.tools) else {
            return None;
        };
        self.policy
            .in_force()
            .all()
            .find_map(|rules| rules.missing_gate(gates).map(str::to_owned))
    }

    /// Looks at the file, if it is time to.
    pub(crate) async fn refresh(&self, now: Timestamp) {
        let Some(path) = self.policy.path() else {
            return;
        };
        let looked_at = self.looked_at.load(Ordering::Relaxed);
        if looked_at != NEVER_LOOK
            && now.millis().abs_diff(looked_at) >= LOOK_EVERY.as_millis() as u64
        {
            Box::pin(self.look(path, now)).await;
        }
    }

    async fn look(&self, path: &Path, now: Timestamp) {
        let Ok(mut seen) = self.seen.try_lock() else {
            return;
        };
        let content = Content::of(path);
        let is_new = content != *seen;
        let age = path
            .metadata()
            .and_then(|file| file.modified())
            .ok()
            .and_then(|changed| changed.elapsed().ok());
        if is_new && age.is_some_and(|age| age < SETTLED_AFTER) {
            return;
        }
        let changed_at = file::changed_at(path);
        let in_force = self.policy.in_force();
        if is_new {
            match self.read_edit(&content, path) {
                Ok(edit) => self.take_up(path, edit, changed_at).await,
                Err(error) => self.report(InForce {
                    notice: Some(not_in_force(&in_force.rules, &error)),
                    ..in_force
                }),
            }
        } else if let Some(edit) = in_force.waiting {
            self.take_up(path, edit, changed_at).await;
        }
        *seen = content;
        self.looked_at.store(now.millis(), Ordering::Relaxed);
    }

    fn read_edit(&self, content: &Content, path: &Path) -> Result<Arc<Rules>, PolicyError> {
        let edit = file::parse_file(content, path)?;
        self.check(&edit)?;
        Ok(Arc::new(edit))
    }

    /// Puts an edit into force, or else beside the rules that are, where it can only narrow them.
    async fn take_up(&self, path: &Path, edit: Arc<Rules>, changed_at: Timestamp) {
        let current = self.policy.rules();
        let standing = match self.misfit(&edit, &current).await {
            Ok(Some(misfit)) => return self.hold(current, edit, Some(&misfit)),
            Ok(None) if !self.decides() => Ok(Standing::Accepted),
            Ok(None) => self.standing(path, &edit, changed_at).await,
            Err(error) => Err(error),
        };
        match standing {
            Ok(Standing::Accepted) => {
                tracing::info!(
                    version = &**edit.version(),
                    "reloaded the policy from {}",
                    edit.origin()
                );
                self.report(InForce::of(edit));
            }
            Ok(Standing::Waits { .. }) => self.hold(current, edit, None),
            Err(error) => self.hold(current, edit, Some(&error)),
        }
    }

    /// Other programs bring tools that the store lacks, so only a name that is new as well counts as a mistake.
    async fn misfit(
        &self,
        edit: &Rules,
        current: &Rules,
    ) -> Result<Option<PolicyError>, StoreError> {
        if self.tools.is_some() || !self.decides() {
            return Ok(None);
        }
        let tools: Vec<_> = self
            .store
            .tools()
            .await?
            .into_iter()
            .filter_map(|spec| Definition::new(spec).ok())
            .collect();
        let misfit = edit.check_beside(&tools, &current.names()).err();
        if misfit.is_some() {
            self.store.record_policy(edit.to_text()).await?;
        }
        Ok(misfit)
    }

    async fn standing(
        &self,
        path: &Path,
        rules: &Rules,
        changed_at: Timestamp,
    ) -> Result<Standing, StoreError> {
        if self.unmarked_edit.load(Ordering::Relaxed) {
            self.store
                .mark_policy_edit(self.key(), rules.to_text())
                .await?;
            self.unmarked_edit.store(false, Ordering::Relaxed);
        }
        let edit = PolicyEdit {
            file: self.key(),
            text: rules.to_text(),
            changed_at,
            is_writable: is_writable(path),
        };
        self.store.review_policy_edit(edit).await
    }

    /// Lets both versions decide. Without a `problem`, the edit waits because a tool may have made it.
    fn hold(
        &self,
        rules: Arc<Rules>,
        edit: Arc<Rules>,
        problem: Option<&(dyn std::fmt::Display + Sync)>,
    ) {
        let cause = problem.map_or_else(
            || "a tool may have made it; read it with `toolgate policy check`, then `toolgate policy accept`".into(),
            ToString::to_string,
        );
        let notice = format!(
            "THE POLICY EDIT IS NOT IN FORCE, except where it is stricter than version {}: {cause}",
            rules.version()
        );
        self.report(InForce {
            rules,
            waiting: Some(edit),
            notice: Some(notice.into()),
        });
    }

    fn report(&self, in_force: InForce) {
        if let Some(notice) = &in_force.notice
            && in_force.notice != self.policy.in_force().notice
        {
            tracing::error!("{notice}");
        }
        *self.policy.0.in_force.write() = in_force;
    }

    pub(crate) fn before_effect(&self) -> BeforeEffect {
        BeforeEffect(self.policy.path().map(Content::of))
    }

    /// Marks an edit that was made while an effect ran. The effect's result must not be recorded before this returns.
    pub(crate) async fn after_effect(&self, before: BeforeEffect) {
        let (Some(path), Some(before)) = (self.policy.path(), before.0) else {
            return;
        };
        let after = Content::of(path);
        if after == before || !is_writable(path) {
            return;
        }
        // A file that is gone leaves the next process with the built-in rules, which is an edit too.
        let text = match &after {
            Content::Text(text) => PolicyText::of(text),
            Content::Missing | Content::Unreadable(_) => Policy::builtin().rules().to_text(),
        };
        if let Err(error) = Box::pin(self.store.mark_policy_edit(self.key(), text)).await {
            tracing::error!(
                "the policy changed while an effect ran, and that could not be recorded: {error}"
            );
            self.unmarked_edit.store(true, Ordering::Relaxed);
        }
        self.looked_at.store(0, Ordering::Relaxed);
    }
}

/// The time of the last look, for a policy whose file is not followed.
const NEVER_LOOK: i64 = -1;

fn not_in_force(rules: &Rules, error: &PolicyError) -> Arc<str> {
    format!(
        "THE POLICY EDIT IS NOT IN FORCE, and version {} still is: {error}",
        rules.version()
    )
    .into()
}

impl Policy {
    /// If this text of its file waits for [`Policy::accept`], the text that it would replace.
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn waits_to_replace(&self, store: &Store) -> Result<Option<String>, StoreError> {
        let Some(file) = &self.0.file else {
            return Ok(None);
        };
        let edit = PolicyEdit {
            file: file.key.clone(),
            text: self.latest_rules().to_text(),
            changed_at: file.changed_at,
            is_writable: true,
        };
        Ok(store
            .preview_policy_edit(edit)
            .await?
            .map(|accepted: PolicyText| accepted.text))
    }

    /// Says that `by` has read this text of its file, and wants it in force. Running processes take it up at once.
    ///
    /// # Errors
    ///
    /// The policy is not from a file, or the store fails. It also refuses if an effect that was running when it was
    /// called does not end within five seconds, since that tool may be the caller.
    pub async fn accept(&self, store: &Store, by: &str) -> Result<(), StoreError> {
        let no_file = || {
            StoreError::Refused(
                "only a policy that was loaded from a file has edits to accept".into(),
            )
        };
        let file = self.0.file.as_ref().ok_or_else(no_file)?;
        store
            .accept_policy(file.key.clone(), self.latest_rules().to_text(), by)
            .await
    }
}

/// Whether this process, and so any of its tools, could change what the path holds.
#[cfg(unix)]
fn is_writable(path: &Path) -> bool {
    use std::os::unix::fs::MetadataExt as _;

    use rustix::fs::{Access, AtFlags, CWD, accessat};
    use rustix::io::Errno;

    const STICKY: u32 = 0o1000;
    let access = |place: &Path| accessat(CWD, place, Access::WRITE_OK, AtFlags::EACCESS);
    let is_on_read_only_mount = |place: &Path| access(place) == Err(Errno::ROFS);
    // A link in a folder that can be written could be pointed elsewhere.
    if is_on_read_only_mount(path)
        && (!path.is_symlink() || path.parent().is_some_and(is_on_read_only_mount))
    {
        return false;
    }
    let user = rustix::process::geteuid();
    let Ok(target) = path.canonicalize() else {
        return true;
    };
    // An owner can give itself the right to write. A folder's writer can replace what is in it, unless it is sticky.
    let can_change = |place: &Path| match place.metadata() {
        Ok(found) => {
            found.uid() == user.as_raw()
                || access(place).is_ok() && !(found.is_dir() && found.mode() & STICKY != 0)
        }
        Err(_) => true,
    };
    let owns_link = |place: &Path| {
        place
            .symlink_metadata()
            .is_ok_and(|link| link.uid() == user.as_raw())
    };
    user.is_root()
        || path
            .ancestors()
            .chain(target.ancestors())
            .any(|place| can_change(place) || owns_link(place))
}

#[cfg(not(unix))]
fn is_writable(_path: &Path) -> bool {
    true
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::PermissionsExt as _;

    use super::*;

    #[test]
    fn only_a_file_that_this_user_can_neither_change_nor_replace_is_out_of_a_tools_reach() {
        let folder = tempfile::tempdir().unwrap();
        let read_only = folder.path().join("read-only.toml");
        std::fs::write(&read_only, "").unwrap();
        std::fs::set_permissions(&read_only, std::fs::Permissions::from_mode(0o444)).unwrap();
        let link = folder.path().join("link.toml");
        std::os::unix::fs::symlink("/bin/sh", &link).unwrap();

        assert!(is_writable(&read_only) && is_writable(&link));
        assert!(rustix::process::geteuid().is_root() || !is_writable(Path::new("/bin/sh")));
    }
}
