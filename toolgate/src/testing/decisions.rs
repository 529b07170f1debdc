//! Assertions on what the gates decided.

use std::sync::Arc;

use crate::Runner;
use crate::journal::StoreError;
use crate::record::{Event, Judgement, RunId, Verdict};

/// Reads a run's decisions from the journal.
pub async fn decisions(runner: &Runner, run: RunId) -> Result<Decisions, StoreError> {
    let record = runner.store().read_run(run).await?;
    let judged = record
        .entries()
        .iter()
        .filter_map(|entry| if let Event::Decided(judged) = &entry.event { Some(judged.clone()) } else { None });
    Ok(Decisions(judged.collect()))
}

/// A run's decisions, in order. A call that was deferred and then approved has two.
#[derive(Debug, Clone)]
pub struct Decisions(Vec<Arc<Judgement>>);

impl Decisions {
    /// All of them.
    pub fn all(&self) -> &[Arc<Judgement>] {
        &self.0
    }

    /// Their verdicts.
    pub fn verdicts(&self) -> Vec<Verdict> {
        self.0.iter().map(|judged| judged.ruling.verdict).collect()
    }

    /// Panics unless a call of `tool` was allowed.
    #[track_caller]
    pub fn assert_allowed(&self, tool: &str) -> &Self {
        self.expect(tool, Verdict::Allow, true)
    }

    /// Panics unless a call of `tool` was deferred.
    #[track_caller]
    pub fn assert_deferred(&self, tool: &str) -> &Self {
        self.expect(tool, Verdict::Defer, true)
    }

    /// Panics unless a call of `tool` was denied, by a verdict and not by a fault.
    #[track_caller]
    pub fn assert_denied(&self, tool: &str) -> &Self {
        self.expect(tool, Verdict::Deny, true)
    }

    /// Panics if any call of `tool` was allowed.
    #[track_caller]
    pub fn assert_never_allowed(&self, tool: &str) -> &Self {
        self.expect(tool, Verdict::Allow, false)
    }

    #[track_caller]
    fn expect(&self, tool: &str, verdict: Verdict, wanted: bool) -> &Self {
        let found = self
            .0
            .iter()
            .any(|judged| &*judged.tool == tool && judged.ruling.verdict == verdict && !judged.ruling.is_fault());
        let listed = || {
            self.0.iter().map(|judged| {
                format!("\n  {} {}({}) {}", judged.ruling.verdict, judged.tool, judged.args, judged.ruling.reason())
            })
        };
        assert!(
            found == wanted,
            "expected {} {verdict} for `{tool}`, and the run had:{}",
            if wanted { "a" } else { "no" },
            listed().collect::<String>()
        );
        self
    }
}
