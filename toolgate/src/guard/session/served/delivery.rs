//! Follows an effect's result to its client, and keeps one that did not get there for a repeat of its call.

use serde_json::Value;

use super::{CallRef, Ran, ServedSession, Turn};
use crate::guard::elsewhere::began_as;
use crate::guard::{Caller, GuardError, Tool};
use crate::record::{CallId, Event, ToolCall, ToolResult};

/// An effect's result that is on its way to a client. A repeat of the call waits until this is dropped, since only then
/// is it known whether the client wants that result or another effect.
pub(crate) struct Delivery {
    session: ServedSession,
    call: CallRef,
}

impl Delivery {
    /// The caller has the session's lease, so no repeat comes between the result and this.
    pub(super) fn begin(session: &ServedSession, call: CallRef) -> Self {
        session.0.delivering.lock().push(call);
        Self {
            session: session.clone(),
            call,
        }
    }

    /// Keeps the result, which did not reach its client, for when the same call comes again.
    pub(crate) async fn fail(self, result: &ToolResult) -> Result<(), GuardError> {
        let mut lease = self.session.0.lease.lock().await;
        let kept = async {
            let caller = lease.hold(&self.session).await?;
            record_undelivered(&caller, self.call, result);
            Ok(caller.log.flush().await?)
        };
        let kept = kept.await;
        if kept.is_err() {
            lease.note_unrecorded(self.call, result.clone());
        }
        kept
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        let mut delivering = self.session.0.delivering.lock();
        if let Some(place) = delivering.iter().position(|call| *call == self.call) {
            delivering.swap_remove(place);
        }
    }
}

impl ServedSession {
    /// Hands out the result of the same effect, if no client has had it.
    pub(super) async fn redeliver(
        &self,
        caller: &Caller,
        tool: &Tool,
        request: &ToolCall,
        args: &Value,
    ) -> Result<Option<Turn>, GuardError> {
        let run = caller.log.id();
        let is_repeated = |call: CallId| {
            caller
                .log
                .read(|state| began_as(state, call, &request.name, args))
                && caller.is_written_as(tool, call, request)
        };
        let now = caller.log.now();
        let kept: Vec<_> = caller.log.read(|state| {
            let kept = state.undelivered(now);
            kept.map(|(call, result)| (call, result.clone())).collect()
        });
        let Some((call, result)) = kept.into_iter().find(|(call, _)| is_repeated(*call)) else {
            let delivering = self.0.delivering.lock().clone();
            let is_on_its_way = delivering
                .iter()
                .any(|other| other.run == run && is_repeated(other.call));
            return Ok(is_on_its_way.then_some(Turn::UnderWay(None)));
        };
        let id = "a request that was sent again".into();
        caller.record(Event::Repeated { call, id });
        caller.log.flush().await?;
        let delivery = Delivery::begin(self, CallRef { run, call });
        let ran = Ran::of(caller, result, Some(delivery));
        Ok(Some(Turn::Redelivered(call, ran)))
    }
}

pub(super) fn record_undelivered(caller: &Caller, call: CallRef, result: &ToolResult) {
    if caller.log.id() == call.run {
        caller.record(Event::Undelivered {
            call: call.call,
            result: result.clone(),
        });
    }
}
