//! Counts failed sign-ins by address, in windows of a minute.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use toolgate::record::Timestamp;

pub(super) const MAX_FAILURES: u32 = 20;
const WINDOW: Duration = Duration::from_secs(60);
/// Once this many addresses have failed in one window, every address is throttled. That bounds the memory.
const MAX_ADDRESSES: usize = 10_000;

#[derive(Default)]
pub(in crate::serve) struct LoginThrottle {
    /// It begins with the first failure after the last one ended.
    window: Mutex<Option<Window>>,
    total_failures: AtomicU64,
}

struct Window {
    began: Timestamp,
    failures: HashMap<IpAddr, u32>,
}

impl LoginThrottle {
    pub(super) fn is_throttled(&self, peer: IpAddr, now: Timestamp) -> bool {
        let window = self.window.lock();
        let Some(Window { began, failures }) = &*window else {
            return false;
        };
        if now.since(*began) >= WINDOW {
            return false;
        }
        failures.len() >= MAX_ADDRESSES
            || failures
                .get(&peer)
                .is_some_and(|count| *count >= MAX_FAILURES)
    }

    pub(super) fn add_failure(&self, peer: IpAddr, now: Timestamp) {
        self.total_failures.fetch_add(1, Ordering::Relaxed);
        let mut window = self.window.lock();
        if window
            .as_ref()
            .is_some_and(|window| now.since(window.began) >= WINDOW)
        {
            *window = None;
        }
        let window = window.get_or_insert_with(|| Window {
            began: now,
            failures: HashMap::new(),
        });
        *window.failures.entry(peer).or_default() += 1;
    }

    pub(in crate::serve) fn total_failures(&self) -> u64 {
        self.total_failures.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(number: usize) -> IpAddr {
        IpAddr::from((number as u128).to_be_bytes())
    }

    #[test]
    fn once_too_many_addresses_have_failed_every_address_is_throttled() {
        let throttle = LoginThrottle::default();
        let now = Timestamp::default();
        for number in 1..MAX_ADDRESSES {
            throttle.add_failure(address(number), now);
        }
        assert!(!throttle.is_throttled(address(0), now));
        throttle.add_failure(address(MAX_ADDRESSES), now);
        assert!(throttle.is_throttled(address(0), now));
    }

    #[test]
    fn an_address_starts_afresh_when_the_window_ends() {
        let throttle = LoginThrottle::default();
        let start = Timestamp::default();
        for _ in 0..MAX_FAILURES {
            assert!(!throttle.is_throttled(address(1), start));
            throttle.add_failure(address(1), start);
        }
        let end = start.plus(WINDOW);
        assert!(throttle.is_throttled(address(1), end.minus(Duration::from_millis(1))));
        assert!(!throttle.is_throttled(address(2), start));
        assert!(!throttle.is_throttled(address(1), end));
        throttle.add_failure(address(1), end);
        assert!(!throttle.is_throttled(address(1), end));
    }
}
