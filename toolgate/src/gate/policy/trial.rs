//! Tries a policy on written-out runs, with the engine and the fold of a live one.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Deserializer};

use super::{Policy, PolicyError};
use crate::gate::{Approved, Intent, Panel};
use crate::journal::{Store, StoreError};
use crate::record::{
    Actor, Answer, ApprovalId, CallResult, Entry, Event, Json, Message, Ruling, RunKind, RunState, Start, Timestamp,
    ToolCall, Verdict,
};
use crate::tool::{Definition, nearest};

/// A run to try a policy on. It is one line of a runs file.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TestRun {
    /// What the user wrote.
    pub input: String,
    /// Whom it acts for: an id, or an object with `id`, `role` and other fields.
    #[serde(default, deserialize_with = "id_or_actor")]
    pub actor: Option<Actor>,
    /// The agent's name.
    #[serde(default)]
    pub agent: String,
    /// When it happens; now if unset.
    #[serde(default)]
    pub time: Option<Timestamp>,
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
    panel: Panel,
    store: Store,
    tools: HashMap<Arc<str>, Arc<Definition>>,
}

impl PolicyTest {
    /// Checks the policy against the tools.
    pub fn new(policy: Policy, tools: Vec<Arc<Definition>>) -> Result<Self, TestError> {
        policy.check(&tools)?;
        let store = Store::memory()?;
        Ok(Self {
            panel: Panel::alone(&policy, store.clone()),
            store,
            tools: tools.into_iter().map(|tool| (tool.name.clone(), tool)).collect(),
        })
    }

    /// Reads one line of a runs file. A blank line holds no run.
    #[doc(hidden)]
    pub fn parse_line(line: &str) -> Result<Option<TestRun>, TestError> {
        let line = line.trim_start_matches('\u{feff}').trim();
        let unreadable = |error: serde_json::Error| {
            // The parser sees one line, so its line number would contradict the caller's.
            let error = error.to_string().replace(" at line 1 column ", " at column ");
            TestError::Input(format!("{error}; each line is one JSON object, {{\"input\": .., \"calls\": [..]}}"))
        };
        (!line.is_empty()).then(|| serde_json::from_str(line).map_err(unreadable)).transpose()
    }

    /// Tries each line of a runs file, and fails on the first `expect` that is not met.
    pub async fn check(&self, runs: &str) -> Result<(), TestError> {
        for (line, number) in runs.lines().zip(1..) {
            let at_line = |error: TestError| TestError::Input(format!("line {number}: {error}"));
            let Some(run) = Self::parse_line(line).map_err(at_line)? else { continue };
            let results = self.run(&run).await.map_err(at_line)?;
            if let Some((index, (call, got))) =
                run.calls.iter().zip(results).enumerate().find(|(_, (_, got))| !got.as_expected)
            {
                let (tool, expected) = (&call.tool, call.expect.unwrap_or(got.verdict));
                let verdict = if got.fault { "a fault" } else { got.verdict.as_str() };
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
    pub async fn run(&self, run: &TestRun) -> Result<Vec<Tested>, TestError> {
        let mut start = Start::new(RunKind::Direct, run.agent.as_str().into(), self.panel.policy().reference());
        start.actor = run.actor.clone().map(Arc::new);
        // An organisation of its own keeps each run's limits apart from the others'.
        let panel = self.panel.alone_with(self.store.for_org(&start.run.to_string()));
        let (start, at, mut state) = (Arc::new(start), run.time.unwrap_or_else(Timestamp::now), RunState::default());
        let record = |state: &mut RunState, event| drop(state.apply(&Entry { at, event }));
        record(&mut state, Event::Started(start.clone()));
        record(&mut state, Event::Prompted { thread: None, messages: vec![Message::user(&run.input)] });

        let mut results = Vec::new();
        for written in &run.calls {
            let unknown = || {
                TestError::Input(format!(
                    "unknown tool `{}`{}",
                    written.tool,
                    nearest(&written.tool, self.tools.keys())
                ))
            };
            let tool = self.tools.get(written.tool.as_str()).ok_or_else(unknown)?;
            let (call, arguments) = (state.next_call(), written.args.as_ref().map_or("{}", Json::get));
            record(&mut state, Event::Requested(ToolCall::new("", &written.tool, arguments)));
            let mut intent = match tool.schema().read(arguments) {
                Ok(args) => Intent::in_run(&start, &start.agent, call, tool, Arc::new(args), at),
                Err(problem) => {
                    let reason = format!("The arguments do not fit the schema: {problem}");
                    results.push(Tested {
                        verdict: Verdict::Deny,
                        reason,
                        rules: Vec::new(),
                        fault: true,
                        as_expected: written.expect.is_none(),
                    });
                    record(&mut state, Event::Returned { call, result: CallResult::Invalid(problem) });
                    continue;
                }
            };
            intent.host = panel.policy().host_of(tool.spec());
            let (first, last) = judge_and_approve(&panel, &intent, &state, true).await;
            results.push(Tested::new(&first, written.expect));
            record(&mut state, Event::Decided(intent.judged(last)));
            let result = match &written.error {
                Some(error) => CallResult::Error(error.clone()),
                None => CallResult::Output {
                    value: written.output.clone(),
                    images: Vec::new(),
                    trust: tool.spec().trusted_output.clone(),
                },
            };
            record(&mut state, Event::Returned { call, result });
        }
        Ok(results)
    }
}

/// The ruling on a call, and the one that follows once a DEFER is approved, if it is to be.
pub(super) async fn judge_and_approve(
    panel: &Panel,
    intent: &Intent,
    state: &RunState,
    approve: bool,
) -> (Ruling, Ruling) {
    let first = panel.rule(intent, panel.review(intent, &state.history), None).await;
    if first.verdict != Verdict::Defer || !approve {
        return (first.clone(), first);
    }
    let answer = &Answer::approve("the test");
    let approved = Approved { id: ApprovalId::random(), answer, reasons: &first.reasons_to_defer() };
    let last = panel.rule(intent, panel.review(intent, &state.history), Some(approved)).await;
    (first, last)
}

impl Tested {
    pub(super) fn new(ruling: &Ruling, expect: Option<Verdict>) -> Self {
        let rules =
            ruling.deciding().and_then(|opinion| opinion.decision()).into_iter().flat_map(|decision| &decision.rules);
        Self {
            verdict: ruling.verdict,
            reason: ruling.reason().to_owned(),
            rules: rules.map(|rule| rule.name.clone()).collect(),
            fault: ruling.is_fault(),
            as_expected: expect.is_none_or(|expected| expected == ruling.verdict && !ruling.is_fault()),
        }
    }
}
