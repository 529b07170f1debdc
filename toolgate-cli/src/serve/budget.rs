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

/// The room for a page that is about to be built.
pub(super) struct Reserved {
    pub(super) size: u64,
    _share: Option<OwnedSemaphorePermit>,
}

impl Budget {
    /// Takes the room for a page before it is built. `None` if even the whole budget would not hold it.
    ///
    /// Building takes several times a page's size, and the allocator keeps much of that. So a page that would be
    /// refused must not be built at all. `size_within` gives its size, or `None` if that is more than its argument.
    pub(super) fn reserve(
        &self,
        size_within: impl FnOnce(u64) -> Option<u64>,
    ) -> Result<Option<Reserved>, Problem> {
        let free = self.unread.available_permits() as u64;
        match size_within(free.max(SMALL)) {
            Some(size) => Ok(Some(Reserved {
                size,
                _share: self.share(size)?,
            })),
            None if free == u64::from(MAX_UNREAD) => Ok(None),
            None => Err(full()),
        }
    }

    /// Takes the share of an answer of this size, which is none for a small one.
    fn share(&self, size: u64) -> Result<Option<OwnedSemaphorePermit>, Problem> {
        if size <= SMALL {
            return Ok(None);
        }
        // One answer that is larger than the whole budget is sent when it is alone.
        let share = u32::try_from(size).map_or(MAX_UNREAD, |size| size.min(MAX_UNREAD));
        let taken = self.unread.clone().try_acquire_many_owned(share);
        taken.map(Some).map_err(|_| full())
    }
}

fn full() -> Problem {
    unavailable("too many large answers wait for their clients to read them; try again in a moment")
}

fn unavailable(detail: &str) -> Problem {
    Problem::new(StatusCode::SERVICE_UNAVAILABLE, detail)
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
    let Some(share) = app.budget.share(size)? else {
        return Ok(response);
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
