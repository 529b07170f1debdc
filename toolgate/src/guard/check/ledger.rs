//! The runs in which decisions on outside calls are recorded.
//!
//! One caller's decisions for one actor share a run for a few seconds, so that they share a seal. They share nothing
//! else: such a run holds only decisions, and so has no history for a policy to see.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::OutsideCall;
use crate::gate::Policy;
use crate::journal::{Journal, RunLog, StoreError};
use crate::record::{CallId, RunId, RunKind, RunState, Start};

const MAX_AGE: Duration = Duration::from_secs(5);
const MAX_CALLS: u32 = 1000;
/// Beyond this many callers and actors at once, each decision gets a run of its own.
const MAX_OPEN: usize = 1024;

/// The caller, and the actor's id.
type Key = (Arc<str>, Option<Arc<str>>, Option<String>);

pub(super) struct Ledger {
    journal: Arc<Journal>,
    /// A run ends when it is taken out of here and its last call is recorded.
    open: Mutex<HashMap<Key, Open>>,
}

struct Open {
    log: RunLog,
    last: CallId,
    calls: u32,
}

impl Ledger {
    pub(super) fn new(journal: Arc<Journal>) -> Arc<Self> {
        Arc::new(Self {
            journal,
            open: Mutex::default(),
        })
    }

    /// Where to record a call. It fails if the store no longer takes the run's events.
    pub(super) async fn next_call(
        self: &Arc<Self>,
        call: &OutsideCall,
        policy: &Policy,
    ) -> Result<(RunLog, CallId), StoreError> {
        let (log, id) = self.place(call, policy);
        log.ready().await.map(|()| (log, id))
    }

    fn place(self: &Arc<Self>, call: &OutsideCall, policy: &Policy) -> (RunLog, CallId) {
        let key = (
            call.caller.clone(),
            call.tenant.clone(),
            call.actor.as_ref().map(|actor| actor.id.clone()),
        );
        let policy = policy.reference();
        let mut open = self.open.lock();
        if let Some(run) = open.get_mut(&key)
            && run.calls < MAX_CALLS
            && (&run.log.start().actor, &run.log.start().policy) == (&call.actor, &policy)
        {
            run.last = run.last.next();
            run.calls += 1;
            return (run.log.clone(), run.last);
        }
        let mut start = Start::new(RunKind::Direct, call.caller.clone(), policy);
        start.actor = call.actor.clone();
        start.tenant = call.tenant.clone();
        let log = self.journal.begin(start, RunState::default());
        if open.len() < MAX_OPEN || open.contains_key(&key) {
            open.insert(
                key.clone(),
                Open {
                    log: log.clone(),
                    last: CallId::FIRST,
                    calls: 1,
                },
            );
            self.end_later(key, log.id());
        }
        (log, CallId::FIRST)
    }

    fn end_later(self: &Arc<Self>, key: Key, run: RunId) {
        let ledger = Arc::downgrade(self);
        tokio::spawn(async move {
            tokio::time::sleep(MAX_AGE).await;
            let Some(ledger) = ledger.upgrade() else {
                return;
            };
            let mut open = ledger.open.lock();
            if open.get(&key).is_some_and(|open| open.log.id() == run) {
                open.remove(&key);
            }
        });
    }

    pub(super) fn end_runs(&self) {
        self.open.lock().clear();
    }
}
