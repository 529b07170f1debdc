//! Pruning, and what it must not make possible.

use std::time::Duration;

use toolgate::journal::{Prune, Pruned, RunFilter, SigningKey, StoreError};
use toolgate::prelude::*;
use toolgate::testing::{ManualClock, ScriptedModel};

use super::{Site, approve_all, on_stores_with_files, refunder, refunds};
use crate::support::{agent, lookup, refund};

on_stores_with_files!(
    checkpoints_verify_and_the_key_stays_taken,
    only_old_runs_that_verify_go_and_a_paused_one_is_ended,
    a_tombstone_cannot_be_forged_or_moved,
    a_session_keeps_its_taint_or_ends,
);

const NOW: Duration = Duration::ZERO;

/// The store a minute from now, when every run so far is old enough by any machine's clock.
fn a_minute_later(site: &Site) -> Store {
    let clock = ManualClock::new();
    clock.advance(Duration::from_secs(60));
    site.store.clone().with_clock(clock)
}

async fn prune(site: &Site, which: Prune) -> Pruned {
    a_minute_later(site)
        .prune(which, &site.key, &site.key.public_key().into())
        .await
        .unwrap()
}

fn is_pruned(error: &RunError) -> bool {
    matches!(error.kind(), RunErrorKind::Store(StoreError::Pruned { .. }))
}

async fn checkpoints_verify_and_the_key_stays_taken(site: Site) {
    let runner = site.runner().await;
    let agent = refunder(500);
    let start = || runner.run(&agent, "go").id("order-7");
    drop(start().await.unwrap());
    let mut halfway = site.store.checkpoint().await.unwrap();
    approve_all(&site.store).await;
    let id = start().await.unwrap().finished().unwrap().id();
    let before = site.store.checkpoint().await.unwrap();

    assert_eq!(
        prune(&site, Prune::older_than(NOW).dry_run(true))
            .await
            .runs,
        1
    );
    site.store.read_run(id).await.unwrap();
    assert_eq!(
        prune(&site, Prune::older_than(NOW)).await.events,
        before.runs[0].events
    );
    assert_eq!(prune(&site, Prune::older_than(NOW)).await.runs, 0);
    for checkpoint in [&halfway, &before, &site.store.checkpoint().await.unwrap()] {
        let audit = site.audit(Some(checkpoint)).await;
        assert_eq!(
            (audit.is_intact(), audit.pruned, audit.events),
            (true, 1, 0),
            "{audit:?}"
        );
    }
    halfway.runs[0].events += 1;
    assert!(
        !site.audit(Some(&halfway)).await.is_intact(),
        "a checkpoint of another history"
    );

    assert!(is_pruned(&start().await.unwrap_err()));
    assert_eq!(refunds(&site), 1);
    assert!(
        site.store
            .runs(RunFilter::default())
            .await
            .unwrap()
            .is_empty()
    );

    site.write("DELETE FROM toolgate_runs").await;
    assert!(!site.audit(Some(&before)).await.is_intact());
}

async fn only_old_runs_that_verify_go_and_a_paused_one_is_ended(site: Site) {
    let runner = site.runner().await;
    for (prompt, amount) in [("sound", 5), ("changed", 5), ("paused", 500)] {
        drop(
            runner
                .run(&refunder(amount), prompt)
                .id(prompt)
                .await
                .unwrap(),
        );
    }
    site.write("UPDATE toolgate_runs SET updated_at = 0, started_at = 0")
        .await;
    assert_eq!(
        prune(&site, Prune::older_than(Duration::from_secs(3600)))
            .await
            .runs,
        0,
        "a time was set back"
    );

    site.write("UPDATE toolgate_events SET body = replace(body, 'changed', 'altered')")
        .await;
    let pruned = prune(&site, Prune::older_than(NOW)).await;
    assert_eq!(
        (pruned.runs, pruned.failures.len(), pruned.failures[0].run),
        (2, 1, RunId::from_key("changed"))
    );
    assert_eq!(pruned.ended, 1);
    assert_eq!(
        (
            site.audit(None).await.failures.len(),
            site.store.pending().await.unwrap().len()
        ),
        (1, 0)
    );
}

async fn a_tombstone_cannot_be_forged_or_moved(site: Site) {
    let runner = site.runner().await;
    let keys = site.key.public_key().into();
    let run = async || {
        runner
            .run(&refunder(5), "go")
            .await
            .unwrap()
            .finished()
            .unwrap()
            .id()
    };
    run().await;
    prune(&site, Prune::older_than(NOW)).await;
    let moved = run().await;
    let own_seal = run().await;
    let stranger = run().await;
    site.write(&format!(
        r#"UPDATE toolgate_runs SET tombstone = (SELECT MAX(tombstone) FROM toolgate_runs) WHERE id = '{moved}';
           UPDATE toolgate_runs SET tombstone = '{{"at":"2020-01-01T00:00:00Z","heads":"","key":"' || seal_key
               || '","signature":"' || seal || '"}}' WHERE id = '{own_seal}'"#
    ))
    .await;
    a_minute_later(&site)
        .prune(
            Prune::older_than(NOW),
            &SigningKey::generate().unwrap(),
            &keys,
        )
        .await
        .unwrap();

    let failures = site.audit(None).await.failures;
    assert_eq!(
        failures
            .iter()
            .map(|failure| failure.run)
            .collect::<Vec<_>>(),
        [moved, own_seal, stranger]
    );
    assert!(
        failures
            .iter()
            .all(|failure| failure.problem.contains("marked as pruned")),
        "{failures:?}"
    );
}

async fn a_session_keeps_its_taint_or_ends(site: Site) {
    let policy =
        "default = 'allow'\n[[rule]]\ntools = ['refund']\nwhen = 'run.tainted'\nverdict = 'deny'";
    let runner = site
        .builder()
        .await
        .policy(policy.parse().unwrap())
        .build()
        .await
        .unwrap();
    let model = ScriptedModel::new()
        .call("lookup", json!({"order": "A"}))
        .say("read");
    let agent = agent(
        &model
            .call("refund", json!({"order": "A", "amount": 5}))
            .say("tried"),
        tools![lookup, refund],
    );
    let turn = || runner.run(&agent, "go").session("chat");
    drop(turn().await.unwrap());

    let pruned = prune(&site, Prune::older_than(NOW)).await;
    assert_eq!((pruned.runs, pruned.kept_for_sessions), (0, 1));
    assert_eq!(turn().await.unwrap().finished().unwrap().output(), "tried");

    assert_eq!(
        prune(&site, Prune::older_than(NOW).end_sessions(true))
            .await
            .runs,
        2
    );
    assert!(is_pruned(&turn().await.unwrap_err()));
    assert_eq!(
        (refunds(&site), site.audit(None).await.is_intact()),
        (0, true)
    );
    site.write("UPDATE toolgate_runs SET session = NULL").await;
    assert_eq!(site.audit(None).await.failures.len(), 2);
}
