//! Several workers on one Postgres.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;
use toolgate::journal::{RunFilter, SigningKey, StoreError};
use toolgate::prelude::*;
use toolgate::record::{Event, RunStatus};
use toolgate::testing::ScriptedModel;

use super::cluster::Cluster;
use super::{Site, approve_all, refunds};
use crate::durable::processes::{kill_and_resume, race_to_resume};
use crate::durable::waiting::until;
use crate::support::postgres::Database;
use crate::support::{Effects, Server, agent, lookup, refund};

#[tokio::test]
#[ignore = "needs Postgres"]
async fn three_processes_on_postgres_are_killed_and_no_effect_happens_twice_or_unrecorded() {
    kill_and_resume(&Database::new().await.url, 3).await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn three_processes_on_postgres_race_to_resume_and_make_each_effect_once() {
    race_to_resume(&Database::new().await.url, 3).await;
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn workers_on_postgres_with_keys_of_their_own_share_a_run_only_if_they_trust_each_other() {
    let site = Site::postgres().await;
    let other_key = SigningKey::generate().unwrap();
    let answer =
        json!({"answer": "120", "claims": [{"call": "call_1", "path": "$.total", "value": 120}]});
    let model = ScriptedModel::new().call("lookup", json!({"order": "A"}));
    let model = model
        .call("refund", json!({"order": "A", "amount": 500}))
        .say(answer);
    let agent = Agent::builder("test")
        .model(model)
        .tools(tools![lookup, refund])
        .checked_claims()
        .build()
        .unwrap();
    let run = site
        .runner()
        .await
        .run(&agent, "go")
        .await
        .unwrap()
        .paused()
        .unwrap()
        .id();
    approve_all(&site.store).await;

    let other = async || site.builder().await.signing_key(other_key.clone());
    let stranger = other().await.build().await.unwrap();
    let refusal = stranger.resume(&agent, run).await.unwrap_err();
    assert!(
        matches!(
            refusal.kind(),
            RunErrorKind::Store(StoreError::Tampered { .. })
        ) && refunds(&site) == 0
    );
    assert!(
        refusal
            .to_string()
            .contains(&site.key.public_key().to_string()),
        "{refusal}"
    );
    let colleague = other()
        .await
        .trust([site.key.public_key()])
        .build()
        .await
        .unwrap();
    colleague
        .resume(&agent, run)
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(refunds(&site), 1);
    assert!(
        site.store
            .verify(colleague.trusted_keys(), None, |_| {})
            .await
            .unwrap()
            .is_intact()
    );

    // The run's seal is now the second worker's, whose key the first was not given.
    let payload = HandoffPayload::new(run, [HandoffClaim::field("lookup", "$.total", 120)]);
    assert_eq!(
        evaluate_handoff(&payload, &colleague).await.outcome,
        ClaimOutcome::Pass
    );
    assert_eq!(
        evaluate_handoff(&payload, &site.runner().await)
            .await
            .outcome,
        ClaimOutcome::Caught
    );
}

#[trusted_http]
struct Anywhere;

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_worker_obeys_a_revocation_and_stops_sending_without_postgres() {
    let cluster = Cluster::start(&[], "");
    let server = Server::start(|_| "ok").await;
    let site = Site::of(Store::open(cluster.url().parse().unwrap()).await.unwrap());
    let entry = format!("GET {}/", server.url).parse().unwrap();
    let runner = site.runner().await;
    let sends = async || {
        runner
            .http::<Anywhere>()
            .await
            .unwrap()
            .get(&server.url)
            .send()
            .await
            .is_ok()
    };

    site.store.add_endpoint(&entry).await.unwrap();
    assert!(sends().await);
    site.store.revoke_endpoint(&entry).await.unwrap();
    sleep(Duration::from_secs(1)).await;
    assert!(!sends().await);
    site.store.add_endpoint(&entry).await.unwrap();
    sleep(Duration::from_secs(1)).await;
    assert!(sends().await);

    cluster.down("fast");
    sleep(Duration::from_secs(5)).await;
    assert!(!sends().await);
    assert_eq!(server.requests().len(), 2);
    cluster.up();
    assert!(sends().await);
}

/// Take a step.
#[function_tool(side_effects = ["write"])]
async fn step(#[inject] effects: State<Effects>, #[inject] call: CallInfo) {
    effects.note(format!("{} {}", call.run_id(), call.call_id()));
    sleep(Duration::from_millis(20)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Postgres"]
async fn postgres_crashes_and_restarts_under_load_and_the_workers_recover() {
    // With this default, a crash would lose decisions on which effects had already started.
    let cluster = Cluster::start(&[], "synchronous_commit = off\nwal_writer_delay = 10s");
    let site = Site::of(Store::open(cluster.url().parse().unwrap()).await.unwrap());
    let model = (0..8).fold(ScriptedModel::new(), |model, _| {
        model.call("step", json!({}))
    });
    let agent = agent(&model.say("done"), tools![step]);
    let (stop, stopped) = tokio::sync::watch::channel(false);
    let mut callers = Vec::new();
    for _ in 0..3 {
        let runner = site
            .builder()
            .await
            .lease(Duration::from_secs(2))
            .build()
            .await
            .unwrap();
        runner.worker().agent(&agent).spawn();
        for _ in 0..8 {
            let runner = runner.clone();
            let agent = agent.clone();
            let stopped = stopped.clone();
            callers.push(tokio::spawn(async move {
                let mut failures = 0;
                while !*stopped.borrow() {
                    if runner.run(&agent, "go").await.is_err() {
                        failures += 1;
                        sleep(Duration::from_millis(500)).await;
                    }
                }
                failures
            }));
        }
    }
    for mode in [Some("immediate"), Some("fast"), Some("immediate"), None] {
        let before = site.effects.all().len();
        until("the workers have recovered", async || {
            site.effects.all().len() > before + 100
        })
        .await;
        if let Some(mode) = mode {
            cluster.down(mode);
            sleep(Duration::from_millis(500)).await;
            cluster.up();
        }
    }
    stop.send(true).unwrap();
    assert!(
        join_all(callers)
            .await
            .into_iter()
            .map(Result::unwrap)
            .sum::<u32>()
            > 0,
        "no run met an outage"
    );

    // Nobody resumes a run here. An operator only says whether an effect happened, where the record cannot.
    let mut all = RunFilter::default();
    all.limit = Some(u32::MAX);
    until("the workers have recovered", async || {
        for call in site.store.pending().await.unwrap() {
            let happened = site
                .effects
                .all()
                .contains(&format!("{} {}", call.run_id, call.call));
            let answer = if happened {
                Answer::happened("ann")
            } else {
                Answer::did_not_happen("ann")
            };
            site.store.answer(call.id, answer).await.unwrap();
        }
        site.store
            .runs(all.clone())
            .await
            .unwrap()
            .iter()
            .all(|run| run.status == RunStatus::Finished)
    })
    .await;

    let effects = site.effects.all();
    let mut recorded = HashSet::new();
    for run in site.store.runs(all).await.unwrap() {
        for entry in site.store.read_run(run.id).await.unwrap().entries() {
            if let Event::Began { call } = entry.event {
                recorded.insert(format!("{} {call}", run.id));
            }
        }
    }
    assert_eq!(
        effects.iter().collect::<HashSet<_>>().len(),
        effects.len(),
        "an effect happened twice"
    );
    assert!(
        effects.iter().all(|effect| recorded.contains(effect)),
        "an effect is not on record"
    );
    assert!(site.audit(None).await.is_intact());
}
