//! Schemas as a provider gets them: strict where it can enforce them, and in plain JSON Schema where not.

use axum::Json;
use toolgate::model::Model;
use toolgate::prelude::*;
use toolgate::testing;

use super::arguments::{Step, collections, recursive, search};
use crate::support::Server;

/// The tools in the first request of a model that `make` points at a loopback server.
async fn offered<M: Model>(make: impl FnOnce(&str) -> M, tools: Tools) -> Vec<Value> {
    let reply = json!({
        "choices": [{"message": {"content": "done"}}],
        "content": [{"type": "text", "text": "done"}], "stop_reason": "end_turn",
    });
    let server = Server::start(move |_| Json(reply.clone())).await;
    let agent = Agent::builder("test")
        .model(make(&server.url))
        .tools(tools)
        .build()
        .unwrap();
    testing::runner()
        .build()
        .await
        .unwrap()
        .run(&agent, "go")
        .await
        .unwrap()
        .finished()
        .unwrap();
    server.requests()[0].json()["tools"]
        .as_array()
        .unwrap()
        .clone()
}

async fn to_openai(strict: bool, tools: Tools) -> Vec<Value> {
    let offered = offered(
        |url| ChatCompletions::new(url, "m").unwrap().strict(strict),
        tools,
    )
    .await;
    offered
        .into_iter()
        .map(|mut tool| tool["function"].take())
        .collect()
}

#[function_tool(side_effects = [])]
fn no_parameters() {}

#[function_tool(side_effects = [])]
fn take_step(_step: Step) {}

#[tokio::test]
async fn a_strict_schema_requires_every_field_and_lets_null_stand_for_none() {
    let offered = to_openai(true, tools![search, no_parameters, recursive]).await;
    assert!(
        offered.iter().all(|tool| tool["strict"] == true),
        "{offered:#?}"
    );
    let parameters = &offered[0]["parameters"];
    let none = json!({"type": "null"});
    assert_eq!(
        parameters["required"],
        json!(["q", "limit", "exact", "near"])
    );
    let limit = json!({"type": "integer", "minimum": 0, "maximum": 5});
    assert_eq!(
        parameters["properties"]["limit"],
        json!({"anyOf": [limit, none], "description": "(default: 3)"})
    );
    assert_eq!(
        parameters["properties"]["q"],
        json!({"type": "string", "description": "What to find. (minLength: 1)"})
    );
    let place = &parameters["properties"]["near"]["anyOf"][0];
    assert_eq!(
        json!([place["required"], place["additionalProperties"]]),
        json!([["city", "postcode"], false])
    );
    let empty =
        json!({"type": "object", "properties": {}, "required": [], "additionalProperties": false});
    assert_eq!(offered[1]["parameters"], empty);
}

#[tokio::test]
async fn a_tag_stays_beside_the_fields_of_the_struct_that_its_variant_holds() {
    #[tool_type]
    #[serde(tag = "kind")]
    enum Errand {
        Visit(super::arguments::Place),
    }
    #[function_tool(side_effects = [])]
    fn run_errand(_errand: Errand) {}

    let offered = to_openai(true, tools![run_errand]).await;
    assert_eq!(offered[0]["strict"], true);
    assert_eq!(
        offered[0]["parameters"]["properties"]["errand"]["anyOf"][0]["required"],
        json!(["kind", "city", "postcode"])
    );
}

#[tokio::test]
async fn a_schema_that_cannot_be_strict_keeps_its_parameters_and_which_are_optional() {
    let names =
        |schema: &Value| Vec::from_iter(schema["properties"].as_object().unwrap().keys().cloned());
    for (strict, tools) in [
        (true, tools![collections, take_step]),
        (false, tools![search]),
    ] {
        for (offered, declared) in to_openai(strict, tools.clone())
            .await
            .iter()
            .zip(tools.definitions().unwrap())
        {
            let sent = &offered["parameters"];
            let declared = &declared.spec().parameters;
            assert_eq!(
                (&offered["strict"], &sent["required"]),
                (&Value::Null, &declared["required"])
            );
            assert_eq!(names(sent), names(declared));
        }
    }
}

#[tokio::test]
async fn an_mcp_client_gets_no_format_of_rusts_own_and_no_needless_reference() {
    let runner = testing::runner().build().await.unwrap();
    let server = toolgate::mcp::Server::new(&runner, "shop", tools![search])
        .await
        .unwrap();
    let listener = server.listen(0, "a-token-for-this-test").await.unwrap();
    let url = listener.url().to_string();
    tokio::spawn(listener.serve());
    let runner =
        testing::runner().client::<McpPeer>(|client| client.endpoints([format!("POST {url}")]));
    let http = runner
        .build()
        .await
        .unwrap()
        .http::<McpPeer>()
        .await
        .unwrap();
    let post = |body: Value| {
        let request = http.post(&url).bearer_auth("a-token-for-this-test");
        request
            .header("accept", "application/json, text/event-stream")
            .json(&body)
    };
    let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}});
    let opened = post(json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}))
        .send()
        .await
        .unwrap();
    let session: reqwest::header::HeaderMap = opened
        .headers()
        .clone()
        .into_iter()
        .filter_map(|(name, value)| Some((name.filter(|name| name == "mcp-session-id")?, value)))
        .collect();
    post(json!({"jsonrpc": "2.0", "method": "notifications/initialized"}))
        .headers(session.clone())
        .send()
        .await
        .unwrap();
    let listed = post(json!({"jsonrpc": "2.0", "id": 2, "method": "tools/list"}))
        .headers(session)
        .send()
        .await
        .unwrap();

    let listed = listed.text().await.unwrap();
    assert!(
        listed.contains("postcode")
            && !["uint", "$ref", "x-toolgate"]
                .iter()
                .any(|word| listed.contains(word)),
        "{listed}"
    );
}

#[trusted_http]
struct McpPeer;

#[test]
fn the_definition_of_a_tool_is_as_it_was_released() {
    // A paused run knows its tools by these digests.
    let digests: Vec<_> = tools![search, recursive]
        .definitions()
        .unwrap()
        .iter()
        .map(|tool| format!("{:.12}", tool.digest().to_string()))
        .collect();
    assert_eq!(digests, ["8bc05146d050", "2ac6a45d8c9f"]);
}

#[tokio::test]
async fn anthropic_gets_its_own_subset_and_no_strict_recursion() {
    let offered = offered(
        |url| Anthropic::new(url, "m").unwrap().strict(true),
        tools![search, recursive],
    )
    .await;
    let schema = &offered[0]["input_schema"];
    assert_eq!(
        (&offered[0]["strict"], &schema["required"]),
        (&json!(true), &json!(["q"]))
    );
    let limit = json!({"type": "integer", "description": "(default: 3, maximum: 5, minimum: 0)"});
    assert_eq!(schema["properties"]["limit"], limit);
    assert_ne!(offered[1]["strict"], true);
}
