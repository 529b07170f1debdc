//! Prices, and caps on what a run, an actor and a tenant may cost.

use std::time::Duration;

use toolgate::record::{Reply, ToolCall, Usage};
use toolgate::testing::ManualClock;
use toolgate::{Cost, CostScope, Price};

use super::*;

const DAY: Duration = Duration::from_secs(24 * 3600);

fn priced(builder: RunnerBuilder) -> RunnerBuilder {
    builder.price("scripted", Price::per_million_tokens(2.0, 10.0).cached(0.5))
}

/// It costs 0.1.
fn turn(reply: Reply) -> Reply {
    let usage = Usage {
        input_tokens: 60_000,
        cached_tokens: 40_000,
        output_tokens: 4000,
        ..Usage::default()
    };
    Reply { usage, ..reply }
}

fn refunds(turns: usize) -> ScriptedModel {
    let refund = || turn(Reply::calls([ToolCall::new("c", "refund", pay("A-1", 1))]));
    (0..turns)
        .fold(script(), |model, _| model.reply(refund()))
        .reply(turn(Reply::text("ok")))
}

#[tokio::test]
async fn a_run_stops_at_its_cap_and_goes_on_under_a_higher_one() {
    let (runner, _) = runner_with(priced).await;
    let model = refunds(5);
    let capped = named("test", &model).max_cost(0.3).build().unwrap();
    let error = runner.run(&capped, "A-1").await.unwrap_err();
    assert!(
        matches!(error.kind(), RunErrorKind::MaxCost(limit) if limit.scope == CostScope::Run),
        "{error}"
    );
    assert_eq!((model.requests(), error.cost()), (3, Cost::new(0.3)));

    let agent = named("test", &model).max_cost(1.0).build().unwrap();
    let run = finish(runner.resume(&agent, error.run_id().unwrap())).await;
    let record = runner.store().read_run(run.id()).await.unwrap();
    assert_eq!([run.cost(), record.cost()], [Cost::new(0.6); 2]);
}

#[tokio::test]
async fn a_model_with_no_price_under_a_cap_is_never_asked() {
    let model = refunds(0);
    let other =
        |builder: RunnerBuilder| builder.price("other", Price::per_million_tokens(1.0, 1.0));
    let (of_run, _) = runner_with(other).await;
    let (of_actor, _) = runner_with(|builder| builder.max_cost_per_actor(1.0, DAY)).await;
    for (runner, agent) in [
        (&of_run, named("test", &model).max_cost(1.0)),
        (&of_actor, named("test", &model)),
    ] {
        let error = runner.run(&agent.build().unwrap(), "go").await.unwrap_err();
        assert!(
            error.to_string().contains("`scripted` has no price"),
            "{error}"
        );
    }
    assert_eq!(model.requests(), 0);
    assert_eq!(
        finish(of_run.run(&named("test", &model).build().unwrap(), "go"))
            .await
            .cost(),
        None
    );
    assert!(named("test", &model).max_cost(f64::NAN).build().is_err());
    assert!(
        testing::runner()
            .price("m", Price::per_million_tokens(-1.0, 1.0))
            .build()
            .await
            .is_err()
    );
}

#[tokio::test]
async fn a_model_that_counts_no_tokens_is_not_free() {
    let (runner, _) = runner_with(priced).await;
    let agent = named("test", &script().say("ok")).build().unwrap();
    assert!(finish(runner.run(&agent, "go")).await.cost() > Cost::new(0.0));
}

#[tokio::test]
async fn caps_over_time_hold_for_each_actor_and_tenant_on_every_worker() {
    let clock = ManualClock::new();
    let store = Store::memory().unwrap().with_clock(clock.clone());
    let capped = |builder| {
        priced(builder)
            .store(store.clone())
            .max_cost_per_actor(0.2, DAY)
            .max_cost_per_tenant(0.3, DAY)
    };
    let runners = [runner_with(capped).await.0, runner_with(capped).await.0];
    let agent = named("test", &refunds(0)).build().unwrap();
    let mut asked = 0;
    let mut ask = async |tenant: &str, actor: &str| {
        asked += 1;
        match runners[asked % 2]
            .run(&agent, "go")
            .tenant(tenant)
            .actor(actor)
            .await
        {
            Ok(_) => None,
            Err(error) => match error.kind() {
                RunErrorKind::MaxCost(limit) => Some(limit.scope),
                _ => panic!("{error}"),
            },
        }
    };
    assert_eq!(ask("acme", "ann").await, None);
    assert_eq!(ask("acme", "ann").await, None);
    assert_eq!(ask("acme", "ann").await, Some(CostScope::Actor(DAY)));
    assert_eq!(ask("acme", "bob").await, None);
    assert_eq!(ask("acme", "bob").await, Some(CostScope::Tenant(DAY)));
    assert_eq!(ask("globex", "ann").await, None);
    clock.advance(DAY + Duration::from_secs(1));
    assert_eq!(ask("acme", "ann").await, None);
}

#[tokio::test]
async fn a_policy_sees_the_cost_and_fails_closed_without_a_price() {
    let policy = "default = 'allow'\n[[rule]]\ntools = ['refund']\nwhen = 'run.cost > 0.25 || session.cost > 0.55'\nverdict = 'deny'";
    let with_policy = |builder: RunnerBuilder| builder.policy(policy.parse().unwrap());
    let (runner, effects) = runner_with(|builder| priced(with_policy(builder))).await;
    let agent = named("test", &refunds(3)).max_history(0).build().unwrap();
    for ran in [2, 3] {
        finish(runner.run(&agent, "go").session("s")).await;
        assert_eq!(effects.all().len(), ran);
    }

    let (unpriced, effects) = runner_with(with_policy).await;
    let run = finish(unpriced.run(&agent, "go")).await;
    let decisions = testing::decisions(&unpriced, run.id()).await.unwrap();
    let ruling = &decisions.all()[0].ruling;
    assert!(
        ruling.is_fault() && ruling.reason().contains("`.price(..)`"),
        "{ruling:?}"
    );
    assert!(effects.all().is_empty());
}

#[tokio::test]
async fn a_turn_that_its_reader_walks_away_from_is_paid_for() {
    let price = Price::per_million_tokens(0.0, 1_000_000.0);
    let (runner, _) = runner_with(|builder| builder.price("halting", price)).await;
    let model = super::attach::Halting(tokio::sync::Semaphore::new(0).into());
    let agent = Agent::builder("test").model(model).build().unwrap();
    let mut events = runner
        .run(&agent, [Message::assistant("Hello.")])
        .id("key")
        .stream();
    assert!(matches!(
        events.next().await,
        Some(Ok(RunEvent::TextDelta(_)))
    ));
    drop(events);
    runner.flush().await.unwrap();
    let record = runner
        .store()
        .read_run(RunId::from_key("key"))
        .await
        .unwrap();
    assert_eq!(record.cost(), Cost::new(3.0));
}
