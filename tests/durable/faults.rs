//! A store that fails starts no effect and loses nothing.

use rusqlite::Connection;
use toolgate::journal::StoreError;
use toolgate::prelude::*;
use toolgate::record::PendingKind;

use super::service::{Latch, holder};
use super::{DEFER_LARGE, Site, assert_verifies, refunder};

#[tokio::test]
async fn a_locked_database_stops_the_next_effect_and_keeps_the_last_ones_result() {
    let (site, (agent, model), latch) = (Site::new(), holder(), Latch::new());
    let runner = site
        .builder(DEFER_LARGE)
        .await
        .state(latch.clone())
        .build()
        .await
        .unwrap();
    let run = tokio::spawn(runner.run(&agent, "go").into_future());
    latch.until_started().await;
    let database = Connection::open(site.database()).unwrap();
    database.execute_batch("BEGIN IMMEDIATE").unwrap();
    latch.release();

    let error = run.await.unwrap().unwrap_err();
    assert!(
        error.to_string().contains("write lock") && error.is_resumable(),
        "{error}"
    );
    assert_eq!(site.effects.all(), ["held"]);

    drop(database);
    runner
        .resume(&agent, error.run_id().unwrap())
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(
        (site.effects.all(), &model.tool_results()[0]),
        (vec!["held".into(), "refund A 5".into()], &"written".into())
    );
    assert_verifies(&runner).await;
}

#[tokio::test]
async fn an_approved_call_outlives_a_write_that_fails() {
    let (site, (agent, _)) = (Site::new(), refunder(&[500]));
    let runner = site.runner(DEFER_LARGE).await;
    let paused = runner.run(&agent, "go").await.unwrap().paused().unwrap();
    runner.approve(paused.pending()[0].id, "ann").await.unwrap();
    let database = Connection::open(site.database()).unwrap();
    database.execute_batch("CREATE TRIGGER refuse BEFORE INSERT ON toolgate_events WHEN NEW.body LIKE '%\"began\"%' BEGIN SELECT RAISE(FAIL, 'no room'); END").unwrap();

    assert!(
        runner
            .resume(&agent, paused.id())
            .await
            .unwrap_err()
            .to_string()
            .contains("no room")
    );
    assert!(site.effects.all().is_empty());
    database.execute_batch("DROP TRIGGER refuse").unwrap();
    runner
        .resume(&agent, paused.id())
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(site.effects.all(), ["refund A 500"]);
    assert_verifies(&runner).await;
}

#[tokio::test]
async fn a_worker_that_lost_its_lease_starts_no_effect() {
    let (site, (agent, _), latch) = (Site::new(), holder(), Latch::new());
    let stalled = site.runner(DEFER_LARGE).await;
    let rival = site.runner(DEFER_LARGE).await;
    let run = tokio::spawn(
        stalled
            .run(&agent, "go")
            .id("key")
            .state(latch.clone())
            .into_future(),
    );
    latch.until_started().await;
    let database = Connection::open(site.database()).unwrap();
    // The holder renews its lease each second, which may undo this.
    let paused = loop {
        database
            .execute_batch("UPDATE toolgate_runs SET lease_until = 0")
            .unwrap();
        if let Ok(outcome) = rival
            .resume(&agent, RunId::from_key("key"))
            .state(latch.clone())
            .await
        {
            break outcome.paused().unwrap();
        }
    };
    assert_eq!(paused.pending()[0].kind, PendingKind::UnknownOutcome);

    latch.release();
    assert!(matches!(
        run.await.unwrap().unwrap_err().kind(),
        RunErrorKind::Store(StoreError::LeaseLost(_))
    ));
    assert_eq!(site.effects.all(), ["held"]);
    assert_verifies(&rival).await;
}

/// The limit on file size stands in for the disk, since only root could mount a small one.
#[cfg(unix)]
#[tokio::test]
async fn a_disk_that_fills_up_lets_no_effect_go_unrecorded() {
    let site = Site::new();
    let script = "trap '' XFSZ; ulimit -f 800; seq 1000 | sed 's/^/finish /' | \"$0\" effects";
    let mut worker = tokio::process::Command::new("sh");
    worker
        .args(["-c", script, env!("CARGO_BIN_EXE_durable-worker")])
        .current_dir(site.folder.path());
    let output = worker
        .env("TOOLGATE_STORE", site.database())
        .output()
        .await
        .unwrap();
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("space"),
        "{output:?}"
    );

    let effects = std::fs::read_to_string(site.folder.path().join("effects"))
        .unwrap()
        .lines()
        .count();
    let database = Connection::open(site.database()).unwrap();
    let count = |kind: &str| {
        let statement = "SELECT COUNT(*) FROM toolgate_events WHERE body LIKE ?1";
        let found = database.query_row(statement, [format!("%\"{kind}\"%")], |row| row.get(0));
        found.map(|found: u32| found as usize).unwrap()
    };
    let (started, returned) = (count("began"), count("returned"));
    // The start of the effect that was stopped may find room later. It then has no result, as after a kill.
    assert!(
        effects > 0 && returned <= effects && (effects..=effects + 1).contains(&started),
        "{effects} effects, {started} starts and {returned} results on record"
    );
    assert_verifies(&site.runner("").await).await;
}

#[tokio::test]
async fn a_corrupt_or_newer_database_is_refused_and_left_as_it_is() {
    let site = Site::new();
    drop(site.runner("").await);
    Connection::open(site.database())
        .unwrap()
        .execute_batch("UPDATE toolgate_format SET version = 99")
        .unwrap();
    assert!(matches!(
        Store::sqlite(site.database()).await,
        Err(StoreError::Newer { found: 99 })
    ));

    let path = site.folder.path().join("notes.db");
    let rubbish = "not a database".repeat(500);
    std::fs::write(&path, &rubbish).unwrap();
    assert!(
        Store::sqlite(&path)
            .await
            .unwrap_err()
            .to_string()
            .contains("backup")
    );
    assert_eq!(std::fs::read_to_string(path).unwrap(), rubbish);
}

#[tokio::test]
async fn a_read_only_database_can_be_read_and_starts_no_effect() {
    let (site, (agent, _)) = (Site::new(), refunder(&[5]));
    drop(
        site.runner(DEFER_LARGE)
            .await
            .run(&agent, "go")
            .await
            .unwrap(),
    );
    // A write version above 2 makes SQLite treat the file as read-only, which permissions would not for root.
    let mut bytes = std::fs::read(site.database()).unwrap();
    bytes[18] = 3;
    std::fs::write(site.database(), bytes).unwrap();

    let runner = site.runner(DEFER_LARGE).await;
    assert_verifies(&runner).await;
    assert!(
        runner
            .run(&agent, "go")
            .await
            .unwrap_err()
            .to_string()
            .contains("writable")
    );
    assert_eq!(site.effects.all().len(), 1);
}

#[cfg(unix)]
#[tokio::test]
async fn a_new_store_and_its_key_are_private_and_ignored_by_git() {
    use std::os::unix::fs::PermissionsExt as _;
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join(".toolgate");
    let _runner = Runner::builder()
        .store(Store::sqlite(folder.join("toolgate.db")).await.unwrap())
        .build()
        .await
        .unwrap();
    for name in ["", "toolgate.db", "toolgate.db-wal", "toolgate.key"] {
        assert_eq!(
            folder.join(name).metadata().unwrap().permissions().mode() & 0o077,
            0,
            "{name}"
        );
    }
    assert_eq!(
        std::fs::read_to_string(folder.join(".gitignore")).unwrap(),
        "*\n"
    );
}
