//! The folded state of the sessions that this worker served last, so that a long one is not read again for each run.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::record::{Digest, RunState};

const KEPT: usize = 128;
const KEPT_FOR: Duration = Duration::from_secs(900);

/// A state is known by the head of its last run's chain, so it is used only while the store still ends there.
#[derive(Default)]
pub(super) struct RecentSessions(Mutex<VecDeque<(Digest, Instant, RunState)>>);

impl RecentSessions {
    pub(super) fn keep(&self, head: Digest, state: RunState) {
        let mut recent = self.0.lock();
        while recent.len() >= KEPT || recent.front().is_some_and(|(_, since, _)| since.elapsed() > KEPT_FOR) {
            recent.pop_front();
        }
        recent.push_back((head, Instant::now(), state));
    }

    pub(super) fn take(&self, head: Digest) -> Option<RunState> {
        let mut recent = self.0.lock();
        let at = recent.iter().position(|(known, ..)| *known == head)?;
        recent.remove(at).map(|(.., state)| state)
    }
}
