//! Agents, and the runner that takes them from a prompt to an answer.

mod agent;
mod agent_builder;
mod answer;
mod attach;
mod background;
mod builder;
mod calls;
mod compact;
mod conversation;
mod cost;
mod delegation;
mod disarm;
mod error;
mod follow;
mod interject;
mod lifecycle;
mod outcome;
mod output;
mod read_output;
mod replay;
mod run;
mod stream;
mod summary;
mod trace;
mod turn;
mod worker;

use std::fmt;
use std::sync::Arc;

pub use agent::Agent;
pub use agent_builder::AgentBuilder;
pub use attach::{Attached, Cursor, SessionMessages};
pub use builder::{ForRunner, RunnerBuilder};
pub use cost::{CostLimit, CostScope};
pub use error::{RunError, RunErrorKind};
pub use outcome::{FinishedRun, Outcome, PausedRun};
pub use run::{Input, Run};
pub use stream::{RunEvent, RunStream};
pub use worker::Worker;

#[cfg(feature = "ag-ui")]
pub(crate) use follow::{Followed, Follower, Owner};

use self::background::BackgroundRuns;
use self::cost::Pricing;
use self::stream::Hook;
use crate::ConfigError;
use crate::claims::{Evaluation, Evidence, EvidenceSource, NoEvidence, Stored};
use crate::gate::Policy;
use crate::guard::{Denial, Guard, RunContext};
use crate::http::{Http, Scope, TrustedHttp};
use crate::journal::{Loaded, PublicKey, Store, StoreError, TrustedKeys};
use crate::record::{Answer, ApprovalId, Event, PendingCall, RunId, RunKind, RunState, Start};

/// Runs agents, and puts each of their calls to its [`Guard`]. It is cheap to clone, so a service shares one.
///
/// A run ends with the agent's answer, or pauses while a call waits for a person. Any process with the same store can
/// answer, and any with the same agent can resume.
///
/// ```
/// use toolgate::prelude::*;
/// use toolgate::testing::{self, ScriptedModel};
///
/// /// Refund an order.
/// #[function_tool(side_effects = ["requires_approval"])]
/// fn refund(order: String) {}
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let model = ScriptedModel::new().call("refund", json!({"order": "A-1"})).say("Refunded.");
/// let agent = Agent::builder("support").model(model).tools(tools![refund]).build()?;
/// let runner = testing::runner().build().await?; // in production, `Runner::from_env().await?`
///
/// if let Outcome::Paused(paused) = runner.run(&agent, "Refund order A-1.").await? {
///     for call in runner.pending().await? {
///         runner.approve(call.id, "ann").await?;
///     }
///     runner.resume(&agent, paused.id()).await?.finished()?;
/// }
/// runner.shutdown().await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Making one fails with a [`ConfigError`], and a run with a [`RunError`], which says whether it can be resumed. A
/// denied call is no error: the model is told, and goes on.
#[derive(Clone)]
pub struct Runner {
    guard: Guard,
    hooks: Arc<[Hook]>,
    pricing: Arc<Pricing>,
    background: Arc<BackgroundRuns>,
}

impl Runner {
    /// A runner as the environment describes it. See [`RunnerBuilder::from_env`].
    ///
    /// # Errors
    ///
    /// A variable is not valid, the policy does not load, or the store or the signing key cannot be opened.
    pub async fn from_env() -> Result<Self, ConfigError> {
        RunnerBuilder::from_env().await?.build().await
    }

    /// A runner that reads no environment.
    pub fn builder() -> RunnerBuilder {
        RunnerBuilder::default()
    }

    /// Starts a run from a prompt or from earlier messages. Await it, read it with [`Run::stream`], or leave it to
    /// itself with [`Run::spawn`].
    pub fn run<O>(&self, agent: &Agent<O>, input: impl Into<Input>) -> Run<O> {
        Run::new(self, agent, run::Origin::Input(input.into().0))
    }

    /// Goes on with a run from its journal, in this process or any other.
    ///
    /// A finished run gives its result again, and one that still waits gives [`Outcome::Paused`].
    pub fn resume<O>(&self, agent: &Agent<O>, id: RunId) -> Run<O> {
        Run::new(self, agent, run::Origin::Stored(id))
    }

    /// A loop that resumes runs as their answers arrive or their workers die.
    pub fn worker(&self) -> Worker {
        Worker::new(self)
    }

    /// The calls that wait for a person, oldest first.
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn pending(&self) -> Result<Vec<PendingCall>, StoreError> {
        self.guard().pending().await
    }

    /// Answers a pending call, as [`Store::answer`] does. The run acts on it when it is resumed.
    ///
    /// # Errors
    ///
    /// There is no such question, it has ended or expired, this person may not answer it, the answer does not fit it,
    /// or the store fails.
    pub async fn answer(&self, id: ApprovalId, answer: Answer) -> Result<PendingCall, StoreError> {
        self.guard.answer(id, answer).await
    }

    /// Lets a pending call run, once. To add a note, use [`Runner::answer`].
    ///
    /// # Errors
    ///
    /// As for [`Runner::answer`].
    pub async fn approve(
        &self,
        id: ApprovalId,
        by: impl Into<String>,
    ) -> Result<PendingCall, StoreError> {
        self.guard.approve(id, by).await
    }

    /// Refuses a pending call. The model reads the note.
    ///
    /// # Errors
    ///
    /// As for [`Runner::answer`].
    pub async fn reject(
        &self,
        id: ApprovalId,
        by: impl Into<String>,
        note: impl Into<String>,
    ) -> Result<PendingCall, StoreError> {
        self.guard.reject(id, by, note).await
    }

    /// Cancels a run. An effect that is under way finishes and is recorded, and no other starts.
    ///
    /// # Errors
    ///
    /// There is no such run, or the store fails.
    pub async fn cancel(&self, id: RunId, by: &str) -> Result<(), StoreError> {
        let journal = self.guard.journal();
        // Loading first makes sure that a run which this worker has only just begun is in the store.
        journal.load(id).await?;
        self.store().cancel(id, by).await?;
        match self.write_cancellation(journal.load(id).await?, by).await {
            // Its worker sees the request within a second.
            Err(StoreError::Busy(_)) => Ok(()),
            Err(error) => Err(error),
            Ok(_) => Ok(()),
        }
    }

    /// Ends a run that no worker holds, and returns its final state.
    async fn write_cancellation(&self, run: Loaded, by: &str) -> Result<RunState, StoreError> {
        if run.state.status.is_final() {
            return Ok(run.state);
        }
        let by = run.cancelled_by().unwrap_or(by).to_owned();
        let log = self
            .guard
            .journal()
            .resume(run, self.policy().reference())
            .await?;
        log.append(Event::Cancelled { by });
        log.close().await?;
        Ok(log.into_state())
    }

    /// Stops taking work, lets running effects finish, and writes everything out.
    ///
    /// Runs under way end with [`RunErrorKind::ShuttingDown`], and any worker can resume them.
    ///
    /// # Errors
    ///
    /// What was recorded could not all be written.
    pub async fn shutdown(&self) -> Result<(), StoreError> {
        self.guard.shutdown().await
    }

    /// A client for use outside any tool. Its requests are recorded as a run of their own, under the action name
    /// that is `C`'s own, and that run ends when the last clone is dropped.
    ///
    /// # Errors
    ///
    /// The client's settings are not valid, a variable that it needs is not set, or the store fails.
    pub async fn http<C: TrustedHttp>(&self) -> Result<Http<C>, ConfigError> {
        let network = self.guard.network();
        let journal = self.guard.journal();
        let client = network.client::<C>()?;
        network.declare(std::slice::from_ref(&client)).await?;
        let name: Arc<str> = crate::short_type_name::<C>().into();
        let start = Start::new(
            RunKind::Direct,
            "application".into(),
            self.policy().reference(),
        );
        let log = journal.begin(start, RunState::default());
        let scope = Scope::new(
            network,
            log.secrets(),
            &log,
            &log.start().agent,
            &name,
            None,
        );
        Ok(Http::new(scope, client, log.id()))
    }

    /// Its guard, for calls that no agent of this runner makes.
    pub fn guard(&self) -> &Guard {
        &self.guard
    }

    /// Its store.
    pub fn store(&self) -> &Store {
        self.guard.store()
    }

    /// Its policy.
    pub fn policy(&self) -> &Policy {
        self.guard.policy()
    }

    /// How long a guardrail may take.
    fn guardrail_timeout(&self) -> std::time::Duration {
        self.guard.gates().timeout
    }

    /// The key that verifies its seals.
    pub fn public_key(&self) -> PublicKey {
        self.guard.public_key()
    }

    /// Its own key, and the others that it was told to trust.
    pub fn trusted_keys(&self) -> &TrustedKeys {
        self.guard.trusted_keys()
    }

    /// Waits until all that it has recorded so far is in the store.
    ///
    /// # Errors
    ///
    /// The store cannot be written.
    pub async fn flush(&self) -> Result<(), StoreError> {
        self.guard.flush().await
    }
}

impl AsRef<Guard> for Runner {
    fn as_ref(&self) -> &Guard {
        &self.guard
    }
}

impl EvidenceSource for Runner {
    async fn evidence(&self, run: RunId) -> Result<Evidence, NoEvidence> {
        self.guard.journal().wait_for_writes(run).await;
        Stored {
            store: self.store(),
            keys: self.trusted_keys(),
        }
        .evidence(run)
        .await
    }

    async fn record(&self, evidence: &Evidence, evaluation: &Evaluation) -> Result<(), StoreError> {
        evidence.record(self.guard.journal(), evaluation).await
    }
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner")
            .field("store", self.store())
            .field("policy", self.policy())
            .finish_non_exhaustive()
    }
}
