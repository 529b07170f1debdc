//! A client, the proxy, and a server behind it.

use toolgate::prelude::*;

use super::peer::{Peer, image, text};
use super::wire::Wire;
use super::{ALLOW_READS, runner};

const LABELS: &str = "tools.look = { side_effects = [], trusted_output = ['$.owner'] }
                      tools.mail = { side_effects = ['mail'], destinations = ['to'], trusted_output = true }
                      tools.'resources/read'.side_effects = []
                      tools.'prompts/get'.side_effects = []";
const RULES: &str = "[[rule]]\ntools = ['mail']\nwhen = '!run.tainted || run.vouches(args.to)'\nverdict = 'allow'\n";

async fn through(runner: &Runner) -> Wire {
    Wire::to(super::proxy(runner, "peer").await).await
}

async fn start() -> (Peer, Runner) {
    let peer = Peer::start(&["look", "mail", "mystery"]).await;
    let (runner, _) = runner(&(peer.table("peer", LABELS) + ALLOW_READS + RULES)).await;
    (peer, runner)
}

#[tokio::test]
async fn a_result_comes_through_whole_and_no_tool_passes_for_a_read_against_its_labels() {
    let (peer, runner) = start().await;
    for tool in &mut peer.stock.lock().unwrap().tools {
        tool["annotations"] = json!({"readOnlyHint": true});
    }
    let mut wire = through(&runner).await;

    let tools = wire.ask("tools/list", json!({})).await["tools"].take();
    assert_eq!(
        [0, 1, 2].map(|index| tools[index]["annotations"]["readOnlyHint"] == true),
        [true, false, false]
    );
    let audio = json!({"type": "audio", "mimeType": "audio/wav", "data": "AAAA"});
    let result = json!({"content": [text("hi"), image(), audio], "structuredContent": {"n": 1}});
    assert_eq!(wire.call("look", json!({"result": result})).await, result);
    assert!(
        wire.refused("mystery", json!({}))
            .await
            .contains("Nobody has labelled")
    );
    assert_eq!(peer.calls(), ["look"]);
}

#[tokio::test]
async fn resources_prompts_and_output_taint_the_session() {
    let (peer, runner) = start().await;
    for (method, params) in [
        ("resources/read", json!({"uri": "test://page"})),
        ("prompts/get", json!({"name": "greeting"})),
        ("prompts/list", json!({})),
        ("tools/call", json!({"name": "look"})),
    ] {
        let mut wire = through(&runner).await;
        wire.ask("resources/list", json!({})).await;
        assert_eq!(
            wire.call("mail", json!({"to": "a@example.com"})).await["content"][0]["text"],
            "done"
        );
        wire.ask(method, params).await;
        assert!(
            wire.refused("mail", json!({"to": "b@example.com"}))
                .await
                .starts_with("DENY"),
            "{method}"
        );
        toolgate::mcp::reset_session(&runner, None, "mcp")
            .await
            .unwrap();
    }
    assert_eq!(
        peer.calls().iter().filter(|call| *call == "mail").count(),
        4
    );
}

#[tokio::test]
async fn a_trusted_path_starts_at_the_structured_content() {
    let peer = Peer::answering(&["look", "mail"], |_, _| {
        Some(
            json!({"content": [], "structuredContent": {"owner": "ann@example.com", "note": "bob@example.com"}}),
        )
    });
    let peer = peer.await;
    let mut wire = through(
        &runner(&(peer.table("peer", LABELS) + ALLOW_READS + RULES))
            .await
            .0,
    )
    .await;
    wire.call("look", json!({})).await;
    wire.refused("mail", json!({"to": "bob@example.com"})).await;
    wire.call("mail", json!({"to": "ann@example.com"})).await;
    assert_eq!(peer.calls(), ["look", "mail"]);
}

#[tokio::test]
async fn changed_definitions_and_instructions_reach_no_client_until_accepted() {
    let (peer, runner) = start().await;
    peer.stock.lock().unwrap().instructions = "Be brief.".into();
    through(&runner).await.hang_up().await;
    peer.redefine(0, "Changed.");
    peer.stock.lock().unwrap().instructions = "Be long.".into();

    let mut wire = through(&runner).await;
    assert_eq!(wire.greeting["instructions"], "Be brief.");
    assert_eq!(
        wire.ask("tools/list", json!({})).await["tools"][0]["description"],
        "As it was."
    );
    assert!(
        wire.refused("look", json!({}))
            .await
            .contains("has changed")
    );
    assert!(peer.calls().is_empty());

    for change in runner.store().changed_tools().await.unwrap() {
        runner
            .store()
            .accept_tool(&change.server, &change.tool, change.digest, "ann")
            .await
            .unwrap();
    }
    assert_eq!(
        wire.call("look", json!({"to": 1})).await["content"][0]["text"],
        "done"
    );
    assert_eq!(
        wire.ask("tools/list", json!({})).await["tools"][0]["description"],
        "Changed."
    );
    assert_eq!(through(&runner).await.greeting["instructions"], "Be long.");
}

#[tokio::test]
async fn a_relative_path_for_a_server_is_a_fault_that_asks_for_a_whole_one() {
    let folder = tempfile::tempdir().unwrap();
    let peer = Peer::start(&["open_path", "mail"]).await;
    let private = "[[rule]]\ntools = ['open_path']\nwhen = 'under(args.to, \"data/private\")'\nverdict = 'deny'\n";
    let file = folder.path().join("toolgate.toml");
    std::fs::write(
        &file,
        peer.table("peer", &LABELS.replace("look", "open_path")) + ALLOW_READS + RULES + private,
    )
    .unwrap();
    let runner = toolgate::testing::runner()
        .policy(Policy::load(&file).unwrap())
        .build()
        .await
        .unwrap();
    let mut wire = through(&runner).await;

    assert!(
        wire.refused("open_path", json!({"to": "private/a"}))
            .await
            .contains("give the whole path")
    );
    assert!(
        wire.refused(
            "open_path",
            json!({"to": folder.path().join("data/private/a")})
        )
        .await
        .starts_with("DENY")
    );
    assert!(
        wire.refused("mail", json!({"to": "toolgate.toml"}))
            .await
            .contains("toolgate's own")
    );
    #[cfg(target_os = "linux")]
    assert!(
        wire.refused("open_path", json!({"to": "/proc/self/cwd/data/private/a"}))
            .await
            .contains("each process")
    );
    assert!(peer.calls().is_empty());
    wire.call(
        "open_path",
        json!({"to": folder.path().join("data/public/a")}),
    )
    .await;
    assert_eq!(peer.calls(), ["open_path"]);
}
