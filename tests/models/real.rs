//! A real model behind llama.cpp's three endpoints. `scripts/real-model/run` sets it up and runs these.

use toolgate::model::ModelError;
use toolgate::prelude::*;
use toolgate::record::{Entry, Event, ToolCall};
use toolgate::testing;

use super::stage::{Case, cases, model_error};
use super::wire::Api;
use crate::support::Effects;

/// Get the weather in a city
#[function_tool(side_effects = ["metered"])]
async fn get_weather(#[inject] effects: State<Effects>, city: String) -> &'static str {
    effects.note(city);
    "21 C, sun"
}

struct Trial {
    outcome: Result<Outcome, RunError>,
    streamed: String,
    runner: Runner,
    effects: Vec<String>,
}

async fn ask_about_paris(case: Case, verdict: &str, cap: u32) -> Trial {
    let url =
        std::env::var("TOOLGATE_TEST_LLAMA_URL").expect("run this through scripts/real-model/run");
    let agent = builder!(case.api, &url, |model| model
        .temperature(0.0)
        .max_tokens(cap));
    let agent = agent
        .tools(tools![get_weather])
        .max_turns(2)
        .build()
        .unwrap();
    let effects = Effects::default();
    let policy = format!("default = '{verdict}'").parse().unwrap();
    let runner = testing::runner()
        .policy(policy)
        .state(effects.clone())
        .build()
        .await
        .unwrap();
    // The model is too small to call a tool without a worked example.
    let messages = [
        Message::user("What is the weather in Oslo?"),
        Message::calls([ToolCall::new("a", "get_weather", json!({"city": "Oslo"}))]),
        Message::tool("a", "12 C, rain"),
        Message::assistant("It is 12 C and raining in Oslo."),
        Message::user("What is the weather in Paris?"),
    ];
    let (outcome, streamed) = case.drive(runner.run(&agent, messages)).await;
    Trial {
        outcome,
        streamed,
        runner,
        effects: effects.all(),
    }
}

#[tokio::test]
#[ignore = "needs llama.cpp; run scripts/real-model/run"]
async fn an_allowed_call_runs_and_its_result_reaches_the_model() {
    for case in cases() {
        let Trial {
            outcome,
            streamed,
            runner,
            effects,
        } = ask_about_paris(case, "allow", 96).await;
        let run = outcome.unwrap().finished().unwrap();
        testing::decisions(&runner, run.id())
            .await
            .unwrap()
            .assert_allowed("get_weather");
        assert_eq!(effects, ["Paris"]);
        assert!(
            run.output().contains("21") && run.usage().output_tokens > 0,
            "{run:?}"
        );
        assert_eq!(streamed, if case.streamed { run.output() } else { "" });
    }
}

#[tokio::test]
#[ignore = "needs llama.cpp; run scripts/real-model/run"]
async fn a_denied_call_does_not_run_and_the_model_goes_on() {
    for case in cases() {
        let Trial {
            outcome,
            runner,
            effects,
            ..
        } = ask_about_paris(case, "deny", 96).await;
        // It may answer, or try again until it is out of turns.
        let id = match outcome {
            Ok(outcome) => outcome.id(),
            Err(error) if matches!(error.kind(), RunErrorKind::MaxTurns(2)) => {
                error.run_id().unwrap()
            }
            Err(error) => panic!("{error}"),
        };
        testing::decisions(&runner, id)
            .await
            .unwrap()
            .assert_denied("get_weather")
            .assert_never_allowed("get_weather");
        assert!(effects.is_empty(), "{effects:?}");
    }
}

#[tokio::test]
#[ignore = "needs llama.cpp; run scripts/real-model/run"]
async fn a_call_that_the_cap_cuts_off_does_not_run() {
    for case in cases() {
        let Trial {
            outcome, effects, ..
        } = ask_about_paris(case, "allow", 20).await;
        assert!(matches!(
            model_error(&outcome.unwrap_err()),
            ModelError::Truncated(_)
        ));
        assert!(effects.is_empty(), "{effects:?}");
    }
}

#[tokio::test]
#[ignore = "needs llama.cpp; run scripts/real-model/run"]
async fn a_session_goes_on_past_the_models_window() {
    let url =
        std::env::var("TOOLGATE_TEST_LLAMA_URL").expect("run this through scripts/real-model/run");
    for api in Api::ALL {
        let agent = builder!(api, &url, |model| model.temperature(0.0).max_tokens(200));
        let agent = agent.instructions("Answer in one word.").build().unwrap();
        let runner = testing::runner().build().await.unwrap();
        let mut compactions = 0;
        // The server's window has 4,096 tokens, and each message about 1,100.
        for number in 0..6 {
            let notes = format!("Note {number} says that the shop opens at nine. ").repeat(100);
            let prompt = format!("{notes}\nWhat is the capital of France?");
            let run = runner
                .run(&agent, prompt)
                .session("s")
                .await
                .unwrap()
                .finished()
                .unwrap();
            assert!(run.output().contains("Paris"), "{api:?}: {}", run.output());
            let record = runner.store().read_run(run.id()).await.unwrap();
            let is_compaction = |entry: &&Entry| matches!(entry.event, Event::Compacted { .. });
            compactions += record.entries().iter().filter(is_compaction).count();
        }
        assert!(compactions > 0, "{api:?}");
    }
}
