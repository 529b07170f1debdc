//! Reads the text of a `.env`, and expands nothing. No error quotes the file, which may hold keys.

use anyhow::{bail, ensure};

/// One `NAME=value`.
pub(super) struct Setting {
    pub(super) name: String,
    pub(super) value: String,
    /// A shell would expand a variable in it.
    pub(super) names_a_variable: bool,
}

pub(super) fn settings(text: &str) -> anyhow::Result<Vec<Setting>> {
    // The parser would panic on the first, and read the second as one long line.
    ensure!(
        !text.contains('\0'),
        ".env holds a NUL character; save it as UTF-8"
    );
    ensure!(
        !text.lines().any(|line| line.trim_end().contains('\r')),
        ".env ends lines with CR; save it with LF or CRLF"
    );
    // The parser cannot be told not to expand. With a NUL after each `$`, every variable's name is empty: a `$` that it
    // would have expanded leaves the NUL alone, and one that was quoted or escaped leaves both.
    let marked = text.replace('$', "$\0");
    let mut settings = Vec::<Setting>::new();
    for parsed in dotenvy::from_read_iter(marked.as_bytes()) {
        let Ok((name, value)) = parsed else {
            let place = settings.last().map_or("its first setting".into(), |last| {
                format!("the setting after {}", last.name)
            });
            bail!(
                ".env is not read from {place} on; write NAME=value, with single quotes around a value that has a \
                 space or backslash"
            );
        };
        let value = value.replace("$\0", "$");
        let starts_a_name = |c: char| c == '{' || c == '_' || c.is_ascii_alphabetic();
        let names_a_variable = value
            .split('\0')
            .skip(1)
            .any(|after| after.starts_with(starts_a_name));
        settings.push(Setting {
            name,
            value: value.replace('\0', "$"),
            names_a_variable,
        });
    }
    Ok(settings)
}

/// The names that lines start with, whatever the quotes before them.
pub(super) fn names_by_line(text: &str) -> impl Iterator<Item = &str> {
    let lines = text
        .lines()
        .map(|line| line.trim().trim_start_matches("export "));
    lines.filter_map(|line| Some(line.split_once('=')?.0.trim()))
}

/// A line that the parser reads back as exactly this setting.
pub(super) fn line(Setting { name, value, .. }: &Setting) -> String {
    let escaped = value
        .replace('\\', "\\\\")
        .replace('"', "\\\"")
        .replace('$', "\\$")
        .replace('\n', "\\n");
    format!("{name}=\"{escaped}\"\n")
}
