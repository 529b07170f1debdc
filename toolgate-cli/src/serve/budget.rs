//! Bounds the memory that pages take while they are built, and while they wait for their readers.

use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody as _};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::App;
use super::problem::Problem;

/// How many pages are built at once. Each may hold a whole run.
const MAX_BUILDING: usize = 4;
/// An answer up to this size is bounded by the number of connections, and so is always sent.
const SMALL: u64 = 256 << 10;
/// The bytes of all larger answers that their clients have not taken yet.
const MAX_UNREAD: u32 = 64 << 20;

pub(super) struct Budget {
    building: Semaphore,
    unread: Arc<Semaphore>,
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            building: Semaphore::new(MAX_BUILDING),
            unread: Arc::new(Semaphore::new(MAX_UNREAD as usize)),
        }
    }
}

/// A body that counts against the budget until its last byte is written or its connection is closed.
struct Counted {
    bytes: Bytes,
    _share: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub(super) async fn within(
    State(app): State<App>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let _turn = app.budget.building.acquire().await;
    let response = next.run(request).await;
    let size = response.body().size_hint().lower();
    if size <= SMALL {
        return Ok(response);
    }
    // One answer that is larger than the whole budget is sent when it is alone.
    let share = u32::try_from(size).map_or(MAX_UNREAD, |size| size.min(MAX_UNREAD));
    let unavailable = |detail: &str| Problem::new(StatusCode::SERVICE_UNAVAILABLE, detail);
    let Ok(share) = app.budget.unread.clone().try_acquire_many_owned(share) else {
        return Err(unavailable(
            "too many large answers wait for their clients to read them; try again in a moment",
        ));
    };
    let (head, body) = response.into_parts();
    let bytes = axum::body::to_bytes(body, usize::MAX).await;
    let counted = Counted {
        bytes: bytes.map_err(|error| unavailable(&error.to_string()))?,
        _share: share,
    };
    Ok(Response::from_parts(
        head,
        Body::from(Bytes::from_owner(counted)),
    ))
}
