//! Keeps the pictures and links that a tainted model made up from the application, in a stream and in the conversation.

use toolgate_core::policy::{Disarmer, Form, Reach};

use super::conversation::{ActiveRun, ConversationRef};
use crate::record::Reply;

impl ConversationRef<'_> {
    fn answer_form(&self) -> Form {
        match self.owner.output_format.schema {
            Some(_) => Form::Json,
            None => Form::Prose,
        }
    }
}

impl ActiveRun {
    fn reach(&self) -> Option<Reach> {
        self.caller.log.read(|state| Reach::of(&state.history))
    }

    fn may_show(&self, address: &str) -> bool {
        let policy = self.runner.policy();
        self.caller
            .log
            .read(|state| policy.may_show(address, &state.history))
    }

    /// What may be shown of a text of the model's, or `None` if that is all of it.
    pub(super) fn disarm(&self, text: &str, form: Form) -> Option<String> {
        if text.is_empty() {
            return None;
        }
        Disarmer::whole(text, self.reach()?, form, &|address| self.may_show(address))
    }

    /// The same for a turn that is about to be recorded. Text beside a call is prose, whatever the answer is.
    pub(super) fn disarm_turn(
        &self,
        conversation: ConversationRef<'_>,
        reply: &Reply,
    ) -> Option<String> {
        let form = if reply.calls.is_empty() {
            conversation.answer_form()
        } else {
            Form::Prose
        };
        self.disarm(&reply.text, form)
    }

    /// Gets the stream ready for a turn's text.
    pub(super) fn begin_streamed_turn(&self, conversation: ConversationRef<'_>) {
        let Some(reach) = self.reach() else { return };
        let form = conversation.answer_form();
        let mut disarmer = self.stream_disarmer.lock();
        *disarmer = Some(Box::new(match disarmer.take() {
            Some(earlier) => earlier.next_turn(reach, form),
            None => Disarmer::new(reach, form),
        }));
    }

    /// What the stream may show after one more piece. The start of an address is held back until its end has come.
    pub(super) fn disarm_piece(&self, piece: &str) -> String {
        match &mut *self.stream_disarmer.lock() {
            Some(disarmer) => disarmer.push(piece, &|address| self.may_show(address)),
            None => piece.to_owned(),
        }
    }

    /// What the stream has still to show of a turn that has ended.
    pub(super) fn end_streamed_turn(&self) -> String {
        match &mut *self.stream_disarmer.lock() {
            Some(disarmer) => disarmer.finish(&|address| self.may_show(address)),
            None => String::new(),
        }
    }
}
