//! Sets up a runner: a guard's settings, and the hooks on its runs.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::cost::{CostScope, Pricing};
use super::stream::{Hook, Listeners};
use super::{Agent, RunEvent, Runner};
use crate::ConfigError;
use crate::guard::Builder;
use crate::record::{Price, RunId};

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
    prices: HashMap<String, Price>,
    caps: Vec<(f64, CostScope)>,
}

impl RunnerBuilder {
    /// Is shown what happens in every run, text deltas and the outcome aside. It only observes, and must not block.
    pub fn on_event(mut self, hook: impl Fn(RunId, &RunEvent) + Send + Sync + 'static) -> Self {
        self.own.hooks.push(Arc::new(hook));
        self
    }

    /// What the model with this name charges. Runs then record their cost, in the price's currency.
    pub fn price(mut self, model: impl Into<String>, price: Price) -> Self {
        self.own.prices.insert(model.into(), price);
        self
    }

    /// Takes no more turns for an actor whose runs have cost `max` within the last `window`, on any worker of the store.
    ///
    /// Runs with no actor share one total. Each tenant's actors are counted apart.
    pub fn max_cost_per_actor(mut self, max: f64, window: Duration) -> Self {
        self.own.caps.push((max, CostScope::Actor(window)));
        self
    }

    /// The same for all of a tenant's runs. Runs with no tenant share one total.
    pub fn max_cost_per_tenant(mut self, max: f64, window: Duration) -> Self {
        self.own.caps.push((max, CostScope::Tenant(window)));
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
        let ForRunner {
            hooks,
            prices,
            caps,
        } = std::mem::take(&mut self.own);
        let pricing = Arc::new(Pricing::new(prices, caps)?);
        let hooks: Arc<[Hook]> = hooks.into();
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
            pricing,
            background: Arc::default(),
        })
    }
}

impl fmt::Debug for ForRunner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ForRunner").finish_non_exhaustive()
    }
}
