//! Assertions on what the gates decided.

use std::sync::Arc;

use crate::Runner;
use crate::journal::StoreError;
use crate::record::{Event, Judgement, RunId, Verdict};

/// Reads a run's decisions from the journal.
///
/// # Errors
///
/// There is no such run, or the store cannot be read.
pub async fn decisions(runner: &Runner, run: RunId) -> Result<Decisions, StoreError> {
    let record = runner.store().read_run(run).await?;
    let mut decisions = Vec::new();
    for entry in record.entries() {
        if let Event::Decided(judged) = &entry.event {
            decisions.push(judged.clone());
        }
    }
    Ok(Decisions(decisions))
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
        self.assert_has(tool, Verdict::Allow)
    }

    /// Panics unless a call of `tool` was deferred.
    #[track_caller]
    pub fn assert_deferred(&self, tool: &str) -> &Self {
        self.assert_has(tool, Verdict::Defer)
    }

    /// Panics unless a call of `tool` was denied, by a verdict and not by a fault.
    #[track_caller]
    pub fn assert_denied(&self, tool: &str) -> &Self {
        self.assert_has(tool, Verdict::Deny)
    }

    /// Panics if any call of `tool` was allowed.
    #[track_caller]
    pub fn assert_never_allowed(&self, tool: &str) -> &Self {
        let verdict = Verdict::Allow;
        assert!(
            !self.has(tool, verdict),
            "expected no {verdict} for `{tool}`, and the run had:{}",
            self.listing()
        );
        self
    }

    #[track_caller]
    fn assert_has(&self, tool: &str, verdict: Verdict) -> &Self {
        assert!(
            self.has(tool, verdict),
            "expected a {verdict} for `{tool}`, and the run had:{}",
            self.listing()
        );
        self
    }

    fn has(&self, tool: &str, verdict: Verdict) -> bool {
        self.0.iter().any(|judged| {
            &*judged.tool == tool && judged.ruling.verdict == verdict && !judged.ruling.is_fault()
        })
    }

    /// One line for each decision.
    fn listing(&self) -> String {
        let line = |judged: &Arc<Judgement>| {
            format!(
                "\n  {} {}({}) {}",
                judged.ruling.verdict,
                judged.tool,
                judged.args,
                judged.ruling.reason()
            )
        };
        self.0.iter().map(line).collect()
    }
}
