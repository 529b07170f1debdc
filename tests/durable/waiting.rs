//! Waits for what gives no signal when it happens, such as the end of a process.

use std::time::Duration;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Only a test that fails waits so long.
const TIMEOUT: Duration = Duration::from_secs(120);

/// The first value that `check` finds.
pub(crate) async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let found = async {
        loop {
            if let Some(value) = check().await {
                return value;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    };
    tokio::time::timeout(TIMEOUT, found)
        .await
        .unwrap_or_else(|_| panic!("timed out waiting until {what}"))
}

/// Returns once `is_so` holds.
pub(crate) async fn until(what: &str, mut is_so: impl AsyncFnMut() -> bool) {
    eventually(what, async || is_so().await.then_some(())).await;
}
