//! A conversation whose loop and tools are the caller's.
//!
//! A session is one run in the journal. No process keeps it: each step takes the run's lease, appends, commits and lets
//! go. So any process can take the next step, and steps never overlap.

mod hold;
mod receipt;
#[cfg(feature = "mcp")]
pub(crate) mod served;

use std::fmt;
use std::future::IntoFuture;
use std::sync::Arc;

use futures_util::future::BoxFuture;

pub(super) use self::hold::SessionLocks;
pub(super) use self::receipt::Receipt;
use super::elsewhere::HeldBack;
use super::permit::MAX_QUESTIONS;
use super::{
    Admission, CallOutcome, Caller, Denial, Failure, Guard, GuardError, MAX_INPUT, MAX_NAME,
    Output, Permit, Step, Tool, ToolList, Toolbox, check_tenant,
};
use crate::ConfigError;
use crate::gate::policy::ToolsSoFar;
use crate::journal::StoreError;
use crate::record::{
    Actor, CallId, CallResult, Event, Message, PendingCall, PendingKind, Reason, Stage, ToolCall,
    ToolResult, is_same_value,
};

/// The agent's name of a session that is given none.
const DEFAULT_AGENT: &str = "guard";
const MAX_OPEN_CALLS: usize = 1000;
const MAX_TOOL_NAME: usize = 256;

/// Sets up a [`Session`]. Await it.
#[must_use = "a session does nothing until it is awaited"]
pub struct SessionBuilder {
    guard: Guard,
    key: String,
    tenant: Option<Arc<str>>,
    actor: Option<Actor>,
    agent: Arc<str>,
    tools: ToolList,
    runs_own_arguments: bool,
}

impl SessionBuilder {
    pub(super) fn new(guard: &Guard, key: String) -> Self {
        Self {
            guard: guard.clone(),
            key,
            tenant: None,
            actor: None,
            agent: DEFAULT_AGENT.into(),
            tools: ToolList::default(),
            runs_own_arguments: false,
        }
    }

    /// The tenant that the session belongs to. The same key in another tenant is another session.
    pub fn tenant(self, tenant: impl Into<String>) -> Self {
        Self {
            tenant: Some(tenant.into().into()),
            ..self
        }
    }

    /// For a caller that runs a tool with the arguments that it asked about, and cannot use [`Permit::args`].
    ///
    /// A call that an approver has edited then stays [`Admission::Waiting`], with the new arguments in its `args`, until
    /// it is asked about with those.
    pub fn runs_own_arguments(self) -> Self {
        Self {
            runs_own_arguments: true,
            ..self
        }
    }

    /// Whom the session acts for. A session keeps the actor of its first step, and a step for another is an error.
    pub fn actor(self, actor: impl Into<Actor>) -> Self {
        Self {
            actor: Some(actor.into()),
            ..self
        }
    }

    /// The agent's name, for policies and the journal. The default is `guard`.
    pub fn agent(self, name: impl Into<String>) -> Self {
        Self {
            agent: name.into().into(),
            ..self
        }
    }

    /// Declares tools, as [`ToolSpec`](crate::ToolSpec)s or with [`tools!`](crate::tools).
    ///
    /// Any other tool is labelled by the policy's `[tools.NAME]` table, or by the spec that a runner recorded for it.
    /// One that has neither is always deferred.
    pub fn tools(mut self, tools: impl Into<ToolList>) -> Self {
        self.tools.append(tools.into());
        self
    }

    async fn open(self) -> Result<Session, GuardError> {
        let Self {
            guard,
            key,
            tenant,
            actor,
            agent,
            tools,
            runs_own_arguments,
        } = self;
        check_tenant(tenant.as_deref())?;
        let is_name = |name: &str| (1..=MAX_NAME).contains(&name.len()) && !name.contains('\0');
        if !is_name(&key)
            || !is_name(&agent)
            || actor.as_ref().is_some_and(|actor| !is_name(&actor.id))
        {
            let problem = format!(
                "a session's key has 1 to {MAX_NAME} bytes and no NUL, as do its actor's id and its agent"
            );
            return Err(ConfigError::new(problem).into());
        }
        // Input to one of those sessions would vouch for values in the calls of every MCP client.
        let is_mcps = |name: &str| name.split([':', '#']).next() == Some("mcp");
        if is_mcps(&key) || agent.starts_with(crate::record::SERVED_AGENT) {
            let problem = "the key `mcp`, and keys and agents that start with `mcp:`, are MCP servers'; use another";
            return Err(ConfigError::new(problem).into());
        }
        let tools = Toolbox::new(tools.into_tools())?;
        guard.check_policy(&tools.definitions(), ToolsSoFar::All)?;
        guard.record_tools(&tools).await?;
        guard.learn_credentials(&tools);
        Ok(Session(Arc::new(Parts {
            guard,
            key,
            tenant,
            actor: actor.map(Arc::new),
            agent,
            tools,
            runs_own_arguments,
        })))
    }
}

impl IntoFuture for SessionBuilder {
    type Output = Result<Session, GuardError>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.open())
    }
}

/// One conversation, as [`Guard::session`] opens it. It is cheap to clone.
///
/// Its history, taint, waiting calls and unknown outcomes belong to its key, and not to this value. Any number of tasks
/// and processes may use one key at once, and their calls are judged one at a time.
#[derive(Clone)]
pub struct Session(Arc<Parts>);

struct Parts {
    guard: Guard,
    key: String,
    tenant: Option<Arc<str>>,
    actor: Option<Arc<Actor>>,
    agent: Arc<str>,
    tools: Toolbox,
    runs_own_arguments: bool,
}

enum Proposal {
    Open(CallId),
    /// Its effect has had its permit and its result under the same id.
    Spent(CallId, ToolResult),
}

impl Session {
    /// Records what the user wrote. The values in it are vouched for, so give anyone else's text to [`Session::outside`].
    ///
    /// # Errors
    ///
    /// The text is above 32 MiB, the session is another actor's, or the store fails.
    pub async fn input(&self, text: impl Into<String>) -> Result<(), GuardError> {
        self.record_input(Message::user(text)).await
    }

    /// Records text that your model is given and the user did not write, such as a ticket or a mail. It taints the
    /// session, and vouches for nothing.
    ///
    /// # Errors
    ///
    /// As for [`Session::input`].
    pub async fn outside(&self, text: impl Into<String>) -> Result<(), GuardError> {
        self.record_input(Message::outside(text)).await
    }

    async fn record_input(&self, message: Message) -> Result<(), GuardError> {
        if message.size() > MAX_INPUT {
            return Err(ConfigError::new(format!(
                "the input has more than the limit of {MAX_INPUT} bytes"
            ))
            .into());
        }
        let held = self.hold().await?;
        held.caller.record(Event::Prompted {
            thread: None,
            messages: vec![message],
        });
        held.release().await
    }

    /// Puts a call to the gates. `args` is JSON text or a `Value`.
    ///
    /// A call that waits, or an effect that has no result yet, is known again by its tool and arguments. So asking again
    /// uses an approval once, and never permits a second attempt at an effect that may have happened. An unknown
    /// outcome holds the same call back in the tenant's other sessions too.
    ///
    /// # Errors
    ///
    /// The session is another actor's, was cancelled or has 1,000 calls open, or the store fails. The call must then not run.
    pub async fn admit(&self, tool: &str, args: impl ToString) -> Result<Admission, GuardError> {
        self.admit_with_id("", tool, args).await
    }

    /// The same for a call that has an id of yours, such as the one that the model gave it.
    ///
    /// An effect is permitted once under its id, and is denied if it is asked for again after its result. So it is safe to
    /// retry a request, or to resume from a saved state twice.
    ///
    /// # Errors
    ///
    /// As for [`Session::admit`].
    pub async fn admit_with_id(
        &self,
        id: &str,
        tool: &str,
        args: impl ToString,
    ) -> Result<Admission, GuardError> {
        let arguments = args.to_string();
        if tool.is_empty() || tool.len() > MAX_TOOL_NAME || id.len() > MAX_NAME {
            let problem = format!(
                "a tool's name has 1 to {MAX_TOOL_NAME} bytes, and a call's id at most {MAX_NAME}"
            );
            return Err(ConfigError::new(problem).into());
        }
        let tool = self.find_tool(tool).await?;
        let request = ToolCall::new(id, &tool.spec().name, arguments);
        let mut admission = self.admit_in_one_step(&tool, &request).await?;
        // The session is not held while a person thinks, so that other calls and results go on.
        for _ in 0..MAX_QUESTIONS {
            match &admission {
                Admission::Waiting(pending) if self.guard().ask_approver(pending).await? => {}
                _ => break,
            }
            admission = self.admit_in_one_step(&tool, &request).await?;
        }
        Ok(admission)
    }

    async fn admit_in_one_step(
        &self,
        tool: &Tool,
        request: &ToolCall,
    ) -> Result<Admission, GuardError> {
        let guard = self.guard();
        if guard.stopping().is_cancelled() {
            return Err(GuardError::ShuttingDown);
        }
        let is_effect = tool.spec().has_effects();
        if is_effect {
            // It takes other sessions, so this one must not be held yet.
            Box::pin(guard.find_unknown_outcomes()).await?;
        }
        let held = self.hold().await?;
        let caller = &held.caller.clone();
        if is_effect
            && let Some(admission) = Box::pin(self.hold_back(caller, tool, request)).await?
        {
            held.release().await?;
            return Ok(admission);
        }
        let (call, step) = match self.find_or_propose(caller, tool, request.clone())? {
            Proposal::Open(call) => {
                let tools = Toolbox::of(tool.clone());
                match guard.admit(caller, &self.0.agent, &tools, call).await {
                    Err(StoreError::Halted(halt)) => {
                        held.release().await?;
                        let denial =
                            Denial::of_halt(caller.log.id(), call, &tool.spec().name, &halt);
                        return Ok(Admission::Denied(denial));
                    }
                    step => (call, step?),
                }
            }
            Proposal::Spent(call, result) => (call, Step::Answered(result)),
        };
        let admission = match step {
            Step::Permitted(permit)
                if self.0.runs_own_arguments
                    && let Some(edited) = unseen_edit(caller, &permit, request) =>
            {
                caller.record(Event::Retried { call });
                Admission::Waiting(edited)
            }
            Step::Permitted(permit) => {
                if permit.judged().effect {
                    caller.record(Event::Began { call });
                }
                let before = permit
                    .judged()
                    .effect
                    .then(|| guard.gates().before_effect());
                // The permit is handed out only once this commit is on disk.
                held.release().await?;
                if let Some(by) = caller.log.cancelled_by() {
                    self.report(
                        call,
                        CallOutcome::Error(
                            "the session was cancelled, so the call was not run".into(),
                        ),
                    )
                    .await?;
                    return Err(GuardError::Cancelled(by));
                }
                return Ok(Admission::Permitted(
                    permit.with_receipt(Receipt::new(self, call, before)),
                ));
            }
            Step::Denied(judged, _) => Admission::Denied(Denial::of(caller.log.id(), &judged)),
            Step::Invalid(result) => {
                let denial =
                    Denial::without_a_gate(caller.log.id(), call, &tool.spec().name, &result);
                Admission::Denied(Denial {
                    fault: true,
                    ..denial
                })
            }
            Step::Answered(result) => Admission::Denied(Denial::without_a_gate(
                caller.log.id(),
                call,
                &tool.spec().name,
                &result,
            )),
            Step::Waiting(pending) => Admission::Waiting((*pending).clone()),
            Step::Elsewhere => return Err(GuardError::NotRunning(call)),
        };
        held.release().await?;
        Ok(admission)
    }

    /// What a request gets in place of a judgement, if its effect may have happened in another run.
    async fn hold_back(
        &self,
        caller: &Caller,
        tool: &Tool,
        request: &ToolCall,
    ) -> Result<Option<Admission>, GuardError> {
        let guard = self.guard();
        let tenant = self.0.tenant.as_deref();
        let unknown = guard.journal().unsettled_effects(tenant).await?;
        let is_all_known = unknown.questions.is_empty() && unknown.lapsed.is_empty();
        if is_all_known || has_begun_here(caller, tool, request) {
            return Ok(None);
        }
        let Some(args) = caller.as_judged(tool, request) else {
            return Ok(None);
        };
        let Some(hold) = guard
            .hold_elsewhere(caller, tool.spec(), &args, &unknown)
            .await?
        else {
            return Ok(None);
        };
        let call = caller.propose(request.clone());
        let result = hold
            .close(caller, call)
            .ok_or(GuardError::NotRunning(call))?;
        if let HeldBack::Asked(question) = hold {
            return Ok(Some(Admission::Waiting((*question).clone())));
        }
        let denial = Denial::without_a_gate(caller.log.id(), call, &request.name, &result);
        Ok(Some(Admission::Denied(denial)))
    }

    /// Says what came of a call whose permit was [detached](Permit::detach), from any process.
    ///
    /// A result that comes late also settles the question of whether the call happened, unless a person has answered it.
    ///
    /// # Errors
    ///
    /// The call was never permitted or has its result already, or the store fails.
    pub async fn report(&self, call: CallId, outcome: CallOutcome) -> Result<(), GuardError> {
        let held = self
            .hold_if_begun()
            .await?
            .ok_or(GuardError::NotRunning(call))?;
        let caller = &held.caller;
        let open = caller.log.read(|state| state.open.get(&call).cloned());
        let Some((judged, stage)) = open.and_then(|open| Some((open.allowed?, open.stage))) else {
            return Err(GuardError::NotRunning(call));
        };
        match &stage {
            Stage::Running | Stage::Lost(_) => {}
            Stage::Allowed if !judged.effect => {}
            Stage::Waiting(pending) if pending.kind == PendingKind::UnknownOutcome => {
                if matches!(outcome, CallOutcome::Unknown(_)) {
                    return held.release().await;
                }
                if !self.guard().withdraw_question(pending, &outcome).await? {
                    return Err(GuardError::NotRunning(call));
                }
            }
            _ => return Err(GuardError::NotRunning(call)),
        }

        let tool = self.find_tool(&judged.tool).await?;
        let returned = match outcome {
            CallOutcome::Output(value) => Ok(Output {
                value,
                images: Vec::new(),
            }),
            CallOutcome::Error(error) => Err(Failure::Error(error)),
            CallOutcome::Unknown(cause) => Err(Failure::Lost(cause)),
        };
        caller.record(tool.ending(&judged, returned));
        self.ask_about_lost_calls(caller).await?;
        held.release().await
    }

    fn guard(&self) -> &Guard {
        &self.0.guard
    }

    async fn find_tool(&self, name: &str) -> Result<Tool, GuardError> {
        match self.0.tools.get(name) {
            Some(tool) => Ok(tool.clone()),
            None => self.guard().outside_tool(name).await,
        }
    }

    fn find_or_propose(
        &self,
        caller: &Caller,
        tool: &Tool,
        request: ToolCall,
    ) -> Result<Proposal, GuardError> {
        let Some((call, stage)) = caller.find_repeat(tool, &request) else {
            if caller.log.read(|state| state.open.len()) >= MAX_OPEN_CALLS {
                return Err(GuardError::Full(MAX_OPEN_CALLS));
            }
            let begun = caller.find_begun(tool, &request);
            let call = caller.propose(request);
            let Some(begun) = begun else {
                return Ok(Proposal::Open(call));
            };
            let problem =
                format!("this call was permitted before, as {begun}, and is not run again");
            let result = caller.record(Event::Returned {
                call,
                result: CallResult::Invalid(problem),
            });
            return Ok(Proposal::Spent(
                call,
                result.ok_or(GuardError::NotRunning(call))?,
            ));
        };
        let is_new_id = !request.id.is_empty()
            && caller
                .log
                .read(|state| !state.calls_with_id(&request.id).contains(&call));
        if is_new_id {
            caller.record(Event::Repeated {
                call,
                id: request.id,
            });
        }
        // Its maker may have crashed in the middle of it, and be starting over.
        if matches!(stage, Stage::Running) {
            caller.record(Event::Lost {
                call,
                cause: "it was asked for again before it had a result".into(),
            });
        }
        Ok(Proposal::Open(call))
    }
}

/// Such a request is held back, or refused, by this session's own record.
fn has_begun_here(caller: &Caller, tool: &Tool, request: &ToolCall) -> bool {
    match caller.find_repeat(tool, request) {
        Some((_, Stage::Proposed)) => false,
        Some((call, _)) => caller.log.read(|state| state.begun(call).is_some()),
        None => caller.find_begun(tool, request).is_some(),
    }
}

/// If a person has edited the call and this request does not have their arguments: the question, with those.
fn unseen_edit(caller: &Caller, permit: &Permit, request: &ToolCall) -> Option<PendingCall> {
    let mut edited = caller.log.read(|state| {
        let open = state
            .open
            .get(&permit.call_id())
            .filter(|open| open.is_edited)?;
        Some((*open.grants.last()?.asked).clone())
    })?;
    let requested = caller.as_judged(permit.tool(), request);
    if requested.is_some_and(|args| is_same_value(&args, permit.args())) {
        return None;
    }
    edited.args = permit.judged().args.clone();
    edited.reasons = vec![Reason {
        gate: "toolgate".into(),
        rule: None,
        text: format!(
            "A person approved this call with other arguments. Make it again with these: {}",
            edited.args
        ),
    }];
    Some(edited)
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("key", &self.0.key)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for SessionBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionBuilder")
            .field("key", &self.key)
            .finish_non_exhaustive()
    }
}
