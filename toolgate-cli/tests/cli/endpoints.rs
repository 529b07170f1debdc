//! `toolgate endpoints`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use toolgate::prelude::*;

use crate::shop::Shop;
use crate::support::Project;

#[trusted_http]
struct Indexed;

#[test]
fn entries_are_added_checked_revoked_and_added_again() {
    const USERS: &str = "GET https://api.example.com/users/{id}";
    let project = Project::new();
    let check = |method, url| project.run(&["endpoints", "check", method, url]);
    project
        .run(&["endpoints", "add", "api.example.com"])
        .fails_with("https://");
    assert!(!project.database().exists());

    project
        .run(&[
            "endpoints",
            "add",
            USERS,
            "POST",
            "https://example.org/{*rest}",
        ])
        .ok();
    assert_eq!(
        project
            .run(&["endpoints", "list", "--json"])
            .json()
            .as_array()
            .unwrap()
            .len(),
        2
    );
    let listed = project.run(&["endpoints", "list"]).ok();
    assert_eq!(listed.matches(" operator ").count(), 2, "{listed}");
    assert!(
        check("get", "https://api.example.com/users/7?full=1")
            .ok()
            .contains(USERS)
    );
    check("DELETE", "https://api.example.com/users/7").fails_with("no entry matches");
    check("GET", "https://api.example.com/users/..%2fadmin").fails_with("no entry matches");
    project
        .run(&[
            "endpoints",
            "check",
            "https://api.example.com/users/7",
            "--org",
            "other",
        ])
        .fails_with("BLOCKED");

    assert_eq!(project.run(&["endpoints", "revoke", USERS]).stderr, "");
    check("GET", "https://api.example.com/users/7").fails_with("revoked entry");
    assert!(project.run(&["endpoints", "list"]).ok().contains("revoked"));
    project.run(&["endpoints", "add", USERS]).ok();
    check("GET", "https://api.example.com/users/7").ok();
    assert!(
        project
            .run(&["endpoints", "revoke", "https://exmaple.org/"])
            .stderr
            .contains("was not an entry")
    );
}

#[test]
fn a_check_refuses_a_dot_segment_as_a_client_does() {
    let project = Project::new();
    project
        .run(&["endpoints", "add", "https://api.example.com/admin"])
        .ok();
    project
        .run(&[
            "endpoints",
            "check",
            "https://api.example.com/users/../admin",
        ])
        .fails_with("`..`");
}

#[test]
fn a_webhook_is_added_and_checked_by_its_url_and_listed_without_its_secret() {
    const HOOK: &str = "https://hooks.example.com/services/T01/B01/MARKER0a1b2c3d4e5f6g7h8i";
    let project = Project::new();
    project.run(&["endpoints", "add", HOOK]).ok();
    let shown =
        project.run(&["endpoints", "check", HOOK]).ok() + &project.run(&["endpoints", "list"]).ok();
    assert!(
        !shown.contains("MARKER") && shown.contains("/services/T01/B01/{secret-"),
        "{shown}"
    );
}

#[tokio::test]
async fn a_revocation_reaches_a_running_process_within_a_second() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/stock", listener.local_addr().unwrap());
    let hits = Arc::new(AtomicUsize::new(0));
    let counter = hits.clone();
    let count = async move || counter.fetch_add(1, Ordering::SeqCst).to_string();
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(count)).into_future());

    let shop = Shop::open().await;
    let http = shop.runner.http::<Indexed>().await.unwrap();
    for (command, is_sent) in [("add", true), ("revoke", false)] {
        shop.cli(&format!("endpoints {command} GET {url}")).ok();
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert_eq!(http.get(&url).send().await.is_ok(), is_sent);
        assert_eq!(hits.load(Ordering::SeqCst), 1);
    }
}

#[test]
fn an_entry_is_removed_and_until_then_the_list_says_what_it_blocks() {
    const WIDE: &str = "https://api.example.com/{*rest}";
    const USERS: &str = "GET https://api.example.com/users/{id}";
    let project = Project::new();
    let check = |url| project.run(&["endpoints", "check", url]);
    project.run(&["endpoints", "add", WIDE, USERS]).ok();

    let revoked = project.run(&["endpoints", "revoke", WIDE]);
    assert!(
        revoked.stderr.contains(&format!("also blocks {USERS}")),
        "{revoked:?}"
    );
    let listed = project.run(&["endpoints", "list", "--json"]).json();
    assert_eq!(
        json!([listed[0]["status"], listed[0]["blocked_by"]]),
        json!(["blocked", WIDE])
    );
    check("https://api.example.com/users/7").fails_with("revoked entry");

    project.run(&["endpoints", "remove", WIDE]).ok();
    check("https://api.example.com/users/7").ok();
    check("https://api.example.com/admin").fails_with("no entry matches");
    project.run(&["endpoints", "remove", USERS]).ok();
    check("https://api.example.com/users/7").fails_with("no entry matches");
    project
        .run(&["endpoints", "remove", USERS])
        .fails_with("no endpoint");
}

#[tokio::test]
async fn a_removal_fails_closed_for_a_stranger_and_outlasts_the_key_that_made_it() {
    let project = Project::new();
    let store = project.store().await;
    let [old, new, stranger] = [(); 3].map(|()| toolgate::journal::SigningKey::generate().unwrap());
    let [first, second] =
        ["https://a.example/", "https://b.example/"].map(|text| text.parse().unwrap());
    let with_key = async |key: &toolgate::journal::SigningKey| {
        project.store().await.with_signing_key(key.clone())
    };
    let store = store.with_signing_key(old.clone());
    store.add_endpoint(&first).await.unwrap();
    store.add_endpoint(&second).await.unwrap();
    store.remove_endpoint(&first).await.unwrap();

    let untrusted = with_key(&stranger).await.trusting([old.public_key()]);
    untrusted.remove_endpoint(&second).await.unwrap();
    let retiring = with_key(&new).await.trusting([old.public_key()]);
    retiring.retire_key(old.public_key()).await.unwrap();

    let entries = with_key(&new).await.endpoints().await.unwrap();
    let left: Vec<_> = entries
        .iter()
        .map(|entry| (&entry.endpoint, entry.revoked_at.is_some()))
        .collect();
    assert_eq!(left, [(&second, true)]);
}

#[tokio::test]
async fn runs_that_start_at_once_declare_an_endpoint_once() {
    let project = Project::new();
    let store = project
        .store()
        .await
        .with_signing_key(toolgate::journal::SigningKey::generate().unwrap());
    let twice = ["https://a.example/"; 2].map(|text| text.parse().unwrap());
    futures_util::future::try_join_all((0..16).map(|_| store.declare_endpoints(&twice)))
        .await
        .unwrap();
    let changes = store.changes().await.unwrap();
    let declared = changes
        .iter()
        .filter(|logged| logged.change.to_string().contains("a.example"));
    assert_eq!(declared.count(), 1);
}
