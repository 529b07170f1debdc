//! Who may approve, how many must, and what they may change.

use std::time::Duration;

use toolgate::journal::StoreError;
use toolgate::prelude::*;
use toolgate::record::KnownBy;
use toolgate::testing::{ManualClock, ScriptedModel};
use toolgate::{Tool, ToolSpec};

use super::{Site, on_every_store, refunder, refunds};
use crate::support::{agent, refund};

on_every_store!(a_quorum_takes_distinct_people_of_the_group_and_never_the_actor);

pub(super) const FINANCE: &str = r#"
default = "allow"

[[rule]]
name = "large"
tools = ["refund"]
when = "args.amount > 100"
verdict = "defer"
approvers = '"finance" in approver.groups'
editable = ["amount"]
remember = "session"

[[rule]]
name = "huge"
tools = ["refund"]
when = "args.amount > 1000"
verdict = "defer"
approvers = '"finance" in approver.groups'
quorum = 2
ttl = "2h"
"#;

pub(super) fn by_finance(name: &str) -> Answer {
    Answer::approve(name).groups(["finance"])
}

/// A run for `Émile` that waits.
struct Waiting {
    runner: Runner,
    agent: Agent,
    call: PendingCall,
}

impl Waiting {
    async fn new(site: &Site, policy: &str, amount: u32) -> Self {
        Self::of(site.runner_with(policy).await, refunder(amount)).await
    }

    async fn of(runner: Runner, agent: Agent) -> Self {
        let run = runner.run(&agent, "go").actor("Émile").session("chat");
        let call = run.await.unwrap().paused().unwrap().pending()[0].clone();
        Self {
            runner,
            agent,
            call,
        }
    }

    async fn give(&self, answer: Answer) {
        self.runner.answer(self.call.id, answer).await.unwrap();
    }

    async fn refusal(&self, answer: Answer) -> String {
        self.runner
            .answer(self.call.id, answer)
            .await
            .unwrap_err()
            .to_string()
    }

    /// Resumes it, and says whether it has finished.
    async fn goes_on(&mut self) -> bool {
        match self
            .runner
            .resume(&self.agent, self.call.run_id)
            .await
            .unwrap()
        {
            Outcome::Finished(_) => true,
            Outcome::Paused(paused) => {
                self.call = paused.pending()[0].clone();
                false
            }
        }
    }
}

#[track_caller]
fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "no {words:?} in {text:?}");
}

async fn a_quorum_takes_distinct_people_of_the_group_and_never_the_actor(site: Site) {
    let mut run = Waiting::new(&site, FINANCE, 5000).await;
    let id = run.call.id;
    assert_says(
        &run.refusal(Answer::approve("ivy")).await,
        "\"finance\" in approver.groups",
    );
    assert_says(&run.refusal(Answer::reject("ivy")).await, "may not answer");
    assert_says(
        &run.refusal(by_finance("e\u{301}mile")).await,
        "their own run",
    );
    assert_says(
        &run.refusal(by_finance("ann").known_by(KnownBy::TypedName))
            .await,
        "with your token",
    );

    run.give(by_finance("Sean O'Brien")).await;
    assert_says(
        &run.refusal(by_finance(" SEAN O'BRIEN")).await,
        "approved it already",
    );
    assert!(!run.goes_on().await);
    assert_eq!((run.call.id, refunds(&site)), (id, 0));

    run.give(by_finance("auth0|123")).await;
    let late = run
        .runner
        .answer(id, Answer::reject("ann").groups(["finance"]))
        .await;
    assert!(matches!(late, Err(StoreError::Answered { .. })), "{late:?}");
    assert!(run.goes_on().await);
    assert_eq!(refunds(&site), 1);

    let [record] = &site.store.answered(Default::default()).await.unwrap()[..] else {
        panic!("one answered question")
    };
    assert_eq!(record.approvals[0].by, "Sean O'Brien");
    assert_eq!(
        record.answer.as_ref().unwrap().known_by,
        KnownBy::Application
    );
    assert!(site.audit(None).await.is_intact());
}

#[tokio::test]
async fn one_rejection_ends_it() {
    let site = Site::memory();
    let mut run = Waiting::new(&site, FINANCE, 5000).await;
    run.give(by_finance("ann")).await;
    run.give(Answer::reject("bob").groups(["finance"])).await;
    assert_says(
        &run.refusal(by_finance("cy")).await,
        "already rejected by bob",
    );
    assert!(run.goes_on().await);
    assert_eq!(refunds(&site), 0);
}

#[tokio::test]
async fn every_rule_that_defers_must_be_satisfied() {
    let policy = format!(
        "{FINANCE}[[rule]]\ntools = ['refund']\nverdict = 'defer'\napprovers = 'approver.id in [\"ZOË\"] && args.order == \"A\"'"
    );
    let site = Site::memory();
    let mut run = Waiting::new(&site, &policy, 500).await;
    run.give(by_finance("ann")).await;
    run.give(by_finance("bob")).await;
    assert!(!run.goes_on().await);
    run.give(Answer::approve("zoë")).await;
    assert!(run.goes_on().await);
    assert_eq!(refunds(&site), 1);
}

#[tokio::test]
async fn a_rule_that_is_tightened_meanwhile_asks_for_the_rest() {
    let site = Site::memory();
    let mut run = Waiting::new(&site, FINANCE, 500).await;
    run.give(by_finance("ann")).await;
    run.runner = site
        .runner_with(&FINANCE.replace("editable =", "quorum = 2\neditable ="))
        .await;
    assert!(!run.goes_on().await);
    assert_says(&run.call.questions[0], "a rule needs more approvals");
    assert_says(&run.refusal(by_finance("Ann")).await, "approved it already");
    run.give(by_finance("bob")).await;
    assert!(run.goes_on().await);
    assert_eq!(refunds(&site), 1);
}

#[tokio::test]
async fn an_edited_call_is_validated_and_the_model_is_told_what_ran() {
    let site = Site::memory();
    let model = ScriptedModel::new()
        .call("refund", json!({"order": "A", "amount": 5000}))
        .say("done");
    let mut run = Waiting::of(
        site.runner_with(FINANCE).await,
        agent(&model, tools![refund]),
    )
    .await;
    assert_says(
        &run.refusal(by_finance("ann").args(json!({"order": "B"})))
            .await,
        "they may edit amount",
    );
    assert_says(
        &run.refusal(by_finance("ann").args(json!({"amount": "less"})))
            .await,
        "not valid",
    );
    assert_says(
        &run.refusal(by_finance("ann").args(json!([900]))).await,
        "an object",
    );

    run.give(by_finance("ann").args(json!({"order": "A", "amount": 900})))
        .await;
    assert!(run.goes_on().await);
    assert_eq!(site.effects.all(), ["refund A 900"]);
    let told: Value = serde_json::from_str(&model.tool_results()[0]).unwrap();
    assert_eq!(
        json!([told["edit"]["arguments"]["amount"], told["result"]]),
        json!([900, "refunded 900"])
    );
}

#[tokio::test]
async fn an_edit_is_judged_afresh_and_earlier_approvals_do_not_count() {
    let site = Site::memory();
    let mut run = Waiting::new(&site, FINANCE, 5000).await;
    run.give(by_finance("ann")).await;
    run.give(by_finance("bob").args(json!({"amount": 4000})))
        .await;
    assert!(!run.goes_on().await);
    assert_eq!(run.call.args["amount"], 4000);
    assert_eq!(run.call.requirements[0].approved_by, ["bob"]);
    run.give(by_finance("ann")).await;
    assert!(run.goes_on().await);
    assert_eq!(site.effects.all(), ["lookup A", "refund A 4000"]);

    // Nobody has seen the reason that the larger amount has.
    let site = Site::memory();
    let mut run = Waiting::new(&site, FINANCE, 500).await;
    run.give(by_finance("ann").args(json!({"amount": 5000})))
        .await;
    assert!(!run.goes_on().await);
    assert_says(&run.call.questions[0], "a new reason");
    assert_eq!(run.call.requirements[0].missing(&[]), 2);
    run.give(by_finance("bob")).await;
    run.give(by_finance("ann")).await;
    assert!(run.goes_on().await);

    let site = Site::memory();
    let policy = format!(
        "{FINANCE}[[rule]]\ntools = ['refund']\nwhen = 'args.amount < 0'\nverdict = 'deny'"
    );
    let mut run = Waiting::new(&site, &policy, 500).await;
    run.give(by_finance("ann").args(json!({"amount": -5})))
        .await;
    assert!(run.goes_on().await);
    assert_eq!(refunds(&site), 0);
}

#[tokio::test]
async fn a_caller_who_repeats_the_first_call_gets_the_edited_one_once() {
    let site = Site::memory();
    let runner = site.runner_with(FINANCE).await;
    let session = runner
        .guard()
        .session("chat")
        .tools(tools![refund])
        .await
        .unwrap();
    let ask = async || {
        session
            .admit_with_id("one", "refund", json!({"order": "A", "amount": 500}))
            .await
            .unwrap()
    };
    let Admission::Waiting(pending) = ask().await else {
        panic!("it must wait")
    };
    runner
        .answer(pending.id, by_finance("ann").args(json!({"amount": 200})))
        .await
        .unwrap();

    let Admission::Permitted(permit) = ask().await else {
        panic!("it must run")
    };
    assert_eq!(permit.args()["amount"], 200);
    permit.finish("done").await.unwrap();
    assert!(matches!(ask().await, Admission::Denied(_)));
}

#[tokio::test]
async fn a_remembered_approval_covers_that_rule_tool_and_destination_in_that_session() {
    let site = Site::memory();
    let mut run = Waiting::new(&site, FINANCE, 500).await;
    run.give(by_finance("ann").remember()).await;
    assert!(run.goes_on().await);

    let runs_unasked = async |session: &str, order: &str, amount: u32| {
        // A session's script goes on after the turns of its first run.
        let turns = if session == "chat" {
            site.store.runs(Default::default()).await.unwrap().len()
        } else {
            0
        };
        let padding =
            (0..[0, 3, 5, 6, 7][turns.min(4)]).fold(ScriptedModel::new(), |model, _| model.say(""));
        let model = padding
            .call("refund", json!({"order": order, "amount": amount}))
            .say("done");
        let agent = agent(&model, tools![refund]);
        let outcome = run
            .runner
            .run(&agent, "go")
            .actor("Émile")
            .session(session)
            .await
            .unwrap();
        let id = outcome.id();
        let is_finished = outcome.finished().is_ok();
        if !is_finished {
            run.runner.cancel(id, "the test").await.unwrap();
        }
        is_finished
    };
    assert!(runs_unasked("chat", "A", 700).await);
    assert!(!runs_unasked("chat", "B", 700).await);
    assert!(!runs_unasked("chat", "A", 7000).await);
    assert!(!runs_unasked("another", "A", 700).await);
    assert_eq!(refunds(&site), 2);

    let site = Site::memory();
    let run = Waiting::new(&site, &FINANCE.replace("remember = \"session\"", ""), 500).await;
    assert_says(
        &run.refusal(by_finance("ann").remember()).await,
        "none of its rules has `remember`",
    );
}

#[tokio::test]
async fn a_rules_ttl_ends_the_question_and_its_approvals() {
    let clock = ManualClock::new();
    let site = Site::of(Store::memory().unwrap().with_clock(clock.clone()));
    let mut run = Waiting::new(&site, FINANCE, 5000).await;
    run.give(by_finance("ann")).await;
    clock.advance(Duration::from_secs(2 * 3600));
    assert_says(&run.refusal(by_finance("bob")).await, "expired");
    assert!(run.goes_on().await);
    assert_eq!(refunds(&site), 0);
}

#[tokio::test]
async fn someone_who_has_approved_can_approve_for_a_rule_that_joins() {
    let site = Site::memory();
    let policy = FINANCE.replace("remember = \"session\"", "quorum = 2");
    let mut run = Waiting::new(&site, &policy, 500).await;
    run.give(by_finance("ann").args(json!({"amount": 2000})))
        .await;
    assert!(!run.goes_on().await);
    run.give(by_finance("bob")).await;
    run.give(by_finance("ann")).await;
    assert!(run.goes_on().await);
    assert_eq!(refunds(&site), 1);
}

#[tokio::test]
async fn a_long_ttl_does_not_extend_another_rules_approval() {
    let policy = FINANCE.replace("2h", "30d");
    let run = Waiting::new(&Site::memory(), &policy, 5000).await;
    let a_day_later = run.call.created_at.plus(Duration::from_secs(24 * 3600));
    assert_eq!(run.call.expires_at, Some(a_day_later));
}

/// Takes two people, whoever they are.
struct FourEyes;

impl Gate for FourEyes {
    async fn check(&self, intent: &Intent) -> Result<Decision, Fault> {
        assert_eq!(intent.session(), Some("chat"));
        Ok(match intent.approvals() {
            [_, _] => Decision::allow(),
            _ => Decision::defer("Two people must agree."),
        })
    }
}

/// Say who agreed.
#[function_tool(side_effects = ["payment"])]
fn name_approvers(#[inject] call: CallInfo) -> String {
    let names: Vec<_> = call
        .approvals()
        .iter()
        .map(|answer| answer.by.as_str())
        .collect();
    format!("{} in {}", names.join(" and "), call.session().unwrap())
}

#[tokio::test]
async fn gates_and_tools_see_the_approvals_so_far_and_the_session() {
    let site = Site::memory();
    let runner = site.builder().await.gate(FourEyes).build().await.unwrap();
    let model = ScriptedModel::new()
        .call("name_approvers", json!({}))
        .say("done");
    let mut run = Waiting::of(runner, agent(&model, tools![name_approvers])).await;
    for name in ["ann", "Ann"] {
        run.give(Answer::approve(name)).await;
        assert!(!run.goes_on().await);
        assert_says(&run.call.questions[0], "a gate still defers it");
    }
    run.give(Answer::approve("bob")).await;
    assert!(run.goes_on().await);
    assert_eq!(model.tool_results(), ["Ann and bob in chat"]);
}

#[tokio::test]
async fn people_are_told_why_a_deploy_undid_their_approval() {
    let site = Site::memory();
    let deployed = |name: &str| {
        let parameters = json!({"type": "object", "properties": {"order": {}, "amount": {}}});
        let spec = ToolSpec::new(name, "Another refund.", parameters, &["payment"]);
        let tool = Tool::new(spec, |_| async { anyhow::Ok("ran") }).unwrap();
        agent(
            &ScriptedModel::new().say("").say("").say("done"),
            tool.into(),
        )
    };
    let mut run = Waiting::new(&site, FINANCE, 500).await;
    run.give(by_finance("ann")).await;
    run.agent = deployed("refund");
    assert!(!run.goes_on().await);
    assert_says(
        &run.call.questions[0],
        "ann approved this call, and it is asked about again because the tool changed",
    );

    run.give(by_finance("ann")).await;
    run.agent = deployed("pay_back");
    assert!(run.goes_on().await);
    let [record] = &site.store.inbox().await.unwrap().not_run[..] else {
        panic!("one call that did not run")
    };
    assert_eq!(record.call.id, run.call.id);
    assert_says(
        record.not_run.as_ref().unwrap(),
        "there is no tool named \"refund\"",
    );
}

#[tokio::test]
async fn a_key_that_cannot_work_is_an_error_at_load() {
    for (keys, words) in [
        (
            "verdict = 'allow'\nquorum = 2",
            "needs `verdict = \"defer\"`",
        ),
        ("verdict = 'defer'\nquorum = 0", "from 1 to 32"),
        (
            "verdict = 'defer'\nremember = 'always'",
            "can only be \"session\"",
        ),
        ("verdict = 'defer'\nttl = 'soon'", "`ttl` is a span"),
        (
            "verdict = 'defer'\napprovers = 'approver.group == 1'",
            "did you mean `approver.groups`",
        ),
        (
            "verdict = 'defer'\napprovers = 'under(args.order, \"a\")'",
            "cannot use `under`",
        ),
        (
            "verdict = 'defer'\nwhen = 'approver.id == \"a\"'",
            "only a rule's `approvers`",
        ),
        (
            "verdict = 'defer'\neditable = ['amuont']",
            "did you mean `amount`",
        ),
    ] {
        let policy = Policy::parse(&format!("[[rule]]\ntools = ['refund']\n{keys}"));
        let checked =
            policy.and_then(|policy| policy.check(&tools![refund].definitions().unwrap()));
        assert_says(&checked.unwrap_err().to_string(), words);
    }
}
