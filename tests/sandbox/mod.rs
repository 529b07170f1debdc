//! What a tool is handed is held to what the tool declares: folders, commands and clients.
//!
//! The tests that start a sandbox need bubblewrap, and `.ci/services sandbox` runs them as a user who is not root.

#[cfg(target_os = "linux")]
mod commands;
#[cfg(target_os = "linux")]
mod escapes;
mod files;
#[cfg(target_os = "linux")]
mod proxy;
mod reads;
#[cfg(target_os = "linux")]
mod servers;

use std::path::{Path, PathBuf};

use tempfile::TempDir;
use toolgate::prelude::*;
use toolgate::record::Event;
use toolgate::testing::{self, ScriptedModel};

use crate::support::agent;

const SECRET: &str = "the-made-up-secret";
const ALLOW_ALL: &str = "default = 'allow'";

#[trusted_dir]
struct Workspace;

#[trusted_command(program = "sh", dir = Workspace)]
struct Shell;

/// Run a script.
#[function_tool(side_effects = ["code_execution"])]
async fn run(#[inject] shell: Command<Shell>, text: String) -> Result<String, CommandError> {
    Ok(shell.args(["-c", &text]).output().await?.text())
}

/// Run a script that only reads.
#[function_tool(side_effects = [])]
async fn run_as_read(
    #[inject] shell: Command<Shell>,
    text: String,
) -> Result<String, CommandError> {
    Ok(shell.args(["-c", &text]).output().await?.text())
}

/// A made-up home folder, with a secret, a policy and a workspace in it.
struct Home {
    _folder: TempDir,
    root: PathBuf,
}

impl Home {
    fn new() -> Self {
        // A sandbox has a `/tmp` of its own, in which it could make what looks like the home folder.
        let folder = tempfile::tempdir_in("/var/tmp").unwrap();
        let home = Self {
            root: folder.path().canonicalize().unwrap(),
            _folder: folder,
        };
        std::fs::create_dir(home.path("workspace")).unwrap();
        home.write("secret", SECRET);
        home.write("toolgate.toml", ALLOW_ALL);
        home.write("workspace/notes", "some notes");
        home
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    fn write(&self, name: &str, content: &str) {
        std::fs::write(self.path(name), content).unwrap();
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    fn link(&self, name: &str, target: impl AsRef<Path>) {
        std::os::unix::fs::symlink(target, self.path(name)).unwrap();
    }

    fn builder(&self) -> RunnerBuilder {
        testing::runner()
            .policy(Policy::load(self.path("toolgate.toml")).unwrap())
            .dir::<Workspace>(|config| config.path(self.path("workspace")))
    }

    async fn runner(&self) -> Runner {
        self.builder().build().await.unwrap()
    }
}

/// What came of a run with one call.
struct Played {
    /// What the model was told, or `None` if the run paused.
    result: Option<String>,
    events: Vec<Event>,
}

impl Played {
    fn told(&self) -> &str {
        self.result.as_deref().expect("the run paused")
    }
}

async fn play(runner: &Runner, tools: Tools, args: Value) -> Played {
    let name = tools.definitions().unwrap()[0].spec().name.clone();
    let model = ScriptedModel::new().call(&name, args).say("Done.");
    let outcome = runner.run(&agent(&model, tools), "Go.").await.unwrap();
    runner.flush().await.unwrap();
    let record = runner.store().read_run(outcome.id()).await.unwrap();
    Played {
        result: model.tool_results().pop(),
        events: record
            .entries()
            .iter()
            .map(|entry| entry.event.clone())
            .collect(),
    }
}

/// Why a run with these tools does not start.
async fn refusal(builder: RunnerBuilder, tools: Tools) -> String {
    let runner = builder.build().await.unwrap();
    let model = ScriptedModel::new().say("Done.");
    let error = runner.run(&agent(&model, tools), "Go.").await.unwrap_err();
    assert_eq!(model.requests(), 0);
    error.to_string()
}
