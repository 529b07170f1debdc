//! A running process follows its policy file.

use std::sync::Arc;
use std::time::{Duration, Instant};

use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};
use tracing::instrument::WithSubscriber as _;

use super::{office, refund_of};
use crate::support::{Effects, agent};

#[tokio::test]
async fn an_edit_takes_effect_and_a_broken_one_keeps_the_last_good_policy() {
    let (folder, effects) = (tempfile::tempdir().unwrap(), Effects::default());
    let (file, log) = (folder.path().join("toolgate.toml"), folder.path().join("log"));
    std::fs::write(&file, "default = 'deny'").unwrap();
    let runner = testing::runner().policy(Policy::load(&file).unwrap()).state(effects.clone()).build().await.unwrap();
    let agent = agent(&ScriptedModel::new().call("refund", refund_of(5)).say("Done."), office());

    for (edit, refunds, complaint) in [
        (Some("rule = [{tools = ['refund'], verdict = 'allow'}]"), 1, None),
        (Some("rule = [{tools = ['refnd'], verdict = 'deny'}]"), 2, Some("did you mean `refund`?")),
        (None, 3, Some("cannot read the policy")),
        (Some("default = 'deny'"), 3, None),
        (Some("default = 'allow'\nrequire_gates = ['stage0']"), 3, Some("requires the gate")),
    ] {
        edit.map_or_else(|| std::fs::remove_file(&file), |text| std::fs::write(&file, text)).unwrap();
        tokio::time::sleep(Duration::from_millis(400)).await;
        let writer = Arc::new(std::fs::File::create(&log).unwrap());
        let traces = tracing_subscriber::fmt().with_max_level(tracing::Level::ERROR).with_writer(writer);
        runner.run(&agent, "Go.").into_future().with_subscriber(traces.finish()).await.unwrap().finished().unwrap();

        let logged = std::fs::read_to_string(&log).unwrap();
        assert_eq!(effects.all().len(), refunds, "{edit:?}");
        assert_eq!(logged.contains("NOT IN FORCE"), complaint.is_some(), "{edit:?}: {logged}");
        assert!(logged.contains(complaint.unwrap_or_default()), "{logged}");
    }
}

#[tokio::test]
async fn a_file_that_may_be_half_written_is_not_taken_up() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("toolgate.toml");
    let agent = agent(&ScriptedModel::new().call("refund", refund_of(5)).say("Done."), office());
    // On a busy machine the file may have settled before the call is judged, and then the attempt shows nothing.
    for _ in 0..50 {
        std::fs::write(&file, "default = 'allow'\n[[rule]]\nverdict = 'deny'").unwrap();
        let (effects, policy) = (Effects::default(), Policy::load(&file).unwrap());
        let runner = testing::runner().policy(policy).state(effects.clone()).build().await.unwrap();
        let began = Instant::now();
        std::fs::write(&file, "default = 'allow'").unwrap();
        runner.run(&agent, "Go.").await.unwrap().finished().unwrap();
        if began.elapsed() < Duration::from_millis(150) {
            return assert!(effects.all().is_empty());
        }
    }
    panic!("no run was quick enough");
}
