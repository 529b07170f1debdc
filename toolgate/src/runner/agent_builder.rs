//! Sets up an agent.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::agent::{AgentConfig, Delegate, DelegateKind, Guardrails, Instructions, Limits};
use super::compact::MIN_WINDOW;
use super::output::{OutputFormat, OutputOptions};
use super::read_output::READER;
use super::summary::Summariser;
use super::{Agent, RunContext};
use crate::ConfigError;
use crate::guard::{Guardrail, Needs, Tool, ToolReturn, Toolbox, Tools};
use crate::model::{ConfiguredModel, Model, ModelError, OfferedTools};
use crate::record::Message;
use crate::tool::ToolSpec;

/// Builds an [`Agent`]. Start with [`Agent::builder`]. Only the model must be given.
///
/// ```
/// use toolgate::prelude::*;
/// use toolgate::testing::{self, ScriptedModel};
///
/// #[tool_type]
/// struct Triage {
///     urgent: bool,
/// }
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let agent = Agent::builder("triage")
///     .instructions("Say whether the ticket is urgent.")
///     .model(ScriptedModel::new().say(json!({"urgent": true})))
///     .output::<Triage>()
///     .max_turns(3)
///     .input_guardrail(|ticket| async move {
///         if ticket.len() > 10_000 { Err("the ticket is too long".into()) } else { Ok(()) }
///     })
///     .build()?;
///
/// let runner = testing::runner().build().await?;
/// let run = runner.run(&agent, "The shop is down.").await?.finished()?;
/// assert!(run.output().urgent);
/// # Ok(()) }
/// ```
///
/// | To | Use |
/// |---|---|
/// | Say what it does | [`instructions`](Self::instructions), [`tools`](Self::tools) |
/// | Choose who answers | [`model`](Self::model), [`fallback`](Self::fallback) |
/// | Shape and check the answer | [`output`](Self::output), [`checked_claims`](Self::checked_claims) |
/// | Bring in other agents | [`handoff`](Self::handoff), [`agent_tool`](Self::agent_tool) |
/// | Bound a run | [`max_turns`](Self::max_turns) and the other `max_` methods |
/// | Check text | [`input_guardrail`](Self::input_guardrail) and the other guardrails |
///
/// # Errors
///
/// No setting fails by itself. [`AgentBuilder::build`] checks them together.
#[must_use]
pub struct AgentBuilder<O = String> {
    parts: Parts,
    output: PhantomData<fn() -> O>,
}

struct Parts {
    name: String,
    instructions: Instructions,
    model: Option<ConfiguredModel>,
    fallbacks: Vec<ConfiguredModel>,
    tools: Tools,
    delegates: Vec<(ToolSpec, Delegate)>,
    team: Vec<Arc<AgentConfig>>,
    output: OutputOptions,
    limits: Limits,
    max_cost: Option<f64>,
    summariser: Option<Summariser>,
    guardrails: Guardrails,
}

impl AgentBuilder {
    pub(super) fn new(name: String) -> Self {
        let parts = Parts {
            name,
            instructions: Instructions::Fixed("".into()),
            model: None,
            fallbacks: Vec::new(),
            tools: Tools::default(),
            delegates: Vec::new(),
            team: Vec::new(),
            output: OutputOptions::default(),
            limits: Limits::default(),
            max_cost: None,
            summariser: None,
            guardrails: Guardrails::default(),
        };
        Self {
            parts,
            output: PhantomData,
        }
    }

    /// Makes the agent answer with a `T`. An answer that does not fit is sent back to the model.
    pub fn output<T: DeserializeOwned + JsonSchema>(mut self) -> AgentBuilder<T> {
        self.parts.output.typed = true;
        AgentBuilder {
            parts: self.parts,
            output: PhantomData,
        }
    }
}

impl<O> AgentBuilder<O> {
    /// What the model is told before the conversation. Values in it are vouched for.
    pub fn instructions(mut self, text: impl Into<String>) -> Self {
        self.parts.instructions = Instructions::Fixed(text.into().into());
        self
    }

    /// Computes the instructions once for each run. They are recorded, and a resumed run keeps them.
    pub fn instructions_with(
        mut self,
        compute: impl Fn(&RunContext<'_>) -> String + Send + Sync + 'static,
    ) -> Self {
        self.parts.instructions = Instructions::Computed(Box::new(compute));
        self
    }

    /// The model.
    pub fn model(mut self, model: impl Model) -> Self {
        self.parts.model = Some(ConfiguredModel::new(model));
        self
    }

    /// A model that takes a turn when the one before it cannot be reached or fails.
    pub fn fallback(mut self, model: impl Model) -> Self {
        self.parts.fallbacks.push(ConfiguredModel::new(model));
        self
    }

    /// Adds tools.
    pub fn tools(mut self, tools: impl Into<Tools>) -> Self {
        self.parts.tools = self.parts.tools.and(tools);
        self
    }

    /// Lets the model hand the conversation to `agent`, through the tool `transfer_to_NAME`.
    ///
    /// The run keeps the output type, the budgets and the guardrails of the agent that it began with. Those of
    /// `agent`'s guardrails that check output and tool results are added.
    pub fn handoff<T>(self, agent: &Agent<T>, description: impl Into<String>) -> Self {
        self.add_to_team(agent)
            .handoff_to(agent.name(), description)
    }

    /// A handoff to an agent that is built later, such as back to the one that handed over.
    pub fn handoff_to(self, agent: &str, description: impl Into<String>) -> Self {
        let parameters = json!({"type": "object", "properties": {}, "additionalProperties": false});
        let delegate = Delegate {
            agent: agent.into(),
            kind: DelegateKind::Handoff,
        };
        self.add_delegate(
            &format!("transfer_to_{agent}"),
            description.into(),
            parameters,
            delegate,
        )
    }

    /// Offers `agent` as a tool of its own name. It gets a conversation of its own, within the same run.
    ///
    /// Its caps on turns, calls, tokens and time hold for each such conversation, beside the run's.
    pub fn agent_tool<T>(self, agent: &Agent<T>, description: impl Into<String>) -> Self {
        let parameters = json!({
            "type": "object",
            "properties": {
                "input": {"type": "string", "description": "What to ask of the agent. It sees nothing else."},
            },
            "required": ["input"],
            "additionalProperties": false,
        });
        let delegate = Delegate {
            agent: agent.name().into(),
            kind: DelegateKind::SubAgent,
        };
        self.add_to_team(agent)
            .add_delegate(agent.name(), description.into(), parameters, delegate)
    }

    fn add_to_team<T>(mut self, agent: &Agent<T>) -> Self {
        self.parts.team.extend(agent.team.values().cloned());
        self.parts.team.push(agent.config.clone());
        self
    }

    fn add_delegate(
        mut self,
        tool: &str,
        description: String,
        parameters: Value,
        delegate: Delegate,
    ) -> Self {
        // An agent's name may be any text, and a tool's may not.
        let tool = tool.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
        self.parts
            .delegates
            .push((ToolSpec::new(tool, description, parameters, &[]), delegate));
        self
    }

    /// Makes the agent answer with claims, each citing a call, and checks them against the record.
    ///
    /// An answer whose claims do not pass is sent back to the model, and never returned. Only the listed claims are
    /// checked, not the prose.
    pub fn checked_claims(mut self) -> Self {
        self.parts.output.claims = true;
        self
    }

    /// How many turns the model may take in one run. The default is 20.
    pub fn max_turns(mut self, turns: u32) -> Self {
        self.parts.limits.turns = turns;
        self
    }

    /// How many calls a run may ask for, those of sub-agents included.
    pub fn max_tool_calls(mut self, calls: u32) -> Self {
        self.parts.limits.tool_calls = Some(calls);
        self
    }

    /// How many tokens a run may use before it takes no more turns, those of sub-agents included.
    pub fn max_total_tokens(mut self, tokens: u64) -> Self {
        self.parts.limits.tokens = Some(tokens);
        self
    }

    /// What a run's models may cost before it takes no more turns, those of sub-agents included.
    ///
    /// It is in the currency of the runner's [prices](crate::RunnerBuilder::price). A run does not start if a model
    /// that it can reach has none.
    pub fn max_cost(mut self, max: f64) -> Self {
        self.parts.max_cost = Some(max);
        self
    }

    /// How long a run may go on without pausing. An effect that is under way still finishes.
    pub fn max_duration(mut self, duration: Duration) -> Self {
        self.parts.limits.duration = Some(duration);
        self
    }

    /// How many of a run's calls may be denied before it ends. The default is 10.
    pub fn max_denials(mut self, denials: u32) -> Self {
        self.parts.limits.denials = denials;
        self
    }

    /// Ends a run at its first denied call, instead of telling the model and going on.
    pub fn end_on_denial(mut self) -> Self {
        self.parts.limits.end_on_denial = true;
        self
    }

    /// How many times the model may try again after bad arguments, a refused answer or the same failing call.
    /// The default is three.
    pub fn max_retries(mut self, retries: u32) -> Self {
        self.parts.limits.retries = retries;
        self
    }

    /// Sends the model at most so many of a session's earlier messages, cut at a message from the user.
    ///
    /// The journal, totals and taint keep all of them.
    pub fn max_history(mut self, messages: usize) -> Self {
        self.parts.limits.history = Some(messages);
        self
    }

    /// Compacts the context before it has this many tokens.
    ///
    /// Without it, the model's window is learnt from its first refusal. Set it to spend less on each turn, or for a
    /// server that cuts a long request without a word.
    pub fn max_context_tokens(mut self, tokens: u64) -> Self {
        self.parts.limits.context = Some(tokens);
        self
    }

    /// Writes the summary of old turns when the context is compacted, in place of the agent's model.
    ///
    /// It gets the messages that are to go, which start with the last summary if there was one. An `Err` stops the
    /// run, which can be resumed.
    pub fn summary_with<F, E>(
        mut self,
        summarise: impl Fn(Vec<Message>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        self.parts.summariser = Some(Box::new(move |messages| {
            let summary = summarise(messages);
            Box::pin(async move { summary.await.map_err(ModelError::other) })
        }));
        self
    }

    /// Checks the user's text before the model or any tool sees it. An `Err` ends the run with that reason.
    pub fn input_guardrail<F>(mut self, check: impl Fn(String) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), String>> + Send + 'static,
    {
        self.parts.guardrails.input.push(Guardrail::new(check));
        self
    }

    /// Checks the answer, as text or JSON, before it is returned. An `Err` ends the run with that reason.
    pub fn output_guardrail<F>(
        mut self,
        check: impl Fn(String) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), String>> + Send + 'static,
    {
        self.parts.guardrails.output.push(Guardrail::new(check));
        self
    }

    /// Checks what each tool or sub-agent returns. On an `Err`, the model gets that reason in its place.
    pub fn tool_result_guardrail<F>(
        mut self,
        check: impl Fn(ToolReturn) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), String>> + Send + 'static,
    {
        self.parts
            .guardrails
            .tool_result
            .push(Guardrail::new(check));
        self
    }

    /// Checks the settings, and makes the agent.
    ///
    /// # Errors
    ///
    /// - The name is blank, or is not on one line.
    /// - There is no model, or a model cannot work as it is set up or with so many tools.
    /// - A tool's declaration or the output type's schema is not valid.
    /// - `max_cost` is below zero, or `max_context_tokens` below 1,000.
    /// - Two tools, or two of the agents that it reaches, have the same name.
    #[track_caller]
    pub fn build(self) -> Result<Agent<O>, ConfigError>
    where
        O: DeserializeOwned + JsonSchema,
    {
        let parts = self.parts;
        let name = parts.name;
        if name.trim().is_empty() || name.contains(char::is_control) {
            return Err(ConfigError::new(format!(
                "{name:?} cannot name an agent; give some text on one line"
            )));
        }
        let Some(model) = parts.model else {
            return Err(ConfigError::new(format!(
                "agent `{name}` has no model; give it one with `.model(..)`"
            )));
        };
        let mut models = vec![model];
        models.extend(parts.fallbacks);

        // A handoff or a sub-agent is a tool with no body, so the gates judge it like any other.
        let mut tools = parts.tools;
        let mut delegates = HashMap::new();
        for (spec, delegate) in parts.delegates {
            delegates.insert(spec.name.clone(), delegate);
            tools = tools.and(Tool::untyped(spec, Needs::default(), None)?);
        }
        let team = team_by_name(&name, parts.team)?;
        let tools_with_reader = Toolbox::new(tools.clone().and(READER.clone()))?;
        let tools = Toolbox::new(tools)?;
        let validate = |tools: &Toolbox| {
            let specs: Vec<_> = tools.all().iter().map(Tool::spec).collect();
            models
                .iter()
                .try_for_each(|configured| configured.model.validate(&specs))
        };
        validate(&tools).map_err(|error| ConfigError::new(format!("agent `{name}`: {error}")))?;
        let tools_with_reader = validate(&tools_with_reader)
            .is_ok()
            .then(|| OfferedTools::new(tools_with_reader));

        let mut limits = parts.limits;
        if let Some(max) = parts.max_cost {
            limits.cost = Some(super::cost::cap("max_cost", max)?);
        }
        if limits.context.is_some_and(|tokens| tokens < MIN_WINDOW) {
            return Err(ConfigError::new(format!(
                "agent `{name}`: `max_context_tokens` is too small to work in; give {MIN_WINDOW} or more"
            )));
        }
        let output_format = OutputFormat::new::<O>(parts.output).map_err(|problem| {
            ConfigError::new(format!("the output type of `{name}`: {problem}"))
        })?;
        let config = AgentConfig {
            name: name.into(),
            instructions: parts.instructions,
            models,
            tools: OfferedTools::new(tools),
            tools_with_reader,
            summariser: parts.summariser,
            delegates,
            output_format,
            limits,
            guardrails: parts.guardrails,
            prepared: Default::default(),
        };
        Ok(Agent {
            config: Arc::new(config),
            team: Arc::new(team),
            output: PhantomData,
        })
    }
}

/// The journal knows an agent only by its name. One agent may be reached in two ways, but two may not share a name.
fn team_by_name(
    leader: &str,
    members: Vec<Arc<AgentConfig>>,
) -> Result<HashMap<Arc<str>, Arc<AgentConfig>>, ConfigError> {
    let mut team = HashMap::new();
    for member in members {
        let is_taken = team
            .get(&member.name)
            .is_some_and(|known| !Arc::ptr_eq(known, &member));
        if is_taken || *member.name == *leader {
            return Err(ConfigError::new(format!(
                "two agents in the team of `{leader}` are named `{}`; rename one",
                member.name
            )));
        }
        team.insert(member.name.clone(), member);
    }
    Ok(team)
}

impl<O> std::fmt::Debug for AgentBuilder<O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AgentBuilder")
            .field("name", &self.parts.name)
            .finish_non_exhaustive()
    }
}
