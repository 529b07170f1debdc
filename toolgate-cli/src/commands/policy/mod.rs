//! `toolgate policy`: tries rules before they ship.

mod check;
mod replay;
mod suggest;
mod test;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use toolgate::{Definition, Policy, ToolSpec};

use crate::input;
use crate::output::Output;
use crate::place::Place;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Validate a policy against the tools, and point out tools that no rule names
    Check {
        #[command(flatten)]
        policy: PolicyFile,
        #[command(flatten)]
        tools: ToolsFile,
    },
    /// Judge written-out runs; exits with 1 on an unmet `expect`
    Test {
        /// JSON Lines of {input, actor?, calls: [{tool, args, output?, expect?}]}; `-` for standard input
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
            Self::Check { policy, tools } => check::run(&policy.load()?, tools.load(place).await?, output),
            Self::Test { runs, policy, tools } => {
                let (policy, tools) = (policy.load()?, tools.load(place).await?);
                let tools = tools.context("no tools are known; give --tools, or run an agent first")?;
                test::run(policy, tools, &runs, output).await
            }
            Self::Replay(policy) => replay::run(&policy.load()?, &place.open_existing().await?, output).await,
            Self::Suggest => suggest::run(&place.open_existing().await?, output).await,
        }
    }
}

impl PolicyFile {
    fn load(self) -> anyhow::Result<Policy> {
        let file = self.policy.or_else(Policy::path_from_env);
        Ok(Policy::load(file.context("there is no toolgate.toml here; give --policy, or run `toolgate init`")?)?)
    }
}

impl ToolsFile {
    /// `None` in a project where no agent has run yet.
    async fn load(self, place: &Place) -> anyhow::Result<Option<Vec<Arc<Definition>>>> {
        let specs: Vec<ToolSpec> = match &self.tools {
            Some(file) => input::json(file, "an array of tools, as from `toolgate tools --json`")?,
            None if place.is_unused()? => return Ok(None),
            None => place.open_existing().await?.tools().await?,
        };
        let mut names = HashSet::new();
        for spec in &specs {
            ensure!(names.insert(&spec.name), "two tools are named `{}`; remove one", spec.name);
        }
        let is_known = self.tools.is_some() || !specs.is_empty();
        Ok(is_known.then(|| specs.into_iter().map(Definition::new).collect()).transpose()?)
    }
}
