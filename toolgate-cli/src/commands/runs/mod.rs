//! `toolgate runs`: what agents did, and the two things that an operator can do to a run.

mod timeline;

use anyhow::bail;
use serde::Serialize;
use toolgate::journal::{RecordedEvaluation, RunFilter, RunSummary, StoreError};
use toolgate::record::{Choice, Cost, Entry, PendingKind, RunStatus, Usage};
use toolgate::{Answer, ApprovalId, Store};

pub(super) use self::timeline::grounds;
use super::approvals::{AnswerOptions, Person};
use crate::moment::Moment;
use crate::output::{self, Output, Table, short};
use crate::place::Place;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// List runs, the newest first
    List(Filter),
    /// Show a run's events, and whether its seal holds
    Show {
        /// The run's id, or a unique start of it
        id: String,
    },
    /// Say whether a call that left no result took effect
    #[command(group = clap::ArgGroup::new("outcome").required(true))]
    Resolve {
        /// The id of the run, or of the question in `approvals list`, or a unique start of either
        id: String,
        /// It took effect
        #[arg(long, group = "outcome")]
        happened: bool,
        /// It took no effect
        #[arg(long, group = "outcome")]
        did_not_happen: bool,
        #[command(flatten)]
        options: AnswerOptions,
    },
    /// End a run: its pending calls are withdrawn, and it starts no further effect
    Cancel {
        /// The run's id, or a unique start of it
        id: String,
        #[command(flatten)]
        person: Person,
    },
}

#[derive(clap::Args)]
pub(crate) struct Filter {
    /// Only runs that began with this agent
    #[arg(long)]
    agent: Option<String>,
    /// Only runs for this actor
    #[arg(long)]
    actor: Option<String>,
    /// Only runs of this session
    #[arg(long)]
    session: Option<String>,
    /// running, paused, open, stopped, finished, failed or cancelled
    #[arg(long)]
    status: Option<RunStatus>,
    /// Only runs that began since a date, or within a span such as 2h or 7d
    #[arg(long, value_name = "WHEN")]
    since: Option<Moment>,
    /// Only runs older than this one, for the next page
    #[arg(long, value_name = "RUN")]
    before: Option<String>,
    /// How many at most
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
}

impl Command {
    pub(crate) async fn run(self, place: &Place, output: Output) -> anyhow::Result<()> {
        let store = match self {
            Self::List(_) | Self::Show { .. } => place.open_to_read().await?,
            _ => place.open_existing().await?,
        };
        if matches!(self, Self::Resolve { .. }) {
            super::mcp::find_lost_calls(place).await;
        }
        match self {
            Self::List(filter) => list(&store, filter, output).await,
            Self::Show { id } => show(&store, &id, output).await,
            Self::Resolve {
                id,
                happened,
                options,
                ..
            } => {
                let choice = if happened {
                    Choice::Happened
                } else {
                    Choice::DidNotHappen
                };
                options
                    .answer(
                        &store,
                        unknown_outcome(&store, &id).await?,
                        Answer::new(choice, ""),
                        output,
                    )
                    .await
            }
            Self::Cancel { id, person } => {
                let id = store.find_run(&id).await?;
                store.cancel(id, &person.name()?).await?;
                output.show(&store.run(id).await?, || {
                    [format!("Run {id} is cancelled.")]
                })
            }
        }
    }
}

async fn list(store: &Store, wanted: Filter, output: Output) -> anyhow::Result<()> {
    let mut filter = RunFilter::default();
    filter.agent = wanted.agent;
    filter.actor = wanted.actor;
    filter.session = wanted.session;
    filter.status = wanted.status;
    filter.limit = Some(wanted.limit.saturating_add(1));
    filter.since = wanted.since.map(|since| since.start(store.now()));
    if let Some(before) = wanted.before {
        filter.before = Some(store.find_run(&before).await?);
    }
    let mut runs = store.runs(filter).await?;
    let has_more = runs.len() > wanted.limit as usize;
    runs.truncate(wanted.limit as usize);
    output.show(&runs, || {
        let mut table = Table::new(
            ["ID", "STARTED", "STATUS", "EVENTS", "AGENT", "ACTOR"],
            "No run matches.",
        );
        for run in &runs {
            let actor = run.actor.as_deref().unwrap_or("-");
            table.row([
                &short(run.id),
                &run.started_at,
                &run.status,
                &run.events,
                &run.agent,
                &actor,
            ]);
        }
        table
    })?;
    if has_more && let Some(last) = runs.last() {
        output::note(format_args!(
            "There are more; raise --limit, or go on with --before {}.",
            short(last.id)
        ));
    }
    Ok(())
}

#[derive(Serialize)]
struct Shown<'a> {
    #[serde(flatten)]
    summary: &'a RunSummary,
    verified: bool,
    /// Why it does not verify.
    problem: Option<String>,
    usage: Usage,
    cost: Option<Cost>,
    entries: &'a [Entry],
    evaluations: Vec<RecordedEvaluation>,
}

async fn show(store: &Store, id: &str, output: Output) -> anyhow::Result<()> {
    let id = store.find_run(id).await?;
    let summary = match store.run(id).await {
        Err(StoreError::Pruned { at, .. }) if let Some(erasure) = store.erasure(id).await? => {
            return super::store::show_erasure(id, at, &erasure, output);
        }
        summary => summary?,
    };
    let record = store.read_run(id).await?;
    let problem = store.check_run(&record).await.err();
    let verified = problem.is_none();
    let problem = problem.map(|problem| problem.to_string());
    let shown = Shown {
        summary: &summary,
        verified,
        problem,
        usage: record.usage(),
        cost: record.cost(),
        entries: record.entries(),
        evaluations: store.evaluations(id).await?,
    };
    output.show(&shown, || {
        let seal = shown.problem.as_ref().map_or("verified".into(), |problem| {
            format!("NOT VERIFIED: {problem}")
        });
        let mut fields = vec![
            ("run", id.to_string()),
            ("status", summary.status.to_string()),
            ("seal", seal),
            ("agent", summary.agent.clone()),
        ];
        if let Some(actor) = &summary.actor {
            fields.push(("actor", actor.clone()));
        }
        if let Some(tenant) = &summary.tenant {
            fields.push(("tenant", tenant.clone()));
        }
        if let Some(session) = &summary.session {
            fields.push(("session", session.clone()));
        }
        fields.push((
            "tokens",
            format!(
                "{} in, {} out",
                shown.usage.input_tokens, shown.usage.output_tokens
            ),
        ));
        if let Some(cost) = shown.cost {
            fields.push(("cost", cost.to_string()));
        }
        for recorded in &shown.evaluations {
            fields.push(("claims", super::claims::describe(recorded)));
        }
        output::fields(fields)
            .into_iter()
            .chain([String::new()])
            .chain(timeline::table(shown.entries))
    })
}

/// The question that `prefix` names, by its own id or its run's.
async fn unknown_outcome(store: &Store, prefix: &str) -> anyhow::Result<ApprovalId> {
    let run = match (
        store.find_run(prefix).await,
        store.find_approval(prefix).await,
    ) {
        (Err(StoreError::NotFound { .. }), Ok(question)) => return Ok(question),
        (Ok(_), Ok(_)) => bail!(
            "both a run and a question have an id that starts with {prefix:?}; give more of it"
        ),
        (run, _) => run?,
    };
    let mut open = store.pending().await?;
    open.retain(|call| call.run_id == run && call.kind == PendingKind::UnknownOutcome);
    match &open[..] {
        [call] => Ok(call.id),
        [] => bail!("run {run} asks about no unknown outcome; if its worker died, resume it first"),
        _ => bail!(
            "run {run} has several unknown outcomes; name one by its id in `toolgate approvals list`"
        ),
    }
}
