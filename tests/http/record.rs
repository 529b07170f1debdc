//! What is recorded of an exchange.

use axum::http::StatusCode;
use toolgate::prelude::*;
use toolgate::record::{Content, Digest, Ending, Json};

use super::{client_for, fetch, intercepts};
use crate::support::Server;

#[tokio::test]
async fn an_exchange_is_recorded_whole_even_if_only_its_status_is_read() {
    let server = Server::start(|_| (StatusCode::CREATED, "{\"id\": 7}")).await;
    let (runner, http) = client_for(&server).await;
    assert_eq!(
        http.post("/refunds?order=A")
            .body(vec![0, 255])
            .send()
            .await
            .unwrap()
            .status(),
        201
    );

    let [seen] = &intercepts(&runner, http.run_id()).await[..] else {
        panic!("one exchange")
    };
    assert_eq!(
        (&*seen.action_name, &*seen.method, &seen.url, seen.status),
        (
            "Api",
            "POST",
            &format!("{}/refunds?order=A", server.url),
            Some(201)
        )
    );
    assert_eq!(
        seen.request.as_ref().unwrap().content,
        Some(Content::Base64("AP8=".into()))
    );
    let response = seen.response.as_ref().unwrap();
    assert_eq!(
        (response.digest, &response.content),
        (
            Some(Digest::of(b"{\"id\": 7}")),
            &Some(Content::Json(Json::parse("{\"id\": 7}").unwrap()))
        )
    );
    assert!(seen.ending == Ending::Complete && seen.duration_us > 0);
}

#[tokio::test]
async fn a_large_body_is_kept_as_its_digest_and_an_unread_one_says_so() {
    let large = || (0..400_000).map(|n| format!("{n} ")).collect::<String>();
    let body = large();
    let server = Server::start(move |_| body.clone()).await;
    let (runner, http) = client_for(&server).await;
    assert_eq!(
        http.get("/").send().await.unwrap().text().await.unwrap(),
        large()
    );
    drop(http.get("/").send().await.unwrap());

    let [read, unread] = &intercepts(&runner, http.run_id()).await[..] else {
        panic!("two exchanges")
    };
    let response = read.response.as_ref().unwrap();
    assert_eq!(
        (response.size, response.digest, &response.content),
        (
            large().len() as u64,
            Some(Digest::of(large().as_bytes())),
            &None
        )
    );
    assert_eq!(
        (&unread.ending, unread.status),
        (&Ending::Unread, Some(200))
    );
}

#[tokio::test]
async fn a_models_requests_are_recorded_as_their_new_items_only() {
    let server = Server::start(|seen| {
        let call = json!({"id": format!("c{}", seen.number), "function": {"name": "fetch", "arguments": "{\"url\": \"/page\"}"}});
        let message = if seen.number < 8 { json!({"tool_calls": [call]}) } else { json!({"content": "done"}) };
        if seen.uri == "/page" { "the page".into() } else { json!({"choices": [{"message": message}]}).to_string() }
    })
    .await;
    let (runner, _) = client_for(&server).await;
    let agent = Agent::builder("test")
        .model(ChatCompletions::new(&server.url, "m").unwrap())
        .tools(tools![fetch])
        .build()
        .unwrap();
    let run = runner.run(&agent, "the prompt").await.unwrap().id();

    let to_model = intercepts(&runner, run)
        .await
        .into_iter()
        .filter(|seen| &*seen.action_name == "model");
    let items = |body: Option<Content>| {
        if let Some(Content::Json(json)) = body {
            json.decode::<Vec<Value>>().unwrap()
        } else {
            panic!("JSON")
        }
    };
    let sent: Vec<_> = to_model
        .flat_map(|seen| items(seen.request.unwrap().content))
        .map(|item| item["content"].clone())
        .collect();
    assert_eq!(
        sent,
        ["the prompt", "the page", "the page", "the page", "the page"]
    );
}

/// Pay.
#[function_tool(side_effects = ["payment"])]
async fn pay(#[inject] http: Http<super::Api>, url: String) -> Result<(), HttpError> {
    http.post(url)
        .timeout(std::time::Duration::from_secs(2))
        .send()
        .await?
        .error_for_status()
        .map(drop)
}

#[tokio::test]
async fn an_effect_whose_request_got_no_answer_has_an_unknown_outcome() {
    let silent = Server::start_async(|_| std::future::pending::<()>()).await;
    let refusing = Server::start(|_| StatusCode::CONFLICT).await;
    let closed = format!(
        "http://{}",
        std::net::TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
    );
    for (url, unknown) in [
        (&silent.url, true),
        (&refusing.url, false),
        (&closed, false),
    ] {
        let runner = toolgate::testing::runner().policy("default = 'allow'".parse().unwrap());
        let runner = runner
            .client::<super::Api>(|config| config.endpoints([url]))
            .build()
            .await
            .unwrap();
        let model = toolgate::testing::ScriptedModel::new()
            .call("pay", json!({"url": url}))
            .say("done");
        let paused = runner
            .run(&crate::support::agent(&model, tools![pay]), "go")
            .await
            .unwrap()
            .paused();
        assert_eq!(
            paused.is_some_and(|run| run.pending()[0].reasons[0].text.contains("got no answer")),
            unknown,
            "{url}"
        );
    }
}
