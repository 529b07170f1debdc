//! The official conformance suite, against the client, the server and the proxy. `docs/mcp.md` says what is left out.

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, Method};
use toolgate::mcp::{Client, Server};
use toolgate::prelude::*;
use toolgate::{Tool, ToolSpec};

use super::peer::{PIXEL, Peer, image, text};
use super::{ALLOW_READS, TOKEN, http_client, peers, play, runner};

/// Runs one scenario, which must make a check and pass all that it makes.
async fn passes(scenario: &str, args: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    let mut suite = tokio::process::Command::new("node");
    suite
        .args([
            "-r",
            concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mcp/loopback.cjs"),
        ])
        .current_dir(&folder);
    suite
        .arg(peers().join("node_modules/.bin/conformance"))
        .args(args)
        .args(["--scenario", scenario]);
    let output = suite.output().await.unwrap();
    let report = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    let is_clean = report.contains(", 0 failed, 0 warnings") && !report.contains("Passed: 0/");
    assert!(output.status.success() && is_clean, "{scenario}: {report}");
}

/// The suite has no way to send a token, so it goes through a relay that adds one and changes nothing else.
async fn server_passes(server: Server, scenarios: &[&str]) {
    let listener = server.listen(0, TOKEN).await.unwrap();
    let url = listener.url();
    let http = http_client();
    tokio::spawn(listener.serve());
    let relay = move |method: Method, headers: HeaderMap, body: Bytes| async move {
        let reply = http
            .request(method, url)
            .headers(headers)
            .bearer_auth(TOKEN)
            .body(body)
            .send()
            .await
            .unwrap();
        axum::http::Response::from(reply).map(Body::new)
    };
    let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/mcp", socket.local_addr().unwrap());
    tokio::spawn(axum::serve(socket, axum::Router::new().fallback(relay)).into_future());
    for scenario in scenarios {
        passes(scenario, &["server", "--url", &url]).await;
    }
}

/// Say something.
#[function_tool(side_effects = [])]
fn test_simple_text() -> &'static str {
    "This is a simple text response for testing."
}

/// Fail.
#[function_tool(side_effects = [])]
fn test_error_handling() -> Result<(), &'static str> {
    Err("This tool intentionally returns an error for testing")
}

#[tokio::test]
#[ignore = "needs the MCP peers"]
async fn the_server_conforms() {
    let schema = json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "$defs": {"address": {"type": "object"}},
        "properties": {"address": {"$ref": "#/$defs/address"}},
        "additionalProperties": false,
    });
    let spec = ToolSpec::new("json_schema_2020_12_tool", "Echo an address.", schema, &[]);
    let tools = tools![test_simple_text, test_error_handling]
        .and(Tool::new(spec, async |args| anyhow::Ok(args)).unwrap());
    let server = Server::new(&runner(ALLOW_READS).await.0, "own", tools)
        .await
        .unwrap();
    let scenarios = [
        "server-initialize",
        "ping",
        "tools-list",
        "tools-call-simple-text",
        "tools-call-error",
        "json-schema-2020-12",
        "server-sse-multiple-streams",
        "dns-rebinding-protection",
    ];
    server_passes(server, &scenarios).await;
}

/// What the suite expects of the server behind the proxy.
fn fixture(method: &str, params: &Value) -> Option<Value> {
    let embedded = json!({"type": "resource", "resource": {"uri": "test://a", "mimeType": "text/plain", "text": "a"}});
    let mixed = [text(&params["arguments"]), image(), embedded];
    let uri = &params["uri"];
    Some(match method {
        "tools/call" if params["name"] == "test_audio_content" => {
            json!({"content": [{"type": "audio", "mimeType": "audio/wav", "data": "AAAA"}]})
        }
        "tools/call" => json!({"content": mixed}),
        "resources/list" => {
            json!({"resources": [{"uri": "test://static-text", "name": "text", "description": "Text."}]})
        }
        "resources/read" if uri == "test://static-binary" => {
            json!({"contents": [{"uri": uri, "mimeType": "image/png", "blob": PIXEL}]})
        }
        "resources/read" => {
            json!({"contents": [{"uri": uri, "mimeType": "text/plain", "text": uri}]})
        }
        "prompts/list" => {
            json!({"prompts": [{"name": "test_simple_prompt", "description": "A prompt."}]})
        }
        "prompts/get" => {
            json!({"messages": mixed.map(|content| json!({"role": "user", "content": content}))})
        }
        "completion/complete" => json!({"completion": {"values": ["paris"]}}),
        _ => json!({}),
    })
}

#[tokio::test]
#[ignore = "needs the MCP peers"]
async fn the_proxy_conforms() {
    let tools = [
        "test_image_content",
        "test_audio_content",
        "test_embedded_resource",
        "test_multiple_content_types",
    ];
    let peer = Peer::answering(&tools, fixture).await;
    let labels = tools
        .map(|tool| format!("tools.{tool}.side_effects = []\n"))
        .concat();
    let (runner, _) = runner(&(peer.table("peer", &labels) + ALLOW_READS)).await;
    let proxy = Server::proxy(
        &runner,
        "peer",
        runner.policy().mcp_servers().remove("peer").unwrap(),
    )
    .await
    .unwrap();
    let scenarios = [
        "tools-call-image",
        "tools-call-audio",
        "tools-call-embedded-resource",
        "tools-call-mixed-content",
        "completion-complete",
        "resources-list",
        "resources-read-text",
        "resources-read-binary",
        "resources-templates-read",
        "prompts-list",
        "prompts-get-simple",
        "prompts-get-with-args",
        "prompts-get-embedded-resource",
        "prompts-get-with-image",
    ];
    server_passes(proxy, &scenarios).await;
}

/// The suite starts a client by a command, and that command is this test again, with the server's URL added.
#[tokio::test]
#[ignore = "needs the MCP peers"]
async fn the_client_conforms() {
    let Some(url) = std::env::args().find(|arg| arg.starts_with("http://")) else {
        let this = std::env::current_exe().unwrap();
        let command = format!(
            "{} --ignored --exact mcp::conformance::the_client_conforms",
            this.display()
        );
        for scenario in ["initialize", "tools_call"] {
            passes(scenario, &["client", "--command", &command]).await;
        }
        return;
    };
    let labels = "tools.add_numbers.side_effects = []\ntools.test_reconnection.side_effects = []";
    let (runner, _) = runner(&format!(
        "[mcp.suite]\nurl = '{url}'\n{labels}\n{ALLOW_READS}"
    ))
    .await;
    let client = Client::connect(&runner).await.unwrap();
    for tool in client.tools().unwrap().definitions().unwrap() {
        let (_, told) = play(
            &runner,
            &client,
            &[(&tool.spec().name, json!({"a": 2, "b": 3}))],
        )
        .await;
        assert!(!told[0].starts_with("Error"), "{told:?}");
    }
    client.close().await;
}
