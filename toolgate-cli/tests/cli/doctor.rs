//! What `doctor` says of keys, halts and the log of changes, and what `.env` may not set.

use toolgate::journal::SigningKey;
use toolgate::prelude::*;
use toolgate::testing::ScriptedModel;

use crate::support::{Project, Ran};

/// Pay.
#[function_tool(side_effects = ["payment"])]
fn pay_out() {}

async fn project_with_a_question() -> Project {
    let project = Project::new();
    let builder = Runner::builder().policy("default = 'defer'".parse().unwrap());
    let runner = builder.store(project.store().await).build().await.unwrap();
    let model = ScriptedModel::new().call("pay_out", json!({}));
    let agent = Agent::builder("test").model(model).tools(tools![pay_out]);
    drop(runner.run(&agent.build().unwrap(), "go").await.unwrap());
    project
}

fn write(project: &Project, statement: &str) {
    let database = rusqlite::Connection::open(project.database()).unwrap();
    assert!(database.execute(statement, []).unwrap() > 0);
}

#[tokio::test]
async fn a_halt_is_a_warning_and_a_question_that_does_not_verify_is_a_failure() {
    let project = project_with_a_question().await;
    project.run(&["halt", "--tool", "pay_out"]).ok();
    let finding = project.run(&["doctor", "--json"]).json()[0].take();
    assert_eq!(finding["status"], "warning");
    assert!(
        finding["detail"]
            .as_str()
            .unwrap()
            .contains("halted the tool pay_out")
    );

    write(
        &project,
        "UPDATE toolgate_events SET body = replace(body, 'pay_out', 'look')",
    );
    project
        .run(&["doctor"])
        .fails_with("the inbox hides the questions of 1 unverified run");
}

#[tokio::test]
async fn a_lost_key_a_retired_one_and_a_strangers_entry_in_the_log_are_failures() {
    let project = project_with_a_question().await;
    let key_file = project.path(".toolgate/toolgate.key");
    let old = std::fs::read_to_string(&key_file).unwrap();
    std::fs::remove_file(&key_file).unwrap();
    project.run(&["doctor"]).fails_with("put that key back");
    assert!(!key_file.exists());

    let old_public = old.parse::<SigningKey>().unwrap().public_key().to_string();
    let new = SigningKey::generate().unwrap();
    let run = |args: &[&str], own: &str, trusted: &str| {
        let keys = [
            ("TOOLGATE_SIGNING_KEY", own),
            ("TOOLGATE_PUBLIC_KEYS", trusted),
        ];
        Ran::of(project.command(args).envs(keys))
    };
    run(
        &["audit", "retire", &old_public],
        &new.secret_hex(),
        &old_public,
    )
    .ok();
    run(&["doctor"], &new.secret_hex(), "").ok();
    run(&["doctor"], &old, &new.public_key().to_string()).fails_with("is retired");

    let stranger = SigningKey::generate().unwrap().secret_hex();
    run(
        &["endpoints", "add", "https://stranger.example/x"],
        &stranger,
        "",
    )
    .ok();
    run(&["doctor"], &new.secret_hex(), "").fails_with("of the log of changes does not verify");
}

#[test]
fn dotenv_sets_no_approver_key_marks_or_token() {
    let project = Project::new();
    project.write(
        ".env",
        "TOOLGATE_APPROVER_KEYS=bad\nTOOLGATE_MARKS=memory\nTOOLGATE_TOKEN=tg_x\n",
    );
    let shown = project.run(&["doctor"]).ok();
    assert!(shown.contains(
        "only the shell may set them: TOOLGATE_APPROVER_KEYS, TOOLGATE_MARKS, TOOLGATE_TOKEN"
    ));
    assert!(!shown.contains("goes unnoticed"));

    let doctor = |name, value| Ran::of(project.command(&["doctor"]).env(name, value));
    doctor("TOOLGATE_APPROVER_KEYS", "bad").fails_with("TOOLGATE_APPROVER_KEYS: ");
    assert!(
        doctor("TOOLGATE_MARKS", "memory")
            .ok()
            .contains("goes unnoticed")
    );
}

/// `.ci/services sandbox` runs this.
#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs bubblewrap"]
fn a_missing_perl_is_a_warning_and_a_failure_once_a_sandbox_has_endpoints() {
    let project = Project::new();
    let doctor_without_perl = || {
        let mut command = std::process::Command::new("/usr/bin/bwrap");
        command.args([
            "--dev-bind",
            "/",
            "/",
            "--ro-bind",
            "/dev/null",
            "/usr/bin/perl",
        ]);
        command.args([env!("CARGO_BIN_EXE_toolgate"), "doctor"]);
        Ran::of(command.current_dir(project.path("")).env_clear())
    };
    assert!(!project.run(&["doctor"]).ok().contains("perl"));
    assert!(doctor_without_perl().ok().contains("package `perl`"));
    project.write(
        "toolgate.toml",
        "[mcp.a]\ncommand = ['true']\nsandbox.endpoints = ['https://a.test/{*rest}']",
    );
    doctor_without_perl().fails_with("package `perl`");
}
