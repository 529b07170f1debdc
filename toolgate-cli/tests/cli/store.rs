//! `store` and `doctor`, as far as they need no Postgres.

use toolgate::prelude::*;
use toolgate::testing::ScriptedModel;

use crate::support::{Project, Ran};

async fn project_with_a_run() -> Project {
    let project = Project::new();
    let runner = Runner::builder()
        .store(project.store().await)
        .build()
        .await
        .unwrap();
    let agent = Agent::builder("test")
        .model(ScriptedModel::new().say("done"))
        .build()
        .unwrap();
    runner.run(&agent, "go").await.unwrap().finished().unwrap();
    project
}

#[tokio::test]
async fn pruning_keeps_an_earlier_checkpoint_verifiable() {
    let project = project_with_a_run().await;
    project
        .run(&["audit", "checkpoint", "-o", "checkpoint.json"])
        .ok();
    assert!(
        project
            .run(&["store", "prune", "--older-than", "90d"])
            .ok()
            .contains("Pruned 0 runs")
    );
    assert!(
        project
            .run(&["store", "prune", "--older-than", "0s", "--dry-run"])
            .ok()
            .contains("Would prune 1 run with")
    );
    assert_eq!(
        project
            .run(&["store", "prune", "--older-than", "0s", "--json"])
            .json()["runs"],
        1
    );
    assert!(
        project
            .run(&["audit", "verify", "--checkpoint", "checkpoint.json"])
            .ok()
            .contains("tombstone: 1")
    );

    std::fs::remove_file(project.path(".toolgate/toolgate.key")).unwrap();
    project
        .run(&["store", "prune", "--older-than", "0s"])
        .fails_with("TOOLGATE_SIGNING_KEY");
    assert!(
        project
            .run(&["store", "prune", "--older-than", "90"])
            .stderr
            .contains("such as 90d")
    );
    project
        .run(&["store", "copy", "--to", "other.db"])
        .fails_with("postgres://");
    assert!(!project.path("other.db").exists());
}

#[tokio::test]
async fn doctor_names_each_fault_and_creates_nothing() {
    let empty = Project::new();
    assert!(empty.run(&["doctor"]).ok().contains("toolgate init"));
    assert!(!empty.path(".toolgate").exists());

    let project = project_with_a_run().await;
    project.run(&["init"]).ok();
    let findings = project.run(&["doctor", "--json"]).json();
    let statuses: Vec<_> = findings
        .as_array()
        .unwrap()
        .iter()
        .map(|finding| &finding["status"])
        .collect();
    // What it says of the sandbox depends on the machine.
    assert_eq!(findings[6]["check"], "sandbox");
    assert_eq!(
        statuses[..6],
        ["ok", "ok", "ok", "ok", "skipped", "skipped"],
        "{findings}"
    );
    assert!(
        findings[1]["detail"]
            .as_str()
            .unwrap()
            .ends_with("trusts 1 key"),
        "{findings}"
    );
    for (name, value, fix) in [
        (
            "TOOLGATE_SIGNING_KEY",
            "01".repeat(32).as_str(),
            "add it to TOOLGATE_PUBLIC_KEYS",
        ),
        ("TOOLGATE_LEASE", "soon", "a span such as"),
        ("TOOLGATE_POLICY", "absent.toml", "absent.toml"),
        (
            "TOOLGATE_STORE",
            "postgres://app:hunter2@x@127.0.0.1/app",
            "%40",
        ),
        ("STAGE0_API_KEY", "your_api_key_here", "placeholder"),
        ("PROVABLY_API_KEY", "hunter2", "PROVABLY_ORG_ID"),
    ] {
        let ran = Ran::of(project.command(&["doctor"]).env(name, value)).fails_with(fix);
        assert!(!ran.stdout.contains("hunter2"), "{ran:?}");
    }
}

#[test]
fn a_command_that_only_looks_leaves_a_released_store_as_it_is() {
    let project = Project::new();
    let released = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../tests/formats/v1/toolgate.db"
    );
    std::fs::copy(released, project.path("old.db")).unwrap();
    project.write("toolgate.toml", "default = 'allow'");
    let run = |line: &str| {
        let mut command = project.command(&line.split(' ').collect::<Vec<_>>());
        command.args(["--store", "old.db"]);
        Ran::of(command.env("TOOLGATE_SIGNING_KEY", "02".repeat(32))).ok()
    };
    let version_of = |file: &str| -> u32 {
        let database = rusqlite::Connection::open(project.path(file)).unwrap();
        let statement = "SELECT version FROM toolgate_format";
        database.query_row(statement, [], |row| row.get(0)).unwrap()
    };
    let looks = [
        "runs list --json",
        "approvals list --json",
        "endpoints list --json",
        "tokens list --json",
        "tools --json",
        "mcp changes --json",
        "mcp sessions --json",
        "policy check",
        "policy replay",
        "audit verify",
    ];

    let before = looks.map(run);
    run("audit export --since 2000-01-01 --output bundle.jsonl");
    run("store backup backup.db");
    assert_eq!([version_of("old.db"), version_of("backup.db")], [1, 1]);

    run("doctor");
    assert_eq!(version_of("old.db"), toolgate::journal::FORMAT_VERSION);
    assert_eq!(looks.map(run), before);
}
