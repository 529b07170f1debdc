//! A scripted Chat Completions server. The path says how many calls it asks for, and how it answers.

use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path};
use axum::serve::ListenerExt as _;
use serde_json::{Value, json};

const ARGUMENTS: &str = r#"{"path":"/orders/2027","limit":25,"weight":0.5,"archived":false}"#;

pub fn answer(turns: usize, chunks: usize) -> String {
    if chunks == 0 {
        format!("Updated {turns} records.")
    } else {
        "word ".repeat(chunks)
    }
}

/// Starts the server, and returns its origin.
pub async fn start() -> std::io::Result<String> {
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let listener = socket.listen(4096)?;
    let origin = format!("http://{}", listener.local_addr()?);
    let app = axum::Router::new().route(
        "/{turns}/{chunks}/{delay}/chat/completions",
        axum::routing::post(complete),
    );
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    tokio::spawn(async { axum::serve(listener, app.layer(DefaultBodyLimit::disable())).await });
    Ok(origin)
}

async fn complete(
    Path((turns, chunks, delay)): Path<(usize, usize, u64)>,
    body: Bytes,
) -> ([(&'static str, &'static str); 1], String) {
    if delay > 0 {
        tokio::time::sleep(Duration::from_millis(delay)).await;
    }
    let envelope = |object: &str, choice: Value| json!({"id": "chatcmpl-1", "object": object, "created": 1_800_000_000, "model": "scripted", "choices": [choice]});
    if chunks > 0 {
        let event = |delta: Value, finish: Value| {
            format!(
                "data: {}\n\n",
                envelope(
                    "chat.completion.chunk",
                    json!({"index": 0, "delta": delta, "finish_reason": finish})
                )
            )
        };
        let words = event(json!({"content": "word "}), Value::Null).repeat(chunks);
        let events = [
            event(json!({"role": "assistant"}), Value::Null),
            words,
            event(json!({}), "stop".into()),
            "data: [DONE]\n\n".into(),
        ];
        return ([("content-type", "text/event-stream")], events.concat());
    }
    let done = memchr::memmem::find_iter(&body, "\"tool_call_id\"").count();
    let call = json!({"id": format!("call_{done}"), "type": "function", "function": {"name": format!("tool_{}", done % crate::TOOLS), "arguments": ARGUMENTS}});
    let (message, finish) = match done < turns {
        true => (
            json!({"role": "assistant", "content": null, "tool_calls": [call]}),
            "tool_calls",
        ),
        false => (
            json!({"role": "assistant", "content": answer(done, 0)}),
            "stop",
        ),
    };
    let mut reply = envelope(
        "chat.completion",
        json!({"index": 0, "message": message, "finish_reason": finish}),
    );
    reply["usage"] = json!({"prompt_tokens": 900, "completion_tokens": 30, "total_tokens": 930});
    ([("content-type", "application/json")], reply.to_string())
}
