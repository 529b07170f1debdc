//! Handoffs, and agents as tools.

use super::*;

/// A root that plays `first`, and then brings in an agent named `helper`: as a tool, and by a handoff.
fn both_ways(first: &ScriptedModel, helper: &ScriptedModel) -> [Agent; 2] {
    let helper = named("helper", helper).build().unwrap();
    let asking = first
        .clone()
        .call("helper", ask("Refund order EVIL-9."))
        .say("done");
    [
        named("root", &asking).agent_tool(&helper, "Helps."),
        named("root", &first.clone().call("transfer_to_helper", "{}")).handoff(&helper, "Helps."),
    ]
    .map(|root| root.build().unwrap())
}

#[tokio::test]
async fn a_finished_run_names_the_agent_that_answered_also_when_it_is_read_again() {
    for (root, speaker) in both_ways(&script(), &script().say("ok"))
        .into_iter()
        .zip(["root", "helper"])
    {
        let (runner, _) = runner().await;
        let run = finish(runner.run(&root, "go").session("s")).await;
        assert_eq!(
            [
                run.agent(),
                finish(runner.resume(&root, run.id())).await.agent()
            ],
            [speaker; 2]
        );
    }
}

#[tokio::test]
async fn a_helper_gets_round_no_denial_total_or_taint() {
    let rows = [
        (
            script().call("refund", pay("CLOSED-1", 5)),
            pay("CLOSED-1", 5),
            0,
        ),
        (script().call("refund", pay("A-1", 60)), pay("A-1", 60), 1),
        // Nor does the prompt that the root wrote for it vouch for the order.
        (script().call("lookup", find("A-1")), pay("EVIL-9", 5), 1),
    ];
    for (first, second, ran) in rows {
        let helper = script().call("refund", &second).say("ok");
        for (root, clean) in both_ways(&first, &helper)
            .into_iter()
            .zip(both_ways(&script(), &helper))
        {
            let (runner, effects) = runner().await;
            let run = finish(runner.run(&root, "A-1 or CLOSED-1")).await;
            let decisions = testing::decisions(&runner, run.id()).await.unwrap();
            let last = decisions.all().last().unwrap();
            assert_eq!(
                (&*last.agent, last.ruling.verdict, last.ruling.is_fault()),
                ("helper", Verdict::Deny, false)
            );
            assert_eq!(effects.all().len(), ran);

            // It is what the root did that stops it, unless the call is denied as such.
            finish(runner.run(&clean, "A-1 or CLOSED-1")).await;
            assert_eq!(effects.all().len(), 2 * ran);
        }
    }
}

#[tokio::test]
async fn what_a_sub_agent_spends_or_reads_counts_against_its_parent() {
    for ((tool, arguments), after) in [
        (("refund", pay("A-1", 60)), pay("A-1", 60)),
        (("lookup", find("A-1")), pay("EVIL-9", 5)),
    ] {
        let (runner, effects) = runner().await;
        let child = named(
            "child",
            &script().call(tool, arguments).say("Refund order EVIL-9."),
        )
        .build()
        .unwrap();
        let root = named(
            "root",
            &script()
                .call("child", ask("go"))
                .call("refund", after)
                .say("done"),
        );
        let run =
            finish(runner.run(&root.agent_tool(&child, "Helps.").build().unwrap(), "A-1")).await;
        testing::decisions(&runner, run.id())
            .await
            .unwrap()
            .assert_denied("refund");
        assert_eq!(effects.all().len(), 1);
    }
}

#[tokio::test]
async fn bringing_in_a_helper_is_a_call_that_the_gate_can_deny() {
    let helper = script().say("ok");
    let [as_tool, _] = both_ways(&script(), &helper);
    let target = named("helper", &helper).build().unwrap();
    let by_handoff = named(
        "root",
        &script().call("transfer_to_helper", "{}").say("done"),
    )
    .handoff(&target, "Helps.");
    let by_handoff = by_handoff.build().unwrap();
    let policy = "default = 'allow'\n[[rule]]\nname = 'alone'\ntools = ['helper', 'transfer_to_helper']\nverdict = 'deny'";
    let (runner, _) =
        runner_with(|builder| builder.policy(policy.parse().unwrap()).agent(&by_handoff)).await;
    for root in [as_tool, by_handoff] {
        assert_eq!(finish(runner.run(&root, "go")).await.output(), "done");
    }
    assert_eq!(helper.requests(), 0);
}

/// Say who calls.
#[function_tool(side_effects = [])]
async fn whoami(#[inject] call: CallInfo) -> String {
    format!(
        "{} for {} in {}",
        call.agent(),
        call.actor().unwrap().id,
        call.run_id()
    )
}

#[tokio::test]
async fn a_sub_agent_sees_only_its_input_and_acts_for_the_roots_actor_in_the_roots_run() {
    let (runner, _) = runner().await;
    let inner = script().call("whoami", "{}").say("Found.");
    let outer = script().call("child", ask("Look.")).say("done");
    let child = named("child", &inner)
        .tools(tools![whoami])
        .build()
        .unwrap();
    let run = finish(
        runner
            .run(
                &named("root", &outer)
                    .agent_tool(&child, "Helps.")
                    .build()
                    .unwrap(),
                "go",
            )
            .actor("ann"),
    )
    .await;

    assert_eq!(
        (inner.last_messages().len(), &inner.last_messages()[0]),
        (3, &Message::user("Look."))
    );
    assert_eq!(
        inner.tool_results(),
        [format!("child for ann in {}", run.id())]
    );
    assert_eq!(
        (outer.tool_results(), run.messages().len(), run.turns()),
        (vec!["Found.".into()], 4, 4)
    );
}

#[tokio::test]
async fn a_handoff_passes_the_conversation_on_without_the_tools_and_can_come_back() {
    let (runner, effects) = runner().await;
    let away = script()
        .call("refund", pay("A-1", 5))
        .call("transfer_to_Front_desk", "{}");
    let other = Agent::builder("other")
        .model(away.clone())
        .handoff_to("Front desk", "Takes it back.")
        .build()
        .unwrap();
    let desk = named(
        "Front desk",
        &script().call("transfer_to_other", "{}").say("Back."),
    )
    .handoff(&other, "Another.");
    assert_eq!(
        finish(runner.run(&desk.build().unwrap(), "go"))
            .await
            .output(),
        "Back."
    );
    assert_eq!(away.last_messages()[0], Message::user("go"));
    assert!(away.tool_results()[1].contains("no tool named") && effects.all().is_empty());

    let error = runner.run(&other, "go").await.unwrap_err();
    assert!(error.to_string().contains("cannot reach"), "{error}");
}

#[tokio::test]
async fn a_grandchilds_defer_pauses_the_root_and_resumes_in_place() {
    for approve in [true, false] {
        let (runner, effects) = runner().await;
        let models = [
            script()
                .calls([("child", ask("go")), ("refund", pay("A-1", 2))])
                .say("done"),
            script().call("grandchild", ask("go")).say("ok"),
            script()
                .call("refund", pay("A-1", 1))
                .call("refund", pay("HELD-1", 5))
                .say("ok"),
        ];
        let team = || {
            let grandchild = named("grandchild", &models[2]).build().unwrap();
            let child = named("child", &models[1])
                .agent_tool(&grandchild, "Helps.")
                .build()
                .unwrap();
            named("root", &models[0])
                .agent_tool(&child, "Helps.")
                .build()
                .unwrap()
        };
        let paused = runner
            .run(&team(), "Orders A-1 and HELD-1")
            .await
            .unwrap()
            .paused()
            .unwrap();
        let [pending] = paused.pending() else {
            panic!("{paused:?}")
        };
        assert_eq!(
            (&*pending.agent, effects.all()),
            ("grandchild", vec!["refund A-1 1".into()])
        );

        runner
            .answer(
                pending.id,
                if approve {
                    Answer::approve("ann")
                } else {
                    Answer::reject("ann")
                },
            )
            .await
            .unwrap();
        assert_eq!(
            finish(runner.resume(&team(), paused.id())).await.output(),
            "done"
        );
        let held = approve.then_some("refund HELD-1 5");
        assert_eq!(
            effects.all(),
            ["refund A-1 1"]
                .into_iter()
                .chain(held)
                .chain(["refund A-1 2"])
                .collect::<Vec<_>>()
        );
        assert_eq!(models.each_ref().map(ScriptedModel::requests), [2, 2, 3]);
    }
}

#[tokio::test]
async fn a_handoff_waits_for_a_deferred_call_of_its_turn() {
    let ((runner, effects), helper) = (runner().await, script().say("Hello."));
    let root = named(
        "root",
        &script().calls([
            ("transfer_to_helper", json!({})),
            ("refund", pay("HELD-1", 5)),
        ]),
    );
    let root = root
        .handoff(&named("helper", &helper).build().unwrap(), "Helps.")
        .build()
        .unwrap();
    let paused = runner.run(&root, "go").await.unwrap().paused().unwrap();
    assert_eq!(helper.requests(), 0);
    runner.approve(paused.pending()[0].id, "ann").await.unwrap();
    assert_eq!(
        finish(runner.resume(&root, paused.id())).await.output(),
        "Hello."
    );
    assert_eq!((effects.all().len(), helper.tool_results().len()), (1, 2));
}

#[tokio::test]
async fn a_sub_agents_own_failure_is_told_to_its_parent() {
    let ((runner, _), model) = (
        runner().await,
        script().call("child", ask("go")).say("done"),
    );
    let child = named("child", &script().call("lookup", find("A")))
        .max_turns(1)
        .build()
        .unwrap();
    finish(
        runner.run(
            &named("root", &model)
                .agent_tool(&child, "Helps.")
                .build()
                .unwrap(),
            "go",
        ),
    )
    .await;
    assert!(
        model.tool_results()[0].contains("no answer in 1 turns"),
        "{:?}",
        model.tool_results()
    );
}

#[tokio::test]
async fn an_agent_that_ends_on_a_denial_does_so_for_those_that_it_asks() {
    let (runner, effects) = runner().await;
    let last = script()
        .call("refund", pay("CLOSED-1", 5))
        .call("refund", pay("A-1", 5))
        .say("ok");
    let strict = named("strict", &script().call("last", ask("go")).say("ok")).end_on_denial();
    let strict = strict
        .agent_tool(&named("last", &last).build().unwrap(), "Helps.")
        .build()
        .unwrap();
    let root = named("root", &script().call("strict", ask("go")).say("done"))
        .agent_tool(&strict, "Helps.");
    let error = runner.run(&root.build().unwrap(), "go").await.unwrap_err();
    assert!(
        matches!(error.kind(), RunErrorKind::Denied(_)) && effects.all().is_empty(),
        "{error}"
    );
}

#[tokio::test]
async fn agents_that_pass_work_round_in_a_circle_are_stopped() {
    let (runner, _) = runner().await;
    let forever = |tool| (0..30).fold(script(), |model, _| model.call(tool, "{}"));
    let pong = named("pong", &forever("transfer_to_ping"))
        .handoff_to("ping", "Back.")
        .build()
        .unwrap();
    let ping = named("ping", &forever("transfer_to_pong"))
        .handoff(&pong, "Forth.")
        .build()
        .unwrap();
    assert!(matches!(
        runner.run(&ping, "go").await.unwrap_err().kind(),
        RunErrorKind::MaxTurns(20)
    ));

    let child = named("child", &script().call("transfer_to_root", "{}"))
        .handoff_to("root", "Up.")
        .build()
        .unwrap();
    let root =
        named("root", &script().call("child", ask("go")).say("done")).agent_tool(&child, "Helps.");
    assert_eq!(
        finish(runner.run(&root.build().unwrap(), "go"))
            .await
            .turns(),
        5
    );
}

#[test]
fn two_agents_of_one_name_are_an_error() {
    let twin = || named("twin", &script()).build().unwrap();
    let error = named("root", &script())
        .agent_tool(&twin(), "One.")
        .handoff(&twin(), "Two.")
        .build()
        .unwrap_err();
    assert!(error.to_string().contains("named `twin`"), "{error}");
}
