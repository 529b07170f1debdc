//! An effect that fails after an unsafe request has an unknown outcome, unless the request was clearly refused.

use axum::http::StatusCode;
use axum::response::IntoResponse as _;
use toolgate::prelude::*;
use toolgate::record::PendingKind;
use toolgate::testing::{self, CannedHttp, ScriptedModel};

use super::{Api, all_of, redirect};
use crate::support::{Server, agent};

/// Send each of these requests, and read a receipt from the last.
#[function_tool(side_effects = ["payment"])]
async fn pay(#[inject] http: Http<Api>, requests: Vec<String>) -> anyhow::Result<Value> {
    let mut last = None;
    for request in requests {
        let (method, path) = request.split_once(' ').unwrap();
        last = Some(http.request(method.parse()?, path).send().await?);
    }
    Ok(last.unwrap().error_for_status()?.json().await?)
}

/// Answers `/STATUS` with that status and no JSON, and `/STATUS/PATH` with a redirect.
async fn bank() -> Server {
    Server::start(|seen| match seen.uri.path()[1..].split_once('/') {
        Some((status, "away")) => redirect(status.parse().unwrap(), "http://unlisted.test/"),
        Some((status, path)) => redirect(status.parse().unwrap(), &format!("/{path}")),
        None => (
            seen.uri.path()[1..].parse::<StatusCode>().unwrap(),
            "no receipt",
        )
            .into_response(),
    })
    .await
}

/// What a person is asked, or `None` if the model was told of a plain failure.
async fn question(builder: toolgate::RunnerBuilder, requests: &[&str]) -> Option<String> {
    let runner = builder
        .policy("default = 'allow'".parse().unwrap())
        .build()
        .await
        .unwrap();
    let model = ScriptedModel::new()
        .call("pay", json!({"requests": requests}))
        .say("done");
    let Some(run) = runner
        .run(&agent(&model, tools![pay]), "go")
        .await
        .unwrap()
        .paused()
    else {
        assert!(model.tool_results()[0].starts_with("Error"));
        return None;
    };
    assert_eq!(
        model.requests(),
        1,
        "the model must get no chance to pay again"
    );
    assert_eq!(run.pending()[0].kind, PendingKind::UnknownOutcome);
    Some(run.pending()[0].reasons[0].text.clone())
}

fn runner_for(server: &Server) -> toolgate::RunnerBuilder {
    testing::runner()
        .client::<Api>(|config| config.base_url(&server.url).endpoints([all_of(server)]))
}

#[tokio::test]
async fn an_unsafe_request_that_was_not_refused_leaves_the_outcome_unknown() {
    let server = bank().await;
    for (requests, method, path, status) in [
        (&["POST /504"][..], "POST", "/504", 504),
        (&["PUT /500"], "PUT", "/500", 500),
        (&["PATCH /502"], "PATCH", "/502", 502),
        (&["DELETE /503"], "DELETE", "/503", 503),
        (&["POST /408"], "POST", "/408", 408),
        (&["POST /200"], "POST", "/200", 200),
        (&["POST /201", "GET /404"], "POST", "/201", 201),
        (&["POST /504", "POST /409"], "POST", "/504", 504),
        (&["POST /303/404"], "POST", "/303/404", 303),
        (&["POST /302/away"], "POST", "/302/away", 302),
        (&["POST /307/504"], "POST", "/504", 504),
    ] {
        let asked = question(runner_for(&server), requests)
            .await
            .unwrap_or_else(|| panic!("{requests:?}"));
        assert!(
            asked.contains(&format!("{method} {}{path} got {status}", server.url)),
            "{asked}"
        );
    }
}

#[tokio::test]
async fn a_refusal_or_a_read_is_a_plain_failure() {
    let server = bank().await;
    for requests in [
        &["POST /400"][..],
        &["POST /402"],
        &["POST /429"],
        &["GET /504"],
        &["GET /200", "POST /422"],
        &["POST /307/403"],
        &["POST /308/away"],
        &["POST http://unlisted.test/"],
    ] {
        assert_eq!(
            question(runner_for(&server), requests).await,
            None,
            "{requests:?}"
        );
    }
}

#[tokio::test]
async fn a_canned_answer_counts_as_a_real_one() {
    let canned = CannedHttp::new().on_status("POST https://bank.test/pay", 504, "");
    let builder = testing::runner().canned_http(&canned);
    let builder = builder.client::<Api>(|config| config.endpoints(["POST https://bank.test/pay"]));
    assert!(
        question(builder, &["POST https://bank.test/pay"])
            .await
            .unwrap()
            .contains("got 504")
    );
}

/// Send each of these requests, and hand on what the last one said.
#[function_tool(side_effects = ["payment"])]
async fn pay_and_tell(#[inject] http: Http<Api>, paths: Vec<String>) -> anyhow::Result<String> {
    let mut said = String::new();
    for path in paths {
        said = http.post(path).send().await?.text().await?;
    }
    Ok(said)
}

#[tokio::test]
async fn a_tool_that_passes_over_an_unclear_answer_has_an_unknown_outcome_too() {
    let server = bank().await;
    for (paths, is_unknown) in [
        (&["/504"][..], true),
        (&["/408"], true),
        (&["/504", "/200"], true),
        (&["/200"], false),
        (&["/402"], false),
        (&["/303/200"], false),
    ] {
        let builder = runner_for(&server).policy("default = 'allow'".parse().unwrap());
        let runner = builder.build().await.unwrap();
        let model = ScriptedModel::new()
            .call("pay_and_tell", json!({"paths": paths}))
            .say("done");
        let agent = agent(&model, tools![pay_and_tell]);
        let paused = runner.run(&agent, "go").await.unwrap().paused();
        assert_eq!(paused.is_some(), is_unknown, "{paths:?}");
        if let Some(run) = paused {
            assert_eq!(model.requests(), 1);
            assert!(run.pending()[0].reasons[0].text.contains("no receipt"));
        }
    }
}

/// Send each of these bodies to one URL, with its idempotency key if it has one.
#[function_tool(side_effects = ["payment"])]
async fn pay_each(
    #[inject] http: Http<Api>,
    method: String,
    payments: Vec<(String, Option<String>)>,
) -> anyhow::Result<()> {
    for (body, key) in payments {
        let mut request = http.request(method.parse()?, "/pay").body(body);
        if let Some(key) = key {
            request = request.header("Idempotency-Key", key);
        }
        request.send().await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_later_success_settles_only_the_same_request_and_only_if_it_is_safe_to_repeat() {
    for (method, payments, is_unknown) in [
        ("POST", json!([["5", null], ["7", null]]), true),
        ("POST", json!([["5", null], ["5", null]]), true),
        ("POST", json!([["5", "k1"], ["5", "k2"]]), true),
        ("POST", json!([["5", "k1"], ["7", "k1"]]), true),
        ("PUT", json!([["5", null], ["7", null]]), true),
        ("POST", json!([["5", "k1"], ["5", "k1"]]), false),
        ("PUT", json!([["5", null], ["5", null]]), false),
    ] {
        let is_first = std::sync::atomic::AtomicBool::new(true);
        let server = Server::start(move |_| {
            if is_first.swap(false, std::sync::atomic::Ordering::SeqCst) {
                StatusCode::GATEWAY_TIMEOUT
            } else {
                StatusCode::OK
            }
        })
        .await;
        let builder = runner_for(&server).policy("default = 'allow'".parse().unwrap());
        let runner = builder.build().await.unwrap();
        let args = json!({"method": method, "payments": payments});
        let model = ScriptedModel::new().call("pay_each", &args).say("done");
        let agent = agent(&model, tools![pay_each]);
        let paused = runner.run(&agent, "go").await.unwrap().paused();
        assert_eq!(paused.is_some(), is_unknown, "{args}");
    }
}
