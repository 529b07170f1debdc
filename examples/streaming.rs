//! Reads a run as a stream of events. A scripted model stands in for a real one.

use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

/// Count the items in stock.
#[function_tool(side_effects = [])]
async fn count_stock(item: &str) -> u32 {
    if item == "tea" { 12 } else { 0 }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let model = ScriptedModel::new()
        .call("count_stock", json!({"item": "tea"}))
        .say("There are 12 boxes of tea.");
    let agent = Agent::builder("clerk")
        .model(model)
        .tools(tools![count_stock])
        .build()?;
    let runner = testing::runner().build().await?;

    let mut events = runner.run(&agent, "How much tea is left?").stream();
    while let Some(event) = events.next().await {
        // `visible` keeps what a model or a tool wrote from steering the terminal.
        match event? {
            RunEvent::TextDelta(text) => print!("{}", toolgate::visible(&text)),
            RunEvent::Decision(call) => println!("{} {}", call.ruling.verdict, call.tool),
            RunEvent::ToolResult { result, .. } => {
                println!("-> {}", toolgate::visible(&result.content.to_text()))
            }
            RunEvent::Outcome(outcome) => {
                println!("\nFinished in {} turns.", outcome.finished()?.turns())
            }
            _ => {}
        }
    }
    Ok(())
}
