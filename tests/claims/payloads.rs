//! Claims that are handed to another program, or come from one.

use super::*;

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
