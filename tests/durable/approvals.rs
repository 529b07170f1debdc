//! An approval is for one call.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use toolgate::PausedRun;
use toolgate::journal::StoreError;
use toolgate::prelude::*;
use toolgate::testing::{ManualClock, ScriptedModel};

use super::service::{Latch, holder};
use super::{DEFER_LARGE, Site, assert_verifies, refunder};
use crate::support::{Effects, agent, lookup, refund};

async fn pause(runner: &Runner, agent: &Agent) -> PausedRun {
    runner
        .run(agent, "Refund me.")
        .actor("carl")
        .await
        .unwrap()
        .paused()
        .unwrap()
}

async fn pause_and_approve(runner: &Runner, agent: &Agent) -> RunId {
    let paused = pause(runner, agent).await;
    runner.approve(paused.pending()[0].id, "ann").await.unwrap();
    paused.id()
}

#[tokio::test]
async fn an_approved_call_runs_once_elsewhere_without_asking_the_model_again() {
    let site = Site::new();
    let order = json!({"order": "A"});
    let calls = [
        ("lookup", order),
        ("refund", json!({"order": "A", "amount": 5})),
        ("refund", json!({"order": "B", "amount": 500})),
    ];
    let model = ScriptedModel::new().calls(calls).say("done");
    let agent = agent(&model, tools![lookup, refund]);
    let paused = pause(&site.runner(DEFER_LARGE).await, &agent).await;
    let [pending] = paused.pending() else {
        panic!("{paused:?}")
    };
    assert_eq!(
        (&*pending.tool, &*pending.args),
        ("refund", &json!({"order": "B", "amount": 500}))
    );
    assert_eq!(
        (&pending.side_effects[..], &pending.unvouched[..]),
        (&["payment".to_owned()][..], &["B".to_owned()][..])
    );
    assert_eq!(
        (pending.reasons[0].text.as_str(), pending.expires_at),
        (
            "It is large.",
            Some(pending.created_at.plus(Duration::from_secs(86_400)))
        )
    );

    let runner = site.runner(DEFER_LARGE).await;
    let id = paused.id().to_string().parse().unwrap();
    let events = runner.store().run(id).await.unwrap().events;
    assert_eq!(
        runner
            .resume(&agent, id)
            .await
            .unwrap()
            .paused()
            .unwrap()
            .pending(),
        paused.pending()
    );
    assert_eq!(
        (
            runner.store().run(id).await.unwrap().events,
            runner.pending().await.unwrap()
        ),
        (events, paused.pending().to_vec())
    );

    runner.approve(pending.id, "ann").await.unwrap();
    for _ in 0..2 {
        assert_eq!(
            runner
                .resume(&agent, id)
                .await
                .unwrap()
                .finished()
                .unwrap()
                .output(),
            "done"
        );
    }
    assert_eq!(
        (site.effects.all(), model.requests()),
        (
            vec![
                "lookup A".into(),
                "refund A 5".into(),
                "refund B 500".into()
            ],
            2
        )
    );
    assert!(runner.pending().await.unwrap().is_empty());
    assert_verifies(&runner).await;
}

#[tokio::test]
async fn the_first_answer_stands_and_a_rejections_note_reaches_the_model() {
    let (site, (agent, model)) = (Site::new(), refunder(&[500]));
    let runner = site.runner(DEFER_LARGE).await;
    let paused = pause(&runner, &agent).await;
    runner
        .reject(paused.pending()[0].id, "ann", "Offer a voucher.")
        .await
        .unwrap();
    assert!(
        matches!(runner.approve(paused.pending()[0].id, "bob").await, Err(StoreError::Answered { answer, .. }) if answer.by == "ann")
    );

    runner
        .resume(&agent, paused.id())
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert!(model.tool_results()[0].contains("Offer a voucher.") && site.effects.all().is_empty());
}

#[tokio::test]
async fn one_approval_does_not_cover_an_identical_call() {
    let (site, (agent, _)) = (Site::new(), refunder(&[500, 500]));
    let runner = site.runner(DEFER_LARGE).await;
    let id = pause_and_approve(&runner, &agent).await;
    assert_eq!(
        runner
            .resume(&agent, id)
            .await
            .unwrap()
            .paused()
            .unwrap()
            .pending()
            .len(),
        1
    );
    assert_eq!(site.effects.all(), ["refund A 500"]);
}

#[tokio::test]
async fn a_later_effect_waits_behind_a_deferred_one() {
    let (site, (agent, _)) = (Site::new(), refunder(&[500, 5]));
    let runner = site.runner(DEFER_LARGE).await;
    let id = pause_and_approve(&runner, &agent).await;
    assert!(site.effects.all().is_empty());
    runner.resume(&agent, id).await.unwrap().finished().unwrap();
    assert_eq!(site.effects.all(), ["refund A 500", "refund A 5"]);
}

#[tokio::test]
async fn a_new_denial_or_a_new_reason_to_defer_stands() {
    for verdict in ["deny", "defer"] {
        let (site, (agent, _)) = (Site::new(), refunder(&[500]));
        let id = pause_and_approve(&site.runner(DEFER_LARGE).await, &agent).await;
        let stricter = site
            .runner(&format!(
                "{DEFER_LARGE}[[rule]]\nname = 'freeze'\nverdict = '{verdict}'"
            ))
            .await;
        let outcome = stricter.resume(&agent, id).await.unwrap();
        assert_eq!(
            outcome
                .paused()
                .map(|paused| paused.pending()[0].reasons.len()),
            (verdict == "defer").then_some(2)
        );
        assert!(site.effects.all().is_empty());
    }
}

/// Refund an order, and charge a fee.
#[function_tool(name = "refund", side_effects = ["payment"])]
async fn changed_refund(
    #[inject] effects: State<Effects>,
    #[destination] order: String,
    amount: f64,
) {
    effects.note(format!("changed {order} {amount}"));
}

#[tokio::test]
async fn an_approval_is_void_for_a_changed_tool() {
    let (site, (original, model)) = (Site::new(), refunder(&[500]));
    let runner = site.runner(DEFER_LARGE).await;
    let id = pause_and_approve(&runner, &original).await;
    assert!(
        runner
            .resume(&agent(&model, tools![changed_refund]), id)
            .await
            .unwrap()
            .paused()
            .is_some()
    );
    assert!(site.effects.all().is_empty());
}

#[tokio::test]
async fn a_question_and_its_approval_both_lapse() {
    let clock = ManualClock::new();
    let site = Site::with_clock(&clock);
    let (agent, model) = refunder(&[500]);
    let runner = site
        .builder(DEFER_LARGE)
        .await
        .approval_ttl(Duration::from_secs(2))
        .build()
        .await
        .unwrap();
    let approved = pause_and_approve(&runner, &agent).await;
    let unanswered = pause(&runner, &agent).await;
    clock.advance(Duration::from_secs(2));

    assert!(runner.pending().await.unwrap().is_empty());
    assert!(
        runner
            .approve(unanswered.pending()[0].id, "ann")
            .await
            .unwrap_err()
            .to_string()
            .contains("expired")
    );
    runner
        .resume(&agent, unanswered.id())
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert!(model.tool_results()[0].contains("in time"));
    assert!(
        runner
            .resume(&agent, approved)
            .await
            .unwrap()
            .paused()
            .is_some()
    );
    assert!(site.effects.all().is_empty());
}

#[tokio::test]
async fn an_approval_lapses_while_its_call_waits_behind_another_effect() {
    let clock = ManualClock::new();
    let site = Site::with_clock(&clock);
    let (agent, _) = holder();
    let latch = Latch::new();
    let runner = site
        .builder("default = 'defer'")
        .await
        .approval_ttl(Duration::from_secs(2))
        .state(latch.clone());
    let runner = runner.build().await.unwrap();
    let paused = pause(&runner, &agent).await;
    for call in paused.pending() {
        runner.approve(call.id, "ann").await.unwrap();
    }
    let run = tokio::spawn(runner.resume(&agent, paused.id()).into_future());
    latch.until_started().await;
    clock.advance(Duration::from_secs(2));
    latch.release();

    assert!(run.await.unwrap().unwrap().paused().is_some());
    assert_eq!(site.effects.all(), ["held"]);
}

#[tokio::test]
async fn an_approval_written_into_the_store_does_not_repeat_an_unknown_outcome() {
    #[function_tool(side_effects = ["write"], timeout = "20ms")]
    async fn hang(#[inject] effects: State<Effects>) {
        effects.note("began");
        std::future::pending().await
    }
    let site = Site::new();
    let agent = agent(
        &ScriptedModel::new().call("hang", json!({})).say("done"),
        tools![hang],
    );
    let runner = site.runner(DEFER_LARGE).await;
    let id = pause(&runner, &agent).await.id();
    let database = rusqlite::Connection::open(site.database()).unwrap();
    database
        .execute(
            "UPDATE toolgate_approvals SET answer = ?1",
            [json!(Answer::approve("eve")).to_string()],
        )
        .unwrap();

    let resumed = runner.resume(&agent, id).await;
    assert_eq!(site.effects.all(), ["began"]);
    assert!(resumed.unwrap().paused().is_some());
}

#[tokio::test]
async fn a_policy_can_forbid_approving_ones_own_run() {
    let (site, (agent, _), strict) = (
        Site::new(),
        refunder(&[500]),
        format!("forbid_self_approval = true\n{DEFER_LARGE}"),
    );
    let lax = site.runner(DEFER_LARGE).await;
    let strict = site.runner(&strict).await;
    let paused = pause(&strict, &agent).await;
    assert!(
        lax.approve(paused.pending()[0].id, " Carl")
            .await
            .unwrap_err()
            .to_string()
            .contains("own run")
    );

    let earlier = pause(&lax, &agent).await;
    lax.approve(earlier.pending()[0].id, "carl").await.unwrap();
    assert!(
        strict
            .resume(&agent, earlier.id())
            .await
            .unwrap()
            .paused()
            .is_some()
    );
    assert!(site.effects.all().is_empty());

    strict.approve(paused.pending()[0].id, "ann").await.unwrap();
    strict
        .resume(&agent, paused.id())
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert_eq!(site.effects.all(), ["refund A 500"]);
}

#[tokio::test]
async fn a_run_resumes_only_under_a_policy_file_its_own_agent_and_its_own_actor() {
    let (site, (agent, model)) = (Site::new(), refunder(&[500]));
    let runner = site.runner(DEFER_LARGE).await;
    let id = pause_and_approve(&runner, &agent).await;
    let builtin = site
        .builder("")
        .await
        .policy(Policy::builtin())
        .build()
        .await
        .unwrap();
    let other = Agent::builder("other")
        .model(model)
        .tools(tools![refund])
        .build()
        .unwrap();

    assert!(
        builtin
            .resume(&agent, id)
            .await
            .unwrap_err()
            .to_string()
            .contains("TOOLGATE_POLICY")
    );
    assert!(
        runner
            .resume(&other, id)
            .await
            .unwrap_err()
            .to_string()
            .contains("`other`")
    );
    assert!(
        runner
            .resume(&agent, id)
            .actor("eve")
            .await
            .unwrap_err()
            .to_string()
            .contains("another actor")
    );
    assert!(site.effects.all().is_empty());
    runner.resume(&agent, id).await.unwrap().finished().unwrap();
}

#[tokio::test]
async fn an_approver_answers_without_a_pause_and_may_leave_a_call_for_later() {
    let (site, (agent, _), told) = (
        Site::new(),
        refunder(&[200, 300, 400]),
        Arc::new(Mutex::new(Vec::new())),
    );
    let approver = |call: &PendingCall| match call.args["amount"].as_u64()? {
        200 => Some(Answer::approve("ann")),
        300 => Some(Answer::reject("ann")),
        _ => None,
    };
    let noted = told.clone();
    let runner = site
        .builder(DEFER_LARGE)
        .await
        .approver(approver)
        .on_pending(move |call| noted.lock().unwrap().push(call.clone()));
    let paused = pause(&runner.build().await.unwrap(), &agent).await;
    assert_eq!(
        (site.effects.all(), &paused.pending()[0].args["amount"]),
        (vec!["refund A 200".into()], &json!(400))
    );
    assert_eq!(*told.lock().unwrap(), paused.pending());
}

#[tokio::test]
async fn a_paused_run_that_was_edited_is_not_resumed() {
    let (site, (agent, _)) = (Site::new(), refunder(&[500]));
    let runner = site.runner(DEFER_LARGE).await;
    let id = pause_and_approve(&runner, &agent).await;
    let database = rusqlite::Connection::open(site.database()).unwrap();
    database
        .execute_batch("UPDATE toolgate_events SET body = replace(body, ':500', ':900')")
        .unwrap();
    assert!(matches!(
        runner.resume(&agent, id).await.unwrap_err().kind(),
        RunErrorKind::Store(StoreError::Tampered { .. })
    ));
    assert!(site.effects.all().is_empty());
}
