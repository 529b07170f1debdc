//! `toolgate policy check`.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::json;
use toolgate::{Definition, Policy};

use crate::output::{self, Output, Table};

pub(super) fn run(policy: &Policy, tools: Option<Vec<Arc<Definition>>>, output: Output) -> anyhow::Result<()> {
    match &tools {
        Some(tools) => policy.check(tools)?,
        None => output::note(
            "warning: no tools are known, so the names of tools, labels and arguments are not checked; \
             give --tools, or run an agent first",
        ),
    }
    let coverage: BTreeMap<_, _> =
        tools.iter().flatten().map(|tool| (tool.spec().name.as_str(), policy.coverage(tool))).collect();
    let unnamed = || coverage.iter().filter(|(_, coverage)| coverage.rules.is_empty());
    let report = json!({
        "version": policy.version(),
        "names_checked": tools.is_some(),
        "tools": coverage,
        "unnamed": unnamed().map(|(tool, _)| tool).collect::<Vec<_>>(),
    });
    if tools.is_none() {
        let summary = "has valid syntax. NOT CHECKED: its names of tools, labels and arguments.";
        return output.show(&report, || [format!("Policy {} {summary}", policy.version())]);
    }
    output.show(&report, || {
        let mut table = Table::new(["TOOL", "RULE", "VERDICT", "WHEN"], "No rule reaches a known tool.");
        for (tool, rule) in coverage.iter().flat_map(|(tool, known)| known.rules.iter().map(move |rule| (tool, rule))) {
            let when = rule.when.as_deref().unwrap_or_default().split_whitespace();
            let when: Vec<_> = when.chain(rule.limited.then_some("(past its limit)")).collect();
            table.row([tool, &rule.name, &rule.verdict, &when.join(" ")]);
        }
        let unnamed = unnamed().map(|(tool, known)| format!("No rule names `{tool}`, so it gets {}.", known.default));
        let waiting = coverage.iter().filter(|(_, known)| known.requires_approval);
        let waiting = waiting.map(|(tool, _)| format!("`{tool}` waits for a person even where it is allowed."));
        let gates = policy.required_gates().into_iter().map(|gate| format!("The gate `{gate}` must also agree."));
        table
            .into_iter()
            .chain(unnamed)
            .chain(waiting)
            .chain(gates)
            .chain([format!("Policy {} is valid.", policy.version())])
    })
}
