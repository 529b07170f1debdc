//! Plain data: ids, messages, decisions and events, and the fold that turns a run's events into its state.

mod actor;
pub(crate) mod addresses;
mod amount;
mod answer;
mod approval;
mod approved;
mod audience;
mod claim;
mod compaction;
mod context;
mod conversation;
mod cost;
mod decision;
mod endpoint;
mod event;
mod fold;
mod history;
mod ids;
mod intercept;
mod json;
pub(crate) mod links;
mod marks;
mod message;
mod names;
mod object;
mod open_call;
mod pictures;
mod redaction;
mod sandbox;
mod secrets;
mod seen;
mod status;
mod texts;
mod time;
mod vouch;
pub(crate) mod words;

pub use actor::Actor;
pub use answer::{Answer, AnswerSignature, Choice, KnownBy};
pub use approval::{Editable, PendingCall, PendingKind, Reason, Requirement};
pub use approved::Vouchable;
pub use audience::{Leak, ToolUse};
pub use claim::{ClaimOutcome, ClaimResult, Evaluation, EvidenceKind, VerificationMode};
pub use context::{Compaction, Summary, Window};
pub use cost::{Cost, Price};
pub use decision::{
    Decision, Fault, GateAnswer, InvalidVerdict, Issue, Opinion, RuleMatch, Ruling, Verdict,
};
pub use endpoint::{
    Admission, Endpoint, EndpointIndex, EndpointSource, InvalidEndpoint, Overlap, UnsafePath,
    check_path,
};
pub use event::{
    CallResult, Entry, Event, Judgement, PolicyRef, RunKind, Start, StateType, Thread, Trust,
};
pub use ids::{ApprovalId, CallId, Digest, InvalidId, RunId};
pub use intercept::{Body, Content, Ending, Intercept};
pub use json::Json;
pub use marks::OutputMarks;
pub use message::{Image, Message, Native, Reply, ToolCall, ToolResult, Usage};
pub use names::{fold_name, is_same_person};
pub use sandbox::{Exit, ExitStatus, FileAccess, FileOperation, Fingerprint, Spawn};
pub use status::{RunStatus, Seal};
pub use time::Timestamp;

pub use amount::{amount_of_float, float_of_amount, parse_amount};
pub(crate) use approval::READERS_GUARD;
pub(crate) use audience::reader_name;
pub use compaction::{Plan, Size, tokens_in};
pub use context::{Context, READ_OUTPUT};
pub use conversation::{Conversation, FailedCall};
pub use endpoint::check_endpoint;
pub use fold::{Counts, RunState};
pub use history::History;
pub(crate) use history::{Calls, Span};
pub use ids::Hasher;
pub use json::{Leaf, for_each_leaf, is_same_value};
pub(crate) use marks::GROUP;
pub use object::Object;
pub use open_call::{Grant, OpenCall, SERVED_AGENT, Stage};
pub use pictures::PICTURE_TYPES;
pub use redaction::Redact;
pub use secrets::{MAX_SECRET, Secrets};
pub(crate) use vouch::Takes;
