//! From a proposed call to a [`Permit`]. Only this file can make one.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use serde_json::Value;

use super::dispatcher::Question;
use super::{CallContext, CallInfo, Caller, Dispatcher, Failure, Standing, Tool, Toolbox};
use crate::gate::{Approved, Intent, Progress, ToolHost};
use crate::journal::StoreError;
use crate::record::{CallId, CallResult, Event, Grant, Judgement, Stage, Timestamp, ToolCall, ToolResult, Verdict};

/// How many times an idempotent call is started before a person is asked.
const MAX_ATTEMPTS: u32 = 3;
/// How many times in a row one call is put to a person. After that the run pauses, so that an approver in this process
/// whom a gate keeps refusing is not asked without end.
const MAX_QUESTIONS: u32 = 3;
/// How many tools' names a model that called an unknown one is reminded of.
const NAMES_SHOWN: usize = 50;

/// The right to run one call, once. It exists only after the call's ALLOW is recorded, names the tool, and owns the
/// arguments that were judged. A tool's entry point cannot be called without one.
pub struct Permit {
    tool: Tool,
    judged: Arc<Judgement>,
    arguments: Box<dyn Any + Send>,
    context: CallContext,
    /// When the approval behind it lapses.
    expires_at: Option<Timestamp>,
}

impl Permit {
    /// Gives up the permit for the arguments.
    #[doc(hidden)]
    pub fn open<A: 'static>(self) -> Result<(A, CallContext), Failure> {
        let arguments =
            self.arguments.downcast().map_err(|_| Failure::Error("the permit is for another tool".into()))?;
        Ok((*arguments, self.context))
    }

    pub(crate) fn tool(&self) -> &Tool {
        &self.tool
    }

    pub(crate) fn judged(&self) -> &Arc<Judgement> {
        &self.judged
    }

    pub(super) fn context_mut(&mut self) -> &mut CallContext {
        &mut self.context
    }

    pub(super) fn has_lapsed(&self) -> bool {
        self.expires_at.is_some_and(|expiry| expiry <= Timestamp::now())
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Permit({} for {})", self.judged.call, self.judged.tool)
    }
}

/// Where a call stands once it has gone as far as it can without running.
pub(crate) enum Step {
    Permitted(Permit),
    /// It will not run, and this is what its maker is told.
    #[cfg_attr(not(feature = "mcp"), allow(dead_code))]
    Settled(Option<ToolResult>),
    Waiting,
}

/// A call that the gates did not allow.
struct Stopped {
    judged: Arc<Judgement>,
    /// What its maker is told, unless it is still open.
    settled: Option<ToolResult>,
    /// The approval that it had, which was not enough.
    grant: Option<Grant>,
}

type Arguments = (Arc<Value>, Box<dyn Any + Send>);

impl Dispatcher {
    /// Takes an open call from wherever the journal has it to a permit, a refusal or a wait.
    pub(crate) async fn admit(
        &self,
        caller: &Caller,
        agent: &Arc<str>,
        tools: &Toolbox,
        call: CallId,
    ) -> Result<Step, StoreError> {
        let mut retried = false;
        let mut questions = 0;
        loop {
            caller.log.ready().await?;
            let Some(open) = caller.log.read(|state| state.open.get(&call).cloned()) else {
                return Ok(Step::Settled(None));
            };
            let tool = tools.get(&open.request.name);
            let settled = match (open.stage, open.allowed) {
                (Stage::Proposed, _) => match read_arguments(tools, &open.request) {
                    Ok((tool, arguments)) => match self.judge(caller, agent, call, tool, arguments, open.grant).await {
                        Ok(permit) => return Ok(Step::Permitted(permit)),
                        Err(Stopped { judged, settled, grant }) => {
                            if judged.ruling.verdict == Verdict::Defer && open.attempts == 0 {
                                let question = grant
                                    .as_ref()
                                    .map_or(Question::Approve, |grant| Question::ApproveAgain(&grant.answer));
                                self.ask(caller, &judged, Some(tool), question);
                                questions += 1;
                            }
                            settled
                        }
                    },
                    Err(cause) if open.attempts > 0 => caller.record(Event::Lost { call, cause }),
                    Err(problem) => caller.record(Event::Returned { call, result: CallResult::Invalid(problem) }),
                },
                (Stage::Waiting(_), _) if questions > 0 && self.approver.is_none() || questions > MAX_QUESTIONS => {
                    return Ok(Step::Waiting);
                }
                (Stage::Waiting(pending), _) => match Box::pin(self.answer_to(caller, &pending)).await? {
                    Some(answer) => caller.record(Event::Answered { call, approval: pending.id, answer }),
                    None => return Ok(Step::Waiting),
                },
                (Stage::Lost(cause), Some(judged)) => {
                    let is_idempotent = tool
                        .is_some_and(|tool| tool.spec().idempotent && tool.definition().digest() == judged.definition);
                    if is_idempotent && open.attempts < MAX_ATTEMPTS && !std::mem::replace(&mut retried, true) {
                        caller.record(Event::Retried { call })
                    } else {
                        self.ask(caller, &judged, tool, Question::DidItHappen(&cause));
                        questions += 1;
                        None
                    }
                }
                // Its permit is out already.
                (Stage::Allowed | Stage::Running | Stage::Lost(_), _) => return Ok(Step::Waiting),
            };
            if settled.is_some() {
                return Ok(Step::Settled(settled));
            }
        }
    }

    /// Asks every gate and records the ruling. This is the one function that makes a permit.
    async fn judge(
        &self,
        caller: &Caller,
        agent: &Arc<str>,
        call: CallId,
        tool: &Tool,
        (args, arguments): Arguments,
        grant: Option<Grant>,
    ) -> Result<Permit, Stopped> {
        let Standing { objection, served_as } = match &tool.0.objection {
            Some(object) => object().await,
            None => Standing::default(),
        };
        let (start, now) = (caller.log.start(), Timestamp::now());
        self.panel.refresh(now).await;
        let mut intent = Intent::in_run(start, agent, call, tool.definition(), args, now);
        let grant = grant.filter(|grant| self.covers(grant, &intent));
        // Only a tool that is served from elsewhere has objections of its own.
        if tool.0.objection.is_some() {
            intent.host = ToolHost::Other;
        }
        let reviews = caller.log.read(|state| {
            if self.panel.wants_progress() {
                intent.progress = Progress::of(state, now);
            }
            self.panel.review(&intent, &state.history).and(objection)
        });
        let approved = grant.as_ref().map(|grant| Approved {
            id: grant.asked.id,
            answer: &grant.answer,
            reasons: &grant.asked.reasons,
        });
        let judged = intent.judged(self.panel.rule(&intent, reviews, approved).await);

        let settled = caller.record(Event::Decided(judged.clone()));
        if judged.ruling.verdict != Verdict::Allow {
            return Err(Stopped { judged, settled, grant });
        }
        let info = CallInfo {
            run: start.run,
            call,
            agent: intent.agent,
            tool: judged.tool.clone(),
            actor: intent.actor,
            unknown: Arc::default(),
        };
        let context = CallContext { info, states: caller.states.clone(), scope: None, served_as };
        Ok(Permit {
            tool: tool.clone(),
            judged,
            arguments,
            context,
            expires_at: grant.and_then(|grant| grant.asked.expires_at),
        })
    }

    /// An approval is for one tool definition and its arguments, for a limited time, from someone who may give it.
    fn covers(&self, Grant { asked, answer }: &Grant, intent: &Intent) -> bool {
        let is_own =
            (asked.needs_other_person || self.panel.policy().forbids_self_approval()) && asked.is_actor(&answer.by);
        asked.definition == intent.tool.digest() && asked.args == intent.args && !asked.is_expired(intent.at) && !is_own
    }
}

/// Parses and validates a call's arguments, once. The error is written for the model.
fn read_arguments<'a>(tools: &'a Toolbox, request: &ToolCall) -> Result<(&'a Tool, Arguments), String> {
    let tool = tools.get(&request.name).ok_or_else(|| {
        let names: Vec<_> = tools.all().iter().take(NAMES_SHOWN).map(|tool| tool.spec().name.as_str()).collect();
        format!(
            "there is no tool named {:?}. Use one of: {}",
            request.name.chars().take(100).collect::<String>(),
            names.join(", ")
        )
    })?;
    let read = tool.definition().schema().read(&request.arguments).and_then(|args| Ok(((tool.0.decode)(&args)?, args)));
    let (decoded, args) =
        read.map_err(|problem| format!("invalid arguments for `{}`, so it was not run: {problem}", request.name))?;
    Ok((tool, (Arc::new(args), decoded)))
}
