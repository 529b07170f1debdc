//! What an agent makes of a recorded run today: its tools, instructions, guardrails, limits and output type.

use std::time::Duration;

use super::agent::AgentConfig;
use super::lifecycle::user_text;
use super::{Agent, RunContext};
use crate::gate::Policy;
use crate::guard::{Guard, Guardrail, States, TestError, Today, Tool, check_arguments};
use crate::journal::{RunLog, RunRecord};
use crate::record::{CallId, CallResult, Event, Json, READ_OUTPUT, Thread};

const GUARDRAIL_TIMEOUT: Duration = Duration::from_secs(60);

struct AgentToday<'a> {
    agent: &'a Agent<()>,
    states: &'a States,
}

impl Agent<()> {
    /// Fails with the first difference between these runs and what this agent would do under `policy`.
    pub(crate) async fn replay(
        &self,
        runs: &[RunRecord],
        policy: &Policy,
        states: &States,
    ) -> Result<(), TestError> {
        let today = AgentToday {
            agent: self,
            states,
        };
        Guard::for_trials(policy)?.play_back(runs, &today).await?;
        Ok(())
    }

    /// The tool of this name, as the agent of that name in its team has it.
    pub(crate) fn tool_of(&self, agent: &str, name: &str) -> Option<&Tool> {
        self.member(agent).ok()?.tools.get(name)
    }
}

impl Today for AgentToday<'_> {
    fn tool(&self, agent: &str, name: &str) -> Option<&Tool> {
        self.agent.tool_of(agent, name)
    }

    async fn check(&self, log: &RunLog, event: &mut Event) -> Result<(), String> {
        let root = &*self.agent.config;
        match event {
            Event::Started(start) if start.agent != root.name => Err(format!(
                "it is a run of `{}`, and not of `{}`",
                start.agent, root.name
            )),
            // Values in the instructions are vouched for, so it is today's that count.
            Event::Briefed {
                agent,
                instructions,
                ..
            } => {
                let agent = self
                    .agent
                    .member(agent)
                    .map_err(|error| error.to_string())?;
                let run = RunContext {
                    start: log.start(),
                    states: self.states,
                };
                *instructions = agent.instructions.text(&run, &root.output_format);
                Ok(())
            }
            Event::Prompted {
                thread: None,
                messages,
            }
            | Event::Interjected { messages, .. } => {
                let verdict =
                    Guardrail::all_pass(&root.guardrails.input, GUARDRAIL_TIMEOUT, || {
                        user_text(messages)
                    });
                verdict.await.map_err(|objection| {
                    format!("an input guardrail now stops the run: {objection}")
                })
            }
            Event::Replied { thread: None, .. } => {
                let turns = log.read(|state| state.conversation(None).map_or(0, |root| root.turns));
                check_limit("max_turns", turns + 1, Some(root.limits.turns))
            }
            Event::Decided(_) => check_limit(
                "max_tool_calls",
                log.read(|state| state.counts.calls),
                root.limits.tool_calls,
            ),
            Event::Returned { call, result } => self.check_result(log, *call, result).await,
            Event::Finished { output } | Event::Responded { output } => {
                self.check_answer(log, output).await
            }
            _ => Ok(()),
        }
    }
}

impl AgentToday<'_> {
    /// The run's first agent, and the one that has this conversation if that is another.
    fn agents(&self, log: &RunLog, thread: Thread) -> Vec<&AgentConfig> {
        let name = log.read(|state| Some(state.conversation(thread)?.agent.clone()));
        let speaker = name.and_then(|name| self.agent.member(&name).ok());
        let mut agents = vec![&*self.agent.config];
        agents.extend(
            speaker
                .map(|speaker| &**speaker)
                .filter(|speaker| speaker.name != self.agent.config.name),
        );
        agents
    }

    async fn check_result(
        &self,
        log: &RunLog,
        call: CallId,
        result: &CallResult,
    ) -> Result<(), String> {
        let Some(open) = log.read(|state| state.open.get(&call).cloned()) else {
            return Ok(());
        };
        let name = &open.request.name;
        let agents = self.agents(log, open.thread);
        if let CallResult::Invalid(problem) = result {
            let is_valid = |agent: &&AgentConfig| {
                check_arguments(agent.tools.toolbox(), &open.request).is_ok()
            };
            let is_of_the_runner =
                name == READ_OUTPUT || problem == super::interject::WAITS_ALREADY;
            if !is_of_the_runner && agents.last().is_some_and(is_valid) {
                return Err(format!(
                    "{call} of `{name}` was invalid, and would now go to the gates"
                ));
            }
            return Ok(());
        }
        for agent in agents {
            let guardrails = &agent.guardrails.tool_result;
            let screened = Guardrail::screen(
                guardrails,
                GUARDRAIL_TIMEOUT,
                name,
                result.clone(),
                log.secrets(),
            )
            .await;
            if let (CallResult::Error(objection), CallResult::Output { .. }) = (screened, result) {
                return Err(format!("{call} of `{name}`: {objection}"));
            }
        }
        Ok(())
    }

    async fn check_answer(&self, log: &RunLog, output: &Json) -> Result<(), String> {
        if let Some(reply) = log.read(|state| state.conversation(None)?.answer.clone()) {
            let read = self.agent.config.output_format.read(&reply.text);
            read.map_err(|problem| {
                format!("the answer no longer fits the output type: {problem}")
            })?;
        }
        for agent in self.agents(log, None) {
            let verdict = Guardrail::all_pass(&agent.guardrails.output, GUARDRAIL_TIMEOUT, || {
                output.to_text().into_owned()
            });
            verdict.await.map_err(|objection| {
                format!("an output guardrail now stops the run: {objection}")
            })?;
        }
        Ok(())
    }
}

fn check_limit(name: &str, used: u32, limit: Option<u32>) -> Result<(), String> {
    match limit {
        Some(limit) if used > limit => {
            Err(format!("the run would now stop at its `{name}` of {limit}"))
        }
        _ => Ok(()),
    }
}
