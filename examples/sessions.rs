//! Two runs in one session share a conversation and a total. A scripted model stands in for a real one.

use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

const POLICY: &str = r#"
[[rule]]
name = "up-to-100-a-session"
tools = ["refund"]
when = 'session.sum("refund", "amount") + args.amount <= 100'
verdict = "allow"
"#;

/// Refund the customer.
#[function_tool(side_effects = ["payment"])]
async fn refund(amount: u32) {
    println!("(refunded {amount})");
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let sixty = json!({"amount": 60});
    let model = ScriptedModel::new()
        .call("refund", &sixty)
        .say("Done.")
        .call("refund", &sixty)
        .say("I may not.");
    let agent = Agent::builder("support")
        .model(model)
        .tools(tools![refund])
        .build()?;
    let runner = testing::runner().policy(POLICY.parse()?).build().await?;

    for prompt in ["Refund me 60.", "And again."] {
        let run = runner
            .run(&agent, prompt)
            .actor("ann")
            .session("chat-7")
            .await?
            .finished()?;
        println!(
            "{prompt} {} ({} messages so far)",
            run.output(),
            run.messages().len()
        );
    }
    if let Err(error) = runner
        .run(&agent, "What did Ann say?")
        .actor("bob")
        .session("chat-7")
        .await
    {
        println!("Bob: {error}");
    }
    Ok(())
}
