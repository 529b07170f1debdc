//! One client's run: its calls, from the request to the result, and their wait for a person.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::order::{Arrival, CallOrder};
use super::{Server, ending};
use crate::guard::{Caller, Guard, Permit, Step, Toolbox};
use crate::journal::StoreError;
use crate::record::{
    CallId, CallResult, Event, PendingCall, PendingKind, RunKind, RunState, Start, ToolCall,
    ToolResult,
};

/// How often a waiting call looks for its answer, which any process may have given.
const POLL: Duration = Duration::from_millis(200);
const MAX_WAITING: usize = 1000;

pub(super) struct Connection {
    guard: Guard,
    caller: Arc<Caller>,
    approval_wait: Duration,
    /// Calls are admitted one at a time, so that each is judged with all those before it in the totals.
    admitting: tokio::sync::Mutex<()>,
    order: Arc<CallOrder>,
    calls: TaskTracker,
    ended: CancellationToken,
}

/// Why a request has no result, in words for the client's model.
#[derive(Debug, thiserror::Error)]
pub(super) enum NoResult {
    #[error("{}", explain(.0))]
    Waiting(Arc<PendingCall>),
    #[error(
        "Error: the same call was sent twice. It is handled once, and the other request gets its result."
    )]
    Twice,
    #[error(
        "Error: {MAX_WAITING} calls of this connection wait for a person, so it takes no more."
    )]
    Full,
    #[error(
        "Error: the call was not run, because this connection's run was cancelled or is ending."
    )]
    Ended,
    #[error(
        "Error: toolgate cannot write its journal, so this connection takes no more calls: {0}"
    )]
    Store(#[from] StoreError),
}

fn explain(pending: &PendingCall) -> String {
    let reasons: Vec<_> = pending
        .reasons
        .iter()
        .map(|reason| reason.text.as_str())
        .collect();
    let reasons = reasons.join(" ");
    let id = pending.id;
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
    /// Begins a run, which is closed once `ended` is cancelled.
    pub(super) fn begin(server: &Server, order: Arc<CallOrder>, ended: CancellationToken) -> Self {
        let guard = server.guard.clone();
        let mut start = Start::new(
            RunKind::Direct,
            crate::mcp::agent_name(&server.name),
            guard.policy().reference(),
        );
        start.actor = server.actor.clone();
        let caller = guard.caller(guard.journal().begin(start, RunState::default()));
        let under_way = guard.track_run();
        let calls = TaskTracker::new();
        let connection = Self {
            guard: guard.clone(),
            caller: caller.clone(),
            approval_wait: server.approval_wait,
            admitting: tokio::sync::Mutex::default(),
            order,
            calls: calls.clone(),
            ended: ended.clone(),
        };
        server.runs.spawn(async move {
            ended.run_until_cancelled(caller.log.interrupted()).await;
            ended.cancel();
            calls.close();
            calls.wait().await;
            if let Err(error) = ending::close_run(&guard, &caller).await {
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
        if self.ended.is_cancelled() {
            Err(NoResult::Ended)
        } else {
            Ok(under_way)
        }
    }

    /// Takes a call through the gates and runs it. `on_wait` is told when it starts and stops waiting.
    pub(super) async fn call(
        &self,
        tools: &Toolbox,
        request: ToolCall,
        arrival: Arrival,
        cancelled: &CancellationToken,
        on_wait: impl Fn(Option<Arc<PendingCall>>),
    ) -> Result<ToolResult, NoResult> {
        let _under_way = self.enter().await?;
        let received_at = Instant::now();
        let is_effect = tools
            .get(&request.name)
            .is_some_and(|tool| tool.spec().has_effects());
        let known_unfinished = arrival.known_unfinished;
        let mut place = self.order.take_place(arrival, is_effect).await;
        let mut admitting = self.admitting.lock().await;
        let call = self.find_or_propose(tools, request)?;
        loop {
            let step = self
                .guard
                .admit(&self.caller, &self.caller.log.start().agent, tools, call)
                .await?;
            // The next call may be judged while this one runs or waits.
            drop(admitting);
            let result = match step {
                Step::Elsewhere => return Err(NoResult::Twice),
                Step::Denied(_, result) | Step::Invalid(result) | Step::Answered(result) => {
                    Some(result)
                }
                Step::Permitted(_)
                    if is_effect && let Some(after) = self.builds_on(call, known_unfinished) =>
                {
                    self.guard.skip(&self.caller, call, after).await?
                }
                Step::Permitted(permit) => self.execute(permit, cancelled).await?,
                Step::Waiting(pending) => {
                    self.order.note_unfinished(call, &place);
                    // Later calls do not queue behind one that waits for a person.
                    drop(place);
                    self.caller.log.flush().await?;
                    self.guard.announce(&self.caller);
                    on_wait(Some(pending.clone()));
                    self.wait_for_answer(pending, received_at, cancelled)
                        .await?;
                    on_wait(None);
                    place = self.order.take_place(self.order.arrive(), is_effect).await;
                    None
                }
            };
            match result {
                Some(result) => {
                    if result.failed {
                        self.order.note_unfinished(call, &place);
                    }
                    return Ok(result);
                }
                None if self.guard.is_shutting_down() => return Err(NoResult::Ended),
                None => admitting = self.admitting.lock().await,
            }
        }
    }

    /// The unfinished effect that a call may build on. A person's approval of the call overrides that.
    fn builds_on(&self, call: CallId, known_unfinished: Option<CallId>) -> Option<CallId> {
        let unfinished = self.order.unfinished_since(known_unfinished)?;
        self.caller
            .log
            .read(|state| state.open.get(&call)?.is_untouched().then_some(unfinished))
    }

    /// A call that waits already with these arguments is that call again, not a new one.
    fn find_or_propose(&self, tools: &Toolbox, request: ToolCall) -> Result<CallId, NoResult> {
        if let Some((call, _)) = tools
            .get(&request.name)
            .and_then(|tool| self.caller.find_repeat(tool, &request))
        {
            return Ok(call);
        }
        let now = self.caller.log.now();
        let waiting = self.caller.log.read(|state| {
            state
                .pending()
                .filter(|pending| !pending.is_expired(now))
                .count()
        });
        if waiting >= MAX_WAITING {
            Err(NoResult::Full)
        } else {
            Ok(self.caller.propose(request))
        }
    }

    /// A read stops when the client loses interest. An effect runs to its end, so that its outcome is known.
    async fn execute(
        &self,
        permit: Permit,
        cancelled: &CancellationToken,
    ) -> Result<Option<ToolResult>, StoreError> {
        let call = permit.call_id();
        let is_read = !permit.judged().effect;
        let guardrails = Arc::default();
        if !cancelled.is_cancelled() {
            tokio::select! {
                biased;
                result = self.guard.execute(&self.caller, permit, &guardrails) => return result,
                () = self.until_abandoned(cancelled), if is_read => {}
            }
        }
        Ok(self.caller.record(Event::Returned {
            call,
            result: CallResult::Error("the call was cancelled".into()),
        }))
    }

    /// Returns once the client has cancelled the request, or the connection has ended.
    async fn until_abandoned(&self, cancelled: &CancellationToken) {
        self.ended.run_until_cancelled(cancelled.cancelled()).await;
    }

    /// Returns once the question has an answer. An unknown outcome is not waited for: it takes a person long to check.
    async fn wait_for_answer(
        &self,
        pending: Arc<PendingCall>,
        since: Instant,
        cancelled: &CancellationToken,
    ) -> Result<(), NoResult> {
        while pending.kind == PendingKind::Approval && since.elapsed() < self.approval_wait {
            if tokio::time::timeout(POLL, self.until_abandoned(cancelled))
                .await
                .is_ok()
            {
                break;
            }
            if self
                .guard
                .store()
                .settled_answers(&pending)
                .await?
                .is_some()
            {
                return Ok(());
            }
        }
        Err(if self.ended.is_cancelled() {
            NoResult::Ended
        } else {
            NoResult::Waiting(pending)
        })
    }

    /// Records what the client reads past the gates, which taints the run.
    pub(super) async fn record_relayed(&self, request: ToolCall, result: CallResult) {
        let _admitting = self.admitting.lock().await;
        let call = self.caller.propose(request);
        self.caller.record(Event::Returned { call, result });
    }
}
