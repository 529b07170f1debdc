//! A running process follows its policy file.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use toolgate::prelude::*;
use toolgate::testing::{self, ManualClock, ScriptedModel};
use tracing::instrument::WithSubscriber as _;

use super::{office, refund_of};
use crate::support::{Effects, agent};

/// An edit is in force after so long.
const MOMENT: Duration = Duration::from_millis(400);

/// A file that has only just changed may be half written, and is not read yet.
fn write_a_moment_ago(path: &Path, text: &str) {
    std::fs::write(path, text).unwrap();
    let file = std::fs::File::options().write(true).open(path).unwrap();
    file.set_modified(SystemTime::now() - MOMENT).unwrap();
}

#[tokio::test]
async fn an_edit_takes_effect_and_a_broken_one_keeps_the_last_good_policy() {
    let folder = tempfile::tempdir().unwrap();
    let effects = Effects::default();
    let file = folder.path().join("toolgate.toml");
    let log = folder.path().join("log");
    std::fs::write(&file, "default = 'deny'").unwrap();
    let clock = ManualClock::new();
    let store = Store::memory().unwrap().with_clock(clock.clone());
    let runner = testing::runner()
        .store(store)
        .policy(Policy::load(&file).unwrap())
        .state(effects.clone());
    let runner = runner.build().await.unwrap();
    // Far from the edits' real times, so that none looks as if an effect had made it.
    clock.advance(Duration::from_secs(3600));
    let agent = agent(
        &ScriptedModel::new()
            .call("refund", refund_of(5))
            .say("Done."),
        office(),
    );

    for (edit, refunds, complaint) in [
        (
            Some("rule = [{tools = ['refund'], verdict = 'allow'}]"),
            1,
            None,
        ),
        (
            Some("rule = [{tools = ['refnd'], verdict = 'deny'}]"),
            2,
            Some("did you mean `refund`?"),
        ),
        (None, 3, Some("cannot read the policy")),
        (Some("default = 'deny'"), 3, None),
        (
            Some("default = 'allow'\nrequire_gates = ['stage0']"),
            3,
            Some("requires the gate"),
        ),
    ] {
        match edit {
            Some(text) => write_a_moment_ago(&file, text),
            None => std::fs::remove_file(&file).unwrap(),
        }
        clock.advance(MOMENT);
        let writer = Arc::new(std::fs::File::create(&log).unwrap());
        let traces = tracing_subscriber::fmt()
            .with_max_level(tracing::Level::ERROR)
            .with_writer(writer);
        runner
            .run(&agent, "Go.")
            .into_future()
            .with_subscriber(traces.finish())
            .await
            .unwrap()
            .finished()
            .unwrap();

        let logged = std::fs::read_to_string(&log).unwrap();
        assert_eq!(effects.all().len(), refunds, "{edit:?}");
        assert_eq!(
            logged.contains("NOT IN FORCE"),
            complaint.is_some(),
            "{edit:?}: {logged}"
        );
        assert!(logged.contains(complaint.unwrap_or_default()), "{logged}");
    }
}

#[tokio::test]
async fn a_file_that_may_be_half_written_is_not_taken_up() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("toolgate.toml");
    let agent = agent(
        &ScriptedModel::new()
            .call("refund", refund_of(5))
            .say("Done."),
        office(),
    );
    // On a busy machine the file may have settled before the call is judged, and then the attempt shows nothing.
    for _ in 0..50 {
        std::fs::write(&file, "default = 'allow'\n[[rule]]\nverdict = 'deny'").unwrap();
        let effects = Effects::default();
        let policy = Policy::load(&file).unwrap();
        let runner = testing::runner()
            .policy(policy)
            .state(effects.clone())
            .build()
            .await
            .unwrap();
        let began = Instant::now();
        std::fs::write(&file, "default = 'allow'").unwrap();
        runner.run(&agent, "Go.").await.unwrap().finished().unwrap();
        if began.elapsed() < Duration::from_millis(150) {
            return assert!(effects.all().is_empty());
        }
    }
    panic!("no run was quick enough");
}
