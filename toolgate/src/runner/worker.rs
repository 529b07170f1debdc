//! The loop that a service runs, so that no approved or orphaned run is left lying.

use std::collections::HashMap;
use std::future::IntoFuture;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;

use super::{Agent, Outcome, RunError, RunErrorKind, Runner};
use crate::journal::StoreError;
use crate::record::RunId;

const POLL: Duration = Duration::from_millis(250);
/// How long a run that could not be taken up is left alone.
const REST: Duration = Duration::from_secs(5);

/// Resumes one run, and says whether to leave it alone for a while.
type Resume = Box<dyn Fn(RunId) -> BoxFuture<'static, bool> + Send + Sync>;

/// Resumes the runs of some agents when an answer arrives, a question lapses or a worker dies.
///
/// Awaiting it runs the loop until [`Runner::shutdown`]. Any number of processes may run one on the same store.
#[must_use = "a worker does nothing until it is awaited"]
pub struct Worker {
    runner: Runner,
    agents: HashMap<String, Resume>,
    concurrency: usize,
}

impl Worker {
    pub(super) fn new(runner: &Runner) -> Self {
        Self { runner: runner.clone(), agents: HashMap::new(), concurrency: 64 }
    }

    /// Resumes the runs that began with this agent.
    pub fn agent<O: DeserializeOwned + Send + 'static>(self, agent: &Agent<O>) -> Self {
        self.agent_with(agent, |_, _| {})
    }

    /// The same, and calls `then` with what each resume comes to.
    pub fn agent_with<O>(
        mut self,
        agent: &Agent<O>,
        then: impl Fn(RunId, Result<Outcome<O>, RunError>) + Send + Sync + 'static,
    ) -> Self
    where
        O: DeserializeOwned + Send + 'static,
    {
        let (name, runner, agent, then) = (agent.name().to_owned(), self.runner.clone(), agent.clone(), Arc::new(then));
        let resume: Resume = Box::new(move |id| {
            let (run, then) = (runner.resume(&agent, id), then.clone());
            Box::pin(async move {
                let result = run.await;
                let error = result.as_ref().err().map(RunError::kind);
                if matches!(error, Some(RunErrorKind::Store(StoreError::Busy(_)) | RunErrorKind::ShuttingDown)) {
                    return false;
                }
                let failed =
                    error.inspect(|error| tracing::warn!(run_id = %id, "a resumed run stopped: {error}")).is_some();
                then(id, result);
                failed
            })
        });
        self.agents.insert(name, resume);
        self
    }

    /// How many runs it drives at once. The default is 64.
    pub fn concurrency(self, runs: usize) -> Self {
        Self { concurrency: runs.max(1), ..self }
    }

    /// Runs the loop as a task of its own.
    pub fn spawn(self) -> tokio::task::JoinHandle<()> {
        tokio::spawn(self.work())
    }

    async fn work(self) {
        let (mut tasks, mut running, mut resting) = (JoinSet::new(), HashMap::new(), HashMap::<RunId, Instant>::new());
        let stopping = self.runner.guard.stopping();
        while !stopping.is_cancelled() {
            resting.retain(|_, since| since.elapsed() < REST);
            let due = self
                .runner
                .store()
                .due_runs()
                .await
                .inspect_err(|error| tracing::error!("the worker cannot look for runs: {error}"));
            let mut due =
                due.unwrap_or_default().into_iter().filter_map(|(id, agent)| Some((id, self.agents.get(&agent)?)));
            let mut pause = std::pin::pin!(tokio::time::sleep(POLL));
            loop {
                while tasks.len() < self.concurrency
                    && let Some((id, resume)) =
                        due.find(|(id, _)| !resting.contains_key(id) && !running.values().any(|busy| busy == id))
                {
                    running.insert(tasks.spawn(resume(id)).id(), id);
                }
                let (task, failed) = tokio::select! {
                    Some(ended) = tasks.join_next_with_id() => ended.unwrap_or_else(|error| (error.id(), true)),
                    () = &mut pause => break,
                    () = stopping.cancelled() => break,
                };
                resting.extend(running.remove(&task).filter(|_| failed).map(|id| (id, Instant::now())));
            }
        }
        while tasks.join_next().await.is_some() {}
    }
}

impl IntoFuture for Worker {
    type Output = ();
    type IntoFuture = BoxFuture<'static, ()>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.work())
    }
}

impl std::fmt::Debug for Worker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Worker").field("agents", &self.agents.keys()).finish_non_exhaustive()
    }
}
