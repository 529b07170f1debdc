//! What a service relies on: idempotent starts, dropped futures, the worker loop, cancelling and shutting down.

use std::time::Duration;

use tokio::sync::{Semaphore, mpsc};
use toolgate::prelude::*;
use toolgate::record::{PendingKind, RunStatus};
use toolgate::testing::{ManualClock, ScriptedModel};

use super::waiting::until;
use super::{DEFER_LARGE, Site, assert_verifies, refunder};
use crate::support::{Effects, agent, refund};

/// Lets a test hold an effect open.
#[derive(Clone)]
pub(super) struct Latch {
    started: std::sync::Arc<Semaphore>,
    released: std::sync::Arc<Semaphore>,
}

impl Latch {
    pub(super) fn new() -> Self {
        Self {
            started: Semaphore::new(0).into(),
            released: Semaphore::new(0).into(),
        }
    }

    pub(super) async fn until_started(&self) {
        self.started.acquire().await.unwrap().forget();
    }

    pub(super) fn release(&self) {
        self.released.add_permits(1);
    }
}

/// Write, when the test says so.
#[function_tool(side_effects = ["write"])]
async fn held(#[inject] latch: State<Latch>, #[inject] effects: State<Effects>) -> &'static str {
    latch.started.add_permits(1);
    latch.released.acquire().await.unwrap().forget();
    effects.note("held");
    "written"
}

/// An agent whose first effect is held, and whose second is a refund.
pub(super) fn holder() -> (Agent, ScriptedModel) {
    let model = ScriptedModel::new()
        .calls([
            ("held", json!({})),
            ("refund", json!({"order": "A", "amount": 5})),
        ])
        .say("done");
    (agent(&model, tools![held, refund]), model)
}

#[tokio::test]
async fn starting_twice_with_one_key_is_one_run() {
    let (site, (agent, _)) = (Site::new(), refunder(&[5]));
    let first = site.runner(DEFER_LARGE).await;
    let second = site.runner(DEFER_LARGE).await;
    let start = |runner: &Runner| {
        runner
            .run(&agent, "go")
            .id("order-7")
            .actor("carl")
            .into_future()
    };
    let (one, other) = tokio::join!(start(&first), start(&second));
    assert!(one.is_ok() || other.is_ok());
    assert_eq!(
        start(&second).await.unwrap().finished().unwrap().id(),
        RunId::from_key("order-7")
    );
    assert_eq!(site.effects.all(), ["refund A 5"]);
    assert!(
        first
            .run(&agent, "go")
            .id("order-7")
            .actor("eve")
            .await
            .unwrap_err()
            .to_string()
            .contains("another actor")
    );
}

#[tokio::test]
async fn dropping_the_future_loses_neither_the_effect_nor_its_result() {
    let (site, (agent, model), latch) = (Site::new(), holder(), Latch::new());
    let runner = site
        .builder(DEFER_LARGE)
        .await
        .state(latch.clone())
        .build()
        .await
        .unwrap();
    tokio::select! {
        _ = runner.run(&agent, "go").id("key").into_future() => panic!("the effect is held"),
        () = latch.until_started() => {}
    }
    assert!(
        runner
            .resume(&agent, RunId::from_key("key"))
            .await
            .unwrap_err()
            .to_string()
            .contains("held by another worker")
    );
    latch.release();

    let (sender, mut resumed) = mpsc::unbounded_channel();
    runner
        .worker()
        .agent_with(&agent, move |_, outcome| sender.send(outcome).unwrap())
        .spawn();
    resumed.recv().await.unwrap().unwrap().finished().unwrap();
    assert_eq!(
        (site.effects.all(), &model.tool_results()[0]),
        (vec!["held".into(), "refund A 5".into()], &"written".into())
    );
}

#[tokio::test]
async fn a_worker_resumes_a_run_when_its_approval_arrives() {
    let (site, (agent, _)) = (Site::new(), refunder(&[500]));
    let web = site.runner(DEFER_LARGE).await;
    let background = site.runner(DEFER_LARGE).await;
    let (sender, mut resumed) = mpsc::unbounded_channel();
    let worker = background
        .worker()
        .agent_with(&agent, move |_, outcome| sender.send(outcome).unwrap())
        .spawn();
    let paused = web.run(&agent, "go").await.unwrap().paused().unwrap();
    web.approve(paused.pending()[0].id, "ann").await.unwrap();

    assert_eq!(
        resumed
            .recv()
            .await
            .unwrap()
            .unwrap()
            .finished()
            .unwrap()
            .id(),
        paused.id()
    );
    assert_eq!(site.effects.all(), ["refund A 500"]);
    background.shutdown().await.unwrap();
    worker.await.unwrap();
}

#[tokio::test]
async fn shutting_down_finishes_the_running_effect_and_starts_no_other() {
    let (site, (agent, _), latch) = (Site::new(), holder(), Latch::new());
    let runner = site
        .builder(DEFER_LARGE)
        .await
        .state(latch.clone())
        .build()
        .await
        .unwrap();
    let run = tokio::spawn(runner.run(&agent, "go").into_future());
    latch.until_started().await;
    let (stopped, ()) = tokio::join!(biased; runner.shutdown(), async { latch.release() });
    stopped.unwrap();
    let error = run.await.unwrap().unwrap_err();
    assert!(matches!(error.kind(), RunErrorKind::ShuttingDown) && site.effects.all() == ["held"]);

    site.runner(DEFER_LARGE)
        .await
        .resume(&agent, error.run_id().unwrap())
        .state(latch)
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(site.effects.all(), ["held", "refund A 5"]);
}

#[tokio::test]
async fn a_run_cancelled_from_elsewhere_records_its_effect_and_starts_no_other() {
    let (site, (agent, _), latch) = (Site::new(), holder(), Latch::new());
    let runner = site.runner(DEFER_LARGE).await;
    let elsewhere = site.runner(DEFER_LARGE).await;
    let run = tokio::spawn(
        runner
            .run(&agent, "go")
            .id("key")
            .state(latch.clone())
            .into_future(),
    );
    latch.until_started().await;
    elsewhere
        .cancel(RunId::from_key("key"), "ann")
        .await
        .unwrap();
    latch.release();

    let error = run.await.unwrap().unwrap_err();
    assert!(
        matches!(error.kind(), RunErrorKind::Cancelled(by) if by == "ann"),
        "{error}"
    );
    assert!(
        matches!(&error.messages()[2], Message::Tool(result) if result.content.to_text() == "written")
    );
    assert_eq!(site.effects.all(), ["held"]);
    assert_verifies(&runner).await;
}

#[tokio::test]
async fn cancelling_a_paused_run_voids_its_approval() {
    let (site, (agent, _)) = (Site::new(), refunder(&[500, 600]));
    let runner = site.runner(DEFER_LARGE).await;
    let paused = runner.run(&agent, "go").await.unwrap().paused().unwrap();
    runner.approve(paused.pending()[0].id, "ann").await.unwrap();
    runner.store().cancel(paused.id(), "bob").await.unwrap();

    assert!(
        runner.pending().await.unwrap().is_empty()
            && runner.approve(paused.pending()[1].id, "ann").await.is_err()
    );
    assert!(
        matches!(runner.resume(&agent, paused.id()).await.unwrap_err().kind(), RunErrorKind::Cancelled(by) if by == "bob")
    );
    assert_eq!(
        (
            runner.store().run(paused.id()).await.unwrap().status,
            site.effects.all().len()
        ),
        (RunStatus::Cancelled, 0)
    );
}

/// Write, and hang on the first few attempts.
#[function_tool(side_effects = ["write"], idempotent, timeout = "20ms")]
async fn flaky(#[inject] effects: State<Effects>, #[inject] call: CallInfo, hangs: usize) {
    effects.note(call.idempotency_key());
    if effects.all().len() <= hangs {
        std::future::pending::<()>().await;
    }
}

#[tokio::test]
async fn an_idempotent_tool_is_retried_with_one_key_and_counted_once() {
    for (hangs, attempts, pause) in [(1, 2, None), (9, 3, Some(PendingKind::UnknownOutcome))] {
        let site = Site::new();
        let model = ScriptedModel::new()
            .call("flaky", json!({"hangs": hangs}))
            .say("done");
        let unseen = r#"run.count() == 0 && run.sum("flaky", "hangs") == 0 && !run.called_with("flaky", "hangs", args.hangs)"#;
        let runner = site
            .runner(&format!(
                "[[rule]]\ntools = ['flaky']\nwhen = '{unseen}'\nverdict = 'allow'"
            ))
            .await;
        let outcome = runner
            .run(&agent(&model, tools![flaky]), "go")
            .await
            .unwrap();
        assert_eq!(
            site.effects.all(),
            vec![format!("{}-call_1", outcome.id()); attempts]
        );
        assert_eq!(
            outcome.paused().map(|paused| paused.pending()[0].kind),
            pause
        );
    }
}

/// Allows a run's first attempt, and never answers on a retry.
struct Stalling(Effects, Latch);

impl Gate for Stalling {
    async fn check(&self, _: &Intent) -> Result<Decision, Fault> {
        if self.0.all().is_empty() {
            return Ok(Decision::allow());
        }
        self.1.started.add_permits(1);
        std::future::pending().await
    }
}

#[tokio::test]
async fn an_outcome_stays_unknown_when_its_tool_is_gone_before_the_retry() {
    let site = Site::new();
    let latch = Latch::new();
    let model = ScriptedModel::new()
        .call("flaky", json!({"hangs": 1}))
        .say("done");
    let gate = Stalling(site.effects.clone(), latch.clone());
    let runner = site
        .builder(DEFER_LARGE)
        .await
        .gate(gate)
        .build()
        .await
        .unwrap();
    let run = tokio::spawn(
        runner
            .run(&agent(&model, tools![flaky]), "go")
            .into_future(),
    );
    latch.until_started().await;
    runner.shutdown().await.unwrap();
    let id = run.await.unwrap().unwrap_err().run_id().unwrap();

    let resumed = site
        .runner(DEFER_LARGE)
        .await
        .resume(&agent(&model, tools![refund]), id)
        .await
        .unwrap();
    assert_eq!(
        resumed.paused().map(|paused| paused.pending()[0].kind),
        Some(PendingKind::UnknownOutcome)
    );
}

#[tokio::test]
async fn a_lease_is_renewed_while_an_effect_runs() {
    let clock = ManualClock::new();
    let site = Site::with_clock(&clock);
    let (agent, _) = holder();
    let latch = Latch::new();
    let runner = site
        .builder(DEFER_LARGE)
        .await
        .lease(Duration::from_secs(2))
        .state(latch.clone())
        .build()
        .await
        .unwrap();
    let run = tokio::spawn(runner.run(&agent, "go").id("key").into_future());
    latch.until_started().await;
    let database = rusqlite::Connection::open(site.database()).unwrap();
    let lease_until = || -> i64 {
        database
            .query_row("SELECT lease_until FROM toolgate_runs", [], |row| {
                row.get(0)
            })
            .unwrap()
    };
    let first_lease = lease_until();
    clock.advance(Duration::from_millis(1500));
    until("the lease is renewed", async || lease_until() > first_lease).await;
    // Now the first lease would have lapsed.
    clock.advance(Duration::from_secs(1));
    let rival = site
        .runner(DEFER_LARGE)
        .await
        .resume(&agent, RunId::from_key("key"))
        .state(latch.clone())
        .await;
    assert!(
        rival
            .unwrap_err()
            .to_string()
            .contains("held by another worker")
    );
    latch.release();
    run.await.unwrap().unwrap().finished().unwrap();
}

#[tokio::test]
async fn a_sub_agent_that_has_begun_goes_on_though_it_may_no_longer_be_asked() {
    let (site, (child, _)) = (Site::new(), refunder(&[5, 500]));
    let model = ScriptedModel::new()
        .call("test", json!({"input": "go"}))
        .say("done");
    let root = Agent::builder("root")
        .model(model.clone())
        .agent_tool(&child, "Refunds.")
        .build()
        .unwrap();
    let paused = site
        .runner(DEFER_LARGE)
        .await
        .run(&root, "go")
        .await
        .unwrap()
        .paused()
        .unwrap();

    let stricter = site
        .runner(&format!(
            "{DEFER_LARGE}[[rule]]\ntools = ['test']\nverdict = 'deny'"
        ))
        .await;
    stricter
        .approve(paused.pending()[0].id, "ann")
        .await
        .unwrap();
    stricter
        .resume(&root, paused.id())
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(
        (site.effects.all().len(), model.tool_results()),
        (2, vec!["done".into()])
    );
}

#[tokio::test]
async fn a_sessions_next_run_does_not_bury_an_unknown_outcome() {
    let (site, (agent, _), latch) = (Site::new(), holder(), Latch::new());
    let runner = site
        .builder(DEFER_LARGE)
        .await
        .state(latch.clone())
        .build()
        .await
        .unwrap();
    tokio::spawn(runner.run(&agent, "go").session("chat").into_future());
    latch.until_started().await;
    let database = rusqlite::Connection::open(site.database()).unwrap();
    database
        .execute_batch("UPDATE toolgate_runs SET lease_until = 0, epoch = epoch + 1")
        .unwrap();

    let error = site
        .runner(DEFER_LARGE)
        .await
        .run(&agent, "again")
        .session("chat")
        .state(latch)
        .await
        .unwrap_err();
    assert!(
        matches!(error.kind(), RunErrorKind::SessionBusy(_)),
        "{error}"
    );
}
