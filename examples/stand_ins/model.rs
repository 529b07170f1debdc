//! A scripted model behind the Responses protocol.

use axum::routing::post;
use axum::{Json, Router};
use serde::Deserialize;
use toolgate::Model;
use toolgate::prelude::*;

use super::StandIn;

/// What the model does next.
pub(crate) enum Turn {
    Call(&'static str, Value),
    Say(String),
}

#[derive(Deserialize)]
struct Request {
    input: Vec<Item>,
}

/// A message has a role and content, and a call's result has an output.
#[derive(Deserialize)]
struct Item {
    role: Option<String>,
    #[serde(default)]
    content: Value,
    output: Option<String>,
}

/// Picks a turn from the user's latest message and the tool results since.
pub(crate) trait Script: Fn(&str, &[&str]) -> Turn + Clone + Send + Sync + 'static {}

impl<F: Fn(&str, &[&str]) -> Turn + Clone + Send + Sync + 'static> Script for F {}

/// A model that plays a script.
pub(crate) async fn scripted(script: impl Script) -> anyhow::Result<Box<dyn Model>> {
    let answer = move |Json(Request { input }): Json<Request>| async move {
        let latest = &input[input
            .iter()
            .rposition(|item| item.role.as_deref() == Some("user"))
            .unwrap_or(0)..];
        let prompt = latest
            .first()
            .and_then(|item| item.content.as_str())
            .unwrap_or_default();
        let results: Vec<_> = latest
            .iter()
            .filter_map(|item| item.output.as_deref())
            .collect();
        let item = match script(prompt, &results) {
            Turn::Say(text) => {
                json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]})
            }
            Turn::Call(name, arguments) => {
                let id = format!("scripted_{}", input.len());
                json!({"type": "function_call", "call_id": id, "name": name, "arguments": arguments.to_string()})
            }
        };
        Json(json!({"status": "completed", "output": [item]}))
    };
    let server = StandIn::serve(Router::new().route("/stand-in/responses", post(answer))).await?;
    Ok(Box::new(Responses::new(
        &format!("{}/stand-in", server.url),
        "scripted-stand-in",
    )?))
}
