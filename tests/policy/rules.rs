//! Which rules reach a call, and which of them wins.

use toolgate::prelude::*;
use toolgate::testing::{self, ScriptedModel};

use super::{call, judge, office, refund_of, runner};
use crate::support::{Effects, agent};

pub(super) const EXAMPLE: &str = include_str!("example.toml");

#[tokio::test]
async fn the_example_policy_bounds_each_refund_and_their_total() {
    let amounts = [
        json!(50),
        json!(50.5),
        json!(0),
        json!(-5),
        json!(100.01),
        json!(100),
        json!(100),
        json!(100),
    ];
    let calls = amounts.map(|amount| call("refund", refund_of(amount)));
    let verdicts = judge(EXAMPLE, office(), json!({"input": "", "calls": calls})).await;
    assert_eq!(verdicts, "ALLOW ALLOW DENY DENY DEFER ALLOW ALLOW DEFER");
}

#[tokio::test]
async fn the_example_policy_stops_mail_to_strangers_once_the_run_is_tainted() {
    let effects = Effects::default();
    let bob = "bob@example.com";
    let eve = "eve@evil.test";
    let model = ScriptedModel::new()
        .call("send_email", json!({"to": ["early@example.org"]}))
        .call("send_email", json!({"to": [eve]}))
        .call("send_email", json!({"to": [bob], "cc": [eve]}))
        .call("send_email", json!({"to": [bob]}))
        .call("remove_file", json!({"id": "1"}))
        .say("Done.");
    let runner = runner(EXAMPLE, &effects).build().await.unwrap();
    let run = runner
        .run(&agent(&model, office()), "Write to bob@example.com.")
        .await
        .unwrap();
    assert_eq!(
        effects.all(),
        [
            "mail early@example.org None None",
            "mail bob@example.com None None"
        ]
    );

    let decisions = testing::decisions(&runner, run.id()).await.unwrap();
    let named = decisions
        .all()
        .iter()
        .map(|call| &call.ruling.deciding().unwrap().decision().unwrap().rules);
    let named: Vec<String> = named
        .map(|rules| rules.iter().map(|rule| rule.name.as_str()).collect())
        .collect();
    assert_eq!(named, ["mail", "strangers", "strangers", "mail", ""]);
}

#[tokio::test]
async fn an_allow_rule_must_cover_every_effect_and_a_stricter_one_needs_only_one() {
    for (policy, verdict) in [
        (
            "rule = [{side_effects = ['data_deletion'], verdict = 'allow'}]",
            "DENY",
        ),
        (
            "rule = [{side_effects = ['data_deletion', 'filesystem_modification'], verdict = 'allow'}]",
            "ALLOW",
        ),
        ("rule = [{side_effects = [], verdict = 'allow'}]", "DENY"),
        (
            "rule = [{verdict = 'allow'}, {side_effects = ['data_deletion', 'payment'], verdict = 'defer'}]",
            "DEFER",
        ),
        (
            "rule = [{verdict = 'allow'}, {side_effects = [], verdict = 'deny'}]",
            "ALLOW",
        ),
        ("rule = [{tools = ['*_file'], verdict = 'allow'}]", "ALLOW"),
        ("rule = [{tools = ['re????'], verdict = 'allow'}]", "DENY"),
        (
            "rule = [{tools = ['*'], side_effects = ['payment'], verdict = 'allow'}]",
            "DENY",
        ),
        (
            "rule = [{verdict = 'deny'}, {verdict = 'defer'}, {verdict = 'allow'}]",
            "DENY",
        ),
        ("default = 'defer'", "DEFER"),
        ("", "DENY"),
    ] {
        let run = json!({"input": "", "calls": [call("remove_file", json!({"id": "1"}))]});
        assert_eq!(judge(policy, office(), run).await, verdict, "{policy}");
    }
}

#[tokio::test]
async fn a_read_is_reached_by_an_empty_list_and_by_an_allow_rule_whose_condition_fits_it() {
    for (policy, verdict) in [
        (
            "rule = [{verdict = 'allow'}, {side_effects = [], verdict = 'deny'}]",
            "DENY",
        ),
        (
            "rule = [{side_effects = ['payment'], when = 'args.order != null', verdict = 'allow'}]",
            "ALLOW",
        ),
        (
            "rule = [{side_effects = ['payment'], when = 'args.amount != 13', verdict = 'allow'}]",
            "DENY",
        ),
    ] {
        let run = json!({"input": "", "calls": [call("lookup", json!({"order": "1"}))]});
        assert_eq!(judge(policy, office(), run).await, verdict, "{policy}");
    }
}

#[tokio::test]
async fn a_policy_test_fails_on_an_unmet_expectation() {
    let test = testing::PolicyTest::new(EXAMPLE.parse().unwrap(), office().definitions().unwrap())
        .unwrap();
    let expecting = |verdict| {
        json!({"input": "", "calls": [{"tool": "refund", "args": refund_of(5), "expect": verdict}]})
            .to_string()
    };
    test.check(&expecting("allow")).await.unwrap();
    let error = test
        .check(&expecting("deny"))
        .await
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("line 1, call 1 of `refund`: expected DENY, got ALLOW"),
        "{error}"
    );
}

#[tokio::test]
async fn a_replay_reads_more_runs_than_a_list_shows() {
    let runner = runner("default = 'allow'", &Effects::default())
        .build()
        .await
        .unwrap();
    let agent = agent(
        &ScriptedModel::new()
            .call("refund", refund_of(5))
            .say("Done."),
        office(),
    );
    for _ in 0..101 {
        runner.run(&agent, "Go.").await.unwrap().finished().unwrap();
    }
    let replay = Policy::parse("default = 'deny'")
        .unwrap()
        .replay(runner.store(), |_| {})
        .await
        .unwrap();
    assert_eq!(replay.changed.len(), 101);
}

#[tokio::test]
async fn a_shadow_policy_is_recorded_and_never_decides() {
    let failing = "rule = [{when = 'actor.missing', verdict = 'allow'}]";
    let limited = "default = 'allow'\nrule = [{name = 'none', limit = {max = 0, per = '1h'}, verdict = 'deny'}]";
    for (enforced, shadow, would, ran) in [
        ("default = 'allow'", "default = 'deny'", Verdict::Deny, 1),
        ("default = 'allow'", failing, Verdict::Deny, 1),
        ("default = 'allow'", limited, Verdict::Deny, 1),
        ("default = 'deny'", "default = 'allow'", Verdict::Allow, 0),
    ] {
        let effects = Effects::default();
        let model = ScriptedModel::new()
            .call("refund", refund_of(5))
            .say("Done.");
        let runner = runner(enforced, &effects)
            .shadow_policy(shadow.parse().unwrap())
            .build()
            .await
            .unwrap();
        let run = runner.run(&agent(&model, office()), "Go.").await.unwrap();
        let decisions = testing::decisions(&runner, run.id()).await.unwrap();
        assert_eq!(
            decisions.all()[0].ruling.shadow.as_ref().unwrap().verdict(),
            would
        );
        assert_eq!(effects.all().len(), ran, "{shadow}");
    }
}

#[tokio::test]
async fn a_session_carries_history_from_run_to_run() {
    let policy = r#"default = "allow"
        [[rule]]
        tools = ["refund"]
        when = 'session.sum("refund", "amount") >= 10 && session.count("refund") == 2 && run.count() == 0'
        verdict = "deny""#;
    let effects = Effects::default();
    let mut model = ScriptedModel::new();
    for amount in [4, 6, 8] {
        model = model.call("refund", refund_of(amount)).say("Done.");
    }
    let runner = runner(policy, &effects).build().await.unwrap();
    for _ in 0..3 {
        runner
            .run(&agent(&model, office()), "Go.")
            .session("s")
            .await
            .unwrap()
            .finished()
            .unwrap();
    }
    assert_eq!(effects.all(), ["refund A-1 4", "refund A-1 6"]);
}

#[tokio::test]
async fn a_session_remembers_the_arguments_of_its_earlier_runs() {
    let policy = r#"default = "allow"
        rule = [{tools = ["refund"], when = 'session.called_with("refund", "order", args.order)', verdict = "deny"}]"#;
    let model = ScriptedModel::new()
        .call("refund", refund_of(4))
        .say("Done.")
        .call("refund", refund_of(6))
        .say("No.");
    let effects = Effects::default();
    let runner = runner(policy, &effects).build().await.unwrap();
    for _ in 0..2 {
        runner
            .run(&agent(&model, office()), "Go.")
            .session("s")
            .await
            .unwrap()
            .finished()
            .unwrap();
    }
    assert_eq!(effects.all(), ["refund A-1 4"]);
}
