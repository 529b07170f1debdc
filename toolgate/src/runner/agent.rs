//! An agent: a model, instructions, tools, and the other agents that it can bring in.

use std::collections::HashMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use secrecy::ExposeSecret as _;

use super::AgentBuilder;
use super::output::Contract;
use crate::ConfigError;
use crate::gate::policy::ToolsSoFar;
use crate::guard::{Guard, GuardIdentity, Guardrail, RunContext, States, ToolReturn};
use crate::http::{Client, ClientConfig};
use crate::model::{Engine, OfferedTools};
use crate::tool::Definition;

/// A long stream is mostly framing, and is not held in memory.
const MAX_MODEL_RESPONSE: u64 = 256 << 20;

/// A model with instructions and tools, whose answer is an `O`. It is cheap to clone, and holds no run's state.
pub struct Agent<O = String> {
    pub(super) role: Arc<Role>,
    /// Every other agent that a run of this one can reach, by name.
    pub(super) team: Arc<HashMap<Arc<str>, Arc<Role>>>,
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
        &self.role.name
    }

    pub(super) fn cast<T>(&self) -> Agent<T> {
        Agent { role: self.role.clone(), team: self.team.clone(), output: PhantomData }
    }

    pub(super) fn member(&self, name: &str) -> Result<&Arc<Role>, ConfigError> {
        let found = if name == &*self.role.name { Some(&self.role) } else { self.team.get(name) };
        found.ok_or_else(|| {
            ConfigError::new(format!("the run needs the agent `{name}`, which `{}` cannot reach", self.role.name))
        })
    }

    fn roles(&self) -> impl Iterator<Item = &Arc<Role>> {
        [&self.role].into_iter().chain(self.team.values())
    }

    /// The tools of every agent that a run of this one can reach.
    pub(super) fn definitions(&self) -> Vec<Arc<Definition>> {
        self.roles().flat_map(|role| role.tools.toolbox().definitions()).collect()
    }

    /// Checks all that a run will need, before its first model request.
    pub(super) async fn prepare(&self, guard: &Guard, states: &States) -> Result<(), ConfigError> {
        if !self.role.is_checked_for(guard) {
            guard.check_policy(&self.definitions(), ToolsSoFar::All)?;
        }
        for role in self.roles() {
            states.check(role.tools.toolbox())?;
            for delegate in role.delegates.values() {
                self.member(&delegate.agent)?;
            }
            role.client(guard).await?;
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
            .field("name", &self.role.name)
            .field("tools", &self.role.tools.all())
            .finish_non_exhaustive()
    }
}

pub(super) enum Instructions {
    Fixed(Arc<str>),
    Computed(Box<dyn Fn(&RunContext<'_>) -> String + Send + Sync>),
}

/// The agent behind one of another agent's tools.
pub(super) struct Delegate {
    pub(super) agent: Arc<str>,
    /// It takes the conversation over, instead of having one of its own.
    pub(super) is_handoff: bool,
}

pub(super) struct Limits {
    pub(super) turns: u32,
    pub(super) tool_calls: Option<u32>,
    pub(super) tokens: Option<u64>,
    pub(super) duration: Option<Duration>,
    pub(super) denials: u32,
    pub(super) end_on_denial: bool,
    pub(super) retries: u32,
    pub(super) history: Option<usize>,
}

#[derive(Default)]
pub(super) struct Guardrails {
    pub(super) input: Vec<Guardrail<String>>,
    pub(super) output: Vec<Guardrail<String>>,
    pub(super) tool_result: Vec<Guardrail<ToolReturn>>,
}

/// One agent's own part.
pub(super) struct Role {
    pub(super) name: Arc<str>,
    pub(super) instructions: Instructions,
    /// The model, then its fallbacks.
    pub(super) engines: Vec<Engine>,
    pub(super) tools: OfferedTools,
    pub(super) delegates: HashMap<String, Delegate>,
    pub(super) contract: Contract,
    pub(super) limits: Limits,
    pub(super) guardrails: Guardrails,
    /// The models' client, for the runner that it was last prepared for.
    pub(super) prepared: Mutex<Option<(GuardIdentity, Arc<Client>)>>,
}

impl Role {
    fn prepared_client(&self, guard: &Guard) -> Option<Arc<Client>> {
        let prepared = self.prepared.lock();
        prepared.as_ref().filter(|(known, _)| known.is(guard)).map(|(_, client)| client.clone())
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
        for secret in self.engines.iter().flat_map(|engine| &engine.secrets) {
            network.secrets.learn(secret.expose_secret());
        }
        let config = ClientConfig::default().endpoints(self.engines.iter().flat_map(|engine| &engine.endpoints));
        let client = network.client_from("model", config.max_response_bytes(MAX_MODEL_RESPONSE))?;
        Box::pin(guard.prepare(self.tools.toolbox(), vec![client.clone()])).await?;
        *self.prepared.lock() = Some((guard.identity(), client.clone()));
        Ok(client)
    }
}
