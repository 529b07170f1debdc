//! Prices each request to a model, and stops a run at a cap on cost.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use toolgate_core::policy::Charge;

use super::agent::AgentConfig;
use super::conversation::{ActiveRun, ConversationRef};
use super::{Agent, RunErrorKind};
use crate::ConfigError;
use crate::journal::{RunLog, StoreError};
use crate::model::{ConfiguredModel, ModelError};
use crate::record::{Cost, Event, Price, Reply, Start, Usage, tokens_in};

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

    pub(super) fn has_prices(&self) -> bool {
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

impl ActiveRun {
    pub(super) async fn record_turns_cost(
        &self,
        conversation: ConversationRef<'_>,
        agent: &AgentConfig,
        model: &ConfiguredModel,
        result: &Result<Reply, ModelError>,
    ) -> Result<(), StoreError> {
        let input_tokens = self.request_size(conversation, agent).tokens;
        self.record_cost(conversation, model, input_tokens, result)
            .await
    }

    /// Records what a request cost. Where the provider gave no count, it goes by the estimate `input_tokens`.
    pub(super) async fn record_cost(
        &self,
        conversation: ConversationRef<'_>,
        model: &ConfiguredModel,
        input_tokens: u64,
        result: &Result<Reply, ModelError>,
    ) -> Result<(), StoreError> {
        let pricing = &self.runner.pricing;
        let estimate = |written: usize| Usage {
            input_tokens,
            output_tokens: tokens_in(written),
            ..Usage::default()
        };
        let usage = match result {
            _ if !pricing.has_prices() => return Ok(()),
            Ok(reply) if reply.usage.total_tokens() > 0 => reply.usage,
            Ok(reply) => estimate(reply.size()),
            Err(error) if error.was_answered() => estimate(0),
            Err(_) => return Ok(()),
        };
        let cost = pricing
            .prices
            .get(&model.name)
            .and_then(|price| price.of(usage));
        self.caller.record(Event::Spent {
            thread: conversation.thread,
            model: model.name.clone(),
            cost,
        });
        let log = &self.caller.log;
        match cost {
            Some(cost) if pricing.has_limits() => {
                let charges = pricing.charges(log.start(), cost);
                log.store().spend(log.start(), charges, log.now()).await
            }
            _ => Ok(()),
        }
    }
}
