//! What holds for every command.

use crate::support::{Project, Ran};

#[test]
fn reading_never_creates_a_store() {
    let project = Project::new();
    project.write("empty.json", "{}");
    let lists = [
        "tools",
        "runs list",
        "approvals list",
        "endpoints list",
        "endpoints check https://example.com",
    ];
    let checks = [
        "audit verify",
        "audit checkpoint",
        "audit export 1",
        "claims evaluate empty.json",
        "policy suggest",
    ];
    for line in lists.into_iter().chain(checks) {
        project
            .run(&line.split(' ').collect::<Vec<_>>())
            .fails_with("there is no store at");
    }
    assert!(!project.path(".toolgate").exists());
}

#[test]
fn a_password_in_the_store_url_is_not_shown() {
    let project = Project::new();
    for args in [["tools", "--help"], ["tools", "--json"]] {
        let ran = Ran::of(
            project
                .command(&args)
                .env("TOOLGATE_STORE", "mysql://me:hunter2@localhost/db"),
        );
        assert!(!format!("{ran:?}").contains("hunter2"), "{ran:?}");
    }
}

#[test]
fn help_is_printed_at_every_level() {
    for line in ["--help", "store --help", "store erase --help"] {
        let ran = Project::new().run(&line.split(' ').collect::<Vec<_>>());
        assert!(ran.ok().contains("Usage:"), "{line}");
    }
}

#[test]
fn a_closed_pipe_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let ran = Ran::of(
        Project::new()
            .command(&["completions", "bash"])
            .stdout(writer),
    );
    assert_eq!((ran.code, ran.stderr.as_str()), (Some(0), ""));
}

#[test]
fn completions_know_the_subcommands() {
    assert!(
        Project::new()
            .run(&["completions", "zsh"])
            .ok()
            .contains("tools")
    );
}
