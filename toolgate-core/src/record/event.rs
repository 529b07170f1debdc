//! The events that make up a run. Their JSON form is the stored format.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Actor, Answer, ApprovalId, CallId, Compaction, Cost, Digest, Evaluation, Image, Intercept,
    Json, Message, OutputMarks, PendingCall, Reply, Ruling, RunId, Timestamp, ToolCall, ToolResult,
};

/// An event and its time: one link of a run's hash chain.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// When it was recorded.
    pub at: Timestamp,
    /// What happened.
    pub event: Event,
}

/// Which conversation of a run an event belongs to: `None` for the root's, else the call that started a sub-agent.
pub type Thread = Option<CallId>;

/// Something that happened in a run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// The run began.
    Started(Arc<Start>),
    /// The run was given state of its own. It goes on only where it is given these types again.
    StateGiven {
        /// The types.
        types: Vec<StateType>,
    },
    /// An agent took over a conversation.
    Briefed {
        /// The conversation.
        thread: Thread,
        /// The agent's name.
        agent: Arc<str>,
        /// Its instructions.
        instructions: Arc<str>,
        /// It must cite calls, so each result is shown to it with the call's id.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        cites_calls: bool,
    },
    /// A conversation was given its input.
    Prompted {
        /// The conversation.
        thread: Thread,
        /// The messages.
        messages: Vec<Message>,
    },
    /// The user wrote while calls waited for a person. Those go on waiting, and the conversation goes on without them.
    Interjected {
        /// The messages.
        messages: Vec<Message>,
        /// The id that a run of their own would have had, if they came with a key.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        key: Option<RunId>,
    },
    /// The answer to such messages passed its checks. The run does not end with it, since calls still wait.
    Responded {
        /// The answer.
        output: Json,
    },
    /// What the model is sent of a conversation was made smaller.
    Compacted {
        /// The conversation.
        thread: Thread,
        /// How.
        compaction: Box<Compaction>,
    },
    /// The model read more of an output that it had been given. No tool ran, so no gate was asked.
    ReadOn {
        /// The call with which it asked.
        call: CallId,
        /// What it read.
        text: String,
    },
    /// A request to a model cost this. Only a runner that was given prices records it.
    Spent {
        /// The conversation.
        thread: Thread,
        /// The model's name.
        model: String,
        /// `None` if that model has no price.
        cost: Option<Cost>,
    },
    /// The turn that comes next has made-up pictures or links, so the conversation and the answer get this text instead.
    Disarmed {
        /// The conversation.
        thread: Thread,
        /// The turn's text, with those made inert.
        text: String,
    },
    /// The model took a turn.
    Replied {
        /// The conversation.
        thread: Thread,
        /// The turn.
        reply: Arc<Reply>,
    },
    /// The model's answer was refused, and it was asked for another.
    Corrected {
        /// The conversation.
        thread: Thread,
        /// What it was told.
        text: String,
        /// The answer had the wrong form, so the next turn needs no tools.
        form_only: bool,
    },
    /// A call was asked for outside any conversation.
    Requested(ToolCall),
    /// The gates judged a call.
    Decided(Arc<Judgement>),
    /// A call began to wait for a person.
    Asked(Arc<PendingCall>),
    /// A waiting call got an approval that was not enough to end the question.
    PartlyApproved {
        /// The call.
        call: CallId,
        /// The question.
        approval: ApprovalId,
        /// The approval.
        answer: Answer,
    },
    /// A waiting call got its answer.
    Answered {
        /// The call.
        call: CallId,
        /// The question.
        approval: ApprovalId,
        /// The answer.
        answer: Answer,
    },
    /// An allowed call with side effects is about to start.
    Began {
        /// The call.
        call: CallId,
    },
    /// An allowed call with side effects did not start, because of a halt. It is judged again when it goes on.
    Halted {
        /// The call.
        call: CallId,
    },
    /// A session's caller asked for an open call again, under another id of its own.
    Repeated {
        /// The call.
        call: CallId,
        /// The new id.
        id: String,
    },
    /// A call with side effects was not run, since one that was asked for with it had failed or been refused, or still
    /// waited when the user wrote again.
    Skipped {
        /// The call.
        call: CallId,
        /// The call that failed.
        after: CallId,
    },
    /// A call with side effects ended without a result.
    Lost {
        /// The call.
        call: CallId,
        /// How.
        cause: String,
    },
    /// An idempotent call that left no result goes back to the gates.
    Retried {
        /// The call.
        call: CallId,
    },
    /// A call's result, which comes next, says that it is private.
    MarkedPrivate {
        /// The call.
        call: CallId,
    },
    /// A call has its result.
    Returned {
        /// The call.
        call: CallId,
        /// The result.
        result: CallResult,
    },
    /// An effect's result did not reach its client, so it is kept for a repeat of the call.
    Undelivered {
        /// The call.
        call: CallId,
        /// What its client is to be told.
        result: ToolResult,
    },
    /// An HTTP request was made or blocked.
    Exchanged(Box<Intercept>),
    /// A tool used a trusted folder, or was refused.
    Accessed(Box<super::FileAccess>),
    /// A program is about to start in a sandbox.
    Spawned(Box<super::Spawn>),
    /// A tool's command ended.
    Exited(Box<super::Exit>),
    /// An answer's claims were checked.
    Checked(Evaluation),
    /// The store was put back from a backup, and what the run did after that backup is lost.
    Restored {
        /// When the store was put back.
        at: Timestamp,
    },
    /// The run stopped to wait for people.
    Paused,
    /// A worker took the run up again.
    Resumed {
        /// The policy that this worker has.
        policy: PolicyRef,
    },
    /// The run has its answer.
    Finished {
        /// The answer.
        output: Json,
    },
    /// The run stopped on an error.
    Failed {
        /// The error.
        error: String,
        /// Whether it can be resumed once the cause is gone.
        resumable: bool,
    },
    /// The run was cancelled.
    Cancelled {
        /// By whom.
        by: String,
    },
}

impl Event {
    /// The call that this event may give its result.
    #[doc(hidden)]
    pub fn call(&self) -> Option<CallId> {
        match self {
            Self::Decided(judgement) => Some(judgement.call),
            Self::Answered { call, .. }
            | Self::Returned { call, .. }
            | Self::ReadOn { call, .. }
            | Self::Skipped { call, .. } => Some(*call),
            _ => None,
        }
    }
}

/// A type of state that a run had for itself.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StateType {
    /// Its name, without its modules.
    pub name: String,
    /// The run was given it in place of one that the runner makes, so that one will not do.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub overrides: bool,
}

/// How a run began.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Start {
    /// The run's id.
    pub run: RunId,
    /// What drives it.
    pub kind: RunKind,
    /// The agent that it began with.
    pub agent: Arc<str>,
    /// Whom it acts for.
    pub actor: Option<Arc<Actor>>,
    /// The tenant that it belongs to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tenant: Option<Arc<str>>,
    /// The session that it belongs to.
    pub session: Option<String>,
    /// How many runs of the session came before it.
    pub position: u32,
    /// The id of its first call.
    pub first_call: CallId,
    /// The policy that it began under.
    pub policy: PolicyRef,
}

impl Start {
    /// The start of a new run, with a random id and no actor, tenant or session.
    pub fn new(kind: RunKind, agent: Arc<str>, policy: PolicyRef) -> Self {
        let run = RunId::random();
        let first_call = CallId::FIRST;
        Self {
            run,
            kind,
            agent,
            actor: None,
            tenant: None,
            session: None,
            position: 0,
            first_call,
            policy,
        }
    }
}

/// What drives a run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RunKind {
    /// A model, through the runner's loop.
    Agent,
    /// The application or a client of it, one call or request at a time. It keeps no conversation.
    Direct,
    /// Another agent loop, through a guard's session. Any process may take its next step.
    Session,
}

/// Which policy a run had.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PolicyRef {
    /// The policy's version: the start of its text's digest, or `builtin`.
    pub version: Arc<str>,
}

impl PolicyRef {
    /// The version of the built-in rules.
    pub const BUILTIN: &str = "builtin";

    /// Whether these are the built-in rules.
    pub fn is_builtin(&self) -> bool {
        &*self.version == Self::BUILTIN
    }
}

/// A call as the gates saw it, and their ruling.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Judgement {
    /// The call.
    pub call: CallId,
    /// The agent that made it.
    pub agent: Arc<str>,
    /// The tool's name.
    pub tool: Arc<str>,
    /// The digest of the tool's definition.
    pub definition: Digest,
    /// Whether the tool has side effects.
    pub effect: bool,
    /// The validated arguments.
    pub args: Arc<Value>,
    /// The ruling.
    pub ruling: Ruling,
    /// What the tool's marks say of its output, if it has any such.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub marks: Option<Arc<OutputMarks>>,
}

/// What came of a call that no gate or person refused.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallResult {
    /// The tool returned this.
    Output {
        /// The output.
        value: Json,
        /// Pictures that came with it.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        images: Vec<Image>,
        /// How much of it the tool declares trusted.
        #[serde(default, skip_serializing_if = "Trust::is_none")]
        trust: Trust,
    },
    /// A sub-agent or a handoff answered this. It is model text: it vouches for nothing and is no evidence.
    Delegated(Json),
    /// The tool ran and failed.
    Error(String),
    /// The call named no tool or had bad arguments, so nothing ran.
    Invalid(String),
}

/// Which parts of a tool's output no third party can write. Its JSON is `false`, `true` or a list of paths.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "true, false or a list of JSON paths")]
pub enum Trust {
    /// All of it, or none.
    Whole(bool),
    /// The values at these RFC 9535 paths.
    Paths(Vec<String>),
}

impl Trust {
    /// Whether nothing is trusted.
    pub fn is_none(&self) -> bool {
        *self == Self::Whole(false)
    }
}

impl Default for Trust {
    fn default() -> Self {
        Self::Whole(false)
    }
}
