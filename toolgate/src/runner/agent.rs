//! An agent: a model, instructions, tools, and the other agents that it can bring in.

use std::collections::HashMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use secrecy::ExposeSecret as _;

use super::AgentBuilder;
use super::output::OutputFormat;
use super::summary::Summariser;
use crate::ConfigError;
use crate::gate::policy::ToolsSoFar;
use crate::guard::{Guard, GuardIdentity, Guardrail, RunContext, States, ToolReturn};
use crate::http::{Client, ClientConfig};
use crate::model::{ConfiguredModel, OfferedTools};
use crate::record::Cost;
use crate::tool::Definition;

/// A long stream is mostly framing, and is not held in memory.
const MAX_MODEL_RESPONSE: u64 = 256 << 20;

/// A model with instructions and tools, whose answer is an `O`. It is cheap to clone, and holds no run's state.
///
/// An agent only proposes calls. A [`Runner`](crate::Runner) puts each to its gates, and runs those that are allowed.
/// So build an agent once, and use it for any number of runs at a time.
///
/// ```
/// use toolgate::prelude::*;
/// use toolgate::testing::{self, ScriptedModel};
///
/// /// Look an order up.
/// #[function_tool(side_effects = [])]
/// fn order_status(order: String) -> String {
///     format!("{order} has shipped")
/// }
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// // In production, `toolgate::model::from_env()?`.
/// let model = ScriptedModel::new().call("order_status", json!({"order": "A-1"})).say("It has shipped.");
/// let agent = Agent::builder("support")
///     .instructions("Answer questions about orders.")
///     .model(model)
///     .tools(tools![order_status])
///     .build()?;
///
/// let runner = testing::runner().build().await?;
/// let run = runner.run(&agent, "Where is order A-1?").await?.finished()?;
/// assert_eq!(run.output(), "It has shipped.");
/// # Ok(()) }
/// ```
///
/// The answer is text, unless [`AgentBuilder::output`] gives it a type. [`AgentBuilder`] also has the limits, the
/// guardrails and the ways to bring in other agents.
///
/// # Errors
///
/// [`AgentBuilder::build`] checks what it can without a runner. The rest is checked when a run starts, before the
/// model is asked, and fails with [`RunErrorKind::Config`](crate::RunErrorKind::Config): a tool lacks its
/// [`State`](crate::State), the policy does not fit the tools, or a handoff names an agent that is not in the team.
pub struct Agent<O = String> {
    pub(super) config: Arc<AgentConfig>,
    /// Every other agent that a run of this one can reach, by name.
    pub(super) team: Arc<HashMap<Arc<str>, Arc<AgentConfig>>>,
    pub(super) output: PhantomData<fn() -> O>,
}

impl Agent {
    /// Starts to build an agent. Its name is in the journal, and a run resumes only under the same name.
    pub fn builder(name: impl Into<String>) -> AgentBuilder {
        AgentBuilder::new(name.into())
    }
}

impl<O> Agent<O> {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.config.name
    }

    pub(crate) fn cast<T>(&self) -> Agent<T> {
        Agent {
            config: self.config.clone(),
            team: self.team.clone(),
            output: PhantomData,
        }
    }

    pub(super) fn member(&self, name: &str) -> Result<&Arc<AgentConfig>, ConfigError> {
        let found = if name == &*self.config.name {
            Some(&self.config)
        } else {
            self.team.get(name)
        };
        found.ok_or_else(|| {
            ConfigError::new(format!(
                "the run needs the agent `{name}`, which `{}` cannot reach",
                self.config.name
            ))
        })
    }

    pub(super) fn members(&self) -> impl Iterator<Item = &Arc<AgentConfig>> {
        [&self.config].into_iter().chain(self.team.values())
    }

    /// The tools of every agent that a run of this one can reach.
    pub(super) fn tool_definitions(&self) -> Vec<Arc<Definition>> {
        self.members()
            .flat_map(|member| member.tools.toolbox().definitions())
            .collect()
    }

    /// Checks all that a run will need, before its first model request.
    pub(super) async fn prepare(&self, guard: &Guard, states: &States) -> Result<(), ConfigError> {
        if !self.config.is_checked_for(guard) {
            guard.check_policy(&self.tool_definitions(), ToolsSoFar::All)?;
        }
        for member in self.members() {
            states.check(member.tools.toolbox())?;
            for delegate in member.delegates.values() {
                self.member(&delegate.agent)?;
            }
            member.client(guard).await?;
        }
        Ok(())
    }
}

impl<O> Clone for Agent<O> {
    fn clone(&self) -> Self {
        self.cast()
    }
}

impl<O> fmt::Debug for Agent<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Agent")
            .field("name", &self.config.name)
            .field("tools", &self.config.tools.all())
            .finish_non_exhaustive()
    }
}

pub(super) enum Instructions {
    Fixed(Arc<str>),
    Computed(Box<dyn Fn(&RunContext<'_>) -> String + Send + Sync>),
}

impl Instructions {
    /// What the model is told in a run whose answer has this format.
    pub(super) fn text(&self, run: &RunContext<'_>, format: &OutputFormat) -> Arc<str> {
        let own = match self {
            Self::Fixed(text) => text.clone(),
            Self::Computed(compute) => compute(run).into(),
        };
        if format.hint.is_empty() {
            own
        } else {
            format!("{own}\n\n{}", format.hint).trim().into()
        }
    }
}

/// The agent behind one of another agent's tools.
pub(super) struct Delegate {
    pub(super) agent: Arc<str>,
    pub(super) kind: DelegateKind,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum DelegateKind {
    /// It takes the conversation over.
    Handoff,
    /// It has a conversation of its own.
    SubAgent,
}

pub(super) struct Limits {
    pub(super) turns: u32,
    pub(super) tool_calls: Option<u32>,
    pub(super) tokens: Option<u64>,
    pub(super) cost: Option<Cost>,
    pub(super) context: Option<u64>,
    pub(super) duration: Option<Duration>,
    pub(super) denials: u32,
    pub(super) end_on_denial: bool,
    pub(super) retries: u32,
    pub(super) history: Option<usize>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            turns: 20,
            tool_calls: None,
            tokens: None,
            cost: None,
            context: None,
            duration: None,
            denials: 10,
            end_on_denial: false,
            retries: 3,
            history: None,
        }
    }
}

#[derive(Default)]
pub(super) struct Guardrails {
    pub(super) input: Vec<Guardrail<String>>,
    pub(super) output: Vec<Guardrail<String>>,
    pub(super) tool_result: Vec<Guardrail<ToolReturn>>,
}

/// All that one agent was built with, apart from its team and its output type.
pub(super) struct AgentConfig {
    pub(super) name: Arc<str>,
    pub(super) instructions: Instructions,
    /// The model, then its fallbacks.
    pub(super) models: Vec<ConfiguredModel>,
    pub(super) tools: OfferedTools,
    /// The same with the tool that reads on in a long output, unless a model takes no more tools.
    pub(super) tools_with_reader: Option<OfferedTools>,
    pub(super) summariser: Option<Summariser>,
    pub(super) delegates: HashMap<String, Delegate>,
    pub(super) output_format: OutputFormat,
    pub(super) limits: Limits,
    pub(super) guardrails: Guardrails,
    /// The models' client, for the runner that it was last prepared for.
    pub(super) prepared: Mutex<Option<(GuardIdentity, Arc<Client>)>>,
}

impl AgentConfig {
    fn prepared_client(&self, guard: &Guard) -> Option<Arc<Client>> {
        let prepared = self.prepared.lock();
        prepared
            .as_ref()
            .filter(|(known, _)| known.is(guard))
            .map(|(_, client)| client.clone())
    }

    fn is_checked_for(&self, guard: &Guard) -> bool {
        self.prepared_client(guard).is_some()
    }

    /// The client for its models. The first call for a runner also declares its tools and endpoints there.
    pub(super) async fn client(&self, guard: &Guard) -> Result<Arc<Client>, ConfigError> {
        if let Some(client) = self.prepared_client(guard) {
            return Ok(client);
        }
        let network = guard.network();
        for secret in self.models.iter().flat_map(|model| &model.secrets) {
            network.secrets.learn(secret.expose_secret());
        }
        let config = ClientConfig::default()
            .for_models()
            .endpoints(self.models.iter().flat_map(|model| &model.endpoints));
        let client = network.client_from("model", config.max_response_bytes(MAX_MODEL_RESPONSE))?;
        Box::pin(guard.prepare(self.tools.toolbox(), vec![client.clone()])).await?;
        *self.prepared.lock() = Some((guard.identity(), client.clone()));
        Ok(client)
    }
}
