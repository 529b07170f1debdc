//! Keeps one client's calls in the order in which it sent them.
//!
//! Each request is handled in a task of its own, and tasks start in any order. So a call gets its number as it is read.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard, oneshot};

use crate::record::CallId;

#[derive(Default)]
pub(super) struct CallOrder {
    /// Reads share it, and an effect has it alone. It is fair, so whoever asks first gets it first.
    running: RwLock<()>,
    /// It is closed once the latest call has its place.
    last_arrival: Mutex<Option<oneshot::Receiver<()>>>,
    arrivals: AtomicU64,
    /// The latest effect that failed, was refused or began to wait, and when the client could first hear of that.
    unfinished_effect: Mutex<Option<(CallId, Moment)>>,
}

/// A point in time, as the number of calls that had been read before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) struct Moment(u64);

/// A call that has been read, and has no place yet.
pub(super) struct Arrival {
    previous: Option<oneshot::Receiver<()>>,
    _lets_next_in: oneshot::Sender<()>,
    pub(super) at: Moment,
}

/// A call's place in the order. It is held from before the call is judged until it has run.
pub(super) enum Place<'a> {
    Read { _shared: RwLockReadGuard<'a, ()> },
    Effect { _alone: RwLockWriteGuard<'a, ()> },
}

impl CallOrder {
    pub(super) fn arrive(&self) -> Arrival {
        let (lets_next_in, placed) = oneshot::channel();
        Arrival {
            previous: self.last_arrival.lock().replace(placed),
            _lets_next_in: lets_next_in,
            at: Moment(self.arrivals.fetch_add(1, Ordering::SeqCst)),
        }
    }

    pub(super) async fn take_place(&self, mut arrival: Arrival, is_effect: bool) -> Place<'_> {
        if let Some(previous) = arrival.previous.take() {
            // Nothing is ever sent. The previous call drops its end.
            let _ = previous.await;
        }
        if is_effect {
            Place::Effect {
                _alone: self.running.write().await,
            }
        } else {
            Place::Read {
                _shared: self.running.read().await,
            }
        }
    }

    pub(super) fn now(&self) -> Moment {
        Moment(self.arrivals.load(Ordering::SeqCst))
    }

    /// Notes that a call did not succeed, or not yet. That matters to later calls if it is an effect.
    pub(super) fn note_unfinished(&self, call: CallId, place: &Place<'_>) {
        if matches!(place, Place::Effect { .. }) {
            let now = self.now();
            *self.unfinished_effect.lock() = Some((call, now));
        }
    }

    /// The same for a call whose client was told that it is not run before its turn came.
    pub(super) fn note_turned_away(&self, call: CallId, place: &Place<'_>, told_at: Moment) {
        let mut latest = self.unfinished_effect.lock();
        if matches!(place, Place::Effect { .. }) && latest.is_none_or(|(_, at)| at < told_at) {
            *latest = Some((call, told_at));
        }
    }

    /// The effect that a call may build on, since the client sent the call before it could know how that went.
    pub(super) fn unfinished_since(&self, arrived_at: Moment) -> Option<CallId> {
        let (call, told_at) = (*self.unfinished_effect.lock())?;
        (arrived_at < told_at).then_some(call)
    }
}
