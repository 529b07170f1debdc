//! A runner's copy of the stored endpoint index, read again often enough that a revocation takes hold within a second.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;

use crate::journal::{EndpointEntry, Store, StoreError};
use crate::record::{Digest, EndpointIndex, EndpointSource, Timestamp};

/// The index is read again before a request if it is older than this.
const REFRESH_AFTER: Duration = Duration::from_millis(500);
/// If it cannot be read, requests go on by the old one until it is this old.
const MAX_AGE: Duration = Duration::from_secs(5);

impl EndpointSource for Store {
    type Error = StoreError;

    async fn endpoint_index(&self) -> Result<EndpointIndex, StoreError> {
        Ok(index_of(self.endpoints().await?))
    }
}

fn index_of(entries: Vec<EndpointEntry>) -> EndpointIndex {
    let mut index = EndpointIndex::default();
    for entry in entries {
        match entry.revoked_at {
            None => index.add(entry.endpoint),
            Some(_) => index.revoke(entry.endpoint),
        }
    }
    index
}

/// The index, as requests go by it.
#[derive(Default)]
pub(super) struct Indexes {
    pub(super) all: EndpointIndex,
    /// The part that operators added, which is all that a client with no endpoints of its own may use.
    pub(super) added: EndpointIndex,
}

impl Indexes {
    fn of(entries: Vec<EndpointEntry>) -> Self {
        let added = entries.iter().filter(|entry| !entry.is_only_declared);
        Self {
            added: index_of(added.cloned().collect()),
            all: index_of(entries),
        }
    }
}

pub(super) struct IndexCache {
    store: Store,
    snapshot: RwLock<Snapshot>,
    /// Held while the store is read, so that requests share one read and no older read replaces a newer one.
    refreshing: tokio::sync::Mutex<()>,
}

struct Snapshot {
    index: Arc<Indexes>,
    revision: Option<Digest>,
    read_at: Option<Timestamp>,
}

impl Snapshot {
    fn is_newer_than(&self, age: Duration, now: Timestamp) -> bool {
        // After the clock is set back the age is unknown, and a revocation must not wait for it to catch up.
        self.read_at
            .is_some_and(|read_at| read_at <= now && now.since(read_at) < age)
    }
}

impl IndexCache {
    pub(super) fn new(store: Store) -> Self {
        let unread = Snapshot {
            index: Arc::default(),
            revision: None,
            read_at: None,
        };
        Self {
            store,
            snapshot: RwLock::new(unread),
            refreshing: tokio::sync::Mutex::default(),
        }
    }

    /// The index that a request goes by.
    pub(super) async fn current(&self) -> Result<Arc<Indexes>, StoreError> {
        if let Some(index) = self.newer_than(REFRESH_AFTER) {
            return Ok(index);
        }
        let _refreshing = self.refreshing.lock().await;
        // Another request may have read it while this one waited.
        if let Some(index) = self.newer_than(REFRESH_AFTER) {
            return Ok(index);
        }
        // Boxed so that the store's large future is not part of every request's.
        match Box::pin(self.read_store()).await {
            Ok(index) => Ok(index),
            Err(error) => self.newer_than(MAX_AGE).ok_or(error),
        }
    }

    /// Reads the index now, however new the copy is.
    pub(super) async fn refresh(&self) -> Result<(), StoreError> {
        let _refreshing = self.refreshing.lock().await;
        self.read_store().await?;
        Ok(())
    }

    fn newer_than(&self, age: Duration) -> Option<Arc<Indexes>> {
        let snapshot = self.snapshot.read();
        snapshot
            .is_newer_than(age, self.store.now())
            .then(|| snapshot.index.clone())
    }

    async fn read_store(&self) -> Result<Arc<Indexes>, StoreError> {
        // The age counts from before the read, since a revocation may come during it.
        let read_at = self.store.now();
        let known = self.snapshot.read().revision;
        let changed = self.store.endpoints_since(known).await?;
        // Built outside the lock, which every request takes.
        let changed = changed.map(|(revision, entries)| (revision, Indexes::of(entries)));

        let mut snapshot = self.snapshot.write();
        if let Some((revision, index)) = changed {
            snapshot.revision = Some(revision);
            snapshot.index = Arc::new(index);
        }
        snapshot.read_at = Some(read_at);
        Ok(snapshot.index.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_stale_once_it_is_old_or_the_clock_is_set_back() {
        let read_at = Timestamp::from_millis(1_000_000);
        let snapshot = Snapshot {
            index: Arc::default(),
            revision: None,
            read_at: Some(read_at),
        };
        assert!(snapshot.is_newer_than(REFRESH_AFTER, read_at));
        assert!(!snapshot.is_newer_than(REFRESH_AFTER, read_at.plus(REFRESH_AFTER)));
        assert!(!snapshot.is_newer_than(REFRESH_AFTER, read_at.minus(Duration::from_millis(1))));
    }
}
