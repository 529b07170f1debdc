//! Records a run, and plays its export back as a test: once as it was, and once under a stricter policy.

use toolgate::prelude::*;
use toolgate::testing::{self, CannedHttp, ScriptedModel};

#[trusted_http(base_url = "https://bank.example", endpoints = ["POST https://bank.example/refunds"])]
struct Bank;

/// Refund the customer.
#[function_tool(side_effects = ["payment"])]
async fn refund(#[inject] bank: Http<Bank>, amount: u32) -> Result<Value, HttpError> {
    bank.post("/refunds")
        .json(&json!({"cents": amount * 100}))
        .send()
        .await?
        .json()
        .await
}

fn allowing_up_to(amount: u32) -> anyhow::Result<Policy> {
    Ok(
        format!(
            "[[rule]]\ntools = ['refund']\nwhen = 'args.amount <= {amount}'\nverdict = 'allow'"
        )
        .parse()?,
    )
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let model = ScriptedModel::new()
        .call("refund", json!({"amount": 80}))
        .say("Refunded.");
    let agent = Agent::builder("support")
        .model(model)
        .tools(tools![refund])
        .build()?;
    let bank = CannedHttp::new().on("POST https://bank.example/refunds", json!({"id": "re_1"}));
    let runner = testing::runner()
        .policy(allowing_up_to(100)?)
        .canned_http(&bank)
        .build()
        .await?;
    let run = runner.run(&agent, "Refund me 80.").await?;

    // In production, `toolgate audit export RUN > tests/runs/refund.jsonl`.
    let mut export = Vec::new();
    runner
        .store()
        .read_run(run.id())
        .await?
        .export(&mut export)?;
    let export = String::from_utf8(export)?;

    testing::replay(&export, &agent, allowing_up_to(100)?)
        .rerun(tools![refund])
        .await?;
    println!(
        "It went as recorded, and the bank has had {} request in all.",
        bank.requests().len()
    );
    if let Err(difference) = testing::replay(&export, &agent, allowing_up_to(50)?).await {
        println!("With a limit of 50, {difference}");
    }
    Ok(())
}
