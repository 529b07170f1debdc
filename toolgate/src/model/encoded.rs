//! A request's body, kept from turn to turn so that each message is encoded once and never copied.

use std::mem::take;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use serde_json::{Value, json};

use super::protocol::{Items, Protocol};
use super::{Hosted, ModelRequest, ToolChoice};
use crate::record::{Digest, Message, Native};

const END: &[u8] = b"]}";

/// A conversation as one model's requests have spelt it so far.
#[derive(Default)]
pub(crate) struct Encoded {
    /// The last request. Once that is done with, this is its only owner, and it grows in place.
    body: Bytes,
    /// The size of the body up to its conversation.
    head: usize,
    /// The kind of turn that the head is for.
    kind: Option<(bool, bool)>,
    /// Where each message starts, counted from the end of the head.
    offsets: Vec<usize>,
    /// The origin of turns that are bound to this conversation's instructions, tools and first message.
    bound_origin: OnceLock<Arc<str>>,
}

impl<P: Protocol> Hosted<P> {
    /// The request's body, and the part of it that is new.
    pub(super) fn encode(&self, request: &mut ModelRequest<'_>) -> (Bytes, Bytes) {
        let choice = match &self.settings.tool_choice {
            _ if request.answer_only => &ToolChoice::None,
            ToolChoice::Required | ToolChoice::Tool(_) if !request.first_turn => &ToolChoice::Auto,
            choice => choice,
        };
        let (mut items, mut offsets) =
            (Items(take(&mut request.encoded.body).into()), take(&mut request.encoded.offsets));
        let is_first = items.0.is_empty();
        items.0.truncate(items.0.len().saturating_sub(END.len()));
        let kind = Some((request.answer_only, *choice == ToolChoice::Auto));
        if request.encoded.kind != kind {
            let head = self.head(request, choice);
            items.0 = [head.as_bytes(), &items.0[request.encoded.head..]].concat();
            (request.encoded.head, request.encoded.kind) = (head.len(), kind);
        }

        let head = request.encoded.head;
        let is_own = |native: &&Native| {
            native.origin == self.origin
                || native.origin.starts_with(&*self.origin) && native.origin == *self.bound_origin(request)
        };
        if is_first {
            P::preamble(request.instructions, &mut items);
        }
        for group in request.messages[offsets.len()..]
            .chunk_by(|left, right| matches!((left, right), (Message::Tool(_), Message::Tool(_))))
        {
            offsets.extend(std::iter::repeat_n(items.0.len() - head, group.len()));
            match group {
                [Message::Assistant(reply)] if let Some(native) = reply.native.as_ref().filter(is_own) => {
                    items.extend(&native.turn)
                }
                [message @ (Message::User { .. } | Message::Assistant(_))] => P::message(message, &mut items),
                results => {
                    let results = results
                        .iter()
                        .filter_map(|message| if let Message::Tool(result) = message { Some(result) } else { None });
                    P::results(&results.collect::<Vec<_>>(), &mut items);
                }
            }
        }

        let Items(mut body) = items;
        let new = offsets.get(request.new_from).and_then(|offset| body.get(head + offset + 1..));
        let new = [b"[", new.unwrap_or_default(), b"]"].concat();
        // The comma before the first item becomes the array's bracket.
        let has_items = body.get_mut(head).map(|comma| *comma = b'[').is_some();
        if !has_items {
            body.push(b'[');
        }
        body.extend_from_slice(END);
        let body = Bytes::from(body);
        // An empty conversation leaves nothing to go on from.
        if has_items {
            (request.encoded.body, request.encoded.offsets) = (body.clone(), offsets);
        } else {
            *request.encoded = Encoded::default();
        }
        (body, new.into())
    }

    /// The body up to its conversation.
    fn head(&self, request: &ModelRequest<'_>, choice: &ToolChoice) -> String {
        let offered = !request.tools.all().is_empty() && P::offers_tools(request);
        let Value::Object(mut fields) =
            P::fields(&self.settings, request, if offered { choice } else { &ToolChoice::Auto })
        else {
            return String::new();
        };
        fields.insert("model".into(), self.settings.model.as_str().into());
        fields.insert("stream".into(), request.is_streaming().then_some(true).into());
        for (name, value) in &self.settings.body_fields {
            match (fields.get_mut(name), value) {
                (Some(Value::Object(ours)), Value::Object(theirs)) => ours.extend(theirs.clone()),
                _ => drop(fields.insert(name.clone(), value.clone())),
            }
        }
        fields.retain(|name, value| {
            !value.is_null() && (offered || !matches!(name.as_str(), "tool_choice" | "parallel_tool_calls"))
        });

        let mut head = Value::Object(fields).to_string();
        head.pop();
        if offered {
            let (tools, strict) = (request.tools, self.settings.strict);
            // Some servers ignore a named choice, and are left no other tool to pick.
            let only = if let ToolChoice::Tool(name) = choice {
                tools.get(name).filter(|_| P::PROVIDER == "openai")
            } else {
                None
            };
            let render = |tools| format!(r#","tools":{}"#, P::tools(tools, strict)).into();
            let tools: Arc<str> = match only {
                Some(tool) => render(std::slice::from_ref(tool)),
                None => tools.rendered[P::SLOT][usize::from(strict)].get_or_init(|| render(tools.all())).clone(),
            };
            head.push_str(&tools);
        }
        head.extend([",\"", P::CONVERSATION, "\":"]);
        head
    }

    /// After a handoff, new instructions or trimming this differs, and bound turns go back without their reasoning.
    pub(super) fn bound_origin<'a>(&self, request: &'a ModelRequest<'_>) -> &'a Arc<str> {
        request.encoded.bound_origin.get_or_init(|| {
            let tools: Vec<_> = request.tools.all().iter().map(|tool| tool.definition().digest()).collect();
            let context = json!([request.instructions, tools, self.settings.strict, request.trimmed]);
            format!("{} {}", self.origin, Digest::of(context.to_string().as_bytes())).into()
        })
    }
}
