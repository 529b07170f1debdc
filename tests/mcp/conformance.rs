//! The official conformance suite, against the client, the server and the proxy. `docs/mcp.md` says what is left out.

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, Method};
use toolgate::mcp::Server;
use toolgate::prelude::*;
use toolgate::{Tool, ToolSpec};

use super::peer::{PIXEL, Peer, image, text};
use super::wire::{Wire, hello};
use super::{ALLOW_READS, TOKEN, http_client, peers, runner};

/// Runs one scenario, which must make a check and pass all that it makes.
async fn try_scenario(scenario: &str, args: &[&str]) -> Result<(), String> {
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
    if output.status.success() && is_clean {
        Ok(())
    } else {
        Err(format!("{scenario}: {report}"))
    }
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
        if let Err(report) = try_scenario(scenario, &["server", "--url", &url]).await {
            panic!("{report}");
        }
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
        .concat()
        + "tools.'resources/read'.side_effects = []\ntools.'prompts/get'.side_effects = []";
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

#[tokio::test]
#[ignore = "needs the MCP peers"]
async fn the_proxy_passes_on_progress_and_questions() {
    let command = json!([
        peers().join("python/bin/python"),
        concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/mcp/conformance_server.py"
        )
    ]);
    let tools = [
        "tool_with_progress",
        "elicitation",
        "elicitation_sep1034_defaults",
        "elicitation_sep1330_enums",
    ];
    let labels = tools
        .map(|tool| format!("tools.test_{tool}.side_effects = []\n"))
        .concat();
    let (runner, _) = runner(&format!(
        "[mcp.peer]\ncommand = {command}\n{labels}{ALLOW_READS}"
    ))
    .await;
    let proxy = Server::gateway(&runner, runner.policy().mcp_servers())
        .await
        .unwrap();
    let scenarios = [
        "tools-call-with-progress",
        "tools-call-elicitation",
        "elicitation-sep1034-defaults",
        "elicitation-sep1330-enums",
    ];
    server_passes(proxy, &scenarios).await;
}

/// The suite starts a client by a command, and that command is this test again, with the server's URL added.
#[tokio::test]
#[ignore = "needs the MCP peers"]
async fn the_client_conforms() {
    if let Some(url) = std::env::args().find(|arg| arg.starts_with("http://")) {
        return act_as_the_client(&url, &std::env::var("MCP_CONFORMANCE_SCENARIO").unwrap()).await;
    }
    let auth = [
        "metadata-default",
        "metadata-var1",
        "metadata-var2",
        "metadata-var3",
        "basic-cimd",
        "scope-from-www-authenticate",
        "scope-from-scopes-supported",
        "scope-omitted-when-undefined",
        "scope-step-up",
        "scope-retry-limit",
        "token-endpoint-auth-basic",
        "token-endpoint-auth-post",
        "token-endpoint-auth-none",
        "pre-registration",
        "2025-03-26-oauth-metadata-backcompat",
        "2025-03-26-oauth-endpoint-fallback",
        "resource-mismatch",
        "offline-access-scope",
        "offline-access-not-supported",
        "client-credentials-basic",
    ];
    let others = [
        "initialize",
        "tools_call",
        "elicitation-sep1034-client-defaults",
    ]
    .map(String::from);
    let this = std::env::current_exe().unwrap();
    let command = format!(
        "{} --ignored --exact mcp::conformance::the_client_conforms",
        this.display()
    );
    let mut failures = Vec::new();
    for scenario in others
        .into_iter()
        .chain(auth.map(|name| format!("auth/{name}")))
    {
        failures.extend(
            try_scenario(&scenario, &["client", "--command", &command])
                .await
                .err(),
        );
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// What a person would do: use the server through the proxy, and sign in when they are told to.
async fn act_as_the_client(url: &str, scenario: &str) {
    const SECRET: &str = "SUITE_CLIENT_SECRET";
    let context: Value =
        std::env::var("MCP_CONFORMANCE_CONTEXT").map_or(Value::Null, |text| text.parse().unwrap());
    if let (Some(secret), None) = (context["client_secret"].as_str(), std::env::var_os(SECRET)) {
        // A table takes a secret only from a variable, and a process cannot safely set its own.
        let mut again = tokio::process::Command::new(std::env::current_exe().unwrap());
        return assert!(
            again
                .args(std::env::args().skip(1))
                .env(SECRET, secret)
                .status()
                .await
                .unwrap()
                .success()
        );
    }
    let oauth = match context.get("client_id") {
        Some(id) => format!(
            "client_id = {id}, client_secret_env = '{SECRET}', client_credentials = {}",
            scenario.contains("credentials")
        ),
        None => {
            "client_metadata_url = 'https://conformance-test.local/client-metadata.json'".into()
        }
    };
    let tools = [
        "add_numbers",
        "test-tool",
        "test_client_elicitation_defaults",
    ];
    let labels = tools
        .map(|tool| format!("tools.{tool}.side_effects = []\n"))
        .concat();
    let policy =
        format!("[mcp.suite]\nurl = '{url}'\noauth = {{ {oauth} }}\n{labels}{ALLOW_READS}");
    let folder = tempfile::tempdir().unwrap();
    let store = Store::sqlite(folder.path().join("toolgate.db"))
        .await
        .unwrap();
    let guard = Guard::builder()
        .policy(policy.parse().unwrap())
        .store(store.clone())
        .build()
        .await
        .unwrap();
    let table = guard.policy().mcp_servers().remove("suite").unwrap();

    for _ in 0..3 {
        let Err(problem) = call_each_tool(&guard).await else {
            return;
        };
        assert!(problem.contains("toolgate mcp login suite"), "{problem}");
        let login = toolgate::mcp::login(&store, "suite", &table, super::remote::visit).await;
        if scenario == "auth/resource-mismatch" {
            return assert!(login.is_err());
        }
        login.unwrap();
    }
    assert_eq!(scenario, "auth/scope-retry-limit");
}

async fn call_each_tool(guard: &Guard) -> Result<(), String> {
    let mut wire = Wire::open(
        Server::gateway(guard, guard.policy().mcp_servers())
            .await
            .unwrap(),
    );
    let mut greeting = hello();
    greeting["capabilities"]["elicitation"] = json!({});
    wire.send("initialize", greeting).await;
    if let Some(error) = wire.response().await.get("error") {
        return Err(error.to_string());
    }
    for tool in wire.tool_names().await {
        wire.send_call(&tool, json!({"a": 2, "b": 3})).await;
        let mut message = wire.next().await;
        if message["method"] == "elicitation/create" {
            // The user accepts the form as it is filled in.
            let fields = message["params"]["requestedSchema"]["properties"]
                .as_object()
                .unwrap();
            let content: Value = fields
                .iter()
                .map(|(name, field)| (name.clone(), field["default"].clone()))
                .collect();
            wire.write(json!({"jsonrpc": "2.0", "id": message["id"], "result": {"action": "accept", "content": content}})).await;
            message = wire.next().await;
        }
        if message["result"]["isError"] == true {
            return Err(message.to_string());
        }
    }
    wire.hang_up().await;
    Ok(())
}
