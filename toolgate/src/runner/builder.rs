//! Sets up a runner: a guard's settings, and the hooks on its runs.

use std::fmt;
use std::sync::Arc;

use super::stream::{Hook, Listeners};
use super::{Agent, RunEvent, Runner};
use crate::ConfigError;
use crate::guard::Builder;
use crate::record::RunId;

/// Builds a [`Runner`]. By default it has the built-in rules and the store `.toolgate/toolgate.db`.
///
/// ```no_run
/// use toolgate::prelude::*;
///
/// struct Shop;
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let runner = RunnerBuilder::from_env().await?.state(Shop).approver(TerminalApprover).build().await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// See [`Builder`].
pub type RunnerBuilder = Builder<ForRunner>;

/// Marks a [`Builder`] of a [`Runner`].
#[derive(Default)]
pub struct ForRunner {
    hooks: Vec<Hook>,
}

impl RunnerBuilder {
    /// Is shown what happens in every run, text deltas and the outcome aside. It only observes, and must not block.
    pub fn on_event(mut self, hook: impl Fn(RunId, &RunEvent) + Send + Sync + 'static) -> Self {
        self.own.hooks.push(Arc::new(hook));
        self
    }

    /// Lets the policy name this agent's tools, handoffs and sub-agents before the agent has run.
    pub fn agent<O>(self, agent: &Agent<O>) -> Self {
        self.also_knowing(agent.tool_definitions())
    }

    /// Checks the policy against the tools and the gates, and opens the store.
    ///
    /// # Errors
    ///
    /// See [`Builder`].
    pub async fn build(mut self) -> Result<Runner, ConfigError> {
        let hooks: Arc<[Hook]> = std::mem::take(&mut self.own.hooks).into();
        let shared_hooks = hooks.clone();
        let observe = move |run| {
            Listeners {
                run,
                hooks: shared_hooks.clone(),
                sender: None,
            }
            .observer()
        };
        Ok(Runner {
            guard: self.build_guard(Some(Box::new(observe))).await?,
            hooks,
        })
    }
}

impl fmt::Debug for ForRunner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ForRunner").finish_non_exhaustive()
    }
}
