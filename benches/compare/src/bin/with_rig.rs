//! Rig, with no gate and no record.

use anyhow::Result;
use compare::{DESCRIPTION, INSTRUCTIONS, Job, PROMPT};
use futures_util::StreamExt as _;
use rig::prelude::*;
use rig::providers::openai::OpenAIConfig;

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Arguments {
    path: String,
    limit: u32,
    weight: f64,
    archived: bool,
}

macro_rules! with_tools {
    ($builder:expr, $($number:literal)*) => {
        $builder$(.tool({
            struct Numbered(serde_json::Value);

            impl Tool for Numbered {
                const NAME: &'static str = concat!("tool_", $number);
                type Args = Arguments;
                type Output = String;
                type Error = std::convert::Infallible;

                fn description(&self) -> String {
                    DESCRIPTION.into()
                }

                fn parameters(&self) -> serde_json::Value {
                    self.0.clone()
                }

                async fn call(&self, _: &mut ToolContext, args: Arguments) -> Result<String, Self::Error> {
                    Ok(compare::work(&args.path, args.limit, args.weight, args.archived))
                }
            }
            Numbered(schemars::schema_for!(Arguments).to_value())
        }))*
    };
}

async fn run(agent: std::sync::Arc<Agent>, streamed: bool) -> Result<String> {
    if !streamed {
        return Ok(agent.prompt(PROMPT).await?.output().to_string());
    }
    let (mut stream, mut answer) = (agent.prompt(PROMPT).stream(), String::new());
    while let Some(item) = stream.next().await {
        if let MultiTurnStreamItem::FinalResponse(last) = item? {
            answer = last.output().to_string();
        }
    }
    Ok(answer)
}

fn main() -> Result<()> {
    Job::main(start)
}

async fn start(job: Job) -> Result<()> {
    let model = OpenAIConfig::new("benchmark-key")
        .with_base_url(job.base_url())
        .client()
        .chat("scripted");
    let builder = AgentBuilder::new(model)
        .preamble(INSTRUCTIONS)
        .default_max_turns(job.turns + 2);
    let agent = std::sync::Arc::new(
        with_tools!(builder, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19).build(),
    );
    let streamed = job.chunks > 0;
    job.measure(move || run(agent.clone(), streamed)).await
}
