//! A session whose tools this process runs itself, for a client: what the MCP server and proxy are built on.
//!
//! It is stored as any other session is, and differs in five ways:
//!
//! - [`lease`]: the lease is kept for a moment after each step, so that a burst of reads costs no commit each.
//! - [`generations`]: it ends when it has been idle or a person says so, and a fresh one takes over its name.
//! - [`liveness`]: an effect's outcome is unknown as soon as the process that ran it is gone.
//! - [`delivery`]: an effect's result that reaches no client is kept for a repeat of its call.
//! - [`elsewhere`]: an effect does not start while the same call is unsettled in any other session.
//!
//! The futures here must be run to their end. One that is dropped may leave the lease taken until it lapses.

mod delivery;
mod elsewhere;
mod generations;
mod lease;
mod liveness;
mod running;

use std::sync::Arc;

pub use self::generations::SessionSummary;
pub(crate) use self::generations::{Expiry, withdraw_approval};
pub(crate) use self::running::{Ran, Started};

use self::elsewhere::Elsewhere;
use self::lease::Lease;
use super::{MAX_OPEN_CALLS, Parts, Session};
use crate::ConfigError;
use crate::guard::elsewhere::{is_unknown_in, took_effect_in};
use crate::guard::{Caller, Guard, GuardError, MAX_NAME, Permit, Step, Toolbox, check_tenant};
use crate::journal::StoreError;
use crate::record::{
    Actor, CallId, CallResult, Event, PendingCall, PendingKind, RunId, Stage, ToolCall, ToolResult,
};

/// Room in a key for the number of its generation.
const GENERATION_DIGITS: usize = 12;
const LEFT: &str =
    "its client cancelled it, left or could not wait before it began, so it was not run";

/// One process's access to a session that is known by its name. It is cheap to clone.
#[derive(Clone)]
pub(crate) struct ServedSession(Arc<Shared>);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct SessionIdentity(usize);

struct Shared {
    owner: Owner,
    expiry: Expiry,
    /// Held for each step, so that a call is judged with all those before it in the totals.
    lease: tokio::sync::Mutex<Lease>,
    /// The effects whose results are being written to their clients.
    delivering: parking_lot::Mutex<Vec<CallRef>>,
}

/// What all the generations of a session have in common.
pub(crate) struct Owner {
    pub(crate) guard: Guard,
    pub(crate) tenant: Option<Arc<str>>,
    pub(crate) name: String,
    pub(crate) actor: Option<Arc<Actor>>,
    /// For the start of a run. Each call names its own.
    pub(crate) agent: Arc<str>,
}

impl Owner {
    fn generation(&self, generation: u32) -> Session {
        Session(Arc::new(Parts {
            guard: self.guard.clone(),
            key: crate::journal::generation_key(&self.name, generation),
            tenant: self.tenant.clone(),
            actor: self.actor.clone(),
            agent: self.agent.clone(),
            tools: Toolbox::default(),
            runs_own_arguments: false,
        }))
    }

    async fn latest(&self) -> Result<u32, StoreError> {
        self.guard
            .store()
            .latest_generation(self.tenant.as_deref(), &self.name)
            .await
    }

    async fn is_replaced(&self, generation: u32) -> Result<bool, StoreError> {
        self.guard
            .store()
            .is_replaced(self.tenant.as_deref(), &self.name, generation)
            .await
    }
}

/// A call of one generation of a session.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct CallRef {
    pub(crate) run: RunId,
    pub(crate) call: CallId,
}

/// A client's request for a call.
pub(crate) struct Proposal<'a> {
    /// It starts with `mcp:`, by which the journal knows that toolgate runs the tool.
    pub(crate) agent: &'a Arc<str>,
    pub(crate) tools: &'a Toolbox,
    pub(crate) request: &'a ToolCall,
    /// The open call that this request has been waiting for.
    pub(crate) awaited: Option<CallRef>,
    /// An effect that did not succeed, and that the client had not heard of when it sent this request.
    pub(crate) builds_on: Option<CallId>,
    /// The client sends a call again when its stream breaks, and this process may not know yet that it has.
    pub(crate) may_be_resent: bool,
    pub(crate) has_left: &'a (dyn Fn() -> bool + Sync),
}

/// How far a proposal has come.
pub(crate) enum Turn {
    /// Give it to [`ServedSession::run`].
    Started(Box<Started>),
    /// It has its result without running now.
    Closed(CallId, ToolResult),
    /// The same effect has run, and no client had its result.
    Redelivered(CallId, Ran),
    /// The question may be another session's.
    Waiting(Arc<PendingCall>),
    /// The same effect is running. Ask again, and wait for the call that is named, if one is.
    UnderWay(Option<CallRef>),
    /// Another request has had the result of the call that this one waited for.
    Taken,
    /// An operator has halted such calls. An approval that it has is kept for its repeat.
    Halted(CallId),
    /// The client left before it began.
    Abandoned(CallId),
}

impl ServedSession {
    /// Nothing is read or written until its first step.
    pub(crate) fn new(owner: Owner, expiry: Expiry) -> Result<Self, ConfigError> {
        check_tenant(owner.tenant.as_deref())?;
        let name = &owner.name;
        let longest = MAX_NAME - GENERATION_DIGITS;
        if !(1..=longest).contains(&name.len()) || name.contains(['\0', '#']) {
            return Err(ConfigError::new(format!(
                "an MCP session's key has 1 to {longest} bytes, and no NUL or `#`"
            )));
        }
        Ok(Self(Arc::new(Shared {
            lease: Lease::new(&owner.guard).into(),
            delivering: Default::default(),
            owner,
            expiry,
        })))
    }

    /// Tells it from this process's other sessions, for as long as it is held.
    pub(crate) fn identity(&self) -> SessionIdentity {
        SessionIdentity(Arc::as_ptr(&self.0).addr())
    }

    fn guard(&self) -> &Guard {
        &self.0.owner.guard
    }

    /// Takes a call as far as it can go without running. If it is an effect that may run, its start is on disk.
    pub(crate) async fn admit(&self, proposal: &Proposal<'_>) -> Result<Turn, GuardError> {
        let mut lease = self.0.lease.lock().await;
        if self.guard().is_shutting_down() {
            return Err(GuardError::ShuttingDown);
        }
        let caller = lease.hold(self).await?;
        let turn = self.take_turn(&mut lease, &caller, proposal).await;
        lease.end_step();
        turn
    }

    async fn take_turn(
        &self,
        lease: &mut Lease,
        caller: &Caller,
        proposal: &Proposal<'_>,
    ) -> Result<Turn, GuardError> {
        if let Some(by) = caller.log.cancelled_by() {
            return Err(GuardError::Cancelled(by));
        }
        let run = caller.log.id();
        let mut request = proposal.request.clone();
        lease.redact_arguments(&mut request);
        let tool = proposal.tools.get(&request.name);
        let awaited = proposal.awaited.filter(|awaited| awaited.run == run);
        let mut open = match awaited {
            Some(CallRef { call, .. }) => caller
                .log
                .read(|state| Some((call, state.open.get(&call)?.stage.clone()))),
            None => tool.and_then(|tool| caller.find_repeat(tool, &request)),
        };
        if (proposal.has_left)() {
            return Ok(Turn::Abandoned(match open {
                Some((call, _)) => call,
                None => refuse(caller, request, LEFT.into()),
            }));
        }
        // The question was about the tool as it was before someone labelled it, or accepted a change to it.
        if let (Some((_, Stage::Waiting(question))), Some(tool), None) = (&open, tool, awaited)
            && question.kind == PendingKind::Approval
            && question.agent == *proposal.agent
            && question.definition != tool.definition().digest()
        {
            withdraw_approval(self.guard(), caller, question, "a change to its tool").await?;
            open = None;
        }
        if let Some((call, Stage::Running)) = open {
            let is_another_spelling =
                tool.is_some_and(|tool| !caller.is_written_as(tool, call, &request));
            if is_another_spelling && awaited.is_none() {
                return Ok(Turn::UnderWay(None));
            }
            let running = CallRef { run, call };
            if proposal.may_be_resent {
                lease.note_resent(running);
            }
            let is_awaited = proposal.may_be_resent || awaited.is_some();
            return Ok(Turn::UnderWay(is_awaited.then_some(running)));
        }

        let effect = tool.filter(|tool| tool.spec().has_effects());
        let args = effect.and_then(|tool| caller.as_judged(tool, &request));
        if open.is_none() {
            if let Some((tool, args)) = effect.zip(args.as_ref())
                && let Some(turn) = self.redeliver(caller, tool, &request, args).await?
            {
                return Ok(turn);
            }
            if awaited.is_some() {
                return Ok(Turn::Taken);
            }
        }
        let may_start = !matches!(&open, Some((_, Stage::Waiting(question))) if question.kind == PendingKind::UnknownOutcome);
        if let Some(args) = &args
            && may_start
            && let Some(tool) = effect
            && let Some(found) = Box::pin(self.find_elsewhere(caller, tool.spec(), args)).await?
        {
            return Ok(hold_back(caller, request, found));
        }

        let call = match open {
            Some((call, _)) => call,
            None if caller.log.read(|state| state.open.len()) >= MAX_OPEN_CALLS => {
                return Err(GuardError::Full(MAX_OPEN_CALLS));
            }
            None => caller.propose(request),
        };
        let step = match self
            .guard()
            .admit(caller, proposal.agent, proposal.tools, call)
            .await
        {
            Err(StoreError::Halted(_)) => return Ok(Turn::Halted(call)),
            step => step?,
        };
        match step {
            Step::Permitted(permit) => self.start(lease, caller, permit, proposal).await,
            Step::Denied(_, result) | Step::Invalid(result) | Step::Answered(result) => {
                Ok(Turn::Closed(call, result))
            }
            Step::Waiting(question) => {
                caller.log.flush().await?;
                self.guard().announce(caller);
                Ok(Turn::Waiting(question))
            }
            Step::Elsewhere => Ok(Turn::Taken),
        }
    }

    async fn start(
        &self,
        lease: &mut Lease,
        caller: &Caller,
        permit: Permit,
        proposal: &Proposal<'_>,
    ) -> Result<Turn, GuardError> {
        let call = permit.call_id();
        let started = |lease: &Lease, permit| {
            Turn::Started(Box::new(Started::new(caller, lease.secrets(), permit)))
        };
        if !permit.judged().effect {
            return Ok(started(lease, permit));
        }
        // The gates may have taken a while.
        if (proposal.has_left)() || self.guard().is_shutting_down() {
            self.take_back(caller, call).await?;
            return Ok(Turn::Abandoned(call));
        }
        // A person's approval of the call overrides the failure before it.
        let is_untouched = caller.log.read(|state| {
            state
                .open
                .get(&call)
                .is_some_and(|open| open.is_untouched())
        });
        if let Some(failed) = proposal.builds_on.filter(|_| is_untouched) {
            let skipped = self.guard().skip(caller, call, failed).await?;
            return Ok(skipped.map_or(Turn::Taken, |result| Turn::Closed(call, result)));
        }
        caller.record(Event::Began { call });
        // This commit names the lease's epoch, so it fails for a process that has lost the session.
        caller.log.flush().await?;
        if let Some(by) = caller.log.cancelled_by() {
            let problem = "the session was cancelled, so the call was not run";
            caller.record(Event::Returned {
                call,
                result: CallResult::Error(problem.into()),
            });
            return Err(GuardError::Cancelled(by));
        }
        lease.note_running(caller, call);
        Ok(started(lease, permit))
    }

    /// Takes an allowed effect that never began out of the totals. An approval that it has is kept for its repeat.
    async fn take_back(&self, caller: &Caller, call: CallId) -> Result<(), GuardError> {
        let Some(open) = caller.log.read(|state| state.open.get(&call).cloned()) else {
            return Ok(());
        };
        if open.attempts > 0 {
            let cause = "it left no result, and its client left before it was tried again".into();
            caller.record(Event::Lost { call, cause });
            return Ok(());
        }
        self.guard().gates().release(&caller.log, call).await?;
        caller.record(Event::Retried { call });
        if open.grants.is_empty() {
            let result = CallResult::Invalid(LEFT.into());
            caller.record(Event::Returned { call, result });
        }
        Ok(())
    }

    /// Puts a question to the in-process approver, if there is one. Returns whether it gave an answer.
    pub(crate) async fn ask_approver(&self, question: &PendingCall) -> Result<bool, GuardError> {
        Ok(self.guard().ask_approver(question).await?)
    }

    /// Fails unless the session can be written to just now.
    pub(crate) async fn check_open(&self) -> Result<(), GuardError> {
        let mut lease = self.0.lease.lock().await;
        let caller = lease.hold(self).await?;
        lease.end_step();
        match caller.log.cancelled_by() {
            Some(by) => Err(GuardError::Cancelled(by)),
            None => Ok(()),
        }
    }

    /// Records what a client is shown with no call of a tool. It taints the session, and is on disk on return.
    pub(crate) async fn record_shown(
        &self,
        request: ToolCall,
        result: CallResult,
    ) -> Result<Option<ToolResult>, GuardError> {
        let mut lease = self.0.lease.lock().await;
        let caller = lease.hold(self).await?;
        let call = caller.propose(request);
        let shown = caller.record(Event::Returned { call, result });
        let flushed = caller.log.flush().await;
        lease.end_step();
        flushed?;
        Ok(shown)
    }

    /// Commits, and gives the lease up at once.
    pub(crate) async fn release(&self) -> Result<(), GuardError> {
        Ok(self.0.lease.lock().await.release().await?)
    }
}

fn hold_back(caller: &Caller, request: ToolCall, found: Elsewhere) -> Turn {
    match found {
        Elsewhere::UnderWay => Turn::UnderWay(None),
        Elsewhere::Unknown(question) => {
            refuse(caller, request, is_unknown_in(question.run_id));
            Turn::Waiting(question)
        }
        Elsewhere::Happened(run, result) => {
            Turn::Closed(refuse(caller, request, took_effect_in(run)), result)
        }
        Elsewhere::Held(hold) => {
            let call = caller.propose(request);
            let result = hold.close(caller, call);
            result.map_or(Turn::Taken, |result| Turn::Closed(call, result))
        }
    }
}

/// Records a request that gets no further, and why.
fn refuse(caller: &Caller, request: ToolCall, problem: String) -> CallId {
    let call = caller.propose(request);
    let result = CallResult::Invalid(problem);
    caller.record(Event::Returned { call, result });
    call
}
