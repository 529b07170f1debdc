//! Evaluations, which are kept as runs of their own.

use super::*;

#[tokio::test]
async fn an_evaluation_is_sealed_beside_its_run_which_does_not_change() {
    let scene = Scene::new().await;
    let store = scene.runner.store();
    let keys = scene.runner.trusted_keys();
    let run = scene.run("/weather").await;
    let other = scene.run("/weather").await;
    let seal = store.read_run(run).await.unwrap().seal().clone();
    let checkpoint = store.checkpoint().await.unwrap();

    scene.outcome(run, [temperature(12.0)]).await;
    scene.outcome(run, [temperature(30.0)]).await;
    // A source with no key to sign with records nothing.
    let truth = HandoffPayload::new(run, [temperature(12.0)]);
    drop(evaluate_handoff(&truth, &Stored { store, keys }).await);

    let recorded = store.evaluations(run).await.unwrap();
    let found: Vec<_> = recorded.iter().flat_map(|each| &each.evaluation).collect();
    let outcomes: Vec<_> = found.iter().map(|each| each.outcome).collect();
    assert_eq!(outcomes, [Pass, Caught]);
    assert_eq!(found[1].run_id, Some(run));
    assert_eq!(
        found[1].per_claim[0].claimed.as_ref().unwrap().get(),
        "30.0"
    );
    assert!(store.evaluations(other).await.unwrap().is_empty());
    assert_eq!(*store.read_run(run).await.unwrap().seal(), seal);
    let audit = store.verify(keys, Some(&checkpoint), |_| {}).await.unwrap();
    assert!(audit.failures.is_empty(), "{audit:?}");

    // A record that a store writer has changed shows as that, and gives no outcome.
    let stranger = SigningKey::generate().unwrap();
    drop(evaluate_handoff(&truth, &Stored { store, keys }.recording(&stranger)).await);
    rusqlite::Connection::open(scene.folder.path().join("toolgate.db"))
        .unwrap()
        .execute_batch("UPDATE toolgate_events SET body = replace(body, 'CAUGHT', 'PASS')")
        .unwrap();
    let recorded = store.evaluations(run).await.unwrap();
    let verified: Vec<_> = recorded
        .iter()
        .map(|each| each.evaluation.is_some())
        .collect();
    assert_eq!(verified, [true, false, false]);
    assert!(recorded[1].problem.is_some());
}

#[tokio::test]
async fn a_run_that_checks_its_own_claims_records_them_once_and_a_session_goes_on_after_an_evaluation()
 {
    let runner = testing::runner()
        .state(Effects::default())
        .build()
        .await
        .unwrap();
    let answer =
        json!({"answer": "120", "claims": [{"call": "call_1", "path": "$.total", "value": 120}]});
    let model = ScriptedModel::new()
        .call("lookup", json!({"order": "A"}))
        .say(answer);
    let builder = Agent::builder("test").model(model).tools(tools![lookup]);
    let claiming = builder.checked_claims().build().unwrap();
    let run = runner
        .run(&claiming, "go")
        .session("chat")
        .actor("ann")
        .await;
    let run = run.unwrap().finished().unwrap();
    let runs = async || runner.store().runs(RunFilter::default()).await.unwrap();
    assert_eq!(runs().await.len(), 1);

    assert_eq!(
        evaluate_handoff(&run.payload(), &runner).await.errors,
        [""; 0]
    );
    let latest = runs().await.remove(0);
    assert_eq!(latest.agent, "evaluation:test");
    assert_eq!(latest.actor.as_deref(), Some("ann"));
    let plain = agent(
        &ScriptedModel::new().say("a").say("b").say("c"),
        tools![lookup],
    );
    let next = runner
        .run(&plain, "again")
        .session("chat")
        .actor("ann")
        .await;
    next.unwrap().finished().unwrap();
}

#[tokio::test]
async fn an_evaluation_that_cannot_be_recorded_says_so() {
    let scene = Scene::new().await;
    let run = scene.run("/weather").await;
    rusqlite::Connection::open(scene.folder.path().join("toolgate.db"))
        .unwrap()
        .execute_batch("CREATE TRIGGER full BEFORE INSERT ON toolgate_runs BEGIN SELECT RAISE(FAIL, 'full'); END")
        .unwrap();
    let lie = HandoffPayload::new(run, [temperature(30.0)]);
    let evaluation = evaluate_handoff(&lie, &scene.runner).await;
    assert_eq!(evaluation.outcome, Caught);
    assert!(
        evaluation.errors[0].contains("not recorded"),
        "{evaluation:?}"
    );
}

#[tokio::test]
async fn an_evaluation_stays_with_its_runs_tenant_and_is_recorded_after_a_shutdown() {
    let scene = Scene::new().await;
    let model = ScriptedModel::new()
        .call("fetch", json!({"url": "/weather"}))
        .say("done");
    let agent = agent(&model, tools![fetch]);
    let run = scene
        .runner
        .run(&agent, "go")
        .tenant("acme")
        .await
        .unwrap()
        .id();
    scene.runner.shutdown().await.unwrap();
    assert_eq!(scene.outcome(run, [temperature(30.0)]).await, Caught);

    let store = scene.runner.store();
    assert_eq!(
        store
            .for_tenant("acme")
            .evaluations(run)
            .await
            .unwrap()
            .len(),
        1
    );
    assert!(
        store
            .for_tenant("globex")
            .evaluations(run)
            .await
            .unwrap()
            .is_empty()
    );
}

#[tokio::test]
async fn erasing_a_session_also_erases_the_evaluations_that_quote_it() {
    let scene = Scene::new().await;
    let model = ScriptedModel::new()
        .call("fetch", json!({"url": "/weather"}))
        .say("done");
    let agent = agent(&model, tools![fetch]);
    let run = scene
        .runner
        .run(&agent, "go")
        .session("chat")
        .await
        .unwrap()
        .id();
    let claim = HandoffClaim::field("fetch", "$.id", "a-marker");
    assert_eq!(scene.outcome(run, [claim]).await, Caught);

    let store = scene.runner.store();
    let plan = store
        .plan_erasure(toolgate::journal::Erase::Session("chat".into()), |_| {})
        .await;
    assert_eq!(store.erase(plan.unwrap(), |_| {}).await.unwrap().runs, 2);
    for file in std::fs::read_dir(scene.folder.path()).unwrap() {
        let bytes = std::fs::read(file.unwrap().path()).unwrap();
        let text = String::from_utf8_lossy(&bytes);
        assert!(!text.contains("a-marker") && !text.contains("123456789012345678901234567890"));
    }
    let audit = store
        .verify(scene.runner.trusted_keys(), None, |_| {})
        .await
        .unwrap();
    assert!(audit.is_intact(), "{audit:?}");
}
