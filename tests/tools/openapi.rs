//! Tools from an OpenAPI description, against a real server.

use axum::http::StatusCode;
use axum::response::{IntoResponse as _, Redirect};
use toolgate::openapi::Operation;
use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

use crate::support::{Seen, Server, agent};

const SHOP: &str = include_str!("shop.openapi.yaml");

#[trusted_http]
struct Api;

fn labelled(id: &str) -> Operation {
    Operation::new(id).side_effects(&["update"])
}

/// Makes each call in a turn of its own. Returns what the model was told, and what the server got.
async fn play(tools: Tools, calls: &[(&str, Value)]) -> (Vec<String>, Vec<Seen>) {
    let server = Server::start(|seen| match seen.uri.path() {
        "/v1/orders/moved" => Redirect::temporary("/v1/refunds").into_response(),
        "/v1/orders/none" => (StatusCode::NOT_FOUND, "no such order").into_response(),
        _ => r#"{"ok":true}"#.into_response(),
    })
    .await;
    let runner = testing::runner()
        .policy("default = 'allow'".parse().unwrap())
        .client::<Api>(|client| client.base_url(format!("{}/v1", server.url)));
    let model = calls
        .iter()
        .fold(ScriptedModel::new(), |model, (tool, args)| {
            model.call(tool, args)
        })
        .say("ok");
    let outcome = runner
        .build()
        .await
        .unwrap()
        .run(&agent(&model, tools), "go")
        .await;
    drop(outcome.unwrap());
    (model.tool_results(), server.requests())
}

#[tokio::test]
async fn parameters_and_bodies_are_encoded_and_nothing_is_added() {
    let operations = [
        "orders/get".into(),
        labelled("updateOrder"),
        labelled("POST /refunds"),
    ];
    let tools = Tools::from_openapi::<Api>(&SHOP.replace('\n', "\r\n"), operations).unwrap();
    let get = json!({"order.id": "a b?c#", "fields": ["x", "y&z"], "filter": {"state": "open"}, "X-Locale": "no"});
    let update = json!({"order.id": "1", "note": null, "parts": [{"note": "n"}]});
    let refund = json!({"amount": 5, "metadata": {"why": "a=b"}});
    let (told, seen) = play(
        tools,
        &[
            ("orders_get", get),
            ("updateOrder", update),
            ("POST_refunds", refund),
        ],
    )
    .await;

    assert_eq!(told, [r#"{"ok":true}"#; 3]);
    assert_eq!(
        seen[0].uri,
        "/v1/orders/a%20b%3Fc%23?fields=x%2Cy%26z&filter%5Bstate%5D=open"
    );
    assert_eq!(
        (seen[0].header("x-locale"), seen[0].header("x-api-key")),
        (Some("no"), None)
    );
    assert_eq!(
        (seen[1].method.as_str(), seen[1].json()),
        ("PATCH", json!({"note": null, "parts": [{"note": "n"}]}))
    );
    assert_eq!(seen[2].body, "amount=5&metadata%5Bwhy%5D=a%3Db");
}

#[tokio::test]
async fn a_tool_reaches_only_its_own_endpoint() {
    let operations = [
        "orders/get".into(),
        labelled("deleteOrder"),
        labelled("POST /refunds"),
    ];
    let tools = Tools::from_openapi::<Api>(SHOP, operations).unwrap();
    let order = |id: &str| json!({"order.id": id});
    let calls = [
        ("deleteOrder", order("ALL")),
        ("deleteOrder", order("..")),
        ("deleteOrder", order("../refunds")),
        ("deleteOrder", order("")),
        ("orders_get", json!({"order.id": "1", "limit": 0})),
        ("orders_get", order("7.csv")),
        ("orders_get", order("moved")),
        ("orders_get", order("none")),
    ];
    let (told, seen) = play(tools, &calls).await;
    assert!(
        told.iter().all(|told| told.starts_with("Error")) && told.len() == 8,
        "{told:?}"
    );
    assert!(
        told[0].contains("another operation") && told[7].contains("404 Not Found: no such order"),
        "{told:?}"
    );
    let paths: Vec<_> = seen.iter().map(|seen| seen.uri.path()).collect();
    assert_eq!(paths, ["/v1/orders/moved", "/v1/orders/none"]);
}

#[tokio::test]
async fn an_operation_that_nobody_labelled_waits_under_any_policy() {
    let tools = Tools::from_openapi::<Api>(SHOP, ["deleteOrder"]).unwrap();
    let (told, seen) = play(tools, &[("deleteOrder", json!({"order.id": "1"}))]).await;
    assert!(told.is_empty() && seen.is_empty());
}

#[tokio::test]
async fn what_cannot_work_is_an_error_that_names_the_fix() {
    let remote = SHOP.replace(
        "#/components/parameters/Order",
        "https://other.example/p.yaml",
    );
    for (description, id, words) in [
        (SHOP, "updateOrders", "did you mean `updateOrder`?"),
        (SHOP, "upload", "multipart/form-data"),
        (&remote, "deleteOrder", "bundle its files"),
        ("swagger: '2.0'", "any", "convert"),
        ("{", "any", "line 1"),
    ] {
        let error = Tools::from_openapi::<Api>(description, [id]).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
    let agent = agent(
        &ScriptedModel::new(),
        Tools::from_openapi::<Api>(SHOP, ["orders/get"]).unwrap(),
    );
    let error = testing::runner()
        .build()
        .await
        .unwrap()
        .run(&agent, "go")
        .await
        .unwrap_err();
    assert!(
        error
            .to_string()
            .contains(r#"base_url = "https://shop.example/v1""#),
        "{error}"
    );
}

#[test]
fn a_slip_in_a_description_is_an_error_and_drops_nothing() {
    for (right, wrong, id, words) in [
        (
            "limit, in: query",
            "limit, in: Query",
            "orders/get",
            r#"`limit` is in "Query""#,
        ),
        ("      - $ref", "      $ref", "deleteOrder", "not a list"),
        (
            "        required: true",
            "        required: yes",
            "POST /refunds",
            "write `true` or `false`",
        ),
        (
            "content:\n          application/json",
            "Content:\n          application/json",
            "updateOrder",
            "no `content`",
        ),
    ] {
        let error = Tools::from_openapi::<Api>(&SHOP.replace(right, wrong), [id]).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_key_is_no_argument_however_its_scheme_is_written() {
    let scheme = "{type: apiKey, in: header, name: X-Api-Key}";
    for description in [
        SHOP.replace(scheme, &scheme.replace("header", "Header")),
        SHOP.replace(scheme, "{$ref: '#/x-key'}") + "x-key: " + scheme,
    ] {
        let tools = Tools::from_openapi::<Api>(&description, ["orders/get"]).unwrap();
        let arguments = json!(tools.definitions().unwrap()[0].spec()).to_string();
        assert!(arguments.contains("X-Locale") && !arguments.contains("X-Api-Key"));
    }
}

#[test]
fn a_header_that_the_client_declares_is_no_argument() {
    #[trusted_http(headers = [("x-locale", "en")])]
    struct InEnglish;

    let tools = Tools::from_openapi::<InEnglish>(SHOP, ["orders/get"]).unwrap();
    let arguments = json!(tools.definitions().unwrap()[0].spec()).to_string();
    assert!(arguments.contains("fields") && !arguments.contains("X-Locale"));
}

#[tokio::test]
async fn a_model_cannot_replace_a_header_that_is_set_at_run_time() {
    let server = Server::start(|_| "{}".into_response()).await;
    let runner = testing::runner()
        .policy("default = 'allow'".parse().unwrap())
        .client::<Api>(|client| {
            client
                .base_url(format!("{}/v1", server.url))
                .header("x-locale", "en")
        });
    let model = ScriptedModel::new()
        .call("orders_get", json!({"order.id": "1", "X-Locale": "no"}))
        .call("orders_get", json!({"order.id": "1"}))
        .say("ok");
    let agent = agent(
        &model,
        Tools::from_openapi::<Api>(SHOP, ["orders/get"]).unwrap(),
    );
    drop(
        runner
            .build()
            .await
            .unwrap()
            .run(&agent, "go")
            .await
            .unwrap(),
    );

    assert!(model.tool_results()[0].contains("the application sets it"));
    let seen = server.requests();
    let locales: Vec<_> = seen.iter().map(|seen| seen.header("x-locale")).collect();
    assert_eq!(locales, [Some("en")]);
}

/// Every operation of each description becomes a tool, unless its body is one that no tool can send.
#[tokio::test]
#[ignore = "needs large public descriptions; run .ci/services openapi"]
async fn large_public_descriptions_become_tools() {
    let folder =
        std::env::var("TOOLGATE_TEST_OPENAPI").expect("run this with `.ci/services openapi`");
    let read = |name: &str| std::fs::read_to_string(format!("{folder}/{name}.json")).unwrap();
    for name in ["github", "stripe"] {
        let text = read(name);
        let description: Value = serde_json::from_str(&text).unwrap();
        let mut ids = Vec::new();
        let mut uploads = 0;
        for item in description["paths"].as_object().unwrap().values() {
            for operation in item
                .as_object()
                .unwrap()
                .values()
                .filter(|operation| operation["operationId"].is_string())
            {
                let content = &operation["requestBody"]["content"];
                if ["multipart/form-data", "application/octet-stream"]
                    .iter()
                    .any(|kind| content.get(kind).is_some())
                {
                    uploads += 1;
                } else {
                    ids.push(operation["operationId"].as_str().unwrap());
                }
            }
        }
        let tools = Tools::from_openapi::<Api>(&text, ids.iter().copied()).unwrap();
        assert_eq!(tools.definitions().unwrap().len(), ids.len());
        println!(
            "{name}: {} bytes, {} tools, {uploads} uploads left out",
            text.len(),
            ids.len()
        );
    }

    let github = Tools::from_openapi::<Api>(&read("github"), [labelled("issues/create")]).unwrap();
    let stripe = Tools::from_openapi::<Api>(&read("stripe"), [labelled("PostRefunds")]).unwrap();
    let calls = [
        (
            "issues_create",
            json!({"owner": "o", "repo": "r", "title": "t", "labels": ["bug"]}),
        ),
        (
            "PostRefunds",
            json!({"amount": 5, "expand": ["charge"], "metadata": {"order": "A"}}),
        ),
    ];
    let (_, seen) = play(github.and(stripe), &calls).await;
    assert_eq!(
        (seen[0].uri.path(), seen[0].json()),
        (
            "/v1/repos/o/r/issues",
            json!({"title": "t", "labels": ["bug"]})
        )
    );
    assert_eq!(
        seen[1].body,
        "amount=5&expand%5B0%5D=charge&metadata%5Border%5D=A"
    );
}
