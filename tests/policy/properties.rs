//! What holds for every policy.

use futures_util::FutureExt as _;
use proptest::prelude::*;
use proptest::sample::select;
use toolgate::prelude::*;
use toolgate::testing::PolicyTest;

use super::refund_of;
use crate::support::seeded;

fn verdict() -> impl Strategy<Value = &'static str> {
    select(&["allow", "defer", "deny"][..])
}

fn rule(verdict: impl Strategy<Value = &'static str>) -> impl Strategy<Value = String> {
    let tools = select(
        &[
            "",
            "tools = ['refund']",
            "tools = ['re*']",
            "tools = ['lookup', 'remove_file']",
        ][..],
    );
    let effects = [
        "",
        "",
        "side_effects = []",
        "side_effects = ['payment']",
        "side_effects = ['data_deletion']",
    ];
    let when = [
        "",
        "",
        "when = 'has(args.amount) && args.amount > 100'",
        "when = 'false'",
        "when = 'args.amount < 9'",
    ];
    (
        tools,
        select(effects.to_vec()),
        select(when.to_vec()),
        verdict,
    )
        .prop_map(|(tools, effects, when, verdict)| {
            format!("{tools}\n{effects}\n{when}\nverdict = '{verdict}'")
        })
}

/// Rules that each have a name of their own.
fn rules() -> impl Strategy<Value = Vec<String>> {
    let name = |(number, rule)| format!("[[rule]]\nname = 'r{number}'\n{rule}\n");
    prop::collection::vec(rule(verdict()), 0..7)
        .prop_map(move |rules| rules.into_iter().enumerate().map(name).collect())
}

/// As tables, which have no schema, so that a rule may read an argument that a call lacks.
const TOOLS: &str = "[tools]
refund = { side_effects = ['payment'], destinations = ['order'] }
lookup = { side_effects = [] }
remove_file = { side_effects = ['data_deletion'], destinations = ['id'] }";

/// For each of some calls, the verdict and the rules that gave it. A fault denies.
fn decide(default: &str, rules: &[String]) -> Vec<(Verdict, Vec<String>)> {
    let policy = format!(
        "default = '{default}'\nallow_unknown_tools = true\n{}\n{TOOLS}",
        rules.concat()
    );
    let calls = [
        ("refund", refund_of(5)),
        ("refund", refund_of(500)),
        ("lookup", json!({"order": "A-1"})),
        ("remove_file", json!({"id": "1"})),
    ];
    let test = PolicyTest::new(policy.parse().unwrap(), Vec::new()).unwrap();
    let decide = |(name, args): (&str, Value)| {
        let run =
            serde_json::from_value(json!({"input": "", "calls": [{"tool": name, "args": args}]}))
                .unwrap();
        let tested = test
            .run(&run)
            .now_or_never()
            .expect("no limit, so no store")
            .unwrap()
            .remove(0);
        (
            tested.verdict,
            if tested.fault {
                vec![tested.reason]
            } else {
                tested.rules
            },
        )
    };
    calls.map(decide).into()
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn the_order_of_rules_never_matters(
        default in verdict(),
        (rules, shuffled) in rules().prop_flat_map(|rules| (Just(rules.clone()), Just(rules).prop_shuffle())),
    ) {
        prop_assert_eq!(decide(default, &rules), decide(default, &shuffled));
    }

    /// A `defer` rule turns the default's DENY into a question, which is how a tool is offered for approval.
    #[test]
    fn adding_a_deny_or_defer_rule_never_widens(
        default in verdict(),
        rules in rules(),
        added in rule(select(&["defer", "deny"][..])),
    ) {
        let more = [rules.clone(), vec![format!("[[rule]]\nname = 'added'\n{added}\n")]].concat();
        for ((before, by), (after, _)) in decide(default, &rules).into_iter().zip(decide(default, &more)) {
            let was_default = by.is_empty();
            prop_assert!(after >= before || (was_default && after == Verdict::Defer && added.contains("'defer'")));
        }
    }

    #[test]
    fn adding_a_guard_never_widens(
        default in verdict(),
        rules in rules(),
        guards in prop::collection::vec(rule(select(&["defer", "deny"][..])), 1..4),
    ) {
        let mut policy = rules;
        for guard in guards {
            let before = decide(default, &policy);
            policy.push(format!("[[guard]]\n{guard}\n"));
            for ((before, _), (after, _)) in before.into_iter().zip(decide(default, &policy)) {
                prop_assert!(after >= before);
            }
        }
    }

    #[test]
    fn no_condition_makes_the_engine_panic(
        words in prop::collection::vec(select(&[
            "args", "run", "call", "actor", ".amount", ".order", ".vouches", ".count", ".sum", ".destinations", ".all",
            ".size", ".substring", "has", "under", "host", ".matches", ".succeeded", "timestamp", "duration", "time.now",
            "size", "(", ")", "()", "[", "]", "{", "}", ",", ":", "?", "x",
            "1", "-", "0.0", "\"é\"", "null", " in ", "+", "/", "%", "&&", "!", "==", ">",
        ][..]), 1..8),
    ) {
        let rule = format!("[[rule]]\nwhen = '{}'\nverdict = 'deny'\n", words.concat());
        match Policy::parse(&rule) {
            Ok(_) => prop_assert!(decide("allow", &[rule]).iter().all(|(verdict, _)| *verdict != Verdict::Defer)),
            Err(error) => prop_assert_eq!(error.line(), Some(2)),
        }
    }
}
