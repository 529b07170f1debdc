//! An MCP client calls a server that has only a guard.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt as _, AsyncWriteExt as _, BufReader, DuplexStream};
use toolgate::mcp::Server;
use toolgate::{Guard, Store};

use super::{Bodies, Call, Outcome, is_about_an_outcome, policy, refusal, tools};

struct Client(BufReader<DuplexStream>);

impl Client {
    async fn ask(&mut self, method: &str, params: Value) -> Value {
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        self.0
            .write_all(format!("{request}\n").as_bytes())
            .await
            .unwrap();
        let mut line = String::new();
        self.0.read_line(&mut line).await.unwrap();
        line.parse().unwrap()
    }
}

pub(super) async fn play(calls: &[Call], bodies: &Bodies) -> Vec<Outcome> {
    let builder = Guard::builder()
        .policy(policy().parse().unwrap())
        .store(Store::memory().unwrap());
    let guard = builder.build().await.unwrap();
    let server = Server::new(&guard, "shop", tools(bodies))
        .await
        .unwrap()
        .approval_wait(Duration::ZERO);
    let (ours, theirs) = tokio::io::duplex(1 << 16);
    let (input, output) = tokio::io::split(theirs);
    tokio::spawn(server.serve(input, output));
    let mut client = Client(BufReader::new(ours));
    let info = json!({"name": "test", "version": "0"});
    client
        .ask(
            "initialize",
            json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": info}),
        )
        .await;

    let mut outcomes = Vec::new();
    for call in calls {
        let mut success = Outcome::Ran;
        let started_before = bodies.all().len();
        outcomes.push(loop {
            let answer = client
                .ask(
                    "tools/call",
                    json!({"name": call.tool, "arguments": call.args}),
                )
                .await;
            let text = answer["result"]["content"][0]["text"].as_str().unwrap();
            match guard.pending().await.unwrap().first() {
                None if text == "done" => break success,
                None => break refusal(text),
                Some(pending) if is_about_an_outcome(pending) => {
                    break if bodies.all().len() > started_before {
                        Outcome::Unknown
                    } else {
                        Outcome::Held
                    };
                }
                Some(pending) => {
                    guard.approve(pending.id, "ann").await.unwrap();
                    success = Outcome::Approved;
                }
            }
        });
    }
    outcomes
}
