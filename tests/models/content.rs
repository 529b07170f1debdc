//! Conversations that providers refuse as they are, through a double that enforces the refusals.

use toolgate::prelude::*;
use toolgate::record::{Image, ToolCall, ToolResult};

use super::stage::{cases, order};
use super::wire::{Api, Wire, call, say};

#[tokio::test]
async fn calls_from_elsewhere_get_ids_and_names_that_the_provider_takes() {
    let long = "x".repeat(70);
    let mut history = vec![Message::user("go")];
    for (id, name) in [
        (&*long, "lookup"),
        ("call_0", "lookup<|channel|>"),
        ("call_0", ""),
        ("a.b", "lookup"),
        ("a:b", "lookup"),
    ] {
        history.push(Message::calls([ToolCall::new(id, name, order("A"))]));
        history.push(Message::tool(id, "found"));
    }
    for case in cases() {
        let stage = case.enforce(&[say("ok")]).await;
        stage
            .finish(
                &stage.agent(),
                [&history[..], &[Message::user("and?")]].concat(),
            )
            .await
            .unwrap();
        let ids: Vec<_> = stage.calls(0).into_iter().map(|(id, _)| id).collect();
        assert_eq!(
            (ids.len(), ids),
            (5, stage.results(0).into_iter().map(|(id, _)| id).collect())
        );
    }
}

#[tokio::test]
async fn a_call_of_a_name_that_no_tool_can_have_is_answered_and_does_not_spoil_the_next_request() {
    for case in cases() {
        let stage = case
            .enforce(&[call("a", "functions.lookup", order("A")), say("ok")])
            .await;
        stage.run().await.unwrap();
        assert!(stage.results(1)[0].1.contains("no tool named") && stage.effects.all().is_empty());
    }
}

#[tokio::test]
async fn blank_texts_and_odd_pictures_are_mended() {
    let jpeg = [0xff, 0xd8, 0xff, 0xe0];
    let images = [
        Image::from_bytes("image/svg+xml", b"<svg/>"),
        Image::from_bytes("image/png", &jpeg),
        Image::from_bytes("image/jpg", b"jpg"),
        Image::Url("data:image/png;base64,cG5n".into()),
    ];
    let failed = ToolResult {
        id: "a".into(),
        call: None,
        content: "".into(),
        images: Vec::new(),
        failed: true,
    };
    let history = [
        Message::user_with_images("", images),
        Message::calls([ToolCall::new("a", "lookup", order("A"))]),
        Message::Tool(failed),
        Message::assistant("Well."),
        Message::user(" "),
    ];
    for case in cases() {
        let stage = case.enforce(&[say("ok")]).await;
        stage.finish(&stage.agent(), history.clone()).await.unwrap();
        let first = stage.conversation(0)[0].to_string();
        assert!(
            ["image/svg+xml", "/9j/", "anBn", "cG5n"]
                .iter()
                .all(|part| first.contains(part)),
            "{first}"
        );
    }
}

#[tokio::test]
async fn reasoning_that_is_only_an_id_is_not_sent_back_to_a_server_that_stored_nothing() {
    let case = super::stage::Case {
        api: Api::Responses,
        streamed: false,
    };
    let mut body = case
        .api
        .body(&call("a", "lookup", order("A")).reasoned("c2ln"));
    body["output"][0]["encrypted_content"].take();
    let stage = case
        .serve([Wire::json(200, body), case.wire(&say("ok"))])
        .await;
    stage.run().await.unwrap();
    assert_eq!(super::rules::check(case.api, &stage.body(1)), Ok(()));
    // With its id, the call would need that reasoning beside it.
    assert_eq!(stage.conversation(1)[1].get("id"), None);
}
