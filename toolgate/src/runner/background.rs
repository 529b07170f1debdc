//! Runs that go on as tasks of their own, and what their readers in this process see beside the journal.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use super::run::RunRequest;
use super::stream::EventSender;
use super::{RunError, RunErrorKind, RunEvent};
use crate::journal::StoreError;
use crate::record::RunId;

/// The text of the turn that a run's model is taking. It changes too whenever the run has recorded something to show.
#[derive(Default)]
pub(super) struct Draft {
    /// How many turns the run had before this one. `None` between turns.
    pub(super) after_turns: Option<u32>,
    pub(super) text: String,
}

/// The runs that this runner drives in the background.
#[derive(Default)]
pub(super) struct BackgroundRuns(Mutex<HashMap<RunId, watch::Receiver<Draft>>>);

impl BackgroundRuns {
    pub(super) fn draft_of(&self, run: RunId) -> Option<watch::Receiver<Draft>> {
        self.0.lock().get(&run).cloned()
    }
}

/// One such run's end of the way to its readers.
pub(super) struct Broadcast {
    draft: watch::Sender<Draft>,
    runs: Arc<BackgroundRuns>,
    run: OnceLock<RunId>,
    begun: Mutex<Option<oneshot::Sender<RunId>>>,
}

impl Broadcast {
    /// The store has the run and its input, so any process can attach.
    pub(super) fn begin(&self, run: RunId) {
        self.run.get_or_init(|| run);
        self.runs.0.lock().insert(run, self.draft.subscribe());
        if let Some(begun) = self.begun.lock().take() {
            let _ = begun.send(run);
        }
    }

    pub(super) fn begin_turn(&self, after_turns: u32) {
        self.draft.send_replace(Draft {
            after_turns: Some(after_turns),
            text: String::new(),
        });
    }

    pub(super) fn send(&self, event: &RunEvent) {
        self.draft.send_modify(|draft| match event {
            RunEvent::TextDelta(text) => draft.text.push_str(text),
            _ => *draft = Draft::default(),
        });
    }
}

impl Drop for Broadcast {
    /// A later resume of the run may have taken its place already.
    fn drop(&mut self) {
        let Some(run) = self.run.get() else { return };
        let mut runs = self.runs.0.lock();
        if runs
            .get(run)
            .is_some_and(|draft| draft.same_channel(&self.draft.subscribe()))
        {
            runs.remove(run);
        }
    }
}

impl RunRequest {
    /// Starts the run as a task, and waits until it has begun.
    pub(super) async fn spawn(self) -> Result<RunId, RunError> {
        let (begun, has_begun) = oneshot::channel();
        let broadcast = Arc::new(Broadcast {
            draft: watch::Sender::default(),
            runs: self.runner.background.clone(),
            run: OnceLock::new(),
            begun: Mutex::new(Some(begun)),
        });
        let run = self.execute(Some(EventSender::Broadcast(broadcast.clone())));
        let task = tokio::spawn(async move {
            let stopped = run.await.map(|(id, _)| id);
            if let Err(error) = &stopped
                && broadcast.run.get().is_some()
            {
                tracing::warn!("a run in the background stopped: {error:?}");
            }
            stopped
        });
        if let Ok(id) = has_begun.await {
            return Ok(id);
        }
        match task.await {
            // It goes on elsewhere, which is as good to a reader.
            Ok(Err(error)) if let RunErrorKind::Store(StoreError::Busy(id)) = *error.kind() => {
                Ok(id)
            }
            Ok(stopped) => stopped,
            Err(ended) => match ended.try_into_panic() {
                Ok(panic) => std::panic::resume_unwind(panic),
                Err(_) => Err(RunErrorKind::ShuttingDown.into()),
            },
        }
    }
}
