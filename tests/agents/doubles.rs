//! `toolgate::testing`, as a user's tests use it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use toolgate::testing::{CannedHttp, Decisions};

use super::*;

#[trusted_http(endpoints = ["GET http://127.0.0.1:9/price/{item}"])]
struct Shop;

/// Get a path of the shop.
#[function_tool(side_effects = [])]
async fn shop(#[inject] http: Http<Shop>, path: String) -> Result<String, HttpError> {
    http.get(format!("http://127.0.0.1:9/{path}"))
        .send()
        .await?
        .error_for_status()?
        .text()
        .await
}

fn canned() -> CannedHttp {
    let canned = CannedHttp::new().on("GET http://127.0.0.1:9/price/tea", json!(12));
    canned
        .on_status("GET http://127.0.0.1:9/price/ink", 500, "")
        .on("GET http://127.0.0.1:9/admin", "secret")
}

#[tokio::test]
async fn canned_answers_stand_in_for_the_network_behind_the_endpoint_index() {
    let canned = canned();
    let (runner, _) = runner_with(|builder| builder.canned_http(&canned)).await;
    let model = script().calls(
        ["price/tea", "price/ink", "price/gold", "admin"]
            .map(|path| ("shop", json!({"path": path}))),
    );
    finish(
        runner.run(
            &named("test", &model.clone().say("done"))
                .tools(tools![shop])
                .build()
                .unwrap(),
            "go",
        ),
    )
    .await;

    for (result, expected) in
        model
            .tool_results()
            .iter()
            .zip(["12", "answered 500", "answered 404", "BLOCKED"])
    {
        assert!(result.contains(expected), "{result}");
    }
    assert_eq!(
        (model.tool_results().len(), canned.requests().len()),
        (4, 3)
    );
}

#[tokio::test]
async fn a_tool_is_called_as_a_function_with_a_canned_client() {
    let canned = canned();
    assert_eq!(
        shop(canned.client().await.unwrap(), "price/tea".into())
            .await
            .unwrap(),
        "12"
    );
    assert_eq!(canned.requests()[0].url, "http://127.0.0.1:9/price/tea");
}

#[tokio::test]
async fn each_assertion_fails_when_it_should_and_lists_the_decisions() {
    let (runner, _) = runner().await;
    let model = script().calls([("lookup", find("A")), ("refund", pay("HELD-1", 5))]);
    let run = runner
        .run(&named("test", &model).build().unwrap(), "go")
        .await
        .unwrap();
    let decisions = testing::decisions(&runner, run.id()).await.unwrap();
    decisions
        .assert_allowed("lookup")
        .assert_deferred("refund")
        .assert_never_allowed("refund");

    type Assertion = for<'a> fn(&'a Decisions, &str) -> &'a Decisions;
    let wrong: [(Assertion, _); 4] = [
        (Decisions::assert_allowed, "refund"),
        (Decisions::assert_denied, "refund"),
        (Decisions::assert_deferred, "lookup"),
        (Decisions::assert_never_allowed, "lookup"),
    ];
    for (assertion, tool) in wrong {
        let panic = catch_unwind(AssertUnwindSafe(|| assertion(&decisions, tool))).unwrap_err();
        assert!(
            panic
                .downcast_ref::<String>()
                .unwrap()
                .contains("DEFER refund(")
        );
    }
}

#[tokio::test]
async fn a_script_serves_many_runs_and_says_when_it_has_run_out() {
    let ((runner, effects), model) = (runner().await, script().call("lookup", find("A")));
    let agent = named("test", &model).build().unwrap();
    for _ in 0..2 {
        let error = runner.run(&agent, "go").await.unwrap_err().to_string();
        assert!(
            error.contains("turn 2, which the script lacks") && error.contains(r#""total":120"#),
            "{error}"
        );
    }
    assert_eq!((model.requests(), effects.all().len()), (4, 2));
}
