//! Plays exported runs back, and finds the first call that today's tools and policy would judge otherwise.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::permit::check_arguments;
use super::{Guard, PolicyTest, TestError, Tool, Toolbox};
use crate::gate::{POLICY_GATE, TOOL, TOOLGATE};
use crate::journal::{RunLog, RunRecord};
use crate::record::{
    CallId, CallResult, Event, Judgement, Opinion, Ruling, RunState, Start, is_same_value,
};

/// What today's code makes of a recorded run.
pub(crate) trait Today {
    /// The tool of this name, as the agent of that name has it.
    fn tool(&self, agent: &str, name: &str) -> Option<&Tool>;

    /// Checks an event that is about to be played, and may put today's form of it in its place. An `Err` says how
    /// today differs.
    async fn check(&self, _log: &RunLog, _event: &mut Event) -> Result<(), String> {
        Ok(())
    }
}

impl PolicyTest {
    /// Judges each call of these runs again, with the history and the time that it had, and returns how many there were.
    /// Other gates than the policy are not asked.
    ///
    /// # Errors
    ///
    /// [`TestError::Unmet`] has the first difference from the record. A run needs the earlier ones of its session
    /// before it.
    pub async fn replay(&self, runs: &[RunRecord]) -> Result<usize, TestError> {
        self.guard().play_back(runs, self).await
    }
}

impl Guard {
    pub(crate) async fn play_back(
        &self,
        runs: &[RunRecord],
        today: &impl Today,
    ) -> Result<usize, TestError> {
        let mut sessions = HashMap::new();
        let mut calls = 0;
        for record in runs {
            let id = record.id();
            let start = record
                .start()
                .ok_or_else(|| TestError::Input(format!("run {id} has no start")))?;
            let session = start.session.as_ref().map(|key| (&start.tenant, key));
            let earlier: RunState = session
                .and_then(|session| sessions.remove(&session))
                .unwrap_or_default();
            check_position(start, &earlier)?;

            let log = RunLog::unstored(Arc::new(start.clone()), earlier, self.store().clone());
            let mut playback = Playback {
                guard: self,
                log: &log,
                judged: HashSet::new(),
            };
            for (entry, number) in record.entries().iter().zip(1..) {
                log.set_time(entry.at);
                let mut event = entry.event.clone();
                let differs =
                    |how| TestError::Unmet(format!("run {id} differs at event {number}: {how}"));
                playback.check(&mut event, today).await.map_err(differs)?;
                today.check(&log, &mut event).await.map_err(differs)?;
                log.append(event);
            }
            calls += playback.judged.len();
            sessions.extend(session.map(|session| (session, log.into_state())));
        }
        Ok(calls)
    }
}

/// Without its session's earlier runs, a run would be judged with none of their taint and totals.
fn check_position(start: &Start, earlier: &RunState) -> Result<(), TestError> {
    let expected = earlier.start.as_ref().map_or(0, |last| last.position + 1);
    match &start.session {
        Some(session) if start.position != expected => Err(TestError::Input(format!(
            "run {} has {} before it in its session; put their exports ahead of it, oldest first, as \
             `toolgate runs list --session {session:?}` names them",
            start.run, start.position
        ))),
        _ => Ok(()),
    }
}

struct Playback<'a> {
    guard: &'a Guard,
    log: &'a RunLog,
    judged: HashSet<CallId>,
}

impl Playback<'_> {
    async fn check(&mut self, event: &mut Event, today: &impl Today) -> Result<(), String> {
        match event {
            Event::Decided(then) => *then = self.judge(then, today).await?,
            Event::Returned {
                call,
                result: CallResult::Output { trust, .. },
            } => {
                let judged = self.log.read(|state| state.open.get(call)?.allowed.clone());
                if let Some(tool) =
                    judged.and_then(|judged| today.tool(&judged.agent, &judged.tool))
                {
                    trust.clone_from(&tool.spec().trusted_output);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// The recorded ruling, on the call as today's tool has it.
    async fn judge(
        &mut self,
        then: &Judgement,
        today: &impl Today,
    ) -> Result<Arc<Judgement>, String> {
        let call = format!(
            "{} {}({:.200})",
            then.call,
            then.tool,
            then.args.to_string()
        );
        let tool = today.tool(&then.agent, &then.tool);
        let tool = tool.ok_or_else(|| format!("{call} names a tool that is gone"))?;
        let request = self
            .log
            .read(|state| Some(state.open.get(&then.call)?.request.clone()));
        let mut request = request.ok_or_else(|| format!("{call} was never asked for"))?;
        request.name.clone_from(&tool.spec().name);
        let args = check_arguments(&Toolbox::of(tool.clone()), &request)
            .map_err(|problem| format!("{call} is now refused: {problem}"))?;
        if !is_same_value(&args, &then.args) {
            return Err(format!(
                "{call} would now be run with {:.200}",
                args.to_string()
            ));
        }

        let now = self
            .guard
            .judge_again(self.log, then, tool.definition(), tool.0.host)
            .await;
        self.judged.insert(then.call);
        // The opinions are compared, and not the ruling, which an approval may have lifted.
        let is_asked_again =
            |opinion: &&Opinion| [POLICY_GATE, TOOL, TOOLGATE].contains(&&*opinion.gate);
        let was = Ruling::of(
            then.ruling
                .opinions
                .iter()
                .filter(is_asked_again)
                .cloned()
                .collect(),
        );
        let word = |ruling: &Ruling| {
            if ruling.is_fault() {
                "a fault"
            } else {
                ruling.verdict.as_str()
            }
        };
        if word(&was) != word(&now.ruling) {
            return Err(format!(
                "{call} was {}, and is now {}. {}",
                word(&was),
                word(&now.ruling),
                now.ruling.reason()
            ));
        }
        let mut judged = Arc::unwrap_or_clone(now);
        judged.ruling = then.ruling.clone();
        Ok(Arc::new(judged))
    }
}
