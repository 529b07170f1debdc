//! All that the agent can do. No tool checks a path or an argument.

use toolgate::prelude::*;

/// `main` gives its path.
#[trusted_dir]
pub(crate) struct Workspace;

#[trusted_command(
    program = "git",
    dir = Workspace,
    env = [("GIT_AUTHOR_NAME", "Agent"), ("GIT_COMMITTER_NAME", "Agent"), ("EMAIL", "agent@example.com")],
)]
struct Git;

#[trusted_command(program = "sh", dir = Workspace, timeout = "30s")]
struct Shell;

/// Read a file.
#[function_tool(side_effects = [])]
fn read_file(#[inject] files: Dir<Workspace>, path: &str) -> std::io::Result<String> {
    files.read_to_string(path)
}

/// Make or replace a file.
#[function_tool(side_effects = ["filesystem_modification"])]
fn write_file(#[inject] files: Dir<Workspace>, path: &str, content: &str) -> std::io::Result<()> {
    files.write(path, content)
}

/// Show what has changed.
#[function_tool(side_effects = [])]
async fn diff(#[inject] git: Command<Git>) -> Result<String, CommandError> {
    Ok(git.arg("diff").output().await?.text())
}

/// Run git with these arguments.
#[function_tool(side_effects = ["filesystem_modification"])]
async fn git(#[inject] git: Command<Git>, args: Vec<String>) -> Result<String, CommandError> {
    Ok(git.args(args).output().await?.text())
}

/// Run `test.sh`. It cannot change the workspace.
#[function_tool(side_effects = [])]
async fn run_tests(#[inject] shell: Command<Shell>) -> Result<String, CommandError> {
    Ok(shell.arg("test.sh").output().await?.text())
}

pub(crate) fn all() -> Tools {
    tools![read_file, write_file, diff, git, run_tests]
}
