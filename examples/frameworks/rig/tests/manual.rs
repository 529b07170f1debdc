//! The Rig code in `docs/frameworks.md`, which the workspace's doc tests cannot compile.

use std::error::Error;

use guarded_rig::Guarded;
use rig_agent::core::test_utils::MockCompletionModel;
use rig_agent::{Agent, AgentBuilder};
use toolgate::{Guard, Policy, Store};

async fn answer(guard: &Guard, agent: &Agent, text: &str) -> Result<String, Box<dyn Error>> {
    let session = guard.session("chat-17").actor("ann").await?;
    session.input(text).await?;
    let response = agent
        .prompt(text)
        .max_turns(10)
        .add_hook(Guarded(session))
        .await?;
    Ok(response.output().to_string())
}

#[tokio::test]
async fn the_manual_shows_code_that_runs() {
    let page = include_str!("../../../../docs/frameworks.md");
    let shown = page
        .split_once("```rust,ignore")
        .unwrap()
        .1
        .split_once("```")
        .unwrap()
        .0;
    assert!(include_str!("manual.rs").contains(shown));

    let guard = Guard::builder()
        .policy(Policy::builtin())
        .store(Store::memory().unwrap())
        .build()
        .await
        .unwrap();
    let agent = AgentBuilder::new(MockCompletionModel::text("Hello.")).build();
    assert_eq!(answer(&guard, &agent, "Hi.").await.unwrap(), "Hello.");
}
