//! The journal's commit on Postgres: what it costs, and what is left when it is refused or its answer is lost.

use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::watch;
use toolgate::journal::StoreError;
use toolgate::prelude::*;
use toolgate::record::{PendingKind, Timestamp};
use toolgate::testing::ScriptedModel;

use super::cluster::{Cluster, PgBouncer};
use super::{Site, refunder, refunds, relay};
use crate::durable::waiting::{eventually, until};
use crate::support::postgres::{Database, connect};
use crate::support::{Effects, agent, refund};

async fn runner_at(url: &str) -> (Site, Runner) {
    let store = Store::open(url.parse().unwrap()).await.unwrap();
    let site = Site::of(store.with_marks_in("memory"));
    let runner = site.runner().await;
    (site, runner)
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_commit_on_postgres_takes_one_round_trip_with_or_without_a_pooler() {
    let cluster = Cluster::start(&[], "");
    let pooler = PgBouncer::start(&cluster, "");
    for url in [Database::new().await.url, pooler.url()] {
        let (relayed, traffic) = relay::start(&url).await;
        let (site, runner) = runner_at(&relayed).await;
        let run_some = async |count| {
            let agent = refunder(5);
            let runs = (0..count).map(|_| runner.run(&agent, "go").into_future());
            for outcome in join_all(runs).await {
                outcome.unwrap().finished().unwrap();
            }
        };
        // A connection's first commit prepares its statement.
        run_some(1).await;

        for count in [1, 8] {
            let commits_before = site.store.syncs();
            traffic.round_trips.store(0, Ordering::SeqCst);
            run_some(count).await;
            let commits = site.store.syncs() - commits_before;
            assert!(commits >= 2);
            assert_eq!(traffic.round_trips.load(Ordering::SeqCst), commits, "{url}");
        }
        assert_eq!(refunds(&site), 10);
        assert!(site.audit(None).await.is_intact());
    }
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn no_effect_follows_a_commit_that_postgres_refuses_at_its_very_end() {
    let cluster = Cluster::start(&[], "");
    let pooler = PgBouncer::start(&cluster, "");
    for url in [Database::new().await.url, pooler.url()] {
        let (site, runner) = runner_at(&url).await;
        // Such a trigger fires after the statement has returned its rows.
        let refuse = "
            CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'not today'; END $$;
            CREATE CONSTRAINT TRIGGER refuse AFTER INSERT ON toolgate_events INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION refuse()";
        let client = connect(&url).await;
        client.batch_execute(refuse).await.unwrap();
        let error = runner.run(&refunder(5), "go").await.unwrap_err();
        assert!(error.to_string().contains("not today"), "{error}");
        assert_eq!(refunds(&site), 0);

        let relent = "DROP TRIGGER refuse ON toolgate_events";
        client.batch_execute(relent).await.unwrap();
        let outcome = runner.run(&refunder(5), "go").await;
        outcome.unwrap().finished().unwrap();
        assert_eq!(refunds(&site), 1);
        assert!(site.audit(None).await.is_intact());
    }
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_commit_whose_answer_from_postgres_is_lost_starts_no_effect_and_a_person_is_asked() {
    let database = Database::new().await;
    let (relayed, traffic) = relay::start(&database.url).await;
    let (site, _) = runner_at(&relayed).await;
    let builder = site.builder().await.lease(Duration::from_secs(2));
    let runner = builder.build().await.unwrap();
    let agent = refunder(5);
    traffic.loses_an_answer.store(true, Ordering::SeqCst);
    runner.run(&agent, "go").await.unwrap_err();
    let starts = "toolgate_events WHERE body LIKE '%\"began\"%'";
    assert_eq!(database.count(starts).await, 1);

    let run = site.store.runs(Default::default()).await.unwrap()[0].id;
    let resumed = async || runner.resume(&agent, run).await.ok();
    let paused = eventually("the lease has lapsed", resumed).await.paused();
    assert_eq!(
        paused.unwrap().pending()[0].kind,
        PendingKind::UnknownOutcome
    );
    assert_eq!(refunds(&site), 0);
    assert!(site.audit(None).await.is_intact());
}

/// Wait for the test.
#[function_tool(side_effects = ["write"])]
async fn wait(#[inject] effects: State<Effects>, #[inject] go: State<watch::Sender<bool>>) {
    effects.note("waits");
    go.subscribe().wait_for(|go| *go).await.unwrap();
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn runs_that_lost_their_leases_on_postgres_add_nothing_and_the_rest_go_on() {
    let site = Site::postgres().await;
    let database = site.database.as_ref().unwrap();
    let go = watch::Sender::new(false);
    let builder = site.builder().await.state(go.clone());
    let runner = builder.build().await.unwrap();
    let model = ScriptedModel::new()
        .call("wait", json!({}))
        .call("refund", json!({"order": "A", "amount": 5}))
        .say("done");
    let agent = agent(&model, tools![wait, refund]);
    let runs = join_all((0..16).map(|_| runner.run(&agent, "go").into_future()));
    let events_of_the_taken = "toolgate_events WHERE run % 2 = 0";
    let take_half = async {
        until("all wait", async || site.effects.all().len() == 16).await;
        let now = Timestamp::now().millis();
        let held = format!(
            "toolgate_runs WHERE lease_until - {now} BETWEEN 1 AND 60000 AND {now} - updated_at BETWEEN 0 AND 60000"
        );
        assert_eq!(database.count(&held).await, 16);
        site.write("UPDATE toolgate_runs SET epoch = epoch + 1 WHERE no % 2 = 0")
            .await;
        let events = database.count(events_of_the_taken).await;
        go.send_replace(true);
        events
    };
    let (outcomes, events) = tokio::join!(runs, take_half);

    let errors: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
    assert_eq!(errors.len(), 8);
    for error in errors {
        let is_lost = matches!(error.kind(), RunErrorKind::Store(StoreError::LeaseLost(_)));
        assert!(is_lost, "{error}");
    }
    assert_eq!(refunds(&site), 8);
    assert_eq!(database.count(events_of_the_taken).await, events);
    let released = "toolgate_runs WHERE status = 'finished' AND lease_until = 0";
    assert_eq!(database.count(released).await, 8);
    assert!(site.audit(None).await.is_intact());
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_commit_too_large_for_one_statement_on_postgres_is_stored_whole() {
    let site = Site::postgres().await;
    let input = "long ".repeat(1 << 20);
    let runner = site.runner().await;
    let outcome = runner.run(&refunder(5), input).await;
    outcome.unwrap().finished().unwrap();
    assert_eq!(refunds(&site), 1);
    assert!(site.audit(None).await.is_intact());
}
