//! A server that is a child process.

use std::time::Duration;

use toolgate::mcp::{Client, Server};
use toolgate::prelude::*;

use super::wire::Wire;
use super::{ALLOW_READS, play, runner};
use crate::durable::waiting::until;

async fn runner_with(lines: &str) -> Runner {
    let script = json!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mcp/server.sh"));
    let labels = ["pid", "variables", "die", "freeze", "change"]
        .map(|tool| format!("tools.{tool}.side_effects = []\n"));
    runner(&format!(
        "[mcp.sh]\ncommand = ['sh', {script}]\n{lines}\n{}{ALLOW_READS}",
        labels.concat()
    ))
    .await
    .0
}

async fn told(runner: &Runner, client: &Client, tools: &[&str]) -> Vec<String> {
    play(
        runner,
        client,
        &tools
            .iter()
            .map(|tool| (*tool, json!({})))
            .collect::<Vec<_>>(),
    )
    .await
    .1
}

fn is_running(pid: &str) -> bool {
    std::process::Command::new("sh")
        .args(["-c", &format!("kill -0 {pid}")])
        .output()
        .unwrap()
        .status
        .success()
}

#[tokio::test]
async fn a_child_gets_only_the_variables_that_it_is_given_and_its_secrets_stay_out() {
    let runner = runner_with("env.GIVEN = 'given'\nsecret_env = ['CARGO_PKG_NAME']").await;
    let client = Client::connect(&runner).await.unwrap();
    assert!(std::env::var("CARGO_MANIFEST_DIR").is_ok());
    assert_eq!(
        told(&runner, &client, &["variables"]).await,
        ["given none [REDACTED]"]
    );
}

#[tokio::test]
async fn a_child_that_dies_or_freezes_costs_one_call_and_is_replaced() {
    let runner = runner_with("timeout = '5s'").await;
    let client = Client::connect(&runner).await.unwrap();

    let told = told(&runner, &client, &["pid", "die", "pid", "freeze", "pid"]).await;
    assert_eq!(
        told[1],
        "Error: the MCP server `sh` ended before it had answered"
    );
    assert_eq!(told[3], "Error: the MCP server `sh` gave no answer in 5s");
    assert_eq!(
        [0, 2, 4].map(|call| is_running(&told[call])),
        [false, false, true],
        "{told:?}"
    );
    client.close().await;
    assert!(!is_running(&told[4]));
}

#[tokio::test]
async fn a_child_ends_when_its_client_and_tools_are_dropped() {
    let runner = runner_with("").await;
    let pid = told(&runner, &Client::connect(&runner).await.unwrap(), &["pid"])
        .await
        .remove(0);
    assert!(pid.parse::<u32>().is_ok());
    until("the child has ended", async || !is_running(&pid)).await;
}

#[tokio::test]
async fn a_child_that_cannot_start_says_why() {
    for (command, words) in [
        ("['./no-such-server']", "install it"),
        (
            "['sh', '-c', 'echo no licence >&2']",
            "output was: no licence",
        ),
    ] {
        let (runner, _) = runner(&format!("[mcp.broken]\ncommand = {command}")).await;
        let error = Client::connect(&runner).await.unwrap_err().to_string();
        assert!(
            error.contains("`broken`") && error.contains(words),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_change_within_a_connection_is_passed_on_and_defers_the_tool() {
    let runner = runner_with("").await;
    let proxy = Server::proxy(
        &runner,
        "sh",
        runner.policy().mcp_servers().remove("sh").unwrap(),
    )
    .await
    .unwrap();
    let mut wire = Wire::to(proxy.approval_wait(Duration::ZERO)).await;
    wire.ask("tools/list", json!({})).await;

    wire.send("tools/call", json!({"name": "change"})).await;
    let messages = [wire.next().await, wire.next().await];
    assert!(
        messages
            .iter()
            .any(|message| message["method"] == "notifications/tools/list_changed"),
        "{messages:?}"
    );
    assert!(
        wire.refused("pid", json!({}))
            .await
            .contains("has changed this tool's definition")
    );
    wire.hang_up().await;
}
