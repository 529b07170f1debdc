//! Each budget has its own error, which keeps the run so far.

use std::time::Duration;

use toolgate::record::{Reply, ToolCall, Usage};

use super::*;

/// Three refunds and an answer, at 100 tokens a turn.
fn spender() -> ScriptedModel {
    let usage = Usage {
        input_tokens: 70,
        output_tokens: 30,
        ..Usage::default()
    };
    let turns =
        (1..=3).map(|amount| Reply::calls([ToolCall::new("a", "refund", pay("A-1", amount))]));
    turns
        .chain([Reply::text("done")])
        .fold(script(), |model, reply| {
            model.reply(Reply { usage, ..reply })
        })
}

type Cap = fn(AgentBuilder) -> AgentBuilder;

#[tokio::test]
async fn calls_and_tokens_are_capped_and_the_run_resumes_under_a_larger_budget() {
    let caps: [(Cap, _); 2] = [
        (|agent| agent.max_tool_calls(2), "MaxToolCalls(2)"),
        (|agent| agent.max_total_tokens(200), "MaxTokens(200)"),
    ];
    for (cap, kind) in caps {
        let (runner, effects) = runner().await;
        let error = runner
            .run(&cap(named("test", &spender())).build().unwrap(), "A-1")
            .await
            .unwrap_err();
        assert_eq!(
            (format!("{:?}", error.kind()), effects.all().len()),
            (kind.into(), 2)
        );
        assert!(
            error.is_resumable()
                && error.messages().len() >= 5
                && error.usage().total_tokens() >= 200
        );

        let run = finish(runner.resume(
            &named("test", &spender()).build().unwrap(),
            error.run_id().unwrap(),
        ))
        .await;
        assert_eq!(
            (run.usage(), effects.all().len()),
            (
                Usage {
                    input_tokens: 280,
                    output_tokens: 120,
                    ..Usage::default()
                },
                3
            )
        );
    }
}

#[tokio::test]
async fn a_model_that_reports_no_usage_still_reaches_the_cap_on_tokens() {
    let (runner, effects) = runner().await;
    let model = (1..=5)
        .fold(script(), |model, amount| {
            model.call("refund", pay("A-1", amount))
        })
        .say("done");
    let agent = named("test", &model)
        .max_total_tokens(2500)
        .build()
        .unwrap();
    let error = runner.run(&agent, "A-1 ".repeat(1000)).await.unwrap_err();
    assert!(
        matches!(error.kind(), RunErrorKind::MaxTokens(2500)),
        "{error}"
    );
    assert_eq!((effects.all().len(), error.usage()), (3, Usage::default()));
}

#[tokio::test]
async fn a_sub_agent_is_held_to_the_roots_budgets_and_to_its_own() {
    let none: Cap = |agent| agent;
    // The root's own call counts against the root alone.
    let rows: [(Cap, Cap, _); 4] = [
        (|root| root.max_tool_calls(3), none, "MaxToolCalls(3)"),
        (|root| root.max_total_tokens(200), none, "MaxTokens(200)"),
        (none, |child| child.max_tool_calls(2), "MaxToolCalls(2)"),
        (none, |child| child.max_total_tokens(200), "MaxTokens(200)"),
    ];
    let team = |root: Cap, child: Cap| {
        let child = child(named("child", &spender())).build().unwrap();
        root(named(
            "root",
            &script().call("child", ask("go")).say("done"),
        ))
        .agent_tool(&child, "Pays.")
        .build()
        .unwrap()
    };
    for (root, child, kind) in rows {
        let (runner, effects) = runner().await;
        let error = runner.run(&team(root, child), "A-1").await.unwrap_err();
        assert_eq!(
            (format!("{:?}", error.kind()), effects.all().len()),
            (kind.into(), 2)
        );
        let run = finish(runner.resume(&team(none, none), error.run_id().unwrap())).await;
        assert_eq!((run.usage().total_tokens(), effects.all().len()), (400, 3));
    }
}

#[tokio::test]
async fn a_turn_that_would_pass_the_cap_on_calls_runs_none_of_them() {
    let (runner, effects) = runner().await;
    let agent = named(
        "test",
        &script().calls([1, 2, 3].map(|amount| ("refund", pay("A-1", amount)))),
    )
    .max_tool_calls(2);
    assert!(runner.run(&agent.build().unwrap(), "go").await.is_err() && effects.all().is_empty());
}

/// Take a while.
#[function_tool(side_effects = ["write"])]
async fn dawdle(#[inject] effects: State<Effects>) {
    tokio::time::sleep(Duration::from_millis(100)).await;
    effects.note("dawdled");
}

#[tokio::test]
async fn time_is_capped_and_an_effect_under_way_finishes_once() {
    let limit = Duration::from_millis(50);
    let slow = || {
        named(
            "slow",
            &script()
                .call("dawdle", "{}")
                .call("refund", pay("A-1", 5))
                .say("done"),
        )
        .tools(tools![dawdle])
    };
    let above = |slow: AgentBuilder| {
        named("root", &script().call("slow", ask("go")).say("done"))
            .agent_tool(&slow.build().unwrap(), "Slow.")
    };
    for (capped, free) in [
        (slow().max_duration(limit), slow()),
        (above(slow().max_duration(limit)), above(slow())),
    ] {
        let (runner, effects) = runner().await;
        let error = runner
            .run(&capped.build().unwrap(), "A-1")
            .await
            .unwrap_err();
        assert!(
            matches!(error.kind(), RunErrorKind::MaxDuration(after) if *after == limit),
            "{error}"
        );
        finish(runner.resume(&free.build().unwrap(), error.run_id().unwrap())).await;
        assert_eq!(effects.all(), ["dawdled", "refund A-1 5"]);
    }
}

/// Fail.
#[function_tool(side_effects = [])]
async fn fail(#[inject] effects: State<Effects>, n: u32) -> Result<(), &'static str> {
    effects.note(n.to_string());
    Err("no")
}

#[tokio::test]
async fn repeating_one_failing_call_is_cut_short_and_only_turns_are_capped_by_default() {
    for (step, kind, ran) in [(0, "RepeatedFailure(\"fail\")", 4), (1, "MaxTurns(20)", 20)] {
        let (runner, effects) = runner().await;
        let model = (0..30).fold(script(), |model, turn| {
            model.call("fail", json!({"n": turn * step}))
        });
        let error = runner
            .run(
                &named("test", &model).tools(tools![fail]).build().unwrap(),
                "go",
            )
            .await
            .unwrap_err();
        assert_eq!(
            (format!("{:?}", error.kind()), effects.all().len()),
            (kind.into(), ran)
        );
    }
}
