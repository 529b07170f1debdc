//! The way of one call, from a name and some JSON to a recorded result. There is no other way to run a tool.
//!
//! The runner, the MCP server, the HTTP API and policy tests all call this code. Start at [`Guard`] to call it from a
//! loop of your own.

mod admission;
mod approvals;
mod approver;
mod builder;
mod caller;
mod catalog;
mod check;
mod elsewhere;
mod execute;
mod guardrail;
mod halt;
mod handed;
mod inject;
mod parameters;
mod permit;
mod playback;
mod prepare;
mod questions;
mod registry;
mod replay;
mod result_label;
mod session;
mod state;
mod terminal;
mod tool;
mod trial;

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use admission::{Admission, CallOutcome, Denial, GuardError};
pub use approver::Approver;
pub use builder::{Builder, ForGuard, GuardBuilder};
pub use check::{Checked, Constraint, OutsideCall};
pub use guardrail::ToolReturn;
pub use inject::{CallInfo, Inject, UnknownOutcome};
pub use permit::Permit;
pub use registry::{ToolList, Tools};
pub use replay::{Changed, Replay};
pub use session::{Session, SessionBuilder};
pub use state::{RunContext, State};
pub use terminal::{TerminalApprover, visible};
pub use tool::Tool;
pub use trial::{PolicyTest, TestCall, TestError, TestRun, Tested};

/// What the macros' expansions name.
pub(crate) mod for_macros {
    pub use super::inject::Needs;
    pub use super::parameters::{Arguments, Parameter};
    pub use super::registry::{Registration, ToolFn, ToolMethod};
    pub use super::tool::{Failure, Output};
}

pub(crate) use approver::AnyApprover;
pub(crate) use caller::{Caller, Observer};
pub(crate) use guardrail::Guardrail;
pub(crate) use inject::CallContext;
pub(crate) use inject::Needs;
pub(crate) use parameters::Parameter;
pub(crate) use permit::{Step, check_arguments};
pub(crate) use playback::Today;
pub(crate) use registry::Toolbox;
#[cfg(feature = "mcp")]
pub(crate) use session::served;
pub(crate) use state::States;
pub(crate) use tool::Standing;
pub(crate) use tool::{Failure, Output};

use self::catalog::Catalog;
use self::check::OutsideChecks;
use self::elsewhere::AbandonedEffects;
use self::session::SessionLocks;
use crate::ConfigError;
use crate::gate::policy::KnownTools;
use crate::gate::{GateSet, Policy};
use crate::http::Network;
use crate::journal::{Journal, PublicKey, RunLog, Store, StoreError, TrustedKeys};
use crate::record::{Answer, ApprovalId, Digest, PendingCall, RunId};

/// The most text in the input of a run or a session.
pub(crate) const MAX_INPUT: usize = 32 << 20;
/// For the ids of sessions and actors, which are indexed.
pub(crate) const MAX_NAME: usize = 512;
const MAX_TENANT: usize = 256;

/// Fails unless this can be a tenant's name. An empty one must not pass for no tenant.
pub(crate) fn check_tenant(tenant: Option<&str>) -> Result<(), ConfigError> {
    match tenant {
        Some(name)
            if !(1..=MAX_TENANT).contains(&name.len()) || name.contains(char::is_control) =>
        {
            Err(ConfigError::new(format!(
                "a tenant's name has 1 to {MAX_TENANT} bytes, and no control character"
            )))
        }
        _ => Ok(()),
    }
}

type OnPending = Box<dyn Fn(&PendingCall) + Send + Sync>;
/// Makes what is told of one run's events, if anyone listens.
pub(crate) type Observe = Box<dyn Fn(RunId) -> Option<Observer> + Send + Sync>;

/// The gates and the journal, with no model: for an agent loop of your own, or another framework's.
///
/// Ask it before each tool call, and tell it what came of the call. It applies the policy with the conversation's
/// history and taint, puts deferred calls into the inbox, and records all of it. It is cheap to clone, so a service
/// shares one.
///
/// ```
/// use toolgate::prelude::*;
/// use toolgate::ToolSpec;
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let policy = Policy::parse("[[rule]]\ntools = ['refund']\nwhen = 'args.amount <= 100'\nverdict = 'allow'")?;
/// let guard = Guard::builder().policy(policy).store(Store::memory()?).build().await?; // or `Guard::from_env()`
///
/// let parameters = json!({"type": "object", "properties": {"amount": {"type": "number"}}});
/// let refund = ToolSpec::new("refund", "Refund an order.", parameters, &["payment"]);
/// let session = guard.session("chat-17").actor("ann").tools([refund]).await?;
/// session.input("Refund order A-1.").await?;
///
/// match session.admit("refund", json!({"amount": 40})).await? {
///     Admission::Permitted(permit) => {
///         let output = format!("refunded {}", permit.args()["amount"]);
///         permit.finish(output).await?;
///     }
///     Admission::Denied(denial) => println!("tell the model: {}", denial.message),
///     Admission::Waiting(pending) => println!("ask again once {} is answered", pending.id),
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Guard(Arc<Shared>);

struct Shared {
    gates: GateSet,
    journal: Arc<Journal>,
    network: Arc<Network>,
    sandbox: Arc<crate::sandbox::Settings>,
    public_key: PublicKey,
    states: States,
    approver: Option<Box<dyn AnyApprover>>,
    approval_ttl: Duration,
    on_pending: Option<OnPending>,
    observe: Option<Observe>,
    /// What the policy's names are checked against, unless the tools are other programs'.
    known_tools: Option<Arc<KnownTools>>,
    /// The definitions whose specs are in the store.
    recorded_tools: Mutex<HashSet<Digest>>,
    catalog: Catalog,
    outside_checks: OutsideChecks,
    session_locks: SessionLocks,
    abandoned_effects: AbandonedEffects,
    /// The running effects. Once it is closed, no more start.
    effects: TaskTracker,
    /// The runs under way, which shutting down waits for.
    runs: TaskTracker,
    stopping: CancellationToken,
}

impl Guard {
    /// A guard as the environment describes it. See [`Builder::from_env`].
    ///
    /// # Errors
    ///
    /// A variable, the policy or the signing key is not valid, or the store cannot be opened.
    pub async fn from_env() -> Result<Self, ConfigError> {
        GuardBuilder::from_env().await?.build().await
    }

    /// A guard that takes no settings from the environment.
    pub fn builder() -> GuardBuilder {
        GuardBuilder::default()
    }

    /// Opens the conversation with this key, or begins it. Await the result.
    pub fn session(&self, key: impl Into<String>) -> SessionBuilder {
        SessionBuilder::new(self, key.into())
    }

    /// The calls that wait for a person, oldest first. An effect of a session whose result is overdue is among them.
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn pending(&self) -> Result<Vec<PendingCall>, StoreError> {
        self.find_unknown_outcomes().await?;
        self.store().pending().await
    }

    /// Answers a pending call, as [`Store::answer`] does. That counts when the call is repeated or its run is resumed.
    ///
    /// # Errors
    ///
    /// The question has ended or lapsed, this person may not answer it, the answer does not fit, or the store fails.
    pub async fn answer(&self, id: ApprovalId, answer: Answer) -> Result<PendingCall, StoreError> {
        self.journal().answer(id, answer).await
    }

    /// Lets a pending call run, once.
    ///
    /// # Errors
    ///
    /// As for [`Guard::answer`].
    pub async fn approve(
        &self,
        id: ApprovalId,
        by: impl Into<String>,
    ) -> Result<PendingCall, StoreError> {
        self.answer(id, Answer::approve(by)).await
    }

    /// Refuses a pending call. The model reads the note.
    ///
    /// # Errors
    ///
    /// As for [`Guard::answer`].
    pub async fn reject(
        &self,
        id: ApprovalId,
        by: impl Into<String>,
        note: impl Into<String>,
    ) -> Result<PendingCall, StoreError> {
        self.answer(id, Answer::reject(by).note(note)).await
    }

    /// Permits no more effects, lets those that it is running finish, and writes everything out.
    ///
    /// # Errors
    ///
    /// The last records could not be written.
    pub async fn shutdown(&self) -> Result<(), StoreError> {
        let Shared {
            effects,
            runs,
            stopping,
            outside_checks,
            ..
        } = &*self.0;
        effects.close();
        stopping.cancel();
        effects.wait().await;
        runs.close();
        // A run that its caller no longer polls never winds up. Its records are flushed all the same.
        let _ = tokio::time::timeout(Duration::from_secs(1), runs.wait()).await;
        outside_checks.end_runs();
        self.flush().await
    }

    /// Waits until all that it has recorded so far is in the store.
    ///
    /// # Errors
    ///
    /// The store cannot be written.
    pub async fn flush(&self) -> Result<(), StoreError> {
        self.journal().flush().await
    }

    /// Its store.
    pub fn store(&self) -> &Store {
        &self.journal().store
    }

    /// Its policy, as of the last call that it judged.
    pub fn policy(&self) -> &Policy {
        self.gates().policy()
    }

    /// Its policy, with the latest edit to the file taken up.
    pub async fn current_policy(&self) -> &Policy {
        self.gates().refresh(self.store().now()).await;
        self.policy()
    }

    /// The key that verifies its seals.
    pub fn public_key(&self) -> PublicKey {
        self.0.public_key
    }

    /// Its own key, and the others that it was told to trust.
    pub fn trusted_keys(&self) -> &TrustedKeys {
        &self.journal().keys
    }

    pub(crate) fn gates(&self) -> &GateSet {
        &self.0.gates
    }

    pub(crate) fn journal(&self) -> &Arc<Journal> {
        &self.0.journal
    }

    pub(crate) fn network(&self) -> &Arc<Network> {
        &self.0.network
    }

    /// The state that all its runs share, or that it makes for each.
    pub(crate) fn states(&self) -> &States {
        &self.0.states
    }

    pub(crate) fn has_approver(&self) -> bool {
        self.0.approver.is_some()
    }

    /// Whether effects may no longer start.
    pub(crate) fn is_shutting_down(&self) -> bool {
        self.0.effects.is_closed()
    }

    /// It is cancelled by [`Guard::shutdown`].
    pub(crate) fn stopping(&self) -> &CancellationToken {
        &self.0.stopping
    }

    /// Shutting down waits until this is dropped.
    pub(crate) fn track_run(&self) -> tokio_util::task::task_tracker::TaskTrackerToken {
        self.0.runs.token()
    }

    /// The maker of calls in a run that no runner drives, with the guard's own state and hooks.
    pub(crate) fn caller(&self, log: RunLog) -> Arc<Caller> {
        let observer = self
            .0
            .observe
            .as_ref()
            .and_then(|observe| observe(log.id()));
        Caller::new(log, self.states(), observer)
    }

    /// Tells this guard from any other, for as long as it is held.
    pub(crate) fn identity(&self) -> GuardIdentity {
        GuardIdentity(Arc::downgrade(&self.0))
    }
}

/// A guard's address. It does not keep the guard alive, and no other guard can get that address meanwhile.
pub(crate) struct GuardIdentity(std::sync::Weak<Shared>);

impl GuardIdentity {
    pub(crate) fn is(&self, guard: &Guard) -> bool {
        self.0.as_ptr() == Arc::as_ptr(&guard.0)
    }
}

impl AsRef<Self> for Guard {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard")
            .field("store", self.store())
            .field("policy", self.policy())
            .finish_non_exhaustive()
    }
}
