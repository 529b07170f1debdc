//! Settings from the environment, and the error for any setting that is wrong.

use crate::gate::policy::PolicyError;
use crate::journal::{KeyError, StoreError};
use crate::tool::InvalidTool;

/// What stands in the record where a secret was.
pub(crate) const REDACTED: &str = "[REDACTED]";
/// A shorter secret is removed where it is named, but not hunted for elsewhere, where it would match plain words.
pub(crate) const MIN_SECRET: usize = 8;

/// An agent, a runner or one of their parts cannot be set up as asked.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// A setting is missing or wrong.
    #[error("{0}")]
    Setting(String),
    /// A tool is not usable.
    #[error(transparent)]
    Tool(#[from] InvalidTool),
    /// The policy is not usable.
    #[error(transparent)]
    Policy(#[from] PolicyError),
    /// The store is not usable.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// A key is not usable.
    #[error(transparent)]
    Key(#[from] KeyError),
}

impl ConfigError {
    pub(crate) fn new(problem: impl Into<String>) -> Self {
        Self::Setting(problem.into())
    }
}

/// Prints the message, since that is what a `main` that returns this error shows.
impl std::fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

/// A variable's value, unless it is unset or blank.
pub(crate) fn env(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

pub(crate) fn required_env(name: &str) -> Result<String, ConfigError> {
    env(name).ok_or_else(|| ConfigError::new(format!("{name} is not set; put it in the environment")))
}

/// What a gate or a client is called unless it is given a name: its type's, without path or generic arguments.
pub(crate) fn short_type_name<T: ?Sized>() -> &'static str {
    let path = std::any::type_name::<T>().split('<').next().unwrap_or_default();
    path.rsplit("::").next().unwrap_or(path)
}
