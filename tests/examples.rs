//! The examples, run as a user runs them: what they print, what they do, and their exit status.

mod runtime;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::LazyLock;

use axum::Json;
use axum::http::StatusCode;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt as _, BufReader};
use tokio::process::Command;
use toolgate::journal::RunFilter;
use toolgate::prelude::*;

use crate::support::Server;

/// Each example's program, and the command. A filtered `cargo test` does not build them, and must not run stale ones.
static PROGRAMS: LazyLock<HashMap<String, PathBuf>> = LazyLock::new(|| {
    let mut cargo = std::process::Command::new(env!("CARGO"));
    cargo.args([
        "build",
        "--examples",
        "--bins",
        "--message-format=json-render-diagnostics",
    ]);
    // Build scripts watch these, so passing them on would rebuild the dependencies.
    let is_about_this_package =
        |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| is_about_this_package(&name.to_string_lossy()))
    {
        cargo.env_remove(name);
    }
    let built = cargo.output().unwrap();
    assert!(
        built.status.success(),
        "{}",
        String::from_utf8_lossy(&built.stderr)
    );
    let messages = serde_json::Deserializer::from_slice(&built.stdout)
        .into_iter::<Value>()
        .map(Result::unwrap);
    messages
        .filter_map(|built| {
            Some((
                built["target"]["name"].as_str()?.into(),
                built["executable"].as_str()?.into(),
            ))
        })
        .collect()
});

/// A command line, to run in `folder` with no environment.
pub(crate) fn example(folder: &Path, line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = Command::new(&PROGRAMS[words.next().unwrap()]);
    command
        .args(words)
        .current_dir(folder)
        .env_clear()
        .kill_on_drop(true);
    command
}

/// Checks the exit status, and returns standard output and standard error.
pub(crate) async fn exits(command: &mut Command, code: i32) -> (String, String) {
    let output = command.output().await.unwrap();
    let [out, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(code), "{out}{errors}");
    (out, errors)
}

async fn run(line: &str, code: i32) -> (String, String) {
    exits(&mut example(TempDir::new().unwrap().path(), line), code).await
}

/// The first word of each line that is one of these.
fn labels<'a>(transcript: &'a str, wanted: &[&str]) -> Vec<&'a str> {
    transcript
        .lines()
        .filter_map(|line| line.split_whitespace().next())
        .filter(|word| wanted.contains(word))
        .collect()
}

const VERDICTS: &[&str] = &[
    "ALLOW", "DENY", "DEFER", "FAULT", "paused", "approved", "refused", "FAILED",
];

#[tokio::test]
async fn protected_agent_plays_every_scenario_whatever_lies_about() {
    let (folder, stray) = (TempDir::new().unwrap(), Server::start(|_| "").await);
    std::fs::write(folder.path().join("toolgate.toml"), "not a policy").unwrap();
    std::fs::write(folder.path().join(".env"), "not a setting").unwrap();
    let urls = [
        "STAGE0_BASE_URL",
        "OPENAI_BASE_URL",
        "HTTP_PROXY",
        "ALL_PROXY",
    ]
    .map(|name| (name, stray.url.as_str()));
    let others = [
        ("STAGE0_API_KEY", "stray"),
        ("TOOLGATE_ENDPOINTS", "managed"),
        ("TOOLGATE_STORE", "runs.db"),
    ];
    let (out, _) = exits(
        example(folder.path(), "protected_agent")
            .envs(urls)
            .envs(others),
        0,
    )
    .await;
    exits(
        example(folder.path(), "verified_weather")
            .envs(urls)
            .envs(others),
        0,
    )
    .await;

    let story = [
        "ALLOW", "DENY", "DEFER", "paused", "approved", "ALLOW", "ALLOW", "ALLOW", "refused",
    ];
    assert_eq!(labels(&out, VERDICTS), story, "{out}");
    for proof in [
        "scripted stand-in",
        "is still there",
        "The refund ran once",
        "BLOCKED: endpoint",
        "no connection",
    ] {
        assert!(out.contains(proof), "{proof}: {out}");
    }
    assert_eq!(stray.connections(), 0);

    let store = Store::sqlite(folder.path().join("runs.db")).await.unwrap();
    // One of them holds an evaluation of claims.
    assert_eq!(store.runs(RunFilter::default()).await.unwrap().len(), 6);
    assert!(
        store
            .verify(&store.location().trusted_keys().unwrap(), None, |_| {})
            .await
            .unwrap()
            .is_intact()
    );
    assert!(!folder.path().join(".toolgate").exists());
}

#[tokio::test]
async fn one_scenario_plays_alone_and_the_gates_answer_without_a_model() {
    assert_eq!(
        labels(&run("protected_agent --scenario deny", 0).await.0, VERDICTS),
        ["DENY"]
    );
    let (out, _) = run("protected_agent --gate-only", 0).await;
    assert_eq!(
        labels(&out, VERDICTS),
        ["ALLOW", "ALLOW", "DENY", "DENY", "DENY", "DEFER", "refused"]
    );
    assert!(!out.contains("Model:"));
}

#[tokio::test]
async fn live_without_a_key_is_an_error_even_with_the_example_file_copied() {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join(".env"), include_str!("../.env.example")).unwrap();
    for (line, key) in [
        ("protected_agent --live", "OPENAI_API_KEY"),
        ("protected_agent --live --mock", "OPENAI_API_KEY"),
        ("protected_agent --live --gate-only", "STAGE0_API_KEY"),
        ("verified_weather --live", "OPENROUTER_API_KEY"),
        ("support_server --live", "OPENAI_API_KEY"),
    ] {
        let (out, errors) = exits(&mut example(folder.path(), line), 1).await;
        assert!(
            errors.contains(key) && !out.contains("ALLOW"),
            "{line}: {out}{errors}"
        );
    }
}

/// Plays `--live --scenario deny` with a model that deletes `file`, and a Stage0 that gives this answer.
async fn live_deletion(
    flags: &str,
    file: &str,
    stage0: (StatusCode, &'static str),
    code: i32,
) -> (String, Server) {
    let arguments = json!({"file_path": file, "confirm": true}).to_string();
    let call = json!({"type": "function_call", "call_id": "a", "name": "dangerous_delete", "arguments": arguments});
    let done = json!({"type": "message", "content": [{"type": "output_text", "text": "Done."}]});
    let model = Server::start(move |seen| {
        Json(json!({"status": "completed", "output": [if seen.number == 0 { &call } else { &done }]}))
    })
    .await;
    let (folder, stage0) = (
        TempDir::new().unwrap(),
        Server::start(move |_| stage0).await,
    );
    // As an editor on Windows saves it.
    let model_url = &model.url;
    let stage0_url = &stage0.url;
    let settings = format!(
        "\u{feff}OPENAI_BASE_URL={model_url}\r\n\r\nSTAGE0_BASE_URL=\"{stage0_url}\"\r\nSTAGE0_API_KEY=from-the-file\r\n"
    );
    std::fs::write(folder.path().join(".env"), settings).unwrap();
    let line = format!("protected_agent --scenario deny {flags}");
    (
        exits(&mut example(folder.path(), &line), code).await.0,
        stage0,
    )
}

const ALLOWS: (StatusCode, &str) = (StatusCode::OK, r#"{"verdict": "ALLOW"}"#);

#[tokio::test]
async fn a_stage0_that_allows_the_deletion_loses_the_file_and_fails_the_demo() {
    let (out, stage0) = live_deletion("--live", "customers.csv", ALLOWS, 1).await;
    assert!(out.contains("customers.csv is gone"), "{out}");
    assert_eq!(
        stage0.requests()[0].header("x-api-key"),
        Some("from-the-file")
    );
}

#[tokio::test]
async fn the_deletion_stays_inside_the_scratch_folder() {
    let outside = tempfile::NamedTempFile::new().unwrap();
    let climbing = Path::new("..").join(outside.path().file_name().unwrap());
    for path in [outside.path(), &climbing] {
        let (out, _) = live_deletion("--live", path.to_str().unwrap(), ALLOWS, 1).await;
        assert!(
            outside.path().exists() && labels(&out, VERDICTS) == ["ALLOW", "FAILED"],
            "{out}"
        );
    }
}

#[tokio::test]
async fn an_outage_or_a_defer_does_not_pass_for_a_denial() {
    let (out, _) = live_deletion("--live", "customers.csv", (StatusCode::BAD_GATEWAY, ""), 1).await;
    assert_eq!(labels(&out, VERDICTS), ["FAULT", "FAILED"]);
    let (out, _) = live_deletion(
        "--live",
        "customers.csv",
        (StatusCode::OK, r#"{"verdict": "DEFER"}"#),
        1,
    )
    .await;
    assert_eq!(labels(&out, VERDICTS), ["DEFER", "FAILED"]);
}

#[tokio::test]
async fn mock_keeps_the_stand_in_beside_a_live_model() {
    let (out, stage0) = live_deletion("--live --mock", "customers.csv", ALLOWS, 0).await;
    assert_eq!(
        (labels(&out, VERDICTS), stage0.connections()),
        (vec!["DENY"], 0)
    );
}

#[tokio::test]
async fn inbox_assistant_sends_only_the_users_own_mail() {
    let (out, _) = run("inbox_assistant", 0).await;
    assert_eq!(
        labels(&out, &["ALLOW", "DENY", "DEFER"]),
        ["ALLOW", "DENY", "ALLOW", "DENY", "ALLOW"]
    );
    assert!(out.contains("mail went to: priya@example.com\n"), "{out}");
}

#[tokio::test]
async fn customer_data_goes_to_its_customer_alone() {
    let (out, _) = run("customer_data", 0).await;
    assert_eq!(labels(&out, &["waits:", "sent"]), ["waits:", "sent"]);
    assert!(
        out.contains("would be read by mallory@example.net"),
        "{out}"
    );
    assert!(out.contains("sent to alice@example.com"), "{out}");
    assert!(out.contains("[Status] (picture removed)"), "{out}");
}

#[tokio::test]
async fn verified_weather_gives_pass_caught_and_blocked() {
    for (line, outcome, claimed) in [
        ("verified_weather", "PASS", 11.5),
        ("verified_weather --lie", "CAUGHT", 21.5),
    ] {
        let evaluation: Value = serde_json::from_str(&run(line, 0).await.0).unwrap();
        let claim = &evaluation["per_claim"][0];
        assert_eq!(
            json!([evaluation["outcome"], claim["claimed"], claim["recorded"]]),
            json!([outcome, claimed, 11.5])
        );
        assert_eq!(claim["evidence"], "http_intercept");
    }
    let (out, _) = run("verified_weather --untrusted", 0).await;
    assert!(
        out.starts_with("BLOCKED: endpoint http://127.0.0.1:")
            && out.contains("toolgate endpoints add"),
        "{out}"
    );
}

/// A running `support_server`.
struct Desk {
    url: String,
    _running: (tokio::process::Child, TempDir),
}

#[trusted_http]
struct DeskClient;

impl Desk {
    async fn open() -> Self {
        let folder = TempDir::new().unwrap();
        let mut command = example(folder.path(), "support_server --port 0");
        let mut server = command
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let first = BufReader::new(server.stdout.as_mut().unwrap())
            .lines()
            .next_line()
            .await
            .unwrap()
            .unwrap();
        Self {
            url: first.strip_prefix("Listening on ").unwrap().into(),
            _running: (server, folder),
        }
    }

    /// Posts a body, or gets if it is null.
    async fn ask(&self, person: &str, path: &str, body: Value) -> (u16, Value) {
        let runner = toolgate::testing::runner().client::<DeskClient>(|client| {
            client
                .base_url(&self.url)
                .endpoints([format!("{}/{{*path}}", self.url)])
        });
        let runner = runner.build().await.unwrap();
        let http = runner.http::<DeskClient>().await.unwrap();
        let request = if body.is_null() {
            http.get(path)
        } else {
            http.post(path).json(&body)
        };
        let response = request
            .bearer_auth(format!("{person}-token"))
            .send()
            .await
            .unwrap();
        (response.status().as_u16(), response.json().await.unwrap())
    }

    async fn say(&self, person: &str, message: &str) -> Value {
        self.ask(person, "/runs", json!({"message": message}))
            .await
            .1
    }

    /// Asks for a refund that must wait, and returns the paths of its run and its approval.
    async fn large_refund(&self, person: &str, order: &str) -> (String, String) {
        self.waiting_refund(person, 250, order).await
    }

    async fn waiting_refund(&self, person: &str, amount: u32, order: &str) -> (String, String) {
        let run = self
            .say(person, &format!("Refund {amount} on {order}"))
            .await;
        let pending = self.ask("morgan", "/approvals", Value::Null).await.1;
        assert_eq!(
            (&run["status"], &run["run_id"]),
            (&json!("paused"), &pending[0]["run_id"])
        );
        (
            format!("/runs/{}", run["run_id"].as_str().unwrap()),
            format!("/approvals/{}", pending[0]["id"].as_str().unwrap()),
        )
    }

    async fn answer_of(&self, person: &str, run: &str) -> String {
        let answer = async || {
            self.ask(person, run, Value::Null).await.1["answer"]
                .as_str()
                .map(str::to_owned)
        };
        crate::durable::waiting::eventually("the run has an answer", answer).await
    }

    async fn refunded(&self, person: &str, order: &str) -> Value {
        let shown = self.say(person, &format!("Show {order}")).await;
        serde_json::from_str::<Value>(shown["answer"].as_str().unwrap()).unwrap()["refunded"].take()
    }
}

#[tokio::test]
async fn support_server_refunds_once_and_only_after_a_manager_approves() {
    let desk = Desk::open().await;
    let yes = json!({"approve": true});
    let (run, approval) = desk.large_refund("alice", "A-1").await;
    assert_eq!(desk.ask("nobody", &approval, yes.clone()).await.0, 401);
    assert_eq!(desk.ask("alice", &approval, yes.clone()).await.0, 403);
    assert_eq!(desk.ask("bob", &run, Value::Null).await.0, 404);
    assert_eq!(desk.refunded("alice", "A-1").await, 0);

    assert_eq!(desk.ask("morgan", &approval, yes.clone()).await.0, 200);
    assert!(desk.answer_of("alice", &run).await.contains("250"));
    assert_eq!(desk.ask("morgan", &approval, yes).await.0, 409);
    assert_eq!(desk.refunded("alice", "A-1").await, 250);
}

#[tokio::test]
async fn support_server_acts_only_for_the_caller_and_forbids_self_approval() {
    let desk = Desk::open().await;
    assert!(
        desk.say("bob", "Refund 10 on A-1").await["answer"]
            .as_str()
            .unwrap()
            .contains("no such order")
    );
    assert_eq!(
        desk.say("alice", "Refund 20 on A-1").await["status"],
        "finished"
    );
    assert_eq!(desk.refunded("alice", "A-1").await, 20);

    let (run, approval) = desk.large_refund("morgan", "M-1").await;
    assert_eq!(
        desk.ask("morgan", &approval, json!({"approve": true}))
            .await
            .0,
        403
    );
    assert_eq!(
        desk.ask(
            "morgan",
            &approval,
            json!({"approve": false, "note": "Not mine to give."})
        )
        .await
        .0,
        200
    );
    assert!(
        desk.answer_of("morgan", &run)
            .await
            .contains("Not mine to give.")
    );
    assert_eq!(desk.refunded("morgan", "M-1").await, 0);
}

#[tokio::test]
async fn support_server_needs_two_finance_managers_above_a_thousand() {
    let desk = Desk::open().await;
    let yes = json!({"approve": true});
    let (run, approval) = desk.waiting_refund("alice", 1500, "A-2").await;
    assert_eq!(desk.ask("sam", &approval, yes.clone()).await.0, 403);
    let (status, record) = desk.ask("morgan", &approval, yes.clone()).await;
    assert_eq!((status, &record["answer"]), (200, &Value::Null));
    assert_eq!(desk.ask("morgan", &approval, yes.clone()).await.0, 403);
    assert_eq!(desk.refunded("alice", "A-2").await, 0);

    assert_eq!(desk.ask("noor", &approval, yes).await.0, 200);
    assert!(desk.answer_of("alice", &run).await.contains("1500"));
    assert_eq!(desk.refunded("alice", "A-2").await, 1500);
}

#[tokio::test]
async fn a_long_chat_outgrows_its_window_and_stops_at_its_cap() {
    let (out, _) = run("long_chat", 0).await;
    for words in [
        "found: ERROR disk full",
        "with a summary",
        "have cost their 1 for 1day",
    ] {
        assert!(out.contains(words), "{out}");
    }
}

#[tokio::test]
async fn openapi_tools_read_at_once_show_a_picture_and_wait_for_what_has_no_label() {
    let (out, _) = run("openapi", 0).await;
    assert_eq!(labels(&out, VERDICTS), ["ALLOW", "ALLOW", "DEFER"]);
    assert!(out.contains("1 picture"), "{out}");
}

#[tokio::test]
async fn replay_passes_as_recorded_and_names_the_call_that_a_new_policy_changes() {
    let (out, _) = run("replay", 0).await;
    assert!(
        out.contains("as recorded") && out.contains("was ALLOW, and is now DENY"),
        "{out}"
    );
}

/// Runs one of the scripts in `tests/ag_ui` against a server.
pub(crate) async fn node(script: &str, url: &str) {
    let peers = std::env::var("TOOLGATE_TEST_CHAT").expect("run this with `.ci/services chat`");
    let mut command = Command::new("node");
    command
        .arg(format!("tests/ag_ui/{script}"))
        .arg(url)
        .env("NODE_PATH", format!("{peers}/node_modules"));
    exits(&mut command, 0).await;
}

#[tokio::test]
#[ignore = "needs a browser; run .ci/services chat"]
async fn support_servers_chat_page_outlasts_a_reload_and_an_approval() {
    let desk = Desk::open().await;
    node("page.cjs", &desk.url).await;
}
