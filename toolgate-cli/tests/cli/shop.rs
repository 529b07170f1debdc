//! A small agent whose runs the commands are tried on.

use std::sync::{Arc, Mutex};

use toolgate::RunnerBuilder;
use toolgate::prelude::*;
use toolgate::testing::ScriptedModel;

use crate::support::Project;

pub(crate) const POLICY: &str = r#"
[[rule]]
name = "shop"
tools = ["find_order", "pay_back", "ship"]
verdict = "allow"

[[rule]]
name = "large"
tools = ["pay_back"]
when = 'args.amount > 100'
verdict = "defer"
reason = "That is a lot."
"#;

/// The effects that have happened.
#[derive(Clone, Default)]
pub(crate) struct Ledger(Arc<Mutex<Vec<String>>>);

/// Look an order up.
#[function_tool(side_effects = [])]
fn find_order(order: String) -> Value {
    json!({"order": order, "total": 120})
}

/// Refund an order.
#[function_tool(side_effects = ["payment"])]
fn pay_back(#[inject] ledger: State<Ledger>, #[destination] order: String, amount: f64) {
    ledger.0.lock().unwrap().push(format!("{order} {amount}"));
}

/// Ship an order, and never report back.
#[function_tool(side_effects = ["shipping"], timeout = "20ms")]
async fn ship() {
    std::future::pending().await
}

/// Close the shop.
#[function_tool(side_effects = ["data_deletion"])]
fn close_shop() {}

pub(crate) struct Shop {
    pub(crate) project: Project,
    pub(crate) runner: Runner,
    ledger: Ledger,
}

impl Shop {
    pub(crate) async fn open() -> Self {
        Self::with(|runner| runner).await
    }

    pub(crate) async fn with(change: impl FnOnce(RunnerBuilder) -> RunnerBuilder) -> Self {
        Self::start(Project::new(), Ledger::default(), change).await
    }

    /// The same shop with a new runner, as after a restart.
    pub(crate) async fn restart(self) -> Self {
        let Self {
            project,
            runner,
            ledger,
        } = self;
        drop(runner);
        Self::start(project, ledger, |runner| runner).await
    }

    async fn start(
        project: Project,
        ledger: Ledger,
        change: impl FnOnce(RunnerBuilder) -> RunnerBuilder,
    ) -> Self {
        let runner = Runner::builder()
            .store(project.store().await)
            .policy(POLICY.parse().unwrap());
        Self {
            runner: change(runner.state(ledger.clone())).build().await.unwrap(),
            project,
            ledger,
        }
    }

    pub(crate) fn effects(&self) -> Vec<String> {
        self.ledger.0.lock().unwrap().clone()
    }

    /// Runs a script for the actor `ann`, and returns the run's id.
    pub(crate) async fn play(&self, model: &ScriptedModel) -> String {
        self.runner
            .run(&agent(model), "See to order A-1.")
            .actor("ann")
            .await
            .unwrap()
            .id()
            .to_string()
    }

    /// A run that looks order A-1 up and refunds this much of it.
    pub(crate) async fn refund(&self, amount: u32) -> String {
        self.play(&refunding(amount)).await
    }

    pub(crate) async fn resume(
        &self,
        model: &ScriptedModel,
        run: &str,
    ) -> Result<Outcome, RunError> {
        self.runner
            .resume(&agent(model), run.parse().unwrap())
            .await
    }

    /// Runs the binary with a command line that has no quoted argument.
    pub(crate) fn cli(&self, line: &str) -> crate::support::Ran {
        self.project.run(&line.split(' ').collect::<Vec<_>>())
    }

    /// The id of the one call that waits.
    pub(crate) fn waiting(&self) -> String {
        self.cli("approvals list --json").json()[0]["id"]
            .as_str()
            .unwrap()
            .to_owned()
    }
}

pub(crate) fn refunding(amount: u32) -> ScriptedModel {
    ScriptedModel::new()
        .call("find_order", json!({"order": "A-1"}))
        .call("pay_back", json!({"order": "A-1", "amount": amount}))
        .say("Done.")
}

fn agent(model: &ScriptedModel) -> Agent {
    Agent::builder("clerk")
        .model(model.clone())
        .tools(tools![find_order, pay_back, ship, close_shop])
        .build()
        .unwrap()
}
