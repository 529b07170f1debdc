//! A store goes by the clock that it is given.

use std::time::Duration;

use toolgate::journal::Role;
use toolgate::prelude::*;
use toolgate::record::Timestamp;
use toolgate::testing::{ManualClock, ScriptedModel};

use super::{Site, on_every_store, refunder};
use crate::support::agent;

on_every_store!(
    only_the_store_that_is_given_a_clock_follows_it,
    a_question_expires_when_the_clock_says
);

/// A store in memory has one process, and so one clock.
mod between_processes {
    use super::{Site, a_lease_from_a_clock_that_was_ahead_holds_no_session_up};

    crate::store::on_stores_with_files!(a_lease_from_a_clock_that_was_ahead_holds_no_session_up);
}

const HOUR: Duration = Duration::from_secs(3600);

async fn only_the_store_that_is_given_a_clock_follows_it(site: Site) {
    let long_ago: Timestamp = "2001-02-03T04:05:06Z".parse().unwrap();
    let clock = ManualClock::new();
    let store = site.store.clone().with_clock(clock.clone());
    clock.set(long_ago);
    assert_eq!(store.now(), long_ago);
    assert_eq!(
        store
            .for_org("other")
            .checkpoint()
            .await
            .unwrap()
            .created_at,
        long_ago
    );

    clock.advance(HOUR);
    store.add_token("ann", Role::Viewer).await.unwrap();
    assert_eq!(
        store.tokens().await.unwrap()[0].created_at,
        long_ago.plus(HOUR)
    );

    let an_hour_ago = Timestamp::now().minus(HOUR);
    assert!(site.store.now() > an_hour_ago);
    assert!(site.store.checkpoint().await.unwrap().created_at > an_hour_ago);
}

async fn a_question_expires_when_the_clock_says(site: Site) {
    let clock = ManualClock::new();
    let store = site.store.clone().with_clock(clock.clone());
    let runner = site
        .builder()
        .await
        .store(store.clone())
        .approval_ttl(HOUR)
        .build()
        .await
        .unwrap();
    let run = runner
        .run(&refunder(500), "go")
        .await
        .unwrap()
        .paused()
        .unwrap()
        .id();
    assert_eq!(store.run(run).await.unwrap().updated_at, store.now());
    let question = store.pending().await.unwrap()[0].id;

    clock.advance(2 * HOUR);
    assert_eq!(store.pending().await.unwrap(), []);
    let refusal = store
        .answer(question, Answer::approve("ann"))
        .await
        .unwrap_err();
    assert!(refusal.to_string().contains("expired"), "{refusal}");
}

async fn a_lease_from_a_clock_that_was_ahead_holds_no_session_up(site: Site) {
    let runner = site.runner().await;
    let agent_that_waits = refunder(500);
    let id = runner
        .run(&agent_that_waits, "go")
        .session("chat")
        .await
        .unwrap()
        .id();
    // This is what a worker leaves if it dies while its clock is a day ahead.
    let tomorrow = Timestamp::now().plus(24 * HOUR).millis();
    site.write(&format!(
        "UPDATE toolgate_runs SET updated_at = {tomorrow}, lease_until = {tomorrow} + 10000"
    ))
    .await;

    site.store.cancel(id, "ann").await.unwrap();
    let model = ScriptedModel::new().say("hello").say("hello").say("hello");
    let next = runner
        .run(&agent(&model, tools![]), "again")
        .session("chat")
        .await;
    assert_eq!(next.unwrap().finished().unwrap().output(), "hello");
}
