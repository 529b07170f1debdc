//! The version of 2026-07-28, on both sides.

use std::time::Duration;

use toolgate::journal::Role;
use toolgate::mcp::{self, Server};
use toolgate::prelude::*;

use super::peer::tool;
use super::puppet::{Puppet, Speaks};
use super::wire::{Wire, stateless, text_of};
use super::{ALLOW_READS, TOKEN, http_client, proxy, runner};
use crate::durable::waiting::until;
use crate::support::{lookup, refund};

const PAY: &str = "tools.pay.side_effects = ['payment']";

async fn bank(speaks: Speaks) -> (Puppet, Runner) {
    let mut pay = tool("pay");
    pay["inputSchema"]["properties"]["to"] = json!({"type": "string", "x-mcp-header": "To"});
    let puppet = Puppet::start(speaks, json!([pay])).await;
    let (runner, _) = runner(&format!("default = 'allow'\n{}", puppet.table(PAY))).await;
    (puppet, runner)
}

fn payment() -> Value {
    json!({"name": "pay", "arguments": {"to": "Zoë"}})
}

fn post(url: &str, token: &str, method: &str, params: Value) -> reqwest::RequestBuilder {
    let mut request = http_client().post(url).bearer_auth(token);
    if let Some(name) = params["name"].as_str() {
        request = request.header("mcp-name", name);
    }
    let message = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": stateless(params)});
    request
        .header("mcp-protocol-version", "2026-07-28")
        .header("mcp-method", method)
        .json(&message)
}

async fn result_of(request: reqwest::RequestBuilder) -> Value {
    request.send().await.unwrap().json::<Value>().await.unwrap()["result"].take()
}

#[tokio::test]
async fn a_client_needs_no_handshake_and_is_told_of_a_version_that_is_not_spoken() {
    let (runner, _) = runner(ALLOW_READS).await;
    let mut wire = Wire::open(Server::new(&runner, "shop", tools![lookup]).await.unwrap());
    let found = wire.ask("server/discover", stateless(json!({}))).await;
    assert!(
        found["supportedVersions"]
            .as_array()
            .unwrap()
            .contains(&json!("2026-07-28"))
    );
    let listed = wire.ask("tools/list", stateless(json!({}))).await;
    assert_eq!(
        [
            &listed["resultType"],
            &listed["cacheScope"],
            &listed["tools"][0]["name"]
        ],
        ["complete", "private", "lookup"]
    );

    wire.send(
        "tools/list",
        json!({"_meta": {"io.modelcontextprotocol/protocolVersion": "2031-01-01"}}),
    )
    .await;
    let error = wire.response().await["error"].take();
    assert_eq!(
        (&error["code"], &error["data"]["supported"]),
        (&json!(-32022), &found["supportedVersions"])
    );
}

#[tokio::test]
async fn a_deferred_call_has_its_client_come_back_until_it_is_approved_or_has_waited_enough() {
    let (runner, effects) = runner("[[rule]]\ntools = ['refund']\nverdict = 'defer'").await;
    let mut wire = Wire::open(Server::new(&runner, "shop", tools![refund]).await.unwrap());
    let call = stateless(json!({"name": "refund", "arguments": {"order": "A-1", "amount": 5}}));
    let mut last = call.clone();
    last["requestState"] = "waiting:7".into();
    wire.send("tools/call", &call).await;
    wire.send("tools/call", &last).await;
    // A client that can be asked for nothing may not know what to do with `input_required`.
    let mut plain = call.clone();
    plain["_meta"]["io.modelcontextprotocol/clientCapabilities"] = json!({});
    wire.send("tools/call", &plain).await;
    let mut results = [
        wire.result().await,
        wire.result().await,
        wire.result().await,
    ];
    results.sort_by_key(|result| result["resultType"] == "complete");
    assert_eq!(results[0]["resultType"], "input_required");
    assert!(
        results[1..]
            .iter()
            .all(|result| text_of(result).starts_with("DEFER"))
            && effects.all().is_empty()
    );

    runner
        .approve(runner.pending().await.unwrap()[0].id, "ann")
        .await
        .unwrap();
    let mut again = call;
    again["requestState"] = results[0]["requestState"].take();
    assert_eq!(text_of(&wire.ask("tools/call", again).await), "refunded 5");
    assert_eq!(effects.all().len(), 1);
}

#[tokio::test]
async fn the_rounds_of_a_stateless_server_are_one_call_for_a_client_of_any_version() {
    let (puppet, runner) = bank(Speaks::Stateless).await;
    let mut wire = Wire::with_a_user(proxy(&runner, "peer").await).await;
    wire.send("tools/call", payment()).await;
    let first = puppet.next().await;
    let headers = [
        "mcp-protocol-version",
        "mcp-method",
        "mcp-name",
        "mcp-param-to",
    ]
    .map(|name| first.seen.header(name).unwrap());
    assert_eq!(
        headers,
        ["2026-07-28", "tools/call", "pay", "=?base64?Wm/Dqw==?="]
    );
    let question = json!({"method": "elicitation/create", "params": {"message": "Sure?"}});
    first.reply(json!({"resultType": "input_required", "inputRequests": {"sure": question}, "requestState": "theirs"}));

    let asked = wire.next().await;
    assert_eq!(asked["params"]["message"], "Sure?");
    wire.write(json!({"jsonrpc": "2.0", "id": asked["id"], "result": {"action": "accept"}}))
        .await;
    let second = puppet.next().await;
    let params = second.seen.json()["params"].take();
    assert_eq!(
        [
            &params["arguments"],
            &params["inputResponses"],
            &params["requestState"]
        ],
        [
            &payment()["arguments"],
            &json!({"sure": {"action": "accept"}}),
            &json!("theirs")
        ]
    );
    second.say("paid");
    assert_eq!(text_of(&wire.result().await), "paid");
    wire.hang_up().await;
    assert_eq!(
        super::record_of_the_session(&runner)
            .await
            .matches(r#"{"began":"#)
            .count(),
        1
    );
}

#[tokio::test]
async fn an_older_servers_question_reaches_a_stateless_client_in_a_round_of_the_same_call() {
    let (puppet, runner) = bank(Speaks::Handshake).await;
    let listener = proxy(&runner, "peer").await.listen(0, TOKEN).await.unwrap();
    let url = listener.url();
    tokio::spawn(listener.serve());
    let first = tokio::spawn(result_of(post(&url, TOKEN, "tools/call", payment())));
    let call = puppet.next().await;
    assert_eq!(call.seen.json()["params"], payment());
    call.emit(json!({"jsonrpc": "2.0", "id": "q", "method": "elicitation/create", "params": {"message": "Sure?"}}));

    let round = first.await.unwrap();
    let (key, question) = round["inputRequests"]
        .as_object()
        .unwrap()
        .iter()
        .next()
        .unwrap();
    assert_eq!(question["params"]["message"], "Sure?");
    let mut again = payment();
    again["requestState"] = round["requestState"].clone();
    again["inputResponses"] = json!({key: {"action": "decline"}});
    let second = tokio::spawn(result_of(post(&url, TOKEN, "tools/call", again.clone())));
    assert_eq!(
        puppet.next().await.seen.json()["result"],
        json!({"action": "decline"})
    );
    call.say("not paid");
    assert_eq!(text_of(&second.await.unwrap()), "not paid");

    let replayed = post(&url, TOKEN, "tools/call", again)
        .send()
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    assert!(
        replayed.contains("has been used") && puppet.calls() == 1,
        "{replayed}"
    );
}

#[tokio::test]
async fn a_call_that_is_sent_again_after_its_stream_broke_runs_once() {
    for has_ended_first in [false, true] {
        let (puppet, runner) = bank(Speaks::Stateless).await;
        let listener = proxy(&runner, "peer").await.listen(0, TOKEN).await.unwrap();
        let url = listener.url();
        tokio::spawn(listener.serve());
        let broken = tokio::spawn(post(&url, TOKEN, "tools/call", payment()).send());
        let call = puppet.next().await;
        broken.abort();
        let _ = broken.await;
        // The server has seen the stream end by the time that it has answered a later request.
        result_of(post(&url, TOKEN, "server/discover", json!({}))).await;

        let again = result_of(post(&url, TOKEN, "tools/call", payment()));
        let result = if has_ended_first {
            call.say("paid");
            let has_result = async || {
                super::record_of_the_session(&runner)
                    .await
                    .contains("undelivered")
            };
            until("the call has its result", has_result).await;
            again.await
        } else {
            let again = tokio::spawn(again);
            result_of(post(&url, TOKEN, "server/discover", json!({}))).await;
            call.say("paid");
            again.await.unwrap()
        };
        assert_eq!((text_of(&result), puppet.calls()), ("paid", 1));
    }
}

#[tokio::test]
async fn each_token_has_a_session_of_its_own_and_headers_must_say_what_the_body_does() {
    let rule = "[[rule]]\ntools = ['refund']\nwhen = '!run.tainted'\nverdict = 'allow'\n";
    let (runner, effects) = runner(&format!("{rule}{ALLOW_READS}")).await;
    let store = runner.store();
    let ann = store.add_token("ann", Role::Check).await.unwrap();
    let bob = store
        .for_tenant("acme")
        .add_token("bob", Role::Check)
        .await
        .unwrap();
    let viewer = store.add_token("viewer", Role::Viewer).await.unwrap();
    let server = Server::new(&runner, "shop", tools![lookup, refund])
        .await
        .unwrap();
    let listener = server
        .approval_wait(Duration::ZERO)
        .listen_with_store_tokens(0)
        .await
        .unwrap();
    let url = listener.url();
    tokio::spawn(listener.serve());
    let look = json!({"name": "lookup", "arguments": {"order": "A-1"}});
    let pay = json!({"name": "refund", "arguments": {"order": "A-1", "amount": 5}});

    assert_eq!(
        post(&url, &viewer, "tools/call", look.clone())
            .send()
            .await
            .unwrap()
            .status(),
        401
    );
    let mut disguised = post(&url, &ann, "tools/call", pay.clone()).build().unwrap();
    disguised
        .headers_mut()
        .insert("mcp-name", "lookup".parse().unwrap());
    assert_eq!(
        http_client().execute(disguised).await.unwrap().status(),
        400
    );
    result_of(post(&url, &ann, "tools/call", look)).await;
    assert!(
        text_of(&result_of(post(&url, &ann, "tools/call", pay.clone())).await).starts_with("DENY")
    );
    assert_eq!(
        text_of(&result_of(post(&url, &bob, "tools/call", pay)).await),
        "refunded 5"
    );
    assert_eq!(effects.all(), ["lookup A-1", "refund A-1 5"]);

    let sessions = mcp::sessions(&runner).await.unwrap();
    let keys: Vec<_> = sessions
        .iter()
        .map(|session| (session.tenant.as_deref(), &*session.key))
        .collect();
    assert_eq!(
        keys,
        [(None, "mcp:token:ann"), (Some("acme"), "mcp:token:bob")]
    );
}

#[cfg(unix)]
#[tokio::test]
async fn a_subscription_hears_of_a_change() {
    let script = json!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mcp/server.sh"));
    let (runner, _) = runner(&format!(
        "[mcp.sh]\ncommand = ['sh', {script}]\ntools.change.side_effects = []\n{ALLOW_READS}"
    ))
    .await;
    let mut wire = Wire::to(proxy(&runner, "sh").await).await;
    let wanted = json!({"notifications": {"toolsListChanged": true, "promptsListChanged": true}});
    let id = wire.send("subscriptions/listen", stateless(wanted)).await;
    assert_eq!(
        wire.next().await["params"]["notifications"],
        json!({"toolsListChanged": true})
    );
    wire.send_call("change", json!({})).await;
    while wire.next().await["params"]["_meta"]["io.modelcontextprotocol/subscriptionId"] != id {}
}

#[tokio::test]
async fn a_call_whose_client_closes_in_the_middle_of_the_result_runs_once() {
    let receipt = "x".repeat(2 << 20);
    for is_a_stream in [false, true] {
        let (puppet, runner) = bank(Speaks::Stateless).await;
        let listener = proxy(&runner, "peer").await.listen(0, TOKEN).await.unwrap();
        let url = listener.url();
        tokio::spawn(listener.serve());
        let mut params = payment();
        params["_meta"]["progressToken"] = 1.into();
        let broken = tokio::spawn(post(&url, TOKEN, "tools/call", params).send());
        let call = puppet.next().await;
        if is_a_stream {
            let params = json!({"progressToken": 1, "progress": 1});
            call.emit(
                json!({"jsonrpc": "2.0", "method": "notifications/progress", "params": params}),
            );
        }
        call.say(&receipt);
        let mut broken = broken.await.unwrap().unwrap();
        while !broken.chunk().await.unwrap().unwrap().ends_with(b"xx") {}

        // The repeat comes before the server can know that the first stream is over.
        let again = tokio::spawn(result_of(post(&url, TOKEN, "tools/call", payment())));
        result_of(post(&url, TOKEN, "server/discover", json!({}))).await;
        drop(broken);
        tokio::select! {
            result = again => assert!(text_of(&result.unwrap()) == receipt),
            _ = puppet.next() => panic!("it was paid twice"),
        }
        // The client has had that result, so it means the next one.
        let next = tokio::spawn(result_of(post(&url, TOKEN, "tools/call", payment())));
        puppet.next().await.say("the second");
        assert_eq!(text_of(&next.await.unwrap()), "the second");
    }
}

#[tokio::test]
async fn a_result_that_comes_while_a_round_is_open_is_kept_for_the_repeat() {
    let (puppet, runner) = bank(Speaks::Handshake).await;
    let mut wire = Wire::open(proxy(&runner, "peer").await);
    wire.send("tools/call", stateless(payment())).await;
    let call = puppet.next().await;
    call.emit(json!({"jsonrpc": "2.0", "id": "q", "method": "elicitation/create", "params": {"message": "Sure?"}}));
    assert_eq!(wire.result().await["resultType"], "input_required");
    call.say("paid");
    let again = wire.send("tools/call", stateless(payment())).await;
    let response = wire.response().await;
    assert_eq!(
        (
            &response["id"],
            text_of(&response["result"]),
            puppet.calls()
        ),
        (&json!(again), "paid", 1)
    );
}
