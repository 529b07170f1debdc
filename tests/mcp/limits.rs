//! The limits of MCP in docs/limits.md, each at its value and just past it.

use std::num::NonZeroU16;
use std::time::Duration;

use anyhow::ensure;
use toolgate::mcp::{Client, Listener, Server};
use toolgate::prelude::*;

use super::peer::{Peer, tool};
use super::puppet::{Puppet, Speaks};
use super::wire::{Wire, hello, text_of};
use super::{ALLOW_READS, TOKEN, http_client, runner};
use crate::limits::{holds, x};
use crate::support::{lookup, refund};

async fn shop(runner: &Runner) -> Server {
    Server::new(runner, "shop", tools![lookup, refund])
        .await
        .unwrap()
        .approval_wait(Duration::ZERO)
}

fn serve(listener: Listener) -> String {
    let url = listener.url();
    tokio::spawn(listener.serve());
    url
}

/// Opens a session with a message of this many bytes.
async fn initialize(http: &reqwest::Client, url: &str, bytes: usize) -> anyhow::Result<()> {
    let message =
        json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello()}).to_string();
    let request = http
        .post(url)
        .bearer_auth(TOKEN)
        .header("accept", "application/json, text/event-stream");
    let padding = " ".repeat(bytes - message.len());
    let answer = request
        .header("content-type", "application/json")
        .body(message + &padding)
        .send()
        .await?;
    let status = answer.status();
    let text = answer.text().await?;
    ensure!(status.is_success(), "{status}: {text}");
    Ok(())
}

#[tokio::test]
async fn a_servers_list_of_tools_is_limited() {
    let list = async |tools: Vec<Value>, page: usize| {
        let peer = Peer::start(&[]).await;
        peer.restock(tools, page);
        Ok(Client::connect(&runner(&peer.table("peer", "")).await.0)
            .await
            .map(drop)?)
    };
    let many = |count| (0..count).map(|n| tool(&format!("t{n}"))).collect();
    holds(1000, "1000 tools", async |n| list(many(n), n).await).await;
    holds(100, "100 pages", async |n| list(many(n), 1).await).await;
    holds(128, "128 bytes", async |n| {
        let peer = Peer::start(&[&x(n)]).await;
        let (runner, _) = runner(&peer.table("peer", "")).await;
        let mut wire = Wire::to(super::proxy(&runner, "peer").await).await;
        let told = wire.refused(&x(64), json!({})).await;
        ensure!(told.starts_with("DEFER"), "{told}");
        Ok(())
    })
    .await;
    let large = |n: usize| json!({"name": "a", "description": x(n - 61), "inputSchema": {"type": "object"}});
    holds(8 << 20, "8388608 bytes", async |n| {
        list(vec![large(n)], 1).await
    })
    .await;
}

#[tokio::test]
async fn the_listener_limits_messages_sessions_and_connections() {
    let (runner, _) = runner(ALLOW_READS).await;
    let (http, listen) = (http_client(), async || {
        shop(&runner).await.listen(0, TOKEN).await.unwrap()
    });
    let url = serve(listen().await);
    holds(4 << 20, "4194304", async |n| {
        initialize(&http, &url, n).await
    })
    .await;
    for _ in 1..1000 {
        initialize(&http, &url, 200).await.unwrap();
    }
    assert!(
        initialize(&http, &url, 200)
            .await
            .unwrap_err()
            .to_string()
            .contains("limit of 1000 sessions")
    );

    let url = serve(listen().await.max_connections(NonZeroU16::MIN));
    let _held = tokio::net::TcpStream::connect(&url["http://".len()..url.len() - "/mcp".len()])
        .await
        .unwrap();
    assert!(
        initialize(&http, &url, 200)
            .await
            .unwrap_err()
            .to_string()
            .contains("limit of open connections, 1")
    );
}

#[tokio::test]
async fn a_line_past_the_limit_runs_nothing_and_the_connection_goes_on() {
    let (runner, effects) = runner(ALLOW_READS).await;
    let mut wire = Wire::to(shop(&runner).await).await;
    wire.send(
        "tools/call",
        json!({"name": "lookup", "arguments": {"order": x(16 << 20)}}),
    )
    .await;
    let answer = wire.next().await;
    assert!(
        answer["id"] == 2 && answer.to_string().contains("16777216 bytes"),
        "{answer}"
    );
    wire.call("lookup", json!({"order": "A"})).await;
    assert_eq!(effects.all(), ["lookup A"]);
}

#[tokio::test]
async fn waiting_calls_are_limited() {
    let (runner, effects) = runner("default = 'defer'").await;
    let mut wire = Wire::to(shop(&runner).await).await;
    for amount in 1..=1001 {
        let told = wire
            .refused("refund", json!({"order": "A", "amount": amount}))
            .await;
        assert_eq!(
            told.contains("1000 calls of this session wait"),
            amount > 1000,
            "{told}"
        );
    }
    assert_eq!(
        (runner.pending().await.unwrap().len(), effects.all().len()),
        (1000, 0)
    );
}

#[tokio::test]
async fn the_name_of_whoever_accepts_a_change_is_limited() {
    let store = Store::memory().unwrap();
    for version in [1, 2] {
        store
            .pin_tools("peer", vec![("look".into(), json!(version))])
            .await
            .unwrap();
    }
    let digest = store.changed_tools().await.unwrap()[0].digest;
    holds(256, "256 bytes", async |n| {
        Ok(store
            .accept_tool("peer", "look", digest, &x(n))
            .await
            .map(drop)?)
    })
    .await;
}

#[tokio::test]
async fn a_remote_servers_answer_past_the_limit_does_not_reach_the_model() {
    let peer = Peer::answering(&["look"], |_, _| {
        Some(json!({"content": [{"type": "text", "text": x(32 << 20)}]}))
    })
    .await;
    let (runner, _) =
        runner(&(peer.table("peer", "tools.look.side_effects = []") + ALLOW_READS)).await;
    let (_, told) = super::play(
        &runner,
        &Client::connect(&runner).await.unwrap(),
        &[("look", json!({}))],
    )
    .await;
    assert!(
        told[0].len() < 1000 && told[0].contains("33554432"),
        "{:.1000}",
        told[0]
    );
}

#[tokio::test]
async fn a_requests_id_and_its_tools_name_are_limited() {
    let (runner, _) = runner(ALLOW_READS).await;
    let ask = async |id: String, tool: String, words: &str| {
        let mut wire = Wire::to(shop(&runner).await).await;
        let params = json!({"name": tool, "arguments": {"order": "A"}});
        wire.write(json!({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}))
            .await;
        let answer = wire.response().await.to_string();
        ensure!(!answer.contains(words), answer);
        Ok(())
    };
    // The limit is on the id as JSON, with its quotes.
    holds(512, "512 bytes", async |n| {
        ask(x(n - 2), "lookup".into(), "error").await
    })
    .await;
    holds(256, "256 bytes", async |n| ask(x(1), x(n), "bytes").await).await;
}

#[tokio::test]
async fn a_sessions_key_is_limited() {
    let (runner, _) = runner(ALLOW_READS).await;
    holds(500, "500 bytes", async |n| {
        let server = shop(&runner).await.session(x(n));
        Ok(server.listen(0, TOKEN).await.map(drop)?)
    })
    .await;
}

#[tokio::test]
async fn a_servers_rounds_are_limited() {
    holds(32, "32 times", async |rounds| {
        let puppet = Puppet::start(Speaks::Stateless, json!([tool("look")])).await;
        let (runner, _) =
            runner(&(puppet.table("tools.look.side_effects = []") + ALLOW_READS)).await;
        let mut wire = Wire::with_a_user(super::proxy(&runner, "peer").await).await;
        wire.send_call("look", json!({})).await;
        for _ in 1..rounds {
            let question = json!({"method": "elicitation/create", "params": {"message": "Sure?"}});
            let again =
                json!({"resultType": "input_required", "inputRequests": {"sure": question}});
            puppet.next().await.reply(again);
            let id = wire.next().await["id"].take();
            wire.write(json!({"jsonrpc": "2.0", "id": id, "result": {"action": "accept"}}))
                .await;
        }
        let result = tokio::select! {
            result = wire.result() => result,
            posted = puppet.next() => {
                posted.say("done");
                wire.result().await
            }
        };
        assert_eq!(puppet.calls(), 32);
        ensure!(text_of(&result) == "done", "{result}");
        Ok(())
    })
    .await;
}
