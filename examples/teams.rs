//! A handoff, and an agent as a tool whose call pauses the whole run. Scripted models stand in for real ones.

use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

/// Refund the customer.
#[function_tool(side_effects = ["payment", "requires_approval"])]
async fn refund(amount: u32) {
    println!("(refunded {amount})");
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let model = ScriptedModel::new()
        .call("refund", json!({"amount": 40}))
        .say("Paid.");
    let cashier = Agent::builder("cashier")
        .model(model)
        .tools(tools![refund])
        .build()?;

    let model = ScriptedModel::new()
        .call("cashier", json!({"input": "Refund 40."}))
        .say("Your 40 is on its way.");
    let billing = Agent::builder("billing")
        .model(model)
        .agent_tool(&cashier, "Pays money out.")
        .build()?;

    let model = ScriptedModel::new().call("transfer_to_billing", json!({}));
    let desk = Agent::builder("desk")
        .model(model)
        .handoff(&billing, "For questions about money.")
        .build()?;

    let runner = testing::runner().build().await?;
    let mut outcome = runner.run(&desk, "I was charged 40 twice.").await?;
    if let Outcome::Paused(run) = &outcome {
        for call in run.pending() {
            println!("{} waits to call {}({})", call.agent, call.tool, call.args);
            runner.approve(call.id, "maria").await?;
        }
        outcome = runner.resume(&desk, run.id()).await?;
    }
    println!("{}", outcome.finished()?.output());
    Ok(())
}
