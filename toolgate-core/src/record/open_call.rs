//! A call between its proposal and its result, as the fold keeps it.

use std::sync::Arc;

use serde_json::Value;

use super::{
    Answer, Judgement, OutputMarks, PendingCall, PendingKind, Thread, Timestamp, ToolCall,
};

/// How the agent's name starts in the calls that toolgate runs for MCP clients.
pub const SERVED_AGENT: &str = "mcp:";

/// A call that has no result yet.
#[derive(Debug, Clone)]
pub struct OpenCall {
    /// The conversation that it belongs to.
    pub thread: Thread,
    /// The call as it was proposed.
    pub request: ToolCall,
    /// How far it has come.
    pub stage: Stage,
    /// When it came to that stage.
    pub since: Timestamp,
    /// The approvals that it has had, oldest first. Some may have lapsed, or be for another definition of its tool.
    pub grants: Vec<Grant>,
    /// Whether a person has changed its arguments. `request` has the new ones.
    pub is_edited: bool,
    /// A halt kept it from starting.
    pub is_halted: bool,
    /// The latest ALLOW.
    pub allowed: Option<Arc<Judgement>>,
    /// How many times its effect was started.
    pub attempts: u32,
    /// The agent that made it, if the conversation has gone on without its result.
    pub set_aside_by: Option<Arc<str>>,
    pub(super) counted: bool,
    /// Its result said that it is private, whatever its tool declares.
    pub(super) is_marked_private: bool,
}

impl OpenCall {
    pub(super) fn may_have_output(&self) -> bool {
        if self.is_served() && matches!(self.stage, Stage::Allowed | Stage::Running) {
            return false;
        }
        self.attempts > 0 || matches!(self.stage, Stage::Allowed)
    }

    /// Whether toolgate itself runs it for an MCP client, which then sees its output only once that is on record.
    pub fn is_served(&self) -> bool {
        self.allowed
            .as_ref()
            .is_some_and(|judged| judged.agent.starts_with(SERVED_AGENT))
    }

    pub(super) fn marks(&self) -> Option<&OutputMarks> {
        self.allowed.as_ref()?.marks.as_deref()
    }

    pub(super) fn is_private(&self) -> bool {
        self.is_marked_private || self.marks().is_some_and(|marks| marks.private)
    }

    /// Whether it has had no question, no approval and no attempt.
    pub fn is_untouched(&self) -> bool {
        matches!(self.stage, Stage::Proposed | Stage::Allowed)
            && self.grants.is_empty()
            && self.attempts == 0
    }
}

/// How far an open call has come.
#[derive(Debug, Clone)]
pub enum Stage {
    /// It is to be judged.
    Proposed,
    /// It waits for a person.
    Waiting(Arc<PendingCall>),
    /// It has an ALLOW, and no effect of it has begun.
    Allowed,
    /// Its effect has begun.
    Running,
    /// Its effect left no result, for this cause.
    Lost(String),
}

impl Stage {
    /// Whether its effect left no result, and no person's word on it is recorded.
    pub fn has_unknown_outcome(&self) -> bool {
        match self {
            Self::Lost(_) => true,
            Self::Waiting(question) => question.kind == PendingKind::UnknownOutcome,
            Self::Proposed | Self::Allowed | Self::Running => false,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum CallEnding {
    Succeeded,
    /// It failed, or was refused.
    Failed,
    /// It named no tool, or its arguments did not fit.
    Invalid,
}

/// An approval, with the question that it answered.
#[derive(Debug, Clone)]
pub struct Grant {
    /// The question.
    pub asked: Arc<PendingCall>,
    /// The answer.
    pub answer: Answer,
}

impl Grant {
    /// The arguments that were approved.
    pub fn args(&self) -> &Arc<Value> {
        self.answer.args.as_ref().unwrap_or(&self.asked.args)
    }
}
