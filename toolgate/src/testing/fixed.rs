//! A gate that always gives the same answer.

use crate::gate::{Gate, Intent};
use crate::record::{Decision, Fault};

/// Stands in for a gate that a test cannot reach, such as one that the policy requires.
///
/// ```
/// use toolgate::testing::{self, FixedGate};
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let policy = "default = 'allow'\nrequire_gates = ['stage0']".parse()?;
/// let runner = testing::runner().policy(policy).gate(FixedGate::allowing("stage0")).build().await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct FixedGate {
    name: String,
    answer: Result<Decision, Fault>,
}

impl FixedGate {
    /// A gate of this name that gives every call this decision or fault.
    pub fn new(name: impl Into<String>, answer: Result<Decision, Fault>) -> Self {
        Self {
            name: name.into(),
            answer,
        }
    }

    /// A gate of this name that objects to nothing.
    pub fn allowing(name: impl Into<String>) -> Self {
        Self::new(name, Ok(Decision::allow()))
    }
}

impl Gate for FixedGate {
    async fn check(&self, _: &Intent) -> Result<Decision, Fault> {
        self.answer.clone()
    }

    fn name(&self) -> &str {
        &self.name
    }
}
