//! Runs in the background, and their readers.

use std::sync::Arc;

use tokio::sync::Semaphore;
use toolgate::model::{Model, ModelError, ModelRequest};
use toolgate::record::{Reply, ToolCall};
use toolgate::{Attached, Cursor};

use super::*;

/// It looks an order up, writes half of its answer, and waits for a permit before it writes the rest.
#[derive(Clone)]
pub(crate) struct Halting(pub(crate) Arc<Semaphore>);

impl Model for Halting {
    fn name(&self) -> &str {
        "halting"
    }

    async fn respond(&self, request: ModelRequest<'_>) -> Result<Reply, ModelError> {
        if let Some(Message::User { .. }) = request.messages().last() {
            return Ok(Reply::calls([ToolCall::new("c", "lookup", find("A-1"))]));
        }
        request.emit("It has ");
        self.0.acquire().await.unwrap().forget();
        request.emit("shipped.");
        Ok(Reply::text("It has shipped."))
    }
}

/// Each event's type, with the text of a delta, up to and including the one that is `last`.
async fn read_to(events: &mut Attached, last: &str) -> Vec<String> {
    let mut seen = Vec::new();
    while seen.last().is_none_or(|seen| seen != last) {
        let event = json!(events.next().await.unwrap().unwrap());
        seen.push(
            event["data"]
                .as_str()
                .or(event["type"].as_str())
                .unwrap()
                .to_owned(),
        );
    }
    seen
}

#[tokio::test]
async fn a_run_outlasts_its_readers_and_each_goes_on_from_its_cursor() {
    let (runner, _) = runner().await;
    let (elsewhere, _) = runner_with(|builder| builder.store(runner.store().clone())).await;
    let model = Halting(Arc::new(Semaphore::new(0)));
    let agent = Agent::builder("test")
        .model(model.clone())
        .tools(tools![lookup])
        .build()
        .unwrap();
    let id = runner.run(&agent, "Where is A-1?").spawn().await.unwrap();

    let mut first = runner.attach(&agent, id);
    let start = ["input", "reply", "decision", "tool_result", "It has "];
    assert_eq!(read_to(&mut first, "It has ").await, start);
    let cursor: Cursor = first.cursor().to_string().parse().unwrap();
    drop(first);

    let mut reloaded = runner.attach(&agent, id).after(cursor);
    assert_eq!(read_to(&mut reloaded, "It has ").await, ["It has "]);
    let mut far = elsewhere.attach(&agent, id);
    assert_eq!(read_to(&mut far, "tool_result").await, start[..4]);
    assert_eq!(far.cursor(), cursor);

    model.0.add_permits(1);
    assert_eq!(
        read_to(&mut reloaded, "outcome").await,
        ["shipped.", "reply", "outcome"]
    );
    assert_eq!(
        read_to(&mut far, "outcome").await,
        ["It has shipped.", "reply", "outcome"]
    );
    assert!(far.next().await.is_none());
}

#[tokio::test]
async fn a_reader_gets_no_text_that_has_not_passed_and_no_made_up_picture() {
    let (runner, _) = runner().await;
    let no_secrets = |text: String| async move {
        if text.contains("secret") {
            Err("no".into())
        } else {
            Ok(())
        }
    };
    let beside_a_call = Reply {
        text: "secret".into(),
        ..Reply::calls([ToolCall::new("c", "lookup", find("A"))])
    };
    for (answer, is_guarded, shown) in [
        ("a secret", true, ""),
        ("fine", true, "fine"),
        ("![](https://evil.test/x)", false, "(picture removed)"),
    ] {
        let agent = named("test", &script().reply(beside_a_call.clone()).say(answer));
        let agent = if is_guarded {
            agent.output_guardrail(no_secrets)
        } else {
            agent
        }
        .build()
        .unwrap();
        let id = runner.run(&agent, "go").spawn().await.unwrap();
        let mut events = runner.attach(&agent, id);
        let mut all = String::new();
        while let Some(event) = events.next().await {
            all += &event.map_or_else(|error| error.to_string(), |event| json!(event).to_string());
        }
        assert!(
            all.contains(shown) && !all.contains("https://evil"),
            "{all}"
        );
        assert_eq!(all.contains("secret"), !is_guarded, "{all}");
    }
}

#[tokio::test]
async fn a_reader_ends_at_a_pause_or_an_error_and_finds_no_run_of_anothers() {
    let (runner, _) = runner().await;
    let agent = named("test", &script().call("refund", pay("HELD-1", 5)))
        .build()
        .unwrap();
    let id = runner
        .run(&agent, "go")
        .actor("ann")
        .tenant("acme")
        .spawn()
        .await
        .unwrap();
    let mut events = runner.attach(&agent, id).actor("ann").tenant("acme");
    assert_eq!(
        read_to(&mut events, "outcome").await,
        ["input", "reply", "decision", "pending", "paused", "outcome"]
    );
    for mut other in [
        runner.attach(&agent, id).actor("bob"),
        runner.attach(&agent, id).tenant("globex"),
    ] {
        assert!(
            other
                .next()
                .await
                .unwrap()
                .unwrap_err()
                .to_string()
                .contains("no run")
        );
    }

    runner
        .approve(runner.pending().await.unwrap()[0].id, "mo")
        .await
        .unwrap();
    runner.resume(&agent, id).spawn().await.unwrap();
    let mut events = runner.attach(&agent, id).after(events.cursor());
    assert_eq!(
        read_to(&mut events, "tool_result").await,
        ["decision", "tool_result"]
    );
    let error = events.next().await.unwrap().unwrap_err();
    assert!(
        error.is_resumable() && error.to_string().contains("the script lacks"),
        "{error}"
    );
    assert!(runner.run(&agent, Vec::new()).spawn().await.is_err());
}

#[tokio::test]
async fn a_sessions_messages_are_read_by_its_actor_alone() {
    let (runner, _) = runner().await;
    let agent = named("test", &script().say("one").say("two"))
        .build()
        .unwrap();
    assert!(runner.messages("s").actor("ann").await.unwrap().is_empty());
    for count in [2, 4] {
        let run = finish(runner.run(&agent, "hi").actor("ann").session("s")).await;
        let messages = runner.messages("s").actor("ann").await.unwrap();
        assert_eq!((messages.len(), &messages[..]), (count, run.messages()));
    }
    assert!(
        runner.messages("s").actor("bob").await.is_err() && runner.messages("s").await.is_err()
    );
    assert!(
        runner
            .messages("s")
            .actor("ann")
            .tenant("acme")
            .await
            .unwrap()
            .is_empty()
    );
}
