//! The loop: turns, parallel calls, failures and limits.

use std::sync::Arc;

use toolgate::prelude::*;
use toolgate::record::{Event, PendingKind, ToolCall};
use toolgate::testing::{self, ScriptedModel};

use crate::support::{Effects, agent, lookup, refund};

async fn runner(policy: Option<&str>) -> (Runner, Effects) {
    let (effects, policy) = (
        Effects::default(),
        policy.map_or_else(Policy::builtin, |text| text.parse().unwrap()),
    );
    (
        testing::runner()
            .policy(policy)
            .state(effects.clone())
            .build()
            .await
            .unwrap(),
        effects,
    )
}

const ALLOW_ALL: Option<&str> = Some("default = 'allow'");

fn refund_of(amount: u32) -> Value {
    json!({"order": "A", "amount": amount})
}

#[tokio::test]
async fn builtin_rules_run_a_read_and_deny_an_effect() {
    let (runner, effects) = runner(None).await;
    let model = ScriptedModel::new()
        .call("lookup", json!({"order": "A"}))
        .call("refund", refund_of(5))
        .say("done");
    let run = runner
        .run(&agent(&model, tools![lookup, refund]), "go")
        .await
        .unwrap()
        .finished()
        .unwrap();

    assert_eq!(
        (run.output().as_str(), effects.all()),
        ("done", vec!["lookup A".into()])
    );
    assert!(
        model.tool_results()[1].starts_with("DENY"),
        "{:?}",
        model.tool_results()
    );
    testing::decisions(&runner, run.id())
        .await
        .unwrap()
        .assert_allowed("lookup")
        .assert_denied("refund");
    assert!(
        runner
            .store()
            .verify(runner.trusted_keys(), None, |_| {})
            .await
            .unwrap()
            .is_intact()
    );
}

#[tokio::test]
async fn end_on_denial_gives_the_decision_and_runs_nothing_after_it() {
    let (runner, effects) = runner(None).await;
    let model =
        ScriptedModel::new().calls([("refund", refund_of(5)), ("lookup", json!({"order": "A"}))]);
    let agent = Agent::builder("test")
        .model(model)
        .tools(tools![lookup, refund])
        .end_on_denial()
        .build()
        .unwrap();
    let error = runner.run(&agent, "go").await.unwrap_err();

    let RunErrorKind::Denied(denial) = error.kind() else {
        panic!("{error}")
    };
    assert_eq!(
        (
            &*denial.tool_name,
            denial.verdict,
            &*denial.policy_version,
            denial.fault
        ),
        ("refund", Verdict::Deny, "builtin", false)
    );
    assert!(denial.reason.contains("refund") && denial.request_id.ends_with("call_1"));
    assert!(effects.all().is_empty());
    assert!(matches!(
        runner
            .resume(&agent, error.run_id().unwrap())
            .await
            .unwrap_err()
            .kind(),
        RunErrorKind::Ended(_)
    ));
}

#[tokio::test]
async fn denials_and_invalid_calls_are_capped() {
    let (runner, effects) = runner(None).await;
    let repeat =
        |tool, args: Value| (0..20).fold(ScriptedModel::new(), |model, _| model.call(tool, &args));

    let model = repeat("refund", refund_of(5));
    let error = runner
        .run(&agent(&model, tools![refund]), "go")
        .await
        .unwrap_err();
    assert!(
        matches!(error.kind(), RunErrorKind::TooManyDenials { limit: 10, .. }),
        "{error}"
    );

    let model = repeat("nothing", json!({}));
    let error = runner
        .run(&agent(&model, tools![refund]), "go")
        .await
        .unwrap_err();
    assert!(
        matches!(error.kind(), RunErrorKind::InvalidCalls(last) if last.contains("Use one of: refund")),
        "{error}"
    );
    assert_eq!((model.requests(), effects.all().len()), (4, 0));
}

#[tokio::test]
async fn a_run_out_of_turns_keeps_its_conversation_and_can_be_resumed() {
    let (runner, effects) = runner(ALLOW_ALL).await;
    let model = ScriptedModel::new()
        .call("refund", refund_of(1))
        .call("refund", refund_of(2))
        .say("done");
    let with_turns = |turns| {
        Agent::builder("test")
            .model(model.clone())
            .tools(tools![refund])
            .max_turns(turns)
            .build()
            .unwrap()
    };
    let error = runner.run(&with_turns(2), "go").await.unwrap_err();
    assert!(matches!(error.kind(), RunErrorKind::MaxTurns(2)) && error.is_resumable());
    assert_eq!(error.messages().len(), 5);

    let run = runner
        .resume(&with_turns(3), error.run_id().unwrap())
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!((run.output().as_str(), effects.all().len()), ("done", 2));
}

/// Meet another call.
#[function_tool(side_effects = [], timeout = "5s")]
async fn meet(#[inject] barrier: State<Arc<tokio::sync::Barrier>>, name: String) -> String {
    barrier.wait().await;
    name
}

/// Write, after letting other tasks run.
#[function_tool(side_effects = ["write"])]
async fn slow_write(#[inject] effects: State<Effects>, name: String) {
    tokio::task::yield_now().await;
    effects.note(format!("wrote {name}"));
}

#[tokio::test]
async fn neighbouring_reads_run_together_and_effects_in_order() {
    let (runner, effects) = runner(ALLOW_ALL).await;
    let calls = [
        ("slow_write", json!({"name": "first"})),
        ("meet", json!({"name": "a"})),
        ("meet", json!({"name": "b"})),
        ("slow_write", json!({"name": "last"})),
    ];
    let model = ScriptedModel::new().calls(calls).say("done");
    let run = runner
        .run(&agent(&model, tools![meet, slow_write]), "go")
        .state(Arc::new(tokio::sync::Barrier::new(2)));
    let run = run.await.unwrap().finished().unwrap();

    assert_eq!(effects.all(), ["wrote first", "wrote last"]);
    assert_eq!(model.tool_results(), ["null", "a", "b", "null"]);
    // No call is even judged while an effect is open, and no effect while a read is.
    let record = runner.store().read_run(run.id()).await.unwrap();
    let steps = record
        .entries()
        .iter()
        .filter_map(|entry| match entry.event {
            Event::Decided(_) => Some("judged"),
            Event::Returned { .. } => Some("returned"),
            _ => None,
        });
    assert_eq!(
        steps.collect::<Vec<_>>().join(" "),
        "judged returned judged judged returned returned judged returned"
    );
}

#[tokio::test]
async fn a_missing_state_is_an_error_before_the_first_model_request() {
    let model = ScriptedModel::new().say("hi");
    let runner = testing::runner().build().await.unwrap();
    let error = runner
        .run(&agent(&model, tools![lookup]), "go")
        .await
        .unwrap_err();
    assert!(
        error.to_string().contains("Effects") && error.to_string().contains(".state("),
        "{error}"
    );
    assert_eq!(model.requests(), 0);
}

async fn misbehave(how: &str) -> anyhow::Result<()> {
    match how {
        "panic" => panic!("on purpose"),
        "hang" => std::future::pending().await,
        _ => Err(anyhow::anyhow!("the cause").context("it failed")),
    }
}

/// Read badly.
#[function_tool(side_effects = [], timeout = "20ms")]
async fn bad_read(how: &str) -> anyhow::Result<()> {
    misbehave(how).await
}

/// Write badly.
#[function_tool(side_effects = ["write"], timeout = "20ms")]
async fn bad_write(how: &str) -> anyhow::Result<()> {
    misbehave(how).await
}

#[tokio::test]
async fn a_read_that_fails_panics_or_hangs_is_reported_to_the_model() {
    let (runner, _) = runner(None).await;
    let model = ScriptedModel::new()
        .calls(["fail", "panic", "hang"].map(|how| ("bad_read", json!({"how": how}))))
        .say("done");
    runner
        .run(&agent(&model, tools![bad_read]), "go")
        .await
        .unwrap()
        .finished()
        .unwrap();
    let told = [
        "Error: it failed: the cause",
        "Error: the tool panicked: on purpose",
        "Error: the tool timed out after 20ms",
    ];
    assert_eq!(model.tool_results(), told);
}

#[tokio::test]
async fn an_effect_that_panics_or_hangs_pauses_the_run_and_holds_back_later_effects() {
    for how in ["panic", "hang"] {
        let (runner, effects) = runner(ALLOW_ALL).await;
        let model = ScriptedModel::new()
            .calls([("bad_write", json!({"how": how})), ("refund", refund_of(1))])
            .say("done");
        let agent = agent(&model, tools![bad_write, refund]);
        let paused = runner.run(&agent, "go").await.unwrap().paused().unwrap();
        let [pending] = paused.pending() else {
            panic!("{paused:?}")
        };
        assert_eq!(
            (pending.kind, effects.all().len()),
            (PendingKind::UnknownOutcome, 0)
        );
        assert!(
            runner
                .approve(pending.id, "ann")
                .await
                .unwrap_err()
                .to_string()
                .contains("runs resolve")
        );

        runner
            .answer(pending.id, Answer::happened("ann"))
            .await
            .unwrap();
        runner
            .resume(&agent, paused.id())
            .await
            .unwrap()
            .finished()
            .unwrap();
        assert!(model.tool_results()[0].contains("took effect"));
        assert_eq!(effects.all(), ["refund A 1"]);
    }
}

#[tokio::test]
async fn earlier_messages_are_sent_and_their_calls_are_not_run_again() {
    let (runner, effects) = runner(ALLOW_ALL).await;
    let model = ScriptedModel::new().say("done");
    let earlier = [
        Message::user("refund"),
        Message::calls([ToolCall::new("a", "refund", refund_of(9))]),
        Message::tool("a", "ok"),
        Message::user("thanks"),
    ];
    runner
        .run(&agent(&model, tools![refund]), earlier.clone())
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(
        (model.last_messages(), effects.all().len()),
        (earlier.to_vec(), 0)
    );
}

#[tokio::test]
async fn calls_with_one_id_each_get_their_own_decision_and_result() {
    let (runner, effects) = runner(None).await;
    let calls = [
        ToolCall::new("same", "lookup", json!({"order": "A"})),
        ToolCall::new("same", "refund", refund_of(5)),
    ];
    let model = ScriptedModel::new()
        .reply(toolgate::record::Reply::calls(calls))
        .say("done");
    tokio::spawn(
        runner
            .run(&agent(&model, tools![lookup, refund]), "go")
            .into_future(),
    )
    .await
    .unwrap()
    .unwrap()
    .finished()
    .unwrap();
    assert_eq!(
        (effects.all(), model.tool_results().len()),
        (vec!["lookup A".into()], 2)
    );
}
