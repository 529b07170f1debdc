//! What holds on all three APIs, plain and streamed.

use toolgate::model::ModelError;
use toolgate::prelude::*;
use toolgate::record::Usage;

use super::stage::{amount, cases, model_error, order};
use super::wire::{Api, Ending, Turn, call, say};
use crate::support::{lookup, refund};

#[tool_type]
#[derive(Debug, PartialEq)]
pub(super) struct Total {
    pub(super) total: u32,
}

#[tokio::test]
async fn calls_pass_the_gate_and_each_gets_one_result_in_order() {
    for case in cases() {
        let calls = call("a", "refund", amount(5))
            .and("b", "refund", amount(5000))
            .and("c", "lookup", order("é"));
        let stage = case
            .play(&[
                Turn {
                    text: "On it. ".into(),
                    ..calls
                },
                say("Done ✓"),
            ])
            .await;
        let (outcome, streamed) = case.drive(stage.runner.run(&stage.agent(), "go")).await;
        let run = outcome.unwrap().finished().unwrap();

        assert_eq!((run.output().as_str(), run.turns()), ("Done ✓", 2));
        let usage = Usage {
            input_tokens: 20,
            output_tokens: 10,
            cached_tokens: 10,
            cache_write_tokens: 6,
            reasoning_tokens: 2,
        };
        assert_eq!(run.usage(), usage);
        assert_eq!(streamed, if case.streamed { "On it. Done ✓" } else { "" });
        assert_eq!(stage.effects.all(), ["refund A 5", "lookup é"]);
        let (ids, results): (Vec<_>, Vec<_>) = stage.results(1).into_iter().unzip();
        assert_eq!(ids, ["a", "b", "c"]);
        assert!(results[1].starts_with("DENY"), "{results:?}");
        assert_eq!(
            [&results[0], &results[2]],
            ["refunded 5", r#"{"order":"é","total":120}"#]
        );
        assert_eq!(
            stage.body(0).get("stream"),
            case.streamed.then_some(&json!(true))
        );
    }
}

#[tokio::test]
async fn reasoning_and_opaque_fields_are_echoed_unchanged_also_after_a_resume_and_in_a_session() {
    for case in cases() {
        let turns = [
            Turn {
                text: "Looking.".into(),
                ..call("a", "lookup", order("A"))
            }
            .reasoned("c2lnLTE="),
            call("b", "refund", amount(500)).reasoned("c2lnLTI="),
            say("Done.").reasoned("c2lnLTM="),
        ];
        let stage = case.play(&turns).await;
        let paused = case
            .drive(stage.runner.run(&stage.agent(), "go").session("s"))
            .await
            .0
            .unwrap()
            .paused()
            .unwrap();
        stage
            .runner
            .approve(paused.pending()[0].id, "ann")
            .await
            .unwrap();
        case.drive(stage.runner.resume(&stage.agent(), paused.id()))
            .await
            .0
            .unwrap()
            .finished()
            .unwrap();
        case.drive(stage.runner.run(&stage.agent(), "thanks").session("s"))
            .await
            .0
            .unwrap()
            .finished()
            .unwrap();

        assert_eq!(stage.effects.all(), ["lookup A", "refund A 500"]);
        for (at, turn) in turns.iter().enumerate() {
            let before = stage.conversation(at);
            let after = stage.conversation(at + 1);
            assert!(
                after.starts_with(&[before, case.api.items(turn)].concat()),
                "turn {at}: {after:#?}"
            );
        }
    }
}

#[tokio::test]
async fn a_fallback_takes_over_and_gets_no_opaque_field_of_the_first_model() {
    for case in cases() {
        for api in Api::ALL {
            let first = case.wire(&call("a", "lookup", order("A")).reasoned("c2lnLTE="));
            let stage = case
                .serve([first, super::wire::Wire::json(503, "down")])
                .await;
            let spare = super::stage::Case { api, ..case }
                .play(&[say("spare")])
                .await;
            let agent = match api {
                Api::Chat => stage
                    .builder()
                    .fallback(ChatCompletions::new(&spare.url, "m").unwrap()),
                Api::Responses => stage
                    .builder()
                    .fallback(Responses::new(&spare.url, "m").unwrap()),
                Api::Anthropic => stage
                    .builder()
                    .fallback(Anthropic::new(&spare.url, "m").unwrap()),
            };
            assert_eq!(
                stage
                    .finish(&agent.build().unwrap(), "go")
                    .await
                    .unwrap()
                    .output(),
                "spare"
            );
            assert_eq!(
                (spare.calls(0), spare.results(0).len()),
                (vec![("a".into(), order("A"))], 1)
            );
            assert!(!spare.body(0).to_string().contains("c2lnLTE="), "{api:?}");
            assert_eq!(stage.effects.all(), ["lookup A"]);
        }
    }
}

#[tokio::test]
async fn anthropic_gets_no_thinking_back_once_what_came_before_it_has_changed() {
    for case in cases().filter(|case| case.api == Api::Anthropic) {
        let stage = case
            .play(&[
                call("a", "transfer_to_other", "{}").reasoned("c2lnLTE="),
                say("Hello."),
            ])
            .await;
        let other = Agent::builder("other")
            .instructions("Be brief.")
            .model(Anthropic::new(&stage.url, "m").unwrap());
        let agent = stage
            .builder()
            .handoff(&other.build().unwrap(), "Another.")
            .build()
            .unwrap();
        stage.finish(&agent, "go").await.unwrap();
        assert_eq!(
            (
                stage.calls(1).len(),
                stage.body(1).to_string().contains("c2lnLTE=")
            ),
            (1, false)
        );

        let stage = case.play(&[say("Hello.").reasoned("c2lnLTE=")]).await;
        let agent = stage.builder().max_history(2).build().unwrap();
        for prompt in ["one", "two", "three"] {
            case.drive(stage.runner.run(&agent, prompt).session("s"))
                .await
                .0
                .unwrap()
                .finished()
                .unwrap();
        }
        assert_eq!(
            [1, 2].map(|request| stage.body(request).to_string().contains("c2lnLTE=")),
            [true, false]
        );
    }
}

#[tokio::test]
async fn a_turn_that_was_cut_off_runs_nothing_and_goes_to_no_fallback() {
    for case in cases() {
        let whole = call("a", "refund", amount(5));
        for turn in [
            whole.clone(),
            whole.and("b", "refund", r#"{"order":"A","amount":5"#),
            say("Half"),
            say(""),
        ] {
            let stage = case.play(&[turn.ending(Ending::Cut)]).await;
            let spare = toolgate::testing::ScriptedModel::new().say("spare");
            let error = stage
                .finish(&stage.builder().fallback(spare).build().unwrap(), "go")
                .await
                .unwrap_err();
            assert!(
                matches!(model_error(&error), ModelError::Truncated(_)),
                "{error}"
            );
            assert!(stage.effects.all().is_empty() && error.is_resumable());
        }
    }
}

#[tokio::test]
async fn a_refusal_is_reported_as_one_and_not_as_invalid_output() {
    for case in cases() {
        let stage = case
            .play(&[say("I will not.")
                .and("a", "refund", amount(5))
                .ending(Ending::Refused)])
            .await;
        let error = stage
            .finish(&stage.builder().output::<Total>().build().unwrap(), "go")
            .await
            .unwrap_err();
        assert!(
            matches!(model_error(&error), ModelError::Refused(why) if why == "I will not."),
            "{error}"
        );
        assert_eq!(
            (stage.server.requests().len(), stage.effects.all().len()),
            (1, 0)
        );
    }
}

#[tokio::test]
async fn typed_output_follows_tools_and_is_asked_for_again_if_it_does_not_fit() {
    for case in cases() {
        let stage = case
            .play(&[
                call("a", "lookup", order("A")),
                say("It is 120."),
                say(r#"{"total":120}"#),
            ])
            .await;
        let run = stage
            .finish(&stage.builder().output::<Total>().build().unwrap(), "go")
            .await
            .unwrap();
        assert_eq!(
            (run.into_output(), stage.effects.all().len()),
            (Total { total: 120 }, 1)
        );

        let schema = match case.api {
            Api::Chat => "/response_format/json_schema/schema/required",
            Api::Responses => "/text/format/schema/required",
            Api::Anthropic => "/output_config/format/schema/required",
        };
        let first = stage.body(0);
        let last = stage.body(2);
        assert_eq!(last.pointer(schema), Some(&json!(["total"])));
        // Servers of Chat Completions make no calls beside a format, so no request there has both.
        let beside_tools = case.api != Api::Chat;
        assert_eq!(
            (first.pointer(schema).is_some(), last.get("tools").is_some()),
            (beside_tools, beside_tools)
        );
        assert!(
            stage
                .conversation(2)
                .last()
                .unwrap()
                .to_string()
                .contains("does not fit")
        );
    }
}

#[tokio::test]
async fn claims_are_checked_by_the_runners_id_or_the_models() {
    let answer = |call, total| {
        say(
            json!({"answer": {"total": total}, "claims": [{"call": call, "path": "$.total", "value": total}]}),
        )
    };
    for case in cases() {
        // Text that must be checked is of no use in pieces, so a streamed run asks for whole turns too.
        let turns = [
            call("a", "lookup", order("A")),
            answer("call_1", 99),
            answer("a", 120),
        ];
        let stage = case
            .serve(turns.map(|turn| super::wire::Wire::json(200, case.api.body(&turn))))
            .await;
        let agent = stage
            .builder()
            .output::<Total>()
            .checked_claims()
            .build()
            .unwrap();
        let run = stage.finish(&agent, "go").await.unwrap();
        assert_eq!(
            (run.output().total, run.evaluation().unwrap().outcome),
            (120, ClaimOutcome::Pass)
        );
        assert!(
            stage.results(1)[0].1.starts_with("[call_1] ") && stage.body(0).get("stream").is_none()
        );
    }
}

#[tokio::test]
async fn the_models_url_goes_through_the_endpoint_index() {
    for case in cases() {
        let stage = case.play(&[say("hi")]).await;
        let agent = stage.agent();
        let managed = toolgate::testing::runner().managed_endpoints(true);
        let managed = managed.state(stage.effects.clone()).build().await.unwrap();
        let error = case.drive(managed.run(&agent, "go")).await.0.unwrap_err();
        assert!(
            matches!(model_error(&error), ModelError::Http(error) if error.is_blocked()),
            "{error}"
        );
        assert_eq!(stage.server.connections(), 0);

        stage.finish(&agent, "go").await.unwrap();
        let endpoint = format!(
            "POST {}{}",
            stage.server.url,
            stage.server.requests()[0].uri
        );
        stage
            .runner
            .store()
            .revoke_endpoint(&endpoint.parse().unwrap())
            .await
            .unwrap();
        let restarted = toolgate::testing::runner()
            .store(stage.runner.store().clone())
            .state(stage.effects.clone());
        let error = case
            .drive(restarted.build().await.unwrap().run(&agent, "go"))
            .await
            .0
            .unwrap_err();
        assert!(
            error.to_string().starts_with("BLOCKED: endpoint"),
            "{error}"
        );
        assert_eq!(stage.server.requests().len(), 1);
    }
}

#[tokio::test]
async fn a_redirect_takes_neither_the_conversation_nor_the_key_elsewhere() {
    for case in cases() {
        let elsewhere = case.play(&[say("hi")]).await;
        let stage = case
            .serve([super::wire::Wire::json(307, "").header("location", &elsewhere.url)])
            .await;
        assert!(matches!(
            model_error(&stage.run().await.unwrap_err()),
            ModelError::Http(_)
        ));
        assert_eq!(elsewhere.server.connections(), 0);
    }
}

#[tokio::test]
async fn the_key_stays_out_of_errors_and_the_journal_when_a_server_repeats_it() {
    const KEY: &str = "sk-test-0123456789abcdef";
    for case in cases() {
        let refused =
            super::wire::Wire::json(401, json!({"error": {"message": format!("bad key {KEY}")}}));
        // A stream has the key in two pieces.
        let stage = case
            .serve([
                refused,
                case.wire(&call("a", "lookup", order(KEY))),
                case.wire(&say(KEY)),
            ])
            .await;
        let agent = builder!(case.api, &stage.url, |model| model.api_key(KEY))
            .tools(tools![lookup, refund]);
        let agent = agent.build().unwrap();
        let error = stage.finish(&agent, "go").await.unwrap_err();
        let run = case
            .drive(stage.runner.resume(&agent, error.run_id().unwrap()))
            .await
            .0
            .unwrap();

        let mut journal = Vec::new();
        stage
            .runner
            .store()
            .read_run(run.id())
            .await
            .unwrap()
            .export(&mut journal)
            .unwrap();
        let everything = format!(
            "{error:?} {run:?} {agent:?} {}",
            String::from_utf8(journal).unwrap()
        );
        assert!(everything.contains("bad key [REDACTED]"), "{everything}");
        assert!(
            ![&KEY[..8], &KEY[KEY.len() - 8..]]
                .iter()
                .any(|piece| everything.contains(piece)),
            "{everything}"
        );
    }
}
