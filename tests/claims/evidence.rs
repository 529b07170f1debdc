//! What bears a claim out, and what does not.

use super::*;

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
