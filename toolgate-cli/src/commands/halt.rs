//! `toolgate halt`: the stop button.

use anyhow::ensure;
use serde_json::json;
use toolgate::Store;
use toolgate::journal::{HaltScope, RunFilter};
use toolgate::record::KnownBy;

use super::approvals::Person;
use crate::output::{self, Output};
use crate::place::Place;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Only the effects of this agent, and of those that it hands work to
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Only the calls of this tool
    #[arg(long, value_name = "NAME")]
    tool: Option<String>,
    /// Why, for the record and for whoever meets the halt
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["lift", "list"])]
    reason: Option<String>,
    /// End that halt, or with no --agent and no --tool every halt
    #[arg(long)]
    lift: bool,
    /// Show the halts in force, and change nothing
    #[arg(long, conflicts_with_all = ["lift", "agent", "tool"])]
    list: bool,
    #[command(flatten)]
    person: Person,
}

pub(crate) async fn run(options: Options, place: &Place, output: Output) -> anyhow::Result<()> {
    let store = place.open_existing().await?;
    let store = store.acting_as(options.person.name()?, KnownBy::TypedName);
    let mut scope = HaltScope::everything();
    if let Some(agent) = &options.agent {
        scope = scope.agent(agent);
    }
    if let Some(tool) = &options.tool {
        scope = scope.tool(tool);
    }

    let mut lifted = Vec::new();
    if options.lift {
        lifted = store.lift_halt(scope.clone()).await?;
    } else if !options.list {
        store.halt(scope.clone(), options.reason.as_deref()).await?;
        warn_of_unknown_names(&store, options.agent, options.tool).await?;
    }
    let halts = store.halts().await?;
    output.show(&json!({"halts": halts, "lifted": lifted}), || {
        let mut lines: Vec<_> = lifted
            .iter()
            .map(|halt| format!("Lifted the halt on {}.", halt.scope))
            .collect();
        lines.extend(halts.iter().map(|halt| format!("In force: {halt}.")));
        if halts.is_empty() {
            lines.push("No halt is in force.".into());
        }
        lines
    })?;
    let has_missed = options.lift && lifted.is_empty() && !halts.is_empty();
    ensure!(
        !has_missed,
        "no halt is on exactly {scope}; name one of those above, or lift them all with --lift alone"
    );
    Ok(())
}

/// A slip in a name would stop nothing. The halt stands all the same, since the name may be another program's.
async fn warn_of_unknown_names(
    store: &Store,
    agent: Option<String>,
    tool: Option<String>,
) -> anyhow::Result<()> {
    if let Some(tool) = tool {
        let known = store.tools().await?;
        if !known
            .iter()
            .any(|spec| spec.name.eq_ignore_ascii_case(tool.trim()))
        {
            output::note(format_args!(
                "warning: no runner has recorded a tool {tool:?}; see `toolgate tools`"
            ));
        }
    }
    if let Some(agent) = agent {
        let mut filter = RunFilter::default();
        filter.agent = Some(agent.trim().to_owned());
        filter.limit = Some(1);
        if store.runs(filter).await?.is_empty() {
            output::note(format_args!(
                "warning: no run has begun with an agent {agent:?}; see `toolgate runs list`"
            ));
        }
    }
    Ok(())
}
