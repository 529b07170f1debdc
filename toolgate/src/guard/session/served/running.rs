//! Runs a permitted call without the session's lease, and records what came of it.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::delivery::{Delivery, record_undelivered};
use super::lease::Lease;
use super::{CallRef, ServedSession};
use crate::guard::{CallOutcome, Caller, GuardError, Permit};
use crate::record::{CallResult, Event, Judgement, Secrets, Stage, ToolCall, ToolResult};

/// How often the requests that a long call has made are moved into the session.
const RECORD_EVERY: Duration = Duration::from_secs(1);

/// A call that is to run now.
pub(crate) struct Started {
    pub(crate) call: CallRef,
    permit: Permit,
    /// Takes the call's events, since another process may have the session meanwhile.
    buffer: Arc<Caller>,
}

impl Started {
    pub(super) fn new(caller: &Caller, secrets: &Arc<Secrets>, permit: Permit) -> Self {
        Self {
            call: CallRef {
                run: caller.log.id(),
                call: permit.call_id(),
            },
            buffer: Caller::new(caller.log.buffer(secrets), &caller.states, None),
            permit,
        }
    }
}

/// A call's result.
pub(crate) struct Ran {
    pub(crate) result: ToolResult,
    /// A person edited the call, so the result's content is wrapped with their edit.
    pub(crate) is_edited: bool,
    /// It is an effect's, and must be [kept](Delivery::fail) if it does not reach the client.
    pub(crate) delivery: Option<Delivery>,
}

impl Ran {
    pub(super) fn of(caller: &Caller, result: ToolResult, delivery: Option<Delivery>) -> Self {
        let was_edited = |call| {
            caller
                .log
                .read(|state| state.first_arguments(call).is_some())
        };
        Self {
            is_edited: result.call.is_some_and(was_edited),
            result,
            delivery,
        }
    }

    /// The result of a call that did not run now. It is a text of toolgate's own, unless an edit is wrapped around it.
    pub(crate) fn closed(result: ToolResult) -> Self {
        Self {
            is_edited: !result.content.is_string(),
            result,
            delivery: None,
        }
    }
}

impl ServedSession {
    /// A read stops once `abandoned` returns. An effect runs to its end, so that its outcome is known.
    ///
    /// `None` means that the call is still open, and must be admitted again.
    pub(crate) async fn run(
        &self,
        started: Started,
        abandoned: impl Future<Output = ()>,
        has_left: &(dyn Fn() -> bool + Sync),
    ) -> Result<Option<Ran>, GuardError> {
        let Started {
            call,
            permit,
            buffer,
        } = started;
        let judged = permit.judged().clone();
        let makes_requests = permit.tool().spec().http;
        let _shutdown_waits = judged.effect.then(|| self.guard().0.effects.token());
        let has_ended = CancellationToken::new();
        let invoke = async {
            let no_guardrails = Arc::default();
            tokio::select! {
                biased;
                _ = self.guard().invoke(&buffer, permit, &no_guardrails) => {}
                () = abandoned, if !judged.effect => {
                    let result = CallResult::Invalid("the call was cancelled".into());
                    buffer.record(Event::Returned { call: call.call, result });
                }
            }
            has_ended.cancel();
        };
        if makes_requests {
            tokio::join!(invoke, Box::pin(self.record_requests(&buffer, &has_ended)));
        } else {
            invoke.await;
        }

        let mut lease = self.0.lease.lock().await;
        let held = lease.hold(self).await;
        // It is kept until the result is appended under the lease, so that nobody takes the call for an orphan.
        let effect = lease.note_ended(call);
        let caller = held?;
        let is_owed = effect
            .as_ref()
            .is_some_and(|effect| effect.was_resent || has_left());
        let recorded = self
            .record_ending(&mut lease, &caller, call, &judged, &buffer)
            .await;
        lease.end_step();
        let Some(result) = recorded? else {
            return Ok(None);
        };
        if is_owed {
            record_undelivered(&caller, call, &result);
        }
        // A process that is killed loses its last reads. The one that taints the session must not be among them.
        if lease.is_first_result(&judged.tool, result.failed) || is_owed {
            if let Err(error) = caller.log.flush().await {
                // The journal may yet take the result. The client gets an error, so its repeat must find that result.
                if judged.effect {
                    lease.note_unrecorded(call, result);
                }
                return Err(error.into());
            }
        } else if judged.effect {
            caller.log.hurry();
        }
        let delivery = (judged.effect && !is_owed).then(|| Delivery::begin(self, call));
        Ok(Some(Ran::of(&caller, result, delivery)))
    }

    async fn record_requests(&self, buffer: &Caller, has_ended: &CancellationToken) {
        while tokio::time::timeout(RECORD_EVERY, has_ended.cancelled())
            .await
            .is_err()
        {
            if !buffer.log.has_buffered() {
                continue;
            }
            let mut lease = self.0.lease.lock().await;
            // A failure leaves them in the buffer, and shows when the result is recorded.
            if let Ok(caller) = lease.hold(self).await
                && !has_ended.is_cancelled()
            {
                for event in buffer.log.take_buffered() {
                    caller.record(event);
                }
            }
        }
    }

    async fn record_ending(
        &self,
        lease: &mut Lease,
        caller: &Caller,
        call: CallRef,
        judged: &Judgement,
        buffer: &Caller,
    ) -> Result<Option<ToolResult>, GuardError> {
        let mut events = buffer.log.take_buffered();
        let ending = events.pop();
        let is_private = judged.marks.as_ref().is_some_and(|marks| marks.private)
            || events
                .iter()
                .any(|event| matches!(event, Event::MarkedPrivate { .. }));
        for event in events {
            caller.record(event);
        }
        let stage = caller
            .log
            .read(|state| Some(state.open.get(&call.call)?.stage.clone()));
        let stage = stage.filter(|_| caller.log.id() == call.run);
        match (ending, stage) {
            // It was taken for an orphan, so its result answers the question unless a person has.
            (Some(Event::Returned { call, result }), Some(Stage::Waiting(question))) => {
                let outcome = match &result {
                    CallResult::Output { value, .. } => CallOutcome::Output(value.clone()),
                    _ => CallOutcome::Error(String::new()),
                };
                if !self.guard().withdraw_question(&question, &outcome).await? {
                    return Ok(None);
                }
                Ok(caller.record(Event::Returned { call, result }))
            }
            (Some(returned @ Event::Returned { .. }), Some(_)) => Ok(caller.record(returned)),
            // The call was closed meanwhile, or its session has ended. What the client reads still taints this one.
            (Some(Event::Returned { result, .. }), None) => {
                let call = caller.propose(ToolCall::new("", &*judged.tool, &judged.args));
                if is_private {
                    caller.record(Event::MarkedPrivate { call });
                }
                Ok(caller.record(Event::Returned { call, result }))
            }
            (Some(lost), Some(Stage::Running)) => {
                caller.record(lost);
                if let Some(session) = lease.session() {
                    session.ask_about_lost_calls(caller).await?;
                }
                caller.log.flush().await?;
                self.guard().announce(caller);
                Ok(None)
            }
            _ => Ok(None),
        }
    }
}
