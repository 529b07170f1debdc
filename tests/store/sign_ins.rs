//! Sign-ins to the dashboard, and what someone who can write to the store can make of them.

use std::time::Duration;

use toolgate::journal::{Bearer, Erase, Person, Role, SigningKey, Token};
use toolgate::prelude::*;
use toolgate::record::Digest;
use toolgate::testing::ManualClock;

use super::{Site, on_stores_with_files};

on_stores_with_files!(
    a_sign_in_ends_with_its_time_its_token_or_its_holders_word,
    a_store_writer_can_neither_forge_nor_revive_one,
    a_key_that_may_not_approve_signs_nobody_in_elsewhere,
    erasure_takes_the_sign_ins_of_its_tenant_and_those_with_its_text,
);

const TTL: Duration = Duration::from_secs(3600);

fn person(name: &str) -> Bearer {
    Bearer::Person(Person::new(name, Role::Viewer, Digest::default()))
}

async fn holder(store: &Store, secret: &str) -> Option<String> {
    let sign_in = store.signed_in(secret).await.unwrap();
    sign_in.map(|sign_in| sign_in.rights.name)
}

async fn a_sign_in_ends_with_its_time_its_token_or_its_holders_word(site: Site) {
    let clock = ManualClock::new();
    let store = &site.store.clone().with_clock(clock.clone());
    let token = store.add_token("bob", Role::Approver).await.unwrap();
    let by_token = store
        .sign_in(Bearer::Token(Token::digest(&token)), TTL)
        .await
        .unwrap();
    assert_eq!(holder(store, &by_token).await.unwrap(), "bob");
    assert_eq!(holder(&store.for_org("other"), &by_token).await, None);
    store.revoke_token("bob").await.unwrap();
    assert_eq!(holder(store, &by_token).await, None);

    let mut many = Vec::new();
    let cara = store.sign_in(person("cara"), TTL).await.unwrap();
    for _ in 0..33 {
        clock.advance(Duration::from_secs(1));
        many.push(store.sign_in(person("Émile"), TTL).await.unwrap());
    }
    assert_eq!(holder(store, &many[0]).await, None);
    store.sign_out(&many[1]).await.unwrap();
    assert_eq!(holder(store, &many[1]).await, None);
    store
        .for_tenant("acme")
        .sign_out_everywhere("émile")
        .await
        .unwrap();
    assert!(holder(store, &many[2]).await.is_some());
    store.sign_out_everywhere("émile").await.unwrap();
    assert_eq!(holder(store, &many[2]).await, None);
    let anew = store.sign_in(person("Émile"), TTL).await.unwrap();
    assert!(holder(store, &anew).await.is_some() && holder(store, &cara).await.is_some());

    for _ in 0..32 {
        let secret = store.sign_in(person("dan"), TTL).await.unwrap();
        store.sign_out(&secret).await.unwrap();
    }
    assert!(store.sign_in(person("dan"), TTL).await.is_err());

    clock.advance(TTL);
    assert_eq!(holder(store, &anew).await, None);
    store.sign_in(person("dan"), TTL).await.unwrap();
}

async fn a_store_writer_can_neither_forge_nor_revive_one(site: Site) {
    let store = &site.store;
    let ann = store.sign_in(person("ann"), TTL).await.unwrap();
    site.write("CREATE TABLE saved AS SELECT * FROM toolgate_sign_ins")
        .await;
    let put_back =
        "DELETE FROM toolgate_sign_ins; INSERT INTO toolgate_sign_ins SELECT * FROM saved";

    site.write("UPDATE toolgate_sign_ins SET body = replace(body, 'viewer', 'admin')")
        .await;
    assert_eq!(holder(store, &ann).await, None);
    let own_id = Digest::of(b"my own cookie");
    site.write(&format!(
        "{put_back}; UPDATE toolgate_sign_ins SET id = '{own_id}'"
    ))
    .await;
    assert_eq!(holder(store, "my own cookie").await, None);
    site.write(&format!(
        "{put_back}; UPDATE toolgate_sign_ins SET org = 'other'"
    ))
    .await;
    assert_eq!(holder(&store.for_org("other"), &ann).await, None);
    let stranger = site
        .reopen()
        .await
        .with_signing_key(SigningKey::generate().unwrap());
    let forged = stranger.sign_in(person("ann"), TTL).await.unwrap();
    assert_eq!(holder(store, &forged).await, None);

    site.write(put_back).await;
    assert!(holder(store, &ann).await.is_some());
    store.sign_out(&ann).await.unwrap();
    site.write(put_back).await;
    assert_eq!(holder(store, &ann).await, None);
    site.write("DELETE FROM toolgate_changes WHERE body LIKE '%signed_out%'")
        .await;
    assert!(store.signed_in(&ann).await.is_err());
}

async fn a_key_that_may_not_approve_signs_nobody_in_elsewhere(site: Site) {
    let approving = SigningKey::generate().unwrap();
    let everyone = site
        .store
        .trusting([site.key.public_key()])
        .with_approver_keys([approving.public_key()]);
    let worker = everyone.with_signing_key(site.key.clone());
    let server = everyone.with_signing_key(approving);

    let by_server = server.sign_in(person("ann"), TTL).await.unwrap();
    assert!(holder(&worker, &by_server).await.is_some());
    let by_worker = worker.sign_in(person("ann"), TTL).await.unwrap();
    assert_eq!(holder(&server, &by_worker).await, None);
}

async fn erasure_takes_the_sign_ins_of_its_tenant_and_those_with_its_text(site: Site) {
    let store = &site.store;
    let mut secrets = Vec::new();
    for (name, tenant) in [("ann", "acme"), ("bob", "globex"), ("cara", "globex")] {
        let mut person = Person::new(name, Role::Viewer, Digest::default());
        person.tenant = Some(tenant.into());
        person.aliases = vec![format!("{name}@example.com")];
        secrets.push(store.sign_in(Bearer::Person(person), TTL).await.unwrap());
    }
    let acme = store.for_tenant("acme");
    for (handle, which, left) in [
        (
            &acme,
            Erase::Containing("bob@example".into()),
            "ann bob cara",
        ),
        (&acme, Erase::Tenant, "bob cara"),
        (store, Erase::Containing("Bob@example".into()), "cara"),
    ] {
        let plan = handle.plan_erasure(which, |_| {}).await.unwrap();
        drop(handle.erase(plan, |_| {}).await.unwrap());
        let mut names = Vec::new();
        for secret in &secrets {
            names.extend(holder(store, secret).await);
        }
        assert_eq!(names.join(" "), left);
    }
}
