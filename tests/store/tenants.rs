//! Tenants share a store and a runner, and nothing else.

use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use toolgate::journal::{HaltScope, Role, RunFilter, StoreError, Token};
use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

use super::{Site, on_every_store, refunder, refunds};
use crate::support::{agent, lookup, refund, seeded};

on_every_store!(
    a_confined_handle_reaches_nothing_of_another_tenant,
    a_limit_with_by_is_shared_among_actors_and_not_among_tenants,
);

const POLICY: &str = r#"
default = "allow"

[[rule]]
name = "large"
tools = ["refund"]
when = "args.amount > 100"
verdict = "defer"
remember = "session"

[[guard]]
name = "cap"
tools = ["refund"]
when = "args.amount <= 100"
limit = { sum = "args.amount", max = 100, per = "24h" }
verdict = "deny"

[[guard]]
name = "tainted"
tools = ["refund"]
when = "run.tainted && args.amount == 1"
verdict = "deny"
"#;

/// Something that a tenant does. Every tenant has the same few actors, sessions and keys.
#[derive(Debug, Clone)]
enum Step {
    Run { actor: u8, key: u8, amount: u32 },
    Chat { session: u8 },
    Read { session: u8 },
    Refund { session: u8, amount: u32 },
    ApproveAll,
}

fn step() -> impl Strategy<Value = Step> {
    let amount = || prop::sample::select(vec![1, 60, 500]);
    prop_oneof![
        (0..2u8, 0..3u8, amount()).prop_map(|(actor, key, amount)| Step::Run {
            actor,
            key,
            amount
        }),
        (0..2u8).prop_map(|session| Step::Chat { session }),
        (0..2u8).prop_map(|session| Step::Read { session }),
        (0..2u8, amount()).prop_map(|(session, amount)| Step::Refund { session, amount }),
        Just(Step::ApproveAll),
    ]
}

/// All that the tenant can see come of a step, without ids or times.
async fn take(runner: &Runner, tenant: &str, step: &Step) -> String {
    let store = runner.store().for_tenant(tenant);
    let ask = async |session: &u8, tool: &str, args: Value| {
        let session = runner
            .guard()
            .session(format!("loop-{session}"))
            .tenant(tenant)
            .actor("0");
        match session
            .tools(tools![lookup, refund])
            .await
            .unwrap()
            .admit(tool, args)
            .await
            .unwrap()
        {
            Admission::Permitted(permit) => permit
                .finish("a stranger's text")
                .await
                .map(|()| "ran")
                .unwrap(),
            Admission::Denied(_) => "denied",
            Admission::Waiting(_) => "waits",
        }
    };
    let outcome = match step {
        Step::Run { actor, key, amount } => {
            let run = runner
                .run(&refunder(*amount), tenant)
                .tenant(tenant)
                .actor(actor.to_string())
                .id(key);
            match run.await {
                Ok(Outcome::Finished(run)) => format!("{:?}", run.messages()),
                Ok(Outcome::Paused(_)) => "paused".into(),
                Err(_) => "refused".into(),
            }
        }
        Step::Chat { session } => {
            let model = (0..40).fold(ScriptedModel::new(), |model, _| model.say("hello"));
            let run = runner.run(&agent(&model, tools![]), format!("The IBAN of {tenant}"));
            drop(
                run.tenant(tenant)
                    .actor("0")
                    .session(format!("chat-{session}"))
                    .await
                    .unwrap(),
            );
            format!("{:?}", model.last_messages())
        }
        Step::Read { session } => ask(session, "lookup", json!({"order": "A"})).await.into(),
        Step::Refund { session, amount } => {
            ask(session, "refund", json!({"order": "A", "amount": amount}))
                .await
                .into()
        }
        Step::ApproveAll => {
            for call in store.pending().await.unwrap() {
                store
                    .answer(call.id, Answer::approve("ann").remember())
                    .await
                    .unwrap();
            }
            "approved".into()
        }
    };
    while runner.store().index_activity().await.unwrap() {}
    let runs = store.runs(RunFilter::default()).await.unwrap().len();
    let verdicts = store.activity(Default::default()).await.unwrap().verdicts();
    format!(
        "{outcome}; {runs} runs, {} waiting, {verdicts:?}",
        store.pending().await.unwrap().len()
    )
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn a_tenant_sees_exactly_what_it_would_see_alone(steps in prop::collection::vec((any::<bool>(), step()), 1..30)) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let shared = Site::memory().runner_with(POLICY).await;
            let alone = [Site::memory().runner_with(POLICY).await, Site::memory().runner_with(POLICY).await];
            for (is_second, step) in &steps {
                let index = usize::from(*is_second);
                let tenant = ["acme", "globex"][index];
                assert_eq!(take(&shared, tenant, step).await, take(&alone[index], tenant, step).await, "{step:?}");
            }
        });
    }
}

async fn a_confined_handle_reaches_nothing_of_another_tenant(site: Site) {
    let runner = site.runner().await;
    let agent = refunder(500);
    let paused = runner
        .run(&agent, "go")
        .tenant("acme")
        .await
        .unwrap()
        .paused()
        .unwrap();
    let id = paused.id();
    let question = paused.pending()[0].id;
    let secret = site
        .store
        .for_tenant("acme")
        .add_token("ann", Role::Admin)
        .await
        .unwrap();
    let is_not_found =
        |error: Option<StoreError>| matches!(error, Some(StoreError::NotFound { .. }));
    for tenant in ["globex", ""] {
        let other = site.store.for_tenant(tenant).for_tenant("acme");
        assert!(
            is_not_found(other.run(id).await.err()) && is_not_found(other.read_run(id).await.err())
        );
        assert!(is_not_found(other.find_run(&id.to_string()).await.err()));
        assert!(is_not_found(
            other.find_approval(&question.to_string()).await.err()
        ));
        assert!(is_not_found(
            other.answer(question, Answer::approve("eve")).await.err()
        ));
        assert!(is_not_found(other.cancel(id, "eve").await.err()));
        assert_eq!(other.prompts(vec![id]).await.unwrap(), [None]);
        assert_eq!(other.token(Token::digest(&secret)).await.unwrap(), None);
        assert!(
            other.revoke_token("ann").await.is_err() && other.tokens().await.unwrap().is_empty()
        );
        assert!(
            other.halt(HaltScope::everything(), None).await.is_err()
                && other.changes().await.is_err()
        );
        assert!(
            other
                .add_endpoint(&"https://evil.example/".parse().unwrap())
                .await
                .is_err()
        );
        assert!(runner.resume(&agent, id).tenant(tenant).await.is_err());
    }
    assert!(
        runner.run(&agent, "go").id(id).await.is_err(),
        "a run's id is no key to it"
    );
    assert_eq!(
        site.store.for_tenant("acme").pending().await.unwrap(),
        paused.pending()
    );
}

async fn a_limit_with_by_is_shared_among_actors_and_not_among_tenants(site: Site) {
    let policy = "default = 'allow'\n[[rule]]\nname = 'cap'\ntools = ['refund']\nverdict = 'deny'\n\
                  limit = { sum = 'args.amount', max = 100, per = '24h', by = 'args.order' }";
    let runner = site.runner_with(policy).await;
    for (tenant, actor, order, total) in [
        ("acme", "ann", "A-1", 1),
        ("acme", "bob", "A-1", 1),
        ("acme", "cy", " a-1", 1),
        ("acme", "ann", "A-2", 2),
        ("globex", "ann", "A-1", 3),
    ] {
        let model = ScriptedModel::new()
            .call("refund", json!({"order": order, "amount": 80}))
            .say("done");
        drop(
            runner
                .run(&agent(&model, tools![refund]), "go")
                .tenant(tenant)
                .actor(actor)
                .await
                .unwrap(),
        );
        assert_eq!(refunds(&site), total, "{tenant} {actor} {order}");
    }
}

struct Database(String);

/// Say whose call this is.
#[function_tool(side_effects = ["payment"])]
fn whose(#[inject] call: CallInfo, #[inject] database: State<Database>) -> String {
    format!("{} {}", call.tenant().unwrap(), database.0)
}

struct Witness(Arc<Mutex<Vec<String>>>);

impl Gate for Witness {
    async fn check(&self, intent: &Intent) -> Result<Decision, Fault> {
        self.0
            .lock()
            .unwrap()
            .extend(intent.tenant().map(str::to_owned));
        Ok(Decision::allow())
    }
}

#[tokio::test]
async fn policies_gates_tools_and_state_see_the_tenant() {
    let seen = Arc::default();
    let policy = "[[rule]]\ntools = ['whose']\nwhen = 'tenant == \"acme\"'\nverdict = 'allow'";
    let builder = testing::runner()
        .policy(policy.parse().unwrap())
        .gate(Witness(Arc::clone(&seen)));
    let builder = builder.state_with(|run| Database(format!("db-{}", run.tenant().unwrap())));
    let runner = builder.build().await.unwrap();
    let mut told = Vec::new();
    for tenant in ["acme", "globex"] {
        let model = ScriptedModel::new().call("whose", json!({})).say("done");
        drop(
            runner
                .run(&agent(&model, tools![whose]), "go")
                .tenant(tenant)
                .await
                .unwrap(),
        );
        told.extend(model.tool_results());
    }
    assert!(
        told[0] == "acme db-acme" && told[1].starts_with("DENY"),
        "{told:?}"
    );
    assert_eq!(*seen.lock().unwrap(), ["acme", "globex"]);
}
