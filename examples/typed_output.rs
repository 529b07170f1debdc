//! Gets a struct back from an agent. The scripted model's first answer is out of range, and is sent back to it.

use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

#[tool_type]
struct Triage {
    team: Team,
    /// 1 is the most urgent.
    #[schemars(range(min = 1, max = 3))]
    priority: u8,
}

#[tool_type]
#[derive(Debug)]
enum Team {
    Billing,
    Shipping,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let model = ScriptedModel::new()
        .say(json!({"team": "Billing", "priority": 9}))
        .say(json!({"team": "Billing", "priority": 1}));
    let agent = Agent::builder("triage")
        .model(model)
        .output::<Triage>()
        .build()?;
    let runner = testing::runner().build().await?;

    let run = runner
        .run(&agent, "I was charged twice.")
        .await?
        .finished()?;
    let Triage { team, priority } = run.output();
    println!("{team:?}, priority {priority}, after {} turns", run.turns());
    Ok(())
}
