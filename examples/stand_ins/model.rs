//! A scripted model behind the Chat Completions protocol.

use axum::routing::post;
use axum::{Json, Router};
use serde::Deserialize;
use toolgate::prelude::*;

use super::StandIn;

/// What the model does next.
pub(crate) enum Turn {
    Call(&'static str, Value),
    Say(String),
}

#[derive(Deserialize)]
struct Request {
    messages: Vec<Said>,
}

#[derive(Deserialize)]
struct Said {
    role: String,
    #[serde(default)]
    content: String,
}

/// Picks a turn from the user's latest message and the tool results since.
pub(crate) trait Script: Fn(&str, &[&str]) -> Turn + Clone + Send + Sync + 'static {}

impl<F: Fn(&str, &[&str]) -> Turn + Clone + Send + Sync + 'static> Script for F {}

/// A model that plays a script.
pub(crate) async fn scripted(script: impl Script) -> anyhow::Result<ChatCompletions> {
    Ok(scripted_at(script).await?.0)
}

/// The same, with its base URL.
pub(crate) async fn scripted_at(script: impl Script) -> anyhow::Result<(ChatCompletions, String)> {
    let answer = move |Json(request): Json<Request>| async move {
        let mut latest =
            request.messages.iter().skip(request.messages.iter().rposition(|said| said.role == "user").unwrap_or(0));
        let prompt = latest.next().map_or("", |said| &said.content);
        let results: Vec<_> = latest.filter(|said| said.role == "tool").map(|said| &*said.content).collect();
        let (message, finish_reason) = match script(prompt, &results) {
            Turn::Say(text) => (json!({"role": "assistant", "content": text}), "stop"),
            Turn::Call(name, arguments) => {
                let function = json!({"name": name, "arguments": arguments.to_string()});
                let call = json!({"id": format!("scripted_{}", request.messages.len()), "type": "function", "function": function});
                (json!({"role": "assistant", "tool_calls": [call]}), "tool_calls")
            }
        };
        Json(json!({"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}))
    };
    let server = StandIn::serve(Router::new().route("/stand-in/chat/completions", post(answer))).await?;
    let url = format!("{}/stand-in", server.url);
    Ok((ChatCompletions::new(&url, "scripted-stand-in")?, url))
}
