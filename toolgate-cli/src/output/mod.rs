//! Everything that the command prints. Text passes through [`visible`] here, so no caller has to remember it.

mod progress;
mod table;

use std::fmt::{Display, Write as _};
use std::io::{self, Write};

use anyhow::Context;
use serde::Serialize;
use toolgate::visible;
use tracing_subscriber::EnvFilter;

pub(crate) use progress::Progress;
pub(crate) use table::{Table, fields, short};

/// Standard output, for people or for scripts.
#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Output {
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
}

impl Output {
    pub(crate) fn is_json(self) -> bool {
        self.json
    }

    /// Prints `value` under `--json`, and otherwise the lines that `for_people` gives, such as a [`Table`].
    pub(crate) fn show<L>(
        self,
        value: &impl Serialize,
        for_people: impl FnOnce() -> L,
    ) -> anyhow::Result<()>
    where
        L: IntoIterator<Item: Display>,
    {
        if self.json {
            self.json(value)
        } else {
            self.lines(for_people())
        }
    }

    /// Prints one line of JSON.
    pub(crate) fn json(self, value: &impl Serialize) -> anyhow::Result<()> {
        self.verbatim((escape_json(&serde_json::to_string(value)?) + "\n").as_bytes())
    }

    /// Prints each item as one line. A line break inside an item is spelt out, so that it cannot forge a line.
    pub(crate) fn lines(self, lines: impl IntoIterator<Item: Display>) -> anyhow::Result<()> {
        self.verbatim(
            lines
                .into_iter()
                .map(|line| visible(&line.to_string()) + "\n")
                .collect::<String>()
                .as_bytes(),
        )
    }

    /// Prints bytes that are known to be safe for a terminal.
    pub(crate) fn verbatim(self, bytes: &[u8]) -> anyhow::Result<()> {
        let mut stdout = io::stdout().lock();
        match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
            // The command goes on, so that its exit status still tells whether a check failed.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => written.context("cannot write to standard output"),
        }
    }
}

/// The same JSON value, with each character that [`visible`] would spell out written as a JSON escape.
fn escape_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        match c {
            // Valid JSON has these only between tokens.
            '\t' | '\r' | '\n' => escaped.push(' '),
            ' '..='~' => escaped.push(c),
            _ if visible(c.encode_utf8(&mut [0; 4])).starts_with(c) => escaped.push(c),
            _ => {
                for unit in c.encode_utf16(&mut [0; 2]) {
                    _ = write!(escaped, "\\u{unit:04x}");
                }
            }
        }
    }
    escaped
}

/// `1 run` or `2 runs`, from the noun in the singular.
pub(crate) fn count<N: Display + PartialEq + From<u8>>(number: N, noun: &str) -> String {
    match noun.strip_suffix("ry") {
        _ if number == N::from(1) => format!("1 {noun}"),
        Some(stem) => format!("{number} {stem}ries"),
        None => format!("{number} {noun}s"),
    }
}

/// Tells the person at the terminal something, on standard error. Lines after the first are indented.
pub(crate) fn note(message: impl Display) {
    let lines: Vec<String> = message.to_string().lines().map(visible).collect();
    _ = writeln!(io::stderr(), "{}", lines.join("\n  "));
}

/// Reports the error that ends a command, with each cause that its message does not already hold.
pub(crate) fn failure(error: &anyhow::Error) {
    let mut message = String::from("error");
    for cause in error.chain().map(ToString::to_string) {
        if !message.contains(&cause) {
            _ = write!(message, ": {cause}");
        }
    }
    note(message);
}

/// Sends warnings, or what `RUST_LOG` asks for, to standard error.
pub(crate) fn trace_to_stderr() {
    let filter = EnvFilter::builder()
        .with_default_directive(tracing::Level::WARN.into())
        .from_env_lossy();
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_ansi(false)
        .with_writer(|| Notes)
        .init();
}

/// The subscriber writes each event whole, in one call.
struct Notes;

impl Write for Notes {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        note(String::from_utf8_lossy(event));
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
