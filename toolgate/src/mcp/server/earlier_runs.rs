//! Closes the runs that earlier processes of a server left open, and that are no session's.
//!
//! Those are the records of connections to remote servers, the runs that showed long effects to be alive, and the runs
//! of release 0.1.0, in which each connection was one.

use crate::guard::served::withdraw_approval;
use crate::guard::{Caller, Guard, Toolbox};
use crate::journal::StoreError;
use crate::record::{CallId, CallResult, Event, Json, PendingKind, RunKind, Stage};

/// Stands where a person's name would.
const WITHDRAWN_BY: &str = "the end of its MCP connection";

/// Withdraws the run's approvals and ends it. A run with an effect of unknown outcome pauses until a person says
/// whether that happened.
async fn close_run(guard: &Guard, caller: &Caller) -> Result<(), StoreError> {
    let log = &caller.log;
    log.flush().await?;
    if let Some(by) = log.cancelled_by() {
        caller.record(Event::Cancelled { by });
        return log.close().await;
    }
    for (call, open) in log.read(|state| state.open.clone()) {
        match open.stage {
            Stage::Waiting(pending) if pending.kind == PendingKind::Approval => {
                withdraw_approval(guard, caller, &pending, WITHDRAWN_BY).await?
            }
            // With no tools to choose from, this can only ask the question or take its answer.
            _ if open.attempts > 0 => {
                guard
                    .admit(caller, &log.start().agent, &Toolbox::default(), call)
                    .await?;
            }
            _ => record_failure(
                caller,
                call,
                "the connection ended before the call had a result",
            ),
        }
    }
    let has_no_open_call = log.read(|state| state.open.is_empty());
    caller.record(if has_no_open_call {
        Event::Finished {
            output: Json::default(),
        }
    } else {
        Event::Paused
    });
    log.close().await?;
    guard.announce(caller);
    Ok(())
}

fn record_failure(caller: &Caller, call: CallId, problem: &str) {
    caller.record(Event::Returned {
        call,
        result: CallResult::Error(problem.into()),
    });
}

/// Closes those whose process was killed, and the paused ones that have their answers.
pub(super) async fn close_orphaned_runs(guard: &Guard, agent: &str) -> Result<(), StoreError> {
    for (id, _) in guard
        .store()
        .due_runs()
        .await?
        .into_iter()
        .filter(|(_, owner)| owner == agent)
    {
        let closed = async {
            if guard.store().run(id).await?.session.is_some() {
                return Ok(());
            }
            let run = guard.journal().load(id).await?;
            if run.state.status.is_final()
                || run
                    .state
                    .start
                    .as_ref()
                    .is_none_or(|start| start.kind != RunKind::Direct)
            {
                return Ok(());
            }
            let log = guard
                .journal()
                .resume(run, guard.policy().reference())
                .await?;
            close_run(guard, &Caller::new(log, &Default::default(), None)).await
        };
        match closed.await {
            Ok(()) | Err(StoreError::Busy(_)) => {}
            Err(error) => {
                tracing::warn!(run_id = %id, "the run of an earlier connection stays open: {error}")
            }
        }
    }
    Ok(())
}
