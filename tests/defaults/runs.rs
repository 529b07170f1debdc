//! A run goes on as it began, and an approval counts only where every gate takes it.

use toolgate::RunContext;
use toolgate::testing::{self, FixedGate};

use super::*;

struct TenantDb(String);

/// Pay from the tenant's account.
#[function_tool(side_effects = ["payment", "requires_approval"])]
fn pay_out(#[inject] db: State<TenantDb>, #[inject] effects: State<Effects>) {
    effects.note(&db.0);
}

fn payer() -> Agent {
    agent(
        &ScriptedModel::new().call("pay_out", "{}").say("Done."),
        tools![pay_out],
    )
}

#[tokio::test]
async fn a_runs_own_state_never_falls_back_to_the_runners() {
    let effects = Effects::default();
    let runner = testing::runner()
        .state(effects.clone())
        .state(TenantDb("default".into()))
        .build()
        .await
        .unwrap();
    let paused = runner
        .run(&payer(), "Pay.")
        .state(TenantDb("acme".into()))
        .await
        .unwrap()
        .paused()
        .unwrap();
    runner.approve(paused.pending()[0].id, "ann").await.unwrap();

    let error = runner
        .resume(&payer(), paused.id())
        .await
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("State<TenantDb>") && error.contains("state_with"),
        "{error}"
    );
    assert!(effects.all().is_empty());

    runner
        .resume(&payer(), paused.id())
        .state(TenantDb("acme".into()))
        .await
        .unwrap()
        .finished()
        .unwrap();
    runner
        .resume(&payer(), paused.id())
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(effects.all(), ["acme"]);
}

#[tokio::test]
async fn a_worker_makes_a_runs_state_from_its_context() {
    let effects = Effects::default();
    let for_tenant = |run: &RunContext<'_>| TenantDb(run.actor().unwrap().id.clone());
    let builder = testing::runner()
        .state(effects.clone())
        .state(TenantDb("default".into()));
    let runner = builder.state_with(for_tenant).build().await.unwrap();
    let paused = runner
        .run(&payer(), "Pay.")
        .actor("acme")
        .await
        .unwrap()
        .paused()
        .unwrap();
    runner.approve(paused.pending()[0].id, "ann").await.unwrap();

    let (done, mut resumed) = tokio::sync::mpsc::unbounded_channel();
    runner
        .worker()
        .agent_with(&payer(), move |_, outcome| drop(done.send(outcome)))
        .spawn();
    resumed.recv().await.unwrap().unwrap().finished().unwrap();
    assert_eq!(effects.all(), ["acme"]);
}

#[tokio::test]
async fn a_key_that_is_used_again_for_another_request_is_an_error() {
    let runner = testing::runner()
        .secret("a-secret-value")
        .build()
        .await
        .unwrap();
    let model = ScriptedModel::new().say("First.");
    let agent = agent(&model, tools![]);
    for _ in 0..2 {
        let run = runner
            .run(&agent, "Refund A-1 with a-secret-value.")
            .id("ticket-1")
            .await
            .unwrap();
        assert_eq!(run.finished().unwrap().output(), "First.");
    }
    let other_input = runner
        .run(&agent, "Refund B-2.")
        .id("ticket-1")
        .await
        .unwrap_err();
    assert!(
        other_input.to_string().contains("another input"),
        "{other_input}"
    );
    let other_session = runner
        .run(&agent, "Refund A-1 with a-secret-value.")
        .id("ticket-1")
        .session("chat");
    assert!(
        other_session
            .await
            .unwrap_err()
            .to_string()
            .contains("another session")
    );
    assert_eq!(model.requests(), 1);
}

struct FinanceOnly;

impl Gate for FinanceOnly {
    async fn check(&self, intent: &Intent) -> Result<Decision, Fault> {
        Ok(match intent.approval() {
            Some(approval) if approval.by == "finance" => Decision::allow(),
            _ => Decision::defer("Finance must approve."),
        })
    }
}

fn paying_runner(effects: &Effects) -> RunnerBuilder {
    testing::runner()
        .state(effects.clone())
        .state(TenantDb("paid".into()))
}

#[tokio::test]
async fn a_gate_that_looks_at_an_approval_and_still_defers_has_refused_it() {
    let effects = Effects::default();
    let asks_anyone = FixedGate::new("anyone", Ok(Decision::defer("Someone must approve.")));
    let runner = paying_runner(&effects)
        .gate(FinanceOnly)
        .gate(asks_anyone)
        .build()
        .await
        .unwrap();
    let paused = runner
        .run(&payer(), "Pay.")
        .await
        .unwrap()
        .paused()
        .unwrap();
    runner
        .approve(paused.pending()[0].id, "intern")
        .await
        .unwrap();

    let again = runner
        .resume(&payer(), paused.id())
        .await
        .unwrap()
        .paused()
        .expect("the call waits again");
    assert!(effects.all().is_empty());
    assert!(
        again.pending()[0].questions[0].contains("intern"),
        "{:?}",
        again.pending()
    );

    runner
        .approve(again.pending()[0].id, "finance")
        .await
        .unwrap();
    runner
        .resume(&payer(), paused.id())
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(effects.all(), ["paid"]);
}

#[tokio::test]
async fn an_approver_whom_a_gate_refuses_is_not_asked_without_end() {
    let effects = Effects::default();
    let intern = |_: &PendingCall| Some(Answer::approve("intern"));
    let runner = paying_runner(&effects)
        .gate(FinanceOnly)
        .approver(intern)
        .build()
        .await
        .unwrap();
    assert!(
        runner
            .run(&payer(), "Pay.")
            .await
            .unwrap()
            .paused()
            .is_some()
    );
    assert!(effects.all().is_empty());
}

#[tokio::test]
async fn state_that_a_run_was_given_in_place_of_the_made_one_is_needed_again() {
    let effects = Effects::default();
    let runner = testing::runner()
        .state(effects.clone())
        .state_with(|_| TenantDb("made".into()))
        .build()
        .await
        .unwrap();
    let paused = runner
        .run(&payer(), "Pay.")
        .state(TenantDb("acme".into()))
        .await
        .unwrap()
        .paused()
        .unwrap();
    runner.approve(paused.pending()[0].id, "ann").await.unwrap();
    assert!(runner.resume(&payer(), paused.id()).await.is_err());
    runner
        .resume(&payer(), paused.id())
        .state(TenantDb("acme".into()))
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(effects.all(), ["acme"]);
}
