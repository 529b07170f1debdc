//! Puts recorded calls to another policy.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;

use super::{Guard, TestError};
use crate::gate::{Approved, Intent, Policy, ToolHost};
use crate::journal::{RunLog, RunRecord, Store};
use crate::record::{
    Answer, ApprovalId, CallId, Digest, Event, Judgement, Opinion, Ruling, RunId, RunState, Verdict,
};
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

struct Replayer {
    guard: Guard,
    tools: HashMap<Digest, Arc<Definition>>,
    /// What each session's runs so far have left for the next.
    /// By tenant and key.
    sessions: HashMap<(Option<Arc<str>>, String), RunState>,
    found: Replay,
}

impl Policy {
    /// Judges each recorded call again, with the history and the time that it had. Other gates are not asked.
    ///
    /// `progress` is called after each run.
    ///
    /// # Errors
    ///
    /// The policy does not fit the recorded tools, or the store cannot be read.
    pub async fn replay(
        &self,
        store: &Store,
        mut progress: impl FnMut(&Replay),
    ) -> Result<Replay, TestError> {
        let recorded = store.tool_versions().await?.into_iter();
        let mut tools: HashMap<_, _> = recorded
            .filter_map(|(digest, spec)| Some((digest, Definition::new(spec).ok()?)))
            .collect();
        self.check(&tools.values().cloned().collect::<Vec<_>>())?;
        for tool in self
            .tool_tables()
            .into_iter()
            .filter_map(|spec| Definition::new(spec).ok())
        {
            tools.insert(tool.digest(), tool);
        }

        let guard = Guard::for_trials(self)?;
        let mut replayer = Replayer {
            guard,
            tools,
            sessions: HashMap::new(),
            found: Replay::default(),
        };
        let replay_run = async |record: RunRecord| {
            replayer.replay_run(&record).await;
            progress(&replayer.found);
        };
        store.each_run(replay_run).await?;
        Ok(replayer.found)
    }
}

impl Replayer {
    async fn replay_run(&mut self, record: &RunRecord) {
        self.found.runs += 1;
        let Some(start) = record.start() else { return };
        let session = start.session.clone().map(|key| (start.tenant.clone(), key));
        let earlier = session
            .as_ref()
            .and_then(|session| self.sessions.remove(session))
            .unwrap_or_default();
        let log = RunLog::unstored(Arc::new(start.clone()), earlier, self.guard.store().clone());
        let mut seen = HashSet::new();
        for entry in record.entries() {
            log.set_time(entry.at);
            if let Event::Decided(then) = &entry.event {
                let now = self.judge_again(&log, then).await;
                // A call that was approved is judged twice, and counts once.
                if seen.insert(then.call) {
                    self.compare(record.id(), then, now);
                }
            }
            log.append(entry.event.clone());
        }
        if let Some(session) = session {
            self.sessions
                .insert(session, log.into_state().into_history());
        }
    }

    /// `None` if the store lacks the tool.
    async fn judge_again(&self, log: &RunLog, then: &Judgement) -> Option<Ruling> {
        let tool = self.tools.get(&then.definition)?;
        let host = self.guard.policy().host_of(tool.spec());
        let now = self.guard.judge_again(log, then, tool, host).await;
        Some(Arc::unwrap_or_clone(now).ruling)
    }

    fn compare(&mut self, run_id: RunId, then: &Judgement, now: Option<Ruling>) {
        let Some(now) = now else {
            self.found.skipped += 1;
            return;
        };
        self.found.calls += 1;
        // The policy's opinion is always the first.
        if let (Some(was), Some(now)) = (then.ruling.opinions.first(), now.opinions.first())
            && was.verdict() != now.verdict()
        {
            self.found.changed.push(Changed {
                run_id,
                call: then.call,
                tool: then.tool.clone(),
                args: then.args.clone(),
                was: was.clone(),
                now: now.clone(),
            });
        }
    }
}

impl Guard {
    /// Judges a recorded call as one of this tool, at the point that `log` has come to.
    pub(super) async fn judge_again(
        &self,
        log: &RunLog,
        then: &Judgement,
        tool: &Arc<Definition>,
        host: ToolHost,
    ) -> Arc<Judgement> {
        let gates = self.gates();
        let mut intent = Intent::in_run(
            log.start(),
            &then.agent,
            then.call,
            tool,
            then.args.clone(),
            log.now(),
        );
        intent.set_host(host);
        intent.trust_grants(|_| true);
        let ruling = gates.judge(&mut intent, log, Vec::new(), None).await;
        // The call did run, so later calls are judged with it booked against the limits.
        if ruling.verdict == Verdict::Defer && then.ruling.verdict == Verdict::Allow {
            let answers = &[Answer::approve("the record")];
            let approved = Approved {
                id: ApprovalId::random(),
                answers,
                reasons: &ruling.reasons_to_defer(),
            };
            gates
                .judge(&mut intent, log, Vec::new(), Some(approved))
                .await;
        }
        intent.judged(ruling)
    }
}
