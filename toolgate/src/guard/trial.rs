//! Tries a policy on written-out runs. Each call takes the way of a live one, in a run that is not stored.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Deserializer};

use super::{Caller, Failure, Guard, Observer, Output, Permit, Step, Today, Tool, Toolbox};
use crate::gate::Policy;
use crate::gate::policy::PolicyError;
use crate::journal::{RunLog, StoreError};
use crate::record::{
    Actor, Answer, Cost, Event, Json, Judgement, Message, PendingCall, PendingKind, Ruling,
    RunKind, RunState, Stage, Start, Timestamp, ToolCall, Verdict,
};
use crate::tool::{Definition, nearest};

/// A run to try a policy on. It is one line of a runs file.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TestRun {
    /// What the user wrote.
    pub input: String,
    /// Text that the run is given with it, and that the user did not write.
    pub outside: Option<String>,
    /// Whom it acts for: an id, or an object with `id`, `role` and other fields.
    #[serde(default, deserialize_with = "id_or_actor")]
    pub actor: Option<Actor>,
    /// Its tenant.
    pub tenant: Option<String>,
    /// The agent's name.
    #[serde(default)]
    pub agent: String,
    /// When it happens; now if unset.
    #[serde(default)]
    pub time: Option<Timestamp>,
    /// What its models have cost, for a rule that reads `run.cost`.
    #[serde(default)]
    pub cost: Cost,
    /// The calls, each a turn of its own.
    pub calls: Vec<TestCall>,
}

fn id_or_actor<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Actor>, D::Error> {
    match serde_json::Value::deserialize(deserializer)? {
        serde_json::Value::String(id) => Ok(Some(id.into())),
        other => Option::deserialize(other).map_err(serde::de::Error::custom),
    }
}

/// One call of a [`TestRun`].
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TestCall {
    /// The tool's name.
    pub tool: String,
    /// The arguments.
    #[serde(default)]
    pub args: Option<Json>,
    /// What the tool returns if it runs.
    #[serde(default)]
    pub output: Json,
    /// The error that it fails with instead.
    #[serde(default)]
    pub error: Option<String>,
    /// Why nobody knows whether it took effect. The same call is then deferred for the rest of the run.
    #[serde(default)]
    pub unknown: Option<String>,
    /// If it is deferred, its approver also vouches for its destinations.
    #[serde(default)]
    pub vouch: bool,
    /// The verdict that it should get.
    #[serde(default)]
    pub expect: Option<Verdict>,
}

/// What a policy made of one [`TestCall`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Tested {
    /// The verdict. A fault counts as DENY, and so do arguments that do not fit the schema.
    pub verdict: Verdict,
    /// Why.
    pub reason: String,
    /// The rules that decided.
    pub rules: Vec<String>,
    /// No rule decided: the arguments were invalid, or a condition failed.
    pub fault: bool,
    /// Whether the call's `expect`, if it has one, is met. A fault meets none.
    pub as_expected: bool,
}

/// A policy could not be tried, or did not do what was expected.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TestError {
    /// The policy does not fit the tools.
    #[error(transparent)]
    Policy(#[from] PolicyError),
    /// The store failed.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// A run is not usable.
    #[error("{0}")]
    Input(String),
    /// A call did not get the verdict that it expects.
    #[error("{0}")]
    Unmet(String),
}

/// A policy with the tools to try it on.
///
/// ```
/// # use toolgate::prelude::*;
/// /// Refund an order.
/// #[function_tool(side_effects = ["payment"])]
/// fn refund(amount: f64) {}
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let policy = Policy::parse("[[rule]]\nwhen = 'args.amount <= 100'\nverdict = 'allow'")?;
/// toolgate::testing::PolicyTest::new(policy, tools![refund].definitions()?)?
///     .check(r#"{"input": "Refund me", "calls": [{"tool": "refund", "args": {"amount": 500}, "expect": "deny"}]}"#)
///     .await?;
/// # Ok(()) }
/// ```
pub struct PolicyTest {
    guard: Guard,
    tools: HashMap<Arc<str>, Tool>,
}

impl PolicyTest {
    /// Checks the policy against the tools. Those of its own `[tools.NAME]` tables are added.
    ///
    /// # Errors
    ///
    /// The policy names a tool, a label or an argument that there is not.
    pub fn new(policy: Policy, tools: Vec<Arc<Definition>>) -> Result<Self, TestError> {
        policy.check(&tools)?;
        let of_tables = policy
            .tool_tables()
            .into_iter()
            .filter_map(|spec| Definition::new(spec).ok());
        let mut by_name = HashMap::new();
        for definition in of_tables.chain(tools) {
            let host = policy.host_of(definition.spec());
            by_name.insert(
                definition.name().clone(),
                Tool::declared(definition).hosted_by(host),
            );
        }
        Ok(Self {
            guard: Guard::for_trials(&policy)?,
            tools: by_name,
        })
    }

    pub(super) fn guard(&self) -> &Guard {
        &self.guard
    }

    /// Reads one line of a runs file. A blank line holds no run.
    ///
    /// # Errors
    ///
    /// The line is not a run.
    pub fn parse_line(line: &str) -> Result<Option<TestRun>, TestError> {
        let line = line.trim_start_matches('\u{feff}').trim();
        let unreadable = |error: serde_json::Error| {
            // The parser sees one line, so its line number would contradict the caller's.
            let error = error
                .to_string()
                .replace(" at line 1 column ", " at column ");
            TestError::Input(format!(
                "{error}; each line is one JSON object, {{\"input\": .., \"calls\": [..]}}"
            ))
        };
        (!line.is_empty())
            .then(|| serde_json::from_str(line).map_err(unreadable))
            .transpose()
    }

    /// Tries each line of a runs file, and fails on the first `expect` that is not met.
    pub async fn check(&self, runs: &str) -> Result<(), TestError> {
        for (line, number) in runs.lines().zip(1..) {
            let at_line = |error: TestError| TestError::Input(format!("line {number}: {error}"));
            let Some(run) = Self::parse_line(line).map_err(at_line)? else {
                continue;
            };
            let results = self.run(&run).await.map_err(at_line)?;
            if let Some((index, (call, got))) = run
                .calls
                .iter()
                .zip(results)
                .enumerate()
                .find(|(_, (_, got))| !got.as_expected)
            {
                let tool = &call.tool;
                let expected = call.expect.unwrap_or(got.verdict);
                let verdict = if got.fault {
                    "a fault"
                } else {
                    got.verdict.as_str()
                };
                return Err(TestError::Unmet(format!(
                    "line {number}, call {} of `{tool}`: expected {expected}, got {verdict}. {}",
                    index + 1,
                    got.reason
                )));
            }
        }
        Ok(())
    }

    /// Judges each call of a run. A deferred call counts as approved afterwards, and a denied one has no output.
    ///
    /// # Errors
    ///
    /// A call names a tool that there is not.
    pub async fn run(&self, run: &TestRun) -> Result<Vec<Tested>, TestError> {
        let trial = Trial::begin(&self.guard, run);
        let mut results = Vec::new();
        for written in &run.calls {
            let Some(tool) = self.tools.get(written.tool.as_str()) else {
                let hint = nearest(&written.tool, self.tools.keys());
                return Err(TestError::Input(format!(
                    "unknown tool `{}`{hint}",
                    written.tool
                )));
            };
            results.push(trial.try_call(tool, written).await?);
        }
        Ok(results)
    }
}

impl Today for PolicyTest {
    fn tool(&self, _agent: &str, name: &str) -> Option<&Tool> {
        self.tools.get(name)
    }
}

/// One run under way.
struct Trial<'a> {
    guard: &'a Guard,
    caller: Arc<Caller>,
    latest_decision: Arc<Mutex<Option<Arc<Judgement>>>>,
}

impl<'a> Trial<'a> {
    fn begin(guard: &'a Guard, run: &TestRun) -> Self {
        let mut start = Start::new(
            RunKind::Direct,
            run.agent.as_str().into(),
            guard.policy().reference(),
        );
        start.actor = run.actor.clone().map(Arc::new);
        start.tenant = run.tenant.as_deref().map(Into::into);
        // An organisation of its own keeps each run's limits apart from the others'.
        let store = guard.store().for_org(&start.run.to_string());
        let log = RunLog::unstored(Arc::new(start), RunState::default(), store);
        log.set_time(run.time.unwrap_or_else(Timestamp::now));
        log.append(Event::Started(log.start().clone()));
        let mut messages = vec![Message::user(&run.input)];
        messages.extend(run.outside.iter().map(Message::outside));
        log.append(Event::Prompted {
            thread: None,
            messages,
        });
        log.append(Event::Spent {
            thread: None,
            model: String::new(),
            cost: Some(run.cost),
        });

        let latest_decision = Arc::<Mutex<_>>::default();
        let noted = latest_decision.clone();
        let observer: Observer = Box::new(move |event, _| {
            if let Event::Decided(judged) = event {
                *noted.lock() = Some(judged.clone());
            }
        });
        Self {
            guard,
            caller: Caller::new(log, guard.states(), Some(observer)),
            latest_decision,
        }
    }

    async fn try_call(&self, tool: &Tool, written: &TestCall) -> Result<Tested, StoreError> {
        let request = ToolCall::new(
            "",
            &written.tool,
            written.args.as_ref().map_or("{}", Json::get),
        );
        let call = match self.caller.find_repeat(tool, &request) {
            Some((_, Stage::Waiting(pending))) => {
                return Ok(Tested::waiting(&pending, written.expect));
            }
            Some((call, _)) => call,
            None => self.caller.propose(request),
        };
        let tools = Toolbox::of(tool.clone());
        let admit = || {
            self.guard
                .admit(&self.caller, &self.caller.log.start().agent, &tools, call)
        };

        let mut step = admit().await?;
        let decision = self.latest_decision.lock().take();
        let tested = match (&step, decision) {
            (Step::Waiting(pending), _) if pending.kind == PendingKind::UnknownOutcome => {
                return Ok(Tested::waiting(pending, written.expect));
            }
            (_, Some(judged)) => Tested::ruled(&judged.ruling, written.expect),
            (Step::Invalid(result), None) => {
                Tested::invalid(&result.content.to_text(), written.expect)
            }
            (_, None) => Tested::invalid("it was not judged", written.expect),
        };
        if let Step::Waiting(pending) = &step {
            let mut answer = Answer::approve("the test");
            answer.vouch = written.vouch;
            let rules = pending.requirements.iter();
            answer.meets = rules.map(|requirement| requirement.rule.clone()).collect();
            self.caller.record(Event::Answered {
                call,
                approval: pending.id,
                answer,
            });
            step = admit().await?;
            self.latest_decision.lock().take();
        }
        if let Step::Permitted(permit) = step {
            self.pretend_to_run(&permit, written);
        }
        Ok(tested)
    }

    fn pretend_to_run(&self, permit: &Permit, written: &TestCall) {
        if permit.judged().effect {
            self.caller.record(Event::Began {
                call: permit.call_id(),
            });
        }
        let returned = match (&written.unknown, &written.error) {
            (Some(cause), _) => Err(Failure::Lost(cause.clone())),
            (None, Some(error)) => Err(Failure::Error(error.clone())),
            (None, None) => Ok(Output {
                value: written.output.clone(),
                images: Vec::new(),
            }),
        };
        self.caller
            .record(permit.tool().ending(permit.judged(), returned));
    }
}

impl Tested {
    fn ruled(ruling: &Ruling, expect: Option<Verdict>) -> Self {
        let decision = ruling.deciding().and_then(|opinion| opinion.decision());
        Self {
            verdict: ruling.verdict,
            reason: ruling.reason().to_owned(),
            rules: decision
                .iter()
                .flat_map(|decision| &decision.rules)
                .map(|rule| rule.name.clone())
                .collect(),
            fault: ruling.is_fault(),
            as_expected: expect
                .is_none_or(|expected| expected == ruling.verdict && !ruling.is_fault()),
        }
    }

    fn waiting(pending: &PendingCall, expect: Option<Verdict>) -> Self {
        let reasons: Vec<_> = pending
            .reasons
            .iter()
            .map(|reason| reason.text.as_str())
            .collect();
        Self {
            verdict: Verdict::Defer,
            reason: reasons.join(" "),
            rules: Vec::new(),
            fault: false,
            as_expected: expect.is_none_or(|expected| expected == Verdict::Defer),
        }
    }

    fn invalid(problem: &str, expect: Option<Verdict>) -> Self {
        Self {
            verdict: Verdict::Deny,
            reason: format!(
                "The arguments do not fit the schema: {}",
                problem.trim_start_matches("Error: ")
            ),
            rules: Vec::new(),
            fault: true,
            as_expected: expect.is_none(),
        }
    }
}
