//! The stop button: no new effect starts while a halt covers it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Author, Change, Store};
use crate::journal::StoreError;
use crate::record::Timestamp;

const MAX_NAME: usize = 512;

/// Which effects a halt stops. The default is all of them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HaltScope {
    /// Only those of this agent, and of the agents that it hands work to.
    pub agent: Option<String>,
    /// Only those of this tool.
    pub tool: Option<String>,
}

impl HaltScope {
    /// Every effect.
    pub fn everything() -> Self {
        Self::default()
    }

    /// Only those of this agent.
    #[must_use]
    pub fn agent(mut self, name: &str) -> Self {
        self.agent = Some(name.trim().to_lowercase());
        self
    }

    /// Only those of this tool.
    #[must_use]
    pub fn tool(mut self, name: &str) -> Self {
        self.tool = Some(name.trim().to_lowercase());
        self
    }

    /// Whether it covers a call of `tool` that these agents have a hand in. Letter case does not count.
    pub(crate) fn covers(&self, agents: &[&str], tool: &str) -> bool {
        let is_named = |named: &String, name: &str| named.to_lowercase() == name.to_lowercase();
        let covers_agent = |named| agents.iter().any(|agent| is_named(named, agent));
        self.agent.as_ref().is_none_or(covers_agent)
            && self.tool.as_ref().is_none_or(|named| is_named(named, tool))
    }
}

impl fmt::Display for HaltScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.agent, &self.tool) {
            (None, None) => write!(f, "all effects"),
            (Some(agent), None) => write!(f, "the effects of the agent {agent}"),
            (None, Some(tool)) => write!(f, "the tool {tool}"),
            (Some(agent), Some(tool)) => write!(f, "the tool {tool} of the agent {agent}"),
        }
    }
}

/// A halt that is in force.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Halt {
    /// What it stops.
    #[serde(flatten)]
    pub scope: HaltScope,
    /// Who ordered it.
    pub by: String,
    /// Why, if they said.
    pub reason: Option<String>,
    /// When.
    pub since: Timestamp,
}

impl fmt::Display for Halt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} halted {} at {}", self.by, self.scope, self.since)?;
        if let Some(reason) = &self.reason {
            write!(f, " ({reason})")?;
        }
        Ok(())
    }
}

impl Store {
    /// Stops new effects, on every worker within a second. Reads go on, and an effect that is running finishes.
    ///
    /// A run that comes to such an effect stops, and a worker resumes it once the halt is lifted.
    ///
    /// ```
    /// use toolgate::journal::HaltScope;
    ///
    /// # #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// # let store = toolgate::Store::memory()?;
    /// store.halt(HaltScope::everything().tool("refund"), Some("The bank is down.")).await?;
    /// assert_eq!(store.lift_halt(HaltScope::everything()).await?.len(), 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// A name is empty, there is no key to sign with, or the store cannot be written.
    pub async fn halt(&self, scope: HaltScope, reason: Option<&str>) -> Result<(), StoreError> {
        self.check_unconfined("a halt")?;
        let mut names = scope.agent.iter().chain(&scope.tool);
        if names.any(|name| !(1..=MAX_NAME).contains(&name.len())) {
            return Err(StoreError::Refused(format!(
                "the name of an agent or a tool has 1 to {MAX_NAME} bytes; leave it out to halt everything"
            )));
        }
        let store = self.with_author(Author {
            reason: reason.map(str::to_owned),
            ..(*self.author).clone()
        });
        store
            .change(|_, _| Ok((vec![Change::Halted(scope)], ())))
            .await
    }

    /// Ends the halt with this scope, or with [`HaltScope::everything`] every halt. Returns those that ended.
    ///
    /// # Errors
    ///
    /// There is no key to sign with, or the store cannot be written.
    pub async fn lift_halt(&self, scope: HaltScope) -> Result<Vec<Halt>, StoreError> {
        self.check_unconfined("lifting a halt")?;
        self.change(move |_, settings| {
            let is_lifted = |halt: &&Halt| scope == HaltScope::everything() || halt.scope == scope;
            let lifted: Vec<_> = settings.halts.iter().filter(is_lifted).cloned().collect();
            let changes = lifted
                .iter()
                .map(|halt| Change::HaltLifted(halt.scope.clone()));
            Ok((changes.collect(), lifted))
        })
        .await
    }

    /// The halts that are in force, oldest first.
    ///
    /// # Errors
    ///
    /// The store cannot be read.
    pub async fn halts(&self) -> Result<Vec<Halt>, StoreError> {
        Ok(self.settings().await?.halts.clone())
    }
}
