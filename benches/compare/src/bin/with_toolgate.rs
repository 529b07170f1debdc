//! toolgate, with a policy condition, argument validation, the endpoint index, the hash chain and seals.

use anyhow::{Result, ensure};
use compare::{INSTRUCTIONS, Job, PROMPT};
use toolgate::prelude::*;

const POLICY: &str = "[[rule]]\nwhen = 'args.limit <= 100 && !args.archived'\nverdict = 'allow'";

macro_rules! numbered_tools {
    ($effects:tt) => {
        numbered_tools!($effects: tool_0 tool_1 tool_2 tool_3 tool_4 tool_5 tool_6 tool_7 tool_8 tool_9 tool_10 tool_11 tool_12 tool_13 tool_14 tool_15 tool_16 tool_17 tool_18 tool_19)
    };
    ($effects:tt: $($name:ident)*) => {{
        $(
            /// Look up the records under a path.
            #[function_tool(side_effects = $effects)]
            async fn $name(path: String, limit: u32, weight: f64, archived: bool) -> String {
                compare::work(&path, limit, weight, archived)
            }
        )*
        tools![$($name),*]
    }};
}

async fn run(runner: Runner, agent: Agent, streamed: bool) -> Result<String> {
    if !streamed {
        return Ok(runner.run(&agent, PROMPT).await?.finished()?.into_output());
    }
    let (mut stream, mut answer) = (runner.run(&agent, PROMPT).stream(), String::new());
    while let Some(event) = stream.next().await {
        if let RunEvent::Outcome(outcome) = event? {
            answer = outcome.finished()?.into_output();
        }
    }
    Ok(answer)
}

fn main() -> Result<()> {
    Job::main(start)
}

async fn start(job: Job) -> Result<()> {
    let folder = tempfile::tempdir_in(".")?;
    let store = if job.on_disk {
        Store::sqlite(folder.path().join("toolgate.db")).await?
    } else {
        Store::memory()?
    };
    let runner = Runner::builder()
        .store(store)
        .policy(POLICY.parse()?)
        .build()
        .await?;
    let agent = Agent::builder("keeper")
        .instructions(INSTRUCTIONS)
        .model(ChatCompletions::new(&job.base_url(), "scripted")?.api_key("benchmark-key"))
        .tools(if job.effects {
            numbered_tools!(["write"])
        } else {
            numbered_tools!([])
        })
        .max_turns(u32::try_from(job.turns)? + 2)
        .build()?;
    let (shared, streamed) = (runner.clone(), job.chunks > 0);
    job.measure(move || run(shared.clone(), agent.clone(), streamed))
        .await?;

    let audit = runner
        .store()
        .verify(runner.trusted_keys(), None, |_| {})
        .await?;
    ensure!(
        audit.is_intact() && audit.runs == (job.runs * job.concurrency + 1) as u64,
        "the journal is not whole"
    );
    Ok(())
}
