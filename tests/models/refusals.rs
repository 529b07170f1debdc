//! A 400 that names something which toolgate added by itself: the request goes again without it, from then on.

use toolgate::model::ToolChoice;
use toolgate::prelude::*;
use toolgate::record::ToolCall;

use super::behaviour::Total;
use super::rules::schema_of;
use super::schemas::echo;
use super::stage::{Case, Stage, cases, model_error, order};
use super::wire::{Api, call, say};
use crate::support::{lookup, refund};

const CHAT: Case = Case {
    api: Api::Chat,
    streamed: false,
};
const ANTHROPIC: Case = Case {
    api: Api::Anthropic,
    streamed: false,
};

/// A server that gives `message` to any request with this text in it.
async fn refusing(case: Case, text: &'static str, message: &'static str) -> Stage {
    let turns = [say(r#"{"total":1}"#)];
    case.refuse(&turns, move |body| {
        body.to_string().contains(text).then(|| message.into())
    })
    .await
}

/// Runs an agent twice, and returns how many requests were made.
async fn requests_for_two_runs<O: serde::de::DeserializeOwned + Send + 'static>(
    stage: &Stage,
    agent: &Agent<O>,
) -> usize {
    for _ in 0..2 {
        stage
            .finish(agent, "go")
            .await
            .map_err(|error| error.to_string())
            .unwrap();
    }
    stage.server.requests().len()
}

#[tokio::test]
async fn a_feature_that_is_refused_by_name_is_left_out_and_that_is_remembered() {
    let rows = [
        (
            None,
            r#""strict":true"#,
            "tools.0.custom.strict: Extra inputs are not permitted",
        ),
        (
            None,
            r#""strict":true"#,
            "The compiled grammar is too large, which would cause performance issues.",
        ),
        (
            Some(Api::Responses),
            "reasoning.encrypted_content",
            "Encrypted content is not supported with this model.",
        ),
        (
            Some(Api::Responses),
            r#""include""#,
            "Unknown parameter: 'include'.",
        ),
        (
            Some(Api::Anthropic),
            "cache_control",
            "cache_control: Extra inputs are not permitted",
        ),
        (
            Some(Api::Anthropic),
            "32000",
            "max_tokens: 32000 > 8192, which is the maximum allowed number of output tokens",
        ),
        (
            Some(Api::Chat),
            "stream_options",
            "Unrecognized request argument supplied: stream_options",
        ),
    ];
    for case in cases() {
        for (api, text, message) in rows {
            if api.is_some_and(|api| api != case.api) || text == "stream_options" && !case.streamed
            {
                continue;
            }
            let stage = refusing(case, text, message).await;
            assert_eq!(
                requests_for_two_runs(&stage, &stage.agent()).await,
                3,
                "{message}"
            );
        }
    }
}

#[tokio::test]
async fn an_output_format_that_is_refused_is_left_out_and_the_answer_is_still_checked() {
    for case in cases() {
        let message = match case.api {
            Api::Chat => "This response_format type is unavailable now",
            Api::Responses => {
                "Invalid parameter: 'text.format' of type 'json_schema' is not supported with this model."
            }
            Api::Anthropic => "output_config.format: Extra inputs are not permitted",
        };
        let turns = [say("One."), say(r#"{"total":1}"#)];
        let stage = case
            .refuse(&turns, |body| {
                body.to_string()
                    .contains("json_schema")
                    .then(|| message.into())
            })
            .await;
        let agent = builder!(case.api, &stage.url, |model| model)
            .output::<Total>()
            .build()
            .unwrap();
        assert_eq!(
            stage.finish(&agent, "go").await.unwrap().into_output(),
            Total { total: 1 }
        );
    }
}

#[tokio::test]
async fn one_bad_tool_gives_way_alone_and_keeps_its_parameters() {
    for case in cases() {
        let message = match case.api {
            Api::Anthropic => "tools.2.custom.input_schema: JSON schema is invalid.",
            _ => "Invalid schema for function 'odd': it is not liked.",
        };
        let is_disliked = |body: &Value| {
            schema_of(&body["tools"][2]).0["properties"]
                .get("size")
                .is_some()
        };
        let turns = [
            call("a", "odd", json!({"size": 1})).and("b", "odd", json!({"size": "big"})),
            say("ok"),
        ];
        let stage = case
            .refuse(&turns, move |body| {
                is_disliked(body).then(|| message.into())
            })
            .await;
        let odd = echo(
            "odd",
            json!({"type": "object", "properties": {"size": {"type": "integer"}}}),
        );
        let agent = stage.builder().tools(odd).build().unwrap();

        // Three forms are refused, once.
        assert_eq!(requests_for_two_runs(&stage, &agent).await, 6);
        assert!(stage.schema(5, 0).1 && stage.body(5)["tools"][2].to_string().contains("size"));
        let results = stage.results(4);
        assert!(
            results[0].1 == r#"{"size":1}"# && results[1].1.contains("was not run"),
            "{results:?}"
        );
    }
}

#[tokio::test]
async fn keywords_that_gemini_does_not_know_move_into_the_description() {
    let message = r#"Invalid JSON payload received. Unknown name "exclusiveMinimum" at 'tools[0].function_declarations[2].parameters'"#;
    let stage = refusing(CHAT, r#""exclusiveMinimum":"#, message).await;
    let fields =
        json!({"size": {"type": "integer", "exclusiveMinimum": 0}, "more": {"type": "object"}});
    stage
        .finish(
            &stage
                .builder()
                .tools(echo("odd", json!({"properties": fields})))
                .build()
                .unwrap(),
            "go",
        )
        .await
        .unwrap();
    let size = json!({"type": "integer", "description": "(exclusiveMinimum: 0)"});
    assert_eq!(stage.schema(1, 2).0["properties"]["size"], size);
    assert!(stage.schema(1, 0).1);
}

#[tokio::test]
async fn what_the_user_set_is_never_given_up_and_what_did_not_help_is_not_remembered() {
    let stage = refusing(
        ANTHROPIC,
        "max_tokens",
        "max_tokens: 99999 > 8192, which is the maximum",
    )
    .await;
    let agent = builder!(ANTHROPIC.api, &stage.url, |model| model.max_tokens(99_999))
        .build()
        .unwrap();
    stage.finish(&agent, "go").await.unwrap_err();
    assert_eq!(stage.server.requests().len(), 1);

    let stage = refusing(CHAT, "poison", "Our strict filter does not like this.").await;
    let agent = stage.agent();
    assert!(
        model_error(&stage.finish(&agent, "poison").await.unwrap_err())
            .to_string()
            .contains("filter")
    );
    stage.finish(&agent, "go").await.unwrap();
    assert!(stage.schema(stage.server.requests().len() - 1, 0).1);
}

#[tokio::test]
async fn a_model_that_takes_no_tools_while_it_reasons_stops_reasoning_unless_told_to() {
    let stage = CHAT.enforce(&[say("ok")]).await;
    let model = ChatCompletions::new(&stage.url, "gpt-next").unwrap();
    let agent = |model| {
        Agent::builder("test")
            .model(model)
            .tools(tools![lookup])
            .build()
            .unwrap()
    };
    assert_eq!(
        requests_for_two_runs(&stage, &agent(model.clone())).await,
        3
    );
    let error = stage
        .finish(&agent(model.reasoning_effort("high")), "go")
        .await
        .unwrap_err();
    assert!(error.to_string().contains("`Responses`"), "{error}");
}

#[tokio::test]
async fn a_forced_choice_that_claude_refuses_is_asked_for_in_words_and_checked() {
    for case in cases().filter(|case| case.api == Api::Anthropic) {
        let agent = |stage: &Stage| {
            let forced = builder!(case.api, &stage.url, |model| model
                .tool_choice(ToolChoice::Tool("lookup".into())));
            forced.tools(tools![lookup, refund]).build().unwrap()
        };
        let turns = [
            say("No need."),
            call("a", "lookup", order("A")).reasoned("c2ln"),
            say("ok"),
        ];
        let stage = case.enforce(&turns).await;
        let (outcome, streamed) = case.drive(stage.runner.run(&agent(&stage), "go")).await;
        assert_eq!(outcome.unwrap().finished().unwrap().output(), "ok");
        assert_eq!(
            (stage.effects.all(), streamed.contains("No need")),
            (vec!["lookup A".into()], false)
        );
        // Thinking is taken back only after the same instructions.
        assert!(
            stage.body(2)["system"]
                .as_str()
                .unwrap()
                .contains("`lookup`")
        );
        assert!(
            stage.body(3)["system"] == stage.body(2)["system"]
                && stage.body(3).to_string().contains("c2ln")
        );

        let stage = case
            .enforce(&[call("a", "refund", super::stage::amount(5))])
            .await;
        let error = stage.finish(&agent(&stage), "go").await.unwrap_err();
        assert!(
            error.to_string().contains("tool_choice") && stage.effects.all().is_empty(),
            "{error}"
        );
    }
}

#[tokio::test]
async fn the_token_cap_reaches_a_server_that_knows_only_one_of_its_names() {
    let agent = |stage: &Stage| {
        builder!(CHAT.api, &stage.url, |model| model.max_tokens(99))
            .build()
            .unwrap()
    };
    let ignoring = CHAT.play(&[say("ok")]).await;
    ignoring.finish(&agent(&ignoring), "go").await.unwrap();
    assert_eq!(ignoring.body(0)["max_tokens"], 99);

    for (refused, message, kept) in [
        (
            r#""max_tokens""#,
            "'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
            "max_completion_tokens",
        ),
        (
            "max_completion_tokens",
            "Unrecognized request argument supplied: max_completion_tokens",
            "max_tokens",
        ),
    ] {
        let stage = refusing(CHAT, refused, message).await;
        assert_eq!(requests_for_two_runs(&stage, &agent(&stage)).await, 3);
        assert_eq!(stage.body(2)[kept], 99);
    }
}

#[tokio::test]
async fn another_models_calls_get_the_stand_in_for_reasoning_that_the_server_wants() {
    let calls = Message::calls([ToolCall::new("a", "lookup", order("A"))]);
    let history = [
        Message::user("go"),
        calls,
        Message::tool("a", "found"),
        Message::user("and?"),
    ];
    let signature = (
        "/messages/1/tool_calls/0/extra_content/google/thought_signature",
        "skip_thought_signature_validator",
    );
    for (model, (place, stand_in), message, requests) in [
        (
            "gemini-3-pro",
            signature,
            "Function call is missing a thought_signature",
            1,
        ),
        (
            "m",
            signature,
            "Function call is missing a thought_signature",
            2,
        ),
        (
            "m",
            ("/messages/1/reasoning_content", ""),
            "Missing `reasoning_content` field in the assistant message",
            2,
        ),
    ] {
        let objection = move |body: &Value| {
            (body.pointer(place) != Some(&json!(stand_in))).then(|| message.into())
        };
        let stage = CHAT.refuse(&[say("ok")], objection).await;
        let agent = stage
            .builder()
            .model(ChatCompletions::new(&stage.url, model).unwrap())
            .build()
            .unwrap();
        stage.finish(&agent, history.clone()).await.unwrap();
        assert_eq!(stage.server.requests().len(), requests);
    }
}

#[test]
fn more_tools_than_the_provider_takes_is_an_error_when_the_agent_is_built() {
    let build = |url: &str, count: usize| {
        let tools: Tools = (0..count)
            .map(|number| echo(&format!("t{number}"), json!({})))
            .collect();
        Agent::builder("test")
            .model(ChatCompletions::new(url, "m").unwrap())
            .tools(tools)
            .build()
    };
    assert!(
        build("https://api.openai.com/v1", 128).is_ok()
            && build("http://localhost:8000/v1", 129).is_ok()
    );
    let error = build("https://api.openai.com/v1", 129)
        .unwrap_err()
        .to_string();
    assert!(error.contains("129") && error.contains("128"), "{error}");
}
