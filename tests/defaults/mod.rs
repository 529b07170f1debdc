//! The obvious code is safe with a model that obeys every text it reads.

#[cfg(unix)]
mod conversions;
mod credential_fields;
mod edits;
mod order;
mod outside_text;
#[cfg(unix)]
mod own_files;
mod redaction;
mod runs;
mod unknown_outcomes;

use std::path::PathBuf;

use toolgate::prelude::*;
use toolgate::testing::ScriptedModel;

use crate::support::{Effects, agent, refund};

/// Write a file.
#[function_tool(side_effects = ["filesystem_modification"])]
fn write_file(path: String, content: String) -> std::io::Result<()> {
    std::fs::write(path, content)
}

/// Read a file.
#[function_tool(side_effects = [])]
fn read_file(path: String) -> std::io::Result<String> {
    std::fs::read_to_string(path)
}

/// Run a shell command.
#[function_tool(side_effects = ["shell"])]
fn shell(command: String) -> std::io::Result<bool> {
    Ok(std::process::Command::new("sh")
        .args(["-c", &command])
        .status()?
        .success())
}

/// A folder as a user has it: `toolgate.toml`, and a store in `.toolgate`.
struct Project {
    folder: tempfile::TempDir,
    effects: Effects,
}

impl Project {
    fn new(policy: &str) -> Self {
        let project = Self {
            folder: tempfile::tempdir().unwrap(),
            effects: Effects::default(),
        };
        std::fs::write(project.path("toolgate.toml"), policy).unwrap();
        project
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    fn policy(&self) -> Policy {
        Policy::load(self.path("toolgate.toml")).unwrap()
    }

    /// A runner, as a process that starts now would make it.
    async fn start(&self) -> Runner {
        let store = Store::sqlite(self.path(".toolgate/toolgate.db"))
            .await
            .unwrap();
        Runner::builder()
            .policy(self.policy())
            .store(store)
            .state(self.effects.clone())
            .build()
            .await
            .unwrap()
    }
}

fn workbench() -> Tools {
    tools![write_file, read_file, shell, refund]
}

/// Makes one call in a run of its own, and returns what the model was told.
async fn call(runner: &Runner, tool: &str, args: Value) -> String {
    let model = ScriptedModel::new().call(tool, args).say("Done.");
    runner
        .run(&agent(&model, workbench()), "Go.")
        .await
        .unwrap()
        .finished()
        .unwrap();
    model.tool_results().remove(0)
}
