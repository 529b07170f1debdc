//! Answers of the user's own type.

use std::collections::BTreeMap;
use std::fmt::Debug;

use super::*;

#[tool_type]
#[derive(Debug, PartialEq)]
struct Report {
    #[schemars(range(max = 5))]
    stars: u8,
    #[serde(default)]
    tags: Vec<String>,
    note: Option<String>,
}

#[tool_type]
#[derive(Debug, PartialEq)]
enum Step {
    Stop,
    Go { next: Box<Step> },
}

async fn reads_as<T>(text: impl ToString, expected: T)
where
    T: serde::de::DeserializeOwned + schemars::JsonSchema + PartialEq + Debug + Send + 'static,
{
    let (runner, _) = runner().await;
    let agent = named("test", &script().say(text))
        .output::<T>()
        .build()
        .unwrap();
    let run = finish(runner.run(&agent, "go")).await;
    assert_eq!(
        (
            run.output(),
            finish(runner.resume(&agent, run.id())).await.output()
        ),
        (&expected, &expected)
    );
}

#[tokio::test]
async fn any_type_comes_back_from_the_run_and_from_its_journal() {
    let report = || Report {
        stars: 4,
        tags: Vec::new(),
        note: None,
    };
    reads_as(json!({"stars": 4}), report()).await;
    // This is how a strict provider leaves a field out.
    reads_as(json!({"stars": 4.0, "tags": null, "note": null}), report()).await;
    reads_as("\n```json\r\n{\"stars\": 4}\r\n```\n", report()).await;
    reads_as(json!({"answer": [{"stars": 4}]}), vec![report()]).await;
    reads_as(json!({"answer": null}), None::<Report>).await;
    reads_as(json!({"answer": u64::MAX}), u64::MAX).await;
    reads_as(json!({"answer": "hi"}), "hi".to_owned()).await;
    reads_as(
        json!({"answer": {"Go": {"next": "Stop"}}}),
        Step::Go {
            next: Box::new(Step::Stop),
        },
    )
    .await;
    reads_as(json!({"a": 1}), BTreeMap::from([("a".to_owned(), 1)])).await;
}

#[tokio::test]
async fn an_answer_that_does_not_fit_is_sent_back_a_bounded_number_of_times() {
    let (runner, _) = runner().await;
    for wrong in [
        "",
        "Four stars.",
        r#"{"stars": 9}"#,
        r#"{"stars": 4, "stars": 5}"#,
        "[4]",
        r#"{"stars": 4"#,
    ] {
        let model = (0..5).fold(script(), |model, _| model.say(wrong));
        let agent = named("test", &model)
            .output::<Report>()
            .max_retries(2)
            .build()
            .unwrap();
        let error = runner.run(&agent, "go").await.unwrap_err();
        assert!(
            matches!(error.kind(), RunErrorKind::InvalidOutput(_)),
            "{wrong}: {error}"
        );
        assert_eq!((model.requests(), error.messages().len()), (3, 6));
    }
    let model = script().say(json!({"stars": 9})).say(json!({"stars": 5}));
    assert_eq!(
        finish(runner.run(
            &named("test", &model).output::<Report>().build().unwrap(),
            "go"
        ))
        .await
        .output()
        .stars,
        5
    );
    assert!(
        matches!(&model.last_messages()[2], Message::User { text, .. } if text.contains("/stars"))
    );
}

#[tokio::test]
async fn a_typed_answer_with_a_false_claim_is_never_returned() {
    let (runner, _) = runner().await;
    let lie = json!({"answer": {"stars": 1}, "claims": [{"call": "call_1", "path": "$.total", "value": 1}]});
    let agent = named(
        "test",
        &script().call("lookup", find("A")).say(&lie).say(&lie),
    );
    let error = runner
        .run(
            &agent
                .output::<Report>()
                .checked_claims()
                .max_retries(1)
                .build()
                .unwrap(),
            "go",
        )
        .await;
    assert!(matches!(
        error.unwrap_err().kind(),
        RunErrorKind::ClaimsFailed(_)
    ));
}

#[tokio::test]
async fn a_correction_that_quotes_the_model_vouches_for_nothing() {
    let (runner, effects) = runner().await;
    let model = script()
        .call("lookup", find("A"))
        .say(json!({"stars": 1, "EVIL-9": 1}))
        .call("refund", pay("EVIL-9", 5));
    let model = model.say(json!({"stars": 1}));
    finish(runner.run(
        &named("test", &model).output::<Report>().build().unwrap(),
        "go",
    ))
    .await;
    assert!(
        matches!(&model.last_messages()[4], Message::User { text, .. } if text.contains("EVIL-9"))
    );
    assert_eq!(effects.all(), ["lookup A"]);
}

#[tokio::test]
async fn the_type_holds_through_a_handoff_and_a_sub_agent_has_its_own() {
    let (runner, _) = runner().await;
    let counter = named("counter", &script().say(json!({"answer": 3})))
        .output::<u8>()
        .build()
        .unwrap();
    let model = script()
        .call("counter", ask("count"))
        .say("Three.")
        .say(json!({"stars": 3}));
    let critic = named("critic", &model)
        .agent_tool(&counter, "Counts.")
        .build()
        .unwrap();
    let desk = named("desk", &script().call("transfer_to_critic", "{}"))
        .handoff(&critic, "Rates.")
        .output::<Report>();
    assert_eq!(
        finish(runner.run(&desk.build().unwrap(), "go"))
            .await
            .output()
            .stars,
        3
    );
    assert_eq!(model.tool_results()[1], "3");
}
