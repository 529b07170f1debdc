//! `#[function_tool]` and `#[trusted_http]`, as a user of the macros meets them.

mod arguments;
mod clients;
mod functions;
mod methods;
mod openapi;
mod outsider;
mod wire;

use std::sync::{Arc, Mutex};

use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

use crate::support::agent;

/// What came of one call.
struct Called {
    /// What the model was told.
    told: String,
    /// The arguments that the gates saw, unless they were never asked.
    judged: Option<Value>,
}

struct Witness(Arc<Mutex<Option<Value>>>);

impl Gate for Witness {
    async fn check(&self, intent: &Intent) -> Result<Decision, Fault> {
        *self.0.lock().unwrap() = Some(intent.args().clone());
        Ok(Decision::allow())
    }
}

/// Has a model call the first of `tools`.
async fn call(tools: Tools, arguments: impl ToString) -> Called {
    call_on(testing::runner(), tools, arguments).await
}

async fn call_on(
    builder: toolgate::RunnerBuilder,
    tools: Tools,
    arguments: impl ToString,
) -> Called {
    let model = ScriptedModel::new()
        .call(&tools.definitions().unwrap()[0].spec().name, arguments)
        .say("done");
    let judged = Arc::new(Mutex::new(None));
    let runner = builder.gate(Witness(judged.clone())).build().await.unwrap();
    runner
        .run(&agent(&model, tools), "go")
        .await
        .unwrap()
        .finished()
        .unwrap();
    Called {
        told: model.tool_results().remove(0),
        judged: judged.lock().unwrap().take(),
    }
}
