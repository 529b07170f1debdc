//! From a proposed call to a [`Permit`]. Only this file can make one.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use serde_json::Value;

use super::questions::Question;
use super::session::Receipt;
use super::{CallContext, CallInfo, Caller, Failure, Guard, Standing, Tool, Toolbox};
use crate::gate::{Intent, TOOL, objection};
use crate::journal::StoreError;
use crate::record::{
    Answer, CallId, CallResult, Event, Judgement, OpenCall, PendingCall, Stage, Timestamp,
    ToolCall, ToolResult, Verdict,
};

/// How many times an idempotent call is started before a person is asked.
const MAX_ATTEMPTS: u32 = 3;
/// How many times in a row one call is put to a person. After that the run pauses, so that an approver in this process
/// whom a gate keeps refusing is not asked without end.
pub(super) const MAX_QUESTIONS: u32 = 3;
/// How many tools' names a model that called an unknown one is reminded of.
const NAMES_SHOWN: usize = 50;

/// The right to run one call, once.
///
/// It exists only after the call's ALLOW is recorded, names the tool, and owns the arguments that were judged. A tool's
/// entry point cannot be called without one.
///
/// One that a [`Session`](super::Session) gave is used up by [`finish`](Self::finish), [`fail`](Self::fail) or
/// [`unknown`](Self::unknown). If it is dropped instead, the outcome of an effect is unknown.
#[must_use = "say what came of the call, with `finish`, `fail` or `unknown`"]
pub struct Permit {
    tool: Tool,
    judged: Arc<Judgement>,
    decoded: Box<dyn Any + Send>,
    context: CallContext,
    /// When the approval behind it lapses.
    expires_at: Option<Timestamp>,
    /// Only for a call that a session's caller runs.
    receipt: Option<Box<Receipt>>,
}

impl Permit {
    /// The arguments that were judged, with the schema's defaults filled in. Run the tool with these, since an approver
    /// may have edited them.
    pub fn args(&self) -> &Value {
        &self.judged.args
    }

    /// The approvals that people gave this very call, oldest first.
    pub fn approvals(&self) -> &[Answer] {
        self.context.info.approvals()
    }

    /// The call's id in its run or session.
    pub fn call_id(&self) -> CallId {
        self.judged.call
    }

    /// The record of the call's ALLOW.
    pub fn judged(&self) -> &Arc<Judgement> {
        &self.judged
    }

    /// Gives up the permit for the arguments. `#[function_tool]` expands to this.
    #[doc(hidden)]
    pub fn open<A: 'static>(self) -> Result<(A, CallContext), Failure> {
        let arguments = self
            .decoded
            .downcast()
            .map_err(|_| Failure::Error("the permit is for another tool".into()))?;
        Ok((*arguments, self.context))
    }

    pub(crate) fn tool(&self) -> &Tool {
        &self.tool
    }

    pub(super) fn context_mut(&mut self) -> &mut CallContext {
        &mut self.context
    }

    pub(super) fn has_lapsed(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|expiry| expiry <= now)
    }

    pub(super) fn with_receipt(self, receipt: Receipt) -> Self {
        Self {
            receipt: Some(Box::new(receipt)),
            ..self
        }
    }

    pub(super) fn take_receipt(&mut self) -> Option<Box<Receipt>> {
        self.receipt.take()
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Permit({} for {})", self.judged.call, self.judged.tool)
    }
}

/// Where a call stands once it has gone as far as it can without running. A result is what its maker is told.
pub(crate) enum Step {
    Permitted(Permit),
    /// The gates stopped it.
    Denied(
        Arc<Judgement>,
        #[cfg_attr(not(feature = "mcp"), expect(dead_code))] ToolResult,
    ),
    /// It names no tool, or its arguments do not fit.
    Invalid(ToolResult),
    /// A person's answer closed it, or an earlier call that may have happened.
    Answered(ToolResult),
    Waiting(Arc<PendingCall>),
    /// Another task has its permit, or has had its result.
    Elsewhere,
}

/// A call's arguments, as the gates see them and as the tool gets them.
struct Arguments {
    judged: Arc<Value>,
    decoded: Box<dyn Any + Send>,
}

/// What happened to a call in one round of [`Guard::admit`].
#[allow(
    clippy::large_enum_variant,
    reason = "a box would cost every call an allocation"
)]
enum Round {
    Ended(Step),
    /// It was put to a person.
    Asked,
    /// It is at another stage now.
    Moved,
}

impl Guard {
    /// Takes an open call from wherever the journal has it to a permit, a refusal or a wait.
    pub(crate) async fn admit(
        &self,
        caller: &Caller,
        agent: &Arc<str>,
        tools: &Toolbox,
        call: CallId,
    ) -> Result<Step, StoreError> {
        let mut has_retried = false;
        let mut questions = 0;
        loop {
            caller.log.ready().await?;
            let Some(open) = caller.log.read(|state| state.open.get(&call).cloned()) else {
                return Ok(Step::Elsewhere);
            };
            let round = match (&open.stage, &open.allowed) {
                (Stage::Proposed, _) => self.decide(caller, agent, tools, call, open).await?,
                (Stage::Waiting(pending), _) => {
                    let was_just_asked = questions > 0 && !self.asks_approver_in_step(caller);
                    if was_just_asked || questions > MAX_QUESTIONS {
                        return Ok(Step::Waiting(pending.clone()));
                    }
                    Box::pin(self.take_answer(caller, pending)).await?
                }
                (Stage::Lost(cause), Some(judged)) => {
                    let tool = tools.get(&open.request.name);
                    let may_repeat = tool.is_some_and(|tool| tool.may_repeat(judged));
                    if may_repeat && open.attempts < MAX_ATTEMPTS && !has_retried {
                        has_retried = true;
                        caller.record(Event::Retried { call });
                        Round::Moved
                    } else {
                        self.put_question(caller, judged, tool, Question::DidItHappen(cause));
                        Round::Asked
                    }
                }
                (Stage::Allowed | Stage::Running | Stage::Lost(_), _) => {
                    Round::Ended(Step::Elsewhere)
                }
            };
            match round {
                Round::Ended(step) => return Ok(step),
                Round::Asked => questions += 1,
                Round::Moved => {}
            }
        }
    }

    async fn take_answer(
        &self,
        caller: &Caller,
        pending: &Arc<PendingCall>,
    ) -> Result<Round, StoreError> {
        let Some(answers) = self.answers_to(caller, pending).await? else {
            return Ok(Round::Ended(Step::Waiting(pending.clone())));
        };
        Ok(match caller.record_answers(pending, answers) {
            Some(result) => Round::Ended(Step::Answered(result)),
            None => Round::Moved,
        })
    }

    /// Asks every gate and records the ruling. This is the one function that makes a permit.
    async fn decide(
        &self,
        caller: &Caller,
        agent: &Arc<str>,
        tools: &Toolbox,
        call: CallId,
        open: OpenCall,
    ) -> Result<Round, StoreError> {
        let is_retry = open.attempts > 0;
        let (tool, arguments) = match read_arguments(tools, &open.request) {
            Ok(read) => read,
            Err(cause) if is_retry => {
                caller.record(Event::Lost { call, cause });
                return Ok(Round::Moved);
            }
            Err(problem) => {
                let result = caller.record(Event::Returned {
                    call,
                    result: CallResult::Invalid(problem),
                });
                return Ok(Round::Ended(result.map_or(Step::Elsewhere, Step::Invalid)));
            }
        };
        // A read never comes this way, so it costs no look-up in the store.
        if tool.spec().has_effects()
            && !is_retry
            && let Some(hold) = Box::pin(self.hold_on(caller, tool, &arguments.judged)).await?
        {
            let result = hold.close(caller, call);
            return Ok(Round::Ended(result.map_or(Step::Elsewhere, Step::Answered)));
        }
        let standing = match &tool.0.objection {
            Some(object) => object().await,
            None => Standing::default(),
        };
        let objections = standing
            .objection
            .into_iter()
            .map(|answer| objection(TOOL, answer))
            .collect();

        let now = caller.log.now();
        self.gates().refresh(now).await;
        let mut intent = Intent::in_run(
            caller.log.start(),
            agent,
            call,
            tool.definition(),
            arguments.judged,
            now,
        );
        intent.set_host(tool.0.host);
        let approvals = self
            .review_approvals(&caller.log, &open, &mut intent)
            .await?;
        let ruling = self
            .gates()
            .judge(&mut intent, &caller.log, objections, approvals.for_gates())
            .await;
        let judged = intent.judged(ruling);

        if let Some(result) = caller.record(Event::Decided(judged.clone())) {
            return Ok(Round::Ended(Step::Denied(judged, result)));
        }
        match judged.ruling.verdict {
            Verdict::Allow => {}
            // A retry that is stopped leaves the first attempt's outcome unknown.
            _ if is_retry => return Ok(Round::Moved),
            Verdict::Deny => return Ok(Round::Ended(Step::Elsewhere)),
            Verdict::Defer => {
                let question = Question::Approve {
                    intent: &intent,
                    open: &open,
                    approvals: &approvals,
                };
                self.put_question(caller, &judged, Some(tool), question);
                return Ok(Round::Asked);
            }
        }
        if judged.effect {
            self.check_halts(caller, call).await?;
        }
        let expires_at = approvals.expires_at();
        let info = CallInfo {
            start: caller.log.start().clone(),
            call,
            agent: agent.clone(),
            tool: judged.tool.clone(),
            approvals: approvals.own,
            unknown: Arc::default(),
        };
        Ok(Round::Ended(Step::Permitted(Permit {
            tool: tool.clone(),
            judged,
            decoded: arguments.decoded,
            context: CallContext {
                info,
                states: caller.states.clone(),
                sandbox: None,
                scope: None,
                served_as: standing.served_as,
                label: None,
            },
            expires_at,
            receipt: None,
        })))
    }
}

/// The arguments that the gates would see, or what the model would be told instead.
pub(crate) fn check_arguments(tools: &Toolbox, request: &ToolCall) -> Result<Arc<Value>, String> {
    read_arguments(tools, request).map(|(_, arguments)| arguments.judged)
}

/// Parses and validates a call's arguments, once. The error is written for the model.
fn read_arguments<'a>(
    tools: &'a Toolbox,
    request: &ToolCall,
) -> Result<(&'a Tool, Arguments), String> {
    let Some(tool) = tools.get(&request.name) else {
        let asked: String = request.name.chars().take(100).collect();
        let names: Vec<_> = tools
            .all()
            .iter()
            .take(NAMES_SHOWN)
            .map(|tool| tool.spec().name.as_str())
            .collect();
        return Err(format!(
            "there is no tool named {asked:?}. Use one of: {}",
            names.join(", ")
        ));
    };
    let invalid = |problem: &dyn fmt::Display| {
        format!(
            "invalid arguments for `{}`, so it was not run: {problem}",
            request.name
        )
    };
    let mut judged = tool
        .definition()
        .schema()
        .read(&request.arguments)
        .map_err(|problem| invalid(&problem))?;
    let decoded = match tool.0.relay {
        Some(relay) => {
            Box::new(relay(&request.arguments, &mut judged).map_err(|problem| invalid(&problem))?)
        }
        None => (tool.0.decode)(&judged).map_err(|problem| invalid(&problem))?,
    };
    Ok((
        tool,
        Arguments {
            judged: Arc::new(judged),
            decoded,
        },
    ))
}
