//! One policy decision beside Cedar's, request building included. Cedar is given one policy set for each tool.

use std::collections::HashMap;
use std::hint::black_box;
use std::sync::Arc;

use anyhow::Result;
use cedar_policy::{
    Authorizer, Context, Entities, EntityUid, PolicySet, Request, RestrictedExpression,
};
use toolgate::prelude::*;
use toolgate::{Definition, ToolSpec};
use toolgate_core::policy::{Paths, Review, Rules};
use toolgate_core::record::History;

/// The least CPU, in nanoseconds, that a decision took in several batches.
fn nanos(mut allows: impl FnMut() -> bool) -> f64 {
    let batch = |_| {
        let started = cpu_time::ProcessTime::now();
        (0..20_000).for_each(|_| assert!(black_box(allows())));
        started.elapsed().as_secs_f64() * 1e9 / 20_000.0
    };
    (0..9).map(batch).fold(f64::MAX, f64::min)
}

fn ours(rules: usize, when: &str) -> Result<f64> {
    let text: String = (0..rules)
        .map(|n| format!("[[rule]]\ntools = ['tool_{n}']\nverdict = 'allow'\n{when}\n"))
        .collect();
    let paths = Paths {
        folder: ".".into(),
        resolve: |_| Err(std::io::Error::other("no rule reads a path")),
    };
    let rules = Arc::new(Rules::parse(&text, "policy", paths)?);
    let schema = json!({"type": "object", "properties": {"amount": {"type": "integer"}, "currency": {"type": "string"}}});
    let tool = Definition::new(ToolSpec::new("tool_7", "", schema, &["payment"]))?;
    let intent = Intent::new(&tool, &json!({"amount": 50, "currency": "EUR"}))?;
    Ok(nanos(|| {
        let intent = black_box(intent.clone());
        let review = Review::new(rules.clone(), &intent, &History::default());
        review
            .decision(&intent)
            .is_ok_and(|decision| decision.verdict == Verdict::Allow)
    }))
}

fn cedars(rules: usize, when: &str) -> Result<f64> {
    let set = |n| {
        Ok((
            format!("tool_{n}"),
            format!("permit(principal, action == Action::\"tool_{n}\", resource) {when};")
                .parse()?,
        ))
    };
    let sets: HashMap<String, PolicySet> = (0..rules).map(set).collect::<Result<_>>()?;
    let [user, action, tool]: [EntityUid; 3] = [
        "User::\"ann\"".parse()?,
        "Action::\"tool_7\"".parse()?,
        "Tool::\"tool_7\"".parse()?,
    ];
    let (authorizer, entities) = (Authorizer::new(), Entities::empty());
    Ok(nanos(|| {
        let args = [
            ("amount".into(), RestrictedExpression::new_long(50)),
            (
                "currency".into(),
                RestrictedExpression::new_string("EUR".into()),
            ),
        ];
        let request = Request::new(
            user.clone(),
            action.clone(),
            tool.clone(),
            Context::from_pairs(args).unwrap(),
            None,
        )
        .unwrap();
        authorizer
            .is_authorized(&request, &sets[black_box("tool_7")], &entities)
            .decision()
            == cedar_policy::Decision::Allow
    }))
}

fn main() -> Result<()> {
    println!("\n| Decision | Rules | toolgate, ns | Cedar, ns | Share |\n|---|---|---|---|---|");
    let conditions = [
        (
            "Two clauses",
            "when = 'args.amount <= 100 && args.currency == \"EUR\"'",
            "when { context.amount <= 100 && context.currency == \"EUR\" }",
        ),
        ("No condition", "", ""),
    ];
    for (name, cel, cedar) in conditions {
        for rules in [10, 1000] {
            let (ours, cedars) = (ours(rules, cel)?, cedars(rules, cedar)?);
            println!(
                "| {name} | {rules} | {ours:.0} | {cedars:.0} | {:.2} |",
                ours / cedars
            );
        }
    }
    Ok(())
}
