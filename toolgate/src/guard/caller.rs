//! A run, as the calls that it makes need it.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;

use super::{States, Tool};
use crate::journal::{Recorded, RunLog};
use crate::record::{
    ApprovalId, CallId, Event, OpenCall, Redact as _, Stage, ToolCall, ToolResult, parse_amount,
};

/// Is told of each event, with the tool's name and result if that closed a call.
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
    pub(crate) fn new(log: RunLog, states: &States, observer: Option<Observer>) -> Arc<Self> {
        let states = states.for_run(log.start());
        Arc::new(Self {
            log,
            states,
            observer,
            effect: Arc::default(),
            unannounced: Mutex::default(),
        })
    }

    /// Appends an event. If it closes a call, returns what the call's maker is told.
    pub(crate) fn record(&self, event: Event) -> Option<ToolResult> {
        let Some(observer) = &self.observer else {
            return self.log.append(event).result;
        };
        let call = match &event {
            Event::Decided(judgement) => Some(judgement.call),
            Event::Answered { call, .. }
            | Event::Returned { call, .. }
            | Event::Skipped { call, .. } => Some(*call),
            _ => None,
        };
        let tool = self
            .log
            .read(|state| Some(state.open.get(&call?)?.request.name.clone()));
        let Recorded { event, result } = self.log.append(event);
        observer(&event, tool.as_deref().zip(result.as_ref()));
        result
    }

    /// Records a call that no model of this run made. No other task may propose one meanwhile.
    pub(crate) fn propose(&self, request: ToolCall) -> CallId {
        let call = self.log.read(|state| state.next_call());
        self.record(Event::Requested(request));
        call
    }

    /// The open call that this request repeats: one that waits, is approved, or may have had its effect.
    pub(crate) fn find_repeat(&self, tool: &Tool, request: &ToolCall) -> Option<(CallId, Stage)> {
        let candidates: Vec<_> = self.log.read(|state| {
            let of_tool = state
                .open
                .iter()
                .filter(|(_, open)| open.request.name == request.name);
            of_tool
                .filter_map(|(call, open)| Some((*call, open.stage.clone(), held_arguments(open)?)))
                .collect()
        });
        if candidates.is_empty() {
            return None;
        }
        let args = self.as_judged(tool, request)?;
        let (call, stage, _) = candidates
            .into_iter()
            .find(|(.., held)| is_same(held, &args))?;
        Some((call, stage))
    }

    /// The effect that began under this request's id, with its tool and arguments. Some models use an id twice.
    pub(super) fn find_begun(&self, tool: &Tool, request: &ToolCall) -> Option<CallId> {
        let begun: Vec<_> = self.log.read(|state| {
            let begun = state
                .calls_with_id(&request.id)
                .iter()
                .filter_map(|call| state.begun(*call));
            begun
                .filter(|begun| *begun.tool == *request.name)
                .cloned()
                .collect()
        });
        if begun.is_empty() {
            return None;
        }
        let args = self.as_judged(tool, request)?;
        begun
            .iter()
            .find(|begun| is_same(&begun.args, &args))
            .map(|begun| begun.call)
    }

    /// A request's arguments as the journal would have them: with their defaults, and without secrets.
    fn as_judged(&self, tool: &Tool, request: &ToolCall) -> Option<Value> {
        let mut request = request.clone();
        request.redact(self.log.secrets());
        tool.definition().schema().read(&request.arguments).ok()
    }

    /// Waits until no effect of this run is under way.
    pub(crate) async fn idle(&self) {
        drop(self.effect.lock().await);
    }
}

/// The judged arguments of a call that a later request can repeat.
fn held_arguments(open: &OpenCall) -> Option<Arc<Value>> {
    match &open.stage {
        Stage::Waiting(pending) => Some(pending.args.clone()),
        Stage::Running | Stage::Lost(_) => open.allowed.as_ref().map(|judged| judged.args.clone()),
        Stage::Proposed => open.grant.as_ref().map(|grant| grant.asked.args.clone()),
        Stage::Allowed => None,
    }
}

/// Whether two values are equal, where `40` and `40.0` are. A model that repeats a call may spell it either way.
fn is_same(left: &Value, right: &Value) -> bool {
    match (left, right) {
        (Value::Number(left), Value::Number(right)) => {
            let amount = parse_amount(&left.to_string());
            left == right || amount.is_some() && amount == parse_amount(&right.to_string())
        }
        (Value::Array(left), Value::Array(right)) => {
            left.len() == right.len()
                && left
                    .iter()
                    .zip(right)
                    .all(|(left, right)| is_same(left, right))
        }
        (Value::Object(left), Value::Object(right)) => {
            let is_in_right =
                |(name, value)| right.get(name).is_some_and(|other| is_same(value, other));
            left.len() == right.len() && left.iter().all(is_in_right)
        }
        _ => left == right,
    }
}
