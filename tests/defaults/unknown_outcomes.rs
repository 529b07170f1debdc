//! A new run is no way to repeat an effect that may have happened.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::Notify;
use toolgate::prelude::*;
use toolgate::testing::{ManualClock, ScriptedModel};

use crate::support::{Effects, agent};

#[derive(Clone, Default)]
struct Bank {
    payments: Effects,
    is_up: Arc<AtomicBool>,
    reached: Arc<Notify>,
}

/// Pay, and get no answer while the bank is down.
#[function_tool(side_effects = ["payment"])]
async fn pay(
    #[inject] bank: State<Bank>,
    #[inject] call: CallInfo,
    #[destination] to: String,
    cents: u32,
    _note: Option<String>,
) -> anyhow::Result<()> {
    bank.payments.note(format!("{to} {cents}"));
    if to == "hangs" && bank.payments.all().len() == 1 {
        bank.reached.notify_one();
        std::future::pending::<()>().await;
    }
    if bank.is_up.load(Ordering::SeqCst) {
        return Ok(());
    }
    Err(call.outcome_unknown("no answer").into())
}

/// The same, under a key that is new for each call.
#[function_tool(side_effects = ["payment"], idempotent)]
async fn pay_by_key(#[inject] bank: State<Bank>, #[inject] call: CallInfo) -> anyhow::Result<()> {
    bank.payments.note(call.idempotency_key());
    Err(call.outcome_unknown("no answer").into())
}

async fn runner(store: Store, bank: &Bank) -> Runner {
    let builder = Runner::builder().store(store).state(bank.clone());
    let builder = builder.policy("default = 'allow'".parse().unwrap());
    builder.build().await.unwrap()
}

fn payment(to: &str, cents: u32) -> Value {
    json!({"to": to, "cents": cents})
}

/// Asks for one payment in a new run. Returns what the model was told, unless the run paused.
async fn ask(runner: &Runner, tenant: &str, actor: &str, args: Value) -> Option<String> {
    let model = ScriptedModel::new().call("pay", args).say("Done.");
    let run = runner.run(&agent(&model, tools![pay]), "Pay.");
    run.tenant(tenant)
        .actor(actor)
        .await
        .unwrap()
        .finished()
        .ok()?;
    model.tool_results().pop()
}

/// A runner whose payment of 500 to A, for ann of acme, has an unknown outcome. The bank is up again.
async fn after_a_lost_payment() -> (Runner, Bank) {
    let bank = Bank::default();
    let runner = runner(Store::memory().unwrap(), &bank).await;
    assert_eq!(ask(&runner, "acme", "ann", payment("A", 500)).await, None);
    bank.is_up.store(true, Ordering::SeqCst);
    (runner, bank)
}

#[tokio::test]
async fn a_new_run_does_not_repeat_an_effect_of_unknown_outcome() {
    let (runner, bank) = after_a_lost_payment().await;
    for (actor, cents) in [("ann", 500), ("bob", 500), ("ann", 499)] {
        let told = ask(&runner, "acme", actor, payment("A", cents)).await;
        assert!(told.unwrap().contains("unknown outcome in run"));
    }
    assert_eq!(bank.payments.all(), ["A 500"]);

    ask(&runner, "acme", "ann", payment("B", 500)).await;
    ask(&runner, "acme", "bob", payment("A", 7)).await;
    ask(&runner, "globex", "ann", payment("A", 500)).await;
    assert_eq!(bank.payments.all(), ["A 500", "B 500", "A 7", "A 500"]);
}

#[tokio::test]
async fn another_spelling_is_no_way_to_repeat_it() {
    let (runner, bank) = after_a_lost_payment().await;
    for (actor, args) in [
        ("ann", payment("a", 499)),
        ("ann", payment(" A ", 499)),
        ("bob", payment("a", 500)),
        ("bob", json!({"to": "A", "cents": 500, "note": null})),
    ] {
        ask(&runner, "acme", actor, args).await;
    }
    assert_eq!(bank.payments.all(), ["A 500"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn among_many_runs_each_sees_what_was_lost_just_before_it() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::sqlite(folder.path().join("toolgate.db")).await;
    let bank = Bank::default();
    let runner = runner(store.unwrap(), &bank).await;
    let lane = |lane| {
        let runner = runner.clone();
        tokio::spawn(async move {
            for round in 0..5 {
                let args = payment(&format!("{lane}-{round}"), 500);
                assert_eq!(ask(&runner, "acme", "ann", args.clone()).await, None);
                let told = ask(&runner, "acme", "ann", args).await;
                assert!(told.unwrap().contains("unknown outcome in run"));
            }
        })
    };
    futures_util::future::try_join_all((0..20).map(lane))
        .await
        .unwrap();
    assert_eq!(bank.payments.all().len(), 100);
}

#[tokio::test]
async fn a_new_run_goes_by_what_a_person_said_of_it() {
    for (answer, payments) in [
        (Answer::happened("sam"), 1),
        (Answer::did_not_happen("sam"), 2),
    ] {
        let (runner, bank) = after_a_lost_payment().await;
        let question = runner.pending().await.unwrap().remove(0);
        runner.answer(question.id, answer).await.unwrap();
        let told = ask(&runner, "acme", "ann", payment("A", 500)).await;
        assert_eq!(told.unwrap().contains("took effect"), payments == 1);
        assert_eq!(bank.payments.all().len(), payments);
    }
}

#[tokio::test]
async fn a_guards_session_is_held_back_at_the_same_destination_too() {
    let (runner, _bank) = after_a_lost_payment().await;
    let session = runner.guard().session("s").tenant("acme").actor("ann");
    let session = session.tools(tools![pay]).await.unwrap();
    let admission = session.admit("pay", payment("A", 499)).await.unwrap();
    assert!(matches!(admission, Admission::Denied(_)), "{admission:?}");
}

#[tokio::test]
async fn a_new_run_does_not_repeat_a_sessions_effect_whose_result_is_overdue() {
    let clock = ManualClock::new();
    let bank = Bank::default();
    let runner = runner(Store::memory().unwrap().with_clock(clock.clone()), &bank).await;
    let session = runner.guard().session("s").tenant("acme").actor("ann");
    let session = session.tools(tools![pay]).await.unwrap();
    let Admission::Permitted(permit) = session.admit("pay", payment("A", 500)).await.unwrap()
    else {
        panic!("nothing holds it back");
    };
    permit.detach();
    clock.advance(Duration::from_secs(601));
    let told = ask(&runner, "acme", "ann", payment("A", 500)).await;
    assert!(told.unwrap().contains("unknown outcome in run"));
    assert!(bank.payments.all().is_empty());
}

#[tokio::test]
async fn a_new_run_would_give_an_idempotent_tool_a_new_key_and_so_is_held_back() {
    let bank = Bank::default();
    let runner = runner(Store::memory().unwrap(), &bank).await;
    for pauses in [true, false] {
        let model = ScriptedModel::new().call("pay_by_key", "{}").say("Done.");
        let agent = agent(&model, tools![pay_by_key]);
        let outcome = runner.run(&agent, "Pay.").await.unwrap();
        assert_eq!(outcome.paused().is_some(), pauses);
    }
    let session = runner.guard().session("s").tools(tools![pay_by_key]);
    let admission = session.await.unwrap().admit("pay_by_key", "{}").await;
    assert!(matches!(admission.unwrap(), Admission::Waiting(_)));

    let mut keys = bank.payments.all();
    keys.dedup();
    assert_eq!(keys.len(), 1);
}

#[test]
fn a_new_run_does_not_repeat_an_effect_whose_worker_died_under_it() {
    let folder = tempfile::tempdir().unwrap();
    let clock = ManualClock::new();
    let bank = Bank::default();
    bank.is_up.store(true, Ordering::SeqCst);
    let start = async || {
        let store = Store::sqlite(folder.path().join("toolgate.db")).await;
        runner(store.unwrap().with_clock(clock.clone()), &bank).await
    };
    let runtime = || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_all().build().unwrap()
    };

    // Nothing of this worker is polled or dropped again, as if it had been killed.
    let dying = runtime();
    dying.block_on(async {
        let runner = start().await;
        tokio::spawn(async move { ask(&runner, "acme", "ann", payment("hangs", 500)).await });
        bank.reached.notified().await;
    });
    std::mem::forget(dying);
    clock.advance(Duration::from_secs(60));

    runtime().block_on(async {
        let runner = start().await;
        for cents in [500, 499] {
            let told = ask(&runner, "acme", "ann", payment("hangs", cents)).await;
            assert!(told.unwrap().contains("unknown outcome in run"));
        }
        ask(&runner, "globex", "ann", payment("hangs", 7)).await;
    });
    assert_eq!(bank.payments.all(), ["hangs 500", "hangs 7"]);
}
