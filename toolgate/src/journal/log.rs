//! A worker's side of the journal: starting or taking up a run, and appending to it.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use super::audit::Chain;
use super::sessions::RecentSessions;
use super::store::{Access, Line, Mark, RunRow, Sql};
use super::writer::{Slot, Tail, Writer};
use super::{SigningKey, Store, StoreError, TrustedKeys};
use crate::record::{
    Answer, ApprovalId, Entry, Event, Json, PendingCall, PolicyRef, Redact as _, RunId, RunKind, RunState, RunStatus,
    Secrets, Start, Timestamp, ToolResult,
};

/// A run waits for the store once this many of its bytes are unwritten.
const MAX_UNWRITTEN: usize = 4 << 20;

/// A thread keeps this much room for encoding events.
const SCRATCH: usize = 16 << 10;

/// One worker's access to a store.
pub(crate) struct Journal {
    pub(crate) store: Store,
    /// This worker's own key and any others that it was told to trust.
    pub(crate) keys: TrustedKeys,
    /// What is kept out of every run.
    secrets: Arc<Secrets>,
    lease: Duration,
    writer: Writer,
    sessions: RecentSessions,
}

/// A stored run, verified and folded, that nobody here holds yet.
pub(crate) struct Loaded {
    pub(crate) state: RunState,
    row: RunRow,
    /// A worker had the lease when the run was read.
    pub(crate) held: bool,
}

impl Loaded {
    pub(crate) fn id(&self) -> RunId {
        self.row.summary.id
    }

    pub(crate) fn cancelled_by(&self) -> Option<&str> {
        self.row.cancelled_by.as_deref()
    }
}

impl Journal {
    pub(crate) fn new(
        store: Store,
        key: SigningKey,
        mut keys: TrustedKeys,
        secrets: Arc<Secrets>,
        lease: Duration,
    ) -> Result<Arc<Self>, StoreError> {
        keys.extend([key.public_key()]);
        let writer = Writer::start(store.clone(), key, lease)?;
        Ok(Arc::new(Self { store, keys, secrets, lease, writer, sessions: RecentSessions::default() }))
    }

    /// Starts a run on top of `session`, the state that earlier runs left. It is stored with its first commit.
    pub(crate) fn begin(self: &Arc<Self>, mut start: Start, session: RunState) -> RunLog {
        // The run reads its start from here, and must see what it would see after a resume.
        start.redact(&self.secrets);
        let start = Arc::new(start);
        let log = self.hold(start.clone(), Tail::new(session));
        log.append(Event::Started(start));
        log
    }

    /// Waits until the store has all that this worker knows of a run.
    pub(crate) async fn settle(&self, id: RunId) {
        self.writer.settle(|start| start.run == id).await;
    }

    /// Reads a run, after its session's earlier ones.
    pub(crate) async fn load(self: &Arc<Self>, id: RunId) -> Result<Loaded, StoreError> {
        self.settle(id).await;
        let journal = self.clone();
        self.store
            .run_in(Access::Read, move |sql, org| {
                let row = RunRow::get(sql, org, id)?;
                journal.fold(sql, org, row)
            })
            .await
    }

    /// Reads the latest run of a session, after all its others.
    pub(crate) async fn load_session(self: &Arc<Self>, session: &str) -> Result<Option<Loaded>, StoreError> {
        self.writer.settle(|start| start.session.as_deref() == Some(session)).await;
        let (journal, session) = (self.clone(), session.to_owned());
        self.store
            .run_in(Access::Read, move |sql, org| {
                let Some(row) = RunRow::last_of_session(sql, org, &session)? else { return Ok(None) };
                if let Some(state) =
                    journal.sessions.take(row.seal.head).filter(|state| state.status == row.seal.status)
                {
                    return Ok(Some(Loaded { state, row, held: false }));
                }
                journal.fold(sql, org, row).map(Some)
            })
            .await
    }

    fn fold(&self, sql: &mut dyn Sql, org: &str, row: RunRow) -> Result<Loaded, StoreError> {
        let earlier = row.earlier_in_session(sql, org)?;
        let mut state = RunState::default();
        for (position, row) in earlier.iter().chain([&row]).enumerate() {
            let chain =
                Chain::read(sql, org, row, |chain, body| chain.parse(body).map(|entry| drop(state.apply(&entry))))?;
            chain.verify(&row.seal, &self.keys)?;
            if state.start.as_ref().is_none_or(|start| start.position as usize != position) {
                return Err(StoreError::Tampered {
                    run: row.summary.id,
                    problem: "an earlier run of its session is missing".into(),
                });
            }
        }
        Ok(Loaded { held: row.lease_until > sql.now()?, state, row })
    }

    /// Takes the lease of a run, unless another worker has it or has added to the run since it was loaded.
    pub(crate) async fn take(self: &Arc<Self>, run: Loaded, policy: PolicyRef) -> Result<RunLog, StoreError> {
        let busy = || StoreError::Busy(run.row.summary.id);
        let start = run.state.start.clone().filter(|_| !run.held).ok_or_else(busy)?;
        let taken = self.store.acquire(&run.row, self.lease).await?.ok_or_else(busy)?;
        let mut tail = Tail::new(run.state);
        (tail.events, tail.head) = (run.row.seal.events, run.row.seal.head);
        (tail.lease, tail.cancelled_by) = (Some(taken.lease), taken.cancelled_by);
        let log = self.hold(start, tail);
        log.append(Event::Resumed { policy });
        Ok(log)
    }

    fn hold(self: &Arc<Self>, start: Arc<Start>, tail: Tail) -> RunLog {
        let secrets = Secrets::for_run(&self.secrets);
        RunLog(Arc::new(Held { slot: self.writer.add(start, tail), journal: self.clone(), secrets }))
    }

    /// Stores an answer beside its run, for a worker to take up.
    pub(crate) async fn answer(&self, id: ApprovalId, mut answer: Answer) -> Result<PendingCall, StoreError> {
        answer.redact(&self.secrets);
        self.store.answer(id, answer).await
    }

    /// Waits until all that this worker has appended is on disk.
    pub(crate) async fn flush(&self) -> Result<(), StoreError> {
        self.writer.flush_all().await
    }
}

/// A run that this worker holds. The lease ends with [`RunLog::close`], or when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct RunLog(Arc<Held>);

struct Held {
    slot: Arc<Slot>,
    journal: Arc<Journal>,
    secrets: Arc<Secrets>,
}

/// An event as the journal has it, with no secret.
pub(crate) struct Recorded {
    pub(crate) event: Event,
    /// If it settled a call, what the caller is told.
    pub(crate) result: Option<ToolResult>,
}

impl RunLog {
    /// The worker's secrets, and those that this run has come to know.
    pub(crate) fn secrets(&self) -> &Arc<Secrets> {
        &self.0.secrets
    }

    pub(crate) fn start(&self) -> &Arc<Start> {
        &self.0.slot.start
    }

    pub(crate) fn id(&self) -> RunId {
        self.start().run
    }

    /// Looks at the state. Appending waits meanwhile.
    pub(crate) fn read<T>(&self, read: impl FnOnce(&RunState) -> T) -> T {
        read(&self.0.slot.tail.lock().state)
    }

    /// Adds an event without its secrets. It reaches the disk a moment later.
    pub(crate) fn append(&self, event: Event) -> Recorded {
        self.0.append(event)
    }

    /// Waits until every event so far is on disk. If that fails the run is over for this worker.
    pub(crate) async fn flush(&self) -> Result<(), StoreError> {
        self.0.journal.writer.flush(&self.0.slot, false).await
    }

    /// Has the events so far written within a few milliseconds, without waiting for that.
    pub(crate) fn hurry(&self) {
        self.0.journal.writer.hurry(&self.0.slot);
    }

    /// Flushes, and gives up the lease.
    pub(crate) async fn close(&self) -> Result<(), StoreError> {
        self.0.journal.writer.flush(&self.0.slot, true).await
    }

    /// Fails if this worker can no longer write the run, and waits if the store has fallen behind.
    pub(crate) async fn ready(&self) -> Result<(), StoreError> {
        let behind = {
            let tail = self.0.slot.tail.lock();
            tail.failure.clone().map_or(Ok(tail.unwritten_bytes > MAX_UNWRITTEN), Err)?
        };
        if behind { self.flush().await } else { Ok(()) }
    }

    /// Who has asked to cancel the run, as of its last commit.
    pub(crate) fn cancelled_by(&self) -> Option<String> {
        self.0.slot.tail.lock().cancelled_by.clone()
    }

    /// Waits until the run is cancelled, or this worker can no longer write it.
    pub(crate) async fn interrupted(&self) {
        self.0.slot.interrupted.cancelled().await;
    }

    /// Takes the state out of a closed run.
    pub(crate) fn into_state(self) -> RunState {
        let mut tail = self.0.slot.tail.lock();
        let mut state = std::mem::take(&mut tail.state);
        if self.start().session.is_some() && state.status == RunStatus::Finished {
            self.0.journal.sessions.keep(tail.head, state.split_off_session());
        }
        state
    }
}

impl Held {
    fn append(&self, event: Event) -> Recorded {
        let mark = match &event {
            Event::Asked(call) => Mark::Opens { id: call.id, created_at: call.created_at, expires_at: call.expires_at },
            Event::Answered { approval, .. } => Mark::Closes(*approval),
            Event::Cancelled { .. } | Event::Failed { resumable: false, .. } => Mark::ClosesAll,
            Event::Began { .. } => Mark::StartsEffect,
            _ => Mark::None,
        };
        let mut entry = Entry { at: Timestamp::now(), event };
        let mut body = encode(&entry);
        // This comes before the hash and the fold, so the chain, the model and a resumed run all have the same text.
        if self.secrets.occurs_in(body.as_bytes()) {
            entry.event.redact(&self.secrets);
            body = encode(&entry);
        }

        let mut tail = self.slot.tail.lock();
        if tail.closing {
            return Recorded { event: entry.event, result: None };
        }
        if tail.failure.is_none() {
            let (seq, hash) = (tail.events, tail.head.then(body.as_bytes()));
            (tail.events, tail.head) = (seq + 1, hash);
            tail.unwritten_bytes += body.len();
            tail.unwritten.push(Line { seq, hash, body, mark });
        }
        let result = tail.state.apply(&entry);
        if tail.failure.is_none() {
            tail.status = tail.state.status;
        }
        Recorded { event: entry.event, result }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // An agent's run is left for another worker to resume. A direct one has nothing to resume.
        if self.slot.start.kind == RunKind::Direct && !self.slot.tail.lock().status.is_final() {
            self.append(Event::Finished { output: Json::default() });
        }
        self.journal.writer.release(&self.slot);
    }
}

/// An event's JSON. Thousands may wait for a commit, so none keeps room to spare.
fn encode(entry: &Entry) -> Box<str> {
    thread_local!(static BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
    let mut buffer = BUFFER.try_with(Cell::take).unwrap_or_default();
    serde_json::to_writer(&mut buffer, entry).expect("an event has only string keys, so it encodes");
    let body = str::from_utf8(&buffer).expect("JSON is UTF-8").into();
    buffer.clear();
    buffer.shrink_to(SCRATCH);
    let _ = BUFFER.try_with(|kept| kept.set(buffer));
    body
}
