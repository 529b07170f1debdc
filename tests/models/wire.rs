//! How each API spells a turn, as a body and as a stream.

use std::io;

use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt as _;
use toolgate::prelude::*;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Api {
    Chat,
    Responses,
    Anthropic,
}

#[derive(Debug, Clone, Copy, PartialEq, Default)]
pub(super) enum Ending {
    #[default]
    Done,
    Cut,
    Refused,
}

/// A turn that reads 10 tokens (5 from the cache, and 3 into it) and writes 5 (1 of them reasoning).
#[derive(Debug, Clone, Default)]
pub(super) struct Turn {
    pub(super) text: String,
    /// Each call's id, name and arguments.
    pub(super) calls: Vec<[String; 3]>,
    /// The opaque signature of its reasoning.
    pub(super) signature: Option<&'static str>,
    pub(super) ending: Ending,
}

pub(super) fn say(text: impl ToString) -> Turn {
    Turn {
        text: text.to_string(),
        ..Turn::default()
    }
}

pub(super) fn call(id: &str, tool: &str, arguments: impl ToString) -> Turn {
    Turn::default().and(id, tool, arguments)
}

impl Turn {
    pub(super) fn and(mut self, id: &str, tool: &str, arguments: impl ToString) -> Self {
        self.calls
            .push([id.into(), tool.into(), arguments.to_string()]);
        self
    }

    pub(super) fn reasoned(self, signature: &'static str) -> Self {
        Self {
            signature: Some(signature),
            ..self
        }
    }

    pub(super) fn ending(self, ending: Ending) -> Self {
        Self { ending, ..self }
    }
}

impl Api {
    pub(super) const ALL: [Self; 3] = [Self::Chat, Self::Responses, Self::Anthropic];

    /// The items of a turn, which the next request must hold unchanged.
    pub(super) fn items(self, turn: &Turn) -> Vec<Value> {
        let (text, refused) = (
            Some(&turn.text).filter(|text| !text.is_empty()),
            turn.ending == Ending::Refused,
        );
        match self {
            Self::Chat => {
                let mut message = json!({"role": "assistant"});
                text.inspect(|text| {
                    message[if refused { "refusal" } else { "content" }] = json!(text)
                });
                let calls = turn.calls.iter().map(|[id, name, arguments]| {
                    let mut call =
                        json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
                    turn.signature.inspect(|it| call["extra_content"] = json!({"google": {"thought_signature": it}}));
                    call
                });
                if !turn.calls.is_empty() {
                    message["tool_calls"] = calls.collect();
                }
                if let Some(signature) = turn.signature {
                    message["reasoning_content"] = "Let me think.".into();
                    message["reasoning_details"] = json!([{"type": "reasoning.text", "index": 0, "text": "Hmm.", "signature": signature}]);
                }
                vec![message]
            }
            Self::Responses => {
                let reasoning = turn
                    .signature
                    .map(|it| json!({"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": it}));
                let message = text.map(|text| {
                    let part = match refused {
                        true => json!({"type": "refusal", "refusal": text}),
                        false => json!({"type": "output_text", "text": text, "annotations": []}),
                    };
                    let phase = if turn.calls.is_empty() { "final_answer" } else { "commentary" };
                    json!({"type": "message", "id": "msg", "role": "assistant", "status": "completed", "phase": phase, "content": [part]})
                });
                let calls = turn.calls.iter().map(|[id, name, arguments]| {
                    json!({"type": "function_call", "id": "fc", "call_id": id, "name": name, "arguments": arguments})
                });
                reasoning.into_iter().chain(message).chain(calls).collect()
            }
            Self::Anthropic => {
                let thinking = turn.signature.into_iter().flat_map(|signature| {
                    let open = json!({"type": "thinking", "thinking": "Let me think.", "signature": signature});
                    [open, json!({"type": "redacted_thinking", "data": signature})]
                });
                let calls = turn.calls.iter().map(|[id, name, arguments]| {
                    let input = serde_json::from_str(arguments).unwrap_or(json!({}));
                    json!({"type": "tool_use", "id": id, "name": name, "input": input})
                });
                let blocks = thinking
                    .chain(text.map(|text| json!({"type": "text", "text": text})))
                    .chain(calls);
                vec![json!({"role": "assistant", "content": blocks.collect::<Value>()})]
            }
        }
    }

    pub(super) fn body(self, turn: &Turn) -> Value {
        let items = self.items(turn);
        match self {
            Self::Chat => {
                let reason = match turn.ending {
                    Ending::Cut => "length",
                    _ if turn.calls.is_empty() => "stop",
                    _ => "tool_calls",
                };
                let mut message = items[0].clone();
                message["annotations"] = json!([]);
                let usage = json!({
                    "prompt_tokens": 10, "prompt_tokens_details": {"cached_tokens": 5, "cache_write_tokens": 3},
                    "completion_tokens": 5, "completion_tokens_details": {"reasoning_tokens": 1},
                });
                json!({"choices": [{"index": 0, "message": message, "finish_reason": reason}], "usage": usage})
            }
            Self::Responses => {
                let cut =
                    (turn.ending == Ending::Cut).then(|| json!({"reason": "max_output_tokens"}));
                let status = if cut.is_some() {
                    "incomplete"
                } else {
                    "completed"
                };
                let usage = json!({
                    "input_tokens": 10, "input_tokens_details": {"cached_tokens": 5, "cache_write_tokens": 3},
                    "output_tokens": 5, "output_tokens_details": {"reasoning_tokens": 1},
                });
                json!({"status": status, "incomplete_details": cut, "error": null, "output": items, "usage": usage})
            }
            Self::Anthropic => {
                let reason = match turn.ending {
                    Ending::Cut => "max_tokens",
                    Ending::Refused => "refusal",
                    Ending::Done if turn.calls.is_empty() => "end_turn",
                    Ending::Done => "tool_use",
                };
                let usage = json!({
                    "input_tokens": 2, "cache_creation_input_tokens": 3, "cache_read_input_tokens": 5,
                    "output_tokens": 5, "output_tokens_details": {"thinking_tokens": 1},
                });
                json!({"content": items[0]["content"], "stop_reason": reason, "usage": usage})
            }
        }
    }

    /// The same turn as a stream's events, with each text in two pieces.
    pub(super) fn events(self, turn: &Turn) -> Vec<Value> {
        let body = self.body(turn);
        match self {
            Self::Chat => chat_events(&body),
            Self::Responses => responses_events(body),
            Self::Anthropic => anthropic_events(&body, turn),
        }
    }

    pub(super) fn sse(self, events: &[Value]) -> String {
        let event = |event: &Value| match event["type"].as_str() {
            Some(kind) if self == Self::Anthropic => format!("event: {kind}\ndata: {event}\n\n"),
            _ => format!("data: {event}\n\n"),
        };
        events
            .iter()
            .map(event)
            .chain((self == Self::Chat).then(|| "data: [DONE]\n\n".into()))
            .collect()
    }
}

fn halves(text: &Value) -> Vec<&str> {
    let split = text
        .as_str()
        .map(|text| text.split_at(text.floor_char_boundary(text.len() / 2)));
    split.map_or_else(Vec::new, |(first, second)| vec![first, second])
}

pub(super) fn chunk(delta: Value) -> Value {
    json!({"choices": [{"delta": delta}]})
}

fn chat_events(body: &Value) -> Vec<Value> {
    let choice = &body["choices"][0];
    let mut deltas = vec![json!({"role": "assistant", "content": null})];
    let message = &choice["message"];
    for field in ["reasoning_content", "content", "refusal"] {
        deltas.extend(
            halves(&message[field])
                .into_iter()
                .map(|piece| json!({field: piece})),
        );
    }
    if let Some(details) = message["reasoning_details"].get(0) {
        let pieces = halves(&details["text"])
            .into_iter()
            .zip([&Value::Null, &details["signature"]]);
        deltas.extend(pieces.map(|(text, signature)| {
            json!({"reasoning_details": [{"type": "reasoning.text", "index": 0, "text": text, "signature": signature}]})
        }));
    }
    // All calls open first, and then their arguments interleave.
    let calls = || {
        message["tool_calls"]
            .as_array()
            .into_iter()
            .flatten()
            .enumerate()
    };
    for (index, call) in calls() {
        let mut opening = call.clone();
        (opening["index"], opening["function"]["arguments"]) = (index.into(), "".into());
        deltas.push(json!({"tool_calls": [opening]}));
    }
    for half in 0..2 {
        deltas.extend(calls().map(|(index, call)| {
            json!({"tool_calls": [{"index": index, "function": {"arguments": halves(&call["function"]["arguments"])[half]}}]})
        }));
    }
    let end = json!({"choices": [{"delta": {}, "finish_reason": choice["finish_reason"]}]});
    deltas
        .into_iter()
        .map(chunk)
        .chain([end, json!({"choices": [], "usage": body["usage"]})])
        .collect()
}

pub(super) fn responses_events(mut body: Value) -> Vec<Value> {
    let mut events = vec![json!({"type": "response.created"})];
    for (index, item) in body["output"].take().as_array().unwrap().iter().enumerate() {
        let opening = json!({"type": item["type"], "phase": item["phase"]});
        events.push(json!({"type": "response.output_item.added", "item": opening}));
        for (kind, text) in [
            ("output_text", &item["content"][0]["text"]),
            ("function_call_arguments", &item["arguments"]),
        ] {
            let delta = |piece| json!({"type": format!("response.{kind}.delta"), "delta": piece});
            events.extend(halves(text).into_iter().map(delta));
        }
        events.push(
            json!({"type": "response.output_item.done", "output_index": index, "item": item}),
        );
    }
    body["output"] = json!([]);
    events.push(
        json!({"type": format!("response.{}", body["status"].as_str().unwrap()), "response": body}),
    );
    events
}

fn anthropic_events(body: &Value, turn: &Turn) -> Vec<Value> {
    let (mut usage, mut arguments) = (
        body["usage"].clone(),
        turn.calls.iter().map(|[.., arguments]| json!(arguments)),
    );
    usage["output_tokens"] = 1.into();
    let mut events = vec![
        json!({"type": "message_start", "message": {"usage": usage}}),
        json!({"type": "ping"}),
    ];
    for (index, block) in body["content"].as_array().unwrap().iter().enumerate() {
        let mut opening = block.clone();
        let mut deltas = Vec::new();
        for field in ["text", "thinking", "signature"]
            .into_iter()
            .filter(|field| block[field].is_string())
        {
            opening[field] = "".into();
            let delta = |piece| json!({"type": format!("{field}_delta"), field: piece});
            deltas.extend(halves(&block[field]).into_iter().map(delta));
        }
        if block["type"] == "tool_use" {
            opening["input"] = json!({});
            let delta = |piece| json!({"type": "input_json_delta", "partial_json": piece});
            deltas.extend(halves(&arguments.next().unwrap()).into_iter().map(delta));
        }
        events
            .push(json!({"type": "content_block_start", "index": index, "content_block": opening}));
        events.extend(
            deltas.iter().map(
                |delta| json!({"type": "content_block_delta", "index": index, "delta": delta}),
            ),
        );
        events.push(json!({"type": "content_block_stop", "index": index}));
    }
    let end = json!({"type": "message_delta", "delta": {"stop_reason": body["stop_reason"]}, "usage": {"output_tokens": 5}});
    events
        .into_iter()
        .chain([end, json!({"type": "message_stop"})])
        .collect()
}

/// What follows a response's last chunk.
#[derive(Debug, Clone, Copy)]
pub(super) enum Then {
    End,
    Break,
    Hang,
}

/// An HTTP response. Each chunk is a chunk on the wire, so the client gets it apart from the next.
#[derive(Debug, Clone)]
pub(super) struct Wire {
    status: u16,
    headers: Vec<(&'static str, String)>,
    chunks: Vec<Bytes>,
    then: Then,
}

impl Wire {
    pub(super) fn json(status: u16, body: impl ToString) -> Self {
        let headers = vec![("content-type", "application/json".into())];
        Self {
            status,
            headers,
            chunks: vec![body.to_string().into()],
            then: Then::End,
        }
    }

    pub(super) fn stream(chunks: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        let chunks = chunks
            .into_iter()
            .map(|chunk| Bytes::copy_from_slice(chunk.as_ref()))
            .collect();
        Self {
            status: 200,
            headers: vec![("content-type", "text/event-stream".into())],
            chunks,
            then: Then::End,
        }
    }

    pub(super) fn header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub(super) fn then(self, then: Then) -> Self {
        Self { then, ..self }
    }
}

impl IntoResponse for Wire {
    fn into_response(self) -> Response {
        let end = futures_util::stream::once(async move {
            match self.then {
                Then::End => Ok(Bytes::new()),
                Then::Hang => std::future::pending().await,
                Then::Break => {
                    // Lets the server send what came before.
                    tokio::task::yield_now().await;
                    Err(io::Error::other("broken on purpose"))
                }
            }
        });
        let response = Response::builder().status(self.status);
        let response = self
            .headers
            .into_iter()
            .fold(response, |response, (name, value)| {
                response.header(name, value)
            });
        response
            .body(Body::from_stream(
                futures_util::stream::iter(self.chunks).map(Ok).chain(end),
            ))
            .unwrap()
    }
}
