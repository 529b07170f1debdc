//! Writes a request's body: a head with the settings and the tools, and then the conversation.

use std::mem::take;
use std::sync::Arc;

use bytes::Bytes;
use serde_json::{Value, json};

use super::encoded::{Encoded, TurnKind};
use super::error::ModelError;
use super::offer::SchemaForm;
use super::plan::Plan;
use super::protocol::{Items, Protocol};
use super::request::ModelRequest;
use super::settings::ToolChoice;
use super::workarounds::{Sent, Workarounds};
use crate::record::{Digest, Message, Native};
use crate::tool::Ordered;

/// What closes the conversation's array, and the body.
const END: &[u8] = b"]}";

/// A request's body.
pub(super) struct Body {
    pub(super) whole: Bytes,
    /// The items that the model has not been sent before, which is what is recorded.
    pub(super) new: Bytes,
}

/// Adds the new messages to the last request's body. Encoding all of them on every turn would take quadratic time.
pub(super) fn encode<P: Protocol>(plan: &Plan<'_, P>, request: &mut ModelRequest<'_>) -> Body {
    let is_current = request
        .encoded
        .workarounds
        .as_ref()
        .is_some_and(|known| Arc::ptr_eq(known, plan.workarounds));
    if !is_current {
        *request.encoded = Encoded {
            workarounds: Some(plan.workarounds.clone()),
            ..Encoded::default()
        };
    }
    let mut items = Items(take(&mut request.encoded.body).into());
    let is_first = items.0.is_empty();
    items.0.truncate(items.0.len().saturating_sub(END.len()));
    update_head(plan, request, &mut items);
    if is_first {
        P::preamble(&plan.instructions(request), &mut items);
    }
    add_new_messages(plan, request, &mut items);
    close(request, items)
}

fn update_head<P: Protocol>(plan: &Plan<'_, P>, request: &mut ModelRequest<'_>, items: &mut Items) {
    let chooses_freely = *plan.choice(request) == ToolChoice::Auto;
    let kind = Some(TurnKind {
        answer_only: request.answer_only,
        chooses_freely,
    });
    if request.encoded.kind != kind {
        let head = head(plan, request);
        items.0 = [head.as_bytes(), &items.0[request.encoded.head_len..]].concat();
        request.encoded.head_len = head.len();
        request.encoded.kind = kind;
    }
}

/// Ends the body, and keeps it for the next turn.
fn close(request: &mut ModelRequest<'_>, Items(mut body): Items) -> Body {
    let head_len = request.encoded.head_len;
    let new_offset = request.encoded.offsets.get(request.new_from);
    // One more byte skips the comma before the item.
    let new = new_offset.and_then(|offset| body.get(head_len + offset + 1..));
    let new = [b"[", new.unwrap_or_default(), b"]"].concat().into();
    let has_items = body.len() > head_len;
    if has_items {
        // The comma before the first item becomes the array's bracket.
        body[head_len] = b'[';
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

fn add_new_messages<P: Protocol>(
    plan: &Plan<'_, P>,
    request: &mut ModelRequest<'_>,
    items: &mut Items,
) {
    let are_results = |left: &Message, right: &Message| {
        matches!((left, right), (Message::Tool(_), Message::Tool(_)))
    };
    for group in request.messages[request.encoded.offsets.len()..].chunk_by(are_results) {
        let offset = items.0.len() - request.encoded.head_len;
        request
            .encoded
            .offsets
            .extend(std::iter::repeat_n(offset, group.len()));
        match group {
            [Message::User { text, images, .. }] => P::user(plan, text, images, items),
            [Message::Assistant(reply)] => match &reply.native {
                Some(native) if is_own(plan, request, native) => {
                    request.encoded.foreign.pass_own_turn();
                    items.extend(&native.turn);
                }
                _ => P::foreign_turn(
                    plan,
                    &request.encoded.foreign.mend(reply, P::spell_id),
                    items,
                ),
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

/// Whether this model wrote a turn, and so takes it back as it is.
fn is_own<P: Protocol>(plan: &Plan<'_, P>, request: &ModelRequest<'_>, native: &Native) -> bool {
    *native.origin == *plan.origin
        || (native.origin.starts_with(plan.origin) && native.origin == *bound_origin(plan, request))
}

/// After a handoff, new instructions, trimming or a compaction this differs, and bound turns go back without their reasoning.
pub(super) fn bound_origin<'a, P: Protocol>(
    plan: &Plan<'_, P>,
    request: &'a ModelRequest<'_>,
) -> &'a Arc<str> {
    request.encoded.bound_origin.get_or_init(|| {
        let mut context = vec![
            json!(plan.instructions(request)),
            json!(tools(plan, request)),
            json!(request.trimmed),
        ];
        if request.compactions > 0 {
            context.push(json!(request.compactions));
        }
        let context = Value::Array(context);
        format!(
            "{} {}",
            plan.origin,
            Digest::of(context.to_string().as_bytes())
        )
        .into()
    })
}

/// The body up to its conversation.
fn head<P: Protocol>(plan: &Plan<'_, P>, request: &ModelRequest<'_>) -> String {
    let mut head = Ordered(&fields(plan, request)).to_string();
    // The closing brace, since more fields follow.
    head.pop();
    if plan.offers_tools(request) {
        head.extend([",\"tools\":", &tools(plan, request)]);
    }
    head.extend([",\"", P::CONVERSATION, "\":"]);
    head
}

/// The list of tools, as JSON.
fn tools<P: Protocol>(plan: &Plan<'_, P>, request: &ModelRequest<'_>) -> Arc<str> {
    let render = || {
        let list: Value = plan.offers(request).into_iter().map(P::tool).collect();
        Ordered(&list).to_string().into()
    };
    let cache = request.tools.rendered(P::KIND);
    match plan.usual_form(request) {
        Some(SchemaForm::Strict) => cache.strict.get_or_init(render).clone(),
        Some(SchemaForm::Loose) => cache.loose.get_or_init(render).clone(),
        _ => render(),
    }
}

/// Every body field but the tools and the conversation.
fn fields<P: Protocol>(plan: &Plan<'_, P>, request: &ModelRequest<'_>) -> Value {
    let Value::Object(mut fields) = P::fields(plan, request) else {
        return json!({});
    };
    fields.retain(|name, _| !plan.workarounds.dropped.contains(&name.as_str()));
    fields.insert("model".into(), plan.settings.model.as_str().into());
    if request.is_streaming() {
        fields.insert("stream".into(), true.into());
    }
    for (name, value) in &plan.settings.body_fields {
        if let (Some(Value::Object(ours)), Value::Object(theirs)) = (fields.get_mut(name), value) {
            ours.extend(theirs.clone());
        } else {
            fields.insert(name.clone(), value.clone());
        }
    }
    fields.retain(|_, value| !value.is_null());
    if !plan.offers_tools(request) {
        // Providers refuse these in a request without tools.
        fields.retain(|name, _| !matches!(name.as_str(), "tool_choice" | "parallel_tool_calls"));
    }
    fields.into()
}

/// The workarounds to try again with, if an error names something in the body that can be given up.
pub(super) fn work_around<P: Protocol>(
    plan: &Plan<'_, P>,
    request: &ModelRequest<'_>,
    error: &ModelError,
) -> Option<Workarounds> {
    let ModelError::Api {
        status: Some(400 | 422),
        message,
        ..
    } = error
    else {
        return None;
    };
    let tools = if plan.offers_tools(request) {
        plan.offers(request)
    } else {
        Vec::new()
    };
    let sent = Sent {
        settings: plan.settings,
        fields: &fields(plan, request),
        tools: &tools,
        output: plan.output(request).map(|(_, form)| form),
        is_forced: plan.choice(request).is_forced(),
    };
    let mut workarounds = Workarounds::clone(plan.workarounds);
    let change = workarounds.work_around(message, &sent)?;
    tracing::warn!(
        "`{}` refused a request, which goes again {change}",
        plan.settings.model
    );
    Some(workarounds)
}
