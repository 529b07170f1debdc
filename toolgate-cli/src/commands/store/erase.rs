//! `toolgate store erase`.

use std::io::{self, IsTerminal as _};

use anyhow::{bail, ensure};
use serde_json::json;
use toolgate::RunId;
use toolgate::claims::provably::Provably;
use toolgate::journal::{Erase, Erased, Erasure, ErasurePlan};
use toolgate::record::{KnownBy, Timestamp};

use crate::commands::approvals::Person;
use crate::output::{self, Output, Progress, Table, count, short};
use crate::place::Place;

/// How many of a plan's runs are named.
const RUNS_SHOWN: usize = 10;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("whose"))]
pub(crate) struct Options {
    /// The runs of this actor; give --tenant too for a tenant's
    #[arg(long, group = "whose", value_name = "ID")]
    actor: Option<String>,
    /// The runs of this session; give --tenant too for a tenant's
    #[arg(long, group = "whose", value_name = "KEY")]
    session: Option<String>,
    /// The runs that have this text anywhere, in any letter case
    #[arg(long, group = "whose", value_name = "TEXT")]
    containing: Option<String>,
    /// Do not ask
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    person: Person,
}

pub(super) async fn run(options: Options, place: &Place, output: Output) -> anyhow::Result<()> {
    let which = match (options.actor, options.session, options.containing) {
        (Some(actor), ..) => Erase::Actor(actor),
        (_, Some(session), _) => Erase::Session(session),
        (.., Some(text)) => Erase::Containing(text),
        _ if place.has_tenant() => Erase::Tenant,
        _ => bail!("say whose content to erase, with --actor, --session, --tenant or --containing"),
    };
    let store = place.open_existing().await?;
    let store = store.acting_as(options.person.name()?, KnownBy::TypedName);
    let mut progress = Progress::new("runs looked at");
    let plan = store.plan_erasure(which, |runs| progress.set(runs)).await?;
    drop(progress);
    output::note(describe(&plan));
    if !options.yes {
        confirm()?;
    }

    if Provably::is_configured() {
        Provably::from_env()?.erase(&store, &plan).await?;
    }
    let mut progress = Progress::new("runs erased");
    let erased = store.erase(plan, |runs| progress.set(runs)).await?;
    drop(progress);
    output.show(&erased, || report(&erased))?;
    ensure!(
        erased.kept.is_empty(),
        "runs that were not erased: {}",
        erased.kept.len()
    );
    ensure!(
        erased.kept_files.is_empty(),
        "stores that were replaced may still have that content"
    );
    Ok(())
}

fn describe(plan: &ErasurePlan) -> String {
    let runs = count(plan.runs.len(), "run");
    let mut lines = vec![format!(
        "This erases {runs} with {}, for good.",
        count(plan.events, "event")
    )];
    if !plan.runs.is_empty() {
        let ids: Vec<_> = plan
            .runs
            .iter()
            .take(RUNS_SHOWN)
            .map(|id| short(*id).to_string())
            .collect();
        let more = if plan.runs.len() > RUNS_SHOWN {
            " and more"
        } else {
            ""
        };
        lines.push(format!("They are {}{more}.", ids.join(", ")));
    }
    if plan.unfinished > 0 {
        lines.push(format!(
            "Of those, {} have not ended, and are cancelled.",
            plan.unfinished
        ));
    }
    if plan.in_tenants > 0 {
        lines.push(format!(
            "It leaves {} of that name in tenants; give --tenant for those.",
            count(plan.in_tenants, "run")
        ));
    }
    lines.join("\n")
}

fn confirm() -> anyhow::Result<()> {
    ensure!(
        io::stdin().is_terminal(),
        "nothing was erased, since there is nobody to ask; give --yes"
    );
    output::note("Type yes to go on.");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(
        answer.trim().eq_ignore_ascii_case("yes"),
        "nothing was erased"
    );
    Ok(())
}

fn report(erased: &Erased) -> Vec<String> {
    let mut lines = Vec::new();
    for kept in &erased.kept {
        lines.push(format!("KEPT run {}: {}", kept.run, kept.problem));
    }
    for file in &erased.kept_files {
        lines.push(format!(
            "KEPT {}, which a restore replaced; delete it.",
            file.display()
        ));
    }
    for seq in &erased.kept_changes {
        lines.push(format!(
            "KEPT entry {seq} of `toolgate audit changes`, which has the text."
        ));
    }
    lines.push(format!(
        "Erased {} with {}.",
        count(erased.runs, "run"),
        count(erased.events, "event")
    ));
    lines
}

/// What `runs show` prints of a run that was erased.
pub(in crate::commands) fn show_erasure(
    id: RunId,
    at: Timestamp,
    erasure: &Erasure,
    output: Output,
) -> anyhow::Result<()> {
    output.show(
        &json!({"id": id, "verified": true, "erased_at": at, "erasure": erasure}),
        || {
            let decisions = erasure.decisions.iter();
            let decisions = decisions.map(|decision| {
                (
                    decision.at,
                    decision.call,
                    format!("{} {}", decision.verdict, decision.tool),
                )
            });
            let answers = erasure.answers.iter();
            let answers = answers.map(|answer| {
                (
                    answer.at,
                    answer.call,
                    format!("{} by {}", answer.choice, answer.by),
                )
            });
            let mut steps: Vec<_> = decisions.chain(answers).collect();
            steps.sort_by_key(|(at, ..)| *at);
            let mut table = Table::new(["WHEN", "CALL", "WHAT"], "It made no call.");
            for (at, call, what) in &steps {
                table.row([at, call, what]);
            }
            let fields = vec![
                ("run", id.to_string()),
                ("erased", format!("by {} at {at}", erasure.by)),
                ("seal", "verified".into()),
            ];
            output::fields(fields)
                .into_iter()
                .chain([String::new()])
                .chain(table)
        },
    )
}
