//! Where a credential may go.

use std::net::IpAddr;

use toolgate::claims::provably::{Credential, Provably};
use toolgate::http::ClientConfig;
use toolgate::prelude::*;
use toolgate::testing;

use super::{Api, all_of, client};
use crate::support::Server;

/// Every name resolves to loopback, so even a broken guard reaches only the test's own server.
async fn try_client(
    settings: impl FnOnce(ClientConfig) -> ClientConfig,
) -> Result<Http<Api>, String> {
    let runner = testing::runner().resolver(|_| async { Ok(vec![IpAddr::from([127, 0, 0, 1])]) });
    runner
        .client::<Api>(settings)
        .build()
        .await
        .unwrap()
        .http()
        .await
        .map_err(|error| error.to_string())
}

#[tokio::test]
async fn a_credential_goes_to_the_base_url_and_to_no_other_declared_host() {
    let (api, cdn) = (
        Server::start(|_| "api").await,
        Server::start(|_| "cdn").await,
    );
    let (_runner, http) = client(|config| {
        let config = config
            .base_url(&api.url)
            .endpoints([all_of(&cdn), all_of(&api)]);
        config
            .bearer("the-token")
            .header("x-api-key", "the-key")
            .header("accept", "text/csv")
    })
    .await;
    http.get(&api.url).send().await.unwrap();
    http.get(&cdn.url).send().await.unwrap();

    let headers = |server: &Server| {
        ["authorization", "x-api-key", "accept"]
            .map(|name| server.requests()[0].header(name).is_some())
    };
    assert_eq!(headers(&api), [true, true, true]);
    assert_eq!(headers(&cdn), [false, false, true]);
}

#[tokio::test]
async fn a_credential_with_several_possible_hosts_is_an_error() {
    for endpoints in [
        &["https://api.test/", "https://cdn.test/"][..],
        &["https://api.test/", "https://api.test:8443/"],
        &["https://*.api.test/"],
    ] {
        let error = try_client(|config| config.endpoints(endpoints).bearer("the-token"))
            .await
            .unwrap_err();
        assert!(error.contains("`base_url`"), "{error}");
    }
    try_client(|config| {
        config
            .endpoints(["GET https://api.test/a", "https://api.test/b"])
            .bearer("t")
    })
    .await
    .unwrap();
}

#[tokio::test]
async fn a_client_whose_credential_would_travel_in_the_clear_is_an_error() {
    for config in [
        ClientConfig::default()
            .base_url("http://api.test")
            .bearer("the-token"),
        ClientConfig::default()
            .endpoints(["http://api.test/"])
            .key("x-key", "the-key"),
        ClientConfig::default()
            .endpoints(["http://localhost.test/"])
            .header("authorization", "Basic YTpi"),
    ] {
        let error = try_client(|_| config).await.unwrap_err();
        assert!(error.contains("https"), "{error}");
    }
}

#[tokio::test]
async fn a_request_takes_no_credential_over_plain_http_to_another_machine() {
    let server = Server::start(|_| "hello").await;
    let origin = server.url.replace("127.0.0.1", "api.test");
    let http = try_client(|config| config.base_url(&origin).endpoints([format!("{origin}/")]))
        .await
        .unwrap();
    for request in [
        http.get("/").bearer_auth("t"),
        http.get("/").basic_auth("ann", Some("p")),
        http.get("/").header("X-Api-Key", "k"),
        http.get("/").query(&[("api_key", "0a1b2c3d4e")]),
        http.post("/").json(&json!({"client_secret": "1a1b2c3d4e"})),
    ] {
        let error = request.send().await.unwrap_err();
        assert!(
            error.is_blocked() && error.to_string().contains("https"),
            "{error}"
        );
    }
    assert_eq!(server.connections(), 0);
    http.get("/")
        .header("idempotency-key", "2a1b2c3d4e")
        .query(&[("key", "colour")])
        .send()
        .await
        .unwrap();
}

#[test]
fn provably_takes_no_plain_http_to_another_machine() {
    let provably = |origin| {
        Provably::new(
            origin,
            "org",
            Credential::api_key("k"),
            "postgres://u@localhost/d".parse()?,
        )
    };
    assert!(
        provably("http://provably.test").is_err_and(|error| error.to_string().contains("https"))
    );
    assert!(provably("https://provably.test").is_ok());
}
