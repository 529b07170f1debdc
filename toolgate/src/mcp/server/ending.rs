//! Closes the run of a connection that has ended, so that no question outlives the client that could act on it.

use crate::guard::{Caller, Guard, Toolbox};
use crate::journal::StoreError;
use crate::record::{
    Answer, CallId, CallResult, Choice, Event, Json, PendingCall, PendingKind, RunKind, Stage,
};

/// Stands where a person's name would.
const WITHDRAWN_BY: &str = "the end of its MCP connection";

/// Withdraws the run's approvals and ends it. A run with an effect of unknown outcome pauses until a person says
/// whether that happened.
pub(super) async fn close_run(guard: &Guard, caller: &Caller) -> Result<(), StoreError> {
    let log = &caller.log;
    log.flush().await?;
    if let Some(by) = log.cancelled_by() {
        caller.record(Event::Cancelled { by });
        return log.close().await;
    }
    for (call, open) in log.read(|state| state.open.clone()) {
        match open.stage {
            Stage::Waiting(pending) if pending.kind == PendingKind::Approval => {
                withdraw(guard, caller, &pending).await?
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

/// The withdrawal is an answer like any other, so a person who comes later is told that they are too late.
async fn withdraw(guard: &Guard, caller: &Caller, pending: &PendingCall) -> Result<(), StoreError> {
    let lapse = Answer::new(Choice::Expired, WITHDRAWN_BY);
    let answer = match guard.answer(pending.id, lapse.clone()).await {
        Err(StoreError::Answered { answer, .. }) => *answer,
        Ok(_) | Err(StoreError::Refused(_)) => lapse,
        Err(error) => return Err(error),
    };
    let result = caller.record(Event::Answered {
        call: pending.call,
        approval: pending.id,
        answer,
    });
    // Any answer but an approval gives the call its result.
    if result.is_none() {
        let problem = "it was approved, but the connection ended before the client repeated it, so it was not run";
        tracing::warn!(approval = %pending.id, "a call of `{}`: {problem}", pending.tool);
        record_failure(caller, pending.call, problem);
    }
    Ok(())
}

fn record_failure(caller: &Caller, call: CallId, problem: &str) {
    caller.record(Event::Returned {
        call,
        result: CallResult::Error(problem.into()),
    });
}

/// Does the same for the runs that earlier processes of this server left: killed ones, and paused ones with answers.
pub(super) async fn close_orphaned_runs(guard: &Guard, agent: &str) -> Result<(), StoreError> {
    for (id, _) in guard
        .store()
        .due_runs()
        .await?
        .into_iter()
        .filter(|(_, owner)| owner == agent)
    {
        let closed = async {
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
