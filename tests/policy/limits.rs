//! Totals within a run, and over time across runs and processes.

use std::process::Stdio;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::{AsyncBufReadExt as _, BufReader};
use toolgate::prelude::*;
use toolgate::testing::{ManualClock, ScriptedModel};

use super::{call, judge, office, refund_of, runner};
use crate::support::{Effects, agent};

/// Two refunds of 40 fit, and three do not.
fn limited(default: &str, per: &str, verdict: &str) -> String {
    let limit = format!("{{sum = 'args.amount', max = 100, per = '{per}'}}");
    format!(
        "default = '{default}'\nrule = [{{name = 'cap', tools = ['refund'], limit = {limit}, verdict = '{verdict}'}}]"
    )
}

fn refunding(amount: u32) -> Agent {
    agent(
        &ScriptedModel::new()
            .call("refund", refund_of(amount))
            .say("Done."),
        office(),
    )
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_parallel_refunds_in_one_turn_cannot_pass_a_total() {
    let summed = r#"default = "allow"
        rule = [{tools = ["refund"], when = 'run.sum("refund", "amount") + args.amount > 100', verdict = "deny"}]"#;
    for policy in [summed, &limited("allow", "1h", "deny")] {
        let (effects, model) = (
            Effects::default(),
            ScriptedModel::new().calls(vec![("refund", refund_of(40)); 10]),
        );
        let runner = runner(policy, &effects).build().await.unwrap();
        runner
            .run(&agent(&model.say("Done."), office()), "Go.")
            .await
            .unwrap()
            .finished()
            .unwrap();
        assert_eq!(effects.all().len(), 2);
    }
}

#[tokio::test]
async fn a_negative_amount_makes_no_room_under_a_sum_and_offsets_a_net_total() {
    let calls: Vec<_> = [80, -500, 400]
        .map(|amount| call("refund", refund_of(amount)))
        .into();
    for (total, verdicts) in [("sum", "ALLOW ALLOW FAULT"), ("net", "ALLOW ALLOW ALLOW")] {
        let when = format!(r#"run.{total}("refund", "amount") + args.amount > 100"#);
        let policy = format!(
            "default = 'allow'\nrule = [{{tools = ['refund'], when = '{when}', verdict = 'deny'}}]"
        );
        assert_eq!(
            judge(&policy, office(), json!({"input": "Go.", "calls": calls})).await,
            verdicts
        );
    }
}

/// The test starts copies of its own binary, each of which refunds once when its standard input closes.
#[tokio::test]
async fn ten_processes_cannot_pass_a_total() {
    const STORE: &str = "REFUNDING_PROCESS_STORE";
    if let Some(file) = std::env::var_os(STORE) {
        let effects = Effects::default();
        let store = Store::sqlite(file).await.unwrap();
        let runner = runner(&limited("allow", "1h", "deny"), &effects)
            .store(store)
            .build()
            .await
            .unwrap();
        eprintln!("ready");
        std::io::read_to_string(std::io::stdin()).unwrap();
        runner
            .run(&refunding(40), "Go.")
            .actor("ann")
            .await
            .unwrap()
            .finished()
            .unwrap();
        return println!("{:?}", effects.all());
    }
    let folder = tempfile::tempdir().unwrap();
    let mut children = Vec::new();
    for _ in 0..10 {
        let mut command = tokio::process::Command::new(std::env::current_exe().unwrap());
        command.args([
            "--exact",
            "--nocapture",
            "policy::limits::ten_processes_cannot_pass_a_total",
        ]);
        command
            .env(STORE, folder.path().join("store.db"))
            .kill_on_drop(true);
        children.push(
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap(),
        );
    }
    for child in &mut children {
        let first = BufReader::new(child.stderr.as_mut().unwrap())
            .lines()
            .next_line()
            .await
            .unwrap();
        assert_eq!(first.as_deref(), Some("ready"));
    }
    let mut refunds = 0;
    for output in join_all(
        children
            .into_iter()
            .map(tokio::process::Child::wait_with_output),
    )
    .await
    {
        let output = output.unwrap();
        assert!(output.status.success(), "{output:?}");
        refunds += String::from_utf8_lossy(&output.stdout)
            .matches("refund A-1 40")
            .count();
    }
    assert_eq!(refunds, 2);
}

#[tokio::test]
async fn a_total_is_kept_for_each_actor_across_runs() {
    let effects = Effects::default();
    let runner = runner(&limited("allow", "1h", "deny"), &effects)
        .build()
        .await
        .unwrap();
    for (actor, amount) in [
        ("ann", 60),
        ("ann", 41),
        ("bob", 99),
        ("ann", 40),
        ("ann", 1),
    ] {
        runner
            .run(&refunding(amount), "Go.")
            .actor(actor)
            .await
            .unwrap()
            .finished()
            .unwrap();
    }
    assert_eq!(
        effects.all(),
        ["refund A-1 60", "refund A-1 99", "refund A-1 40"]
    );
}

#[tokio::test]
async fn a_total_forgets_what_has_left_its_window() {
    let effects = Effects::default();
    let clock = ManualClock::new();
    let store = Store::memory().unwrap().with_clock(clock.clone());
    let runner = runner(&limited("allow", "50ms", "deny"), &effects)
        .store(store)
        .build()
        .await
        .unwrap();
    for _ in 0..2 {
        runner
            .run(&refunding(100), "Go.")
            .await
            .unwrap()
            .finished()
            .unwrap();
        clock.advance(Duration::from_millis(60));
    }
    assert_eq!(effects.all().len(), 2);
}

#[tokio::test]
async fn a_rate_counts_only_the_calls_that_ran_and_no_amount_makes_room() {
    let rate = r#"default = "allow"
        rule = [{name = "rate", limit = {max = 2, per = "1m"}, verdict = "deny"},
                {tools = ["refund"], when = "args.amount > 9", verdict = "deny"}]"#;
    let run = |amounts: &[i32]| {
        let calls: Vec<_> = amounts
            .iter()
            .map(|amount| call("refund", refund_of(*amount)))
            .collect();
        json!({"input": "", "calls": calls})
    };
    assert_eq!(
        judge(rate, office(), run(&[1, 10, 1, 1])).await,
        "ALLOW DENY ALLOW DENY"
    );
    for sum in ["args.amount", "int(args.amount)", "uint(args.amount)"] {
        let policy = limited("allow", "1h", "deny").replace("args.amount", sum);
        assert_eq!(
            judge(&policy, office(), run(&[100, -50, 50])).await,
            "ALLOW FAULT DENY",
            "{sum}"
        );
    }
    assert_eq!(
        judge(&limited("deny", "1h", "defer"), office(), run(&[1, 500])).await,
        "DENY DENY"
    );
}

#[tokio::test]
async fn a_call_that_is_approved_past_a_limit_counts_towards_it() {
    for default in ["allow", "defer"] {
        let effects = Effects::default();
        let runner = runner(&limited(default, "1h", "defer"), &effects)
            .build()
            .await
            .unwrap();
        for amount in [150, 1] {
            let agent = refunding(amount);
            let run = runner.run(&agent, "Go.").await.unwrap().paused().unwrap();
            let reasons = &run.pending()[0].reasons;
            assert!(
                reasons
                    .iter()
                    .any(|reason| reason.rule.as_deref() == Some("cap")),
                "{default} {amount}"
            );
            runner.approve(run.pending()[0].id, "bob").await.unwrap();
            runner
                .resume(&agent, run.id())
                .await
                .unwrap()
                .finished()
                .unwrap();
        }
        assert_eq!(effects.all().len(), 2);
    }
}

#[tokio::test]
async fn a_call_that_waits_at_a_limit_does_not_count_towards_it() {
    let effects = Effects::default();
    let runner = runner(&limited("allow", "1h", "defer"), &effects)
        .build()
        .await
        .unwrap();
    runner
        .run(&refunding(150), "Go.")
        .await
        .unwrap()
        .paused()
        .unwrap();
    runner
        .run(&refunding(100), "Go.")
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(effects.all(), ["refund A-1 100"]);
}

#[tokio::test]
async fn approvals_given_side_by_side_cannot_pass_a_total() {
    let effects = Effects::default();
    let agent = refunding(40);
    let runner = runner(&limited("defer", "1h", "deny"), &effects)
        .build()
        .await
        .unwrap();
    let paused = join_all((0..10).map(|_| runner.run(&agent, "Go.").into_future())).await;
    for call in runner.pending().await.unwrap() {
        runner.approve(call.id, "bob").await.unwrap();
    }
    let resumed = join_all(
        paused
            .into_iter()
            .map(|run| runner.resume(&agent, run.unwrap().id()).into_future()),
    )
    .await;
    assert!(
        resumed
            .into_iter()
            .all(|run| run.unwrap().finished().is_ok())
    );
    assert_eq!(effects.all().len(), 2);
}

/// Pay, and never report back.
#[function_tool(side_effects = ["payment"], idempotent, timeout = "10ms")]
async fn pay_slowly() {
    std::future::pending().await
}

/// Allows one call, and defers every later one.
struct Once(std::sync::atomic::AtomicBool);

impl Gate for Once {
    fn name(&self) -> &str {
        "once"
    }

    async fn check(&self, _: &Intent) -> Result<Decision, Fault> {
        let is_spent = self.0.swap(true, std::sync::atomic::Ordering::SeqCst);
        Ok(if is_spent {
            Decision::defer("Not again.")
        } else {
            Decision::allow()
        })
    }
}

#[tokio::test]
async fn a_call_with_an_unknown_outcome_stays_counted_when_its_retry_is_held() {
    let policy = "default = 'allow'\nrule = [{name = 'one', limit = {max = 1, per = '1h'}, verdict = 'deny'}]";
    let runner = runner(policy, &Effects::default())
        .gate(Once(false.into()))
        .build()
        .await
        .unwrap();
    let model = ScriptedModel::new()
        .call("pay_slowly", json!({}))
        .say("Done.");
    let payer = agent(&model, tools![pay_slowly]);
    runner.run(&payer, "Go.").await.unwrap().paused().unwrap();
    // The same call would be held back before any limit is looked up.
    let model = ScriptedModel::new()
        .call("refund", refund_of(5))
        .say("Done.");
    let refunder = agent(&model, office());
    runner
        .run(&refunder, "Go.")
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert!(model.tool_results()[0].contains("the limit `one`"));
}
