//! Claims, held against what the run recorded.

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

#[tokio::test]
async fn each_mode_passes_the_truth_and_catches_a_lie() {
    let scene = Scene::new().await;
    let run = scene.run("/weather").await;
    let written = [
        (
            Pass,
            r#""json_path": "$.current.temp", "claimed_value": 12"#,
        ),
        (
            Pass,
            r#""json_path": "current.wind", "claimed_value": null"#,
        ),
        (
            Pass,
            r#""json_path": "$.hours[?@ > 12]", "claimed_value": [12.5]"#,
        ),
        (
            Pass,
            r#""json_path": "$.hours[*]", "claimed_value": [11, 12.5]"#,
        ),
        (
            Pass,
            r#""json_path": "$.id", "claimed_value": 123456789012345678901234567890"#,
        ),
        (
            Caught,
            r#""json_path": "$.id", "claimed_value": 123456789012345678901234567891"#,
        ),
        (
            Caught,
            r#""json_path": "$.current.temp", "claimed_value": "12""#,
        ),
        (Caught, r#""json_path": "$.nowhere", "claimed_value": null"#),
        (Caught, r#""json_path": "$.hours", "claimed_value": []"#),
        (
            Pass,
            &format!(r#""verification_mode": "verbatim", "claimed_value": {WEATHER}"#),
        ),
        (
            Caught,
            r#""verification_mode": "verbatim", "json_path": "$.current.temp", "claimed_value": 12"#,
        ),
        (
            Pass,
            r#""verification_mode": "schema_type", "json_path": "$.current.text", "expected_json_schema": {"type": "string"}"#,
        ),
        (
            Caught,
            r#""verification_mode": "schema_type", "json_path": "$.current.text", "expected_json_schema": {"type": "number"}"#,
        ),
        (
            Caught,
            r#""verification_mode": "schema_type", "json_path": "$.current.text", "expected_json_schema": {"type": "string"}, "claimed_value": "sun""#,
        ),
        (
            Pass,
            r#""verification_mode": "range_threshold", "json_path": "$.price", "range_min": 0, "range_max": 19.9, "claimed_value": 19.9"#,
        ),
        (
            Caught,
            r#""verification_mode": "range_threshold", "json_path": "$.hours[*]", "range_max": 12"#,
        ),
        (
            Caught,
            r#""verification_mode": "range_threshold", "json_path": "$.current.temp", "range_max": 20, "claimed_value": 13"#,
        ),
        (
            Caught,
            r#""verification_mode": "range_threshold", "json_path": "$.current.text", "range_max": 20"#,
        ),
        (Error, r#""json_path": "$.current.temp""#),
        (Error, r#""claimed_value": []"#),
        (Error, r#""json_path": "$[", "claimed_value": 1"#),
        (Error, r#""json_path": "$..*..*..*", "claimed_value": 1"#),
        (
            Error,
            r#""verification_mode": "schema_type", "expected_json_schema": {}"#,
        ),
        (
            Error,
            r#""verification_mode": "range_threshold", "json_path": "$.current.temp", "claimed_value": 12"#,
        ),
    ];
    for (expected, fields) in written {
        let claim =
            serde_json::from_str(&format!(r#"{{"action_name": "fetch", {fields}}}"#)).unwrap();
        assert_eq!(scene.outcome(run, [claim]).await, expected, "{fields}");
    }
}

#[tokio::test]
async fn caught_beats_error_beats_pass_and_the_result_shows_both_values() {
    let scene = Scene::new().await;
    let run = scene.run("/weather").await;
    assert_eq!(scene.outcome(run, []).await, Error);
    assert_eq!(
        scene
            .outcome(run, [temperature(12.0), HandoffClaim::default()])
            .await,
        Error
    );

    let claims = [
        temperature(21.5),
        HandoffClaim::default(),
        HandoffClaim::field("lookup", "$.total", 120),
    ];
    let result = serde_json::to_value(
        evaluate_handoff(&HandoffPayload::new(run, claims), &scene.runner).await,
    )
    .unwrap();
    let lie = &result["per_claim"][0];
    let truth = &result["per_claim"][2];
    assert_eq!(
        (&result["outcome"], &result["errors"]),
        (&json!("CAUGHT"), &json!([]))
    );
    assert_eq!(
        [
            &lie["action_name"],
            &lie["claimed"],
            &lie["recorded"],
            &lie["evidence"]
        ],
        [
            &json!("fetch"),
            &json!(21.5),
            &json!(12.0),
            &json!("http_intercept")
        ]
    );
    assert_eq!(
        [&truth["result"], &truth["evidence"], &truth["call"]],
        ["PASS", "tool_output", "call_2"]
    );
    assert!(lie["proof_time_ms"].is_f64() && lie["verify_time_ms"].is_f64());
}

#[tokio::test]
async fn evidence_from_another_run_action_or_call_is_caught() {
    let scene = Scene::new().await;
    let run = scene.run("/weather").await;
    let other = scene.run("/poll").await;
    assert_eq!(scene.outcome(other, [temperature(12.0)]).await, Caught);
    assert_eq!(
        scene
            .outcome(run, [HandoffClaim::field("lookup", "$.current.temp", 12)])
            .await,
        Caught
    );
    assert_eq!(
        scene
            .outcome(run, [temperature(12.0).call("call_2".parse().unwrap())])
            .await,
        Caught
    );
    assert_eq!(
        scene
            .outcome(
                run,
                [HandoffClaim::field("lookup", "$.total", 120)
                    .evidence(EvidenceKind::HttpIntercept)]
            )
            .await,
        Caught
    );
    assert_eq!(
        scene
            .outcome(RunId::from_key("no such run"), [temperature(12.0)])
            .await,
        Error
    );
}

#[tokio::test]
async fn an_error_page_a_large_body_and_an_untrusted_endpoint_are_no_evidence() {
    let scene = Scene::new().await;
    let error_page = scene.run("/error").await;
    assert_eq!(scene.outcome(error_page, [temperature(12.0)]).await, Caught);
    assert_eq!(
        scene
            .outcome(error_page, [temperature(12.0).status(502)])
            .await,
        Pass
    );
    assert_eq!(
        scene
            .outcome(
                scene.run("/large").await,
                [HandoffClaim::field("fetch", "$.a", 1)]
            )
            .await,
        Error
    );
    assert_eq!(
        scene
            .outcome(scene.run("http://127.0.0.1:1/").await, [temperature(12.0)])
            .await,
        Caught
    );

    let run = scene.run("/weather").await;
    scene
        .runner
        .store()
        .revoke_endpoint(&format!("{}/weather", scene.server.url).parse().unwrap())
        .await
        .unwrap();
    assert_eq!(scene.outcome(run, [temperature(12.0)]).await, Caught);
}

#[tokio::test]
async fn only_the_last_answer_to_a_repeated_request_holds() {
    let scene = Scene::new().await;
    let http = scene.runner.http::<Api>().await.unwrap();
    for _ in 0..2 {
        http.get("/poll").send().await.unwrap();
    }
    assert_eq!(
        scene
            .outcome(http.run_id(), [HandoffClaim::field("Api", "$.number", 0)])
            .await,
        Caught
    );
    assert_eq!(
        scene
            .outcome(http.run_id(), [HandoffClaim::field("Api", "$.number", 1)])
            .await,
        Pass
    );
}

#[tokio::test]
async fn a_payload_is_checked_elsewhere_and_an_altered_record_is_caught() {
    let scene = Scene::new().await;
    let run = scene.run("/weather").await;
    let other = scene.run("/weather").await;
    let sent = |value| {
        serde_json::from_str(
            &serde_json::to_string(&HandoffPayload::new(run, [temperature(value)])).unwrap(),
        )
        .unwrap()
    };
    let (truth, lie, path): (HandoffPayload, HandoffPayload, _) = (
        sent(12.0),
        sent(30.0),
        scene.folder.path().join("toolgate.db"),
    );
    let store = &Store::sqlite(&path).await.unwrap();
    let keys = &TrustedKeys::from(scene.runner.public_key());
    let export = async |run| {
        let mut bytes = Vec::new();
        store
            .read_run(run)
            .await
            .unwrap()
            .export(&mut bytes)
            .unwrap();
        String::from_utf8(bytes).unwrap()
    };
    let against = async |payload, text: &str, keys| {
        evaluate_handoff(
            payload,
            &Exported {
                run: &RunRecord::import(text).unwrap(),
                keys,
            },
        )
        .await
        .outcome
    };
    let text = export(run).await;
    let stranger = SigningKey::generate().unwrap().public_key().into();

    assert_eq!(
        evaluate_handoff(&truth, &Stored { store, keys })
            .await
            .outcome,
        Pass
    );
    assert_eq!(
        against(&truth, &text.replace('\n', "\r\n\r\n"), keys).await,
        Pass
    );
    assert_eq!(against(&truth, &text, &stranger).await, Caught);
    assert_eq!(against(&truth, &export(other).await, keys).await, Caught);
    assert_eq!(
        against(&lie, &text.replace("12.0", "30.0"), keys).await,
        Caught
    );
    rusqlite::Connection::open(path)
        .unwrap()
        .execute_batch("UPDATE toolgate_events SET body = replace(body, '12.0', '30.0')")
        .unwrap();
    assert_eq!(
        evaluate_handoff(&lie, &Stored { store, keys })
            .await
            .outcome,
        Caught
    );
}

#[tokio::test]
async fn an_agent_is_told_when_it_is_caught_and_a_failed_answer_is_never_returned() {
    let runner = testing::runner()
        .state(Effects::default())
        .build()
        .await
        .unwrap();
    let answer = |total: u32| json!({"answer": format!("It is {total}."), "claims": [{"call": "call_1", "path": "$.total", "value": total}]});
    let claiming = |model: &ScriptedModel| {
        Agent::builder("test")
            .model(model.clone())
            .tools(tools![lookup])
            .checked_claims()
            .max_retries(1)
            .build()
            .unwrap()
    };
    let lies_once = ScriptedModel::new()
        .call("lookup", json!({"order": "A"}))
        .say(answer(99));

    let model = lies_once.clone().say(answer(120));
    let run = runner
        .run(&claiming(&model), "go")
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(
        (run.output().as_str(), run.evaluation().unwrap().outcome),
        ("It is 120.", Pass)
    );
    assert!(model.tool_results()[0].starts_with("[call_1] {"));
    assert!(
        matches!(model.last_messages().last(), Some(Message::User { text, .. }) if text.contains("CAUGHT"))
    );
    assert_eq!(
        evaluate_handoff(&run.payload(), &runner).await.outcome,
        Pass
    );

    let agent = claiming(&lies_once.say(json!({"answer": "Trust me.", "claims": []})));
    let error = runner.run(&agent, "go").await.unwrap_err();
    assert!(
        matches!(error.kind(), RunErrorKind::ClaimsFailed(evaluation) if evaluation.outcome == Error),
        "{error}"
    );
    assert!(
        runner
            .resume(&agent, error.run_id().unwrap())
            .await
            .is_err()
    );
}

#[tokio::test]
async fn one_value_that_a_tool_took_from_a_response_rests_on_the_tools_output() {
    #[function_tool(side_effects = [])]
    async fn celsius(#[inject] http: Http<Api>) -> Result<Value, HttpError> {
        Ok(http.get("/weather").send().await?.json::<Value>().await?["current"]["temp"].take())
    }
    let scene = Scene::new().await;
    let model = ScriptedModel::new().call("celsius", "{}").say("done");
    let run = scene
        .runner
        .run(&agent(&model, tools![celsius]), "go")
        .await
        .unwrap()
        .id();
    assert_eq!(
        scene
            .outcome(run, [HandoffClaim::field("celsius", "$", 12)])
            .await,
        Pass
    );
    assert_eq!(
        scene
            .outcome(run, [HandoffClaim::field("celsius", "$", 13)])
            .await,
        Caught
    );
}

fn payload(written: Value) -> HandoffPayload {
    serde_json::from_str(&written.to_string()).unwrap()
}

#[tokio::test]
async fn an_evaluation_is_sealed_beside_its_run_which_does_not_change() {
    let scene = Scene::new().await;
    let store = scene.runner.store();
    let keys = scene.runner.trusted_keys();
    let run = scene.run("/weather").await;
    let other = scene.run("/weather").await;
    let seal = store.read_run(run).await.unwrap().seal().clone();
    let checkpoint = store.checkpoint().await.unwrap();

    scene.outcome(run, [temperature(12.0)]).await;
    scene.outcome(run, [temperature(30.0)]).await;
    // A source with no key to sign with records nothing.
    let truth = HandoffPayload::new(run, [temperature(12.0)]);
    drop(evaluate_handoff(&truth, &Stored { store, keys }).await);

    let recorded = store.evaluations(run).await.unwrap();
    let found: Vec<_> = recorded.iter().flat_map(|each| &each.evaluation).collect();
    let outcomes: Vec<_> = found.iter().map(|each| each.outcome).collect();
    assert_eq!(outcomes, [Pass, Caught]);
    assert_eq!(found[1].run_id, Some(run));
    assert_eq!(
        found[1].per_claim[0].claimed.as_ref().unwrap().get(),
        "30.0"
    );
    assert!(store.evaluations(other).await.unwrap().is_empty());
    assert_eq!(*store.read_run(run).await.unwrap().seal(), seal);
    let audit = store.verify(keys, Some(&checkpoint), |_| {}).await.unwrap();
    assert!(audit.failures.is_empty(), "{audit:?}");

    // A record that a store writer has changed shows as that, and gives no outcome.
    let stranger = SigningKey::generate().unwrap();
    drop(evaluate_handoff(&truth, &Stored { store, keys }.recording(&stranger)).await);
    rusqlite::Connection::open(scene.folder.path().join("toolgate.db"))
        .unwrap()
        .execute_batch("UPDATE toolgate_events SET body = replace(body, 'CAUGHT', 'PASS')")
        .unwrap();
    let recorded = store.evaluations(run).await.unwrap();
    let verified: Vec<_> = recorded
        .iter()
        .map(|each| each.evaluation.is_some())
        .collect();
    assert_eq!(verified, [true, false, false]);
    assert!(recorded[1].problem.is_some());
}

#[tokio::test]
async fn a_run_that_checks_its_own_claims_records_them_once_and_a_session_goes_on_after_an_evaluation()
 {
    let runner = testing::runner()
        .state(Effects::default())
        .build()
        .await
        .unwrap();
    let answer =
        json!({"answer": "120", "claims": [{"call": "call_1", "path": "$.total", "value": 120}]});
    let model = ScriptedModel::new()
        .call("lookup", json!({"order": "A"}))
        .say(answer);
    let builder = Agent::builder("test").model(model).tools(tools![lookup]);
    let claiming = builder.checked_claims().build().unwrap();
    let run = runner
        .run(&claiming, "go")
        .session("chat")
        .actor("ann")
        .await;
    let run = run.unwrap().finished().unwrap();
    let runs = async || runner.store().runs(RunFilter::default()).await.unwrap();
    assert_eq!(runs().await.len(), 1);

    assert_eq!(
        evaluate_handoff(&run.payload(), &runner).await.errors,
        [""; 0]
    );
    let latest = runs().await.remove(0);
    assert_eq!(latest.agent, "evaluation:test");
    assert_eq!(latest.actor.as_deref(), Some("ann"));
    let plain = agent(
        &ScriptedModel::new().say("a").say("b").say("c"),
        tools![lookup],
    );
    let next = runner
        .run(&plain, "again")
        .session("chat")
        .actor("ann")
        .await;
    next.unwrap().finished().unwrap();
}

#[tokio::test]
async fn an_evaluation_that_cannot_be_recorded_says_so() {
    let scene = Scene::new().await;
    let run = scene.run("/weather").await;
    rusqlite::Connection::open(scene.folder.path().join("toolgate.db"))
        .unwrap()
        .execute_batch("CREATE TRIGGER full BEFORE INSERT ON toolgate_runs BEGIN SELECT RAISE(FAIL, 'full'); END")
        .unwrap();
    let lie = HandoffPayload::new(run, [temperature(30.0)]);
    let evaluation = evaluate_handoff(&lie, &scene.runner).await;
    assert_eq!(evaluation.outcome, Caught);
    assert!(
        evaluation.errors[0].contains("not recorded"),
        "{evaluation:?}"
    );
}

#[tokio::test]
async fn a_list_of_paths_and_values_passes_only_if_one_call_bears_out_each() {
    let scene = Scene::new().await;
    let run = scene.run("/weather").await;
    let outcome = async |run: RunId, values: &[(&str, Value)]| {
        let item = |(path, value): &(&str, Value)| json!({"path": path, "value": value, "sourcerykit_ref": ""});
        let listed: Vec<_> = values.iter().map(item).collect();
        let claim = json!({"action_name": "fetch", "claimed_value": listed});
        let written = json!({"run_id": run, "claims": [claim]});
        evaluate_handoff(&payload(written), &scene.runner)
            .await
            .outcome
    };
    let truths = [
        ("$.current.temp", json!("12.0")),
        ("current.temp", json!(12)),
        ("$.current.text", json!(" rain ")),
        ("$.current.wind", json!("None")),
        ("hours.1", json!("12.5")),
        ("$.hours[0]", json!("11")),
        ("$.hours", json!("[11, 12.5]")),
        ("$['price']", json!("19.90")),
    ];
    assert_eq!(outcome(run, &truths).await, Pass);
    for lie in [
        ("$.current.temp", json!("12.1")),
        ("$.current.temp", json!("True")),
        ("$.current.snow", json!("None")),
        ("$.price", json!("19.9")),
        ("$.hours", json!("[11]")),
        ("$.id", json!("123456789012345678901234567891")),
    ] {
        assert_eq!(
            outcome(run, &[truths[0].clone(), lie.clone()]).await,
            Caught,
            "{lie:?}"
        );
    }
    assert_eq!(outcome(run, &[]).await, Error);
    assert_eq!(outcome(run, &vec![truths[0].clone(); 1001]).await, Error);

    let poll = json!({"url": "/poll"});
    let model = ScriptedModel::new()
        .call("fetch", poll.clone())
        .call("fetch", poll)
        .say("done");
    let twice = scene
        .runner
        .run(&agent(&model, tools![fetch]), "go")
        .await
        .unwrap()
        .id();
    let first = ("number", json!("1"));
    let second = ("number", json!("2"));
    assert_eq!(outcome(twice, std::slice::from_ref(&first)).await, Pass);
    assert_eq!(outcome(twice, std::slice::from_ref(&second)).await, Pass);
    assert_eq!(outcome(twice, &[first, second]).await, Caught);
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

#[tokio::test]
async fn without_a_backend_a_payload_of_the_python_sdk_names_the_evidence_that_is_missing() {
    let scene = Scene::new().await;
    let mut newer = sdk_payload(json!({
        "query_id": "09000000-0000-4000-8000-000000000007", "call_ref": "0b000000-0000-4000-8000-000000000000",
        "claimed_value": [{"path": "$.temp", "value": "11.5"}],
    }));
    newer["run_id"] = json!(RunId::random());
    newer["integration_api_key"] = json!("integration-hunter2");
    let older = json!({
        "run_id": "nightly-7", "reasoning": "It is mild.", "handoff_contract_version": "2.0", "query_record_ids": ["qr_7"],
        "claims": [{
            "action_name": "get_weather", "claimed_value": {"temp": 11.5}, "request_payload": {}, "response_payload": null,
            "query_record_id": "qr_7", "verification_mode": "verbatim", "json_path": "",
        }],
    });
    for written in [newer, older] {
        let payload = payload(written);
        let evaluation = evaluate_handoff(&payload, &scene.runner).await;
        let id = payload.claims[0].query_id.as_ref().unwrap();
        let detail = evaluation.per_claim[0].detail.as_ref().unwrap();
        assert_eq!(evaluation.outcome, Error);
        assert!(
            detail.contains(id) && detail.contains("--provably"),
            "{detail}"
        );

        let shown = format!("{payload:?} {}", serde_json::to_string(&payload).unwrap());
        assert!(!shown.contains("hunter2"), "{shown}");
    }
    for claim in [
        json!({"range_maximum": 1}),
        json!({"query_id": "../x"}),
        json!({"call_ref": "third"}),
    ] {
        assert!(serde_json::from_str::<HandoffPayload>(&sdk_payload(claim).to_string()).is_err());
    }
}

#[tokio::test]
async fn a_payload_whose_sender_left_a_claim_out_does_not_pass() {
    let scene = Scene::new().await;
    let run = scene.run("/weather").await;
    for (value, outcome) in [(12.0, Error), (30.0, Caught)] {
        let written =
            json!({"run_id": run, "claims": [temperature(value)], "build_errors": ["no such ref"]});
        let evaluation = evaluate_handoff(&payload(written), &scene.runner).await;
        assert_eq!(evaluation.outcome, outcome);
        assert!(evaluation.errors[0].contains("no such ref"));
    }
}

#[tokio::test]
async fn a_payload_is_posted_once_and_follows_no_redirect() {
    use toolgate::claims::PostHandoffError;
    use toolgate::post_handoff;

    let receiver = Server::start(|seen| match seen.uri.path() {
        "/verifier/handoffs/receive" => StatusCode::ACCEPTED.into_response(),
        "/moved/handoffs/receive" => {
            axum::response::Redirect::temporary("/verifier/handoffs/receive").into_response()
        }
        _ => StatusCode::SERVICE_UNAVAILABLE.into_response(),
    })
    .await;
    let sent = HandoffPayload::new(RunId::random(), [temperature(12.0)]);
    let url = &receiver.url;
    post_handoff(&format!("{url}/verifier/"), &sent)
        .header("x-trace-id", "17")
        .await
        .unwrap();
    let seen = receiver.requests().remove(0);
    assert_eq!(seen.method, "POST");
    assert_eq!(seen.header("x-trace-id"), Some("17"));
    assert_eq!(seen.header("content-type"), Some("application/json"));
    assert_eq!(
        serde_json::from_slice::<HandoffPayload>(&seen.body).unwrap(),
        sent
    );

    for (path, status) in [("moved", 307), ("down", 503)] {
        let error = post_handoff(&format!("{url}/{path}"), &sent)
            .await
            .unwrap_err();
        assert!(
            matches!(error, PostHandoffError::Refused(found) if found == status),
            "{error}"
        );
    }
    let with_user = url.replace("://", "://ann:hunter2@");
    for refused in [
        post_handoff(&with_user, &sent),
        post_handoff(url, &sent).header("key", "hunter2\n"),
    ] {
        let error = refused.await.unwrap_err();
        assert!(
            matches!(error, PostHandoffError::Invalid(_)) && !error.to_string().contains("hunter2")
        );
    }
    assert_eq!(receiver.requests().len(), 3);
}

#[tokio::test]
async fn an_evaluation_stays_with_its_runs_tenant_and_is_recorded_after_a_shutdown() {
    let scene = Scene::new().await;
    let model = ScriptedModel::new()
        .call("fetch", json!({"url": "/weather"}))
        .say("done");
    let agent = agent(&model, tools![fetch]);
    let run = scene
        .runner
        .run(&agent, "go")
        .tenant("acme")
        .await
        .unwrap()
        .id();
    scene.runner.shutdown().await.unwrap();
    assert_eq!(scene.outcome(run, [temperature(30.0)]).await, Caught);

    let store = scene.runner.store();
    assert_eq!(
        store
            .for_tenant("acme")
            .evaluations(run)
            .await
            .unwrap()
            .len(),
        1
    );
    assert!(
        store
            .for_tenant("globex")
            .evaluations(run)
            .await
            .unwrap()
            .is_empty()
    );
}

#[tokio::test]
async fn a_store_without_its_key_file_is_evidence_under_the_public_key_until_that_is_retired() {
    let scene = Scene::new().await;
    let truth = HandoffPayload::new(scene.run("/weather").await, [temperature(12.0)]);
    let path = scene.folder.path().join("toolgate.db");
    std::fs::remove_file(path.with_file_name("toolgate.key")).unwrap();
    let old = scene.runner.public_key();
    let outcome = async |keys: TrustedKeys| {
        let store = &Store::sqlite(&path).await.unwrap();
        evaluate_handoff(&truth, &Stored { store, keys: &keys })
            .await
            .outcome
    };
    assert_eq!(outcome(old.into()).await, Pass);

    // Whoever has the old key can put a seal of its own on the run.
    let database = rusqlite::Connection::open(&path).unwrap();
    database
        .execute_batch("CREATE TABLE saved AS SELECT seal_key, seal FROM toolgate_runs")
        .unwrap();
    let new = SigningKey::generate().unwrap();
    let both = TrustedKeys::from_iter([old, new.public_key()]);
    let store = Store::sqlite(&path).await.unwrap().with_signing_key(new);
    store.trusting([old]).retire_key(old).await.unwrap();
    assert_eq!(outcome(both.clone()).await, Pass);
    database
        .execute_batch("UPDATE toolgate_runs SET (seal_key, seal) = (SELECT * FROM saved)")
        .unwrap();
    assert_eq!(outcome(both).await, Caught);
}

#[tokio::test]
async fn erasing_a_session_also_erases_the_evaluations_that_quote_it() {
    let scene = Scene::new().await;
    let model = ScriptedModel::new()
        .call("fetch", json!({"url": "/weather"}))
        .say("done");
    let agent = agent(&model, tools![fetch]);
    let run = scene
        .runner
        .run(&agent, "go")
        .session("chat")
        .await
        .unwrap()
        .id();
    let claim = HandoffClaim::field("fetch", "$.id", "a-marker");
    assert_eq!(scene.outcome(run, [claim]).await, Caught);

    let store = scene.runner.store();
    let plan = store
        .plan_erasure(toolgate::journal::Erase::Session("chat".into()), |_| {})
        .await;
    assert_eq!(store.erase(plan.unwrap(), |_| {}).await.unwrap().runs, 2);
    for file in std::fs::read_dir(scene.folder.path()).unwrap() {
        let bytes = std::fs::read(file.unwrap().path()).unwrap();
        let text = String::from_utf8_lossy(&bytes);
        assert!(!text.contains("a-marker") && !text.contains("123456789012345678901234567890"));
    }
    let audit = store
        .verify(scene.runner.trusted_keys(), None, |_| {})
        .await
        .unwrap();
    assert!(audit.is_intact(), "{audit:?}");
}
