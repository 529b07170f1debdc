//! The Stage0 client, against a double on loopback. Nothing here has been tried on the hosted service.

use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::response::Redirect;
use toolgate::RunnerBuilder;
use toolgate::gate::stage0::CheckRequest;
use toolgate::prelude::*;
use toolgate::testing::ScriptedModel;

use crate::gates::{Attempt, under};
use crate::support::{Effects, Server, lookup, refund};

const KEY: &str = "stage0-key-that-must-not-leak";
const ALLOW: &str = r#"{"verdict": "ALLOW"}"#;

fn client(origin: &str) -> Stage0 {
    Stage0::new(origin, KEY).unwrap()
}

/// A runner in which Stage0 is the only authority.
pub(crate) fn gated_by(stage0: Stage0) -> RunnerBuilder {
    under("default = 'allow'\nrequire_gates = ['stage0']").gate(stage0)
}

pub(crate) async fn answering(status: u16, body: impl ToString) -> (Server, Stage0) {
    let answer = (StatusCode::from_u16(status).unwrap(), body.to_string());
    let server = Server::start(move |_| answer.clone()).await;
    let stage0 = client(&server.url);
    (server, stage0)
}

/// A refund that Stage0 answers thus.
async fn answered(body: impl ToString, set_up: impl FnOnce(Stage0) -> Stage0) -> (Attempt, Server) {
    let (server, stage0) = answering(200, body).await;
    (
        Attempt::of("refund", gated_by(set_up(stage0))).await,
        server,
    )
}

#[tokio::test]
async fn every_failing_status_and_unreadable_reply_is_a_fault_that_runs_nothing() {
    let oversized = json!({"verdict": "ALLOW", "reason": "x".repeat(1_000_000)}).to_string();
    for (status, body, cause) in [
        (
            402,
            r#"{"detail": "quota used up"}"#,
            "(PRO_PLAN_REQUIRED): HTTP 402: quota used up",
        ),
        (
            429,
            r#"{"detail": "slow down", "retry_after_seconds": 20}"#,
            "slow down; retry after 20 seconds",
        ),
        (
            429,
            r#"{"detail": {"detail": "slow down", "retry_after_seconds": 7}}"#,
            "slow down; retry after 7 seconds",
        ),
        (429, "", "rate-limiting"),
        (401, r#"{"detail": "bad key"}"#, "STAGE0_API_KEY"),
        (422, r#"{"detail": [{"loc": ["goal"]}]}"#, "HTTP 422"),
        (404, ALLOW, "HTTP 404"),
        (500, ALLOW, "HTTP 500"),
        (503, "<html>down</html>", "HTTP 503"),
        (204, "", "not a JSON object"),
        (200, "ALLOW", "not a JSON object"),
        (200, r#"["ALLOW"]"#, "not a JSON object"),
        (200, r#"{"decision": "GO"}"#, "with a verdict"),
        (200, r#"{"verdict": "ALLOWED"}"#, "with a verdict"),
        (200, r#"{"verdict": true}"#, "with a verdict"),
        (
            200,
            r#"{"verdict": "DENY", "verdict": "ALLOW"}"#,
            "with a verdict",
        ),
        (200, &oversized, "larger than the limit"),
    ] {
        let (server, stage0) = answering(status, body).await;
        let ruling = Attempt::of("refund", gated_by(stage0))
            .await
            .faulted(cause)
            .await;
        let [only] = &server.requests()[..] else {
            panic!("{status} was retried")
        };
        assert_eq!(
            Some(ruling.deciding().unwrap().request_id()),
            only.header("x-request-id")
        );
    }
}

#[tokio::test]
async fn a_time_out_or_a_refused_connection_is_a_fault_that_runs_nothing() {
    let silent = Server::start_async(|_| std::future::pending::<()>()).await;
    let impatient = client(&silent.url).timeout(Duration::from_millis(50));
    Attempt::of("refund", gated_by(impatient))
        .await
        .faulted("timed out")
        .await;

    // Bound but not listening, so that no other test can take the port.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let absent = client(&format!("http://{}", closed.local_addr().unwrap()));
    Attempt::of("refund", gated_by(absent))
        .await
        .faulted("could not be reached")
        .await;
}

#[tokio::test]
async fn a_redirect_is_not_followed_with_the_key() {
    let (elsewhere, _) = answering(200, ALLOW).await;
    let target = format!("{}/check", elsewhere.url);
    let server = Server::start(move |_| Redirect::temporary(&target)).await;
    Attempt::of("refund", gated_by(client(&server.url)))
        .await
        .faulted("never followed")
        .await;
    assert_eq!(elsewhere.connections(), 0);
}

#[tokio::test]
async fn a_key_that_the_service_quotes_back_stays_out_of_the_record() {
    for status in [200, 401] {
        let (_server, stage0) = answering(
            status,
            json!({"verdict": "DENY", "reason": KEY, "detail": KEY}),
        )
        .await;
        assert!(!format!("{stage0:?}").contains(KEY));
        let ruling = Attempt::of("refund", gated_by(stage0))
            .await
            .got(Verdict::Deny)
            .await;
        assert!(ruling.reason().contains("[REDACTED]") && !format!("{ruling:?}").contains(KEY));
    }
}

#[tokio::test]
async fn the_key_is_taken_out_of_a_direct_reply_and_of_a_tools_output() {
    for key in [KEY, &KEY[..8]] {
        let (server, _) = answering(200, json!({"verdict": "ALLOW", "reason": key})).await;
        let stage0 = Stage0::new(&server.url, key).unwrap();
        assert_eq!(
            stage0
                .check(&CheckRequest::new("Tidy up"))
                .await
                .unwrap()
                .decision
                .reason,
            "[REDACTED]"
        );

        let model = ScriptedModel::new()
            .call("lookup", json!({"order": key}))
            .say("done");
        let runner = gated_by(stage0)
            .state(Effects::default())
            .build()
            .await
            .unwrap();
        runner
            .run(&crate::support::agent(&model, tools![lookup]), "go")
            .await
            .unwrap()
            .finished()
            .unwrap();
        assert_eq!(
            model.tool_results(),
            [r#"{"order":"[REDACTED]","total":120}"#]
        );
    }
}

#[tokio::test]
async fn an_unsafe_origin_or_a_missing_key_is_an_error_and_never_a_simulator() {
    for origin in [
        "http://stage0.example",
        "http://localhost.example",
        "stage0.example",
        "https://u:p@stage0.example",
    ] {
        assert!(
            Stage0::new(origin, KEY)
                .unwrap_err()
                .to_string()
                .contains("STAGE0_BASE_URL"),
            "{origin}"
        );
    }
    for key in ["", " ", "your_api_key_here", "two\nlines"] {
        assert!(
            Stage0::new("https://stage0.example", key)
                .unwrap_err()
                .to_string()
                .contains("STAGE0_API_KEY")
        );
    }
    assert!(
        under("require_gates = ['stage0']")
            .build()
            .await
            .unwrap_err()
            .to_string()
            .contains("stage0")
    );
}

#[tokio::test]
async fn it_sends_the_call_the_actor_and_the_run_state_but_no_arguments() {
    let (server, _) = answering(200, ALLOW).await;
    let stage0 = client(&format!("{}/", server.url))
        .constraints(["max_iterations:3"])
        .context("environment", "staging");
    Attempt::of("refund", gated_by(stage0))
        .await
        .got(Verdict::Allow)
        .await;

    let seen = &server.requests()[0];
    assert_eq!(
        (
            seen.method.as_str(),
            seen.uri.path(),
            seen.header("x-api-key")
        ),
        ("POST", "/check", Some(KEY))
    );
    assert_eq!(seen.header("content-type"), Some("application/json"));
    let mut sent = seen.json();
    assert!(
        sent["context"]["run_id"].take().is_string()
            && sent["context"]["elapsed_seconds"].take().is_number()
    );
    let expected = json!({
        "goal": "Execute tool: refund", "tools": ["refund"], "side_effects": ["payment"], "pro": false,
        "success_criteria": ["refund completes with no effect beyond those declared"],
        "constraints": ["max_iterations:3"],
        "context": {
            "agent_name": "test", "tool_name": "refund", "current_tool": "refund", "environment": "staging",
            "actor_id": "ann", "actor_role": "admin", "approval_status": "none", "run_id": null,
            "current_iteration": 1, "retry_count": 0, "elapsed_seconds": null, "recent_tools": [],
        },
    });
    assert_eq!(sent, expected);
}

#[tokio::test]
async fn arguments_and_plan_options_are_sent_when_asked_for() {
    let set_up = |stage0: Stage0| {
        stage0
            .send_arguments(true)
            .pro(true)
            .policy_pack_version("p1")
            .success_criteria(["paid"])
    };
    let sent = answered(ALLOW, set_up).await.1.requests()[0].json();
    assert_eq!(
        sent["context"]["arguments"],
        json!({"order": "order-of-ann", "amount": 5})
    );
    assert_eq!(
        json!([
            sent["pro"],
            sent["policy_pack_version"],
            sent["success_criteria"]
        ]),
        json!([true, "p1", ["paid"]])
    );
}

#[tokio::test]
async fn run_state_moves_on_and_a_misspelt_tool_is_never_checked_as_harmless() {
    let verdicts = ["ALLOW", "DENY", "DENY"];
    let server = Server::start(move |seen| Json(json!({"verdict": verdicts[seen.number]}))).await;
    let script = ["refund", "refnud", "refund", "refund"]
        .into_iter()
        .zip(1..);
    let model = script.fold(ScriptedModel::new(), |model, (tool, n)| {
        model.call(tool, json!({"order": "A", "amount": n}))
    });
    let effects = Effects::default();
    let runner = gated_by(client(&server.url))
        .state(effects.clone())
        .build()
        .await
        .unwrap();
    runner
        .run(
            &crate::support::agent(&model.say("done"), tools![refund]),
            "go",
        )
        .await
        .unwrap()
        .finished()
        .unwrap();

    let [first, _, last] = &server.requests()[..] else {
        panic!("{:?}", server.requests())
    };
    assert_ne!(first.header("x-request-id"), last.header("x-request-id"));
    let context = &last.json()["context"];
    let state = json!([
        context["current_iteration"],
        context["retry_count"],
        context["recent_tools"]
    ]);
    assert_eq!(
        (state, effects.all()),
        (json!([4, 1, ["refund"]]), vec!["refund A 1".into()])
    );
}

#[tokio::test]
async fn a_defer_keeps_its_questions_and_the_approval_is_sent_on_asking_again() {
    for (second, verdict) in [("allow", Verdict::Allow), ("Deny", Verdict::Deny)] {
        let reply = |verdict| json!({"verdict": verdict, "defer_questions": [], "clarifying_questions": ["Who signs?"]});
        let server = Server::start(move |seen| Json(reply(["DEFER", second][seen.number]))).await;
        let attempt = Attempt::of("refund", gated_by(client(&server.url))).await;
        attempt.got(Verdict::Defer).await;
        assert_eq!(attempt.pending().questions, ["Who signs?"]);

        attempt.approved().await.got(verdict).await;
        let context = &server.requests()[1].json()["context"];
        let approval = json!([
            context["approval_status"],
            context["approved_by"],
            context["approval_reason"]
        ]);
        assert_eq!(approval, json!(["approved", "bob", "fine"]));
        let at = context["approved_at"].as_str().unwrap();
        assert!(at.ends_with('Z') && at.as_bytes()[10] == b'T', "{at}");
    }
}

#[tokio::test]
async fn the_risk_threshold_is_off_by_default_and_an_unreadable_score_does_not_pass_it() {
    let scored = |score: Value| json!({"verdict": "ALLOW", "risk_score": score});
    let limited = |stage0: Stage0| stage0.risk_threshold(70);
    answered(scored(json!(100)), |stage0| stage0)
        .await
        .0
        .got(Verdict::Allow)
        .await;
    answered(scored(json!(69.5)), limited)
        .await
        .0
        .got(Verdict::Allow)
        .await;
    let ruling = answered(scored(json!(70)), limited)
        .await
        .0
        .got(Verdict::Deny)
        .await;
    assert!(!ruling.is_fault() && ruling.reason().starts_with("RISK_THRESHOLD_EXCEEDED"));
    for unreadable in [json!("high"), json!(null), json!(-1)] {
        answered(scored(unreadable), limited)
            .await
            .0
            .faulted("risk_score")
            .await;
    }
    let (deferred, _server) =
        answered(json!({"verdict": "DEFER", "risk_score": 90}), limited).await;
    deferred.approved().await.got(Verdict::Deny).await;
}

#[tokio::test]
async fn a_threshold_that_is_not_a_number_lets_nothing_pass() {
    let reply = json!({"verdict": "ALLOW", "risk_score": 99});
    answered(reply, |stage0| stage0.risk_threshold(f64::NAN))
        .await
        .0
        .got(Verdict::Deny)
        .await;
}

#[tokio::test]
async fn deny_on_issues_knows_critical_and_any_letter_case_and_quotes_the_grave_issue() {
    let reply = |severity| {
        let issues = json!([{"code": "A", "severity": "LOW"}, {"code": "B", "severity": severity, "message": "grave"}]);
        json!({"verdict": "ALLOW", "issues": issues})
    };
    let wary = |stage0: Stage0| stage0.deny_on_issues(true);
    for severity in ["HIGH", "high", "CRITICAL"] {
        assert_eq!(
            answered(reply(severity), wary)
                .await
                .0
                .got(Verdict::Deny)
                .await
                .reason(),
            "B: grave"
        );
    }
    answered(reply("MEDIUM"), wary)
        .await
        .0
        .got(Verdict::Allow)
        .await;
    answered(reply("HIGH"), |stage0| stage0)
        .await
        .0
        .got(Verdict::Allow)
        .await;
    answered(json!({"verdict": "ALLOW", "issues": "HIGH"}), wary)
        .await
        .0
        .faulted("issues")
        .await;
}

#[tokio::test]
async fn it_can_be_called_directly_and_falls_back_for_missing_fields() {
    let issues = json!([{"code": "A", "message": "one"}, 5, {"message": "two"}]);
    for (mut body, reason) in [
        (json!({"reason": "said", "issues": issues}), "said"),
        (json!({"issues": issues}), "A: one; UNKNOWN: two"),
        (json!({"decision_trace_summary": "traced"}), "traced"),
        (json!({"new_field": 1}), "No reason provided"),
    ] {
        (body["verdict"], body["policy_pack_version"]) = (json!("deny"), json!("pack@1"));
        let (_server, stage0) = answering(200, &body).await;
        let reply = stage0.check(&CheckRequest::new("Tidy up")).await.unwrap();
        let Decision {
            verdict,
            reason: given,
            policy_version,
            ..
        } = &reply.decision;
        assert_eq!(
            (*verdict, &**given, &**policy_version, json!(reply.raw)),
            (Verdict::Deny, reason, "pack@1", body)
        );
    }
}

#[tokio::test]
async fn a_request_outside_the_contracts_limits_is_not_sent() {
    let (server, stage0) = answering(200, ALLOW).await;
    let mut requests = [" ", &"x".repeat(8001), "many", "large"].map(CheckRequest::new);
    requests[2].tools = vec!["tool".into(); 201];
    requests[3].constraints = vec!["x".repeat(1_000_000)];
    for request in requests {
        stage0.check(&request).await.unwrap_err();
    }
    assert_eq!(server.connections(), 0);
}

#[tokio::test]
async fn ending_on_a_denial_gives_stage0s_own_ids() {
    let reply =
        json!({"verdict": "DENY", "reason": "no", "request_id": "r-1", "policy_version": "pack@1"});
    let (_server, stage0) = answering(200, reply).await;
    let model = ScriptedModel::new().call("refund", json!({"order": "A", "amount": 1}));
    let agent = Agent::builder("test")
        .model(model)
        .tools(tools![refund])
        .end_on_denial()
        .build()
        .unwrap();
    let runner = gated_by(stage0)
        .state(Effects::default())
        .build()
        .await
        .unwrap();
    let error = runner.run(&agent, "go").await.unwrap_err();
    assert_eq!(
        error.to_string(),
        "stage0 DENY: Tool 'refund' blocked - no (request_id: r-1, policy_version: pack@1)"
    );
}
