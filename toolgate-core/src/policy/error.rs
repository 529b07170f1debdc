//! Errors that point into a policy's text.

use std::fmt;

/// A policy cannot be used. It prints the file, the line, what is wrong and the line's text.
#[derive(Debug, Clone, thiserror::Error)]
pub struct PolicyError {
    origin: String,
    /// The number and text of the line.
    line: Option<(usize, String)>,
    problem: String,
}

impl PolicyError {
    /// An error about a whole file, or a text of this origin.
    pub fn of_file(origin: impl fmt::Display, problem: impl fmt::Display) -> Self {
        Self {
            origin: origin.to_string(),
            line: None,
            problem: problem.to_string(),
        }
    }

    /// The line that it points at, counted from 1.
    pub fn line(&self) -> Option<usize> {
        self.line.as_ref().map(|(number, _)| *number)
    }
}

impl fmt::Display for PolicyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.line {
            Some((number, text)) => write!(
                f,
                "{}:{number}: {}\n{number:>5} | {text}",
                self.origin, self.problem
            ),
            None => write!(f, "{}: {}", self.origin, self.problem),
        }
    }
}

/// A policy's text and where it came from.
#[derive(Debug)]
pub(super) struct Source {
    pub(super) origin: String,
    pub(super) text: String,
}

impl Source {
    /// An error on the line that holds byte `at`.
    pub(super) fn error(&self, at: usize, problem: impl fmt::Display) -> PolicyError {
        let number =
            memchr::memchr_iter(b'\n', &self.text.as_bytes()[..at.min(self.text.len())]).count();
        let text = self
            .text
            .lines()
            .nth(number)
            .unwrap_or_default()
            .trim()
            .chars()
            .take(300)
            .collect();
        PolicyError {
            line: Some((number + 1, text)),
            ..PolicyError::of_file(&self.origin, problem)
        }
    }

    /// An error on the line of a condition that holds `word`, which in a long condition is not its first.
    pub(super) fn error_at_word(
        &self,
        span: &std::ops::Range<usize>,
        word: &str,
        problem: impl fmt::Display,
    ) -> PolicyError {
        let offset = self
            .text
            .get(span.clone())
            .and_then(|text| text.find(word))
            .unwrap_or(0);
        self.error(span.start + offset, problem)
    }
}
