//! `toolgate audit`: seals, checkpoints, exports and keys.

mod export;
mod ocsf;

use std::fs::File;
use std::io::{BufRead as _, Write as _};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde_json::json;
use toolgate::journal::{
    Audit, Checkpoint, PublicKey, RunRecord, StoreError, TrustedKeys, is_bundle, verify_bundle,
};

use crate::input;
use crate::moment::Moment;
use crate::output::{Output, Progress, Table, count};
use crate::place::Place;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Check that no run was changed, reordered or cut
    Verify {
        /// A file from `audit export`, to verify in place of the store
        export: Option<PathBuf>,
        /// A file from `audit checkpoint`, to also find runs that were deleted or rolled back
        #[arg(long, value_name = "FILE", conflicts_with = "export")]
        checkpoint: Option<PathBuf>,
        #[command(flatten)]
        keys: Keys,
    },
    /// Print how far every run has come; keep it where the database's writers cannot reach
    Checkpoint(Target),
    /// Write one run, or all the evidence of a period, as JSON Lines that verify without the store
    Export(export::Options),
    /// List who changed what: tokens, endpoints, tools, cancellations, halts and keys
    Changes {
        /// Only those since a date, or within a span such as 7d
        #[arg(long, value_name = "WHEN")]
        since: Option<Moment>,
    },
    /// Print the public key that runners here seal with
    Key,
    /// Seal an old key's runs again with the current one, and believe nothing more that it signs
    Retire {
        /// The old public key, which TOOLGATE_PUBLIC_KEYS must still list
        key: PublicKey,
    },
}

/// Whose seals count. A key in the database or in an export never does.
#[derive(clap::Args)]
pub(crate) struct Keys {
    /// A key from `audit key`; repeat it for several [default: the keys that a runner here trusts]
    #[arg(long, value_name = "HEX")]
    public_key: Vec<PublicKey>,
}

#[derive(clap::Args)]
pub(crate) struct Target {
    /// Write to this file [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Command {
    pub(crate) async fn run(self, place: &Place, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Verify {
                export: Some(file),
                keys,
                ..
            } => verify_export(&file, &keys.trusted(place)?, output),
            Self::Verify {
                checkpoint, keys, ..
            } => verify_store(place, checkpoint.as_deref(), &keys, output).await,
            Self::Checkpoint(target) => {
                let checkpoint = place.open_to_read().await?.checkpoint().await?;
                match target.output {
                    Some(file) => write_checkpoint(&file, &checkpoint),
                    None => output.json(&checkpoint),
                }
            }
            Self::Export(options) => export::run(options, place, output).await,
            Self::Changes { since } => list_changes(place, since, output).await,
            Self::Retire { key } => retire(place, key, output).await,
            Self::Key => {
                let key = place.location()?.public_key()?;
                let key = key.context(
                    "there is no key yet; run an agent here, or set TOOLGATE_SIGNING_KEY",
                )?;
                output.show(&json!({"public_key": key.to_string()}), || [key])
            }
        }
    }
}

impl Keys {
    pub(crate) fn trusted(&self, place: &Place) -> anyhow::Result<TrustedKeys> {
        let keys = match &self.public_key[..] {
            [] => place.location()?.trusted_keys()?,
            given => given.iter().cloned().collect(),
        };
        ensure!(
            !keys.keys().is_empty(),
            "there is no key to verify with; give --public-key, from `toolgate audit key`"
        );
        Ok(keys)
    }
}

async fn list_changes(place: &Place, since: Option<Moment>, output: Output) -> anyhow::Result<()> {
    let store = place.open_to_read().await?;
    let mut changes = store.changes().await?;
    changes.retain(|logged| since.is_none_or(|since| logged.at >= since.start(store.now())));
    output.show(&changes, || {
        let mut table = Table::new(["NO", "WHEN", "WHO", "WHAT"], "Nothing has been changed.");
        for logged in &changes {
            let who = logged.by.as_ref().map_or("-", |author| &author.name);
            let flag = if logged.problem.is_some() {
                "NOT VERIFIED: "
            } else {
                ""
            };
            table.row([
                &logged.seq,
                &logged.at,
                &who,
                &format!("{flag}{}", logged.change),
            ]);
        }
        table
    })
}

async fn retire(place: &Place, key: PublicKey, output: Output) -> anyhow::Result<()> {
    let retired = Progress::during(place.open_existing().await?.retire_key(key)).await?;
    output.show(&retired, || {
        let failures = retired.failures.iter();
        let mut lines: Vec<_> = failures
            .map(|failure| format!("FAILED run {}: {}", failure.run, failure.problem))
            .collect();
        lines.push(format!(
            "Retired {key}, and sealed {} again.",
            count(retired.runs, "run")
        ));
        lines.push("Keep the public key for the exports that it sealed.".into());
        lines
    })?;
    ensure!(
        retired.failures.is_empty(),
        "runs that did not verify, and were not sealed again: {}",
        retired.failures.len()
    );
    Ok(())
}

fn write_checkpoint(path: &Path, checkpoint: &Checkpoint) -> anyhow::Result<()> {
    let written = create(path)?.write_all(&serde_json::to_vec(checkpoint)?);
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// A new file is private to its owner, as the store is.
fn create(path: &Path) -> anyhow::Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create(true).truncate(true);
    options
        .open(path)
        .with_context(|| format!("cannot write {}", path.display()))
}

async fn verify_store(
    place: &Place,
    checkpoint: Option<&Path>,
    keys: &Keys,
    output: Output,
) -> anyhow::Result<()> {
    let store = place.open_to_read().await?;
    let read = |file| input::json::<Checkpoint>(file, "a file from `toolgate audit checkpoint`");
    let checkpoint = checkpoint.map(read).transpose()?;
    if let Some(Checkpoint { org, .. }) = &checkpoint {
        ensure!(
            org == store.org(),
            "the checkpoint is of the organisation {org:?}; name that with --org"
        );
    }
    let mut progress = Progress::new("runs verified");
    let audit = store
        .verify(&keys.trusted(place)?, checkpoint.as_ref(), |audit| {
            progress.set(audit.runs)
        })
        .await?;
    drop(progress);
    report(&audit, output)
}

fn report(audit: &Audit, output: Output) -> anyhow::Result<()> {
    output.show(audit, || {
        let mut lines = Vec::new();
        for failure in &audit.failures {
            lines.push(format!("FAILED run {}: {}", failure.run, failure.problem));
        }
        for problem in &audit.problems {
            lines.push(format!("FAILED {problem}"));
        }
        if audit.is_intact() {
            let mut line = format!(
                "Verified {} with {}.",
                count(audit.runs, "run"),
                count(audit.events, "event")
            );
            if audit.pruned > 0 {
                line += &format!(" Pruned, with a tombstone: {}.", audit.pruned);
            }
            lines.push(line);
        }
        lines
    })?;
    ensure!(
        audit.failures.is_empty(),
        "runs that do not verify: {}",
        audit.failures.len()
    );
    ensure!(audit.is_intact(), "the record does not verify");
    Ok(())
}

fn verify_export(file: &Path, keys: &TrustedKeys, output: Output) -> anyhow::Result<()> {
    let mut from = input::open(file)?;
    if is_bundle(from.fill_buf()?) {
        let mut progress = Progress::new("runs verified");
        let audit = verify_bundle(from, keys, |audit| progress.set(audit.runs))?;
        drop(progress);
        return report(&audit, output);
    }
    let record = RunRecord::import(&input::read_text(file, from)?);
    let events = record.as_ref().map_or(0, |record| record.entries().len());
    let summary = |failures| json!({"runs": 1, "events": events, "failures": failures});
    match record.and_then(|record| record.verify(keys).map(|()| record.id())) {
        Ok(run) => output.show(&summary(json!([])), || {
            [format!(
                "Verified run {run} with {}.",
                count(events, "event")
            )]
        }),
        Err(error) => {
            if output.is_json()
                && let StoreError::Tampered { run, problem } = &error
            {
                output.json(&summary(json!([{"run": run, "problem": problem}])))?;
            }
            Err(error).context(file.display().to_string())
        }
    }
}
