//! `toolgate mcp`, in front of a server that is a shell script.
#![cfg(unix)]

mod differential;
mod import;
mod real;

use std::io::{BufRead as _, BufReader, Write as _};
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

    fn send(&mut self, method: &str, params: Value) {
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        writeln!(self.0.stdin.as_mut().unwrap(), "{request}").unwrap();
    }

    fn ask(&mut self, method: &str, params: Value) -> Value {
        self.send(method, params);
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
    assert_eq!(waiting(&project).len(), 1);
    project.run(&["audit", "verify"]).ok();
}

#[test]
fn a_desktop_client_may_start_it_anywhere_and_stop_it_with_a_signal() {
    let project = project();
    let elsewhere = Project::new();
    let mut command =
        with_path(elsewhere.command(&["mcp", "proxy", "--server", "sh", "--wait", "0s"]));
    command.arg("--policy").arg(project.path("toolgate.toml"));
    let mut proxy = Proxy::of(command);
    let server = proxy.call("pid");
    assert!(proxy.call("write_file").starts_with("DEFER"));
    assert!(signal("0", &server) && !elsewhere.path(".toolgate").exists());

    let _input = proxy.0.stdin.take();
    assert!(signal("TERM", proxy.0.id()) && proxy.0.wait().unwrap().success());
    assert!(!signal("0", &server) && waiting(&project).len() == 1);
}

fn eventually<T>(mut check: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(started.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[test]
fn an_approval_outlives_a_proxy_that_is_killed() {
    let project = project();
    let mut proxy = Proxy::start(&project);
    proxy.call("write_file");
    proxy.0.kill().unwrap();
    project
        .run(&["approvals", "approve", &waiting(&project)[0], "--by", "ann"])
        .ok();
    assert_eq!(Proxy::start(&project).call("write_file"), "written");
}

#[test]
fn an_effect_of_a_killed_proxy_comes_to_the_inbox_with_its_labels_and_is_not_run_again() {
    // A quick effect keeps the session's lease, and a long one has a run of its own.
    for runs_at_the_kill in [1, 2] {
        let project = project();
        project.write("toolgate.toml", POLICY.replace("'defer'", "'allow'"));
        let call = json!({"name": "write_file", "arguments": {"hang": true}});
        let mut proxy = Proxy::start(&project);
        proxy.send("tools/call", call.clone());
        eventually(|| project.path("effects").exists().then_some(()));
        eventually(|| {
            (project
                .run(&["runs", "list", "--json"])
                .json()
                .as_array()?
                .len()
                >= runs_at_the_kill)
                .then_some(())
        });
        proxy.0.kill().unwrap();

        if runs_at_the_kill == 1 {
            // This comes before the lease has lapsed, and in another session.
            let mut other = Proxy::of(with_path(project.command(&[
                "mcp",
                "proxy",
                "--session",
                "other",
            ])));
            assert!(
                other
                    .ask("tools/call", call.clone())
                    .to_string()
                    .contains("may or may not")
            );
        }
        let question = eventually(|| {
            project
                .run(&["approvals", "list", "--json"])
                .json()
                .get(0)
                .cloned()
        });
        assert_eq!(
            (&question["kind"], &question["side_effects"]),
            (
                &json!("unknown_outcome"),
                &json!(["filesystem_modification"])
            )
        );
        assert!(
            Proxy::start(&project)
                .ask("tools/call", call)
                .to_string()
                .contains("may or may not")
        );
        assert_eq!(
            std::fs::read_to_string(project.path("effects")).unwrap(),
            "written\n"
        );
        project.run(&["audit", "verify"]).ok();
    }
}

#[test]
fn the_taint_of_a_killed_proxy_shows_in_its_session_until_a_person_resets_that() {
    let project = project();
    let mut proxy = Proxy::start(&project);
    proxy.call("pid");
    proxy.0.kill().unwrap();
    let sessions = project.run(&["mcp", "sessions", "--json"]).json();
    assert_eq!(
        (&sessions[0]["key"], &sessions[0]["tainted"]),
        (&json!("mcp"), &json!(true))
    );

    assert!(
        project
            .run(&["mcp", "reset"])
            .ok()
            .contains("Ended the session mcp")
    );
    assert!(
        project
            .run(&["mcp", "sessions"])
            .ok()
            .contains("No session is open")
    );
    project
        .run(&["mcp", "reset", "--actor", "ann"])
        .fails_with("mcp:ann");
}

#[test]
fn a_wrapped_command_gets_the_entrys_variables_and_the_proxy_names_those_that_it_withholds() {
    let project = project();
    project.write("start.sh", "echo \"${MEMORY_FILE-none} ${API_TOKEN-none} ${TOOLGATE_LEASE-none}\" >seen; exec sh server.sh");
    project.write(
        "toolgate.toml",
        "[mcp.named]\ncommand = ['sh', './start.sh']",
    );
    let run = |line: &str| {
        let mut command = with_path(project.command(&line.split(' ').collect::<Vec<_>>()));
        let ran = Ran::of(
            command
                .env("MEMORY_FILE", "graph.json")
                .env("API_TOKEN", "hush"),
        );
        (
            std::fs::read_to_string(project.path("seen")).unwrap(),
            ran.stderr,
        )
    };
    let (seen, warning) = run("mcp proxy -- sh start.sh");
    assert_eq!(seen, "graph.json none none\n");
    assert!(
        warning.contains("no server gets API_TOKEN;") && warning.contains("--secret-env"),
        "{warning}"
    );
    assert_eq!(
        run("mcp proxy --secret-env API_TOKEN -- sh start.sh"),
        ("graph.json hush none\n".into(), String::new())
    );
    let (seen, warning) = run("mcp proxy");
    assert!(
        seen == "none none none\n" && warning.contains("API_TOKEN, MEMORY_FILE"),
        "{seen} {warning}"
    );
}

#[tokio::test]
async fn with_listen_it_serves_the_holders_of_tokens_until_it_is_stopped() {
    let project = project();
    let token = project
        .store()
        .await
        .add_token("laptop", toolgate::journal::Role::Check)
        .await
        .unwrap();
    project
        .run(&["mcp", "proxy", "--listen", "0.0.0.0:1"])
        .stderr
        .find("only on 127.0.0.1")
        .unwrap();
    let mut command = with_path(project.command(&["mcp", "proxy", "--listen", "0"]));
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    let url = lines
        .find_map(|line| Some(line.unwrap().strip_prefix("Listening on ")?.to_owned()))
        .unwrap();

    #[allow(deprecated, reason = "it is the provider that is compiled in")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let http = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .build()
        .unwrap();
    let meta = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28"});
    let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "pid", "_meta": meta}});
    let post = |token: &str| {
        let request = http
            .post(&url)
            .bearer_auth(token)
            .header("mcp-protocol-version", "2026-07-28");
        request
            .header("mcp-method", "tools/call")
            .header("mcp-name", "pid")
            .body(call.to_string())
            .send()
    };
    assert_eq!(post("another").await.unwrap().status(), 401);
    let answer: Value = post(&token)
        .await
        .unwrap()
        .text()
        .await
        .unwrap()
        .parse()
        .unwrap();
    let server = answer["result"]["content"][0]["text"].as_str().unwrap();

    assert!(signal("TERM", child.id()) && child.wait().unwrap().success() && !signal("0", server));
    assert_eq!(
        project.run(&["mcp", "sessions", "--json"]).json()[0]["key"],
        "mcp:token:laptop"
    );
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
fn a_scan_drafts_no_sandbox_that_would_be_refused() {
    let project = project();
    let args = ["mcp", "scan", "--", "sh", "server.sh", "--repository", "."];
    let draft = Ran::of(&mut with_path(project.command(&args))).ok();
    assert!(
        draft.contains("sandbox = { read = [\"./server.sh\"],"),
        "{draft}"
    );
    assert!(draft.contains("\".\" is left out"), "{draft}");
}

#[test]
fn the_proxy_reads_no_dotenv() {
    let project = project();
    project.write(".env", "TOOLGATE_ORG=other\nTOOLGATE_STORE=other.db\n");
    Proxy::start(&project).call("write_file");
    project.write(".env", "TOOLGATE_STORE=not a setting\n");
    Proxy::start(&project).call("write_file");

    std::fs::remove_file(project.path(".env")).unwrap();
    assert_eq!(waiting(&project).len(), 1);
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
