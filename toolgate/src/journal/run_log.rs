//! One run that this worker appends to.

use std::cell::Cell;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;

use super::sessions::Snapshot;
use super::store::{Line, Mark};
use super::writer::Slot;
use super::{Journal, Store, StoreError, random_salt};
use crate::record::{
    Entry, Event, Json, Redact as _, RunId, RunKind, RunState, RunStatus, Secrets, Stage, Start,
    Timestamp, ToolResult,
};

/// A run waits for the store once this many of its bytes are unwritten.
const MAX_UNWRITTEN: usize = 4 << 20;

/// A thread keeps this much room for encoding events.
const SCRATCH: usize = 16 << 10;

/// A run that this worker holds. The lease ends with [`RunLog::close`], or when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct RunLog(Arc<Run>);

struct Run {
    start: Arc<Start>,
    secrets: Arc<Secrets>,
    kept: Kept,
}

enum Kept {
    Stored(Stored),
    Unstored(Box<Unstored>),
}

struct Stored {
    slot: Arc<Slot>,
    journal: Arc<Journal>,
}

/// A run that is only folded, for a policy test or a replay.
struct Unstored {
    state: Mutex<RunState>,
    /// It has the totals of limits.
    store: Store,
    time: Mutex<Timestamp>,
    /// The events of a [buffer](RunLog::buffer).
    buffered: Option<Mutex<Vec<Event>>>,
}

/// An event as the journal has it, with no secret.
pub(crate) struct Recorded {
    pub(crate) event: Event,
    /// If it closed a call, what the caller is told.
    pub(crate) result: Option<ToolResult>,
}

impl RunLog {
    pub(super) fn stored(slot: Arc<Slot>, journal: Arc<Journal>, secrets: Arc<Secrets>) -> Self {
        Self(Arc::new(Run {
            start: slot.start.clone(),
            secrets,
            kept: Kept::Stored(Stored { slot, journal }),
        }))
    }

    /// A run whose events are folded on top of `earlier`, and go nowhere else.
    pub(crate) fn unstored(start: Arc<Start>, earlier: RunState, store: Store) -> Self {
        let unstored = Unstored {
            state: earlier.into(),
            time: store.now().into(),
            store,
            buffered: None,
        };
        Self(Arc::new(Run {
            start,
            secrets: Arc::default(),
            kept: Kept::Unstored(Box::new(unstored)),
        }))
    }

    /// Stands in for this run while a call goes on without its lease. It only keeps the events, without `secrets`.
    #[cfg(feature = "mcp")]
    pub(crate) fn buffer(&self, secrets: &Arc<Secrets>) -> Self {
        Self(Arc::new(Run {
            start: self.start().clone(),
            secrets: secrets.clone(),
            kept: Kept::Unstored(Box::new(Unstored {
                state: Mutex::default(),
                store: self.store().clone(),
                time: self.now().into(),
                buffered: Some(Mutex::default()),
            })),
        }))
    }

    fn buffered(&self) -> Option<&Mutex<Vec<Event>>> {
        match &self.0.kept {
            Kept::Stored(_) => None,
            Kept::Unstored(unstored) => unstored.buffered.as_ref(),
        }
    }

    #[cfg(feature = "mcp")]
    pub(crate) fn has_buffered(&self) -> bool {
        self.buffered()
            .is_some_and(|events| !events.lock().is_empty())
    }

    #[cfg(feature = "mcp")]
    pub(crate) fn take_buffered(&self) -> Vec<Event> {
        self.buffered()
            .map(|events| std::mem::take(&mut *events.lock()))
            .unwrap_or_default()
    }

    fn in_store(&self) -> Option<&Stored> {
        match &self.0.kept {
            Kept::Stored(stored) => Some(stored),
            Kept::Unstored(_) => None,
        }
    }

    /// The worker's secrets, and those that this run has come to know.
    pub(crate) fn secrets(&self) -> &Arc<Secrets> {
        &self.0.secrets
    }

    pub(crate) fn start(&self) -> &Arc<Start> {
        &self.0.start
    }

    pub(crate) fn id(&self) -> RunId {
        self.start().run
    }

    pub(crate) fn store(&self) -> &Store {
        match &self.0.kept {
            Kept::Stored(stored) => &stored.journal.store,
            Kept::Unstored(unstored) => &unstored.store,
        }
    }

    /// The time that its calls are judged at.
    pub(crate) fn now(&self) -> Timestamp {
        match &self.0.kept {
            Kept::Stored(stored) => stored.journal.store.now(),
            Kept::Unstored(unstored) => *unstored.time.lock(),
        }
    }

    /// Sets the time of an unstored run.
    pub(crate) fn set_time(&self, time: Timestamp) {
        if let Kept::Unstored(unstored) = &self.0.kept {
            *unstored.time.lock() = time;
        }
    }

    /// Looks at the state. Appending waits meanwhile.
    pub(crate) fn read<T>(&self, read: impl FnOnce(&RunState) -> T) -> T {
        match &self.0.kept {
            Kept::Stored(stored) => read(&stored.slot.tail.lock().state),
            Kept::Unstored(unstored) => read(&unstored.state.lock()),
        }
    }

    /// Adds an event without its secrets. It reaches the disk a moment later.
    pub(crate) fn append(&self, mut event: Event) -> Recorded {
        if let Some(buffered) = self.buffered() {
            event.redact(self.secrets());
            buffered.lock().push(event.clone());
            return Recorded {
                event,
                result: None,
            };
        }
        let entry = Entry {
            at: self.now(),
            event,
        };
        match &self.0.kept {
            Kept::Stored(stored) => stored.append(entry, self.secrets()),
            Kept::Unstored(unstored) => Recorded {
                result: unstored.state.lock().apply(&entry),
                event: entry.event,
            },
        }
    }

    /// Waits until every event so far is on disk. If that fails the run is over for this worker.
    pub(crate) async fn flush(&self) -> Result<(), StoreError> {
        let Some(Stored { slot, journal }) = self.in_store() else {
            return Ok(());
        };
        journal.writer.flush(slot).await
    }

    /// Has the events so far written within a few milliseconds, without waiting for that.
    pub(crate) fn hurry(&self) {
        if let Some(Stored { slot, journal }) = self.in_store() {
            journal.writer.hurry(slot);
        }
    }

    /// Flushes, and gives up the lease.
    pub(crate) async fn close(&self) -> Result<(), StoreError> {
        let Some(Stored { slot, journal }) = self.in_store() else {
            return Ok(());
        };
        journal.writer.close(slot).await
    }

    /// Fails if this worker can no longer write the run, and waits if the store has fallen behind.
    pub(crate) async fn ready(&self) -> Result<(), StoreError> {
        let Some(stored) = self.in_store() else {
            return Ok(());
        };
        if stored.is_behind()? {
            self.flush().await
        } else {
            Ok(())
        }
    }

    /// Fails if this worker can no longer write the run. It never waits.
    pub(crate) fn check_writable(&self) -> Result<(), StoreError> {
        match self.in_store() {
            Some(stored) => stored.is_behind().map(drop),
            None => Ok(()),
        }
    }

    /// Who has asked to cancel the run, as of its last commit.
    pub(crate) fn cancelled_by(&self) -> Option<String> {
        self.in_store()?.slot.tail.lock().cancelled_by.clone()
    }

    /// Takes in a cancellation that the log of changes has, and the run's row may not.
    pub(crate) fn note_cancelled(&self, by: &str) {
        if let Some(stored) = self.in_store() {
            stored
                .slot
                .tail
                .lock()
                .cancelled_by
                .get_or_insert_with(|| by.to_owned());
        }
    }

    /// Whether its events go to a store, unlike those of a policy test or a replay.
    pub(crate) fn is_stored(&self) -> bool {
        self.in_store().is_some()
    }

    /// Waits until the run is cancelled, or this worker can no longer write it.
    pub(crate) async fn interrupted(&self) {
        match self.in_store() {
            Some(stored) => stored.slot.interrupted.cancelled().await,
            None => std::future::pending().await,
        }
    }

    /// Takes the state out of a closed run.
    pub(crate) fn into_state(self) -> RunState {
        let Stored { slot, journal } = match &self.0.kept {
            Kept::Stored(stored) => stored,
            Kept::Unstored(unstored) => return std::mem::take(&mut unstored.state.lock()),
        };
        let mut tail = slot.tail.lock();
        let mut state = std::mem::take(&mut tail.state);
        if self.start().session.is_some() && state.status == RunStatus::Finished {
            let state = state.split_off_session();
            journal.sessions.keep(Snapshot {
                run: self.id(),
                events: tail.events,
                head: tail.head,
                state,
            });
        }
        state
    }

    /// Leaves the state of a closed session where this worker's next step finds it.
    pub(crate) fn keep_for_next_step(&self) {
        let Some(Stored { slot, journal }) = self.in_store() else {
            return;
        };
        let mut tail = slot.tail.lock();
        let state = std::mem::take(&mut tail.state);
        journal.sessions.keep(Snapshot {
            run: self.id(),
            events: tail.events,
            head: tail.head,
            state,
        });
    }
}

impl Stored {
    fn append(&self, mut entry: Entry, secrets: &Secrets) -> Recorded {
        let mut body = encode(&entry);
        // This comes before the hash and the fold, so the chain, the model and a resumed run all have the same text.
        if secrets.occurs_in(body.as_bytes()) {
            entry.event.redact(secrets);
            body = encode(&entry);
        }

        let mut tail = self.slot.tail.lock();
        if tail.closing {
            return Recorded {
                event: entry.event,
                result: None,
            };
        }
        if tail.failure.is_none() {
            let line = Line {
                seq: tail.events,
                hash: tail.head.then(body.as_bytes()),
                mark: mark(&entry.event, &tail.state),
                body,
            };
            tail.events += 1;
            tail.head = line.hash;
            tail.unwritten_bytes += line.body.len();
            tail.unwritten.push(line);
        }
        let result = tail.state.apply(&entry);
        if tail.failure.is_none() {
            tail.status = tail.state.status;
        }
        Recorded {
            event: entry.event,
            result,
        }
    }

    fn is_behind(&self) -> Result<bool, StoreError> {
        let tail = self.slot.tail.lock();
        match &tail.failure {
            Some(failure) => Err(failure.clone()),
            None => Ok(tail.unwritten_bytes > MAX_UNWRITTEN),
        }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let Kept::Stored(stored) = &self.kept else {
            return;
        };
        // An agent's run is left for another worker to resume. A direct one has nothing to resume.
        if self.start.kind == RunKind::Direct && !stored.slot.tail.lock().status.is_final() {
            let event = Event::Finished {
                output: Json::default(),
            };
            stored.append(
                Entry {
                    at: stored.journal.store.now(),
                    event,
                },
                &self.secrets,
            );
        }
        stored.journal.writer.release(&stored.slot);
    }
}

/// What the store must do beside keeping an event. `state` is the one before it.
fn mark(event: &Event, state: &RunState) -> Mark {
    if let Some((id, _)) = state.approval_left_unused(event) {
        return Mark::LeavesUnused(id);
    }
    match event {
        Event::Asked(call) => Mark::Opens {
            id: call.id,
            created_at: call.created_at,
            expires_at: call.expires_at,
        },
        Event::Answered { approval, .. } => Mark::Closes(*approval),
        Event::Returned { call, .. } => match state.open.get(call).map(|open| &open.stage) {
            // A late result leaves nothing to ask.
            Some(Stage::Waiting(pending)) => Mark::Closes(pending.id),
            _ => Mark::None,
        },
        Event::Cancelled { .. }
        | Event::Failed {
            resumable: false, ..
        } => Mark::ClosesAll,
        Event::Began { .. } => Mark::StartsEffect,
        _ => Mark::None,
    }
}

/// An entry as it is stored. Once it is erased, its salt keeps anyone from checking a guess against the hashes that stay.
#[derive(Serialize)]
struct SaltedEntry<'a> {
    at: Timestamp,
    event: &'a Event,
    salt: String,
}

/// An event's JSON. Thousands may wait for a commit, so none keeps room to spare.
pub(super) fn encode(entry: &Entry) -> Box<str> {
    thread_local!(static BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
    let mut buffer = BUFFER.try_with(Cell::take).unwrap_or_default();
    let salted = SaltedEntry {
        at: entry.at,
        event: &entry.event,
        salt: random_salt(),
    };
    serde_json::to_writer(&mut buffer, &salted)
        .expect("an event has only string keys, so it encodes");
    let body = str::from_utf8(&buffer).expect("JSON is UTF-8").into();
    buffer.clear();
    buffer.shrink_to(SCRATCH);
    let _ = BUFFER.try_with(|kept| kept.set(buffer));
    body
}
