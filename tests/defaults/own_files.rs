//! No call is aimed at toolgate's own files, and no effect runs once the store is gone.

use std::os::unix::fs::symlink;

use super::*;

const ALLOW_ALL: &str = "default = 'allow'";

#[tokio::test]
async fn no_spelling_lets_an_effect_reach_the_policy_the_settings_or_the_store() {
    let project = Project::new(ALLOW_ALL);
    let runner = project.start().await;
    let key = project.read(".toolgate/toolgate.key");
    std::fs::create_dir(project.path("notes")).unwrap();
    symlink(project.path("toolgate.toml"), project.path("notes/soft")).unwrap();
    symlink(project.path(".env"), project.path("notes/dangling")).unwrap();
    symlink(project.path(".toolgate"), project.path("notes/folder")).unwrap();
    std::fs::hard_link(project.path("toolgate.toml"), project.path("notes/hard")).unwrap();

    let whole = [
        "toolgate.toml",
        "notes/../toolgate.toml",
        "missing/../toolgate.toml",
        "notes/folder/../toolgate.toml",
        "notes/soft",
        "notes/hard",
        "notes/dangling",
        ".env",
        ".toolgate",
        ".toolgate/toolgate.key",
        ".toolgate/new",
        "notes/folder/new",
    ];
    let mut paths: Vec<_> = whole
        .iter()
        .map(|name| project.path(name).display().to_string())
        .collect();
    paths.push(format!(
        "file://{}",
        project.path("toolgate%2Etoml").display()
    ));
    // A tool may put a relative path under any folder of its own.
    paths.extend(
        [
            "no-such-folder/../../Toolgate.TOML",
            "no-such-folder/.toolgate/new",
        ]
        .map(String::from),
    );
    for path in paths {
        let told = call(
            &runner,
            "write_file",
            json!({"path": path, "content": "changed"}),
        )
        .await;
        assert!(
            told.starts_with("DENY") && told.contains("toolgate's own"),
            "{path}: {told}"
        );
    }
    assert_eq!(project.read("toolgate.toml"), ALLOW_ALL);
    assert_eq!(project.read(".toolgate/toolgate.key"), key);
    assert!(!project.path(".env").exists() && !project.path(".toolgate/new").exists());
}

#[tokio::test]
async fn a_read_may_see_the_policy_and_not_the_store() {
    let project = Project::new(ALLOW_ALL);
    let runner = project.start().await;
    assert_eq!(
        call(
            &runner,
            "read_file",
            json!({"path": project.path("toolgate.toml")})
        )
        .await,
        ALLOW_ALL
    );
    for name in [".toolgate/toolgate.key", ".toolgate/.gitignore"] {
        let told = call(&runner, "read_file", json!({"path": project.path(name)})).await;
        assert!(told.starts_with("DENY"), "{name}: {told}");
    }
}

#[tokio::test]
async fn text_that_mentions_the_files_and_files_of_like_names_are_fine() {
    let project = Project::new(ALLOW_ALL);
    let runner = project.start().await;
    std::fs::create_dir(project.path("other")).unwrap();
    for (name, content) in [
        (".gitignore", ".env"),
        (".dockerignore", ".toolgate/\n"),
        ("notes.md", "Edit toolgate.toml, then .env."),
        (".env.example", "KEY="),
        ("other/toolgate.toml", "default = 'deny'"),
    ] {
        call(
            &runner,
            "write_file",
            json!({"path": project.path(name), "content": content}),
        )
        .await;
        assert_eq!(project.read(name), content);
    }
}

#[tokio::test]
async fn a_store_in_a_shared_folder_protects_only_its_own_files() {
    let project = Project::new(ALLOW_ALL);
    let store = Store::sqlite(project.path("runs.db")).await.unwrap();
    let builder = Runner::builder().policy(project.policy()).store(store);
    let runner = builder.state(Effects::default()).build().await.unwrap();
    for (name, is_denied) in [
        ("runs.db", true),
        ("runs.db-wal", true),
        ("toolgate.key", true),
        ("notes", false),
    ] {
        let told = call(
            &runner,
            "write_file",
            json!({"path": project.path(name), "content": ""}),
        )
        .await;
        assert_eq!(told.starts_with("DENY"), is_denied, "{name}: {told}");
    }
}

#[tokio::test]
async fn no_effect_runs_once_the_store_is_removed_emptied_or_replaced() {
    for command in [
        "rm -r .toolgate",
        "rm .toolgate/toolgate.db-wal",
        ": > .toolgate/toolgate.db",
        "cp .toolgate/toolgate.db copy && mv copy .toolgate/toolgate.db",
    ] {
        let project = Project::new(ALLOW_ALL);
        let runner = project.start().await;
        let args = json!({"order": "A-1", "amount": 5});
        call(&runner, "refund", args.clone()).await;
        assert!(shell(format!("cd {} && {command}", project.path("").display())).unwrap());

        let model = ScriptedModel::new().call("refund", args).say("Done.");
        let error = runner
            .run(&agent(&model, workbench()), "Go.")
            .await
            .unwrap_err();
        assert!(
            error.to_string().contains("removed or replaced"),
            "{command}: {error}"
        );
        assert_eq!(project.effects.all().len(), 1, "{command}");
    }
}
