//! The README's program. It needs a model: set `OPENAI_API_KEY`, `ANTHROPIC_API_KEY` or `TOOLGATE_MODEL`.

use toolgate::prelude::*;

#[trusted_dir(path = "src")]
struct Source;

/// Read a file of the program's source, such as `main.rs`.
#[function_tool(side_effects = [])]
fn read_file(#[inject] source: Dir<Source>, path: String) -> std::io::Result<String> {
    source.read_to_string(path)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = toolgate::model::from_env()?; // OPENAI_API_KEY, ANTHROPIC_API_KEY or TOOLGATE_MODEL
    let agent = Agent::builder("guide")
        .model(model)
        .tools(tools![read_file])
        .build()?;
    let runner = Runner::from_env().await?;
    let run = runner.run(&agent, "What does this program do?").await?;
    println!("{}", run.finished()?.output());
    Ok(())
}
