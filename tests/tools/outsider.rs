//! A program outside the checkout, which gets toolgate from git under another name and has its tools in a second crate.

use std::path::Path;
use std::process::Command;

const LIBRARY: &str = r#"
#[gate::tool_type]
pub struct Pair {
    a: i32,
    #[serde(default)]
    b: i32,
}

#[gate::trusted_http(endpoints = ["GET https://api.example.com/items"])]
pub struct Api;

/// Add two numbers.
#[gate::function_tool(side_effects = [])]
async fn add(#[inject] _http: gate::Http<Api>, pair: Pair) -> i32 {
    pair.a + pair.b
}
"#;

const PROGRAM: &str = r#"
use gate::prelude::*;
use library as _;

/// Remove a file.
#[function_tool(side_effects = ["data_deletion"])]
fn remove(path: &str) -> std::io::Result<()> {
    std::fs::remove_file(path)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let calls = [("add", json!({"pair": {"a": 2, "b": 3}})), ("remove", json!({"path": "Cargo.toml"}))];
    let model = gate::testing::ScriptedModel::new().calls(calls).say("done");
    let agent = Agent::builder("outsider").model(model.clone()).tools(Tools::registered()).build()?;
    Runner::builder().build().await?.run(&agent, "go").await?.finished()?;
    println!("{}", model.tool_results().join("\n"));
    Ok(())
}
"#;

fn write_crate(folder: &Path, name: &str, more: &str, (file, source): (&str, &str)) {
    let checkout = toolgate::http::Url::from_file_path(env!("CARGO_MANIFEST_DIR")).unwrap();
    let manifest = format!(
        "[package]\nname = '{name}'\nedition = '2021'\n\n[dependencies]\ngate = {{ package = 'toolgate', git = '{checkout}' }}\n{more}"
    );
    std::fs::create_dir_all(folder.join("src")).unwrap();
    std::fs::write(folder.join("Cargo.toml"), manifest).unwrap();
    std::fs::write(folder.join("src").join(file), source).unwrap();
}

/// It builds the last commit, not the working tree, in the profile that `OUTSIDER_PROFILE` names.
#[test]
#[ignore = "builds every dependency afresh; run `.ci/services outsider`"]
fn a_crate_outside_the_checkout_runs_tools_from_two_crates() {
    let folder = tempfile::tempdir().unwrap();
    let more = "tokio = { version = '1', features = ['macros', 'rt-multi-thread'] }\nlibrary.path = 'library'\n\n\
        [profile.dev]\ndebug = false\n\n[profile.release]\nlto = true\n";
    write_crate(folder.path(), "outsider", more, ("main.rs", PROGRAM));
    write_crate(
        &folder.path().join("library"),
        "library",
        "",
        ("lib.rs", LIBRARY),
    );

    let profile = std::env::var("OUTSIDER_PROFILE").unwrap_or_else(|_| "dev".into());
    let ran = Command::new(env!("CARGO"))
        .args(["run", "--profile", &profile])
        .current_dir(&folder)
        .output()
        .unwrap();
    let told = String::from_utf8_lossy(&ran.stdout);
    assert!(
        told.starts_with("5\nDENY"),
        "{told}{}",
        String::from_utf8_lossy(&ran.stderr)
    );
    assert!(ran.status.success() && folder.path().join("Cargo.toml").exists());
}
