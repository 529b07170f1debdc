//! The README's program. It needs a model: set `OPENAI_API_KEY`, `ANTHROPIC_API_KEY` or `TOOLGATE_MODEL`.

use toolgate::prelude::*;

/// Delete a file.
#[function_tool(side_effects = ["data_deletion"])]
fn delete_file(#[destination] path: String) -> std::io::Result<()> {
    std::fs::remove_file(path)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = toolgate::model::from_env()?; // OpenAI's Responses API with OPENAI_API_KEY, or TOOLGATE_MODEL
    let agent = Agent::builder("assistant")
        .model(model)
        .tools(tools![delete_file])
        .build()?;
    let runner = Runner::from_env().await?;
    match runner.run(&agent, "Delete notes.txt.").await? {
        Outcome::Finished(run) => println!("{}", run.output()),
        Outcome::Paused(run) => println!("run {} waits for approval", run.id()),
    }
    Ok(())
}
