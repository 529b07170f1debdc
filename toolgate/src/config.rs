//! The error for any setting that is wrong.

use toolgate_core::policy::PolicyError;
use toolgate_core::seal::KeyError;
use toolgate_core::tool::InvalidTool;

use crate::env;
use crate::journal::StoreError;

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

pub(crate) fn required_env(name: &str) -> Result<String, ConfigError> {
    env(name)
        .ok_or_else(|| ConfigError::new(format!("{name} is not set; put it in the environment")))
}
