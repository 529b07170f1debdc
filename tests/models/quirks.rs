//! What compatible servers send that the vendors' own do not.

use toolgate::model::ModelError;
use toolgate::prelude::*;
use toolgate::record::ToolCall;

use super::stage::{Case, amount, cases, model_error, order};
use super::wire::{Api, Ending, Wire, call, chunk, say};
use crate::support::{Effects, refund};

const CHAT_STREAM: Case = Case {
    api: Api::Chat,
    streamed: true,
};

#[tokio::test]
async fn streamed_calls_are_told_apart_whatever_their_indexes_and_ids() {
    let piece = |index: Option<u8>, id: Option<&str>, name: Option<&str>, arguments: &str| json!({"index": index, "id": id, "function": {"name": name, "arguments": arguments}});
    let name = Some("refund");
    let start = r#"{"amount":1,"#;
    let a = r#""order":"A"}"#;
    let b = r#""order":"B"}"#;
    let whole_a = &format!("{start}{a}");
    let whole_b = &format!("{start}{b}");
    let in_pieces = |index, [first, second]: [Option<&str>; 2], again: bool| {
        let rest =
            |id: Option<&str>, end| piece(index, id.filter(|_| again), name.filter(|_| again), end);
        vec![
            piece(index, first, name, start),
            rest(first, a),
            piece(index, second, name, start),
            rest(second, b),
        ]
    };
    let ids = [Some("a"), Some("b")];
    let as_object = |id, order| json!({"id": id, "function": {"name": "refund", "arguments": {"amount": 1, "order": order}}});
    let rows = [
        ("no index", in_pieces(None, ids, false)),
        ("all at index 0", in_pieces(Some(0), ids, false)),
        ("id and name on every piece", in_pieces(Some(0), ids, true)),
        ("no index and no id", in_pieces(None, [None, None], false)),
        ("empty ids", in_pieces(Some(0), [Some(""), Some("")], true)),
        (
            "one id for both",
            vec![
                piece(Some(0), ids[0], name, whole_a),
                piece(Some(1), ids[0], name, whole_b),
            ],
        ),
        (
            "one id and no index",
            vec![
                piece(None, ids[0], name, whole_a),
                piece(None, ids[0], name, whole_b),
            ],
        ),
        (
            "the name again at the end",
            [
                in_pieces(Some(0), [None, None], true),
                vec![piece(Some(0), None, name, "")],
            ]
            .concat(),
        ),
        (
            "arguments as an object",
            vec![as_object("a", "A"), as_object("b", "B")],
        ),
        (
            "no id, and the name ahead of the arguments",
            [whole_a, whole_b]
                .iter()
                .flat_map(|all| [piece(None, None, name, ""), piece(None, None, None, all)])
                .collect(),
        ),
        (
            "a name in pieces",
            vec![
                piece(Some(0), ids[0], Some("ref"), ""),
                piece(Some(0), None, Some("und"), whole_a),
                piece(Some(1), ids[1], name, whole_b),
            ],
        ),
    ];
    for (quirk, pieces) in rows {
        for per_chunk in [1, pieces.len()] {
            let chunks = pieces
                .chunks(per_chunk)
                .map(|pieces| chunk(json!({"tool_calls": pieces})));
            let events: Vec<_> = chunks
                .chain([json!({"choices": [{"finish_reason": "stop"}]})])
                .collect();
            let stage = CHAT_STREAM
                .serve([
                    Wire::stream([Api::Chat.sse(&events)]),
                    CHAT_STREAM.wire(&say("ok")),
                ])
                .await;
            stage.run().await.unwrap();
            assert_eq!(stage.effects.all(), ["refund A 1", "refund B 1"], "{quirk}");
            assert_eq!(stage.results(1).len(), 2, "{quirk}");
        }
    }
}

#[tokio::test]
async fn a_missing_or_repeated_id_is_minted_for_both_the_call_and_its_result() {
    for case in cases() {
        let turn = call("", "lookup", order("A"))
            .and("same", "lookup", order("B"))
            .and("same", "lookup", order("C"));
        let stage = case.play(&[turn, say("ok")]).await;
        stage.run().await.unwrap();
        let ids: Vec<_> = stage.calls(1).into_iter().map(|(id, _)| id).collect();
        assert_eq!(
            ids,
            stage
                .results(1)
                .into_iter()
                .map(|(id, _)| id)
                .collect::<Vec<_>>()
        );
        assert!(
            ids.len() == 3 && !ids[0].is_empty() && ids[1] == "same" && ids[2] != "same",
            "{ids:?}"
        );
    }
}

#[tokio::test]
async fn calls_are_handled_whatever_a_finished_turn_gives_as_its_reason() {
    for case in cases().filter(|case| case.api != Api::Responses) {
        for reason in ["stop", "end_turn", "something_new"] {
            let turn = call("a", "refund", amount(5));
            let text = if case.streamed {
                case.api.sse(&case.api.events(&turn))
            } else {
                case.api.body(&turn).to_string()
            };
            let text = text.replace(
                r#"_reason":"tool_calls""#,
                &format!(r#"_reason":"{reason}""#),
            );
            let text = text.replace(r#"_reason":"tool_use""#, &format!(r#"_reason":"{reason}""#));
            let first = if case.streamed {
                Wire::stream([text])
            } else {
                Wire::json(200, text)
            };
            let stage = case.serve([first, case.wire(&say("ok"))]).await;
            stage.run().await.unwrap();
            assert_eq!(stage.effects.all(), ["refund A 5"], "{reason}");
        }
    }
}

/// Ring the bell.
#[function_tool(side_effects = [])]
async fn ring(#[inject] effects: State<Effects>) {
    effects.note("rang");
}

#[tokio::test]
async fn empty_arguments_are_read_and_echoed_as_an_empty_object() {
    for case in cases() {
        let stage = case
            .play(&[call("a", "ring", "").and("b", "refund", ""), say("ok")])
            .await;
        stage
            .finish(&stage.builder().tools(tools![ring]).build().unwrap(), "go")
            .await
            .unwrap();
        assert_eq!(stage.effects.all(), ["rang"]);
        assert_eq!(
            stage.calls(1),
            [("a".into(), json!({})), ("b".into(), json!({}))]
        );
        assert!(
            stage.results(1)[1].1.contains("required"),
            "{:?}",
            stage.results(1)
        );
    }
}

#[tokio::test]
async fn a_bad_call_runs_nothing_and_is_echoed_as_an_object_a_bounded_number_of_times() {
    let rows = [
        ("refund", r#"{"order":"A","amount":5"#, "invalid arguments"),
        ("refund", r#"{"order":"A","amount":"five"}"#, "/amount"),
        ("refund", r#"["A",5]"#, "invalid arguments"),
        ("refunds", r#"{"order":"A","amount":5}"#, "no tool named"),
    ];
    for case in cases() {
        for (tool, arguments, told) in rows {
            let stage = case.play(&[call("a", tool, arguments)]).await;
            let error = stage.run().await.unwrap_err();
            assert!(
                matches!(error.kind(), RunErrorKind::InvalidCalls(_)),
                "{error}"
            );
            assert_eq!(
                (stage.server.requests().len(), stage.effects.all().len()),
                (4, 0)
            );
            assert!(
                stage.results(1)[0].1.contains(told) && stage.calls(1)[0].1.is_object(),
                "{}",
                stage.body(1)
            );
        }
    }
}

#[tokio::test]
async fn a_key_given_twice_in_arguments_runs_nothing() {
    let twice = r#"{"order":"A","amount":5000,"amount":5}"#;
    for case in cases() {
        let first = match case {
            Case {
                api: Api::Anthropic,
                streamed: false,
            } => {
                let body = case.api.body(&call("a", "refund", "7")).to_string();
                Wire::json(
                    200,
                    body.replace(r#""input":7"#, &format!(r#""input":{twice}"#)),
                )
            }
            _ => case.wire(&call("a", "refund", twice)),
        };
        let stage = case.serve([first, case.wire(&say("ok"))]).await;
        stage.run().await.unwrap();
        assert!(stage.effects.all().is_empty() && stage.results(1)[0].1.contains("amount"));
    }
}

#[tokio::test]
async fn history_from_elsewhere_is_made_fit_to_send() {
    let history = [
        Message::user("go"),
        Message::calls([ToolCall::new("functions.refund:0", "refund", "{broken")]),
        Message::tool("functions.refund:0", "no"),
        Message::user("again"),
    ];
    for case in cases() {
        let stage = case.play(&[say("ok")]).await;
        stage.finish(&stage.agent(), history.clone()).await.unwrap();
        let id = if case.api == Api::Anthropic {
            "functions_refund_0"
        } else {
            "functions.refund:0"
        };
        assert_eq!(
            stage.calls(0),
            [(id.into(), json!({"invalid_arguments": "{broken"}))]
        );
        assert_eq!(stage.results(0), [(id.into(), "no".into())]);
    }
}

#[tokio::test]
async fn a_call_cut_off_at_the_cap_is_truncation_even_if_the_server_calls_it_complete() {
    for case in cases().filter(|case| case.streamed || case.api != Api::Anthropic) {
        let stage = case
            .play(&[call("a", "refund", amount(5)).and("b", "refund", r#"{"order":"A","#)])
            .await;
        let agent =
            builder!(case.api, &stage.url, |model| model.max_tokens(5)).tools(tools![refund]);
        let error = stage
            .finish(&agent.build().unwrap(), "go")
            .await
            .unwrap_err();
        assert!(
            matches!(model_error(&error), ModelError::Truncated(_))
                && stage.effects.all().is_empty(),
            "{error}"
        );
    }
}

#[tokio::test]
async fn reasoning_that_uses_up_the_cap_is_truncation_and_not_an_empty_answer() {
    for case in cases() {
        let stage = case
            .play(&[say("").reasoned("c2ln").ending(Ending::Cut)])
            .await;
        assert!(matches!(
            model_error(&stage.run().await.unwrap_err()),
            ModelError::Truncated(_)
        ));
    }
}

#[tokio::test]
async fn an_error_inside_a_200_fails_the_turn_and_runs_none_of_its_calls() {
    let error = json!({"code": 402, "message": "no credit"});
    let told = "status 402: no credit";
    let rows = [
        (Api::Chat, json!({"error": error}), told),
        (Api::Chat, json!([{"error": error}]), told),
        (Api::Chat, json!({"choices": [], "error": error}), told),
        (
            Api::Chat,
            json!({"choices": [{"error": error, "finish_reason": "error"}]}),
            told,
        ),
        (
            Api::Chat,
            json!({"choices": [{"finish_reason": "error"}]}),
            "ended in an error",
        ),
        (Api::Chat, json!({"error": "no credit"}), "no credit"),
        (Api::Responses, json!({"error": error}), told),
        (Api::Anthropic, json!({"error": error}), told),
        (
            Api::Anthropic,
            json!({"type": "error", "error": {"type": "overloaded_error", "message": "busy"}}),
            "529: busy",
        ),
    ];
    let only_streamed = [
        (
            Api::Responses,
            json!({"type": "error", "code": "server_error", "message": "oops"}),
            "500: oops",
        ),
        (
            Api::Responses,
            json!({"type": "response.failed", "response": {"status": "failed", "error": error}}),
            told,
        ),
    ];
    for case in cases() {
        let rows = rows
            .iter()
            .chain(only_streamed.iter().filter(|_| case.streamed));
        for (api, failure, told) in rows.filter(|(api, ..)| *api == case.api) {
            let mut events = api.events(&call("a", "refund", amount(5)));
            events.insert(events.len() - 1, failure.clone());
            let stage = case
                .serve([if case.streamed {
                    Wire::stream([api.sse(&events)])
                } else {
                    Wire::json(200, failure)
                }])
                .await;
            let error = stage.run().await.unwrap_err();
            assert!(
                error.to_string().ends_with(told) && stage.effects.all().is_empty(),
                "{failure}: {error}"
            );
        }
    }
}

#[tokio::test]
async fn unknown_events_and_chunks_without_choices_are_passed_over() {
    for case in cases().filter(|case| case.streamed) {
        let strangers = [
            json!({"choices": []}),
            json!({"type": "news", "delta": "x", "index": null, "item": 1}),
        ];
        let events = case
            .api
            .events(&say("ok"))
            .into_iter()
            .flat_map(|event| strangers.iter().cloned().chain([event]));
        let stage = case
            .serve([Wire::stream([case.api.sse(&events.collect::<Vec<_>>())])])
            .await;
        let run = stage.run().await.unwrap();
        assert_eq!(
            (run.output().as_str(), run.usage().total_tokens()),
            ("ok", 15)
        );
    }
}

#[tokio::test]
async fn a_server_that_ignores_the_wish_for_a_stream_still_feeds_the_reader() {
    for case in cases().filter(|case| case.streamed) {
        let stage = case
            .serve([Wire::json(200, case.api.body(&say("whole")))])
            .await;
        assert_eq!(
            case.drive(stage.runner.run(&stage.agent(), "go")).await.1,
            "whole"
        );
    }
}

#[tokio::test]
async fn a_web_page_in_place_of_a_reply_points_at_the_base_url() {
    for case in cases() {
        let stage = case
            .meet(crate::support::Server::start(|_| axum::response::Html("<h1>Welcome</h1>")).await)
            .await;
        let error = stage.run().await.unwrap_err();
        assert!(error.to_string().contains("check the base URL"), "{error}");
    }
}

#[tokio::test]
async fn a_turn_that_anthropic_pauses_is_sent_back() {
    let case = Case {
        api: Api::Anthropic,
        streamed: false,
    };
    let paused =
        json!({"content": [{"type": "text", "text": "Wait."}], "stop_reason": "pause_turn"});
    let stage = case
        .serve([Wire::json(200, paused), case.wire(&say("ok"))])
        .await;
    assert_eq!(stage.run().await.unwrap().output(), "ok");
    assert_eq!(stage.conversation(1)[1..], case.api.items(&say("Wait.")));
}
