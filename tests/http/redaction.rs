//! Keeping credentials out corrupts no data, and misses no common field.

use axum::response::IntoResponse as _;
use toolgate::claims::ClaimOutcome;
use toolgate::prelude::*;
use toolgate::record::{Content, Json};
use toolgate::testing::{self, ScriptedModel};

use super::{Api, all_of, client_for, fetch, intercepts, journal, redirect};
use crate::support::{Server, agent};

const FILE: &str = "Order ORD-12345678 is held. Tell the customers.";

/// Read a file.
#[function_tool(side_effects = [])]
fn read_file() -> &'static str {
    FILE
}

/// Fetch a page, then pass a value on in the way that `how` names.
#[function_tool(side_effects = [])]
async fn pass_on(
    #[inject] http: Http<Api>,
    how: &str,
    order: Option<String>,
) -> anyhow::Result<String> {
    let value = match order {
        Some(order) => order.to_uppercase(),
        None => http.get("/order").send().await?.text().await?,
    };
    let request = match how {
        "query" => http.get("/").query(&[("key", &value)]),
        "bearer" => http.get("/").bearer_auth(&value),
        "cookie" => http.get("/").header("cookie", format!("order={value}")),
        "json" => http.post("/").json(&json!({"password": value})),
        _ => http.get("/").query(&[("key", "customers")]),
    };
    request.send().await?;
    Ok(FILE.into())
}

async fn shop() -> Server {
    Server::start(|seen| match seen.uri.path() {
        "/cookie" => (
            [("set-cookie", "order=ORD-12345678")],
            r#"{"order":"ORD-12345678"}"#,
        )
            .into_response(),
        "/header" => ([("x-auth-token", "ORD-12345678")], "ORD-12345678").into_response(),
        "/form" => (
            [("content-type", "application/x-www-form-urlencoded")],
            "token=ORD-12345678",
        )
            .into_response(),
        "/named" => r#"{"pin":"ORD-12345678"}"#.into_response(),
        "/json" => r#"{"access_token":"ORD-12345678"}"#.into_response(),
        "/redirect" => redirect(302, "/?token=ORD-12345678"),
        "/order" => "ORD-12345678".into_response(),
        _ => "hello".into_response(),
    })
    .await
}

/// The run's id, and what the model was told of one call and of reading the file after it.
async fn play(runner: &Runner, tool: &str, args: &Value) -> (RunId, Vec<String>) {
    let model = ScriptedModel::new()
        .call(tool, args)
        .call("read_file", "{}")
        .say("done");
    let run = runner
        .run(&agent(&model, tools![fetch, pass_on, read_file]), "go")
        .await
        .unwrap();
    (run.finished().unwrap().id(), model.tool_results())
}

#[tokio::test]
async fn a_value_that_a_server_or_the_model_chose_erases_nothing_from_tool_output() {
    let server = shop().await;
    let runner = testing::runner().client::<Api>(|config| {
        config
            .base_url(&server.url)
            .queries([all_of(&server)])
            .secret_fields(["pin"])
    });
    let runner = runner.build().await.unwrap();
    let mut erased = Vec::new();
    for url in [
        "/cookie",
        "/header",
        "/form",
        "/named",
        "/json",
        "/redirect",
        "/?key=ORD-12345678",
        "/?key=ORD%2D12345678",
    ] {
        let (_, told) = play(&runner, "fetch", &json!({"url": url})).await;
        if told[1] != FILE {
            erased.push(url.to_owned());
        }
    }
    for how in ["query", "bearer", "cookie", "json", "word"] {
        for args in [
            json!({"how": how}),
            json!({"how": how, "order": "ord-12345678"}),
        ] {
            if play(&runner, "pass_on", &args).await.1 != [FILE, FILE] {
                erased.push(args.to_string());
            }
        }
    }
    assert!(erased.is_empty(), "{erased:#?}");
}

#[tokio::test]
async fn a_field_in_the_conversation_erases_nothing_once_it_has_been_sent_to_the_model() {
    /// Read a ticket.
    #[function_tool(side_effects = [])]
    fn read_ticket() -> &'static str {
        r#"My settings have "password": "ORD-12345678" in them."#
    }
    let server = Server::start(|seen| {
        let call = |name| json!({"tool_calls": [{"id": name, "function": {"name": name, "arguments": "{}"}}]});
        let turns = [call("read_ticket"), call("read_file"), json!({"content": FILE})];
        json!({"choices": [{"message": turns[seen.number]}]}).to_string()
    })
    .await;
    let agent = Agent::builder("test")
        .model(ChatCompletions::new(&server.url, "m").unwrap())
        .tools(tools![read_ticket, read_file])
        .build()
        .unwrap();
    let runner = testing::runner().build().await.unwrap();
    let run = runner.run(&agent, "go").await.unwrap().finished().unwrap();

    let Message::Tool(file) = &run.messages()[4] else {
        panic!("{:?}", run.messages())
    };
    assert_eq!(file.content.to_text(), FILE);
    assert_eq!(run.output(), FILE);
}

#[tokio::test]
async fn a_cookie_leaves_its_clients_record_only_and_an_honest_claim_on_it_passes() {
    let server = shop().await;
    let (runner, _) = client_for(&server).await;
    let (run, told) = play(&runner, "fetch", &json!({"url": "/cookie"})).await;
    assert_eq!(told[0], r#"{"order":"ORD-12345678"}"#);
    let recorded = intercepts(&runner, run)
        .await
        .remove(0)
        .response
        .unwrap()
        .content;
    assert_eq!(
        recorded,
        Some(Content::Json(
            Json::parse(r#"{"order":"[REDACTED]"}"#).unwrap()
        ))
    );

    let outcome = async |claim| {
        evaluate_handoff(&HandoffPayload::new(run, [claim]), &runner)
            .await
            .outcome
    };
    assert_eq!(
        outcome(HandoffClaim::field("fetch", "$.order", "ORD-12345678")).await,
        ClaimOutcome::Pass
    );
    assert_eq!(
        outcome(HandoffClaim::field("fetch", "$.order", "ORD-1")).await,
        ClaimOutcome::Caught
    );
    assert_eq!(
        outcome(HandoffClaim::field("fetch", "$.order", "[REDACTED]")).await,
        ClaimOutcome::Caught
    );
}

/// Sign in, and hand the answer on in the way that `how` names.
#[function_tool(side_effects = [])]
async fn sign_in(#[inject] http: Http<Api>, path: &str, how: &str) -> anyhow::Result<Value> {
    let secrets = json!({"client_secret": "MARKER-1", "user": {"password": "MARKER", "newPassword": "MARKER-2"}});
    http.post("/").json(&secrets).send().await?;
    http.post("/")
        .body("client_secret=MARKER-3&client_assertion=MARKER-4")
        .send()
        .await?;
    http.post("/")
        .form(&[("new_password", "MARKER-5"), ("user[api_key]", "MARKER-6")])
        .send()
        .await?;
    let text = http.get(path).send().await?.text().await?;
    match how {
        "value" => Ok(serde_json::from_str(&text).unwrap_or(text.into())),
        "text" => Ok(json!([format!("It answered {text}")])),
        _ => anyhow::bail!("it answered {text}"),
    }
}

#[tokio::test]
async fn common_credential_fields_stay_out_of_the_journal_by_default() {
    let server = Server::start(|seen| match seen.uri.path() {
        "/json" => r#"{"access_token": "MARKER-a", "all": [{"refreshToken":"MARKER\"b"}], "scope": "kept"}"#.into(),
        "/form" => "access_token=MARKER%2Fc&scope=kept".into(),
        "/lines" => "{\"scope\": \"kept\"}\n{\"id_token\": \"MARKER-d\"}\n".into(),
        "/cut" => r#"{"scope": "kept", "SecretAccessKey": "MARKER-e"#.into(),
        "/nested" => json!({"scope": "kept", "text": json!({"password": "MARKER-f"}).to_string()}).to_string(),
        "/list" => json!({"scope": "kept", "refresh_token": ["MARKER-h"]}).to_string(),
        "/echo" => json!({"scope": "kept", "Authorization": "Bearer MARKER-i", "Cookie": "id=MARKER-j"}).to_string(),
        "/large" => json!({"access_token": "MARKER-g", "scope": "kept", "z": "z".repeat(2 << 20)}).to_string(),
        _ => "hello".to_owned(),
    })
    .await;
    let (runner, _) = client_for(&server).await;
    for path in [
        "/json", "/form", "/lines", "/cut", "/nested", "/list", "/echo", "/large",
    ] {
        for how in ["value", "text", "error"] {
            let model = ScriptedModel::new()
                .call("sign_in", json!({"path": path, "how": how}))
                .say("done");
            let run = runner
                .run(&agent(&model, tools![sign_in]), "go")
                .await
                .unwrap()
                .id();
            let journal = journal(&runner, run).await;
            assert_eq!(
                journal.find("MARKER").map(|at| &journal[at - 30..at + 10]),
                None,
                "{path} as {how}"
            );
            assert!(model.tool_results()[0].contains("kept"), "{path} as {how}");
        }
    }
}

/// Hand a body on as it is.
#[function_tool(side_effects = [])]
async fn body(#[inject] http: Http<Api>) -> anyhow::Result<Json> {
    Ok(Json::parse(&http.get("/").send().await?.text().await?)?)
}

#[tokio::test]
async fn redaction_changes_nothing_but_the_secret() {
    let answer = |pin: &str, account: &str| {
        format!(
            r#"{{"z":123456789012345678901234567890,"pin":{pin},"account":{account},"a":1.10,"key":"PROJ-1234","#
        ) + r#""token":"ETH","next_page_token":"CiAKGjBpNDd2Nmp2","secret":false,"password":{"type":"string"}}"#
    };
    let sent = answer("4711", "99887766");
    let server = Server::start(move |_| sent.clone()).await;
    let runner = testing::runner()
        .secret("99887766")
        .client::<Api>(|config| {
            config
                .base_url(&server.url)
                .endpoints([all_of(&server)])
                .secret_fields(["pin"])
        });
    let runner = runner.build().await.unwrap();
    let model = ScriptedModel::new().call("body", "{}").say("done");
    let run = runner
        .run(&agent(&model, tools![body]), "go")
        .await
        .unwrap()
        .id();

    let clean = answer("\"[REDACTED]\"", "\"[REDACTED]\"");
    assert_eq!(model.tool_results(), [clean.as_str()]);
    let recorded = intercepts(&runner, run)
        .await
        .remove(0)
        .response
        .unwrap()
        .content;
    assert_eq!(recorded, Some(Content::Json(Json::parse(&clean).unwrap())));
}
