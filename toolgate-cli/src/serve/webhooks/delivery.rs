//! Works through one endpoint's queue, and retries what was not taken.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use reqwest::{Response, StatusCode, header};
use tokio::sync::watch;
use toolgate::journal::{Notice, StoreError, Subscription};

use super::{Endpoint, Site};
use crate::serve::outbound;

const POLL_EVERY: Duration = Duration::from_millis(500);
const RENEW_EVERY: Duration = Duration::from_secs(3600);
const AT_ONCE: u32 = 8;
/// If a server dies while it posts, another tries again after this.
const LEASE: Duration = outbound::REQUEST_TIMEOUT.saturating_mul(2);
const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
/// About three days.
const MAX_ATTEMPTS: u32 = 84;

pub(super) struct Sender {
    endpoint: Endpoint,
    site: Site,
    subscription: Subscription,
    renewed_at: Instant,
}

/// What came of one attempt.
#[derive(PartialEq)]
enum Attempt {
    /// It was taken, or there was nothing to tell.
    Done,
    Failed {
        cause: String,
        /// How long the endpoint asked to be left alone.
        retry_after: Duration,
    },
    /// The endpoint wants no more.
    Gone,
}

/// What to do after a batch.
enum Next {
    GoOn,
    Rest,
    Unsubscribe,
}

impl Sender {
    pub(super) async fn subscribe(endpoint: Endpoint, site: Site) -> Result<Self, StoreError> {
        Ok(Self {
            subscription: site.store.subscribe(&endpoint.subscriber()).await?,
            renewed_at: Instant::now(),
            endpoint,
            site,
        })
    }

    pub(super) async fn run(mut self, mut stopping: watch::Receiver<bool>) {
        let origin = self.endpoint.origin();
        while !*stopping.borrow() {
            let rest = match self.post_batch().await {
                Ok(Next::GoOn) => continue,
                Ok(Next::Rest) => POLL_EVERY,
                Ok(Next::Unsubscribe) => {
                    tracing::warn!(
                        "the webhook at {origin} answered 410, so it gets no more until a restart"
                    );
                    if let Err(error) = self.subscription.cancel().await {
                        tracing::warn!("its queue was not dropped: {error}");
                    }
                    return;
                }
                Err(error) => {
                    tracing::warn!("cannot read what is due for the webhook at {origin}: {error}");
                    POLL_EVERY * 10
                }
            };
            _ = tokio::time::timeout(rest, stopping.changed()).await;
        }
    }

    async fn post_batch(&mut self) -> Result<Next, StoreError> {
        if self.renewed_at.elapsed() >= RENEW_EVERY {
            self.site
                .store
                .subscribe(&self.endpoint.subscriber())
                .await?;
            self.renewed_at = Instant::now();
        }
        let notices = self.subscription.take(AT_ONCE, LEASE).await?;
        let attempts = join_all(notices.iter().map(|notice| self.post(notice))).await;
        if attempts.contains(&Attempt::Gone) {
            return Ok(Next::Unsubscribe);
        }
        // An endpoint that is failing is not rushed, however much is due.
        let all_went_well = attempts.iter().all(|attempt| *attempt == Attempt::Done);
        for (notice, attempt) in notices.iter().zip(attempts) {
            self.settle(notice, attempt).await?;
        }
        if all_went_well && !notices.is_empty() {
            Ok(Next::GoOn)
        } else {
            Ok(Next::Rest)
        }
    }

    async fn post(&self, notice: &Notice) -> Attempt {
        let failed = |cause| Attempt::Failed {
            cause,
            retry_after: Duration::ZERO,
        };
        let news = match self.subscription.read(notice).await {
            Ok(news) => news,
            Err(error) => return failed(error.to_string()),
        };
        let Some(request) = news.and_then(|news| self.endpoint.request(&self.site, notice, &news))
        else {
            return Attempt::Done;
        };
        match request.send().await {
            Ok(response) if response.status().is_success() => Attempt::Done,
            Ok(response) if response.status() == StatusCode::GONE => Attempt::Gone,
            Ok(response) => Attempt::Failed {
                cause: format!("it answered {}", response.status()),
                retry_after: retry_after(&response).unwrap_or_default(),
            },
            Err(error) => failed(outbound::describe(error)),
        }
    }

    async fn settle(&self, notice: &Notice, attempt: Attempt) -> Result<(), StoreError> {
        let Attempt::Failed { cause, retry_after } = attempt else {
            return self.subscription.finish(notice).await;
        };
        let id = notice.id();
        let origin = self.endpoint.origin();
        if notice.attempts() >= MAX_ATTEMPTS {
            tracing::error!(
                "gave up posting {id} to {origin}, after {MAX_ATTEMPTS} attempts: {cause}"
            );
            return self.subscription.finish(notice).await;
        }
        let wait = wait_after(notice.attempts(), retry_after);
        let span = humantime::format_duration(wait);
        tracing::warn!("could not post {id} to {origin}, and will try again in {span}: {cause}");
        self.subscription.put_off(notice, wait).await
    }
}

fn retry_after(response: &Response) -> Option<Duration> {
    let seconds = response.headers().get(header::RETRY_AFTER)?.to_str().ok()?;
    seconds.trim().parse().ok().map(Duration::from_secs)
}

/// It follows from the count alone, since the next attempt may be another server's.
fn wait_after(attempts: u32, retry_after: Duration) -> Duration {
    let doubled = FIRST_WAIT.saturating_mul(2_u32.saturating_pow(attempts.saturating_sub(1)));
    doubled.max(retry_after).min(LONGEST_WAIT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_start_at_a_second_and_add_up_to_three_days() {
        let seconds = |attempts| wait_after(attempts, Duration::ZERO).as_secs();
        assert_eq!([1, 2, 3, 13, u32::MAX].map(seconds), [1, 2, 4, 3600, 3600]);
        assert_eq!((1..MAX_ATTEMPTS).map(seconds).sum::<u64>() / 3600, 72);
        assert_eq!(wait_after(1, Duration::from_secs(30)).as_secs(), 30);
        assert_eq!(wait_after(1, Duration::MAX), LONGEST_WAIT);
    }
}
