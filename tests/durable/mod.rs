//! Approvals, leases and effects under real faults.

mod approvals;
mod faults;
mod machine;
pub(crate) mod processes;
mod service;
mod terminal;
pub(crate) mod waiting;

use toolgate::RunnerBuilder;
use toolgate::prelude::*;
use toolgate::testing::{ManualClock, ScriptedModel};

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
    /// Without one, its stores go by real time.
    clock: Option<ManualClock>,
}

impl Site {
    fn new() -> Self {
        Self {
            folder: tempfile::tempdir().unwrap(),
            effects: Effects::default(),
            clock: None,
        }
    }

    fn with_clock(clock: &ManualClock) -> Self {
        Self {
            clock: Some(clock.clone()),
            ..Self::new()
        }
    }

    async fn store(&self) -> Store {
        let store = Store::sqlite(self.database()).await.unwrap();
        match &self.clock {
            Some(clock) => store.with_clock(clock.clone()),
            None => store,
        }
    }

    fn database(&self) -> std::path::PathBuf {
        self.folder.path().join("toolgate.db")
    }

    /// It shares nothing but the files with other runners, like one in another process.
    async fn builder(&self, policy: &str) -> RunnerBuilder {
        Runner::builder()
            .store(self.store().await)
            .policy(policy.parse().unwrap())
            .state(self.effects.clone())
    }

    async fn runner(&self, policy: &str) -> Runner {
        self.builder(policy).await.build().await.unwrap()
    }
}

/// An agent that asks for these refunds in one turn.
fn refunder(amounts: &[u32]) -> (Agent, ScriptedModel) {
    let calls = amounts
        .iter()
        .map(|amount| ("refund", json!({"order": "A", "amount": amount})));
    let model = ScriptedModel::new().calls(calls).say("done");
    (agent(&model, tools![lookup, refund]), model)
}

async fn assert_verifies(runner: &Runner) {
    let audit = runner
        .store()
        .verify(runner.trusted_keys(), None, |_| {})
        .await
        .unwrap();
    assert!(audit.is_intact() && audit.runs > 0, "{audit:?}");
}
