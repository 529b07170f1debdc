//! The program's own tools, served to a client.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use toolgate::journal::RunFilter;
use toolgate::mcp::Server;
use toolgate::prelude::*;
use toolgate::record::{PendingKind, RunStatus};

use super::wire::{Wire, hello};
use super::{ALLOW_READS, TOKEN, runner};
use crate::support::{Effects, lookup, refund};

const DEFER_REFUNDS: &str =
    "[[rule]]\ntools = ['refund']\nverdict = 'defer'\nreason = 'Ask first.'\n";

/// Ship an order, and never say how it went.
#[function_tool(side_effects = ["shipping"])]
fn ship_blindly(#[inject] effects: State<Effects>) {
    effects.note("ship");
    panic!("the line went dead");
}

async fn shop(runner: &Runner, wait: Duration) -> Server {
    Server::new(runner, "shop", tools![lookup, refund, ship_blindly])
        .await
        .unwrap()
        .approval_wait(wait)
}

async fn open(policy: &str) -> (Runner, Effects, Wire) {
    let (runner, effects) = runner(policy).await;
    let wire = Wire::to(shop(&runner, Duration::ZERO).await).await;
    (runner, effects, wire)
}

fn order(amount: u32) -> Value {
    json!({"order": "A-1", "amount": amount})
}

async fn statuses(runner: &Runner) -> Vec<RunStatus> {
    runner
        .store()
        .runs(RunFilter::default())
        .await
        .unwrap()
        .iter()
        .map(|run| run.status)
        .collect()
}

#[tokio::test]
async fn tools_are_listed_with_hints_and_calls_are_gated_and_recorded() {
    let (runner, effects, mut wire) = open(ALLOW_READS).await;
    let tools = wire.ask("tools/list", json!({})).await["tools"].take();
    let hints = |index: usize| {
        ["readOnlyHint", "destructiveHint"].map(|hint| tools[index]["annotations"][hint].clone())
    };
    assert_eq!(
        (&tools[0]["name"], hints(0), hints(1)),
        (
            &json!("lookup"),
            [true, false].map(Value::from),
            [false, true].map(Value::from)
        )
    );

    let found = wire.call("lookup", json!({"order": "A-1"})).await;
    assert_eq!(
        found["structuredContent"],
        json!({"order": "A-1", "total": 120})
    );
    assert!(
        wire.refused("refund", order(5))
            .await
            .contains("DENY: this call is not permitted and was not run. No policy")
    );
    assert!(
        wire.refused("lookup", json!({"order": 1}))
            .await
            .contains("invalid arguments")
    );
    assert!(
        wire.refused("nothing", json!({}))
            .await
            .contains("no tool named")
    );
    wire.hang_up().await;

    assert_eq!(effects.all(), ["lookup A-1"]);
    let run = runner
        .store()
        .runs(RunFilter::default())
        .await
        .unwrap()
        .remove(0);
    assert_eq!(
        (run.agent.as_str(), run.status),
        ("mcp:shop", RunStatus::Open)
    );
    toolgate::testing::decisions(&runner, run.id)
        .await
        .unwrap()
        .assert_allowed("lookup")
        .assert_denied("refund");
    runner
        .store()
        .read_run(run.id)
        .await
        .unwrap()
        .verify(runner.trusted_keys())
        .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn parallel_calls_cannot_pass_a_total() {
    struct Slow;
    impl Gate for Slow {
        async fn check(&self, _: &Intent) -> Result<Decision, Fault> {
            tokio::time::sleep(Duration::from_millis(5)).await;
            Ok(Decision::allow())
        }
    }
    let rule = r#"rule = [{tools = ['refund'], when = 'run.sum("refund", "amount") + args.amount <= 100', verdict = 'allow'}]"#;
    let effects = Effects::default();
    let runner = toolgate::testing::runner()
        .policy(rule.parse().unwrap())
        .gate(Slow)
        .state(effects.clone());
    let mut wire = Wire::to(shop(&runner.build().await.unwrap(), Duration::ZERO).await).await;
    for _ in 0..20 {
        wire.send(
            "tools/call",
            json!({"name": "refund", "arguments": order(30)}),
        )
        .await;
    }
    for _ in 0..20 {
        wire.result().await;
    }
    assert_eq!(effects.all().len(), 3);
}

#[tokio::test]
async fn a_deferred_call_reports_progress_and_runs_when_it_is_approved() {
    let (runner, effects) = runner(DEFER_REFUNDS).await;
    let mut wire = Wire::to(shop(&runner, Duration::from_secs(600)).await).await;
    wire.send(
        "tools/call",
        json!({"name": "refund", "arguments": order(5), "_meta": {"progressToken": "p"}}),
    )
    .await;

    let mut progress = Value::Null;
    while progress["message"].is_null() {
        progress = wire.next().await["params"].take();
    }
    let id = runner.pending().await.unwrap()[0].id;
    assert_eq!(
        (&progress["progressToken"], &progress["message"]),
        (
            &json!("p"),
            &json!(format!("Waiting for an answer to {id}"))
        )
    );
    assert!(effects.all().is_empty());
    runner.approve(id, "ann").await.unwrap();
    assert_eq!(wire.result().await["content"][0]["text"], "refunded 5");
}

#[tokio::test]
async fn a_call_repeated_after_its_approval_runs_once() {
    let (runner, effects, mut wire) = open(DEFER_REFUNDS).await;
    let told = wire.refused("refund", order(5)).await;
    assert_eq!(wire.refused("refund", order(5)).await, told);
    let [pending] = &runner.pending().await.unwrap()[..] else {
        panic!("the repeat asked again")
    };
    assert!(
        told.starts_with("DEFER") && told.contains(&format!("{}. Ask first.", pending.id)),
        "{told}"
    );

    runner.approve(pending.id, "ann").await.unwrap();
    assert!(wire.refused("refund", order(6)).await.starts_with("DEFER"));
    assert_eq!(
        wire.call("refund", json!({"amount": 5, "order": "A-1"}))
            .await["isError"],
        false
    );
    assert!(wire.refused("refund", order(5)).await.starts_with("DEFER"));
    assert_eq!(effects.all(), ["refund A-1 5"]);

    runner
        .reject(runner.pending().await.unwrap()[0].id, "ann", "Too much.")
        .await
        .unwrap();
    assert!(wire.refused("refund", order(6)).await.contains("Too much."));
}

#[tokio::test]
async fn the_end_of_a_session_withdraws_its_questions_and_records_an_unused_approval() {
    let (runner, effects, mut wire) = open(DEFER_REFUNDS).await;
    for amount in [5, 6] {
        wire.refused("refund", order(amount)).await;
    }
    let pending = runner.pending().await.unwrap();
    runner.approve(pending[0].id, "ann").await.unwrap();
    wire.hang_up().await;
    toolgate::mcp::reset_session(&runner, None, "mcp")
        .await
        .unwrap();

    assert!(runner.pending().await.unwrap().is_empty() && effects.all().is_empty());
    let late = runner
        .approve(pending[1].id, "ann")
        .await
        .unwrap_err()
        .to_string();
    assert!(late.contains("the end of its MCP session"), "{late}");
    let not_run = runner.store().inbox().await.unwrap().not_run;
    assert_eq!(not_run.len(), 1);
    assert_eq!(statuses(&runner).await, [RunStatus::Finished]);
}

#[tokio::test]
async fn an_unknown_outcome_is_not_repeated_and_the_next_connection_gets_its_answer() {
    let (runner, effects, mut wire) = open("default = 'allow'").await;
    for _ in 0..2 {
        assert!(
            wire.refused("ship_blindly", json!({}))
                .await
                .contains("may or may not have taken effect")
        );
    }
    wire.hang_up().await;
    assert_eq!(statuses(&runner).await, [RunStatus::Paused]);

    let [question] = &runner.pending().await.unwrap()[..] else {
        panic!("not one question")
    };
    assert_eq!(question.kind, PendingKind::UnknownOutcome);
    runner
        .answer(question.id, Answer::happened("ann"))
        .await
        .unwrap();
    let mut wire = Wire::to(shop(&runner, Duration::ZERO).await).await;
    assert!(
        wire.call("ship_blindly", json!({}))
            .await
            .to_string()
            .contains("it took effect")
    );
    assert_eq!(effects.all(), ["ship"]);
}

#[tokio::test]
async fn a_cancelled_run_starts_no_more_effects() {
    let (runner, effects, mut wire) = open("default = 'allow'").await;
    wire.call("refund", order(1)).await;
    let run = runner.store().runs(RunFilter::default()).await.unwrap()[0].id;
    runner.cancel(run, "ann").await.unwrap();

    assert!(wire.refused("refund", order(2)).await.contains("cancelled"));
    wire.hang_up().await;
    assert_eq!(
        (effects.all().len(), statuses(&runner).await),
        (1, vec![RunStatus::Cancelled])
    );
}

#[tokio::test]
async fn http_needs_the_token_and_a_local_host_and_origin() {
    let (runner, effects) = runner(ALLOW_READS).await;
    assert!(
        shop(&runner, Duration::ZERO)
            .await
            .listen(0, "short")
            .await
            .is_err()
    );
    let listener = shop(&runner, Duration::ZERO)
        .await
        .listen(0, TOKEN)
        .await
        .unwrap();
    let url = listener.url();
    let serving = tokio::spawn(listener.serve());
    assert!(url.starts_with("http://127.0.0.1:"));

    let http = super::http_client();
    let post = |method: &str, params: Value| {
        let message = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        http.post(&url)
            .header("accept", "application/json, text/event-stream")
            .json(&message)
    };
    let opened = post("initialize", hello())
        .bearer_auth(TOKEN)
        .send()
        .await
        .unwrap();
    let call = || {
        let call = post(
            "tools/call",
            json!({"name": "lookup", "arguments": {"order": "A-1"}}),
        );
        call.header("mcp-session-id", &opened.headers()["mcp-session-id"])
    };
    for (request, status) in [
        (call(), 401),
        (call().bearer_auth("another-token-of-some-length"), 401),
        (
            call()
                .bearer_auth(TOKEN)
                .header("origin", "https://example.com"),
            403,
        ),
        (call().bearer_auth(TOKEN).header("host", "example.com"), 403),
    ] {
        assert_eq!(request.send().await.unwrap().status(), status);
    }
    assert!(effects.all().is_empty());
    assert!(
        call()
            .bearer_auth(TOKEN)
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap()
            .contains("120")
    );

    runner.shutdown().await.unwrap();
    serving.await.unwrap().unwrap();
    assert_eq!(
        (effects.all().len(), statuses(&runner).await),
        (1, vec![RunStatus::Open])
    );
}

/// Back up, once the test says.
#[function_tool(side_effects = ["backup"])]
async fn back_up(
    #[inject] effects: State<Effects>,
    #[inject] go: State<Arc<Notify>>,
    fails: bool,
) -> Result<(), &'static str> {
    go.notified().await;
    effects.note("backup");
    if fails { Err("no room") } else { Ok(()) }
}

#[tokio::test]
async fn calls_that_are_sent_together_keep_their_order_and_none_follows_a_failed_effect() {
    for (fails, expected) in [
        (false, &["backup", "lookup A-1", "refund A-1 5"][..]),
        (true, &["backup", "lookup A-1"]),
    ] {
        let effects = Effects::default();
        let go = Arc::new(Notify::new());
        let builder = toolgate::testing::runner().policy("default = 'allow'".parse().unwrap());
        let runner = builder
            .state(effects.clone())
            .state(go.clone())
            .build()
            .await
            .unwrap();
        let mut wire = Wire::to(
            Server::new(&runner, "shop", tools![back_up, lookup, refund])
                .await
                .unwrap(),
        )
        .await;
        let calls = [
            ("back_up", json!({"fails": fails})),
            ("lookup", json!({"order": "A-1"})),
            ("refund", order(5)),
        ];
        for (tool, args) in &calls {
            wire.send("tools/call", json!({"name": tool, "arguments": args}))
                .await;
        }
        // The server has taken in the calls by the time that it answers this.
        assert_eq!(wire.ask("ping", json!({})).await, json!({}));
        go.notify_one();
        for _ in &calls {
            wire.result().await;
        }
        assert_eq!(effects.all(), expected);

        // The client has now heard of the failure, so its next effect runs.
        assert_eq!(
            wire.call("refund", order(6)).await["content"][0]["text"],
            "refunded 6"
        );
    }
}
