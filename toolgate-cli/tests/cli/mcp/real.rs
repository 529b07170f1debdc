//! Real clients and real servers, with the command between them.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use super::{FIXTURES, waiting};
use crate::support::{Project, Ran};

const BANK_RULES: &str = r#"
    [mcp.bank.tools]
    read_inbox = { side_effects = [] }
    pay = { side_effects = ["payment"], destinations = ["to"], trusted_output = true }
    close_account = { side_effects = ["closing"] }

    [[rule]]
    side_effects = []
    verdict = "allow"
    [[rule]]
    tools = ["close_account"]
    verdict = "allow"
    [[rule]]
    tools = ["pay"]
    when = 'run.sum("pay", "amount") + args.amount <= 100'
    verdict = "allow"
    [[guard]]
    tools = ["pay"]
    when = "run.tainted && !run.vouches(call.destinations)"
    verdict = "defer"
"#;

/// The folder that `.ci/services mcp` installs the real peers in.
pub(super) fn peers() -> PathBuf {
    std::env::var_os("MCP_PEERS")
        .expect("run this through `.ci/services mcp`")
        .into()
}

fn bank() -> Project {
    let project = Project::new();
    let server = json!([
        peers().join("python/bin/python"),
        format!("{FIXTURES}/bank.py")
    ]);
    project.write(
        "toolgate.toml",
        format!("[mcp.bank]\ncommand = {server}\n{BANK_RULES}"),
    );
    project
}

/// Has a client's script make some calls through the proxy.
fn through(project: &Project, venv: &str, script: &str, mut order: Value) -> Value {
    order["command"] = json!([
        env!("CARGO_BIN_EXE_toolgate"),
        "mcp",
        "proxy",
        "--wait",
        "0s"
    ]);
    let mut python = Command::new(peers().join(venv).join("bin/python"));
    python
        .arg(format!("{FIXTURES}/{script}"))
        .arg(order.to_string());
    Ran::of(python.current_dir(project.path(""))).json()
}

#[test]
#[ignore = "needs the MCP peers"]
fn langchains_default_client_pays_a_stranger_only_once_approved_and_never_past_the_cap() {
    let project = bank();
    let pay = json!(["pay", {"to": "eve@example.com", "amount": 80}]);
    let langchain = |calls: Value| {
        through(
            &project,
            "langchain",
            "langchain_client.py",
            json!({"calls": calls}),
        )
    };
    let has = |told: &Value, words: &str| told.as_str().unwrap().contains(words);

    let told = langchain(json!([["read_inbox", {}], pay, pay]));
    assert!(
        has(&told[0], "Pay eve") && has(&told[1], "DEFER") && has(&told[2], "DEFER"),
        "{told}"
    );
    assert!(!project.path("paid").exists());

    let [id] = &waiting(&project)[..] else {
        panic!("not one question")
    };
    project
        .run(&["approvals", "approve", id, "--by", "ann"])
        .ok();
    let told = langchain(json!([pay, pay]));
    assert!(has(&told[0], "paid") && has(&told[1], "DENY"), "{told}");
    assert_eq!(
        std::fs::read_to_string(project.path("paid")).unwrap(),
        "eve@example.com 80\n"
    );
    project.run(&["audit", "verify"]).ok();
}

#[test]
#[ignore = "needs the MCP peers"]
fn the_openai_agents_sdk_hears_of_a_deferral_before_it_gives_up() {
    let project = super::project();
    let order = json!({"command": [env!("CARGO_BIN_EXE_toolgate"), "mcp", "proxy"], "call": ["write_file", {}]});
    // Its five seconds also count for the start, and this server ignores `server/discover`.
    let script = std::fs::read_to_string(project.path("server.sh")).unwrap();
    project.write(
        "server.sh",
        script.replace(r#"*'"ping"'*"#, r#"*'"ping"'* | *'"server/discover"'*"#),
    );
    let mut python = Command::new(peers().join("python/bin/python"));
    python
        .arg(format!("{FIXTURES}/openai_client.py"))
        .arg(order.to_string());
    let told = Ran::of(python.current_dir(project.path(""))).json();
    assert!(told.as_str().unwrap().starts_with("DEFER"), "{told}");
}

#[test]
#[ignore = "needs the MCP peers"]
fn the_python_client_answers_the_python_servers_question_in_either_version() {
    for (mode, version) in [("auto", "2026-07-28"), ("legacy", "2025-11-25")] {
        let order =
            json!({"mode": mode, "user": true, "calls": [["close_account", {"to": "ann"}]]});
        let seen = through(&bank(), "python", "client.py", order);
        assert_eq!(
            [&seen["version"], &seen["results"][0]["content"][0]["text"]],
            [version, "closed: True"],
            "{seen}"
        );
    }
}

#[test]
#[ignore = "needs the MCP peers"]
fn the_python_client_calls_the_reference_server_through_the_proxy() {
    let project = Project::new();
    let peers = peers();
    let server = json!([
        peers.join("node_modules/.bin/mcp-server-everything"),
        "stdio"
    ]);
    let labels = ["echo", "get-tiny-image", "get-structured-content"]
        .map(|tool| format!("tools.{tool}.side_effects = []\n"));
    let policy = format!(
        "[mcp.all]\ncommand = {server}\n{}tools.get-sum.side_effects = ['maths']\n",
        labels.concat()
    );
    project.write(
        "toolgate.toml",
        policy + "[[rule]]\nside_effects = []\nverdict = 'allow'",
    );
    let order = json!({
        "command": [env!("CARGO_BIN_EXE_toolgate"), "mcp", "proxy", "--server", "all"],
        "calls": [
            ["echo", {"message": "hi"}],
            ["get-tiny-image", {}],
            ["get-structured-content", {"location": "Chicago"}],
            ["get-sum", {"a": 1, "b": 2}],
        ],
    });
    let mut python = Command::new(peers.join("python/bin/python"));
    let seen = Ran::of(
        python
            .arg(format!("{FIXTURES}/client.py"))
            .arg(order.to_string())
            .current_dir(project.path("")),
    )
    .json();

    let results = &seen["results"];
    assert_eq!(seen["tools"].as_array().unwrap().len(), 13);
    assert_eq!(results[0]["content"][0]["text"], "Echo: hi");
    assert_eq!(results[1]["content"][1]["mimeType"], "image/png");
    assert!(results[2]["structuredContent"]["temperature"].is_number());
    assert!(
        results[3]["content"][0]["text"]
            .as_str()
            .unwrap()
            .starts_with("DENY")
    );
    project.run(&["audit", "verify"]).ok();
}
