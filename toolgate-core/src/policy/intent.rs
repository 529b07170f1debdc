//! A call as gates see it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::Value;

use super::vouching::GrantCheck;
use crate::record::{
    Actor, Answer, CallId, Grant, Judgement, PolicyRef, Ruling, RunId, RunKind, RunState, Start,
    Timestamp,
};
use crate::tool::{Definition, InvalidArguments, ToolSpec};

/// A call that wants to run, with arguments that have been validated.
#[derive(Debug, Clone)]
pub struct Intent {
    pub(crate) tool: Arc<Definition>,
    pub(crate) args: Arc<Value>,
    pub(crate) agent: Arc<str>,
    pub(crate) actor: Option<Arc<Actor>>,
    tenant: Option<Arc<str>>,
    session: Option<String>,
    pub(crate) run: RunId,
    pub(crate) call: CallId,
    pub(crate) at: Timestamp,
    approvals: Option<Arc<Approvals>>,
    pub(super) grant_check: Option<GrantCheck>,
    pub(crate) progress: Progress,
    pub(crate) knowledge: Knowledge,
    pub(crate) host: ToolHost,
}

/// A call's approvals, as one gate is shown them.
#[derive(Debug)]
struct Approvals {
    answers: Vec<Answer>,
    were_read: AtomicBool,
}

/// Where the tool runs, which says what a relative path means to it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ToolHost {
    /// The process that judges the call.
    ThisProcess,
    /// An MCP server, or the caller of a check.
    Other,
}

/// How much is known of a call. Of one that another program makes, the run's history never is.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Knowledge {
    /// The arguments, and the history.
    Full,
    /// The arguments, read with the tool's schema.
    Arguments,
    /// Arguments without a schema, which would say what one that is left out means.
    LooseArguments,
    /// Only the tool's name and side effects.
    NameOnly,
}

/// How far the run has come.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Progress {
    /// How many turns its models have taken.
    pub turns: u32,
    /// How many of its calls were denied.
    pub denials: u32,
    /// The time since it began.
    pub elapsed: Duration,
    /// The tools of its last ten allowed calls, oldest first.
    pub recent_tools: Vec<Arc<str>>,
    /// The model has seen output that a third party could have written.
    pub tainted: bool,
}

impl Progress {
    fn of(state: &RunState, now: Timestamp) -> Self {
        Self {
            turns: state.counts.turns,
            denials: state.counts.denials,
            elapsed: now.since(state.started_at),
            recent_tools: state.history.recent_tools(),
            tainted: state.history.tainted(),
        }
    }
}

impl Intent {
    /// The first call of an imagined run, for asking a gate directly. The error says what is wrong with the arguments.
    pub fn new(tool: &Arc<Definition>, args: &Value) -> Result<Self, InvalidArguments> {
        let args = Arc::new(tool.schema().read(&args.to_string())?);
        let start = Start::new(
            RunKind::Direct,
            "".into(),
            PolicyRef {
                version: PolicyRef::BUILTIN.into(),
            },
        );
        Ok(Self::in_run(
            &start,
            &start.agent,
            CallId::FIRST,
            tool,
            args,
            Timestamp::now(),
        ))
    }

    /// A call of the run with this start. Its arguments must have been read with the tool's schema.
    pub fn in_run(
        start: &Start,
        agent: &Arc<str>,
        call: CallId,
        tool: &Arc<Definition>,
        args: Arc<Value>,
        at: Timestamp,
    ) -> Self {
        Self {
            tool: tool.clone(),
            args,
            agent: agent.clone(),
            actor: start.actor.clone(),
            tenant: start.tenant.clone(),
            session: start.session.clone(),
            run: start.run,
            call,
            at,
            approvals: None,
            grant_check: None,
            progress: Progress::default(),
            knowledge: Knowledge::Full,
            host: ToolHost::ThisProcess,
        }
    }

    /// Says where the tool runs.
    pub fn set_host(&mut self, host: ToolHost) {
        self.host = host;
    }

    /// Says how much is known of the call.
    pub fn set_knowledge(&mut self, knowledge: Knowledge) {
        self.knowledge = knowledge;
    }

    /// Says which approvals may vouch for a destination. Until then, none does.
    #[doc(hidden)]
    pub fn trust_grants(&mut self, is_trusted: impl Fn(&Grant) -> bool + Send + Sync + 'static) {
        self.grant_check = Some(GrantCheck(Arc::new(is_trusted)));
    }

    /// Takes in how far the run has come.
    pub fn set_progress(&mut self, state: &RunState) {
        self.progress = Progress::of(state, self.at);
    }

    /// Where the tool runs.
    pub fn host(&self) -> ToolHost {
        self.host
    }

    /// The tool's checked declaration.
    pub fn definition(&self) -> &Arc<Definition> {
        &self.tool
    }

    /// When it is judged.
    pub fn time(&self) -> Timestamp {
        self.at
    }

    /// The record of this call with its ruling.
    pub fn judged(&self, ruling: Ruling) -> Arc<Judgement> {
        Arc::new(Judgement {
            call: self.call,
            agent: self.agent.clone(),
            tool: self.tool.name.clone(),
            definition: self.tool.digest(),
            effect: self.tool().has_effects(),
            args: self.args.clone(),
            ruling,
            marks: self.tool.marks_of_call(&self.args),
        })
    }

    /// What the tool declares.
    pub fn tool(&self) -> &ToolSpec {
        self.tool.spec()
    }

    /// The arguments, exactly as the tool would get them.
    pub fn args(&self) -> &Value {
        &self.args
    }

    /// The name of the agent that asks.
    pub fn agent(&self) -> &str {
        &self.agent
    }

    /// Whom the run acts for.
    pub fn actor(&self) -> Option<&Actor> {
        self.actor.as_deref()
    }

    /// The tenant that the run belongs to.
    pub fn tenant(&self) -> Option<&str> {
        self.tenant.as_deref()
    }

    /// The session that the run belongs to.
    pub fn session(&self) -> Option<&str> {
        self.session.as_deref()
    }

    /// The run.
    pub fn run_id(&self) -> RunId {
        self.run
    }

    /// The call within the run.
    pub fn call_id(&self) -> CallId {
        self.call
    }

    /// The latest approval that a person gave this very call, when it is asked about again.
    ///
    /// A gate that reads it and still defers has refused it, and the call waits for another.
    pub fn approval(&self) -> Option<&Answer> {
        self.approvals().last()
    }

    /// All the approvals that this very call has so far, oldest first and one for each person.
    ///
    /// A gate that reads them and still defers has the call wait for one more.
    pub fn approvals(&self) -> &[Answer] {
        let Some(approvals) = &self.approvals else {
            return &[];
        };
        approvals.were_read.store(true, Ordering::Relaxed);
        &approvals.answers
    }

    /// The latest approval, for a gate that only reports it and whose DEFER it still lifts.
    pub fn approval_to_report(&self) -> Option<&Answer> {
        self.approvals.as_ref()?.answers.last()
    }

    /// A copy for one gate, which notes whether that gate reads the approvals.
    pub fn with_approvals(&self, answers: &[Answer]) -> Self {
        let approvals = Approvals {
            answers: answers.to_vec(),
            were_read: AtomicBool::new(false),
        };
        Self {
            approvals: Some(Arc::new(approvals)),
            ..self.clone()
        }
    }

    /// Whether the gate that got this copy has read the approvals.
    pub fn approvals_were_read(&self) -> bool {
        self.approvals
            .as_ref()
            .is_some_and(|approvals| approvals.were_read.load(Ordering::Relaxed))
    }

    /// How far the run has come.
    pub fn progress(&self) -> &Progress {
        &self.progress
    }
}
