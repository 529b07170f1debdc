//! Plain data: ids, messages, decisions and events.
//!
//! The record of one call is built from the inside out:
//!
//! | Type | Is |
//! |---|---|
//! | [`Verdict`] | ALLOW, DEFER or DENY |
//! | [`Decision`] or [`Fault`] | What one gate answers. [`GateAnswer`] is either |
//! | [`Opinion`] | That answer, with the gate's name |
//! | [`Ruling`] | All the gates' opinions, and the verdict that follows |
//! | [`Judgement`] | The ruling, with the call that it is about |

#[doc(inline)]
pub use toolgate_core::record::{
    Actor, Admission, Answer, AnswerSignature, ApprovalId, Body, CallId, CallResult, Choice,
    ClaimOutcome, ClaimResult, Compaction, Content, Cost, Decision, Digest, Editable, Ending,
    Endpoint, EndpointIndex, EndpointSource, Entry, Evaluation, Event, EvidenceKind, Fault,
    GateAnswer, Image, Intercept, InvalidEndpoint, InvalidId, InvalidVerdict, Issue, Json,
    Judgement, KnownBy, Leak, Message, Native, Opinion, OutputMarks, Overlap, PendingCall,
    PendingKind, PolicyRef, Price, Reason, Reply, Requirement, RuleMatch, Ruling, RunId, RunKind,
    RunStatus, Seal, Start, StateType, Summary, Thread, Timestamp, ToolCall, ToolResult, ToolUse,
    Trust, UnsafePath, Usage, Verdict, VerificationMode, Vouchable, Window, check_path, fold_name,
    is_same_person,
};

#[doc(inline)]
pub use toolgate_core::record::{Exit, ExitStatus, FileAccess, FileOperation, Fingerprint, Spawn};

pub(crate) use toolgate_core::record::{
    Conversation, FailedCall, Grant, Hasher, History, Leaf, MAX_SECRET, OpenCall, PICTURE_TYPES,
    READ_OUTPUT, Redact, RunState, SERVED_AGENT, Secrets, Size, Stage, amount_of_float,
    check_endpoint, float_of_amount, for_each_leaf, is_same_value, tokens_in,
};
