//! Credentials stay out.

use std::io::Write;
use std::sync::{Arc, Mutex};

use axum::http::StatusCode;
use axum::response::IntoResponse as _;
use toolgate::prelude::*;
use toolgate::record::Digest;
use tracing::instrument::WithSubscriber as _;

use super::{Api, all_of, client, intercepts, redirect};
use crate::support::Server;

/// Every secret holds this, and no other text does.
const MARKER: &str = "MARKER";

/// Pass a secret in every way, to a server that says it all back.
#[function_tool(side_effects = [])]
async fn leak(#[inject] http: Http<Api>, #[inject] shown: State<Text>) -> Vec<String> {
    let requests = [
        http.get("/client-key"),
        http.get("/bearer").bearer_auth("MARKER-bearer"),
        http.get("/basic").basic_auth("ann", Some("MARKER-basic")),
        http.get("/header")
            .header("X-Api-Key", "MARKER-header")
            .header("pin", "MARKER-named-header"),
        http.get("/cookie")
            .header("cookie", "theme=dark; session=MARKER-cookie"),
        http.get("/query").query(&[
            ("API_KEY", "MARKER query/1"),
            ("access_token", "MARKER-2"),
            ("pin", "MARKER-3"),
        ]),
        http.post("/json")
            .json(&json!({"cards": [{"pin": "MARKER-\"json\""}]})),
        http.post("/form")
            .form(&[("user[password]", "MARKER&form"), ("pin", "MARKER-form")]),
        http.get("/error?token=MARKER-error"),
        http.get("/issue"),
        http.get("http://127.0.0.1:1/blocked?api_key=MARKER-blocked"),
        http.get("http://ann:MARKER-user@127.0.0.1:1/#MARKER-fragment"),
    ];
    let mut told = vec!["a file holds MARKER-model-key and MARKER-application".to_owned()];
    for request in requests {
        write!((*shown).clone(), "{request:?}").unwrap();
        match async { request.send().await?.error_for_status()?.text().await }.await {
            Ok(text) => told.push(text),
            Err(error) => write!((*shown).clone(), "{error} {error:?}").unwrap(),
        }
    }
    told
}

/// Traces, errors and `Debug` output.
#[derive(Clone, Default)]
struct Text(Arc<Mutex<Vec<u8>>>);

impl Write for Text {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn a_marker_secret_reaches_neither_the_database_nor_traces_nor_errors() {
    let api = Server::start(|seen| match seen.uri.path() {
        "/error" => StatusCode::FORBIDDEN.into_response(),
        "/issue" => (
            [("set-cookie", "id=MARKER-issued-7; Secure")],
            "{\"pin\": \"MARKER-new\"}",
        )
            .into_response(),
        "/json" => seen.body.into_response(),
        _ => format!(
            "{} {:?} {}",
            seen.uri,
            seen.headers,
            String::from_utf8_lossy(&seen.body)
        )
        .into_response(),
    })
    .await;
    let model = Server::start(|seen| match seen.number {
        0 => json!({"choices": [{"message": {"tool_calls": [{"id": "a", "function": {"name": "leak"}}]}}]})
            .to_string()
            .into_response(),
        _ => (StatusCode::UNAUTHORIZED, format!("bad key: {:?}", seen.headers)).into_response(),
    })
    .await;
    let stage0 = Server::start(|seen| {
        json!({"verdict": "ALLOW", "reason": seen.header("x-api-key")}).to_string()
    })
    .await;
    let folder = tempfile::tempdir().unwrap();
    let mut shown = Text::default();
    let chat = ChatCompletions::new(&model.url, "m")
        .unwrap()
        .api_key("MARKER-model-key")
        .header("x-gateway-token", "MARKER-gateway")
        .unwrap();
    let gate = Stage0::new(&stage0.url, "MARKER-stage0").unwrap();
    write!(shown, "{chat:?} {gate:?}").unwrap();
    let runner = Runner::builder()
        .store(
            Store::sqlite(folder.path().join("toolgate.db"))
                .await
                .unwrap(),
        )
        .state(shown.clone())
        .gate(gate);
    let runner = runner.secret("MARKER-application").client::<Api>(|config| {
        let config = config
            .base_url(&api.url)
            .queries([all_of(&api)])
            .key("x-client", "MARKER-client")
            .secret_fields(["pin"]);
        write!(shown, "{config:?}").unwrap();
        config
    });
    let runner = runner.build().await.unwrap();
    let agent = Agent::builder("test")
        .model(chat)
        .tools(tools![leak])
        .build()
        .unwrap();
    // With only one subscriber alive, tracing lets another test's thread switch a span off for the process.
    let _second = tracing::Dispatch::new(tracing_subscriber::Registry::default());
    let writer = shown.clone();
    let traces = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_span_events(tracing_subscriber::fmt::format::FmtSpan::FULL);
    let run = runner
        .run(&agent, "Use MARKER-application.")
        .into_future()
        .with_subscriber(traces.with_writer(move || writer.clone()).finish());
    let error = run.await.unwrap_err();
    write!(
        shown,
        "{error} {error:?} {:?} {runner:?} {agent:?}",
        error.kind()
    )
    .unwrap();

    assert!(
        api.requests().len() == 10
            && api
                .requests()
                .iter()
                .all(|seen| seen.header("x-client") == Some("MARKER-client"))
    );
    assert_eq!(intercepts(&runner, error.run_id().unwrap()).await.len(), 14);
    assert!(String::from_utf8_lossy(&shown.0.lock().unwrap()).contains("tool_execution"));
    let files = std::fs::read_dir(folder.path())
        .unwrap()
        .map(|file| std::fs::read(file.unwrap().path()).unwrap());
    for bytes in files.chain([
        shown.0.lock().unwrap().clone(),
        model.requests()[1].body.to_vec(),
    ]) {
        let text = String::from_utf8_lossy(&bytes);
        assert_eq!(
            text.find(MARKER)
                .map(|at| text[at..].chars().take(40).collect::<String>()),
            None
        );
    }
}

#[tokio::test]
async fn redaction_comes_before_hashing() {
    let server = Server::start(|seen| {
        format!(
            "{}{}",
            "a".repeat(seen.uri.path()[1..].parse().unwrap()),
            seen.header("x-key").unwrap()
        )
    })
    .await;
    let (runner, http) = client(|config| {
        config
            .base_url(&server.url)
            .endpoints([all_of(&server)])
            .key("x-key", "MARKER-key")
    })
    .await;
    for size in ["1", "2000000"] {
        assert!(
            http.get(size)
                .send()
                .await
                .unwrap()
                .text()
                .await
                .unwrap()
                .ends_with("MARKER-key")
        );
    }
    let digests: Vec<_> = intercepts(&runner, http.run_id())
        .await
        .into_iter()
        .map(|seen| seen.response.unwrap().digest)
        .collect();
    assert_eq!(digests, [Some(Digest::of(b"a[REDACTED]")), None]);
}

#[tokio::test]
async fn no_credential_follows_a_redirect_to_another_origin() {
    let other = Server::start(|_| "hello").await;
    let target = other.url.clone();
    let first = Server::start(move |seen| {
        redirect(
            307,
            &format!(
                "{target}/?{}&sig=theirs",
                seen.uri.query().unwrap_or_default()
            ),
        )
    })
    .await;
    let (_runner, http) = client(|config| {
        config
            .base_url(&first.url)
            .endpoints([all_of(&first), all_of(&other)])
            .bearer("MARKER-client")
    })
    .await;

    let request = http
        .get(format!("{}/?q=1&api_key=MARKER", first.url))
        .header("x-custom", "MARKER-custom")
        .header("cookie", "a=MARKER");
    request.send().await.unwrap();
    let [seen] = &other.requests()[..] else {
        panic!("one request")
    };
    assert!(
        seen.uri == "/?q=1&sig=theirs"
            && !format!("{:?}", seen.headers).contains(MARKER)
            && seen.header("referer").is_none(),
        "{seen:?}"
    );

    let error = http
        .post(&first.url)
        .form(&[("password", "MARKER")])
        .send()
        .await
        .unwrap_err();
    assert!(
        matches!(error, HttpError::Redirect { .. }) && other.requests().len() == 1,
        "{error}"
    );
}

#[tokio::test]
async fn a_short_secret_field_leaves_a_tools_output_and_a_plain_cookie_does_not() {
    let server = Server::start(|_| {
        (
            [("set-cookie", "city=Manchester")],
            r#"{"pin": 4711, "city": "Manchester"}"#,
        )
    })
    .await;
    let (runner, _) =
        client(|config| config.endpoints([all_of(&server)]).secret_fields(["pin"])).await;
    let model = toolgate::testing::ScriptedModel::new()
        .call("fetch", json!({"url": server.url}))
        .say("done");
    runner
        .run(&crate::support::agent(&model, tools![super::fetch]), "go")
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(
        model.tool_results(),
        [r#"{"city":"Manchester","pin":"[REDACTED]"}"#]
    );
}
