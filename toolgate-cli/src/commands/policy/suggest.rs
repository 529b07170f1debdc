//! `toolgate policy suggest`: a draft that allows what has run unasked, and little more.
//!
//! No text that a model wrote goes into it: only names from the tools' specs, and numbers.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::ensure;
use serde_json::{Value, json};
use toolgate::journal::RunRecord;
use toolgate::record::Event;
use toolgate::{Definition, Store, ToolSpec, Verdict};

use crate::output::{Output, Progress};

/// What the record holds of one tool.
#[derive(Default)]
struct Use {
    /// Calls that ran without a person's approval. Only these set bounds.
    unasked: u64,
    approved: u64,
    most_in_a_run: u64,
    /// The least and greatest value of each numeric argument.
    ranges: BTreeMap<String, (f64, f64)>,
}

type Uses = HashMap<Arc<str>, Use>;

pub(super) async fn run(store: &Store, output: Output) -> anyhow::Result<()> {
    let (mut runs, mut uses, mut progress) = (0, Uses::new(), Progress::new("runs read"));
    let read = async |run| {
        tally(&run, &mut uses);
        runs += 1;
        progress.set(runs);
    };
    store.each_run(read).await?;
    drop(progress);
    ensure!(
        runs > 0,
        "there is no run to draft from; run an agent first, or start with `toolgate init`"
    );

    let mut draft = format!(
        "# A draft from {}. It takes what was done for what is wanted, so read it before you use it.\n\
         # `toolgate policy replay --policy FILE` shows what it would change.\n\ndefault = \"deny\"\n",
        crate::output::count(runs, "recorded run")
    );
    for spec in store.tools().await? {
        // A name from the database goes into the draft only once it is known to be a valid one.
        let tool = Definition::new(spec)?;
        draft += &rules(tool.spec(), uses.get(tool.spec().name.as_str()));
    }
    output.show(&json!({"policy": draft}), || draft.lines())
}

fn tally(run: &RunRecord, uses: &mut Uses) {
    let mut in_this_run = HashMap::<_, u64>::new();
    for entry in run.entries() {
        let Event::Decided(call) = &entry.event else {
            continue;
        };
        let used = uses.entry(call.tool.clone()).or_default();
        if call.ruling.verdict != Verdict::Allow {
            continue;
        }
        let count = in_this_run.entry(&call.tool).or_default();
        *count += 1;
        if call.ruling.approval.is_some() {
            used.approved += 1;
            continue;
        }
        used.unasked += 1;
        used.most_in_a_run = used.most_in_a_run.max(*count);
        for (name, value) in call.args.as_object().into_iter().flatten() {
            let Some(number) = value.as_f64() else {
                continue;
            };
            let (least, greatest) = used.ranges.entry(name.clone()).or_insert((0.0, number));
            (*least, *greatest) = (least.min(number), greatest.max(number));
        }
    }
}

fn rules(tool: &ToolSpec, used: Option<&Use>) -> String {
    let name = &tool.name;
    let rule = |verdict: &str| {
        format!("[[rule]]\nname = \"{name}\"\ntools = [\"{name}\"]\nverdict = \"{verdict}\"\n")
    };
    // No tool has a dot in its name, so these names cannot clash.
    let guard = |suffix: &str, when: &str| {
        format!(
            "[[guard]]\nname = \"{name}.{suffix}\"\ntools = [\"{name}\"]\nwhen = '{when}'\nverdict = \"defer\"\n"
        )
    };
    let Some(used) = used else {
        return format!("\n# `{name}` was never called, so it stays denied.\n");
    };
    if used.unasked == 0 && used.approved > 0 {
        return format!(
            "\n# `{name}` ran only with approval. Calls: {}.\n{}",
            used.approved,
            rule("defer")
        );
    }
    if used.unasked == 0 {
        let rule: String = rule("defer")
            .lines()
            .map(|line| format!("# {line}\n"))
            .collect();
        return format!(
            "\n# `{name}` was asked for and never allowed. To let a person decide, uncomment this:\n{rule}"
        );
    }
    let mut text = format!(
        "\n# `{name}` ran unasked. Calls: {}.\n{}",
        used.unasked,
        rule("allow")
    );
    if tool.has_effects() {
        let mut beyond = vec![format!("run.count(\"{name}\") >= {}", used.most_in_a_run)];
        for (argument, (least, greatest)) in used
            .ranges
            .iter()
            .filter(|(argument, _)| is_amount(tool, argument))
        {
            beyond.push(format!(
                "args.{argument} < {least:?} || args.{argument} > {greatest:?}"
            ));
        }
        text += "\n# More calls in a run, or other amounts, than have been seen.\n";
        text += &guard("unusual", &beyond.join(" || "));
    }
    if tool.has_effects() && !tool.destinations.is_empty() {
        text += "\n# The model has read outside text, and aims at something that the user did not name.\n";
        text += &guard(
            "unvouched",
            "run.tainted && !run.vouches(call.destinations)",
        );
    }
    text
}

/// Whether an argument is always a number, is no destination, and can be spelt in a condition.
fn is_amount(tool: &ToolSpec, argument: &str) -> bool {
    let is_word = argument.starts_with(|c: char| c.is_ascii_alphabetic())
        && argument
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || c == '_')
        && !matches!(argument, "in" | "true" | "false" | "null");
    let is_required = tool.parameters["required"]
        .as_array()
        .is_some_and(|all| all.contains(&Value::from(argument)));
    let is_number = matches!(
        tool.parameters["properties"][argument]["type"].as_str(),
        Some("number" | "integer")
    );
    is_word
        && is_required
        && is_number
        && !tool.destinations.iter().any(|marked| marked == argument)
}
