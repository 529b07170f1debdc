//! What stops an effect that the gates have allowed: a halt, or a cancellation that its run has not heard of.

use super::{Caller, Guard};
use crate::journal::{Halt, Settings, StoreError};
use crate::record::{CallId, Event, RunState};

impl Guard {
    /// Fails with [`StoreError::Halted`] if a halt covers this allowed effect. The call then stays open, with its approvals.
    pub(super) async fn check_halts(
        &self,
        caller: &Caller,
        call: CallId,
    ) -> Result<(), StoreError> {
        let log = &caller.log;
        if !log.is_stored() {
            return Ok(());
        }
        let settings = self.store().recent_settings().await?;
        if let Some(by) = settings.cancelled.get(&log.id()) {
            log.note_cancelled(by);
        }
        let Some(halt) = log.read(|state| halt_on(&settings, state, call)) else {
            return Ok(());
        };
        if log.read(|state| state.open.get(&call).is_some_and(|open| open.attempts == 0)) {
            Box::pin(self.gates().release(log, call)).await?;
        }
        caller.record(Event::Halted { call });
        Err(StoreError::Halted(Box::new(halt)))
    }

    /// Fails in the same way if a run stopped for a halt, and that still holds.
    pub(crate) async fn check_still_halted(&self, state: &RunState) -> Result<(), StoreError> {
        for (call, _) in state.open.iter().filter(|(_, open)| open.is_halted) {
            if let Some(halt) = halt_on(&*self.store().recent_settings().await?, state, *call) {
                return Err(StoreError::Halted(Box::new(halt)));
            }
        }
        Ok(())
    }
}

fn halt_on(settings: &Settings, state: &RunState, call: CallId) -> Option<Halt> {
    if settings.halts.is_empty() {
        return None;
    }
    let tool = &state.open.get(&call)?.request.name;
    settings.halt_on(&state.agents_behind(call), tool).cloned()
}
