//! The index behind the overview and the filters.

use toolgate::journal::RunFilter;
use toolgate::record::Timestamp;
use toolgate::{Store, Verdict};

use super::server::Served;
use super::shop::Shop;
use crate::support::Project;

/// ALLOW, DEFER and DENY, once four indexers at a time have caught up.
async fn counts(store: &Store) -> [u64; 3] {
    futures_util::future::join_all(
        (0..4).map(|_| async { while store.index_activity().await.unwrap() {} }),
    )
    .await;
    let counts = store
        .activity(Timestamp::default())
        .await
        .unwrap()
        .verdicts();
    [Verdict::Allow, Verdict::Defer, Verdict::Deny].map(|verdict| counts.of(verdict))
}

async fn each_event_counts_once(shop: &Shop) {
    let (call, agent) = shop.large_refund().await;
    shop.mischief().await;
    assert_eq!(counts(shop.store()).await, [3, 1, 1]);

    shop.runner.approve(call.id, "ann").await.unwrap();
    shop.runner
        .resume(&agent, call.run_id)
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(counts(shop.store()).await, [4, 1, 1]);
    assert_eq!(counts(&shop.store().for_org("other")).await, [0, 0, 0]);

    let activity = shop.store().activity(Timestamp::default()).await.unwrap();
    let disagreements: Vec<_> = activity
        .disagreements
        .iter()
        .map(|case| (&*case.what.tool, case.count))
        .collect();
    assert_eq!(disagreements, [("close_account", 1), ("issue_refund", 1)]);
    assert_eq!(
        (activity.blocked_total, &*activity.denied[0].what),
        (1, "close_account")
    );
    let mut search = RunFilter::default();
    search.tool = Some("issue_refund".into());
    search.verdict = Some(Verdict::Allow);
    search.since = Some(Timestamp::default());
    assert_eq!(shop.store().runs(search).await.unwrap()[0].id, call.run_id);
    assert!(
        shop.store().prompts(vec![call.run_id]).await.unwrap()[0]
            .as_ref()
            .unwrap()
            .contains("A-1042")
    );
}

#[tokio::test]
async fn each_event_counts_once_however_its_run_pauses() {
    each_event_counts_once(&Shop::open().await).await;
}

#[tokio::test]
async fn a_run_that_commits_after_a_later_one_is_counted() {
    let shop = Shop::open().await;
    shop.mischief().await;
    shop.mischief().await;
    let database = rusqlite::Connection::open(shop.project.database()).unwrap();
    let hide = "CREATE TABLE late AS SELECT * FROM toolgate_runs WHERE no = 1; DELETE FROM toolgate_runs WHERE no = 1";
    database.execute_batch(hide).unwrap();
    assert_eq!(counts(shop.store()).await, [1, 0, 1]);

    database
        .execute_batch("INSERT INTO toolgate_runs SELECT * FROM late")
        .unwrap();
    assert_eq!(counts(shop.store()).await, [2, 0, 2]);
    assert_eq!(
        database.query_row("SELECT COUNT(*) FROM toolgate_index_watch", [], |row| row
            .get(0)),
        Ok(0)
    );
}

#[tokio::test]
async fn runs_that_format_1_has_counted_are_tagged_again_and_not_counted_again() {
    let project = Project::new();
    let released = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../tests/formats/v1/toolgate.db"
    );
    std::fs::copy(released, project.path("old.db")).unwrap();
    // Its first run, with one ALLOW, is in. Its second, with one DEFER, is watched and has no event in yet.
    let indexed = "UPDATE toolgate_index_cursor SET run = 2; INSERT INTO toolgate_index_watch VALUES (2, 0, 0);
                   INSERT INTO toolgate_run_tags VALUES ('default', ' ALLOW', 1);
                   INSERT INTO toolgate_tallies SELECT org, 'verdict', 1, 'ALLOW', 1, id FROM toolgate_runs WHERE no = 1";
    rusqlite::Connection::open(project.path("old.db"))
        .unwrap()
        .execute_batch(indexed)
        .unwrap();

    let store = Store::sqlite(project.path("old.db")).await.unwrap();
    assert_eq!(counts(&store).await, [1, 1, 0]);
    let mut search = RunFilter::default();
    search.tool = Some("pay".into());
    assert_eq!(store.runs(search).await.unwrap().len(), 2);
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn the_index_the_pages_and_check_work_on_postgres() {
    let url =
        std::env::var("TOOLGATE_TEST_POSTGRES").expect("run this test with .ci/services postgres");
    let store = Store::open(url.parse().unwrap())
        .await
        .unwrap()
        .for_org("dashboard");
    let key = toolgate::journal::SigningKey::generate().unwrap();
    let shop = Shop::signing_with(Some(key.clone()), store, Project::new()).await;
    each_event_counts_once(&shop).await;
    shop.large_refund().await;

    let server = Served::of(
        Served::command(&shop.project)
            .args(["--org", "dashboard"])
            .env("TOOLGATE_SIGNING_KEY", key.secret_hex())
            .env("TOOLGATE_STORE", url),
    );
    for (path, words) in [
        ("/", "arrived cracked"),
        ("/runs?tool=close_account", ">denial</span>"),
        ("/overview", "paste.example"),
    ] {
        server.get(server.admin(), path).await.has(200, &[words]);
    }
    let check = serde_json::json!({"goal": "Refund", "tools": ["issue_refund"], "context": {"arguments": {"order": "A", "amount": 5}}});
    let reply = server
        .post(server.admin(), "/check", &check)
        .await
        .has(200, &["ALLOW"])
        .json();
    let run = &reply["request_id"].as_str().unwrap()[..36];
    server
        .get(server.admin(), &format!("/runs/{run}"))
        .await
        .has(200, &["issue_refund", ">verifies<"]);
}
