//! Doubles and assertions for testing an agent with no model, no network and no environment.

mod canned;
mod clock;
mod decisions;
mod fixed;
mod replay;
mod rerun;
mod scripted;

pub use canned::{CannedHttp, CannedRequest};
pub use clock::ManualClock;
pub use decisions::{Decisions, decisions};
pub use fixed::FixedGate;
pub use replay::{Replay, replay};
pub use scripted::ScriptedModel;

pub use crate::guard::{PolicyTest, TestCall, TestError, TestRun, Tested};

use crate::RunnerBuilder;

/// A runner with a memory store and the built-in rules, which reads no environment and writes no file.
pub fn runner() -> RunnerBuilder {
    RunnerBuilder::in_memory()
}
