//! A run, as the calls that it makes need it.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;
use toolgate_core::record::Object;

use super::{States, Tool};
use crate::journal::{Recorded, RunLog};
use crate::record::{
    Answer, ApprovalId, CallId, Choice, Event, Json, OpenCall, PendingCall, Redact as _, Stage,
    ToolCall, ToolResult, is_same_value,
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
        let call = event.call();
        let tool = self
            .log
            .read(|state| Some(state.open.get(&call?)?.request.name.clone()));
        let Recorded { event, result } = self.log.append(event);
        observer(&event, tool.as_deref().zip(result.as_ref()));
        result
    }

    /// Records the answers that ended a question. If they close its call, returns what the call's maker is told.
    pub(crate) fn record_answers(
        &self,
        pending: &PendingCall,
        mut answers: Vec<Answer>,
    ) -> Option<ToolResult> {
        let call = pending.call;
        let approval = pending.id;
        let last = answers.pop()?;
        for answer in answers
            .into_iter()
            .filter(|answer| answer.choice == Choice::Approved)
        {
            self.record(Event::PartlyApproved {
                call,
                approval,
                answer,
            });
        }
        self.record(Event::Answered {
            call,
            approval,
            answer: last,
        })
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
            let mut candidates = Vec::new();
            for (call, open) in of_tool {
                let Some(held) = held_arguments(open) else {
                    continue;
                };
                // Whoever repeats a call does not know that a person has edited it.
                let spellings = [Some(held), state.first_arguments(*call).cloned()];
                candidates.extend(
                    spellings
                        .into_iter()
                        .flatten()
                        .map(|args| (*call, open.stage.clone(), args)),
                );
            }
            candidates
        });
        if candidates.is_empty() {
            return None;
        }
        let args = self.as_judged(tool, request)?;
        let mut unsettled = None;
        for (call, stage, held) in candidates {
            if !is_same_value(&held, &args) {
                continue;
            }
            if self.is_written_as(tool, call, request) {
                return Some((call, stage));
            }
            // Another spelling gets no approval or retry of this call, and is no way around its unknown outcome.
            if holds_back_other_spellings(tool, &stage) {
                unsettled.get_or_insert((call, stage));
            }
        }
        unsettled
    }

    /// Whether a request that is judged as a call was would also send the same. A relayed tool's server gets the text,
    /// in which the order of keys, the digits and a default that is spelt out may all matter.
    pub(super) fn is_written_as(&self, tool: &Tool, call: CallId, request: &ToolCall) -> bool {
        if tool.0.relay.is_none() {
            return true;
        }
        let mut request = request.clone();
        request.redact(self.log.secrets());
        let parse = |text: &str| Json::parse(if text.trim().is_empty() { "{}" } else { text });
        let Ok(requested) = parse(&request.arguments) else {
            return false;
        };
        self.log.read(|state| {
            let mut texts = state.written_arguments(call);
            texts.any(|text| parse(text).is_ok_and(|text| is_same_text(&text, &requested)))
        })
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
                .flat_map(|begun| {
                    let spellings = [Some(&begun.args), state.first_arguments(begun.call)];
                    spellings
                        .into_iter()
                        .flatten()
                        .map(|args| (begun.call, args.clone()))
                })
                .collect()
        });
        if begun.is_empty() {
            return None;
        }
        let args = self.as_judged(tool, request)?;
        begun
            .iter()
            .find(|(_, begun)| is_same_value(begun, &args))
            .map(|(call, _)| *call)
    }

    /// A request's arguments as the journal would have them: with their defaults, and without secrets.
    pub(super) fn as_judged(&self, tool: &Tool, request: &ToolCall) -> Option<Value> {
        let mut request = request.clone();
        request.redact(self.log.secrets());
        let mut judged = tool.definition().schema().read(&request.arguments).ok()?;
        if let Some(relay) = tool.0.relay {
            relay(&request.arguments, &mut judged).ok()?;
        }
        Some(judged)
    }

    /// Waits until no effect of this run is under way.
    pub(crate) async fn idle(&self) {
        drop(self.effect.lock().await);
    }
}

/// The judged arguments of a call that a later request can repeat.
pub(super) fn held_arguments(open: &OpenCall) -> Option<Arc<Value>> {
    match &open.stage {
        Stage::Waiting(pending) => Some(pending.args.clone()),
        Stage::Running | Stage::Lost(_) => open.allowed.as_ref().map(|judged| judged.args.clone()),
        Stage::Proposed => open.grants.last().map(|grant| grant.args().clone()),
        Stage::Allowed => None,
    }
}

fn holds_back_other_spellings(tool: &Tool, stage: &Stage) -> bool {
    let will_be_retried = matches!(stage, Stage::Lost(_)) && tool.spec().idempotent;
    matches!(stage, Stage::Running) || stage.has_unknown_outcome() && !will_be_retried
}

/// Whether two texts differ at most in their white space and in the escapes of their strings.
fn is_same_text(left: &Json, right: &Json) -> bool {
    if left == right {
        return true;
    }
    if let (Ok(left), Ok(right)) = (Object::of(left), Object::of(right)) {
        let mut pairs = left.members().zip(right.members());
        return left.members().count() == right.members().count()
            && pairs.all(|(left, right)| left.0 == right.0 && is_same_text(left.1, right.1));
    }
    if let (Ok(left), Ok(right)) = (left.decode::<Vec<Json>>(), right.decode::<Vec<Json>>()) {
        let mut pairs = left.iter().zip(&right);
        return left.len() == right.len() && pairs.all(|(left, right)| is_same_text(left, right));
    }
    left.is_string() && right.is_string() && left.to_text() == right.to_text()
}
