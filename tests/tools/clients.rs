//! What `#[trusted_http]` declares is what a tool can reach.

use axum::response::Redirect;
use toolgate::prelude::*;
use toolgate::testing::{self, CannedHttp, ScriptedModel};

use super::call_on;
use crate::support::Server;

#[trusted_http(endpoints = ["GET https://shop.example/items/{id}"], base_url = "https://shop.example")]
struct Shop;

#[function_tool(side_effects = [])]
async fn get_from_shop(#[inject] http: Http<Shop>, url: &str) -> anyhow::Result<String> {
    Ok(http.get(url).send().await?.text().await?)
}

#[tokio::test]
async fn a_tool_reaches_the_declared_endpoints_and_no_others() {
    let canned = CannedHttp::new().on("https://shop.example/{*any}", "a lamp");
    let get = |url| {
        call_on(
            testing::runner().canned_http(&canned),
            tools![get_from_shop],
            json!({"url": url}),
        )
    };
    assert_eq!(get("/items/7").await.told, "a lamp");
    let told = get("/admin").await.told;
    let refusal =
        "BLOCKED: endpoint https://shop.example/admin not in trusted index for org default";
    assert!(
        told.contains(refusal) && told.contains("GET https://shop.example/admin"),
        "{told}"
    );
    assert_eq!(canned.requests().len(), 1);
}

/// Cargo sets this variable for every test.
#[trusted_http(
    headers = [("Accept", "text/csv")], key_header = "X-Key", key_env = "CARGO_MANIFEST_PATH", max_response_bytes = 4
)]
struct Optioned;

#[tokio::test]
async fn options_reach_the_wire_and_a_redirect_is_checked_like_a_request() {
    let stranger = Server::start(|_| "").await;
    let away = stranger.url.clone();
    let server = Server::start(move |seen| {
        if seen.number == 0 {
            Ok("too long")
        } else {
            Err(Redirect::to(&away))
        }
    })
    .await;
    let runner = testing::runner()
        .client::<Optioned>(|client| client.endpoints([format!("GET {}/", server.url)]));
    let runner = runner.build().await.unwrap();
    let http = runner.http::<Optioned>().await.unwrap();
    let get = async || http.get(&server.url).send().await?.text().await;

    assert!(matches!(
        get().await,
        Err(HttpError::TooLarge { limit: 4, .. })
    ));
    let seen = &server.requests()[0];
    assert_eq!(
        (seen.header("accept"), seen.header("x-key")),
        (Some("text/csv"), Some(env!("CARGO_MANIFEST_PATH")))
    );
    assert!(get().await.unwrap_err().is_blocked());
    assert_eq!(stranger.connections(), 0);
}

#[trusted_http(
    base_url = "https://shop.example",
    bearer_env = "TOOLGATE_TEST_VARIABLE_THAT_IS_NEVER_SET"
)]
struct Keyless;

#[function_tool(side_effects = [])]
async fn needs_a_key(#[inject] _http: Http<Keyless>) {}

#[tokio::test]
async fn a_missing_key_is_an_error_before_the_first_model_request() {
    let model = ScriptedModel::new().say("hi");
    let runner = testing::runner().build().await.unwrap();
    let error = runner
        .run(&crate::support::agent(&model, tools![needs_a_key]), "go")
        .await
        .unwrap_err();
    assert!(
        error.to_string().contains("NEVER_SET") && model.requests() == 0,
        "{error}"
    );
}

#[tokio::test]
async fn the_models_own_requests_pass_the_index_too() {
    let server = Server::start(|_| "").await;
    let agent = Agent::builder("test")
        .model(ChatCompletions::new(&server.url, "m").unwrap())
        .build()
        .unwrap();
    let runner = testing::runner()
        .managed_endpoints(true)
        .build()
        .await
        .unwrap();
    let error = runner.run(&agent, "go").await.unwrap_err().to_string();
    assert!(
        error.starts_with("BLOCKED: endpoint") && error.contains("toolgate endpoints add"),
        "{error}"
    );
    assert_eq!(server.connections(), 0);
}
