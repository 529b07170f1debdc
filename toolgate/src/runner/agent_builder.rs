//! Sets up an agent.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::agent::{Delegate, Guardrails, Instructions, Limits, Role};
use super::output::Contract;
use super::{Agent, RunContext};
use crate::ConfigError;
use crate::guard::{Guardrail, Needs, Tool, ToolReturn, Toolbox, Tools};
use crate::model::{Engine, Model, OfferedTools};
use crate::tool::ToolSpec;

/// Builds an [`Agent`].
#[must_use]
pub struct AgentBuilder<O = String> {
    parts: Parts,
    output: PhantomData<fn() -> O>,
}

struct Parts {
    name: String,
    instructions: Instructions,
    model: Option<Engine>,
    fallbacks: Vec<Engine>,
    tools: Tools,
    delegates: Vec<(ToolSpec, Delegate)>,
    team: Vec<Arc<Role>>,
    typed: bool,
    claims: bool,
    limits: Limits,
    guardrails: Guardrails,
}

impl AgentBuilder {
    pub(super) fn new(name: String) -> Self {
        let limits = Limits {
            turns: 20,
            tool_calls: None,
            tokens: None,
            duration: None,
            denials: 10,
            end_on_denial: false,
            retries: 3,
            history: None,
        };
        let (model, fallbacks, tools, delegates, team, guardrails) = Default::default();
        let instructions = Instructions::Fixed("".into());
        let parts = Parts {
            name,
            instructions,
            model,
            fallbacks,
            tools,
            delegates,
            team,
            typed: false,
            claims: false,
            limits,
            guardrails,
        };
        Self { parts, output: PhantomData }
    }

    /// Makes the agent answer with a `T`. An answer that does not fit is sent back to the model.
    pub fn output<T: DeserializeOwned + JsonSchema>(self) -> AgentBuilder<T> {
        AgentBuilder { parts: Parts { typed: true, ..self.parts }, output: PhantomData }
    }
}

impl<O> AgentBuilder<O> {
    fn set(mut self, change: impl FnOnce(&mut Parts)) -> Self {
        change(&mut self.parts);
        self
    }

    /// What the model is told before the conversation. Values in it are vouched for.
    pub fn instructions(self, text: impl Into<String>) -> Self {
        self.set(|parts| parts.instructions = Instructions::Fixed(text.into().into()))
    }

    /// Computes the instructions once for each run. They are recorded, and a resumed run keeps them.
    pub fn instructions_with(self, compute: impl Fn(&RunContext<'_>) -> String + Send + Sync + 'static) -> Self {
        self.set(|parts| parts.instructions = Instructions::Computed(Box::new(compute)))
    }

    /// The model.
    pub fn model(self, model: impl Model) -> Self {
        self.set(|parts| parts.model = Some(Engine::new(model)))
    }

    /// A model that takes a turn when the one before it cannot be reached or fails.
    pub fn fallback(self, model: impl Model) -> Self {
        self.set(|parts| parts.fallbacks.push(Engine::new(model)))
    }

    /// Adds tools.
    pub fn tools(self, tools: impl Into<Tools>) -> Self {
        self.set(|parts| parts.tools = std::mem::take(&mut parts.tools).and(tools))
    }

    /// Lets the model hand the conversation to `agent`, through the tool `transfer_to_NAME`.
    ///
    /// The run keeps the output type, the budgets and the guardrails of the agent that it began with. Those of
    /// `agent`'s guardrails that check output and tool results are added.
    pub fn handoff<T>(self, agent: &Agent<T>, description: impl Into<String>) -> Self {
        self.enlist(agent).handoff_to(agent.name(), description)
    }

    /// A handoff to an agent that is built later, such as back to the one that handed over.
    pub fn handoff_to(self, agent: &str, description: impl Into<String>) -> Self {
        let parameters = json!({"type": "object", "properties": {}, "additionalProperties": false});
        self.delegate(agent, format!("transfer_to_{agent}"), description.into(), parameters, true)
    }

    /// Offers `agent` as a tool of its own name. It gets a conversation of its own, within the same run.
    ///
    /// Its caps on turns, calls, tokens and time hold for each such conversation, beside the run's.
    pub fn agent_tool<T>(self, agent: &Agent<T>, description: impl Into<String>) -> Self {
        let input = json!({"type": "string", "description": "What to ask of the agent. It sees nothing else."});
        let parameters = json!({"type": "object", "properties": {"input": input}, "required": ["input"], "additionalProperties": false});
        self.enlist(agent).delegate(agent.name(), agent.name().to_owned(), description.into(), parameters, false)
    }

    fn enlist<T>(self, agent: &Agent<T>) -> Self {
        self.set(|parts| parts.team.extend(agent.team.values().chain([&agent.role]).cloned()))
    }

    fn delegate(self, agent: &str, tool: String, description: String, parameters: Value, is_handoff: bool) -> Self {
        let tool = tool.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
        let delegate = Delegate { agent: agent.into(), is_handoff };
        self.set(|parts| parts.delegates.push((ToolSpec::new(tool, description, parameters, &[]), delegate)))
    }

    /// Makes the agent answer with claims, each citing a call, and checks them against the record.
    ///
    /// An answer whose claims do not pass is sent back to the model, and never returned. Only the listed claims are
    /// checked, not the prose.
    pub fn checked_claims(self) -> Self {
        self.set(|parts| parts.claims = true)
    }

    /// How many turns the model may take in one run. The default is 20.
    pub fn max_turns(self, turns: u32) -> Self {
        self.set(|parts| parts.limits.turns = turns)
    }

    /// How many calls a run may ask for, those of sub-agents included.
    pub fn max_tool_calls(self, calls: u32) -> Self {
        self.set(|parts| parts.limits.tool_calls = Some(calls))
    }

    /// How many tokens a run may use before it takes no more turns, those of sub-agents included.
    pub fn max_total_tokens(self, tokens: u64) -> Self {
        self.set(|parts| parts.limits.tokens = Some(tokens))
    }

    /// How long a run may go on without pausing. An effect that is under way still finishes.
    pub fn max_duration(self, duration: Duration) -> Self {
        self.set(|parts| parts.limits.duration = Some(duration))
    }

    /// How many of a run's calls may be denied before it ends. The default is 10.
    pub fn max_denials(self, denials: u32) -> Self {
        self.set(|parts| parts.limits.denials = denials)
    }

    /// Ends a run at its first denied call, instead of telling the model and going on.
    pub fn end_on_denial(self) -> Self {
        self.set(|parts| parts.limits.end_on_denial = true)
    }

    /// How many times the model may try again after bad arguments, a refused answer or the same failing call.
    /// The default is three.
    pub fn max_retries(self, retries: u32) -> Self {
        self.set(|parts| parts.limits.retries = retries)
    }

    /// Sends the model at most so many of a session's earlier messages, cut at a message from the user.
    ///
    /// The journal, totals and taint keep all of them.
    pub fn max_history(self, messages: usize) -> Self {
        self.set(|parts| parts.limits.history = Some(messages))
    }

    /// Checks the user's text before the model or any tool sees it. An `Err` ends the run with that reason.
    pub fn input_guardrail<F>(self, check: impl Fn(String) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), String>> + Send + 'static,
    {
        self.set(|parts| parts.guardrails.input.push(Guardrail::new(check)))
    }

    /// Checks the answer, as text or JSON, before it is returned. An `Err` ends the run with that reason.
    pub fn output_guardrail<F>(self, check: impl Fn(String) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), String>> + Send + 'static,
    {
        self.set(|parts| parts.guardrails.output.push(Guardrail::new(check)))
    }

    /// Checks what each tool or sub-agent returns. On an `Err`, the model gets that reason in its place.
    pub fn tool_result_guardrail<F>(self, check: impl Fn(ToolReturn) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), String>> + Send + 'static,
    {
        self.set(|parts| parts.guardrails.tool_result.push(Guardrail::new(check)))
    }

    /// Checks that it has a model that can work as it is set up, and that its tools and the agents that it reaches
    /// have distinct names.
    #[track_caller]
    pub fn build(self) -> Result<Agent<O>, ConfigError>
    where
        O: DeserializeOwned + JsonSchema,
    {
        let Parts {
            name,
            instructions,
            model,
            fallbacks,
            mut tools,
            delegates,
            team,
            typed,
            claims,
            limits,
            guardrails,
        } = self.parts;
        if name.trim().is_empty() || name.contains(char::is_control) {
            return Err(ConfigError::new(format!("{name:?} cannot name an agent; give some text on one line")));
        }
        let model = model
            .ok_or_else(|| ConfigError::new(format!("agent `{name}` has no model; give it one with `.model(..)`")))?;
        let mut by_tool = HashMap::new();
        for (spec, delegate) in delegates {
            by_tool.insert(spec.name.clone(), delegate);
            tools = tools.and(Tool::untyped(spec, Needs::default(), None)?);
        }
        let mut members = HashMap::new();
        for member in team {
            if *member.name == *name
                || !Arc::ptr_eq(members.entry(member.name.clone()).or_insert_with(|| member.clone()), &member)
            {
                return Err(ConfigError::new(format!(
                    "two agents in the team of `{name}` are named `{}`; rename one",
                    member.name
                )));
            }
        }
        let tools = Toolbox::new(tools)?;
        let engines: Vec<_> = [model].into_iter().chain(fallbacks).collect();
        let specs: Vec<_> = tools.all().iter().map(Tool::spec).collect();
        for engine in &engines {
            engine.model.validate(&specs).map_err(|error| ConfigError::new(format!("agent `{name}`: {error}")))?;
        }
        let role = Role {
            contract: Contract::new::<O>(typed, claims)
                .map_err(|problem| ConfigError::new(format!("the output type of `{name}`: {problem}")))?,
            name: name.into(),
            instructions,
            engines,
            tools: OfferedTools::new(tools),
            delegates: by_tool,
            limits,
            guardrails,
            prepared: Default::default(),
        };
        Ok(Agent { role: Arc::new(role), team: Arc::new(members), output: PhantomData })
    }
}

impl<O> std::fmt::Debug for AgentBuilder<O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AgentBuilder").field("name", &self.parts.name).finish_non_exhaustive()
    }
}
