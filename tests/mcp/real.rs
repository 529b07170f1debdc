//! The reference filesystem server, and the official Python client.

use toolgate::mcp::{Client, Server};
use toolgate::prelude::*;
use toolgate::testing::ScriptedModel;

use super::{ALLOW_READS, TOKEN, peers, play, runner};
use crate::support::{agent, lookup, refund};

#[tokio::test]
#[ignore = "needs the MCP peers"]
async fn a_write_through_the_filesystem_server_is_denied_then_approved_and_made_once() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("notes.txt");
    std::fs::write(&file, "before").unwrap();
    let command = json!([
        peers().join("node_modules/.bin/mcp-server-filesystem"),
        folder.path()
    ]);
    let policy = format!(
        "[mcp.files]\ncommand = {command}\n[mcp.files.tools]\nread_text_file = {{ side_effects = [] }}
         write_file = {{ side_effects = ['filesystem_modification'], destinations = ['path'] }}\n{ALLOW_READS}"
    );
    let write = json!({"path": file, "content": "after"});
    let content = || std::fs::read_to_string(&file).unwrap();

    let (strict, _) = runner(&policy).await;
    let client = Client::connect(&strict).await.unwrap();
    assert_eq!(client.tools().unwrap().definitions().unwrap().len(), 14);
    let (_, told) = play(
        &strict,
        &client,
        &[
            ("read_text_file", json!({"path": file})),
            ("write_file", write.clone()),
        ],
    )
    .await;
    assert!(
        told[0] == r#"{"content":"before"}"# && told[1].starts_with("DENY"),
        "{told:?}"
    );
    assert_eq!(content(), "before");
    client.close().await;

    let (runner, _) = runner(&format!(
        "{policy}[[rule]]\ntools = ['write_file']\nverdict = 'defer'"
    ))
    .await;
    let client = Client::connect(&runner).await.unwrap();
    let agent = agent(
        &ScriptedModel::new().call("write_file", write).say("Done."),
        client.tools().unwrap(),
    );
    let Outcome::Paused(run) = runner.run(&agent, "Go.").await.unwrap() else {
        panic!("it was not deferred")
    };
    assert_eq!(content(), "before");
    runner
        .approve(runner.pending().await.unwrap()[0].id, "ann")
        .await
        .unwrap();
    runner
        .resume(&agent, run.id())
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(content(), "after");

    std::fs::write(&file, "edited since").unwrap();
    runner
        .resume(&agent, run.id())
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(content(), "edited since");
    client.close().await;
}

#[tokio::test]
#[ignore = "needs the MCP peers"]
async fn the_python_client_lists_and_calls_our_tools_over_http() {
    let (runner, effects) = runner(ALLOW_READS).await;
    let listener = Server::new(&runner, "shop", tools![lookup, refund])
        .await
        .unwrap()
        .listen(0, TOKEN)
        .await
        .unwrap();
    let calls = json!([["lookup", {"order": "A-1"}], ["refund", {"order": "A-1", "amount": 5}]]);
    let mut python = tokio::process::Command::new(peers().join("python/bin/python"));
    python
        .arg("tests/mcp/client.py")
        .arg(json!({"url": listener.url(), "token": TOKEN, "calls": calls}).to_string());
    tokio::spawn(listener.serve());

    let output = python.output().await.unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let seen: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(seen["version"], "2026-07-28");
    assert_eq!(seen["tools"], json!(["lookup", "refund"]));
    assert_eq!(seen["results"][0]["structuredContent"]["total"], 120);
    assert_eq!(seen["results"][1]["isError"], true);
    assert_eq!(effects.all(), ["lookup A-1"]);
}
