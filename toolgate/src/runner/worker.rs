//! The loop that a service runs, so that no approved or orphaned run is left lying.

use std::collections::HashMap;
use std::future::IntoFuture;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use tokio::task::{self, JoinError, JoinSet};

use super::{Agent, Outcome, RunError, RunErrorKind, Runner};
use crate::journal::StoreError;
use crate::record::RunId;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long a run is left alone after its resume has failed.
const RETRY_DELAY: Duration = Duration::from_secs(5);

type Resume = Box<dyn Fn(RunId) -> BoxFuture<'static, Retry> + Send + Sync>;

/// When a run may be resumed again, if it is still due.
#[derive(Clone, Copy, PartialEq)]
enum Retry {
    AtOnce,
    AfterDelay,
}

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
        Self {
            runner: runner.clone(),
            agents: HashMap::new(),
            concurrency: 64,
        }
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
        let name = agent.name().to_owned();
        let runner = self.runner.clone();
        let agent = agent.clone();
        let then = Arc::new(then);
        let resume: Resume = Box::new(move |id| {
            let run = runner.resume(&agent, id);
            let then = then.clone();
            Box::pin(async move {
                let result = run.await;
                let retry = match result.as_ref().map_err(RunError::kind) {
                    Ok(_) => Retry::AtOnce,
                    // Another worker has the run, or will have it, and reports what it comes to.
                    Err(RunErrorKind::Store(StoreError::Busy(_)) | RunErrorKind::ShuttingDown) => {
                        return Retry::AtOnce;
                    }
                    Err(RunErrorKind::Halted(_)) => return Retry::AfterDelay,
                    Err(error) => {
                        tracing::warn!(run_id = %id, "a resumed run stopped: {error}");
                        Retry::AfterDelay
                    }
                };
                then(id, result);
                retry
            })
        });
        self.agents.insert(name, resume);
        self
    }

    /// How many runs it drives at once. The default is 64.
    pub fn concurrency(self, runs: usize) -> Self {
        Self {
            concurrency: runs.max(1),
            ..self
        }
    }

    /// Runs the loop as a task of its own.
    pub fn spawn(self) -> tokio::task::JoinHandle<()> {
        tokio::spawn(self.work())
    }

    async fn work(self) {
        let mut resumes = Resumes::default();
        let stopping = self.runner.guard.stopping();
        while !stopping.is_cancelled() {
            resumes
                .failed_at
                .retain(|_, failed_at| failed_at.elapsed() < RETRY_DELAY);
            let mut due = self.due_runs().await.into_iter();
            let mut next_poll = std::pin::pin!(tokio::time::sleep(POLL_INTERVAL));
            // Until the next poll, each task that ends makes room for another of these runs.
            loop {
                while resumes.tasks.len() < self.concurrency
                    && let Some((id, agent)) = due.next()
                {
                    if let Some(resume) = self.agents.get(&agent)
                        && resumes.may_start(id)
                    {
                        resumes.start(id, resume);
                    }
                }
                tokio::select! {
                    Some(ended) = resumes.tasks.join_next_with_id() => resumes.note_end(ended),
                    () = &mut next_poll => break,
                    () = stopping.cancelled() => break,
                }
            }
        }
        while resumes.tasks.join_next().await.is_some() {}
    }

    /// The runs that can go on, each with the name of its agent.
    async fn due_runs(&self) -> Vec<(RunId, String)> {
        match self.runner.store().due_runs().await {
            Ok(due) => due,
            Err(error) => {
                tracing::error!("the worker cannot look for runs: {error}");
                Vec::new()
            }
        }
    }
}

/// The resumes that are under way, and those that failed lately.
#[derive(Default)]
struct Resumes {
    tasks: JoinSet<Retry>,
    running: HashMap<task::Id, RunId>,
    failed_at: HashMap<RunId, Instant>,
}

impl Resumes {
    fn may_start(&self, id: RunId) -> bool {
        !self.failed_at.contains_key(&id) && !self.running.values().any(|running| *running == id)
    }

    fn start(&mut self, id: RunId, resume: &Resume) {
        let task = self.tasks.spawn(resume(id));
        self.running.insert(task.id(), id);
    }

    fn note_end(&mut self, ended: Result<(task::Id, Retry), JoinError>) {
        let (task, retry) = ended.unwrap_or_else(|panicked| (panicked.id(), Retry::AfterDelay));
        let run = self.running.remove(&task);
        if let Some(id) = run
            && retry == Retry::AfterDelay
        {
            self.failed_at.insert(id, Instant::now());
        }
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
        f.debug_struct("Worker")
            .field("agents", &self.agents.keys())
            .finish_non_exhaustive()
    }
}
