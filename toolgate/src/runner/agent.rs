//! An agent: a model, instructions, tools, and the other agents that it can bring in.

use std::collections::HashMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use secrecy::ExposeSecret as _;

use super::AgentBuilder;
use super::output::Contract;
use crate::ConfigError;
use crate::dispatch::{Dispatcher, Guardrail, State, States, ToolReturn, Toolbox};
use crate::http::{Client, ClientConfig};
use crate::model::Engine;
use crate::record::{Actor, RunId, Start};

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

    /// Checks all that a run will need, before its first model request.
    pub(super) async fn prepare(&self, dispatcher: &Arc<Dispatcher>, states: &States) -> Result<(), ConfigError> {
        for role in [&self.role].into_iter().chain(self.team.values()) {
            Dispatcher::check_states(&role.tools, states)?;
            role.delegates.values().try_for_each(|delegate| self.member(&delegate.agent).map(drop))?;
            role.client(dispatcher).await?;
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

/// What a run's instructions and state can be computed from.
pub struct RunContext<'a> {
    pub(super) start: &'a Start,
    pub(super) states: &'a States,
}

impl RunContext<'_> {
    /// The run.
    pub fn run_id(&self) -> RunId {
        self.start.run
    }

    /// Whom the run acts for.
    pub fn actor(&self) -> Option<&Actor> {
        self.start.actor.as_deref()
    }

    /// Its session.
    pub fn session(&self) -> Option<&str> {
        self.start.session.as_deref()
    }

    /// A value that was given to the runner or the run.
    pub fn state<T: Send + Sync + 'static>(&self) -> Option<State<T>> {
        self.states.get()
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
    pub(super) tools: Toolbox,
    pub(super) delegates: HashMap<String, Delegate>,
    pub(super) contract: Contract,
    pub(super) limits: Limits,
    pub(super) guardrails: Guardrails,
    /// The models' client, for the runner that it was last prepared for.
    pub(super) prepared: Mutex<Option<(Weak<Dispatcher>, Arc<Client>)>>,
}

impl Role {
    /// The client for its models. The first call for a runner also declares its tools and endpoints there.
    pub(super) async fn client(&self, dispatcher: &Arc<Dispatcher>) -> Result<Arc<Client>, ConfigError> {
        if let Some((_, client)) =
            self.prepared.lock().as_ref().filter(|(known, _)| known.as_ptr() == Arc::as_ptr(dispatcher))
        {
            return Ok(client.clone());
        }
        let network = &dispatcher.network;
        self.engines
            .iter()
            .flat_map(|engine| &engine.secrets)
            .for_each(|secret| network.secrets.learn(secret.expose_secret()));
        let config = ClientConfig::default().endpoints(self.engines.iter().flat_map(|engine| &engine.endpoints));
        let client = network.client_from("model", config.max_response_bytes(MAX_MODEL_RESPONSE))?;
        Box::pin(dispatcher.prepare(&self.tools, vec![client.clone()])).await?;
        *self.prepared.lock() = Some((Arc::downgrade(dispatcher), client.clone()));
        Ok(client)
    }
}
