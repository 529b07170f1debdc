//! A count of work done, for a person who waits.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

const REDRAW: Duration = Duration::from_millis(200);
const CLEAR_LINE: &str = "\r\x1b[K";

/// One line on standard error, if that is a terminal and the work is long. It is wiped on drop.
pub(crate) struct Progress {
    label: &'static str,
    last_drawn: Instant,
    is_drawn: bool,
}

impl Progress {
    /// `label` follows the count, as in "120 runs verified".
    pub(crate) fn new(label: &'static str) -> Self {
        Self {
            label,
            last_drawn: Instant::now(),
            is_drawn: false,
        }
    }

    /// Counts the seconds of work that has no steps to count.
    pub(crate) async fn during<T>(work: impl Future<Output = T>) -> T {
        let mut progress = Self::new("seconds so far");
        let started = Instant::now();
        let mut work = std::pin::pin!(work);
        loop {
            match tokio::time::timeout(Duration::from_secs(1), &mut work).await {
                Ok(done) => return done,
                Err(_) => progress.set(started.elapsed().as_secs()),
            }
        }
    }

    pub(crate) fn set(&mut self, done: u64) {
        if self.last_drawn.elapsed() >= REDRAW {
            self.last_drawn = Instant::now();
            if io::stderr().is_terminal() {
                self.is_drawn = write!(io::stderr(), "{CLEAR_LINE}{done} {}", self.label).is_ok();
            }
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_drawn {
            _ = write!(io::stderr(), "{CLEAR_LINE}");
        }
    }
}
