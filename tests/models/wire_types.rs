//! Our request bodies, against the types of the vendors' own Python packages. `.ci/services wire-types` runs this.

use std::collections::{BTreeSet, HashMap};
use std::io::{Seek as _, Write as _};
use std::process::Command;

use toolgate::model::ToolChoice;
use toolgate::prelude::*;
use toolgate::record::{ToolCall, ToolResult};

use super::behaviour::Total;
use super::rules::schema_of;
use super::settings::pictures;
use super::stage::{Case, amount, cases, order};
use super::wire::{Api, Turn, call, say};
use crate::support::{lookup, refund};

/// Tag an order. A map cannot be strict.
#[function_tool(side_effects = [])]
async fn tag(tags: HashMap<String, String>, note: Option<String>) -> usize {
    tags.len() + note.iter().len()
}

/// Requests with every setting, every kind of message and every kind of turn.
async fn bodies(case: Case) -> Vec<Value> {
    let Message::User { images, .. } = pictures() else {
        unreachable!()
    };
    let history = [
        pictures(),
        Message::calls([
            ToolCall::new("x", "lookup", order("A")),
            ToolCall::new("y", "lookup", "{broken"),
        ]),
        Message::Tool(ToolResult {
            id: "x".into(),
            call: None,
            content: "a photo".into(),
            images,
            failed: false,
        }),
        Message::tool("y", "no"),
        Message::assistant("Well."),
        Message::user("go"),
    ];
    let calls = call("a", "lookup", order("A"))
        .and("b", "refund", amount(5000))
        .and("", "tag", "");
    let turns = [
        Turn {
            text: "On it.".into(),
            ..calls
        },
        call("c", "lookup", order("B")),
        say("120"),
        say(r#"{"total":120}"#),
    ];
    // Reasoning on Chat Completions is an extension of other servers, which OpenAI's types do not have.
    let turns = turns.map(|turn| {
        if case.api == Api::Chat {
            turn
        } else {
            turn.reasoned("c2ln")
        }
    });

    let mut bodies = Vec::new();
    for choice in [
        ToolChoice::Auto,
        ToolChoice::None,
        ToolChoice::Required,
        ToolChoice::Tool("lookup".into()),
    ] {
        let stage = case.play(&turns).await;
        let strict = choice != ToolChoice::None;
        let agent = builder!(case.api, &stage.url, |model| {
            model
                .max_tokens(99)
                .reasoning_effort("low")
                .strict(strict)
                .tool_choice(choice)
        });
        let agent = agent
            .instructions("Be brief.")
            .tools(tools![lookup, refund, tag])
            .output::<Total>();
        stage
            .finish(&agent.build().unwrap(), history.clone())
            .await
            .unwrap();
        let bare = builder!(
            case.api,
            &stage.url,
            |model| if case.api == Api::Anthropic {
                model
            } else {
                model.temperature(0.5)
            }
        );
        stage.finish(&bare.build().unwrap(), "hi").await.unwrap();
        bodies.extend(stage.server.requests().iter().map(|request| request.json()));
    }
    bodies
}

fn python() -> Command {
    Command::new(
        std::env::var("TOOLGATE_TEST_PYTHON").expect("run this through `.ci/services wire-types`"),
    )
}

fn validate(requests: &[(Api, Value)]) -> Vec<String> {
    let mut input = tempfile::tempfile().unwrap();
    for (api, body) in requests {
        writeln!(
            input,
            "{}",
            json!({"api": format!("{api:?}"), "body": body})
        )
        .unwrap();
    }
    input.rewind().unwrap();
    let output = python()
        .arg("scripts/wire-types/validate.py")
        .stdin(input)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout)
        .unwrap()
        .lines()
        .map(str::to_owned)
        .collect()
}

#[tokio::test]
#[ignore = "needs Python's openai and anthropic; run .ci/services wire-types"]
async fn request_bodies_fit_the_official_types_and_spoilt_ones_do_not() {
    let mut ours = Vec::new();
    let mut spoilt = Vec::new();
    for case in cases() {
        let bodies = bodies(case).await;
        for (place, name, value) in [
            ("", "surprise", json!(1)),
            ("/tools/0", "surprise", json!(1)),
            ("", "model", json!(1)),
        ] {
            let mut body = bodies[0].clone();
            body.pointer_mut(place).unwrap()[name] = value;
            spoilt.push((case.api, body));
        }
        for (keyword, value) in [
            ("minimum", json!("none")),
            ("additionalProperties", json!(true)),
        ] {
            let mut body = bodies[0].clone();
            let places = [
                "/tools/0/function/parameters",
                "/tools/0/parameters",
                "/tools/0/input_schema",
            ];
            let place = places
                .into_iter()
                .find(|place| body.pointer(place).is_some())
                .unwrap();
            body.pointer_mut(place).unwrap()[keyword] = value;
            spoilt.push((case.api, body));
        }
        ours.extend(bodies.into_iter().map(|body| (case.api, body)));
    }
    let verdicts = validate(&[&ours[..], &spoilt].concat());
    assert_eq!((ours.len(), verdicts.len()), (120, 150));
    for ((api, body), verdict) in ours.iter().zip(&verdicts) {
        assert_eq!(verdict, "ok", "{api:?}: {body}");
    }
    assert!(
        verdicts[ours.len()..]
            .iter()
            .all(|verdict| verdict.starts_with("body.")),
        "{verdicts:?}"
    );
}

#[tokio::test]
#[ignore = "needs five MCP servers, and Python's openai and anthropic; run .ci/services wire-types"]
async fn the_tools_of_five_real_mcp_servers_reach_each_api_whole() {
    let installed = std::env::var("TOOLGATE_TEST_MCP_SERVERS")
        .expect("run this through `.ci/services wire-types`");
    let folder = tempfile::tempdir().unwrap();
    // They are only asked for their tools.
    let servers = [
        ("mcp-server-everything", vec!["stdio"], 13),
        (
            "mcp-server-filesystem",
            vec![folder.path().to_str().unwrap()],
            14,
        ),
        ("mcp-server-github", vec![], 26),
        ("playwright-mcp", vec![], 25),
        ("notion-mcp-server", vec![], 24),
    ];
    for (program, arguments, count) in servers {
        let command =
            json!([&[format!("{installed}/{program}").as_str()], &arguments[..]].concat());
        let policy = format!("[mcp.server]\ncommand = {command}")
            .parse()
            .unwrap();
        let runner = toolgate::testing::runner()
            .policy(policy)
            .build()
            .await
            .unwrap();
        let client = toolgate::mcp::Client::connect(&runner).await.unwrap();
        let tools = client.tools().unwrap();
        let declared = tools.definitions().unwrap();
        assert_eq!(declared.len(), count, "{program}");

        let mut requests = Vec::new();
        for (case, strict) in cases()
            .filter(|case| !case.streamed)
            .flat_map(|case| [(case, true), (case, false)])
        {
            let stage = case.enforce(&[say("ok")]).await;
            let agent =
                builder!(case.api, &stage.url, |model| model.strict(strict)).tools(tools.clone());
            runner
                .run(&agent.build().unwrap(), "go")
                .await
                .unwrap()
                .finished()
                .unwrap();
            assert_eq!(stage.server.requests().len(), 1);

            let body = stage.body(0);
            let sent: Vec<_> = body["tools"]
                .as_array()
                .unwrap()
                .iter()
                .map(schema_of)
                .collect();
            assert_eq!(sent.len(), count);
            for ((schema, _), declared) in sent.iter().zip(&declared) {
                let own = &declared.spec().parameters;
                assert_eq!(
                    field_paths(schema, schema, ""),
                    field_paths(own, own, ""),
                    "{}",
                    declared.spec().name
                );
            }
            println!(
                "{program}: {} of {count} tools are strict",
                sent.iter().filter(|(_, strict)| *strict).count()
            );
            requests.push((case.api, body));
        }
        assert_eq!(validate(&requests), ["ok"; 6], "{program}");
        client.close().await;
    }
}

/// The path of every field that a schema names, at any depth. None of these schemas is recursive.
fn field_paths(root: &Value, schema: &Value, path: &str) -> BTreeSet<String> {
    let mut paths = BTreeSet::new();
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{path}/{name}");
        paths.extend(field_paths(root, field, &path));
        paths.insert(path);
    }
    let variants = ["anyOf", "oneOf", "allOf"]
        .into_iter()
        .filter_map(|key| schema[key].as_array())
        .flatten();
    let referent = schema["$ref"]
        .as_str()
        .map(|target| root.pointer(&target[1..]).unwrap());
    for other in variants.chain(referent).chain(schema.get("items")) {
        paths.extend(field_paths(root, other, path));
    }
    paths
}

#[test]
#[ignore = "needs Python's openai and anthropic; run .ci/services wire-types"]
fn no_page_example_or_default_names_a_model_that_is_retiring() {
    let check = |paths: &[&str]| {
        let output = python()
            .arg("scripts/wire-types/retiring.py")
            .args(paths)
            .output()
            .unwrap();
        (
            output.status.success(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    assert_eq!(
        check(&[
            "README.md",
            ".env.example",
            "docs",
            "examples",
            "toolgate/src",
            "toolgate-cli/src"
        ]),
        (true, String::new())
    );

    let page = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &page,
        "Use `openai/gpt-4o-mini`, gpt-5.\nOr claude-opus-4-5, or gpt-99. Not gpt-5.5.",
    )
    .unwrap();
    let (passed, found) = check(&[page.path().to_str().unwrap()]);
    assert_eq!((passed, found.lines().count()), (false, 4), "{found}");
}
