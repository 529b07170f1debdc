//! Guardrails, computed instructions, and tools made at run time.

use toolgate::model::{Model, ModelError, ModelRequest};
use toolgate::record::Reply;
use toolgate::{Tool, ToolReturn, ToolSpec};

use super::*;

async fn no_120(text: String) -> Result<(), String> {
    tokio::task::yield_now().await;
    if text.contains("120") {
        Err("a forbidden number".into())
    } else {
        Ok(())
    }
}

async fn no_120_from(returned: ToolReturn) -> Result<(), String> {
    no_120(returned.text).await
}

#[tokio::test]
async fn an_input_guardrail_that_objects_or_panics_stops_the_run_before_the_model_and_for_good() {
    let (runner, effects) = runner().await;
    let model = script().call("refund", pay("A-1", 5)).say("done");
    let agent = named("test", &model)
        .input_guardrail(no_120)
        .build()
        .unwrap();
    let panicking = named("test", &model)
        .input_guardrail(async |_| panic!("on purpose"))
        .build()
        .unwrap();
    for agent in [&agent, &panicking] {
        let error = runner
            .run(agent, "Pay 120.")
            .session("s")
            .await
            .unwrap_err();
        assert!(
            matches!(error.kind(), RunErrorKind::InputGuardrail(_)) && !error.is_resumable(),
            "{error}"
        );
    }
    assert_eq!((model.requests(), effects.all().len()), (0, 0));

    finish(runner.run(&agent, "Pay 5.").session("s")).await;
    assert_eq!(
        (&model.last_messages()[0], effects.all().len()),
        (&Message::user("Pay 5."), 1)
    );
}

#[tokio::test]
async fn a_guardrail_that_hangs_objects_and_an_objection_repeats_no_secret() {
    const SECRET: &str = "sk-0123456789";
    let runner = toolgate::testing::runner()
        .secret(SECRET)
        .gate_timeout(std::time::Duration::from_millis(20));
    let runner = runner.build().await.unwrap();
    let model = script().say("done");
    let hanging = Agent::builder("test")
        .model(model.clone())
        .input_guardrail(|_| std::future::pending())
        .build()
        .unwrap();
    let quoting = Agent::builder("test")
        .model(model.clone())
        .input_guardrail(async |text| Err(text))
        .build()
        .unwrap();
    for (agent, objection) in [(hanging, "no answer in 20ms"), (quoting, "use [REDACTED]")] {
        let error = runner
            .run(&agent, format!("use {SECRET}"))
            .id(objection)
            .await
            .unwrap_err();
        let record = runner
            .store()
            .read_run(RunId::from_key(objection))
            .await
            .unwrap();
        assert!(
            error.to_string().contains(objection)
                && !format!("{:?}", record.entries()).contains(SECRET),
            "{error}"
        );
    }
    assert_eq!(model.requests(), 0);
}

#[tokio::test]
async fn a_sub_agents_input_guardrail_checks_what_its_parent_asks() {
    let (runner, _) = runner().await;
    let inner = script().say("ok");
    let outer = script().call("child", ask("Pay 120.")).say("done");
    let child = named("child", &inner)
        .input_guardrail(no_120)
        .build()
        .unwrap();
    finish(
        runner.run(
            &named("root", &outer)
                .agent_tool(&child, "Helps.")
                .build()
                .unwrap(),
            "go",
        ),
    )
    .await;
    assert!(inner.requests() == 0 && outer.tool_results()[0].contains("forbidden"));
}

#[tokio::test]
async fn an_output_guardrail_holds_on_either_side_of_a_handoff_and_through_a_resume() {
    let (runner, _) = runner().await;
    let (from, to) = (
        || named("from", &script().call("transfer_to_to", "{}")),
        || named("to", &script().say("120")),
    );
    for (from, to) in [
        (from().output_guardrail(no_120), to()),
        (from(), to().output_guardrail(no_120)),
    ] {
        let agent = from
            .handoff(&to.build().unwrap(), "Helps.")
            .build()
            .unwrap();
        let error = runner.run(&agent, "go").await.unwrap_err();
        assert!(
            matches!(error.kind(), RunErrorKind::OutputGuardrail(why) if why == "a forbidden number"),
            "{error}"
        );
        assert!(matches!(
            runner
                .resume(&agent, error.run_id().unwrap())
                .await
                .unwrap_err()
                .kind(),
            RunErrorKind::Ended(_)
        ));
    }
}

#[tokio::test]
async fn a_tool_result_guardrail_withholds_output_from_the_model_and_the_journal() {
    let (runner, _) = runner().await;
    let model = script()
        .calls([("lookup", find("A")), ("refund", pay("A-1", 5))])
        .say("done");
    let run = finish(
        runner.run(
            &named("test", &model)
                .tool_result_guardrail(no_120_from)
                .build()
                .unwrap(),
            "go",
        ),
    )
    .await;
    let withheld = "Error: the tool ran, but a guardrail withheld its output: a forbidden number";
    assert_eq!(model.tool_results(), [withheld, "refunded 5"]);

    let mut journal = Vec::new();
    runner
        .store()
        .read_run(run.id())
        .await
        .unwrap()
        .export(&mut journal)
        .unwrap();
    assert!(
        !String::from_utf8(journal)
            .unwrap()
            .contains("\"total\":120")
    );
}

#[tokio::test]
async fn a_tool_result_guardrail_covers_a_sub_agents_tools_and_its_answer() {
    let (runner, _) = runner().await;
    let inner = script().call("lookup", find("A")).say("120");
    let outer = script().call("child", ask("go")).say("done");
    let guarded =
        named("guarded", &outer).agent_tool(&named("child", &inner).build().unwrap(), "Helps.");
    let guarded = guarded.tool_result_guardrail(no_120_from).build().unwrap();
    let desk = named("desk", &script().call("transfer_to_guarded", "{}"))
        .handoff(&guarded, "Helps.")
        .build()
        .unwrap();
    for root in [guarded, desk] {
        finish(runner.run(&root, "go")).await;
        assert!(
            [&inner, &outer].iter().all(|model| model
                .tool_results()
                .last()
                .unwrap()
                .contains("withheld"))
        );
    }
}

/// Asks for a refund that is deferred, and then answers with its instructions.
struct Reciter;

impl Model for Reciter {
    fn name(&self) -> &str {
        "reciter"
    }

    async fn respond(&self, request: ModelRequest<'_>) -> Result<Reply, ModelError> {
        Ok(match request.messages().len() {
            1 => Reply::calls([toolgate::record::ToolCall::new(
                "a",
                "refund",
                pay("HELD-1", 5),
            )]),
            _ => Reply::text(request.instructions()),
        })
    }
}

#[tokio::test]
async fn instructions_are_computed_for_each_run_and_a_resume_keeps_them() {
    let (runner, _) = runner().await;
    let agent = Agent::builder("test")
        .model(Reciter)
        .tools(tools![refund])
        .instructions_with(|run| {
            format!(
                "Serve {} in {} at desk {}.",
                run.actor().unwrap().id,
                run.session().unwrap(),
                *run.state::<u8>().unwrap()
            )
        });
    let agent = agent.build().unwrap();
    for (actor, desk) in [("ann", 1u8), ("bob", 2)] {
        let paused = runner
            .run(&agent, "go")
            .actor(actor)
            .session(actor)
            .state(desk)
            .await
            .unwrap()
            .paused()
            .unwrap();
        runner.approve(paused.pending()[0].id, "cy").await.unwrap();
        let run = finish(runner.resume(&agent, paused.id()).state(9u8)).await;
        assert_eq!(
            *run.output(),
            format!("Serve {actor} in {actor} at desk {desk}.")
        );
    }
}

#[tokio::test]
async fn a_tool_made_at_run_time_is_validated_and_gated_like_any_other() {
    let effects = Effects::default();
    let tool = |name: &'static str, side_effects| {
        let schema = json!({"type": "object", "properties": {"n": {"type": "integer", "maximum": 5}}, "required": ["n"]});
        let effects = effects.clone();
        let run = move |args: Value| {
            effects.note(format!("{name} {}", args["n"]));
            std::future::ready(Ok::<_, String>("ok"))
        };
        Tool::new(
            ToolSpec::new(name, "Made at run time.", schema, side_effects),
            run,
        )
        .unwrap()
    };
    let model = script()
        .calls([
            ("peek", json!({"n": 1})),
            ("peek", json!({"n": 6})),
            ("poke", json!({"n": 1})),
        ])
        .say("done");
    let agent = Agent::builder("test")
        .model(model.clone())
        .tools(tool("peek", &[]))
        .tools(tool("poke", &["write"]));
    finish(
        testing::runner()
            .build()
            .await
            .unwrap()
            .run(&agent.build().unwrap(), "go"),
    )
    .await;

    let results = model.tool_results();
    assert!(
        results[1].contains("invalid arguments") && results[2].starts_with("DENY"),
        "{results:?}"
    );
    assert_eq!(effects.all(), ["peek 1"]);
    assert!(
        serde_json::from_value::<ToolSpec>(json!({"name": "x"}))
            .unwrap_err()
            .to_string()
            .contains("side_effects")
    );
}
