//! A request's body, kept from turn to turn so that each message is encoded once and never copied.

use std::mem::take;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use serde_json::json;

use super::calls::ForeignCalls;
use super::concessions::Concessions;
use super::plan::Plan;
use super::protocol::{Items, Protocol};
use super::{Hosted, ModelRequest, ToolChoice};
use crate::record::{Digest, Message, Native};

const END: &[u8] = b"]}";

/// A conversation as one model's requests have spelt it so far.
#[derive(Default)]
pub(crate) struct Encoded {
    /// What it was all spelt under.
    concessions: Option<Arc<Concessions>>,
    /// The last request. Once that is done with, this is its only owner, and it grows in place.
    body: Bytes,
    /// The size of the body up to its conversation.
    head: usize,
    /// The kind of turn that the head is for.
    kind: Option<TurnKind>,
    /// Where each message starts, counted from the end of the head.
    offsets: Vec<usize>,
    foreign: ForeignCalls,
    /// The origin of turns that are bound to this conversation's instructions, tools and first message.
    bound_origin: OnceLock<Arc<str>>,
}

#[derive(Clone, Copy, PartialEq)]
struct TurnKind {
    answer_only: bool,
    chooses_freely: bool,
}

/// A request's body.
pub(super) struct Body {
    pub(super) whole: Bytes,
    /// The items that the model has not been sent before, which is what is recorded.
    pub(super) new: Bytes,
}

impl<P: Protocol> Hosted<P> {
    pub(super) fn encode(&self, plan: &Plan<'_, P>, request: &mut ModelRequest<'_>) -> Body {
        if !request.encoded.concessions.as_ref().is_some_and(|known| Arc::ptr_eq(known, plan.concessions)) {
            *request.encoded = Encoded { concessions: Some(plan.concessions.clone()), ..Encoded::default() };
        }
        let mut items = Items(take(&mut request.encoded.body).into());
        let is_first = items.0.is_empty();
        items.0.truncate(items.0.len().saturating_sub(END.len()));
        let chooses_freely = *plan.choice(request) == ToolChoice::Auto;
        let kind = Some(TurnKind { answer_only: request.answer_only, chooses_freely });
        if request.encoded.kind != kind {
            let head = plan.head(request);
            items.0 = [head.as_bytes(), &items.0[request.encoded.head..]].concat();
            request.encoded.head = head.len();
            request.encoded.kind = kind;
        }
        if is_first {
            P::preamble(&plan.instructions(request), &mut items);
        }
        self.add_new_messages(plan, request, &mut items);

        let Items(mut body) = items;
        let head = request.encoded.head;
        let new = request.encoded.offsets.get(request.new_from).and_then(|offset| body.get(head + offset + 1..));
        let new = [b"[", new.unwrap_or_default(), b"]"].concat().into();
        let has_items = body.len() > head;
        if has_items {
            // The comma before the first item becomes the array's bracket.
            body[head] = b'[';
        } else {
            body.push(b'[');
        }
        body.extend_from_slice(END);
        let whole = Bytes::from(body);
        if has_items {
            request.encoded.body = whole.clone();
        } else {
            // An empty conversation leaves nothing to go on from.
            *request.encoded = Encoded::default();
        }
        Body { whole, new }
    }

    fn add_new_messages(&self, plan: &Plan<'_, P>, request: &mut ModelRequest<'_>, items: &mut Items) {
        let are_results =
            |left: &Message, right: &Message| matches!((left, right), (Message::Tool(_), Message::Tool(_)));
        for group in request.messages[request.encoded.offsets.len()..].chunk_by(are_results) {
            let offset = items.0.len() - request.encoded.head;
            request.encoded.offsets.extend(std::iter::repeat_n(offset, group.len()));
            match group {
                [Message::User { text, images }] => P::user(plan, text, images, items),
                [Message::Assistant(reply)] => match &reply.native {
                    Some(native) if self.is_own(plan, request, native) => {
                        request.encoded.foreign.pass_own_turn();
                        items.extend(&native.turn);
                    }
                    _ => P::foreign_turn(plan, &request.encoded.foreign.mend(reply, P::spell_id), items),
                },
                results => {
                    let results = results.iter().filter_map(|message| match message {
                        Message::Tool(result) => Some(request.encoded.foreign.result(result)),
                        _ => None,
                    });
                    P::results(plan, &results.collect::<Vec<_>>(), items);
                }
            }
        }
    }

    fn is_own(&self, plan: &Plan<'_, P>, request: &ModelRequest<'_>, native: &Native) -> bool {
        native.origin == self.origin
            || native.origin.starts_with(&*self.origin) && native.origin == *self.bound_origin(plan, request)
    }

    /// After a handoff, new instructions or trimming this differs, and bound turns go back without their reasoning.
    pub(super) fn bound_origin<'a>(&self, plan: &Plan<'_, P>, request: &'a ModelRequest<'_>) -> &'a Arc<str> {
        request.encoded.bound_origin.get_or_init(|| {
            let context = json!([plan.instructions(request), plan.tools(request), request.trimmed]);
            format!("{} {}", self.origin, Digest::of(context.to_string().as_bytes())).into()
        })
    }
}
