//! Our request bodies, against the types of the vendors' own Python packages. `.ci/services wire-types` runs this.

use std::collections::HashMap;
use std::io::{Seek as _, Write as _};
use std::process::Command;

use toolgate::model::ToolChoice;
use toolgate::prelude::*;
use toolgate::record::{ToolCall, ToolResult};

use super::behaviour::Total;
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
    let Message::User { images, .. } = pictures() else { unreachable!() };
    let history = [
        pictures(),
        Message::calls([ToolCall::new("x", "lookup", order("A")), ToolCall::new("y", "lookup", "{broken")]),
        Message::Tool(ToolResult { id: "x".into(), call: None, content: "a photo".into(), images, failed: false }),
        Message::tool("y", "no"),
        Message::assistant("Well."),
        Message::user("go"),
    ];
    let calls = call("a", "lookup", order("A")).and("b", "refund", amount(5000)).and("", "tag", "");
    let turns =
        [Turn { text: "On it.".into(), ..calls }, call("c", "lookup", order("B")), say("120"), say(r#"{"total":120}"#)];
    // Reasoning on Chat Completions is an extension of other servers, which OpenAI's types do not have.
    let turns = turns.map(|turn| if case.api == Api::Chat { turn } else { turn.reasoned("c2ln") });

    let mut bodies = Vec::new();
    for choice in [ToolChoice::Auto, ToolChoice::None, ToolChoice::Required, ToolChoice::Tool("lookup".into())] {
        let (stage, strict) = (case.play(&turns).await, choice != ToolChoice::None);
        let agent = builder!(case.api, &stage.url, |model| {
            model.max_tokens(99).reasoning_effort("low").strict(strict).tool_choice(choice)
        });
        let agent = agent.instructions("Be brief.").tools(tools![lookup, refund, tag]).output::<Total>();
        stage.finish(&agent.build().unwrap(), history.clone()).await.unwrap();
        let bare = builder!(case.api, &stage.url, |model| if case.api == Api::Anthropic {
            model
        } else {
            model.temperature(0.5)
        });
        stage.finish(&bare.build().unwrap(), "hi").await.unwrap();
        bodies.extend(stage.server.requests().iter().map(|request| request.json()));
    }
    bodies
}

fn validate(requests: &[(Api, Value)]) -> Vec<String> {
    let mut input = tempfile::tempfile().unwrap();
    for (api, body) in requests {
        writeln!(input, "{}", json!({"api": format!("{api:?}"), "body": body})).unwrap();
    }
    input.rewind().unwrap();
    let python = std::env::var("TOOLGATE_TEST_PYTHON").expect("run this through `.ci/services wire-types`");
    let output = Command::new(python).arg("scripts/wire-types/validate.py").stdin(input).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().lines().map(str::to_owned).collect()
}

#[tokio::test]
#[ignore = "needs Python's openai and anthropic; run .ci/services wire-types"]
async fn request_bodies_fit_the_official_types_and_spoilt_ones_do_not() {
    let (mut ours, mut spoilt) = (Vec::new(), Vec::new());
    for case in cases() {
        let bodies = bodies(case).await;
        for (place, name, value) in
            [("", "surprise", json!(1)), ("/tools/0", "surprise", json!(1)), ("", "model", json!(1))]
        {
            let mut body = bodies[0].clone();
            body.pointer_mut(place).unwrap()[name] = value;
            spoilt.push((case.api, body));
        }
        ours.extend(bodies.into_iter().map(|body| (case.api, body)));
    }
    let verdicts = validate(&[&ours[..], &spoilt].concat());
    assert_eq!((ours.len(), verdicts.len()), (120, 138));
    for ((api, body), verdict) in ours.iter().zip(&verdicts) {
        assert_eq!(verdict, "ok", "{api:?}: {body}");
    }
    assert!(verdicts[ours.len()..].iter().all(|verdict| verdict.starts_with("body.")), "{verdicts:?}");
}
