//! Reads the files that commands are given.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use anyhow::Context;
use serde::de::DeserializeOwned;

const MAX_BYTES: u64 = 1 << 30;

/// A file, or standard input for `-`.
pub(crate) fn open(path: &Path) -> anyhow::Result<BufReader<Box<dyn Read>>> {
    if path == "-" {
        return Ok(BufReader::new(Box::new(io::stdin())));
    }
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(BufReader::new(Box::new(file)))
}

/// Its text, without a byte-order mark.
pub(crate) fn text(path: &Path) -> anyhow::Result<String> {
    read_text(path, open(path)?)
}

/// The same for one that is open already.
pub(crate) fn read_text(path: &Path, from: impl Read) -> anyhow::Result<String> {
    let name = path.display();
    let bytes = read(from, path.metadata().map_or(0, |file| file.len()));
    let bytes = bytes.with_context(|| format!("cannot read {name}"))?;
    let bytes =
        bytes.with_context(|| format!("{name} is larger than the limit of 1 GiB; split it"))?;
    let mut text = String::from_utf8(bytes)
        .with_context(|| format!("{name} is not UTF-8 text; save it as that"))?;
    let mark_length = text.len() - text.trim_start_matches('\u{feff}').len();
    text.replace_range(..mark_length, "");
    Ok(text)
}

/// `None` past the limit. A pipe's `size` is zero, so there the limit shows only in the reading.
fn read(from: impl Read, size: u64) -> io::Result<Option<Vec<u8>>> {
    if size > MAX_BYTES {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    let mut from = from.take(MAX_BYTES + 1);
    bytes.try_reserve_exact(size as usize)?;
    from.read_to_end(&mut bytes)?;
    Ok((from.limit() > 0).then_some(bytes))
}

/// A file of JSON. `what` completes "the file is not ..".
pub(crate) fn json<T: DeserializeOwned>(path: &Path, what: &str) -> anyhow::Result<T> {
    serde_json::from_str(&text(path)?).with_context(|| format!("{} is not {what}", path.display()))
}
