//! What a runner lends to the parts of the crate that take calls from clients, not from a model.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::Runner;
use super::stream::Audience;
use crate::dispatch::{Caller, Dispatcher, Toolbox};
use crate::record::{Actor, RunKind, RunState, Start};
use crate::{ConfigError, Tools};

impl Runner {
    pub(crate) fn dispatcher(&self) -> &Arc<Dispatcher> {
        &self.0.dispatcher
    }

    /// Is cancelled by [`Runner::shutdown`].
    pub(crate) fn stopping(&self) -> &CancellationToken {
        &self.0.stopping
    }

    /// Gets ready to run these tools.
    pub(crate) async fn offer(&self, tools: Tools) -> Result<Toolbox, ConfigError> {
        let tools = Toolbox::new(tools)?;
        Dispatcher::check_states(&tools, &self.0.states)?;
        self.0.dispatcher.prepare(&tools, Vec::new()).await?;
        Ok(tools)
    }

    /// Begins a run without a conversation. Shutting down waits for the token.
    pub(crate) fn begin_direct(&self, agent: Arc<str>, actor: Option<Arc<Actor>>) -> (Arc<Caller>, TaskTrackerToken) {
        let start = Start { actor, ..Start::new(RunKind::Direct, agent, self.policy().reference()) };
        let log = self.0.dispatcher.journal.begin(start, RunState::default());
        let audience = Audience { run: log.id(), hooks: self.0.hooks.clone(), outlet: None };
        (self.0.dispatcher.caller(log, self.0.states.clone(), audience.observer()), self.0.runs.token())
    }
}
