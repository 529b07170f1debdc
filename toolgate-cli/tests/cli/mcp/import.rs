//! `toolgate mcp import`.

use std::process::Command;

use serde_json::{Value, json};

use super::{Proxy, project, with_path};
use crate::support::Project;

const KEY: &str = "a-key-of-the-servers";

fn import(project: &Project, servers: Value) -> crate::support::Ran {
    project.write(
        "client.json",
        json!({"mcpServers": servers, "theme": "dark"}).to_string(),
    );
    project.run(&["mcp", "import", "client.json"])
}

fn policy(project: &Project) -> String {
    std::fs::read_to_string(project.path("toolgate.toml")).unwrap()
}

#[test]
fn the_entry_that_it_prints_starts_the_servers_with_their_variables_from_any_folder() {
    let project = project();
    std::fs::remove_file(project.path("toolgate.toml")).unwrap();
    project.write(
        "start.sh",
        "echo \"$MEMORY_FILE $API_KEY\" >seen; exec sh server.sh",
    );
    let servers = json!({
        "my memory": {"command": "sh", "args": ["start.sh"], "env": {"MEMORY_FILE": "graph.json", "API_KEY": KEY}},
        "old": {"type": "sse", "url": "http://127.0.0.1:1/sse"},
    });
    let ran = import(&project, servers.clone());
    assert!(ran.stderr.contains("`old` stays as it is"), "{ran:?}");
    let back = ran.json()["mcpServers"].take();
    assert_eq!(back["old"], servers["old"]);
    let written = policy(&project);
    assert!(
        written.contains("[mcp.my-memory]")
            && written.contains("graph.json")
            && !written.contains(KEY),
        "{written}"
    );

    let entry = &back["toolgate"];
    let elsewhere = Project::new();
    let mut command = Command::new(entry["command"].as_str().unwrap());
    command.env_clear().current_dir(elsewhere.path(""));
    command
        .args(
            entry["args"]
                .as_array()
                .unwrap()
                .iter()
                .map(|arg| arg.as_str().unwrap()),
        )
        .args(["--wait", "0s"]);
    command.envs(
        entry["env"]
            .as_object()
            .unwrap()
            .iter()
            .map(|(name, value)| (name, value.as_str().unwrap())),
    );
    assert!(
        Proxy::of(with_path(command))
            .call("pid")
            .starts_with("DEFER")
    );
    assert_eq!(
        std::fs::read_to_string(project.path("seen")).unwrap(),
        format!("graph.json {KEY}\n")
    );
    assert!(project.database().exists() && !elsewhere.path(".toolgate").exists());

    import(&project, servers).ok();
    assert_eq!(policy(&project), written);
}

#[test]
fn a_header_that_is_a_credential_stays_with_the_client() {
    let project = project();
    let headers = json!({"Authorization": format!("Bearer {KEY}"), "X-Team": "blue"});
    let back = import(
        &project,
        json!({"far": {"url": "https://example.com/mcp", "headers": headers}}),
    )
    .json();
    assert_eq!(
        back["mcpServers"]["toolgate"]["env"],
        json!({"MCP_FAR_AUTHORIZATION": format!("Bearer {KEY}")})
    );
    let written = policy(&project);
    assert!(
        written.starts_with(super::POLICY)
            && written.contains("headers.X-Team = \"blue\"")
            && !written.contains(KEY),
        "{written}"
    );
}

#[test]
fn servers_that_need_different_values_in_one_variable_get_an_entry_each() {
    let server = |key: &str| json!({"command": "server", "env": {"API_KEY": key}});
    let back = import(
        &project(),
        json!({"home": server("one"), "work": server("two")}),
    )
    .json();
    assert_eq!(
        ["home", "work"].map(|name| &back["mcpServers"][name]["env"]["API_KEY"]),
        ["one", "two"]
    );
}

#[test]
fn it_changes_no_table_that_is_there_and_says_what_is_wrong_with_a_file() {
    let project = project();
    import(&project, json!({"sh": {"command": "another"}})).fails_with("another [mcp.sh] already");
    import(&project, json!({"empty": {}})).fails_with("either a `command` or a `url`");
    project.write("client.json", "{}");
    project
        .run(&["mcp", "import", "client.json"])
        .fails_with("no `mcpServers`");
    assert_eq!(policy(&project), super::POLICY);
}

#[test]
fn only_whole_words_make_a_variable_a_secret_and_it_says_which_it_took() {
    let plain = [
        "GIT_AUTHOR_EMAIL",
        "JIRA_PROJECT_KEY",
        "KEYBOARD",
        "MAX_TOKENS",
        "PROXY_BYPASS",
    ];
    let secret = [
        "API_KEY_2",
        "APIKEY",
        "AWS_CREDENTIALS",
        "DB_PASS",
        "NGROK_AUTHTOKEN",
        "PGPASSWORD",
        "STRIPE_KEY",
        "privateKeyPem",
    ];
    let env = Value::from_iter(plain.iter().chain(&secret).map(|name| (*name, "a value")));
    let project = project();
    let ran = import(&project, json!({"git": {"command": "server", "env": env}}));
    let taken = ran
        .stderr
        .lines()
        .find(|line| line.contains("taken for secrets"));
    let taken = taken.unwrap().to_owned();
    let back = ran.json()["mcpServers"]["toolgate"]["env"].take();
    for name in plain.iter().chain(&secret) {
        let is_secret = secret.contains(name);
        assert_eq!(
            (back.get(name).is_some(), taken.contains(name)),
            (is_secret, is_secret),
            "{name}"
        );
    }
}
