//! One client's run: its calls, from the request to the result, and their wait for a person.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Server, ending};
use crate::dispatch::{Caller, Dispatcher, Permit, Step, Toolbox};
use crate::journal::StoreError;
use crate::record::{CallId, CallResult, Event, PendingCall, PendingKind, Stage, Timestamp, ToolCall, ToolResult};

/// How often a waiting call looks for its answer, which any process may have given.
const POLL: Duration = Duration::from_millis(200);
const MAX_WAITING: usize = 1000;

pub(super) struct Connection {
    dispatcher: Arc<Dispatcher>,
    caller: Arc<Caller>,
    approval_wait: Duration,
    /// Calls are admitted one at a time, so that each is judged with all those before it in the totals.
    turn: tokio::sync::Mutex<()>,
    /// Keeps calls in the order of their arrival: reads share it, and an effect has it alone.
    order: RwLock<()>,
    /// The latest effect that failed or was refused.
    failed_effect: parking_lot::Mutex<Option<CallId>>,
    calls: TaskTracker,
    ended: CancellationToken,
}

/// A call's place in the order. It is held from before the call is judged until it has run.
enum Place<'a> {
    Read { _shared: RwLockReadGuard<'a, ()> },
    Effect { _alone: RwLockWriteGuard<'a, ()> },
}

/// Why a request has no result, in words for the client's model.
#[derive(Debug, thiserror::Error)]
pub(super) enum NoResult {
    #[error("{}", explain(.0))]
    Waiting(Arc<PendingCall>),
    #[error("Error: the same call was sent twice. It is handled once, and the other request gets its result.")]
    Twice,
    #[error("Error: {MAX_WAITING} calls of this connection wait for a person, so it takes no more.")]
    Full,
    #[error("Error: the call was not run, because this connection's run was cancelled or is ending.")]
    Ended,
    #[error("Error: toolgate cannot write its journal, so this connection takes no more calls: {0}")]
    Store(#[from] StoreError),
}

fn explain(pending: &PendingCall) -> String {
    let reasons: Vec<_> = pending.reasons.iter().map(|reason| reason.text.as_str()).collect();
    let (id, reasons) = (pending.id, reasons.join(" "));
    match pending.kind {
        PendingKind::Approval => format!(
            "DEFER: the call has not run. It waits for a person to answer approval {id}. {reasons} \
             Once it is approved, repeat the call with the same arguments, and it runs once."
        ),
        PendingKind::UnknownOutcome => format!(
            "Error: the call may or may not have taken effect. {reasons} It is not run again until a person \
             answers question {id}. Repeat it with the same arguments to get their answer."
        ),
    }
}

impl Connection {
    /// Begins a run, which is wound up once `ended` is cancelled.
    pub(super) fn begin(server: &Server, ended: CancellationToken) -> Self {
        let (caller, under_way) =
            server.runner.begin_direct(crate::mcp::agent_name(&server.name), server.actor.clone());
        let connection = Self {
            dispatcher: server.runner.dispatcher().clone(),
            caller: caller.clone(),
            approval_wait: server.approval_wait,
            turn: tokio::sync::Mutex::default(),
            order: RwLock::default(),
            failed_effect: parking_lot::Mutex::default(),
            calls: TaskTracker::new(),
            ended: ended.clone(),
        };
        let (dispatcher, calls) = (connection.dispatcher.clone(), connection.calls.clone());
        server.runs.spawn(async move {
            ended.run_until_cancelled(caller.log.interrupted()).await;
            ended.cancel();
            calls.close();
            calls.wait().await;
            if let Err(error) = ending::wind_up(&dispatcher, &caller).await {
                tracing::error!(run_id = %caller.log.id(), "an MCP connection's run was not closed: {error}");
            }
            drop(under_way);
        });
        connection
    }

    /// Keeps the run open while a request is under way.
    pub(super) async fn enter(&self) -> Result<TaskTrackerToken, NoResult> {
        let under_way = self.calls.token();
        self.caller.log.ready().await?;
        if self.ended.is_cancelled() { Err(NoResult::Ended) } else { Ok(under_way) }
    }

    /// Takes a call through the gates and runs it. `on_wait` is told when it starts and stops waiting.
    pub(super) async fn call(
        &self,
        tools: &Toolbox,
        request: ToolCall,
        cancelled: &CancellationToken,
        on_wait: impl Fn(Option<Arc<PendingCall>>),
    ) -> Result<ToolResult, NoResult> {
        let _under_way = self.enter().await?;
        let asked_at = Instant::now();
        let is_effect = tools.get(&request.name).is_some_and(|tool| tool.spec().has_effects());
        let known_failure = *self.failed_effect.lock();
        let mut place = self.take_place(is_effect).await;
        let mut turn = self.turn.lock().await;
        let call = self.find_or_propose(request)?;
        if is_effect && let Some(after) = self.failure_since(known_failure, call) {
            return self.dispatcher.skip(&self.caller, call, after).await?.ok_or(NoResult::Twice);
        }
        loop {
            let step = self.dispatcher.admit(&self.caller, &self.caller.log.start().agent, tools, call).await?;
            drop(turn);
            match step {
                Step::Settled(result) => {
                    self.note_outcome(call, &place, result.as_ref());
                    return result.ok_or(NoResult::Twice);
                }
                Step::Permitted(permit) => {
                    let result = self.execute(permit, cancelled).await?;
                    self.note_outcome(call, &place, result.as_ref());
                    match result {
                        Some(result) => return Ok(result),
                        None if self.dispatcher.effects.is_closed() => return Err(NoResult::Ended),
                        None => {}
                    }
                }
                Step::Waiting => {
                    drop(place);
                    let pending = self.caller.log.read(|state| state.pending().find(|open| open.call == call).cloned());
                    let pending = pending.ok_or(NoResult::Twice)?;
                    self.caller.log.flush().await?;
                    self.dispatcher.announce(&self.caller);
                    on_wait(Some(pending.clone()));
                    self.wait(pending, asked_at, cancelled).await?;
                    on_wait(None);
                    place = self.take_place(is_effect).await;
                }
            }
            turn = self.turn.lock().await;
        }
    }

    async fn take_place(&self, is_effect: bool) -> Place<'_> {
        if is_effect {
            Place::Effect { _alone: self.order.write().await }
        } else {
            Place::Read { _shared: self.order.read().await }
        }
    }

    fn note_outcome(&self, call: CallId, place: &Place<'_>, result: Option<&ToolResult>) {
        if matches!(place, Place::Effect { .. }) && result.is_none_or(|result| result.failed) {
            *self.failed_effect.lock() = Some(call);
        }
    }

    /// The failure that a call may build on, since the client sent it before it could know. An approval overrides that.
    fn failure_since(&self, known_failure: Option<CallId>, call: CallId) -> Option<CallId> {
        let latest = self.failed_effect.lock().filter(|latest| Some(*latest) != known_failure)?;
        self.caller.log.read(|state| state.open.get(&call)?.is_untouched().then_some(latest))
    }

    /// A call that waits already with these arguments is that call again, not a new one.
    fn find_or_propose(&self, request: ToolCall) -> Result<CallId, NoResult> {
        let now = Timestamp::now();
        let (same, waiting) = self.caller.log.read(|state| {
            let same = state.open.iter().find(|(_, open)| {
                let is_held = matches!(open.stage, Stage::Waiting(_) | Stage::Lost(_)) || open.grant.is_some();
                is_held && open.request.name == request.name && open.request.arguments == request.arguments
            });
            (same.map(|(call, _)| *call), state.pending().filter(|pending| !pending.is_expired(now)).count())
        });
        match same {
            Some(call) => Ok(call),
            None if waiting >= MAX_WAITING => Err(NoResult::Full),
            None => Ok(self.propose(request)),
        }
    }

    /// The caller has the turn, so no other call takes the id in between.
    fn propose(&self, request: ToolCall) -> CallId {
        let call = self.caller.log.read(|state| state.next_call());
        self.caller.record(Event::Requested(request));
        call
    }

    /// A read stops when the client loses interest. An effect runs to its end, so that its outcome is known.
    async fn execute(&self, permit: Permit, cancelled: &CancellationToken) -> Result<Option<ToolResult>, StoreError> {
        let (call, is_read, guardrails) = (permit.judged().call, !permit.judged().effect, Arc::default());
        if !cancelled.is_cancelled() {
            tokio::select! {
                biased;
                result = self.dispatcher.execute(&self.caller, permit, &guardrails) => return result,
                () = self.given_up(cancelled), if is_read => {}
            }
        }
        Ok(self.caller.record(Event::Returned { call, result: CallResult::Error("the call was cancelled".into()) }))
    }

    async fn given_up(&self, cancelled: &CancellationToken) {
        self.ended.run_until_cancelled(cancelled.cancelled()).await;
    }

    /// Returns once the question has an answer. Whether it happened is nothing that a person knows at once.
    async fn wait(
        &self,
        pending: Arc<PendingCall>,
        since: Instant,
        cancelled: &CancellationToken,
    ) -> Result<(), NoResult> {
        while pending.kind == PendingKind::Approval && since.elapsed() < self.approval_wait {
            if tokio::time::timeout(POLL, self.given_up(cancelled)).await.is_ok() {
                break;
            }
            if self.dispatcher.journal.store.standing_answer(pending.id).await?.is_some() {
                return Ok(());
            }
        }
        Err(if self.ended.is_cancelled() { NoResult::Ended } else { NoResult::Waiting(pending) })
    }

    /// Records what the client reads past the gates, which taints the run.
    pub(super) async fn witness(&self, request: ToolCall, result: CallResult) {
        let _turn = self.turn.lock().await;
        let call = self.propose(request);
        self.caller.record(Event::Returned { call, result });
    }
}
