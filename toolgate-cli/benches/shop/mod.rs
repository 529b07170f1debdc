//! A project folder whose store has the runs of a support agent.

use std::path::Path;

use futures_util::{StreamExt as _, TryStreamExt as _, stream};
use toolgate::prelude::*;
use toolgate::testing::ScriptedModel;

const POLICY: &str = r#"
[[rule]]
tools = ["lookup", "refund"]
verdict = "allow"

[[rule]]
tools = ["refund"]
when = 'args.amount > 100'
verdict = "defer"
"#;

/// Look an order up.
#[function_tool(side_effects = [])]
async fn lookup(order: String) -> String {
    order
}

/// Refund an order.
#[function_tool(side_effects = ["payment"])]
async fn refund(amount: f64) -> f64 {
    amount
}

/// Delete an order.
#[function_tool(side_effects = ["data_deletion"])]
async fn erase(order: String) -> String {
    order
}

/// Writes the policy and plays so many runs, of about ten events each. One in a hundred stays paused, and one in ten
/// has a denial.
pub(crate) async fn fill(folder: &Path, runs: usize) -> anyhow::Result<Store> {
    std::fs::write(folder.join("toolgate.toml"), POLICY)?;
    let store = Store::sqlite(folder.join(".toolgate/toolgate.db")).await?;
    let runner = Runner::builder()
        .store(store.clone())
        .policy(POLICY.parse()?)
        .build()
        .await?;
    let agent = |tool: &str, args: Value| {
        let model = ScriptedModel::new()
            .call("lookup", json!({"order": "A-1"}))
            .call(tool, args)
            .say("Done.");
        Agent::builder("support")
            .model(model)
            .tools(tools![lookup, refund, erase])
            .build()
    };
    let order = json!({"order": "A-2"});
    let agents = [
        agent("refund", json!({"amount": 500}))?,
        agent("erase", order.clone())?,
        agent("lookup", order)?,
    ];
    let play = async |number: usize| {
        let agent = &agents
            [usize::from(!number.is_multiple_of(100)) + usize::from(!number.is_multiple_of(10))];
        runner
            .run(agent, "Please look at my order.")
            .actor(format!("user{number}"))
            .await
            .map(drop)
    };
    stream::iter(0..runs)
        .map(play)
        .buffer_unordered(500)
        .try_collect::<()>()
        .await?;
    Ok(store)
}
