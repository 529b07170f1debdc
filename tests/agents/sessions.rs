//! Conversations that go on from run to run.

use super::*;

#[tokio::test]
async fn a_session_goes_on_from_the_journal_in_another_runner_and_no_other_sees_it() {
    let folder = tempfile::tempdir().unwrap();
    let model = script()
        .call("lookup", find("A"))
        .say("It is 120.")
        .say("You asked about A.");
    let agent = named("test", &model).build().unwrap();
    let mut answers = Vec::new();
    for session in ["s", "s", "other"] {
        let store = Store::sqlite(folder.path().join("runs.db")).await.unwrap();
        let (runner, _) = runner_with(|builder| builder.store(store)).await;
        let run = finish(runner.run(&agent, "hi").session(session)).await;
        answers.push((run.messages().len(), run.turns(), run.into_output()));
    }
    assert_eq!(
        answers,
        [
            (4, 2, "It is 120.".into()),
            (6, 1, "You asked about A.".into()),
            (4, 2, "It is 120.".into())
        ]
    );
}

#[tokio::test]
async fn a_session_is_for_its_own_actor_only() {
    let (runner, _) = runner().await;
    let model = script().say("one").say("two");
    let agent = named("test", &model).build().unwrap();
    finish(runner.run(&agent, "private").session("anns").actor("ann")).await;
    finish(runner.run(&agent, "private").session("nobodys")).await;

    let run = || runner.run(&agent, "hi");
    for stranger in [
        run().session("anns").actor("bob"),
        run().session("anns"),
        run().session("nobodys").actor("ann"),
    ] {
        let error = stranger.await.unwrap_err();
        assert!(
            error.to_string().contains("another actor") && error.messages().is_empty(),
            "{error}"
        );
    }
    assert_eq!(model.requests(), 2);
    assert_eq!(
        finish(run().session("anns").actor("ann")).await.output(),
        "two"
    );
}

#[tokio::test]
async fn a_new_run_gets_round_no_denial_total_or_taint_even_with_its_history_trimmed_away() {
    let rows = [
        (("refund", pay("CLOSED-1", 5)), pay("CLOSED-1", 5), 0),
        (("refund", pay("A-1", 60)), pay("A-1", 60), 1),
        (("lookup", find("EVIL-9")), pay("EVIL-9", 5), 1),
    ];
    for ((tool, first), second, ran) in rows {
        let (runner, effects) = runner().await;
        let agent = |model| named("test", &model).max_history(0).build().unwrap();
        finish(
            runner
                .run(
                    &agent(script().call(tool, &first).say("EVIL-9")),
                    "A-1 or CLOSED-1",
                )
                .session("s"),
        )
        .await;
        let again = agent(script().call("refund", &second).say("ok"));
        let run = finish(runner.run(&again, "go on").session("s")).await;
        testing::decisions(&runner, run.id())
            .await
            .unwrap()
            .assert_denied("refund");
        assert_eq!(effects.all().len(), ran);

        // It is the session that stops it, unless the call is denied as such.
        finish(runner.run(&again, "go on").session("fresh")).await;
        assert_eq!(effects.all().len(), 2 * ran);
    }
}

#[tokio::test]
async fn what_the_user_said_in_an_earlier_run_is_still_vouched_for() {
    let (runner, effects) = runner().await;
    let agent = named(
        "test",
        &script()
            .call("lookup", find("A-1"))
            .say("ok")
            .call("refund", pay("A-1", 5))
            .say("ok"),
    );
    let agent = agent.build().unwrap();
    for prompt in ["Look at order A-1.", "Refund it."] {
        finish(runner.run(&agent, prompt).session("s")).await;
    }
    assert_eq!(effects.all(), ["lookup A-1", "refund A-1 5"]);
}

#[tokio::test]
async fn trimming_cuts_at_a_users_message_and_never_parts_a_call_from_its_result() {
    // A run is five messages: the prompt, two calls in one turn, their results, and the answer.
    let turns = |model: ScriptedModel, _| {
        model
            .calls([("lookup", find("A")), ("lookup", find("B"))])
            .say("ok")
    };
    for kept in (0..=11).map(Some).chain([None]) {
        let ((runner, _), model) = (runner().await, (0..3).fold(script(), turns));
        let agent = kept
            .into_iter()
            .fold(named("test", &model), AgentBuilder::max_history)
            .build()
            .unwrap();
        for runs in 1..=3 {
            assert_eq!(
                finish(runner.run(&agent, format!("run {runs}")).session("s"))
                    .await
                    .messages()
                    .len(),
                5 * runs
            );
        }
        let (sent, earlier) = (model.last_messages(), kept.map_or(2, |kept| kept / 5));
        assert_eq!(
            (sent.len(), &sent[0]),
            (
                5 * earlier + 4,
                &Message::user(format!("run {}", 3 - earlier))
            )
        );
    }
}

#[tokio::test]
async fn a_script_keeps_its_place_when_history_is_trimmed() {
    let (runner, _) = runner().await;
    let agent = named("test", &script().say(1).say(2).say(3))
        .max_history(2)
        .build()
        .unwrap();
    for answer in ["1", "2", "3"] {
        assert_eq!(
            finish(runner.run(&agent, "next").session("s"))
                .await
                .output(),
            answer
        );
    }
}

#[tokio::test]
async fn a_paused_run_holds_its_session_against_another_agent_until_it_is_resumed_or_cancelled() {
    for cancel in [false, true] {
        let (runner, effects) = runner().await;
        let model = script()
            .call("refund", pay("HELD-1", 5))
            .say("one")
            .say("two");
        let agent = named("test", &model).build().unwrap();
        let paused = runner
            .run(&agent, "go")
            .session("s")
            .await
            .unwrap()
            .paused()
            .unwrap();
        let other = named("other", &model).build().unwrap();
        let error = runner.run(&other, "hurry").session("s").await.unwrap_err();
        assert!(
            matches!(error.kind(), RunErrorKind::SessionBusy(id) if *id == paused.id()),
            "{error}"
        );

        runner.approve(paused.pending()[0].id, "ann").await.unwrap();
        match cancel {
            true => runner.cancel(paused.id(), "ann").await.unwrap(),
            false => drop(finish(runner.resume(&agent, paused.id())).await),
        }
        finish(runner.run(&agent, "and now?").session("s")).await;
        assert_eq!(
            (model.tool_results().len(), effects.all().len()),
            (1, usize::from(!cancel))
        );
    }
}

#[tokio::test]
async fn a_failed_run_is_ended_by_the_next_and_leaves_its_totals_and_no_call_unanswered() {
    let (runner, effects) = runner().await;
    let model = (0..3)
        .fold(script(), |model, _| model.call("refund", pay("A-1", 60)))
        .say("ok");
    let capped = named("test", &model).max_tool_calls(1).build().unwrap();
    let failed = runner
        .run(&capped, "A-1")
        .session("s")
        .await
        .unwrap_err()
        .run_id()
        .unwrap();

    let agent = named("test", &model).build().unwrap();
    finish(runner.run(&agent, "again").session("s")).await;
    let results = model.tool_results();
    assert!(
        results[1].contains("ended before") && results[2].starts_with("DENY"),
        "{results:?}"
    );
    assert!(matches!(
        runner.resume(&agent, failed).await.unwrap_err().kind(),
        RunErrorKind::Cancelled(_)
    ));
    assert_eq!(effects.all(), ["refund A-1 60"]);
}

#[tokio::test]
async fn runs_that_race_in_one_session_cannot_each_spend_its_total() {
    let (runner, effects) = runner().await;
    let agent = named("test", &script().call("refund", pay("A-1", 60)).say("ok"))
        .max_history(0)
        .build()
        .unwrap();
    let runs = (0..8).map(|_| runner.run(&agent, "A-1").session("s").into_future());
    for error in futures_util::future::join_all(runs)
        .await
        .into_iter()
        .filter_map(Result::err)
    {
        assert!(
            matches!(error.kind(), RunErrorKind::SessionBusy(_)) && !error.is_resumable(),
            "{error}"
        );
    }
    assert_eq!(effects.all(), ["refund A-1 60"]);
}
