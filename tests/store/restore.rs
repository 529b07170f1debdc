//! Going on from a backup repeats nothing unasked, and brings no token back.

use std::path::PathBuf;

use toolgate::journal::{Erase, HaltScope, Restored, Role, SigningKey, StoreError, Token};
use toolgate::prelude::*;

use super::{Site, approve_all, on_stores_with_files, refunder, refunds};
use crate::durable::waiting::until;
use crate::support::{lookup, refund};

on_stores_with_files!(a_store_that_was_put_back_by_hand_is_refused_until_that_is_accepted);

fn file(site: &Site, name: &str) -> PathBuf {
    site.folder.as_ref().unwrap().path().join(name)
}

async fn restore(site: &mut Site) -> Restored {
    let location = site.store.location().clone();
    site.store = Store::memory().unwrap();
    let restored = location
        .restore_from(file(site, "backup.db"), site.key.clone(), "ann")
        .await
        .unwrap();
    site.store = Store::open(location)
        .await
        .unwrap()
        .with_signing_key(site.key.clone());
    restored
}

async fn waits_since_the_restore(runner: &Runner, agent: &Agent, key: &str) -> bool {
    let paused = runner.run(agent, "go").id(key).await.unwrap().paused();
    paused.is_some_and(|paused| {
        paused.pending()[0]
            .reasons
            .iter()
            .any(|reason| reason.text.contains("restored from a backup"))
    })
}

#[tokio::test]
async fn after_a_restore_each_effect_that_may_have_happened_waits_for_a_person() {
    let mut site = Site::sqlite().await;
    let large = refunder(500);
    let small = refunder(5);
    let token = site.store.add_token("bob", Role::Approver).await.unwrap();
    let kept = site.store.add_token("cy", Role::Approver).await.unwrap();
    {
        let runner = site.runner().await;
        let id = runner.run(&large, "go").id("approved").await.unwrap().id();
        approve_all(&site.store).await;
        site.store
            .backup_to(file(&site, "backup.db"))
            .await
            .unwrap();
        assert!(
            site.store
                .backup_to(file(&site, "backup.db"))
                .await
                .is_err()
        );
        runner.resume(&large, id).await.unwrap().finished().unwrap();
        runner
            .run(&small, "go")
            .id("later")
            .await
            .unwrap()
            .finished()
            .unwrap();
    }
    site.store.revoke_token("bob").await.unwrap();

    let restored = restore(&mut site).await;
    assert_eq!((restored.unfinished, restored.has_lost_changes), (1, false));
    assert_eq!(site.store.token(Token::digest(&token)).await.unwrap(), None);
    assert!(
        site.store
            .token(Token::digest(&kept))
            .await
            .unwrap()
            .is_some()
    );
    let runner = site.runner().await;
    assert!(waits_since_the_restore(&runner, &large, "approved").await);
    assert!(waits_since_the_restore(&runner, &small, "later").await);
    assert_eq!(refunds(&site), 2);

    runner
        .run(&small, "go")
        .id("new")
        .await
        .unwrap()
        .finished()
        .unwrap();
    approve_all(&site.store).await;
    runner
        .run(&large, "go")
        .id("approved")
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(
        (refunds(&site), site.audit(None).await.is_intact()),
        (4, true)
    );
    let replaced = Store::sqlite(restored.replaced.unwrap()).await.unwrap();
    assert_eq!(replaced.runs(Default::default()).await.unwrap().len(), 2);
}

#[tokio::test]
async fn without_the_replaced_store_tokens_are_revoked_and_a_session_is_tainted() {
    let policy =
        "default = 'allow'\n[[guard]]\ntools = ['refund']\nwhen = 'run.tainted'\nverdict = 'deny'";
    let mut site = Site::sqlite().await;
    let open = async |site: &Site| {
        site.runner_with(policy)
            .await
            .guard()
            .session("chat")
            .tools(tools![lookup, refund])
            .await
            .unwrap()
    };
    let token = site.store.add_token("bob", Role::Approver).await.unwrap();
    open(&site).await.input("Refund order A.").await.unwrap();
    site.store
        .backup_to(file(&site, "backup.db"))
        .await
        .unwrap();
    site.store.revoke_token("bob").await.unwrap();
    std::fs::remove_file(file(&site, "toolgate.db")).unwrap();

    let restored = restore(&mut site).await;
    assert_eq!(
        (
            restored.revoked_tokens,
            restored.has_lost_changes,
            restored.replaced
        ),
        (1, true, None)
    );
    assert_eq!(site.store.token(Token::digest(&token)).await.unwrap(), None);
    let admitted = open(&site)
        .await
        .admit("refund", json!({"order": "A", "amount": 5}))
        .await;
    assert!(matches!(admitted, Ok(Admission::Denied(_))), "{admitted:?}");
}

#[tokio::test]
async fn after_a_restore_only_the_actor_may_read_what_a_session_has() {
    let policy = "default = 'allow'
        [tools.crm]\nside_effects = []\nreaders = ['$.email']
        [tools.chat]\nside_effects = ['communication']\nrecipients = ['user']
        [[guard]]\ntools = ['chat']\nwhen = 'call.leaks'\nverdict = 'deny'";
    let mut site = Site::sqlite().await;
    let open = async |site: &Site| {
        let runner = site.runner_with(policy).await;
        runner.guard().session("chat").actor("sam").await.unwrap()
    };
    let read = async |session: &toolgate::Session, owner: &str| {
        let Ok(Admission::Permitted(permit)) = session.admit("crm", json!({})).await else {
            panic!("a read is allowed")
        };
        permit.finish(json!({"email": owner})).await.unwrap();
    };
    {
        let session = open(&site).await;
        read(&session, "alice").await;
        site.store
            .backup_to(file(&site, "backup.db"))
            .await
            .unwrap();
        read(&session, "bob").await;
    }
    restore(&mut site).await;
    let session = open(&site).await;
    for (user, leaks) in [("alice", true), ("sam", false)] {
        let admitted = session.admit("chat", json!({"user": user})).await.unwrap();
        assert_eq!(
            matches!(admitted, Admission::Denied(_)),
            leaks,
            "{admitted:?}"
        );
    }
}

#[tokio::test]
async fn a_sessions_lost_call_is_not_permitted_again_and_still_counts_against_its_limit() {
    let policy = "default = 'allow'\n[[guard]]\nname = 'cap'\ntools = ['refund']\nlimit = { sum = 'args.amount', max = 100, per = '24h' }\nverdict = 'deny'";
    let mut site = Site::sqlite().await;
    let open = async |site: &Site| {
        let runner = site.runner_with(policy).await;
        runner
            .guard()
            .session("chat")
            .tools(tools![refund])
            .await
            .unwrap()
    };
    let refund_of = |amount: u32| json!({"order": "A", "amount": amount});
    {
        let session = open(&site).await;
        session.input("Refund order A.").await.unwrap();
        site.store
            .backup_to(file(&site, "backup.db"))
            .await
            .unwrap();
        let Ok(Admission::Permitted(permit)) = session.admit("refund", refund_of(80)).await else {
            panic!("it is permitted")
        };
        permit.finish("done").await.unwrap();
    }
    assert_eq!(restore(&mut site).await.unfinished, 1);
    let session = open(&site).await;
    assert!(matches!(
        session.admit("refund", refund_of(80)).await,
        Ok(Admission::Denied(_))
    ));
    assert!(matches!(
        session.admit("refund", refund_of(5)).await,
        Ok(Admission::Waiting(_))
    ));
}

#[tokio::test]
async fn a_backup_from_before_a_key_was_retired_verifies() {
    let mut site = Site::sqlite().await;
    drop(site.runner().await.run(&refunder(5), "go").await.unwrap());
    site.store
        .backup_to(file(&site, "backup.db"))
        .await
        .unwrap();
    let old = site.key.public_key();
    site.key = SigningKey::generate().unwrap();
    site.store
        .with_signing_key(site.key.clone())
        .retire_key(old)
        .await
        .unwrap();

    let replaced = restore(&mut site).await.replaced.unwrap();
    let audit = site.audit(None).await;
    assert!(audit.is_intact() && audit.runs == 1, "{audit:?}");

    let plan = site
        .store
        .plan_erasure(Erase::Actor("carl".into()), |_| {})
        .await
        .unwrap();
    assert!(
        site.store
            .erase(plan, |_| {})
            .await
            .unwrap()
            .kept_files
            .contains(&replaced)
    );
}

#[tokio::test]
async fn a_halt_outlives_a_restore_to_before_the_log_began() {
    let mut site = Site::sqlite().await;
    site.store
        .backup_to(file(&site, "backup.db"))
        .await
        .unwrap();
    site.store
        .halt(HaltScope::everything(), None)
        .await
        .unwrap();
    restore(&mut site).await;
    assert_eq!(site.store.halts().await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_file_that_is_no_store_replaces_nothing() {
    let site = Site::sqlite().await;
    drop(site.runner().await.run(&refunder(5), "go").await.unwrap());
    for content in ["", "not a database, but long enough to be read as one"] {
        std::fs::write(file(&site, "backup.db"), content).unwrap();
        let restored = site
            .store
            .location()
            .restore_from(file(&site, "backup.db"), site.key.clone(), "ann")
            .await;
        assert!(restored.is_err(), "{restored:?}");
        assert_eq!(site.audit(None).await.runs, 1);
    }
}

async fn a_store_that_was_put_back_by_hand_is_refused_until_that_is_accepted(site: Site) {
    let tables = [
        "toolgate_runs",
        "toolgate_events",
        "toolgate_approvals",
        "toolgate_changes",
    ];
    let agent = refunder(500);
    let runner = site.runner().await;
    let token = site.store.add_token("bob", Role::Approver).await.unwrap();
    let id = runner.run(&agent, "go").id("order-7").await.unwrap().id();
    approve_all(&site.store).await;
    site.write(
        &tables
            .map(|table| format!("CREATE TABLE old_{table} AS SELECT * FROM {table}"))
            .join(";"),
    )
    .await;
    runner.resume(&agent, id).await.unwrap().finished().unwrap();
    site.store.revoke_token("bob").await.unwrap();
    site.write(
        &tables
            .map(|table| {
                format!("DELETE FROM {table}; INSERT INTO {table} SELECT * FROM old_{table}")
            })
            .join(";"),
    )
    .await;

    assert!(matches!(
        site.store.token(Token::digest(&token)).await,
        Err(StoreError::PutBack(_))
    ));
    assert!(
        runner
            .resume(&agent, id)
            .await
            .unwrap_err()
            .to_string()
            .contains("toolgate store restore")
    );
    assert_eq!(
        site.store.accept_restored().await.unwrap().revoked_tokens,
        1
    );
    assert_eq!(site.store.token(Token::digest(&token)).await.unwrap(), None);
    assert!(waits_since_the_restore(&runner, &agent, "order-7").await);
    assert_eq!(
        (refunds(&site), site.audit(None).await.is_intact()),
        (1, true)
    );
}

#[tokio::test]
async fn the_database_file_alone_has_everything_once_the_store_is_quiet() {
    let site = Site::sqlite().await;
    let runner = site.runner().await;
    drop(runner.run(&refunder(5), "go").await.unwrap());
    let copy_has_the_run = async || {
        // Closing a file would end this process's locks on it, so another process copies it.
        let copy = tempfile::tempdir().unwrap();
        std::process::Command::new("cp")
            .arg(file(&site, "toolgate.db"))
            .arg(copy.path())
            .status()
            .unwrap();
        let database = rusqlite::Connection::open(copy.path().join("toolgate.db")).unwrap();
        database
            .query_row(
                "SELECT 1 FROM toolgate_runs WHERE status = 'finished'",
                [],
                |_| Ok(()),
            )
            .is_ok()
    };
    until("a copy of the file has the run", copy_has_the_run).await;
}
