//! Questions that a run puts to a person, and the answers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Actor, ApprovalId, CallId, Digest, Judgement, RunId, Start, Timestamp};

/// A call that waits for a person.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PendingCall {
    /// The id to answer.
    pub id: ApprovalId,
    /// The run that waits.
    pub run_id: RunId,
    /// The call within that run.
    pub call: CallId,
    /// What the person is asked.
    pub kind: PendingKind,
    /// The agent that made the call.
    pub agent: Arc<str>,
    /// Whom the run acts for.
    pub actor: Option<Arc<Actor>>,
    /// The tool's name.
    pub tool: Arc<str>,
    /// The digest of the tool's definition. An approval is void for any other.
    pub definition: Digest,
    /// The arguments that will run, or that ran.
    pub args: Arc<Value>,
    /// The tool's side effects.
    pub side_effects: Vec<String>,
    /// Why it waits.
    pub reasons: Vec<Reason>,
    /// What the gates would have the approver consider.
    pub questions: Vec<String>,
    /// The call's destinations that neither the user nor trusted output named.
    pub unvouched: Vec<String>,
    /// The policy forbids the run's actor to approve it.
    pub needs_other_person: bool,
    /// When the question was put.
    pub created_at: Timestamp,
    /// When the question, and any approval of it, lapses. An unknown outcome never does.
    pub expires_at: Option<Timestamp>,
}

impl PendingCall {
    /// A new question about a call of the run with this start. It has no reasons yet, and never lapses.
    pub fn new(
        start: &Start,
        judged: &Judgement,
        kind: PendingKind,
        created_at: Timestamp,
    ) -> Self {
        Self {
            id: ApprovalId::random(),
            run_id: start.run,
            call: judged.call,
            kind,
            agent: judged.agent.clone(),
            actor: start.actor.clone(),
            tool: judged.tool.clone(),
            definition: judged.definition,
            args: judged.args.clone(),
            side_effects: Vec::new(),
            reasons: Vec::new(),
            questions: Vec::new(),
            unvouched: Vec::new(),
            needs_other_person: false,
            created_at,
            expires_at: None,
        }
    }

    /// Whether it has lapsed at `now`.
    pub fn is_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|expiry| expiry <= now)
    }

    /// Whether this person is the one whom the run acts for.
    pub fn is_actor(&self, person: &str) -> bool {
        self.actor
            .as_ref()
            .is_some_and(|actor| actor.id.trim().eq_ignore_ascii_case(person.trim()))
    }
}

/// What a person is asked about a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PendingKind {
    /// May it run?
    Approval,
    /// It started and left no result. Did it happen?
    UnknownOutcome,
}

/// One reason why a call waits.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reason {
    /// The gate that gave it.
    pub gate: String,
    /// The rule's name or the code.
    pub rule: Option<String>,
    /// The reason in words.
    pub text: String,
}

/// A person's answer to a [`PendingCall`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Answer {
    /// What they chose.
    pub choice: Choice,
    /// Who they are.
    pub by: String,
    /// Why. The model reads the note of anything but an approval.
    pub note: Option<String>,
    /// When.
    pub at: Timestamp,
}

impl Answer {
    /// An answer given now.
    pub fn new(choice: Choice, by: impl Into<String>) -> Self {
        Self {
            choice,
            by: by.into(),
            note: None,
            at: Timestamp::now(),
        }
    }

    /// Lets the call run, once.
    pub fn approve(by: impl Into<String>) -> Self {
        Self::new(Choice::Approved, by)
    }

    /// Refuses the call.
    pub fn reject(by: impl Into<String>) -> Self {
        Self::new(Choice::Rejected, by)
    }

    /// Says that a call with an unknown outcome took effect.
    pub fn happened(by: impl Into<String>) -> Self {
        Self::new(Choice::Happened, by)
    }

    /// Says that a call with an unknown outcome took no effect.
    pub fn did_not_happen(by: impl Into<String>) -> Self {
        Self::new(Choice::DidNotHappen, by)
    }

    /// Adds the reason.
    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.note = Some(note.into());
        self
    }
}

/// The ways in which a [`PendingCall`] ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Choice {
    /// It may run.
    Approved,
    /// It may not.
    Rejected,
    /// Nobody answered in time.
    Expired,
    /// It took effect.
    Happened,
    /// It took no effect.
    DidNotHappen,
}

impl Choice {
    /// The kind of question that this answers.
    pub fn answers(self) -> PendingKind {
        match self {
            Self::Approved | Self::Rejected | Self::Expired => PendingKind::Approval,
            Self::Happened | Self::DidNotHappen => PendingKind::UnknownOutcome,
        }
    }
}

impl std::fmt::Display for Choice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Approved => "approved",
            Self::Rejected => "rejected",
            Self::Expired => "expired",
            Self::Happened => "resolved as having happened",
            Self::DidNotHappen => "resolved as not having happened",
        })
    }
}
