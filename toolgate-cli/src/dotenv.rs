//! Takes variables from the `.env` in the working folder.

use std::path::Path;

use anyhow::{anyhow, ensure};

use crate::{input, output};

const OUR_PREFIXES: [&str; 3] = ["TOOLGATE_", "STAGE0_", "PROVABLY_"];

/// Fails where a fault may hide a setting of ours, since the command would then act on another store or policy.
pub(crate) fn load() -> anyhow::Result<()> {
    let path = Path::new(".env");
    // A folder of this name is a Python environment.
    if !path.exists() || path.is_dir() {
        return Ok(());
    }
    let text = input::text(path)?;
    match apply(&text) {
        Err(fault) if !text.contains('\0') && !OUR_PREFIXES.iter().any(|prefix| text.contains(prefix)) => {
            output::note(format_args!("warning: {fault}"));
            Ok(())
        }
        applied => applied,
    }
}

/// No error quotes the file, which may hold keys.
fn apply(text: &str) -> anyhow::Result<()> {
    // The parser would panic on the first, and read the second as one long line.
    ensure!(!text.contains('\0'), ".env holds a NUL character; save it as UTF-8");
    ensure!(
        !text.lines().any(|line| line.trim_end().contains('\r')),
        ".env ends lines with CR; save it with LF or CRLF"
    );
    dotenvy::from_read(text.as_bytes()).map_err(|_| {
        let last = dotenvy::from_read_iter(text.as_bytes()).map_while(Result::ok).last();
        let place = last.map_or("its first setting".into(), |(name, _)| format!("the setting after {name}"));
        anyhow!(
            ".env is not read from {place} on; write NAME=value, with single quotes around a value that has a space or backslash"
        )
    })
}
