//! The stop button.

use toolgate::guard::OutsideCall;
use toolgate::journal::HaltScope;
use toolgate::prelude::*;
use toolgate::record::RunStatus;
use toolgate::testing::ScriptedModel;

use super::{Site, approve_all, on_every_store, refunder, refunds};
use crate::durable::waiting::until;
use crate::support::refund;

on_every_store!(a_halt_reaches_a_running_worker_and_loses_no_run);

fn is_halted<T>(outcome: &Result<T, RunError>) -> bool {
    matches!(outcome, Err(error) if matches!(error.kind(), RunErrorKind::Halted(_)) && error.is_resumable())
}

async fn a_halt_reaches_a_running_worker_and_loses_no_run(site: Site) {
    let runner = site.runner().await;
    let large = refunder(500);
    let approved = runner.run(&large, "go").await.unwrap().id();
    approve_all(&site.store).await;
    site.store
        .halt(HaltScope::everything(), Some("An incident."))
        .await
        .unwrap();

    assert!(is_halted(&runner.resume(&large, approved).await));
    let new = runner.run(&refunder(5), "go").session("chat").await;
    assert!(is_halted(&new));
    assert_eq!(site.effects.all(), ["lookup A", "lookup A"]);
    let events = site.store.run(approved).await.unwrap().events;
    assert!(is_halted(&runner.resume(&large, approved).await));
    assert_eq!(
        site.store.run(approved).await.unwrap().events,
        events,
        "a poll writes nothing"
    );
    let next = runner
        .run(&refunder(5), "go")
        .session("chat")
        .await
        .unwrap_err();
    assert!(
        matches!(next.kind(), RunErrorKind::SessionBusy(_)),
        "{next}"
    );

    site.store.lift_halt(HaltScope::everything()).await.unwrap();
    runner.worker().agent(&large).spawn();
    for id in [approved, new.unwrap_err().run_id().unwrap()] {
        until("the run has finished", async || {
            site.store.run(id).await.unwrap().status == RunStatus::Finished
        })
        .await;
    }
    runner.shutdown().await.unwrap();
    assert_eq!(refunds(&site), 2);
}

#[tokio::test]
async fn a_halt_on_an_agent_or_a_tool_stops_only_those() {
    let site = Site::memory();
    let runner = site.runner().await;
    let helper = Agent::builder("Helper").tools(tools![refund]);
    let helper = helper.model(
        ScriptedModel::new()
            .call("refund", json!({"order": "A", "amount": 5}))
            .say("done"),
    );
    let lead = Agent::builder("lead")
        .tools(tools![])
        .agent_tool(&helper.build().unwrap(), "Helps.");
    let lead = lead
        .model(
            ScriptedModel::new()
                .call("Helper", json!({"input": "go"}))
                .say("done"),
        )
        .build()
        .unwrap();
    let all = HaltScope::everything;
    for (scope, stops_it) in [
        (all().agent("helper"), true),
        (all().agent("lead"), true),
        (all().tool("REFUND"), true),
        (all().agent("lead").tool("refund"), true),
        (all().agent("other").tool("refund"), false),
        (all().tool("lookup"), false),
    ] {
        let before = refunds(&site);
        runner.store().halt(scope.clone(), None).await.unwrap();
        assert_eq!(
            is_halted(&runner.run(&lead, "go").await),
            stops_it,
            "{scope}"
        );
        assert_eq!(refunds(&site) == before, stops_it, "{scope}");
        assert_eq!(runner.store().lift_halt(scope).await.unwrap().len(), 1);
    }
}

#[tokio::test]
async fn a_session_and_a_check_are_denied_and_the_approval_is_kept() {
    let site = Site::memory();
    let runner = site.runner().await;
    let session = runner
        .guard()
        .session("chat")
        .tools(tools![refund])
        .await
        .unwrap();
    let ask = async || {
        session
            .admit("refund", json!({"order": "A", "amount": 500}))
            .await
            .unwrap()
    };
    assert!(matches!(ask().await, Admission::Waiting(_)));
    approve_all(&site.store).await;
    runner
        .store()
        .halt(HaltScope::everything(), None)
        .await
        .unwrap();
    assert!(matches!(ask().await, Admission::Denied(denial) if denial.gate == "halt"));
    let mut call = OutsideCall::new("billing", "refund");
    call.args = Some(json!({"order": "A", "amount": 5}));
    assert_eq!(
        runner
            .guard()
            .check(&call)
            .await
            .unwrap()
            .judged
            .ruling
            .verdict,
        Verdict::Deny
    );

    runner
        .store()
        .lift_halt(HaltScope::everything())
        .await
        .unwrap();
    assert!(matches!(ask().await, Admission::Permitted(_)));
}
