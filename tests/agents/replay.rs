//! Exported runs, played back under today's code and policy.

use toolgate::record::Trust;
use toolgate::testing::{CannedHttp, PolicyTest};
use toolgate::{Tool, ToolSpec};

use super::*;

#[trusted_http(base_url = "https://bank.test", endpoints = ["https://bank.test/{*rest}"], bearer_env = "REPLAY_BANK")]
struct Bank;

/// Pay at the bank.
#[function_tool(side_effects = ["requires_approval"])]
async fn pay_at_bank(#[inject] bank: Http<Bank>, amount: u32) -> Result<Value, HttpError> {
    bank.post("/pay")
        .json(&json!({"cents": amount * 100}))
        .send()
        .await?
        .json()
        .await
}

async fn export(runner: &Runner, run: RunId) -> String {
    let mut text = Vec::new();
    runner
        .store()
        .read_run(run)
        .await
        .unwrap()
        .export(&mut text)
        .unwrap();
    String::from_utf8(text).unwrap()
}

fn policy() -> Policy {
    POLICY.parse().unwrap()
}

async fn difference(replay: testing::Replay) -> String {
    replay.await.unwrap_err().to_string()
}

#[tokio::test]
async fn a_run_plays_back_with_no_tool_and_no_model_and_its_first_difference_is_named() {
    let (runner, effects) = runner().await;
    let model = script()
        .call("lookup", find("A-1"))
        .call("refund", pay("EVIL-9", 1))
        .call("refund", pay("HELD-1", 40))
        .call("refund", pay("A-1", 50))
        .say("done");
    let agent = || named("test", &model);
    let paused = runner
        .run(&agent().build().unwrap(), "A-1 and HELD-1")
        .await
        .unwrap()
        .paused()
        .unwrap();
    runner.approve(paused.pending()[0].id, "ann").await.unwrap();
    finish(runner.resume(&agent().build().unwrap(), paused.id())).await;
    let export = export(&runner, paused.id()).await;
    let before = (model.requests(), effects.all());

    let saved_on_windows = format!("\u{feff}{}\r\n", export.replace('\n', "\r\n"));
    for text in [&export, &saved_on_windows] {
        testing::replay(text, &agent().build().unwrap(), policy())
            .await
            .unwrap();
    }
    assert_eq!((model.requests(), effects.all()), before);

    let stricter: Policy = POLICY.replace("> 100", "> 80").parse().unwrap();
    let found = difference(testing::replay(
        &export,
        &agent().build().unwrap(),
        stricter.clone(),
    ))
    .await;
    assert!(
        found.contains("call_4 refund(") && found.contains("was ALLOW, and is now DENY"),
        "{found}"
    );
    let test = PolicyTest::new(stricter, tools![lookup, refund].definitions().unwrap()).unwrap();
    let runs = toolgate::journal::RunRecord::import_all(&export).unwrap();
    assert_eq!(test.replay(&runs).await.unwrap_err().to_string(), found);

    let bare = || Agent::builder("test").model(model.clone());
    let schema = json!({"type": "object", "required": ["id"]});
    let renamed = Tool::new(ToolSpec::new("lookup", "", schema, &[]), async |_| {
        anyhow::Ok(())
    })
    .unwrap();
    for (changed, words) in [
        (
            agent().instructions("EVIL-9 is ours."),
            "was DENY, and is now ALLOW",
        ),
        (bare().tools(tools![lookup]), "a tool that is gone"),
        (bare().tools(renamed), "is now refused"),
        (agent().max_turns(3), "`max_turns` of 3"),
        (
            agent().input_guardrail(async |_| Err("no".into())),
            "an input guardrail",
        ),
        (
            agent().tool_result_guardrail(async |_| Err("no".into())),
            "call_1 of `lookup`",
        ),
        (
            agent().output_guardrail(async |_| Err("no".into())),
            "an output guardrail",
        ),
    ] {
        let found = difference(testing::replay(
            &export,
            &changed.build().unwrap(),
            policy(),
        ))
        .await;
        assert!(found.contains(words), "{found}");
    }
    let found = difference(testing::replay(
        &export,
        &agent().output::<u32>().build().unwrap(),
        policy(),
    ))
    .await;
    assert!(found.contains("output type"), "{found}");
    assert!(
        difference(testing::replay("", &agent().build().unwrap(), policy()))
            .await
            .contains("not a run")
    );
}

#[tokio::test]
async fn a_later_run_of_a_session_needs_the_earlier_ones() {
    let (runner, _) = runner().await;
    let model = script()
        .call("refund", pay("A-1", 60))
        .say("ok")
        .call("refund", pay("A-1", 60))
        .say("no");
    let agent = named("test", &model).build().unwrap();
    let mut exports = Vec::new();
    for _ in 0..2 {
        let run = finish(runner.run(&agent, "A-1").session("s")).await;
        exports.push(export(&runner, run.id()).await);
    }
    testing::replay(&exports.concat(), &agent, policy())
        .await
        .unwrap();
    let found = difference(testing::replay(&exports[1], &agent, policy())).await;
    assert!(found.contains("has 1 before it in its session"), "{found}");
}

#[tokio::test]
async fn a_tool_is_run_again_against_its_recorded_responses() {
    let bank = CannedHttp::new().on("POST https://bank.test/pay", json!({"id": 7}));
    let (runner, _) = runner_with(|builder| builder.canned_http(&bank)).await;
    let model = script().call("pay_at_bank", json!({"amount": 3})).say("ok");
    let agent = named("test", &model)
        .tools(tools![pay_at_bank])
        .build()
        .unwrap();
    let paused = runner.run(&agent, "go").await.unwrap().paused().unwrap();
    runner.approve(paused.pending()[0].id, "ann").await.unwrap();
    finish(runner.resume(&agent, paused.id())).await;
    let export = export(&runner, paused.id()).await;
    let replay = || testing::replay(&export, &agent, policy());
    replay().rerun(tools![pay_at_bank]).await.unwrap();

    let changed = |cents: u32, field: &'static str| {
        let spec = ToolSpec::new("pay_at_bank", "", json!({"type": "object"}), &["payment"]);
        let run = move |_, bank: Http<Bank>| async move {
            let paid: Value = bank
                .post("/pay")
                .json(&json!({"cents": cents}))
                .send()
                .await?
                .json()
                .await?;
            Ok::<_, HttpError>(json!({field: paid["id"]}))
        };
        Tool::injecting(spec, run).unwrap()
    };
    let found = difference(replay().rerun(changed(3, "id"))).await;
    assert!(
        found.contains(r#"{"cents":300}, and now sends POST https://bank.test/pay {"cents":3}"#),
        "{found}"
    );
    let found = difference(replay().rerun(changed(300, "receipt"))).await;
    assert!(
        found.contains(r#"returned {"id":7}, and now returns {"receipt":7}"#),
        "{found}"
    );
    assert!(
        difference(replay().rerun(tools![lookup]))
            .await
            .contains("no call of `lookup`")
    );
    assert_eq!(bank.requests().len(), 1);
}

#[tokio::test]
async fn a_call_is_compared_each_time_that_it_was_judged() {
    let (runner, _) = runner().await;
    let model = script()
        .call("refund", pay("HELD-1", 5))
        .call("lookup", find("A"))
        .say("It waits.")
        .say("Done.");
    let agent = named("test", &model).build().unwrap();
    drop(runner.run(&agent, "HELD-1").session("s").await.unwrap());
    let paused = runner
        .run(&agent, "And A?")
        .session("s")
        .await
        .unwrap()
        .paused()
        .unwrap();
    runner.approve(paused.pending()[0].id, "ann").await.unwrap();
    finish(runner.resume(&agent, paused.id())).await;
    let export = export(&runner, paused.id()).await;

    testing::replay(&export, &agent, policy()).await.unwrap();
    let stricter = POLICY.replace("run.tainted && !run.vouches(args.order)", "run.tainted");
    let found = difference(testing::replay(&export, &agent, stricter.parse().unwrap())).await;
    assert!(found.contains("was DEFER, and is now DENY"), "{found}");
}

#[tokio::test]
async fn recorded_output_is_trusted_as_far_as_the_tool_is_today() {
    let (runner, effects) = runner().await;
    let model = script()
        .call("latest_order", json!({}))
        .call("refund", pay("B-2", 5))
        .say("ok");
    let agent = |is_trusted: bool| {
        let mut spec = ToolSpec::new("latest_order", "", json!({"type": "object"}), &[]);
        spec.trusted_output = Trust::Whole(is_trusted);
        let latest_order = Tool::new(spec, async |_| anyhow::Ok("B-2")).unwrap();
        named("test", &model).tools(latest_order).build().unwrap()
    };
    let run = finish(runner.run(&agent(true), "Refund my latest order.")).await;
    assert_eq!(effects.all().len(), 1);
    let export = export(&runner, run.id()).await;

    testing::replay(&export, &agent(true), policy())
        .await
        .unwrap();
    let found = difference(testing::replay(&export, &agent(false), policy())).await;
    assert!(found.contains("was ALLOW, and is now DENY"), "{found}");
}
