//! Settings, images, and a model of the user's own.

use toolgate::model::{Model, ModelError, ModelRequest, ToolChoice};
use toolgate::prelude::*;
use toolgate::record::{Image, Reply};
use toolgate::testing;

use super::stage::{Case, cases, model_error, order};
use super::wire::{Api, call, say};
use crate::support::{Server, lookup, refund};

#[tokio::test]
async fn nothing_is_sent_that_was_not_set() {
    for case in cases().filter(|case| !case.streamed) {
        let stage = case.play(&[say("ok")]).await;
        let agent = builder!(case.api, &stage.url, |model| model
            .tool_choice(ToolChoice::Required));
        stage.finish(&agent.build().unwrap(), "go").await.unwrap();
        let expected = match case.api {
            Api::Chat => json!({"model": "m", "messages": [{"role": "user", "content": "go"}]}),
            Api::Responses => json!({
                "model": "m", "store": false, "include": ["reasoning.encrypted_content"],
                "input": [{"type": "message", "role": "user", "content": "go"}],
            }),
            Api::Anthropic => json!({
                "model": "m", "max_tokens": 32000, "cache_control": {"type": "ephemeral"},
                "messages": [{"role": "user", "content": [{"type": "text", "text": "go"}]}],
            }),
        };
        assert_eq!(stage.body(0), expected);
    }
}

#[tokio::test]
async fn each_setting_reaches_its_place_in_the_request() {
    for case in cases() {
        let stage = case
            .play(&[call("a", "lookup", order("A")), say("ok")])
            .await;
        let agent = builder!(case.api, &stage.url, |model| {
            let model = model
                .api_key(" sk-0123456789\n")
                .temperature(0.5)
                .max_tokens(99)
                .reasoning_effort("low");
            let model = model
                .tool_choice(ToolChoice::Tool("lookup".into()))
                .header("x-team", "blue")
                .unwrap();
            model.body_field("top_p", 0.25).unwrap()
        });
        stage
            .finish(
                &agent
                    .instructions("Be brief.")
                    .tools(tools![lookup, refund])
                    .build()
                    .unwrap(),
                "go",
            )
            .await
            .unwrap();

        let request = stage.server.requests().remove(0);
        let body = stage.body(0);
        let (places, path, key) = match case.api {
            Api::Chat => (
                [
                    "/max_completion_tokens",
                    "/reasoning_effort",
                    "/tool_choice/function/name",
                    "/messages/0/content",
                ],
                "/v1/chat/completions",
                ("authorization", "Bearer sk-0123456789"),
            ),
            Api::Responses => (
                [
                    "/max_output_tokens",
                    "/reasoning/effort",
                    "/tool_choice/name",
                    "/instructions",
                ],
                "/v1/responses",
                ("authorization", "Bearer sk-0123456789"),
            ),
            Api::Anthropic => (
                [
                    "/max_tokens",
                    "/output_config/effort",
                    "/tool_choice/name",
                    "/system",
                ],
                "/v1/messages",
                ("x-api-key", "sk-0123456789"),
            ),
        };
        assert_eq!(
            json!(places.map(|place| body.pointer(place))),
            json!([99, "low", "lookup", "Be brief."])
        );
        assert_eq!(
            (&body["temperature"], &body["top_p"]),
            (&json!(0.5), &json!(0.25))
        );
        assert_eq!(
            (
                request.uri.path(),
                request.header(key.0),
                request.header("x-team")
            ),
            (path, Some(key.1), Some("blue"))
        );
        assert_eq!(
            request.header("anthropic-version").is_some(),
            case.api == Api::Anthropic
        );
        // A forced choice ends with the first turn, or the model could never answer.
        assert_eq!(
            (
                stage.body(1).get("tool_choice"),
                stage.body(1)["tools"].as_array().unwrap().len()
            ),
            (None, 2)
        );
    }
}

#[tokio::test]
async fn defaults_can_be_switched_off() {
    let stage = Case {
        api: Api::Chat,
        streamed: false,
    }
    .play(&[say("ok")])
    .await;
    let model = ChatCompletions::new(&stage.url, "m")
        .unwrap()
        .legacy_max_tokens()
        .max_tokens(9)
        .strict(false);
    stage.run().await.unwrap();
    stage
        .finish(&stage.builder().model(model).build().unwrap(), "go")
        .await
        .unwrap();
    assert_eq!(
        [0, 1].map(|request| stage.body(request)["tools"][0]["function"]["strict"] == true),
        [true, false]
    );
    assert_eq!(
        (
            &stage.body(1)["max_tokens"],
            stage.body(1).get("max_completion_tokens")
        ),
        (&json!(9), None)
    );

    let stage = Case {
        api: Api::Anthropic,
        streamed: false,
    }
    .play(&[say("ok")])
    .await;
    let model = Anthropic::new(&stage.url, "m")
        .unwrap()
        .prompt_caching(false);
    stage
        .finish(&stage.builder().model(model).build().unwrap(), "go")
        .await
        .unwrap();
    assert_eq!(stage.body(0).get("cache_control"), None);
}

#[test]
fn no_body_field_gives_the_provider_tools_and_no_header_breaks_out_of_its_line() {
    let model = Responses::new("http://127.0.0.1/v1", "m").unwrap();
    for field in [
        "tools",
        "mcp_servers",
        "web_search_options",
        "previous_response_id",
        "input",
    ] {
        assert!(
            model
                .clone()
                .body_field(field, json!([]))
                .unwrap_err()
                .to_string()
                .contains("outside the gate")
        );
    }
    assert!(model.header("x-team", "blue\r\nx-admin: 1").is_err());
}

#[test]
fn a_base_url_is_read_as_people_write_it() {
    for base in [
        "https://example.com",
        " https://example.com/v1/\n",
        "https://example.com/v1/messages",
    ] {
        let endpoints = Anthropic::new(base, "m").unwrap().endpoints();
        assert_eq!(
            endpoints[0].to_string(),
            "POST https://example.com/v1/messages"
        );
    }
    for base in [
        "",
        "localhost:11434/v1",
        "ftp://example.com",
        "https://ann:hunter2@example.com",
    ] {
        let error = ChatCompletions::new(base, "m").unwrap_err().to_string();
        assert!(
            error.contains("base URL") && !error.contains("hunter2"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_forced_tool_that_the_agent_lacks_is_an_error_before_any_request() {
    for case in cases() {
        let stage = case.play(&[say("ok")]).await;
        let agent = builder!(case.api, &stage.url, |model| model
            .tool_choice(ToolChoice::Tool("lokup".into())));
        let error = stage
            .finish(&agent.tools(tools![lookup]).build().unwrap(), "go")
            .await
            .unwrap_err();
        assert!(
            error.to_string().contains("lokup") && stage.server.connections() == 0,
            "{error}"
        );
    }
}

pub(super) fn pictures() -> Message {
    let images = [
        Image::from_bytes("image/png", b"png"),
        Image::Url("https://example.com/cat.jpg".into()),
    ];
    Message::user_with_images("What is this?", images)
}

#[tokio::test]
async fn images_are_sent_as_data_or_by_url() {
    for case in cases() {
        let stage = case.play(&[say("A cat.")]).await;
        stage.finish(&stage.agent(), pictures()).await.unwrap();
        let (places, data) = match case.api {
            Api::Chat => (
                ["/0/text", "/1/image_url/url", "/2/image_url/url"],
                "data:image/png;base64,cG5n",
            ),
            Api::Responses => (
                ["/0/text", "/1/image_url", "/2/image_url"],
                "data:image/png;base64,cG5n",
            ),
            Api::Anthropic => (["/0/text", "/1/source/data", "/2/source/url"], "cG5n"),
        };
        let content = stage.conversation(0)[0]["content"].take();
        assert_eq!(
            json!(places.map(|place| content.pointer(place))),
            json!(["What is this?", data, "https://example.com/cat.jpg"])
        );
    }
}

/// Posts the number of its tools to `target`, and answers with what comes back.
struct Relay {
    declared: String,
    target: String,
}

impl Model for Relay {
    fn name(&self) -> &str {
        "relay"
    }

    fn endpoints(&self) -> Vec<toolgate::Endpoint> {
        vec![format!("POST {}/", self.declared).parse().unwrap()]
    }

    async fn respond(&self, request: ModelRequest<'_>) -> Result<Reply, ModelError> {
        let sent = request
            .http()
            .post(&self.target)
            .body(request.tools().count().to_string());
        let text = sent.send().await?.text().await?;
        text.split_inclusive(' ')
            .for_each(|word| request.emit(word));
        Ok(Reply::text(text))
    }
}

#[tokio::test]
async fn a_model_of_the_users_own_streams_and_reaches_only_what_it_declares() {
    let (own, other) = (
        Server::start(|_| "two words").await,
        Server::start(|_| "no").await,
    );
    let runner = testing::runner().build().await.unwrap();
    let case = Case {
        api: Api::Chat,
        streamed: true,
    };
    let ask = async |target: &Server| {
        let agent = Agent::builder("test").model(Relay {
            declared: own.url.clone(),
            target: target.url.clone(),
        });
        case.drive(runner.run(&agent.build().unwrap(), "go")).await
    };
    let (outcome, text) = ask(&own).await;
    assert_eq!(
        (
            outcome.unwrap().finished().unwrap().output().as_str(),
            text.as_str()
        ),
        ("two words", "two words")
    );

    let error = ask(&other).await.0.unwrap_err();
    assert!(
        matches!(model_error(&error), ModelError::Http(error) if error.is_blocked()),
        "{error}"
    );
    assert_eq!(other.connections(), 0);
}

#[tokio::test]
async fn a_model_behind_a_pointer_keeps_its_endpoints_its_stream_and_its_checks() {
    for case in cases().filter(|case| case.api == Api::Responses) {
        let stage = case.play(&[say("ok")]).await;
        let boxed: Box<dyn Model> = Box::new(Responses::new(&stage.url, "m").unwrap());
        let shared: std::sync::Arc<dyn Model> = boxed.into();
        let agent = Agent::builder("test").model(shared).build().unwrap();
        let (outcome, streamed) = case.drive(stage.runner.run(&agent, "go")).await;
        assert_eq!(outcome.unwrap().finished().unwrap().output(), "ok");
        assert_eq!(streamed, if case.streamed { "ok" } else { "" });
    }
    let exposed: Box<dyn Model> = Box::new(
        Responses::new("http://models.test", "m")
            .unwrap()
            .api_key("0123456789"),
    );
    assert_eq!(
        (exposed.name(), exposed.provider(), exposed.secrets()),
        ("m", "openai", vec!["0123456789"])
    );
    assert!(Agent::builder("test").model(exposed).build().is_err());
}

#[test]
fn a_provider_is_known_by_its_address() {
    for (base, provider, path) in [
        (
            "https://shop.openai.azure.com/",
            "azure.ai.openai",
            "/openai/v1/chat/completions",
        ),
        (
            "https://generativelanguage.googleapis.com/v1beta/openai",
            "gcp.gemini",
            "/openai/chat/completions",
        ),
        (
            "http://localhost:11434/v1",
            "ollama",
            "/v1/chat/completions",
        ),
        (
            "https://openai.azure.com.example/v1",
            "openai",
            "/v1/chat/completions",
        ),
    ] {
        let model = ChatCompletions::new(base, "m").unwrap();
        assert!(
            model.provider() == provider && model.endpoints()[0].to_string().ends_with(path),
            "{model:?}"
        );
    }
}
