//! Questions that a run puts to people.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Actor, Answer, ApprovalId, CallId, Choice, Digest, Judgement, Leak, RunId, Start, Timestamp,
    Vouchable, is_same_person,
};

/// The name under which the built-in guard on private data is recorded.
pub(crate) const READERS_GUARD: &str = "builtin-readers";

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
    /// The tenant that the run belongs to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tenant: Option<Arc<str>>,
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
    /// Those destinations, with where each was first seen. An approval with `vouch` vouches for them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub vouchable: Vec<Vouchable>,
    /// The private data that the call could take beyond its readers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub leak: Option<Box<Leak>>,
    /// The policy forbids the run's actor to approve it.
    pub needs_other_person: bool,
    /// Who must approve, for each rule that says. With none, one answer from any approver is enough.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requirements: Vec<Requirement>,
    /// The arguments that an approver may change.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub editable: Vec<Editable>,
    /// The rules for which an approval may be extended to the rest of the session.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rememberable: Vec<String>,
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
            tenant: start.tenant.clone(),
            tool: judged.tool.clone(),
            definition: judged.definition,
            args: judged.args.clone(),
            side_effects: Vec::new(),
            reasons: Vec::new(),
            questions: Vec::new(),
            unvouched: Vec::new(),
            vouchable: Vec::new(),
            leak: None,
            needs_other_person: false,
            requirements: Vec::new(),
            editable: Vec::new(),
            rememberable: Vec::new(),
            created_at,
            expires_at: None,
        }
    }

    /// What the built-in guard on private data has against the call, which also says what the model can do instead.
    pub(super) fn reason_for_leak(&self) -> Option<&str> {
        let is_builtin = |reason: &&Reason| reason.rule.as_deref() == Some(READERS_GUARD);
        Some(&self.reasons.iter().find(is_builtin)?.text)
    }

    /// Whether it has lapsed at `now`.
    pub fn is_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|expiry| expiry <= now)
    }

    /// Whether this person is the one whom the run acts for.
    pub fn is_actor(&self, person: &str) -> bool {
        self.actor
            .as_ref()
            .is_some_and(|actor| is_same_person(&actor.id, person))
    }

    /// Whether these answers, in the order in which they were given, end the question.
    ///
    /// One rejection does, and so does an edit, since it makes another call. Approvals do once every rule has enough.
    pub fn is_settled_by(&self, answers: &[Answer]) -> bool {
        let Some(last) = answers.last() else {
            return false;
        };
        let has_enough = |requirement: &Requirement| requirement.missing(answers) == 0;
        last.choice != Choice::Approved
            || last.args.is_some()
            || self.requirements.iter().all(has_enough)
    }
}

/// Who must approve a call for one rule's sake. The run's actor never counts.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Requirement {
    /// The rule's name.
    pub rule: String,
    /// The condition that an approver must meet, in CEL.
    pub approvers: Option<String>,
    /// The zone that the condition reads the time in.
    pub time_zone: String,
    /// How many people must approve.
    pub quorum: u32,
    /// Those who did so before this question was put.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub approved_by: Vec<String>,
}

impl Requirement {
    /// The most people that a rule may ask for.
    pub const MAX_QUORUM: u32 = 32;

    /// How many more people must approve, after these answers.
    pub fn missing(&self, answers: &[Answer]) -> usize {
        let is_new = |answer: &&Answer| {
            !self
                .approved_by
                .iter()
                .any(|name| is_same_person(name, &answer.by))
        };
        let counting = answers.iter().filter(|answer| {
            answer.choice == Choice::Approved && answer.meets.contains(&self.rule)
        });
        let given = self.approved_by.len() + counting.filter(is_new).count();
        (self.quorum as usize).saturating_sub(given)
    }
}

/// An argument that an approver may change.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Editable {
    /// Its name.
    pub argument: String,
    /// The rule that allows it. If that says who must approve, only they may.
    pub rule: String,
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
