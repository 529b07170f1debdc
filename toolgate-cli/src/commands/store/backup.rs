//! `toolgate store backup` and `toolgate store restore`.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, ensure};
use serde_json::json;
use toolgate::journal::Restored;
use toolgate::record::KnownBy;

use crate::output::{Output, Progress, count};
use crate::place::Place;

pub(super) async fn backup(place: &Place, file: &Path, output: Output) -> anyhow::Result<()> {
    let store = place.open_to_read().await?;
    Progress::during(store.backup_to(file)).await?;
    output.show(&json!({"backup": file}), || {
        [format!(
            "Wrote {}. It does not hold the signing key, which a restore needs.",
            file.display()
        )]
    })
}

pub(super) async fn restore(
    place: &Place,
    file: Option<PathBuf>,
    by: &str,
    output: Output,
) -> anyhow::Result<()> {
    ensure!(
        !place.has_tenant(),
        "a restore is of the whole store; leave out --tenant"
    );
    let restored = match file {
        Some(file) => {
            let location = place.location()?;
            let key = location.signing_key()?;
            let key = key.context("a restore is signed; put toolgate.key back beside the store, or set TOOLGATE_SIGNING_KEY")?;
            Progress::during(location.restore_from(file, key, by)).await?
        }
        None => {
            let store = place.open_existing().await?;
            store
                .acting_as(by, KnownBy::TypedName)
                .accept_restored()
                .await?
        }
    };
    output.show(&restored, || describe(&restored))
}

fn describe(restored: &Restored) -> Vec<String> {
    let mut lines = vec![format!(
        "Restored, with {}. Each of their effects waits for a person.",
        count(restored.unfinished, "unfinished run")
    )];
    if restored.has_lost_changes {
        lines.push(format!(
            "Changes after the backup may be lost, so {} revoked. Make new ones, and check `toolgate endpoints list`.",
            count(restored.revoked_tokens, "token") + if restored.revoked_tokens == 1 { " was" } else { " were" }
        ));
    }
    if restored.undone_erasures > 0 {
        let erasures = count(restored.undone_erasures, "erasure");
        lines.push(format!(
            "The backup is from before {erasures}, and has that content. Erase it again."
        ));
    }
    if let Some(replaced) = &restored.replaced {
        lines.push(format!(
            "The store that was replaced is {}. Delete it once you no longer need it.",
            replaced.display()
        ));
    }
    lines
}
