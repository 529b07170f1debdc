//! Each API's refusal of a long request, and what it is sent after a compaction.

use toolgate::prelude::*;

use super::rules;
use super::stage::{amount, cases};
use super::wire::{Api, call, say};

/// Get a long text.
#[function_tool(side_effects = [])]
async fn long_text() -> String {
    "word ".repeat(30_000)
}

#[tokio::test]
async fn a_refused_request_is_compacted_and_keeps_the_apis_rules() {
    for case in cases() {
        let refusal = match case.api {
            Api::Chat => "This model's maximum context length is 8000 tokens.",
            Api::Responses => "Your input exceeds the context window of this model.",
            Api::Anthropic => "prompt is too long: 9000 tokens > 8000 maximum",
        };
        let turns = [
            call("a", "long_text", "{}").reasoned("c2lnLTE="),
            call("b", "long_text", "{}").reasoned("c2lnLTI="),
            say("Done."),
        ];
        let objection = move |body: &Value| match body.to_string().len() {
            ..32_000 => rules::check(case.api, body).err(),
            _ => Some(refusal.to_owned()),
        };
        let stage = case.refuse(&turns, objection).await;
        let agent = stage.builder().tools(tools![long_text]).build().unwrap();
        let (outcome, _) = case.drive(stage.runner.run(&agent, "go")).await;
        assert_eq!(outcome.unwrap().finished().unwrap().output(), "Done.");

        let requests = stage.server.requests();
        let last = requests.last().unwrap().json().to_string();
        assert!(last.contains("\"name\":\"toolgate_read_output\""));
        assert!(
            !requests[0]
                .json()
                .to_string()
                .contains("toolgate_read_output")
        );
        // Anthropic takes thinking back only after the very messages that led to it.
        assert_eq!(
            last.contains("c2lnLTE="),
            case.api != Api::Anthropic,
            "{last}"
        );
    }
}

#[tokio::test]
async fn a_message_that_joins_a_paused_run_keeps_the_apis_rules() {
    for case in cases() {
        let stage = case
            .enforce(&[
                call("a", "refund", amount(500)),
                say("It waits."),
                say("Done."),
            ])
            .await;
        let agent = stage.agent();
        for prompt in ["Refund A.", "Any news?"] {
            let (outcome, _) = case
                .drive(stage.runner.run(&agent, prompt).session("s"))
                .await;
            assert!(outcome.unwrap().paused().is_some());
        }
        let pending = stage.runner.pending().await.unwrap().remove(0);
        stage.runner.approve(pending.id, "ann").await.unwrap();
        let (outcome, _) = case
            .drive(stage.runner.resume(&agent, pending.run_id))
            .await;
        assert_eq!(outcome.unwrap().finished().unwrap().output(), "Done.");
        assert_eq!(stage.effects.all(), ["refund A 500"]);
    }
}
