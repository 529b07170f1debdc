//! The built-in rules, the policy's `default` and `require_gates`, and gates of the user's own.

use std::sync::Mutex;
use std::time::Duration;

use toolgate::RunnerBuilder;
use toolgate::guard::OutsideCall;
use toolgate::prelude::*;
use toolgate::record::{Issue, Ruling, RunStatus};
use toolgate::testing::{self, ScriptedModel};

use crate::support::{Effects, agent, lookup, refund};

/// Close an account.
#[function_tool(side_effects = ["requires_approval"])]
async fn close_account(#[inject] effects: State<Effects>) {
    effects.note("closed");
}

/// A run of one call, by the admin Ann.
pub(crate) struct Attempt {
    pub(crate) runner: Runner,
    agent: Agent,
    pub(crate) model: ScriptedModel,
    effects: Effects,
    outcome: Outcome,
}

impl Attempt {
    /// `tool` is `lookup`, `refund` or `close_account`.
    pub(crate) async fn of(tool: &str, builder: RunnerBuilder) -> Self {
        let arguments = match tool {
            "lookup" => json!({"order": "order-of-ann"}),
            "refund" => json!({"order": "order-of-ann", "amount": 5}),
            _ => json!({}),
        };
        let model = ScriptedModel::new().call(tool, arguments).say("done");
        let effects = Effects::default();
        let agent = agent(&model, tools![lookup, refund, close_account]);
        let runner = builder.state(effects.clone()).build().await.unwrap();
        let outcome = runner
            .run(&agent, "go")
            .actor(Actor::new("ann").role("admin"))
            .await
            .unwrap();
        Self {
            runner,
            agent,
            model,
            effects,
            outcome,
        }
    }

    pub(crate) fn pending(&self) -> PendingCall {
        self.outcome.clone().paused().unwrap().pending()[0].clone()
    }

    pub(crate) async fn approved(self) -> Self {
        self.runner
            .answer(self.pending().id, Answer::approve("bob").note("fine"))
            .await
            .unwrap();
        Self {
            outcome: self
                .runner
                .resume(&self.agent, self.outcome.id())
                .await
                .unwrap(),
            ..self
        }
    }

    /// Checks the latest verdict, and that the tool's body ran once on an ALLOW and never otherwise.
    pub(crate) async fn got(&self, verdict: Verdict) -> Ruling {
        let decisions = testing::decisions(&self.runner, self.outcome.id())
            .await
            .unwrap();
        let ruling = decisions.all().last().unwrap().ruling.clone();
        let is_paused = matches!(self.outcome, Outcome::Paused(_));
        let expected = (
            verdict,
            usize::from(verdict == Verdict::Allow),
            verdict == Verdict::Defer,
        );
        assert_eq!(
            (ruling.verdict, self.effects.all().len(), is_paused),
            expected,
            "{ruling:?}"
        );
        ruling
    }

    /// Checks that the call was stopped, and that the record calls it a fault with this cause.
    pub(crate) async fn faulted(&self, cause: &str) -> Ruling {
        let ruling = self.got(Verdict::Deny).await;
        assert!(
            ruling.is_fault() && ruling.reason().contains(cause),
            "{cause}: {ruling:?}"
        );
        ruling
    }
}

pub(crate) fn under(policy: &str) -> RunnerBuilder {
    testing::runner().policy(policy.parse().unwrap())
}

const ALLOW_ALL: &str = "default = 'allow'";
const VERDICTS: [Verdict; 3] = [Verdict::Allow, Verdict::Defer, Verdict::Deny];

/// Gives these answers, one for each time that it is asked.
struct Answers(Mutex<std::vec::IntoIter<Result<Decision, Fault>>>);

fn answers(answers: impl Into<Vec<Result<Decision, Fault>>>) -> Answers {
    Answers(Mutex::new(answers.into().into_iter()))
}

impl Gate for Answers {
    async fn check(&self, _: &Intent) -> Result<Decision, Fault> {
        self.0
            .lock()
            .unwrap()
            .next()
            .expect("the gate has no more answers")
    }
}

struct Silent;

impl Gate for Silent {
    async fn check(&self, _: &Intent) -> Result<Decision, Fault> {
        std::future::pending().await
    }
}

#[tokio::test]
async fn the_builtin_rules_allow_reads_defer_what_requires_approval_and_deny_the_rest() {
    for (tool, verdict) in ["lookup", "close_account", "refund"]
        .into_iter()
        .zip(VERDICTS)
    {
        Attempt::of(tool, testing::runner())
            .await
            .got(verdict)
            .await;
    }
}

#[tokio::test]
async fn a_policy_replaces_the_builtin_rules_and_denies_by_default() {
    Attempt::of("lookup", under(""))
        .await
        .got(Verdict::Deny)
        .await;
    let by_effect = "[[rule]]\nside_effects = ['payment']\nverdict = 'allow'";
    Attempt::of("refund", under(by_effect))
        .await
        .got(Verdict::Allow)
        .await;
    let by_tool = "default = 'allow'\n[[rule]]\ntools = ['lookup']\nverdict = 'deny'";
    Attempt::of("lookup", under(by_tool))
        .await
        .got(Verdict::Deny)
        .await;
    Attempt::of("refund", under(by_tool))
        .await
        .got(Verdict::Allow)
        .await;
}

#[tokio::test]
async fn the_strictest_of_the_default_and_every_gate_wins_and_each_is_asked() {
    for default in VERDICTS {
        for (first, second) in VERDICTS
            .into_iter()
            .flat_map(|first| VERDICTS.map(|second| (first, second)))
        {
            let gate = |verdict| answers([Ok(Decision::new(verdict, "because"))]);
            let builder = under(&format!("default = '{default}'"))
                .gate(gate(first))
                .gate(gate(second));
            let ruling = Attempt::of("refund", builder)
                .await
                .got(default.max(first).max(second))
                .await;
            assert_eq!(
                ruling
                    .opinions
                    .iter()
                    .map(|said| said.verdict())
                    .collect::<Vec<_>>(),
                [default, first, second]
            );
        }
    }
}

#[tokio::test]
async fn a_runner_refuses_to_start_without_a_required_gate() {
    let policy = "default = 'allow'\nrequire_gates = ['Answers']";
    let error = under(policy).gate(Silent).build().await.unwrap_err();
    assert!(error.to_string().contains("Answers"), "{error}");
    Attempt::of(
        "refund",
        under(policy).gate(answers([Ok(Decision::allow())])),
    )
    .await
    .got(Verdict::Allow)
    .await;
}

#[tokio::test]
async fn a_gate_that_errs_panics_or_hangs_stops_even_a_read() {
    let open = || under(ALLOW_ALL).gate(answers([Ok(Decision::allow())]));
    Attempt::of(
        "lookup",
        open().gate(answers([Err(Fault::new("no database"))])),
    )
    .await
    .faulted("no database")
    .await;
    Attempt::of("lookup", open().gate(answers([])))
        .await
        .faulted("panicked")
        .await;
    let impatient = open().gate(Silent).gate_timeout(Duration::from_millis(20));
    Attempt::of("lookup", impatient)
        .await
        .faulted("no answer in 20ms")
        .await;
}

#[tokio::test]
async fn the_model_is_told_the_reason_for_a_denial() {
    let attempt = Attempt::of(
        "lookup",
        under(ALLOW_ALL).gate(answers([Ok(Decision::deny("Not on Mondays."))])),
    )
    .await;
    assert!(!attempt.got(Verdict::Deny).await.is_fault());
    assert!(attempt.model.tool_results()[0].ends_with("Not on Mondays."));
}

#[tokio::test]
async fn requires_approval_waits_though_every_gate_allows() {
    let builder = under(ALLOW_ALL).gate(answers([Ok(Decision::allow()), Ok(Decision::allow())]));
    let attempt = Attempt::of("close_account", builder).await;
    attempt.got(Verdict::Defer).await;
    attempt.approved().await.got(Verdict::Allow).await;
}

#[tokio::test]
async fn an_approval_lifts_only_the_reason_that_was_shown() {
    let asked_again = async |second| {
        let gate = answers([Ok(Decision::defer("It is large.")), second]);
        Attempt::of("refund", under(ALLOW_ALL).gate(gate))
            .await
            .approved()
            .await
    };
    asked_again(Ok(Decision::defer("It is large.")))
        .await
        .got(Verdict::Allow)
        .await;
    asked_again(Ok(Decision::defer("It is a stranger.")))
        .await
        .got(Verdict::Defer)
        .await;
    asked_again(Ok(Decision::deny("It is fraud.")))
        .await
        .got(Verdict::Deny)
        .await;
    asked_again(Err(Fault::new("down")))
        .await
        .faulted("down")
        .await;
}

#[tokio::test]
async fn an_approval_does_not_cover_an_issue_that_was_not_shown() {
    for (second, verdict) in [
        ("The payee is new.", Verdict::Allow),
        ("The payee is barred.", Verdict::Defer),
    ] {
        let gate = answers(["The payee is new.", second].map(|message| {
            let mut decision = Decision::defer("It needs a look.");
            decision.issues.push(Issue {
                code: "PAYEE".into(),
                severity: "LOW".into(),
                message: message.into(),
            });
            Ok(decision)
        }));
        Attempt::of("refund", under(ALLOW_ALL).gate(gate))
            .await
            .approved()
            .await
            .got(verdict)
            .await;
    }
}

/// Allows no refund among the ten calls after a look-up.
struct Cooling;

impl Gate for Cooling {
    async fn check(&self, intent: &Intent) -> Result<Decision, Fault> {
        let has_looked = intent
            .progress()
            .recent_tools
            .iter()
            .any(|tool| &**tool == "lookup");
        Ok(if has_looked && intent.tool().name == "refund" {
            Decision::deny("Too soon.")
        } else {
            Decision::allow()
        })
    }
}

#[tokio::test]
async fn a_gate_sees_the_last_ten_tools() {
    #[function_tool(side_effects = [])]
    fn idle() {}
    for (between, ran) in [(9, 1), (10, 2)] {
        let model = ScriptedModel::new()
            .call("lookup", json!({"order": "A"}))
            .calls(vec![("idle", json!({})); between]);
        let model = model
            .call("refund", json!({"order": "A", "amount": 5}))
            .say("done");
        let effects = Effects::default();
        let runner = under(ALLOW_ALL)
            .gate(Cooling)
            .state(effects.clone())
            .build()
            .await
            .unwrap();
        runner
            .run(&agent(&model, tools![lookup, idle, refund]), "go")
            .await
            .unwrap()
            .finished()
            .unwrap();
        assert_eq!(effects.all().len(), ran, "{between}");
    }
}

#[tokio::test]
async fn a_guard_learns_a_tools_side_effects_and_a_namesake_does_not_hide_them() {
    #[function_tool(side_effects = ["data_deletion"])]
    fn purge() {}
    #[function_tool(name = "Purge", side_effects = [])]
    fn preview_purge() {}
    let clock = testing::ManualClock::new();
    let runner = testing::runner()
        .store(Store::memory().unwrap().with_clock(clock.clone()))
        .build()
        .await
        .unwrap();
    let guard = Guard::builder()
        .store(runner.store().clone())
        .policy(Policy::builtin())
        .build()
        .await
        .unwrap();
    let verdict = async |tool| {
        guard
            .check(&OutsideCall::new("cron", tool))
            .await
            .unwrap()
            .judged
            .ruling
            .verdict
    };
    assert_eq!(verdict("purge").await, Verdict::Defer);

    let agent = agent(
        &ScriptedModel::new().say("done"),
        tools![purge, preview_purge],
    );
    runner.run(&agent, "go").await.unwrap().finished().unwrap();
    clock.advance(Duration::from_secs(1));
    assert_eq!(
        (verdict("purge").await, verdict("Purge").await),
        (Verdict::Deny, Verdict::Allow)
    );
}

#[tokio::test]
async fn a_guard_records_its_shadows_verdict_and_ends_its_run_when_it_closes() {
    let store = Store::memory().unwrap();
    let shadow = "default = 'deny'".parse().unwrap();
    let guard = Guard::builder()
        .store(store.clone())
        .policy(Policy::builtin())
        .shadow_policy(shadow)
        .build()
        .await
        .unwrap();
    let mut read = OutsideCall::new("cron", "look");
    read.side_effects = Some(Vec::new());
    let checked = guard.check(&read).await.unwrap();
    let ruling = &checked.judged.ruling;
    assert_eq!(
        (ruling.verdict, ruling.shadow.as_ref().unwrap().verdict()),
        (Verdict::Allow, Verdict::Deny)
    );
    guard.shutdown().await.unwrap();
    assert_eq!(
        store.run(checked.run).await.unwrap().status,
        RunStatus::Finished
    );
}

#[tokio::test]
async fn a_gate_that_is_chosen_at_run_time_keeps_its_name_and_its_say() {
    let gates: [Box<dyn Gate>; 2] = [
        Box::new(testing::FixedGate::allowing("open")),
        Box::new(std::sync::Arc::new(testing::FixedGate::new(
            "shut",
            Ok(Decision::deny("Not today.")),
        ))),
    ];
    let effects = Effects::default();
    let policy = "default = 'allow'\nrequire_gates = ['open', 'shut']"
        .parse()
        .unwrap();
    let builder = testing::runner().policy(policy).state(effects.clone());
    let runner = gates
        .into_iter()
        .fold(builder, RunnerBuilder::gate)
        .build()
        .await
        .unwrap();
    let model = ScriptedModel::new()
        .call("lookup", json!({"order": "A-1"}))
        .say("done");
    runner
        .run(&agent(&model, tools![crate::support::lookup]), "go")
        .await
        .unwrap()
        .finished()
        .unwrap();
    assert!(effects.all().is_empty() && model.tool_results()[0].ends_with("Not today."));
}
