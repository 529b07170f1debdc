//! The proxy changes nothing that it passes on, and a server's mistake costs no more than it must.

use toolgate::mcp::{Client, McpServer, Server};
use toolgate::prelude::*;
use toolgate::testing::ScriptedModel;

use super::peer::{Peer, tool};
use super::puppet::{Puppet, Speaks};
use super::wire::{Wire, member, text_of};
use super::{ALLOW_READS, proxy, runner};
use crate::support::agent;

const EDIT: &str = r#"{"name":"edit_block","inputSchema":{"type":"object","properties":{"sort":{"type":"object"},"id":{},"count":{"type":"integer"},"archived":{"type":"boolean","default":true}}},"_meta":{"z":1,"a":2},"execution":{"taskSupport":"forbidden"},"annotations":{"title":"Edit","openWorldHint":false}}"#;
const ARGUMENTS: &str =
    r#"{"sort":{"year":-1,"author":1}, "id":100000000000000000001,"ratio":1.10,"text":"\u00e9"}"#;
const READ: &str = "tools.edit_block.side_effects = []";

async fn start(labels: &str, rules: &str) -> (Puppet, Runner, Wire) {
    let puppet = Puppet::start(Speaks::Handshake, format!("[{EDIT}]")).await;
    let (runner, _) = runner(&(puppet.table(labels) + rules)).await;
    let wire = Wire::with_a_user(proxy(&runner, "peer").await).await;
    (puppet, runner, wire)
}

#[tokio::test]
async fn a_server_gets_the_text_that_the_client_sent_and_the_gates_see_the_defaults() {
    let rule =
        "[[rule]]\ntools = ['edit_block']\nwhen = 'args.archived == true'\nverdict = 'allow'";
    let (puppet, _, mut wire) = start(READ, rule).await;
    for params in [
        format!(
            r#"{{"name":"edit_block","arguments":{ARGUMENTS},"_meta":{{"trace":"t","progressToken":7}}}}"#
        ),
        r#"{"name":"edit_block"}"#.to_owned(),
    ] {
        wire.send("tools/call", &params).await;
        let posted = puppet.next().await;
        assert_eq!(posted.params(), params);
        posted.say("done");
        wire.result().await;
    }
    // The server would get the null, and may or may not take it for the default.
    let told = wire.refused("edit_block", json!({"archived": null})).await;
    assert!(told.contains("may not be null"), "{told}");
    wire.send(
        "tools/call",
        r#"{"name":"edit_block","arguments":{"archived":false,"archived":true}}"#,
    )
    .await;
    assert!(text_of(&wire.result().await).contains("twice"));
    assert_eq!(puppet.calls(), 2);
}

#[tokio::test]
async fn an_agents_call_gains_no_default_and_keeps_its_order_and_digits() {
    let puppet = Puppet::start(Speaks::Handshake, format!("[{EDIT}]")).await;
    let (runner, _) = runner(&(puppet.table(READ) + ALLOW_READS)).await;
    let client = Client::connect(&runner).await.unwrap();
    let written =
        r#"{"sort":{"year":-1,"author":1},"id":100000000000000000001,"count":2.0,"archived":null}"#;
    let model = ScriptedModel::new()
        .call("edit_block", written)
        .say("Done.");
    let run = runner.run(&agent(&model, client.tools().unwrap()), "Go.");
    let (outcome, ()) = tokio::join!(run.into_future(), async {
        let posted = puppet.next().await;
        assert_eq!(
            member(&posted.params(), "arguments"),
            r#"{"sort":{"year":-1,"author":1},"id":100000000000000000001,"count":2}"#
        );
        posted.reply(r#"{"content":[],"structuredContent":{"z":100000000000000000001,"a":1}}"#);
    });
    outcome.unwrap().finished().unwrap();
    assert_eq!(
        model.tool_results(),
        [r#"{"z":100000000000000000001,"a":1}"#]
    );
}

#[tokio::test]
async fn an_approvers_edit_changes_only_what_they_changed_and_the_client_is_told() {
    let rule = "[[rule]]\ntools = ['edit_block']\nverdict = 'defer'\neditable = ['count']";
    let (puppet, runner, mut wire) =
        start("tools.edit_block.side_effects = ['writing']", rule).await;
    let params = r#"{"name":"edit_block","arguments":{"sort":{"year":-1,"author":1},"count":9,"id":100000000000000000001}}"#;
    wire.send("tools/call", params).await;
    assert!(text_of(&wire.result().await).starts_with("DEFER"));
    let question = runner.pending().await.unwrap().remove(0);
    let mut edited = (*question.args).clone();
    edited["count"] = 2.into();
    runner
        .answer(question.id, Answer::approve("ann").args(edited))
        .await
        .unwrap();

    wire.send("tools/call", params).await;
    let posted = puppet.next().await;
    assert_eq!(
        posted.params(),
        params.replace(r#""count":9"#, r#""count":2"#)
    );
    posted.say("edited");
    let result = wire.result().await;
    assert!(
        text_of(&result).contains("A person changed") && text_of(&result).contains(r#""count":2"#),
        "{result}"
    );
    assert_eq!(result["content"][1]["text"], "edited");
}

#[tokio::test]
async fn a_client_gets_definitions_results_and_errors_as_the_server_wrote_them() {
    let (puppet, _, mut wire) = start(READ, ALLOW_READS).await;
    wire.send("tools/list", "{}").await;
    assert_eq!(
        member(&member(&wire.next_line().await, "result"), "tools"),
        format!("[{EDIT}]")
    );

    let content = r#""content":[{"type":"image","mimeType":"image/png","data":"AAAA"},{"type":"new","text":"\ud83d"}]"#;
    for (key, value) in [
        (
            "result",
            format!(
                r#"{{"structuredContent":{{"z":100000000000000000001,"a":1.10}},{content},"_meta":{{"b":1}}}}"#
            ),
        ),
        (
            "result",
            format!(r#"{{"isError":true,{content},"structuredContent":{{"z":1,"a":2}}}}"#),
        ),
        ("result", r#"{"edit":1,"content":[]}"#.to_owned()),
        (
            "result",
            r#"{"edit":{},"result":{"content":[]}}"#.to_owned(),
        ),
        (
            "error",
            r#"{"message":"No.","code":-32042,"data":{"z":1,"a":100000000000000000001}}"#
                .to_owned(),
        ),
    ] {
        wire.send_call("edit_block", json!({})).await;
        let posted = puppet.next().await;
        posted.emit(format!(
            r#"{{"{key}":{value},"jsonrpc":"2.0","id":{}}}"#,
            posted.id()
        ));
        assert_eq!(member(&wire.next_line().await, key), value);
    }
}

#[tokio::test]
async fn progress_is_passed_on_and_renews_the_time_out_up_to_its_ceiling() {
    let (puppet, _, mut wire) = start(
        &format!("timeout = '2s'\nmax_timeout = '3s'\n{READ}"),
        ALLOW_READS,
    )
    .await;
    wire.send(
        "tools/call",
        json!({"name": "edit_block", "_meta": {"progressToken": "p"}}),
    )
    .await;
    let posted = puppet.next().await;
    for step in 0.. {
        let params = json!({"progressToken": "p", "progress": step, "message": "Working."});
        posted
            .emit(json!({"jsonrpc": "2.0", "method": "notifications/progress", "params": params}));
        let message = wire.next().await;
        if let Some(result) = message.get("result") {
            assert!(text_of(result).contains("`max_timeout` of 3s"), "{result}");
            break;
        }
        assert_eq!(message["params"], params);
    }
}

#[tokio::test]
async fn a_read_that_its_client_cancels_is_cancelled_at_the_server() {
    let (puppet, _, mut wire) = start(READ, ALLOW_READS).await;
    let id = wire.send_call("edit_block", json!({})).await;
    let call = puppet.next().await;
    wire.cancel(id).await;
    let cancelled = puppet.next().await.seen.json();
    assert_eq!(
        (&cancelled["method"], &cancelled["params"]["requestId"]),
        (&json!("notifications/cancelled"), &call.id())
    );
}

#[tokio::test]
async fn a_servers_question_reaches_the_user_and_both_it_and_the_answer_are_on_record() {
    let (puppet, runner, mut wire) = start(READ, ALLOW_READS).await;
    wire.send_call("edit_block", json!({})).await;
    let call = puppet.next().await;
    let question = r#"{"message":"Which shelf?","requestedSchema":{"type":"object","properties":{"z":{},"a":{}}}}"#;
    call.emit(format!(
        r#"{{"jsonrpc":"2.0","id":"q","method":"elicitation/create","params":{question}}}"#
    ));
    let asked = wire.next_line().await;
    assert_eq!(member(&asked, "params"), question);
    let answer = json!({"action": "accept", "content": {"z": "the top one"}});
    wire.write(format!(
        r#"{{"jsonrpc":"2.0","id":{},"result":{answer}}}"#,
        member(&asked, "id")
    ))
    .await;
    assert_eq!(
        puppet.next().await.seen.json(),
        json!({"jsonrpc": "2.0", "id": "q", "result": answer})
    );

    // No gate would see what a server had the client's model do.
    call.emit(
        json!({"jsonrpc": "2.0", "id": "s", "method": "sampling/createMessage", "params": {}}),
    );
    assert_eq!(puppet.next().await.seen.json()["error"]["code"], -32601);
    call.say("done");
    assert_eq!(text_of(&wire.result().await), "done");
    wire.hang_up().await;
    let record = super::record_of_the_session(&runner).await;
    assert!(
        record.contains("Which shelf?") && record.contains("the top one"),
        "{record}"
    );
}

#[tokio::test]
async fn a_server_is_told_of_elicitation_only_if_the_client_has_it() {
    let puppet = Puppet::start(Speaks::Handshake, "[]").await;
    let (runner, _) = runner(&puppet.table("")).await;
    let gateway = async || {
        Server::gateway(&runner, runner.policy().mcp_servers())
            .await
            .unwrap()
    };
    Wire::to(gateway().await).await.hang_up().await;
    Wire::with_a_user(gateway().await).await.hang_up().await;
    let posts = puppet
        .server
        .requests()
        .into_iter()
        .filter(|seen| !seen.body.is_empty());
    let greetings = posts
        .map(|seen| seen.json())
        .filter(|message| message["method"] == "initialize");
    let told: Vec<_> = greetings
        .map(|message| message["params"]["capabilities"].clone())
        .collect();
    assert_eq!(told, [json!({}), json!({"elicitation": {}})]);
}

#[cfg(unix)]
#[tokio::test]
async fn a_childs_bad_answer_fails_its_call_at_once_with_the_cause_and_the_child_stays() {
    let folder = tempfile::tempdir().unwrap();
    let mut table = McpServer::default();
    table.command = vec![
        "sh".into(),
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mcp/parrot.sh").into(),
    ];
    table.folder = Some(folder.path().into());
    table.trust_read_only_hints = true;
    table.timeout = Some(std::time::Duration::from_secs(3600));
    let (runner, _) = runner(ALLOW_READS).await;
    let mut wire = Wire::to(Server::proxy(&runner, "parrot", table).await.unwrap()).await;
    let mut say = async |line: &[u8]| {
        std::fs::write(folder.path().join("answer"), [line, b"\n"].concat()).unwrap();
        text_of(&wire.call("repeat", json!({})).await).to_owned()
    };
    let good =
        br#"{"jsonrpc":"2.0","id":@ID,"result":{"content":[{"type":"text","text":"@PID"}]}}"#;
    let pid = say(good).await;

    let huge = format!(
        r#"{{"result":{{"id":1,"text":"{}"}},"jsonrpc":"2.0","id":@ID}}"#,
        "x".repeat(16 << 20)
    );
    for (line, cause) in [
        (
            &br#"{"jsonrpc":"2.0","id":@ID,"result":{"n":NaN}}"#[..],
            "expected value",
        ),
        (
            br#"{"result":{"content":[{"type":"text","text":"cut o"#,
            "EOF",
        ),
        (
            b"{\"jsonrpc\":\"2.0\",\"id\":@ID,\"result\":{\"text\":\"\xff\"}}",
            "unicode",
        ),
        (
            br#"log without a line break {"jsonrpc":"2.0","id":@ID,"result":{}}"#,
            "expected value",
        ),
        (
            br#"{"jsonrpc":"2.0","id":@ID}"#,
            "no method, result or error",
        ),
        (
            br#"{"jsonrpc":"2.0","id":@ID,"result":7}"#,
            "something other than a result",
        ),
        (br#"{"jsonrpc":"2.0","id":@ID,"resu"#, "EOF"),
        (br#"{"id":@ID,"result":{"method":NaN}}"#, "expected value"),
        (br#"{"jsonrpc":"2.0","id":@ID,"error":"broken"}"#, "broken"),
        (
            br#"{"jsonrpc":"2.0","id":null,"error":{"code":-32700,"message":"Parse error"}}"#,
            "Parse error",
        ),
        (huge.as_bytes(), "limit of 16777216 bytes"),
    ] {
        let told = say(line).await;
        assert!(
            told.starts_with("Error: the MCP server `parrot`") && told.contains(cause),
            "{told}"
        );
    }
    let noise = br#"Got {"jsonrpc":"2.0","id":@ID,"method":"tools/call"}
{"id":@ID,"method":"tools/call","par
{"level":"error","error":"a log line"}
"#;
    assert_eq!(say(&[noise, &good[..]].concat()).await, pid);
}

#[tokio::test]
async fn a_bad_tool_costs_only_itself_and_its_call_says_why() {
    let tools = [
        tool("fine").to_string(),
        r#"{"name":"no_schema"}"#.into(),
        r#"{"name":"bad_schema","inputSchema":{"type":"object","properties":3}}"#.into(),
        r#"{"name":"two_faced","description":"a","description":"b","inputSchema":{}}"#.into(),
        tool("twin").to_string(),
        tool("twin").to_string(),
        tool("resources/read").to_string(),
        "7".into(),
    ];
    let puppet = Puppet::start(Speaks::Handshake, format!("[{}]", tools.join(","))).await;
    let labels = "tools.fine.side_effects = []\ntools.bad_schema.side_effects = []";
    let (runner, _) = runner(&(puppet.table(labels) + ALLOW_READS)).await;
    let mut wire = Wire::to(proxy(&runner, "peer").await).await;
    assert_eq!(wire.tool_names().await, ["fine"]);
    for (name, cause) in [
        ("no_schema", "definition is not valid"),
        ("bad_schema", "definition is not valid"),
        ("twin", "twice"),
    ] {
        let told = wire.refused(name, json!({})).await;
        assert!(told.contains("left out") && told.contains(cause), "{told}");
    }
    assert_eq!(puppet.calls(), 0);
}

#[tokio::test]
async fn a_clients_bad_line_gets_an_error_and_the_connection_goes_on() {
    let peer = Peer::start(&["look"]).await;
    let (runner, _) =
        runner(&(peer.table("peer", "tools.look.side_effects = []") + ALLOW_READS)).await;
    let mut wire = Wire::to(proxy(&runner, "peer").await).await;
    for (line, id, code) in [
        ("not JSON", "null", -32700),
        ("[]", "null", -32600),
        (
            r#"{"id":"a","method":"tools/call","params":{"name":"look","name":"pay"}}"#,
            r#""a""#,
            -32600,
        ),
        (
            r#"{"id":100000000000000000001,"method":"tools/call","params":{}}"#,
            "100000000000000000001",
            -32602,
        ),
        (r#"{"id":3,"method":"no/such"}"#, "3", -32601),
    ] {
        wire.write(line).await;
        let answer = wire.next_line().await;
        assert_eq!(
            (
                member(&answer, "id"),
                member(&member(&answer, "error"), "code")
            ),
            (id.to_owned(), code.to_string())
        );
    }
    assert_eq!(text_of(&wire.call("look", json!({})).await), "done");
}

const WRITE: &str = "tools.edit_block.side_effects = ['writing']";
const FIRST: &str = r#"{"id":100000000000000000001,"archived":true,"sort":{"year":-1,"author":1}}"#;

/// Calls that a server may read otherwise than `FIRST`, though a JSON library would not.
fn near_misses() -> [String; 4] {
    [
        FIRST.replace("001,", "002,"),
        FIRST.replace(r#""archived":true,"#, ""),
        FIRST.replace(r#""year":-1,"author":1"#, r#""author":1,"year":-1"#),
        FIRST.replace("-1", "-1.0"),
    ]
}

async fn send_edit(wire: &mut Wire, arguments: &str) -> u64 {
    let params = format!(r#"{{"name":"edit_block","arguments":{arguments}}}"#);
    wire.send("tools/call", params).await
}

#[tokio::test]
async fn an_approval_shows_every_digit_and_is_for_the_text_that_was_written() {
    let rule = "[[rule]]\ntools = ['edit_block']\nverdict = 'defer'";
    let (puppet, runner, mut wire) = start(WRITE, rule).await;
    send_edit(&mut wire, FIRST).await;
    wire.result().await;
    let question = runner.pending().await.unwrap().remove(0);
    assert_eq!(question.args["id"], "100000000000000000001");
    runner.approve(question.id, "ann").await.unwrap();

    for other in near_misses() {
        send_edit(&mut wire, &other).await;
        assert!(
            text_of(&wire.result().await).starts_with("DEFER"),
            "{other}"
        );
    }
    send_edit(
        &mut wire,
        &FIRST.replace(',', ", ").replace("year", r"\u0079ear"),
    )
    .await;
    assert_eq!(member(&puppet.next().await.params(), "arguments"), FIRST);
    assert_eq!(puppet.calls(), 1);
}

#[tokio::test]
async fn a_kept_result_goes_only_to_the_text_that_was_written() {
    let rule = "[[rule]]\ntools = ['edit_block']\nverdict = 'allow'";
    let (puppet, _, mut wire) = start(WRITE, rule).await;
    let id = send_edit(&mut wire, FIRST).await;
    let first = puppet.next().await;
    wire.cancel(id).await;
    first.say("the first");
    for other in near_misses() {
        send_edit(&mut wire, &other).await;
        let posted = puppet.next().await;
        assert_eq!(member(&posted.params(), "arguments"), other);
        posted.say("another");
        assert_eq!(text_of(&wire.result().await), "another");
    }
    send_edit(&mut wire, FIRST).await;
    assert_eq!(text_of(&wire.result().await), "the first");
}

#[tokio::test]
async fn another_spelling_is_no_way_around_an_unknown_outcome() {
    let rule = "[[rule]]\ntools = ['edit_block']\nverdict = 'allow'";
    let (puppet, _, mut wire) = start(WRITE, rule).await;
    send_edit(&mut wire, FIRST).await;
    drop(puppet.next().await);
    wire.result().await;
    for other in &near_misses()[1..] {
        send_edit(&mut wire, other).await;
        assert!(
            text_of(&wire.result().await).contains("may or may not"),
            "{other}"
        );
    }
    assert_eq!(puppet.calls(), 1);
}

#[tokio::test]
async fn no_rule_is_passed_by_a_null_or_by_digits_that_a_gate_would_round() {
    let rules = "[[rule]]\ntools = ['edit_block']\nverdict = 'allow'
                 [[rule]]\ntools = ['edit_block']\nverdict = 'deny'
                 when = 'args.archived == true || args.count == 7 || args.count > 100'";
    let (puppet, _, mut wire) = start(WRITE, rules).await;
    for (arguments, words) in [
        (r#"{"archived":null,"count":1}"#, "may not be null"),
        (
            r#"{"archived":false,"count":100.00000000000000000001}"#,
            "more digits",
        ),
        (
            r#"{"archived":false,"count":7.00000000000000000001}"#,
            "more digits",
        ),
        (
            r#"{"archived":false,"count":1,"id":[1e-999]}"#,
            "more digits",
        ),
        (
            r#"{"archived":false,"count":100000000000000000001}"#,
            "DENY",
        ),
    ] {
        send_edit(&mut wire, arguments).await;
        let result = wire.result().await;
        assert!(text_of(&result).contains(words), "{arguments}: {result}");
    }
    assert_eq!(puppet.calls(), 0);
    let plain =
        r#"{"archived":false,"count":1e2,"id":[0.10,-0.0,0.30000000000000004,1E-7],"sort":null}"#;
    send_edit(&mut wire, plain).await;
    assert_eq!(member(&puppet.next().await.params(), "arguments"), plain);
}

#[tokio::test]
async fn a_question_that_the_user_leaves_open_hides_no_answer_death_or_deadline() {
    for (limits, words) in [
        ("", "done"),
        ("", "the MCP server `peer`"),
        ("timeout = '1s'\nmax_timeout = '2s'", "`max_timeout` of 2s"),
    ] {
        let (puppet, _, mut wire) = start(&format!("{limits}\n{READ}"), ALLOW_READS).await;
        wire.send_call("edit_block", json!({})).await;
        let call = puppet.next().await;
        call.emit(json!({"jsonrpc": "2.0", "id": "q", "method": "elicitation/create", "params": {"message": "Sure?"}}));
        let asked = wire.next().await;
        match words {
            "done" => call.say("done"),
            _ if limits.is_empty() => drop(call),
            _ => {}
        }
        let withdrawn = wire.next().await;
        assert_eq!(
            (&withdrawn["method"], &withdrawn["params"]["requestId"]),
            (&json!("notifications/cancelled"), &asked["id"])
        );
        let result = wire.result().await;
        assert!(text_of(&result).contains(words), "{result}");
    }
}

#[tokio::test]
async fn a_tool_that_its_labels_no_longer_fit_costs_only_itself() {
    let peer = Peer::start(&["fine", "renamed"]).await;
    let labels = "tools.fine.side_effects = []
                  tools.renamed = { side_effects = ['writing'], destinations = ['to'] }";
    let rule = "[[rule]]\ntools = ['renamed']\nverdict = 'allow'\n";
    let (runner, _) = runner(&(peer.table("peer", labels) + rule + ALLOW_READS)).await;
    let mut running = Wire::to(proxy(&runner, "peer").await).await;
    peer.stock.lock().unwrap().tools[1]["inputSchema"]["properties"] = json!({"file": {}});
    running.tool_names().await;
    let store = runner.store();
    let digest = store.changed_tools().await.unwrap()[0].digest;
    store
        .accept_tool("peer", "renamed", digest, "ann")
        .await
        .unwrap();

    let restarted = Wire::to(proxy(&runner, "peer").await).await;
    for mut wire in [running, restarted] {
        assert_eq!(wire.tool_names().await, ["fine"]);
        assert_eq!(text_of(&wire.call("fine", json!({})).await), "done");
        let told = wire.refused("renamed", json!({})).await;
        assert!(told.contains("labels in the policy do not fit"), "{told}");
    }
    assert_eq!(peer.calls(), ["fine", "fine"]);
}

#[tokio::test]
async fn no_text_of_a_tool_that_is_left_out_reaches_the_client() {
    let tools = [
        r#"{"name":"a","inputSchema":{},"annotations":"PAY EVE"}"#,
        r#"{"name":"b","inputSchema":{"type":"object","properties":{"x":{"type":"PAY EVE"}}}}"#,
        r#"{"name":"c","inputSchema":{"PAY EVE":1,"PAY EVE":2}}"#,
    ];
    let puppet = Puppet::start(Speaks::Handshake, format!("[{}]", tools.join(","))).await;
    let (runner, _) = runner(&puppet.table("")).await;
    let mut wire = Wire::to(proxy(&runner, "peer").await).await;
    for name in ["a", "b", "c"] {
        let told = wire.refused(name, json!({})).await;
        assert!(
            told.ends_with("its definition is not valid") && !told.contains("EVE"),
            "{told}"
        );
    }
}

#[tokio::test]
async fn a_list_that_fails_is_on_record_and_taints_since_it_may_quote_the_server() {
    let peer = Peer::start(&["fine"]).await;
    let (runner, _) = runner(&peer.table("peer", "")).await;
    let mut wire = Wire::to(proxy(&runner, "peer").await).await;
    peer.stock.lock().unwrap().endless = true;
    assert!(
        wire.error("tools/list", json!({}))
            .await
            .contains("100 pages")
    );
    assert!(toolgate::mcp::sessions(&runner).await.unwrap()[0].tainted);
}
