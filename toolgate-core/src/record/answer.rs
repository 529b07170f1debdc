//! What people answer, and how it is known who they are.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Digest, PendingKind, Timestamp};

/// A person's answer to a [`PendingCall`](super::PendingCall).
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
    /// How it is known who they are.
    #[serde(default = "KnownBy::of_version_1")]
    pub known_by: KnownBy,
    /// The groups that they belong to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<String>,
    /// The arguments that they approved in place of the call's. A recorded answer has all of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub args: Option<Arc<Value>>,
    /// The approval extends to later calls in the session, of the same tool and to the same destinations.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub remember: bool,
    /// They vouch for the call's destinations, for the rest of the session.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub vouch: bool,
    /// The rules that count them among their approvers. The store fills this in.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub meets: Vec<String>,
    /// The signature over the question and all of the above. The store fills this in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signed: Option<AnswerSignature>,
}

/// How it is known who someone is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum KnownBy {
    /// They showed a token.
    Token,
    /// An identity provider signed them in.
    SingleSignOn,
    /// The application says so.
    #[default]
    Application,
    /// They only gave a name, which nothing checked.
    TypedName,
}

impl KnownBy {
    /// Format version 1 did not record it, so its answers claim the least.
    fn of_version_1() -> Self {
        Self::TypedName
    }
}

impl std::fmt::Display for KnownBy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Token => "a token",
            Self::SingleSignOn => "single sign-on",
            Self::Application => "the application",
            Self::TypedName => "a typed name",
        })
    }
}

/// What shows that the holder of a key recorded an answer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AnswerSignature {
    /// The key that is said to have signed, as a [`Seal`](super::Seal) names it.
    pub key: String,
    /// The Ed25519 signature, in hex.
    pub signature: String,
    /// The digest of the note as it was given. It is signed in the note's place, so that a secret can be taken out.
    pub note: Digest,
}

impl Answer {
    /// An answer given now.
    pub fn new(choice: Choice, by: impl Into<String>) -> Self {
        Self {
            choice,
            by: by.into(),
            note: None,
            at: Timestamp::now(),
            known_by: KnownBy::Application,
            groups: Vec::new(),
            args: None,
            remember: false,
            vouch: false,
            meets: Vec::new(),
            signed: None,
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

    /// Says which groups the person belongs to, for a rule's `approvers`.
    pub fn groups(mut self, groups: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.groups = groups.into_iter().map(Into::into).collect();
        self
    }

    /// Says how it is known who they are. The default is [`KnownBy::Application`].
    pub fn known_by(mut self, known_by: KnownBy) -> Self {
        self.known_by = known_by;
        self
    }

    /// Approves the call with these values in place of its own. It is an object of `editable` arguments.
    pub fn args(mut self, edited: Value) -> Self {
        self.args = Some(Arc::new(edited));
        self
    }

    /// Extends the approval to the rest of the session, where a rule has `remember`.
    pub fn remember(mut self) -> Self {
        self.remember = true;
        self
    }

    /// Vouches for the call's [`vouchable`](super::PendingCall::vouchable) destinations, as if the user had named them.
    ///
    /// It holds for the rest of the session, once the call is allowed. It makes nobody a reader of private data.
    pub fn vouch(mut self) -> Self {
        self.vouch = true;
        self
    }
}

/// The ways in which a [`PendingCall`](super::PendingCall) ends.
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
