//! The application's own checks on text that passes through a run.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt as _;
use futures_util::future::BoxFuture;

use crate::record::{CallResult, Secrets};

/// What a tool returned, as a tool-result guardrail sees it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ToolReturn {
    /// The tool's name.
    pub tool: String,
    /// The output or the error, as the model would read it.
    pub text: String,
}

type Check<T> = dyn Fn(T) -> BoxFuture<'static, Result<(), String>> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Guardrail<T>(Arc<Check<T>>);

impl<T: Clone + Send> Guardrail<T> {
    pub(crate) fn new<F>(check: impl Fn(T) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), String>> + Send + 'static,
    {
        Self(Arc::new(move |subject| Box::pin(check(subject))))
    }

    /// The first objection, if any. A guardrail that panics or outlasts `timeout` objects.
    pub(crate) async fn all_pass(
        guardrails: &[Self],
        timeout: Duration,
        subject: impl FnOnce() -> T,
    ) -> Result<(), String> {
        if guardrails.is_empty() {
            return Ok(());
        }
        let subject = subject();
        for guardrail in guardrails {
            let subject = subject.clone();
            let check = AssertUnwindSafe(async move { guardrail.0(subject).await }).catch_unwind();
            let late = |_| {
                format!(
                    "a guardrail gave no answer in {}",
                    humantime::format_duration(timeout)
                )
            };
            let checked = tokio::time::timeout(timeout, check).await.map_err(late)?;
            checked.unwrap_or_else(|_| Err("a guardrail panicked".into()))?;
        }
        Ok(())
    }
}

impl Guardrail<ToolReturn> {
    /// The result, or in its place the first objection to it.
    pub(crate) async fn screen(
        guardrails: &[Self],
        timeout: Duration,
        tool: &str,
        result: CallResult,
        secrets: &Secrets,
    ) -> CallResult {
        // A guardrail may send the text to a service, and it runs before the journal has redacted the result.
        let seen = || ToolReturn {
            tool: tool.to_owned(),
            text: secrets.scrub_text(match &result {
                CallResult::Output { value, .. } | CallResult::Delegated(value) => {
                    value.to_text().into_owned()
                }
                CallResult::Error(text) | CallResult::Invalid(text) => text.clone(),
            }),
        };
        match Self::all_pass(guardrails, timeout, seen).await {
            Ok(()) => result,
            Err(objection) => CallResult::Error(format!(
                "the tool ran, but a guardrail withheld its output: {objection}"
            )),
        }
    }
}
