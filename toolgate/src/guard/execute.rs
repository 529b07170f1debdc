//! From a [`Permit`] to a recorded result.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt as _;
use tracing::Instrument as _;
use tracing::field::Empty;

use super::{Caller, Failure, Guard, Guardrail, Output, Permit, ToolReturn};
use crate::http::{Scope, ScopeGuard};
use crate::journal::StoreError;
use crate::record::{CallResult, Event, ToolResult};
use crate::sandbox::CallGuard;

type Guardrails = Arc<[Guardrail<ToolReturn>]>;

impl Guard {
    /// Runs a permitted call. `None` means that the call is still open and must be admitted again, unless the guard
    /// is shutting down.
    pub(crate) async fn execute(
        &self,
        caller: &Arc<Caller>,
        permit: Permit,
        guardrails: &Guardrails,
    ) -> Result<Option<ToolResult>, StoreError> {
        if !permit.judged().effect {
            return Ok(self.invoke(caller, permit, guardrails).await);
        }
        let only_effect = caller.effect.clone().lock_owned().await;
        let guard = self.clone();
        let caller = caller.clone();
        let guardrails = guardrails.clone();
        // The guard owns this task, so a caller that drops its future loses neither the effect nor its record.
        let effect = async move {
            let result = guard.run_effect(&caller, permit, &guardrails).await;
            // The run may end once the lock is free, and must then be the last to hold its log.
            drop(caller);
            drop(only_effect);
            result
        };
        let ended = self.0.effects.spawn(effect.in_current_span()).await;
        ended.map_err(|error| {
            StoreError::database(error, "the runtime is stopping; resume the run")
        })?
    }

    async fn run_effect(
        &self,
        caller: &Caller,
        permit: Permit,
        guardrails: &Guardrails,
    ) -> Result<Option<ToolResult>, StoreError> {
        let call = permit.judged().call;
        if self.0.effects.is_closed() || permit.has_lapsed(caller.log.now()) {
            return Ok(caller.record(Event::Retried { call }));
        }
        caller.record(Event::Began { call });
        // This commit names the lease's epoch, so it fails for a worker that has lost the run.
        caller.log.flush().await?;
        if caller.log.cancelled_by().is_some() {
            return Ok(caller.record(Event::Returned {
                call,
                result: CallResult::Error("the run was cancelled, so the call was not run".into()),
            }));
        }
        let result = self.invoke(caller, permit, guardrails).await;
        caller.log.hurry();
        Ok(result)
    }

    pub(super) async fn invoke(
        &self,
        caller: &Caller,
        mut permit: Permit,
        guardrails: &Guardrails,
    ) -> Option<ToolResult> {
        let label = permit.expect_label();
        let tool = permit.tool().clone();
        let judged = permit.judged().clone();
        let span = tracing::info_span!(
            "tool_execution",
            tool_name = &*judged.tool,
            success = Empty,
            otel.name = format_args!("execute_tool {}", judged.tool),
            otel.status_code = Empty,
            error.type = Empty,
            gen_ai.operation.name = "execute_tool",
            gen_ai.conversation.id = caller.log.start().session.as_deref(),
            gen_ai.tool.name = &*judged.tool,
            gen_ai.tool.call.id = %judged.call,
            gen_ai.tool.type = "function",
        );
        let before = judged.effect.then(|| self.gates().before_effect());
        let returned = self.enter(caller, permit).instrument(span.clone()).await;
        if let Some(before) = before {
            self.gates().after_effect(before).await;
        }
        span.record("success", returned.is_ok());
        if let Err(failure) = &returned {
            let kind = if matches!(failure, Failure::Lost(_)) {
                "no_result"
            } else {
                "tool_error"
            };
            span.record("otel.status_code", "ERROR")
                .record("error.type", kind);
        }

        match caller.narrow(tool.ending(&judged, returned), label) {
            Event::Returned { call, result } => {
                let timeout = self.gates().timeout;
                let result = Guardrail::screen(
                    guardrails,
                    timeout,
                    &judged.tool,
                    result,
                    caller.log.secrets(),
                )
                .await;
                caller.record(Event::Returned { call, result })
            }
            lost => caller.record(lost),
        }
    }

    /// Hands the permit to the tool, whose clients, folders and commands work until this returns or is dropped.
    async fn enter(&self, caller: &Caller, mut permit: Permit) -> Result<Output, Failure> {
        let tool = permit.tool().clone();
        let judged = permit.judged().clone();
        let entry = tool
            .0
            .entry
            .as_ref()
            .ok_or_else(|| Failure::Error("only an agent's run can use this tool".into()))?;
        let scope = tool.spec().http.then(|| {
            let call = Some((judged.call, judged.args.clone()));
            ScopeGuard(Scope::new(
                self.network(),
                caller.log.secrets(),
                &caller.log,
                &judged.agent,
                &judged.tool,
                call,
            ))
        });
        permit.context_mut().scope = scope.as_ref().map(|scope| scope.0.clone());
        let sandbox = self.hand_over(&caller.log, &mut permit);
        let unknown = permit.context_mut().info.unknown.clone();
        let running = AssertUnwindSafe(async { entry(permit).await }).catch_unwind();
        match tokio::time::timeout(tool.0.timeout, running).await {
            _ if let Some(cause) = unknown.get().cloned() => match &scope {
                Some(ScopeGuard(scope)) => Err(Failure::Lost(scope.redact_error(cause))),
                None => Err(Failure::Lost(cause)),
            },
            // The command may have done a part of its work.
            Ok(Ok(Err(Failure::Error(error))))
                if let Some(phrase) = sandbox.as_ref().and_then(CallGuard::interrupted) =>
            {
                let cause = format!("{phrase}, and the tool failed: {error}");
                Err(Failure::Lost(match &scope {
                    Some(ScopeGuard(scope)) => scope.redact_error(cause),
                    None => cause,
                }))
            }
            Ok(Ok(Ok(output))) if let Some(ScopeGuard(scope)) = &scope => {
                let value = scope.redact(output.value);
                match scope.in_doubt().filter(|_| judged.effect) {
                    // A tool that hands on a gateway's "try again" would have the model do so.
                    Some(phrase) => Err(Failure::Lost(format!(
                        "{phrase}, and the tool returned: {}",
                        value.to_text()
                    ))),
                    None => Ok(Output { value, ..output }),
                }
            }
            Ok(Ok(Err(Failure::Error(error)))) if let Some(ScopeGuard(scope)) = &scope => {
                let error = scope.redact_error(error);
                match scope.unanswered().filter(|_| judged.effect) {
                    // The server may have acted. Told of a plain failure, the model would ask for the effect again.
                    Some(phrase) => Err(Failure::Lost(format!(
                        "{phrase}, and the tool failed: {error}"
                    ))),
                    None => Err(Failure::Error(error)),
                }
            }
            Ok(Ok(returned)) => returned,
            Ok(Err(panic)) => Err(Failure::Lost(format!(
                "the tool panicked: {}",
                panic_message(&*panic)
            ))),
            Err(_) => Err(Failure::Lost(format!(
                "the tool timed out after {}",
                humantime::format_duration(tool.0.timeout)
            ))),
        }
    }
}

fn panic_message(panic: &(dyn Any + Send)) -> &str {
    panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or_else(|| panic.downcast_ref::<&str>().copied())
        .unwrap_or("no message")
}
