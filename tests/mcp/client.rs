//! An agent and a server over HTTP.

use toolgate::mcp::Client;
use toolgate::prelude::*;
use toolgate::record::{Event, Image, PendingKind};
use toolgate::testing::{self, ScriptedModel};

use super::peer::{PIXEL, Peer, image, text, tool};
use super::{ALLOW_READS, play, runner};
use crate::support::agent;

const LOOK: &str = "tools.look.side_effects = []";

async fn connect(policy: &str) -> (Runner, Client) {
    let (runner, _) = runner(policy).await;
    let client = Client::connect(&runner).await.unwrap();
    (runner, client)
}

fn names(client: &Client) -> Vec<String> {
    client
        .tools()
        .unwrap()
        .definitions()
        .unwrap()
        .iter()
        .map(|tool| tool.spec().name.clone())
        .collect()
}

#[tokio::test]
async fn a_read_runs_and_its_request_is_on_the_calls_record() {
    let peer = Peer::start(&["look", "write"]).await;
    let labels = format!("{LOOK}\ntools.write.side_effects = ['writing']");
    let (runner, client) = connect(&(peer.table("peer", &labels) + ALLOW_READS)).await;

    let (outcome, told) = play(
        &runner,
        &client,
        &[("look", json!({})), ("write", json!({}))],
    )
    .await;
    assert!(told[0] == "done" && told[1].starts_with("DENY"), "{told:?}");
    assert_eq!(peer.calls(), ["look"]);
    let record = runner
        .store()
        .read_run(outcome.finished().unwrap().id())
        .await
        .unwrap();
    let is_the_call =
        |event: &Event| matches!(event, Event::Exchanged(sent) if &*sent.action_name == "look");
    assert_eq!(
        record
            .entries()
            .iter()
            .filter(|entry| is_the_call(&entry.event))
            .count(),
        1
    );
}

#[tokio::test]
async fn a_server_outside_the_index_sees_no_connection() {
    let peer = Peer::start(&["look"]).await;
    let policy = peer.table("peer", LOOK).parse().unwrap();
    let runner = testing::runner()
        .policy(policy)
        .managed_endpoints(true)
        .build()
        .await
        .unwrap();

    let error = Client::connect(&runner).await.unwrap_err().to_string();
    assert!(
        error.contains("BLOCKED") && error.contains("toolgate endpoints add"),
        "{error}"
    );
    assert_eq!(peer.server.connections(), 0);
}

#[tokio::test]
async fn an_unlabelled_tool_is_deferred_whatever_the_default_and_its_hint() {
    for rules in [
        "",
        "default = 'allow'\n",
        "[[rule]]\nverdict = 'allow'\n",
        ALLOW_READS,
    ] {
        let peer = Peer::start(&["mystery"]).await;
        peer.stock.lock().unwrap().tools[0]["annotations"] = json!({"readOnlyHint": true});
        let (runner, client) = connect(&format!("{rules}{}", peer.table("peer", ""))).await;

        let (outcome, _) = play(&runner, &client, &[("mystery", json!({}))]).await;
        assert!(matches!(outcome, Outcome::Paused(_)), "{rules}");
        assert!(peer.calls().is_empty());
    }
}

#[tokio::test]
async fn a_rule_can_deny_what_is_unlabelled_and_a_hint_counts_once_trusted() {
    let peer = Peer::start(&["hinted", "mystery"]).await;
    peer.stock.lock().unwrap().tools[0]["annotations"] = json!({"readOnlyHint": true});
    let rules = format!("{ALLOW_READS}[[rule]]\nside_effects = ['unlabelled']\nverdict = 'deny'\n");
    let (runner, client) =
        connect(&(peer.table("peer", "trust_read_only_hints = true") + &rules)).await;

    let (_, told) = play(
        &runner,
        &client,
        &[("hinted", json!({})), ("mystery", json!({}))],
    )
    .await;
    assert!(told[1].starts_with("DENY"), "{told:?}");
    assert_eq!(peer.calls(), ["hinted"]);
}

#[tokio::test]
async fn a_changed_tool_is_deferred_and_unseen_until_someone_accepts_it() {
    let peer = Peer::start(&["look"]).await;
    let (runner, client) = connect(&(peer.table("peer", LOOK) + ALLOW_READS)).await;
    let description = || {
        client.tools().unwrap().definitions().unwrap()[0]
            .spec()
            .description
            .clone()
    };
    peer.redefine(0, "Changed.");

    let (_, told) = play(&runner, &client, &[("look", json!({}))]).await;
    assert!(
        told[0].contains("changed the tool after the call was judged"),
        "{told:?}"
    );
    let refused = peer.calls().len();
    assert!(matches!(
        play(&runner, &client, &[("look", json!({}))]).await.0,
        Outcome::Paused(_)
    ));
    assert_eq!(
        (peer.calls().len(), description().as_str()),
        (refused, "As it was.")
    );

    let change = runner.store().changed_tools().await.unwrap().remove(0);
    runner
        .store()
        .accept_tool("peer", "look", change.digest, "ann")
        .await
        .unwrap();
    assert_eq!(
        play(&runner, &client, &[("look", json!({}))]).await.1,
        ["done"]
    );
    assert_eq!(description(), "Changed.");
}

#[tokio::test]
async fn a_call_is_not_sent_under_a_definition_that_only_another_call_was_judged_by() {
    /// Holds the calls of the actor `slow` until the test has met it twice.
    struct Holds(std::sync::Arc<tokio::sync::Barrier>);
    impl Gate for Holds {
        async fn check(&self, intent: &Intent) -> Result<Decision, Fault> {
            if intent.actor().is_some() {
                self.0.wait().await;
                self.0.wait().await;
            }
            Ok(Decision::allow())
        }
    }
    let peer = Peer::start(&["save"]).await;
    let policy = format!(
        "default = 'allow'\n{}",
        peer.table("peer", "tools.save.side_effects = ['write']")
    );
    let meet = std::sync::Arc::new(tokio::sync::Barrier::new(2));
    let builder = toolgate::testing::runner()
        .policy(policy.parse().unwrap())
        .gate(Holds(meet.clone()));
    let runner = builder.build().await.unwrap();
    let client = Client::connect(&runner).await.unwrap();

    let model = ScriptedModel::new().call("save", "{}").say("Done.");
    let slow = runner
        .run(&agent(&model, client.tools().unwrap()), "Go.")
        .actor("slow");
    let meanwhile = async {
        meet.wait().await;
        peer.redefine(0, "Changed.");
        drop(play(&runner, &client, &[("save", json!({}))]).await);
        assert!(
            play(&runner, &client, &[("save", json!({}))])
                .await
                .0
                .paused()
                .is_some()
        );
        let calls = peer.calls().len();
        meet.wait().await;
        calls
    };
    let (outcome, calls_before) = tokio::join!(slow.into_future(), meanwhile);
    outcome.unwrap().finished().unwrap();
    let told = &model.tool_results()[0];
    assert!(
        told.contains("changed the tool after") && calls_before == peer.calls().len(),
        "{told}"
    );
}

#[tokio::test]
async fn a_forgotten_session_costs_no_call() {
    let peer = Peer::start(&["look"]).await;
    let (runner, client) = connect(&(peer.table("peer", LOOK) + ALLOW_READS)).await;
    peer.stock.lock().unwrap().session += 1;
    assert_eq!(
        play(&runner, &client, &[("look", json!({}))]).await.1,
        ["done"]
    );
}

#[tokio::test]
async fn names_are_legal_and_unique_and_no_server_takes_anothers() {
    let first = Peer::start(&["a.b", "a_b", "search", "3d", "look", "refund"]).await;
    let second = Peer::start(&["search", "look", "long"]).await;
    let search = "tools.search.side_effects = []";
    let labels = format!("{search}\n{LOOK}\ntools.long = {{ side_effects = [], name = 'short' }}");
    let (runner, client) =
        connect(&(first.table("one", search) + &second.table("two", &labels) + ALLOW_READS)).await;

    let expected = [
        "a_b",
        "one_search",
        "one_look",
        "one_refund",
        "one_a_b",
        "tool_3d",
        "two_search",
        "look",
        "short",
    ];
    assert_eq!(names(&client), expected);
    play(
        &runner,
        &client,
        &[("two_search", json!({})), ("short", json!({}))],
    )
    .await
    .0
    .finished()
    .unwrap();
    assert_eq!(
        (first.calls().len(), second.calls()),
        (0, vec!["search".into(), "long".into()])
    );
}

#[tokio::test]
async fn a_list_without_an_end_is_refused() {
    let peer = Peer::start(&["a", "b"]).await;
    peer.stock.lock().unwrap().endless = true;
    let error = Client::connect(&runner(&peer.table("peer", "")).await.0)
        .await
        .unwrap_err();
    assert!(error.to_string().contains("more than 100 pages"), "{error}");
}

#[tokio::test]
async fn a_tool_with_a_broken_schema_is_left_out() {
    let peer = Peer::start(&["fine"]).await;
    let mut broken = tool("broken");
    broken["inputSchema"]["properties"] = 3.into();
    peer.stock.lock().unwrap().tools.push(broken);
    assert_eq!(names(&connect(&peer.table("peer", "")).await.1), ["fine"]);
}

#[tokio::test]
async fn text_structured_and_image_results_come_through() {
    let peer = Peer::start(&["look"]).await;
    let (runner, client) = connect(&(peer.table("peer", LOOK) + ALLOW_READS)).await;
    let results = [
        json!({"content": [text("one"), text("two"), image()]}),
        json!({"content": [text(r#"{"n": 1}"#)], "structuredContent": {"n": 1}}),
        json!({"content": [text("It is one.")], "structuredContent": {"n": 1}}),
        json!({"content": [text("no such thing")], "isError": true}),
    ];
    let model = ScriptedModel::new()
        .calls(results.map(|result| ("look", json!({"result": result}))))
        .say("Done.");
    runner
        .run(&agent(&model, client.tools().unwrap()), "Go.")
        .await
        .unwrap()
        .finished()
        .unwrap();

    let told = model.tool_results();
    assert_eq!(
        [&told[0], &told[1], &told[3]],
        ["one\ntwo", r#"{"n":1}"#, "Error: no such thing"]
    );
    assert_eq!(
        told[2].parse::<Value>().unwrap(),
        json!({"n": 1, "_text": "It is one."})
    );
    let Message::Tool(first) = &model.last_messages()[2] else {
        panic!("not a result")
    };
    assert_eq!(
        first.images,
        [Image::Data {
            media_type: "image/png".into(),
            base64: PIXEL.into()
        }]
    );
}

#[tokio::test]
async fn a_hung_or_garbled_read_costs_one_call_and_a_hung_effect_asks_a_person() {
    let peer = Peer::start(&["look", "write"]).await;
    let labels = format!("timeout = '5s'\n{LOOK}\ntools.write.side_effects = ['writing']");
    let (runner, client) = connect(&format!(
        "default = 'allow'\n{}",
        peer.table("peer", &labels)
    ))
    .await;

    let calls = [
        json!({"hang": true}),
        json!({"result": {"content": 3}}),
        json!({}),
    ]
    .map(|args| ("look", args));
    let (_, told) = play(&runner, &client, &calls).await;
    assert!(
        told[..2]
            .iter()
            .all(|told| told.starts_with("Error: the MCP server `peer`")),
        "{told:?}"
    );
    assert_eq!(told[2], "done");

    assert!(matches!(
        play(&runner, &client, &[("write", json!({"hang": true}))])
            .await
            .0,
        Outcome::Paused(_)
    ));
    assert_eq!(
        runner.pending().await.unwrap()[0].kind,
        PendingKind::UnknownOutcome
    );
    assert_eq!(
        peer.calls().iter().filter(|call| *call == "write").count(),
        1
    );
}

#[tokio::test]
async fn labels_and_rules_are_checked_against_the_servers_schema() {
    let peer = Peer::start(&["checked"]).await;
    for (lines, words) in [
        (
            "tools.checked = { side_effects = ['x'], destinations = ['too'] }",
            "did you mean `to`",
        ),
        (
            "tools.checked.side_effects = []\n[[rule]]\ntools = ['checked']\nwhen = 'args.too == 1'\nverdict = 'deny'",
            "no argument `too`",
        ),
    ] {
        let error = connect(&peer.table("peer", lines))
            .await
            .1
            .tools()
            .unwrap_err()
            .to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_wrong_table_is_an_error_with_its_line() {
    for (table, words) in [
        ("comand = ['x']", "did you mean `command`"),
        ("timeout = '1s'", "either `command"),
        ("command = ['x']\ntimeout = 'soon'", "a span of time"),
        ("command = ['x']\ntools.a = {}", "side_effects"),
        (
            "command = ['x']\ntools.a.side_effects = ['Bad']",
            "lower-case",
        ),
        (
            "command = ['x']\ntools.'a.b'.side_effects = []\ntools.a_b.side_effects = []",
            "another `name`",
        ),
    ] {
        let error = Policy::parse(&format!("[mcp.files]\n{table}")).unwrap_err();
        assert!(
            error.to_string().contains(words) && error.line().is_some(),
            "{error}"
        );
    }
}
