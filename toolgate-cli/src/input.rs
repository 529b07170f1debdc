//! Reads the files that commands are given.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;

const MAX_BYTES: u64 = 1 << 30;

/// The text of a file, or of standard input for `-`, without a byte-order mark.
pub(crate) fn text(path: &Path) -> anyhow::Result<String> {
    let read = |from: &mut dyn Read| io::read_to_string(from.take(MAX_BYTES + 1));
    let text = if path == "-" { read(&mut io::stdin()) } else { File::open(path).and_then(|mut file| read(&mut file)) };
    let mut text = text.with_context(|| format!("cannot read {} as UTF-8 text", path.display()))?;
    ensure!(text.len() as u64 <= MAX_BYTES, "{} is larger than the limit of 1 GiB; split it", path.display());
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    Ok(text)
}

/// A file of JSON. `what` completes "the file is not ..".
pub(crate) fn json<T: DeserializeOwned>(path: &Path, what: &str) -> anyhow::Result<T> {
    serde_json::from_str(&text(path)?).with_context(|| format!("{} is not {what}", path.display()))
}
