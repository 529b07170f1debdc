//! The thread that commits for all of a worker's runs, so that they share disk syncs, and renews their leases.
//!
//! It is a thread and not a task, so that a busy executor costs no run its lease.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::store::{Commit, Committed, Lease, Line, Mark};
use super::{Location, SigningKey, Store, StoreError};
use crate::record::{Digest, RunState, RunStatus, Seal, Start};

/// How far records trail when nobody waits for them.
const TRAIL: Duration = Duration::from_millis(250);
/// How far the result of an effect trails.
const HURRY: Duration = Duration::from_millis(10);
/// How long a commit waits for company when others have had some.
const LINGER: Duration = Duration::from_micros(500);
/// How often a quiet run asks whether it has been cancelled, which also renews its lease.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// How long a closed run's last events are offered to a store that fails.
const PATIENCE: Duration = Duration::from_secs(600);

type Waiter = oneshot::Sender<Result<(), StoreError>>;

/// A run that this worker holds.
pub(super) struct Slot {
    key: u64,
    pub(super) start: Arc<Start>,
    pub(super) tail: Mutex<Tail>,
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
    pub(super) lease: Option<Lease>,
    pub(super) cancelled_by: Option<String>,
    /// Set once the run has been told that it cannot be written. Nothing is added after that.
    pub(super) failure: Option<StoreError>,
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
    key: SigningKey,
    lease: Duration,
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
    pub(super) fn start(store: Store, key: SigningKey, lease: Duration) -> Result<Self, StoreError> {
        let shared = Arc::new(Shared {
            store,
            key,
            lease,
            queue: Mutex::default(),
            wake: Condvar::new(),
            writing: Mutex::default(),
        });
        let for_thread = shared.clone();
        let thread = std::thread::Builder::new().name("toolgate-journal".into()).spawn(move || for_thread.work());
        Ok(Self {
            shared,
            thread: Some(thread.map_err(|error| StoreError::database(error, "raise the limit on threads"))?),
        })
    }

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

    pub(super) async fn flush(&self, slot: &Arc<Slot>, close: bool) -> Result<(), StoreError> {
        let (waiter, written) = oneshot::channel();
        {
            let mut tail = slot.tail.lock();
            tail.closing |= close;
            match &tail.failure {
                Some(failure) if tail.done || close => return Err(failure.clone()),
                None if tail.done => return Ok(()),
                // After a failure this still waits for one more try, which may save the run's last events.
                _ => tail.waiters.push(waiter),
            }
            // Where many wait on one run, each would only outdate the seal of the one before.
            if tail.waiters.len() == 1 {
                tail.sealed = tail.unwritten.last().map(|last| self.shared.seal(slot, last, tail.status));
            }
        }
        // A store in memory never waits for a disk, and waking the thread would cost more than the commit.
        match self.shared.writing.try_lock().filter(|_| *self.shared.store.location() == Location::Memory) {
            Some(_writing) => self.shared.write([slot.clone()], Instant::now()),
            None => self.urge(slot),
        }
        written
            .await
            .map_err(|error| StoreError::database(error, "the journal's writer has stopped; restart the process"))?
    }

    pub(super) fn release(&self, slot: &Arc<Slot>) {
        let mut tail = slot.tail.lock();
        tail.closing = true;
        if !tail.done {
            drop(tail);
            self.urge(slot);
        }
    }

    fn urge(&self, slot: &Arc<Slot>) {
        let mut queue = self.shared.queue.lock();
        queue.urgent.push(slot.clone());
        if queue.urgent.len() >= queue.wake_at {
            drop(queue);
            self.shared.wake.notify_one();
        }
    }

    pub(super) fn hurry(&self, slot: &Arc<Slot>) {
        let mut queue = self.shared.queue.lock();
        queue.hurried.push(slot.clone());
        if queue.hurry_by.is_none() {
            queue.hurry_by = Some(Instant::now() + HURRY);
            self.shared.wake.notify_one();
        }
    }

    fn held(&self, wanted: impl Fn(&Start) -> bool) -> Vec<Arc<Slot>> {
        self.shared.queue.lock().held.values().filter(|slot| wanted(&slot.start)).cloned().collect()
    }

    /// Waits until the store shows what this worker knows of these runs, such as that it has let go of one.
    pub(super) async fn settle(&self, wanted: impl Fn(&Start) -> bool) {
        for slot in self.held(wanted) {
            // The run's own holder is told of a failure. The reader finds the run as the store has it.
            let _ = self.flush(&slot, false).await;
        }
    }

    pub(super) async fn flush_all(&self) -> Result<(), StoreError> {
        let held = self.held(|_| true);
        futures_util::future::join_all(held.iter().map(|slot| self.flush(slot, false))).await.into_iter().collect()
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

/// One run's share of a transaction.
struct Part {
    slot: Arc<Slot>,
    commit: Commit,
    waiters: Vec<Waiter>,
}

impl Shared {
    fn work(&self) {
        let tick = TRAIL.min(self.lease / 4);
        let (mut next_tick, mut company) = (Instant::now() + tick, 1);
        loop {
            let mut queue = self.queue.lock();
            queue.wake_at = 1;
            while queue.urgent.is_empty() && !queue.stopping {
                let deadline = queue.hurry_by.map_or(next_tick, |by| by.min(next_tick));
                if self.wake.wait_until(&mut queue, deadline).timed_out() {
                    break;
                }
            }
            // On a disk that syncs at once, runs would otherwise never meet in a commit.
            // It waits for half of them at most, so that one half works while the other's commit is under way.
            queue.wake_at = (queue.held.len() / 2).min(company * 2);
            if company > 1 && (1..queue.wake_at).contains(&queue.urgent.len()) {
                self.wake.wait_for(&mut queue, LINGER);
            }
            let (now, stopping) = (Instant::now(), queue.stopping);
            let mut slots = std::mem::take(&mut queue.urgent);
            company = slots.len().max(queue.held.len() / 4).max(1);
            if queue.hurry_by.take_if(|by| *by <= now).is_some() {
                slots.append(&mut queue.hurried);
            }
            if now >= next_tick || stopping {
                next_tick = now + tick;
                slots.extend(queue.held.values().cloned());
            }
            drop(queue);

            slots.sort_unstable_by_key(|slot| slot.key);
            slots.dedup_by_key(|slot| slot.key);
            let _writing = self.writing.lock();
            self.write(slots, now);
            if stopping {
                return;
            }
        }
    }

    fn seal(&self, slot: &Slot, last: &Line, status: RunStatus) -> Seal {
        self.key.seal(self.store.org(), slot.start.run, last.seq + 1, last.hash, status)
    }

    fn take_part(&self, slot: Arc<Slot>, now: Instant) -> Option<Part> {
        let mut tail = slot.tail.lock();
        let quiet_for = now.saturating_duration_since(tail.written_at);
        let idle = tail.unwritten.is_empty() && !tail.closing && quiet_for < HEARTBEAT.min(self.lease / 4);
        let waiters = std::mem::take(&mut tail.waiters);
        if tail.done || tail.events == 0 || idle {
            waiters.into_iter().for_each(|waiter| drop(waiter.send(tail.failure.clone().map_or(Ok(()), Err))));
            return None;
        }
        tail.unwritten_bytes = 0;
        let (lines, lease, release) = (std::mem::take(&mut tail.unwritten), tail.lease, tail.closing);
        let (status, started_at, sealed) = (tail.status, tail.state.started_at, tail.sealed.take());
        drop(tail);

        let seal = lines.last().map(|last| {
            let ready = sealed.filter(|seal| (seal.head, seal.status) == (last.hash, status));
            ready.unwrap_or_else(|| self.seal(&slot, last, status))
        });
        Some(Part {
            commit: Commit { start: slot.start.clone(), started_at, lease, lines, seal, release },
            slot,
            waiters,
        })
    }

    fn write(&self, slots: impl IntoIterator<Item = Arc<Slot>>, now: Instant) {
        let parts: Vec<_> = slots.into_iter().filter_map(|slot| self.take_part(slot, now)).collect();
        if parts.is_empty() {
            return;
        }
        match self.store.commit(&parts.iter().map(|part| &part.commit).collect::<Vec<_>>(), self.lease) {
            Ok(results) => parts.into_iter().zip(results).for_each(|(part, result)| self.written(part, result)),
            Err(error) => {
                tracing::error!(%error, "the journal could not be written");
                parts.into_iter().for_each(|part| self.failed(part, &error));
            }
        }
    }

    fn written(&self, part: Part, result: Option<Committed>) {
        let Part { slot, commit, mut waiters } = part;
        let mut tail = slot.tail.lock();
        match result {
            Some(Committed { lease, cancelled_by }) => {
                (tail.lease, tail.cancelled_by, tail.written_at) = (Some(lease), cancelled_by, Instant::now());
                tail.done = commit.release;
            }
            None => {
                let refusal = if commit.lease.is_some() { StoreError::LeaseLost } else { StoreError::Busy };
                (tail.failure, tail.done) = (Some(refusal(slot.start.run)), true);
            }
        }
        if tail.done {
            waiters.append(&mut tail.waiters);
        }
        self.tell(&slot, tail, waiters);
    }

    /// Keeps the events for another try. Whoever waits is told now, and their run then adds nothing more.
    fn failed(&self, part: Part, error: &StoreError) {
        let Part { slot, commit: Commit { mut lines, .. }, mut waiters } = part;
        let mut tail = slot.tail.lock();
        lines.append(&mut tail.unwritten);
        waiters.append(&mut tail.waiters);
        // An effect starts only once its start is written, so this one never will, and must not look as if it had.
        let unstarted = lines.iter().position(|line| line.mark == Mark::StartsEffect);
        if let Some(first) = unstarted {
            lines.truncate(first);
            tail.status = RunStatus::Running;
        }
        if unstarted.is_some() || !waiters.is_empty() || tail.written_at.elapsed() > self.lease {
            tail.failure.get_or_insert_with(|| error.clone());
        }
        tail.done = tail.closing && tail.written_at.elapsed() > PATIENCE;
        tail.unwritten_bytes = lines.iter().map(|line| line.body.len()).sum();
        tail.unwritten = lines;
        self.tell(&slot, tail, waiters);
    }

    fn tell(&self, slot: &Slot, tail: parking_lot::MutexGuard<'_, Tail>, waiters: Vec<Waiter>) {
        let (result, done, cancelled) =
            (tail.failure.clone().map_or(Ok(()), Err), tail.done, tail.cancelled_by.is_some());
        drop(tail);
        if done {
            self.queue.lock().held.remove(&slot.key);
        }
        if cancelled || result.is_err() {
            slot.interrupted.cancel();
        }
        waiters.into_iter().for_each(|waiter| drop(waiter.send(result.clone())));
    }
}
