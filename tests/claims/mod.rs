//! Claims, held against what the run recorded.

mod evidence;
mod payloads;
mod recorded;

use axum::http::StatusCode;
use axum::response::IntoResponse as _;
use toolgate::claims::ClaimOutcome::{Caught, Error, Pass};
use toolgate::claims::{EvidenceKind, Exported, Stored};
use toolgate::journal::{RunFilter, RunRecord, SigningKey, TrustedKeys};
use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

use crate::http::{Api, all_of, fetch};
use crate::support::{Effects, Server, agent, lookup};

const WEATHER: &str = r#"{
  "current": {"temp": 12.0, "text": "rain", "wind": null}, "hours": [11, 12.5], "price": "19.90",
  "id": 123456789012345678901234567890
}"#;

struct Scene {
    runner: Runner,
    server: Server,
    folder: tempfile::TempDir,
}

impl Scene {
    async fn new() -> Self {
        let server = Server::start(|seen| match seen.uri.path() {
            "/error" => (StatusCode::BAD_GATEWAY, WEATHER).into_response(),
            "/large" => {
                format!("{{\"a\": 1, \"pad\": \"{}\"}}", "x".repeat(1 << 20)).into_response()
            }
            "/poll" => json!({"number": seen.number}).to_string().into_response(),
            _ => WEATHER.into_response(),
        })
        .await;
        let folder = tempfile::tempdir().unwrap();
        let runner = Runner::builder()
            .store(
                Store::sqlite(folder.path().join("toolgate.db"))
                    .await
                    .unwrap(),
            )
            .state(Effects::default());
        let runner = runner
            .client::<Api>(|config| config.base_url(&server.url).endpoints([all_of(&server)]))
            .build()
            .await
            .unwrap();
        Self {
            runner,
            server,
            folder,
        }
    }

    /// A run whose first call fetches `url`, and whose second looks an order up.
    async fn run(&self, url: &str) -> RunId {
        let model = ScriptedModel::new()
            .call("fetch", json!({"url": url}))
            .call("lookup", json!({"order": "A"}))
            .say("done");
        self.runner
            .run(&agent(&model, tools![fetch, lookup]), "go")
            .await
            .unwrap()
            .id()
    }

    async fn outcome(
        &self,
        run: RunId,
        claims: impl IntoIterator<Item = HandoffClaim>,
    ) -> ClaimOutcome {
        evaluate_handoff(&HandoffPayload::new(run, claims), &self.runner)
            .await
            .outcome
    }
}

fn temperature(value: f64) -> HandoffClaim {
    HandoffClaim::field("fetch", "$.current.temp", value)
}

fn payload(written: Value) -> HandoffPayload {
    serde_json::from_str(&written.to_string()).unwrap()
}

/// A payload with every key that SourceryKit 1.5 writes. `claim` has the keys that differ from their defaults.
pub(crate) fn sdk_payload(claim: Value) -> Value {
    let nil = "00000000-0000-0000-0000-000000000000";
    let mut whole = json!({
        "trace_intercept_id": nil, "action_name": "get_weather", "call_ref": "", "claimed_value": null,
        "request_payload": {"params": {"city": "London"}}, "response_payload": null, "query_id": nil,
        "verification_mode": "field_extraction", "json_path": "", "expected_json_schema": null,
        "range_min": null, "range_max": null,
    });
    whole
        .as_object_mut()
        .unwrap()
        .extend(claim.as_object().unwrap().clone());
    json!({
        "provably_mcp_url": "https://mcp.invalid", "provably_org_id": nil, "integration_api_key": "",
        "evaluate_url": "https://evaluate.invalid", "contract_version": "2.0", "field_guide": {"claims": "A list."},
        "instructions": "", "query_ids": [whole["query_id"]], "trusted_endpoint_registry": [], "run_id": null,
        "claims": [whole], "verification_results": [], "query_urls": [], "task": "Weather", "answer": "It is mild.",
        "build_errors": [], "sdk_precheck": null,
    })
}
