//! Sends the same requests to real servers, directly and through the proxy, and compares the text at both ends.

use std::collections::BTreeMap;
use std::io::{BufRead as _, BufReader, Write as _};
use std::process::{Command, Stdio};

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::real::peers;
use super::{FIXTURES, with_path};
use crate::support::Project;

const STATELESS: &str = r#""_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{},"io.modelcontextprotocol/clientInfo":{"name":"test","version":"0"}}"#;

type Members = BTreeMap<String, Box<RawValue>>;

/// A method, and the text of its parameters.
type Request = (&'static str, String);

fn call(tool: &str, arguments: &str) -> Request {
    (
        "tools/call",
        format!(r#"{{"name":"{tool}","arguments":{arguments}}}"#),
    )
}

fn plain(method: &'static str, params: &str) -> Request {
    (method, params.to_owned())
}

fn member(object: &str, key: &str) -> Option<String> {
    let members: Members = serde_json::from_str(object).unwrap();
    members.get(key).map(|value| value.get().to_owned())
}

/// What one way of reaching a server came to.
#[derive(Debug, PartialEq)]
struct Transcript {
    /// The definitions of its tools.
    tools: String,
    /// The method and parameters of each request that the server received.
    received: Vec<(String, String)>,
    /// Each result and error that the client got, and the progress before them.
    got: Vec<String>,
}

fn converse(project: &Project, mut command: Command, requests: &[Request]) -> Transcript {
    // Both ways begin with the same files, in the same place.
    let _ = std::fs::remove_dir_all(project.path("data"));
    std::fs::create_dir(project.path("data")).unwrap();
    project.write("data/notes.txt", "Zoë's notes\n");
    project.write("received", "");
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let mut input = child.stdin.take().unwrap();
    let mut output = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut ask = |method: &str, params: &str| {
        writeln!(
            input,
            r#"{{"jsonrpc":"2.0","id":1,"method":"{method}","params":{params}}}"#
        )
        .unwrap();
        let mut got = Vec::new();
        loop {
            let line = output.next().unwrap().unwrap();
            match member(&line, "method").as_deref() {
                Some(r#""notifications/progress""#) => got.extend(member(&line, "params")),
                Some(_) => {}
                None => {
                    got.extend(member(&line, "result").or_else(|| member(&line, "error")));
                    if method == "initialize" {
                        writeln!(
                            input,
                            r#"{{"jsonrpc":"2.0","method":"notifications/initialized"}}"#
                        )
                        .unwrap();
                    }
                    return got;
                }
            }
        }
    };
    let is_stateless = requests[0].1.contains(STATELESS);
    let listed = if is_stateless {
        ask("tools/list", &format!("{{{STATELESS}}}"))
    } else {
        ask(
            "initialize",
            r#"{"protocolVersion":"2025-11-25","capabilities":{},"clientInfo":{"name":"test","version":"0"}}"#,
        );
        ask("tools/list", "{}")
    };
    let got = requests
        .iter()
        .flat_map(|(method, params)| ask(method, params))
        .collect();
    drop(input);
    child.wait().unwrap();

    let mut received = Vec::new();
    for line in std::fs::read_to_string(project.path("received"))
        .unwrap()
        .lines()
    {
        let method = member(line, "method").unwrap_or_default();
        if requests
            .iter()
            .any(|(asked, _)| method.trim_matches('"') == *asked)
        {
            received.push((method, member(line, "params").unwrap()));
        }
    }
    Transcript {
        tools: member(&listed[0], "tools").unwrap(),
        received,
        got,
    }
}

/// `server` is a line for the shell. Returns what the client got.
fn is_the_same(project: &Project, server: &str, requests: &[Request]) -> Vec<String> {
    let line = format!("tee received | {server}");
    let mut shell = Command::new("sh");
    shell
        .args(["-c", &line])
        .env_clear()
        .current_dir(project.path(""));
    let direct = converse(project, with_path(shell), requests);

    // A tool that a server calls a read is labelled as one, so the proxy has no hint to correct.
    let mut policy = format!(
        "default = 'allow'\n[mcp.real]\ncommand = {}\n",
        json!(["sh", "-c", line])
    );
    let tools: Vec<Value> = serde_json::from_str(&direct.tools).unwrap();
    for tool in tools.iter().chain(&[
        json!({"name": "resources/read"}),
        json!({"name": "prompts/get"}),
    ]) {
        let is_read =
            tool["annotations"]["readOnlyHint"] == true || tool.get("inputSchema").is_none();
        let effects = if is_read { "[]" } else { "['writing']" };
        policy += &format!("tools.{}.side_effects = {effects}\n", tool["name"]);
    }
    project.write("toolgate.toml", policy);
    let proxied = converse(
        project,
        with_path(project.command(&["mcp", "proxy"])),
        requests,
    );

    assert_eq!(direct.received.len(), requests.len());
    assert_eq!(direct.received, proxied.received);
    assert_eq!(direct.got, proxied.got);
    assert_eq!(direct.tools, proxied.tools);
    proxied.got
}

fn program(name: &str) -> String {
    peers()
        .join("node_modules/.bin")
        .join(name)
        .display()
        .to_string()
}

#[test]
#[ignore = "needs the MCP peers"]
fn everything() {
    let long = r#"{"name":"trigger-long-running-operation","arguments":{"duration":0.3,"steps":3},"_meta":{"progressToken":"p"}}"#;
    let requests = [
        call("echo", r#"{"message":"Zo\u00eb 😀"}"#),
        call("get-sum", r#"{"b":1.10,"a":100000000000000000001}"#),
        call("get-tiny-image", "{}"),
        call("get-annotated-message", r#"{"messageType":"error"}"#),
        call("get-structured-content", r#"{"location":"Chicago"}"#),
        call("get-resource-links", "{}"),
        plain("tools/call", long),
        plain("resources/list", "{}"),
        plain("resources/templates/list", "{}"),
        plain(
            "resources/read",
            r#"{"uri":"demo://resource/static/document/architecture.md"}"#,
        ),
        plain("resources/read", r#"{"uri":"demo://no/such"}"#),
        plain("prompts/list", "{}"),
        plain(
            "prompts/get",
            r#"{"name":"args-prompt","arguments":{"state":"B","city":"A"}}"#,
        ),
        plain(
            "completion/complete",
            r#"{"ref":{"type":"ref/prompt","name":"completable-prompt"},"argument":{"name":"department","value":"E"}}"#,
        ),
    ];
    let got = is_the_same(
        &Project::new(),
        &(program("mcp-server-everything") + " stdio"),
        &requests,
    );
    assert_eq!(got.len(), requests.len() + 3);
}

#[test]
#[ignore = "needs the MCP peers"]
fn filesystem() {
    let project = Project::new();
    let path = |name: &str| json!(project.path("data").join(name));
    let notes = path("notes.txt");
    let requests = [
        call(
            "edit_file",
            &format!(r#"{{"path":{notes},"edits":[{{"oldText":"notes","newText":"list"}}]}}"#),
        ),
        call("read_text_file", &format!(r#"{{"path":{notes}}}"#)),
        call(
            "read_text_file",
            &format!(r#"{{"path":{}}}"#, path("missing")),
        ),
        call(
            "write_file",
            &format!(r#"{{"path":{},"content":"a\nb"}}"#, path("new.txt")),
        ),
        call("directory_tree", &format!(r#"{{"path":{}}}"#, path(""))),
    ];
    let got = is_the_same(
        &project,
        &(program("mcp-server-filesystem") + " data"),
        &requests,
    );
    assert!(
        got[1].contains("Zoë's list") && got[2].contains(r#""isError":true"#),
        "{got:?}"
    );
}

#[test]
#[ignore = "needs the MCP peers"]
fn memory() {
    let requests = [
        call(
            "create_entities",
            r#"{"entities":[{"observations":["likes tea"],"name":"Ann","entityType":"person"}]}"#,
        ),
        call(
            "add_observations",
            r#"{"observations":[{"entityName":"Nobody","contents":["x"]}]}"#,
        ),
        plain(
            "tools/call",
            r#"{"name":"search_nodes","arguments":{"query":"tea"}}"#,
        ),
    ];
    let server = format!(
        "MEMORY_FILE_PATH=$PWD/data/graph {}",
        program("mcp-server-memory")
    );
    assert!(is_the_same(&Project::new(), &server, &requests)[2].contains("likes tea"));
}

#[test]
#[ignore = "needs the MCP peers"]
fn sequential_thinking() {
    let thought =
        r#"{"totalThoughts":2.0,"thought":"First.","nextThoughtNeeded":true,"thoughtNumber":1}"#;
    let got = is_the_same(
        &Project::new(),
        &program("mcp-server-sequential-thinking"),
        &[call("sequentialthinking", thought)],
    );
    assert!(got[0].contains("thoughtHistoryLength"), "{got:?}");
}

/// Its API is a stand-in on loopback, which answers with the body that it got.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the MCP peers"]
async fn notion() {
    let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let api = format!("http://{}", socket.local_addr().unwrap());
    let echo = async |body: String| axum::Json(json!({"received": body}));
    tokio::spawn(axum::serve(socket, axum::Router::new().fallback(echo)).into_future());
    let requests = [
        call(
            "API-update-a-block",
            r#"{"block_id":"b1","type":{"paragraph":{"z":1,"a":2}}}"#,
        ),
        call(
            "API-post-search",
            r#"{"sort":{"timestamp":"last_edited_time","direction":"ascending"}}"#,
        ),
    ];
    let server = format!(
        "BASE_URL={api} NOTION_TOKEN=none {}",
        program("notion-mcp-server")
    );
    let got = tokio::task::block_in_place(|| is_the_same(&Project::new(), &server, &requests));
    assert!(
        got[0].contains("paragraph") && !got[0].contains("archived"),
        "{got:?}"
    );
}

#[test]
#[ignore = "needs the MCP peers"]
fn the_python_sdk_in_either_version() {
    let server = format!(
        "{} {FIXTURES}/bank.py",
        peers().join("python/bin/python").display()
    );
    let mut requests = [
        call(
            "find",
            r#"{"sort":{"year":-1,"author":1},"account":100000000000000000001}"#,
        ),
        call("pay", r#"{"to":"ann","amount":5}"#),
    ];
    for _ in ["with a handshake", "stateless"] {
        let got = is_the_same(&Project::new(), &server, &requests);
        assert!(
            got[0].contains(r#""sorted_by":["year","author"],"account":100000000000000000001"#),
            "{got:?}"
        );
        for (_, params) in &mut requests {
            params.insert_str(params.len() - 1, &format!(",{STATELESS}"));
        }
    }
}
