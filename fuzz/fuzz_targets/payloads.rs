//! A handoff payload, held against a real run.
#![no_main]

use std::sync::LazyLock;

use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};
use toolgate_fuzz::block_on;

/// List things.
#[function_tool(side_effects = [])]
async fn list() -> Value {
    json!({"items": [{"id": 1, "price": "19.90"}, {"id": 2, "tags": ["a", null]}], "total": 12.5})
}

static RUN: LazyLock<(Runner, RunId)> = LazyLock::new(|| {
    block_on(async {
        let (runner, model) = (
            testing::runner().build().await.unwrap(),
            ScriptedModel::new().call("list", "{}").say("done"),
        );
        let run = runner
            .run(
                &Agent::builder("lister")
                    .model(model)
                    .tools(tools![list])
                    .build()
                    .unwrap(),
                "go",
            )
            .await
            .unwrap();
        (runner, run.id())
    })
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(mut payload) = serde_json::from_slice::<HandoffPayload>(bytes) else {
        return;
    };
    let (runner, run) = &*RUN;
    payload.run_id = Some(*run);
    // A runner would record each evaluation, and fill the memory.
    let source = toolgate::claims::Stored {
        store: runner.store(),
        keys: runner.trusted_keys(),
    };
    if block_on(evaluate_handoff(&payload, &source)).outcome == ClaimOutcome::Pass {
        assert!(
            !payload.claims.is_empty()
                && payload
                    .claims
                    .iter()
                    .all(|claim| claim.action_name == "list")
        );
    }
});
