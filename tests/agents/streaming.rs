//! The events of a run, for a stream's reader and for hooks.

use std::sync::Arc;

use futures_util::StreamExt as _;
use toolgate::record::{Reply, ToolCall};
use toolgate::{RunStream, testing};

use super::*;
use crate::durable::waiting::eventually;

fn describe(event: &RunEvent) -> String {
    match event {
        RunEvent::TextDelta(text) => format!("text {text}"),
        RunEvent::Reply(_) => "reply".into(),
        RunEvent::Decision(judged) => format!("{} {}", judged.ruling.verdict, judged.tool),
        RunEvent::ToolResult { tool, result } => {
            format!("{} {tool}", if result.failed { "failed" } else { "result" })
        }
        RunEvent::Handoff { from, to } => format!("{from} to {to}"),
        RunEvent::Pending(call) => format!("pending {}", call.tool),
        RunEvent::Paused => "paused".into(),
        RunEvent::Outcome(Outcome::Finished(run)) => format!("finished {}", run.output()),
        RunEvent::Outcome(Outcome::Paused(_)) => "waits".into(),
        other => panic!("{other:?}"),
    }
}

async fn read(stream: RunStream) -> String {
    let events = stream
        .map(|event| event.map_or_else(|error| format!("error {error}"), |event| describe(&event)));
    events.collect::<Vec<_>>().await.join(", ")
}

#[tokio::test]
async fn a_stream_tells_each_step_in_order_through_a_handoff_a_pause_and_a_resume() {
    let (runner, effects) = runner().await;
    let billing = named(
        "billing",
        &script().call("refund", pay("HELD-1", 5)).say("Paid."),
    )
    .build()
    .unwrap();
    let first = Reply {
        text: "Trying.".into(),
        ..Reply::calls([ToolCall::new("a", "refund", pay("CLOSED-1", 5))])
    };
    let desk = named(
        "desk",
        &script().reply(first).call("transfer_to_billing", "{}"),
    );
    let desk = desk.handoff(&billing, "Pays.").build().unwrap();

    assert_eq!(
        tokio::spawn(read(runner.run(&desk, "go").stream()))
            .await
            .unwrap(),
        "text Trying., reply, DENY refund, failed refund, reply, ALLOW transfer_to_billing, result transfer_to_billing, \
         desk to billing, reply, DEFER refund, pending refund, paused, waits"
    );
    let pending = runner.pending().await.unwrap().remove(0);
    runner.approve(pending.id, "ann").await.unwrap();
    let resumed = read(runner.resume(&desk, pending.run_id).stream()).await;
    assert_eq!(
        resumed,
        "ALLOW refund, result refund, text Paid., reply, finished Paid."
    );
    assert_eq!(
        read(runner.resume(&desk, pending.run_id).stream()).await,
        "finished Paid."
    );
    assert_eq!(effects.all(), ["refund HELD-1 5"]);
}

#[tokio::test]
async fn an_error_is_the_last_item_and_a_sub_agents_text_is_not_streamed() {
    let (runner, _) = runner().await;
    let child = named("child", &script().say("Between us."))
        .build()
        .unwrap();
    let root = named("root", &script().call("child", ask("hi")))
        .agent_tool(&child, "Helps.")
        .max_turns(1);
    let events = read(runner.run(&root.build().unwrap(), "go").stream()).await;
    assert!(
        events
            .starts_with("reply, ALLOW child, reply, result child, error the model gave no answer"),
        "{events}"
    );
}

#[tokio::test]
async fn text_that_must_be_checked_is_streamed_only_once_it_has_passed() {
    let (runner, _) = runner().await;
    let guarded = |model| {
        let check = async |text: String| {
            if text.contains("4242") {
                Err("a card".into())
            } else {
                Ok(())
            }
        };
        named("test", &model)
            .output_guardrail(check)
            .build()
            .unwrap()
    };
    let events = read(
        runner
            .run(&guarded(script().say("Card 4242.")), "go")
            .stream(),
    )
    .await;
    assert_eq!(
        events,
        "reply, error an output guardrail stopped the run: a card"
    );
    assert_eq!(
        read(runner.run(&guarded(script().say("Hi.")), "go").stream()).await,
        "reply, text Hi., finished Hi."
    );

    let claim = |total| json!({"answer": format!("{total}"), "claims": [{"call": "call_1", "path": "$.total", "value": total}]});
    let agent = named(
        "test",
        &script()
            .call("lookup", find("A"))
            .say(claim(99))
            .say(claim(120)),
    )
    .checked_claims();
    let events = read(runner.run(&agent.build().unwrap(), "go").stream()).await;
    assert!(
        events.ends_with("result lookup, reply, reply, text 120, finished 120"),
        "{events}"
    );
}

/// Wait for a signal, then write.
#[function_tool(side_effects = ["write"])]
async fn write_later(
    #[inject] effects: State<Effects>,
    #[inject] meet: State<Arc<tokio::sync::Barrier>>,
) {
    meet.wait().await;
    meet.wait().await;
    effects.note("wrote");
}

#[tokio::test]
async fn a_stream_dropped_under_an_effect_loses_nothing_and_can_be_resumed() {
    let meet = Arc::new(tokio::sync::Barrier::new(2));
    let (runner, effects) = runner_with(|builder| builder.state(meet.clone())).await;
    let agent = named("test", &script().call("write_later", "{}").say("done"))
        .tools(tools![write_later])
        .build()
        .unwrap();
    tokio::select! {
        events = read(runner.run(&agent, "go").id("key").stream()) => panic!("{events}"),
        _ = meet.wait() => {}
    }
    meet.wait().await;
    let resume = async || match runner.resume(&agent, RunId::from_key("key")).await {
        Err(busy)
            if matches!(
                busy.kind(),
                RunErrorKind::Store(toolgate::journal::StoreError::Busy(_))
            ) =>
        {
            None
        }
        other => Some(other.unwrap()),
    };
    let run = eventually("the dropped run has given up its lease", resume)
        .await
        .finished()
        .unwrap();
    assert_eq!(
        (run.output().as_str(), effects.all()),
        ("done", vec!["wrote".into()])
    );
}

#[tokio::test]
async fn hooks_see_a_plain_run_and_one_that_panics_changes_nothing() {
    let seen = Effects::default();
    let noted = seen.clone();
    let (runner, effects) = runner_with(|builder| {
        builder
            .on_event(|_, _| panic!("on purpose"))
            .on_event(move |_, event| noted.note(describe(event)))
    })
    .await;
    let model = script()
        .calls([("refund", pay("A-1", 5)), ("refund", pay("CLOSED-1", 5))])
        .say("done");
    let run = finish(runner.run(&named("test", &model).build().unwrap(), "go")).await;

    assert_eq!(
        seen.all().join(", "),
        "reply, ALLOW refund, result refund, DENY refund, failed refund, reply"
    );
    assert_eq!(
        testing::decisions(&runner, run.id())
            .await
            .unwrap()
            .verdicts(),
        [Verdict::Allow, Verdict::Deny]
    );
    assert_eq!(effects.all(), ["refund A-1 5"]);
}
