//! A remote server's streams of events: those that bring an answer, and the one for its notifications.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use reqwest::Method;
use reqwest::header::CONTENT_TYPE;
use sse_core::{SseDecoder, SseEvent};

use super::session::{BRIEFLY, RemoteSession, header, lost};
use crate::HttpError;
use crate::http::{RequestBuilder, Response, Scope};
use crate::mcp::client::inbox::Failed;
use crate::mcp::protocol::{METHOD_HEADER, STATELESS_VERSION};

const EVENTS: &str = "text/event-stream";
const MAX_EVENT: NonZeroUsize = NonZeroUsize::new(32 << 20).unwrap();
/// How long the stream of notifications is read before it is opened again.
const LISTEN_FOR: Duration = Duration::from_secs(3600);
/// The pause before a stream is opened again, unless the server names one.
const RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// Where a stream of events has come to.
struct Position {
    last_event: Option<Arc<str>>,
    retry: Duration,
}

impl Position {
    fn start() -> Self {
        Self {
            last_event: None,
            retry: RETRY,
        }
    }

    fn resume(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.last_event {
            Some(id) => request.header("last-event-id", &**id),
            None => request,
        }
    }
}

impl RemoteSession {
    /// A server may end the stream before the answer, and have its client read on from the last event.
    pub(super) async fn read_answer(
        &self,
        mut response: Response,
        id: u64,
        scope: &Arc<Scope>,
        timeout: Duration,
    ) -> Result<(), Failed> {
        let mut position = Position::start();
        loop {
            let read = self.read_events(response, Some(id), &mut position).await;
            if !self.inbox.is_waiting(id) {
                return Ok(());
            }
            let is_stateless = self.version.read().as_deref() == Some(STATELESS_VERSION);
            if position.last_event.is_none()
                || is_stateless
                || matches!(read, Err(HttpError::TooLarge { .. }))
            {
                read.map_err(lost)?;
                return Err(Failed::Lost(
                    "ended its stream before it had answered".into(),
                ));
            }
            tokio::time::sleep(position.retry).await;
            let resumed = self
                .authorized(|| position.resume(self.request(scope, Method::GET).timeout(timeout)))
                .await;
            response = match resumed {
                Ok(response) if response.status().is_success() && is_events(&response) => response,
                _ => {
                    return Err(Failed::Lost(
                        "ended its stream before it had answered, and would not resume it".into(),
                    ));
                }
            };
        }
    }

    /// Reads until the stream ends, or the request that it is `about` has its answer.
    async fn read_events(
        &self,
        mut response: Response,
        about: Option<u64>,
        position: &mut Position,
    ) -> Result<(), HttpError> {
        let mut decoder = SseDecoder::with_limit(MAX_EVENT);
        while let Some(mut chunk) = response.chunk().await? {
            // The client's limit on a response comes before the one on an event.
            while let Some(Ok(event)) = decoder.next(&mut chunk) {
                match event {
                    SseEvent::Retry(millis) => {
                        position.retry = Duration::from_millis(millis.into()).min(LONGEST_RETRY)
                    }
                    SseEvent::Message(event) if event.data.trim().is_empty() => {}
                    SseEvent::Message(event) => {
                        if let Some(owed) = self.inbox.receive(event.data.as_bytes(), about) {
                            let _ = self.send(owed).await;
                        }
                    }
                }
            }
            if let Some(id) = decoder.last_event_id() {
                position.last_event = Some(id.clone());
            }
            if about.is_some_and(|id| !self.inbox.is_waiting(id)) {
                // Reading the body's end, which is normally there already, lets the connection be used again.
                let _ = futures_util::FutureExt::now_or_never(response.chunk());
                response.finish();
                break;
            }
        }
        Ok(())
    }

    /// Reads the server's notifications for as long as it has a stream of them. A stateless one needs a `subscription`.
    pub(in crate::mcp::client) async fn listen(self: Arc<Self>, subscription: Option<String>) {
        let mut position = Position::start();
        let mut pause = Duration::ZERO;
        while !self.inbox.is_closed() {
            let build = || match &subscription {
                Some(request) => self
                    .request(&self.scope, Method::POST)
                    .header(METHOD_HEADER, "subscriptions/listen")
                    .body(request.clone()),
                None => position.resume(self.request(&self.scope, Method::GET)),
            };
            let opened_at = tokio::time::Instant::now();
            match self.authorized(|| build().timeout(LISTEN_FOR)).await {
                Ok(response) if response.status().is_success() && is_events(&response) => {
                    let _ = self.read_events(response, None, &mut position).await;
                }
                Ok(response) if !response.status().is_server_error() => return,
                Err(Failed::NotSent(_)) => return,
                Ok(_) | Err(_) => {}
            }
            let has_lasted = opened_at.elapsed() > LONGEST_RETRY;
            pause = if has_lasted {
                position.retry
            } else {
                (pause * 2).clamp(position.retry.max(RETRY), LONGEST_RETRY)
            };
            tokio::time::sleep(pause).await;
            // A change may have been announced in between.
            self.inbox.news.is_stale.store(true, Ordering::SeqCst);
        }
    }

    /// In that transport a GET opens a stream, whose first event says where to post.
    pub(in crate::mcp::client) async fn speaks_legacy_sse(&self) -> bool {
        let first_event = async {
            let mut response = self
                .authorized(|| self.request(&self.scope, Method::GET).streamed())
                .await
                .ok()?;
            let mut decoder = SseDecoder::new();
            while is_events(&response) {
                let mut chunk = response.chunk().await.ok()??;
                while let Some(event) = decoder.next(&mut chunk) {
                    if let SseEvent::Message(event) = event.ok()? {
                        return Some(event.event);
                    }
                }
            }
            None
        };
        let first_event = tokio::time::timeout(BRIEFLY, first_event).await;
        first_event.is_ok_and(|event| event.as_deref() == Some("endpoint"))
    }
}

pub(super) fn is_events(response: &Response) -> bool {
    header(response, CONTENT_TYPE.as_str())
        .is_some_and(|kind| kind.to_ascii_lowercase().starts_with(EVENTS))
}
