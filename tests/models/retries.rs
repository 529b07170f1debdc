//! When a model request is sent again.

use std::time::{Duration, Instant};

use toolgate::model::ModelError;
use toolgate::prelude::*;

use super::stage::{Case, Stage, amount, cases, model_error};
use super::wire::{Api, Then, Wire, call, say};
use crate::support::refund;

const CHAT: Case = Case {
    api: Api::Chat,
    streamed: false,
};

fn failure(status: u16) -> Wire {
    Wire::json(status, json!({"error": {"message": "no"}}))
}

fn at_once(wire: Wire) -> Wire {
    wire.header("retry-after-ms", "0")
}

/// An agent whose model has the default retries.
fn patient(stage: &Stage) -> Agent {
    builder!(stage.case.api, &stage.url, |model| model)
        .tools(tools![refund])
        .build()
        .unwrap()
}

async fn is_retried(case: Case, first: Wire) -> bool {
    let stage = case.serve([first, case.wire(&say("ok"))]).await;
    let finished = stage.finish(&patient(&stage), "go").await.is_ok();
    assert_eq!(stage.server.requests().len(), 1 + usize::from(finished));
    finished
}

#[tokio::test]
async fn only_a_passing_failure_is_retried() {
    for case in cases() {
        for status in [400, 401, 403, 404, 408, 409, 422, 429, 500, 503, 529] {
            let passing = matches!(status, 408 | 409 | 429 | 500..);
            assert_eq!(
                is_retried(case, at_once(failure(status))).await,
                passing,
                "{status}"
            );
        }
        assert!(is_retried(case, at_once(failure(400)).header("x-should-retry", "true")).await);
        assert!(
            !is_retried(
                case,
                at_once(failure(500)).header("x-should-retry", "false")
            )
            .await
        );
        assert!(
            !is_retried(
                case,
                at_once(Wire::json(
                    429,
                    json!({"error": {"code": "insufficient_quota"}})
                ))
            )
            .await
        );
        assert!(is_retried(case, at_once(Wire::json(502, "<html>Bad gateway</html>"))).await);
    }
}

#[tokio::test]
async fn after_two_retries_the_error_has_the_providers_words_and_no_tool_ran_twice() {
    for case in cases() {
        let header = if case.api == Api::Anthropic {
            "request-id"
        } else {
            "x-request-id"
        };
        let down = Wire::json(
            503,
            json!([{"error": {"message": "down", "type": "unavailable"}}]),
        )
        .header(header, "req_1");
        let stage = case
            .serve([case.wire(&call("a", "refund", amount(5))), at_once(down)])
            .await;
        let error = stage.finish(&patient(&stage), "go").await.unwrap_err();

        let ModelError::Api {
            status,
            code,
            message,
            request_id,
        } = model_error(&error)
        else {
            panic!("{error}")
        };
        assert_eq!(
            (*status, code.as_deref(), &**message),
            (Some(503), Some("unavailable"), "down")
        );
        assert_eq!(
            (request_id.as_deref(), stage.server.requests().len()),
            (Some("req_1"), 4)
        );
        assert_eq!(
            (stage.body(1), stage.effects.all()),
            (stage.body(3), vec!["refund A 5".into()])
        );
    }
}

#[tokio::test]
async fn a_wait_that_the_server_asks_for_is_kept_and_one_too_long_fails_at_once() {
    let waited = async |name, value| {
        let start = Instant::now();
        is_retried(CHAT, failure(429).header(name, value))
            .await
            .then(|| start.elapsed().as_millis())
    };
    let (millis, seconds, negative, nonsense) = tokio::join!(
        waited("retry-after-ms", "700"),
        waited("retry-after", "0.7"),
        waited("retry-after", "-1"),
        waited("retry-after", "soon"),
    );
    assert!(
        millis >= Some(700) && seconds >= Some(700),
        "{millis:?} {seconds:?}"
    );
    assert!(
        negative >= Some(250) && nonsense >= Some(250),
        "{negative:?} {nonsense:?}"
    );
    for too_long in ["61", "1e30", "Fri, 01 Jan 2100 00:00:00 GMT"] {
        assert_eq!(waited("retry-after", too_long).await, None, "{too_long}");
    }
    let error = CHAT
        .serve([failure(429).header("retry-after", "61")])
        .await
        .run()
        .await
        .unwrap_err();
    assert!(
        error.to_string().contains("61 s, past the limit of 60 s"),
        "{error}"
    );
    assert!(is_retried(CHAT, at_once(failure(429)).header("retry-after", "3600")).await);
}

#[tokio::test]
async fn a_broken_connection_and_an_error_inside_a_200_are_retried() {
    let trials = cases().flat_map(|case| {
        let inside = json!({"error": {"code": 502, "message": "upstream"}});
        let inside = if case.streamed {
            Wire::stream([format!("data: {inside}\n\n")])
        } else {
            Wire::json(200, inside)
        };
        [
            is_retried(case, Wire::stream(["data: {"]).then(Then::Break)),
            is_retried(case, inside),
        ]
    });
    assert_eq!(futures_util::future::join_all(trials).await, [true; 12]);
}

#[tokio::test]
async fn a_server_that_stalls_times_out() {
    for case in cases() {
        let stage = case
            .serve([Wire::stream([": wait\n\n"]).then(Then::Hang)])
            .await;
        let agent = builder!(case.api, &stage.url, |model| model
            .timeout(Duration::from_millis(30))
            .retries(0));
        let error = stage
            .finish(&agent.build().unwrap(), "go")
            .await
            .unwrap_err();
        assert!(
            matches!(model_error(&error), ModelError::Http(error) if error.is_timeout()),
            "{error}"
        );
    }
}

#[tokio::test]
async fn nothing_starts_over_once_text_has_reached_the_reader() {
    for case in cases().filter(|case| case.streamed) {
        let whole = case.api.sse(&case.api.events(&say("onetwo")));
        let stage = case
            .serve([
                Wire::stream([&whole[..whole.find("two").unwrap()]]),
                case.wire(&say("again")),
            ])
            .await;
        let agent = builder!(case.api, &stage.url, |model| model)
            .fallback(toolgate::testing::ScriptedModel::new().say("x"));
        let (outcome, text) = case
            .drive(stage.runner.run(&agent.build().unwrap(), "go"))
            .await;
        assert!(matches!(
            model_error(&outcome.unwrap_err()),
            ModelError::Incomplete
        ));
        assert_eq!((text.as_str(), stage.server.requests().len()), ("one", 1));
    }
}
