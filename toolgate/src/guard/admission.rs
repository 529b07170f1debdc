//! What a session answers when it is asked about a call, and what it is told afterwards.

use std::fmt;

use serde::Serialize;

use super::Permit;
use crate::ConfigError;
use crate::journal::{Halt, StoreError};
use crate::record::{CallId, Json, Judgement, PendingCall, RunId, ToolResult, Verdict};

/// Whether a call may run now.
#[derive(Debug)]
#[must_use = "run the tool only if the call is permitted"]
pub enum Admission {
    /// Run the tool, once, with [`Permit::args`]. Then say what came of it.
    Permitted(Permit),
    /// Do not run it. Give the model [`Denial::message`].
    Denied(Denial),
    /// Do not run it yet. A person must approve it, or say whether an earlier attempt happened. Ask about the same call
    /// again to get their answer.
    Waiting(PendingCall),
}

/// A call that was stopped.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Denial {
    /// The call.
    pub call: CallId,
    /// The tool's name.
    pub tool_name: String,
    /// The verdict.
    pub verdict: Verdict,
    /// Why, for an operator. The cause of a fault may quote a third party.
    pub reason: String,
    /// What to tell the model.
    pub message: String,
    /// The gate's id for the check, or else the run's and the call's.
    pub request_id: String,
    /// The version of the gate's policy.
    pub policy_version: String,
    /// The gate. It is empty if a person refused the call, or its arguments were not valid.
    pub gate: String,
    /// Nobody decided against the call. A gate failed to decide, or the arguments were not valid.
    pub fault: bool,
}

impl Denial {
    /// A denial by the gates.
    pub(crate) fn of(run: RunId, judged: &Judgement) -> Self {
        let ruling = &judged.ruling;
        let opinion = ruling.deciding();
        let request_id = opinion
            .map(|opinion| opinion.request_id())
            .filter(|id| !id.is_empty());
        let decision = opinion.and_then(|opinion| opinion.decision());
        Self {
            call: judged.call,
            tool_name: judged.tool.to_string(),
            verdict: ruling.verdict,
            reason: ruling.reason().to_owned(),
            message: ruling.denial_for_model(),
            request_id: request_id.map_or_else(|| format!("{run}/{}", judged.call), str::to_owned),
            policy_version: decision
                .map(|decision| decision.policy_version.clone())
                .unwrap_or_default(),
            gate: opinion
                .map(|opinion| opinion.gate.to_string())
                .unwrap_or_default(),
            fault: ruling.is_fault(),
        }
    }

    /// An effect that a halt stopped. It stays open, so an approval that it has counts when it is repeated.
    pub(super) fn of_halt(run: RunId, call: CallId, tool: &str, halt: &Halt) -> Self {
        Self {
            call,
            tool_name: tool.to_owned(),
            verdict: Verdict::Deny,
            reason: halt.to_string(),
            message: "DENY: not run, because an operator has halted such calls for now. It can be made again later.".into(),
            request_id: format!("{run}/{call}"),
            policy_version: String::new(),
            gate: "halt".into(),
            fault: false,
        }
    }

    /// A call that was closed with this result and no DENY.
    pub(super) fn without_a_gate(
        run: RunId,
        call: CallId,
        tool: &str,
        result: &ToolResult,
    ) -> Self {
        let message = result.content.to_text().into_owned();
        Self {
            call,
            tool_name: tool.to_owned(),
            verdict: Verdict::Deny,
            reason: message.clone(),
            message,
            request_id: format!("{run}/{call}"),
            policy_version: String::new(),
            gate: String::new(),
            fault: false,
        }
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            tool_name,
            verdict,
            reason,
            request_id,
            policy_version,
            gate,
            fault,
            ..
        } = self;
        let fault = if *fault { " (fault)" } else { "" };
        write!(
            f,
            "{gate} {verdict}{fault}: Tool '{tool_name}' blocked - {reason} (request_id: {request_id}, policy_version: {policy_version})"
        )
    }
}

/// What came of a permitted call.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum CallOutcome {
    /// The tool returned this.
    Output(Json),
    /// The tool failed, and had no effect.
    Error(String),
    /// It may or may not have had its effect, for this cause. A person must say which.
    Unknown(String),
}

impl CallOutcome {
    /// A tool's return value. One that is not JSON is recorded as an error that says that the tool ran.
    pub fn output(value: impl Serialize) -> Self {
        match Json::encode(&value) {
            Ok(json) => Self::Output(json),
            Err(error) => Self::Error(format!("the tool ran, but its output is not JSON: {error}")),
        }
    }
}

/// A guard could not do what was asked. If it was asked about a call, that call must not run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum GuardError {
    /// The tools, the policy or an input are not usable.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The store failed, or other processes kept the session for too long.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The key belongs to another actor, or to an agent's conversation.
    #[error("{0}")]
    OtherOwner(String),
    /// Someone cancelled the session's run.
    #[error("{0} cancelled this session, so it takes nothing more; use another key")]
    Cancelled(String),
    /// The call does not wait for a result.
    #[error(
        "{0} of this session does not wait for a result; it was never permitted, or it has one already"
    )]
    NotRunning(CallId),
    /// The session has too many calls open.
    #[error(
        "{0} calls of this session wait for a person or a result, so it takes no more until some are settled"
    )]
    Full(usize),
    /// The guard is shutting down.
    #[error("the guard is shutting down; ask another")]
    ShuttingDown,
}
