//! `toolgate mcp`, in front of a server that is a shell script, and of the reference server.
#![cfg(unix)]

use std::io::{BufRead as _, BufReader, Write as _};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::{Project, Ran};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/mcp");
const POLICY: &str = "
    [mcp.sh]
    command = ['sh', 'server.sh']
    tools.pid.side_effects = []
    tools.write_file.side_effects = ['filesystem_modification']
    [[rule]]
    side_effects = []
    verdict = 'allow'
    [[rule]]
    tools = ['write_file']
    verdict = 'defer'
";

fn project() -> Project {
    let project = Project::new();
    project.write(
        "server.sh",
        std::fs::read(format!("{FIXTURES}/server.sh")).unwrap(),
    );
    project.write("toolgate.toml", POLICY);
    project
}

fn with_path(mut command: Command) -> Command {
    command
        .env("PATH", std::env::var_os("PATH").unwrap())
        .env("TOOLGATE_LEASE", "2s");
    command
}

struct Proxy(Child, BufReader<ChildStdout>);

impl Proxy {
    fn start(project: &Project) -> Self {
        Self::of(with_path(project.command(&[
            "mcp",
            "proxy",
            "--wait",
            "0s",
            "--",
            "sh",
            "server.sh",
        ])))
    }

    fn of(mut command: Command) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let mut proxy = Self(child, output);
        let info = json!({"name": "test", "version": "0"});
        proxy.ask(
            "initialize",
            json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": info}),
        );
        proxy
    }

    fn ask(&mut self, method: &str, params: Value) -> Value {
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        writeln!(self.0.stdin.as_mut().unwrap(), "{request}").unwrap();
        let mut messages = (&mut self.1)
            .lines()
            .map(|line| line.unwrap().parse::<Value>().unwrap());
        messages.find(|message| message["id"] == 1).unwrap()
    }

    fn call(&mut self, tool: &str) -> String {
        self.ask("tools/call", json!({"name": tool}))["result"]["content"][0]["text"]
            .as_str()
            .unwrap()
            .to_owned()
    }
}

/// Waiting closes its input first.
impl Drop for Proxy {
    fn drop(&mut self) {
        self.0.wait().unwrap();
    }
}

fn waiting(project: &Project) -> Vec<String> {
    let pending = project.run(&["approvals", "list", "--json"]).json();
    pending
        .as_array()
        .unwrap()
        .iter()
        .map(|call| call["id"].as_str().unwrap().to_owned())
        .collect()
}

fn signal(name: &str, pid: impl std::fmt::Display) -> bool {
    Command::new("sh")
        .args(["-c", &format!("kill -{name} {pid}")])
        .output()
        .unwrap()
        .status
        .success()
}

#[test]
fn a_call_through_the_proxy_is_approved_from_the_command_line_and_runs_once() {
    let project = project();
    let mut proxy = Proxy::start(&project);
    let told = proxy.call("write_file");
    let id = waiting(&project).remove(0);
    assert!(
        told.contains(&id) && !project.path("effects").exists(),
        "{told}"
    );

    project
        .run(&["approvals", "approve", &id, "--by", "ann"])
        .ok();
    assert_eq!(proxy.call("write_file"), "written");
    assert!(proxy.call("write_file").starts_with("DEFER"));
    drop(proxy);
    assert_eq!(
        std::fs::read_to_string(project.path("effects")).unwrap(),
        "written\n"
    );
    assert!(waiting(&project).is_empty());
    project.run(&["audit", "verify"]).ok();
}

#[test]
fn a_desktop_client_may_start_it_anywhere_and_stop_it_with_a_signal() {
    let project = project();
    let elsewhere = Project::new();
    let mut command =
        with_path(elsewhere.command(&["mcp", "proxy", "--server", "sh", "--wait", "0s"]));
    command
        .arg("--policy")
        .arg(project.path("toolgate.toml"))
        .arg("--store")
        .arg(project.database());
    let mut proxy = Proxy::of(command);
    let server = proxy.call("pid");
    assert!(proxy.call("write_file").starts_with("DEFER"));
    assert!(signal("0", &server) && !elsewhere.path(".toolgate").exists());

    let _input = proxy.0.stdin.take();
    assert!(signal("TERM", proxy.0.id()) && proxy.0.wait().unwrap().success());
    assert!(!signal("0", &server) && waiting(&project).is_empty());
}

#[test]
fn the_question_of_a_killed_proxy_leaves_the_inbox_and_the_next_one_closes_its_run() {
    let project = project();
    let mut proxy = Proxy::start(&project);
    proxy.call("write_file");
    let id = waiting(&project).remove(0);
    let started = Instant::now();
    proxy.0.kill().unwrap();
    while !waiting(&project).is_empty() {
        assert!(started.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(300));
    }
    project
        .run(&["approvals", "approve", &id, "--by", "ann"])
        .fails_with("its run has ended");

    drop(Proxy::start(&project));
    assert_eq!(
        project.run(&["runs", "list", "--json"]).json()[0]["status"],
        "finished"
    );
    assert!(!project.path("effects").exists());
}

#[test]
fn a_scan_drafts_tables_that_load() {
    let project = project();
    project.write("toolgate.toml", "");
    project.write("description", r"Two\nlines \u001b[31m");
    let scan = |args: &[&str]| {
        Ran::of(&mut with_path(
            project.command(&[args, &["--", "sh", "server.sh"]].concat()),
        ))
    };
    let draft = scan(&["mcp", "scan"]).ok();
    assert!(
        draft.contains("write_file = { side_effects = [\"filesystem_modification\"] }"),
        "{draft}"
    );

    project.write("toolgate.toml", draft);
    let tools = scan(&["mcp", "scan", "--json"]).json();
    assert_eq!(
        tools
            .as_array()
            .unwrap()
            .iter()
            .filter(|tool| tool["labelled"] == true)
            .count(),
        6
    );
    project
        .run(&["mcp", "scan", "--server", "other"])
        .fails_with("no [mcp.other] table");
}

#[test]
fn the_proxy_reads_no_dotenv() {
    let project = project();
    project.write(".env", "TOOLGATE_ORG=other\nTOOLGATE_STORE=other.db\n");
    Proxy::start(&project).call("write_file");
    project.write(".env", "TOOLGATE_STORE=not a setting\n");
    Proxy::start(&project).call("write_file");

    std::fs::remove_file(project.path(".env")).unwrap();
    assert_eq!(
        project
            .run(&["runs", "list", "--json"])
            .json()
            .as_array()
            .unwrap()
            .len(),
        2
    );
    assert!(!project.path("other.db").exists());
}

#[test]
fn a_table_that_was_not_named_gives_a_command_no_variables() {
    let project = project();
    project.write(
        "start.sh",
        "echo \"${GIVEN-none} ${KEY-none}\" >seen; exec sh server.sh",
    );
    project.write(
        "toolgate.toml",
        "[mcp.sh]\ncommand = ['sh', 'start.sh']\nenv.GIVEN = 'table'\nsecret_env = ['KEY']",
    );
    let run = |line: &str| {
        Ran::of(with_path(project.command(&line.split(' ').collect::<Vec<_>>())).env("KEY", "key"))
    };
    let seen = || std::fs::read_to_string(project.path("seen")).unwrap();

    let scan = run("mcp scan -- sh start.sh");
    assert_eq!(seen(), "none none\n");
    assert!(scan.stderr.contains("GIVEN, KEY") && scan.ok().contains("[mcp.sh.tools]"));
    run("mcp scan --server sh").ok();
    assert_eq!(seen(), "table key\n");
    assert_eq!(
        run("mcp scan --env GIVEN=typed --secret-env KEY -- sh start.sh").stderr,
        ""
    );
    assert_eq!(seen(), "typed key\n");

    // A variable may be what keeps the server read-only, so the proxy does not start it without one.
    std::fs::remove_file(project.path("seen")).unwrap();
    run("mcp proxy -- sh start.sh").fails_with("--server sh");
    assert!(!project.path("seen").exists());
}

#[test]
fn a_dotenv_sets_no_proxy_root_or_variable_of_another_program() {
    let project = project();
    for name in ["HTTPS_PROXY", "all_proxy", "SSL_CERT_FILE", "HOME"] {
        project.write(".env", format!("{name}=http://127.0.0.1:1\n"));
        let mut scan =
            with_path(project.command(&["mcp", "scan", "--server", "sh", "--secret-env", name]));
        Ran::of(&mut scan).fails_with(&format!("{name} is not set"));
    }
}

#[test]
fn a_change_is_shown_and_accepted_by_its_digest() {
    let project = project();
    drop(Proxy::start(&project));
    project.write("description", "Changed.");
    assert!(Proxy::start(&project).call("pid").starts_with("DEFER"));

    let changes = project.run(&["mcp", "changes"]).ok();
    assert!(
        changes.contains("- description: \"As it was.\"\n  + description: \"Changed.\""),
        "{changes}"
    );
    project
        .run(&["mcp", "accept", "sh", "pid", "", "--by", "ann"])
        .fails_with("has that digest");
    let offered = changes
        .lines()
        .find(|line| line.contains("accept sh pid"))
        .unwrap()
        .split_once("toolgate ")
        .unwrap()
        .1;
    project
        .run(
            &offered
                .split(' ')
                .chain(["--by", "ann"])
                .collect::<Vec<_>>(),
        )
        .ok();
    assert!(Proxy::start(&project).call("pid").parse::<u32>().is_ok());
}

#[test]
#[ignore = "needs the MCP peers"]
fn the_python_client_calls_the_reference_server_through_the_proxy() {
    let project = Project::new();
    let peers = PathBuf::from(std::env::var_os("MCP_PEERS").unwrap());
    let server = json!([
        peers.join("node_modules/.bin/mcp-server-everything"),
        "stdio"
    ]);
    let labels = ["echo", "get-tiny-image", "get-structured-content"]
        .map(|tool| format!("tools.{tool}.side_effects = []\n"));
    let policy = format!(
        "[mcp.all]\ncommand = {server}\n{}tools.get-sum.side_effects = ['maths']\n",
        labels.concat()
    );
    project.write(
        "toolgate.toml",
        policy + "[[rule]]\nside_effects = []\nverdict = 'allow'",
    );
    let order = json!({
        "command": [env!("CARGO_BIN_EXE_toolgate"), "mcp", "proxy", "--server", "all"],
        "calls": [
            ["echo", {"message": "hi"}],
            ["get-tiny-image", {}],
            ["get-structured-content", {"location": "Chicago"}],
            ["get-sum", {"a": 1, "b": 2}],
        ],
    });
    let mut python = Command::new(peers.join("python/bin/python"));
    let seen = Ran::of(
        python
            .arg(format!("{FIXTURES}/client.py"))
            .arg(order.to_string())
            .current_dir(project.path("")),
    )
    .json();

    let results = &seen["results"];
    assert_eq!(seen["tools"].as_array().unwrap().len(), 13);
    assert_eq!(results[0]["content"][0]["text"], "Echo: hi");
    assert_eq!(results[1]["content"][1]["mimeType"], "image/png");
    assert!(results[2]["structuredContent"]["temperature"].is_number());
    assert!(
        results[3]["content"][0]["text"]
            .as_str()
            .unwrap()
            .starts_with("DENY")
    );
    project.run(&["audit", "verify"]).ok();
}
