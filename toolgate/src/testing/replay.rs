//! An exported run as a test.

use std::future::IntoFuture;

use futures_util::future::BoxFuture;

use super::TestError;
use super::rerun::Rerun;
use crate::guard::{States, Toolbox, Tools};
use crate::journal::RunRecord;
use crate::{Agent, Policy};

/// Plays back what `toolgate audit export RUN` wrote, under today's agent and policy. Await the result.
///
/// The model's turns, the tools' results and people's answers come from the record, so no tool runs and no request is
/// sent. The text may hold several exports, one after the other.
///
/// ```no_run
/// # use toolgate::prelude::*;
/// # async fn test(agent: Agent) -> anyhow::Result<()> {
/// let export = std::fs::read_to_string("tests/runs/refund.jsonl")?;
/// toolgate::testing::replay(&export, &agent, Policy::load("toolgate.toml")?).await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// [`TestError::Unmet`] has the first difference: a verdict changed, a tool is gone or reads its arguments otherwise,
/// a guardrail objects, a limit is passed, or the answer does not fit the output type.
pub fn replay<O>(export: &str, agent: &Agent<O>, policy: Policy) -> Replay {
    Replay {
        export: export.to_owned(),
        agent: agent.cast(),
        policy,
        states: States::default(),
        rerun: Tools::default(),
    }
}

/// A replay to await. See [`replay`].
#[must_use = "a replay does nothing until it is awaited"]
pub struct Replay {
    export: String,
    agent: Agent<()>,
    policy: Policy,
    states: States,
    rerun: Tools,
}

impl Replay {
    /// Also runs these tools, with the recorded responses in place of the network. Each must make the same requests
    /// and return the same output. Whatever else such a tool does really happens.
    pub fn rerun(mut self, tools: impl Into<Tools>) -> Self {
        self.rerun = self.rerun.and(tools);
        self
    }

    /// A value for computed instructions, and for tools that are run again.
    pub fn state<T: Send + Sync + 'static>(mut self, value: T) -> Self {
        self.states.share(value);
        self
    }

    async fn run(self) -> Result<(), TestError> {
        let runs = RunRecord::import_all(&self.export)?;
        let tools =
            Toolbox::new(self.rerun).map_err(|error| TestError::Input(error.to_string()))?;
        self.agent.replay(&runs, &self.policy, &self.states).await?;
        let rerun = Rerun {
            tools,
            states: self.states,
        };
        rerun.check(&runs).await
    }
}

impl IntoFuture for Replay {
    type Output = Result<(), TestError>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}

impl std::fmt::Debug for Replay {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Replay({})", self.agent.name())
    }
}
