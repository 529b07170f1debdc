//! The steps of one call in the fold, from its proposal to its result.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::record::conversation::FailedCall;
use crate::record::object::with_changes;
use crate::record::open_call::{CallEnding, Grant, OpenCall, Stage};
use crate::record::{
    Answer, CallId, CallResult, Choice, Image, Json, Judgement, PendingKind, Thread, ToolCall,
    ToolResult, Verdict,
};

use super::RunState;

const EDITED: &str =
    "A person changed the arguments of this call. The result is for these, and not for yours.";
const SKIPPED: &str = "Error: this call was not run, because an earlier call that was sent with it did not \
                       succeed. If it should run all the same, ask for it again.";
const HELD_BACK: &str = "Error: this call was not run, because an earlier call that was sent with it waits for a \
                         person. If it should run all the same, ask for it again.";

impl RunState {
    pub(super) fn propose(&mut self, thread: Thread, request: &ToolCall) -> CallId {
        let id = self.next_call();
        self.next_call = Some(id.next());
        self.counts.calls += 1;
        let open = OpenCall {
            thread,
            request: request.clone(),
            stage: Stage::Proposed,
            since: self.latest_at,
            grants: Vec::new(),
            is_edited: false,
            is_halted: false,
            allowed: None,
            attempts: 0,
            set_aside_by: None,
            counted: false,
            is_marked_private: false,
        };
        self.open.insert(id, open);
        id
    }

    pub(super) fn stage(&mut self, call: CallId, stage: Stage) {
        if let Some(open) = self.open.get_mut(&call) {
            open.stage = stage;
            open.since = self.latest_at;
        }
    }

    /// Puts an allowed call into the history, or takes it out so that it is not judged against itself.
    pub(super) fn count(&mut self, call: CallId, counted: bool) {
        if let Some(open) = self
            .open
            .get_mut(&call)
            .filter(|open| open.counted != counted)
            && open.allowed.is_some()
        {
            open.counted = counted;
            self.history.count(open, counted);
        }
    }

    pub(super) fn reopen(&mut self, call: CallId) {
        self.count(call, false);
        self.stage(call, Stage::Proposed);
    }

    pub(super) fn decide(&mut self, judgement: &Arc<Judgement>) -> Option<ToolResult> {
        let call = judgement.call;
        let ruling = &judgement.ruling;
        let open = self.open.get_mut(&call)?;
        open.is_halted = false;
        match ruling.verdict {
            Verdict::Allow => {
                for grant in &open.grants {
                    self.history.remember(grant);
                }
                if let Some(start) = &self.start {
                    self.history
                        .add_approved_values(start.run, judgement, &open.grants);
                }
                open.allowed = Some(judgement.clone());
                self.stage(call, Stage::Allowed);
                self.count(call, true);
            }
            // A retry that is refused leaves the first attempt's outcome as unknown as it was.
            _ if open.attempts > 0 => {
                open.stage = Stage::Lost(format!(
                    "it left no result, and may not be retried: {}",
                    ruling.reason()
                ));
                self.count(call, true);
            }
            Verdict::Defer => {}
            Verdict::Deny => {
                self.counts.denials += 1;
                self.counts.last_denied = Some(judgement.clone());
                return self.refuse(call, &ruling.denial_for_model());
            }
        }
        None
    }

    pub(super) fn add_grant(&mut self, call: CallId, answer: &Answer) {
        let Some(open) = self.open.get_mut(&call) else {
            return;
        };
        let Stage::Waiting(asked) = &open.stage else {
            return;
        };
        // An edit makes another call, for which earlier approvals do not count.
        if let Some(edited) = &answer.args {
            self.first_arguments
                .entry(call)
                .or_insert_with(|| asked.args.clone());
            let written = self.written.entry(call).or_default();
            written.push(open.request.arguments.clone());
            open.request.arguments = with_changes(&open.request.arguments, &asked.args, edited);
            open.is_edited = true;
            open.grants.clear();
        }
        open.grants.push(Grant {
            asked: asked.clone(),
            answer: answer.clone(),
        });
    }

    pub(super) fn answer(&mut self, call: CallId, answer: &Answer) -> Option<ToolResult> {
        if !matches!(self.open.get(&call)?.stage, Stage::Waiting(_)) {
            return None;
        }
        let text = match answer.choice {
            Choice::Approved => {
                self.add_grant(call, answer);
                self.open.get_mut(&call)?.stage = Stage::Proposed;
                return None;
            }
            Choice::Rejected => "A person rejected this call, so it was not run.",
            Choice::Expired => "Nobody approved this call in time, so it was not run.",
            Choice::Happened => {
                "The call was interrupted and its output is lost, but a person confirmed that it took effect. Do not repeat it."
            }
            Choice::DidNotHappen => {
                "The call was interrupted, and a person confirmed that it took no effect."
            }
        };
        let open = self.open.get(&call)?;
        let mut text = text.to_owned();
        if let Stage::Waiting(asked) = &open.stage
            && let Some(reason) = asked.reason_for_leak()
        {
            text = format!("{text} {reason}");
        }
        if let Some(note) = &answer.note {
            text = format!("{text} Their note: {note}");
        }
        if self.is_session() && open.may_have_output() {
            self.history.read_unreported(open);
        }
        let ending = if answer.choice == Choice::Happened {
            CallEnding::Succeeded
        } else {
            CallEnding::Failed
        };
        self.close(call, text.as_str().into(), Vec::new(), ending)
    }

    pub(super) fn finish_call(&mut self, call: CallId, result: &CallResult) -> Option<ToolResult> {
        let open = self.open.get(&call)?;
        self.history.read_result(call, open, result);
        let conversation = open
            .thread
            .and_then(|parent| self.children.get_mut(&parent))
            .unwrap_or(&mut self.root);
        let repeated = &mut conversation.repeated_failure;
        *repeated = matches!(result, CallResult::Error(_)).then(|| {
            let same = |last: &ToolCall| {
                last.name == open.request.name && last.arguments == open.request.arguments
            };
            (
                open.request.clone(),
                repeated
                    .take()
                    .filter(|(last, _)| same(last))
                    .map_or(1, |(_, times)| times + 1),
            )
        });
        match result {
            CallResult::Output { value, images, .. } => {
                self.close(call, value.clone(), images.clone(), CallEnding::Succeeded)
            }
            CallResult::Delegated(value) => {
                self.close(call, value.clone(), Vec::new(), CallEnding::Succeeded)
            }
            CallResult::Error(error) => self.refuse(call, &format!("Error: {error}")),
            CallResult::Invalid(problem) => {
                conversation.last_invalid.clone_from(problem);
                self.close(
                    call,
                    format!("Error: {problem}").as_str().into(),
                    Vec::new(),
                    CallEnding::Invalid,
                )
            }
        }
    }

    /// A call that was skipped is no part of the history, and no failure that stops others.
    pub(super) fn skip(&mut self, call: CallId, after: CallId) -> Option<ToolResult> {
        let thread = self.open.get(&call)?.thread;
        self.count(call, false);
        let still_waits = self.open.contains_key(&after);
        let result = self.refuse(call, if still_waits { HELD_BACK } else { SKIPPED });
        self.conversation_mut(thread)
            .failed_calls
            .pop_if(|failed| failed.call == call);
        result
    }

    pub(super) fn refuse(&mut self, call: CallId, text: &str) -> Option<ToolResult> {
        self.close(call, text.into(), Vec::new(), CallEnding::Failed)
    }

    pub(super) fn close(
        &mut self,
        call: CallId,
        content: Json,
        images: Vec<Image>,
        ending: CallEnding,
    ) -> Option<ToolResult> {
        let failed = ending != CallEnding::Succeeded;
        let open = self.open.remove(&call)?;
        self.children.remove(&call);
        let content = match open.grants.last() {
            Some(grant) if open.is_edited => with_edit(grant.args(), &content),
            _ => content,
        };
        if failed {
            let was_rejected =
                matches!(&open.stage, Stage::Waiting(asked) if asked.kind == PendingKind::Approval);
            self.conversation_mut(open.thread).note_failure(FailedCall {
                call,
                tool: open.request.name.clone(),
                was_rejected,
            });
        } else if let Some(allowed) = &open.allowed {
            self.history.count_success(allowed);
        }
        let result = ToolResult {
            id: open.request.id.clone(),
            call: Some(call),
            content,
            images,
            failed,
        };
        let conversation = self.conversation_mut(open.thread);
        match open.set_aside_by {
            Some(_) => conversation.receive_late(call, open.request, &result),
            None => conversation.receive(call, &result, ending),
        }
        Some(result)
    }
}

/// What the model is told of a call that a person edited. It must not believe that its own arguments were used.
fn with_edit(args: &Value, result: &Json) -> Json {
    let edit = json!({"note": EDITED, "arguments": args});
    Json::parse(&format!(r#"{{"edit":{edit},"result":{result}}}"#))
        .unwrap_or_else(|_| Json::from(&edit))
}
