//! Erasure: no byte of the content stays, and the audit still passes.

use std::time::Duration;

use toolgate::journal::{Erase, Erased, Prune, StoreError};
use toolgate::prelude::*;
use toolgate::record::{Choice, KnownBy, RunStatus};
use toolgate::testing::{ManualClock, ScriptedModel};

use super::{Site, on_stores_with_files, refunder};
use crate::support::{agent, lookup, refund};

on_stores_with_files!(
    an_actors_content_goes,
    a_sessions_content_goes,
    a_tenants_content_goes,
    a_text_goes_wherever_it_is,
    what_pruning_left_goes_too,
    what_stays_cannot_be_changed,
    a_run_with_an_unknown_outcome_is_kept_and_named,
);

const MARKER: &str = "marker-7f3a";
const POLICY: &str = r#"
default = "allow"

[[rule]]
name = "large"
tools = ["refund"]
when = "args.amount > 100"
verdict = "defer"

[[guard]]
name = "by-order"
tools = ["refund"]
limit = { max = 9, per = "24h", by = "args.order" }
verdict = "deny"

[[guard]]
name = "by-actor"
tools = ["refund"]
limit = { max = 9, per = "24h" }
verdict = "deny"
"#;

#[trusted_http(base_url = "https://shop.example", endpoints = ["GET https://shop.example/orders"])]
struct Shop;

/// Ask for a page that is not in the index.
#[function_tool(side_effects = [])]
async fn stray(#[inject] http: Http<Shop>, page: String) -> bool {
    http.get("/{page}")
        .path_param("page", page)
        .send()
        .await
        .is_ok()
}

/// A person's runs, with `text` in every place that content can get to.
async fn leave_traces(runner: &Runner, tenant: &str, text: &str) -> RunId {
    let model = ScriptedModel::new()
        .call("stray", json!({"page": text}))
        .call("refund", json!({"order": text, "amount": 500}))
        .say(text)
        .call("refund", json!({"order": text, "amount": 600}))
        .call("refund", json!({"order": text, "amount": 700}));
    let agent = agent(&model, tools![stray, lookup, refund]);
    let chat = async || {
        let run = runner
            .run(&agent, format!("I am {text}.").repeat(1000))
            .tenant(tenant);
        run.actor(format!("user-{text}"))
            .session(format!("chat-{text}"))
            .await
            .unwrap()
            .paused()
            .unwrap()
    };
    let first = chat().await;
    runner
        .answer(first.pending()[0].id, Answer::approve("ann").note(text))
        .await
        .unwrap();
    runner
        .resume(&agent, first.id())
        .await
        .unwrap()
        .finished()
        .unwrap();
    runner
        .cancel(chat().await.id(), &format!("user-{text}"))
        .await
        .unwrap();
    chat().await;
    while runner.store().index_activity().await.unwrap() {}
    first.id()
}

/// Whether any byte sequence of the store's files, or any row of its tables, has the text.
async fn holds(site: &Site, text: &str) -> bool {
    let mut found = false;
    for file in std::fs::read_dir(site.folder.as_ref().unwrap()).unwrap() {
        // Closing a file would end this process's locks on it, so another process reads it.
        let grep = std::process::Command::new("grep")
            .args(["-qaiF", text])
            .arg(file.unwrap().path())
            .status();
        found |= grep.unwrap().success();
    }
    if let Some(database) = &site.database {
        let tables = "SELECT tablename::text FROM pg_tables WHERE schemaname = 'public'";
        for table in database
            .client
            .query_scalar::<String, _>(tables, &[])
            .await
            .unwrap()
        {
            found |= database
                .count(&format!("{table} t WHERE t::text ILIKE '%{text}%'"))
                .await
                > 0;
        }
    }
    found
}

async fn erase(store: &Store, which: Erase) -> Erased {
    let store = store.acting_as("dpo", KnownBy::Application);
    let plan = store.plan_erasure(which, |_| {}).await.unwrap();
    store.erase(plan, |_| {}).await.unwrap()
}

/// Erases the marker's three runs in `acme`, beside another person's in `other_tenant`.
async fn check_erasure(site: Site, other_tenant: &str, store: Store, which: Erase) {
    let runner = site.runner_with(POLICY).await;
    let first = leave_traces(&runner, "acme", MARKER).await;
    let other = leave_traces(&runner, other_tenant, "bystander").await;
    let checkpoint = site.store.checkpoint().await.unwrap();
    assert!(holds(&site, MARKER).await);

    let erased = erase(&store, which).await;
    assert_eq!((erased.runs, erased.kept.len()), (3, 0), "{erased:?}");
    assert!(!holds(&site, MARKER).await && holds(&site, "bystander").await);
    let audit = site.audit(Some(&checkpoint)).await;
    assert!(audit.is_intact() && audit.pruned == 3, "{audit:?}");
    assert_eq!(
        site.store.run(other).await.unwrap().status,
        RunStatus::Finished
    );
    assert_eq!(site.store.pending().await.unwrap().len(), 1);

    let stays = site.store.erasure(first).await.unwrap().unwrap();
    let decisions: Vec<_> = stays
        .decisions
        .iter()
        .map(|decided| format!("{} {}", decided.verdict, decided.tool))
        .collect();
    assert_eq!(decisions, ["ALLOW stray", "DEFER refund", "ALLOW refund"]);
    assert_eq!(
        (&*stays.by, &*stays.answers[0].by, stays.answers[0].choice),
        ("dpo", "ann", Choice::Approved)
    );

    // The person can come back, and starts with nothing.
    leave_traces(&runner, "acme", MARKER).await;
    assert!(site.audit(None).await.is_intact());
}

async fn an_actors_content_goes(site: Site) {
    let acme = site.store.for_tenant("acme");
    check_erasure(site, "acme", acme, Erase::Actor(format!("user-{MARKER}"))).await;
}

async fn a_sessions_content_goes(site: Site) {
    let acme = site.store.for_tenant("acme");
    check_erasure(site, "acme", acme, Erase::Session(format!("chat-{MARKER}"))).await;
}

async fn a_tenants_content_goes(site: Site) {
    let acme = site.store.for_tenant("acme");
    check_erasure(site, "globex", acme, Erase::Tenant).await;
}

async fn a_text_goes_wherever_it_is(site: Site) {
    let store = site.store.clone();
    check_erasure(
        site,
        "acme",
        store,
        Erase::Containing(MARKER.to_uppercase()),
    )
    .await;
}

#[tokio::test]
async fn an_actor_with_the_same_id_in_a_tenant_is_left_alone() {
    let site = Site::memory();
    leave_traces(&site.runner_with(POLICY).await, "acme", MARKER).await;
    let which = Erase::Actor(format!("user-{MARKER}"));
    let plan = site
        .store
        .plan_erasure(which.clone(), |_| {})
        .await
        .unwrap();
    assert_eq!((plan.runs.len(), plan.in_tenants), (0, 3));
    assert_eq!(erase(&site.store.for_tenant("globex"), which).await.runs, 0);
    assert!(
        site.store
            .plan_erasure(Erase::Tenant, |_| {})
            .await
            .is_err()
    );
    assert!(
        site.store
            .plan_erasure(Erase::Containing(" a ".into()), |_| {})
            .await
            .is_err()
    );
}

async fn what_pruning_left_goes_too(site: Site) {
    let first = leave_traces(&site.runner_with(POLICY).await, "acme", MARKER).await;
    let later = ManualClock::new();
    later.advance(Duration::from_secs(60));
    let all = Prune::older_than(Duration::ZERO).end_sessions(true);
    let pruning = site.store.clone().with_clock(later);
    assert_eq!(
        pruning
            .prune(all, &site.key, &site.key.public_key().into())
            .await
            .unwrap()
            .runs,
        3
    );
    assert!(holds(&site, MARKER).await);

    assert_eq!(
        erase(
            &site.store.for_tenant("acme"),
            Erase::Actor(format!("user-{MARKER}"))
        )
        .await
        .runs,
        3
    );
    assert!(!holds(&site, MARKER).await && site.audit(None).await.is_intact());

    // What stays is still the tenant's, until the tenant goes too.
    assert!(
        site.store
            .for_tenant("acme")
            .erasure(first)
            .await
            .unwrap()
            .is_some()
    );
    drop(erase(&site.store.for_tenant("acme"), Erase::Tenant).await);
    assert!(!holds(&site, "acme").await);
}

async fn what_stays_cannot_be_changed(site: Site) {
    let first = leave_traces(&site.runner_with(POLICY).await, "acme", MARKER).await;
    drop(erase(&site.store.for_tenant("acme"), Erase::Tenant).await);
    site.write(
        r#"UPDATE toolgate_runs SET tombstone = replace(tombstone, '"by":"ann"', '"by":"bob"')"#,
    )
    .await;
    assert!(matches!(
        site.store.erasure(first).await,
        Err(StoreError::Tampered { .. })
    ));
    assert_eq!(site.audit(None).await.failures[0].run, first);

    site.write("UPDATE toolgate_changes SET author = NULL WHERE seq = 0")
        .await;
    assert!(site.audit(None).await.problems[0].contains("its author was changed or removed"));
}

async fn a_run_with_an_unknown_outcome_is_kept_and_named(site: Site) {
    let runner = site.runner().await;
    let session = runner
        .guard()
        .session("chat")
        .actor("carl")
        .tools(tools![refund])
        .await
        .unwrap();
    let Admission::Permitted(permit) = session
        .admit("refund", json!({"order": "B", "amount": 5}))
        .await
        .unwrap()
    else {
        panic!("it is permitted")
    };
    permit.unknown("the line went dead").await.unwrap();
    let unknown = runner.pending().await.unwrap()[0].run_id;
    drop(
        runner
            .run(&refunder(500), "go")
            .actor("carl")
            .await
            .unwrap(),
    );

    let later = ManualClock::new();
    later.advance(Duration::from_secs(60));
    let all = Prune::older_than(Duration::ZERO).end_sessions(true);
    let pruning = site.store.clone().with_clock(later);
    let pruned = pruning
        .prune(all, &site.key, &site.key.public_key().into())
        .await
        .unwrap();
    assert_eq!(
        (pruned.runs, pruned.ended, pruned.unknown_outcomes),
        (1, 1, vec![unknown])
    );

    let erased = erase(&site.store, Erase::Actor("carl".into())).await;
    assert!(erased.kept[0].run == unknown && erased.kept[0].problem.contains("runs resolve"));
    let asked = runner.pending().await.unwrap().remove(0);

    // No worker takes this answer up, since the session's caller never returns.
    runner
        .answer(asked.id, Answer::happened("ann"))
        .await
        .unwrap();
    assert_eq!(
        erase(&site.store, Erase::Actor("carl".into())).await.runs,
        1
    );
    let stays = site.store.erasure(unknown).await.unwrap().unwrap();
    assert_eq!(stays.answers[0].choice, Choice::Happened);
    assert!(site.audit(None).await.is_intact());
}

#[tokio::test]
async fn the_same_content_leaves_other_hashes_each_time() {
    let clock = ManualClock::new();
    let mut heads = Vec::new();
    for _ in 0..2 {
        let site = Site::of(Store::memory().unwrap().with_clock(clock.clone()));
        let id = site
            .runner()
            .await
            .run(&refunder(5), "a secret")
            .id("key")
            .await
            .unwrap()
            .id();
        let record = site.store.read_run(id).await.unwrap();
        heads.push((record.entries().to_vec(), record.seal().head));
    }
    assert!(
        heads[0].0 == heads[1].0 && heads[0].1 != heads[1].1,
        "a guess at the content could be confirmed"
    );
}
