//! A client that shows exactly what a server sends.

use std::collections::HashMap;

use serde_json::value::RawValue;
use tokio::io::{AsyncBufReadExt as _, AsyncWriteExt as _, BufReader, DuplexStream, Lines};
use tokio::task::JoinHandle;
use toolgate::mcp::{McpError, Server};
use toolgate::prelude::*;

pub(super) struct Wire {
    input: DuplexStream,
    output: Lines<BufReader<DuplexStream>>,
    serving: JoinHandle<Result<(), McpError>>,
    sent: u64,
    pub(super) greeting: Value,
}

pub(super) fn hello() -> Value {
    json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "0"}})
}

/// These parameters, as a client of the stateless version sends them. It can ask its user.
pub(super) fn stateless(mut params: Value) -> Value {
    params["_meta"]["io.modelcontextprotocol/protocolVersion"] = "2026-07-28".into();
    params["_meta"]["io.modelcontextprotocol/clientCapabilities"] = json!({"elicitation": {}});
    params
}

/// The text of a member of a JSON object.
pub(super) fn member(object: &str, key: &str) -> String {
    let members: HashMap<String, &RawValue> = serde_json::from_str(object).unwrap();
    members
        .get(key)
        .unwrap_or_else(|| panic!("no {key} in {object}"))
        .get()
        .to_owned()
}

pub(super) fn text_of(result: &Value) -> &str {
    result["content"][0]["text"]
        .as_str()
        .unwrap_or_else(|| panic!("no text in {result}"))
}

impl Wire {
    /// With no handshake.
    pub(super) fn open(server: Server) -> Self {
        let (input, theirs_in) = tokio::io::duplex(1 << 16);
        let (output, theirs_out) = tokio::io::duplex(1 << 16);
        Self {
            input,
            output: BufReader::new(output).lines(),
            serving: tokio::spawn(server.serve(theirs_in, theirs_out)),
            sent: 0,
            greeting: Value::Null,
        }
    }

    pub(super) async fn to(server: Server) -> Self {
        Self::open(server).greet(hello()).await
    }

    /// As a client that can ask its user.
    pub(super) async fn with_a_user(server: Server) -> Self {
        let mut hello = hello();
        hello["capabilities"]["elicitation"] = json!({});
        Self::open(server).greet(hello).await
    }

    async fn greet(mut self, hello: Value) -> Self {
        self.greeting = self.ask("initialize", hello).await;
        self.write(json!({"jsonrpc": "2.0", "method": "notifications/initialized"}))
            .await;
        self
    }

    pub(super) async fn write(&mut self, message: impl std::fmt::Display) {
        self.input
            .write_all(format!("{message}\n").as_bytes())
            .await
            .unwrap();
    }

    /// Returns the request's id.
    pub(super) async fn send(&mut self, method: &str, params: impl std::fmt::Display) -> u64 {
        self.sent += 1;
        let id = self.sent;
        self.write(format!(
            r#"{{"jsonrpc":"2.0","id":{id},"method":"{method}","params":{params}}}"#
        ))
        .await;
        id
    }

    pub(super) async fn send_call(&mut self, tool: &str, args: Value) -> u64 {
        self.send("tools/call", json!({"name": tool, "arguments": args}))
            .await
    }

    /// Returns once the server has read it.
    pub(super) async fn cancel(&mut self, id: u64) {
        self.write(json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}})).await;
        assert_eq!(self.ask("ping", json!({})).await, json!({}));
    }

    pub(super) async fn next_line(&mut self) -> String {
        self.output.next_line().await.unwrap().unwrap()
    }

    pub(super) async fn next(&mut self) -> Value {
        serde_json::from_str(&self.next_line().await).unwrap()
    }

    /// The next response, past any notifications.
    pub(super) async fn response(&mut self) -> Value {
        loop {
            let message = self.next().await;
            if message.get("method").is_none() {
                return message;
            }
        }
    }

    pub(super) async fn result(&mut self) -> Value {
        let mut response = self.response().await;
        assert!(response.get("error").is_none(), "{response}");
        response["result"].take()
    }

    pub(super) async fn ask(&mut self, method: &str, params: Value) -> Value {
        self.send(method, params).await;
        self.result().await
    }

    /// The message of a request's error.
    pub(super) async fn error(&mut self, method: &str, params: Value) -> String {
        self.send(method, params).await;
        let response = self.response().await;
        response["error"]["message"]
            .as_str()
            .unwrap_or_else(|| panic!("no error: {response}"))
            .to_owned()
    }

    pub(super) async fn call(&mut self, tool: &str, args: Value) -> Value {
        self.send_call(tool, args).await;
        self.result().await
    }

    /// The text of a call's result, which must be an error.
    pub(super) async fn refused(&mut self, tool: &str, args: Value) -> String {
        let result = self.call(tool, args).await;
        assert_eq!(result["isError"], true, "{result}");
        text_of(&result).to_owned()
    }

    pub(super) async fn tool_names(&mut self) -> Vec<String> {
        let listed = self.ask("tools/list", json!({})).await;
        let tools = listed["tools"].as_array().unwrap();
        tools
            .iter()
            .map(|tool| tool["name"].as_str().unwrap().to_owned())
            .collect()
    }

    /// Closes its end, and returns what waits for the server to finish.
    pub(super) fn leave(self) -> impl Future<Output = ()> {
        let Self {
            output, serving, ..
        } = self;
        async move {
            serving.await.unwrap().unwrap();
            drop(output);
        }
    }

    /// Closes both of its ends once a message has begun to come.
    pub(super) async fn break_off_in_a_line(mut self) {
        self.output.get_mut().fill_buf().await.unwrap();
    }

    pub(super) async fn hang_up(self) {
        self.leave().await;
    }
}
