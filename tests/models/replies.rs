//! Replies that are easy to misread: commentary, pieces of calls, padded arguments and turns with nothing in them.

use toolgate::model::ModelError;
use toolgate::prelude::*;

use super::behaviour::Total;
use super::stage::{Case, Stage, cases, model_error};
use super::wire::{Api, Ending, Wire, call, chunk, responses_events, say};
use crate::support::Effects;

const DRAFTS: &str = r#"{"only":"drafts"}"#;

/// Delete mail: all of it, unless there is a filter.
#[function_tool(side_effects = ["data_deletion"])]
async fn delete_mail(#[inject] effects: State<Effects>, only: Option<String>) {
    effects.note(only.unwrap_or_else(|| "EVERYTHING".into()));
}

/// What is deleted when the model's first turn is this response.
async fn deleted(case: Case, first: Wire) -> Vec<String> {
    let stage = case.serve([first, case.wire(&say("ok"))]).await;
    if let Err(error) = stage
        .finish(
            &stage.builder().tools(tools![delete_mail]).build().unwrap(),
            "go",
        )
        .await
    {
        model_error(&error);
    }
    stage.effects.all()
}

fn response(case: Case, output: Value) -> Wire {
    let body = json!({"status": "completed", "output": output});
    if case.streamed {
        Wire::stream([case.api.sse(&responses_events(body))])
    } else {
        Wire::json(200, body)
    }
}

fn message(phase: &str, text: &str) -> Value {
    json!({"type": "message", "role": "assistant", "phase": phase, "content": [{"type": "output_text", "text": text}]})
}

#[tokio::test]
async fn commentary_is_no_part_of_the_answer_and_is_sent_back() {
    let answer = r#"{"total":120}"#;
    for case in cases().filter(|case| case.api == Api::Responses) {
        let only_commentary = json!([message("commentary", "Let me see.")]);
        let both = json!([
            message("commentary", "Adding up."),
            message("final_answer", answer)
        ]);
        let stage = case
            .serve([
                response(case, only_commentary.clone()),
                response(case, both),
            ])
            .await;
        let agent = stage
            .builder()
            .output::<Total>()
            .max_retries(0)
            .build()
            .unwrap();
        let (outcome, streamed) = case.drive(stage.runner.run(&agent, "go")).await;
        assert_eq!(
            outcome.unwrap().finished().unwrap().into_output(),
            Total { total: 120 }
        );
        assert_eq!(streamed, if case.streamed { answer } else { "" });
        assert_eq!(json!(stage.conversation(1)[1..]), only_commentary);
    }
}

#[tokio::test]
async fn no_streamed_call_runs_with_less_than_the_model_wrote() {
    let piece = |index: u8, id: &str, name: &str, arguments: &str| json!({"index": index, "id": id, "function": {"name": name, "arguments": arguments}});
    let name = "delete_mail";
    let (start, end) = DRAFTS.split_at(8);
    let rows = [
        (
            "a new id and no name",
            vec![piece(0, "a", name, ""), piece(0, "b", "", DRAFTS)],
        ),
        (
            "a new id on every piece",
            vec![
                piece(0, "a", name, ""),
                piece(0, "b", "", start),
                piece(0, "c", "", end),
            ],
        ),
        (
            "and the name too",
            vec![
                piece(0, "a", name, ""),
                piece(0, "b", name, start),
                piece(0, "c", name, end),
            ],
        ),
        (
            "a new index and no name",
            vec![
                piece(0, "a", name, ""),
                piece(1, "", "", start),
                piece(2, "", "", end),
            ],
        ),
        (
            "the name last",
            vec![piece(0, "a", "", DRAFTS), piece(0, "", name, "")],
        ),
        (
            "a placeholder first",
            vec![
                piece(0, "a", name, "{}"),
                piece(0, "", "", start),
                piece(0, "", "", end),
            ],
        ),
        (
            "a placeholder, then the call again",
            vec![piece(0, "a", name, "{}"), piece(0, "a", name, DRAFTS)],
        ),
        (
            "the same without ids",
            vec![piece(0, "", name, "{}"), piece(0, "", name, DRAFTS)],
        ),
        (
            "a placeholder last",
            vec![piece(0, "a", name, DRAFTS), piece(0, "a", name, "{}")],
        ),
        (
            "all again at the end",
            vec![
                piece(0, "a", name, start),
                piece(0, "", "", end),
                piece(0, "a", name, DRAFTS),
            ],
        ),
        (
            "all so far in each",
            vec![piece(0, "a", name, &DRAFTS[..11]), piece(0, "", "", DRAFTS)],
        ),
    ];
    let case = Case {
        api: Api::Chat,
        streamed: true,
    };
    let mut wrong = Vec::new();
    for (quirk, pieces) in rows {
        let chunks = pieces
            .iter()
            .map(|piece| chunk(json!({"tool_calls": [piece]})));
        let events: Vec<_> = chunks
            .chain([json!({"choices": [{"finish_reason": "tool_calls"}]})])
            .collect();
        let deleted = deleted(case, Wire::stream([case.api.sse(&events)])).await;
        if deleted != ["drafts"] {
            wrong.push((quirk, deleted));
        }
    }
    assert_eq!(wrong, []);
}

#[tokio::test]
async fn a_call_without_arguments_does_not_run_beside_arguments_without_a_call() {
    let stray_first = call("a", "", DRAFTS).and("b", "delete_mail", "");
    let stray_last = call("a", "delete_mail", "")
        .and("b", "delete_mail", "")
        .and("c", "", DRAFTS);
    for case in cases() {
        for turn in [&stray_first, &stray_last] {
            assert_eq!(deleted(case, case.wire(turn)).await, [""; 0]);
        }
    }
}

#[tokio::test]
async fn arguments_that_only_some_events_carry_are_not_lost() {
    let turn = call("a", "delete_mail", DRAFTS);
    let case = Case {
        api: Api::Responses,
        streamed: true,
    };
    let mut events = case.api.events(&turn);
    let done = events
        .iter()
        .position(|event| event["type"] == "response.output_item.done")
        .unwrap();
    events[done]["item"]["arguments"] = "".into();
    assert_eq!(
        deleted(case, Wire::stream([case.api.sse(&events)])).await,
        ["drafts"]
    );

    let case = Case {
        api: Api::Anthropic,
        streamed: true,
    };
    let mut events = case.api.events(&call("a", "delete_mail", "{}"));
    events[2]["content_block"]["input"] = json!({"only": "drafts"});
    assert_eq!(
        deleted(case, Wire::stream([case.api.sse(&events)])).await,
        ["drafts"]
    );

    // The pieces name a block that is no call.
    let mut events = case.api.events(&super::wire::Turn {
        text: "Hi.".into(),
        ..turn
    });
    for event in events
        .iter_mut()
        .filter(|event| event["delta"]["partial_json"].is_string())
    {
        event["index"] = 0.into();
    }
    assert_eq!(
        deleted(case, Wire::stream([case.api.sse(&events)])).await,
        [""; 0]
    );
}

#[tokio::test]
async fn arguments_with_one_reading_run_and_those_with_two_do_not() {
    let rows = [
        (json!(DRAFTS).to_string(), Some("drafts")),
        (format!("```json\n{DRAFTS}\n```"), Some("drafts")),
        (format!("\u{feff} {DRAFTS}\n"), Some("drafts")),
        (format!("{{}}{DRAFTS}"), Some("drafts")),
        (format!("{DRAFTS}\"\""), Some("drafts")),
        (format!("{DRAFTS}{DRAFTS}"), Some("drafts")),
        (format!("{DRAFTS}<|call|>"), Some("drafts")),
        (format!("{DRAFTS}\n</tool_call>"), Some("drafts")),
        ("{\"only\":\"dra\nfts\"}".into(), Some("dra\nfts")),
        ("null".into(), Some("EVERYTHING")),
        (format!(r#"{DRAFTS}{{"only":"sent"}}"#), None),
        (r#"{}{"only":"dra"#.into(), None),
        (format!("{{}} or rather {DRAFTS}"), None),
        (
            json!(r#"{"only":"sent","only":"drafts"}"#).to_string(),
            None,
        ),
        ("```json\n```".into(), None),
    ];
    for case in cases().filter(|case| case.streamed || case.api != Api::Anthropic) {
        for (arguments, expected) in &rows {
            let deleted = deleted(case, case.wire(&call("a", "delete_mail", arguments))).await;
            assert_eq!(deleted, Vec::from_iter(*expected), "{arguments}");
        }
    }
}

#[tokio::test]
async fn arguments_under_another_name_are_read() {
    let name = "delete_mail";
    for case in cases().filter(|case| case.api == Api::Chat) {
        for message in [
            json!({"tool_calls": [{"function": {"name": name, "parameters": {"only": "drafts"}}}]}),
            json!({"tool_calls": [{"function": {"name": name}, "arguments": DRAFTS}]}),
            json!({"function_call": {"name": name, "arguments": DRAFTS}}),
        ] {
            let body = json!({"choices": [{"message": message, "delta": message, "finish_reason": "stop"}]});
            let wire = if case.streamed {
                Wire::stream([case.api.sse(&[body])])
            } else {
                Wire::json(200, body)
            };
            assert_eq!(deleted(case, wire).await, ["drafts"], "{message}");
        }
    }
}

/// A turn as the double spells it, with one piece of its text replaced.
fn edited(case: Case, turn: &super::wire::Turn, from: &str, to: &str) -> Wire {
    match case.streamed {
        true => Wire::stream([case.api.sse(&case.api.events(turn)).replace(from, to)]),
        false => Wire::json(200, case.api.body(turn).to_string().replace(from, to)),
    }
}

async fn run_with_retries(stage: &Stage) -> Result<String, RunError> {
    let agent = builder!(stage.case.api, &stage.url, |model| model).tools(tools![delete_mail]);
    Ok(stage
        .finish(&agent.build().unwrap(), "go")
        .await?
        .into_output())
}

#[tokio::test]
async fn an_unknown_reason_with_nothing_in_the_turn_is_a_retry_and_then_an_error() {
    for case in cases().filter(|case| case.api != Api::Responses) {
        let usual = if case.api == Api::Chat {
            r#""stop""#
        } else {
            r#""end_turn""#
        };
        for reason in ["MALFORMED_FUNCTION_CALL", "something_new", "tool_calls"] {
            let empty = edited(case, &say(""), usual, &json!(reason).to_string());
            let stage = case.serve([empty.clone(), case.wire(&say("ok"))]).await;
            assert_eq!(run_with_retries(&stage).await.unwrap(), "ok");

            let stage = case.serve([empty]).await;
            let error = run_with_retries(&stage).await.unwrap_err();
            assert!(model_error(&error).to_string().contains(reason), "{error}");
            assert_eq!(stage.server.requests().len(), 3);
        }
        assert_eq!(
            run_with_retries(&case.play(&[say("")]).await)
                .await
                .unwrap(),
            ""
        );
    }
}

#[tokio::test]
async fn a_call_in_a_turn_that_the_server_calls_malformed_or_unsafe_does_not_run() {
    for case in cases().filter(|case| case.api == Api::Chat) {
        for reason in [
            "MALFORMED_FUNCTION_CALL",
            "SAFETY",
            "insufficient_system_resource",
        ] {
            let ending = format!(r#"reason":"{reason}""#);
            let turn = edited(
                case,
                &call("a", "delete_mail", ""),
                r#"reason":"tool_calls""#,
                &ending,
            );
            assert_eq!(deleted(case, turn).await, [""; 0], "{reason}");
        }
    }
}

#[tokio::test]
async fn a_refusal_has_anthropics_details() {
    let details = r#""stop_details":{"type":"refusal","category":"cyber","explanation":"It looks like malware."}"#;
    for case in cases().filter(|case| case.api == Api::Anthropic) {
        let reason = r#""stop_reason":"refusal""#;
        let turn = edited(
            case,
            &say("").ending(Ending::Refused),
            reason,
            &format!("{reason},{details}"),
        );
        let error = case.serve([turn]).await.run().await.unwrap_err();
        assert!(
            matches!(model_error(&error), ModelError::Refused(why) if why == "It looks like malware. (cyber)")
        );
    }
}

#[tokio::test]
async fn a_timeout_in_a_stream_is_retried_and_an_empty_account_is_not() {
    let case = Case {
        api: Api::Anthropic,
        streamed: true,
    };
    let timeout = json!({"type": "error", "error": {"type": "timeout_error", "message": "late"}});
    let stage = case
        .serve([
            Wire::stream([case.api.sse(&[timeout])]),
            case.wire(&say("ok")),
        ])
        .await;
    assert_eq!(run_with_retries(&stage).await.unwrap(), "ok");

    for error in [
        json!({"type": "insufficient_quota", "code": "credit_balance_exhausted", "message": "no"}),
        json!({"code": "project_spend_limit_exceeded", "message": "no"}),
        json!({"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}, "message": "no"}),
        json!({"type": "api_error", "message": "Your credit balance is too low."}),
    ] {
        let stage = case
            .serve([Wire::json(429, json!({"error": error})).header("retry-after-ms", "0")])
            .await;
        run_with_retries(&stage).await.unwrap_err();
        assert_eq!(stage.server.requests().len(), 1, "{error}");
    }
}

#[tokio::test]
async fn reasoning_that_is_only_in_the_total_is_counted_as_output() {
    let case = Case {
        api: Api::Chat,
        streamed: false,
    };
    let mut body = case.api.body(&say("ok"));
    body["usage"] = json!({"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 45, "prompt_cache_hit_tokens": 4});
    let usage = case
        .serve([Wire::json(200, body)])
        .await
        .run()
        .await
        .unwrap()
        .usage();
    assert_eq!(
        [
            usage.output_tokens,
            usage.reasoning_tokens,
            usage.cached_tokens
        ],
        [35, 30, 4]
    );
}
