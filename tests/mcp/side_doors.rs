//! Resources, prompts and tools that come later pass the gates too, and one proxy serves several servers.

use std::time::Duration;

use toolgate::mcp::{Client, Server};
use toolgate::prelude::*;

use super::peer::{Peer, text, tool};
use super::wire::{Wire, text_of};
use super::{ALLOW_READS, proxy, runner};

const READABLE: &str =
    "tools.'resources/read'.side_effects = []\ntools.'prompts/get'.side_effects = []";

fn completion() -> Value {
    json!({"ref": {"type": "ref/resource", "uri": "file:///{path}"}, "argument": {"name": "path", "value": ""}})
}

#[tokio::test]
async fn a_resource_or_a_prompt_waits_for_a_person_until_it_is_labelled() {
    let peer = Peer::start(&["look"]).await;
    let (runner, _) = runner(&format!(
        "default = 'allow'\n{}{ALLOW_READS}",
        peer.table("peer", "")
    ))
    .await;
    let mut wire = Wire::to(proxy(&runner, "peer").await).await;
    for (method, params) in [
        ("resources/read", json!({"uri": "test://page"})),
        ("prompts/get", json!({"name": "greeting"})),
    ] {
        let told = wire.error(method, params.clone()).await;
        assert!(told.starts_with("DEFER") && told.contains(method), "{told}");
        assert!(peer.asked(method).is_empty());
        runner
            .approve(runner.pending().await.unwrap()[0].id, "ann")
            .await
            .unwrap();
        assert!(
            wire.ask(method, params.clone())
                .await
                .to_string()
                .contains("from a stranger")
        );
        assert_eq!(peer.asked(method), [params]);
    }
    assert_eq!(
        wire.ask("completion/complete", completion()).await,
        json!({"completion": {"values": []}})
    );
    assert!(peer.asked("completion/complete").is_empty());
    assert!(
        wire.refused("resources_read", json!({"uri": "test://page"}))
            .await
            .contains("no tool named")
    );
}

#[cfg(unix)]
#[tokio::test]
async fn a_rule_about_paths_reaches_a_resource_that_is_a_file() {
    let peer = Peer::start(&[]).await;
    let private = "[[rule]]\ntools = ['resources_read']\nwhen = 'under(args.path, \"/srv/private\")'\nverdict = 'deny'\n";
    let (runner, _) = runner(&(peer.table("peer", READABLE) + ALLOW_READS + private)).await;
    let mut wire = Wire::to(proxy(&runner, "peer").await).await;
    for (uri, words) in [
        ("file:///srv/private/a", "DENY"),
        ("file:///srv/%70rivate/a", "DENY"),
        ("file:///srv/public/..%2Fprivate/a", "DENY"),
        ("file:///srv/public/../private/a", "file:///WHOLE/PATH"),
        (
            "file:///srv/public/a#/../../private/a",
            "file:///WHOLE/PATH",
        ),
        ("file://srv/private/a", "file:///WHOLE/PATH"),
        ("test://has-no-path", "DENY"),
    ] {
        let told = wire
            .error(
                "resources/read",
                json!({"uri": uri, "path": "/srv/public/a"}),
            )
            .await;
        assert!(told.contains(words), "{uri}: {told}");
    }
    wire.ask(
        "resources/read",
        json!({"uri": "file:///srv/public/a b", "URI": "file:///srv/private/a"}),
    )
    .await;
    assert_eq!(
        peer.asked("resources/read"),
        [json!({"uri": "file:///srv/public/a b"})]
    );
}

#[tokio::test]
async fn a_tool_that_a_server_adds_later_is_shown_to_nobody_until_it_is_accepted() {
    let peer = Peer::start(&["look"]).await;
    let labels = "tools.look.side_effects = []\ntools.late.side_effects = []";
    let (runner, _) = runner(&(peer.table("peer", labels) + ALLOW_READS)).await;
    let mut wire = Wire::to(proxy(&runner, "peer").await).await;
    peer.stock.lock().unwrap().tools.push(tool("late"));

    assert_eq!(wire.tool_names().await, ["look"]);
    assert!(
        wire.refused("late", json!({}))
            .await
            .contains("toolgate mcp changes")
    );
    assert_eq!(
        Wire::to(proxy(&runner, "peer").await)
            .await
            .tool_names()
            .await,
        ["look"]
    );
    let client = Client::connect(&runner).await.unwrap();
    assert_eq!(client.tools().unwrap().definitions().unwrap().len(), 1);
    assert!(peer.calls().is_empty());

    let [change] = &runner.store().changed_tools().await.unwrap()[..] else {
        panic!("not one change")
    };
    assert_eq!((&*change.tool, &change.old), ("late", &Value::Null));
    runner
        .store()
        .accept_tool("peer", "late", change.digest, "ann")
        .await
        .unwrap();
    assert_eq!(
        wire.next().await["method"],
        "notifications/tools/list_changed"
    );
    assert_eq!(text_of(&wire.call("late", json!({})).await), "done");
}

#[tokio::test]
async fn one_proxy_serves_every_table_and_a_server_that_is_down_costs_only_its_own() {
    let first = Peer::start(&["search", "only_here"]).await;
    let second = Peer::answering(&["search"], |method, params| {
        Some(match method {
            "resources/list" => json!({"resources": [{"uri": "second://a", "name": "a"}]}),
            "resources/templates/list" => {
                json!({"resourceTemplates": [{"uriTemplate": "other://{id}", "name": "b"}]})
            }
            "prompts/list" => json!({"prompts": [{"name": "greeting"}]}),
            _ => json!({"content": [text("second")], "asked": params}),
        })
    })
    .await;
    let labels = format!("tools.search.side_effects = []\n{READABLE}");
    let tables = first.table("one", &labels)
        + &second.table("two", &labels)
        + "[mcp.down]\ncommand = ['./no-such-server']\n"
        + "[mcp.keyless]\ncommand = ['sh']\nsecret_env = ['NO_SUCH_VARIABLE']\n";
    let (runner, _) = runner(&(tables + ALLOW_READS)).await;
    let gateway = Server::gateway(&runner, runner.policy().mcp_servers())
        .await
        .unwrap();
    let mut wire = Wire::to(gateway.approval_wait(Duration::ZERO)).await;

    assert_eq!(
        wire.tool_names().await,
        ["one_search", "only_here", "two_search"]
    );
    assert_eq!(text_of(&wire.call("two_search", json!({})).await), "second");
    assert_eq!(
        (first.calls().len(), second.calls()),
        (0, vec!["search".to_owned()])
    );
    wire.refused("only_here", json!({})).await;
    assert_eq!(&*runner.pending().await.unwrap()[0].agent, "mcp:one");

    for uri in ["second://a", "second://unlisted", "other://7"] {
        assert_eq!(
            wire.ask("resources/read", json!({"uri": uri})).await["asked"]["uri"],
            uri
        );
    }
    assert!(
        wire.error("resources/read", json!({"uri": "nobody://a"}))
            .await
            .contains("no server")
    );
    let prompts = wire.ask("prompts/list", json!({})).await;
    assert_eq!(
        [0, 1].map(|place| &prompts["prompts"][place]["name"]),
        ["greeting", "two_greeting"]
    );
    assert_eq!(
        wire.ask("prompts/get", json!({"name": "two_greeting"}))
            .await["asked"],
        json!({"name": "greeting"})
    );
}

#[tokio::test]
async fn a_client_is_told_why_when_no_server_starts() {
    let (runner, _) = runner("[mcp.down]\ncommand = ['./no-such-server']").await;
    let mut wire = Wire::open(
        Server::gateway(&runner, runner.policy().mcp_servers())
            .await
            .unwrap(),
    );
    assert!(
        wire.error("initialize", super::wire::hello())
            .await
            .contains("install it")
    );
}
