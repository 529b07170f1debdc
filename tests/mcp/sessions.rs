//! What outlives a connection: taint, totals, approvals, unknown outcomes and results.

use std::time::Duration;

use toolgate::journal::HaltScope;
use toolgate::mcp::{self, Server};
use toolgate::prelude::*;
use toolgate::record::PendingKind;
use toolgate::testing::{self, ManualClock, ScriptedModel};

use super::peer::{Peer, tool};
use super::puppet::{Puppet, Speaks};
use super::wire::{Wire, text_of};
use super::{ALLOW_READS, proxy, runner};
use crate::durable::waiting::{eventually, until};
use crate::support::postgres::Database;
use crate::support::{Effects, agent, lookup, refund};

const MINUTE: Duration = Duration::from_secs(60);
const LABELS: &str = "tools.look.side_effects = []
                      tools.pay = { side_effects = ['payment'], destinations = ['to'], trusted_output = true }";
const CAP: &str = r#"
    [[rule]]
    tools = ['refund']
    when = 'run.sum("refund", "amount") + args.amount <= 100 && !run.tainted'
    verdict = 'allow'
"#;

/// Pay someone.
#[function_tool(side_effects = ["payment"], trusted_output)]
fn pay_out(
    #[inject] effects: State<Effects>,
    #[destination] to: String,
    amount: u32,
) -> &'static str {
    effects.note(format!("pay {to} {amount}"));
    "paid"
}

const PAYMENTS: &str = r#"
    [[rule]]
    tools = ['pay_out']
    when = 'run.sum("pay_out", "amount") + args.amount <= 100'
    verdict = 'allow'
    [[guard]]
    tools = ['pay_out']
    when = 'run.tainted && !run.vouches(call.destinations)'
    verdict = 'defer'
"#;

struct Shop {
    runner: Runner,
    effects: Effects,
    clock: ManualClock,
}

impl Shop {
    async fn new(policy: &str) -> Self {
        let effects = Effects::default();
        let clock = ManualClock::new();
        let store = Store::memory().unwrap().with_clock(clock.clone());
        let policy = format!("{policy}\n{ALLOW_READS}").parse().unwrap();
        let runner = testing::runner()
            .policy(policy)
            .store(store)
            .state(effects.clone());
        Self {
            runner: runner.build().await.unwrap(),
            effects,
            clock,
        }
    }

    async fn server(&self) -> Server {
        let server = Server::new(&self.runner, "shop", tools![lookup, refund, pay_out]).await;
        server.unwrap().approval_wait(Duration::ZERO)
    }

    /// Makes one call on a connection of its own, as LangChain's default client does.
    async fn once(&self, tool: &str, args: Value) -> String {
        once(self.server().await, tool, args).await
    }
}

async fn once(server: Server, tool: &str, args: Value) -> String {
    let mut wire = Wire::to(server).await;
    let result = wire.call(tool, args).await;
    wire.hang_up().await;
    text_of(&result).to_owned()
}

fn payment(amount: u32) -> Value {
    json!({"to": "eve@example.com", "amount": amount})
}

fn order() -> Value {
    json!({"order": "A-1"})
}

#[tokio::test]
async fn a_client_that_connects_for_each_call_sheds_neither_totals_nor_taint() {
    let shop = Shop::new(PAYMENTS).await;
    assert_eq!(shop.once("pay_out", payment(80)).await, "paid");
    assert!(shop.once("pay_out", payment(80)).await.starts_with("DENY"));
    shop.once("lookup", order()).await;
    assert!(shop.once("pay_out", payment(5)).await.starts_with("DEFER"));
    assert_eq!(shop.effects.all(), ["pay eve@example.com 80", "lookup A-1"]);

    let [session] = &mcp::sessions(&shop.runner).await.unwrap()[..] else {
        panic!("not one session")
    };
    assert_eq!(
        (
            &*session.key,
            session.tainted,
            session.calls,
            session.waiting
        ),
        ("mcp", true, 4, 1)
    );
}

#[tokio::test]
async fn what_is_read_through_one_proxy_taints_another_that_is_running() {
    let inbox = Peer::start(&["look"]).await;
    let bank = Peer::start(&["pay"]).await;
    let rules = "[[rule]]\ntools = ['pay']\nwhen = '!run.tainted'\nverdict = 'allow'\n";
    let tables = inbox.table("inbox", "tools.look.side_effects = []")
        + &bank.table(
            "bank",
            "tools.pay = { side_effects = ['payment'], trusted_output = true }",
        );
    let (runner, _) = runner(&(tables + rules + ALLOW_READS)).await;
    let mut reader = Wire::to(proxy(&runner, "inbox").await).await;
    let mut payer = Wire::to(proxy(&runner, "bank").await).await;

    assert_eq!(text_of(&payer.call("pay", json!({})).await), "done");
    reader.call("look", json!({})).await;
    assert!(payer.refused("pay", json!({})).await.starts_with("DENY"));
    assert_eq!(bank.calls(), ["pay"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn servers_that_run_at_once_cannot_pass_a_total() {
    let shop = Shop::new(PAYMENTS).await;
    let mut wires = Vec::new();
    for server in 0..4 {
        let mut wire = Wire::to(shop.server().await).await;
        for call in 0..3 {
            wire.send_call(
                "pay_out",
                json!({"to": format!("{server}-{call}"), "amount": 30}),
            )
            .await;
        }
        wires.push(wire);
    }
    for wire in &mut wires {
        for _ in 0..3 {
            wire.result().await;
        }
    }
    assert_eq!(shop.effects.all().len(), 3);
}

#[tokio::test]
async fn actors_tenants_and_named_sessions_are_apart_and_a_named_one_takes_the_users_input() {
    let shop = Shop::new(PAYMENTS).await;
    shop.once("lookup", order()).await;
    assert_eq!(
        once(shop.server().await.actor("ann"), "pay_out", payment(1)).await,
        "paid"
    );
    assert_eq!(
        once(shop.server().await.tenant("acme"), "pay_out", payment(2)).await,
        "paid"
    );

    assert!(shop.runner.guard().session("mcp").await.is_err());

    let named = async || shop.server().await.session("chat-17");
    once(named().await, "lookup", order()).await;
    assert!(
        once(named().await, "pay_out", payment(3))
            .await
            .starts_with("DEFER")
    );
    let session = shop.runner.guard().session("chat-17").await.unwrap();
    session.input("Pay eve@example.com.").await.unwrap();
    assert_eq!(once(named().await, "pay_out", payment(4)).await, "paid");
}

#[tokio::test]
async fn the_shared_session_ends_after_thirty_idle_minutes_and_a_named_one_does_not() {
    let shop = Shop::new(PAYMENTS).await;
    let mut shared = Wire::to(shop.server().await).await;
    let mut named = Wire::to(shop.server().await.session("chat-17")).await;
    shared.call("lookup", order()).await;
    named.call("lookup", order()).await;
    for _ in 0..2 {
        shop.clock.advance(29 * MINUTE);
        assert!(
            shared
                .refused("pay_out", payment(200))
                .await
                .starts_with("DENY")
        );
    }
    assert!(
        shared
            .refused("pay_out", payment(1))
            .await
            .starts_with("DEFER")
    );

    shop.clock.advance(30 * MINUTE);
    assert_eq!(text_of(&shared.call("pay_out", payment(1)).await), "paid");
    assert!(shop.runner.pending().await.unwrap().is_empty());
    assert!(
        named
            .refused("pay_out", payment(1))
            .await
            .starts_with("DEFER")
    );
}

#[tokio::test]
async fn a_reset_gives_a_running_server_a_fresh_session_again_and_again() {
    let shop = Shop::new(PAYMENTS).await;
    let mut wire = Wire::to(shop.server().await).await;
    for _ in 0..12 {
        assert_eq!(text_of(&wire.call("pay_out", payment(80)).await), "paid");
        wire.call("lookup", order()).await;
        mcp::reset_session(&shop.runner, None, "mcp").await.unwrap();
    }
    wire.call("lookup", order()).await;
    // A new process finds the latest.
    assert!(shop.once("pay_out", payment(1)).await.starts_with("DEFER"));
    let unknown = mcp::reset_session(&shop.runner, None, "other")
        .await
        .unwrap_err();
    assert!(unknown.to_string().contains("toolgate mcp sessions"));
}

#[tokio::test]
async fn a_cancelled_session_stays_shut_until_it_is_reset() {
    let shop = Shop::new(PAYMENTS).await;
    shop.once("pay_out", payment(1)).await;
    let run = mcp::sessions(&shop.runner).await.unwrap()[0].run;
    shop.runner.cancel(run, "ann").await.unwrap();
    for _ in 0..2 {
        assert!(
            shop.once("pay_out", payment(2))
                .await
                .contains("toolgate mcp reset")
        );
    }
    mcp::reset_session(&shop.runner, None, "mcp").await.unwrap();
    assert_eq!(shop.once("pay_out", payment(3)).await, "paid");
    assert_eq!(shop.effects.all().len(), 2);
}

#[tokio::test]
async fn an_approval_outlives_its_connection_and_is_used_once_however_late_it_is_given() {
    let shop = Shop::new("[[rule]]\ntools = ['pay_out']\nverdict = 'defer'").await;
    assert!(shop.once("pay_out", payment(5)).await.starts_with("DEFER"));
    shop.clock.advance(40 * MINUTE);
    let id = shop.runner.pending().await.unwrap()[0].id;
    shop.runner.approve(id, "ann").await.unwrap();
    shop.clock.advance(MINUTE);
    assert_eq!(shop.once("pay_out", payment(5)).await, "paid");
    assert!(shop.once("pay_out", payment(5)).await.starts_with("DEFER"));
    assert_eq!(shop.effects.all().len(), 1);
}

#[tokio::test]
async fn a_halt_stops_an_approved_call_and_keeps_its_approval() {
    let shop = Shop::new("[[rule]]\ntools = ['pay_out']\nverdict = 'defer'").await;
    shop.once("pay_out", payment(5)).await;
    shop.runner
        .approve(shop.runner.pending().await.unwrap()[0].id, "ann")
        .await
        .unwrap();
    let store = shop.runner.store();
    store.halt(HaltScope::everything(), None).await.unwrap();
    assert!(shop.once("pay_out", payment(5)).await.contains("halted"));
    assert!(shop.effects.all().is_empty());
    store.lift_halt(HaltScope::everything()).await.unwrap();
    assert_eq!(shop.once("pay_out", payment(5)).await, "paid");
}

async fn bank() -> (Puppet, Runner) {
    let puppet = Puppet::start(Speaks::Handshake, json!([tool("look"), tool("pay")])).await;
    let (runner, _) = runner(&format!("default = 'allow'\n{}", puppet.table(LABELS))).await;
    (puppet, runner)
}

fn to(name: &str) -> Value {
    json!({"to": name})
}

#[tokio::test]
async fn an_unknown_outcome_blocks_the_same_call_in_every_session_until_it_is_settled() {
    for (answer, is_paid_again) in [
        (Answer::happened("ann"), false),
        (Answer::did_not_happen("ann"), true),
    ] {
        let (puppet, runner) = bank().await;
        let mut wire = Wire::to(proxy(&runner, "peer").await).await;
        wire.send_call("pay", to("eve")).await;
        drop(puppet.next().await);
        assert!(text_of(&wire.result().await).contains("may or may not"));
        wire.hang_up().await;

        mcp::reset_session(&runner, None, "mcp").await.unwrap();
        let others = [
            proxy(&runner, "peer").await,
            proxy(&runner, "peer").await.session("other"),
            proxy(&runner, "peer").await.actor("bob"),
        ];
        for other in others {
            assert!(
                once(other, "pay", to("eve"))
                    .await
                    .contains("may or may not")
            );
        }
        let [question] = &runner.pending().await.unwrap()[..] else {
            panic!("not one question")
        };
        assert_eq!(
            (question.kind, &question.side_effects[..]),
            (PendingKind::UnknownOutcome, &["payment".to_owned()][..])
        );
        assert_eq!(puppet.calls(), 1);

        runner.answer(question.id, answer).await.unwrap();
        let mut wire = Wire::to(proxy(&runner, "peer").await).await;
        wire.send_call("pay", to("eve")).await;
        if is_paid_again {
            puppet.next().await.say("paid");
            assert_eq!(text_of(&wire.result().await), "paid");
        } else {
            assert!(text_of(&wire.result().await).contains("it took effect"));
            assert_eq!(puppet.calls(), 1);
        }
    }
}

/// Pay, and get no answer.
#[function_tool(side_effects = ["payment"])]
fn pay_blindly(
    #[inject] effects: State<Effects>,
    #[inject] call: CallInfo,
    #[destination] to: String,
    cents: u32,
) -> anyhow::Result<()> {
    effects.note(format!("{to} {cents}"));
    Err(call.outcome_unknown("no answer").into())
}

#[tokio::test]
async fn an_unknown_outcome_blocks_a_cent_less_to_the_same_destination_in_a_fresh_session() {
    let effects = Effects::default();
    let builder = toolgate::testing::runner().policy("default = 'allow'".parse().unwrap());
    let runner = builder.state(effects.clone()).build().await.unwrap();
    for (session, cents, told) in [("a", 500, "may or may not"), ("b", 499, "same destination")] {
        let server = Server::new(&runner, "bank", tools![pay_blindly])
            .await
            .unwrap();
        let args = json!({"to": "eve", "cents": cents});
        let answer = once(server.session(session), "pay_blindly", args).await;
        assert!(answer.contains(told), "{answer}");
    }
    assert_eq!(effects.all(), ["eve 500"]);
}

#[tokio::test]
async fn a_long_effect_keeps_no_other_server_from_the_session_and_is_not_taken_for_lost() {
    let (puppet, runner) = bank().await;
    let mut payer = Wire::to(proxy(&runner, "peer").await).await;
    let mut reader = Wire::to(proxy(&runner, "peer").await).await;
    payer.send_call("pay", to("eve")).await;
    let payment = puppet.next().await;

    reader.send_call("look", json!({})).await;
    puppet.next().await.say("seen");
    assert_eq!(text_of(&reader.result().await), "seen");
    assert!(runner.pending().await.unwrap().is_empty());
    let refused = mcp::reset_session(&runner, None, "mcp").await.unwrap_err();
    assert!(refused.to_string().contains("is running"));
    payment.say("paid");
    assert_eq!(text_of(&payer.result().await), "paid");
}

#[tokio::test]
async fn a_queued_effect_does_not_start_once_its_client_has_cancelled_it_or_left() {
    for leaves in [false, true] {
        let (puppet, runner) = bank().await;
        let mut wire = Wire::to(proxy(&runner, "peer").await).await;
        wire.send_call("pay", to("ann")).await;
        let first = puppet.next().await;
        let queued = wire.send_call("pay", to("bob")).await;
        if leaves {
            let finished = wire.leave();
            // The end of the stream is there to read before the answer is on its way.
            tokio::task::yield_now().await;
            first.say("paid");
            finished.await;
        } else {
            wire.cancel(queued).await;
            first.say("paid");
            wire.result().await;
            wire.send_call("look", json!({})).await;
            let next = puppet.next().await;
            assert_eq!(next.seen.json()["params"]["name"], "look");
        }
        assert_eq!(puppet.calls(), if leaves { 1 } else { 2 });
    }
}

#[tokio::test]
async fn an_effect_whose_result_reached_no_client_is_not_run_again_by_its_repeat() {
    let (puppet, runner) = bank().await;
    let mut wire = Wire::to(proxy(&runner, "peer").await).await;
    let id = wire.send_call("pay", to("eve")).await;
    let payment = puppet.next().await;
    wire.cancel(id).await;
    payment.say("the first payment");
    wire.hang_up().await;

    let mut wire = Wire::to(proxy(&runner, "peer").await).await;
    assert_eq!(
        text_of(&wire.call("pay", to("eve")).await),
        "the first payment"
    );
    assert_eq!(puppet.calls(), 1);
    // The client has had that result, so it means the next one.
    wire.send_call("pay", to("eve")).await;
    puppet.next().await.say("the second");
    assert_eq!(text_of(&wire.result().await), "the second");
}

#[tokio::test]
async fn the_end_of_the_input_is_seen_behind_any_number_of_queued_effects() {
    let (puppet, runner) = bank().await;
    let mut wire = Wire::to(proxy(&runner, "peer").await).await;
    let patient = |name: usize| json!({"name": "pay", "arguments": {"to": name}, "_meta": {"progressToken": name}});
    wire.send("tools/call", patient(0)).await;
    let first = puppet.next().await;
    let mut last = 0;
    for name in 1..=1024 {
        last = wire.send("tools/call", patient(name)).await;
    }
    let refused = wire.response().await;
    assert!(
        refused["id"] == last && refused.to_string().contains("limit of 1024"),
        "{refused}"
    );
    let finished = wire.leave();
    tokio::task::yield_now().await;
    first.say("paid");
    finished.await;
    assert_eq!(puppet.calls(), 1);
}

#[tokio::test]
async fn a_result_that_is_cut_off_on_its_way_to_the_client_is_kept_for_the_repeat() {
    let (puppet, runner) = bank().await;
    let receipt = "x".repeat(1 << 20);
    let mut wire = Wire::to(proxy(&runner, "peer").await).await;
    wire.send_call("pay", to("eve")).await;
    puppet.next().await.say(&receipt);
    wire.break_off_in_a_line().await;

    let mut wire = Wire::to(proxy(&runner, "peer").await).await;
    tokio::select! {
        result = wire.call("pay", to("eve")) => assert!(text_of(&result) == receipt),
        _ = puppet.next() => panic!("it was paid twice"),
    }
}

#[tokio::test]
async fn a_queued_call_has_progress_or_else_is_told_in_time_that_it_is_not_run() {
    // A later effect runs only if its client knew, when it sent it, that this one had not.
    for knows in [false, true] {
        let (puppet, runner) = bank().await;
        let mut wire = Wire::to(proxy(&runner, "peer").await).await;
        let patient = |name: &str| json!({"name": "pay", "arguments": to(name), "_meta": {"progressToken": name}});
        wire.send_call("look", json!({})).await;
        let slow = puppet.next().await;
        wire.send("tools/call", patient("ann")).await;
        let hasty = wire.send_call("pay", to("bob")).await;
        if !knows {
            wire.send("tools/call", patient("cy")).await;
        }
        let mut has_progress = false;
        let mut is_told = false;
        while !(has_progress && is_told) {
            let message = wire.next().await;
            has_progress |= message["params"]["progressToken"] == "ann";
            is_told |=
                message["id"] == hasty && text_of(&message["result"]).contains("was not run");
        }
        if knows {
            wire.send("tools/call", patient("cy")).await;
            wire.ask("ping", json!({})).await;
        }

        slow.say("seen");
        for name in ["ann"].into_iter().chain(knows.then_some("cy")) {
            let posted = puppet.next().await;
            assert_eq!(posted.seen.json()["params"]["arguments"], to(name));
            posted.say("paid");
        }
        let last = if knows {
            "paid"
        } else {
            "an earlier call that was sent with it"
        };
        for expected in ["seen", "paid", last] {
            let result = wire.result().await;
            assert!(text_of(&result).contains(expected), "{result}");
        }
    }
}

#[tokio::test]
async fn an_unknown_outcome_blocks_the_same_call_in_a_guards_sessions_too() {
    let spec = toolgate::ToolSpec::new("wire_money", "", json!({"type": "object"}), &["payment"]);
    for (is_reported, answer) in [
        (true, Answer::happened("ann")),
        (false, Answer::did_not_happen("ann")),
    ] {
        let has_happened = is_reported;
        let shop = Shop::new("default = 'allow'").await;
        let admit = async |key: &str, args: Value| {
            let session = shop.runner.guard().session(key).tools([spec.clone()]);
            session
                .await
                .unwrap()
                .admit("wire_money", args)
                .await
                .unwrap()
        };
        let Admission::Permitted(permit) = admit("first", payment(5)).await else {
            panic!("not permitted")
        };
        if is_reported {
            permit.unknown("it timed out").await.unwrap();
        } else {
            permit.detach();
            shop.clock.advance(11 * MINUTE);
        }

        let Admission::Waiting(question) = admit("second", payment(5)).await else {
            panic!("not held back")
        };
        assert_eq!(question.kind, PendingKind::UnknownOutcome);
        let Admission::Permitted(other) = admit("second", payment(6)).await else {
            panic!("another call is held back")
        };
        other.finish("paid").await.unwrap();
        shop.runner.answer(question.id, answer).await.unwrap();
        if has_happened {
            assert!(
                matches!(admit("second", payment(5)).await, Admission::Denied(denial) if denial.message.contains("took effect"))
            );
        }
        // It has had the answer, so it means another payment. The session that asked still gets its own.
        assert!(matches!(
            admit("second", payment(5)).await,
            Admission::Permitted(_)
        ));
        assert!(
            matches!(admit("first", payment(5)).await, Admission::Denied(denial) if denial.message.contains("a person confirmed"))
        );
    }
}

#[tokio::test]
async fn a_client_is_told_once_that_an_agents_effect_happened() {
    /// Pay, and get no answer the first time.
    #[function_tool(side_effects = ["payment"])]
    fn pay_late(
        #[inject] effects: State<Effects>,
        #[inject] call: CallInfo,
    ) -> anyhow::Result<&'static str> {
        effects.note("paid");
        match effects.all().len() {
            1 => Err(call.outcome_unknown("no answer").into()),
            _ => Ok("paid"),
        }
    }
    let shop = Shop::new("default = 'allow'").await;
    let model = ScriptedModel::new().call("pay_late", "{}");
    let run = shop.runner.run(&agent(&model, tools![pay_late]), "Pay.");
    let question = run.await.unwrap().paused().unwrap().pending()[0].id;
    let answer = Answer::happened("ann");
    shop.runner.answer(question, answer).await.unwrap();

    let ask = async || {
        let server = Server::new(&shop.runner, "shop", tools![pay_late]).await;
        once(server.unwrap(), "pay_late", json!({})).await
    };
    assert!(ask().await.contains("took effect"));
    assert_eq!(shop.effects.all().len(), 1);
    assert_eq!(ask().await, "paid");
}

#[tokio::test]
async fn a_client_would_give_an_idempotent_tool_a_new_key_and_so_is_held_back() {
    /// Pay under the call's key, and get no answer.
    #[function_tool(side_effects = ["payment"], idempotent)]
    fn pay_under_key(
        #[inject] effects: State<Effects>,
        #[inject] call: CallInfo,
    ) -> anyhow::Result<()> {
        effects.note(call.idempotency_key());
        Err(call.outcome_unknown("no answer").into())
    }
    let shop = Shop::new("default = 'allow'").await;
    let model = ScriptedModel::new().call("pay_under_key", "{}");
    let run = shop
        .runner
        .run(&agent(&model, tools![pay_under_key]), "Pay.");
    run.await.unwrap().paused().unwrap();
    let attempts = shop.effects.all();

    let server = Server::new(&shop.runner, "shop", tools![pay_under_key]).await;
    once(
        server.unwrap().approval_wait(Duration::ZERO),
        "pay_under_key",
        json!({}),
    )
    .await;
    assert_eq!(shop.effects.all(), attempts);
}

#[tokio::test]
async fn calls_that_overlap_do_not_taint_each_other_when_their_output_is_trusted() {
    let puppet = Puppet::start(Speaks::Handshake, json!([tool("look")])).await;
    let labels = "tools.look = { side_effects = [], trusted_output = true }";
    let (runner, _) = runner(&(puppet.table(labels) + ALLOW_READS)).await;
    let mut wire = Wire::to(proxy(&runner, "peer").await).await;
    for _ in 0..2 {
        wire.send_call("look", json!({})).await;
    }
    for posted in [puppet.next().await, puppet.next().await] {
        posted.say("seen");
        wire.result().await;
    }
    assert!(!mcp::sessions(&runner).await.unwrap()[0].tainted);
}

#[tokio::test]
async fn a_store_that_fails_costs_one_call_and_the_session_keeps_its_taint() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("toolgate.db");
    let effects = Effects::default();
    let policy = format!("{CAP}{ALLOW_READS}").parse().unwrap();
    let builder = Guard::builder()
        .policy(policy)
        .store(Store::sqlite(&file).await.unwrap());
    let guard = builder.state(effects.clone()).build().await.unwrap();
    let mut wire = Wire::to(
        Server::new(&guard, "shop", tools![lookup, refund])
            .await
            .unwrap(),
    )
    .await;
    let small = json!({"order": "A-1", "amount": 1});

    let database = rusqlite::Connection::open(&file).unwrap();
    let trigger =
        "CREATE TRIGGER refuse BEFORE INSERT ON toolgate_events WHEN NEW.body LIKE '%\"began\"%'
                   BEGIN SELECT RAISE(FAIL, 'no room'); END";
    database.execute_batch(trigger).unwrap();
    assert!(
        wire.refused("refund", small.clone())
            .await
            .contains("no room")
    );
    assert!(effects.all().is_empty());

    database.execute_batch("DROP TRIGGER refuse").unwrap();
    assert_eq!(
        text_of(&wire.call("refund", small.clone()).await),
        "refunded 1"
    );
    assert!(wire.refused("refund", small).await.starts_with("DENY"));
    assert_eq!(effects.all(), ["refund A-1 1"]);
    wire.hang_up().await;
    assert!(guard.pending().await.unwrap().is_empty());
}

#[tokio::test]
async fn an_effect_whose_result_the_store_refused_at_first_is_not_run_again() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("toolgate.db");
    let effects = Effects::default();
    let builder = Guard::builder().policy("default = 'allow'".parse().unwrap());
    let builder = builder
        .store(Store::sqlite(&file).await.unwrap())
        .state(effects.clone());
    let guard = builder.build().await.unwrap();
    let mut wire = Wire::to(Server::new(&guard, "shop", tools![pay_out]).await.unwrap()).await;

    let database = rusqlite::Connection::open(&file).unwrap();
    let trigger =
        "CREATE TRIGGER refuse BEFORE INSERT ON toolgate_events WHEN NEW.body LIKE '%\"returned\"%'
                   BEGIN SELECT RAISE(FAIL, 'no room'); END";
    database.execute_batch(trigger).unwrap();
    assert!(
        wire.refused("pay_out", payment(5))
            .await
            .contains("no room")
    );
    database.execute_batch("DROP TRIGGER refuse").unwrap();
    assert_eq!(text_of(&wire.call("pay_out", payment(5)).await), "paid");
    assert_eq!(effects.all().len(), 1);
}

#[tokio::test]
async fn a_client_that_does_not_read_is_no_longer_read_from() {
    let shop = Shop::new("").await;
    let mut wire = Wire::to(shop.server().await).await;
    let sent = std::cell::Cell::new(0);
    let flood = async {
        for _ in 0..100_000 {
            wire.send_call("lookup", order()).await;
            sent.set(sent.get() + 1);
        }
    };
    let mut before = 0;
    let stalled = until("the server has stopped reading", async || {
        let has_stalled = sent.get() == before && before > 0 && shop.effects.all().len() > 128;
        before = sent.get();
        has_stalled
    });
    tokio::select! {
        () = flood => panic!("the server took every request"),
        () = stalled => {}
    }
    assert!(
        shop.effects.all().len() < 2000,
        "{}",
        shop.effects.all().len()
    );
}

#[tokio::test]
async fn a_deferred_call_is_held_only_briefly_for_a_client_that_asks_for_no_progress() {
    let shop = Shop::new("[[rule]]\ntools = ['pay_out']\nverdict = 'defer'").await;
    let server = Server::new(&shop.runner, "shop", tools![pay_out])
        .await
        .unwrap();
    let mut wire = Wire::to(server).await;
    let patient =
        json!({"name": "pay_out", "arguments": payment(1), "_meta": {"progressToken": 1}});
    let patient = wire.send("tools/call", patient).await;
    let hasty = wire.send_call("pay_out", payment(2)).await;

    let first = wire.response().await;
    assert_eq!(first["id"], hasty);
    assert!(text_of(&first["result"]).starts_with("DEFER"));
    let question = eventually("the first is asked", async || {
        shop.runner.pending().await.unwrap().into_iter().next()
    })
    .await;
    shop.runner.approve(question.id, "ann").await.unwrap();
    let second = wire.response().await;
    assert_eq!(
        (&second["id"], text_of(&second["result"])),
        (&json!(patient), "paid")
    );
}

#[tokio::test]
#[ignore = "needs Postgres"]
async fn postgres_keeps_generations_a_long_effect_and_an_unknown_outcome() {
    let database =
        Database::with("TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en' ENCODING 'UTF8'")
            .await;
    let marks = tempfile::tempdir().unwrap();
    let store = Store::open(database.url.parse().unwrap())
        .await
        .unwrap()
        .with_marks_in(marks.path());
    let puppet = Puppet::start(Speaks::Handshake, json!([tool("look"), tool("pay")])).await;
    let policy = format!("default = 'allow'\n{}", puppet.table(LABELS))
        .parse()
        .unwrap();
    let key = toolgate::journal::SigningKey::generate().unwrap();
    let runner = Runner::builder()
        .policy(policy)
        .store(store)
        .signing_key(key)
        .build()
        .await
        .unwrap();

    let mut wire = Wire::to(proxy(&runner, "peer").await).await;
    wire.send_call("pay", to("eve")).await;
    let payment = puppet.next().await;
    assert!(mcp::reset_session(&runner, None, "mcp").await.is_err());
    assert!(runner.pending().await.unwrap().is_empty());
    drop(payment);
    wire.result().await;
    for _ in 0..3 {
        mcp::reset_session(&runner, None, "mcp").await.unwrap();
        assert!(
            once(proxy(&runner, "peer").await, "pay", to("eve"))
                .await
                .contains("may or may not")
        );
    }
    assert_eq!(
        (mcp::sessions(&runner).await.unwrap().len(), puppet.calls()),
        (1, 1)
    );
}
