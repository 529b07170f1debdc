//! A client that shows exactly what a server sends.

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

impl Wire {
    pub(super) async fn to(server: Server) -> Self {
        let ((input, theirs_in), (output, theirs_out)) =
            (tokio::io::duplex(1 << 20), tokio::io::duplex(1 << 20));
        let output = BufReader::new(output).lines();
        let serving = tokio::spawn(server.serve(theirs_in, theirs_out));
        let mut wire = Self {
            input,
            output,
            serving,
            sent: 0,
            greeting: Value::Null,
        };
        wire.greeting = wire.ask("initialize", hello()).await;
        wire.write(json!({"jsonrpc": "2.0", "method": "notifications/initialized"}))
            .await;
        wire
    }

    async fn write(&mut self, message: Value) {
        self.input
            .write_all(format!("{message}\n").as_bytes())
            .await
            .unwrap();
    }

    pub(super) async fn send(&mut self, method: &str, params: Value) {
        self.sent += 1;
        self.write(json!({"jsonrpc": "2.0", "id": self.sent, "method": method, "params": params}))
            .await;
    }

    pub(super) async fn next(&mut self) -> Value {
        serde_json::from_str(&self.output.next_line().await.unwrap().unwrap()).unwrap()
    }

    /// The next result, past any notifications.
    pub(super) async fn result(&mut self) -> Value {
        loop {
            let mut message = self.next().await;
            assert!(message.get("error").is_none(), "{message}");
            if let Some(result) = message.get_mut("result") {
                return result.take();
            }
        }
    }

    pub(super) async fn ask(&mut self, method: &str, params: Value) -> Value {
        self.send(method, params).await;
        self.result().await
    }

    pub(super) async fn call(&mut self, tool: &str, args: Value) -> Value {
        self.ask("tools/call", json!({"name": tool, "arguments": args}))
            .await
    }

    /// The text of a call's result, which must be an error.
    pub(super) async fn refused(&mut self, tool: &str, args: Value) -> String {
        let result = self.call(tool, args).await;
        assert_eq!(result["isError"], true, "{result}");
        result["content"][0]["text"].as_str().unwrap().to_owned()
    }

    pub(super) async fn hang_up(self) {
        drop(self.input);
        self.serving.await.unwrap().unwrap();
    }
}
