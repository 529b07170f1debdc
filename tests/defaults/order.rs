//! The calls of one turn happen in the model's order, and none builds on an effect that failed.

use toolgate::record::PendingKind;
use toolgate::testing;

use super::*;

/// Do one step.
#[function_tool(side_effects = ["work"])]
fn step(#[inject] effects: State<Effects>, name: String) -> Result<(), &'static str> {
    effects.note(&name);
    if name == "failing" {
        Err("no room")
    } else {
        Ok(())
    }
}

/// List the steps so far.
#[function_tool(side_effects = [])]
fn steps(#[inject] effects: State<Effects>) -> String {
    effects.all().join(" ")
}

const POLICY: &str = "default = 'allow'
    [[rule]]\ntools = ['step']\nwhen = 'args.name == \"denied\"'\nverdict = 'deny'
    [[rule]]\ntools = ['step']\nwhen = 'args.name.startsWith(\"asked\")'\nverdict = 'defer'\n";

struct Turn {
    runner: Runner,
    agent: Agent,
    model: ScriptedModel,
    effects: Effects,
}

impl Turn {
    /// One turn of steps by name. `read` lists the steps, and `misspelt` and `invalid` are bad calls.
    async fn of(policy: &str, names: &[&str]) -> Self {
        let calls = names.iter().map(|name| match *name {
            "read" => ("steps", json!({})),
            "misspelt" => ("stpe", json!({"name": name})),
            "invalid" => ("step", json!({"name": 1})),
            name => ("step", json!({"name": name})),
        });
        let model = ScriptedModel::new().calls(calls).say("Done.");
        let effects = Effects::default();
        let runner = testing::runner()
            .policy(policy.parse().unwrap())
            .state(effects.clone())
            .build()
            .await
            .unwrap();
        Self {
            runner,
            agent: agent(&model, tools![step, steps]),
            model,
            effects,
        }
    }

    async fn run(&self) -> Outcome {
        self.runner.run(&self.agent, "Go.").await.unwrap()
    }
}

#[tokio::test]
async fn a_read_sees_the_effects_before_it_and_none_after() {
    let turn = Turn::of(POLICY, &["read", "a", "read", "b", "read"]).await;
    turn.run().await.finished().unwrap();
    assert_eq!(turn.model.tool_results(), ["", "null", "a", "null", "a b"]);
}

#[tokio::test]
async fn a_read_waits_behind_an_effect_that_waits_for_a_person() {
    let turn = Turn::of(POLICY, &["asked", "read"]).await;
    let paused = turn.run().await.paused().unwrap();
    turn.runner
        .approve(paused.pending()[0].id, "ann")
        .await
        .unwrap();
    turn.runner
        .resume(&turn.agent, paused.id())
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(turn.model.tool_results()[1], "asked");
}

#[tokio::test]
async fn no_effect_follows_one_that_failed_or_was_refused_and_the_model_is_told() {
    for (first, done) in [
        ("failing", "failing"),
        ("denied", ""),
        ("misspelt", ""),
        ("invalid", ""),
    ] {
        let turn = Turn::of(POLICY, &[first, "delete", "asked", "read"]).await;
        turn.run().await.finished().unwrap();
        assert_eq!(turn.effects.all().join(" "), done);
        let told = turn.model.tool_results();
        assert!(
            told[1].contains("not run, because an earlier call"),
            "{first}: {told:?}"
        );
        assert_eq!((&told[2], &*told[3]), (&told[1], done));
    }
}

#[tokio::test]
async fn after_a_rejection_only_the_effects_that_a_person_approved_run() {
    let turn = Turn::of(POLICY, &["asked first", "delete", "asked second", "last"]).await;
    let paused = turn.run().await.paused().unwrap();
    turn.runner
        .reject(paused.pending()[0].id, "ann", "No.")
        .await
        .unwrap();
    turn.runner
        .approve(paused.pending()[1].id, "ann")
        .await
        .unwrap();
    turn.runner
        .resume(&turn.agent, paused.id())
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(turn.effects.all(), ["asked second"]);
}

#[tokio::test]
async fn a_rule_can_ask_that_an_earlier_call_succeeded() {
    let policy = "default = 'allow'\n[[guard]]\ntools = ['step']\nverdict = 'deny'
                  when = 'args.name == \"delete\" && !run.succeeded(\"step\", \"name\", \"backup\")'";
    for (names, done) in [
        (["backup", "delete"], "backup delete"),
        (["other", "delete"], "other"),
    ] {
        let turn = Turn::of(policy, &names).await;
        turn.run().await.finished().unwrap();
        assert_eq!(turn.effects.all().join(" "), done);
    }

    let policy = "default = 'allow'\n[[guard]]\ntools = ['step']\nverdict = 'deny'
                  when = 'args.name == \"delete\" && !session.succeeded(\"step\")'";
    for (first, done) in [("backup", "backup delete"), ("failing", "failing")] {
        let turn = Turn::of(policy, &[]).await;
        let model = ScriptedModel::new()
            .call("step", json!({"name": first}))
            .say("Done.");
        let model = model.call("step", json!({"name": "delete"})).say("Done.");
        for _ in 0..2 {
            turn.runner
                .run(&agent(&model, tools![step]), "Go.")
                .session("chat")
                .await
                .unwrap()
                .finished()
                .unwrap();
        }
        assert_eq!(turn.effects.all().join(" "), done);
    }
}

/// Pay through a library of its own, which gives up.
#[function_tool(side_effects = ["payment"])]
fn pay_blindly(
    #[inject] call: CallInfo,
    #[inject] effects: State<Effects>,
) -> Result<(), &'static str> {
    effects.note("pay");
    // An error of the tool's own hides the cause, and the call is still marked.
    Err(call.outcome_unknown("the bank's line went dead")).map_err(|_| "the payment failed")
}

#[tokio::test]
async fn a_tool_can_say_that_its_outcome_is_unknown() {
    let turn = Turn::of(POLICY, &[]).await;
    let model = ScriptedModel::new()
        .call("pay_blindly", "{}")
        .call("pay_blindly", "{}")
        .say("Done.");
    let paused = turn
        .runner
        .run(&agent(&model, tools![pay_blindly]), "Pay.")
        .await
        .unwrap()
        .paused()
        .unwrap();
    let pending = &paused.pending()[0];
    assert_eq!(pending.kind, PendingKind::UnknownOutcome);
    assert!(
        pending.reasons[0]
            .text
            .contains("the bank's line went dead")
    );
    assert_eq!((turn.effects.all().len(), model.requests()), (1, 1));
}

#[tokio::test]
async fn an_effect_that_was_skipped_counts_against_no_limit_and_no_history() {
    let once = "[[guard]]\nname = 'once'\ntools = ['step']\nverdict = 'deny'\nwhen = 'args.name == \"delete\"'
                limit = { max = 1, per = '1h' }
                [[guard]]\ntools = ['step']\nverdict = 'deny'\nwhen = 'run.called_with(\"step\", \"name\", \"delete\")'";
    let turn = Turn::of(&format!("{POLICY}{once}"), &[]).await;
    let named = |name| ("step", json!({"name": name}));
    let model = ScriptedModel::new()
        .calls([named("asked"), named("delete")])
        .calls([named("delete")])
        .say("Done.");
    let agent = agent(&model, tools![step]);
    let paused = turn
        .runner
        .run(&agent, "Go.")
        .await
        .unwrap()
        .paused()
        .unwrap();
    turn.runner
        .reject(paused.pending()[0].id, "ann", "No.")
        .await
        .unwrap();
    turn.runner
        .resume(&agent, paused.id())
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(turn.effects.all(), ["delete"]);
    assert!(model.tool_results()[1].contains("not run"));
}
