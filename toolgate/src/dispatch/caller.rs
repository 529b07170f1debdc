//! A run, as the calls that it makes need it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::States;
use crate::journal::{Recorded, RunLog};
use crate::record::{ApprovalId, Event, ToolResult};

/// Is told of each event, with the tool's name and result if that settled a call.
pub(crate) type Observer = Box<dyn Fn(&Event, Option<(&str, &ToolResult)>) + Send + Sync>;

pub(crate) struct Caller {
    pub(crate) log: RunLog,
    pub(crate) states: States,
    observer: Option<Observer>,
    /// Held while an effect runs, so that they run one at a time and the run does not end under one.
    pub(super) effect: Arc<tokio::sync::Mutex<()>>,
    /// Questions that the application has not been told of.
    pub(super) unannounced: Mutex<Vec<ApprovalId>>,
}

impl Caller {
    pub(super) fn new(log: RunLog, states: States, observer: Option<Observer>) -> Self {
        Self { log, states, observer, effect: Arc::default(), unannounced: Mutex::default() }
    }

    /// Appends an event. If it settles a call, returns what the call's maker is told.
    pub(crate) fn record(&self, event: Event) -> Option<ToolResult> {
        let Some(observer) = &self.observer else { return self.log.append(event).result };
        let call = match &event {
            Event::Decided(judgement) => Some(judgement.call),
            Event::Answered { call, .. } | Event::Returned { call, .. } | Event::Skipped { call, .. } => Some(*call),
            _ => None,
        };
        let tool = self.log.read(|state| Some(state.open.get(&call?)?.request.name.clone()));
        let Recorded { event, result } = self.log.append(event);
        observer(&event, tool.as_deref().zip(result.as_ref()));
        result
    }

    /// Waits until no effect of this run is under way.
    pub(crate) async fn idle(&self) {
        drop(self.effect.lock().await);
    }
}
