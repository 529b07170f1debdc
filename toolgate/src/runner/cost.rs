//! Prices each request to a model, and stops a run at a cap on cost.

use std::collections::HashMap;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::BoxFuture;
use toolgate_core::policy::Charge;

use super::conversation::ActiveRun;
use super::{Agent, RunErrorKind};
use crate::ConfigError;
use crate::journal::{RunLog, StoreError};
use crate::model::{ConfiguredModel, Effort, ModelError};
use crate::record::{Cost, Event, Price, Reply, Start, Thread, Usage, tokens_in};

/// A cap on what models may cost.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct CostLimit {
    /// The amount.
    pub max: Cost,
    /// Whose spending counts.
    pub scope: CostScope,
}

/// Whose spending a [`CostLimit`] counts.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum CostScope {
    /// One run's, or one sub-agent's.
    Run,
    /// That of all one actor's runs within this time.
    Actor(Duration),
    /// That of all one tenant's runs within this time.
    Tenant(Duration),
}

impl fmt::Display for CostLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let max = self.max;
        let (who, window) = match self.scope {
            CostScope::Run => {
                return write!(
                    f,
                    "the run has cost its {max}; raise `max_cost` and resume it"
                );
            }
            CostScope::Actor(window) => ("actor", window),
            CostScope::Tenant(window) => ("tenant", window),
        };
        let window = humantime::format_duration(window);
        write!(
            f,
            "the {who}'s runs have cost their {max} for {window}; resume the run later, or raise `max_cost_per_{who}`"
        )
    }
}

impl CostLimit {
    /// What `cost` adds to this limit's total over time, for a run with this start.
    fn charge(&self, start: &Start, cost: Cost) -> Option<Charge> {
        let actor = start.actor.as_ref().map(|actor| actor.id.clone());
        let (who, key, window) = match self.scope {
            CostScope::Run => return None,
            CostScope::Actor(window) => ("actor", actor.unwrap_or_default(), window),
            // The store keeps every total within its tenant.
            CostScope::Tenant(window) => ("tenant", String::new(), window),
        };
        let rule = format!("cost:{who}:{}", window.as_millis());
        Some(Charge::of_cost(rule, key, cost, self.max, window))
    }
}

/// The amount of a cap, as the setting `name` gave it.
pub(super) fn cap(name: &str, max: f64) -> Result<Cost, ConfigError> {
    Cost::new(max)
        .ok_or_else(|| ConfigError::new(format!("`{name}` is {max}; give an amount from zero up")))
}

/// A runner's prices, and its caps over time.
#[derive(Default)]
pub(super) struct Pricing {
    prices: HashMap<String, Price>,
    limits: Vec<CostLimit>,
}

impl Pricing {
    pub(super) fn new(
        prices: HashMap<String, Price>,
        caps: Vec<(f64, CostScope)>,
    ) -> Result<Self, ConfigError> {
        for (model, price) in &prices {
            if price.of(Usage::default()).is_none() {
                return Err(ConfigError::new(format!(
                    "the price of `{model}` is {price:?}; give amounts from zero up"
                )));
            }
        }
        let mut limits: Vec<CostLimit> = Vec::new();
        for (max, scope) in caps {
            if let CostScope::Actor(window) | CostScope::Tenant(window) = scope
                && window < Duration::from_secs(1)
            {
                return Err(ConfigError::new(
                    "a cap on cost over time needs a span of a second or more",
                ));
            }
            // Two caps for one span would book each turn twice.
            limits.retain(|limit| limit.scope != scope);
            limits.push(CostLimit {
                max: cap("max_cost_per_..", max)?,
                scope,
            });
        }
        Ok(Self { prices, limits })
    }

    fn has_prices(&self) -> bool {
        !self.prices.is_empty()
    }

    pub(super) fn has_limits(&self) -> bool {
        !self.limits.is_empty()
    }

    /// Fails if a cap holds for a run of this agent, and a model that the run can reach has no price.
    pub(super) fn check_prices(&self, agent: &Agent<()>) -> Result<(), ConfigError> {
        if !self.has_limits() && agent.members().all(|member| member.limits.cost.is_none()) {
            return Ok(());
        }
        let mut models = agent.members().flat_map(|member| &member.models);
        match models.find(|model| !self.prices.contains_key(&model.name)) {
            None => Ok(()),
            Some(ConfiguredModel { name, .. }) => Err(ConfigError::new(format!(
                "there is a cap on cost, and the model `{name}` has no price; give the runner one with \
                 `.price({name:?}, Price::per_million_tokens(..))`"
            ))),
        }
    }

    fn charges(&self, start: &Start, cost: Cost) -> Vec<Charge> {
        self.limits
            .iter()
            .filter_map(|limit| limit.charge(start, cost))
            .collect()
    }

    /// Fails if the run's actor or tenant has nothing left to spend.
    pub(super) async fn check_limits(&self, log: &RunLog) -> Result<(), RunErrorKind> {
        let charges = self.charges(log.start(), Cost::from_billionths(1));
        let exceeded = log
            .store()
            .would_overspend(log.start(), charges, log.now())
            .await?;
        match self
            .limits
            .iter()
            .zip(exceeded)
            .find(|(_, exceeded)| *exceeded)
        {
            Some((limit, _)) => Err(RunErrorKind::MaxCost(*limit)),
            None => Ok(()),
        }
    }
}

/// Records what one request to a model costs, also if the run is dropped or cancelled in the middle of it.
pub(super) struct Meter<'a> {
    /// `None` once that is recorded, and for a runner that has no prices.
    run: Option<&'a ActiveRun>,
    thread: Thread,
    model: &'a str,
    /// An estimate, for where the provider gives no count.
    input_tokens: u64,
    pub(super) effort: Effort,
}

impl ActiveRun {
    pub(super) fn meter<'a>(
        &'a self,
        thread: Thread,
        model: &'a ConfiguredModel,
        input_tokens: impl FnOnce() -> u64,
    ) -> Meter<'a> {
        let has_prices = self.runner.pricing.has_prices();
        Meter {
            run: has_prices.then_some(self),
            thread,
            model: &model.name,
            input_tokens: if has_prices { input_tokens() } else { 0 },
            effort: Effort::default(),
        }
    }
}

impl Meter<'_> {
    pub(super) async fn finish(
        mut self,
        result: &Result<Reply, ModelError>,
    ) -> Result<(), StoreError> {
        let Some(run) = self.run.take() else {
            return Ok(());
        };
        let failed_attempts = self.effort.failed_attempts.load(Ordering::Relaxed);
        let usage = match result {
            Ok(reply) => {
                let mut usage = reply.usage;
                if usage.total_tokens() == 0 {
                    usage.input_tokens = self.input_tokens;
                    usage.output_tokens = tokens_in(reply.size());
                }
                usage.input_tokens = usage
                    .input_tokens
                    .saturating_add(self.input_tokens.saturating_mul(failed_attempts));
                usage
            }
            Err(error) => {
                let has_streamed = self.effort.streamed_bytes.load(Ordering::Relaxed) > 0;
                if failed_attempts == 0 && !has_streamed && !error.was_answered() {
                    return Ok(());
                }
                self.usage_without_a_reply()
            }
        };
        match self.record(run, usage) {
            Some(booking) => booking.await,
            None => Ok(()),
        }
    }

    fn usage_without_a_reply(&self) -> Usage {
        let count = |counter: &AtomicU64| counter.load(Ordering::Relaxed);
        let streamed = tokens_in(count(&self.effort.streamed_bytes) as usize);
        Usage {
            input_tokens: self
                .input_tokens
                .saturating_mul(count(&self.effort.failed_attempts).max(1)),
            output_tokens: streamed.max(count(&self.effort.cut_off_tokens)),
            ..Usage::default()
        }
    }

    /// Returns what is left to do, if there are caps over time to book it against.
    fn record(
        &self,
        run: &ActiveRun,
        usage: Usage,
    ) -> Option<BoxFuture<'static, Result<(), StoreError>>> {
        let pricing = &run.runner.pricing;
        let cost = pricing
            .prices
            .get(self.model)
            .and_then(|price| price.of(usage));
        run.caller.record(Event::Spent {
            thread: self.thread,
            model: self.model.to_owned(),
            cost,
        });
        let log = &run.caller.log;
        let charges = pricing.charges(log.start(), cost.filter(|_| pricing.has_limits())?);
        let store = log.store().clone();
        let start = log.start().clone();
        Some(Box::pin(async move {
            store.spend(&start, charges, store.now()).await
        }))
    }
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        if let Some(run) = self.run
            && let Some(booking) = self.record(run, self.usage_without_a_reply())
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(booking);
        }
    }
}
