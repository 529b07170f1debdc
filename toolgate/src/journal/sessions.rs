//! The folded state of the sessions that this worker served last, so that a long one is not read again for each step.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::StoreError;
use super::store::{Access, RunSummary, Store};
use crate::journal::sql::params;
use crate::record::{Digest, Entry, Event, RunId, RunKind, RunState, Start, Timestamp};

const KEPT: usize = 128;
const KEPT_FOR: Duration = Duration::from_secs(900);

/// A session's state as of one event of its last run.
pub(super) struct Snapshot {
    pub(super) run: RunId,
    pub(super) events: u64,
    pub(super) head: Digest,
    pub(super) state: RunState,
}

#[derive(Default)]
pub(super) struct RecentSessions(Mutex<VecDeque<(Instant, Snapshot)>>);

impl RecentSessions {
    pub(super) fn keep(&self, snapshot: Snapshot) {
        let mut recent = self.0.lock();
        while recent.len() >= KEPT
            || recent
                .front()
                .is_some_and(|(since, _)| since.elapsed() > KEPT_FOR)
        {
            recent.pop_front();
        }
        recent.push_back((Instant::now(), snapshot));
    }

    /// The latest snapshot of this run's session.
    pub(super) fn take(&self, run: &RunSummary) -> Option<Snapshot> {
        let is_of_session = |start: &Arc<Start>| {
            start.session == run.session && start.tenant.as_deref() == run.tenant.as_deref()
        };
        let mut recent = self.0.lock();
        let at = recent
            .iter()
            .rposition(|(_, snapshot)| snapshot.state.start.as_ref().is_some_and(is_of_session))?;
        recent.remove(at).map(|(_, snapshot)| snapshot)
    }
}

impl Store {
    /// The starts of the guard sessions that have an effect with no result, and no step since this time.
    pub(crate) async fn sessions_with_effects(
        &self,
        quiet_since: Timestamp,
    ) -> Result<Vec<Arc<Start>>, StoreError> {
        self.run_in(Access::Read, move |sql, org| {
            // `||` keeps the planner on the small index of running runs.
            let statement = "SELECT e.body FROM toolgate_runs r CROSS JOIN toolgate_events e
                             WHERE r.status = 'running' AND r.org || '' = ?1 AND r.session IS NOT NULL
                               AND r.updated_at <= ?2 AND r.moved_to IS NULL AND e.run = r.no AND e.seq = 0";
            let mut starts = Vec::new();
            for mut row in sql.query(statement, params![org, quiet_since])? {
                if let Ok(Entry { event: Event::Started(start), .. }) = row.json()
                    && start.kind == RunKind::Session
                {
                    starts.push(start);
                }
            }
            Ok(starts)
        })
        .await
    }
}
