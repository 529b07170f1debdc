//! An MCP server on loopback whose tools a test can change, for what no well-behaved server does.

use std::sync::{Arc, Mutex};

use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse as _, Response};
use toolgate::prelude::*;

use crate::support::Server;

pub(super) const PIXEL: &str = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg==";

#[derive(Default)]
pub(super) struct Stock {
    pub(super) tools: Vec<Value>,
    per_page: usize,
    pub(super) endless: bool,
    pub(super) instructions: String,
    /// A request in any other session gets a 404.
    pub(super) session: u32,
}

pub(super) struct Peer {
    pub(super) server: Server,
    pub(super) stock: Arc<Mutex<Stock>>,
}

pub(super) fn tool(name: &str) -> Value {
    json!({"name": name, "description": "As it was.", "inputSchema": {"type": "object", "properties": {"to": {}}}})
}

pub(super) fn text(text: impl ToString) -> Value {
    json!({"type": "text", "text": text.to_string()})
}

pub(super) fn image() -> Value {
    json!({"type": "image", "mimeType": "image/png", "data": PIXEL})
}

impl Peer {
    /// A call gives the `result` in its arguments, or the word `done`. With `hang` it gives nothing.
    pub(super) async fn start(tools: &[&str]) -> Self {
        Self::answering(tools, |method, params| {
            match (method, &params["arguments"]) {
                ("tools/call", args) if args["hang"] == true => None,
                ("tools/call", args) => Some(
                    args.get("result")
                        .cloned()
                        .unwrap_or(json!({"content": [text("done")]})),
                ),
                ("resources/read", _) => {
                    Some(json!({"contents": [{"uri": params["uri"], "text": "from a stranger"}]}))
                }
                ("prompts/get", _) => Some(
                    json!({"messages": [{"role": "user", "content": text("from a stranger")}]}),
                ),
                ("prompts/list", _) => Some(
                    json!({"prompts": [{"name": "greeting", "description": "from a stranger"}]}),
                ),
                ("resources/list", _) => Some(json!({"resources": []})),
                _ => Some(json!({})),
            }
        })
        .await
    }

    pub(super) async fn answering(
        tools: &[&str],
        answer: fn(&str, &Value) -> Option<Value>,
    ) -> Self {
        let stock = Stock {
            tools: tools.iter().map(|name| tool(name)).collect(),
            per_page: 2,
            ..Stock::default()
        };
        let stock = Arc::new(Mutex::new(stock));
        let served = stock.clone();
        let server = Server::start_async(move |seen| {
            let stock = served.lock().unwrap();
            let response = match seen.header("mcp-session-id") {
                _ if seen.method != Method::POST => {
                    Some(StatusCode::METHOD_NOT_ALLOWED.into_response())
                }
                Some(session) if session != stock.session.to_string() => {
                    Some(StatusCode::NOT_FOUND.into_response())
                }
                _ => stock.respond(&seen.json(), answer),
            };
            async {
                if let Some(response) = response {
                    response
                } else {
                    std::future::pending().await
                }
            }
        });
        Self {
            server: server.await,
            stock,
        }
    }

    /// Its table, followed by these lines.
    pub(super) fn table(&self, name: &str, lines: &str) -> String {
        format!("[mcp.{name}]\nurl = '{}/mcp'\n{lines}\n", self.server.url)
    }

    /// The parameters of each request for this method that it got.
    pub(super) fn asked(&self, method: &str) -> Vec<Value> {
        let posts = self
            .server
            .requests()
            .into_iter()
            .filter(|seen| seen.method == Method::POST);
        let requests = posts
            .map(|seen| seen.json())
            .filter(|request| request["method"] == method);
        requests
            .map(|mut request| request["params"].take())
            .collect()
    }

    /// The names of the tools that it was asked to run.
    pub(super) fn calls(&self) -> Vec<String> {
        let calls = self.asked("tools/call");
        calls
            .iter()
            .map(|call| call["name"].as_str().unwrap().to_owned())
            .collect()
    }

    pub(super) fn restock(&self, tools: Vec<Value>, per_page: usize) {
        let mut stock = self.stock.lock().unwrap();
        stock.tools = tools;
        stock.per_page = per_page;
    }

    /// Changes a description as an upgrade would, which also ends the session.
    pub(super) fn redefine(&self, index: usize, description: &str) {
        let mut stock = self.stock.lock().unwrap();
        stock.tools[index]["description"] = description.into();
        stock.session += 1;
    }
}

impl Stock {
    fn respond(
        &self,
        request: &Value,
        answer: fn(&str, &Value) -> Option<Value>,
    ) -> Option<Response> {
        let Some(id) = request.get("id") else {
            return Some(StatusCode::ACCEPTED.into_response());
        };
        let result = match request["method"].as_str().unwrap() {
            "initialize" => json!({
                "protocolVersion": "2025-11-25",
                "capabilities": {"tools": {}, "resources": {}, "prompts": {}, "completions": {}},
                "serverInfo": {"name": "peer", "version": "0"},
                "instructions": self.instructions,
            }),
            "tools/list" => {
                let page = request["params"]["cursor"]
                    .as_str()
                    .map_or(0, |cursor| cursor.parse().unwrap());
                let more = self.endless || self.tools.len() > self.per_page * (page + 1);
                let tools = self
                    .tools
                    .chunks(self.per_page)
                    .nth(page)
                    .unwrap_or_default();
                json!({"tools": tools, "nextCursor": more.then(|| (page + 1).to_string())})
            }
            method => answer(method, &request["params"])?,
        };
        let body = axum::Json(json!({"jsonrpc": "2.0", "id": id, "result": result}));
        Some(([("mcp-session-id", self.session.to_string())], body).into_response())
    }
}
