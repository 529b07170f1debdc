//! Takes secrets out of an event. The journal does this to every event that holds one, so no caller has to.
//!
//! It goes field by field, since replacing text in an event's JSON could also change a key, an id or a time.

use std::mem::take;
use std::sync::Arc;

use serde_json::Value;

use super::{
    Actor, Answer, Body, CallResult, ClaimResult, Content, Decision, Ending, Evaluation, Event,
    GateAnswer, Image, Intercept, Issue, Json, Judgement, Leak, Message, Native, Opinion,
    PendingCall, Reason, Reply, RuleMatch, Secrets, Start, Summary, ToolCall, ToolResult,
    Vouchable,
};

/// Something that may hold text from a user, a model, a tool or a gate.
pub trait Redact {
    /// Replaces each known secret, and leaves all else as it is.
    fn redact(&mut self, secrets: &Secrets);
}

impl Redact for String {
    fn redact(&mut self, secrets: &Secrets) {
        *self = secrets.scrub_text(take(self));
    }
}

impl Redact for Arc<str> {
    fn redact(&mut self, secrets: &Secrets) {
        *self = secrets.scrub_text(self.to_string()).into();
    }
}

impl Redact for Json {
    fn redact(&mut self, secrets: &Secrets) {
        *self = secrets.scrub_json(take(self));
    }
}

impl Redact for Value {
    fn redact(&mut self, secrets: &Secrets) {
        match self {
            Self::Null | Self::Bool(_) => {}
            Self::String(text) => text.redact(secrets),
            Self::Number(number) => {
                if secrets.occurs_in(number.to_string().as_bytes()) {
                    *self = crate::REDACTED.into();
                }
            }
            Self::Array(items) => items.redact(secrets),
            Self::Object(fields) => {
                for (key, mut field) in take(fields) {
                    field.redact(secrets);
                    fields.insert(secrets.scrub_text(key), field);
                }
            }
        }
    }
}

impl<T: Redact> Redact for Option<T> {
    fn redact(&mut self, secrets: &Secrets) {
        if let Some(value) = self {
            value.redact(secrets);
        }
    }
}

impl<T: Redact> Redact for Box<T> {
    fn redact(&mut self, secrets: &Secrets) {
        (**self).redact(secrets);
    }
}

impl<T: Redact> Redact for Vec<T> {
    fn redact(&mut self, secrets: &Secrets) {
        for item in self {
            item.redact(secrets);
        }
    }
}

impl<T: Redact + Clone> Redact for Arc<T> {
    fn redact(&mut self, secrets: &Secrets) {
        Arc::make_mut(self).redact(secrets);
    }
}

/// Names the fields of each struct that hold free text.
macro_rules! redact_fields {
    ($($name:ident { $($field:ident),+ })+) => {$(
        impl Redact for $name {
            fn redact(&mut self, secrets: &Secrets) {
                $(self.$field.redact(secrets);)+
            }
        }
    )+};
}

redact_fields! {
    Answer { by, note, args }
    ClaimResult { action_name, json_path, source_url, claimed, recorded, detail }
    Decision { reason, request_id, policy_version, issues, questions, rules }
    Evaluation { per_claim, errors }
    Intercept { url, request, response, ending }
    Issue { code, message }
    Leak { readers, outsiders }
    Native { turn }
    PendingCall { actor, args, reasons, questions, unvouched, vouchable, leak }
    Reason { rule, text }
    Reply { text, calls, native }
    RuleMatch { reason }
    Start { actor }
    Summary { text }
    ToolCall { id, name, arguments }
    ToolResult { id, content, images }
    Vouchable { value }
}

impl Redact for Actor {
    /// The id stays, since runs, sessions and limits are found by it.
    fn redact(&mut self, secrets: &Secrets) {
        self.role.redact(secrets);
        for field in self.fields.values_mut() {
            field.redact(secrets);
        }
    }
}

impl Redact for Judgement {
    fn redact(&mut self, secrets: &Secrets) {
        self.args.redact(secrets);
        self.ruling.opinions.redact(secrets);
        self.ruling.shadow.redact(secrets);
    }
}

impl Redact for Opinion {
    fn redact(&mut self, secrets: &Secrets) {
        match &mut self.answer {
            GateAnswer::Decision(decision) => decision.redact(secrets),
            GateAnswer::Fault(fault) => {
                fault.message.redact(secrets);
                fault.request_id.redact(secrets);
            }
        }
    }
}

impl Redact for Message {
    fn redact(&mut self, secrets: &Secrets) {
        match self {
            Self::User { text, images, .. } => {
                text.redact(secrets);
                images.redact(secrets);
            }
            Self::Assistant(reply) => reply.redact(secrets),
            Self::Tool(result) => result.redact(secrets),
        }
    }
}

impl Redact for Image {
    fn redact(&mut self, secrets: &Secrets) {
        match self {
            Self::Url(url) => url.redact(secrets),
            Self::Data { .. } => {}
        }
    }
}

impl Redact for CallResult {
    fn redact(&mut self, secrets: &Secrets) {
        match self {
            Self::Output { value, images, .. } => {
                value.redact(secrets);
                images.redact(secrets);
            }
            Self::Delegated(value) => value.redact(secrets),
            Self::Error(text) | Self::Invalid(text) => text.redact(secrets),
        }
    }
}

impl Redact for Body {
    fn redact(&mut self, secrets: &Secrets) {
        let before = self.content.clone();
        match &mut self.content {
            Some(Content::Json(json)) => json.redact(secrets),
            Some(Content::Text(text)) => text.redact(secrets),
            Some(Content::Base64(_)) | None => {}
        }
        // A digest of the bytes as they were would let a guess at the secret be confirmed.
        if self.content != before {
            self.digest = None;
        }
    }
}

impl Redact for Ending {
    fn redact(&mut self, secrets: &Secrets) {
        match self {
            Self::Blocked(reason) | Self::Failed(reason) => reason.redact(secrets),
            Self::Complete | Self::Redirected | Self::Unread => {}
        }
    }
}

impl Redact for Event {
    /// There is no catch-all arm, so that a new kind of event cannot be left out.
    fn redact(&mut self, secrets: &Secrets) {
        match self {
            Self::Started(start) => start.redact(secrets),
            Self::Briefed { instructions, .. } => instructions.redact(secrets),
            Self::Prompted { messages, .. } | Self::Interjected { messages, .. } => {
                messages.redact(secrets)
            }
            Self::Compacted { compaction, .. } => compaction.summary.redact(secrets),
            Self::Replied { reply, .. } => reply.redact(secrets),
            Self::Requested(call) => call.redact(secrets),
            Self::Decided(judged) => judged.redact(secrets),
            Self::Asked(pending) => pending.redact(secrets),
            Self::Answered { answer, .. } | Self::PartlyApproved { answer, .. } => {
                answer.redact(secrets)
            }
            Self::Returned { result, .. } => result.redact(secrets),
            Self::Exchanged(intercept) => intercept.redact(secrets),
            Self::Accessed(access) => access.redact(secrets),
            Self::Spawned(spawn) => spawn.redact(secrets),
            Self::Exited(exit) => exit.redact(secrets),
            Self::Checked(evaluation) => evaluation.redact(secrets),
            Self::Finished { output } | Self::Responded { output } => output.redact(secrets),
            Self::Corrected { text, .. }
            | Self::Disarmed { text, .. }
            | Self::ReadOn { text, .. }
            | Self::Lost { cause: text, .. }
            | Self::Failed { error: text, .. }
            | Self::Cancelled { by: text } => text.redact(secrets),
            Self::Repeated { id, .. } => id.redact(secrets),
            Self::Undelivered { result, .. } => result.redact(secrets),
            Self::StateGiven { .. }
            | Self::Began { .. }
            | Self::Spent { .. }
            | Self::MarkedPrivate { .. }
            | Self::Skipped { .. }
            | Self::Retried { .. }
            | Self::Halted { .. }
            | Self::Restored { .. }
            | Self::Paused
            | Self::Resumed { .. } => {}
        }
    }
}
