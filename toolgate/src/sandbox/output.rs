//! What a command left when it exited.

use super::CommandError;

/// The exit code and the output of a command that ran to its end.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Output {
    /// Its exit code. If a signal ended it, that is 128 and the signal's number.
    pub code: i32,
    /// Its standard output.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: Vec<u8>,
}

impl Output {
    /// Whether it exited with 0.
    pub fn success(&self) -> bool {
        self.code == 0
    }

    /// All of it as text for a model: standard output, then standard error, then the exit code unless that is 0.
    pub fn text(&self) -> String {
        let mut text = String::from_utf8_lossy(&self.stdout).into_owned();
        let mut add = |part: &str| {
            if !text.is_empty() && !text.ends_with('\n') {
                text.push('\n');
            }
            text.push_str(part);
        };
        if !self.stderr.is_empty() {
            add(&String::from_utf8_lossy(&self.stderr));
        }
        if !self.success() {
            add(&format!("exit code {}", self.code));
        }
        text
    }

    /// Turns an exit code other than 0 into an error.
    ///
    /// # Errors
    ///
    /// [`CommandError::Failed`], with this output.
    pub fn error_for_status(self) -> Result<Self, CommandError> {
        if self.success() {
            Ok(self)
        } else {
            Err(CommandError::Failed(self))
        }
    }
}
