//! A chat that outgrows its model's window, reads on in a huge output, and stops at a cap on cost.
//!
//! The model is a stand-in that takes 4,000 tokens. Nothing tells the agent so.

use std::time::Duration;

use toolgate::model::{Model, ModelError, ModelRequest};
use toolgate::prelude::*;
use toolgate::record::{Event, Reply, ToolCall};
use toolgate::{Price, testing};

const WINDOW: u64 = 4000;

/// Read today's log.
#[function_tool(side_effects = [])]
fn read_log() -> String {
    format!("{}ERROR disk full\n", "INFO all is well\n".repeat(60_000))
}

struct Small;

impl Model for Small {
    fn name(&self) -> &str {
        "small"
    }

    async fn respond(&self, request: ModelRequest<'_>) -> Result<Reply, ModelError> {
        let bytes: usize = request.messages().iter().map(Message::size).sum();
        if bytes as u64 / 4 > WINDOW {
            return Err(ModelError::context_overflow(WINDOW));
        }
        let call = |tool: &str, args: Value| Reply::calls([ToolCall::new("c", tool, args)]);
        Ok(match request.messages() {
            _ if request.is_for_summary() => Reply::text("The log says that the disk is full."),
            [Message::User { .. }] => call("read_log", json!({})),
            // The note under the first part gave the output's number.
            [_, _, Message::Tool(_)] => call(
                "toolgate_read_output",
                json!({"output": 2, "find": "ERROR"}),
            ),
            [.., Message::Tool(part)] => {
                let part = part.content.to_text();
                let error = part.lines().find(|line| line.starts_with("ERROR"));
                Reply::text(format!("I found: {}", error.unwrap_or("nothing")))
            }
            _ => Reply::text("Free some space, and start the service again. ".repeat(20)),
        })
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let agent = Agent::builder("operator")
        .model(Small)
        .tools(tools![read_log])
        .build()?;
    let runner = testing::runner()
        .price("small", Price::per_million_tokens(10.0, 30.0))
        .max_cost_per_actor(1.0, Duration::from_secs(24 * 3600))
        .build()
        .await?;

    for number in 1.. {
        let prompt = if number == 1 {
            "What is wrong?"
        } else {
            "And then?"
        };
        let run = match runner
            .run(&agent, prompt)
            .actor("ann")
            .session("chat")
            .await
        {
            Ok(outcome) => outcome.finished()?,
            Err(error) => {
                println!("message {number}: {error}");
                break;
            }
        };
        if number == 1 {
            println!(
                "message 1: {} It cost {}.",
                run.output(),
                run.cost().unwrap_or_default()
            );
        }
        for entry in runner.store().read_run(run.id()).await?.entries() {
            if let Event::Compacted { compaction, .. } = &entry.event {
                let how = if compaction.summary.is_some() {
                    "with a summary"
                } else {
                    "by leaving out tool output"
                };
                println!("message {number}: compacted {how}");
            }
        }
    }
    Ok(())
}
