//! Seeded walks over start, approve, reject, expire, crash, resume and policy change.
//!
//! The tool checks the promises at the moment that it acts, against the test's own account of what was approved.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rusqlite::Connection;
use tokio::sync::Notify;
use toolgate::prelude::*;
use toolgate::record::{CallId, Choice, Event, PendingKind, Timestamp};
use toolgate::testing::{ManualClock, ScriptedModel};

use super::{Site, assert_verifies};
use crate::support::agent;

/// Each policy, and the rules by which it defers every call, or `None` if it denies them.
const POLICIES: [(&str, Option<&[&str]>); 4] = [
    ("default = 'allow'", Some(&[])),
    ("[[rule]]\nname = 'a'\nverdict = 'defer'", Some(&["a"])),
    (
        "[[rule]]\nname = 'a'\nverdict = 'defer'\n[[rule]]\nname = 'b'\nverdict = 'defer'",
        Some(&["a", "b"]),
    ),
    ("default = 'deny'", None),
];
const SHORT_TTL: Duration = Duration::from_millis(60);

#[derive(Default)]
struct World {
    policy: usize,
    /// When the present start or resume began.
    since: Timestamp,
    approved: HashMap<(RunId, CallId), Vec<PendingCall>>,
    rejected: HashSet<(RunId, CallId)>,
    done: HashSet<(RunId, u32)>,
    broken: Vec<String>,
}

#[derive(Clone, Default)]
struct Shared {
    world: Arc<Mutex<World>>,
    crash: Arc<AtomicBool>,
    crashed: Arc<Notify>,
}

/// Act.
#[function_tool(side_effects = ["write"])]
async fn act(
    #[inject] shared: State<Shared>,
    #[inject] store: State<Store>,
    #[inject] call: CallInfo,
    n: u32,
) {
    let key = (call.run_id(), call.call_id());
    let last = store
        .read_run(key.0)
        .await
        .ok()
        .and_then(|record| record.entries().last().cloned());
    {
        let world = &mut *shared.world.lock().unwrap();
        let covers = |asked: &PendingCall, rules: &[&str]| {
            !asked.is_expired(world.since)
                && rules.iter().all(|rule| {
                    asked
                        .reasons
                        .iter()
                        .any(|shown| shown.rule.as_deref() == Some(rule))
                })
        };
        let is_approved = |rules: &[&str]| {
            rules.is_empty()
                || world
                    .approved
                    .get(&key)
                    .into_iter()
                    .flatten()
                    .any(|asked| covers(asked, rules))
        };
        let promises = [
            (
                "written before it happens",
                last.is_some_and(|last| last.event == Event::Began { call: key.1 }),
            ),
            (
                "an approval is for one call",
                POLICIES[world.policy].1.is_some_and(is_approved) && !world.rejected.contains(&key),
            ),
            ("at most once", world.done.insert((key.0, n))),
        ];
        world.broken.extend(
            promises
                .iter()
                .filter(|(_, held)| !held)
                .map(|(promise, _)| format!("{promise}: {key:?}")),
        );
    }
    if shared.crash.swap(false, Ordering::SeqCst) {
        shared.crashed.notify_one();
        std::future::pending::<()>().await;
    }
}

/// Walks, and returns how many effects there were.
async fn walk(seed: u64) -> usize {
    let clock = ManualClock::new();
    let site = Site::with_clock(&clock);
    let shared = Shared::default();
    let mut random = fastrand::Rng::with_seed(seed);
    let call = |n: u32| ("act", json!({"n": n}));
    let agent = agent(
        &ScriptedModel::new()
            .calls([call(1), call(2)])
            .calls([call(3)])
            .say("done"),
        tools![act],
    );
    let store = site.store().await;
    let mut runs = 0;
    for _ in 0..40 {
        match random.u8(0..12) {
            0 => shared.world.lock().unwrap().policy = random.usize(0..POLICIES.len()),
            1 => clock.advance(SHORT_TTL),
            2 => shared.crash.store(true, Ordering::SeqCst),
            3..=6 => {
                let Some(asked) = random.choice(store.pending().await.unwrap()) else {
                    continue;
                };
                let choice = match (asked.kind, random.u8(0..4)) {
                    (PendingKind::Approval, 0) => Choice::Rejected,
                    (PendingKind::Approval, _) => Choice::Approved,
                    (_, 0) => Choice::DidNotHappen,
                    _ => Choice::Happened,
                };
                let stands = store
                    .answer(asked.id, Answer::new(choice, "ann"))
                    .await
                    .is_ok();
                let mut world = shared.world.lock().unwrap();
                let key = (asked.run_id, asked.call);
                match choice {
                    Choice::Approved if stands => {
                        world.approved.entry(key).or_default().push(asked)
                    }
                    Choice::Rejected if stands => drop(world.rejected.insert(key)),
                    _ => {}
                }
            }
            step => {
                runs += usize::from(step == 7 || runs == 0);
                let key = runs - random.usize(0..runs.min(3));
                let ttl = if random.u8(0..3) == 0 {
                    SHORT_TTL
                } else {
                    Duration::from_secs(600)
                };
                let policy = {
                    let mut world = shared.world.lock().unwrap();
                    world.since = store.now();
                    POLICIES[world.policy].0
                };
                let runner = site
                    .builder(policy)
                    .await
                    .state(shared.clone())
                    .state(store.clone())
                    .approval_ttl(ttl)
                    .build()
                    .await
                    .unwrap();
                tokio::select! {
                    outcome = runner.run(&agent, "go").id(key).into_future() => drop(outcome.unwrap()),
                    // The worker is fenced off in mid-effect, and to the store it is as dead as a killed one.
                    () = shared.crashed.notified() => {
                        Connection::open(site.database()).unwrap().execute_batch("UPDATE toolgate_runs SET lease_until = 0, epoch = epoch + 1").unwrap();
                    }
                }
            }
        }
    }
    assert_verifies(&site.runner("").await).await;
    let world = shared.world.lock().unwrap();
    assert!(world.broken.is_empty(), "seed {seed}: {:?}", world.broken);
    world.done.len()
}

#[tokio::test]
async fn no_sequence_of_steps_breaks_a_promise() {
    let mut effects = 0;
    for seed in 0..30 {
        effects += walk(seed).await;
    }
    assert!(effects > 60, "only {effects} effects were tried");
}
