//! `toolgate store`: moves a store to Postgres, and prunes old runs.

use std::time::Duration;

use anyhow::{Context as _, anyhow, ensure};
use toolgate::Store;
use toolgate::journal::{Location, Prune, SigningKey};

use crate::output::{self, Output, count};
use crate::place::Place;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Copy a SQLite store, with all its organisations and seals, into an empty Postgres one
    Copy {
        /// The postgres:// URL to copy to
        // Kept as text and never shown by clap, since it may hold a password.
        #[arg(
            long,
            value_name = "URL",
            env = "TOOLGATE_COPY_TO",
            hide_env_values = true
        )]
        to: String,
    },
    /// Remove the events of runs that ended long ago, and leave a signed tombstone for each
    Prune {
        /// How long ago they ended, such as 90d
        #[arg(long, value_name = "AGE", value_parser = age)]
        older_than: Duration,
        /// Also prune sessions that have been idle that long; they can then take no further run
        #[arg(long)]
        end_sessions: bool,
        /// Count them, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
}

fn age(text: &str) -> anyhow::Result<Duration> {
    humantime::parse_duration(text)
        .map_err(|error| anyhow!("{error}; give a span such as 90d or 12h"))
}

impl Command {
    pub(crate) async fn run(self, place: &Place, output: Output) -> anyhow::Result<()> {
        let store = place.open_existing().await?;
        match self {
            Self::Copy { to } => copy(&store, to.parse()?, output).await,
            Self::Prune {
                older_than,
                end_sessions,
                dry_run,
            } => {
                let which = Prune::older_than(older_than)
                    .end_sessions(end_sessions)
                    .dry_run(dry_run);
                prune(
                    &store,
                    which,
                    if dry_run { "Would prune" } else { "Pruned" },
                    output,
                )
                .await
            }
        }
    }
}

async fn copy(source: &Store, target: Location, output: Output) -> anyhow::Result<()> {
    ensure!(
        matches!(target, Location::Postgres(_)),
        "--to takes a postgres:// URL"
    );
    let target = Store::open(target).await?;
    let copied = source.copy_to(&target).await?;
    if copied.unfinished > 0 {
        output::note(format_args!(
            "The copy holds {}, which can no longer be resumed in {}.",
            count(copied.unfinished, "unfinished run"),
            source.location()
        ));
    }
    output.show(&copied, || {
        [
            format!(
                "Copied {} with {} to {}.",
                count(copied.runs, "run"),
                count(copied.events, "event"),
                target.location()
            ),
            "Keep the signing key, or list its public half (`toolgate audit key`) in TOOLGATE_PUBLIC_KEYS.".into(),
        ]
    })
}

async fn prune(store: &Store, which: Prune, verb: &str, output: Output) -> anyhow::Result<()> {
    let key = store.location().signing_key()?.with_context(|| {
        format!(
            "pruning signs a tombstone for each run; set {} to a key that audits trust",
            SigningKey::VARIABLE
        )
    })?;
    let pruned = store
        .prune(which, &key, &store.location().trusted_keys()?)
        .await?;
    output.show(&pruned, || {
        let mut lines = Vec::new();
        for failure in &pruned.failures {
            lines.push(format!("KEPT run {}: {}", failure.run, failure.problem));
        }
        lines.push(format!(
            "{verb} {} with {}.",
            count(pruned.runs, "run"),
            count(pruned.events, "event")
        ));
        if pruned.kept_for_sessions > 0 {
            lines.push(format!(
                "Kept {} of sessions; see --end-sessions.",
                count(pruned.kept_for_sessions, "old run")
            ));
        }
        lines
    })?;
    ensure!(
        pruned.failures.is_empty(),
        "old runs that do not verify, and were kept: {}",
        pruned.failures.len()
    );
    Ok(())
}
