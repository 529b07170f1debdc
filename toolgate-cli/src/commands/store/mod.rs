//! `toolgate store`: backups, the move to Postgres, pruning and erasure.

mod backup;
mod erase;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, anyhow, ensure};
use toolgate::Store;
use toolgate::journal::{Location, Prune, SigningKey};

pub(super) use self::erase::show_erasure;
use super::approvals::Person;
use crate::output::{self, Output, Progress, count};
use crate::place::Place;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Write all of a SQLite store to a new file; workers may go on meanwhile
    Backup {
        /// The file to write
        file: PathBuf,
    },
    /// Go on from a backup; each effect of a run that had not ended then waits for a person
    Restore {
        /// A file from `store backup`; leave it out for a store that you have put back yourself
        file: Option<PathBuf>,
        #[command(flatten)]
        person: Person,
    },
    /// Remove one person's or one tenant's content for good, and keep the audit intact
    Erase(erase::Options),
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
    /// End and remove the runs in which nothing has happened for long, and leave a signed tombstone for each
    Prune {
        /// How long nothing has happened in them, such as 90d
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
        match self {
            Self::Backup { file } => backup::backup(place, &file, output).await,
            Self::Restore { file, person } => {
                backup::restore(place, file, &person.name()?, output).await
            }
            Self::Erase(options) => erase::run(options, place, output).await,
            Self::Copy { to } => copy(&place.open_existing().await?, to.parse()?, output).await,
            Self::Prune {
                older_than,
                end_sessions,
                dry_run,
            } => {
                // On a full disk the store does not even open without this room.
                if !dry_run {
                    place.location()?.release_reserve();
                }
                let store = place.open_existing().await?;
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
    let copied = Progress::during(source.copy_to(&target)).await?;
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
    let keys = store.location().trusted_keys()?;
    let pruned = Progress::during(store.prune(which, &key, &keys)).await?;
    output.show(&pruned, || {
        let mut lines = Vec::new();
        for failure in &pruned.failures {
            lines.push(format!("KEPT run {}: {}", failure.run, failure.problem));
        }
        for run in &pruned.unknown_outcomes {
            lines.push(format!("KEPT run {run}: an effect has no known outcome; settle it with `toolgate runs resolve`"));
        }
        lines.push(format!(
            "{verb} {} with {}.",
            count(pruned.runs, "run"),
            count(pruned.events, "event")
        ));
        if pruned.ended > 0 {
            lines.push(format!("Of those, {} had not ended.", pruned.ended));
        }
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
