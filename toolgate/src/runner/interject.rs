//! What the user writes while calls wait for approval joins the paused run. The calls are set aside and go on waiting.
//!
//! It is no run of its own, since the waiting calls must be judged and run with all that came after them in view.

use super::RunErrorKind;
use super::agent::{AgentConfig, DelegateKind};
use super::calls::Progress;
use super::conversation::ActiveRun;
use super::run::RunRequest;
use crate::guard::check_arguments;
use crate::journal::Loaded;
use crate::record::{
    CallId, CallResult, Conversation, Event, Message, OpenCall, PendingKind, RunId, RunState,
    RunStatus, is_same_value,
};

pub(super) const WAITS_ALREADY: &str =
    "this very call waits for a person's approval already, so it was not made again";

impl RunRequest {
    /// Whether this input can join the session's last run.
    ///
    /// It cannot beside an unknown outcome: a model that was told anything of that call might make it again.
    pub(super) fn can_join(&self, last: &Loaded, input: &[Message]) -> bool {
        let state = &last.state;
        let now = self.runner.store().now();
        let speaker = state
            .conversation(None)
            .and_then(|root| self.agent.member(&root.agent).ok());
        let is_handoff = |open: &OpenCall| {
            let delegate = speaker.and_then(|agent| agent.delegates.get(&open.request.name));
            delegate.is_some_and(|delegate| delegate.kind == DelegateKind::Handoff)
        };
        let can_be_set_aside =
            |open: &OpenCall| open.attempts == 0 && !open.is_halted && !is_handoff(open);
        let is_at_rest = matches!(state.status, RunStatus::Paused | RunStatus::Stopped);
        is_at_rest
            && !last.held
            && last.cancelled_by().is_none()
            && state
                .start
                .as_ref()
                .is_some_and(|start| start.agent == self.agent.config.name)
            && state.open.values().all(can_be_set_aside)
            && state
                .pending()
                .any(|pending| pending.kind == PendingKind::Approval && !pending.is_expired(now))
            && input
                .iter()
                .all(|message| matches!(message, Message::User { .. }))
    }
}

impl ActiveRun {
    /// Records the user's new messages. Calls that only stood behind a waiting one are closed, since nobody will
    /// approve them and the model may no longer want them.
    pub(super) async fn interject(
        &self,
        messages: Vec<Message>,
        key: Option<RunId>,
    ) -> Result<(), RunErrorKind> {
        let (waiting, behind) = self.caller.log.read(|state| {
            let behind = state.open.iter().filter(|(call, open)| {
                open.thread.is_none()
                    && open.is_untouched()
                    && state.conversation(Some(**call)).is_none()
            });
            let waiting = state.pending().next().map(|pending| pending.call);
            (waiting, behind.map(|(call, _)| *call).collect::<Vec<_>>())
        });
        for call in behind {
            let after = waiting.unwrap_or(call);
            self.runner.guard.skip(&self.caller, call, after).await?;
        }
        self.caller.record(Event::Interjected { messages, key });
        self.caller.log.flush().await.map_err(RunErrorKind::from)
    }

    /// Takes the calls that were set aside as far as they can go, each as the agent that made it.
    pub(super) async fn run_calls_set_aside(&self) -> Result<(), RunErrorKind> {
        let calls: Vec<_> = self.caller.log.read(|state| {
            let calls = state.open.iter();
            calls
                .filter_map(|(call, open)| Some((open.set_aside_by.clone()?, *call)))
                .collect()
        });
        for of_one_agent in calls.chunk_by(|(left, _), (right, _)| left == right) {
            let agent = self.agent.member(&of_one_agent[0].0)?;
            let calls = of_one_agent.iter().map(|(_, call)| *call).collect();
            let _: Progress = self.run_calls(self.root(), agent, calls).await?;
        }
        Ok(())
    }

    /// Closes a call that repeats one which was set aside, and says whether it did. Two approvals would run it twice.
    pub(super) fn refuse_repeat(&self, agent: &AgentConfig, call: CallId) -> bool {
        let is_repeat = self
            .caller
            .log
            .read(|state| repeats_one_set_aside(state, agent, call));
        if is_repeat {
            self.caller.record(Event::Returned {
                call,
                result: CallResult::Invalid(WAITS_ALREADY.into()),
            });
        }
        is_repeat
    }
}

pub(super) fn has_calls_set_aside(state: &RunState) -> bool {
    // They are older than any other.
    state
        .open
        .values()
        .next()
        .is_some_and(|oldest| oldest.set_aside_by.is_some())
}

/// Whether calls are set aside, and the model may be asked for a turn before the loop comes to them.
pub(super) fn sets_aside_ahead_of_a_turn(state: &RunState) -> bool {
    let is_busy = |root: &Conversation| !root.is_idle && root.answer.is_none();
    has_calls_set_aside(state) && state.conversation(None).is_some_and(is_busy)
}

/// Whether a call was set aside, or is one of a sub-agent that was.
fn is_set_aside(state: &RunState, open: &OpenCall) -> bool {
    let calls = std::iter::successors(Some(open), |open| state.open.get(&open.thread?));
    // The bound keeps a damaged journal from making this go round in a circle.
    calls
        .take(state.open.len())
        .any(|open| open.set_aside_by.is_some())
}

fn repeats_one_set_aside(state: &RunState, agent: &AgentConfig, call: CallId) -> bool {
    if !has_calls_set_aside(state) {
        return false;
    }
    let Some(new) = state
        .open
        .get(&call)
        .filter(|new| new.is_untouched() && !is_set_aside(state, new))
    else {
        return false;
    };
    let as_judged = |open: &OpenCall| check_arguments(agent.tools.toolbox(), &open.request).ok();
    let Some(arguments) = as_judged(new) else {
        return false;
    };
    state.open.values().any(|old| {
        old.request.name == new.request.name
            && is_set_aside(state, old)
            && as_judged(old).is_some_and(|old| is_same_value(&old, &arguments))
    })
}
