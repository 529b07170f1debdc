//! Reaching remote servers: headers, redirects, OAuth, and what is said of one that cannot be reached.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::Json;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse as _, Response};
use toolgate::http::Url;
use toolgate::journal::RunFilter;
use toolgate::mcp::{self, Client};
use toolgate::prelude::*;

use super::peer::{text, tool};
use super::{ALLOW_READS, http_client, play, runner};
use crate::support::{Seen, Server};

const LOOK: &str = "tools.look.side_effects = []\n";

/// The least that a server with one tool must say.
fn answer(seen: &Seen) -> Response {
    if seen.method != Method::POST {
        return StatusCode::METHOD_NOT_ALLOWED.into_response();
    }
    let request = seen.json();
    let result = match request["method"].as_str().unwrap() {
        "initialize" => json!({"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}),
        "tools/list" => json!({"tools": [tool("look")]}),
        "tools/call" => {
            json!({"content": [text(format!("got {}", seen.header("x-api-key").unwrap_or("no key")))]})
        }
        "ping" => json!({}),
        _ => return StatusCode::ACCEPTED.into_response(),
    };
    Json(json!({"jsonrpc": "2.0", "id": request["id"], "result": result})).into_response()
}

fn table(server: &Server, lines: &str) -> String {
    format!(
        "[mcp.far]\nurl = '{}/mcp'\n{LOOK}{lines}\n{ALLOW_READS}",
        server.url
    )
}

async fn look(runner: &Runner, client: &Client) -> String {
    play(runner, client, &[("look", json!({}))])
        .await
        .1
        .remove(0)
}

#[tokio::test]
async fn a_tables_headers_are_sent_and_one_from_a_variable_is_kept_secret() {
    let server = Server::start(|seen| answer(&seen)).await;
    let (runner, _) = runner(&table(
        &server,
        "headers.X-Team = 'blue'\nheader_env.X-Api-Key = 'CARGO_PKG_NAME'",
    ))
    .await;
    let client = Client::connect(&runner).await.unwrap();
    assert_eq!(look(&runner, &client).await, "got [REDACTED]");
    for seen in server.requests() {
        assert_eq!(
            [seen.header("x-team"), seen.header("x-api-key")],
            [Some("blue"), Some(env!("CARGO_PKG_NAME"))]
        );
    }
}

#[tokio::test]
async fn a_redirect_to_the_same_path_with_a_slash_is_followed_once_and_no_other_is() {
    for status in [
        StatusCode::TEMPORARY_REDIRECT,
        StatusCode::MOVED_PERMANENTLY,
    ] {
        let server = Server::start(move |seen| match seen.uri.path() {
            "/mcp" => (status, [("location", "/mcp/")]).into_response(),
            _ => answer(&seen),
        })
        .await;
        let (runner, _) = runner(&table(&server, "")).await;
        assert_eq!(
            look(&runner, &Client::connect(&runner).await.unwrap()).await,
            "got no key"
        );
        assert_eq!(
            server
                .requests()
                .iter()
                .filter(|seen| seen.uri.path() == "/mcp")
                .count(),
            1
        );
    }
    let server =
        Server::start(|_| (StatusCode::TEMPORARY_REDIRECT, [("location", "/other")])).await;
    let error = Client::connect(&runner(&table(&server, "")).await.0)
        .await
        .unwrap_err();
    assert!(
        error.to_string().contains("BLOCKED") && server.requests().len() == 1,
        "{error}"
    );
}

#[tokio::test]
async fn a_server_of_another_transport_or_version_is_named_as_that() {
    let legacy: fn(Seen) -> Response = |seen| match seen.method {
        Method::GET => (
            [("content-type", "text/event-stream")],
            "event: endpoint\ndata: /messages\n\n",
        )
            .into_response(),
        _ => StatusCode::METHOD_NOT_ALLOWED.into_response(),
    };
    let newer: fn(Seen) -> Response = |_| {
        let error =
            json!({"code": -32022, "message": "No.", "data": {"supported": ["2031-01-01"]}});
        (
            StatusCode::BAD_REQUEST,
            Json(json!({"jsonrpc": "2.0", "id": null, "error": error})),
        )
            .into_response()
    };
    let older: fn(Seen) -> Response = |seen| match seen.method {
        Method::POST => {
            Json(json!({"id": seen.json()["id"], "result": {"protocolVersion": "2023-01-01"}}))
                .into_response()
        }
        _ => StatusCode::METHOD_NOT_ALLOWED.into_response(),
    };
    let page: fn(Seen) -> Response = |_| "<html>".into_response();
    for (serve, words) in [
        (legacy, "HTTP+SSE"),
        (newer, "version 2031-01-01"),
        (older, "version 2023-01-01"),
        (page, "<html>"),
    ] {
        let server = Server::start(serve).await;
        let error = Client::connect(&runner(&table(&server, "")).await.0)
            .await
            .unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[tokio::test]
async fn a_stream_that_ends_before_its_answer_is_read_on_and_the_call_is_not_sent_again() {
    let asked = Mutex::new(Value::Null);
    let events = |text: String| ([("content-type", "text/event-stream")], text).into_response();
    let server = Server::start(move |seen| {
        if seen.header("last-event-id") == Some("first") {
            let answer = json!({"jsonrpc": "2.0", "id": *asked.lock().unwrap(), "result": {"content": [text("late")]}});
            return events(format!("data: {answer}\n\n"));
        }
        if seen.method == Method::POST && seen.json()["method"] == "tools/call" {
            assert!(std::mem::replace(&mut *asked.lock().unwrap(), seen.json()["id"].take()).is_null());
            return events("id: first\nretry: 1\ndata: \n\n".into());
        }
        answer(&seen)
    })
    .await;
    let (runner, _) = runner(&table(&server, "")).await;
    assert_eq!(
        look(&runner, &Client::connect(&runner).await.unwrap()).await,
        "late"
    );
}

/// A server and its authorization server. Only the latest token of each kind is good.
async fn protected() -> (Server, Arc<Mutex<u32>>) {
    let issued = Arc::new(Mutex::new(0));
    let counted = issued.clone();
    let refreshed = Mutex::new(0);
    let server = Server::start(move |seen| {
        let origin = format!("http://{}", seen.header("host").unwrap());
        let fields = |text: &str| -> HashMap<String, String> {
            Url::parse(&format!("http://host/?{text}"))
                .unwrap()
                .query_pairs()
                .into_owned()
                .collect()
        };
        let mut issued = counted.lock().unwrap();
        match seen.uri.path() {
            "/mcp" if seen.header("authorization") == Some(&format!("Bearer access-token-{issued}")) => answer(&seen),
            "/mcp" => {
                let challenge = format!(r#"Bearer resource_metadata="{origin}/resource""#);
                (StatusCode::UNAUTHORIZED, [("www-authenticate", challenge)]).into_response()
            }
            "/resource" => Json(json!({"resource": format!("{origin}/mcp"), "authorization_servers": [origin]})).into_response(),
            "/.well-known/oauth-authorization-server" => Json(json!({
                "issuer": origin,
                "authorization_endpoint": format!("{origin}/authorize"),
                "token_endpoint": format!("{origin}/token"),
                "registration_endpoint": format!("{origin}/register"),
                "code_challenge_methods_supported": ["S256"],
            }))
            .into_response(),
            "/register" => Json(json!({"client_id": "c", "client_secret": "the-client-secret", "redirect_uris": []})).into_response(),
            "/authorize" => {
                let query = fields(seen.uri.query().unwrap());
                let back = format!("{}?code=the-code&state={}", query["redirect_uri"], query["state"]);
                (StatusCode::FOUND, [("location", back)]).into_response()
            }
            "/token" => {
                let form = fields(str::from_utf8(&seen.body).unwrap());
                let mut refreshed = refreshed.lock().unwrap();
                let is_good = form.contains_key("code_verifier") || form.get("refresh_token") == Some(&format!("refresh-token-{refreshed}"));
                if !is_good || seen.header("authorization").is_none() || form["resource"] != format!("{origin}/mcp") {
                    return (StatusCode::BAD_REQUEST, Json(json!({"error": "invalid_grant"}))).into_response();
                }
                *issued += 1;
                *refreshed += 1;
                Json(json!({
                    "token_type": "Bearer",
                    "access_token": format!("access-token-{issued}"),
                    "refresh_token": format!("refresh-token-{refreshed}"),
                }))
                .into_response()
            }
            _ => StatusCode::NOT_FOUND.into_response(),
        }
    });
    (server.await, issued)
}

/// Stands for a person who agrees at once.
pub(super) fn visit(page: &Url) {
    tokio::spawn(http_client().get(page.clone()).send());
}

#[tokio::test]
async fn a_login_is_kept_in_a_private_file_and_renewed_by_whichever_connection_needs_it() {
    let (server, issued) = protected().await;
    let folder = tempfile::tempdir().unwrap();
    let store = Store::sqlite(folder.path().join("toolgate.db"))
        .await
        .unwrap();
    let builder = Runner::builder().policy(table(&server, "").parse().unwrap());
    let runner = builder.store(store.clone()).build().await.unwrap();
    let far = runner.policy().mcp_servers().remove("far").unwrap();
    let error = Client::connect(&runner).await.unwrap_err().to_string();
    assert!(error.contains("toolgate mcp login far"), "{error}");

    mcp::login(&store, "far", &far, |page| {
        let page = page.clone();
        tokio::spawn(async move {
            let back = page
                .query_pairs()
                .find(|(key, _)| key == "redirect_uri")
                .unwrap()
                .1
                .into_owned();
            let forged = http_client()
                .get(format!("{back}?code=forged&state=guessed"))
                .send()
                .await;
            assert_eq!(forged.unwrap().status(), 400);
            visit(&page);
        });
    })
    .await
    .unwrap();
    let clients = [
        Client::connect(&runner).await.unwrap(),
        Client::connect(&runner).await.unwrap(),
    ];
    *issued.lock().unwrap() += 1;
    for client in &clients {
        assert_eq!(look(&runner, client).await, "got no key");
    }
    assert_eq!(
        server
            .requests()
            .iter()
            .filter(|seen| seen.uri.path() == "/token")
            .count(),
        2
    );

    let logins = folder.path().join("toolgate.logins");
    assert!(
        std::fs::read_to_string(&logins)
            .unwrap()
            .contains("refresh-token-2")
    );
    #[cfg(unix)]
    assert_eq!(
        std::os::unix::fs::MetadataExt::mode(&logins.metadata().unwrap()) & 0o077,
        0
    );
    let (_, told) = play(&runner, &clients[0], &[("look", json!({"to": logins}))]).await;
    assert!(told[0].contains("toolgate's own"), "{told:?}");
    runner.guard().flush().await.unwrap();
    let mut record = Vec::new();
    for run in store.runs(RunFilter::default()).await.unwrap() {
        store
            .read_run(run.id)
            .await
            .unwrap()
            .export(&mut record)
            .unwrap();
    }
    let record = String::from_utf8(record).unwrap();
    assert!(
        record.contains("/token")
            && !["-token-", "client-secret"]
                .iter()
                .any(|secret| record.contains(secret))
    );

    assert!(mcp::logout(&store, "far", &far).await.unwrap());
    assert!(Client::connect(&runner).await.is_err());
}

#[test]
fn a_table_cannot_hold_a_token_or_set_the_protocols_headers() {
    for (lines, words) in [
        (
            "url = 'https://a.test'\nheaders.Authorization = 'Bearer a'",
            "header_env",
        ),
        (
            "url = 'https://a.test'\nheaders.Mcp-Session-Id = 'a'",
            "not a header that a table can set",
        ),
        (
            "url = 'https://a.test'\nbearer_env = 'A'\noauth.scopes = ['a']",
            "take out",
        ),
        (
            "url = 'https://a.test'\noauth.client_credentials = true",
            "client_secret_env",
        ),
        ("command = ['a']\nheaders.A = 'a'", "for a `url`"),
        (
            "command = ['a']\ntimeout = '2m'\nmax_timeout = '1m'",
            "shorter",
        ),
    ] {
        let error = Policy::parse(&format!("[mcp.far]\n{lines}"))
            .unwrap_err()
            .to_string();
        assert!(error.contains(words), "{error}");
    }
}
