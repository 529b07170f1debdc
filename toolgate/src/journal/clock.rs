//! Where a store gets the time.

use crate::record::Timestamp;

/// The time that events, leases, approvals and limits go by. Give one to
/// [`Store::with_clock`](super::Store::with_clock).
///
/// Tests use [`ManualClock`](crate::testing::ManualClock). Timeouts, and how soon events are written, keep to real time.
pub trait Clock: Send + Sync + 'static {
    /// The present. It is asked inside transactions, so it must not block.
    fn now(&self) -> Timestamp;
}
