//! Approvers' keys, key services, retired keys and lost ones.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use toolgate::journal::{
    HaltScope, KeyError, Prune, PublicKey, Role, Signer, SigningKey, StoreError, Token,
};
use toolgate::prelude::*;
use toolgate::testing::ManualClock;

use super::{Site, approve_all, on_stores_with_files, refunder, refunds};
use crate::durable::waiting::until;

on_stores_with_files!(
    with_approver_keys_the_workers_own_key_cannot_approve,
    a_retired_key_verifies_old_runs_and_seals_no_new_one,
);

async fn with_approver_keys_the_workers_own_key_cannot_approve(site: Site) {
    let approver = SigningKey::generate().unwrap();
    let worker = site.builder().await.approver_keys([approver.public_key()]);
    let worker = worker.build().await.unwrap();
    let agent = refunder(500);
    let paused = worker.run(&agent, "go").await.unwrap().paused().unwrap();
    let id = paused.pending()[0].id;
    assert!(matches!(
        worker.approve(id, "ann").await,
        Err(StoreError::Forbidden(_))
    ));
    assert!(matches!(
        worker.store().add_token("eve", Role::Admin).await,
        Err(StoreError::Forbidden(_))
    ));

    // Someone who has the worker's key runs without the list, and even seals the approval into the run.
    let token = site.store.add_token("eve", Role::Admin).await.unwrap();
    site.store.answer(id, Answer::approve("eve")).await.unwrap();
    assert!(
        worker
            .resume(&agent, paused.id())
            .await
            .unwrap()
            .paused()
            .is_some()
    );
    site.store
        .halt(HaltScope::everything(), None)
        .await
        .unwrap();
    assert!(
        site.runner()
            .await
            .resume(&agent, paused.id())
            .await
            .is_err()
    );
    site.store.lift_halt(HaltScope::everything()).await.unwrap();
    let again = worker
        .resume(&agent, paused.id())
        .await
        .unwrap()
        .paused()
        .unwrap();
    assert!(again.pending()[0].questions[0].contains("no key that may approve here"));
    assert_eq!(refunds(&site), 0);

    let desk = site.reopen().await.with_signing_key(approver.clone());
    let desk = desk
        .trusting([site.key.public_key()])
        .with_approver_keys([approver.public_key()]);
    assert_eq!(desk.token(Token::digest(&token)).await.unwrap(), None);
    approve_all(&desk).await;
    worker
        .resume(&agent, paused.id())
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(refunds(&site), 1);
}

async fn a_retired_key_verifies_old_runs_and_seals_no_new_one(site: Site) {
    let old = site.key.public_key();
    let runner = site.runner().await;
    let agent = refunder(500);
    drop(runner.run(&refunder(5), "pruned").await.unwrap());
    let later = ManualClock::new();
    later.advance(Duration::from_secs(60));
    let pruning = site.store.clone().with_clock(later);
    assert_eq!(
        pruning
            .prune(Prune::older_than(Duration::ZERO), &site.key, &old.into())
            .await
            .unwrap()
            .runs,
        1
    );
    let paused = runner.run(&agent, "go").await.unwrap().id();
    let token = site.store.add_token("ann", Role::Approver).await.unwrap();
    site.store
        .halt(HaltScope::everything(), None)
        .await
        .unwrap();
    site.store.lift_halt(HaltScope::everything()).await.unwrap();
    approve_all(&site.store).await;
    let checkpoint = site.store.checkpoint().await.unwrap();

    let new = SigningKey::generate().unwrap();
    let operator = site.reopen().await.with_signing_key(new.clone());
    assert!(
        operator.retire_key(old).await.is_err(),
        "it is not trusted there"
    );
    assert_eq!(
        operator.trusting([old]).retire_key(old).await.unwrap().runs,
        2
    );

    // The old key need no longer be listed.
    let audit = operator
        .verify(&new.public_key().into(), Some(&checkpoint), |_| {})
        .await
        .unwrap();
    assert!(audit.is_intact(), "{audit:?}");
    assert!(
        operator
            .token(Token::digest(&token))
            .await
            .unwrap()
            .is_some()
    );
    let successor = site
        .builder()
        .await
        .signing_key(new.clone())
        .build()
        .await
        .unwrap();
    successor
        .resume(&agent, paused)
        .await
        .unwrap()
        .finished()
        .unwrap();

    // A worker that was missed in the rollout stops, though it does not know the key that retired its own.
    let stale = site.builder().await.build().await;
    assert!(stale.unwrap_err().to_string().contains("is retired"));

    // A thief does not obey that. What they seal fails even where the key is still listed.
    site.write(
        "CREATE TABLE saved AS SELECT * FROM toolgate_changes; DELETE FROM toolgate_changes",
    )
    .await;
    let no_marks = tempfile::tempdir().unwrap();
    let thief = site
        .builder()
        .await
        .store(site.reopen().await.with_marks_in(no_marks.path()));
    let forged = thief
        .build()
        .await
        .unwrap()
        .run(&agent, "forged")
        .await
        .unwrap()
        .id();
    site.write("DELETE FROM toolgate_changes; INSERT INTO toolgate_changes SELECT * FROM saved")
        .await;
    let both = [old, new.public_key()].into_iter().collect();
    assert_eq!(
        operator.verify(&both, None, |_| {}).await.unwrap().failures[0].run,
        forged
    );
    assert_eq!(operator.trusting([old]).pending().await.unwrap(), []);
}

/// Stands in for a KMS.
#[derive(Clone)]
struct Service {
    key: SigningKey,
    term: Duration,
    signatures: Arc<AtomicU32>,
}

impl Service {
    fn new(key: &SigningKey, term: Duration) -> Self {
        Self {
            key: key.clone(),
            term,
            signatures: Arc::default(),
        }
    }
}

impl Signer for Service {
    fn public_key(&self) -> PublicKey {
        self.key.public_key()
    }

    async fn sign(&self, message: &[u8]) -> Result<Vec<u8>, KeyError> {
        self.signatures.fetch_add(1, Ordering::SeqCst);
        let hex = self.key.sign(message).signature;
        Ok((0..64)
            .map(|byte| u8::from_str_radix(&hex[2 * byte..][..2], 16).unwrap())
            .collect())
    }

    fn term(&self) -> Duration {
        self.term
    }
}

#[tokio::test]
async fn a_working_key_signs_for_its_service_until_its_certificate_lapses() {
    let clock = ManualClock::new();
    let mut site = Site::sqlite().await;
    site.store = site.store.clone().with_clock(clock.clone());
    let service = Service::new(&site.key, Duration::from_secs(3600));
    let builder = site
        .builder()
        .await
        .store(site.reopen().await.with_clock(clock.clone()));
    let runner = builder.signer(service.clone()).build().await.unwrap();
    let agent = refunder(500);
    let id = runner.run(&agent, "go").await.unwrap().id();
    approve_all(runner.store()).await;
    runner.resume(&agent, id).await.unwrap().finished().unwrap();
    assert_eq!(service.signatures.load(Ordering::SeqCst), 1);
    assert!(site.audit(None).await.is_intact());
    let seal = site.store.read_run(id).await.unwrap().seal().clone();
    assert!(!seal.key.starts_with(&site.key.public_key().to_string()));

    clock.advance(Duration::from_secs(3601));
    let error = runner.run(&refunder(5), "go").await.unwrap_err();
    assert!(
        error.to_string().contains("the working key lapsed"),
        "{error}"
    );
    assert_eq!(
        (refunds(&site), site.audit(None).await.is_intact()),
        (1, true)
    );

    site.write("UPDATE toolgate_runs SET seal_key = substr(seal_key, 1, 130) || '9' || substr(seal_key, 132)").await;
    assert!(
        !site.audit(None).await.is_intact(),
        "the certificate was given more time"
    );
}

#[tokio::test]
async fn a_working_key_that_has_lapsed_gains_nothing_by_giving_an_earlier_time() {
    let site = Site::sqlite().await;
    let service = Service::new(&site.key, Duration::from_secs(3600));
    let thief = site.reopen().await.with_signer(service).await.unwrap();
    let tomorrow = ManualClock::new();
    tomorrow.advance(Duration::from_secs(24 * 3600));
    let store = site.store.clone().with_clock(tomorrow);
    let runner = site
        .builder()
        .await
        .store(store.clone())
        .build()
        .await
        .unwrap();
    let agent = refunder(500);
    let paused = runner.run(&agent, "go").await.unwrap().paused().unwrap();

    // The thief hides the log from their own process, which would otherwise refuse to sign.
    site.write(
        "CREATE TABLE saved AS SELECT * FROM toolgate_changes; DELETE FROM toolgate_changes",
    )
    .await;
    let no_marks = tempfile::tempdir().unwrap();
    let thief = thief.with_marks_in(no_marks.path());
    thief
        .answer(paused.pending()[0].id, Answer::approve("eve"))
        .await
        .unwrap();
    site.write("DELETE FROM toolgate_changes; INSERT INTO toolgate_changes SELECT * FROM saved")
        .await;

    assert!(
        runner
            .resume(&agent, paused.id())
            .await
            .unwrap()
            .paused()
            .is_some()
    );
    assert_eq!(refunds(&site), 0);
}

#[tokio::test]
async fn a_working_key_is_replaced_before_it_lapses() {
    let site = Site::of(Store::memory().unwrap().with_clock(ManualClock::new()));
    let service = Service::new(&site.key, Duration::from_millis(300));
    let runner = site
        .builder()
        .await
        .signer(service.clone())
        .build()
        .await
        .unwrap();
    let key_of_a_run = async || {
        let id = runner.run(&refunder(5), "go").await.unwrap().id();
        runner
            .store()
            .read_run(id)
            .await
            .unwrap()
            .seal()
            .key
            .clone()
    };
    let first = key_of_a_run().await;
    until("another key seals", async || key_of_a_run().await != first).await;
    assert!(site.audit(None).await.is_intact());
}

#[tokio::test]
async fn a_lost_key_file_is_an_error_and_no_new_key_is_made() {
    let folder = tempfile::tempdir().unwrap();
    let open = async || {
        Store::sqlite(folder.path().join("toolgate.db"))
            .await
            .unwrap()
    };
    drop(Runner::builder().store(open().await).build().await.unwrap());
    let key_file = folder.path().join("toolgate.key");
    std::fs::remove_file(&key_file).unwrap();

    let error = Runner::builder()
        .store(open().await)
        .build()
        .await
        .unwrap_err();
    assert!(error.to_string().contains("put that key back"), "{error}");
    assert!(
        open().await.pending().await.is_err(),
        "the inbox must not look empty"
    );
    assert!(!key_file.exists());
}
