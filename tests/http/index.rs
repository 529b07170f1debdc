//! Checked before it leaves.

use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use toolgate::http::Method;
use toolgate::prelude::*;
use toolgate::record::Ending;
use toolgate::testing::ManualClock;
use toolgate::testing::{self, ScriptedModel};

use super::{Api, all_of, client, client_for, fetch, intercepts, redirect};
use crate::support::{Server, agent};

#[tokio::test]
async fn a_blocked_request_makes_no_connection_by_any_method_and_is_recorded() {
    let server = Server::start(|_| "hello").await;
    let (runner, http) =
        client(|config| config.endpoints([format!("GET {}/open/{{name}}", server.url)])).await;
    let others = [
        Method::POST,
        Method::PUT,
        Method::PATCH,
        Method::DELETE,
        Method::HEAD,
        Method::OPTIONS,
    ]
    .map(|method| (method, "/open/a"));
    let paths = [
        "/closed",
        "/open",
        "/open/a/b",
        "/open/../closed",
        "/open/..%2fclosed",
        "/open/..;",
        "/open-admin/a",
    ]
    .map(|path| (Method::GET, path));
    for (method, path) in others.into_iter().chain(paths) {
        let error = http
            .request(method, format!("{}{path}", server.url))
            .send()
            .await
            .unwrap_err();
        assert!(error.is_blocked(), "{path}: {error}");
    }
    let error = http
        .get(format!("{}/closed?q=1", server.url))
        .send()
        .await
        .unwrap_err()
        .to_string();
    assert_eq!(
        error.lines().next().unwrap(),
        format!(
            "BLOCKED: endpoint {}/closed?q=1 not in trusted index for org default",
            server.url
        )
    );
    assert!(
        error.contains(&format!("add \"GET {}/closed\"", server.url)),
        "{error}"
    );

    assert_eq!(server.connections(), 0);
    let recorded = intercepts(&runner, http.run_id()).await;
    assert!(
        recorded.len() == 14
            && recorded
                .iter()
                .all(|attempt| matches!(attempt.ending, Ending::Blocked(_)))
    );
}

#[tokio::test]
async fn every_redirect_hop_is_checked() {
    let outside = Server::start(|_| "outside").await;
    let target = outside.url.clone();
    let inside = Server::start(move |seen| {
        redirect(
            302,
            if seen.uri == "/first" {
                "/second"
            } else {
                &target
            },
        )
    })
    .await;
    let (runner, http) = client_for(&inside).await;

    assert!(http.get("/first").send().await.unwrap_err().is_blocked());
    assert_eq!((inside.requests().len(), outside.connections()), (2, 0));
    let endings: Vec<_> = intercepts(&runner, http.run_id())
        .await
        .into_iter()
        .map(|hop| hop.ending)
        .collect();
    assert!(matches!(
        endings[..],
        [Ending::Redirected, Ending::Redirected, Ending::Blocked(_)]
    ));
}

/// The index is read again once this clock has moved on.
async fn client_with_clock(server: &Server, clock: &ManualClock) -> (Runner, Http<Api>) {
    let runner = toolgate::testing::runner()
        .store(Store::memory().unwrap().with_clock(clock.clone()))
        .client::<Api>(|config| config.base_url(&server.url).endpoints([all_of(server)]));
    let runner = runner.build().await.unwrap();
    let http = runner.http().await.unwrap();
    (runner, http)
}

#[tokio::test]
async fn a_revocation_reaches_a_running_client_and_outlasts_a_restart() {
    let server = Server::start(|_| "hello").await;
    let clock = ManualClock::new();
    let (runner, http) = client_with_clock(&server, &clock).await;
    http.get("/a").send().await.unwrap();
    let entry = all_of(&server).parse().unwrap();
    runner.store().revoke_endpoint(&entry).await.unwrap();
    clock.advance(Duration::from_millis(600));
    assert!(
        http.get("/a")
            .send()
            .await
            .unwrap_err()
            .to_string()
            .contains("revoked")
    );

    let restarted = Runner::builder()
        .store(runner.store().clone())
        .client::<Api>(|config| config.endpoints([all_of(&server)]));
    let restarted = restarted
        .build()
        .await
        .unwrap()
        .http::<Api>()
        .await
        .unwrap();
    assert!(
        restarted
            .get(&server.url)
            .send()
            .await
            .unwrap_err()
            .is_blocked()
    );
    assert_eq!(server.requests().len(), 1);

    runner.store().add_endpoint(&entry).await.unwrap();
    clock.advance(Duration::from_millis(600));
    http.get("/a").send().await.unwrap();
}

#[tokio::test]
async fn a_managed_index_holds_only_what_its_own_organisation_added() {
    let (server, store) = (Server::start(|_| "hello").await, Store::memory().unwrap());
    store
        .for_org("other")
        .add_endpoint(&all_of(&server).parse().unwrap())
        .await
        .unwrap();
    let get = async |org| {
        let runner = Runner::builder()
            .store(store.for_org(org))
            .managed_endpoints(true)
            .client::<Api>(|config| config.endpoints([all_of(&server)]));
        runner
            .build()
            .await
            .unwrap()
            .http::<Api>()
            .await
            .unwrap()
            .get(&server.url)
            .send()
            .await
    };
    let error = get("acme").await.unwrap_err().to_string();
    assert!(
        error.contains("for org acme") && error.contains("toolgate endpoints add 'GET "),
        "{error}"
    );
    assert_eq!(server.connections(), 0);
    get("other").await.unwrap();
}

#[tokio::test]
async fn a_declaring_client_cannot_use_other_entries_and_a_bare_one_can() {
    #[trusted_http]
    struct Bare;
    let (own, other) = (
        Server::start(|_| "own").await,
        Server::start(|_| "other").await,
    );
    let clock = ManualClock::new();
    let (runner, http) = client_with_clock(&own, &clock).await;
    runner
        .store()
        .add_endpoint(&all_of(&other).parse().unwrap())
        .await
        .unwrap();
    clock.advance(Duration::from_millis(600));

    assert!(http.get(&other.url).send().await.unwrap_err().is_blocked());
    assert!(
        http.get("/")
            .header("host", "other.test")
            .send()
            .await
            .is_err()
    );
    assert_eq!((own.connections(), other.connections()), (0, 0));
    runner
        .http::<Bare>()
        .await
        .unwrap()
        .get(&other.url)
        .send()
        .await
        .unwrap();
}

/// Every name resolves to loopback here, so even a broken guard would reach only the test's own server.
#[tokio::test]
async fn a_name_is_looked_up_only_once_it_is_allowed_and_a_wildcard_never_reaches_a_private_address()
 {
    let (server, lookups) = (
        Server::start(|_| "hello").await,
        Arc::new(AtomicUsize::new(0)),
    );
    let port = server.url.rsplit(':').next().unwrap();
    let counted = lookups.clone();
    let runner = testing::runner()
        .client::<Api>(|config| {
            config.endpoints([
                format!("http://*.cdn.test:{port}/"),
                format!("http://named.test:{port}/"),
            ])
        })
        .resolver(move |_| {
            counted.fetch_add(1, Ordering::SeqCst);
            std::future::ready(Ok(vec![IpAddr::from([127, 0, 0, 1])]))
        });
    let http = runner.build().await.unwrap().http::<Api>().await.unwrap();
    let get = |host: &str| http.get(format!("http://{host}:{port}/")).send();

    assert!(get("unlisted.test").await.unwrap_err().is_blocked());
    assert_eq!(lookups.load(Ordering::SeqCst), 0);
    let error = get("a.cdn.test").await.unwrap_err();
    assert!(
        error.is_blocked() && error.to_string().contains("only public addresses"),
        "{error}"
    );
    assert_eq!(server.connections(), 0);

    // One look-up serves both the check and the connection, so a name cannot change its answer in between.
    get("named.test").await.unwrap();
    assert_eq!(
        (lookups.load(Ordering::SeqCst), server.connections()),
        (2, 1)
    );
}

#[tokio::test]
async fn the_model_is_told_of_a_block_and_its_own_request_can_be_blocked() {
    let server = Server::start(|_| "hello").await;
    let runner = testing::runner()
        .managed_endpoints(true)
        .build()
        .await
        .unwrap();
    let model = ScriptedModel::new()
        .call("fetch", json!({"url": server.url}))
        .say("done");
    runner
        .run(&agent(&model, tools![fetch]), "go")
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert!(model.tool_results()[0].starts_with("Error: BLOCKED: endpoint"));

    let hosted = Agent::builder("hosted")
        .model(ChatCompletions::new(&server.url, "m").unwrap())
        .build()
        .unwrap();
    assert!(
        runner
            .run(&hosted, "go")
            .await
            .unwrap_err()
            .to_string()
            .starts_with("BLOCKED: endpoint")
    );
    assert_eq!(server.connections(), 0);
}

type Kept = Arc<Mutex<Option<Http<Api>>>>;

/// Fetch from another task, and keep the client.
#[function_tool(side_effects = [])]
async fn keep(#[inject] http: Http<Api>, #[inject] kept: State<Kept>) {
    *kept.lock().unwrap() = Some(http.clone());
    tokio::spawn(async move { http.get("/spawned").send().await.unwrap() })
        .await
        .unwrap();
}

#[tokio::test]
async fn a_client_keeps_its_call_across_tasks_and_ends_with_it() {
    let (server, kept) = (Server::start(|_| "hello").await, Kept::default());
    let (runner, _) = client_for(&server).await;
    let agent = agent(
        &ScriptedModel::new().call("keep", "{}").say("done"),
        tools![keep],
    );
    let run = runner
        .run(&agent, "go")
        .state(kept.clone())
        .await
        .unwrap()
        .id();
    let [seen] = &intercepts(&runner, run).await[..] else {
        panic!("one exchange")
    };
    assert_eq!(
        (&*seen.agent, &*seen.action_name, seen.call),
        ("test", "keep", "call_1".parse().ok())
    );

    let late = kept.lock().unwrap().take().unwrap();
    assert!(matches!(
        late.get("/late").send().await,
        Err(HttpError::CallEnded)
    ));
    assert_eq!(server.requests().len(), 1);
}

#[tokio::test]
async fn a_bare_client_reaches_nothing_that_another_client_declared() {
    #[trusted_http]
    struct Bare;
    let own = Server::start(|_| "own").await;
    let elsewhere = Server::start(|_| "another process's").await;
    let clock = ManualClock::new();
    let (runner, _declaring) = client_with_clock(&own, &clock).await;
    let store = runner.store();
    let entry = |server| all_of(server).parse().unwrap();
    store.declare_endpoints(&[entry(&elsewhere)]).await.unwrap();
    // An operator who keeps the index adds the entries of every client.
    store.add_endpoint(&entry(&own)).await.unwrap();
    clock.advance(Duration::from_millis(600));

    let bare = runner.http::<Bare>().await.unwrap();
    for server in [&own, &elsewhere] {
        let error = bare.get(&server.url).send().await.unwrap_err();
        assert!(error.is_blocked(), "{error}");
        assert!(
            error.to_string().contains("client's `endpoints`"),
            "{error}"
        );
        assert_eq!(server.connections(), 0);
    }
    store.add_endpoint(&entry(&elsewhere)).await.unwrap();
    clock.advance(Duration::from_millis(600));
    bare.get(&elsewhere.url).send().await.unwrap();
}
