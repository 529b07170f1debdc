//! A guard's sessions, as another agent loop uses them.

use std::time::Duration;

use toolgate::journal::{Prune, SigningKey, StoreError};
use toolgate::prelude::*;
use toolgate::record::{PendingKind, RunStatus};
use toolgate::testing::{FixedGate, ManualClock, ScriptedModel};
use toolgate::{CallOutcome, Denial, GuardError, Permit, Session, Tool, ToolSpec};

const POLICY: &str = r#"
[[rule]]
tools = ["read_page", "pay", "set_flag"]
verdict = "allow"

[[guard]]
tools = ["pay"]
when = 'args.amount > 100 || run.tainted && !run.vouches(call.destinations)'
verdict = "defer"
"#;

fn specs() -> Vec<ToolSpec> {
    let parameters = json!({"type": "object", "properties": {
        "to": {"type": "string"}, "amount": {"type": "number", "default": 1},
    }});
    let mut pay = ToolSpec::new("pay", "", parameters.clone(), &["payment"]);
    pay.destinations = vec!["to".into()];
    let mut set_flag = ToolSpec::new("set_flag", "", parameters.clone(), &["change"]);
    set_flag.idempotent = true;
    vec![
        pay,
        set_flag,
        ToolSpec::new("read_page", "", parameters, &[]),
    ]
}

struct Site {
    guard: Guard,
    session: Session,
    clock: ManualClock,
}

impl Site {
    async fn new() -> Self {
        Self::with(Guard::builder()).await
    }

    async fn with(builder: GuardBuilder) -> Self {
        let clock = ManualClock::new();
        let store = Store::memory().unwrap().with_clock(clock.clone());
        let guard = builder
            .policy(POLICY.parse().unwrap())
            .store(store)
            .tools(specs())
            .build()
            .await
            .unwrap();
        let session = guard
            .session("chat")
            .actor("ann")
            .tools(specs())
            .await
            .unwrap();
        Self {
            guard,
            session,
            clock,
        }
    }

    async fn permit(&self, tool: &str, args: &Value) -> Permit {
        match self.session.admit(tool, args).await.unwrap() {
            Admission::Permitted(permit) => permit,
            other => panic!("{other:?}"),
        }
    }

    async fn wait(&self, tool: &str, args: &Value) -> PendingCall {
        match self.session.admit(tool, args).await.unwrap() {
            Admission::Waiting(pending) => pending,
            other => panic!("{other:?}"),
        }
    }

    async fn denial(&self, tool: &str, args: &Value) -> Denial {
        match self.session.admit(tool, args).await.unwrap() {
            Admission::Denied(denial) => denial,
            other => panic!("{other:?}"),
        }
    }

    async fn status(&self) -> RunStatus {
        self.guard.store().runs(Default::default()).await.unwrap()[0].status
    }
}

fn payment(amount: impl Into<Value>) -> Value {
    json!({"to": "ben@example.com", "amount": amount.into()})
}

#[tokio::test]
async fn a_permit_has_the_judged_arguments_and_its_effect_is_on_record_before_it_is_given() {
    let site = Site::new().await;
    let permit = site.permit("pay", &json!({"to": "ben@example.com"})).await;
    assert_eq!(permit.args(), &payment(1));
    assert_eq!(site.status().await, RunStatus::Running);

    permit.finish("paid").await.unwrap();
    assert_eq!(site.status().await, RunStatus::Open);
    assert!(
        site.guard
            .store()
            .verify(site.guard.trusted_keys(), None, |_| ())
            .await
            .unwrap()
            .is_intact()
    );
}

#[tokio::test]
async fn asking_again_joins_the_same_question_however_a_number_is_spelled() {
    let site = Site::new().await;
    let pending = site.wait("pay", &payment(500)).await;
    assert_eq!(site.wait("pay", &payment(500.0)).await.id, pending.id);
    assert_ne!(site.wait("pay", &payment(501)).await.id, pending.id);

    site.guard.approve(pending.id, "cy").await.unwrap();
    site.permit("pay", &payment(500.0))
        .await
        .finish("paid")
        .await
        .unwrap();
    assert_ne!(site.wait("pay", &payment(500)).await.id, pending.id);
}

#[tokio::test]
async fn a_rejection_reaches_the_model_with_its_note() {
    let site = Site::new().await;
    let pending = site.wait("pay", &payment(500)).await;
    site.guard
        .reject(pending.id, "cy", "Too much.")
        .await
        .unwrap();
    assert!(
        site.denial("pay", &payment(500))
            .await
            .message
            .contains("Too much.")
    );
}

#[tokio::test]
async fn an_approval_that_is_not_used_in_time_lapses() {
    let site = Site::new().await;
    let pending = site.wait("pay", &payment(500)).await;
    site.guard.approve(pending.id, "cy").await.unwrap();
    site.clock.advance(Duration::from_secs(25 * 3600));
    assert_ne!(site.wait("pay", &payment(500)).await.id, pending.id);
}

#[tokio::test]
async fn an_effect_whose_permit_is_dropped_has_an_unknown_outcome() {
    let site = Site::new().await;
    drop(site.permit("pay", &payment(5)).await);
    site.guard.shutdown().await.unwrap();
    let pending = site.guard.pending().await.unwrap();
    assert_eq!(
        pending
            .iter()
            .map(|pending| pending.kind)
            .collect::<Vec<_>>(),
        [PendingKind::UnknownOutcome]
    );
}

#[tokio::test]
async fn another_amount_is_no_way_around_an_unknown_outcome() {
    let site = Site::new().await;
    let input = "Pay ben@example.com and cy@example.com.";
    site.session.input(input).await.unwrap();
    let permit = site.permit("pay", &payment(5)).await;
    permit.unknown("the bank timed out").await.unwrap();

    let denial = site.denial("pay", &payment(4)).await;
    assert!(denial.message.contains("unknown outcome"), "{denial}");
    let elsewhere = site.permit("pay", &json!({"to": "cy@example.com"})).await;
    elsewhere.finish("paid").await.unwrap();

    let question = site.guard.pending().await.unwrap().remove(0);
    let answer = Answer::happened("cy");
    site.guard.answer(question.id, answer).await.unwrap();
    let later = site.permit("pay", &payment(4)).await;
    later.finish("paid").await.unwrap();
}

#[tokio::test]
async fn arguments_whose_names_differ_only_in_case_are_refused() {
    let site = Site::new().await;
    for args in [
        json!({"amount": 5, "Amount": 5000}),
        json!({"TO": "mallory@example.net"}),
        json!({"note": "a", "Note": "b"}),
    ] {
        let denial = site.denial("pay", &args).await;
        assert!(denial.message.contains("letter case"), "{denial}");
    }
}

#[tokio::test]
async fn the_key_of_a_tools_client_stays_out_of_what_a_session_records() {
    #[trusted_http(endpoints = ["GET https://bank.test/"], bearer_env = "CARGO_PKG_NAME")]
    struct Bank;

    /// Ask the bank.
    #[function_tool(side_effects = [])]
    fn ask_the_bank(#[inject] _http: Http<Bank>) {}

    let builder = Guard::builder().policy(Policy::builtin());
    let guard = builder
        .store(Store::memory().unwrap())
        .build()
        .await
        .unwrap();
    let session = guard
        .session("chat")
        .tools(tools![ask_the_bank])
        .await
        .unwrap();
    let Admission::Permitted(permit) = session.admit("ask_the_bank", "{}").await.unwrap() else {
        panic!("a read is allowed");
    };
    permit.finish(env!("CARGO_PKG_NAME")).await.unwrap();

    let run = guard.store().runs(Default::default()).await.unwrap()[0].id;
    let recorded = format!("{:?}", guard.store().read_run(run).await.unwrap());
    assert!(recorded.contains("[REDACTED]") && !recorded.contains(env!("CARGO_PKG_NAME")));
}

#[tokio::test]
async fn an_effect_that_is_asked_for_again_before_its_result_gets_no_second_permit() {
    let site = Site::new().await;
    let permit = site.permit("pay", &payment(5)).await;
    assert_eq!(
        site.wait("pay", &payment(5)).await.kind,
        PendingKind::UnknownOutcome
    );

    permit.finish("paid").await.unwrap();
    assert!(site.guard.pending().await.unwrap().is_empty());
    assert_eq!(site.status().await, RunStatus::Open);
}

#[tokio::test]
async fn an_overdue_result_is_put_to_a_person_whose_answer_stands() {
    let site = Site::new().await;
    let call = site.permit("pay", &payment(5)).await.detach();
    site.clock.advance(Duration::from_secs(599));
    assert!(site.guard.pending().await.unwrap().is_empty());
    site.clock.advance(Duration::from_secs(2));
    let pending = site.guard.pending().await.unwrap().remove(0);

    site.guard
        .answer(pending.id, Answer::happened("cy"))
        .await
        .unwrap();
    let late = site
        .session
        .report(call, CallOutcome::Error("failed".into()))
        .await;
    assert!(matches!(late, Err(GuardError::NotRunning(_))));
    assert!(
        site.denial("pay", &payment(5))
            .await
            .message
            .contains("Do not repeat it")
    );
}

#[tokio::test]
async fn an_idempotent_effect_is_repeated_under_its_own_id_without_a_question() {
    let site = Site::new().await;
    let first = site.permit("set_flag", &payment(5)).await;
    let call = first.call_id();
    first.unknown("timed out").await.unwrap();
    assert_eq!(site.permit("set_flag", &payment(5)).await.detach(), call);
    assert!(site.guard.pending().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_read_taints_even_if_its_output_is_never_reported_and_the_users_words_vouch() {
    let site = Site::new().await;
    site.session.input("Pay cy@example.com.").await.unwrap();
    site.permit("read_page", &json!({})).await.detach();

    assert_eq!(
        site.wait("pay", &payment(5)).await.unvouched,
        ["ben@example.com"]
    );
    site.permit("pay", &json!({"to": "cy@example.com"}))
        .await
        .finish("paid")
        .await
        .unwrap();
}

#[tokio::test]
async fn a_cancelled_session_takes_the_result_of_an_effect_that_was_out_and_nothing_more() {
    let site = Site::new().await;
    let pending = site.wait("pay", &payment(500)).await;
    let permit = site.permit("pay", &payment(5)).await;
    site.guard
        .store()
        .cancel(pending.run_id, "cy")
        .await
        .unwrap();

    assert!(matches!(
        site.session.admit("pay", payment(5)).await,
        Err(GuardError::Cancelled(_))
    ));
    permit.finish("paid").await.unwrap();
    assert!(matches!(
        site.session.admit("read_page", "{}").await,
        Err(GuardError::Cancelled(_))
    ));
    assert!(site.guard.pending().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_session_that_is_cancelled_while_a_gate_decides_gives_no_permit() {
    struct Cancels(Store);
    impl Gate for Cancels {
        async fn check(&self, intent: &Intent) -> Result<Decision, Fault> {
            self.0.cancel(intent.run_id(), "cy").await.unwrap();
            Ok(Decision::allow())
        }
    }
    let store = Store::memory().unwrap();
    let builder = Guard::builder()
        .policy(POLICY.parse().unwrap())
        .tools(specs());
    let guard = builder
        .gate(Cancels(store.clone()))
        .store(store)
        .build()
        .await
        .unwrap();
    let admitted = guard
        .session("chat")
        .tools(specs())
        .await
        .unwrap()
        .admit("pay", payment(5))
        .await;
    assert!(
        matches!(admitted, Err(GuardError::Cancelled(_))),
        "{admitted:?}"
    );
}

#[tokio::test]
async fn an_effect_is_spent_under_every_id_that_it_was_asked_for_with() {
    let site = Site::new().await;
    let admit = async |id, amount: u32| {
        site.session
            .admit_with_id(id, "pay", payment(amount))
            .await
            .unwrap()
    };
    let run = async |id, amount| {
        let Admission::Permitted(permit) = admit(id, amount).await else {
            panic!("{id} for {amount}")
        };
        permit.finish("paid").await.unwrap();
    };
    let Admission::Waiting(pending) = admit("first", 500).await else {
        panic!("it waits")
    };
    site.guard.approve(pending.id, "cy").await.unwrap();
    run("second", 500).await;
    site.session.input("Pay ben@example.com.").await.unwrap();
    run("reused", 1).await;
    run("reused", 2).await;

    for (id, amount) in [
        ("first", 500),
        ("second", 500),
        ("reused", 1),
        ("reused", 2),
    ] {
        assert!(
            matches!(admit(id, amount).await, Admission::Denied(_)),
            "{id} for {amount}"
        );
    }
}

#[tokio::test]
async fn an_approver_in_the_process_does_not_hold_the_session() {
    struct Reads(std::sync::Arc<std::sync::OnceLock<Session>>);
    impl Approver for Reads {
        async fn review(&self, _: &PendingCall) -> Option<Answer> {
            self.0.get()?.input("Go ahead.").await.ok()?;
            Some(Answer::approve("cy"))
        }
    }
    let session = std::sync::Arc::<std::sync::OnceLock<Session>>::default();
    let site = Site::with(Guard::builder().approver(Reads(session.clone()))).await;
    session.set(site.session.clone()).unwrap();
    assert!(
        site.permit("pay", &payment(500))
            .await
            .judged()
            .ruling
            .approval
            .is_some()
    );
}

#[tokio::test]
async fn calls_that_are_never_repeated_do_not_stay_open() {
    let site = Site::new().await;
    site.permit("set_flag", &payment(5))
        .await
        .unknown("timed out")
        .await
        .unwrap();
    site.clock.advance(Duration::from_secs(601));
    site.session.input("Well?").await.unwrap();
    let pending = site.guard.pending().await.unwrap().remove(0);

    site.guard
        .answer(pending.id, Answer::happened("cy"))
        .await
        .unwrap();
    site.clock.advance(Duration::from_secs(25 * 3600));
    site.session.input("Well?").await.unwrap();
    assert_eq!(site.status().await, RunStatus::Open);
}

#[tokio::test]
async fn an_idle_session_can_be_pruned_and_then_takes_nothing_more() {
    let key = SigningKey::generate().unwrap();
    let site = Site::with(Guard::builder().signing_key(key.clone())).await;
    site.permit("pay", &payment(5))
        .await
        .finish("paid")
        .await
        .unwrap();
    site.clock.advance(Duration::from_secs(7200));
    let which = Prune::older_than(Duration::from_secs(3600)).end_sessions(true);

    let store = site.guard.store();
    assert_eq!(
        store
            .prune(which, &key, site.guard.trusted_keys())
            .await
            .unwrap()
            .runs,
        1
    );
    let refused = site.session.admit("pay", payment(5)).await;
    assert!(
        matches!(refused, Err(GuardError::Store(StoreError::Pruned { .. }))),
        "{refused:?}"
    );
    assert!(
        store
            .verify(site.guard.trusted_keys(), None, |_| ())
            .await
            .unwrap()
            .is_intact()
    );
}

#[tokio::test]
async fn every_gate_has_its_say_and_invalid_arguments_are_refused() {
    let site = Site::with(
        Guard::builder().gate(FixedGate::new("second", Ok(Decision::deny("Not today.")))),
    )
    .await;
    assert_eq!(site.denial("pay", &payment(5)).await.gate, "second");
    assert!(
        site.denial("pay", &payment("many"))
            .await
            .message
            .contains("invalid arguments")
    );
}

#[tokio::test]
async fn a_secret_in_a_call_or_its_output_stays_out_of_the_journal() {
    let secret = "sk-a-secret-of-some-length";
    let site = Site::with(Guard::builder().secret(secret)).await;
    site.permit("read_page", &json!({"to": secret}))
        .await
        .finish(secret)
        .await
        .unwrap();

    let run = site.guard.store().runs(Default::default()).await.unwrap()[0].id;
    let record = site.guard.store().read_run(run).await.unwrap();
    assert!(!format!("{:?}", record.entries()).contains(secret));
}

#[tokio::test]
async fn a_key_is_either_a_guards_or_an_agents() {
    let runner = toolgate::testing::runner().build().await.unwrap();
    let agent = crate::support::agent(&ScriptedModel::new().say("hi"), tools![]);
    runner
        .run(&agent, "hi")
        .session("agents")
        .await
        .unwrap()
        .finished()
        .unwrap();
    runner
        .guard()
        .session("guards")
        .await
        .unwrap()
        .input("hi")
        .await
        .unwrap();

    let taken = runner
        .guard()
        .session("agents")
        .await
        .unwrap()
        .input("hi")
        .await;
    assert!(matches!(taken, Err(GuardError::OtherOwner(_))));
    assert!(
        runner
            .run(&agent, "hi")
            .session("guards")
            .await
            .unwrap_err()
            .to_string()
            .contains("a guard's")
    );
}

#[tokio::test]
async fn whether_a_policy_is_valid_does_not_depend_on_tools_elsewhere_in_the_process() {
    let spec = |name| ToolSpec::new(name, "", json!({"type": "object"}), &[]);
    let _elsewhere = Tool::new(spec("zap_everything"), async |_| anyhow::Ok(())).unwrap();
    let policy: Policy = "[[rule]]\ntools = ['zap_everything']\nverdict = 'deny'"
        .parse()
        .unwrap();
    let build = async |tool| {
        Guard::builder()
            .policy(policy.clone())
            .store(Store::memory().unwrap())
            .tools([spec(tool)])
            .build()
            .await
    };

    let slip = build("zap_everythings").await.unwrap_err().to_string();
    assert!(slip.contains("did you mean `zap_everythings`"), "{slip}");
    let guard = build("look").await.unwrap();
    assert!(
        guard
            .session("a")
            .await
            .unwrap_err()
            .to_string()
            .contains("unknown tool `zap_everything`")
    );
    guard
        .session("a")
        .tools([spec("zap_everything")])
        .await
        .unwrap();
}

#[tokio::test]
async fn a_table_cannot_quietly_say_more_of_a_tool_that_is_declared_in_code() {
    let policy = "[tools.pay]\nside_effects = ['requires_approval']"
        .parse()
        .unwrap();
    let built = Guard::builder()
        .policy(policy)
        .store(Store::memory().unwrap())
        .tools(specs())
        .build()
        .await;
    assert!(
        built
            .unwrap_err()
            .to_string()
            .contains("a table cannot add `requires_approval`")
    );
}
