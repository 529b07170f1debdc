//! `toolgate policy check`.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::json;
use toolgate::gate::policy::ToolCoverage;
use toolgate::{Definition, Policy};

use super::edits;
use crate::output::{self, Output, Table};

type Coverage<'a> = BTreeMap<&'a str, ToolCoverage>;

/// `replaced` is the text in force, if the policy is an edit that waits for a person.
pub(super) fn run(
    policy: &Policy,
    tools: Option<Vec<Arc<Definition>>>,
    replaced: Option<&str>,
    output: Output,
) -> anyhow::Result<()> {
    match &tools {
        Some(tools) => policy.check(tools)?,
        None => output::note(
            "warning: no tools are known, so the names of tools, labels and arguments are not checked; \
             give --tools, or run an agent first",
        ),
    }
    let version = policy.version();
    let coverage: Coverage<'_> = tools
        .iter()
        .flatten()
        .map(|tool| (tool.spec().name.as_str(), policy.coverage(tool)))
        .collect();
    let lifting = policy.rules_lifting_the_default(tools.as_deref());
    let difference = replaced.map(|replaced| edits::difference(replaced, policy));
    let report = json!({
        "version": version,
        "names_checked": tools.is_some(),
        "tools": coverage,
        "unnamed": unnamed(&coverage).map(|(tool, _)| tool).collect::<Vec<_>>(),
        "lifting_the_default": lifting,
        "waiting_edit": difference,
    });

    let mut lines = if tools.is_some() {
        describe_tools(policy, &coverage)
    } else {
        Vec::new()
    };
    for rule in &lifting {
        lines.push(format!(
            "Rule `{rule}` lets a person approve calls that the default would deny. If it should only hold back \
             calls that other rules allow, make it a [[guard]]."
        ));
    }
    lines.push(match tools {
        Some(_) => format!("Policy {version} is valid."),
        None => format!("Policy {version} has valid syntax. NOT CHECKED: its names of tools, labels and arguments."),
    });
    if let Some(difference) = &difference {
        lines.push("It is NOT IN FORCE, except where it is stricter, since a tool may have made this edit:".into());
        lines.extend(difference.iter().cloned());
        lines.push(format!(
            "Undo the edit, or accept it: toolgate policy accept {version}"
        ));
    }
    output.show(&report, || lines)
}

/// The tools that only guards reach, or nothing does.
fn unnamed<'a>(
    coverage: &'a Coverage<'a>,
) -> impl Iterator<Item = (&'a &'a str, &'a ToolCoverage)> {
    coverage
        .iter()
        .filter(|(_, known)| known.rules.iter().all(|rule| rule.guard))
}

fn describe_tools(policy: &Policy, coverage: &Coverage<'_>) -> Vec<String> {
    let mut table = Table::new(
        ["TOOL", "RULE", "VERDICT", "WHEN"],
        "No rule reaches a known tool.",
    );
    for (tool, known) in coverage {
        for rule in &known.rules {
            let name = if rule.guard {
                format!("{} (guard)", rule.name)
            } else {
                rule.name.clone()
            };
            let when = rule.when.as_deref().unwrap_or_default().split_whitespace();
            let when: Vec<_> = when
                .chain(rule.limited.then_some("(past its limit)"))
                .collect();
            table.row([tool, &name, &rule.verdict, &when.join(" ")]);
        }
    }
    let mut lines: Vec<_> = table.into_iter().collect();
    lines.extend(
        unnamed(coverage)
            .map(|(tool, known)| format!("No rule names `{tool}`, so it gets {}.", known.default)),
    );
    for (tool, _) in coverage.iter().filter(|(_, known)| known.requires_approval) {
        lines.push(format!(
            "`{tool}` waits for a person even where it is allowed."
        ));
    }
    lines.extend(
        policy
            .required_gates()
            .into_iter()
            .map(|gate| format!("The gate `{gate}` must also agree.")),
    );
    lines
}
