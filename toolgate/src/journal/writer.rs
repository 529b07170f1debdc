//! The thread that commits for all of a worker's runs, so that they share disk syncs, and renews their leases.
//!
//! It is a thread and not a task, so that a busy executor costs no run its lease.
//!
//! # Invariants
//!
//! - A run's events are stored in order and without a gap. Whoever takes lines out of a [`Tail`] holds
//!   `Shared::writing` until the store has answered, and puts them back in front if it failed.
//! - [`Writer::flush`] succeeds only once every event that was appended before it is on disk. An effect starts on the
//!   strength of that.
//! - A failure that a run has been told of is final: `Tail::failure` is never cleared, and no line is added after it.
//! - After a failed commit, an effect's start that was waiting is never stored, nor anything after it. Its tool did
//!   not run.
//! - A run that is held is written at least four times in each term of its lease, with or without events. What keeps
//!   out a second writer is in `store::commit`.
//! - `Shared::writing` is locked before a tail or the queue, and those two are never locked together.
//!
//! The delays here are real time, whatever clock the store has.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::store::{Commit, Committed, Lease, Line, Mark};
use super::{OwnKey, Store, StoreError};
use crate::record::{Digest, RunState, RunStatus, Seal, Start};

/// How long events stay unwritten when nobody waits for them.
const FLUSH_INTERVAL: Duration = Duration::from_millis(250);
/// How long they stay unwritten after [`Writer::hurry`].
const HURRIED_DELAY: Duration = Duration::from_millis(10);
/// How long a commit waits for more runs to join it, when the last commit had several.
const BATCH_WINDOW: Duration = Duration::from_micros(500);
/// How often a quiet run asks whether it has been cancelled, which also renews its lease.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// How long a closed run's last events are offered to a store that fails.
const RETRY_TIMEOUT: Duration = Duration::from_secs(600);

type Waiter = oneshot::Sender<Result<(), StoreError>>;
type Written = oneshot::Receiver<Result<(), StoreError>>;

/// A run that this worker holds.
pub(super) struct Slot {
    key: u64,
    pub(super) start: Arc<Start>,
    pub(super) tail: Mutex<Tail>,
    /// Fires when the run is cancelled, or can no longer be written.
    pub(super) interrupted: CancellationToken,
}

/// The end of a run's chain, and what of it is not stored yet.
pub(super) struct Tail {
    pub(super) state: RunState,
    pub(super) events: u64,
    pub(super) head: Digest,
    /// The status as of `head`.
    pub(super) status: RunStatus,
    pub(super) unwritten: Vec<Line>,
    pub(super) unwritten_bytes: usize,
    /// `None` until the run's first commit.
    pub(super) lease: Option<Lease>,
    pub(super) cancelled_by: Option<String>,
    /// Set once the run has been told that it cannot be written. Nothing is added after that.
    pub(super) failure: Option<StoreError>,
    /// The next commit gives up the lease.
    pub(super) closing: bool,
    /// The writer is finished with it.
    done: bool,
    waiters: Vec<Waiter>,
    /// A seal made by whoever waits, which spares the one thread that all runs share.
    sealed: Option<Seal>,
    written_at: Instant,
}

impl Tail {
    pub(super) fn new(state: RunState) -> Self {
        Self {
            state,
            events: 0,
            head: Digest::default(),
            status: RunStatus::Running,
            unwritten: Vec::new(),
            unwritten_bytes: 0,
            lease: None,
            cancelled_by: None,
            failure: None,
            closing: false,
            done: false,
            waiters: Vec::new(),
            sealed: None,
            written_at: Instant::now(),
        }
    }

    /// What someone who waits for the run is told.
    fn outcome(&self) -> Result<(), StoreError> {
        match &self.failure {
            Some(failure) => Err(failure.clone()),
            None => Ok(()),
        }
    }
}

#[derive(Default)]
struct Queue {
    held: HashMap<u64, Arc<Slot>>,
    next_key: u64,
    /// Runs that someone waits for.
    urgent: Vec<Arc<Slot>>,
    /// Runs to write by `hurry_by`.
    hurried: Vec<Arc<Slot>>,
    hurry_by: Option<Instant>,
    /// The thread is woken once this many runs are urgent.
    wake_at: usize,
    stopping: bool,
}

struct Shared {
    store: Store,
    key: OwnKey,
    lease_term: Duration,
    queue: Mutex<Queue>,
    wake: Condvar,
    /// Held from taking a run's lines until the store has answered, so that they are written in order.
    writing: Mutex<()>,
}

pub(super) struct Writer {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Writer {
    pub(super) fn start(
        store: Store,
        key: OwnKey,
        lease_term: Duration,
    ) -> Result<Self, StoreError> {
        let shared = Arc::new(Shared {
            store,
            key,
            lease_term,
            queue: Mutex::default(),
            wake: Condvar::new(),
            writing: Mutex::default(),
        });
        let for_thread = shared.clone();
        let thread = std::thread::Builder::new()
            .name("toolgate-journal".into())
            .spawn(move || for_thread.work())
            .map_err(|error| StoreError::database(error, "raise the limit on threads"))?;
        Ok(Self {
            shared,
            thread: Some(thread),
        })
    }

    /// Holds a run until it is closed or released.
    pub(super) fn add(&self, start: Arc<Start>, tail: Tail) -> Arc<Slot> {
        let mut queue = self.shared.queue.lock();
        queue.next_key += 1;
        let slot = Arc::new(Slot {
            key: queue.next_key,
            start,
            tail: Mutex::new(tail),
            interrupted: CancellationToken::new(),
        });
        queue.held.insert(slot.key, slot.clone());
        slot
    }

    /// Waits until the run's events so far are on disk.
    pub(super) async fn flush(&self, slot: &Arc<Slot>) -> Result<(), StoreError> {
        let written = {
            let mut tail = slot.tail.lock();
            if tail.done {
                return tail.outcome();
            }
            // After a failure this still waits for one more try, which may save the run's last events.
            self.add_waiter(slot, &mut tail)
        };
        self.write_and_wait(slot, written).await
    }

    /// Flushes, and gives up the lease in the same commit.
    pub(super) async fn close(&self, slot: &Arc<Slot>) -> Result<(), StoreError> {
        let written = {
            let mut tail = slot.tail.lock();
            tail.closing = true;
            if tail.done || tail.failure.is_some() {
                return tail.outcome();
            }
            self.add_waiter(slot, &mut tail)
        };
        self.write_and_wait(slot, written).await
    }

    fn add_waiter(&self, slot: &Slot, tail: &mut Tail) -> Written {
        // Only the first seals. Where many wait on one run, each would outdate the seal of the one before.
        if tail.waiters.is_empty() {
            tail.sealed = tail
                .unwritten
                .last()
                .map(|last| self.shared.seal(slot, last, tail.status));
        }
        let (waiter, written) = oneshot::channel();
        tail.waiters.push(waiter);
        written
    }

    async fn write_and_wait(&self, slot: &Arc<Slot>, written: Written) -> Result<(), StoreError> {
        // A store in memory never waits for a disk, and waking the thread would cost more than the commit.
        if self.shared.store.is_in_memory()
            && let Some(_writing) = self.shared.writing.try_lock()
        {
            self.shared.write([slot.clone()], Instant::now());
        } else {
            self.enqueue_urgent(slot);
        }
        written.await.map_err(|error| {
            StoreError::database(
                error,
                "the journal's writer has stopped; restart the process",
            )
        })?
    }

    /// Closes a run without waiting for the commit.
    pub(super) fn release(&self, slot: &Arc<Slot>) {
        let mut tail = slot.tail.lock();
        tail.closing = true;
        if !tail.done {
            drop(tail);
            self.enqueue_urgent(slot);
        }
    }

    fn enqueue_urgent(&self, slot: &Arc<Slot>) {
        let mut queue = self.shared.queue.lock();
        queue.urgent.push(slot.clone());
        if queue.urgent.len() >= queue.wake_at {
            drop(queue);
            self.shared.wake.notify_one();
        }
    }

    /// Has the run written within [`HURRIED_DELAY`], without waiting for that.
    pub(super) fn hurry(&self, slot: &Arc<Slot>) {
        let mut queue = self.shared.queue.lock();
        queue.hurried.push(slot.clone());
        if queue.hurry_by.is_none() {
            queue.hurry_by = Some(Instant::now() + HURRIED_DELAY);
            self.shared.wake.notify_one();
        }
    }

    fn held(&self, wanted: impl Fn(&Start) -> bool) -> Vec<Arc<Slot>> {
        self.shared
            .queue
            .lock()
            .held
            .values()
            .filter(|slot| wanted(&slot.start))
            .cloned()
            .collect()
    }

    /// Waits until the store shows what this worker knows of these runs, such as that it has let go of one.
    pub(super) async fn wait_for_writes(&self, wanted: impl Fn(&Start) -> bool) {
        for slot in self.held(wanted) {
            // The run's own holder is told of a failure. The reader finds the run as the store has it.
            let _ = self.flush(&slot).await;
        }
    }

    pub(super) async fn flush_all(&self) -> Result<(), StoreError> {
        let held = self.held(|_| true);
        let results =
            futures_util::future::join_all(held.iter().map(|slot| self.flush(slot))).await;
        results.into_iter().collect()
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.shared.queue.lock().stopping = true;
        self.shared.wake.notify_one();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// One run's share of a transaction, and who waits for it.
struct PendingCommit {
    slot: Arc<Slot>,
    commit: Commit,
    waiters: Vec<Waiter>,
}

impl Shared {
    fn work(&self) {
        let interval = FLUSH_INTERVAL.min(self.lease_term / 4);
        let mut next_flush = Instant::now() + interval;
        let mut expected_batch = 1;
        let mut has_written = false;
        loop {
            let mut queue = self.queue.lock();
            self.wait_for_work(&mut queue, next_flush);
            self.wait_for_batch(&mut queue, expected_batch);

            let now = Instant::now();
            let stopping = queue.stopping;
            let mut slots = std::mem::take(&mut queue.urgent);
            expected_batch = slots.len().max(queue.held.len() / 4).max(1);
            if queue.hurry_by.is_some_and(|deadline| deadline <= now) {
                queue.hurry_by = None;
                slots.append(&mut queue.hurried);
            }
            if now >= next_flush || stopping {
                next_flush = now + interval;
                slots.extend(queue.held.values().cloned());
            }
            drop(queue);

            // A run may be queued more than once, and must have only one commit in a transaction.
            slots.sort_unstable_by_key(|slot| slot.key);
            slots.dedup_by_key(|slot| slot.key);
            let _writing = self.writing.lock();
            // Once all is quiet, the database's own file gets what its log has, for whoever copies only that file.
            if slots.is_empty()
                && has_written
                && let Err(error) = self.store.write_back()
            {
                tracing::debug!(%error, "the write-ahead log could not be written back");
            }
            has_written = !slots.is_empty();
            self.write(slots, now);
            if stopping {
                return;
            }
        }
    }

    /// Sleeps until a run is urgent, a deadline comes, or the writer stops.
    fn wait_for_work(&self, queue: &mut MutexGuard<'_, Queue>, next_flush: Instant) {
        queue.wake_at = 1;
        while queue.urgent.is_empty() && !queue.stopping {
            let deadline = queue
                .hurry_by
                .map_or(next_flush, |hurry_by| hurry_by.min(next_flush));
            if self.wake.wait_until(queue, deadline).timed_out() {
                return;
            }
        }
    }

    /// Gives more runs a moment to join the commit. On a disk that syncs at once, they would otherwise never share one.
    fn wait_for_batch(&self, queue: &mut MutexGuard<'_, Queue>, expected_batch: usize) {
        // It waits for half of the runs at most, so that one half works while the other's commit is under way.
        queue.wake_at = (queue.held.len() / 2).min(expected_batch * 2);
        let has_room = !queue.urgent.is_empty() && queue.urgent.len() < queue.wake_at;
        if expected_batch > 1 && has_room {
            self.wake.wait_for(queue, BATCH_WINDOW);
        }
    }

    fn seal(&self, slot: &Slot, last: &Line, status: RunStatus) -> Seal {
        self.key.current().seal(
            self.store.org(),
            slot.start.run,
            last.seq + 1,
            last.hash,
            status,
        )
    }

    /// Takes what a run has to write. If that is nothing, its waiters are answered at once.
    fn take_commit(&self, slot: Arc<Slot>, now: Instant) -> Option<PendingCommit> {
        let mut tail = slot.tail.lock();
        let waiters = std::mem::take(&mut tail.waiters);
        let quiet_for = now.saturating_duration_since(tail.written_at);
        let needs_heartbeat = quiet_for >= HEARTBEAT.min(self.lease_term / 4);
        let has_work = !tail.unwritten.is_empty() || tail.closing || needs_heartbeat;
        if tail.done || tail.events == 0 || !has_work {
            answer(waiters, &tail.outcome());
            return None;
        }
        let mut commit = Commit {
            start: slot.start.clone(),
            started_at: tail.state.started_at,
            lease: tail.lease,
            lines: std::mem::take(&mut tail.unwritten),
            seal: None,
            release: tail.closing,
        };
        tail.unwritten_bytes = 0;
        let status = tail.status;
        let sealed = tail.sealed.take();
        // Signing is slow, and the run must be able to append meanwhile.
        drop(tail);

        if let Some(last) = commit.lines.last() {
            commit.seal = match sealed {
                Some(seal) if seal.head == last.hash && seal.status == status => Some(seal),
                _ => Some(self.seal(&slot, last, status)),
            };
        }
        Some(PendingCommit {
            slot,
            commit,
            waiters,
        })
    }

    /// Commits for these runs in one transaction. The caller holds `writing`.
    fn write(&self, slots: impl IntoIterator<Item = Arc<Slot>>, now: Instant) {
        let mut batch = Vec::new();
        for slot in slots {
            batch.extend(self.take_commit(slot, now));
        }
        if batch.is_empty() {
            return;
        }
        let commits: Vec<_> = batch.iter().map(|pending| &pending.commit).collect();
        match self.store.commit(&commits, self.lease_term) {
            Ok(results) => {
                let stored = commits
                    .iter()
                    .zip(&results)
                    .filter(|(_, result)| result.is_some());
                let marked = self.store.mark_commits(stored.map(|(commit, _)| *commit));
                for (pending, result) in batch.into_iter().zip(results) {
                    // The commit is stored, but nothing may be done on the strength of it.
                    if let Err(error) = &marked {
                        pending
                            .slot
                            .tail
                            .lock()
                            .failure
                            .get_or_insert_with(|| error.clone());
                    }
                    self.record_result(pending, result);
                }
            }
            Err(error) => {
                tracing::error!(%error, "the journal could not be written");
                for pending in batch {
                    self.keep_for_retry(pending, &error);
                }
            }
        }
    }

    /// `result` is `None` if the store refused the commit, since the run is another worker's.
    fn record_result(&self, pending: PendingCommit, result: Option<Committed>) {
        let PendingCommit {
            slot,
            commit,
            mut waiters,
        } = pending;
        let mut tail = slot.tail.lock();
        match result {
            Some(Committed {
                lease,
                cancelled_by,
            }) => {
                tail.lease = Some(lease);
                tail.cancelled_by = tail.cancelled_by.take().or(cancelled_by);
                tail.written_at = Instant::now();
                tail.done = commit.release;
            }
            None => {
                tail.failure = Some(match commit.lease {
                    Some(_) => StoreError::LeaseLost(slot.start.run),
                    None => StoreError::Busy(slot.start.run),
                });
                tail.done = true;
            }
        }
        // No later commit will answer those who began to wait during this one.
        if tail.done {
            waiters.append(&mut tail.waiters);
        }
        self.notify(&slot, tail, waiters);
    }

    /// Keeps the events for another try. Whoever waits is told now, and their run then adds nothing more.
    fn keep_for_retry(&self, pending: PendingCommit, error: &StoreError) {
        let PendingCommit {
            slot,
            commit,
            mut waiters,
        } = pending;
        let mut lines = commit.lines;
        let mut tail = slot.tail.lock();
        lines.append(&mut tail.unwritten);
        waiters.append(&mut tail.waiters);

        // An effect starts only once its start is written, so this one never will, and must not look as if it had.
        let unstarted_effect = lines
            .iter()
            .position(|line| line.mark == Mark::StartsEffect);
        if let Some(position) = unstarted_effect {
            lines.truncate(position);
            tail.status = RunStatus::Running;
        }
        let failing_for = tail.written_at.elapsed();
        let lease_has_lapsed = failing_for > self.lease_term;
        let must_stop = unstarted_effect.is_some() || !waiters.is_empty() || lease_has_lapsed;
        if must_stop && tail.failure.is_none() {
            tail.failure = Some(error.clone());
        }
        tail.done = tail.closing && failing_for > RETRY_TIMEOUT;
        tail.unwritten_bytes = lines.iter().map(|line| line.body.len()).sum();
        tail.unwritten = lines;
        self.notify(&slot, tail, waiters);
    }

    /// Tells a run and its waiters how a commit went, and lets go of a run that is done.
    fn notify(&self, slot: &Slot, tail: MutexGuard<'_, Tail>, waiters: Vec<Waiter>) {
        let outcome = tail.outcome();
        let is_done = tail.done;
        let is_cancelled = tail.cancelled_by.is_some();
        drop(tail);

        if is_done {
            self.queue.lock().held.remove(&slot.key);
        }
        if is_cancelled || outcome.is_err() {
            slot.interrupted.cancel();
        }
        answer(waiters, &outcome);
    }
}

fn answer(waiters: Vec<Waiter>, outcome: &Result<(), StoreError>) {
    for waiter in waiters {
        // A waiter whose future was dropped needs no answer.
        let _ = waiter.send(outcome.clone());
    }
}
