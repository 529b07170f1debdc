//! Puts recorded calls to another policy.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;

use super::trial::judge_and_approve;
use super::{Policy, TestError};
use crate::gate::{Intent, Panel};
use crate::journal::{RunRecord, Store};
use crate::record::{CallId, Event, Opinion, RunId, RunState, Verdict};
use crate::tool::Definition;

/// What another policy makes of the recorded calls.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Replay {
    /// How many runs were read.
    pub runs: u64,
    /// How many calls were judged again.
    pub calls: u64,
    /// How many were not, because the store lacks their tool's spec.
    pub skipped: u64,
    /// The calls on which the policies differ.
    pub changed: Vec<Changed>,
}

/// A recorded call on which two policies differ.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Changed {
    /// The run.
    pub run_id: RunId,
    /// The call.
    pub call: CallId,
    /// The tool's name.
    pub tool: Arc<str>,
    /// The arguments.
    pub args: Arc<Value>,
    /// What the policy of the time said.
    pub was: Opinion,
    /// What the new one says.
    pub now: Opinion,
}

impl Policy {
    /// Judges each recorded call again, with the history and the time that it had. Other gates are not asked.
    ///
    /// `progress` is called after each run.
    #[doc(hidden)]
    pub async fn replay(&self, store: &Store, mut progress: impl FnMut(&Replay)) -> Result<Replay, TestError> {
        let versions = store.tool_versions().await?.into_iter();
        let tools: HashMap<_, _> =
            versions.filter_map(|(digest, spec)| Some((digest, Definition::new(spec).ok()?))).collect();
        self.check(&tools.values().cloned().collect::<Vec<_>>())?;
        let panel = Panel::alone(self, Store::memory()?);
        let (mut replay, mut sessions) = (Replay::default(), HashMap::new());

        let judge_again = async |record: RunRecord| {
            let session = record.start().and_then(|start| start.session.clone());
            let mut state = RunState::default();
            state.history = sessions.remove(&session).unwrap_or_default();
            let mut judged = std::collections::HashSet::new();
            for entry in record.entries() {
                if let (Event::Decided(then), Some(start)) = (&entry.event, record.start()) {
                    let is_first = judged.insert(then.call);
                    if let Some(tool) = tools.get(&then.definition) {
                        let mut intent =
                            Intent::in_run(start, &then.agent, then.call, tool, then.args.clone(), entry.at);
                        intent.host = self.host_of(tool.spec());
                        let (now, _) =
                            judge_and_approve(&panel, &intent, &state, then.ruling.verdict == Verdict::Allow).await;
                        replay.calls += u64::from(is_first);
                        if let (true, Some(was), Some(now)) =
                            (is_first, then.ruling.opinions.first(), now.opinions.first())
                            && was.verdict() != now.verdict()
                        {
                            let (tool, args, was, now) =
                                (then.tool.clone(), then.args.clone(), was.clone(), now.clone());
                            replay.changed.push(Changed { run_id: record.id(), call: then.call, tool, args, was, now });
                        }
                    } else {
                        replay.skipped += u64::from(is_first);
                    }
                }
                state.apply(entry);
            }
            if session.is_some() {
                sessions.insert(session, state.history);
            }
            replay.runs += 1;
            progress(&replay);
        };
        store.each_run(judge_again).await?;
        Ok(replay)
    }
}
