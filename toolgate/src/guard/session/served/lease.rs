//! Keeps a session's lease from one step to the next, and gives it up soon enough for other processes.
//!
//! Taking and giving up the lease are two writes to the store, which cost several times what a read's own work does.
//! No process can ask another for the lease, so the holder lets go when it is idle, and now and then when it is not.
//!
//! The delays here are real time, whatever clock the store has.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::delivery::record_undelivered;
use super::liveness::Effect;
use super::{CallRef, ServedSession};
use crate::guard::session::Session;
use crate::guard::{Caller, Guard, GuardError, States};
use crate::journal::{RunLog, StoreError};
use crate::record::{
    CallId, Event, Redact as _, RunId, RunStatus, Secrets, Timestamp, ToolCall, ToolResult,
};

/// How long the lease is kept after a step.
const LINGER: Duration = Duration::from_millis(25);
/// How long it is kept at most, while steps keep coming or an effect runs.
const LONGEST_HOLD: Duration = Duration::from_secs(1);
/// How long a busy process then stands back. It is longer than the pauses of one that waits.
const STAND_BACK: Duration = Duration::from_millis(15);

pub(super) struct Lease {
    guard: Guard,
    /// The latest generation that this process knows of, or 0.
    generation: u32,
    held: Option<Held>,
    /// What this process keeps of the run that it held last.
    kept: Option<Kept>,
    /// What its tools have learnt, beside the guard's own.
    secrets: Arc<Secrets>,
    /// The effects that this process is running.
    running: HashMap<CallRef, Effect>,
    /// The results of effects that no client has had, and that the store failed to keep for a repeat.
    unrecorded: Vec<(CallRef, ToolResult)>,
}

struct Held {
    session: Session,
    caller: Arc<Caller>,
    taken: Instant,
    /// The same moment by the store's clock.
    taken_at: Timestamp,
    last_step: Instant,
}

struct Kept {
    run: RunId,
    states: States,
    /// The tools that have a result on disk, and whether that one was a failure.
    has_written: HashSet<(Arc<str>, bool)>,
}

impl Lease {
    pub(super) fn new(guard: &Guard) -> Self {
        Self {
            guard: guard.clone(),
            generation: 0,
            held: None,
            kept: None,
            secrets: Secrets::for_run(&guard.network().secrets),
            running: HashMap::new(),
            unrecorded: Vec::new(),
        }
    }

    /// The session's current run, under its lease. Call [`Self::end_step`] afterwards.
    pub(super) async fn hold(&mut self, served: &ServedSession) -> Result<Arc<Caller>, GuardError> {
        if let Some(held) = &self.held {
            // After a sleep of the machine, the session may have ended or be another process's.
            let is_recent = self.guard.store().now().since(held.taken_at) <= LONGEST_HOLD * 2;
            if is_recent && held.caller.log.ready().await.is_ok() {
                return Ok(held.caller.clone());
            }
            // A failure ends one hold, and not the session. The run is read again from what the store has.
            self.release_or_warn().await;
        }
        Box::pin(self.take(served)).await
    }

    async fn take(&mut self, served: &ServedSession) -> Result<Arc<Caller>, GuardError> {
        let (session, log) = served.take_current(&mut self.generation).await?;
        self.guard.journal().note_if_lost(&log).await?;
        let caller = self.caller_of(log);
        session.close_leftovers(&caller).await?;
        for (call, result) in std::mem::take(&mut self.unrecorded) {
            // One that is still open never reached the store, and is an unknown outcome now.
            if caller
                .log
                .read(|state| !state.open.contains_key(&call.call))
            {
                record_undelivered(&caller, call, &result);
            }
        }
        let taken = Instant::now();
        self.held = Some(Held {
            session,
            caller: caller.clone(),
            taken,
            taken_at: self.guard.store().now(),
            last_step: taken,
        });
        tokio::spawn(release_when_due(served.clone(), taken));
        Ok(caller)
    }

    /// State that the guard makes for each run is made once, however often the run is taken.
    fn caller_of(&mut self, log: RunLog) -> Arc<Caller> {
        let run = log.id();
        self.kept.take_if(|kept| kept.run != run);
        let kept = self.kept.get_or_insert_with(|| Kept {
            run,
            states: self.guard.states().for_run(log.start()),
            has_written: HashSet::new(),
        });
        let observe = self.guard.0.observe.as_ref();
        Caller::new(log, &kept.states, observe.and_then(|observe| observe(run)))
    }

    pub(super) fn end_step(&mut self) {
        if let Some(held) = &mut self.held {
            held.last_step = Instant::now();
        }
    }

    pub(super) fn session(&self) -> Option<Session> {
        self.held.as_ref().map(|held| held.session.clone())
    }

    pub(super) fn secrets(&self) -> &Arc<Secrets> {
        &self.secrets
    }

    pub(super) fn redact_arguments(&self, request: &mut ToolCall) {
        request.arguments.redact(&self.secrets);
    }

    /// Whether this is the first such result of the tool in the run, and so may be the one that taints it.
    pub(super) fn is_first_result(&mut self, tool: &Arc<str>, failed: bool) -> bool {
        let kept = self.kept.as_mut();
        kept.is_none_or(|kept| kept.has_written.insert((tool.clone(), failed)))
    }

    pub(super) fn note_running(&mut self, caller: &Caller, call: CallId) {
        let run = caller.log.id();
        if let Some(effect) = caller
            .log
            .read(|state| Effect::of(caller.log.start(), state.open.get(&call)?))
        {
            self.running.insert(CallRef { run, call }, effect);
        }
    }

    /// Notes that another request waits for this effect's result.
    pub(super) fn note_resent(&mut self, call: CallRef) {
        if let Some(effect) = self.running.get_mut(&call) {
            effect.was_resent = true;
        }
    }

    pub(super) fn note_ended(&mut self, call: CallRef) -> Option<Effect> {
        self.running.remove(&call)
    }

    /// Has a result kept for a repeat of its call, once the store works again.
    pub(super) fn note_unrecorded(&mut self, call: CallRef, result: ToolResult) {
        self.unrecorded.push((call, result));
    }

    pub(super) async fn release(&mut self) -> Result<(), StoreError> {
        let Some(Held { caller, .. }) = self.held.take() else {
            return Ok(());
        };
        // Whoever takes the session next must be able to tell that these are still running.
        for effect in self.running.values_mut() {
            effect.show_alive(&self.guard).await?;
        }
        let released = let_go(&self.guard, &caller).await;
        if released.is_err()
            && let Some(kept) = &mut self.kept
        {
            kept.has_written.clear();
        }
        released
    }

    async fn release_or_warn(&mut self) {
        if let Err(error) = Box::pin(self.release()).await {
            tracing::warn!("an MCP session's last steps may not be in the store yet: {error}");
        }
    }
}

/// Commits, and gives up the lease.
pub(super) async fn let_go(guard: &Guard, caller: &Caller) -> Result<(), StoreError> {
    // A cancelled session stays open only for the results of its effects.
    let status = caller.log.read(|state| state.status);
    if let Some(by) = caller.log.cancelled_by()
        && status != RunStatus::Running
        && !status.is_final()
    {
        caller.record(Event::Cancelled { by });
    }
    caller.log.close().await?;
    guard.announce(caller);
    caller.log.keep_for_next_step();
    Ok(())
}

/// Ends the hold that began at `taken`.
async fn release_when_due(served: ServedSession, taken: Instant) {
    let _shutdown_waits = served.guard().track_run();
    let mut due = taken + LINGER;
    loop {
        tokio::time::sleep_until(due).await;
        let mut lease = served.0.lease.lock().await;
        let Some(held) = lease.held.as_ref().filter(|held| held.taken == taken) else {
            return;
        };
        let now = Instant::now();
        let is_idle = now >= held.last_step + LINGER;
        // Letting go under an effect costs a run that shows it to be alive, which a quick one can do without.
        let has_young_effect = lease
            .running
            .values()
            .any(|effect| !effect.is_shown_alive());
        if now < taken + LONGEST_HOLD && (!is_idle || has_young_effect) {
            due = if is_idle { now } else { held.last_step } + LINGER;
            continue;
        }
        lease.release_or_warn().await;
        if !is_idle {
            tokio::time::sleep(STAND_BACK).await;
        }
        return;
    }
}
