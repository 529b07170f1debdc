//! An MCP server on loopback whose every answer a test writes itself, byte for byte and when it chooses.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse as _, Response};
use tokio::sync::{Mutex, mpsc};
use toolgate::prelude::*;

use super::wire::member;
use crate::support::{Seen, Server};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Speaks {
    Handshake,
    Stateless,
}

pub(super) struct Puppet {
    pub(super) server: Server,
    posted: Mutex<mpsc::UnboundedReceiver<Posted>>,
}

/// A message that the server got. Dropping it ends the stream of its response.
pub(super) struct Posted {
    pub(super) seen: Seen,
    events: mpsc::UnboundedSender<String>,
}

impl Posted {
    pub(super) fn params(&self) -> String {
        member(str::from_utf8(&self.seen.body).unwrap(), "params")
    }

    pub(super) fn id(&self) -> Value {
        self.seen.json()["id"].take()
    }

    pub(super) fn emit(&self, message: impl std::fmt::Display) {
        let _ = self.events.send(format!("data: {message}\n\n"));
    }

    pub(super) fn reply(self, result: impl std::fmt::Display) {
        self.emit(format!(
            r#"{{"jsonrpc":"2.0","id":{},"result":{result}}}"#,
            self.id()
        ));
    }

    pub(super) fn say(self, text: &str) {
        self.reply(json!({"content": [{"type": "text", "text": text}]}));
    }
}

impl Puppet {
    /// `tools` is the text of a JSON list. It answers the handshake and `tools/list` by itself.
    pub(super) async fn start(speaks: Speaks, tools: impl ToString) -> Self {
        let tools = tools.to_string();
        let (hand_over, posted) = mpsc::unbounded_channel();
        let server = Server::start(move |seen| {
            if seen.method != Method::POST {
                return StatusCode::METHOD_NOT_ALLOWED.into_response();
            }
            let message = seen.json();
            let answer = |key: &str, value: &dyn std::fmt::Display| {
                let text = format!(
                    r#"{{"jsonrpc":"2.0","id":{},"{key}":{value}}}"#,
                    message["id"]
                );
                ([("content-type", "application/json")], text).into_response()
            };
            let capabilities = json!({"tools": {}});
            match (message["method"].as_str(), speaks) {
                (Some("initialize"), Speaks::Handshake) => answer(
                    "result",
                    &json!({"protocolVersion": "2025-11-25", "capabilities": capabilities}),
                ),
                (Some("initialize"), Speaks::Stateless) => {
                    let error = json!({"code": -32022, "message": "No.", "data": {"supported": ["2026-07-28"]}});
                    (StatusCode::BAD_REQUEST, answer("error", &error)).into_response()
                }
                (Some("server/discover"), Speaks::Stateless) => answer(
                    "result",
                    &json!({"supportedVersions": ["2026-07-28"], "capabilities": capabilities}),
                ),
                (Some("server/discover"), Speaks::Handshake) => {
                    StatusCode::BAD_REQUEST.into_response()
                }
                (Some("tools/list"), _) => answer("result", &format!(r#"{{"tools":{tools}}}"#)),
                (Some("ping"), _) => answer("result", &"{}"),
                (Some("notifications/initialized"), _) => StatusCode::ACCEPTED.into_response(),
                _ => stream(seen, &hand_over),
            }
        });
        Self {
            server: server.await,
            posted: posted.into(),
        }
    }

    /// Its table under the name `peer`, followed by these lines.
    pub(super) fn table(&self, lines: &str) -> String {
        format!("[mcp.peer]\nurl = '{}/mcp'\n{lines}\n", self.server.url)
    }

    pub(super) async fn next(&self) -> Posted {
        self.posted.lock().await.recv().await.unwrap()
    }

    /// How many calls it has been sent.
    pub(super) fn calls(&self) -> usize {
        let posts = self
            .server
            .requests()
            .into_iter()
            .filter(|seen| seen.method == Method::POST);
        posts
            .filter(|seen| seen.json()["method"] == "tools/call")
            .count()
    }
}

fn stream(seen: Seen, hand_over: &mpsc::UnboundedSender<Posted>) -> Response {
    let message = seen.json();
    let (events, mut written) = mpsc::unbounded_channel();
    let _ = hand_over.send(Posted { seen, events });
    if message.get("id").is_none() || message.get("method").is_none() {
        return StatusCode::ACCEPTED.into_response();
    }
    let events = futures_util::stream::poll_fn(move |context| {
        written
            .poll_recv(context)
            .map(|event| event.map(Ok::<_, Infallible>))
    });
    (
        [("content-type", "text/event-stream")],
        Body::from_stream(events),
    )
        .into_response()
}
