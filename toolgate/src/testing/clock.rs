//! A clock that a test moves.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::journal::Clock;
use crate::record::Timestamp;

/// A clock that stands still until it is moved, so that a test of expiry need not sleep. Clones share one time.
///
/// ```
/// use std::time::Duration;
/// use toolgate::Store;
/// use toolgate::testing::ManualClock;
///
/// let clock = ManualClock::new();
/// let store = Store::memory()?.with_clock(clock.clone());
/// let before = store.now();
///
/// clock.advance(Duration::from_secs(60));
/// assert_eq!(store.now().since(before), Duration::from_secs(60));
/// # anyhow::Ok(())
/// ```
#[derive(Debug, Clone)]
pub struct ManualClock(Arc<Mutex<Timestamp>>);

impl ManualClock {
    /// A clock that shows the present.
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Timestamp::now())))
    }

    /// Moves it forward.
    pub fn advance(&self, span: Duration) {
        let mut time = self.0.lock();
        *time = time.plus(span);
    }

    /// Moves it to any time, earlier or later.
    pub fn set(&self, time: Timestamp) {
        *self.0.lock() = time;
    }
}

impl Default for ManualClock {
    fn default() -> Self {
        Self::new()
    }
}

impl Clock for ManualClock {
    fn now(&self) -> Timestamp {
        *self.0.lock()
    }
}
