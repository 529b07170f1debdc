//! What an agent can do beyond the plain loop, and that none of it opens a way round the gate.

pub(crate) mod attach;
mod budgets;
mod compaction;
mod cost;
mod doubles;
mod guardrails;
mod interjections;
mod made_up_addresses;
mod replay;
mod sessions;
mod streaming;
mod teams;
mod typed_output;

use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};
use toolgate::{AgentBuilder, FinishedRun, Run, RunnerBuilder};

use crate::support::{Effects, lookup, refund};

/// A denial, a total, a rule on taint, and a rule that defers.
const POLICY: &str = r#"
default = "allow"

[[rule]]
name = "closed-order"
tools = ["refund"]
when = 'args.order == "CLOSED-1"'
verdict = "deny"

[[rule]]
name = "total"
tools = ["refund"]
when = 'session.sum("refund", "amount") + args.amount > 100'
verdict = "deny"

[[rule]]
name = "strangers"
tools = ["refund"]
when = 'run.tainted && !run.vouches(args.order)'
verdict = "deny"

[[rule]]
name = "held-order"
tools = ["refund"]
when = 'args.order == "HELD-1"'
verdict = "defer"
"#;

async fn runner() -> (Runner, Effects) {
    runner_with(|builder| builder).await
}

async fn runner_with(change: impl FnOnce(RunnerBuilder) -> RunnerBuilder) -> (Runner, Effects) {
    let effects = Effects::default();
    let builder = testing::runner()
        .policy(POLICY.parse().unwrap())
        .state(effects.clone());
    (change(builder).build().await.unwrap(), effects)
}

fn script() -> ScriptedModel {
    ScriptedModel::new()
}

/// It has both tools.
fn named(name: &str, model: &ScriptedModel) -> AgentBuilder {
    Agent::builder(name)
        .model(model.clone())
        .tools(tools![lookup, refund])
}

fn pay(order: &str, amount: u32) -> Value {
    json!({"order": order, "amount": amount})
}

fn find(order: &str) -> Value {
    json!({"order": order})
}

fn ask(input: &str) -> Value {
    json!({"input": input})
}

async fn finish<O: serde::de::DeserializeOwned + Send + 'static>(run: Run<O>) -> FinishedRun<O> {
    run.await.unwrap().finished().unwrap()
}
