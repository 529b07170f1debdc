//! `toolgate audit export`.

use std::io::{self, BufWriter, IsTerminal as _, Write};
use std::path::PathBuf;

use anyhow::{Context as _, ensure};
use toolgate::Store;
use toolgate::journal::Period;

use super::{create, ocsf};
use crate::moment::Moment;
use crate::output::{self, Output, Progress, count};
use crate::place::Place;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true).multiple(true))]
pub(crate) struct Options {
    /// One run's id, or a unique start of it
    #[arg(group = "what", conflicts_with_all = ["since", "until", "format"])]
    run: Option<String>,
    /// Every run that was under way on or after this date, or within a span such as 30d
    #[arg(long, group = "what", value_name = "WHEN")]
    since: Option<Moment>,
    /// Every run that had begun by the end of this date
    #[arg(long, group = "what", value_name = "WHEN")]
    until: Option<Moment>,
    /// What to write for a period
    #[arg(long, group = "what", value_enum, ignore_case = true)]
    format: Option<Format>,
    /// Write to this file [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// The runs, their policies and tools, and the log of changes, signed as a whole (the default)
    Bundle,
    /// Decisions and approvals as OCSF events, for a SIEM
    Ocsf,
}

type Sink = BufWriter<Box<dyn Write + Send>>;

impl Options {
    fn open(&self) -> anyhow::Result<Sink> {
        if let Some(path) = &self.output {
            return Ok(BufWriter::new(Box::new(create(path)?)));
        }
        // These are the bytes that were hashed, so nothing in them can be escaped for display.
        ensure!(
            !io::stdout().is_terminal(),
            "an export is not for a terminal; give --output FILE"
        );
        Ok(BufWriter::new(Box::new(io::stdout())))
    }

    fn period(&self, store: &Store) -> anyhow::Result<Period> {
        let mut period = Period::all();
        period.since = self
            .since
            .map_or(period.since, |since| since.start(store.now()));
        period.until = self
            .until
            .map_or(period.until, |until| until.end(store.now()));
        ensure!(
            period.since < period.until,
            "--since is after --until, so the period is empty"
        );
        Ok(period)
    }
}

pub(super) async fn run(options: Options, place: &Place, output: Output) -> anyhow::Result<()> {
    let store = place.open_to_read().await?;
    if let Some(run) = &options.run {
        let record = store.read_run(store.find_run(run).await?).await?;
        let mut to = options.open()?;
        return record
            .export(&mut to)
            .and_then(|()| to.flush())
            .context("cannot write the export");
    }
    let period = options.period(&store)?;
    if let Some(Format::Ocsf) = options.format {
        return ocsf::export(&store, period, options.open()?).await;
    }

    let mut progress = Progress::new("runs exported");
    let bundled = store
        .export_bundle(period, options.open()?, |bundled| {
            progress.set(bundled.runs)
        })
        .await?;
    drop(progress);
    if !bundled.missing_policies.is_empty() {
        let versions = bundled.missing_policies.join(", ");
        output::note(format_args!(
            "warning: the store lacks the text of the policies {versions}"
        ));
    }
    ensure!(
        bundled.problems == 0,
        "the store fails its audit, and the bundle says so; `toolgate audit verify` names the problems"
    );
    if options.output.is_none() {
        return Ok(());
    }
    output.show(&bundled, || {
        [format!(
            "Exported {} with {}, {}, {} and {}.",
            count(bundled.runs, "run"),
            count(bundled.events, "event"),
            count(bundled.policies, "policy version"),
            count(bundled.tools, "tool definition"),
            count(bundled.changes, "change")
        )]
    })
}
