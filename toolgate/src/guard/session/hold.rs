//! Takes a session for one step, and settles what earlier steps left open.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use backon::BackoffBuilder as _;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::{Parts, Session};
use crate::ConfigError;
use crate::guard::questions::Question;
use crate::guard::{Caller, Guard, GuardError, Toolbox};
use crate::journal::{Loaded, RunLog, StoreError};
use crate::record::{
    CallId, CallResult, Event, OpenCall, Redact as _, RunKind, RunState, RunStatus, Stage, Start,
};

/// A permitted call that has no result after this long has an unknown outcome. A runner gives a tool as long.
const RESULT_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a step waits for other processes' steps, beyond the time that one step's gates may take.
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_millis(1);
const LONGEST_RETRY: Duration = Duration::from_millis(5);

/// Queues the steps of one session within this process, so that only other processes have to be polled for.
#[derive(Default)]
pub(in crate::guard) struct SessionLocks(Mutex<HashMap<SessionKey, Weak<tokio::sync::Mutex<()>>>>);

/// A tenant and a key.
type SessionKey = (Option<Arc<str>>, String);

impl SessionLocks {
    async fn lock(&self, key: SessionKey) -> OwnedMutexGuard<()> {
        self.find_or_make(key).lock_owned().await
    }

    fn find_or_make(&self, key: SessionKey) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.0.lock();
        if let Some(lock) = locks.get(&key).and_then(Weak::upgrade) {
            return lock;
        }
        // Clearing out only when the map would grow keeps the cost of each step constant.
        if locks.len() == locks.capacity() {
            locks.retain(|_, lock| lock.strong_count() > 0);
        }
        let lock = Arc::default();
        locks.insert(key, Arc::downgrade(&lock));
        lock
    }
}

/// A session whose lease this process has. Dropping it commits in the background, and gives the lease up.
pub(super) struct Held<'a> {
    pub(super) caller: Arc<Caller>,
    guard: &'a Guard,
    _in_process: OwnedMutexGuard<()>,
}

impl Held<'_> {
    /// Commits the step, and gives the lease up.
    pub(super) async fn release(self) -> Result<(), GuardError> {
        // A cancelled session stays open only for the results of its effects.
        if let Some(by) = self.caller.log.cancelled_by()
            && self
                .caller
                .log
                .read(|state| state.status != RunStatus::Running)
        {
            self.caller.record(Event::Cancelled { by });
        }
        self.caller.log.close().await?;
        self.guard.announce(&self.caller);
        self.caller.log.keep_for_next_step();
        Ok(())
    }
}

/// Tries again while another process has the session.
pub(super) async fn patiently<T, F>(
    guard: &Guard,
    mut attempt: impl FnMut() -> F,
) -> Result<T, GuardError>
where
    F: Future<Output = Result<T, GuardError>>,
{
    let mut pauses = backon::ExponentialBuilder::new()
        .with_min_delay(FIRST_RETRY)
        .with_max_delay(LONGEST_RETRY)
        .with_total_delay(Some(guard.gates().timeout.saturating_add(BUSY_TIMEOUT)))
        .without_max_times()
        .with_jitter()
        .build();
    loop {
        match attempt().await {
            Err(GuardError::Store(StoreError::Busy(_))) if let Some(pause) = pauses.next() => {
                tokio::time::sleep(pause).await;
            }
            done => return done,
        }
    }
}

#[derive(Clone, Copy)]
enum IfNew {
    Begin,
    Leave,
}

impl Session {
    /// Takes the session, and begins it if its key is new.
    pub(super) async fn hold(&self) -> Result<Held<'_>, GuardError> {
        let held = self.hold_or(IfNew::Begin).await?;
        let held = held.ok_or_else(|| StoreError::damaged("a session did not begin"))?;
        let Some(by) = held.caller.log.cancelled_by() else {
            return Ok(held);
        };
        held.release().await?;
        Err(GuardError::Cancelled(by))
    }

    /// Takes a session that has begun, to record what became of its calls. It may have been cancelled since.
    pub(super) async fn hold_if_begun(&self) -> Result<Option<Held<'_>>, GuardError> {
        self.hold_or(IfNew::Leave).await
    }

    /// A step that only settles what is left over.
    async fn take_idle_step(&self) -> Result<(), GuardError> {
        match self.hold_if_begun().await? {
            Some(held) => held.release().await,
            None => Ok(()),
        }
    }

    async fn hold_or(&self, if_new: IfNew) -> Result<Option<Held<'_>>, GuardError> {
        let guard = self.guard();
        let in_process = guard
            .0
            .session_locks
            .lock((self.0.tenant.clone(), self.0.key.clone()))
            .await;
        let log = patiently(guard, || self.try_hold(if_new)).await?;
        let Some(log) = log else { return Ok(None) };
        let caller = guard.caller(log);
        self.close_leftovers(&caller).await?;
        Ok(Some(Held {
            caller,
            guard,
            _in_process: in_process,
        }))
    }

    async fn try_hold(&self, if_new: IfNew) -> Result<Option<RunLog>, GuardError> {
        match (
            self.guard()
                .journal()
                .load_session(self.0.tenant.as_ref(), &self.0.key)
                .await?,
            if_new,
        ) {
            (Some(last), _) => self.go_on_from(last).await.map(Some),
            (None, IfNew::Begin) => self.begin().await.map(Some),
            (None, IfNew::Leave) => Ok(None),
        }
    }

    async fn go_on_from(&self, last: Loaded) -> Result<RunLog, GuardError> {
        self.check_owner(&last)?;
        if last.state.had_policy_file && self.guard().policy().reference().is_builtin() {
            let problem = "the session began under a policy file, and this process has only the built-in rules; \
                           set TOOLGATE_POLICY";
            return Err(ConfigError::new(problem).into());
        }
        if last.state.status.is_final() {
            return Err(GuardError::Cancelled(last.state.ending.unwrap_or_default()));
        }
        Ok(self.guard().journal().take(last).await?)
    }

    pub(super) async fn begin(&self) -> Result<RunLog, GuardError> {
        let guard = self.guard();
        let mut start = Start::new(
            RunKind::Session,
            self.0.agent.clone(),
            guard.policy().reference(),
        );
        start.session = Some(self.0.key.clone());
        start.tenant = self.0.tenant.clone();
        start.actor = self.0.actor.clone();
        let log = guard.journal().begin(start, RunState::default());
        guard.journal().note_if_lost(&log).await?;
        // Of two processes that begin at once, the store takes one. The other must know before it judges anything.
        log.flush().await?;
        Ok(log)
    }

    pub(super) fn check_owner(&self, last: &Loaded) -> Result<(), GuardError> {
        let Some(start) = &last.state.start else {
            return Ok(());
        };
        if start.kind != RunKind::Session {
            return Err(GuardError::OtherOwner(
                "that key names an agent's conversation; use another".into(),
            ));
        }
        let mut actor = self.0.actor.clone();
        actor.redact(&self.guard().network().secrets);
        // The role counts too. Otherwise someone who has lost a role would keep it here.
        if actor.is_some() && actor != start.actor {
            let problem = "that session belongs to another actor, or began with another role or other fields; give the \
                           same actor, or use another key";
            return Err(GuardError::OtherOwner(problem.into()));
        }
        Ok(())
    }

    /// Settles the calls whose result is overdue or whose question has lapsed, and those of a step that broke off.
    pub(super) async fn close_leftovers(&self, caller: &Caller) -> Result<(), GuardError> {
        #[cfg(feature = "mcp")]
        self.close_orphans(caller).await?;
        let now = caller.log.now();
        let is_left_over = |open: &OpenCall| match (&open.stage, &open.allowed) {
            (Stage::Allowed, Some(judged)) if judged.effect => true,
            // Its process shows that it is alive for as long as it runs.
            (Stage::Running, _) if open.is_served() => false,
            (Stage::Allowed | Stage::Running, _) => now.since(open.since) >= RESULT_TIMEOUT,
            // An answer is kept for a repeat of its call, but not for good.
            (Stage::Waiting(pending), _) => {
                pending.is_expired(now) || now.since(open.since) >= self.guard().0.approval_ttl
            }
            (Stage::Proposed, _) => open
                .grants
                .last()
                .is_none_or(|grant| grant.asked.is_expired(now)),
            (Stage::Lost(_), _) => false,
        };
        let leftovers: Vec<_> = caller.log.read(|state| {
            state
                .open
                .iter()
                .filter(|(_, open)| is_left_over(open))
                .map(|(call, open)| (*call, open.clone()))
                .collect()
        });
        for (call, open) in leftovers {
            self.close_leftover(caller, call, open).await?;
        }
        self.ask_about_lost_calls(caller).await
    }

    async fn close_leftover(
        &self,
        caller: &Caller,
        call: CallId,
        open: OpenCall,
    ) -> Result<(), GuardError> {
        let overdue = format!(
            "no result was reported in {}",
            humantime::format_duration(RESULT_TIMEOUT)
        );
        let is_effect = open.allowed.as_ref().is_some_and(|judged| judged.effect);
        let event = match open.stage {
            Stage::Running => Event::Lost {
                call,
                cause: overdue,
            },
            Stage::Proposed | Stage::Allowed if open.attempts > 0 => Event::Lost {
                call,
                cause: "a retry broke off before it began".into(),
            },
            // Its permit was never handed out. An approval that it has still counts.
            Stage::Allowed if is_effect => Event::Retried { call },
            Stage::Allowed => Event::Returned {
                call,
                result: CallResult::Error(overdue),
            },
            Stage::Waiting(pending) => {
                if let Some(answers) = self.guard().store().settled_answers(&pending).await? {
                    caller.record_answers(&pending, answers);
                }
                return Ok(());
            }
            Stage::Proposed | Stage::Lost(_) => Event::Returned {
                call,
                result: CallResult::Invalid("it was not asked for again, and did not run".into()),
            },
        };
        caller.record(event);
        Ok(())
    }

    /// Puts each effect that left no result to a person. An idempotent one first waits a while to be repeated.
    pub(super) async fn ask_about_lost_calls(&self, caller: &Caller) -> Result<(), GuardError> {
        let lost: Vec<_> = caller.log.read(|state| {
            let lost = state.open.values().filter_map(|open| match &open.stage {
                Stage::Lost(cause) => Some((open.allowed.clone()?, cause.clone(), open.since)),
                _ => None,
            });
            lost.collect()
        });
        for (judged, cause, since) in lost {
            let tool = self.find_tool(&judged.tool).await?;
            if !tool.may_repeat(&judged) || caller.log.now().since(since) >= RESULT_TIMEOUT {
                self.guard().put_question(
                    caller,
                    &judged,
                    Some(&tool),
                    Question::DidItHappen(&cause),
                );
            }
        }
        Ok(())
    }
}

impl Guard {
    /// Puts into the inbox each effect of any session whose result is overdue.
    ///
    /// A session's own next step does that too, and so do [`Guard::pending`] and `toolgate serve`.
    ///
    /// # Errors
    ///
    /// The store cannot be read. A session that cannot be taken is logged and passed over.
    pub async fn find_unknown_outcomes(&self) -> Result<(), StoreError> {
        #[cfg(feature = "mcp")]
        self.find_orphans().await?;
        let began_before = self.store().now().minus(RESULT_TIMEOUT);
        for start in self.store().sessions_with_effects(began_before).await? {
            let agent = super::DEFAULT_AGENT.into();
            let session = Session(Arc::new(Parts {
                guard: self.clone(),
                key: start.session.clone().unwrap_or_default(),
                tenant: start.tenant.clone(),
                actor: None,
                agent,
                tools: Toolbox::default(),
                runs_own_arguments: false,
            }));
            if let Err(error) = session.take_idle_step().await {
                tracing::warn!(
                    "an effect of the session {:?} is overdue, and cannot be put to a person: {error}",
                    session.0.key
                );
            }
        }
        Ok(())
    }
}
