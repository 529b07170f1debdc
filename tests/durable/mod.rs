//! Approvals, leases and effects under real faults.

mod approvals;
mod faults;
mod machine;
pub(crate) mod processes;
mod service;
mod terminal;

use toolgate::RunnerBuilder;
use toolgate::prelude::*;
use toolgate::testing::ScriptedModel;

use crate::support::{Effects, agent, lookup, refund};

const DEFER_LARGE: &str = r#"
default = "allow"
[[rule]]
name = "large"
tools = ["refund"]
when = "args.amount > 100"
verdict = "defer"
reason = "It is large."
"#;

/// A SQLite store in a folder of its own, and what the tools of its runners did.
struct Site {
    folder: tempfile::TempDir,
    effects: Effects,
}

impl Site {
    fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), effects: Effects::default() }
    }

    fn database(&self) -> std::path::PathBuf {
        self.folder.path().join("toolgate.db")
    }

    /// It shares nothing but the files with other runners, like one in another process.
    async fn builder(&self, policy: &str) -> RunnerBuilder {
        let store = Store::sqlite(self.database()).await.unwrap();
        Runner::builder().store(store).policy(policy.parse().unwrap()).state(self.effects.clone())
    }

    async fn runner(&self, policy: &str) -> Runner {
        self.builder(policy).await.build().await.unwrap()
    }
}

/// An agent that asks for these refunds in one turn.
fn refunder(amounts: &[u32]) -> (Agent, ScriptedModel) {
    let calls = amounts.iter().map(|amount| ("refund", json!({"order": "A", "amount": amount})));
    let model = ScriptedModel::new().calls(calls).say("done");
    (agent(&model, tools![lookup, refund]), model)
}

async fn assert_verifies(runner: &Runner) {
    let audit = runner.store().verify(runner.trusted_keys(), None, |_| {}).await.unwrap();
    assert!(audit.is_intact() && audit.runs > 0, "{audit:?}");
}
