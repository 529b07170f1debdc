//! The queue that webhooks are sent from.

use std::time::Duration;

use toolgate::journal::{ApprovalEvent, Subscription};
use toolgate::prelude::*;
use toolgate::testing::{ManualClock, ScriptedModel};

use super::{Site, on_every_store, refunder};
use crate::support::{agent, lookup};

on_every_store!(
    a_notice_is_held_by_one_process_until_its_lease_ends,
    only_a_call_that_nobody_answered_lapses,
    an_approved_call_that_cannot_run_is_told_of,
    nothing_is_kept_for_a_subscriber_that_stays_away,
);

const LEASE: Duration = Duration::from_secs(20);
const DAY: Duration = Duration::from_secs(24 * 3600);

async fn clocked(site: &Site) -> (Runner, ManualClock) {
    let clock = ManualClock::new();
    let store = site.store.clone().with_clock(clock.clone());
    (
        site.builder().await.store(store).build().await.unwrap(),
        clock,
    )
}

async fn ask(runner: &Runner) -> ApprovalId {
    let run = runner.run(&refunder(500), "go").await.unwrap().id();
    let pending = runner.pending().await.unwrap();
    pending.iter().find(|call| call.run_id == run).unwrap().id
}

async fn drain(subscription: &Subscription) -> Vec<(ApprovalId, ApprovalEvent)> {
    let mut told = Vec::new();
    for notice in subscription.take(100, LEASE).await.unwrap() {
        let news = subscription.read(&notice).await.unwrap();
        told.extend(news.map(|news| (news.record.call.id, news.event)));
        subscription.finish(&notice).await.unwrap();
    }
    told
}

async fn a_notice_is_held_by_one_process_until_its_lease_ends(site: Site) {
    let (runner, clock) = clocked(&site).await;
    let ours = runner.store().subscribe("pager").await.unwrap();
    ask(&runner).await;
    let theirs = runner.store().subscribe("pager").await.unwrap();

    let (first, second) = tokio::join!(ours.take(8, LEASE), theirs.take(8, LEASE));
    let taken = [first.unwrap(), second.unwrap()].concat();
    assert_eq!(taken.len(), 1);
    clock.advance(LEASE);
    let again = theirs.take(8, LEASE).await.unwrap().remove(0);
    assert_eq!(again.id(), taken[0].id());
    assert_eq!(again.attempts(), 2);

    theirs.put_off(&again, LEASE * 3).await.unwrap();
    clock.advance(LEASE * 2);
    assert_eq!(drain(&ours).await, []);
    clock.advance(LEASE);
    assert_eq!(drain(&ours).await.len(), 1);
    clock.advance(LEASE);
    assert_eq!(drain(&ours).await, []);
}

async fn only_a_call_that_nobody_answered_lapses(site: Site) {
    let (runner, clock) = clocked(&site).await;
    let answered = ask(&runner).await;
    let subscription = runner.store().subscribe("pager").await.unwrap();
    let ignored = ask(&runner).await;
    let cancelled = runner.store().approval(ask(&runner).await).await.unwrap();
    assert_eq!(drain(&subscription).await.len(), 3);

    runner.approve(answered, "ann").await.unwrap();
    runner
        .store()
        .cancel(cancelled.call.run_id, "ann")
        .await
        .unwrap();
    let told = drain(&subscription).await;
    assert!(
        matches!(&told[..], [(id, ApprovalEvent::Answered(answer))] if *id == answered && answer.by == "ann")
    );

    clock.advance(DAY + LEASE);
    assert_eq!(
        drain(&subscription).await,
        [(ignored, ApprovalEvent::Lapsed)]
    );
    // The worker that notices the lapse later does not tell of it again.
    let run = runner.store().approval(ignored).await.unwrap().call.run_id;
    drop(runner.resume(&refunder(500), run).await.unwrap());
    assert_eq!(drain(&subscription).await, []);
}

async fn an_approved_call_that_cannot_run_is_told_of(site: Site) {
    let runner = site.runner().await;
    let subscription = runner.store().subscribe("pager").await.unwrap();
    let id = ask(&runner).await;
    let run = runner.approve(id, "ann").await.unwrap().run_id;
    assert_eq!(drain(&subscription).await.len(), 2);

    let model = ScriptedModel::new().say("a").say("b").say("It is gone.");
    drop(
        runner
            .resume(&agent(&model, tools![lookup]), run)
            .await
            .unwrap(),
    );
    assert_eq!(drain(&subscription).await, [(id, ApprovalEvent::NotRun)]);
}

async fn nothing_is_kept_for_a_subscriber_that_stays_away(site: Site) {
    let (runner, clock) = clocked(&site).await;
    let away = runner.store().subscribe("away").await.unwrap();
    ask(&runner).await;
    clock.advance(DAY * 7);
    let present = runner.store().subscribe("present").await.unwrap();
    let later = ask(&runner).await;
    assert_eq!(drain(&away).await, []);
    assert_eq!(drain(&present).await, [(later, ApprovalEvent::Waiting)]);
    assert!(
        runner
            .store()
            .for_tenant("acme")
            .subscribe("pager")
            .await
            .is_err()
    );
}
