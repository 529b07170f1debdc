//! From SQLite to Postgres.

use std::time::Duration;

use toolgate::journal::{Location, Prune, RunFilter};
use toolgate::record::Timestamp;
use toolgate::{Answer, PendingCall};

use super::{Site, approve_all, refunder, refunds};
use crate::examples::{example, exits};
use crate::support::postgres::Database;

#[tokio::test]
#[ignore = "needs Postgres"]
async fn a_store_copied_to_postgres_verifies_and_goes_on() {
    let old = Site::sqlite().await;
    let empty = Site::postgres().await;
    let new = Site {
        key: old.key.clone(),
        store: empty.store.with_signing_key(old.key.clone()),
        ..empty
    };
    let runner = old.runner().await;
    drop(runner.run(&refunder(5), "go").id("pruned").await.unwrap());
    old.store
        .prune(
            Prune::older_than(Duration::ZERO),
            &old.key,
            runner.trusted_keys(),
        )
        .await
        .unwrap();
    for _ in 0..30 {
        drop(runner.run(&refunder(5), "é").await.unwrap());
    }
    let paused = runner
        .run(&refunder(500), "go")
        .await
        .unwrap()
        .paused()
        .unwrap()
        .id();
    old.store
        .for_org("other")
        .revoke_endpoint(&"https://a.example/".parse().unwrap())
        .await
        .unwrap();
    while old.store.index_activity().await.unwrap() {}

    old.write(&format!(
        "UPDATE toolgate_runs SET lease_until = 99999999999999 WHERE id = '{paused}'"
    ))
    .await;
    assert!(
        old.store
            .copy_to(&new.store)
            .await
            .unwrap_err()
            .to_string()
            .contains("still writing")
    );
    old.write("UPDATE toolgate_runs SET lease_until = 0").await;
    let copied = old.store.copy_to(&new.store).await.unwrap();
    assert_eq!((copied.runs, copied.unfinished), (32, 1));
    assert!(
        old.store
            .copy_to(&new.store)
            .await
            .unwrap_err()
            .to_string()
            .contains("has rows")
    );

    let audit = new
        .audit(Some(&old.store.checkpoint().await.unwrap()))
        .await;
    assert_eq!(
        (audit.is_intact(), audit.pruned, audit.events),
        (true, 1, copied.events)
    );
    assert_eq!(
        new.store.runs(RunFilter::default()).await.unwrap(),
        old.store.runs(RunFilter::default()).await.unwrap()
    );
    assert!(
        new.store.for_org("other").endpoints().await.unwrap()[0]
            .revoked_at
            .is_some()
    );
    while new.store.index_activity().await.unwrap() {}
    assert_eq!(
        new.store
            .activity(Timestamp::default())
            .await
            .unwrap()
            .verdicts()
            .total(),
        62
    );

    // The old store takes no answer, cancellation or worker for the run, nor a commit from one that had it.
    let waiting = old.store.pending().await.unwrap()[0].id;
    let answered = old
        .store
        .answer(waiting, Answer::approve("ann"))
        .await
        .map(drop);
    for refused in [answered, old.store.cancel(paused, "ann").await] {
        assert!(
            refused
                .unwrap_err()
                .to_string()
                .contains("goes on only there")
        );
    }
    let eager = old
        .builder()
        .await
        .approver(|_: &PendingCall| Some(Answer::approve("ann")))
        .build()
        .await
        .unwrap();
    assert!(
        eager
            .resume(&refunder(500), paused)
            .await
            .unwrap_err()
            .to_string()
            .contains("goes on only there")
    );
    let Location::Sqlite(file) = old.store.location() else {
        panic!("not SQLite")
    };
    let epoch = "SELECT epoch FROM toolgate_runs WHERE moved_to IS NOT NULL";
    assert_eq!(
        rusqlite::Connection::open(file)
            .unwrap()
            .query_row(epoch, [], |row| row.get(0)),
        Ok(2)
    );
    assert_eq!(refunds(&old), 31);

    let runner = new.runner().await;
    approve_all(&new.store).await;
    runner
        .resume(&refunder(500), paused)
        .await
        .unwrap()
        .finished()
        .unwrap();
    runner
        .run(&refunder(5), "go")
        .await
        .unwrap()
        .finished()
        .unwrap();
    runner
        .run(&refunder(5), "go")
        .id("pruned")
        .await
        .unwrap_err();
    assert_eq!(refunds(&new), 2);
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn the_command_copies_to_postgres_and_only_the_stores_name_changes() {
    let folder = tempfile::tempdir().unwrap();
    let database = Database::new().await;
    let run = async |line, store| {
        let settings = [
            ("TOOLGATE_STORE", store),
            ("TOOLGATE_COPY_TO", database.url.as_str()),
        ];
        exits(example(folder.path(), line).envs(settings), 0)
            .await
            .0
    };
    run("verified_weather", "").await;
    let copied = run("toolgate store copy", "").await;
    assert!(
        copied.contains("Copied 2 runs with") && copied.contains("postgres://toolgate@"),
        "{copied}"
    );
    run("verified_weather", &database.url).await;
    assert!(
        run("toolgate audit verify", &database.url)
            .await
            .contains("Verified 4 runs")
    );
    assert!(
        run("toolgate doctor", &database.url)
            .await
            .contains("TOOLGATE_SIGNING_KEY is not set")
    );
}
