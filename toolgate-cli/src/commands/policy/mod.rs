//! `toolgate policy`: tries rules before they ship.

mod check;
mod edits;
mod replay;
mod suggest;
mod test;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use toolgate::{Definition, Policy, ToolSpec};

use super::approvals::Person;
use crate::input;
use crate::output::Output;
use crate::place::Place;

const NO_POLICY: &str = "there is no toolgate.toml here; give --policy, or run `toolgate init`";

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Validate a policy against the tools, point out likely mistakes, and show an edit that waits
    Check {
        #[command(flatten)]
        policy: PolicyFile,
        #[command(flatten)]
        tools: ToolsFile,
    },
    /// Judge written-out or exported runs; exits with 1 on an unmet `expect` or a changed verdict
    Test {
        /// JSON Lines of {input, actor?, calls: [{tool, args, output?, expect?}]}, or what `audit export RUN` wrote; `-` for standard input
        runs: PathBuf,
        #[command(flatten)]
        policy: PolicyFile,
        #[command(flatten)]
        tools: ToolsFile,
    },
    /// Show which recorded decisions a policy would change, and why
    Replay(PolicyFile),
    /// Print a least-privilege draft from the recorded runs
    Suggest,
    /// Put an edit into force that a tool may have made; `policy check` shows it first
    Accept {
        /// The version that you read, so that no later edit slips in
        version: Option<String>,
        #[command(flatten)]
        policy: PolicyFile,
        #[command(flatten)]
        by: Person,
    },
    /// Print the text of a policy that has decided calls
    Show {
        /// The version, as a run's record gives it
        version: String,
    },
}

#[derive(clap::Args)]
pub(crate) struct PolicyFile {
    /// The policy [default: TOOLGATE_POLICY, else toolgate.toml]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct ToolsFile {
    /// The tools, as `toolgate tools --json` prints them [default: those in the store]
    #[arg(long, value_name = "FILE")]
    tools: Option<PathBuf>,
}

impl Command {
    pub(crate) async fn run(self, place: &Place, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Check { policy, tools } => {
                let policy = policy.load_or_builtin()?;
                let replaced = waits_to_replace(&policy, place).await;
                ensure!(
                    &*policy.version() != "builtin" || replaced.is_some(),
                    NO_POLICY
                );
                check::run(
                    &policy,
                    tools.load(place, &policy).await?,
                    replaced.as_deref(),
                    output,
                )
            }
            Self::Test {
                runs,
                policy,
                tools,
            } => {
                let policy = policy.load()?;
                let tools = tools.load(place, &policy).await?;
                let tools =
                    tools.context("no tools are known; give --tools, or run an agent first")?;
                test::run(policy, tools, &runs, output).await
            }
            Self::Replay(policy) => {
                replay::run(&policy.load()?, &place.open_to_read().await?, output).await
            }
            Self::Suggest => suggest::run(&place.open_to_read().await?, output).await,
            Self::Accept {
                version,
                policy,
                by,
            } => {
                let store = place.open_existing().await?;
                edits::accept(
                    &policy.load_or_builtin()?,
                    version.as_deref(),
                    &by.name()?,
                    &store,
                    output,
                )
                .await
            }
            Self::Show { version } => {
                edits::show(&version, &place.open_to_read().await?, output).await
            }
        }
    }
}

/// The text that the policy waits to replace. A policy can be checked where there is no store, such as in CI.
async fn waits_to_replace(policy: &Policy, place: &Place) -> Option<String> {
    policy
        .waits_to_replace(&place.open_to_read().await.ok()?)
        .await
        .ok()?
}

impl PolicyFile {
    fn load(self) -> anyhow::Result<Policy> {
        let file = self.policy.or_else(Policy::path_from_env);
        Ok(Policy::load(file.context(NO_POLICY)?)?)
    }

    /// The built-in rules if there is no file, since removing the file is an edit too.
    fn load_or_builtin(self) -> anyhow::Result<Policy> {
        Ok(self.policy.map_or_else(Policy::from_env, Policy::load)?)
    }
}

impl ToolsFile {
    /// With those of the policy's own tables. `None` if it has none, and no agent has run yet.
    async fn load(
        self,
        place: &Place,
        policy: &Policy,
    ) -> anyhow::Result<Option<Vec<Arc<Definition>>>> {
        let mut specs: Vec<ToolSpec> = match &self.tools {
            Some(file) => input::json(file, "an array of tools, as from `toolgate tools --json`")?,
            None if place.is_unused()? => Vec::new(),
            None => place.open_to_read().await?.tools().await?,
        };
        let mut names = HashSet::new();
        for spec in &specs {
            ensure!(
                names.insert(spec.name.clone()),
                "two tools are named `{}`; remove one",
                spec.name
            );
        }
        specs.extend(
            policy
                .tool_tables()
                .into_iter()
                .filter(|table| !names.contains(&table.name)),
        );
        let is_known = self.tools.is_some() || !specs.is_empty();
        Ok(is_known
            .then(|| specs.into_iter().map(Definition::new).collect())
            .transpose()?)
    }
}
