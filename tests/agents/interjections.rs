//! What the user writes while a call waits for approval.

use toolgate::PausedRun;

use super::*;

async fn pause(run: Run) -> PausedRun {
    run.session("s").await.unwrap().paused().unwrap()
}

#[tokio::test]
async fn the_user_is_answered_while_the_call_goes_on_waiting_and_then_runs_once() {
    let (runner, effects) = runner().await;
    let model = script()
        .calls([("refund", pay("HELD-1", 5)), ("refund", pay("A-1", 6))])
        .call("refund", pay("HELD-1", 5))
        .say("It still waits.")
        .say("You are welcome.")
        .say("It is refunded.");
    let agent = named("test", &model).build().unwrap();
    let first = pause(runner.run(&agent, "HELD-1 and A-1")).await;
    assert_eq!(first.reply(), None);

    for (prompt, reply) in [
        ("Any news?", "It still waits."),
        ("Thanks.", "You are welcome."),
    ] {
        let again = pause(runner.run(&agent, prompt)).await;
        assert_eq!(
            (again.id(), again.pending(), again.reply()),
            (first.id(), first.pending(), Some(reply))
        );
    }
    let told = model.tool_results();
    assert!(
        told[0].contains("has not run") && told[1].contains("waits for a person"),
        "{told:?}"
    );
    assert!(told[2].contains("approval already"), "{told:?}");
    assert_eq!(
        (runner.pending().await.unwrap().len(), effects.all().len()),
        (1, 0)
    );

    runner.approve(first.pending()[0].id, "ann").await.unwrap();
    assert_eq!(
        finish(runner.resume(&agent, first.id())).await.output(),
        "It is refunded."
    );
    assert_eq!(effects.all(), ["refund HELD-1 5"]);
    assert_eq!(model.tool_results().last().unwrap(), "refunded 5");
}

#[tokio::test]
async fn the_waiting_call_is_judged_with_what_ran_after_it() {
    let (runner, effects) = runner().await;
    let model = script()
        .call("refund", pay("HELD-1", 60))
        .call("refund", pay("A-1", 60))
        .say("Done.")
        .say("No.");
    let agent = named("test", &model).build().unwrap();
    let paused = pause(runner.run(&agent, "HELD-1")).await;
    pause(runner.run(&agent, "And A-1")).await;
    runner.approve(paused.pending()[0].id, "ann").await.unwrap();
    finish(runner.resume(&agent, paused.id())).await;
    assert_eq!(effects.all(), ["refund A-1 60"]);
    assert!(model.tool_results().last().unwrap().starts_with("DENY"));
}

#[tokio::test]
async fn an_approved_call_runs_though_a_later_one_still_waits() {
    let (runner, effects) = runner().await;
    let model = script()
        .call("refund", pay("HELD-1", 1))
        .call("refund", pay("HELD-1", 2))
        .say("Both are settled.");
    let agent = named("test", &model).build().unwrap();
    pause(runner.run(&agent, "HELD-1")).await;
    let both = pause(runner.run(&agent, "Another")).await;
    runner.approve(both.pending()[0].id, "ann").await.unwrap();
    let one = runner
        .resume(&agent, both.id())
        .await
        .unwrap()
        .paused()
        .unwrap();
    assert_eq!(
        (effects.all(), one.pending()),
        (vec!["refund HELD-1 1".into()], &both.pending()[1..])
    );

    runner
        .reject(one.pending()[0].id, "ann", "no")
        .await
        .unwrap();
    finish(runner.resume(&agent, both.id())).await;
    let told = model.tool_results();
    assert!(
        told[1].contains("rejected") && told[2] == "refunded 1",
        "{told:?}"
    );
}

#[tokio::test]
async fn a_call_that_was_approved_meanwhile_runs_before_the_model_answers() {
    let (runner, effects) = runner().await;
    let model = script().call("refund", pay("HELD-1", 1)).say("It is done.");
    let agent = named("test", &model).build().unwrap();
    let paused = pause(runner.run(&agent, "HELD-1")).await;
    runner.approve(paused.pending()[0].id, "ann").await.unwrap();
    let run = finish(runner.run(&agent, "Any news?").session("s")).await;
    assert_eq!((run.id(), effects.all().len()), (paused.id(), 1));
    assert_eq!(model.tool_results().last().unwrap(), "refunded 1");
}

#[tokio::test]
async fn a_message_with_a_key_joins_once_and_guardrails_and_owners_still_hold() {
    let (runner, _) = runner().await;
    let model = script()
        .call("refund", pay("HELD-1", 1))
        .say("Waiting.")
        .say("Done.");
    let polite = |text: String| async move {
        if text == "rude" {
            Err("rude".into())
        } else {
            Ok(())
        }
    };
    let agent = named("test", &model)
        .input_guardrail(polite)
        .build()
        .unwrap();
    let paused = pause(runner.run(&agent, "HELD-1")).await;
    for _ in 0..2 {
        assert_eq!(
            pause(runner.run(&agent, "Hello?").id("m2")).await.reply(),
            Some("Waiting.")
        );
    }
    let refused = runner.run(&agent, "rude").session("s").await.unwrap_err();
    assert!(matches!(refused.kind(), RunErrorKind::InputGuardrail(_)));
    assert!(
        runner
            .run(&agent, "Hi")
            .actor("eve")
            .session("s")
            .await
            .is_err()
    );
    assert_eq!(
        (model.requests(), runner.pending().await.unwrap().len()),
        (2, 1)
    );

    runner.approve(paused.pending()[0].id, "ann").await.unwrap();
    finish(runner.resume(&agent, paused.id())).await;
    let again = finish(runner.run(&agent, "Hello?").id("m2").session("s")).await;
    assert_eq!((again.id(), model.requests()), (paused.id(), 3));
}

#[tokio::test]
async fn an_approval_is_acted_on_though_the_model_may_take_no_more_turns() {
    let (runner, effects) = runner().await;
    let model = script().call("refund", pay("HELD-1", 1));
    let agent = named("test", &model).max_total_tokens(1).build().unwrap();
    let paused = pause(runner.run(&agent, "HELD-1")).await;
    runner
        .run(&agent, "Any news?")
        .session("s")
        .await
        .unwrap_err();
    runner.approve(paused.pending()[0].id, "ann").await.unwrap();
    runner.resume(&agent, paused.id()).await.unwrap_err();
    assert_eq!(effects.all(), ["refund HELD-1 1"]);
}

#[tokio::test]
async fn a_call_that_waits_inside_a_sub_agent_cannot_be_made_again() {
    let (runner, effects) = runner().await;
    let billing = named(
        "billing",
        &script().call("refund", pay("HELD-1", 5)).say("Refunded."),
    )
    .build()
    .unwrap();
    let model = script()
        .call("billing", ask("Refund it."))
        .call("refund", pay("HELD-1", 5))
        .say("It waits.")
        .say("Done.");
    let agent = named("test", &model)
        .agent_tool(&billing, "Billing.")
        .build()
        .unwrap();
    pause(runner.run(&agent, "HELD-1")).await;
    let paused = pause(runner.run(&agent, "Please refund it.")).await;
    assert_eq!(
        (paused.pending().len(), paused.reply()),
        (1, Some("It waits."))
    );
    runner.approve(paused.pending()[0].id, "ann").await.unwrap();
    finish(runner.resume(&agent, paused.id())).await;
    assert_eq!(effects.all(), ["refund HELD-1 5"]);
}
