//! Counts failed sign-ins by address.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub(super) const MAX_STRIKES: u32 = 20;
const WINDOW: Duration = Duration::from_secs(60);
/// Once this many addresses have failed in one window, every address counts as out.
const MAX_ADDRESSES: usize = 10_000;

#[derive(Default)]
pub(in crate::serve) struct Strikes {
    /// When the window began, and the failures in it.
    window: Mutex<Option<(Instant, HashMap<IpAddr, u32>)>>,
    total: AtomicU64,
}

impl Strikes {
    pub(super) fn is_out(&self, peer: IpAddr) -> bool {
        let mut window = self.window.lock();
        window.take_if(|(began, _)| began.elapsed() >= WINDOW);
        window.as_ref().is_some_and(|(_, failures)| {
            failures.len() >= MAX_ADDRESSES || failures.get(&peer).is_some_and(|count| *count >= MAX_STRIKES)
        })
    }

    pub(super) fn add(&self, peer: IpAddr) {
        self.total.fetch_add(1, Ordering::Relaxed);
        let mut window = self.window.lock();
        *window.get_or_insert_with(|| (Instant::now(), HashMap::new())).1.entry(peer).or_default() += 1;
    }

    pub(in crate::serve) fn total(&self) -> u64 {
        self.total.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn once_too_many_addresses_have_failed_every_address_is_out() {
        let (strikes, address) = (Strikes::default(), |n: usize| IpAddr::from((n as u128).to_be_bytes()));
        (1..MAX_ADDRESSES).for_each(|n| strikes.add(address(n)));
        assert!(!strikes.is_out(address(0)));
        strikes.add(address(MAX_ADDRESSES));
        assert!(strikes.is_out(address(0)));
    }
}
