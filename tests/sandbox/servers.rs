//! An MCP server with a `sandbox` table.

use toolgate::journal::RunFilter;
use toolgate::mcp::{Client, McpSandbox};
use toolgate::record::ExitStatus;
use tracing_subscriber::util::SubscriberInitExt as _;

use super::*;
use crate::support::Server;

/// A server whose one tool runs a script.
const SERVER: &str = r#"
import json, subprocess, sys

for line in sys.stdin:
    request: dict = json.loads(line)
    answer: dict = {"error": {"code": -32601, "message": "unknown method"}}
    if request["method"] == "initialize":
        about = {"name": "shell", "version": "1"}
        answer = {"result": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": about}}
    elif request["method"] == "tools/list":
        schema = {"type": "object", "properties": {"text": {"type": "string"}}}
        answer = {"result": {"tools": [{"name": "shell", "inputSchema": schema}]}}
    elif request["method"] == "tools/call":
        text: str = subprocess.getoutput(request["params"]["arguments"]["text"])
        answer = {"result": {"content": [{"type": "text", "text": text}]}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
"#;

fn write_server(home: &Home) {
    std::fs::create_dir_all(home.path("code")).unwrap();
    home.write("code/server.py", SERVER);
}

async fn runner_with(home: &Home, table: &str) -> Runner {
    write_server(home);
    home.write(
        "toolgate.toml",
        &format!("{ALLOW_ALL}\n[mcp.server]\n{table}"),
    );
    home.runner().await
}

fn shell_table(sandbox: &str) -> String {
    format!(
        "command = ['/usr/bin/python3', 'code/server.py']\nenv = {{ GREETING = 'hello' }}\nsandbox = {sandbox}
         tools.shell = {{ side_effects = ['code_execution'] }}"
    )
}

async fn call(runner: &Runner, client: &Client, tool: &str, args: Value) -> String {
    let model = ScriptedModel::new().call(tool, args).say("Done.");
    let outcome = runner
        .run(&agent(&model, client.tools().unwrap()), "Go.")
        .await;
    outcome.unwrap().finished().unwrap();
    model.tool_results().remove(0)
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_server_has_only_what_its_table_lists_and_the_journal_says_so() {
    let home = Home::new();
    let listed = Server::start(|_| "served").await;
    let other = Server::start(|_| "other").await;
    let sandbox = format!(
        "{{ read = ['code'], write = ['workspace'], endpoints = ['{}/'] }}",
        listed.url
    );
    let runner = runner_with(&home, &shell_table(&sandbox)).await;
    let client = Client::connect(&runner).await.unwrap();
    let shell = async |script: &str| call(&runner, &client, "shell", json!({"text": script})).await;

    shell("echo $GREETING $HOME > workspace/new").await;
    assert_eq!(home.read("workspace/new"), "hello /tmp\n");
    assert!(shell("cat secret").await.contains("No such file"));
    assert!(shell("echo >> code/server.py").await.contains("Read-only"));
    assert!(shell("echo > planted").await.contains("Read-only"));
    assert!(
        shell(&format!("curl -s {}/", listed.url))
            .await
            .contains("served")
    );
    assert!(
        shell(&format!("curl -s {}/", other.url))
            .await
            .contains("BLOCKED")
    );
    shell(&format!("curl -s --noproxy '*' {}/", other.url)).await;
    assert_eq!(other.connections(), 0);
    client.close().await;

    let [Event::Spawned(spawn), Event::Exited(exit)] = &lives(&runner).await[..] else {
        panic!("its start and its end are recorded once")
    };
    assert_eq!(spawn.write, [home.path("workspace").display().to_string()]);
    assert_eq!((exit.call, &exit.status), (None, &ExitStatus::Code(0)));
}

/// The starts and ends of programs, in all runs.
async fn lives(runner: &Runner) -> Vec<Event> {
    runner.flush().await.unwrap();
    let mut events = Vec::new();
    for run in runner.store().runs(RunFilter::default()).await.unwrap() {
        let record = runner.store().read_run(run.id).await.unwrap();
        events.extend(record.entries().iter().map(|entry| entry.event.clone()));
    }
    events.retain(|event| matches!(event, Event::Spawned(_) | Event::Exited(_)));
    events
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_server_that_is_killed_at_its_limit_says_which_line_to_change() {
    let home = Home::new();
    let table = shell_table("{ read = ['code'], max_memory_bytes = 67108864 }");
    let runner = runner_with(&home, &table.replace("'code_execution'", "")).await;
    let client = Client::connect(&runner).await.unwrap();
    let script = "head -c 100M /dev/zero > /tmp/big; tail -f /dev/null";
    let told = call(&runner, &client, "shell", json!({"text": script})).await;
    assert!(told.contains("raise `sandbox.max_memory_bytes`"), "{told}");
    client.close().await;
    let was_killed = |event: &Event| match event {
        Event::Exited(exit) => exit.to_string().contains("was killed: it used more than"),
        _ => false,
    };
    assert!(lives(&runner).await.iter().any(was_killed));
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_draft_leaves_out_what_holds_the_policy_and_the_rest_starts() {
    let home = Home::new();
    write_server(&home);
    let command = ["/usr/bin/python3", "code/server.py", "--repository", "."].map(String::from);
    let read = McpSandbox::draft(&command, &home.root).read;
    assert_eq!(read, [Path::new("./code/server.py")]);
    let table = format!(
        "command = {}\nsandbox.read = {}",
        json!(command),
        json!(read)
    );
    let runner = runner_with(&home, &table).await;
    Client::connect(&runner).await.unwrap().close().await;
}

#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_server_that_cannot_start_says_which_line_to_add() {
    let home = Home::new();
    let runner = runner_with(&home, &shell_table("{}")).await;
    let problem = Client::connect(&runner).await.unwrap_err().to_string();
    assert!(
        problem.contains(&format!(
            "add {:?} to `sandbox.read`",
            home.path("code/server.py")
        )),
        "{problem}"
    );
}

#[tokio::test]
async fn a_sandbox_that_cannot_be_enforced_is_refused() {
    let home = Home::new();
    for (sandbox, words) in [
        ("{ read = ['.'] }", "where toolgate keeps"),
        ("{ write = ['toolgate.toml'] }", "where toolgate keeps"),
        (
            "{ endpoints = ['GET https://a.test/one'] }",
            "only by host and port",
        ),
    ] {
        let runner = runner_with(&home, &shell_table(sandbox)).await;
        let problem = Client::connect(&runner).await.unwrap_err().to_string();
        assert!(problem.contains(words), "{problem}");
    }
    assert!(
        "[mcp.a]\nurl = 'https://a.test/'\nsandbox = {}"
            .parse::<Policy>()
            .is_err()
    );
    assert!(
        "[mcp.a]\ncommand = ['a']\nsandbox = { raed = [] }"
            .parse::<Policy>()
            .is_err()
    );
}

/// A table for a reference server, with the drafted sandbox and leave to write to the workspace.
fn reference_table(home: &Home, program: &str, args: &[&str]) -> String {
    let peers = PathBuf::from(
        std::env::var_os("SANDBOX_PEERS").expect("run this through `.ci/services sandbox`"),
    );
    let mut command = vec![peers.join(program).display().to_string()];
    command.extend(args.iter().map(ToString::to_string));
    let read = McpSandbox::draft(&command, &home.root).read;
    format!(
        "command = {}\nsandbox = {{ read = {}, write = ['workspace'] }}\n",
        json!(command),
        json!(read)
    )
}

#[tokio::test]
#[ignore = "needs bubblewrap and the reference servers"]
async fn the_reference_filesystem_server_works_confined() {
    let home = Home::new();
    // The server itself would allow the whole home folder.
    let table = reference_table(&home, "node_modules/.bin/mcp-server-filesystem", &[]);
    let table = table.replacen("\"]", "\", \".\"]", 1)
        + "tools.read_text_file = { side_effects = [] }\ntools.write_file = { side_effects = ['filesystem_modification'] }";
    let runner = runner_with(&home, &table).await;
    let client = Client::connect(&runner).await.unwrap();
    call(
        &runner,
        &client,
        "write_file",
        json!({"path": home.path("workspace/notes"), "content": "after"}),
    )
    .await;
    assert_eq!(home.read("workspace/notes"), "after");
    let read = async |name: &str| {
        call(
            &runner,
            &client,
            "read_text_file",
            json!({"path": home.path(name)}),
        )
        .await
    };
    assert!(read("workspace/notes").await.contains("after"));

    // The operator is told what to add. The model must not learn that the file exists.
    let log = std::fs::File::create(home.path("log")).unwrap();
    let _logging = tracing_subscriber::fmt().with_writer(log).set_default();
    let told = read("secret").await;
    assert!(
        told.contains("ENOENT") && !told.contains("sandbox.read"),
        "{told}"
    );
    let advice = format!("add {:?} to `sandbox.read`", home.path("secret"));
    assert!(home.read("log").contains(&advice), "{}", home.read("log"));
    client.close().await;
}

#[tokio::test]
#[ignore = "needs bubblewrap and the reference servers"]
async fn the_reference_git_server_works_confined() {
    let home = Home::new();
    let repository = home.path("workspace");
    let git = |args: &[&str]| {
        let mut command = std::process::Command::new("/usr/bin/git");
        let output = command
            .args(args)
            .env_clear()
            .current_dir(&repository)
            .output()
            .unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    git(&["init"]);
    let table = reference_table(
        &home,
        "git/bin/mcp-server-git",
        &["--repository", "workspace"],
    ) + "tools.git_add = { side_effects = ['data_modification'] }\ntools.git_commit = { side_effects = ['data_modification'] }";
    let runner = runner_with(&home, &table).await;
    let client = Client::connect(&runner).await.unwrap();
    let added = call(
        &runner,
        &client,
        "git_add",
        json!({"repo_path": repository, "files": ["notes"]}),
    )
    .await;
    let committed = call(
        &runner,
        &client,
        "git_commit",
        json!({"repo_path": repository, "message": "Add notes"}),
    )
    .await;
    assert_eq!(
        git(&["log", "--format=%s"]),
        "Add notes\n",
        "{added} {committed}"
    );
    client.close().await;
}
