//! What every call of one runner shares, and the questions that calls put to people.

use std::collections::HashSet;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt as _;
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

use super::{AnyApprover, Caller, Observer, States, Tool, Toolbox};
use crate::ConfigError;
use crate::gate::Panel;
use crate::gate::policy::Destinations;
use crate::http::{Client, Network};
use crate::journal::{Journal, RunLog, StoreError};
use crate::record::{
    Answer, ApprovalId, CallId, Digest, Event, Judgement, PendingCall, PendingKind, Reason, Timestamp, ToolResult,
};

pub(crate) type OnPending = Box<dyn Fn(&PendingCall) + Send + Sync>;

/// Why a call waits for a person.
#[derive(Clone, Copy)]
pub(super) enum Question<'a> {
    Approve,
    /// This approval was not enough for the gates.
    ApproveAgain(&'a Answer),
    /// It left no result, for this cause.
    DidItHappen(&'a str),
}

pub(crate) struct Dispatcher {
    pub(crate) panel: Panel,
    pub(crate) journal: Arc<Journal>,
    pub(crate) network: Arc<Network>,
    pub(crate) approver: Option<Box<dyn AnyApprover>>,
    pub(crate) on_pending: Option<OnPending>,
    pub(crate) approval_ttl: Duration,
    /// The running effects. Once it is closed, no more start.
    pub(crate) effects: TaskTracker,
    /// The definitions whose specs are in the store.
    pub(crate) recorded: Mutex<HashSet<Digest>>,
}

impl Dispatcher {
    pub(crate) fn caller(&self, log: RunLog, states: States, observer: Option<Observer>) -> Arc<Caller> {
        let states = states.for_run(log.start());
        Arc::new(Caller::new(log, states, observer))
    }

    /// Fails if a tool needs a state that a run would not have.
    pub(crate) fn check_states(tools: &Toolbox, states: &States) -> Result<(), ConfigError> {
        for tool in tools.all() {
            if let Some((_, kind)) = tool.0.needs.states.iter().find(|(id, _)| !states.has(*id)) {
                let (name, given) = (&tool.spec().name, states.kinds().join(", "));
                let given = if given.is_empty() { given } else { format!(". The types that were given are: {given}") };
                return Err(ConfigError::new(format!(
                    "tool `{name}` injects State<{kind}>; give one to the runner or the run with `.state(..)`{given}"
                )));
            }
        }
        Ok(())
    }

    /// Gets ready to offer tools: makes their clients, and puts their endpoints and specs in the store.
    pub(crate) async fn prepare(&self, tools: &Toolbox, mut clients: Vec<Arc<Client>>) -> Result<(), ConfigError> {
        for make in tools.all().iter().flat_map(|tool| &tool.0.needs.clients) {
            clients.push(make(&self.network)?);
        }
        self.network.declare(&clients).await?;
        let definitions = tools.all().iter().map(Tool::definition);
        // They are marked first, so that of many runs that start together only one writes them.
        let new: Vec<_> = definitions.filter(|tool| self.recorded.lock().insert(tool.digest())).cloned().collect();
        if !new.is_empty() {
            let unmark = |_: &_| new.iter().for_each(|tool| _ = self.recorded.lock().remove(&tool.digest()));
            self.journal.store.record_tools(new.clone()).await.inspect_err(unmark)?;
        }
        Ok(())
    }

    /// Settles a call that never started, because the call `after` failed. What it was booked for is given back.
    pub(crate) async fn skip(
        &self,
        caller: &Caller,
        call: CallId,
        after: CallId,
    ) -> Result<Option<ToolResult>, StoreError> {
        let was_allowed = caller.log.read(|state| state.open.get(&call).is_some_and(|open| open.allowed.is_some()));
        if was_allowed {
            Box::pin(self.panel.release(caller.log.id(), call)).await?;
        }
        Ok(caller.record(Event::Skipped { call, after }))
    }

    /// Makes a call wait for a person.
    pub(super) fn ask(&self, caller: &Caller, judged: &Judgement, tool: Option<&Tool>, question: Question<'_>) {
        let now = Timestamp::now();
        let unvouched = tool.map(|tool| {
            let destinations = Destinations::of(tool.definition(), &judged.args);
            caller.log.read(|state| destinations.unvouched(&state.history, &tool.definition().nouns).cloned().collect())
        });
        let (kind, reasons) = match question {
            Question::Approve | Question::ApproveAgain(_) => (PendingKind::Approval, judged.ruling.reasons_to_defer()),
            Question::DidItHappen(cause) => {
                let text = format!("The outcome is unknown: {cause}.");
                (PendingKind::UnknownOutcome, vec![Reason { gate: "toolgate".into(), rule: None, text }])
            }
        };
        let mut questions = Vec::new();
        if let Question::ApproveAgain(answer) = question {
            questions.push(format!("{} approved this call, and a gate still defers it.", answer.by));
        }
        if kind == PendingKind::Approval {
            let decisions = judged.ruling.opinions.iter().filter_map(|opinion| opinion.decision());
            questions.extend(decisions.flat_map(|decision| decision.questions.clone()));
        }
        let pending = Arc::new(PendingCall {
            id: ApprovalId::random(),
            run_id: caller.log.id(),
            call: judged.call,
            kind,
            agent: judged.agent.clone(),
            actor: caller.log.start().actor.clone(),
            tool: judged.tool.clone(),
            definition: judged.definition,
            args: judged.args.clone(),
            side_effects: tool.map(|tool| tool.spec().side_effects.clone()).unwrap_or_default(),
            reasons,
            questions,
            unvouched: unvouched.unwrap_or_default(),
            needs_other_person: self.panel.policy().forbids_self_approval(),
            created_at: now,
            expires_at: (kind == PendingKind::Approval).then(|| now.plus(self.approval_ttl)),
        });
        caller.unannounced.lock().push(pending.id);
        caller.record(Event::Asked(pending));
    }

    /// The answer that a question has, or that the in-process approver gives it now.
    pub(super) async fn answer_to(&self, caller: &Caller, pending: &PendingCall) -> Result<Option<Answer>, StoreError> {
        let store = &self.journal.store;
        caller.log.flush().await?;
        let mut answer = store.standing_answer(pending.id).await?;
        if let (None, Some(approver)) = (&answer, &self.approver) {
            // It goes through the store like any other, since someone elsewhere may be answering too.
            if let Ok(Some(given)) = AssertUnwindSafe(approver.ask(pending)).catch_unwind().await {
                match self.journal.answer(pending.id, given).await {
                    Ok(_) => {}
                    Err(refusal @ (StoreError::Answered { .. } | StoreError::Refused(_))) => {
                        tracing::warn!("{refusal}")
                    }
                    Err(error) => return Err(error),
                }
            }
            answer = store.standing_answer(pending.id).await?;
        }
        match answer {
            Some(answer) if answer.choice.answers() != pending.kind => {
                Err(StoreError::damaged("an answer does not fit its question"))
            }
            answer => Ok(answer),
        }
    }

    /// Tells the application of the questions that are new and still open. They must be on disk by now.
    pub(crate) fn announce(&self, caller: &Caller) {
        for id in std::mem::take(&mut *caller.unannounced.lock()) {
            if let Some(on_pending) = &self.on_pending
                && let Some(pending) = caller.log.read(|state| state.pending().find(|open| open.id == id).cloned())
            {
                let _ = std::panic::catch_unwind(AssertUnwindSafe(|| on_pending(&pending)));
            }
        }
    }
}
