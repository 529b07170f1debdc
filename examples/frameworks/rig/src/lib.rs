//! Puts every tool call of a Rig agent to toolgate: `.add_hook(Guarded(session))`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rig_agent::agent::{AgentHook, DispatchAction, DispatchEvent};
use rig_agent::agent::{HookContext, OutcomeAction, OutcomeEvent};
use rig_agent::core::effect::EffectId;
use rig_agent::tool::{ToolErrorKind, ToolResult};
use toolgate::serde_json::json;
use toolgate::{Admission, Permit, Session};

/// Rig cannot pause a run, so a deferred call waits in the hook. After this long the run stops.
const APPROVAL_TIMEOUT: Duration = Duration::from_secs(600);
const ASK_EVERY: Duration = Duration::from_millis(500);
const EDITED: &str =
    "A person changed the arguments of this call. The result is for these, and not for yours.";

/// Add it last, since a later hook could change the arguments that were judged.
pub struct Guarded(pub Session);

/// The permits of the calls under way. The run owns them, so dropping it makes their outcomes unknown.
type Permits = Arc<Mutex<HashMap<EffectId, Permit>>>;

fn permits(run: &HookContext) -> Permits {
    run.scratchpad().update(|all: &mut Permits| all.clone())
}

impl AgentHook for Guarded {
    async fn on_dispatch(&self, run: &HookContext, event: DispatchEvent<'_>) -> DispatchAction {
        let (Some(tool), Some(args)) = (event.tool_name(), event.tool_args()) else {
            return DispatchAction::proceed();
        };
        let deadline = Instant::now() + APPROVAL_TIMEOUT;
        while Instant::now() < deadline {
            match self.0.admit(tool, args).await {
                Ok(Admission::Permitted(permit)) => {
                    let judged = permit.args().clone();
                    permits(run).lock().unwrap().insert(event.id, permit);
                    return DispatchAction::rewrite_tool_args(event.kind, judged);
                }
                Ok(Admission::Denied(denial)) => return DispatchAction::skip(denial.message),
                Ok(Admission::Waiting(_)) => tokio::time::sleep(ASK_EVERY).await,
                Err(error) => return DispatchAction::stop(error.to_string()),
            }
        }
        DispatchAction::stop(format!("`{tool}` still waits for a person"))
    }

    async fn on_outcome(&self, run: &HookContext, event: OutcomeEvent<'_>) -> OutcomeAction {
        let Some(permit) = permits(run).lock().unwrap().remove(&event.id) else {
            return OutcomeAction::proceed();
        };
        let is_edited = permit
            .approvals()
            .iter()
            .any(|answer| answer.args.is_some());
        let go_on = match event.tool_result().filter(|_| is_edited) {
            Some(result) => {
                let edit = json!({"note": EDITED, "arguments": permit.args()});
                let told = json!({"edit": edit, "result": result.output().render()});
                OutcomeAction::rewrite_tool_result(&event, told.to_string())
            }
            None => OutcomeAction::proceed(),
        };
        let recorded = match event.tool_result() {
            Some(result) if result.is_success() => match result.output().as_json() {
                Some(json) => permit.finish(json).await,
                None => permit.finish(result.output().render()).await,
            },
            Some(result) if !permit.judged().effect || did_nothing(result) => {
                permit.fail(result.output().render()).await
            }
            // A model that is told of a plain failure would try again, perhaps with other arguments.
            failure => {
                let error = failure.and_then(ToolResult::error);
                let cause = error.map_or("it left no result".into(), ToString::to_string);
                let problem = permit.unknown(&cause).await.err();
                let problem = problem.map_or(cause, |error| error.to_string());
                return OutcomeAction::stop(format!("a person must say whether it ran: {problem}"));
            }
        };
        // The model must not read what the session has not seen.
        let stop = |error: toolgate::GuardError| OutcomeAction::stop(error.to_string());
        recorded.map_or_else(stop, |()| go_on)
    }
}

/// A tool says that it failed with no effect by returning `ToolExecutionError::refused`.
fn did_nothing(result: &ToolResult) -> bool {
    result.is_refused() || result.is_skipped() || result.is_error_kind(ToolErrorKind::InvalidArgs)
}
