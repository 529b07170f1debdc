//! What every store must do alike.

use std::time::Duration;

use futures_util::future::join_all;
use toolgate::guard::OutsideCall;
use toolgate::journal::{Role, Token};
use toolgate::journal::{RunFilter, StoreError};
use toolgate::prelude::*;
use toolgate::record::{RunStatus, Timestamp};
use toolgate::testing::{ManualClock, ScriptedModel};

use super::{Site, approve_all, on_every_store, refunder, refunds};
use crate::support::{agent, refund};

on_every_store!(
    concurrent_runs_are_all_recorded,
    any_text_comes_back_as_it_went_in,
    a_name_that_cannot_be_stored_stops_only_its_own_run,
    runs_are_listed_filtered_and_found,
    the_first_answer_stands_and_another_worker_resumes,
    one_key_is_one_run_among_racing_workers,
    a_limit_holds_among_racing_workers,
    cancelling_withdraws_the_question,
    a_worker_takes_up_a_lapsed_question,
    a_revoked_endpoint_stays_revoked,
    organisations_see_nothing_of_each_other,
    pins_tokens_and_activity_are_kept,
);

async fn concurrent_runs_are_all_recorded(site: Site) {
    let runner = site.runner().await;
    let agent = refunder(5);
    // More than a page of runs, and so many at once that they share commits.
    for outcome in join_all((0..300).map(|_| runner.run(&agent, "go").into_future())).await {
        outcome.unwrap().finished().unwrap();
    }
    let audit = site
        .audit(Some(&site.store.checkpoint().await.unwrap()))
        .await;
    assert!(audit.is_intact(), "{audit:?}");
    assert_eq!((audit.runs, refunds(&site)), (300, 300));
    assert!(
        runner.store().syncs() < 300,
        "{} commits",
        runner.store().syncs()
    );
    assert_eq!(site.store.tools().await.unwrap().len(), 2);
}

async fn any_text_comes_back_as_it_went_in(site: Site) {
    let runner = site.runner().await;
    let agent = agent(&ScriptedModel::new().say("done"), tools![]);
    let (name, prompt) = (
        "'; ?1 $1 {\"é\", NULL} \\ 🦀",
        format!("\0 {}", "é".repeat(3 << 20)),
    );
    let start = |session: String| {
        runner
            .run(&agent, prompt.as_str())
            .actor(name)
            .session(session)
            .into_future()
    };
    for outcome in join_all([start(format!("{name}1")), start(format!("{name}2"))]).await {
        let id = outcome.unwrap().finished().unwrap().id();
        assert_eq!(
            site.store.run(id).await.unwrap().actor.as_deref(),
            Some(name)
        );
        assert!(site.store.prompts(vec![id]).await.unwrap() == [Some(prompt.clone())]);
    }
    assert!(site.audit(None).await.is_intact());
}

async fn a_name_that_cannot_be_stored_stops_only_its_own_run(site: Site) {
    let policy = "default = 'allow'".parse().unwrap();
    let guard = Guard::builder()
        .store(site.store.clone())
        .policy(policy)
        .signing_key(site.key.clone())
        .build()
        .await
        .unwrap();
    let [odd, sound] = ["a\0b", "billing"].map(|caller| {
        let mut call = OutsideCall::new(caller, "refund");
        call.side_effects = Some(vec!["payment".into()]);
        call
    });
    let (refused, allowed) = tokio::join!(guard.check(&odd), guard.check(&sound));
    assert!(refused.is_err() && allowed.unwrap().judged.ruling.verdict == Verdict::Allow);
    assert!(
        Agent::builder("a\0b")
            .model(ScriptedModel::new())
            .build()
            .unwrap_err()
            .to_string()
            .contains("cannot name")
    );
}

async fn runs_are_listed_filtered_and_found(site: Site) {
    let runner = site.runner().await;
    let ids = ["abcdef00-0", "abcdef00-f", "abcdef01-0"]
        .map(|start| format!("{start}000-4000-8000-000000000000"));
    for (id, amount) in ids.iter().zip([5, 500, 5]) {
        drop(
            runner
                .run(&refunder(amount), "go")
                .id(id)
                .actor(format!("user-{amount}"))
                .await
                .unwrap(),
        );
    }
    let list = async |change: &dyn Fn(&mut RunFilter)| {
        let mut filter = RunFilter::default();
        change(&mut filter);
        let runs = site.store.runs(filter).await.unwrap();
        runs.iter()
            .map(|run| ids.iter().position(|id| *id == run.id.to_string()).unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(list(&|_| {}).await, [2, 1, 0]);
    assert_eq!(
        list(&|filter| filter.status = Some(RunStatus::Paused)).await,
        [1]
    );
    assert_eq!(
        list(&|filter| (filter.actor, filter.limit) = (Some("user-5".into()), Some(1))).await,
        [2]
    );
    assert_eq!(
        list(&|filter| filter.before = ids[1].parse().ok()).await,
        [0]
    );
    assert!(
        list(&|filter| filter.since = Some(Timestamp::now().plus(Duration::from_secs(60))))
            .await
            .is_empty()
    );

    assert_eq!(
        site.store.find_run("ABCDEF00-F").await.unwrap().to_string(),
        ids[1]
    );
    assert_eq!(
        site.store.find_run("abcdef01").await.unwrap().to_string(),
        ids[2]
    );
    assert!(matches!(
        site.store.find_run("abcdef00").await,
        Err(StoreError::Ambiguous { .. })
    ));
    assert!(matches!(
        site.store.find_run("abcdef00f").await,
        Err(StoreError::NotFound { .. })
    ));
}

async fn the_first_answer_stands_and_another_worker_resumes(site: Site) {
    let first = site.runner().await;
    let second = site.runner().await;
    let agent = refunder(500);
    let run = first
        .run(&agent, "go")
        .await
        .unwrap()
        .paused()
        .unwrap()
        .id();
    let id = site.store.pending().await.unwrap()[0].id;
    assert_eq!(
        site.store
            .find_approval(&id.to_string()[..6])
            .await
            .unwrap(),
        id
    );
    let answers = join_all(
        [&first, &second]
            .repeat(4)
            .into_iter()
            .map(|runner| runner.approve(id, "ann")),
    )
    .await;
    assert_eq!(answers.iter().filter(|answer| answer.is_ok()).count(), 1);
    assert!(matches!(
        second.reject(id, "bob", "no").await,
        Err(StoreError::Answered { .. })
    ));
    assert_eq!(refunds(&site), 0);

    second
        .resume(&agent, run)
        .await
        .unwrap()
        .finished()
        .unwrap();
    first.resume(&agent, run).await.unwrap().finished().unwrap();
    assert_eq!(
        (refunds(&site), site.store.approval(id).await.unwrap().open),
        (1, false)
    );
}

async fn one_key_is_one_run_among_racing_workers(site: Site) {
    let workers = [site.runner().await, site.runner().await];
    let agent = refunder(5);
    // Each worker starts each key twice, and the two go in opposite orders.
    let keys = |worker| {
        (0..80).map(move |n| format!("order-{}", if worker == 0 { n % 40 } else { 39 - n % 40 }))
    };
    let starts = [0, 1]
        .into_iter()
        .flat_map(|worker| keys(worker).map(move |key| (worker, key)));
    for outcome in
        join_all(starts.map(|(n, key)| workers[n].run(&agent, "go").id(&key).into_future())).await
    {
        if let Err(error) = outcome {
            assert!(
                matches!(error.kind(), RunErrorKind::Store(StoreError::Busy(_))),
                "{error}"
            );
        }
    }
    let audit = site.audit(None).await;
    assert_eq!(
        (audit.is_intact(), audit.runs, refunds(&site)),
        (true, 40, 40)
    );
}

async fn a_limit_holds_among_racing_workers(site: Site) {
    let policy = "default = 'allow'\n[[rule]]\nname = 'daily'\ntools = ['refund']\nverdict = 'deny'\n\
                  limit = { max = 52, per = '1d', sum = 'args.amount' }";
    let worker = async || {
        site.builder()
            .await
            .policy(policy.parse().unwrap())
            .build()
            .await
            .unwrap()
    };
    let workers = [worker().await, worker().await];
    let agent = refunder(5);
    let runs = (0..30).map(|n| workers[n % 2].run(&agent, "go").actor("carl").into_future());
    join_all(runs)
        .await
        .into_iter()
        .for_each(|outcome| drop(outcome.unwrap()));
    assert_eq!(refunds(&site), 10);
}

async fn cancelling_withdraws_the_question(site: Site) {
    let runner = site.runner().await;
    let agent = refunder(500);
    let run = runner
        .run(&agent, "go")
        .await
        .unwrap()
        .paused()
        .unwrap()
        .id();
    let id = site.store.pending().await.unwrap()[0].id;
    site.store.cancel(run, "ann").await.unwrap();
    assert!(
        site.store.pending().await.unwrap().is_empty() && runner.approve(id, "bob").await.is_err()
    );
    assert!(matches!(
        runner.resume(&agent, run).await.unwrap_err().kind(),
        RunErrorKind::Cancelled(_)
    ));
    assert_eq!(
        (refunds(&site), site.store.run(run).await.unwrap().status),
        (0, RunStatus::Cancelled)
    );
}

async fn a_worker_takes_up_a_lapsed_question(site: Site) {
    // This runner's clock is an hour behind, so for all others its question has lapsed.
    let clock = ManualClock::new();
    clock.set(Timestamp::now().minus(Duration::from_secs(3600)));
    let behind = site
        .builder()
        .await
        .store(site.store.clone().with_clock(clock));
    let hasty = behind
        .approval_ttl(Duration::from_secs(60))
        .build()
        .await
        .unwrap();
    let (agent, (ended, mut endings)) = (refunder(500), tokio::sync::mpsc::unbounded_channel());
    drop(hasty.run(&agent, "go").await.unwrap());
    drop(site.runner().await.run(&agent, "go").await.unwrap());
    approve_all(&site.store).await;

    let worker = site
        .runner()
        .await
        .worker()
        .agent_with(&agent, move |_, outcome| drop(ended.send(outcome)))
        .spawn();
    endings.recv().await.unwrap().unwrap().finished().unwrap();
    while site
        .store
        .runs(RunFilter::default())
        .await
        .unwrap()
        .iter()
        .any(|run| run.status != RunStatus::Finished)
    {
        endings.recv().await.unwrap().unwrap().finished().unwrap();
    }
    worker.abort();
    assert_eq!(refunds(&site), 1);
}

async fn a_revoked_endpoint_stays_revoked(site: Site) {
    let entries =
        ["GET https://a.example/B", "GET https://a.example/a"].map(|entry| entry.parse().unwrap());
    let revoked = async || {
        site.store
            .endpoints()
            .await
            .unwrap()
            .iter()
            .map(|entry| entry.revoked_at.is_some())
            .collect::<Vec<_>>()
    };
    site.store.revoke_endpoint(&entries[0]).await.unwrap();
    site.store.declare_endpoints(&entries).await.unwrap();
    assert_eq!(revoked().await, [true, false]);
    site.store.add_endpoint(&entries[0]).await.unwrap();
    site.store.revoke_endpoint(&entries[1]).await.unwrap();
    assert_eq!(revoked().await, [false, true]);
}

async fn organisations_see_nothing_of_each_other(site: Site) {
    let other = site.store.for_org("other");
    drop(
        site.runner()
            .await
            .run(&refunder(500), "go")
            .id("key")
            .await
            .unwrap(),
    );
    site.store
        .add_endpoint(&"https://a.example/".parse().unwrap())
        .await
        .unwrap();
    assert!(
        other.runs(RunFilter::default()).await.unwrap().is_empty()
            && other.pending().await.unwrap().is_empty()
    );
    assert!(other.endpoints().await.unwrap().is_empty() && other.tools().await.unwrap().is_empty());
    assert!(
        other
            .answer(
                site.store.pending().await.unwrap()[0].id,
                Answer::approve("eve")
            )
            .await
            .is_err()
    );

    let runner = site.builder().await.store(other).build().await.unwrap();
    runner
        .run(&refunder(5), "go")
        .id("key")
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!((refunds(&site), site.audit(None).await.runs), (1, 1));
}

async fn pins_tokens_and_activity_are_kept(site: Site) {
    let store = &site.store;
    for version in [1, 2] {
        store
            .pin_tools("files", vec![("read".into(), json!({"version": version}))])
            .await
            .unwrap();
    }
    assert_eq!(
        store.changed_tools().await.unwrap()[0].new,
        json!({"version": 2})
    );

    let digest = Token::digest(&store.add_token("ann", Role::Approver).await.unwrap());
    assert_eq!(
        store.token(digest).await.unwrap().unwrap().role,
        Role::Approver
    );
    store.revoke_token("ann").await.unwrap();
    assert!(store.token(digest).await.unwrap().is_none());

    let strict = site
        .builder()
        .await
        .policy(Policy::builtin())
        .build()
        .await
        .unwrap();
    let model = ScriptedModel::new()
        .call("refund", json!({"order": "A", "amount": 5}))
        .say("no");
    let denied = strict
        .run(&agent(&model, tools![refund]), "go")
        .await
        .unwrap()
        .finished()
        .unwrap()
        .id();
    drop(site.runner().await.run(&refunder(500), "go").await.unwrap());
    while store.index_activity().await.unwrap() {}
    let activity = store.activity(Timestamp::default()).await.unwrap();
    assert_eq!(
        (activity.verdicts().total(), activity.denied[0].example),
        (3, denied)
    );
    let mut search = RunFilter::default();
    search.verdict = Some(Verdict::Deny);
    assert_eq!(
        store
            .runs(search)
            .await
            .unwrap()
            .iter()
            .map(|run| run.id)
            .collect::<Vec<_>>(),
        [denied]
    );
}
